"""Defaults that are derived from the model, so that learning neither diverges nor stalls."""

import math
from functools import cache
from typing import TYPE_CHECKING

from ..user_code.function import ModelFunction
from .parts import PARTS

if TYPE_CHECKING:
    from .model import Model

# The parameters whose defaults builder.py derives, so that the student can leave its initial state.
INITIAL_CONDITION_NAMES = ("r0", "q0")
# From r0 = 0 the units of a committee stay on a plateau, for an α that grows with their number.
COMMITTEE_INITIAL_CONDITIONS = {"q0": 0.25, "r0": 0.3}

# `Activation.stable_rate` is valid for inputs up to this ξ·ξ/N. With a linear unit's γ = ½, that
# keeps γ ξ·ξ/N well below 1, up to which a gradient step cannot increase the error on its example.
_REFERENCE_SQUARED_INPUT_NORM = 1.25
# The minimum of bias_rate · γ by default. At this rate a bias relaxes to e⁻¹⁰ by α = 100.
_MIN_EFFECTIVE_BIAS_RATE = 0.1
# The value of γ⟨g′²⟩ that gives a user-defined copy of linear or relu the built-in's stable rate.
_UNBOUNDED_RATE_SCALE = 0.5
# The value of γ⟨g′²⟩ that gives a user-defined copy of erf about the built-in's stable rate.
_SATURATING_RATE_SCALE = 1.1
# An activation saturates if doubling the field's standard deviation multiplies ⟨g′²⟩ by less than
# this. The factor is 1 for linear and relu, and 0.58 for erf.
_SATURATION_THRESHOLD = 0.8
# The fields at which ⟨g′²⟩ is sampled: from −6 to 6 standard deviations, in steps of 0.05.
_FIELD_GRID = [k / 20 for k in range(-120, 121)]
_STABILITY_FACTORS = [function for part in PARTS for function in part.stability_factors]


def compute_default_rate(model: "Model") -> float:
    """Return the scenario's learning rate, limited to the largest stable rate of `model`."""
    return min(float(model.parameters.rate), _compute_max_stable_rate(model))


def compute_default_bias_rate(model: "Model") -> float:
    """Return the default of `bias_rate`: 0, except for a file's labels, which may be off-centre."""
    if model.teacher.name != "data":
        return 0.0
    bias_rate = _MIN_EFFECTIVE_BIAS_RATE / _compute_max_stable_rate(model)
    return max(1.0, _round_to_two_digits(bias_rate))


DERIVED_DEFAULTS = {"rate": compute_default_rate, "bias_rate": compute_default_bias_rate}


def _compute_max_stable_rate(model: "Model") -> float:
    """Return the largest learning rate that is known to be stable for a real-valued student.

    It falls as 1/K, since all K units correct the same error. It is also reduced for inputs of
    large norm, by the parts' stability factors, and for small N. Other students have no limit.
    """
    activation = model.activation
    if activation.g is None:
        return math.inf
    rate = (activation.stable_rate or _estimate_stable_rate(activation.g)) / model.parameters.units
    squared_norm = _compute_max_squared_input_norm(model) + _compute_batch_contribution(model)
    divisor = max(squared_norm / _REFERENCE_SQUARED_INPUT_NORM, 1)
    divisor *= math.prod(compute_factor(model) for compute_factor in _STABILITY_FACTORS)
    divisor *= math.sqrt(max(activation.min_n_for_rate / model.parameters.n, 1))
    return _round_to_two_digits(rate / divisor) if divisor > 1 else rate


def _compute_max_squared_input_norm(model: "Model") -> float:
    """Return the maximum ξ·ξ/N over a file's examples, or the maximum of its mean over clusters.

    For a file, ξ includes the constant input 1 of the bias.
    """
    if model.data:
        return (model.data.max_squared_norm + 1) / model.data.n
    return max(
        cluster.spread**2 + math.hypot(*cluster.centre) ** 2 / model.parameters.n
        for cluster in model.mixture.clusters
    )


def _compute_batch_contribution(model: "Model") -> float:
    """Return the amount that the other examples of a batch add to the effective ξ·ξ/N.

    It is (batch − 1)/N times the largest variance of the inputs in any direction, or times 1 if
    that is larger.
    """
    if model.parameters.batch == 1:
        return 0.0
    if model.data:
        variance = model.data.largest_variance
    elif model.parameters.spectrum:
        from .spectrum import compute_input_variances

        variance = float(compute_input_variances(model)[0])
    else:
        variance = max(
            cluster.spread**2 + math.hypot(*cluster.centre) ** 2
            for cluster in model.mixture.clusters
        )
    return float(max(variance, 1.0) * (model.parameters.batch - 1) / model.parameters.n)


@cache
def _estimate_stable_rate(g: ModelFunction) -> float:
    """Return a stable learning rate for one unit with activation `g`, from ⟨g′²⟩.

    The result is infinite, which imposes no limit, if `g` fails, is constant or is not finite.
    """
    try:
        at_unit_width = _compute_mean_square_slope(g, 1.0)
        at_double_width = _compute_mean_square_slope(g, 2.0)
    except Exception:  # a run that reaches such a field reports the failure with its arguments
        return math.inf
    max_mean_square_slope = max(at_unit_width, at_double_width)
    if not 0 < max_mean_square_slope < math.inf:
        return math.inf
    if at_double_width < _SATURATION_THRESHOLD * at_unit_width:
        return _round_to_two_digits(_SATURATING_RATE_SCALE / at_unit_width)
    return _round_to_two_digits(_UNBOUNDED_RATE_SCALE / max_mean_square_slope)


def _compute_mean_square_slope(g: ModelFunction, width: float) -> float:
    """Return ⟨g′(y)²⟩ by finite differences, for y normal with mean 0 and deviation `width`."""
    total, spacing = 0.0, _FIELD_GRID[1] - _FIELD_GRID[0]
    values = [float(g.implementation(width * z)) for z in _FIELD_GRID]
    for z, left_value, right_value in zip(_FIELD_GRID, values, values[1:], strict=False):
        density = math.exp(-((z + spacing / 2) ** 2) / 2) / math.sqrt(2 * math.pi)
        total += density * spacing * ((right_value - left_value) / (width * spacing)) ** 2
    return total


def _round_to_two_digits(value: float) -> float:
    """Round `value` to two significant digits, so that a derived default is short to print."""
    return float(f"{value:.2g}")
