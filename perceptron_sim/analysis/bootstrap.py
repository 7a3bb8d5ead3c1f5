"""Bootstrap samples of a statistic over students. The seed is fixed, so fits are reproducible."""

import math
from functools import cache

import numpy as np

from ..arrays import Array
from ..results.quantiles import compute_quantile

# This many resamples give a standard error to about 3.5%.
_RESAMPLE_COUNT = 400
# To bound the cost of a mean or a variance, more students than this are resampled in blocks.
_MAX_BLOCK_COUNT = 1000
# To bound the cost of a median, only this many students are resampled.
_MAX_MEDIAN_STUDENTS = 4000
# The number of values that are sorted at once, which bounds the temporary arrays.
_CHUNK_ELEMENTS = 2**17


# Students with an infinite value cause invalid operations, whose result NaN is intended.
@np.errstate(invalid="ignore")
def bootstrap_statistic(curves: Array, stat: str) -> Array:
    """Return bootstrap samples [resample, value] of a statistic of `curves` [student, value].

    `stat` is "median" or "var"; any other statistic is resampled as the mean. Students whose first
    value is NaN are ignored, and all samples are NaN if fewer than two students remain.
    """
    curves = curves[~np.isnan(curves[:, 0])]
    student_count = len(curves)
    if student_count < 2:
        return np.full((2, curves.shape[1]), np.nan)
    if stat == "median":
        return _bootstrap_medians(curves)
    block_count = min(student_count, _MAX_BLOCK_COUNT)
    block_starts = np.linspace(0, student_count, block_count, endpoint=False).astype(int)
    multiplicities = _sample_block_multiplicities(block_count)
    sample_sizes = (multiplicities @ np.diff(block_starts, append=student_count))[:, None]
    # The moments are taken about the overall mean, to avoid cancellation in the variance.
    overall_mean = curves.mean(axis=0)
    first_moment, second_moment = (
        multiplicities
        @ np.add.reduceat((curves - overall_mean) ** power, block_starts)
        / sample_sizes
        for power in (1, 2)
    )
    if stat == "var":
        return (second_moment - first_moment**2) * sample_sizes / (sample_sizes - 1)
    return overall_mean + first_moment


def _bootstrap_medians(curves: Array) -> Array:
    """Return bootstrap samples [resample, value] of the median of `curves` [student, value].

    With many students a subset is resampled, and its deviations are scaled by √(subset / all).
    """
    subset = curves[:_MAX_MEDIAN_STUDENTS].T
    subset_size = subset.shape[1]
    resamples = np.random.default_rng(0).integers(subset_size, size=(_RESAMPLE_COUNT, subset_size))
    chunk_count = min(math.ceil(_RESAMPLE_COUNT * subset.size / _CHUNK_ELEMENTS), _RESAMPLE_COUNT)
    chunks = np.array_split(resamples, chunk_count)
    medians = np.hstack([compute_quantile(subset.take(chunk, axis=1), 0.5) for chunk in chunks])
    deviations = medians.T - compute_quantile(subset, 0.5)
    scale = math.sqrt(subset_size / len(curves))
    return np.asarray(compute_quantile(curves.T, 0.5) + deviations * scale)


@cache
def _sample_block_multiplicities(block_count: int) -> Array:
    """Return how often each block of students occurs in each resample, as [resample, block]."""
    probabilities = np.full(block_count, 1 / block_count)
    generator = np.random.default_rng(0)
    return generator.multinomial(block_count, probabilities, _RESAMPLE_COUNT).astype(float)
