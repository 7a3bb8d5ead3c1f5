"""The coordinates of the teacher's units, and of explicit initial weights, on the model's axes."""

from functools import lru_cache

import numpy as np

from ..arrays import Array
from ..errors import BadInput
from ..parsing import Matrix
from .model import Model
from .parts.teacher_gram import build_teacher_gram
from .step import StepGraph

# A vector is linearly dependent on the preceding ones if at most this fraction of its squared norm
# is orthogonal to them.
_RANK_TOLERANCE = 1e-13
# The error allowed in each cosine of `--start`, whose overlaps may be copied from a printed table.
_INITIAL_OVERLAP_TOLERANCE = 1e-3
# This is added to norms, so that dividing by two of them is finite even for a zero vector.
_NORM_OFFSET = np.finfo(float).tiny ** 0.25


def compute_teacher_factor(model: Model) -> Array:
    """Return the lower triangular L with LLᵀ = Γ, the Gram matrix of the teacher's M units.

    Row m of L holds the components of B_m/√N on the first M axes.
    """
    if not model.parameters.teacher_units:
        return np.zeros((0, 0))
    return _validate_and_factorize_gram(build_teacher_gram(model))


@lru_cache(1000)
def _validate_and_factorize_gram(gram: Matrix) -> Array:
    """Return the Cholesky factor of the teacher's `gram`, or raise `BadInput` if it has none."""
    matrix = np.array(gram)
    _validate_gram(matrix, "--teacher-gram", _RANK_TOLERANCE * len(gram))
    return _compute_cholesky_factor(matrix, matrix.diagonal())


def compute_teacher_directions(model: Model) -> Array:
    """Return the normalized teacher vectors on the first M axes, as [teacher unit, axis]."""
    factor = compute_teacher_factor(model)
    return np.asarray(factor / np.linalg.norm(factor, axis=1, keepdims=True))


def compute_teacher_scalars(model: Model, step: StepGraph) -> Array:
    """Return the values of `step.teacher_scalars` in `model`, as [scalar, teacher unit]."""
    scalars = np.zeros((len(step.teacher_scalars), model.parameters.teacher_units))
    for row, compute_values in zip(scalars, step.teacher_scalars.values(), strict=True):
        row[:] = compute_values(model)
    return scalars


def has_correlated_teacher(model: Model) -> bool:
    """Return whether the teacher's units may overlap, so that unit m need not lie on axis m."""
    return model.step.has_name("teacher_gram") and model.parameters.teacher_units > 1


def factorize_initial_overlaps(model: Model) -> tuple[Array, Array]:
    """Return the coordinates of initial weights J/√N that have the overlaps of `--start`.

    Returns:
        The components on the teacher's axes as [unit, axis], and the lower triangular factor of
        the Gram matrix of the residuals orthogonal to those axes, as [unit, unit].

    Raises:
        BadInput: No vectors have these overlaps with each other and with the teacher.
    """
    overlaps = model.parameters.start
    assert overlaps is not None
    teacher_factor = compute_teacher_factor(model)
    student_gram = np.array(overlaps["overlap_student"])
    zeros = np.zeros((len(student_gram), len(teacher_factor)))
    teacher_overlaps = np.array(overlaps.get("overlap_teacher", zeros))
    joint_gram = np.block(
        [[teacher_factor @ teacher_factor.T, teacher_overlaps.T], [teacher_overlaps, student_gram]]
    )
    _validate_gram(joint_gram, "--start, with the teacher's overlaps,", _INITIAL_OVERLAP_TOLERANCE)

    axis_components = teacher_overlaps @ np.linalg.pinv(teacher_factor).T
    residual_gram = (student_gram + student_gram.T) / 2 - axis_components @ axis_components.T
    eigenvalues, eigenvectors = np.linalg.eigh(residual_gram)
    if eigenvalues[0] < 0:  # a rounding error, within the tolerance above
        residual_gram = (eigenvectors * eigenvalues.clip(0)) @ eigenvectors.T
    return axis_components, _compute_cholesky_factor(residual_gram, student_gram.diagonal())


def _validate_gram(matrix: Array, option: str, tolerance: float) -> None:
    """Raise `BadInput` for `option` unless `matrix` is symmetric and positive semidefinite.

    Both conditions are tested on the matrix of cosines, up to the absolute error `tolerance`.
    """
    norms = np.sqrt(np.abs(matrix.diagonal())) + _NORM_OFFSET
    cosines = matrix / norms / norms[:, None]
    if np.abs(cosines - cosines.T).max() > tolerance:
        raise BadInput(f"{option} must be symmetric, since it holds overlaps")
    if np.linalg.eigvalsh(cosines)[0] < -tolerance:
        min_eigenvalue = np.linalg.eigvalsh(matrix)[0]
        raise BadInput(
            f"{option} has the eigenvalue {min_eigenvalue:.3g}, but no Gram matrix has a negative "
            "eigenvalue, so no vectors have these overlaps; reduce the off-diagonal elements"
        )


def _compute_cholesky_factor(gram: Array, squared_norms: Array) -> Array:
    """Return the lower triangular Cholesky factor of `gram`, which may be singular.

    Column j is zero if its pivot is at most `_RANK_TOLERANCE` times `squared_norms[j]`.
    """
    factor, remainder = np.zeros(gram.shape), gram.copy()
    for j in range(len(gram)):
        if remainder[j, j] > _RANK_TOLERANCE * squared_norms[j]:
            factor[j:, j] = remainder[j:, j] / np.sqrt(remainder[j, j])
            remainder -= np.outer(factor[:, j], factor[:, j])
    return factor
