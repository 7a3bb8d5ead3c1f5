"""The `VectorAlgebra` of the Markov chain on the overlaps. docs/methods.md derives it.

A student's W vectors, divided by √N, are the rows of (A, L). A = `axis_components` holds their
components along the axes. L = `residual_factor` is lower triangular, and holds their residuals in
an orthonormal basis. In that frame an example is

    ζ = centre + spread · normals,    z = spread · normals,    tail = spread · √χ²

along the axes, in the residual basis, and along one new direction. Its fields are Aζ + Lz. With
g = `update_coefficient`, a step adds gζ to A and g(z, tail) to L, which gives L a new column.
Givens rotations of the basis make L triangular again in O(W²). They remain stable for L = 0 and for
units that nearly coincide.
"""

import math

import numpy as np

from ...arrays import Array
from ...jit.primitives import for_each_lane, multiply_add
from ..noise import is_cluster_at_least
from ..state import EngineArguments, StudentGroup, get_vector_factor
from . import batches, rotations, variates
from .batches import add_to_batch as add_to_batch  # re-exported as part of the algebra
from .row_arithmetic import add_product, multiply_row, set_multiple, set_product, set_zero
from .state import ChainState

# The example


def draw_example(
    _args: EngineArguments, state: ChainState, group: StudentGroup, _example_index: int
) -> None:
    """Draw each student's next example and the step's noise.

    Within a batch, only the components along the axes and the units' J are drawn, since the rule
    reads no others. batches.py draws the summed effect of the others once per batch.
    """
    if state.features.uses_batches:
        variates.draw_observed_variates(state, group)
        _build_example(state, group.lane_count, state.shape.unit_count)
    else:
        _draw_full_example(state, group)


def _draw_full_example(state: ChainState, group: StudentGroup) -> None:
    """Draw `example_on_axes`, `example_residual` and `example_tail` for each student."""
    variates.draw_from_generator(state, group, reuses_normal=0)
    _build_example(state, group.lane_count, state.shape.vector_count)
    for_each_lane(_compute_tail_length, group.lane_count, (state,))


def _build_example(state: ChainState, lane_count: int, column_count: int) -> None:
    """Convert the drawn normals into an example of the drawn cluster, in each lane.

    This fills `example_on_axes` and the first `column_count` rows of `example_residual`.
    """
    for c in range(state.shape.cluster_count):
        for_each_lane(_select_cluster, lane_count, (state, c))
    for f in range(state.shape.axis_count):
        for_each_lane(_set_scaled_normal, lane_count, (state, state.example_on_axes[f], f))
        for c in range(state.shape.cluster_count):
            is_last_cluster = c == state.shape.cluster_count - 1
            for_each_lane(_add_centre, lane_count, (state, c, f, is_last_cluster))
    for w in range(column_count):
        row, normal_index = state.example_residual[w], state.shape.axis_count + w
        for_each_lane(_set_scaled_normal, lane_count, (state, row, normal_index))


def _select_cluster(i: int, state: ChainState, c: int) -> None:
    """Give lane `i`'s example the spread and label of cluster `c`, if its cluster is at least `c`.

    It is called for c = 0, 1, … in order, so the values of the example's own cluster remain.
    """
    if (c == 0) | is_cluster_at_least(state, i, c):
        spread, label = state.cluster_spread[c, i], state.cluster_target[c, i]
        state.example_spread[i], state.example_label[i] = spread, label


def _set_scaled_normal(i: int, state: ChainState, row: Array, normal_index: int) -> None:
    """Set `row[i]` to the example's normal at `normal_index`, times the spread of its cluster."""
    spread = state.example_spread[i] if state.shape.cluster_count else 1.0
    row[i] = spread * variates.get_normal(state, i, normal_index)


def _add_centre(i: int, state: ChainState, c: int, f: int, is_last_cluster: bool) -> None:
    """Add component `f` of the centre of cluster `c` to lane `i`'s example, if it is from `c`."""
    is_at_least_c = (c == 0) | is_cluster_at_least(state, i, c)
    next_cluster = c if is_last_cluster else c + 1  # Branch-free code reads it in either case.
    is_above_c = (not is_last_cluster) & is_cluster_at_least(state, i, next_cluster)
    is_member = is_at_least_c & (not is_above_c)
    state.example_on_axes[f, i] += state.cluster_centre[c, f, i] if is_member else 0.0


