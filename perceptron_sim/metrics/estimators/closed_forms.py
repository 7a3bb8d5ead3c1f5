"""Errors in closed form, for students whose fields are jointly normal.

The functions here take students as [student, α] and return their errors in one cluster. An error
whose formula does not apply, or is spoilt by rounding, is NaN. That survives the sum over clusters,
after which `ClosedFormEstimator` marks the student as unresolved.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from ...arrays import Array
from ...model.activation import Activation
from ...model.activations import ACTIVATIONS
from ...model.effects import Effect
from ...model.geometry import compute_teacher_factor
from ...model.model import Model
from ...model.order_parameters import OrderParameters
from ...quadrature import mehler_series, normal
from ...quadrature.losses import LossEvaluator
from ..estimator import Estimate, GaussianEstimator, Mask, StudentChunk

# The effects that may act on the target or the output. These only weight the units, whereas any
# other could make the target or the output something other than a sum over units.
SUPPORTED_EFFECTS = Effect.WEIGHTED_TEACHER_UNITS | Effect.WEIGHTED_STUDENT_UNITS
# A squared error is a small difference of large sums. If it is below this fraction of those sums
# times the number of units, their rounding error could reach 0.1% of it.
CANCELLATION_THRESHOLD = 1e-10
# Replaces a norm of 0, so that a student with only a bias has an effectively infinite mean field.
_MIN_NORM = 1e-140

# Up to this many classes, the argmax error is at most a bivariate normal probability.
_MAX_BIVARIATE_CLASSES = 3
# Independent noise with this fraction of the fields' variance resolves ties uniformly at random. It
# is far above rounding error, and far below the tolerance.
_TIE_VARIANCE = 1e-13
# Units are symmetric if their covariances agree to this fraction of a variance.
_SYMMETRY_TOLERANCE = 1e-7
# Values of a standard normal, on which the trapezoid rule is accurate to 10⁻⁹.
_NORMAL_GRID = np.linspace(-7, 7, 57)
# The Gauss nodes for each direction of weight noise, as pairs of the smallest ratio of N to the
# clusters' squared distance from the origin, and the number of nodes.
_NOISE_NODE_COUNTS = ((250, 2), (50, 4), (12, 10), (0, 24))


class ClosedFormEstimator(GaussianEstimator):
    """Evaluates exact formulas, for all models of a sweep at once."""

    method = "closed form"
    priority = 10
    tolerance = 1e-3

    def supports_model(self, model: Model) -> bool:
        if model.student.name == "sign":
            return _has_sign_formula(model)
        if model.step.get_effects_on("target", "output") not in SUPPORTED_EFFECTS:
            return False
        return model.student.name == "argmax" or _has_pair_averages(model)

    def estimate_chunk(self, chunk: StudentChunk, is_requested: Mask) -> Estimate:
        eps_g, noisy_error = np.zeros_like(is_requested, float), np.zeros_like(is_requested, float)
        for cluster in _iter_clusters(chunk):
            cluster_eps_g, cluster_noisy_error = _compute_cluster_errors(chunk, cluster)
            eps_g += cluster.weight * cluster_eps_g
            noisy_error += cluster.weight * cluster_noisy_error
        return Estimate(
            eps_g, noisy_error, is_resolved=~np.isnan(noisy_error), has_eps_g=~np.isnan(eps_g)
        )


ESTIMATOR = ClosedFormEstimator()


class _ClusterArrays(NamedTuple):
    """One cluster's parameters in each student's model, each as [student, 1, …]."""

    centre: Array
    weight: Array
    spread: Array
    target: Array


def _iter_clusters(chunk: StudentChunk) -> Iterator[_ClusterArrays]:
    """Yield each cluster. With mirror symmetry, yield only the first, with a weight of 1."""
    is_mirrored = chunk.models[0].is_mirror_symmetric
    for index in range(1 if is_mirrored else len(chunk.models[0].mixture.clusters)):
        rows = []
        for model, spread_factor in zip(chunk.models, chunk.spread_factors, strict=True):
            cluster, target = model.mixture.clusters[index], model.cluster_targets[index]
            weight = 1.0 if is_mirrored else cluster.weight
            rows.append((cluster.centre, weight, cluster.spread * spread_factor, target))
        columns = zip(*rows, strict=True)
        yield _ClusterArrays(*(np.array(column)[chunk.model_indices, None] for column in columns))


def _compute_cluster_errors(chunk: StudentChunk, cluster: _ClusterArrays) -> tuple[Array, Array]:
    """Return ε_g and the noisy error on inputs from `cluster`."""
    student_type = chunk.models[0].student.name
    if student_type == "sign":
        return _compute_sign_errors(chunk, cluster)
    compute_error = _compute_argmax_error if student_type == "argmax" else _compute_squared_error
    error = compute_error(chunk, cluster)
    return error, error


def _compute_mean_fields(students: OrderParameters, cluster: _ClusterArrays) -> Array:
    """Return each unit's field at the centre of `cluster`, as [student, α, unit]."""
    products = students.axis_components * cluster.centre[..., None, :]
    return np.asarray(products.sum(axis=-1) + students.bias)


