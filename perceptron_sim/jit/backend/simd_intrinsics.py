"""The compiled implementations of jit/simd.py, which documents them.

The intrinsics follow the conventions of intrinsics.py.
"""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from ..machine import has_cpu_feature
from ..simd import TABLE_INDEX_BITS, VECTOR_WIDTH
from .intrinsics import I32, Intrinsic, IntrinsicDefinition, define_intrinsic, emit_shuffle
from .numba_adapter import Context, DataModelManager, cgutils

_FLOAT_VECTOR_IR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
_WORD_VECTOR_IR = ir.VectorType(I32, VECTOR_WIDTH)


class _VectorType(types.Type):  # type: ignore[misc]
    """The numba type of a SIMD vector with the LLVM type `ir_type`."""

    def __init__(self, ir_type: ir.VectorType) -> None:
        self.ir_type = ir_type
        super().__init__(f"Vector({ir_type})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: DataModelManager, vector: _VectorType) -> None:
        super().__init__(manager, vector, vector.ir_type)


float_vector_type, word_vector_type = _VectorType(_FLOAT_VECTOR_IR), _VectorType(_WORD_VECTOR_IR)


def _emit_broadcast(
    builder: ir.IRBuilder, scalar: ir.Value, vector_type: ir.VectorType
) -> ir.Value:
    """Emit a vector of `vector_type` with `scalar` in every element."""
    return emit_shuffle(
        builder, builder.insert_element(vector_type(None), scalar, I32(0)), [0] * vector_type.count
    )


def _get_vector_pointer(
    builder: ir.IRBuilder, address: ir.Value, offset: ir.Value, vector_type: ir.VectorType
) -> ir.Value:
    """Emit a pointer to the vector that starts `offset` elements after the integer `address`."""
    start = builder.inttoptr(address, vector_type.element.as_pointer())
    return builder.bitcast(builder.gep(start, [offset], inbounds=True), vector_type.as_pointer())


def _swap_blocks(
    builder: ir.IRBuilder, x: ir.Value, y: ir.Value, span: int
) -> tuple[ir.Value, ir.Value]:
    """Exchange the odd blocks of `span` elements in `x` with the even blocks in `y`.

    This is one stage of a transposition.
    """
    low = [k if not k & span else VECTOR_WIDTH + k - span for k in range(VECTOR_WIDTH)]
    high = [k + span if not k & span else VECTOR_WIDTH + k for k in range(VECTOR_WIDTH)]
    return emit_shuffle(builder, x, low, y), emit_shuffle(builder, x, high, y)


def _emit_call(builder: ir.IRBuilder, name: str, *values: ir.Value) -> ir.Value:
    """Emit a call of the LLVM intrinsic `name`, whose result has its first argument's type."""
    function_type = ir.FunctionType(values[0].type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def _build_load_intrinsic(vector_type: _VectorType) -> Intrinsic:
    """Return an intrinsic that loads an unaligned `vector_type` from (address, offset)."""

    @intrinsic
    def load_vector(
        _typing: Context, address: types.Type, offset: types.Type
    ) -> IntrinsicDefinition:
        def emit(builder: ir.IRBuilder, start: ir.Value, index: ir.Value) -> ir.Value:
            return builder.load(
                _get_vector_pointer(builder, start, index, vector_type.ir_type), align=1
            )

        return define_intrinsic(vector_type(types.uintp, types.intp), emit)

    return load_vector


load_floats = _build_load_intrinsic(float_vector_type)
load_words = _build_load_intrinsic(word_vector_type)


@intrinsic
def store_vector(
    _typing: Context, address: types.Type, offset: types.Type, vector: types.Type
) -> IntrinsicDefinition:
    def emit(builder: ir.IRBuilder, start: ir.Value, index: ir.Value, value: ir.Value) -> None:
        builder.store(value, _get_vector_pointer(builder, start, index, value.type), align=32)

    return define_intrinsic(types.void(types.uintp, types.intp, vector), emit)


@intrinsic
def transpose_words(
    _typing: Context,
    source: types.Type,
    source_stride: types.Type,
    row_count: types.Type,
    target: types.Type,
    target_stride: types.Type,
) -> IntrinsicDefinition:
    def emit(
        builder: ir.IRBuilder,
        source: ir.Value,
        source_stride: ir.Value,
        row_count: ir.Value,
        target: ir.Value,
        target_stride: ir.Value,
    ) -> None:
        row_indices = [source_stride.type(k) for k in range(VECTOR_WIDTH)]
        rows = []
        for index in row_indices:
            is_valid = builder.icmp_signed("<", index, row_count)
            offset = builder.mul(builder.select(is_valid, index, row_indices[0]), source_stride)
            pointer = _get_vector_pointer(builder, source, offset, _WORD_VECTOR_IR)
            rows.append(builder.load(pointer, align=4))
        span = 1
        while span < VECTOR_WIDTH:
            for k in range(VECTOR_WIDTH):
                if not k & span:
                    rows[k], rows[k + span] = _swap_blocks(builder, rows[k], rows[k + span], span)
            span *= 2
        for index, row in zip(row_indices, rows, strict=True):
            offset = builder.mul(index, target_stride)
            pointer = _get_vector_pointer(builder, target, offset, _WORD_VECTOR_IR)
            builder.store(row, pointer, align=4)

    return define_intrinsic(
        types.void(types.uintp, types.intp, types.intp, types.uintp, types.intp), emit
    )


@intrinsic
def splat(_typing: Context, x: types.Type) -> IntrinsicDefinition:
    if x in types.integer_domain:
        vector_type, element_type = word_vector_type, types.uint32
    else:
        vector_type, element_type = float_vector_type, types.float32
    return define_intrinsic(
        vector_type(element_type),
        lambda builder, value: _emit_broadcast(builder, value, vector_type.ir_type),
    )


@intrinsic
def add_vectors(_typing: Context, x: types.Type, y: types.Type) -> IntrinsicDefinition:
    return define_intrinsic(
        x(x, x), ir.IRBuilder.fadd if x == float_vector_type else ir.IRBuilder.add
    )


@intrinsic
def shift_right(_typing: Context, bits: types.Type, count: types.Type) -> IntrinsicDefinition:
    is_vector_shift = count == word_vector_type

    def emit(builder: ir.IRBuilder, value: ir.Value, shift: ir.Value) -> ir.Value:
        if not is_vector_shift:
            shift = _emit_broadcast(builder, shift, _WORD_VECTOR_IR)
        return builder.lshr(value, shift)

    shift_type = word_vector_type if is_vector_shift else types.uint32
    return define_intrinsic(word_vector_type(word_vector_type, shift_type), emit)


@intrinsic
def exchange_bits(
    _typing: Context, x: types.Type, y: types.Type, span: types.Type, mask: types.Type
) -> IntrinsicDefinition:
    def emit(
        builder: ir.IRBuilder, first: ir.Value, second: ir.Value, *scalars: ir.Value
    ) -> ir.Value:
        shift, mask_vector = (
            _emit_broadcast(builder, scalar, _WORD_VECTOR_IR) for scalar in scalars
        )

        def blend_bits(inside_mask: ir.Value, outside_mask: ir.Value) -> ir.Value:
            return builder.xor(
                outside_mask, builder.and_(builder.xor(inside_mask, outside_mask), mask_vector)
            )

        new_first = blend_bits(first, builder.shl(second, shift))
        new_second = blend_bits(builder.lshr(first, shift), second)
        return cgutils.pack_array(builder, (new_first, new_second))

    return define_intrinsic(
        types.UniTuple(word_vector_type, 2)(
            word_vector_type, word_vector_type, types.uint32, types.uint32
        ),
        emit,
    )


@intrinsic
def count_differing_bits(
    _typing: Context, x: types.Type, y: types.Type, mask: types.Type
) -> IntrinsicDefinition:
    def emit(
        builder: ir.IRBuilder, first: ir.Value, second: ir.Value, mask_vector: ir.Value
    ) -> ir.Value:
        differing = builder.and_(builder.xor(first, second), mask_vector)
        pairs = builder.bitcast(differing, ir.VectorType(ir.IntType(64), VECTOR_WIDTH // 2))
        return builder.bitcast(
            _emit_call(builder, f"llvm.ctpop.v{VECTOR_WIDTH // 2}i64", pairs), _WORD_VECTOR_IR
        )

    return define_intrinsic(
        word_vector_type(word_vector_type, word_vector_type, word_vector_type), emit
    )


@intrinsic
def look_up_entries(_typing: Context, table: types.Type, bits: types.Type) -> IntrinsicDefinition:
    def emit(builder: ir.IRBuilder, entries: ir.Value, indices: ir.Value) -> ir.Value:
        if has_cpu_feature("avx512f"):
            return _emit_call(builder, "llvm.x86.avx512.permvar.sf.512", entries, indices)
        if has_cpu_feature("avx"):
            return _emit_call(builder, "llvm.x86.avx.vpermilvar.ps.256", entries, indices)
        choices = [
            emit_shuffle(builder, entries, [k] * VECTOR_WIDTH) for k in range(2**TABLE_INDEX_BITS)
        ]
        for bit in range(TABLE_INDEX_BITS):
            is_clear = builder.icmp_unsigned(
                "==", builder.and_(indices, _WORD_VECTOR_IR(1 << bit)), _WORD_VECTOR_IR(0)
            )
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [builder.select(is_clear, *pair) for pair in pairs]
        return choices[0]

    return define_intrinsic(float_vector_type(float_vector_type, word_vector_type), emit)


@intrinsic
def build_sign_table(_typing: Context, bit: types.Type) -> IntrinsicDefinition:
    def emit(builder: ir.IRBuilder, bit_index: ir.Value) -> ir.Value:
        bits = builder.lshr(
            _WORD_VECTOR_IR([*range(VECTOR_WIDTH)]),
            _emit_broadcast(builder, bit_index, _WORD_VECTOR_IR),
        )
        is_clear = builder.icmp_unsigned(
            "==", builder.and_(bits, _WORD_VECTOR_IR(1)), _WORD_VECTOR_IR(0)
        )
        return builder.select(is_clear, _FLOAT_VECTOR_IR(1.0), _FLOAT_VECTOR_IR(-1.0))

    return define_intrinsic(float_vector_type(types.uint32), emit)


@intrinsic
def move_to_top_bits(_typing: Context, bits: types.Type, bit: types.Type) -> IntrinsicDefinition:
    def emit(builder: ir.IRBuilder, value: ir.Value, bit_index: ir.Value) -> ir.Value:
        def emit_shift_and_mask(source: ir.Value) -> ir.Value:
            high = builder.shl(
                source, _emit_broadcast(builder, builder.sub(I32(30), bit_index), _WORD_VECTOR_IR)
            )
            return builder.bitcast(builder.and_(high, _WORD_VECTOR_IR(3 << 30)), _FLOAT_VECTOR_IR)

        if has_cpu_feature("avx512f"):  # One table lookup is cheaper than a shift and a mask.
            table = emit_shift_and_mask(_WORD_VECTOR_IR([*range(VECTOR_WIDTH)]))
            return _emit_call(builder, "llvm.x86.avx512.permvar.sf.512", table, value)
        return emit_shift_and_mask(value)

    return define_intrinsic(float_vector_type(word_vector_type, types.uint32), emit)


@intrinsic
def xor_vectors(_typing: Context, x: types.Type, y: types.Type) -> IntrinsicDefinition:
    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        bits = (builder.bitcast(value, _WORD_VECTOR_IR) for value in values)
        return builder.bitcast(builder.xor(*bits), x.ir_type)

    return define_intrinsic(x(x, x), emit)


@intrinsic
def sum_elements(_typing: Context, vectors: types.Type) -> IntrinsicDefinition:
    vector_count = len(vectors)
    is_float = vectors.dtype == float_vector_type
    emit_add = ir.IRBuilder.fadd if is_float else ir.IRBuilder.add

    def emit(builder: ir.IRBuilder, vector_tuple: ir.Value) -> ir.Value:
        partial_sums, span = cgutils.unpack_tuple(builder, vector_tuple), 1
        # Invariant: element k of a partial sum belongs to its source vector number k mod span.
        while span < VECTOR_WIDTH:
            pairs = zip(partial_sums[::2], [*partial_sums[1::2], partial_sums[-1]], strict=False)
            partial_sums = [emit_add(builder, *_swap_blocks(builder, x, y, span)) for x, y in pairs]
            span *= 2
        sums = [
            builder.extract_element(partial_sums[k // VECTOR_WIDTH], I32(k % VECTOR_WIDTH))
            for k in range(vector_count)
        ]
        return cgutils.pack_array(builder, sums)

    return define_intrinsic(
        types.UniTuple(types.float32 if is_float else types.int32, vector_count)(vectors), emit
    )
