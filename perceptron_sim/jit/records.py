"""Declarations of a kernel's data, as classes whose annotations mypy checks.

A `Record` has a fixed size, and a kernel may modify it. Its annotations define its NumPy dtype:

    class State(Record):
        components: Annotated[Row, "unit_count", "axis_count"]  # float64 [unit, axis, lane]
        count: int

A dimension is an integer or the name of an attribute of the kernel's `shape`. `KernelArguments`
declare what a kernel is called with: scalars, arrays of any size, and records. A `ClassVar` of
either class occupies no memory. It is one of the kernel's constants (see `KernelProgram`), which
specialised code folds, as in `state.shape.unit_count`.
"""

import typing
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache
from typing import Annotated, ClassVar, Generic, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from ..arrays import ScalarType, allocate_aligned_zeros

# The dimension with one element per student of a group. It is always the last one.
LANE_DIMENSION = "lane_count"
# Marks an argument that checkpoints omit.
UNSAVED = "unsaved"
# Marks a row that each step writes before reading it, so that it need not persist between steps.
SCRATCH = "scratch"

Float64Buffer = NDArray[np.float64]
Row = Annotated[NDArray[np.float64], LANE_DIMENSION]
ScratchRow = Annotated[Row, SCRATCH]
Row32 = Annotated[NDArray[np.float32], LANE_DIMENSION]
WordRow = Annotated[NDArray[np.uint64], LANE_DIMENSION]
IndexRow = Annotated[NDArray[np.int64], LANE_DIMENSION]
CountRow = Annotated[NDArray[np.int32], LANE_DIMENSION]

Array1 = np.ndarray[tuple[int], np.dtype[ScalarType]]
Array2 = np.ndarray[tuple[int, int], np.dtype[ScalarType]]
Array3 = np.ndarray[tuple[int, int, int], np.dtype[ScalarType]]
Array4 = np.ndarray[tuple[int, int, int, int], np.dtype[ScalarType]]


class Record:
    """Base class of declared records. In Python, an instance is a view of a structured array."""

    def __init__(self, memory: NDArray[np.void], constants: Mapping[str, object] = {}) -> None:
        vars(self).update(constants, _memory=memory, _constants=constants)

    if not typing.TYPE_CHECKING:  # Otherwise mypy would accept any attribute name.

        def __getattr__(self, name):  # noqa: ANN001, ANN204
            value = self._memory[name]
            if value.dtype.names:
                value = Record(value, self._constants)
            elif not value.ndim:
                return value[()]
            vars(self)[name] = value  # A view stays valid, so it can be cached.
            return value

        def __setattr__(self, name, value):  # noqa: ANN001, ANN204
            self._memory[name] = value


RecordT = TypeVar("RecordT", bound=Record)


class RecordArray(Generic[RecordT]):
    """A contiguous, zero-initialized array of `count` records of one class."""

    def __init__(self, record_class: type[RecordT], shape: object, count: int = 1) -> None:
        self.record_class = record_class
        self.memory = allocate_aligned_zeros((count,), get_record_dtype(record_class, shape))
        # The values of the ClassVars, which only an interpreted kernel reads from here.
        self.constants: Mapping[str, object] = {}
        # A view in which each field has a leading dimension that indexes the records.
        self.all_records = record_class(self.memory)

    def __len__(self) -> int:
        return len(self.memory)

    def __getitem__(self, index: int) -> RecordT:
        return self.record_class(self.memory[index, ...], self.constants)


class RecordField(NamedTuple):
    """The declaration of one field of a record."""

    element_type: np.dtype[np.generic] | type[Record]
    dimensions: tuple[object, ...]  # integers, or names of attributes of the shape
    is_scratch: bool


def get_record_fields(record_class: type) -> dict[str, RecordField]:
    """Return the fields that `record_class` declares or inherits, by name."""
    return _build_record_fields(record_class)


@cache
def _build_record_fields(record_class: type) -> dict[str, RecordField]:
    fields = {}
    for name, annotation, metadata in _collect_annotations(record_class):
        dimensions = [item for item in metadata if item != SCRATCH]
        dimensions.sort(key=lambda dimension: dimension == LANE_DIMENSION)  # Lanes come last.
        if isinstance(annotation, type) and issubclass(annotation, Record):
            fields[name] = RecordField(annotation, (), False)
        else:
            dtype = _get_element_dtype(annotation)
            fields[name] = RecordField(dtype, tuple(dimensions), SCRATCH in metadata)
    return fields


