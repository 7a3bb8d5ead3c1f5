"""The inner loop of the bit pass: one SIMD sweep over a student's vectors for every four inputs.

bit_state.py defines the residual vector P and the teacher vector E. A sweep adds the previous
block's four updates to P, and accumulates the products of this block's four inputs with P and E.
Each component is thus loaded and stored once for four steps, and no input is expanded in memory.

Nibbles. `make_nibbles` transposes a block's inputs so that four adjacent bits describe the same
component of all four inputs. For ξ0 … ξ3, with a set bit standing for "true":

    bit 0: ξ0 ≠ ξ1        bit 1: ξ0 = −1        bit 2: ξ2 ≠ ξ3        bit 3: ξ2 = −1

A nibble indexes a table of the 16 possible sums of the four updates. Also, when a pair's two bits
are moved to the top of a float32, they form the number ξ − ξ′, and flipping one bit gives ξ + ξ′.
The sweep multiplies by those two numbers, and `get_input_product` recovers the inputs' products.

A block's nibbles are stored as 32-bit words [chunk, copy, row, word]. The component at bit 4m + r
of a packed input's word (see inputs.py) is at nibble m of that word in row r. Copy 1 is copy 0
shifted right by one nibble. Every nibble thus begins a byte in one of the copies, and an unaligned
load brings it to the low bits without a shift, which leaves the vector units free for arithmetic.
"""

from typing import NamedTuple

from numpy import uint32, uint64

from ...jit.primitives import get_address, multiply_add
from ...jit.simd import (
    TABLE_INDEX_BITS,
    VECTOR_WIDTH,
    VectorRegister,
    add_vectors,
    build_sign_table,
    count_differing_bits,
    exchange_bits,
    load_floats,
    load_words,
    look_up_entries,
    move_to_top_bits,
    shift_right,
    splat,
    store_vector,
    sum_elements,
    xor_vectors,
)
from .bit_state import (
    INPUT_BUFFER_INDEX,
    INPUTS_PER_SWEEP,
    RESIDUAL,
    TEACHER,
    BitPassArguments,
    BitPassState,
)
from .inputs import CHUNK_WORDS

# The update for each value of a nibble. With AVX-512 the first register is the whole table.
# Otherwise a lookup takes two bits, and there is one register for each half of the nibble.
NibbleTable = tuple[VectorRegister, VectorRegister]
# Eight accumulators: P times ξ0 + ξ1, ξ0 − ξ1, ξ2 + ξ3 and ξ2 − ξ3, and then E times the same.
ProductSums = tuple[VectorRegister, ...]

_EVEN_BITS = 0x55555555  # the lower bit of every two
_EVEN_BIT_PAIRS = 0x33333333  # the lower two bits of every four


class _SweepAddresses(NamedTuple):
    """The memory addresses that a sweep uses for one student."""

    residual: int  # of the vector P
    teacher: int  # of the vector E
    previous_nibbles: int  # of the previous block, whose updates are applied
    current_nibbles: int  # of the current block, whose products are computed
    ones: int  # of the vector that is 0 in the padding and 1 elsewhere


def get_input_address(
    args: BitPassArguments, state: BitPassState, i: int, student: int, j: int
) -> int:
    """Return the address of packed input `j` in the current block of `student`, in lane `i`."""
    if state.shape.stores_examples:
        return get_address(args.examples[student, state.current_example_indices[j, i]])
    return get_address(args.buffers[student, INPUT_BUFFER_INDEX, j])


