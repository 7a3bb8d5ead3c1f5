"""Functions that are sequences of calls, such as the composed quantities of a model.

Such a function can be interpreted. For compiled code, linker.py joins its separately compiled
callees, so a new combination of known functions does not need numba.
"""

import linecache
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import FunctionType
from typing import Generic, NamedTuple, TypeVar, cast

from ..hashing import compute_digest

Operand = str | int | float  # the name of a parameter or of an earlier result, or a number
FloatSequence = Sequence[float]
OutputsT = TypeVar("OutputsT", bound=Sequence[object], covariant=True)
NamedOutputsT = TypeVar("NamedOutputsT", bound=tuple[object, ...])


class RecordParameter:
    """The type of a parameter that receives one of the kernel's records."""


class ArgumentsParameter:
    """The type of a parameter that receives the kernel's arguments."""


class UserFunction(NamedTuple):
    """The user-defined function that a call's positional wrapper invokes."""

    implementation: Callable[..., object]
    cache_key: str  # a hash of its code and of the user's values that it references


class Call(NamedTuple):
    """The statement `results = function(*arguments)`. Each result is a float."""

    function: Callable[..., object]
    arguments: tuple[Operand, ...]
    results: tuple[str, ...]
    # If this is set, an exception does not propagate, but makes all results NaN.
    user_function: UserFunction | None = None


@dataclass(frozen=True, eq=False)
class CallSequence(Generic[OutputsT]):
    """A function whose body is `calls`, and which returns the floats `outputs`.

    In compiled code a sequence of outputs is an array on the caller's stack, so the caller may pass
    it on, but must not return it.

    Attributes:
        parameters: The type of each parameter: float, int, or one of the two classes above.
        outputs_class: A NamedTuple that is returned instead of the flat sequence, if any.
        field_indices: For each field of that class, its index or slice among `outputs`.
    """

    parameters: Mapping[str, type]
    calls: tuple[Call, ...]
    outputs: tuple[Operand, ...]
    outputs_class: type | None = None
    field_indices: tuple[int | slice, ...] = ()

    def __call__(self, *arguments: object) -> OutputsT:
        return self.interpreted_function(*arguments)

    @cached_property
    def interpreted_function(self) -> Callable[..., OutputsT]:
        """The sequence as a plain Python function."""
        scope: dict[str, object] = {"call_or_nan": _call_or_nan, "Outputs": self.outputs_class}
        lines = []
        for index, call in enumerate(self.calls):
            scope[f"function_{index}"] = call.function
            arguments = ", ".join(map(str, call.arguments))
            if call.user_function:
                expression = f"call_or_nan(function_{index}, {len(call.results)}, {arguments})"
            else:
                expression = f"function_{index}({arguments})"
            lines.append(f"{', '.join(call.results) or '_'} = {expression}")
        outputs = [f"{output} * 1.0" for output in self.outputs]
        if self.outputs_class:
            fields = (
                outputs[index] if isinstance(index, int) else _format_tuple(outputs[index])
                for index in self.field_indices
            )
            lines.append(f"return Outputs({', '.join(fields)})")
        else:
            lines.append(f"return {_format_tuple(outputs)}")
        return define_function("quantities", [*self.parameters], lines, scope)

    def apply_to_outputs(self, function: Callable[..., float]) -> "CallSequence[FloatSequence]":
        """Return a sequence whose only output is `function` of this one's outputs."""
        result = f"{function.__name__}_result"
        call = Call(function, self.outputs, (result,))
        return CallSequence(self.parameters, (*self.calls, call), (result,))


def compose_with_named_outputs(
    compose: Callable[[Sequence[str]], CallSequence[FloatSequence]],
    outputs_class: type[NamedOutputsT],
    **field_quantities: str | Sequence[str],
) -> CallSequence[NamedOutputsT]:
    """Return a call sequence whose outputs are the fields of a NamedTuple.

    Args:
        compose: Takes the names of quantities, and returns a sequence that computes them.
        outputs_class: The NamedTuple to return.
        **field_quantities: For each field of `outputs_class` in order, the name of a quantity if
            the field is a float, or several names if it is a sequence.
    """
    assert tuple(field_quantities) == vars(outputs_class)["_fields"]
    output_names: list[str] = []
    field_indices: list[int | slice] = []
    for names in field_quantities.values():
        start = len(output_names)
        output_names += [names] if isinstance(names, str) else names
        field_indices.append(start if isinstance(names, str) else slice(start, len(output_names)))
    sequence = replace(
        compose(output_names), outputs_class=outputs_class, field_indices=tuple(field_indices)
    )
    return cast(CallSequence[NamedOutputsT], sequence)


def define_function(
    name: str, parameters: Sequence[str], lines: Sequence[str], scope: dict[str, object]
) -> FunctionType:
    """Return a new function `name` of `parameters`, with the body `lines` and globals `scope`."""
    source = [f"def {name}({', '.join(parameters)}):\n", *(f"    {line}\n" for line in lines)]
    filename = f"<psim {name} {compute_digest(source)[:8]}>"
    linecache.cache[filename] = (0, None, source, filename)  # Debuggers read the source from here.
    scope["__name__"] = __name__
    exec(compile("".join(source), filename, "exec"), scope)
    function = scope[name]
    assert isinstance(function, FunctionType)
    return function


def _call_or_nan(function: FunctionType, result_count: int, *arguments: float) -> object:
    """Return `function(*arguments)` as a float or a tuple of floats, which are NaN if it raises."""
    try:
        value = function(*map(float, arguments))
        return tuple(map(float, value)) if result_count > 1 else float(value)
    except Exception as error:
        if type(error).__name__ == "BdbQuit":  # The user has quit the debugger.
            raise
        return (math.nan,) * result_count if result_count > 1 else math.nan


def _format_tuple(expressions: Iterable[str]) -> str:
    """Return the source of a tuple of any number of `expressions`."""
    return "(" + "".join(f"{expression}, " for expression in expressions) + ")"
