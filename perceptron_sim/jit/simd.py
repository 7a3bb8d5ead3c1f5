"""Explicit SIMD vectors of float32 and of 32-bit words, for kernels that LLVM cannot vectorise.

These primitives exist only in compiled code, and backend/simd_intrinsics.py implements them.
Offsets are in elements, not bytes.
"""

import numpy as np

from .machine import get_register_lane_count, has_cpu_feature

VECTOR_WIDTH = 2 * get_register_lane_count()  # The number of 32-bit elements per vector.
# The number of index bits that `look_up_entries` reads. AVX permutes only within 128 bits.
TABLE_INDEX_BITS = 4 if has_cpu_feature("avx512f") else 2
# The annotation of a vector of VECTOR_WIDTH floats or words, which has no Python type.
VectorRegister = float
Address = int | np.uint64
_COMPILED_ONLY = "this primitive is only available in compiled kernels"


def load_floats(address: Address, offset: int) -> VectorRegister:
    """Return the floats that start `offset` elements after `address`, at any alignment."""
    raise NotImplementedError(_COMPILED_ONLY)


def load_words(address: Address, offset: int) -> VectorRegister:
    """Return the words that start `offset` elements after `address`, at any alignment."""
    raise NotImplementedError(_COMPILED_ONLY)


def store_vector(address: Address, offset: int, vector: VectorRegister) -> None:
    """Store `vector` at `offset` elements after `address`, which must give 32-byte alignment."""
    raise NotImplementedError(_COMPILED_ONLY)


def transpose_words(
    source: Address, source_stride: int, row_count: int, target: Address, target_stride: int
) -> None:
    """Transpose a square matrix of VECTOR_WIDTH² words from address `source` to address `target`.

    The strides are in words. Only `row_count` source rows are read; row 0 replaces the others.
    """
    raise NotImplementedError(_COMPILED_ONLY)


def splat(x: float | np.float32 | np.uint32) -> VectorRegister:
    """Return a vector with `x` in every element: words for an integer, and otherwise floats."""
    raise NotImplementedError(_COMPILED_ONLY)


def add_vectors(x: VectorRegister, y: VectorRegister) -> VectorRegister:
    """Return the elementwise sum of two float vectors or two word vectors."""
    raise NotImplementedError(_COMPILED_ONLY)


def shift_right(bits: VectorRegister, count: int | VectorRegister) -> VectorRegister:
    """Shift each word of `bits` logically right by `count`, which is a scalar or a vector."""
    raise NotImplementedError(_COMPILED_ONLY)


def exchange_bits(
    x: VectorRegister, y: VectorRegister, span: int, mask: int
) -> tuple[VectorRegister, VectorRegister]:
    """Return (x, y) with the `mask` bits of `y` and the `mask << span` bits of `x` exchanged."""
    raise NotImplementedError(_COMPILED_ONLY)


def count_differing_bits(
    x: VectorRegister, y: VectorRegister, mask: VectorRegister
) -> VectorRegister:
    """Return a word vector whose elements sum to the number of set bits in (x ^ y) & mask."""
    raise NotImplementedError(_COMPILED_ONLY)


def look_up_entries(table: VectorRegister, bits: VectorRegister) -> VectorRegister:
    """Return for each word of `bits` the entry of `table` that its low TABLE_INDEX_BITS select.

    `table` must repeat with a period of 2^TABLE_INDEX_BITS elements.
    """
    raise NotImplementedError(_COMPILED_ONLY)


def build_sign_table(bit: int) -> VectorRegister:
    """Return a table whose entry k is +1 if bit number `bit` of k is clear, and −1 if it is set."""
    raise NotImplementedError(_COMPILED_ONLY)


def move_to_top_bits(bits: VectorRegister, bit: int) -> VectorRegister:
    """Return floats whose top two bits are bits `bit + 1` and `bit` of each word of `bits`.

    All other bits are clear, so each float is 0, 2, −0 or −2. With AVX-512, both bits must be among
    the low TABLE_INDEX_BITS.
    """
    raise NotImplementedError(_COMPILED_ONLY)


def xor_vectors(x: VectorRegister, y: VectorRegister) -> VectorRegister:
    """Return the bitwise exclusive or of two vectors, with the type of `x`."""
    raise NotImplementedError(_COMPILED_ONLY)


def sum_elements(vectors: tuple[VectorRegister, ...]) -> tuple[float, ...]:
    """Return a tuple with the sum of the elements of each of `vectors`.

    The vectors are reduced together, which needs fewer shuffles than separate reductions.
    """
    raise NotImplementedError(_COMPILED_ONLY)