# Sign students


class _TeacherAngle(NamedTuple):
    """A student unit's angle to the teacher unit, and its mean field in standard deviations."""

    cosine: Array
    sine: Array
    mean: Array


def _has_sign_formula(model: Model) -> bool:
    """Return whether a sign student's target is a label or a fixed function of one field."""
    if model.has_labelled_inputs:
        return model.has_unmodified_units
    has_fixed_discontinuities = len(model.stage_alphas) == 1 or model.has_unmodified_units
    return model.has_linear_target or (model.has_single_unit and has_fixed_discontinuities)


def _compute_angle(
    model: Model, students: OrderParameters, cluster: _ClusterArrays
) -> _TeacherAngle:
    """Return each single unit's angle to the first axis, and its standardised mean field."""
    overlap = students.axis_components[..., 0, 0]
    orthogonal_norm = _compute_orthogonal_norm(students)
    norm = np.sqrt(np.square(overlap) + np.square(orthogonal_norm))
    mean = np.zeros(())
    if model.mixture.is_clustered or model.step.has_name("bias_rate"):
        mean = _compute_mean_fields(students, cluster)[..., 0] / cluster.spread
        mean /= np.maximum(norm, _MIN_NORM)
    # A student with J = 0 guesses or follows its bias, like one at a right angle to the teacher.
    is_zero = norm == 0
    cosine, sine = overlap / (norm + is_zero), (orthogonal_norm + is_zero) / (norm + is_zero)
    return _TeacherAngle(cosine, sine, mean)


def _compute_orthogonal_norm(students: OrderParameters) -> Array:
    """Return the norm of the part of a single unit's J/√N that is orthogonal to the first axis."""
    residual_norm = students.residual_factor[..., 0, 0]
    if students.axis_components.shape[-1] == 1:
        return np.abs(residual_norm)
    axis_norm2 = np.square(students.axis_components[..., 0, 1:]).sum(axis=-1)
    return np.asarray(np.sqrt(axis_norm2 + np.square(residual_norm)))


def _compute_sign_errors(chunk: StudentChunk, cluster: _ClusterArrays) -> tuple[Array, Array]:
    """Return ε_g and the noisy error of sign students in `cluster`."""
    model, sigma = chunk.models[0], chunk.constants["sigma"]
    angle = _compute_angle(model, chunk.students, cluster)
    if model.has_labelled_inputs:
        error = normal.cdf(-cluster.target * angle.mean)
        flip_probability = normal.cdf(-1 / sigma) if np.any(sigma) else 0.0
        return error, flip_probability + (1 - 2 * flip_probability) * error
    if model.has_linear_target:
        teacher_mean = cluster.centre[..., 0] / cluster.spread
        error = normal.disagreement_probability(angle.mean, teacher_mean, angle.cosine, angle.sine)
        is_noisy = np.any(sigma) or model.step.has_name("omega")
        return error, _compute_noisy_teacher_error(chunk, cluster, angle) if is_noisy else error
    error = _compute_piecewise_teacher_error(chunk, cluster, angle)
    # Noise on a nonlinear target has no closed form.
    return error, np.where(sigma, np.nan, error)


def _compute_piecewise_teacher_error(
    chunk: StudentChunk, cluster: _ClusterArrays, angle: _TeacherAngle
) -> Array:
    """Return a sign student's ε_g against one teacher unit whose sign may change several times.

    The probability of a positive target is a constant plus a jump at each sign change, and each
    jump contributes like a linear teacher with a threshold.
    """
    mean = angle.mean + np.zeros_like(angle.cosine)
    error = np.empty_like(mean)
    for model_index in np.unique(chunk.model_indices).tolist():
        rows = chunk.model_indices == model_index
        losses = LossEvaluator(chunk.models[model_index])
        base_probability, positions, jumps = losses.sign_discontinuities
        final_probability = base_probability + jumps.sum()
        false_negatives = base_probability * normal.cdf(-mean[rows])
        false_positives = (1 - final_probability) * normal.cdf(mean[rows])
        error[rows] = false_negatives + false_positives
        for position, jump in zip(positions, jumps, strict=True):
            teacher_mean = ((cluster.centre[..., 0] - position) / cluster.spread)[rows]
            error[rows] += jump * normal.disagreement_probability(
                mean[rows], teacher_mean, angle.cosine[rows], angle.sine[rows]
            )
    return error.clip(0, 1)


