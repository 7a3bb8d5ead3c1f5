"""The squared error of smooth units, from their expansions in Hermite polynomials.

Write unit a's value as Σ_j c_aj h_j(z), where z is its standardised field and the h_j are the
orthonormal Hermite polynomials. With ρ_ab for the correlation of two fields, Mehler's formula gives
ε_g = ½ Σ_j Σ_ab c_aj c_bj ρ_abʲ, in which the values of the teacher's units are negated.
"""

import math
from functools import cache

import numpy as np

from ...arrays import Array
from ...model.geometry import compute_teacher_directions, compute_teacher_factor
from ...model.mixture import Cluster
from ...model.model import Model
from ...model.order_parameters import OrderParameters
from ...quadrature.losses import LossEvaluator
from ..estimator import Estimate, Mask, PerModelEstimator, StudentGroup
from ..validity import has_kink
from .closed_forms import CANCELLATION_THRESHOLD, SUPPORTED_EFFECTS

# The values of z on which the trapezoid rule gives the coefficients.
_GRID_SPACING = 0.1
_NORMAL_GRID = _GRID_SPACING * np.arange(-130, 131)
_TERM_COUNT = 96
# The largest accepted ratio of the truncation and rounding errors to ε_g.
_RELATIVE_TOLERANCE = 5e-4
# Up to this standard deviation of its field, the grid resolves any unit that has no kink.
_MAX_FIELD_WIDTH = 3.0
# Temporary arrays of this size stay in the L2 cache.
_CHUNK_ELEMENTS = 2**17
# Replaces a divisor of 0.
_MIN_NORM = 1e-140