def get_record_dtype(record_class: type, shape: object) -> np.dtype[np.void]:
    """Return the aligned structured dtype of `record_class`, with dimensions read from `shape`."""
    return _build_record_dtype(record_class, shape)


@lru_cache(256)
def _build_record_dtype(record_class: type, shape: object) -> np.dtype[np.void]:
    fields: list[tuple[str, np.dtype[np.generic], tuple[object, ...]]] = []
    for name, (element_type, dimensions, _) in get_record_fields(record_class).items():
        if not isinstance(element_type, np.dtype):
            element_type = get_record_dtype(element_type, shape)
        extents = tuple(
            getattr(shape, dimension) if isinstance(dimension, str) else dimension
            for dimension in dimensions
        )
        fields.append((name, element_type, extents))
    # Rows come first, so that each begins on a cache line if the record does.
    fields.sort(key=lambda field: not field[2] or field[2][-1] != getattr(shape, LANE_DIMENSION, 0))
    return np.dtype(fields, align=True)


def get_persistent_dtype(record_class: type, shape: object) -> np.dtype[np.void]:
    """Return the record's dtype restricted to its non-SCRATCH rows, at their original offsets."""
    rows = [
        name
        for name, field in get_record_fields(record_class).items()
        if LANE_DIMENSION in field.dimensions and not field.is_scratch
    ]
    return get_record_dtype(record_class, shape)[rows]


@cache
def _collect_annotations(declared_class: type) -> list[tuple[str, object, tuple[object, ...]]]:
    """Return (name, type, `Annotated` metadata) of each field, including inherited ones.

    ClassVars are omitted.
    """
    fields: dict[str, tuple[str, object, tuple[object, ...]]] = {}
    for base in reversed(declared_class.__mro__):
        for name, annotation in getattr(base, "__annotations__", {}).items():
            if typing.get_origin(annotation) is Annotated:
                fields[name] = name, annotation.__origin__, annotation.__metadata__
            elif typing.get_origin(annotation) is not ClassVar:
                fields[name] = name, annotation, ()
    return [*fields.values()]


def _get_element_dtype(annotation: object) -> np.dtype[np.generic]:
    """Return the scalar dtype of `annotation`: float64 for `float` or for a float64 array."""
    while arguments := typing.get_args(annotation):
        annotation = arguments[-1]
    return np.dtype(cast(type, annotation))


class ArgumentSlot(NamedTuple):
    """The position and type of one argument among the 64-bit words passed to a kernel."""

    name: str
    word_offset: int  # The index of a scalar's word, or of an array's address and shape.
    dimension_count: int  # 0 for a scalar.
    element_type: np.dtype[np.generic] | type[Record]
    is_saved: bool  # Whether checkpoints store the argument.


def get_argument_layout(arguments_class: type) -> dict[str, ArgumentSlot]:
    """Return the slot of each argument that `arguments_class` declares, by name."""
    return _build_argument_layout(arguments_class)


@cache
def _build_argument_layout(arguments_class: type) -> dict[str, ArgumentSlot]:
    layout, word_offset = {}, 0
    for name, annotation, metadata in _collect_annotations(arguments_class):
        type_arguments = typing.get_args(annotation)
        if typing.get_origin(annotation) is RecordArray:
            dimension_count, element_type = 1, type_arguments[0]
        else:
            dimension_count = len(typing.get_args(type_arguments[0])) if type_arguments else 0
            element_type = _get_element_dtype(annotation)
        layout[name] = ArgumentSlot(
            name, word_offset, dimension_count, element_type, UNSAVED not in metadata
        )
        word_offset += 1 + dimension_count
    return layout


