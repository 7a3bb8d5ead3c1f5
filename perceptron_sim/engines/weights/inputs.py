"""Random input vectors: one bit per component if they are binary, and a float32 if Gaussian.

Streams. Each student has 16 independent SFC64 generators, which run side by side in vector
registers. Its `streams` array is [row, stream], with four rows of generator state and one of
scratch. One 64-bit word from each stream makes a *chunk* of 1024 bits.

Padding. A vector has zeros in front of its N components, up to a multiple of 64. Each run of 64
components is a *segment*, so a chunk holds the bits of 16 segments.

Bit layout. A set bit stands for the component −1, and a clear bit for +1. A chunk is read as 32
words of 32 bits, in an order that lets one instruction extract 16 consecutive components:

    component 64·segment + 32·half + 16·parity + w  is  bit 2·segment + parity  of word 16·half + w

for segment < 16, half < 2, parity < 2 and w < 16. The bits of the padding are arbitrary.

Clusters. The axis of a pair of binary clusters is C = (1, …, 1). Any other choice of signs gives
the same model with some coordinates mirrored.
"""

import numpy as np
from numpy import float32, uint32, uint64
from numpy.typing import NDArray

from ...arrays import PADDING_MULTIPLE, ScalarType, round_up_to_multiple
from ...jit.kernel import load_kernel
from ...jit.primitives import (
    for_each_lane,
    for_each_lane32,
    for_each_lane32_interleaved,
    get_address,
    view_memory,
)
from ...jit.records import Array1, Array2, Array3, Kernel, KernelArguments, KernelProgram
from ...kernels.randomness import convert_halves_to_polar, convert_polar_to_normals, draw_word

WordArray = NDArray[uint64]
BitArray = NDArray[uint32]
Float32Array = NDArray[float32]

STREAM_COUNT = 16
GENERATOR_ROW_COUNT = 4  # the rows of `streams` that hold the generators' state
UNDECIDED_ROW = GENERATOR_ROW_COUNT  # the scratch row, used by `draw_biased_words`
STREAM_ROW_COUNT = GENERATOR_ROW_COUNT + 1
CHUNK_BITS = 64 * STREAM_COUNT
CHUNK_WORDS = CHUNK_BITS // 32  # the size of a chunk in 32-bit words
# The binary digits that `compare_digits` handles in one call. Thirteen digits decide all 1024 bits
# of a chunk with probability 7/8.
DIGITS_PER_ROUND = 13
# The pairs of normals that are generated at once, so that their polar forms stay in the L1 cache.
_PAIRS_PER_PASS = 512
_ALL_BITS = uint64(2**64 - 1)


def get_padded_length(n: int) -> int:
    """Return the length of an N-vector including its padding."""
    return round_up_to_multiple(n, PADDING_MULTIPLE)


def count_chunks(length: int) -> int:
    """Return the number of chunks that hold one bit for each of `length` components."""
    return (length + CHUNK_BITS - 1) // CHUNK_BITS


# Drawing, in compiled code


