"""The compiled implementations of jit/primitives.py, as portable LLVM IR.

An `@intrinsic` function runs during type inference. Its parameters are the numba types of the
arguments, and it returns the signature and a function that emits the IR for their values.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..machine import get_register_lane_count
from .numba_adapter import (
    BaseContext,
    Context,
    Signature,
    cgutils,
    emit_array_view,
    emit_dispatcher_call,
)

I32, I64 = ir.IntType(32), ir.IntType(64)
# The signature of an intrinsic, and the function that generates its code.
IntrinsicDefinition = tuple[Signature, Callable[..., ir.Value | None]]
_INTERLEAVE_COUNT = 4  # The vector registers that an interleaved loop processes per iteration.
_NO_UNROLL_HINT = ["llvm.loop.unroll.disable"]
Intrinsic = Callable[..., ir.Value]
IRValues = Sequence[ir.Value]


def define_intrinsic(
    signature: Signature, emit: Callable[..., ir.Value | None]
) -> IntrinsicDefinition:
    """Return `signature` and a numba code generator that calls `emit(builder, *arguments)`."""
    return signature, lambda _context, builder, _signature, values: emit(builder, *values)


def emit_multiply_add(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    """Emit x·y + z, as one instruction where the processor has it."""
    if isinstance(x.type, ir.VectorType):
        type_suffix = f"v{x.type.count}{x.type.element.intrinsic_name}"
    else:
        type_suffix = x.type.intrinsic_name
    function_type = ir.FunctionType(x.type, [x.type] * 3)
    function = cgutils.get_or_insert_function(
        builder.module, function_type, f"llvm.fmuladd.{type_suffix}"
    )
    return builder.call(function, [x, y, z])


def emit_shuffle(
    builder: ir.IRBuilder, vector: ir.Value, indices: Sequence[int], second: ir.Value | None = None
) -> ir.Value:
    """Emit a vector of the elements `indices` of `vector` concatenated with `second`."""
    mask = ir.Constant(ir.VectorType(I32, len(indices)), list(indices))
    return builder.shuffle_vector(vector, vector if second is None else second, mask)


# Scalars and arrays


@intrinsic
def polynomial(_typing: Context, x: types.Type, coefficients: types.Type) -> IntrinsicDefinition:
    """Evaluate a polynomial in `x` by Estrin's scheme, which has a short dependency chain."""

    def emit(builder: ir.IRBuilder, power: ir.Value, coefficient_tuple: ir.Value) -> ir.Value:
        terms = cgutils.unpack_tuple(builder, coefficient_tuple)
        if x == types.float32:
            terms = [builder.fptrunc(term, power.type) for term in terms]
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            unpaired_terms = terms[len(terms) // 2 * 2 :]
            terms = [
                emit_multiply_add(builder, high, power, low) for low, high in pairs
            ] + unpaired_terms
            power = builder.fmul(power, power)
        return terms[0]

    return define_intrinsic(x(x, coefficients), emit)


@intrinsic
def multiply_add(
    _typing: Context, x: types.Type, y: types.Type, z: types.Type
) -> IntrinsicDefinition:
    """Return xy + z in the type of `z`, as one instruction where the processor has it."""
    return define_intrinsic(z(z, z, z), emit_multiply_add)


@intrinsic
def power_of_two(_typing: Context, exponent: types.Type) -> IntrinsicDefinition:
    """Return 2^exponent for an integer-valued float64, by constructing its exponent bits."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        # Adding 2⁵² leaves the exponent plus its bias of 1023 in the low bits of the mantissa.
        biased = builder.bitcast(builder.fadd(value, value.type(2.0**52 + 1023)), I64)
        return builder.bitcast(builder.shl(biased, I64(52)), value.type)

    return define_intrinsic(types.float64(types.float64), emit)


@intrinsic
def split_float(_typing: Context, x: types.Type) -> IntrinsicDefinition:
    """Return (m, e) with x = m · 2^e and √½ ≤ m < √2, by integer arithmetic on the bits of x."""
    is_float32 = x == types.float32
    if is_float32:
        integer_type, mantissa_bits, sqrt_half_bits = I32, 23, 0x3F3504F3
    else:
        integer_type, mantissa_bits, sqrt_half_bits = I64, 52, 0x3FE6A09E667F3BCD

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        bits = builder.bitcast(value, integer_type)
        exponent = builder.ashr(
            builder.sub(bits, integer_type(sqrt_half_bits)), integer_type(mantissa_bits)
        )
        mantissa = builder.sub(bits, builder.shl(exponent, integer_type(mantissa_bits)))
        float_exponent = builder.sitofp(
            exponent if is_float32 else builder.trunc(exponent, I32), value.type
        )
        return cgutils.pack_array(builder, [builder.bitcast(mantissa, value.type), float_exponent])

    return define_intrinsic(types.UniTuple(x, 2)(x), emit)


@intrinsic
def view_memory(
    _typing: Context, address: types.Type, shape: types.Type, dtype: types.Type
) -> IntrinsicDefinition:
    """Return an array of `shape` and `dtype` that aliases the memory at `address`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: IRValues
    ) -> ir.Value:
        return emit_array_view(
            context, builder, array_type, values[0], cgutils.unpack_tuple(builder, values[1])
        )

    array_type = types.Array(dtype.dtype, len(shape), "C")
    return array_type(types.uintp, types.UniTuple(types.intp, len(shape)), dtype), generate


