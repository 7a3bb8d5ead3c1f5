"""Unbiased estimates of the errors of any model, by randomised quasi-Monte Carlo quadrature.

Each student has its own random digital shift of the Sobol points, so the estimator's noise is part
of the scatter between students. Importance sampling concentrates the nodes where errors occur, so
the relative noise stays about the same however small the error is.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...arrays import Array
from ...model.mixture import Cluster
from ...model.model import Model
from ...model.order_parameters import OrderParameters
from ...quadrature.losses import LossEvaluator, PredictionInputs
from ..estimator import Estimate, Mask, PerModelEstimator, StudentGroup

# A simulated student gets this many nodes per input dimension, within the two limits below. The
# estimator's noise then stays below the scatter between students.
_NODES_PER_DIMENSION = 4
_MIN_NODES = 2**12
_MAX_NODES = 2**16

# The theory's error is the mean of this many independent estimates, which give its standard error.
_SHIFT_COUNT = 8
# The target for that standard error, relative to the error. Four standard errors are 0.1%.
_TARGET_RELATIVE_ERROR = 2.5e-4
# Each refinement multiplies the number of nodes by this, while nodes times fields is at most
# _MAX_ESTIMATE_ELEMENTS.
_REFINEMENT_FACTOR = 4
_MAX_ESTIMATE_ELEMENTS = 2**22

# Temporary arrays of this size stay in the L2 cache.
_CHUNK_ELEMENTS = 2**17
# The number of bits in each coordinate of a Sobol point.
_SOBOL_BITS = 30

# A field's tails are sampled up to this many standard deviations beyond the point where it is 0.
_TAIL_RANGE_SIGMAS = 9.0
# The distance of that point from the mean is capped at this many standard deviations.
_MAX_ROOT_SIGMAS = 3 * _TAIL_RANGE_SIGMAS
# Beyond this many standard deviations, the density of a tail's nodes falls as 1/distance.
_TAIL_SCALE = 2.0
# The logarithm of a density ratio is capped at this, so that its exponential is finite.
_MAX_EXPONENT = 600.0

# Above this error of a sign student, importance sampling is no better than plain sampling.
_RARE_ERROR_THRESHOLD = 0.03
# A pilot estimate decides that. Its key exceeds 64 bits, so it differs from every student's.
_PILOT_NODE_COUNT = 512
_PILOT_KEY = 2**64
# The thinnest wedge between a student and its teacher that float64 resolves.
_MIN_WEDGE_WIDTH = 1e-14


class QuasiMonteCarloEstimator(PerModelEstimator):
    """The general estimator, which supports every model and resolves every student.

    Simulated students get a fixed number of nodes. The theory is refined to a standard error of
    0.025%. A subclass may replace `estimate_on_nodes` and keep that policy.
    """

    method = "quasi-Monte Carlo"
    priority = 100
    tolerance = 0.01

    def supports_model(self, model: Model) -> bool:
        return True

    def estimate_errors(self, group: StudentGroup) -> Estimate:
        losses = LossEvaluator(group.model, group.stage)
        if group.is_theory:
            return self._estimate_until_converged(losses, group)
        clusters, keys = group.list_clusters(), group.keys
        node_count = _NODES_PER_DIMENSION * group.model.parameters.n
        node_count = min(max(node_count, _MIN_NODES), _MAX_NODES)
        errors = np.zeros((2, len(keys)))
        # Consecutive entries with the same key are one student at several α, and share their nodes.
        for rows in np.split(np.arange(len(keys)), np.flatnonzero(keys[1:] != keys[:-1]) + 1):
            students, key = group.students.select_index(rows), int(keys[rows[0]])
            errors[:, rows] = self.estimate_on_nodes(losses, students, clusters, node_count, key)
        eps_g, noisy_error = errors
        return Estimate(eps_g, noisy_error)

    def _estimate_until_converged(self, losses: LossEvaluator, group: StudentGroup) -> Estimate:
        """Add nodes until each standard error meets its target, or the size limit is reached."""
        clusters, point_count = group.list_clusters(), len(group.keys)
        field_count = group.model.parameters.units + group.model.parameters.teacher_units
        first_key = _SHIFT_COUNT * int(group.keys[0])
        errors, standard_errors = np.zeros((2, 2, point_count))
        is_pending: Mask = np.ones(point_count, bool)
        node_count = _MIN_NODES
        while is_pending.any() and node_count * field_count <= _MAX_ESTIMATE_ELEMENTS:
            students = group.students.select_index(is_pending)
            estimates = np.array(
                [
                    self.estimate_on_nodes(losses, students, clusters, node_count, key)
                    for key in range(first_key, first_key + _SHIFT_COUNT)
                ]
            )
            errors[:, is_pending] = estimates.mean(axis=0)
            standard_errors[:, is_pending] = estimates.std(axis=0, ddof=1) / math.sqrt(_SHIFT_COUNT)
            is_pending &= (standard_errors > _TARGET_RELATIVE_ERROR * errors).any(axis=0)
            node_count *= _REFINEMENT_FACTOR
        eps_g, noisy_error = errors
        return Estimate(eps_g, noisy_error, standard_error=standard_errors[0])

    def estimate_on_nodes(
        self,
        losses: LossEvaluator,
        students: OrderParameters,
        clusters: list[Cluster],
        node_count: int,
        key: int,
    ) -> Array:
        """Return ε_g and the noisy error as [2, student], on `node_count` nodes seeded by `key`."""
        model = losses.model
        teacher_count = model.teacher_field_count
        is_sign_student = model.student.name == "sign"
        if is_sign_student:
            nodes = draw_nodes(max(teacher_count, 1), node_count, key)
        else:
            nodes = draw_nodes(teacher_count + model.parameters.units, node_count, key)
        total = np.zeros((2, len(students.bias)))
        for cluster in clusters:
            if is_sign_student:
                errors = _estimate_sign_errors(losses, students, cluster, nodes)
            else:
                errors = _estimate_in_chunks(_average_losses, losses, students, cluster, nodes)
            total += cluster.weight * errors
        return total


ESTIMATOR = QuasiMonteCarloEstimator()


# Nodes and importance sampling


class SampleNodes(NamedTuple):
    """Random points, each with one coordinate uniform on (0, 1) and several standard normal."""

    uniform: Array  # [node]
    normal: Array  # [dimension, node]


@lru_cache(4)
def _generate_sobol_points(dimension_count: int, log2_count: int) -> NDArray[np.int64]:
    """Return 2^log2_count Sobol points as [dimension, node], in integers of _SOBOL_BITS bits."""
    from scipy.stats import qmc

    points = qmc.Sobol(dimension_count, bits=_SOBOL_BITS, rng=0).random_base2(log2_count)
    return np.ascontiguousarray(points.T * 2**_SOBOL_BITS, np.int64)


def draw_nodes(normal_count: int, min_node_count: int, key: int) -> SampleNodes:
    """Return Sobol nodes with `normal_count` normal coordinates, and a digital shift from `key`.

    Their number is `min_node_count` rounded up to a power of 2.
    """
    from scipy.special import ndtri

    shift = np.random.default_rng(key).integers(2**_SOBOL_BITS, size=(normal_count + 1, 1))
    points = _generate_sobol_points(normal_count + 1, (min_node_count - 1).bit_length())
    uniform = ((points ^ shift) + 0.5) * 2.0**-_SOBOL_BITS
    return SampleNodes(uniform[0], ndtri(uniform[1:]))


class _ProposalLines(NamedTuple):
    """The proposal distributions of importance sampling, each of which modifies one direction.

    Along that direction, the density is proportional to 1/√(scale² + t²), where t ≤ max_distance is
    the distance from `centre`. In all orthogonal directions it is standard normal.
    """

    direction: Array  # [student, line, dimension]
    centre: Array  # [student, line], like the next two
    scale: Array
    max_distance: Array


def _build_tail_lines(vectors: Array, means: Array) -> _ProposalLines:
    """Return one line for each field `means` + `vectors` · normals, which covers both its tails."""
    norms = np.linalg.norm(vectors, axis=-1)
    first_axis = np.eye(vectors.shape[-1])[0]
    direction = np.where(norms[..., None] > 0, vectors / norms[..., None], first_axis)
    root_distance = np.nan_to_num(np.abs(means) / norms).clip(0, _MAX_ROOT_SIGMAS)
    max_distance = _TAIL_RANGE_SIGMAS + root_distance
    centre, scale = np.zeros_like(max_distance), np.full_like(max_distance, _TAIL_SCALE)
    return _ProposalLines(direction, centre, scale, max_distance)


def _draw_importance_samples(lines: _ProposalLines, nodes: SampleNodes) -> tuple[Array, Array]:
    """Return samples as [student, dimension, node], and their weights for a normal average.

    Half of `nodes` keep their normal distribution, and the others are divided equally among the
    proposals `lines`. A weight is the normal density divided by the density of this mixture (Veach
    and Guibas's balance heuristic), and by the number of nodes.
    """
    node_count, line_count = len(nodes.uniform), lines.max_distance.shape[-1]
    nodes_per_line = node_count // 2 // line_count
    # On a line, asinh(t / scale) is uniform within ± half_span.
    half_span = np.arcsinh(lines.max_distance / lines.scale)
    samples = np.repeat(nodes.normal[None], len(half_span), axis=0)
    for line in range(line_count):
        columns = slice(line * nodes_per_line, (line + 1) * nodes_per_line)
        direction = lines.direction[:, line, :, None]
        offset = np.sinh(half_span[:, line, None] * (2 * nodes.uniform[columns] - 1))
        position = lines.centre[:, line, None] + lines.scale[:, line, None] * offset
        projection = direction.mT @ samples[..., columns]
        samples[..., columns] += direction * (position[:, None] - projection)
    positions = lines.direction @ samples
    distance2 = np.square(positions - lines.centre[..., None])
    # Each proposal's density divided by the normal density, apart from `normalization`.
    ratios = np.exp(np.minimum(positions * positions / 2, _MAX_EXPONENT))
    ratios *= distance2 <= np.square(lines.max_distance[..., None])
    ratios /= np.sqrt(distance2 + np.square(lines.scale[..., None]))
    normalization = math.sqrt(2 * math.pi) / (2 * half_span)
    total_ratio = (normalization[:, None] @ ratios)[:, 0]
    normal_node_count = node_count - line_count * nodes_per_line
    return samples, 1 / (normal_node_count + nodes_per_line * total_ratio)


def _compute_mean_fields(students: OrderParameters, cluster: Cluster) -> Array:
    """Return each unit's field at the centre of `cluster`, as [student, unit]."""
    return np.asarray((students.axis_components * cluster.centre).sum(axis=-1) + students.bias)


def _iter_chunks(row_count: int, elements_per_row: int) -> Iterator[slice]:
    """Return slices that divide `row_count` rows into chunks of about _CHUNK_ELEMENTS elements."""
    chunk_size = max(1, _CHUNK_ELEMENTS // elements_per_row)
    return (slice(start, start + chunk_size) for start in range(0, row_count, chunk_size))


def _estimate_in_chunks(
    estimate: Callable[[LossEvaluator, OrderParameters, Cluster, SampleNodes], Array],
    losses: LossEvaluator,
    students: OrderParameters,
    cluster: Cluster,
    nodes: SampleNodes,
) -> Array:
    """Return `estimate(losses, students, cluster, nodes)`, evaluated in cache-sized chunks."""
    errors = np.zeros((2, len(students.bias)))
    for rows in _iter_chunks(len(students.bias), nodes.normal.size):
        errors[:, rows] = estimate(losses, students.select_index(rows), cluster, nodes)
    return errors


# Errors in one cluster. Each estimate is [2, student]: ε_g and the noisy error.


def _average_losses(
    losses: LossEvaluator, students: OrderParameters, cluster: Cluster, nodes: SampleNodes
) -> Array:
    """Estimate the errors in `cluster` by sampling all fields of the teacher and of the student.

    Rare errors occur where one field is in its tail, so each field gets one proposal line.
    """
    student_count = len(students.bias)
    teacher_count = len(nodes.normal) - losses.model.parameters.units
    components = np.concatenate([students.axis_components, students.residual_factor], axis=-1)
    # A QR decomposition reduces the part orthogonal to the teacher to one normal for each unit.
    orthogonal_factor = np.linalg.qr(components[..., teacher_count:].mT).R.mT
    student_vectors = np.concatenate([components[..., :teacher_count], orthogonal_factor], axis=-1)
    teacher_axes = np.eye(teacher_count, student_vectors.shape[-1])
    teacher_vectors = np.broadcast_to(teacher_axes, (student_count, *teacher_axes.shape))
    vectors = cluster.spread * np.concatenate([teacher_vectors, student_vectors], axis=1)
    teacher_means = np.broadcast_to(cluster.centre[:teacher_count], (student_count, teacher_count))
    means = np.concatenate([teacher_means, _compute_mean_fields(students, cluster)], axis=1)
    samples, weights = _draw_importance_samples(_build_tail_lines(vectors, means), nodes)
    fields = np.moveaxis(means[..., None] + vectors @ samples, 1, 0)
    state = np.moveaxis(students.state, 0, -1)[..., None]
    inputs = PredictionInputs(fields[teacher_count:], state)
    return losses.compute_unflipped_errors(inputs, fields[:teacher_count], cluster.label, weights)


def _estimate_sign_errors(
    losses: LossEvaluator, students: OrderParameters, cluster: Cluster, nodes: SampleNodes
) -> Array:
    """Estimate the errors of sign students in `cluster`, by sampling only the teacher's fields.

    Given those, the student's field is normal. Independent pilot nodes decide whether a student
    gets importance sampling, so that this choice does not bias its estimate.
    """
    pilot_nodes = draw_nodes(len(nodes.normal), _PILOT_NODE_COUNT, _PILOT_KEY)
    errors = _estimate_common_sign_errors(losses, students, cluster, pilot_nodes)
    is_common = errors[0] > _RARE_ERROR_THRESHOLD
    errors[:, is_common] = _estimate_common_sign_errors(
        losses, students.select_index(is_common), cluster, nodes
    )
    errors[:, ~is_common] = _estimate_in_chunks(
        _estimate_rare_sign_errors, losses, students.select_index(~is_common), cluster, nodes
    )
    return errors


def _condition_on_teacher(
    students: OrderParameters, cluster: Cluster, teacher_count: int
) -> tuple[Array, Array, Array]:
    """Return (mean, slopes, width) of each single unit's field, in units of the cluster's spread.

    Given the teacher's standardised fields z, that field is N(mean + slopes · z, width²). `slopes`
    is [student, teacher unit], and `mean` and `width` are [student, 1].
    """
    components, residual_norm = students.axis_components[:, 0], students.residual_factor[:, 0, 0]
    mean = _compute_mean_fields(students, cluster) / cluster.spread
    width = np.sqrt(np.square(components[:, teacher_count:]).sum(axis=1) + np.square(residual_norm))
    return mean, components[:, :teacher_count], width[:, None]


def _compute_label_probabilities(losses: LossEvaluator, cluster: Cluster, normals: Array) -> Array:
    """Return the probabilities of both labels, at the teacher's standardised fields `normals`.

    The result is [(positive, negative), (noiseless, noisy), …]. Both signs are computed, since one
    minus the other would lose the precision of a small probability.
    """
    centre = np.expand_dims(cluster.centre[: len(normals)], tuple(range(1, normals.ndim)))
    target = losses.compute_target(centre + cluster.spread * normals, cluster.label)
    target = target + 0 * normals[0]  # This broadcasts a cluster's label.
    signed_targets = np.array([target, -target])
    noiseless = noisy = (1 + np.sign(signed_targets)) / 2
    if losses.has_field_noise:
        noisy = losses.compute_positive_probability(signed_targets)
    return np.stack([noiseless, noisy], axis=1)


def _estimate_common_sign_errors(
    losses: LossEvaluator, students: OrderParameters, cluster: Cluster, nodes: SampleNodes
) -> Array:
    """Estimate sign students' errors without importance sampling, so that they share the labels."""
    from scipy.special import ndtr

    mean, slopes, width = _condition_on_teacher(students, cluster, len(nodes.normal))
    node_count = len(nodes.uniform)
    positive, negative = _compute_label_probabilities(losses, cluster, nodes.normal) / node_count
    # The error of always predicting −1, plus this cost wherever the student predicts +1.
    positive_cost = negative - positive
    errors = np.zeros((2, len(mean)))
    for rows in _iter_chunks(len(mean), node_count):
        # One product for each row, so that a student's rounding is independent of the others.
        score = (mean[rows] + (slopes[rows, None] @ nodes.normal)[:, 0]) / width[rows]
        predicts_positive = ndtr(np.nan_to_num(score, copy=False))
        errors[:, rows] = (positive_cost[:, None] * predicts_positive).sum(axis=-1)
    return errors + positive.sum(axis=1, keepdims=True)


def _estimate_rare_sign_errors(
    losses: LossEvaluator, students: OrderParameters, cluster: Cluster, nodes: SampleNodes
) -> Array:
    """Estimate sign students' small errors, by importance sampling.

    Small errors lie in a thin wedge at the student's decision boundary, or in a tail: of a teacher
    field, of their sum, of the direction of the cluster's centre, or of the student's field.
    """
    from scipy.special import ndtr

    student_count, teacher_count = len(students.bias), len(nodes.normal)
    mean, slopes, width = _condition_on_teacher(students, cluster, teacher_count)
    centre = np.array(cluster.centre[:teacher_count])
    shared_vectors = np.vstack([np.eye(teacher_count), np.ones(teacher_count), centre])
    shared_means = shared_vectors @ centre / cluster.spread
    # The student's direction appears twice: for its tails, and last for the wedge.
    vectors = np.concatenate(
        [np.tile(shared_vectors, (student_count, 1, 1)), slopes[:, None], slopes[:, None]], axis=1
    )
    means = np.hstack([np.tile(shared_means, (student_count, 1)), mean, mean])
    lines = _build_tail_lines(vectors, means)
    norm = np.linalg.norm(slopes, axis=1, keepdims=True)
    max_centre = _MAX_ROOT_SIGMAS + _TAIL_RANGE_SIGMAS
    lines.centre[:, -1:] = np.nan_to_num(-mean / norm).clip(-max_centre, max_centre)
    lines.scale[:, -1:] = np.nan_to_num(width / norm).clip(_MIN_WEDGE_WIDTH, 1)
    lines.max_distance[:, -1] = 1.0
    samples, weights = _draw_importance_samples(lines, nodes)

    positive, negative = _compute_label_probabilities(losses, cluster, np.moveaxis(samples, 1, 0))
    score = np.nan_to_num((mean + (slopes[:, None] @ samples)[:, 0]) / width)
    predicts_positive, predicts_negative = ndtr(score) * weights, ndtr(-score) * weights
    return np.asarray((positive * predicts_negative + negative * predicts_positive).sum(axis=-1))
