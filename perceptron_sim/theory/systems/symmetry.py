"""Find the order parameters that a symmetry of the model and initial state keeps equal, or at 0.

Integrating one variable per set of equal order parameters (an orbit) makes a committee of 64 units
as cheap as one of two. It also prevents rounding errors from taking the N → ∞ theory off a saddle,
which students of finite N do leave.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from ...arrays import Array, Indices
from ...model.effects import Effect
from ...model.model import Model
from ...quadrature.losses import LossEvaluator

# These effects treat all units alike, and all axes, except as the initial state, the clusters and
# the target reveal. Reused examples break the symmetry at random, and an undeclared part may
# distinguish units or axes in ways that this module does not test.
SUPPORTED_EFFECTS = (
    Effect.CLUSTERED_INPUTS
    | Effect.ANISOTROPY
    | Effect.TEACHER_FIELD_NOISE
    | Effect.TARGET_NOISE
    | Effect.TEACHER_DRIFT
    | Effect.TEACHER_SWITCHES
    | Effect.WEIGHTED_TEACHER_UNITS
    | Effect.EXPLICIT_INITIAL_OVERLAPS
    | Effect.WEIGHTED_STUDENT_UNITS
    | Effect.LEARNT_BIAS
    | Effect.LEARNT_HEAD
    | Effect.WEIGHT_DECAY
    | Effect.NORMALIZATION
    | Effect.BATCHES
    | Effect.LINEAR_AUXILIARY_VECTORS
)
# The number of random teacher fields on which the target is tested for a symmetry.
_FIELD_SAMPLE_COUNT = 100
# The relative difference up to which values count as equal, since a factorisation has rounded them.
_EQUALITY_TOLERANCE = 1e-13
# With more teacher units only adjacent ones are swapped, which finds the usual symmetries sooner.
_MAX_UNITS_FOR_ALL_PAIRS = 8


def find_zero_axes(model: Model, axis_components: Array) -> NDArray[np.bool_]:
    """Return for each axis whether the student's components on it stay exactly 0.

    They do if `axis_components` [vector, axis] are initially 0 there, and reflecting the axis
    changes neither the clusters nor the target.
    """
    if not model.has_only_effects(SUPPORTED_EFFECTS):
        return np.zeros(model.axis_count, bool)
    is_zero = np.all(axis_components == 0, axis=0)
    for axis in np.flatnonzero(is_zero).tolist():
        is_teacher_axis = axis < model.parameters.teacher_units and not model.has_labelled_inputs
        is_zero[axis] = _are_clusters_mirrored(model, axis) and (
            not is_teacher_axis or _is_teacher_even(model, axis)
        )
    return np.asarray(is_zero)


def _are_clusters_mirrored(model: Model, axis: int) -> bool:
    """Return whether reflecting `axis` leaves the clusters effectively unchanged."""
    # If inverting an example changes no update, an unbalanced pair acts like a balanced one.
    if (
        model.is_mirror_symmetric
        and not model.has_labelled_inputs
        and axis > 0
        and not model.parameters.eta
    ):
        return True
    signs = np.where(np.arange(model.axis_count) == axis, -1, 1)
    centres, labels = _get_centres_and_labels(model)
    reflected = _canonicalize_clusters(model, centres * signs, labels)
    return reflected == _canonicalize_clusters(model, centres, labels)


def _is_teacher_even(model: Model, axis: int) -> bool:
    """Return whether the target is an even function of the teacher's field on `axis`."""
    reflection = np.diag(np.where(np.arange(model.parameters.teacher_units) == axis, -1.0, 1.0))
    return not model.has_linear_target and _preserves_target(model, reflection)


def _preserves_teacher(model: Model, axis_order: Indices) -> bool:
    """Return whether the target is invariant under the permutation `axis_order` of the axes."""
    teacher_count = model.parameters.teacher_units
    if not model.step.teacher_scalars or (axis_order == np.arange(len(axis_order))).all():
        return True
    return _preserves_target(model, np.eye(teacher_count)[axis_order[:teacher_count]])


def _preserves_target(model: Model, matrix: Array) -> bool:
    """Return whether applying `matrix` to random teacher fields leaves their target unchanged."""
    fields = 2 * np.random.default_rng(0).standard_normal((len(matrix), _FIELD_SAMPLE_COUNT))
    targets = LossEvaluator(model).compute_target(fields, 0.0)
    difference = LossEvaluator(model).compute_target(matrix @ fields, 0.0) - targets
    return bool(np.abs(difference).max() <= _EQUALITY_TOLERANCE * np.abs(targets).max())


