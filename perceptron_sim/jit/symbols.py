"""The link-time constants of a kernel: the symbols that its units use without defining them.

They are the numbers and the call sequences among a program's constants, and the layouts of its
records. A unit depends only on their names and types, so one compilation serves all their values.
"""

from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from types import SimpleNamespace
from typing import NamedTuple, cast

from .composition import CallSequence, FloatSequence
from .records import KernelProgram, get_record_dtype, iter_record_classes

# The name of the constant from which records take their dimensions.
SHAPE = "shape"
# If a program has this constant, the records among its arguments have this shape instead.
MEMORY_SHAPE = "memory_shape"


class LinkedNumber(NamedTuple):
    """The declaration of a bool, an int or a float whose value the linker supplies."""

    symbol: str
    value_type: type


class LinkedFunction(NamedTuple):
    """The declaration of a `CallSequence`, which the linker defines.

    The function's first argument points to the array that receives its outputs.
    """

    symbol: str
    parameter_types: tuple[type, ...]
    outputs_class: type | None
    is_sequence_field: tuple[bool, ...]  # for each field of `outputs_class`

    def format_offset_symbol(self, field_index: int) -> str:
        """Return the symbol of the index among the outputs at which a field starts.

        Outputs without a class count as one field. The index after the last field gives their end.
        """
        return f"{self.symbol}.offset{field_index}"


def format_constant_symbol(owner: str, name: str) -> str:
    """Return the symbol of the attribute `name` of the program's constant `owner`."""
    return f"psim.{owner}.{name}"


def format_layout_symbol(shape_name: str, record_class: type, field: str = "") -> str:
    """Return the symbol of the byte offset of a record's `field`, or else of the record's size."""
    return f"psim.{shape_name}.{record_class.__name__}.{field}"


class SymbolTable:
    """The constants of `program`, divided into declarations for numba and values for the linker.

    Attributes:
        declarations: The program's constants, with each link-time attribute replaced by its
            `LinkedNumber` or `LinkedFunction`.
        numbers: The value of each numeric symbol.
        sequences: The call sequence that defines each function symbol.
    """

    def __init__(self, program: KernelProgram) -> None:
        self.program = program
        self.numbers: dict[str, int | float] = {}
        self.sequences: dict[str, CallSequence[FloatSequence]] = {}
        self.declarations: Mapping[str, object] = {
            owner: self._declare_attributes(owner, value) if isinstance(value, tuple) else value
            for owner, value in program.constants.items()
        }
        for shape_name in sorted(program.constants.keys() & {SHAPE, MEMORY_SHAPE}):
            self.numbers.update(self._iter_layout_numbers(shape_name))

    @cached_property
    def record_class(self) -> type:
        """The class of the records among the program's arguments, which sequences receive."""
        return next(iter_record_classes(self.program.arguments_class))

    def _declare_attributes(self, owner: str, constant: object) -> SimpleNamespace:
        """Return the fields and properties of a NamedTuple, and register the link-time ones."""
        attributes = {}
        for name, annotation in _get_attribute_types(cast(type, type(constant))).items():
            value, symbol = getattr(constant, name), format_constant_symbol(owner, name)
            if isinstance(value, CallSequence):
                value = self._declare_sequence(symbol, value)
            elif annotation in (bool, int, float):
                self.numbers[symbol] = float(value) if annotation is float else int(value)
                if f"{owner}.{name}" not in self.program.compile_time_names:
                    value = LinkedNumber(symbol, annotation)
            attributes[name] = value
        return SimpleNamespace(**attributes)

    def _declare_sequence(
        self, symbol: str, sequence: CallSequence[FloatSequence]
    ) -> LinkedFunction:
        """Register `sequence` and the offsets of its outputs, and return its declaration."""
        indices = sequence.field_indices
        declaration = LinkedFunction(
            symbol,
            tuple(sequence.parameters.values()),
            sequence.outputs_class,
            tuple(isinstance(index, slice) for index in indices),
        )
        starts = [index.start if isinstance(index, slice) else index for index in indices] or [0]
        for field_index, offset in enumerate([*starts, len(sequence.outputs)]):
            self.numbers[declaration.format_offset_symbol(field_index)] = offset
        self.sequences[symbol] = sequence
        return declaration

    def _iter_layout_numbers(self, shape_name: str) -> Iterator[tuple[str, int]]:
        """Yield (symbol, bytes) for the size and the field offsets of each class of record."""
        for record_class in iter_record_classes(self.program.arguments_class):
            dtype = get_record_dtype(record_class, self.program.constants[shape_name])
            yield format_layout_symbol(shape_name, record_class), dtype.itemsize
            for field, (_, offset, *_) in (dtype.fields or {}).items():
                yield format_layout_symbol(shape_name, record_class, field), offset


@cache
def _get_attribute_types(tuple_class: type) -> dict[str, type]:
    """Return the annotated type of each field and each property of a NamedTuple, by name."""
    return tuple_class.__annotations__ | {
        name: member.fget.__annotations__["return"]
        for name, member in vars(tuple_class).items()
        if isinstance(member, property)
    }
