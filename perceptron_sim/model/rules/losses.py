"""Stochastic gradient descent on standard losses. Each rule returns the negative gradient."""

import math
from typing import TYPE_CHECKING

from ...jit.special import exp
from ..rule import builtin_rule

if TYPE_CHECKING:
    from ..model import Model

# The upper bound on the argument of `exp`, which keeps the result far from overflow.
_MAX_EXPONENT = 300.0


def _get_margin_window() -> tuple[float, float]:
    """Return the interval of h = label · field in which the hinge loss is nonzero."""
    return -math.inf, 1.0


@builtin_rule("sign")
def logistic(h: float) -> float:
    """Return −dL/dh for the logistic loss L = ln(1 + e⁻ʰ)."""
    return 1 / (1 + exp(min(h, _MAX_EXPONENT)))


@builtin_rule("sign", window=_get_margin_window)
def hinge(h: float) -> float:
    """Return −dL/dh for the hinge loss L = max(0, 1 − h)."""
    return 1.0 if h < 1 else 0.0


@builtin_rule("real")
def gradient(label: float, output: float, slope: float) -> float:
    """Return −dL/dy for the unit's field y and the squared error L = ½(label − output)²."""
    return (label - output) * slope


def _get_unbounded_norm_remark(model: "Model") -> str | None:
    """Return a caveat if neither normalization nor weight decay bounds the norm of J."""
    if model.parameters.normalize or any(model.get_schedule_values("decay")):
        return None
    return "Under rule correlation the norm grows without bound; --normalize keeps it constant."


@builtin_rule("real", get_remark=_get_unbounded_norm_remark)
def correlation(label: float, slope: float) -> float:
    """Return −dL/dy for the unit's field y and the correlation loss L = −label · output."""
    return label * slope


@builtin_rule("argmax")
def softmax(label: float, softmax: float) -> float:
    """Return −dL/dy for the unit's field y and the cross-entropy L of the fields' softmax."""
    return label - softmax


@builtin_rule("argmax")
def multiclass_perceptron(label: float, output: float) -> float:
    """Return −dL/dy for the unit's field y, where L = max(fields) − field of the true class."""
    return label - output
