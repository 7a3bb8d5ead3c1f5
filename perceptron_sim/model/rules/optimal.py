"""The optimal weight function F of [95], in rules that differ in how they obtain r and the noise.

r is the overlap of student and teacher, x the stability, λ the output noise and ω the weight noise.
With s = √(1 − ω²r²) and t = ωrx/s, eqs. 7 and 9 of [95] are one function:

    F(x; r, λ, ω) = (1 − 2λ) ω (1 − r²)/s · φ(t) / (λ + (1 − 2λ) Φ(t))
"""

import math
from typing import TYPE_CHECKING

from ...jit.special import cos_pi, normal_ratio
from ..rule import builtin_rule

if TYPE_CHECKING:
    from ..model import Model

# F falls off as φ(t) for t > 0, and as φ(t)/λ for t < 0. Beyond this |t| it is below 10⁻⁹ of its
# peak for t > 0, and for t < 0 if λ is at least `_NARROW_WINDOW_MIN_LAM`.
_NARROW_WINDOW_LIMIT = 7.0
_NARROW_WINDOW_MIN_LAM = 0.01
# The same bound for t < 0 and smaller λ. For even smaller λ the window has no lower limit.
_WIDE_WINDOW_LIMIT = 9.0
_WIDE_WINDOW_MIN_LAM = 1e-9
# The parameters of the model of [95]. Under any other, √Q is in general not equal to r.
_OPTIMALITY_PRESERVING_PARAMETERS = (
    "inputs",
    "n",
    "rule",
    "lam",
    "omega",
    "assume_lam",
    "assume_omega",
    "adapt_rate",
)


def optimal_weight(rx: float, one_minus_r2: float, lam: float, omega: float) -> float:
    """Return the optimal weight F(x; r, λ, ω) of an example for a sign student.

    This combines eqs. 7 and 9 of Biehl, Riegler and Stechert, Phys. Rev. E 52, R4624 (1995).

    Args:
        rx: The student's overlap r with the teacher, times the example's stability x.
        one_minus_r2: 1 − r².
        lam: The probability λ that a label is inverted.
        omega: The overlap ω of the noisy teacher with the true one.
    """
    variance = (1 - omega * omega) + omega * omega * one_minus_r2
    return _compute_weight(rx, one_minus_r2, lam, omega, variance)


def _compute_weight(
    rx: float, one_minus_r2: float, lam: float, omega: float, variance: float
) -> float:
    """Return `optimal_weight` for a precomputed `variance`, which is s² = 1 − ω²r²."""
    omega_over_s = omega / math.sqrt(variance)
    return (1 - 2 * lam) * one_minus_r2 * omega_over_s * normal_ratio(omega_over_s * rx, lam)


def _compute_optimal_window(
    one_minus_q: float, assume_lam: float, assume_omega: float
) -> tuple[float, float]:
    """Return the interval of r·x outside which F is below 10⁻⁹ of its peak, for r² = Q."""
    width = math.sqrt((1 - assume_omega**2) + assume_omega**2 * one_minus_q) / assume_omega
    if assume_lam >= _NARROW_WINDOW_MIN_LAM:
        lower_limit = _NARROW_WINDOW_LIMIT
    elif assume_lam >= _WIDE_WINDOW_MIN_LAM:
        lower_limit = _WIDE_WINDOW_LIMIT
    else:
        lower_limit = math.inf
    return -lower_limit * width, _NARROW_WINDOW_LIMIT * width


def _compute_oracle_window(
    q: float, r: float, one_minus_r2: float, lam: float, omega: float, n: float
) -> tuple[float, float]:
    """Return the interval of h in which `oracle` updates. It is unbounded while r < 1/√N."""
    if r < 0 or r * r * n < 1:
        return -math.inf, math.inf
    low, high = _compute_optimal_window(one_minus_r2, lam, omega)
    return low * math.sqrt(q) / r, high * math.sqrt(q) / r


def _get_no_signal_reason(model: "Model") -> str | None:
    """Return a message if the rule assumes λ = ½ for the entire run, at which F is 0."""
    are_labels_random = all(lam == 0.5 for lam in model.get_schedule_values("lam"))
    if model.parameters.assume_lam is None and are_labels_random:
        return (
            f"at λ = 0.5 rule {model.rule.name} makes no update, so J would stay at its initial "
            "value 0; lower --lam, or choose another rule"
        )
    return None


def _get_suboptimality_remark(model: "Model") -> str | None:
    """Return a caveat if `model` has parameters under which the estimate r = √Q does not hold."""
    names = [
        name
        for name in model.nondefault_parameters
        if name not in _OPTIMALITY_PRESERVING_PARAMETERS
    ]
    if not names:
        return None
    return (
        f"Rule {model.rule.name} assumes r = √Q, which does not hold with {' and '.join(names)}: "
        "it is not optimal here. Rule oracle reads the true r."
    )


@builtin_rule(
    "sign",
    q0=0,
    scale_free=True,
    window=_compute_oracle_window,
    get_no_learning_reason=_get_no_signal_reason,
)
def oracle(
    x: float, q: float, r: float, one_minus_r2: float, lam: float, omega: float, n: float
) -> float:
    """Return (√Q/r) F with the true r, floored at 1/√N: [95] eqs. 7 and 9 as printed."""
    if r < 0 or r * r * n < 1:
        r, one_minus_r2 = math.sqrt(1 / n), 1 - 1 / n
    scale = math.sqrt(q) / r if q > 0 else 1.0
    return scale * optimal_weight(r * x, one_minus_r2, lam, omega)


@builtin_rule(
    "sign",
    q0=0,
    window=_compute_optimal_window,
    get_no_learning_reason=_get_no_signal_reason,
    get_remark=_get_suboptimality_remark,
)
def optimal(h: float, one_minus_q: float, assume_lam: float, assume_omega: float) -> float:
    """Return F of [95] eqs. 7 and 9 with the estimate r = √Q, for which r·x = h."""
    return optimal_weight(h, one_minus_q, assume_lam, assume_omega)


@builtin_rule("sign", q0=0, get_remark=_get_suboptimality_remark)
def adaptive(h: float, one_minus_q: float, lam_hat: float) -> float:
    """Return F of [95] eq. 7 with r = √Q, and λ the running error rate `lam_hat` of eq. 11."""
    return optimal_weight(h, one_minus_q, min(lam_hat, 0.5), 1.0)


@builtin_rule("sign", q0=0, get_remark=_get_suboptimality_remark)
def adaptive_omega(h: float, q: float, one_minus_q: float, lam_hat: float) -> float:
    """Return F of [95] eq. 9 with r = √Q, and ω estimated from `lam_hat` ≈ ε_p = arccos(ωr)/π."""
    error_rate = min(lam_hat, 0.5)
    variance = cos_pi(0.5 - error_rate) ** 2  # 1 − ω²r², computed without cancellation
    omega = cos_pi(error_rate) / math.sqrt(q) if variance > one_minus_q and q > 0 else 1.0
    return _compute_weight(h, one_minus_q, 0.0, omega, max(variance, one_minus_q))
