"""Errors from the order parameters, for fields that are jointly normal.

That is exact for Gaussian inputs at any N, and validity.py determines where it is accurate enough
for binary inputs. Each student's errors come from the first `GaussianEstimator` in the registry
that supports its model and resolves it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..arrays import Array, Indices
from ..model.model import Model
from ..model.order_parameters import OrderParameters
from .estimator import RandomKeys, StudentChunk
from .estimators import get_gaussian_estimators

# The size of the largest temporary arrays, which limits the memory use.
_CHUNK_ELEMENTS = 2**20


class ErrorEstimates(NamedTuple):
    """The errors of students as [student, α], or those of the theory as [α]."""

    eps_g: Array
    eps_p: Array
    standard_error: Array  # of the theory's ε_g where that was sampled, and otherwise 0


def compute_student_errors(
    models: Sequence[Model],
    model_indices: Indices,
    stages: Indices,
    students: OrderParameters,
    keys: RandomKeys,
    *,
    correct_binary_variance: bool = True,
) -> ErrorEstimates:
    """Return the errors of simulated students.

    Args:
        models: Models that share a step graph and a shape, such as the points of a sweep.
        model_indices: Each student's index into `models`.
        stages: The index of the schedule's stage at each α.
        students: The order parameters as [student, α].
        keys: Each student's seed, for estimators that sample.
        correct_binary_variance: Whether to account for the variance of clustered binary inputs,
            which is smaller than that of Gaussian inputs by the factor 1 − ρ²/N.
    """
    spread_factors = [
        math.sqrt(max(1 - model.parameters.rho**2 / model.parameters.n, 0))
        if correct_binary_variance and model.parameters.inputs == "binary"
        else 1.0
        for model in models
    ]
    return _compute_errors(
        models, spread_factors, model_indices, keys, stages, students, is_theory=False
    )


def compute_theory_errors(
    model: Model, stages: Indices, curve: OrderParameters, key: int = 0
) -> ErrorEstimates:
    """Return the errors along the theory's `curve` as [α], with NaN where the curve is NaN.

    `stages` holds the index of the schedule's stage at each α, and `key` seeds any sampling.
    """
    model_indices, keys = np.zeros(1, np.intp), np.array([key], np.uint64)
    students = curve.select_index((None, ...))
    errors = _compute_errors([model], [1.0], model_indices, keys, stages, students, is_theory=True)
    is_missing = np.isnan(curve.exponent)
    return ErrorEstimates(*(np.where(is_missing, np.nan, array[0]) for array in errors))


def compute_probe_error(model: Model, alphas: Array, curve: OrderParameters) -> Array:
    """Return ε_g of `curve` at `alphas`, for comparison with nearby curves.

    Any sampling uses the same fixed nodes in every call, so its noise cancels in a difference.
    """
    stages = model.get_stage_indices(alphas)
    students = curve.select_weights().select_index((None, ...))
    model_indices, keys = np.zeros(1, np.intp), np.zeros(1, np.uint64)
    errors = compute_student_errors(
        [model], model_indices, stages, students, keys, correct_binary_variance=False
    )
    return np.where(np.isnan(curve.exponent), np.nan, errors.eps_g[0])


@np.errstate(all="ignore")
def _compute_errors(
    models: Sequence[Model],
    spread_factors: Sequence[float],
    model_indices: Indices,
    keys: RandomKeys,
    stages: Indices,
    students: OrderParameters,
    is_theory: bool,
) -> ErrorEstimates:
    """Return the errors of `students`, a chunk at a time. `StudentChunk` defines the arguments."""
    model, students = models[0], _zero_nonfinite_students(students)
    constants = _tabulate_constants(models, stages)
    # Engines record with α as the slowest index, and NumPy is fastest if all arrays share an order.
    eps_g, eps_p, standard_error = np.zeros((3, *students.exponent.shape[::-1])).mT
    elements_per_student = (model.parameters.units + model.axis_count) ** 2 * len(stages)
    chunk_size = max(1, _CHUNK_ELEMENTS // elements_per_student)
    for start in range(0, len(model_indices), chunk_size):
        rows = slice(start, start + chunk_size)
        # A single model's constants are broadcast rather than copied for each student.
        constant_rows = model_indices[rows] if len(models) > 1 else slice(None)
        chunk = StudentChunk(
            models=models,
            spread_factors=spread_factors,
            model_indices=model_indices[rows],
            keys=keys[rows],
            stages=stages,
            students=students.select_index(rows),
            constants={name: table[constant_rows] for name, table in constants.items()},
            is_theory=is_theory,
        )
        noisy_error = np.zeros_like(eps_g[rows])
        _apply_estimators(chunk, eps_g[rows], noisy_error, standard_error[rows])
        eps_p[rows] = model.student.compute_prediction_error(noisy_error, chunk.constants)
    return ErrorEstimates(eps_g, eps_p, standard_error)


def _apply_estimators(
    chunk: StudentChunk, eps_g: Array, noisy_error: Array, standard_error: Array
) -> None:
    """Fill the three [student, α] arrays, each entry from the first estimator that resolves it."""
    is_pending, needs_eps_g = np.ones_like(eps_g, bool), np.ones_like(eps_g, bool)
    for estimator in get_gaussian_estimators():
        if chunk.is_theory and not estimator.supports_theory:
            continue
        is_supported = np.array([estimator.supports_model(model) for model in chunk.models])
        is_requested = is_pending.copy("K")
        is_requested[~is_supported[chunk.model_indices]] = False
        if not is_requested.any():
            continue
        estimate = estimator.estimate_chunk(chunk, is_requested)
        is_resolved = is_requested & estimate.is_resolved
        has_new_eps_g = needs_eps_g & (is_resolved | (is_requested & estimate.has_eps_g))
        np.copyto(eps_g, estimate.eps_g, where=has_new_eps_g)
        np.copyto(standard_error, estimate.standard_error, where=has_new_eps_g)
        np.copyto(noisy_error, estimate.noisy_error, where=is_resolved)
        needs_eps_g &= ~has_new_eps_g
        is_pending &= ~is_resolved
        if not is_pending.any():
            return
    assert not is_pending.any(), "the last estimator must resolve every student of every model"


def _zero_nonfinite_students(students: OrderParameters) -> OrderParameters:
    """Return `students` with zeros for each non-finite one, whose errors the caller discards."""
    if all(np.isfinite(array).all() for array in students):
        return students
    shape = students.exponent.shape
    is_nonfinite = ~np.isfinite(sum(array.reshape(*shape, -1).sum(-1) for array in students))
    arrays = []
    for array in students:
        mask = is_nonfinite.reshape(shape + (1,) * (array.ndim - len(shape)))
        arrays.append(np.where(mask, 0.0, array))
    return OrderParameters(*arrays)


def _tabulate_constants(models: Sequence[Model], stages: Indices) -> dict[str, Array]:
    """Return each constant of the step by name, as [model, α], given the stage at each α."""
    unique_stages, stage_indices = np.unique(stages, return_inverse=True)
    table = [
        [[*model.compute_constants(stage).values()] for stage in unique_stages.tolist()]
        for model in models
    ]
    columns = np.moveaxis(np.array(table)[:, stage_indices], 2, 0)
    return dict(zip(models[0].step.constant_names, columns, strict=True))