def _compute_noisy_teacher_error(
    chunk: StudentChunk, cluster: _ClusterArrays, angle: _TeacherAngle
) -> Array:
    """Return a sign student's error against a linear target with weight noise and target noise.

    Weight noise replaces B by ωB + √(1 − ω²)·u, for a random unit vector u orthogonal to B. For
    each node of u, the error is the probability that two normal fields differ in sign.
    """
    components = chunk.students.axis_components[..., 0, :]
    centre = cluster.centre / cluster.spread[..., None]
    omega, omega_sine = chunk.constants["omega"], chunk.constants.get("omega_sine", 0.0)
    # Orthogonal to B, the centre has a component along the student, and a residual.
    orthogonal_norm = _compute_orthogonal_norm(chunk.students)
    centre_student = (components[..., 1:] * centre[..., 1:]).sum(axis=-1)
    centre_student /= np.where(orthogonal_norm > 0, orthogonal_norm, 1)
    centre_norm2 = np.square(centre[..., 1:]).sum(axis=-1)
    centre_residual = np.sqrt(np.maximum(centre_norm2 - centre_student**2, 0))
    # The variance of the target noise relative to the field's, and the factor that normalises both.
    noise_variance = np.square(chunk.constants["sigma"] / cluster.spread)
    scale = 1 / np.sqrt(1 + noise_variance)
    total = np.zeros_like(angle.cosine)
    nodes = _build_weight_noise_nodes(chunk.models[0], chunk.is_theory)
    for u_student, u_residual, weight in nodes:
        u_centre = u_student * centre_student + u_residual * centre_residual
        teacher_mean = omega * centre[..., 0] + omega_sine * u_centre
        cosine = omega * angle.cosine + omega_sine * u_student * angle.sine
        sine2 = np.square(omega * angle.sine - omega_sine * u_student * angle.cosine)
        sine2 += omega_sine * omega_sine * (1 - u_student * u_student)
        sine = scale * np.sqrt(noise_variance + sine2)
        total += weight * normal.disagreement_probability(
            angle.mean, scale * teacher_mean, scale * cosine, sine
        )
    return total


def _build_weight_noise_nodes(model: Model, is_theory: bool) -> list[tuple[float, float, float]]:
    """Return quadrature nodes for the random unit vector u along which weight noise rotates B.

    Each node holds u's component along the student, its component along the residual of the
    cluster's centre, and a weight. In the theory N is infinite, so both components are 0.
    """
    if is_theory or not model.step.has_name("omega"):
        return [(0.0, 0.0, 1.0)]
    n = model.parameters.n
    distance = max(abs(x) for cluster in model.mixture.clusters for x in (1.0, *cluster.centre))
    node_count = next(
        count for min_ratio, count in _NOISE_NODE_COUNTS if n >= min_ratio * distance**2
    )
    student_nodes = [*zip(*normal.build_sphere_nodes(n - 1, node_count), strict=True)]
    residual_nodes = [(0.0, 1.0)]
    if model.axis_count > 1:
        residual_nodes = [*zip(*normal.build_sphere_nodes(n - 2, node_count), strict=True)]
    return [
        (u_student, cosine * math.sqrt(1 - u_student * u_student), weight * residual_weight)
        for cosine, residual_weight in residual_nodes
        for u_student, weight in student_nodes
    ]


# Argmax students


def compute_regularized_covariance(
    students: OrderParameters, mean_fields: Array, spread: Array
) -> Array:
    """Return the covariance of the units' fields, plus a small diagonal term that breaks ties."""
    covariance = students.compute_gram() * spread[..., None, None] ** 2
    scale = np.maximum(np.trace(covariance, axis1=-2, axis2=-1), np.square(mean_fields).sum(-1))
    tie_variance = (_TIE_VARIANCE * scale + _MIN_NORM**2)[..., None, None]
    return np.asarray(covariance + tie_variance * np.eye(covariance.shape[-1]))


