"""Probabilities and moments of jointly normal variables, evaluated elementwise on arrays."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..model.activation import ErfSum, GatedPower

ArrayOrFloat = Array | float

# Replaces a divisor of 0. Its square does not underflow.
_MIN_DIVISOR = 1e-150
_MIN_VARIANCE = _MIN_DIVISOR * _MIN_DIVISOR
# Means below this count as 0, because Owen's formula divides by them.
_ZERO_MEAN_THRESHOLD = 1e-100
# At this squared standard score, the normal density underflows to 0 in float64.
_MAX_SQUARED_DISTANCE = 1500.0
# A conditional variance below this fraction of the variance is dominated by rounding error.
_MIN_VARIANCE_FRACTION = 1e-12


def cdf(x: ArrayOrFloat) -> Array:
    """Return Φ(x). If all of `x` is 0, return the scalar ½, which avoids importing SciPy."""
    if not np.any(x):
        return np.array(0.5)
    from scipy.special import ndtr

    return ndtr(x)


def disagreement_probability(
    h: ArrayOrFloat, k: ArrayOrFloat, cosine: ArrayOrFloat, sine: ArrayOrFloat
) -> Array:
    """Return the probability that two normal variables of unit variance differ in sign.

    Their means are `h` and `k`, and their correlation is `cosine`. `sine` is √(1 − cosine²), which
    is passed separately so that a small angle keeps its precision.
    """
    zero_mean_probability = np.arctan2(sine, cosine) / np.pi
    if not (np.any(h) or np.any(k)):
        return zero_mean_probability + 0 * (h + k)  # The second term broadcasts the shape.
    from scipy.special import owens_t

    sign, sine = np.copysign(1, cosine), np.maximum(sine, _MIN_DIVISOR)
    cosine_gap = sign * sine * sine / (1 + np.abs(cosine))  # sign − cosine, without cancellation
    is_centred = (np.abs(h) < _ZERO_MEAN_THRESHOLD) & (np.abs(k) < _ZERO_MEAN_THRESHOLD)
    h, k = (np.where(np.abs(mean) < _MIN_DIVISOR, _MIN_DIVISOR, mean) for mean in (h, k))
    # Owen (1956), eq. 2.1
    probability = 2 * owens_t(h, (k - sign * h + cosine_gap * h) / h / sine)
    probability += 2 * owens_t(k, (h - sign * k + cosine_gap * k) / k / sine)
    probability = np.clip(probability + ((h < 0) != (k < 0)), 0, 1)
    return np.where(is_centred, zero_mean_probability, probability)


@cache
def build_sphere_nodes(dimension_count: float, node_count: int) -> tuple[Array, Array]:
    """Return Gauss nodes and weights for one coordinate of a uniformly random unit vector.

    They come from the Jacobi matrix of the Gegenbauer polynomials (the Golub-Welsch algorithm).
    """
    k = np.arange(2.0, node_count)
    recurrence = k * (k + dimension_count - 3) / ((2 * k + dimension_count - 3) ** 2 - 1)
    subdiagonal = np.sqrt([1 / dimension_count, *recurrence])
    nodes, eigenvectors = np.linalg.eigh(np.diag(subdiagonal, -1))
    return nodes, eigenvectors[0] ** 2


class _NormalVariable(NamedTuple):
    """The variable mean + Σ_j loadings[j] · z_j, for shared independent standard normals z_j.

    Unlike a covariance matrix, this representation keeps small angles precise.
    """

    mean: ArrayOrFloat
    loadings: Sequence[ArrayOrFloat]

    def covariance(self, variable: "_NormalVariable") -> ArrayOrFloat:
        """Return the covariance of this variable with `variable`."""
        return sum(x * y for x, y in zip(self.loadings, variable.loadings, strict=True))

    def condition_on_zero(
        self, gate: "_NormalVariable", gate_variance: ArrayOrFloat
    ) -> "_NormalVariable":
        """Return this variable conditioned on `gate` = 0."""
        slope = self.covariance(gate) / gate_variance
        loadings = [x - slope * y for x, y in zip(self.loadings, gate.loadings, strict=True)]
        return _NormalVariable(self.mean - slope * gate.mean, loadings)


def _compute_gated_moment(
    factors: list[_NormalVariable], gates: list[_NormalVariable]
) -> ArrayOrFloat:
    """Return ⟨Π factors · Π [gate > 0]⟩, for at most two `gates`.

    Stein's lemma removes the first factor x at each level of the recursion:
    ⟨x f⟩ = ⟨x⟩⟨f⟩ + Σ_v cov(x, v) ⟨∂f/∂v⟩, where v runs over the remaining factors and the gates.
    """
    variances = [np.maximum(gate.covariance(gate), _MIN_VARIANCE) for gate in gates]
    scores = [
        gate.mean / np.sqrt(variance) for gate, variance in zip(gates, variances, strict=True)
    ]
    if not factors:
        return _compute_orthant_probability(gates, variances, scores)
    first, *remaining = factors
    total = first.mean * _compute_gated_moment(remaining, gates) if np.any(first.mean) else 0.0
    for index, factor in enumerate(remaining):
        moment = _compute_gated_moment(remaining[:index] + remaining[index + 1 :], gates)
        total = total + first.covariance(factor) * moment
    # The derivative of a gate is a delta function, which conditions all else on the gate being 0.
    for index, (gate, variance, score) in enumerate(zip(gates, variances, scores, strict=True)):
        exponential = np.exp(-np.minimum(score * score, _MAX_SQUARED_DISTANCE) / 2)
        density = exponential / np.sqrt(2 * math.pi * variance)
        remaining_gates = gates[:index] + gates[index + 1 :]
        moment = _compute_gated_moment(
            [variable.condition_on_zero(gate, variance) for variable in remaining],
            [variable.condition_on_zero(gate, variance) for variable in remaining_gates],
        )
        total = total + first.covariance(gate) * density * moment
    return total


def _compute_orthant_probability(
    gates: list[_NormalVariable], variances: Sequence[Array], scores: Sequence[Array]
) -> ArrayOrFloat:
    """Return the probability that all `gates`, at most two, are positive.

    `variances` are the gates' variances, and `scores` their means in standard deviations.
    """
    if len(gates) < 2:
        return cdf(scores[0]) if gates else 1.0
    residual = gates[1].condition_on_zero(gates[0], variances[0])
    std = np.sqrt(variances[1])
    cosine = gates[0].covariance(gates[1]) / np.sqrt(variances[0]) / std
    sine = np.where(variances[1] > _MIN_VARIANCE, np.sqrt(residual.covariance(residual)) / std, 1.0)
    disagreement = disagreement_probability(scores[0], scores[1], cosine, sine)
    return (cdf(scores[0]) + cdf(scores[1]) - disagreement) / 2


def average_erf_product(g: ErfSum, variances: tuple[Array, Array], covariance: Array) -> Array:
    """Return ⟨g(x) g(y)⟩ for zero-mean normal x and y, by Sheppard's formula on each term pair."""
    softness, weights = np.array(g)
    x_scale, y_scale = ((softness**2 + variance[..., None]) ** -0.5 for variance in variances)
    cosines = (covariance[..., None] * x_scale)[..., None] * y_scale[..., None, :]
    pair_weights = np.outer(weights, weights * 2 / math.pi)
    return np.asarray(np.einsum("...ij,ij", np.arcsin(cosines), pair_weights))


