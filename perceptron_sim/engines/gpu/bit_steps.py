"""The training loop of the bit pass on a GPU, for one unit with binary inputs.

weights/bit_state.py defines the residual vector P, the teacher vector E and their coefficients. In
each step, every thread of a student's group:

1. draws its slice of the input, which stays packed as bits;
2. multiplies it with its slices of P and E, and sums those products over the group;
3. runs the CPU's scalar step, `learn_example`;
4. adds the update to its slice of P, or refreshes P if that is flagged or scheduled.

P and E are float32, so 16 threads hold a student with N = 1024 entirely in registers.
"""

import math

from numpy import float32, uint64

from ...jit.primitives import get_address, multiply_add, view_memory
from ...jit.threads import count_bits, prevent_hoisting, sum_over_thread_group
from .. import noise
from ..state import StudentGroup
from ..weights import bit_maintenance
from ..weights.bit_maintenance import REFRESH_INTERVAL_STEPS
from ..weights.bit_state import RESIDUAL, TEACHER
from ..weights.bit_steps import learn_example
from ..weights.inputs import Float32Array, WordArray
from ..weights.vector_arithmetic import set_combination
from . import thread_slices
from .bit_state import BitSliceArguments, BitSliceState
from .thread_groups import WORD_BITS
from .thread_slices import LANE, SliceRange, copy_slice, get_memory_slice


def load_student(args: BitSliceArguments, state: BitSliceState, student: int) -> None:
    """Load this thread's stream and, if they are held in registers, its slices of P and E."""
    thread_slices.load_stream(args, state, student)
    memory_slice = get_memory_slice(state, args.vectors[student], float32)
    copy_slice(state.local_vectors, memory_slice, 2, state.shape.thread_slice_size)


def store_student(args: BitSliceArguments, state: BitSliceState, student: int) -> None:
    """Write this thread's stream and its slice of P to device memory. E never changes."""
    thread_slices.store_stream(args, state, student)
    memory_slice = get_memory_slice(state, args.vectors[student], float32)
    copy_slice(memory_slice, state.local_vectors, 1, state.shape.thread_slice_size)


def _get_vectors(args: BitSliceArguments, state: BitSliceState, student: int) -> Float32Array:
    """Return this thread's slices of `student`'s P and E, in registers or in memory."""
    if state.shape.thread_slice_size:
        return state.local_vectors
    return get_memory_slice(state, args.vectors[student], float32)


def run_steps(
    args: BitSliceArguments, state: BitSliceState, group: StudentGroup, start: int, stop: int
) -> None:
    """Train this thread's student on the examples with indices from `start` to `stop` − 1."""
    vectors = _get_vectors(args, state, group.first_index)
    words = thread_slices.get_input_words(args, state, group.first_index)
    span = thread_slices.get_slice_range(args, state)
    for example_index in range(start, stop):
        thread_slices.draw_bits(state, span, words)
        noise.draw_noise(state, group)
        _compute_products(state, span, words, vectors)
        learn_example(LANE, state, group.n, example_index, 0)  # as input 0 of a block of one
        bit_maintenance.set_sweep_coefficients(LANE, state, group.n)
        if state.flagged[LANE] or (example_index + 1) % REFRESH_INTERVAL_STEPS == 0:
            _refresh_vectors(args, state, group, words)
        else:
            coefficient = state.sweep_coefficients[RESIDUAL, 0, LANE]
            _add_input(state, span, words, coefficient, vectors[RESIDUAL])
        state.pending_updates[0, LANE] = 0.0


def _refresh_vectors(
    args: BitSliceArguments, state: BitSliceState, group: StudentGroup, words: WordArray
) -> None:
    """Add the pending update along the input `words` to P, and renormalise P.

    P is first converted to a larger scale if the update exceeds the current one. A refresh is rare,
    and works in device memory because its float64 arithmetic would take registers from the steps.
    """
    update = state.pending_updates[0, LANE] * math.sqrt(group.n)
    scale = max(state.scale[LANE], abs(update))
    vectors = get_memory_slice(state, args.vectors[prevent_hoisting(group.first_index)], float32)
    copy_slice(vectors, state.local_vectors, 1, state.shape.thread_slice_size)
    set_combination(vectors[RESIDUAL], state.scale[LANE] / scale, 0.0, vectors[RESIDUAL])
    span = thread_slices.get_slice_range(args, state)
    _add_input(state, span, words, float32(update / scale), vectors[RESIDUAL])
    ones_address = prevent_hoisting(get_address(args.ones))
    ones = get_memory_slice(
        state, view_memory(ones_address, (1, args.vector_length), float32), float32
    )
    bit_maintenance.renormalize_residual(state, LANE, group.n, scale, vectors, ones[0])
    copy_slice(state.local_vectors, vectors, 1, state.shape.thread_slice_size)


def _compute_products(
    state: BitSliceState, span: SliceRange, words: WordArray, vectors: Float32Array
) -> None:
    """Set `product_sums` to the dot products of the packed input `words` with P and with E.

    With clusters, also set `negative_counts`. All results are summed over the thread group.
    """
    p_product = e_product = negative_count = float32(0)
    for word_index in range(len(words)):
        word = words[word_index]
        for bit_rank in range(thread_slices.get_positions_per_word(state)):
            position = thread_slices.get_position_of_bit(state, bit_rank)
            sign = float32(-1) if thread_slices.has_bit(word, position) else float32(1)
            index = word_index * WORD_BITS + position
            p_product = multiply_add(sign, vectors[RESIDUAL, index], p_product)
            e_product = multiply_add(sign, vectors[TEACHER, index], e_product)
        if state.shape.cluster_count:
            valid_mask = thread_slices.get_valid_mask(state, span, word_index)
            negative_count += float32(count_bits(word & valid_mask))
    if state.shape.cluster_count:
        p_product, e_product, negative_count = sum_over_thread_group(
            (p_product, e_product, negative_count), state.shape.thread_group_size
        )
        state.negative_counts[0, LANE] = negative_count
    else:
        p_product, e_product = sum_over_thread_group(
            (p_product, e_product), state.shape.thread_group_size
        )
    # `learn_example` expects the products with ξ + ξ′ and with ξ − ξ′. Here ξ′ is 0.
    for j in range(2):
        state.product_sums[RESIDUAL, j, LANE] = p_product
        state.product_sums[TEACHER, j, LANE] = e_product


def _add_input(
    state: BitSliceState,
    span: SliceRange,
    words: WordArray,
    coefficient: float32,
    residual: Float32Array,
) -> None:
    """Add `coefficient` times the packed input `words` to the slice `residual`, except its padding.

    A GPU does a conditional addition in one instruction, so no bit is converted to a number.
    """
    for word_index in range(len(words)):
        valid_mask = thread_slices.get_valid_mask(state, span, word_index)
        positive_mask = prevent_hoisting(valid_mask & ~words[word_index])
        negative_mask = prevent_hoisting(valid_mask & words[word_index])
        _add_masked(state, positive_mask, coefficient, residual[word_index * WORD_BITS :])
        _add_masked(state, negative_mask, -coefficient, residual[word_index * WORD_BITS :])


def _add_masked(state: BitSliceState, mask: uint64, value: float32, target: Float32Array) -> None:
    """Add `value` to `target` at each of a word's positions whose bit is set in `mask`."""
    for bit_rank in range(thread_slices.get_positions_per_word(state)):
        position = thread_slices.get_position_of_bit(state, bit_rank)
        is_selected = thread_slices.has_bit(mask, position)
        target[position] = target[position] + value if is_selected else target[position]
