"""Mini-batches on the Markov chain, at a lower cost per example than that of a full step.

The rule reads an example only along the axes and along the K columns of L that hold the units' J.
Each unit sums those components times its update coefficient g. All other components are independent
normals, so along any other direction the K sums are normal with covariance Σ spread² ggᵀ = CCᵀ.
Along the remaining columns of L they are therefore C times new normals. Outside the span of L their
Gram matrix has a Wishart distribution with N − F − W degrees of freedom, so they are C times the
triangular factor of Bartlett's decomposition. algebra.py defines L.
"""

import math

import numpy as np

from ...arrays import Array
from ...jit.primitives import for_each_lane, multiply_add
from ..state import EngineArguments, StudentGroup
from . import rotations, variates
from .row_arithmetic import add_product, multiply_row, set_multiple, set_zero
from .state import ChainState

# A Cholesky pivot below this fraction of its variance is a rounding error: that unit's sum is a
# linear combination of the sums of earlier units.
_PIVOT_TOLERANCE = 1e-14


def add_to_batch(_args: EngineArguments, state: ChainState, group: StudentGroup) -> None:
    """Add the example, times each unit's `update_coefficient`, to that unit's batch sums."""
    for k in range(state.shape.unit_count):
        for f in range(state.shape.axis_count):
            rows = state.sum_on_axes[k, f], state.update_coefficient[k], state.example_on_axes[f]
            for_each_lane(add_product, group.lane_count, rows)
        for j in range(state.shape.unit_count):
            for_each_lane(_add_to_sums, group.lane_count, (state, k, j))


def _add_to_sums(i: int, state: ChainState, k: int, j: int) -> None:
    """Add lane `i`'s example to element [k, j] of `sum_residual` and of `sum_covariance`.

    The first is unit `k`'s sum along column `j` of L. The second is stored only for j ≤ k.
    """
    coefficient = state.update_coefficient[k, i]
    state.sum_residual[k, j, i] = multiply_add(
        coefficient, state.example_residual[j, i], state.sum_residual[k, j, i]
    )
    if j <= k:
        variance = state.example_spread[i] ** 2 if state.shape.cluster_count else 1.0
        state.sum_covariance[k, j, i] = multiply_add(
            coefficient * variance, state.update_coefficient[j, i], state.sum_covariance[k, j, i]
        )


def apply_batch_sums(state: ChainState, group: StudentGroup) -> None:
    """Add each unit's batch sum to its active vectors, make L triangular, and reset the sums."""
    lane_count, unit_count = group.lane_count, state.shape.unit_count
    for w in range(unit_count * state.features.updated_vector_count):
        k, coefficient = w % unit_count, state.update_coefficient[w]
        for f in range(state.shape.axis_count):
            rows = state.axis_components[w, f], coefficient, state.sum_on_axes[k, f]
            for_each_lane(add_product, lane_count, rows)
        for j in range(unit_count):
            rows = state.residual_factor[w, j], coefficient, state.sum_residual[k, j]
            for_each_lane(add_product, lane_count, rows)
    _compute_cholesky(state, lane_count)
    for j in range(unit_count):
        _draw_unobserved_components(state, group, j)
    rotations.rotate_into_triangle(state, lane_count)
    for j in range(unit_count):
        _add_new_column(state, lane_count, j)
    for k in range(unit_count):
        for f in range(state.shape.axis_count):
            for_each_lane(set_zero, lane_count, (state.sum_on_axes[k, f],))
        for j in range(unit_count):
            for_each_lane(set_zero, lane_count, (state.sum_residual[k, j],))
            for_each_lane(set_zero, lane_count, (state.sum_covariance[k, j],))


def _compute_cholesky(state: ChainState, lane_count: int) -> None:
    """Replace `state.sum_covariance` by its lower Cholesky factor in each lane.

    The covariance is singular if the batch has fewer examples than there are units. A column whose
    pivot is within the tolerance of 0 is set to 0.
    """
    factor = state.sum_covariance
    scratch = state.example_tail  # Batches do not use this row otherwise.
    for j in range(state.shape.unit_count):
        for_each_lane(set_multiple, lane_count, (scratch, factor[j, j], _PIVOT_TOLERANCE))
        for k in range(j, state.shape.unit_count):
            for column in range(j):
                rows = factor[k, j], factor[k, column], factor[j, column]
                for_each_lane(_subtract_product, lane_count, rows)
        for_each_lane(_compute_pivot, lane_count, (factor[j, j], scratch))
        for k in range(j + 1, state.shape.unit_count):
            for_each_lane(multiply_row, lane_count, (factor[k, j], scratch))


def _subtract_product(i: int, row: Array, x: Array, y: Array) -> None:
    row[i] = multiply_add(-x[i], y[i], row[i])


def _compute_pivot(i: int, diagonal: Array, scratch: Array) -> None:
    """Replace `diagonal[i]` by its square root, and store the root's inverse in `scratch[i]`.

    On entry `scratch[i]` is a threshold. If `diagonal[i]` does not exceed it, both are set to 0.
    """
    is_negligible = diagonal[i] <= scratch[i]
    diagonal[i] = 0.0 if is_negligible else math.sqrt(diagonal[i])
    scratch[i] = 0.0 if is_negligible else 1 / diagonal[i]


def _draw_unobserved_components(state: ChainState, group: StudentGroup, j: int) -> None:
    """Draw the components of the batch sums that the rule has not read, for column index `j`.

    This fills column `j` of `bartlett_factor`. It also adds column `j` of the Cholesky factor in
    `sum_covariance`, times new normals, to the active vectors in the columns of L beyond the units.
    """
    lane_count, unit_count = group.lane_count, state.shape.unit_count
    variates.draw_with_reduced_dof(state, group, j)
    for k in range(j, unit_count):
        for_each_lane(_set_bartlett_element, lane_count, (state, k, j))
    for column in range(unit_count, state.shape.vector_count):
        for v in range(state.features.updated_vector_count):
            for k in range(j, unit_count):
                row = state.residual_factor[v * unit_count + k, column]
                factor = state.sum_covariance[k, j]
                for_each_lane(_add_normal, lane_count, (state, row, factor, column))


def _set_bartlett_element(i: int, state: ChainState, k: int, j: int) -> None:
    """Set element [k, j] of lane `i`'s Bartlett factor: √χ² on the diagonal, and else a normal."""
    chi = math.sqrt(np.float64(state.chi_square[i]))
    state.bartlett_factor[k, j, i] = chi if k == j else variates.get_normal(state, i, k)


def _add_normal(i: int, state: ChainState, row: Array, factor: Array, normal_index: int) -> None:
    """Add `factor[i]` times lane `i`'s normal variate at `normal_index` to `row[i]`."""
    row[i] = multiply_add(factor[i], variates.get_normal(state, i, normal_index), row[i])


def _add_new_column(state: ChainState, lane_count: int, j: int) -> None:
    """Add the batch sums' components along the `j`-th new direction to the active vectors.

    They are column `j` of the product of the Cholesky factor in `sum_covariance` and
    `bartlett_factor`. That column is built in `fill_in`, and then rotated into the triangle L.
    """
    unit_count = state.shape.unit_count
    for w in range(j, state.shape.vector_count):
        for_each_lane(set_zero, lane_count, (state.fill_in[w],))
        k, is_active = w % unit_count, w < unit_count * state.features.updated_vector_count
        for inner in range(j, k + 1 if is_active else 0):
            rows = state.fill_in[w], state.sum_covariance[k, inner], state.bartlett_factor[inner, j]
            for_each_lane(add_product, lane_count, rows)
    rotations.absorb_column(state, lane_count, j)
