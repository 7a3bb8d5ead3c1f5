"""Errors counted on fresh binary inputs, for where the Gaussian approximation is inaccurate."""

import math
from collections.abc import Sequence

import numpy as np

from ..arrays import Array, Indices
from ..model.model import Model
from ..quadrature.losses import LossEvaluator
from .estimator import BinaryCluster, CountingEstimator, RandomKeys, StudentParameters
from .estimators import get_counting_estimators

__all__ = ["StudentParameters", "compile_kernel", "count_errors", "estimate_nanoseconds"]


def count_errors(
    models: Sequence[Model],
    model_indices: Indices,
    stage: int,
    keys: RandomKeys,
    students: StudentParameters,
) -> Array:
    """Return ε_g and ε_p of `students` in schedule stage `stage`, as [2, student].

    `model_indices` holds each student's index into `models`. The random numbers of a student's
    inputs depend only on its entry of `keys`.
    """
    errors = np.empty((2, len(model_indices)))
    for model_index, model in enumerate(models):
        in_model = model_indices == model_index
        model_students = StudentParameters(*(array[in_model] for array in students))
        errors[:, in_model] = _count_model_errors(model, stage, keys[in_model], model_students)
    return errors


def compile_kernel(model: Model) -> None:
    """Compile or load the kernel that counts the errors of `model`."""
    _select_estimator(model).compile_kernel()


def estimate_nanoseconds(model: Model) -> float:
    """Return the approximate time to count the errors of one student of `model`."""
    return _select_estimator(model).estimate_nanoseconds(model)


def _select_estimator(model: Model) -> CountingEstimator:
    """Return the first counting estimator that supports `model`."""
    return next(entry for entry in get_counting_estimators() if entry.supports_model(model))


def _count_model_errors(
    model: Model, stage: int, keys: RandomKeys, students: StudentParameters
) -> Array:
    """Return ε_g and ε_p of one model's students as [2, student], averaged over its clusters."""
    estimator, losses = _select_estimator(model), LossEvaluator(model, stage)
    # With mirror symmetry both clusters have the same errors, so only the first is counted.
    clusters = model.mixture.clusters[:1] if model.is_mirror_symmetric else model.mixture.clusters
    total = np.zeros((2, len(keys)))
    for index, cluster in enumerate(clusters):
        # Binary inputs have at most two clusters, and the second is the negative of the first.
        inputs = BinaryCluster(sign=1 - 2 * index, label=model.cluster_targets[index])
        errors = estimator.estimate_errors(losses, students, inputs, keys + np.uint64(index))
        total += errors * (cluster.weight if len(clusters) > 1 else 1)
    # Importance weights can push an estimated probability above 1.
    max_error = math.inf if model.student.name == "real" else 1
    return losses.apply_output_noise(total.clip(0, max_error))