class KernelArguments:
    """Base class of declared kernel arguments. An unset argument is 0 or an empty array.

    Setting an attribute also writes it to `_words`, the buffer that compiled code reads.
    """

    def __init__(self, **values: object) -> None:
        layout = get_argument_layout(type(self))
        words = np.zeros(sum(1 + slot.dimension_count for slot in layout.values()), np.int64)
        vars(self).update(_layout=layout, _words=words, _address=words.ctypes.data)
        for name, value in values.items():
            setattr(self, name, value)

    if not typing.TYPE_CHECKING:  # Otherwise mypy would accept any attribute name.

        def __setattr__(self, name, value):  # noqa: ANN001, ANN204
            _store_argument(self._words, self._layout[name], value)
            vars(self)[name] = value  # This reference also keeps an array's memory alive.


def _store_argument(words: NDArray[np.int64], slot: ArgumentSlot, value: object) -> None:
    """Write a scalar `value`, or the address and shape of an array, to its `slot` in `words`."""
    array = value.memory if isinstance(value, RecordArray) else value
    if not slot.dimension_count:
        words.view(cast(np.dtype[np.generic], slot.element_type))[slot.word_offset] = value
        return
    assert isinstance(array, np.ndarray) and array.flags.c_contiguous, slot
    assert array.ndim == slot.dimension_count, slot
    assert array.dtype.names or array.dtype == slot.element_type, slot
    words[slot.word_offset : slot.word_offset + 1 + array.ndim] = array.ctypes.data, *array.shape


ArgumentsT = TypeVar("ArgumentsT", bound=KernelArguments)


def copy_arguments(arguments: ArgumentsT) -> ArgumentsT:
    """Return a shallow copy of `arguments`, which shares their arrays."""
    attributes = vars(arguments)
    return type(arguments)(
        **{name: attributes[name] for name in attributes["_layout"] if name in attributes}
    )


def iter_argument_arrays(
    arguments: KernelArguments,
) -> Iterator[tuple[ArgumentSlot, NDArray[np.generic]]]:
    """Yield (slot, array) for each array argument that has been set."""
    for name, slot in vars(arguments)["_layout"].items():
        if slot.dimension_count and name in vars(arguments):
            value = vars(arguments)[name]
            yield slot, value.memory if isinstance(value, RecordArray) else value


def _get_members(declared_class: type) -> Mapping[str, RecordField | ArgumentSlot]:
    """Return the fields of a record or the slots of kernel arguments. Other classes have none."""
    if issubclass(declared_class, Record):
        return get_record_fields(declared_class)
    is_arguments_class = issubclass(declared_class, KernelArguments)
    return get_argument_layout(declared_class) if is_arguments_class else {}


def iter_record_classes(declared_class: type) -> Iterator[type[Record]]:
    """Yield the class of each record that kernel arguments or a record contain, outermost first."""
    for member in _get_members(declared_class).values():
        if not isinstance(member.element_type, np.dtype):
            yield member.element_type
            yield from iter_record_classes(member.element_type)


@cache
def describe_declaration(declared_class: type) -> str:
    """Return a text that identifies a class, its members, and the records that it contains."""
    classes = declared_class, *iter_record_classes(declared_class)
    return repr([(owner.__name__, _get_members(owner)) for owner in classes])


class Kernel(ABC):
    """A function of `KernelArguments`. Compiled code releases the GIL while it runs."""

    def __call__(self, arguments: KernelArguments) -> None:
        self.prepare()
        self.run(arguments)

    def prepare(self) -> None:  # noqa: B027
        """Do any pending compilation, which may take seconds."""

    @abstractmethod
    def run(self, arguments: KernelArguments, /) -> None:
        """Run the kernel without compiling anything."""


class KernelProgram(NamedTuple):
    """The entry function, argument declaration and constants that define one kernel."""

    # The plain Python function that takes an instance of `arguments_class`.
    entry: Callable[..., None]
    arguments_class: type[KernelArguments]
    # The values of the ClassVars by name. The entry "shape" sets the dimensions of the records. The
    # numbers and call sequences in a NamedTuple are link-time constants (see symbols.py).
    constants: Mapping[str, object] = {}
    # Numbers, such as "shape.lane_count", that numba must know. Each value is compiled separately.
    compile_time_names: tuple[str, ...] = ()

    def run_interpreted(self, arguments: KernelArguments) -> None:
        """Run the entry as plain Python."""
        vars(arguments).update(self.constants)
        for value in vars(arguments).values():
            if isinstance(value, RecordArray):
                value.constants = self.constants
        with np.errstate(all="ignore"):
            self.entry(arguments)
