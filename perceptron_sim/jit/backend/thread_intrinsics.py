"""The GPU implementations of jit/threads.py, and of the loops in jit/primitives.py.

The intrinsics follow the conventions of intrinsics.py.
"""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..lane_copies import LOAD_LANE_SYMBOL, STORE_LANE_SYMBOL
from ..threads import WARP_SIZE
from .intrinsics import I32, I64, IntrinsicDefinition, build_lane_loop, define_intrinsic
from .numba_adapter import Context, cgutils
from .record_types import RecordType

# The shared memory through which the warps of a large thread group exchange partial sums.
SHARED_MEMORY_SYMBOL = "psim_partial_sums"
_SHARED_ADDRESS_SPACE = 3  # LLVM's address space for a block's shared memory.
_MAX_SUM_COUNT = 4  # The maximum number of values in one call of `sum_over_thread_group`.
_MAX_WARPS_PER_BLOCK = 32

# A GPU thread has no vector registers. Interleaving iterations hides the latency of its loads.
for_each_lane = for_each_lane_interleaved = for_each_lane32 = for_each_lane32_interleaved = (
    build_lane_loop({"vectorize_width": 1, "interleave_count": 4}, allow_unrolling=True)
)


def _emit_call(
    builder: ir.IRBuilder, name: str, return_type: ir.Type, *values: ir.Value
) -> ir.Value:
    function_type = ir.FunctionType(return_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def _read_special_register(builder: ir.IRBuilder, name: str) -> ir.Value:
    """Emit a read of the x component of the PTX special register `name`, such as "tid"."""
    return _emit_call(builder, f"llvm.nvvm.read.ptx.sreg.{name}.x", I32)


@intrinsic
def get_thread_index(_typing: Context) -> IntrinsicDefinition:
    """Return the index of the calling thread among all threads of the launch."""

    def emit(builder: ir.IRBuilder) -> ir.Value:
        block_index = _read_special_register(builder, "ctaid")
        block_size = _read_special_register(builder, "ntid")
        index_in_block = _read_special_register(builder, "tid")
        return builder.zext(builder.add(builder.mul(block_index, block_size), index_in_block), I64)

    return define_intrinsic(types.intp(), emit)


@intrinsic
def prevent_hoisting(_typing: Context, number: types.Integer) -> IntrinsicDefinition:
    """Return `number` through an inline-assembly move that LLVM cannot hoist or remove."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        function_type = ir.FunctionType(I64, [I64])
        return builder.asm(function_type, "mov.b64 $0, $1;", "=l,l", [value], side_effect=True)

    integer_type = types.intp if number.signed else types.uint64
    return define_intrinsic(integer_type(integer_type), emit)


@intrinsic
def count_bits(_typing: Context, _word: types.Integer) -> IntrinsicDefinition:
    return define_intrinsic(types.intp(types.uint64), ir.IRBuilder.ctpop)


# Sums over a thread group


@intrinsic(prefer_literal=True)
def sum_over_thread_group(
    _typing: Context, numbers: types.UniTuple, group_size: types.IntegerLiteral
) -> IntrinsicDefinition:
    """Return each of `numbers` summed over a thread group of the literal size `group_size`."""
    assert len(numbers) <= _MAX_SUM_COUNT

    def emit(builder: ir.IRBuilder, number_tuple: ir.Value, _group_size: ir.Value) -> ir.Value:
        sums = cgutils.unpack_tuple(builder, number_tuple)
        sums = _sum_within_warp(builder, sums, min(group_size.literal_value, WARP_SIZE))
        if group_size.literal_value > WARP_SIZE:
            sums = _sum_across_warps(builder, sums, group_size.literal_value // WARP_SIZE)
        return cgutils.pack_array(builder, sums)

    return define_intrinsic(numbers(numbers, group_size), emit)


def _sum_within_warp(
    builder: ir.IRBuilder, sums: list[ir.Value], group_size: int
) -> list[ir.Value]:
    """Emit a butterfly reduction of each of `sums` over `group_size` threads of one warp."""
    first_thread = builder.and_(_read_special_register(builder, "tid"), I32(WARP_SIZE - group_size))
    member_mask = builder.shl(
        I32(-1 if group_size == WARP_SIZE else 2**group_size - 1), first_thread
    )
    for span in (2**power for power in range(group_size.bit_length() - 1)):
        partner_sums = [
            _shuffle_xor(builder, partial_sum, member_mask, span) for partial_sum in sums
        ]
        sums = [builder.fadd(*pair) for pair in zip(sums, partner_sums, strict=True)]
    return sums


def _shuffle_xor(
    builder: ir.IRBuilder, value: ir.Value, member_mask: ir.Value, span: int
) -> ir.Value:
    """Emit a read of the float `value` from the thread whose index is this thread's XOR `span`.

    `member_mask` has a bit for each participating thread. A float64 is exchanged as two words.
    """
    words_type = ir.VectorType(I32, 1 if value.type == ir.FloatType() else 2)
    words = builder.bitcast(value, words_type)
    for word_index in map(I32, range(words_type.count)):
        word = builder.extract_element(words, word_index)
        arguments = member_mask, word, I32(span), I32(WARP_SIZE - 1)
        partner_word = _emit_call(builder, "llvm.nvvm.shfl.sync.bfly.i32", I32, *arguments)
        words = builder.insert_element(words, partner_word, word_index)
    return builder.bitcast(words, value.type)


def _sum_across_warps(
    builder: ir.IRBuilder, sums: list[ir.Value], warp_count: int
) -> list[ir.Value]:
    """Emit the totals of the per-warp `sums` over the `warp_count` warps of a block.

    Each warp stores its sums in shared memory. Each thread then loads the sums of one warp, and a
    reduction within the warp adds them.
    """
    module, thread_index = builder.module, _read_special_register(builder, "tid")
    if SHARED_MEMORY_SYMBOL not in module.globals:
        array_type = ir.ArrayType(ir.DoubleType(), _MAX_SUM_COUNT * _MAX_WARPS_PER_BLOCK)
        memory = ir.GlobalVariable(module, array_type, SHARED_MEMORY_SYMBOL, _SHARED_ADDRESS_SPACE)
        memory.linkage, memory.initializer = "linkonce_odr", array_type(ir.Undefined)

    def get_slot_pointer(index: int, warp: ir.Value) -> ir.Value:
        offset = builder.add(warp, I32(index * _MAX_WARPS_PER_BLOCK))
        pointer = builder.gep(module.globals[SHARED_MEMORY_SYMBOL], [I32(0), offset])
        return builder.bitcast(pointer, sums[index].type.as_pointer(_SHARED_ADDRESS_SPACE))

    for index, value in enumerate(sums):
        builder.store(value, get_slot_pointer(index, builder.udiv(thread_index, I32(WARP_SIZE))))
    _emit_block_barrier(builder)
    warp_sums = [
        builder.load(get_slot_pointer(k, builder.urem(thread_index, I32(warp_count))))
        for k in range(len(sums))
    ]
    _emit_block_barrier(builder)  # All threads must read before the next call overwrites the slots.
    return _sum_within_warp(builder, warp_sums, warp_count)


def _emit_block_barrier(builder: ir.IRBuilder) -> None:
    _emit_call(builder, "llvm.nvvm.barrier.cta.sync.aligned.all", ir.VoidType(), I32(0))


# Thread-local records


@intrinsic
def copy_lane(_typing: Context, record: RecordType, _lane: types.Type) -> IntrinsicDefinition:
    """Return two stack-allocated copies of one lane of `record`; see `threads.copy_lane`."""
    private_type = RecordType(record.declared_class)

    def emit(builder: ir.IRBuilder, shared_record: ir.Value, lane: ir.Value) -> ir.Value:
        with builder.goto_entry_block():
            copies = [
                builder.alloca(ir.IntType(8), private_type.emit_size(builder)) for _ in range(2)
            ]
        for private_record in copies:
            private_record.align = 8
        _emit_call(builder, LOAD_LANE_SYMBOL, ir.VoidType(), shared_record, lane, *copies)
        return cgutils.pack_array(builder, copies)

    return define_intrinsic(types.UniTuple(private_type, 2)(record, types.intp), emit)


@intrinsic
def store_lane(
    _typing: Context,
    record: RecordType,
    _lane: types.Type,
    current: RecordType,
    original: RecordType,
) -> IntrinsicDefinition:
    """Write `current` back to one lane of `record`; see `threads.store_lane`."""

    def emit(builder: ir.IRBuilder, *values: ir.Value) -> None:
        _emit_call(builder, STORE_LANE_SYMBOL, ir.VoidType(), *values)

    return define_intrinsic(types.void(record, types.intp, current, original), emit)