class HermiteSeriesEstimator(PerModelEstimator):
    """Sums the series, and resolves the students for which it provably converges."""

    method = "Hermite series"
    priority = 30
    tolerance = 1e-3

    def supports_model(self, model: Model) -> bool:
        """Return whether the target and the output are sums over units that have no kinks."""
        if model.student.name != "real":
            return False
        if model.step.get_effects_on("target", "output") not in SUPPORTED_EFFECTS:
            return False
        functions = [model.activation.g, *([] if model.has_labelled_inputs else [model.teacher.g])]
        return all(g is not None and not has_kink(g) for g in functions)

    def estimate_errors(self, group: StudentGroup) -> Estimate:
        model, students = group.model, group.students
        losses, student_count = LossEvaluator(model, group.stage), len(students.bias)
        field_count = model.parameters.units + model.parameters.teacher_units
        elements_per_student = field_count * (field_count * _TERM_COUNT + len(_NORMAL_GRID))
        chunk_size = max(1, _CHUNK_ELEMENTS // elements_per_student)
        eps_g, error_bound = np.zeros((2, student_count))
        for cluster in group.list_clusters():
            for start in range(0, student_count, chunk_size):
                rows = slice(start, start + chunk_size)
                values, correlations = _evaluate_units(losses, students.select_index(rows), cluster)
                coefficients = values @ _tabulate_weighted_polynomials()
                eps_g[rows] += cluster.weight * _sum_mehler_series(coefficients, correlations)
                error_bound[rows] += cluster.weight * _bound_series_error(values, coefficients)
        has_converged = error_bound < _RELATIVE_TOLERANCE * eps_g
        is_resolved = has_converged & _has_narrow_fields(model, students)
        return Estimate(eps_g, eps_g, is_resolved=is_resolved)


ESTIMATOR = HermiteSeriesEstimator()


def _bound_series_error(values: Array, coefficients: Array) -> Array:
    """Return a bound on each student's truncation and rounding errors.

    By Parseval's identity, a unit's omitted squared coefficients sum to its mean square, from
    `values` [student, unit, node], minus the squares of `coefficients` [student, unit, j].
    """
    node_weights = _tabulate_weighted_polynomials()[:, 0]
    mean_squares = (np.square(values) * node_weights).sum(axis=-1)
    omitted_squares = np.abs(mean_squares - np.square(coefficients).sum(axis=-1))
    unit_count = values.shape[1]
    rounding = _RELATIVE_TOLERANCE * CANCELLATION_THRESHOLD * unit_count * mean_squares.sum(axis=1)
    return np.asarray(np.square(np.sqrt(omitted_squares).sum(axis=1)) / 2 + rounding)


def _has_narrow_fields(model: Model, students: OrderParameters) -> Mask:
    """Return for each student whether the grid is fine enough for its and the teacher's fields."""
    student_norm2 = np.diagonal(students.compute_gram(), axis1=1, axis2=2).max(axis=1)
    teacher_norm2 = np.square(compute_teacher_factor(model)).sum(axis=1).max(initial=0)
    max_spread = max(cluster.spread for cluster in model.mixture.clusters)
    return np.sqrt(np.maximum(student_norm2, teacher_norm2)) * max_spread <= _MAX_FIELD_WIDTH


def _evaluate_units(
    losses: LossEvaluator, students: OrderParameters, cluster: Cluster
) -> tuple[Array, Array]:
    """Evaluate the teacher's units, negated, and then the student's units on the grid of z.

    Returns:
        Their values as [student, unit, node], and their fields' correlations as [student, a, b].
    """
    model = losses.model
    vectors = np.concatenate([students.axis_components, students.residual_factor], axis=-1)
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    means = (students.axis_components * cluster.centre).sum(axis=-1) + students.bias
    fields = means[..., None] + cluster.spread * norms * _NORMAL_GRID
    state = np.moveaxis(students.state, 0, -1)[..., None]
    activities = losses.compute_activities(fields.swapaxes(0, 1), state)
    if model.has_labelled_inputs:  # A label acts as one constant unit.
        teacher_directions = np.zeros((1, vectors.shape[-1]))
        responses = np.full((1, len(_NORMAL_GRID)), cluster.label)
    else:
        padding = np.eye(model.parameters.teacher_units, vectors.shape[-1])
        teacher_directions = compute_teacher_directions(model) @ padding
        teacher_means = teacher_directions[:, : model.axis_count] @ cluster.centre
        teacher_fields = teacher_means[:, None] + cluster.spread * _NORMAL_GRID
        responses = losses.compute_unit_responses(teacher_fields)
    values = _prepend_teacher_units(-responses, activities.swapaxes(0, 1))
    directions = _prepend_teacher_units(teacher_directions, vectors / np.maximum(norms, _MIN_NORM))
    return values, directions @ directions.mT


def _prepend_teacher_units(teacher: Array, students: Array) -> Array:
    """Concatenate `teacher` [unit, …] and `students` [student, unit, …] along the unit axis."""
    teachers = np.broadcast_to(teacher, (len(students), *teacher.shape))
    return np.concatenate([teachers, students], axis=1)


def _sum_mehler_series(coefficients: Array, correlations: Array) -> Array:
    """Return ½ Σ_j Σ_ab c_aj c_bj ρ_abʲ for each student, from c and ρ as [student, a, j or b]."""
    factors = np.repeat(correlations[..., None], _TERM_COUNT, axis=-1)
    factors[..., 0] = 1
    terms = np.cumprod(factors, axis=-1) * coefficients[:, None]
    return np.asarray((terms.sum(axis=2) * coefficients).sum(axis=1).sum(axis=1) / 2)


@cache
def _tabulate_weighted_polynomials() -> Array:
    """Return the orthonormal Hermite polynomials times the quadrature weights, as [node, j]."""
    weights = _GRID_SPACING * np.exp(-np.square(_NORMAL_GRID) / 2) / math.sqrt(2 * math.pi)
    columns = [0 * _NORMAL_GRID, weights]  # The recurrence starts from h₋₁ = 0 and h₀ = 1.
    for j in range(1, _TERM_COUNT):
        columns.append((_NORMAL_GRID * columns[-1] - math.sqrt(j - 1) * columns[-2]) / math.sqrt(j))
    return np.column_stack(columns[1:])
