"""Quantiles over students, who are on the last axis. A student's value may be infinite."""

import math

import numpy as np

from ..arrays import Array

# 95% of a normal distribution lies within this many standard deviations of its mean.
_Z_SCORE_95 = 1.96
_PASSAGE_QUANTILES = {"median": 0.5, "lower_quartile": 0.25, "upper_quartile": 0.75}


def compute_quantile(samples: Array, probability: float) -> Array:
    """Return the linearly interpolated quantile over the last axis, or NaN if a sample is NaN.

    Unlike `np.quantile`, it does not return NaN next to an infinite sample.
    """
    rank = probability * (samples.shape[-1] - 1)
    lower_rank, upper_rank = math.floor(rank), math.ceil(rank)
    upper_weight = rank - lower_rank
    ordered = np.sort(samples)  # This is faster than np.partition, and puts any NaN last.
    upper_term = upper_weight * ordered[..., upper_rank] if upper_weight else 0.0
    quantile = (1 - upper_weight) * ordered[..., lower_rank] + upper_term
    return np.where(np.isnan(ordered[..., -1]), np.nan, quantile)


@np.errstate(invalid="ignore")
def estimate_median_error(samples: Array) -> Array:
    """Return the standard error of the median, from the 95% interval of its bootstrap distribution.

    That needs no resampling, since the rank of a resample's median among the `samples` is binomial.
    If the upper end of the interval is infinite, the width of its lower half is used.
    """
    sample_count = samples.shape[-1]
    probability_offset = min(_Z_SCORE_95 / 2 / math.sqrt(sample_count), 0.5)
    lower, median, upper = (
        compute_quantile(samples, 0.5 + sign * probability_offset) for sign in (-1, 0, 1)
    )
    half_width = np.where(np.isinf(upper), median - lower, (upper - lower) / 2)
    z_score = 2 * probability_offset * math.sqrt(sample_count)
    return np.where(np.isfinite(median) & (sample_count > 1), half_width / z_score, np.nan)


def summarize_passages(passage_times: Array) -> dict[str, Array]:
    """Return the median and quartiles of first-passage times, and the finite fraction `passed`."""
    quantiles = {
        name: compute_quantile(passage_times, probability)
        for name, probability in _PASSAGE_QUANTILES.items()
    }
    return quantiles | {"passed": np.isfinite(passage_times).mean(axis=-1)}