def draw_words(streams: WordArray, chunks: WordArray) -> None:
    """Fill `chunks`, an array [chunk, stream], with unbiased random bits from `streams`."""
    streams, chunks = _view_with_static_width(streams), _view_with_static_width(chunks)
    for chunk in range(0, len(chunks) - 3, 4):
        for_each_lane(_draw_four_words, STREAM_COUNT, (streams, chunks, chunk))
    for chunk in range(len(chunks) // 4 * 4, len(chunks)):
        for_each_lane(_draw_word, STREAM_COUNT, (streams, chunks[chunk]))


def _view_with_static_width(rows: WordArray) -> WordArray:
    """Return a view of `rows` with a compile-time width, so LLVM can prove the rows disjoint."""
    return view_memory(get_address(rows), (len(rows), STREAM_COUNT), uint64)


def _draw_word(stream: int, streams: WordArray, words: WordArray) -> None:
    """Set `words[stream]` to the next word of generator number `stream`."""
    words[stream] = draw_word(streams, stream)


def _draw_four_words(stream: int, streams: WordArray, chunks: WordArray, first_chunk: int) -> None:
    """Write the next four words of generator `stream` to the chunks from `first_chunk` on.

    All four are drawn before any is stored, so that the generator's state stays in registers.
    """
    words = (
        draw_word(streams, stream),
        draw_word(streams, stream),
        draw_word(streams, stream),
        draw_word(streams, stream),
    )
    for offset in range(4):
        chunks[first_chunk + offset, stream] = words[offset]


def draw_biased_words(streams: WordArray, chunks: WordArray, probability: float) -> None:
    """Fill `chunks`, [chunk, stream], with bits that are set with `probability`: [96] eq. 1.

    A bit is set if its own uniform number is below `probability`. The numbers of a whole chunk are
    generated together, one binary digit at a time, and each bit is decided by the first digit that
    differs from that of `probability`. Drawing stops once every bit of the chunk is decided.
    """
    streams, chunks = _view_with_static_width(streams), _view_with_static_width(chunks)
    undecided = streams[UNDECIDED_ROW]
    for chunk in range(len(chunks)):
        for_each_lane(reset_comparison, STREAM_COUNT, (undecided, chunks[chunk]))
        digits = get_binary_digits(probability)
        while digits:
            for_each_lane32(compare_digits, STREAM_COUNT, (streams, chunks[chunk], digits))
            digits <<= uint64(DIGITS_PER_ROUND)
            any_undecided = uint64(0)
            for stream in range(STREAM_COUNT):
                any_undecided |= undecided[stream]
            if not any_undecided:
                break


def get_binary_digits(probability: float) -> uint64:
    """Return the first 64 binary digits of `probability`, which must be below 1."""
    return uint64(max(probability, 0.0) * 2.0**64)


def reset_comparison(stream: int, undecided: WordArray, words: WordArray) -> None:
    """Begin a biased word: clear `words[stream]`, and mark all its bits in `undecided[stream]`."""
    words[stream], undecided[stream] = 0, _ALL_BITS


def compare_digits(stream: int, streams: WordArray, words: WordArray, digits: uint64) -> None:
    """Compare 64 uniform numbers with the leading DIGITS_PER_ROUND `digits` of a probability.

    Each number belongs to one bit of `words[stream]`. For each digit, a random bit says whether the
    number's digit differs from the probability's. The first difference decides the comparison: the
    number is smaller, and its bit is set, if the probability's digit is 1. The mask of bits that
    remain undecided is kept in `streams[UNDECIDED_ROW]`.
    """
    is_below, undecided = words[stream], streams[UNDECIDED_ROW, stream]
    for position in range(DIGITS_PER_ROUND):
        digit_mask = _ALL_BITS * ((digits >> uint64(63 - position)) & uint64(1))
        differs = draw_word(streams, stream)
        is_below |= undecided & differs & digit_mask
        undecided &= ~differs
    words[stream], streams[UNDECIDED_ROW, stream] = is_below, undecided


def draw_normals(streams: WordArray, xi: Float32Array, n: int, scratch: Float32Array) -> None:
    """Fill the last `n` components of `xi` with standard normals, and its padding with 0.

    The random words are drawn into `xi` itself, and each becomes two normals by the Box-Muller
    method. That is split into two short loops, which pass the polar forms through `scratch`.
    """
    pair_count = len(xi) // 2
    chunks = view_memory(get_address(xi), (pair_count // STREAM_COUNT, STREAM_COUNT), uint64)
    draw_words(streams, chunks)
    half_words = view_memory(get_address(xi), (len(xi),), uint32)
    for first_pair in range(0, pair_count, _PAIRS_PER_PASS):
        size = min(_PAIRS_PER_PASS, pair_count - first_pair)
        polar_forms = view_memory(get_address(scratch), (2, size), float32)
        for_each_lane32_interleaved(_make_polar, size, (half_words[2 * first_pair :], polar_forms))
        for_each_lane32_interleaved(_make_normals, size, (xi[2 * first_pair :], polar_forms))
    for component in range(len(xi) - n):
        xi[component] = 0


def _make_polar(pair: int, half_words: BitArray, polar_forms: Float32Array) -> None:
    """Convert two random 32-bit words to a pair of normals as (signed squared radius, angle)."""
    low, high = half_words[2 * pair], half_words[2 * pair + 1]
    polar_forms[0, pair], polar_forms[1, pair] = convert_halves_to_polar(low, high)


def _make_normals(pair: int, xi: Float32Array, polar_forms: Float32Array) -> None:
    """Convert `polar_forms[:, pair]` to the two normal components 2·pair and 2·pair + 1 of `xi`."""
    xi[2 * pair], xi[2 * pair + 1] = convert_polar_to_normals(
        polar_forms[0, pair], polar_forms[1, pair]
    )


# Conversion between bits and components, in the layout of the module's docstring


def unpack_bits(bits_address: int, xi: Float32Array, n: int, value: float32) -> None:
    """Expand the packed input at `bits_address` into the last `n` components of `xi`.

    A clear bit gives `value`, and a set bit gives −`value`. The padding of `xi` is set to 0.
    """
    words = view_memory(bits_address, (count_chunks(len(xi)), 2, 16), uint32)  # [chunk, half, w]
    # [segment, half, parity, w]
    segments = view_memory(get_address(xi), (len(xi) // 64, 2, 2, 16), float32)
    for segment in range(len(segments)):
        for half in range(2):
            source, mask = words[segment >> 4, half], uint32(1 << 2 * (segment & 15))
            for_each_lane32(_unpack_two_bits, 16, (source, segments[segment, half], mask, value))
    for component in range(len(xi) - n):
        xi[component] = 0


def _unpack_two_bits(
    index: int, words: BitArray, components: Float32Array, mask: uint32, value: float32
) -> None:
    """Expand the bit `mask` of `words[index]` and the next one to ±`value` in `components`."""
    components[0, index] = -value if words[index] & mask else value
    components[1, index] = -value if words[index] & uint32(2 * mask) else value


def reorder_by_word(components: NDArray[ScalarType]) -> NDArray[ScalarType]:
    """Reorder [vector, component] to [vector, chunk, word, bit], the order of a packed input.

    `components` may or may not include the padding. Bits that have no component get the value 0.
    """
    vector_count, n = components.shape
    length = get_padded_length(n)
    padded = np.zeros((vector_count, count_chunks(length) * CHUNK_BITS), components.dtype)
    padded[:, length - n : length] = components
    # From [vector, chunk, segment, half, parity, w] to [vector, chunk, half, w, segment, parity].
    reordered = padded.reshape(vector_count, -1, 16, 2, 2, 16).transpose(0, 1, 3, 5, 2, 4)
    return reordered.reshape(vector_count, -1, CHUNK_WORDS, 32)


def pack_signs(is_negative: NDArray[np.bool_]) -> BitArray:
    """Pack the signs [vector, component] into bits [vector, word]. `unpack_bits` is the inverse."""
    bits = reorder_by_word(is_negative).reshape(len(is_negative), -1)
    return np.packbits(bits, axis=1, bitorder="little").view(uint32)


# A kernel through which Python code draws and unpacks vectors


class _InputArguments(KernelArguments):
    """The arguments of `_fill_vectors`. Either `streams` or `bits` is empty."""

    streams: Array3[uint64]  # [item, row, stream]
    bits: Array2[uint32]  # [item, word]
    vectors: Array3[float32]  # the output, as [item, vector, padded component]
    scratch: Array1[float32]
    n: int


def _fill_vectors(args: _InputArguments) -> None:
    """Fill each item's vectors with normals from its streams or, without streams, with its bits."""
    for item in range(len(args.vectors)):
        for index in range(args.vectors.shape[1]):
            vector = args.vectors[item, index]
            if len(args.streams):
                draw_normals(args.streams[item], vector, args.n, args.scratch)
            else:
                unpack_bits(get_address(args.bits[item]), vector, args.n, float32(1))


def _build_program() -> KernelProgram:
    return KernelProgram(_fill_vectors, _InputArguments)


def load_input_kernel() -> Kernel:
    """Return the compiled `_fill_vectors`. It compiles quickly, so it has no title to announce."""
    return load_kernel("", _build_program)


def draw_gaussian_vectors(streams: WordArray, vector_count: int, n: int) -> Float32Array:
    """Return standard normals [student, vector, component], advancing each student's `streams`."""
    length = get_padded_length(n)
    vectors = np.empty((len(streams), vector_count, length), float32)
    scratch = np.empty(length, float32)
    load_input_kernel()(_InputArguments(streams=streams, vectors=vectors, scratch=scratch, n=n))
    return vectors[..., -n:]


def unpack_examples(bits: BitArray, n: int) -> Float32Array:
    """Expand the packed inputs `bits`, [example, word], to ±1 as [example, padded component]."""
    vectors = np.empty((len(bits), 1, get_padded_length(n)), float32)
    no_streams = np.zeros((0, 0, 0), uint64)
    load_input_kernel()(_InputArguments(streams=no_streams, bits=bits, vectors=vectors, n=n))
    return vectors[:, 0]