def _compute_tail_length(i: int, state: ChainState) -> None:
    """Store the length of the part of lane `i`'s example orthogonal to all axes and vectors."""
    spread = state.example_spread[i] if state.shape.cluster_count else 1.0
    state.example_tail[i] = spread * math.sqrt(np.float64(state.chi_square[i]))


# Fields and norms


def compute_fields(_args: EngineArguments, state: ChainState, group: StudentGroup) -> None:
    """Fill `axis_field` with the first components of ζ, and `field` with Aζ + Lz plus the bias.

    Under weight noise, also fill `off_teacher_length`.
    """
    lane_count = group.lane_count
    for m in range(state.shape.teacher_unit_count):
        component = state.example_on_axes[m]
        for_each_lane(set_multiple, lane_count, (state.axis_field[m], component, 1.0))
    for w in range(state.shape.unit_count * state.features.field_count):
        bias = state.bias[w % state.shape.unit_count]
        bias_factor = 1.0 if w < state.shape.unit_count else 0.0  # Only J has a bias.
        for_each_lane(set_multiple, lane_count, (state.field[w], bias, bias_factor))
        for f in range(state.shape.axis_count):
            rows = state.field[w], state.axis_components[w, f], state.example_on_axes[f]
            for_each_lane(add_product, lane_count, rows)
        for j in range(w + 1):
            rows = state.field[w], state.residual_factor[w, j], state.example_residual[j]
            for_each_lane(add_product, lane_count, rows)
    if state.features.has_weight_noise:
        for_each_lane(_measure_off_teacher_length, lane_count, (state,))


def _measure_off_teacher_length(i: int, state: ChainState) -> None:
    """Store the length of the part of lane `i`'s example orthogonal to the single teacher unit."""
    length2 = state.example_tail[i] ** 2
    for w in range(state.shape.vector_count):
        length2 += state.example_residual[w, i] ** 2
    for f in range(1, state.shape.axis_count):
        length2 = multiply_add(state.example_on_axes[f, i], state.example_on_axes[f, i], length2)
    state.off_teacher_length[i] = math.sqrt(length2)


def measure_norms(_args: EngineArguments, state: ChainState, group: StudentGroup) -> None:
    """Fill each unit's `q` and `norm_gap`, and the last unit's `overlap` and `orthogonal_norm2`."""
    lane_count = group.lane_count
    for k in range(state.shape.unit_count):
        for_each_lane(set_zero, lane_count, (state.orthogonal_norm2,))
        for f in range(1, state.shape.axis_count):
            component = state.axis_components[k, f]
            for_each_lane(add_product, lane_count, (state.orthogonal_norm2, component, component))
        for j in range(k + 1):
            component = state.residual_factor[k, j]
            for_each_lane(add_product, lane_count, (state.orthogonal_norm2, component, component))
        for_each_lane(_finish_norm, lane_count, (state, k))


def _finish_norm(i: int, state: ChainState, k: int) -> None:
    """Store unit `k`'s overlap, Q and 1 − Q in lane `i`, once `orthogonal_norm2` is summed."""
    state.overlap[i] = state.axis_components[k, 0, i]
    state.q[k, i] = state.orthogonal_norm2[i] + state.overlap[i] ** 2
    state.norm_gap[k, i] = 1 - state.q[k, i]


def measure_overlaps(_args: EngineArguments, _state: ChainState, _group: StudentGroup) -> None:
    """Do nothing: the overlaps are the state of the Markov chain, and are always up to date."""


# Linear combinations


def update_vectors(args: EngineArguments, state: ChainState, group: StudentGroup) -> None:
    """Mix each unit's vectors, and add the example or the batch sum, keeping L triangular."""
    if state.features.has_mixing:
        _mix_vectors(state, group.lane_count)
    if state.features.uses_batches:
        batches.apply_batch_sums(state, group)
    else:
        _add_example(state, group.lane_count)
    if state.features.reads_norm_gap:  # The next step reads 1 − Q.
        measure_norms(args, state, group)


