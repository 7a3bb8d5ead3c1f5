"""The Hebb, perceptron and AdaTron rules of [96]. Each returns the weight f of an example."""

import math

from ..rule import builtin_rule


def _get_mistake_window() -> tuple[float, float]:
    """Return the interval of h = label · field in which an example is misclassified."""
    return -math.inf, 0.0


@builtin_rule("sign")
def hebb() -> float:
    """Return the weight 1 for every example: [96] section 3.1."""
    return 1.0


@builtin_rule("sign", window=_get_mistake_window)
def perceptron(h: float) -> float:
    """Return the weight 1 for a misclassified example (h ≤ 0), and else 0: [96] section 3.2."""
    return 1.0 if h <= 0 else 0.0


@builtin_rule("sign", q0=1, scale_free=True, window=_get_mistake_window)
def adatron(h: float) -> float:
    """Return the weight |h| for a misclassified example (h ≤ 0), and else 0: [96] section 3.3."""
    return -h if h <= 0 else 0.0
