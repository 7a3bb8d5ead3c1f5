"""Compiled code with which a GPU thread accesses its slices of the vectors, and draws its inputs.

thread_groups.py defines streams, positions and slices. `state.shape.thread_slice_size` is the slice
length if slices are in registers, and 0 if they are in device memory. An `index` counts positions
from the start of the thread's slice.

An SFC64 generator cannot skip ahead. All threads that share a stream therefore hold a copy of its
generator and draw every word of an input, and each keeps only the words of its own slice.

A binary input stays packed in 64-bit words. Even positions are in the low half of a word, and odd
ones in the high half: position p is bit p div 2 of half p mod 2. A set bit stands for −1.
"""

from typing import Annotated, NamedTuple

from numpy import float32, int64, uint32, uint64
from numpy.typing import NDArray

from ...arrays import ScalarType
from ...jit.primitives import get_address, view_memory
from ...jit.records import UNSAVED, Array3
from ...jit.threads import get_thread_index, prevent_hoisting, sum_over_thread_group
from ...kernels.randomness import convert_word_to_normal_pair, draw_word
from ..weights import inputs
from ..weights.explicit_state import ExplicitArguments, ExplicitState
from ..weights.inputs import (
    DIGITS_PER_ROUND,
    GENERATOR_ROW_COUNT,
    STREAM_COUNT,
    STREAM_ROW_COUNT,
    UNDECIDED_ROW,
    Float32Array,
    WordArray,
)
from .thread_groups import PADDING_POSITION_COUNT, WORD_BITS, get_component_index

LANE = 0  # the only lane of a thread's private record


class ThreadState(ExplicitState):
    """The fields that differ between the threads of a group. They last for one launch only."""

    # This thread's copy of its stream, in the layout [row, stream] of weights/inputs.py.
    stream: Annotated[WordArray, STREAM_ROW_COUNT, 1]
    biased_word: Annotated[WordArray, 1]  # scratch for drawing a word of biased bits
    input_bits: Annotated[WordArray, 1]  # the current binary input, if slices are in registers
    first_valid_index: Annotated[NDArray[int64], 1]  # the first index of the slice past the padding


class ThreadGroupArguments(ExplicitArguments):
    """The kernel arguments of any engine that has thread groups."""

    vector_length: int  # `ThreadGroup.vector_length`
    # [student, word, thread]: the current binary input, if slices are in device memory.
    bits: Annotated[Array3[uint64], UNSAVED]


class SliceRange(NamedTuple):
    """The range of positions that a thread's slice covers in its stream."""

    start: int
    size: int
    stream_length: int  # the positions that the stream has; a slice may extend beyond them


