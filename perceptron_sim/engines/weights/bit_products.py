"""The kernel of `products.compute_float32_products` for inputs that are packed as bits.

It uses the method of the Four Russians. For each run of TABLE_INDEX_BITS components of a vector, a
lookup table holds their sum under every choice of signs, and fills one SIMD register. An input's
bits index that table, so one lookup replaces several multiplications and additions.

Each SIMD element handles a different example. The bits of a *tile* of examples are therefore first
transposed to [word, example], one chunk of 1024 components at a time. The vectors arrive in the
order of the bits (`inputs.reorder_by_word`). `args.scratch` holds the tables, and then the tile.
"""

from numpy import float32, uint64

from ...jit.primitives import get_address, multiply_add
from ...jit.simd import (
    TABLE_INDEX_BITS,
    VECTOR_WIDTH,
    VectorRegister,
    add_vectors,
    build_sign_table,
    load_floats,
    load_words,
    look_up_entries,
    shift_right,
    splat,
    store_vector,
    transpose_words,
)
from .inputs import CHUNK_BITS, CHUNK_WORDS, Float32Array
from .products import TABLE_FLOAT_COUNT, ProductArguments

# A tile fills four registers, whose independent additions hide each other's latency.
_TILE_EXAMPLE_COUNT = 4 * VECTOR_WIDTH
_TABLES_PER_CHUNK = CHUNK_BITS // TABLE_INDEX_BITS


def compute_bit_products(args: ProductArguments) -> None:
    """Kernel entry: add the product of each vector with each packed input to `args.products`.

    The lookup tables are built once for each chunk of a vector, and serve all tiles of examples.
    """
    student_count, example_count, word_count = args.examples.shape
    tables_address, tile = get_address(args.scratch), args.scratch[TABLE_FLOAT_COUNT:]
    for student in range(student_count):
        for w in range(args.vectors.shape[1]):
            for chunk in range(word_count // CHUNK_WORDS):
                _build_tables(args.vectors[student, w, chunk * CHUNK_BITS :], tables_address)
                for tile_start in range(0, example_count, _TILE_EXAMPLE_COUNT):
                    tile_size = min(_TILE_EXAMPLE_COUNT, example_count - tile_start)
                    bits = args.examples[student, tile_start, chunk * CHUNK_WORDS :]
                    _transpose_tile(get_address(bits), word_count, tile_size, get_address(tile))
                    _sum_tile(get_address(tile), tables_address)
                    for example in range(tile_size):
                        args.products[student, w, tile_start + example] += tile[example]


def _build_tables(components: Float32Array, tables_address: int) -> None:
    """Write a lookup table for each run of TABLE_INDEX_BITS among the first 1024 `components`.

    Entry b of a table is the sum of its components, each negated if its bit in b is set.
    """
    for index in range(_TABLES_PER_CHUNK):
        table = splat(float32(0))
        for bit in range(TABLE_INDEX_BITS):
            component = splat(components[TABLE_INDEX_BITS * index + bit])
            table = multiply_add(component, build_sign_table(bit), table)
        store_vector(tables_address, VECTOR_WIDTH * index, table)


def _transpose_tile(bits_address: int, stride: int, example_count: int, tile_address: int) -> None:
    """Copy one chunk of each of `example_count` packed inputs to the tile, as [word, example].

    The first input's chunk is at `bits_address`, and the inputs are `stride` 32-bit words apart.
    """
    for example in range(0, example_count, VECTOR_WIDTH):
        for word in range(0, CHUNK_WORDS, VECTOR_WIDTH):
            source = bits_address + uint64(4 * (example * stride + word))
            target = tile_address + uint64(4 * (_TILE_EXAMPLE_COUNT * word + example))
            transpose_words(source, stride, example_count - example, target, _TILE_EXAMPLE_COUNT)


def _sum_tile(tile_address: int, tables_address: int) -> None:
    """Compute the dot product of each input in the tile with the chunk that the tables represent.

    The products, one float32 for each example, overwrite the first row of the tile.
    """
    sums0 = sums1 = sums2 = sums3 = splat(float32(0))  # each for VECTOR_WIDTH examples
    for word in range(CHUNK_WORDS):
        for bit in range(0, 32, TABLE_INDEX_BITS):
            table_offset = VECTOR_WIDTH // TABLE_INDEX_BITS * (32 * word + bit)
            table = load_floats(tables_address, table_offset)
            offset = _TILE_EXAMPLE_COUNT * word
            sums0 = _add_entries(sums0, table, tile_address, offset, bit)
            sums1 = _add_entries(sums1, table, tile_address, offset + VECTOR_WIDTH, bit)
            sums2 = _add_entries(sums2, table, tile_address, offset + 2 * VECTOR_WIDTH, bit)
            sums3 = _add_entries(sums3, table, tile_address, offset + 3 * VECTOR_WIDTH, bit)
    for index, sums in enumerate((sums0, sums1, sums2, sums3)):
        store_vector(tile_address, VECTOR_WIDTH * index, sums)


def _add_entries(
    sums: VectorRegister, table: VectorRegister, tile_address: int, offset: int, bit: int
) -> VectorRegister:
    """Return `sums` plus the entries of `table` that the tile's words at `offset` select.

    Each word supplies a table index in its bits from `bit` upward.
    """
    indices = shift_right(load_words(tile_address, offset), bit)
    return add_vectors(sums, look_up_entries(table, indices))