def _add_example(state: ChainState, lane_count: int) -> None:
    """Add `update_coefficient` times the example to each vector, and make L triangular again."""
    for w in range(state.shape.vector_count):
        coefficient = state.update_coefficient[w]
        for f in range(state.shape.axis_count):
            rows = state.axis_components[w, f], coefficient, state.example_on_axes[f]
            for_each_lane(add_product, lane_count, rows)
    if state.features.has_upward_mixing:
        # Mixing has filled L above its diagonal, so the O(W²) method below does not apply.
        for w in range(state.shape.vector_count):
            coefficient = state.update_coefficient[w]
            for j in range(state.shape.vector_count):
                rows = state.residual_factor[w, j], coefficient, state.example_residual[j]
                for_each_lane(add_product, lane_count, rows)
            rows = state.fill_in[w], coefficient, state.example_tail
            for_each_lane(set_product, lane_count, rows)
        rotations.rotate_into_triangle(state, lane_count)
        rotations.absorb_column(state, lane_count, 0)
        return
    rotations.align_basis_with_example(state, lane_count)
    for w in range(state.shape.vector_count):
        rows = state.residual_factor[w, 0], state.update_coefficient[w], state.example_tail
        for_each_lane(add_product, lane_count, rows)
    rotations.restore_triangle(state, lane_count)


def rescale_weights(_args: EngineArguments, state: ChainState, group: StudentGroup) -> None:
    """Multiply each unit's J by its factor in `state.rescaling`."""
    for k in range(state.shape.unit_count):
        factor = state.rescaling[k]
        for f in range(state.shape.axis_count):
            for_each_lane(multiply_row, group.lane_count, (state.axis_components[k, f], factor))
        for j in range(k + 1):
            for_each_lane(multiply_row, group.lane_count, (state.residual_factor[k, j], factor))


def rotate_teacher(_args: EngineArguments, state: ChainState, group: StudentGroup) -> None:
    """Apply one drift step: rotate the teacher B toward a random direction orthogonal to the axes.

    That direction is the residual of an extra example, with which column 0 of L is first aligned.
    """
    _draw_full_example(state, group)
    rotations.align_basis_with_example(state, group.lane_count)
    for w in range(state.shape.vector_count):
        for_each_lane(_rotate_first_axis, group.lane_count, (state, w))
    rotations.restore_triangle(state, group.lane_count)


def _rotate_first_axis(i: int, state: ChainState, w: int) -> None:
    """Rotate vector `w` of lane `i` by the drift angle, in the plane of B and column 0 of L."""
    overlap, drift_component = state.axis_components[w, 0, i], state.residual_factor[w, 0, i]
    cosine, sine = state.drift_cosine[i], state.drift_sine[i]
    state.axis_components[w, 0, i] = cosine * overlap + sine * drift_component
    state.residual_factor[w, 0, i] = cosine * drift_component - sine * overlap


def scale_vectors(
    _args: EngineArguments, state: ChainState, _group: StudentGroup, i: int, factor: float
) -> None:
    """Multiply lane `i`'s vectors by `factor`, or passive vectors by their own factor."""
    for w in range(state.shape.vector_count):
        vector_factor = get_vector_factor(state, w, i, factor)
        for f in range(state.shape.axis_count):
            state.axis_components[w, f, i] *= vector_factor
        for j in range(w + 1):
            state.residual_factor[w, j, i] *= vector_factor


def _mix_vectors(state: ChainState, lane_count: int) -> None:
    """Multiply each unit's vectors by the matrix 1 + `state.mixing`, in each column of A and L."""
    has_one_vector = state.shape.vectors_per_unit == 1
    for k in range(state.shape.unit_count):
        for f in range(state.shape.axis_count):
            for_each_lane(_mix_column, lane_count, (state, state.axis_components, k, f))
        for j in range(k + 1 if has_one_vector else state.shape.vector_count):
            for_each_lane(_mix_column, lane_count, (state, state.residual_factor, k, j))


def _mix_column(i: int, state: ChainState, matrix: Array, k: int, column: int) -> None:
    """Multiply unit `k`'s elements in `column` of `matrix` (A or L) by 1 + `mixing` in lane `i`."""
    unit_count = state.shape.unit_count
    for destination in range(state.shape.vectors_per_unit):
        total = matrix[destination * unit_count + k, column, i]
        for source in range(state.shape.vectors_per_unit):
            element = matrix[source * unit_count + k, column, i]
            total = multiply_add(state.mixing[destination, source, k, i], element, total)
        state.mixed_column[destination, i] = total
    for destination in range(state.shape.vectors_per_unit):
        matrix[destination * unit_count + k, column, i] = state.mixed_column[destination, i]