def _compute_argmax_error(chunk: StudentChunk, cluster: _ClusterArrays) -> Array:
    """Return the probability that the unit of the cluster's class does not have the largest field.

    More than three classes have a formula only if they are symmetric, as the theory's may be.
    """
    students, class_count = chunk.students, chunk.models[0].parameters.units
    if class_count > _MAX_BIVARIATE_CLASSES and not chunk.is_theory:
        return np.array(np.nan)
    mean = _compute_mean_fields(students, cluster)
    one_hot = np.eye(class_count)[cluster.target.astype(np.intp)]
    if class_count > _MAX_BIVARIATE_CLASSES:
        return _compute_symmetric_argmax_error(students, mean, one_hot, cluster)
    # A margin is the correct unit's field minus a wrong unit's. This matrix maps fields to margins.
    wrong_classes = np.argsort(one_hot, axis=-1, kind="stable")[..., :-1]
    to_margins = one_hot[..., None, :] - np.eye(class_count)[wrong_classes]
    covariance = compute_regularized_covariance(students, mean, cluster.spread)
    cholesky = np.linalg.cholesky(to_margins @ covariance @ to_margins.mT)
    std = np.linalg.norm(cholesky, axis=-1)
    scores = (to_margins @ mean[..., None])[..., 0] / std
    if class_count == 2:
        return normal.cdf(-scores[..., 0])
    cosine, sine = (cholesky[..., 1, k] / std[..., 1] for k in range(2))
    # P(A or B) = (P(A) + P(B) + P(exactly one of A and B)) / 2
    disagreement = normal.disagreement_probability(scores[..., 0], scores[..., 1], cosine, sine)
    return (normal.cdf(-scores[..., 0]) + normal.cdf(-scores[..., 1]) + disagreement) / 2


def _compute_symmetric_argmax_error(
    students: OrderParameters, mean: Array, one_hot: Array, cluster: _ClusterArrays
) -> Array:
    """Return the argmax error if all pairs of units have the same covariances, and otherwise NaN.

    The fields are then independent apart from a common shift, so a single integral remains.

    Args:
        mean: The mean field of each unit.
        one_hot: 1 for the unit of the correct class, and 0 for the others.
    """
    from scipy.special import log_ndtr

    covariance = compute_regularized_covariance(students, mean, cluster.spread)
    diagonal, off_diagonal = covariance[..., :1, :1], covariance[..., :1, 1:2]
    deviation = covariance - off_diagonal - (diagonal - off_diagonal) * np.eye(one_hot.shape[-1])
    asymmetry = np.abs(deviation).max(axis=(-2, -1))
    variance = (diagonal - off_diagonal)[..., 0]
    margins = ((mean * one_hot).sum(axis=-1, keepdims=True) - mean) / np.sqrt(variance)
    # z is the correct unit's standardised field. Its grid is centred where errors are most likely.
    min_margin = np.where(one_hot, np.inf, margins).min(axis=-1, keepdims=True)
    z = _NORMAL_GRID - min_margin.clip(0, None) / 2
    log_exceeds = log_ndtr(margins[..., None] + z[..., None, :])
    log_correct = (log_exceeds * (1 - one_hot[..., None])).sum(axis=-2)
    weights = np.exp(-z * z / 2) * (_NORMAL_GRID[1] - _NORMAL_GRID[0]) / math.sqrt(2 * math.pi)
    error = (-np.expm1(log_correct) * weights).sum(axis=-1)
    return np.where(asymmetry < _SYMMETRY_TOLERANCE * variance[..., 0], error, np.nan)


# Real-valued students


class _UnitLayer(NamedTuple):
    """The units of a student or a teacher. Each array is […, unit]."""

    activation: Activation
    mean: Array  # of the field
    variance: Array  # of the field
    head: Array  # the second-layer weight


def _get_teacher_activation(model: Model) -> Activation:
    """Return the teacher's activation, which is linear if it has no function, as for labels."""
    return model.teacher if model.teacher.g else ACTIVATIONS["linear"]


def _has_pair_averages(model: Model) -> bool:
    """Return whether ⟨g(x) h(y)⟩ has a formula for the student's g and the teacher's h."""
    activations = model.activation, _get_teacher_activation(model)
    # A sum of erf units is only a fit. With clusters, all errors may lie in its inaccurate tail.
    allows_erf_sums = not model.mixture.is_clustered
    if all(g.closed_form or (g.erf_sums and allows_erf_sums) for g in activations):
        return True
    return all(map(mehler_series.has_mean_derivatives, activations))


