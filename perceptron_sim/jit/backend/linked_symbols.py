"""The intrinsics through which compiled code reads and calls the symbols of jit/symbols.py."""

from functools import cache

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..symbols import LinkedFunction, LinkedNumber
from .intrinsics import I64, Intrinsic, IntrinsicDefinition, IRValues, define_intrinsic
from .numba_adapter import BaseContext, ConstantCall, Context, Signature, cgutils, emit_array_view
from .record_types import emit_constant_load

NUMBER_TYPES = {bool: types.boolean, int: types.int64, float: types.float64}
_OUTPUT_ARRAY_TYPE = types.Array(types.float64, 1, "C")


@cache
def build_number_load(number: LinkedNumber) -> ConstantCall:
    """Return the call that replaces each read of `number` in a compiled function."""

    def emit(builder: ir.IRBuilder) -> ir.Value:
        if number.value_type is float:
            return emit_constant_load(builder, number.symbol, ir.DoubleType())
        value = emit_constant_load(builder, number.symbol)
        return builder.icmp_signed("!=", value, I64(0)) if number.value_type is bool else value

    @intrinsic
    def load_number(_typing: Context) -> IntrinsicDefinition:
        return define_intrinsic(NUMBER_TYPES[number.value_type](), emit)

    return ConstantCall(load_number)


@cache
def build_function_call(function: LinkedFunction) -> Intrinsic:
    """Return an intrinsic that calls `function`, and returns views of its outputs."""
    is_sequence_field = function.is_sequence_field or (True,)
    field_types = [
        _OUTPUT_ARRAY_TYPE if is_sequence else types.float64 for is_sequence in is_sequence_field
    ]
    return_type = _OUTPUT_ARRAY_TYPE
    if function.outputs_class:
        return_type = types.BaseTuple.from_types(field_types, function.outputs_class)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: IRValues
    ) -> ir.Value:
        typed_values = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], strict=True)
        arguments = [
            context.cast(builder, value, value_type, NUMBER_TYPES.get(declared_type, value_type))
            for (value, value_type), declared_type in zip(
                typed_values, function.parameter_types, strict=True
            )
        ]
        with builder.goto_entry_block():  # Only there can LLVM replace the array by registers.
            offsets = [
                emit_constant_load(builder, function.format_offset_symbol(index))
                for index in range(len(field_types) + 1)
            ]
            outputs = builder.alloca(ir.DoubleType(), offsets[-1])
        _emit_external_call(builder, function.symbol, [outputs, *arguments])
        fields = []
        for is_sequence, start, stop in zip(is_sequence_field, offsets, offsets[1:], strict=False):
            pointer = builder.gep(outputs, [start])
            if is_sequence:
                extents = [builder.sub(stop, start)]
                view = emit_array_view(context, builder, _OUTPUT_ARRAY_TYPE, pointer, extents)
                fields.append(view)
            else:
                fields.append(builder.load(pointer))
        if function.outputs_class:
            return context.make_tuple(builder, return_type, fields)
        return fields[0]

    @intrinsic
    def call_function(_typing: Context, *arguments: types.Type) -> IntrinsicDefinition:
        return return_type(types.StarArgTuple.from_types(arguments)), generate

    return call_function


def _emit_external_call(builder: ir.IRBuilder, symbol: str, arguments: IRValues) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, symbol)
    function.attributes.add("nounwind")
    builder.call(function, arguments)