def average_shifted_erf_product(
    g: ErfSum, means: tuple[Array, Array], variances: tuple[Array, Array], covariance: Array
) -> Array:
    """Return ⟨g(x) g(y)⟩ for jointly normal x and y with any `means`.

    Each erf term of `g` is the expected sign of its field plus independent normal noise, so the
    product of two terms follows from the probability that two signs differ.
    """
    if not (means[0].any() or means[1].any()):
        return average_erf_product(g, variances, covariance)
    total = np.zeros(())
    terms = zip(g.softness, g.weights, strict=True)
    for (x_softness, x_weight), (y_softness, y_weight) in product(terms, repeat=2):
        x_std = np.sqrt(x_softness**2 + variances[0])
        y_std = np.sqrt(y_softness**2 + variances[1])
        cosine = covariance / x_std / y_std
        disagreement = disagreement_probability(
            means[0] / x_std, means[1] / y_std, cosine, np.sqrt(1 - cosine**2)
        )
        total = total + x_weight * y_weight * (1 - 2 * disagreement)
    return total


def average_relu_product(variances: tuple[Array, Array], covariance: Array) -> Array:
    """Return ⟨relu(x) relu(y)⟩ for zero-mean normal x and y: Cho and Saul's arc-cosine kernel."""
    root_determinant = np.sqrt(np.maximum(variances[0] * variances[1] - covariance * covariance, 0))
    supplementary_angle = np.arctan2(root_determinant, -covariance)
    return np.asarray((root_determinant + covariance * supplementary_angle) / (2 * math.pi))


