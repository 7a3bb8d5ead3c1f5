"""Givens rotations of the columns of L = `residual_factor`, which keep it lower triangular.

They change the basis of the residuals, and therefore leave all overlaps unchanged.
"""

import math

import numpy as np

from ...arrays import Array
from ...jit.primitives import for_each_lane, multiply_add
from .row_arithmetic import set_zero
from .state import ChainState


def align_basis_with_example(state: ChainState, lane_count: int) -> None:
    """Rotate the basis of `residual_factor` so that the example's residual lies along column 0.

    Its length is then in `example_tail`. Each row of `residual_factor` acquires one element to the
    right of its diagonal, which is stored in `fill_in` until `restore_triangle` eliminates it.
    """
    for j in range(state.shape.vector_count - 1, -1, -1):
        for_each_lane(_eliminate_example_tail, lane_count, (state, j))
        for w in range(j + 1, state.shape.vector_count):
            x, y = state.residual_factor[w, j], state.residual_factor[w, j + 1]
            for_each_lane(_apply_rotation, lane_count, (state, x, y))


def _eliminate_example_tail(i: int, state: ChainState, j: int) -> None:
    """Compute the rotation that merges lane `i`'s `example_tail` into column `j` of the basis.

    It is applied to row `j` of `residual_factor`, and stored for the rows below.
    """
    component, tail = state.example_residual[j, i], state.example_tail[i]
    state.example_tail[i] = _compute_givens_rotation(state, i, component, tail)
    state.fill_in[j, i] = -state.sine[i] * state.residual_factor[j, j, i]
    state.residual_factor[j, j, i] *= state.cosine[i]


def restore_triangle(state: ChainState, lane_count: int) -> None:
    """Make `residual_factor` triangular by eliminating its superdiagonal, held in `fill_in`."""
    for j in range(state.shape.vector_count):
        diagonal = state.residual_factor[j, j]
        for_each_lane(_eliminate_superdiagonal, lane_count, (state, diagonal, state.fill_in[j]))
        for w in range(j + 1, state.shape.vector_count):
            x, y = state.residual_factor[w, j], state.residual_factor[w, j + 1]
            for_each_lane(_apply_rotation, lane_count, (state, x, y))


def rotate_into_triangle(state: ChainState, lane_count: int) -> None:
    """Make a full W × W `residual_factor` lower triangular by Givens rotations, in O(W³)."""
    for j in range(state.shape.vector_count):
        for column in range(j + 1, state.shape.vector_count):
            diagonal, off_diagonal = state.residual_factor[j, j], state.residual_factor[j, column]
            for_each_lane(_eliminate_superdiagonal, lane_count, (state, diagonal, off_diagonal))
            for_each_lane(set_zero, lane_count, (off_diagonal,))
            for w in range(j + 1, state.shape.vector_count):
                x, y = state.residual_factor[w, j], state.residual_factor[w, column]
                for_each_lane(_apply_rotation, lane_count, (state, x, y))


def absorb_column(state: ChainState, lane_count: int, first_row: int) -> None:
    """Rotate an extra column, held in `fill_in`, into the triangular `residual_factor`.

    The column is taken to be 0 above `first_row`.
    """
    for j in range(first_row, state.shape.vector_count):
        diagonal = state.residual_factor[j, j]
        for_each_lane(_eliminate_superdiagonal, lane_count, (state, diagonal, state.fill_in[j]))
        for w in range(j + 1, state.shape.vector_count):
            x, y = state.residual_factor[w, j], state.fill_in[w]
            for_each_lane(_apply_rotation, lane_count, (state, x, y))


def _eliminate_superdiagonal(
    i: int, state: ChainState, diagonal: Array, off_diagonal: Array
) -> None:
    """Compute and store the rotation that merges `off_diagonal[i]` into `diagonal[i]`.

    Only `diagonal[i]` is overwritten. The caller treats `off_diagonal[i]` as 0 afterwards.
    """
    diagonal[i] = _compute_givens_rotation(state, i, diagonal[i], off_diagonal[i])


def _compute_givens_rotation(state: ChainState, i: int, x: float, y: float) -> float:
    """Return √(x² + y²), and store lane `i`'s `cosine` and `sine` that rotate (x, y) onto it."""
    length = math.sqrt(x * x + y * y)
    inverse_length = 1 / np.float64(length)  # A Python float would raise an error at length 0.
    state.cosine[i] = x * inverse_length if length > 0 else 1.0
    state.sine[i] = y * inverse_length if length > 0 else 0.0
    return length


def _apply_rotation(i: int, state: ChainState, x: Array, y: Array) -> None:
    """Rotate the pair (`x[i]`, `y[i]`) in place by lane `i`'s stored `cosine` and `sine`."""
    cosine, sine = state.cosine[i], state.sine[i]
    x[i], y[i] = multiply_add(cosine, x[i], sine * y[i]), multiply_add(cosine, y[i], -sine * x[i])
