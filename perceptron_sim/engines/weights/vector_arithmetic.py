"""Dot products and in-place linear combinations of N-vectors, for compiled code.

Each operation is one vectorised pass over padded vectors of float32 or float64. On a GPU, each
thread passes only its slice of the vectors (see gpu/thread_groups.py). Linear combinations need no
communication there, and dot products are summed over the thread group.
"""

from numpy import float32, float64
from numpy.typing import NDArray

from ...jit.primitives import (
    dot,
    dot_four_rows,
    for_each_lane,
    for_each_lane_interleaved,
    multiply_add,
)
from ...jit.threads import sum_over_thread_group
from ...kernels.lanes import LaneRecord

FloatVector = NDArray[float32] | NDArray[float64]


def dot_product(state: LaneRecord, x: FloatVector, y: FloatVector) -> float:
    """Return x·y. On a GPU, every thread of the group must call this with its slices of both."""
    if state.shape.thread_group_size:
        return sum_over_thread_group((_slice_dot_product(x, y),), state.shape.thread_group_size)[0]
    return dot(x, y)


def compute_four_dot_products(
    state: LaneRecord, x: FloatVector, rows: FloatVector
) -> tuple[float, float, float, float]:
    """Return the dot products of `x` with the first four `rows`.

    This is faster than four calls of `dot_product`: a CPU reads `x` only once, and a GPU needs only
    one reduction over the thread group.
    """
    if state.shape.thread_group_size:
        partial_sums = (
            _slice_dot_product(x, rows[0]),
            _slice_dot_product(x, rows[1]),
            _slice_dot_product(x, rows[2]),
            _slice_dot_product(x, rows[3]),
        )
        return sum_over_thread_group(partial_sums, state.shape.thread_group_size)
    return dot_four_rows(x, rows)


def _slice_dot_product(x: FloatVector, y: FloatVector) -> float:
    """Return Σ xⱼyⱼ in float64 over one GPU thread's slices, whose length is even.

    Even and odd components have separate accumulators, which halves the dependency chain.
    """
    even_sum = odd_sum = 0.0
    for pair in range(len(x) // 2):
        even_sum = multiply_add(x[2 * pair], y[2 * pair], even_sum)
        odd_sum = multiply_add(x[2 * pair + 1], y[2 * pair + 1], odd_sum)
    return even_sum + odd_sum


def add_multiple(
    target: FloatVector, source_factor: float, source: FloatVector, target_factor: float | None
) -> None:
    """Add source_factor · source + target_factor · target to `target`, in its own precision.

    The second term is added as an increment because 1 + target_factor would lose the digits of a
    small `target_factor` in float32. With None, that term is omitted at compile time.
    """
    scalar_type, has_target_term = target.dtype.type, target_factor is not None
    target_scalar = scalar_type(0 if target_factor is None else target_factor)
    for_each_lane_interleaved(
        _add_multiple_component,
        len(target),
        (target, scalar_type(source_factor), source, target_scalar, has_target_term),
    )


def _add_multiple_component(
    j: int,
    target: FloatVector,
    source_factor: float32 | float,
    source: FloatVector,
    target_factor: float32 | float,
    has_target_term: bool,
) -> None:
    """Add source_factor · source[j], and optionally target_factor · target[j], to `target[j]`."""
    increment = source_factor * source[j] + target_factor * target[j]
    # mypy cannot tell that the factor has the element type of the target.
    fused_sum = multiply_add(source_factor, source[j], target[j])  # type: ignore[type-var]
    target[j] = target[j] + increment if has_target_term else fused_sum


def set_combination(
    target: FloatVector, target_factor: float, source_factor: float, source: FloatVector
) -> None:
    """Set `target` to target_factor · target + source_factor · source, computed in float64."""
    for_each_lane(
        _set_combination_component, len(target), (target, target_factor, source_factor, source)
    )


def _set_combination_component(
    j: int, target: FloatVector, target_factor: float, source_factor: float, source: FloatVector
) -> None:
    target[j] = target_factor * float64(target[j]) + source_factor * float64(source[j])


def set_multiple(target: FloatVector, factor: float, source: FloatVector) -> None:
    """Set `target` to factor · source."""
    for_each_lane(_set_scaled_component, len(target), (target, factor, source))


def _set_scaled_component(j: int, target: FloatVector, factor: float, source: FloatVector) -> None:
    """Set component `j` of `target` to `factor` times that of `source`."""
    target[j] = factor * source[j]
