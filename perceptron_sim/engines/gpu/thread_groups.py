"""How the N-vectors of a student are distributed over the threads of its thread group.

A student has 16 streams of random words (weights/inputs.py), and each stream generates a sixteenth
of an input's padded components. A component's *position* is its index among those of its stream.
Thread t of a group draws from stream t mod 16, and its *slice* is the consecutive positions

    (t div 16) · slice_length ≤ position < (t div 16 + 1) · slice_length

of that stream, in every vector. Each thread thus generates exactly the input components that it
needs, and they are the same components that a CPU generates.

Slices are held in registers if they fit, and otherwise stay in device memory. In memory a vector is
[index in the slice, thread], so that the accesses of a group are coalesced. Entries that correspond
to padding, or to positions beyond the end of the stream, are 0.
"""

import math
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...arrays import Indices, ScalarType, round_up_to_multiple
from ..weights.inputs import STREAM_COUNT, get_padded_length

IndexOrIndices = TypeVar("IndexOrIndices", int, Indices)

WORD_BITS = 64  # the positions of a binary input that one random word fills
# A vector's padding lies within this many first positions of each stream, because it is shorter
# than 64 components. A stream's length is a multiple of this number.
PADDING_POSITION_COUNT = 4
# The largest thread block in which each thread can still have all 255 registers.
_MAX_THREAD_GROUP_SIZE = 256
# The registers that a thread may use for its slices of all vectors.
_MAX_VECTOR_REGISTERS = 140
_REGISTER_BYTES = 4


def get_component_index(
    position: IndexOrIndices, stream: IndexOrIndices, is_binary: bool
) -> IndexOrIndices:
    """Return the index, in a padded vector, of the component that `stream` generates at `position`.

    This mirrors the layouts of `draw_normals` and `unpack_bits` in weights/inputs.py.
    """
    if not is_binary:  # a 64-bit word gives two adjacent normals
        return 32 * (position >> 1) + 2 * stream + (position & 1)
    # Positions alternate between the two 32-bit halves of the stream's word, and ascend their bits.
    word = 2 * stream + (position & 1)
    segment, parity = position >> 2, position >> 1 & 1
    return 64 * segment + 32 * (word >> 4) + 16 * parity + (word & 15)


class ThreadGroup(NamedTuple):
    """The layout of one student's vectors across the threads that simulate it."""

    thread_count: int  # a power of two, and at least STREAM_COUNT
    slice_length: int  # the positions of each vector that one thread holds
    uses_registers: bool  # whether slices are in registers, rather than in device memory
    n: int
    is_binary: bool  # whether inputs are binary, which determines the order of the components

    @classmethod
    def from_vector_size(cls, n: int, is_binary: bool, component_bytes: int) -> "ThreadGroup":
        """Return the smallest group whose slices fit in registers, or else one that uses memory.

        `component_bytes` is the memory for one component, summed over all of a student's vectors.
        """
        stream_length = get_padded_length(n) // STREAM_COUNT
        max_slice_length = _REGISTER_BYTES * _MAX_VECTOR_REGISTERS // component_bytes
        if max_slice_length >= PADDING_POSITION_COUNT:
            # A slice in registers is a power of two, and takes its input bits from a single word.
            slice_length = min(
                _round_up_to_power_of_two(stream_length),
                2 ** int(math.log2(max_slice_length)),
                WORD_BITS,
            )
            thread_count = STREAM_COUNT * _round_up_to_power_of_two(stream_length / slice_length)
            if thread_count <= _MAX_THREAD_GROUP_SIZE:
                return cls(thread_count, slice_length, True, n, is_binary)
        # A slice in memory covers whole words of input bits.
        threads_per_stream = _round_up_to_power_of_two(stream_length / WORD_BITS)
        thread_count = min(STREAM_COUNT * threads_per_stream, _MAX_THREAD_GROUP_SIZE)
        min_slice_length = math.ceil(stream_length * STREAM_COUNT / thread_count)
        slice_length = round_up_to_multiple(min_slice_length, WORD_BITS)
        return cls(thread_count, slice_length, False, n, is_binary)

    @property
    def vector_length(self) -> int:
        """The number of entries of one vector in device memory, including unused ones."""
        return self.thread_count * self.slice_length

    def scatter_vectors(
        self, vectors: NDArray[np.floating], dtype: type[ScalarType]
    ) -> NDArray[ScalarType]:
        """Reorder `vectors` from […, N] to the device layout […, vector_length], as `dtype`."""
        # The extra component N is 0, and fills the unused entries.
        extended = np.zeros((*vectors.shape[:-1], self.n + 1), dtype)
        extended[..., :-1] = vectors
        component_indices, _ = _compute_permutations(self)
        return extended.take(component_indices, axis=-1)

    def gather_vectors(self, device_vectors: NDArray[ScalarType]) -> NDArray[ScalarType]:
        """Reorder `device_vectors` to […, N]. This is the inverse of `scatter_vectors`."""
        _, entry_indices = _compute_permutations(self)
        return device_vectors.take(entry_indices, axis=-1)


@lru_cache(4)
def _compute_permutations(thread_group: ThreadGroup) -> tuple[Indices, Indices]:
    """Return the index maps between an N-vector and the device layout of `thread_group`.

    Returns:
        For each entry in device memory, the index of its component, or N if it is unused; and for
        each of the N components, the index of its entry.
    """
    n = thread_group.n
    entries = np.arange(thread_group.vector_length)
    slice_indices, threads = np.divmod(entries, thread_group.thread_count)
    positions = threads // STREAM_COUNT * thread_group.slice_length + slice_indices
    padded_indices = get_component_index(positions, threads % STREAM_COUNT, thread_group.is_binary)
    component_indices = padded_indices - (get_padded_length(n) - n)
    component_indices[(component_indices < 0) | (component_indices >= n)] = n
    return component_indices, np.argsort(component_indices, kind="stable")[:n]


def _round_up_to_power_of_two(value: float) -> int:
    """Return the smallest of 1, 2, 4, … that is at least `value`."""
    return int(2 ** max(0, math.ceil(math.log2(value))))
