"""Λ_c(λ): the smallest assumed noise Λ under which the optimal rule's error still decays as 1/α.

[95] only states that it exists. Near r = 1 the rule is G(t) = (1 − 2Λ)φ(t)/(Λ + (1 − 2Λ)Φ(t)),
and labels are correct with probability P(t) = λ + (1 − 2λ)Φ(t/k), where k² = (1 − r²)/(1 − Q).
At Λ_c, Q and r both stop growing:

    ∫P(2tG + G²) dt = 0        ∫PG² dt = 2(1 − 2λ)k ∫G φ(t/k) dt
"""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr

from ..arrays import Array

# Values of t. The integrands are smooth and vanish at both ends, so a plain sum is exact.
_GRID = np.linspace(-48, 12, 6001)
# A smaller Λ_c is reported as 0, since it approaches the underflow of float64.
_MIN_ESTIMATE = 1e-280
# Within this distance of λ = ½ the sums cancel, and the limit ½ − Λ_c = 2(½ − λ) is more accurate.
_MIN_DISTANCE_FROM_HALF = 1e-4
# From this λ on, Λ_c exceeds λ/100, which narrows the search.
_LARGE_NOISE = 0.1
# The interval in which k is searched.
_K_BRACKET = 0.05, 1e4


def _normal_pdf(t: Array) -> Array:
    return np.exp(-t * t / 2) / math.sqrt(2 * math.pi)


def compute_critical_estimate(lam: float) -> float:
    """Return Λ_c for the label-flip probability `lam`, or 0 if it is below 1e-280."""
    if lam <= _MIN_ESTIMATE:
        return 0.0
    if lam > 0.5 - _MIN_DISTANCE_FROM_HALF:
        return 2 * lam - 0.5
    log_lower_bound = math.log(_MIN_ESTIMATE if lam < _LARGE_NOISE else lam / 100)
    if _compute_norm_growth(log_lower_bound, lam) > 0:
        return 0.0
    root = brentq(_compute_norm_growth, log_lower_bound, math.log(lam), args=(lam,), xtol=1e-13)
    return math.exp(root)


def _compute_norm_growth(log_estimate: float, lam: float) -> float:
    """Return the sum for ∫P(2tG + G²) dt, which is proportional to the growth of Q.

    It is evaluated for Λ = exp(`log_estimate`) and λ = `lam`, at the k for which r is stationary.
    """
    estimate = math.exp(log_estimate)
    g = (1 - 2 * estimate) * _normal_pdf(_GRID) / (estimate + (1 - 2 * estimate) * ndtr(_GRID))

    def compute_correct_probability(k: float) -> Array:
        return lam + (1 - 2 * lam) * ndtr(_GRID / k)

    def compute_angle_growth(k: float) -> float:
        diffusion = compute_correct_probability(k) * g * g
        return float((diffusion - 2 * (1 - 2 * lam) * k * g * _normal_pdf(_GRID / k)).sum())

    k = brentq(compute_angle_growth, *_K_BRACKET, xtol=1e-14)
    return float((compute_correct_probability(k) * g * (2 * _GRID + g)).sum())