def make_nibbles(
    args: BitPassArguments, state: BitPassState, i: int, student: int, parity: int
) -> None:
    """Transpose the four inputs of `student`'s current block to nibbles, and count their bits.

    The nibbles go to the buffer that the block's `parity` selects. The same pass sets lane `i` of
    `hamming_distances` and, if there are clusters, of `negative_counts`.
    """
    zero, nibbles_address = splat(uint32(0)), get_address(args.buffers[student, 2 * parity])
    # The accumulators are separate variables so that they stay in registers. For example, d21 is
    # the Hamming distance of inputs 2 and 1, and negatives0 counts the set bits of input 0.
    d10 = d20 = d21 = d30 = d31 = d32 = zero
    negatives0 = negatives1 = negatives2 = negatives3 = zero
    address0 = get_input_address(args, state, i, student, 0)
    address1 = get_input_address(args, state, i, student, 1)
    address2 = get_input_address(args, state, i, student, 2)
    address3 = get_input_address(args, state, i, student, 3)
    for word in range(0, len(args.component_mask), VECTOR_WIDTH):
        bits0, bits1 = load_words(address0, word), load_words(address1, word)
        bits2, bits3 = load_words(address2, word), load_words(address3, word)
        mask = load_words(get_address(args.component_mask), word)
        d10 = add_vectors(d10, count_differing_bits(bits1, bits0, mask))
        d20 = add_vectors(d20, count_differing_bits(bits2, bits0, mask))
        d21 = add_vectors(d21, count_differing_bits(bits2, bits1, mask))
        d30 = add_vectors(d30, count_differing_bits(bits3, bits0, mask))
        d31 = add_vectors(d31, count_differing_bits(bits3, bits1, mask))
        d32 = add_vectors(d32, count_differing_bits(bits3, bits2, mask))
        if state.shape.cluster_count:
            negatives0 = add_vectors(negatives0, count_differing_bits(bits0, zero, mask))
            negatives1 = add_vectors(negatives1, count_differing_bits(bits1, zero, mask))
            negatives2 = add_vectors(negatives2, count_differing_bits(bits2, zero, mask))
            negatives3 = add_vectors(negatives3, count_differing_bits(bits3, zero, mask))
        _store_nibbles(nibbles_address, word, bits0, bits1, bits2, bits3)
    counts, distances = sum_elements((d10, d20, d21, d30, d31, d32)), state.hamming_distances
    distances[1, 0, i], distances[2, 0, i], distances[2, 1, i] = counts[:3]
    distances[3, 0, i], distances[3, 1, i], distances[3, 2, i] = counts[3:]
    if state.shape.cluster_count:
        for j, count in enumerate(sum_elements((negatives0, negatives1, negatives2, negatives3))):
            state.negative_counts[j, i] = count


def _store_nibbles(
    nibbles_address: int,
    word: int,
    bits0: VectorRegister,
    bits1: VectorRegister,
    bits2: VectorRegister,
    bits3: VectorRegister,
) -> None:
    """Encode and transpose one register of each of four packed inputs, and store the nibbles.

    The registers hold the inputs' words from index `word` on. The module's docstring has the
    encoding, and the layout [chunk, copy, row, word] of the buffer at `nibbles_address`.
    """
    row0, row1, row2, row3 = xor_vectors(bits0, bits1), bits0, xor_vectors(bits2, bits3), bits2
    # Transpose each 4 × 4 block of bits, by exchanging single bits and then pairs of bits.
    row0, row1 = exchange_bits(row0, row1, 1, _EVEN_BITS)
    row2, row3 = exchange_bits(row2, row3, 1, _EVEN_BITS)
    row0, row2 = exchange_bits(row0, row2, 2, _EVEN_BIT_PAIRS)
    row1, row3 = exchange_bits(row1, row3, 2, _EVEN_BIT_PAIRS)
    chunk_start, word_in_chunk = word & -CHUNK_WORDS, word & CHUNK_WORDS - 1
    offset = chunk_start * 2 * INPUTS_PER_SWEEP + word_in_chunk
    for row, nibbles in enumerate((row0, row1, row2, row3)):
        store_vector(nibbles_address, offset + row * CHUNK_WORDS, nibbles)
        # In the second copy, the odd-numbered nibbles begin a byte.
        copy_offset = offset + (INPUTS_PER_SWEEP + row) * CHUNK_WORDS
        store_vector(nibbles_address, copy_offset, shift_right(nibbles, 4))