def _average_centred_product(
    form: GatedPower, variances: tuple[Array, Array], covariance: Array
) -> Array | None:
    """Return ⟨g(x) g(y)⟩ at zero means if g = `form` is a soft step or relu, and otherwise None."""
    if form.power == 0 and form.softness:  # Sheppard's formula
        x_scale, y_scale = (1 / np.sqrt(form.softness**2 + variance) for variance in variances)
        angle = np.arcsin(covariance * x_scale * y_scale)
        return form.scale**2 / (2 * math.pi) * angle + (form.offset + form.scale / 2) ** 2
    if form == GatedPower(power=1, softness=0):
        return average_relu_product(variances, covariance)
    return None


def average_gated_product(
    forms: tuple[GatedPower, GatedPower],
    means: tuple[Array, Array],
    variances: tuple[Array, Array],
    covariance: Array,
) -> Array:
    """Return ⟨g(x) h(y)⟩ for (g, h) = `forms` and jointly normal x and y.

    The result is NaN where rounding error would dominate it, which happens for two hard gates on
    nearly parallel fields with nonzero means.
    """
    g, h = forms
    is_centred = not (np.any(means[0]) or np.any(means[1]))
    if is_centred and g == h:
        average = _average_centred_product(g, variances, covariance)
        if average is not None:
            return average
    # The Cholesky factor of the covariance, which is made exact where x and y are identical.
    x_std = np.sqrt(variances[0])
    is_identical = (
        (covariance == variances[0]) & (covariance == variances[1]) & (means[0] == means[1])
    )
    parallel = np.where(is_identical, x_std, covariance / np.where(x_std > 0, x_std, 1))
    residual_variance = np.where(is_identical, 0, np.maximum(variances[1] - parallel * parallel, 0))
    loadings = (x_std, 0.0), (parallel, np.sqrt(residual_variance))
    # Φ(y/softness) is a hard gate on y plus independent noise, which needs one more normal each.
    factors: list[list[_NormalVariable]] = []
    gates: list[list[_NormalVariable]] = []
    for index, (form, mean) in enumerate(zip(forms, means, strict=True)):
        factors.append([_NormalVariable(mean, (*loadings[index], 0.0, 0.0))] * form.power)
        if form.softness is None:
            gates.append([])
        else:
            noise_loadings = [form.softness * (index == k) for k in range(2)]
            gates.append([_NormalVariable(mean, (*loadings[index], *noise_loadings))])
    joint_moment = _compute_gated_moment(factors[0] + factors[1], gates[0] + gates[1])
    total = g.offset * h.offset + g.scale * h.scale * joint_moment
    for index, weight in enumerate((g.scale * h.offset, h.scale * g.offset)):
        if weight:
            total = total + weight * _compute_gated_moment(factors[index], gates[index])
    if g.softness == h.softness == 0 and not is_centred:
        is_accurate = is_identical | (residual_variance > _MIN_VARIANCE_FRACTION * variances[1])
        return np.where(is_accurate, total, np.nan)
    return np.asarray(total)
