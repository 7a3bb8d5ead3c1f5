"""Centre, scale and pad inputs, a chunk of rows at a time so that no full float64 copy is made."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ..arrays import PADDING_MULTIPLE, Array, allocate_aligned_zeros, round_up_to_multiple
from ..errors import BadInput
from ..resources import check_memory, get_available_cpu_count
from .formats import AnyArray
from .source import DataSource

ChunkResult = TypeVar("ChunkResult")
# Chunk sizes are in elements. This one determines the rounding of sums, and so `content_hash`.
_SUM_CHUNK_SIZE = 2**22
_CACHE_CHUNK_SIZE = 2**16  # for elementwise operations, which should stay in the CPU's cache
_MAX_THREADS = 4  # limits memory, since each thread holds up to two chunks
# A column whose standard deviation is below this fraction of its mean varies only by rounding.
_CONSTANT_COLUMN_RTOL = 1e-12


def iterate_chunks(x: AnyArray) -> Iterator[Array]:
    """Yield the rows of `x` in float64, a chunk at a time."""
    for rows in _split_rows(x, _SUM_CHUNK_SIZE):
        yield np.ascontiguousarray(x[rows], float)


def _split_rows(x: AnyArray, chunk_size: int) -> list[slice]:
    """Return slices of the rows of `x` with about `chunk_size` elements each."""
    row_count = max(1, chunk_size // x.shape[1])
    return [slice(start, start + row_count) for start in range(0, len(x), row_count)]


def _map_chunks(
    function: Callable[[Array, slice], ChunkResult], x: AnyArray, chunk_size: int
) -> list[ChunkResult]:
    """Return `function(chunk, rows)` for each chunk of `x` in order, using several threads."""

    @np.errstate(all="ignore")  # the callers check for overflow
    def process_rows(rows: slice) -> ChunkResult:
        return function(np.ascontiguousarray(x[rows], float), rows)

    with ThreadPoolExecutor(min(get_available_cpu_count(), _MAX_THREADS)) as pool:
        return [*pool.map(process_rows, _split_rows(x, chunk_size))]


@np.errstate(all="ignore")
def compute_scaling(x: AnyArray, standardize: bool, source: DataSource) -> tuple[Array, Array]:
    """Return the mean input, and the factors that bring the mean square about it to 1.

    All columns have the same factor unless `standardize` is set. Then each column is scaled to unit
    variance, and a constant column has the factor 0.
    """
    mean = np.asarray(sum(_map_chunks(lambda chunk, _: chunk.sum(axis=0), x, _SUM_CHUNK_SIZE)))
    mean /= len(x)

    def sum_squares(axis: int | None) -> Array:
        def sum_chunk(chunk: Array, _: slice) -> Array:
            deviations = chunk - mean
            return np.square(deviations, out=deviations).sum(axis=axis)

        return np.asarray(sum(_map_chunks(sum_chunk, x, _SUM_CHUNK_SIZE)))

    if not 0 < (total := float(sum_squares(None))) < math.inf:
        raise BadInput(f"{source}: the inputs in x_train are all the same, or too large to square")
    if not standardize:
        return mean, np.full(len(mean), math.sqrt(x.size / total))
    deviation = np.sqrt(sum_squares(0) / len(x))
    return mean, np.where(deviation > _CONSTANT_COLUMN_RTOL * np.abs(mean), 1 / deviation, 0.0)


def prepare_inputs(
    x: AnyArray, mean: Array, scale: Array, source: DataSource
) -> NDArray[np.float32]:
    """Return (x − mean) · scale in float32, left-padded with zeros to PADDING_MULTIPLE."""
    padded_length = round_up_to_multiple(x.shape[1], PADDING_MULTIPLE)
    check_memory(4 * len(x) * padded_length, f"{source}", "use fewer of its examples")
    padded = allocate_aligned_zeros((len(x), padded_length), np.float32)

    def store_chunk(chunk: Array, rows: slice) -> None:
        inputs = chunk - mean
        inputs *= scale
        if max(inputs.max(), -inputs.min()) > math.sqrt(np.finfo(np.float32).max):
            raise BadInput(f"{source}: some inputs are too large for float32 to square; scale them")
        padded[rows, -x.shape[1] :] = inputs

    _map_chunks(store_chunk, x, _CACHE_CHUNK_SIZE)
    return padded