def sweep_vectors(
    args: BitPassArguments, state: BitPassState, i: int, student: int, parity: int
) -> None:
    """Add the previous block's updates to `student`'s vectors, and multiply them by this block.

    The updates come from lane `i` of `sweep_coefficients`, and the products of the updated vectors
    with the current inputs go to `product_sums`. `parity` selects the current buffer of nibbles.
    """
    addresses = _SweepAddresses(
        get_address(args.vectors[student, RESIDUAL]),
        get_address(args.vectors[student, TEACHER]),
        get_address(args.buffers[student, 2 - 2 * parity]),
        get_address(args.buffers[student, 2 * parity]),
        get_address(args.ones),
    )
    zero = splat(0.0)
    tables = _build_nibble_table(state, i, RESIDUAL), _build_nibble_table(state, i, TEACHER)
    zeros = zero, zero, zero, zero, zero, zero, zero, zero
    # Only the first segment of 64 components can contain padding.
    sums = _sweep_segment(state, addresses, 0, tables, True, zeros)
    for segment in range(1, len(args.ones) >> 6):
        sums = _sweep_segment(state, addresses, segment, tables, False, sums)
    # Stored examples have precomputed products with E, so LLVM removes that half of the arithmetic.
    if state.shape.stores_examples:
        _store_products(state, i, sum_elements(sums[:INPUTS_PER_SWEEP]))
    else:
        _store_products(state, i, sum_elements(sums))