def _get_centres_and_labels(model: Model) -> tuple[Array, list[float]]:
    """Return the clusters' centres [cluster, axis], and their labels, or 0 if a teacher labels."""
    centres = np.array([cluster.centre for cluster in model.mixture.clusters])
    return centres, model.cluster_targets if model.has_labelled_inputs else [0.0] * len(centres)


def _canonicalize_clusters(
    model: Model, centres: Array, labels: list[float]
) -> list[tuple[list[float], float, float, float]]:
    """Return the model's clusters with new `centres` and `labels`, sorted for comparison."""
    rows = zip(centres.tolist(), model.mixture.clusters, labels, strict=True)
    return sorted(
        (centre, cluster.weight, cluster.spread, label) for centre, cluster, label in rows
    )


def compute_orbits(model: Model, axis_components: Array, gram: Array, scalars: Array) -> Indices:
    """Return an orbit index for each order parameter, which is shared by those that stay equal.

    The arguments are the initial A, G, and biases and states. The result follows the concatenation
    of their flattened arrays.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    values = np.concatenate([axis_components, gram, scalars], None)
    indices = np.arange(len(values))
    blocks = np.split(indices, np.cumsum([axis_components.size, gram.size]))
    component_indices = blocks[0].reshape(axis_components.shape)
    gram_indices = blocks[1].reshape(gram.shape)
    scalar_indices = blocks[2].reshape(scalars.shape)
    # Each symmetry is stored as the image of `indices`. Transposing G is always one.
    images = [np.concatenate([component_indices, gram_indices.T, scalar_indices], None)]
    max_difference = _EQUALITY_TOLERANCE * np.abs(values).max()
    for unit_order, axis_order in _iter_candidate_permutations(model):
        rows = np.add.outer(np.arange(0, len(gram), len(unit_order)), unit_order).ravel()
        permuted = (
            component_indices[rows][:, axis_order],
            gram_indices[rows][:, rows],
            scalar_indices[:, unit_order],
        )
        image = np.concatenate(permuted, None)
        if (
            np.abs(values[image] - values).max() <= max_difference
            and _preserves_clusters(model, unit_order, axis_order)
            and _preserves_teacher(model, axis_order)
        ):
            images.append(image)
    # The orbits are the connected components of the graph that links each index to its images.
    edges = np.tile(indices, len(images)), np.concatenate(images)
    graph = coo_array((np.ones(len(edges[0])), edges))
    return np.asarray(connected_components(graph, directed=False)[1], np.intp)


def _iter_candidate_permutations(model: Model) -> Iterator[tuple[Indices, Indices]]:
    """Yield possible symmetries, each as a permutation of the units and one of the axes."""
    if not model.has_only_effects(SUPPORTED_EFFECTS):
        return
    unit_count, teacher_count = model.parameters.units, model.parameters.teacher_units
    # Swap a unit with the next one, or with the next one that starts towards the same teacher unit.
    for unit in range(unit_count - 1):
        for partner in sorted({unit + 1, unit + teacher_count}):
            if partner < unit_count:
                yield _build_permutation(unit_count, (unit, partner)), np.arange(model.axis_count)
    # Swap two teacher axes, without and with the student units that start towards them.
    for f, g in combinations(range(teacher_count), 2):
        if g == f + 1 or teacher_count <= _MAX_UNITS_FOR_ALL_PAIRS:
            axis_order = _build_permutation(model.axis_count, (f, g))
            f_units = range(f, unit_count, teacher_count)
            g_units = range(g, unit_count, teacher_count)
            yield np.arange(unit_count), axis_order
            yield _build_permutation(unit_count, *zip(f_units, g_units, strict=False)), axis_order


def _build_permutation(size: int, *swaps: tuple[int, int]) -> Indices:
    """Return the permutation of range(`size`) that exchanges each of the disjoint pairs `swaps`."""
    order = np.arange(size)
    for i, j in swaps:
        order[[i, j]] = j, i
    return order


def _preserves_clusters(model: Model, unit_order: Indices, axis_order: Indices) -> bool:
    """Return whether the clusters are invariant under a permutation of the units and the axes.

    For an argmax student, permuting the units also permutes the class labels.
    """
    centres, labels = _get_centres_and_labels(model)
    permuted_labels = labels
    if model.student.name == "argmax":
        permuted_labels = [float(unit_order[int(label)]) for label in labels]
    permuted = _canonicalize_clusters(model, centres[:, axis_order], permuted_labels)
    return permuted == _canonicalize_clusters(model, centres, labels)
