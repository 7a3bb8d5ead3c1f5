"""Primitives that kernels need in addition to the Python subset that numba supports.

Each function here is the reference implementation, which runs under NUMBA_DISABLE_JIT.
backend/intrinsics.py has the compiled implementation of the same name.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from ..arrays import ScalarType

    Floats = NDArray[np.float32] | NDArray[np.float64]

Real = TypeVar("Real", float, "np.float32")
BodyArguments = TypeVarTuple("BodyArguments")


def get_address(array: "NDArray[np.generic]") -> int:
    """Return the address of an array's first element."""
    return array.ctypes.data


def view_memory(
    address: int, shape: tuple[int, ...], dtype: "type[ScalarType]"
) -> "NDArray[ScalarType]":
    """Return an array of `shape` and `dtype` that aliases the memory at `address`."""
    import ctypes

    import numpy as np

    byte_count = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
    memory = memoryview((ctypes.c_char * byte_count).from_address(int(address)))
    return np.frombuffer(memory, dtype).reshape(shape)


def allocate_stack_array(count: int) -> "NDArray[np.float64]":
    """Return an uninitialized array of `count` floats, where `count` is a constant.

    Specialised code keeps the array in registers if it is allocated at the start of a function, and
    all indices into it are constants.
    """
    import numpy as np

    return np.empty(count)


def for_each_lane(
    body: Callable[[int, *BodyArguments], None], lane_count: int, arguments: tuple[*BodyArguments]
) -> None:
    """Call `body(i, *arguments)` for each lane i below `lane_count`.

    The caller guarantees that the lanes are independent. The compiled loop is therefore vectorised,
    so that one instruction advances up to eight students.
    """
    for lane in range(lane_count):
        body(lane, *arguments)


def for_each_lane_interleaved(
    body: Callable[[int, *BodyArguments], None], lane_count: int, arguments: tuple[*BodyArguments]
) -> None:
    """Run `for_each_lane` with four vector registers interleaved, to hide a long body's latency."""
    for_each_lane(body, lane_count, arguments)


def for_each_lane32(
    body: Callable[[int, *BodyArguments], None], lane_count: int, arguments: tuple[*BodyArguments]
) -> None:
    """Run `for_each_lane` at the vector width of float32.

    Otherwise 64-bit values in `body` would set the width and leave float32 registers half full.
    """
    for_each_lane(body, lane_count, arguments)


def for_each_lane32_interleaved(
    body: Callable[[int, *BodyArguments], None], lane_count: int, arguments: tuple[*BodyArguments]
) -> None:
    """Run `for_each_lane32` with four vector registers interleaved."""
    for_each_lane(body, lane_count, arguments)


class PolynomialCoefficients(tuple[float, ...]):
    """Polynomial coefficients, with a shorter set for kernels compiled with `low_precision`."""

    low_precision: tuple[float, ...]

    def with_low_precision(self, *coefficients: float) -> "PolynomialCoefficients":
        """Store `coefficients` as the low-precision set and return this object."""
        self.low_precision = coefficients
        return self


def polynomial(x: Real, coefficients: tuple[float, ...]) -> Real:
    """Return Σ cₖxᵏ, in the precision of x."""
    total = 0 * x
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def multiply_add(x: Real, y: Real, z: Real) -> Real:
    """Return xy + z in the precision of z, in one instruction where the processor has it."""
    return x * y + z


def power_of_two(exponent: float) -> float:
    """Return 2^exponent, for an integer-valued `exponent` from −1022 to 1023."""
    return 2.0**exponent


def split_float(x: Real) -> tuple[Real, Real]:
    """Return (m, e) with x = m · 2^e and √½ ≤ m < √2, for a positive x."""
    mantissa, exponent = math.frexp(x)
    if mantissa < math.sqrt(0.5):
        mantissa, exponent = 2 * mantissa, exponent - 1
    return type(x)(mantissa), type(x)(exponent)


def dot(x: "Floats", y: "Floats") -> float:
    """Return Σ xᵢyᵢ, for a length that is a multiple of 32.

    Compiled code accumulates in float32 if both arrays are float32, and otherwise in float64.
    """
    return float(x.astype(float) @ y)


def dot_four_rows(x: "Floats", rows: "Floats") -> tuple[float, float, float, float]:
    """Return the dot products of `x` with the first four `rows`, reading `x` only once."""
    return dot(x, rows[0]), dot(x, rows[1]), dot(x, rows[2]), dot(x, rows[3])


def prefetch(address: "int | np.uint64") -> None:
    """Hint to the processor that the cache line at `address` will be read soon."""
