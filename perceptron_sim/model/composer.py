"""Build the call sequence that computes quantities of a step in dependency order."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from types import FunctionType
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..jit.composition import (
    Call,
    CallSequence,
    FloatSequence,
    Operand,
    UserFunction,
    define_function,
)
from ..user_code.function import ModelFunction

if TYPE_CHECKING:
    from ..arrays import Array


class ModelRecord(Protocol):
    """The rows of a kernel's record that composed functions access. kernels/lanes.py has them."""

    constants: "Array"
    teacher_scalars: "Array"
    state: "Array"
    fault: "Array"
    fault_arguments: "Array"


class QuantityDefinition(NamedTuple):
    """A function that computes quantities of a step from other quantities."""

    function: ModelFunction
    arguments: dict[str, str]  # the name of the quantity that is passed for each parameter
    results: tuple[str, ...]  # the names of the quantities that it returns
    part_name: str = ""  # the part that defines it; empty for a teacher, an activation or a rule


class FunctionComposer:
    """Builds one call sequence, with a call of each definition that its outputs depend on.

    Args:
        definitions: The definitions of each quantity, in the order in which they refine it.
        read_stored: Returns the operand that holds a quantity of the given name directly, or None
            if the quantity has to be computed from its definitions. It may call `append_call`.
        get_initial_value: Returns the operand that a quantity's first definition refines.
        user_definitions: The user-defined functions, in the order that `state.fault` refers to.
    """

    def __init__(
        self,
        definitions: Mapping[str, list[QuantityDefinition]],
        read_stored: Callable[[str], Operand | None],
        get_initial_value: Callable[[str], Operand],
        user_definitions: Sequence[QuantityDefinition],
    ) -> None:
        self.definitions = definitions
        self.read_stored = cache(read_stored)
        self.get_initial_value = get_initial_value
        self.user_definitions = user_definitions
        self.calls: list[Call] = []
        # The variables that hold the results of each definition's call, by the definition's id.
        self._result_variables: dict[int, tuple[str, ...]] = {}

    def build_sequence(
        self, parameters: Mapping[str, type], output_names: Iterable[str]
    ) -> CallSequence[FloatSequence]:
        """Return a function of `parameters` that returns the named quantities."""
        outputs = tuple(map(self._emit_quantity, output_names))
        return CallSequence(parameters, tuple(self.calls), outputs)

    def append_call(self, name: str, function: Callable[..., object], *arguments: Operand) -> str:
        """Append a call of `function`, and return its result: a new variable based on `name`."""
        variable = f"{name}_{len(self.calls)}"
        self.calls.append(Call(function, arguments, (variable,)))
        return variable

    def _emit_quantity(self, name: str) -> Operand:
        """Append the calls that compute the quantity `name`, and return its operand."""
        if (stored_value := self.read_stored(name)) is not None:
            return stored_value
        value = self.get_initial_value(name)
        for definition in self.definitions[name]:
            variables = self._emit_definition(definition, name, value)
            value = variables[definition.results.index(name)]
        return value

    def _emit_definition(
        self, definition: QuantityDefinition, refined_name: str, previous_value: Operand
    ) -> tuple[str, ...]:
        """Append a call of `definition` unless there is one, and return its result variables.

        The argument `refined_name` receives `previous_value`, which is that quantity's value before
        this definition. Any other argument receives its quantity's final value.
        """
        if id(definition) not in self._result_variables:
            arguments = tuple(
                previous_value if name == refined_name else self._emit_quantity(name)
                for name in definition.arguments.values()
            )
            variables = tuple(f"{name}_{len(self.calls)}" for name in definition.results)
            self._result_variables[id(definition)] = variables
            if definition.function.is_user_defined:
                self._emit_user_call(definition, arguments, variables)
            else:
                self.calls.append(Call(definition.function.implementation, arguments, variables))
        return self._result_variables[id(definition)]

    def _emit_user_call(
        self,
        definition: QuantityDefinition,
        arguments: tuple[Operand, ...],
        variables: tuple[str, ...],
    ) -> None:
        """Append a call of a user-defined function that assigns to `variables`, and its checks.

        If the function raises an exception, its results are NaN. The first call in a lane that has
        invalid results is stored in `state.fault` and `state.fault_arguments`, for the message.
        Every result in a call sequence is a float, so the flags between these calls are 0 or 1.
        """
        function = definition.function
        user_function = UserFunction(function.implementation, function.cache_key)
        wrapper = build_positional_wrapper(definition)
        self.calls.append(Call(wrapper, arguments, variables, user_function))
        is_invalid: Operand = 0.0
        if definition.results[0] == "window_low":  # The bounds of a window may be infinite.
            is_invalid = self.append_call("is_invalid", _is_invalid_window, *variables)
        else:
            for variable in variables:
                is_invalid = self.append_call("is_invalid", _flag_nonfinite, is_invalid, variable)
        fault = self.user_definitions.index(definition) + 1
        is_stored = self.append_call("is_stored", _store_fault, "state", "i", is_invalid, fault)
        for index, value in enumerate(arguments):
            self.calls.append(
                Call(_store_fault_argument, ("state", "i", is_stored, index, value), ())
            )


def _is_invalid_window(low: float, high: float) -> bool:
    return not low <= high


def _flag_nonfinite(flag: float, value: float) -> bool:
    """Return whether `flag` is already set, or `value` is NaN or infinite."""
    return (flag != 0) | (not abs(value) < math.inf)


def _store_fault(state: ModelRecord, i: int, is_invalid: float, fault: int) -> bool:
    """If `is_invalid`, store `fault` unless lane `i` has one. Return whether it is stored."""
    is_first_fault = (is_invalid != 0) & (state.fault[i] == 0)
    if is_first_fault:
        state.fault[i] = fault
    return bool(is_first_fault)


def _store_fault_argument(
    state: ModelRecord, i: int, is_stored: float, index: int, value: float
) -> None:
    """Store argument `index` of the call that failed in lane `i`, if `is_stored`."""
    if is_stored:
        state.fault_arguments[index, i] = value


def build_positional_wrapper(definition: QuantityDefinition) -> FunctionType:
    """Wrap a user-defined function so that it takes `definition.arguments` by position."""
    implementation = definition.function.implementation
    parameters = [f"x{j}" for j in range(len(definition.arguments))]
    if implementation.__code__.co_posonlyargcount:
        arguments = parameters
    else:
        arguments = [f"{keyword}=x{j}" for j, keyword in enumerate(definition.arguments)]
    lines = [f"return user_function({', '.join(arguments)})"]
    return define_function("call", parameters, lines, {"user_function": implementation})
