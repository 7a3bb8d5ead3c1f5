"""Gaussian averages of a product of two activations, by Mehler's series:

    ⟨g(x) h(y)⟩ = Σ_j ⟨g⁽ʲ⁾(x)⟩ ⟨h⁽ʲ⁾(y)⟩ cov(x, y)ʲ/j!

The series is finite, and so exact, if g or h is a polynomial.
"""

import math

import numpy as np

from ..arrays import Array
from ..model.activation import Activation
from .normal import cdf

# Replaces a standard deviation of 0. Its power does not underflow at any supported degree.
_MIN_WIDTH = 1e-30


def has_mean_derivatives(activation: Activation) -> bool:
    """Return whether `compute_mean_derivatives` supports `activation`.

    It supports polynomials, steps of any softness (such as erf) and ramps (such as relu).
    """
    if activation.polynomial_coefficients:
        return True
    form = activation.closed_form
    if form is None or form.softness is None:
        return False
    return form.power == 0 or (form.power == 1 and form.softness == 0)


def compute_mean_derivatives(
    activation: Activation, mean: Array, variance: Array, count: int
) -> Array:
    """Return ⟨g⁽ʲ⁾(x)⟩ for j < `count` along a new first axis, for x ~ N(`mean`, `variance`)."""
    mean, variance = np.broadcast_arrays(mean, variance)
    if coefficients := activation.polynomial_coefficients:
        return _compute_polynomial_derivatives(coefficients, mean, variance, count)
    form = activation.closed_form
    assert form and form.softness is not None
    width = np.sqrt(variance + form.softness**2) + _MIN_WIDTH
    unscaled = _compute_gate_derivatives(mean, width, count + 1)
    if form.power:  # A ramp's derivative is the step, and its mean follows by Stein's lemma.
        unscaled = [mean * unscaled[0] + variance * unscaled[1], *unscaled]
    derivatives = form.scale * np.array(unscaled[:count])
    derivatives[0] += form.offset
    return derivatives


def _compute_polynomial_derivatives(
    coefficients: tuple[float, ...], mean: Array, variance: Array, count: int
) -> Array:
    """Return ⟨g⁽ʲ⁾(x)⟩ for j < `count`, where g(x) = Σ_k coefficients[k] xᵏ and x is normal."""
    moments = [np.ones(mean.shape), mean]
    for power in range(2, len(coefficients)):
        moments.append(mean * moments[-1] + (power - 1) * variance * moments[-2])
    derivatives = np.zeros((count, *mean.shape))
    for power, coefficient in enumerate(coefficients):
        for j in range(min(power + 1, count) if coefficient else 0):
            derivatives[j] += coefficient * math.perm(power, j) * moments[power - j]
    return derivatives


def _compute_gate_derivatives(mean: Array, width: Array, count: int) -> list[Array]:
    """Return Φ(mean/width) and its derivatives with respect to `mean`, `count` arrays in all.

    They follow from the recurrence of the Hermite polynomials.
    """
    t = mean / width
    derivatives = [cdf(t) + 0 * t, np.exp(-t * t / 2) / (math.sqrt(2 * math.pi) * width)]
    for j in range(1, count - 1):
        derivatives.append(-(t * derivatives[j] + (j - 1) * derivatives[j - 1] / width) / width)
    return derivatives


def compute_pair_averages(g_derivatives: Array, h_derivatives: Array, covariance: Array) -> Array:
    """Return ⟨g(x) h(y)⟩ for each pair of fields x and y, by Horner's rule on Mehler's series.

    Args:
        g_derivatives: ⟨g⁽ʲ⁾(x)⟩ as [j, …, x].
        h_derivatives: ⟨h⁽ʲ⁾(y)⟩ as [j, …, y].
        covariance: cov(x, y) as […, x, y], which is also the shape of the result.
    """
    total = np.zeros(())
    for j in reversed(range(min(len(g_derivatives), len(h_derivatives)))):
        products = g_derivatives[j][..., :, None] * h_derivatives[j][..., None, :]
        total = products + total * covariance / (j + 1)
    return total