def _store_products(state: BitPassState, i: int, products: tuple[float, ...]) -> None:
    """Copy `products` to lane `i` of `product_sums`: those with P, and then any with E."""
    for index in range(len(products)):
        state.product_sums[index // INPUTS_PER_SWEEP, index % INPUTS_PER_SWEEP, i] = products[index]


def get_input_product(state: BitPassState, vector: int, j: int, i: int) -> float:
    """Return the dot product of input `j` with `vector`, RESIDUAL or TEACHER, in lane `i`.

    For each pair of inputs (ξ, ξ′), `product_sums` holds the products with ξ + ξ′ and with ξ − ξ′.
    Half their sum is the product with ξ (even `j`), and half their difference that with ξ′.
    """
    sum_product = state.product_sums[vector, j & 2, i]
    difference_product = state.product_sums[vector, j | 1, i]
    return 0.5 * sum_product + (0.5 - (j & 1)) * difference_product


def _build_nibble_table(state: BitPassState, i: int, vector: int) -> NibbleTable:
    """Return the previous block's update to a component of `vector`, for each value of its nibble.

    `vector` is RESIDUAL or TEACHER, and selects a row of lane `i`'s `sweep_coefficients`.
    """
    coefficients = state.sweep_coefficients[vector]
    low = _build_pair_table(coefficients[0, i], coefficients[1, i], 0)
    high = _build_pair_table(coefficients[2, i], coefficients[3, i], 2 % TABLE_INDEX_BITS)
    return (low, high) if TABLE_INDEX_BITS == 2 else (add_vectors(low, high), splat(0.0))


def _build_pair_table(first_factor: float, second_factor: float, bit: int) -> VectorRegister:
    """Return a lookup table of first_factor · ξ + second_factor · ξ′, for ξ and ξ′ in ±1.

    In a table index, bit number `bit` says whether ξ ≠ ξ′, and the next bit whether ξ = −1.
    """
    first_input, zero = build_sign_table(bit + 1), splat(0.0)
    second_input = multiply_add(first_input, build_sign_table(bit), zero)
    first_term = multiply_add(splat(first_factor), first_input, zero)
    return multiply_add(splat(second_factor), second_input, first_term)


def _sweep_segment(
    state: BitPassState,
    addresses: _SweepAddresses,
    segment: int,
    tables: tuple[NibbleTable, NibbleTable],
    has_padding: bool,
    sums: ProductSums,
) -> ProductSums:
    """Update the 64 components of one `segment`, and return `sums` plus their input products.

    P is always updated, and E only under drift. `tables` has the updates for both. If `has_padding`
    is set, the updates are masked so that the padding, whose input bits are arbitrary, stays 0.
    """
    # A chunk has 16 segments and 256 words of nibbles. Bits 2 and 3 of `segment` select the byte
    # within a word, bit 1 selects the copy, and bit 0 selects a pair of rows.
    first_word = (segment & -16) * 16 + (segment & 3) * 2 * CHUNK_WORDS
    byte = uint64(segment >> 2 & 3)
    for start in range(0, 64, VECTOR_WIDTH):
        # Bit 4 of a component's index selects the row of the pair, and bit 5 the half of that row.
        word = first_word + (start >> 4 & 1) * CHUNK_WORDS + (start >> 5) * 16 + (start & 15)
        previous = load_words(addresses.previous_nibbles + byte, word)
        current = load_words(addresses.current_nibbles + byte, word)
        mask = load_floats(addresses.ones, start) if has_padding else splat(1.0)
        # E is loaded before P is stored: at a distance of 4 kB, the store would stall the load.
        offset = 64 * segment + start
        residual = load_floats(addresses.residual, offset)
        teacher = load_floats(addresses.teacher, offset)
        if state.features.has_drift:
            teacher = _update_components(
                addresses.teacher, offset, teacher, tables[TEACHER], previous, mask
            )
        residual = _update_components(
            addresses.residual, offset, residual, tables[RESIDUAL], previous, mask
        )
        sums = _accumulate_products(sums, residual, teacher, current)
    return sums


def _update_components(
    address: int,
    offset: int,
    components: VectorRegister,
    table: NibbleTable,
    nibbles: VectorRegister,
    mask: VectorRegister,
) -> VectorRegister:
    """Add to `components` the entries of `table` that `nibbles` select, times the 0 or 1 of `mask`.

    The result is stored at index `offset` of the vector at `address`, and is also returned.
    """
    update = look_up_entries(table[0], nibbles)
    if TABLE_INDEX_BITS == 2:
        update = add_vectors(update, look_up_entries(table[1], shift_right(nibbles, 2)))
    components = multiply_add(update, mask, components)
    store_vector(address, offset, components)
    return components


def _accumulate_products(
    sums: ProductSums, residual: VectorRegister, teacher: VectorRegister, nibbles: VectorRegister
) -> ProductSums:
    """Return `sums` plus the products of `residual` and `teacher` with the inputs in `nibbles`.

    The factors are the sum and the difference of inputs 0 and 1, and of inputs 2 and 3.
    """
    sum01, difference01 = _decode_input_pair(nibbles, 0)
    sum23, difference23 = _decode_input_pair(nibbles, 2)
    return (
        multiply_add(sum01, residual, sums[0]),
        multiply_add(difference01, residual, sums[1]),
        multiply_add(sum23, residual, sums[2]),
        multiply_add(difference23, residual, sums[3]),
        multiply_add(sum01, teacher, sums[4]),
        multiply_add(difference01, teacher, sums[5]),
        multiply_add(sum23, teacher, sums[6]),
        multiply_add(difference23, teacher, sums[7]),
    )


def _decode_input_pair(nibbles: VectorRegister, bit: int) -> tuple[VectorRegister, VectorRegister]:
    """Return ξ + ξ′ and ξ − ξ′ as floats, for the input pair at `bit` and `bit` + 1 of `nibbles`.

    One result is ±2 where the other is 0. The difference has the sign bit of ξ even where it is 0,
    so toggling the single bit of the float 2.0 turns it into the sum.
    """
    difference = move_to_top_bits(nibbles, bit)
    return xor_vectors(difference, splat(2.0)), difference
