"""Array type aliases, and the allocation of arrays that are aligned for SIMD instructions."""

import math
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
ScalarType = TypeVar("ScalarType", bound=np.generic)
PADDING_MULTIPLE = 64  # N-vectors are padded with leading zeros to a multiple of this length
CACHE_LINE_BYTES = 64  # also the size of the widest SIMD register


def round_up_to_multiple(count: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return (count + multiple - 1) // multiple * multiple


def allocate_aligned_zeros(
    shape: tuple[int, ...], dtype: type[ScalarType] | np.dtype[ScalarType]
) -> NDArray[ScalarType]:
    """Return an array of zeros that starts on a cache line, for aligned SIMD loads and stores."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)
