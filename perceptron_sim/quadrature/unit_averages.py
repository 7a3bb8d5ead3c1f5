"""The averages of a single unit's update over examples, for any rule, teacher, noise and clusters.

In each cluster the student's and the teacher's fields are jointly normal. student_integral.py
integrates over them, and by Stein's lemma those integrals give every average that is linear in the
input.
"""

import math

from ..arrays import Array
from .clenshaw_curtis import SUM
from .integrands import FieldDistribution
from .integration_method import (
    FIRST_CHANGE_ROW,
    MEAN_ROW,
    SQUARE_ROW,
    STUDENT_MOMENT_ROW,
    TEACHER_MOMENT_ROW,
    UnitRecord,
)
from .student_integral import STUDENT_RANGE_SIGMAS, integrate_student_field

# These replace divisors of 0. Their squares do not underflow.
_MIN_NORM = 1e-140
_MIN_WIDTH = 1e-150


def set_student(state: UnitRecord, axis_components: Array, residual_norm2: float) -> None:
    """Store a student's direction and norm in `state`.

    Args:
        axis_components: The components of J/√N along the axes.
        residual_norm2: The squared norm of the part of J/√N that is orthogonal to all axes.
    """
    orthogonal_norm2 = residual_norm2
    for axis in range(1, len(state.axis_components)):
        orthogonal_norm2 += axis_components[axis] * axis_components[axis]
    q = orthogonal_norm2 + axis_components[0] * axis_components[0]
    for axis in range(len(state.axis_components)):
        state.axis_components[axis] = axis_components[axis] / math.sqrt(q) if q > 0 else 0.0
    state.orthogonal_fraction = orthogonal_norm2 / q if q > 0 else 1.0
    state.norm = math.sqrt(q)


def compute_averages(state: UnitRecord) -> None:
    """Fill the averages in `state` for the student that it holds, by summing over the clusters."""
    state.mean_update = state.mean_square_update = 0.0
    state.mean_update_slope = state.student_moment = 0.0
    for axis in range(state.shape.axis_count):
        state.axis_coefficients[axis] = 0.0
    for j in range(state.shape.state_count):
        state.state_changes[j] = 0.0
    for cluster in range(max(state.shape.cluster_count, 1)):
        distribution = _compute_field_distribution(state, cluster)
        integrate_student_field(state, distribution)
        _accumulate_cluster(state, cluster, distribution)


def _compute_field_distribution(state: UnitRecord, cluster: int) -> FieldDistribution:
    """Return the joint distribution of the student's and the teacher's fields in `cluster`."""
    r, spread, label = state.axis_components[0], state.spread_factor, 0.0
    # `centre` is the cluster centre's component along the teacher. `offset` is what its remaining
    # components and the bias add to the student's normalised field.
    centre, offset = 0.0, state.bias / max(state.norm, _MIN_NORM)
    if state.shape.cluster_count:
        centre = state.cluster_centre[cluster, 0, 0]
        spread = spread * state.cluster_spread[cluster, 0]
        label = state.cluster_target[cluster, 0]
        for axis in range(1, state.shape.axis_count):
            offset += state.axis_components[axis] * state.cluster_centre[cluster, axis, 0]
    omega, omega_sine = 1.0, 0.0
    if state.method.has_weight_noise:
        omega, omega_sine = state.omega[0], state.omega_sine[0]
    variance = spread * spread * (omega * omega * state.orthogonal_fraction + omega_sine**2)
    if state.method.has_linear_target and state.method.has_target_noise:
        variance += state.sigma[0] ** 2
    mean, width = r * centre + offset, math.sqrt(variance) + _MIN_WIDTH
    # If a field of 0 is far outside the range, x is measured from the mean to keep its precision.
    if abs(mean) > 2 * STUDENT_RANGE_SIGMAS * spread:
        return FieldDistribution(mean, 0.0, spread, omega * centre, omega * r, width, label)
    # This is centre − r · mean, without cancellation.
    intercept = centre * state.orthogonal_fraction - r * offset
    return FieldDistribution(0.0, mean, spread, omega * intercept, omega * r, width, label)


def _accumulate_cluster(state: UnitRecord, cluster: int, distribution: FieldDistribution) -> None:
    """Add the integrals of `cluster`, weighted by its probability, to the averages in `state`."""
    sums, spread = state.student_workspace.totals[SUM], distribution.spread
    weight = state.cluster_probability[cluster, 0] if state.shape.cluster_count else 1.0
    # The coefficient of the teacher in ⟨δ ξ⟩.
    teacher_term = 0.0 if state.shape.is_labelled else spread * spread * sums[TEACHER_MOMENT_ROW]
    if state.method.has_weight_noise:
        teacher_term *= state.omega[0]
    state.axis_coefficients[0] += weight * teacher_term
    for axis in range(state.shape.axis_count if state.shape.cluster_count else 0):
        centre = state.cluster_centre[cluster, axis, 0]
        state.axis_coefficients[axis] += weight * sums[MEAN_ROW] * centre
    student_term = spread * sums[STUDENT_MOMENT_ROW]
    state.mean_update_slope += weight * (student_term - state.axis_components[0] * teacher_term)
    normalized_bias = state.bias / max(state.norm, _MIN_NORM)
    mean_without_bias = distribution.origin + distribution.mean - normalized_bias
    state.student_moment += weight * (student_term + mean_without_bias * sums[MEAN_ROW])
    state.mean_square_update += weight * spread * spread * sums[SQUARE_ROW]
    state.mean_update += weight * sums[MEAN_ROW]
    for j in range(state.shape.state_count):
        state.state_changes[j] += weight * sums[FIRST_CHANGE_ROW + j]