@intrinsic
def allocate_stack_array(_typing: Context, count: types.Type) -> IntrinsicDefinition:
    """Return an uninitialized float64 array of length `count` on the stack."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _signature: Signature, values: IRValues
    ) -> ir.Value:
        buffer = builder.alloca(ir.DoubleType(), values[0])
        return emit_array_view(context, builder, array_type, buffer, values)

    array_type = types.Array(types.float64, 1, "C")
    return array_type(types.intp), generate


@intrinsic
def get_address(_typing: Context, array: types.Type) -> IntrinsicDefinition:
    """Return the address of the first element of `array`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: IRValues
    ) -> ir.Value:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, I64)

    return types.uintp(array), generate


def _emit_dot_products(
    context: BaseContext,
    builder: ir.IRBuilder,
    argument_types: tuple[types.Type, ...],
    values: IRValues,
    row_count: int,
) -> list[ir.Value]:
    """Emit the dot products of a vector with `row_count` consecutive rows, as float64 values.

    `values` are the vector and the array of rows. Each accumulator spans several registers, which
    hides the latency of the additions. The vector's length must be a multiple of that span.
    """
    x, rows = (
        context.make_array(array_type)(context, builder, value)
        for array_type, value in zip(argument_types, values, strict=True)
    )
    is_float32 = argument_types[0].dtype == argument_types[1].dtype == types.float32
    element_type = ir.FloatType() if is_float32 else ir.DoubleType()
    # An accumulator has 256 bytes, or 128 if several of them must fit in the registers.
    accumulator_type = ir.VectorType(element_type, (64 if is_float32 else 32) // min(row_count, 2))
    accumulators = [cgutils.alloca_once(builder, accumulator_type) for _ in range(row_count)]
    iteration_count = builder.udiv(x.nitems, I64(accumulator_type.count))

    def load_vector(array: ir.Value, index: ir.Value) -> ir.Value:
        vector_type = ir.VectorType(array.data.type.pointee, accumulator_type.count)
        value = builder.load(
            builder.gep(builder.bitcast(array.data, vector_type.as_pointer()), [index]), align=4
        )
        return value if vector_type == accumulator_type else builder.fpext(value, accumulator_type)

    def sum_elements(value: ir.Value) -> ir.Value:
        while (half := value.type.count // 2) > 0:
            value = builder.fadd(
                *(emit_shuffle(builder, value, range(start, start + half)) for start in (0, half))
            )
        total = builder.extract_element(value, I32(0))
        return builder.fpext(total, ir.DoubleType()) if is_float32 else total

    for accumulator in accumulators:
        builder.store(accumulator_type(None), accumulator)
    with cgutils.for_range(builder, iteration_count) as loop:
        x_vector = load_vector(x, loop.index)
        for row, accumulator in enumerate(accumulators):
            row_offset = builder.mul(iteration_count, I64(row))
            row_vector = load_vector(rows, builder.add(loop.index, row_offset))
            total = emit_multiply_add(builder, x_vector, row_vector, builder.load(accumulator))
            builder.store(total, accumulator)
        latch = builder.block
    _set_loop_hints(latch, [_NO_UNROLL_HINT])  # Unrolling would spill an accumulator.
    return [sum_elements(builder.load(accumulator)) for accumulator in accumulators]


@intrinsic
def dot(_typing: Context, x: types.Type, y: types.Type) -> IntrinsicDefinition:
    """Return Σ xᵢyᵢ as a float64."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _signature: Signature, values: IRValues
    ) -> ir.Value:
        return _emit_dot_products(context, builder, (x, y), values, 1)[0]

    return types.float64(x, y), generate


@intrinsic
def dot_four_rows(_typing: Context, x: types.Type, rows: types.Type) -> IntrinsicDefinition:
    """Return the dot products of `x` with the first four `rows`, reading `x` only once."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _signature: Signature, values: IRValues
    ) -> ir.Value:
        return cgutils.pack_array(
            builder, _emit_dot_products(context, builder, (x, rows), values, 4)
        )

    return types.UniTuple(types.float64, 4)(x, rows), generate


@intrinsic
def prefetch(_typing: Context, address: types.Type) -> IntrinsicDefinition:
    """Prefetch the cache line at `address` for reading."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        read_access, max_locality, data_cache = I32(0), I32(3), I32(1)
        pointer = builder.inttoptr(value, cgutils.voidptr_t)
        builder.call(function, [pointer, read_access, max_locality, data_cache])

    return define_intrinsic(types.void(types.uintp), emit)


# Calls


class _DistinctMetadata(ir.values.MDValue):  # type: ignore[misc]
    """An LLVM `distinct` metadata node, which llvmlite has no class for."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, module: ir.Module) -> None:
        super().__init__(module, (), name=str(len(module.metadata)))

    def descr(self, buffer: list[str]) -> None:
        buffer.append("distinct ")
        super().descr(buffer)


def _set_loop_hints(latch: ir.Block, hints: Sequence[Sequence[object]]) -> None:
    """Attach `hints` as `llvm.loop` metadata to the loop whose last block is `latch`."""
    loop_id = _DistinctMetadata(latch.module)
    loop_id.operands = (loop_id, *map(latch.module.add_metadata, hints))
    latch.terminator.set_metadata("llvm.loop", loop_id)


def build_lane_loop(*hint_sets: dict[str, int], allow_unrolling: bool = False) -> Intrinsic:
    """Return a `for_each_lane` intrinsic that LLVM may vectorise without alias checks.

    Args:
        *hint_sets: One or two sets of `llvm.loop` hints, with underscores for dots. With two, the
            first is for full groups of four registers and the second for the remaining lanes.
        allow_unrolling: Whether LLVM may unroll the loop. A short loop that is fully unrolled is
            not vectorised.
    """

    @intrinsic
    def loop_over_lanes(
        _typing: Context, body: types.Type, count: types.Type, arguments: types.Type
    ) -> IntrinsicDefinition:
        argument_types = (
            types.intp,
            *(types.unliteral(argument_type) for argument_type in arguments),
        )
        body.dispatcher.compile(argument_types)

        def generate(
            context: BaseContext, builder: ir.IRBuilder, _signature: Signature, values: IRValues
        ) -> None:
            lane_count = values[1]
            boundaries = [I64(0), lane_count]
            if len(hint_sets) > 1:
                width = hint_sets[0].get("vectorize_width", get_register_lane_count())
                # The first loop ends at the last multiple of its interleaved width.
                boundaries.insert(1, builder.and_(lane_count, I64(-_INTERLEAVE_COUNT * width)))
            for hints, bounds in zip(hint_sets, pairwise(boundaries), strict=True):
                emit_loop(context, builder, hints, bounds, cgutils.unpack_tuple(builder, values[2]))

        def emit_loop(
            context: BaseContext,
            builder: ir.IRBuilder,
            hints: dict[str, int],
            bounds: tuple[ir.Value, ir.Value],
            body_arguments: IRValues,
        ) -> None:
            access_group = _DistinctMetadata(builder.module)
            loop_metadata = [
                ["llvm.loop." + name.replace("_", "."), I32(value)] for name, value in hints.items()
            ]
            loop_metadata.append(["llvm.loop.parallel_accesses", access_group])
            if not allow_unrolling:
                loop_metadata.append(_NO_UNROLL_HINT)
            with cgutils.for_range(builder, bounds[1], bounds[0]) as loop:
                call = emit_dispatcher_call(
                    context, builder, body.dispatcher, argument_types, [loop.index, *body_arguments]
                )
                call.set_metadata("llvm.access.group", access_group)
                call.attributes.add("alwaysinline")
                latch = builder.block
            _set_loop_hints(latch, loop_metadata)

        return types.void(body, types.intp, arguments), generate

    return loop_over_lanes


_NO_INTERLEAVE_HINT = {"interleave_count": 1}
_INTERLEAVE_FOUR_HINT = {"interleave_count": _INTERLEAVE_COUNT}
_FLOAT32_WIDTH_HINT = {"vectorize_width": 2 * get_register_lane_count()}
for_each_lane = build_lane_loop(_NO_INTERLEAVE_HINT)
for_each_lane_interleaved = build_lane_loop(_INTERLEAVE_FOUR_HINT, _NO_INTERLEAVE_HINT)
for_each_lane32 = build_lane_loop(_NO_INTERLEAVE_HINT | _FLOAT32_WIDTH_HINT)
for_each_lane32_interleaved = build_lane_loop(
    _INTERLEAVE_FOUR_HINT | _FLOAT32_WIDTH_HINT, _NO_INTERLEAVE_HINT | _FLOAT32_WIDTH_HINT
)
