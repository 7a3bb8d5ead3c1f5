"""The explicit vectors at α = 0: each student's axes, and the weights of its units.

Each student draws Gaussian vectors from its own streams, and Gram-Schmidt turns them into
orthogonal vectors of length √N. Some become the axes. The weights are linear combinations of the
axes and of the others, with coefficients that give exactly the model's initial overlaps.

Arrays are [student, vector, component] and have no padding. Under an input spectrum s, components
are multiplied by √s, as student_vectors.py describes.
"""

import numpy as np

from ...arrays import Array
from ...model.model import Model
from ...model.order_parameters import build_initial_order_parameters
from ...model.spectrum import compute_input_variances, compute_teacher_components
from ..engine import BlockSpec
from . import inputs


def draw_initial_vectors(spec: BlockSpec, streams: inputs.WordArray) -> tuple[Array, Array]:
    """Draw the axes and the initial weights of the students in `spec`, advancing their `streams`.

    Returns:
        The axes as [student, axis, component], and J as [student, unit, component].
    """
    model = spec.models[0]
    n, unit_count = model.parameters.n, model.parameters.units
    # For a mirrored pair of clusters, one basis vector is C = (1, …, 1) instead of being random.
    has_cluster_axis = model.mixture.is_mirror_pair
    random_axis_count = model.axis_count - has_cluster_axis
    # One random vector for each unit, followed by those for the axes.
    normals = inputs.draw_gaussian_vectors(streams, unit_count + random_axis_count, n).astype(float)
    if model.has_spectrum:
        if model.parameters.teacher_units == 1:
            normals[:, unit_count] = compute_teacher_components(model)
        normals *= np.sqrt(compute_input_variances(model))
    basis = [np.ones((len(normals), n))] if has_cluster_axis else []
    for vector in normals[:, unit_count:].transpose(1, 0, 2):
        basis.append(_orthonormalize_vector(vector, basis))
    axes = np.stack(basis, 1) if basis else normals[:, :0]
    if has_cluster_axis and model.axis_count > 1:
        # Axis 0 is the teacher B, with B·C/N = η. Axis 1 is along the part of C orthogonal to B.
        eta = _broadcast_to_students(spec, [model.parameters.eta for model in spec.models])
        sine = np.sqrt(1 - eta * eta)
        axes[:, 0] = eta * basis[0] + sine * basis[1]
        axes[:, 1] = sine * basis[0] - eta * basis[1]
    return axes, _build_initial_weights(spec, axes, basis, normals[:, :unit_count])


def append_auxiliary_vectors(model: Model, axes: Array, weights: Array) -> Array:
    """Return all initial vectors as [student, row, component], in the order of student_vectors.py.

    An auxiliary vector starts at 0 or as a copy of J, and a sum over a mini-batch starts at 0.
    """
    rows = [axes, weights]
    for vector in model.step.auxiliary_vectors:
        rows.append(weights if vector.starts_as_weights else 0 * weights)
    if model.step.has_name("batch"):
        rows.append(0 * weights)
    return np.concatenate(rows, axis=1)


def _build_initial_weights(
    spec: BlockSpec, axes: Array, basis: list[Array], normals: Array
) -> Array:
    """Return J as [student, unit, component], with the initial overlaps of each student's model.

    J is its `axis_components` times `axes`, plus its `residual_factor` times one random direction
    for each unit. Direction k is `normals[:, k]`, orthogonalized against the earlier directions and
    against `basis`, which spans the axes. With r0 = "random" it is only normalized, so that J is
    uniform on its sphere.
    """
    overlaps = [build_initial_order_parameters(model).select_weights() for model in spec.models]
    axis_components = np.array([row.axis_components for row in overlaps])[spec.model_indices]
    residual_factor = np.array([row.residual_factor for row in overlaps])[spec.model_indices]
    weights: Array = axis_components @ axes
    if not residual_factor.any():
        return weights
    is_random = _broadcast_to_students(
        spec, [model.parameters.r0 == "random" for model in spec.models]
    )
    for k in range(normals.shape[1]):
        direction = _orthonormalize_vector(normals[:, k], basis)
        basis = [*basis, direction]
        if is_random.any():
            direction = np.where(is_random, _orthonormalize_vector(normals[:, k], []), direction)
        for unit in np.flatnonzero(residual_factor[:, :, k].any(axis=0)):
            weights[:, unit] += residual_factor[:, unit, k, None] * direction
    return weights


def _broadcast_to_students(spec: BlockSpec, model_values: list[float]) -> Array:
    """Return a column [student, 1] with the entry of `model_values` for each student's model."""
    return np.array(model_values, float)[spec.model_indices, None]


def _orthonormalize_vector(vector: Array, basis: list[Array]) -> Array:
    """Return `vector` made orthogonal to `basis` and scaled to length √N, for each student.

    All arrays are [student, component]. The basis vectors must be orthogonal and of length √N.
    """
    for basis_vector in basis:
        vector = vector - (vector * basis_vector).mean(axis=1, keepdims=True) * basis_vector
    return np.asarray(vector / np.sqrt((vector * vector).mean(axis=1, keepdims=True)))