def get_slice_range(args: ThreadGroupArguments, state: ThreadState) -> SliceRange:
    """Return the range of positions that the calling thread holds."""
    size = (
        state.shape.thread_slice_size
        if state.shape.thread_slice_size
        else args.vector_length // state.shape.thread_group_size
    )
    start = _get_thread_rank(state) // STREAM_COUNT * size
    return SliceRange(start, size, inputs.get_padded_length(args.n) // STREAM_COUNT)


def _get_thread_rank(state: ThreadState) -> int:
    """Return the calling thread's index within its group, whose size is a power of two."""
    return get_thread_index() & (state.shape.thread_group_size - 1)


def get_memory_slice(
    state: ThreadState, device_vectors: NDArray[ScalarType], dtype: type[ScalarType]
) -> NDArray[ScalarType]:
    """Return the calling thread's strided view [vector, index] of `device_vectors`.

    `device_vectors` is [vector, entry] in device memory, with elements of type `dtype`.
    `prevent_hoisting` keeps the view's addresses from occupying registers outside its uses.
    """
    slice_length = prevent_hoisting(device_vectors.shape[1]) // state.shape.thread_group_size
    view_shape = len(device_vectors), slice_length, state.shape.thread_group_size
    all_slices = view_memory(get_address(device_vectors), view_shape, dtype)
    return all_slices[:, :, prevent_hoisting(_get_thread_rank(state))]


def load_stream(args: ThreadGroupArguments, state: ThreadState, student: int) -> None:
    """Copy this thread's generator from `student`'s streams, and compute `first_valid_index`."""
    stream = _get_thread_rank(state) % STREAM_COUNT
    padding_length = inputs.get_padded_length(args.n) - args.n
    for row in range(GENERATOR_ROW_COUNT):
        state.stream[row, 0] = args.streams[student, row, stream]
    state.first_valid_index[0] = 0
    span = get_slice_range(args, state)
    for index in range(PADDING_POSITION_COUNT):
        component = get_component_index(span.start + index, stream, state.shape.has_binary_inputs)
        state.first_valid_index[0] += component < padding_length


def store_stream(args: ThreadGroupArguments, state: ThreadState, student: int) -> None:
    """Write this thread's generator back to `student`'s streams.

    All threads that share a stream have drawn the same words, so they write the same values.
    """
    address = prevent_hoisting(get_address(args.streams[student]))
    streams = view_memory(address, (STREAM_ROW_COUNT, STREAM_COUNT), uint64)
    for row in range(GENERATOR_ROW_COUNT):
        streams[row, _get_thread_rank(state) % STREAM_COUNT] = state.stream[row, 0]


def copy_slice(
    target: NDArray[ScalarType], source: NDArray[ScalarType], vector_count: int, slice_size: int
) -> None:
    """Copy the slices of the first `vector_count` vectors between registers and device memory.

    If slices are not held in registers, `slice_size` is 0 and nothing is copied.
    """
    for vector in range(vector_count):
        for index in range(slice_size):
            target[vector, index] = source[vector, index]


def mask_padding(state: ThreadState, span: SliceRange, index: int, value: float32) -> float32:
    """Return `value` if `index` of the slice `span` holds one of the N components, and else 0."""
    # The stream's length is a multiple of four, so four indices can share one comparison.
    is_in_stream = span.start + (index & -PADDING_POSITION_COUNT) < span.stream_length
    value = value if is_in_stream else float32(0)
    # For a constant index, the first test removes the second at compile time.
    is_past_padding = index >= PADDING_POSITION_COUNT or index >= state.first_valid_index[0]
    return value if is_past_padding else float32(0)


# Inputs


def draw_normals(state: ThreadState, span: SliceRange, xi: Float32Array) -> None:
    """Fill the slice `xi` with standard normals, and advance the stream past the whole input.

    Each random word gives two positions. Padding and positions beyond the stream are set to 0.
    """
    first_word, word_count = span.start >> 1, span.stream_length >> 1
    _skip_words(state, min(first_word, word_count))
    for pair in range(span.size >> 1):
        word = _draw_next_word(state) if first_word + pair < word_count else uint64(0)
        even_normal, odd_normal = convert_word_to_normal_pair(word)
        xi[2 * pair] = mask_padding(state, span, 2 * pair, even_normal)
        xi[2 * pair + 1] = mask_padding(state, span, 2 * pair + 1, odd_normal)
    _skip_words(state, word_count - first_word - (span.size >> 1))


def draw_bits(state: ThreadState, span: SliceRange, words: WordArray) -> None:
    """Fill `words` with this thread's slice of a packed binary input, for `has_bit` to read.

    The stream is advanced past the whole input. The bits of the padding are not cleared.
    """
    if state.shape.thread_group_size == STREAM_COUNT:  # one word per stream is the whole input
        words[0] = _draw_next_word(state)
        return
    first_word = span.start // WORD_BITS
    word_count = (span.stream_length + WORD_BITS - 1) // WORD_BITS
    _skip_words(state, min(first_word, word_count))
    for word_index in range(len(words)):
        word = _draw_next_word(state) if first_word + word_index < word_count else uint64(0)
        # A slice that is shorter than a word is shifted to the low bits of both halves.
        words[word_index] = word >> uint64(span.start % WORD_BITS >> 1)
    _skip_words(state, word_count - first_word - len(words))


def get_input_words(args: ThreadGroupArguments, state: ThreadState, student: int) -> WordArray:
    """Return the array, in registers or in memory, for this thread's slice of a packed input."""
    if state.shape.thread_slice_size:
        return state.input_bits
    return args.bits[student, :, _get_thread_rank(state)]


def get_position_of_bit(state: ThreadState, bit_rank: int) -> int:
    """Return the position within a word of the thread's bit number `bit_rank`.

    Bits are counted through the word's low half (even positions) and then through its high half
    (odd positions). A GPU tests them fastest in that order.
    """
    bits_per_half = get_positions_per_word(state) >> 1
    return 2 * (bit_rank % bits_per_half) + bit_rank // bits_per_half


def has_bit(word: uint64, position: int) -> bool:
    """Return whether `word` has a set bit for `position`, which is from 0 to 63."""
    half = uint32(word >> uint64(32) if position & 1 else word)
    return bool(uint32(half & uint32(1 << (position >> 1))))


def get_valid_mask(state: ThreadState, span: SliceRange, word_index: int) -> uint64:
    """Return a mask of the bits in this thread's word `word_index` that are actual components.

    It excludes the padding, positions beyond the stream, and bits that belong to other threads.
    """
    start = 0 if word_index else state.first_valid_index[0]
    remaining_count = max(span.stream_length - span.start - word_index * WORD_BITS, 0)
    stop = min(remaining_count, get_positions_per_word(state))
    return _get_prefix_mask(stop) & ~_get_prefix_mask(start)


def _get_prefix_mask(position_count: int) -> uint64:
    """Return a word in which the bits of the first `position_count` positions are set."""
    even_bits = uint64((1 << (position_count + 1 >> 1)) - 1)
    odd_bits = uint64((1 << (position_count >> 1)) - 1)
    return even_bits | odd_bits << uint64(32)


def get_positions_per_word(state: ThreadState) -> int:
    """Return how many of the 64 positions of a packed word one thread uses."""
    return state.shape.thread_slice_size if state.shape.thread_slice_size else WORD_BITS


def _skip_words(state: ThreadState, word_count: int) -> None:
    """Advance this thread's stream by `word_count` input words, if that is positive."""
    for _ in range(word_count):
        _draw_next_word(state)


def _draw_next_word(state: ThreadState) -> uint64:
    """Return the next 64-bit word of an input from this thread's stream.

    For binary inputs in clusters, each bit is set with `minority_probability`. The threads of all
    16 streams must then call this together.
    """
    if not (state.shape.has_binary_inputs and state.shape.cluster_count):
        return draw_word(state.stream, 0)
    # As in `inputs.draw_biased_words`, all 16 streams continue while any has an undecided bit.
    inputs.reset_comparison(0, state.stream[UNDECIDED_ROW], state.biased_word)
    digits = inputs.get_binary_digits(state.minority_probability[LANE])
    while digits:
        inputs.compare_digits(0, state.stream, state.biased_word, digits)
        digits <<= uint64(DIGITS_PER_ROUND)
        is_undecided = float32(state.stream[UNDECIDED_ROW, 0] != 0)
        if not sum_over_thread_group((is_undecided,), STREAM_COUNT)[0]:
            break
    return state.biased_word[0]