def _compute_squared_error(chunk: StudentChunk, cluster: _ClusterArrays) -> Array:
    """Return ½⟨output²⟩ + ½⟨target²⟩ − ⟨output · target⟩, each a sum over pairs of units."""
    model, students = chunk.models[0], chunk.students
    input_variance = cluster.spread[..., None, None] ** 2

    student_covariance = students.compute_gram() * input_variance
    student_mean = _compute_mean_fields(students, cluster)
    heads = students.get_states_by_name(model).get("head", np.ones(model.parameters.units))
    student = _UnitLayer(model.activation, student_mean, _get_diagonal(student_covariance), heads)

    teacher_factor, teacher_heads = _stack_teachers(chunk)
    teacher_count = teacher_factor.shape[-1]
    teacher_covariance = teacher_factor @ teacher_factor.mT * input_variance
    teacher_mean = (teacher_factor * cluster.centre[..., None, :teacher_count]).sum(axis=-1)
    teacher = _UnitLayer(
        _get_teacher_activation(model),
        cluster.target[..., None] if model.has_labelled_inputs else teacher_mean,
        _get_diagonal(teacher_covariance),
        teacher_heads,
    )

    teacher_components = students.axis_components[..., :teacher_count]
    overlaps = np.einsum("...kf,...mf->...km", teacher_components, teacher_factor)
    cross_terms = _average_unit_pairs(student, teacher, overlaps * input_variance)
    square_terms = (
        _average_unit_pairs(student, student, student_covariance),
        _average_unit_pairs(teacher, teacher, teacher_covariance),
    )
    error = sum(map(_sum_entries, square_terms)) / 2 - _sum_entries(cross_terms)
    if chunk.is_theory and not model.mixture.is_clustered and not model.has_single_unit:
        # The ODE solver's error exceeds the rounding error, and the caller accounts for it.
        return np.maximum(error, 0)
    magnitude = sum(_sum_entries(np.abs(terms)) for terms in square_terms)
    rounding_scale = (model.parameters.units + teacher_count) * magnitude
    return np.where(error > CANCELLATION_THRESHOLD * rounding_scale, error, np.nan)


def _stack_teachers(chunk: StudentChunk) -> tuple[Array, Array]:
    """Return the teachers' vectors as [student or 1, 1, unit, axis], and their heads likewise.

    A cluster label is represented by one unit with a zero vector.
    """
    first_model = chunk.models[0]
    if first_model.has_labelled_inputs:
        return np.zeros((1, 1)), np.ones(1)
    is_shared = len(chunk.models) == 1 or not first_model.step.teacher_scalars
    models, indices = ([first_model], [0]) if is_shared else (chunk.models, chunk.model_indices)
    unit_count = first_model.parameters.teacher_units
    factors = [compute_teacher_factor(model) for model in models]
    heads = [np.broadcast_to(model.parameters.teacher_head, unit_count) for model in models]
    return np.array(factors)[indices, None], np.array(heads)[indices, None]


def _average_unit_pairs(rows: _UnitLayer, columns: _UnitLayer, covariance: Array) -> Array:
    """Return v v′ ⟨g(x) h(y)⟩ for each unit of `rows` and each unit of `columns`.

    A row unit has the head v, the activation g and the field x. A column unit has v′, h and y.
    """
    g, h = rows.activation, columns.activation
    means = rows.mean[..., :, None], columns.mean[..., None, :]
    variances = rows.variance[..., :, None], columns.variance[..., None, :]
    if g is h and g.erf_sums and not g.closed_form:
        averages = normal.average_shifted_erf_product(g.erf_sums[0], means, variances, covariance)
    elif g.closed_form_terms and h.closed_form_terms:
        terms = [
            normal.average_gated_product(forms, means, variances, covariance)
            for forms in product(g.closed_form_terms, h.closed_form_terms)
        ]
        averages = np.sum(terms, axis=0)
    else:
        polynomials = filter(None, (g.polynomial_coefficients, h.polynomial_coefficients))
        term_count = min(map(len, polynomials))
        averages = mehler_series.compute_pair_averages(
            mehler_series.compute_mean_derivatives(g, rows.mean, rows.variance, term_count),
            mehler_series.compute_mean_derivatives(h, columns.mean, columns.variance, term_count),
            covariance,
        )
    return np.asarray(averages * (rows.head[..., :, None] * columns.head[..., None, :]))


def _get_diagonal(matrices: Array) -> Array:
    return np.diagonal(matrices, axis1=-2, axis2=-1)


def _sum_entries(matrices: Array) -> Array:
    return np.asarray(matrices.sum(axis=(-2, -1)))
