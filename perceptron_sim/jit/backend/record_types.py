"""The numba types through which compiled code reads `KernelArguments` and `Record`s.

Each is a pointer. The layout of a record is not part of its type, but is read from link-time
constants, so that compiled code is valid for every shape.
"""

import operator
from collections.abc import Callable

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from ..records import get_argument_layout, get_record_fields
from ..symbols import SHAPE, format_constant_symbol, format_layout_symbol
from .numba_adapter import BaseContext, Signature, define_attributes, emit_array_view

BYTE_POINTER = ir.IntType(8).as_pointer()
_WORD_TYPE = ir.IntType(64)


def emit_constant_load(
    builder: ir.IRBuilder, symbol: str, value_type: ir.Type = _WORD_TYPE
) -> ir.Value:
    """Emit a load of the link-time constant `symbol`."""
    if symbol not in builder.module.globals:
        ir.GlobalVariable(builder.module, value_type, symbol).global_constant = True
    return builder.load(builder.module.globals[symbol])


class _DeclaredType(types.Type):  # type: ignore[misc]
    """A type that is defined by a class and by the name of the shape of its records."""

    def __init__(self, declared_class: type, shape_name: str = SHAPE) -> None:
        self.declared_class, self.shape_name = declared_class, shape_name
        class_name = f"{declared_class.__module__}.{declared_class.__qualname__}"
        super().__init__(f"{type(self).__name__}({class_name}, {shape_name})")


class ArgumentsType(_DeclaredType):
    """A pointer to the words of a kernel's arguments."""


class RecordType(_DeclaredType):
    """A pointer to a record."""

    def emit_size(self, builder: ir.IRBuilder) -> ir.Value:
        """Emit the record's size in bytes."""
        return emit_constant_load(
            builder, format_layout_symbol(self.shape_name, self.declared_class)
        )


class _RecordArrayType(_DeclaredType):
    """A pointer to two words of a kernel's arguments: the address and the number of records."""

    @property
    def element_type(self) -> RecordType:
        return RecordType(self.declared_class, self.shape_name)


for _pointer_type in (ArgumentsType, RecordType, _RecordArrayType):
    register_model(_pointer_type)(models.OpaqueModel)


def _get_numeric_type(dtype: np.dtype[np.generic], dimension_count: int) -> types.Type:
    """Return numba's type for a scalar or a C-contiguous array of `dtype`."""
    scalar_type = numba.from_dtype(dtype)
    return types.Array(scalar_type, dimension_count, "C") if dimension_count else scalar_type


# Kernel arguments


def _resolve_argument(owner: ArgumentsType, name: str) -> types.Type | None:
    """Return the type of `args.NAME`, or None if there is no such argument."""
    slot = get_argument_layout(owner.declared_class).get(name)
    if slot is None:
        return None
    if isinstance(slot.element_type, np.dtype):
        return _get_numeric_type(slot.element_type, slot.dimension_count)
    return _RecordArrayType(slot.element_type, owner.shape_name)


def _emit_word_load(builder: ir.IRBuilder, pointer: ir.Value, index: int) -> ir.Value:
    """Emit a load of an argument word. Those never change during a call, so it can be hoisted."""
    words = builder.bitcast(pointer, _WORD_TYPE.as_pointer())
    instruction = builder.load(builder.gep(words, [_WORD_TYPE(index)]))
    instruction.set_metadata("invariant.load", builder.module.add_metadata([]))
    return instruction


def _emit_argument(
    context: BaseContext, builder: ir.IRBuilder, owner: ArgumentsType, pointer: ir.Value, name: str
) -> ir.Value:
    """Emit the value of `args.NAME`: a scalar, an array or an array of records."""
    slot = get_argument_layout(owner.declared_class)[name]
    argument_type = _resolve_argument(owner, name)
    pointer = builder.gep(pointer, [_WORD_TYPE(8 * slot.word_offset)])
    if isinstance(argument_type, _RecordArrayType):
        return pointer
    words = [_emit_word_load(builder, pointer, k) for k in range(1 + slot.dimension_count)]
    if slot.dimension_count:
        return emit_array_view(context, builder, argument_type, words[0], words[1:])
    return builder.bitcast(words[0], context.get_value_type(argument_type))


define_attributes(ArgumentsType, _resolve_argument, _emit_argument)


@type_callable(len)
def _type_record_count(_context: object) -> Callable[[types.Type], types.Type | None]:
    return lambda records: types.intp if isinstance(records, _RecordArrayType) else None


@lower_builtin(len, _RecordArrayType)
def _emit_record_count(
    _context: BaseContext, builder: ir.IRBuilder, _signature: Signature, values: list[ir.Value]
) -> ir.Value:
    return _emit_word_load(builder, values[0], 1)


@type_callable(operator.getitem)
def _type_record(_context: object) -> Callable[[types.Type, types.Type], types.Type | None]:
    return lambda records, _: (
        records.element_type if isinstance(records, _RecordArrayType) else None
    )


@lower_builtin(operator.getitem, _RecordArrayType, types.Integer)
def _emit_record(
    _context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
) -> ir.Value:
    """Emit `records[index]`, for a non-negative 64-bit index."""
    first_record = builder.inttoptr(_emit_word_load(builder, values[0], 0), BYTE_POINTER)
    offset = builder.mul(values[1], signature.return_type.emit_size(builder))
    return builder.gep(first_record, [offset], inbounds=True)


# The fields of a record


def _resolve_field(owner: RecordType, name: str) -> types.Type | None:
    """Return the type of `record.NAME`, or None if there is no such field."""
    field = get_record_fields(owner.declared_class).get(name)
    if field is None:
        return None
    if isinstance(field.element_type, np.dtype):
        return _get_numeric_type(field.element_type, len(field.dimensions))
    return RecordType(field.element_type, owner.shape_name)


def _emit_field_pointer(
    context: BaseContext, builder: ir.IRBuilder, owner: RecordType, pointer: ir.Value, name: str
) -> ir.Value:
    """Emit a pointer to the field `name`, or to its first element if it is an array."""
    symbol = format_layout_symbol(owner.shape_name, owner.declared_class, name)
    pointer = builder.gep(pointer, [emit_constant_load(builder, symbol)], inbounds=True)
    element_type = get_record_fields(owner.declared_class)[name].element_type
    if not isinstance(element_type, np.dtype):
        return pointer
    scalar_type = context.get_data_type(numba.from_dtype(element_type))
    return builder.bitcast(pointer, scalar_type.as_pointer())


def _emit_field(
    context: BaseContext, builder: ir.IRBuilder, owner: RecordType, pointer: ir.Value, name: str
) -> ir.Value:
    """Emit the value of `record.NAME`: a scalar, a view of an array or a nested record."""
    field_type = _resolve_field(owner, name)
    pointer = _emit_field_pointer(context, builder, owner, pointer, name)
    if not isinstance(field_type, types.Array):
        return pointer if isinstance(field_type, RecordType) else builder.load(pointer)
    extents = [
        emit_constant_load(builder, format_constant_symbol(owner.shape_name, dimension))
        if isinstance(dimension, str)
        else _WORD_TYPE(dimension)
        for dimension in get_record_fields(owner.declared_class)[name].dimensions
    ]
    return emit_array_view(context, builder, field_type, pointer, extents)


define_attributes(RecordType, _resolve_field, _emit_field, _emit_field_pointer)
