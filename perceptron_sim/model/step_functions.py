"""Build the functions that evaluate the quantities of a step.

composer.py lists the calls of the definitions. This module decides where a call sequence reads
all other values: from a mapping in Python, or from the state record of a kernel.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

from ..errors import BadInput, format_suggestion
from ..jit.composition import FloatSequence, Operand, define_function
from .composer import FunctionComposer, ModelRecord
from .parts import PARAMETERS

if TYPE_CHECKING:
    from .step import ComposedFunction, QuantitySuppliers, StepGraph, Supplier

PythonEvaluator = Callable[[Mapping[str, object]], FloatSequence]


def build_mapping_function(
    step: "StepGraph", output_names: Sequence[str], input_names: Sequence[str]
) -> PythonEvaluator:
    """Return a function of a mapping `values`, as `StepGraph.build_python_evaluator` describes."""

    def read_stored(name: str) -> Operand | None:
        if name not in input_names:
            if name in step.definitions:
                return None
            if name in step.learning_quantities:  # no part defines it
                return 0.0
        return f"values[{name!r}]"  # The interpreter accepts any expression as an operand.

    def get_initial_value(name: str) -> Operand:
        # A quantity that has the name of a parameter, such as `assume_lam`, refines its value.
        return f"values[{name!r}]" if name in PARAMETERS else 0.0

    composer = FunctionComposer(step.definitions, read_stored, get_initial_value, ())
    return composer.build_sequence({"values": Mapping}, output_names).interpreted_function


def build_kernel_function(
    step: "StepGraph",
    output_names: Sequence[str],
    input_names: Sequence[str],
    suppliers: "QuantitySuppliers",
    context: Mapping[str, type],
) -> "ComposedFunction":
    """Return a function of a kernel's state record, as `StepGraph.compose_function` describes."""

    def call_supplier(name: str, supplier: "Supplier", parameters: Iterable[str]) -> Operand:
        if isinstance(supplier, partial):
            return composer.append_call(name, supplier.func, *supplier.args, *parameters)
        return composer.append_call(name, supplier, *parameters)

    def read_stored(name: str) -> Operand | None:
        if name in input_names:
            return name
        if name in suppliers:
            return call_supplier(name, suppliers[name], context)
        if reader := _find_record_reader(step, name):
            return call_supplier(name, reader, ("state", "k", "i"))
        if name in step.definitions:
            return None
        if name in step.learning_quantities:  # no part defines it
            return 0.0
        known_names = sorted({*step.definitions, *input_names, *suppliers})
        raise BadInput(
            f"part {_find_reading_part(step, name)} reads {name}, which is not available here; "
            f"{format_suggestion(name, known_names)}"
        )

    composer = FunctionComposer(
        step.definitions, read_stored, lambda _name: 0.0, step.user_definitions
    )
    return composer.build_sequence({**context, **dict.fromkeys(input_names, float)}, output_names)


def _find_record_reader(step: "StepGraph", name: str) -> "Supplier | None":
    """Return the function of (state, k, i) that reads `name` for unit `k` in lane `i` of a record.

    The record holds state variables, teacher scalars and constants. Any other name gives None.
    """
    state_names = [variable.name for variable in step.states]
    if name in state_names:
        return partial(_read_state, state_names.index(name))
    if name in step.teacher_scalars:
        return partial(_read_teacher_scalar, [*step.teacher_scalars].index(name))
    if name in step.packed_constant_names:
        return partial(_read_packed_constant, step.packed_constant_names.index(name))
    return _build_named_reader(name) if name in step.constant_names else None


def _read_state(index: int, state: ModelRecord, k: int, i: int) -> float:
    return state.state[index, k, i]


def _read_teacher_scalar(index: int, state: ModelRecord, k: int, i: int) -> float:
    return state.teacher_scalars[index, k, i]


def _read_packed_constant(index: int, state: ModelRecord, _k: int, i: int) -> float:
    return state.constants[index, i]


@cache
def _build_named_reader(name: str) -> "Supplier":
    """Return the function that reads the record's row `name`, which holds a named constant."""
    return define_function("read", ["state", "k", "i"], [f"return state.{name}[i]"], {})


def _find_reading_part(step: "StepGraph", name: str) -> str:
    """Return the name of the first part with a definition that reads `name`, or ""."""
    for definition in step.all_definitions:
        if name in definition.arguments.values():
            return definition.part_name
    return ""
