"""The papers' closed forms and asymptotes. They share no code with the solver that they verify.

[95] is Biehl et al. 1995 and [96] is Riegler et al. 1996. The arguments are the model's parameters:
`lam` is the label-flip probability λ, `omega` the overlap ω of the noisy teacher with the true one,
`rho` the clusters' separation ρ, and `eta` the overlap η of their axis C with the teacher B.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Array
from ..model.model import BASELINE_VALUES
from ..quadrature.normal import disagreement_probability

# The integrands are smooth and vanish at both ends, so a plain sum over this grid is exact.
_GRID, _GRID_SPACING = np.linspace(-12, 12, 481, retstep=True)
# The asymptotes account for these. Any other parameter must have its baseline value, so a new part
# disables them automatically.
_SUPPORTED_PARAMETERS = (
    "rule",
    "lam",
    "omega",
    "rho",
    "eta",
    "rate",
    "q0",
    "r0",
    "n",
    "inputs",
    "balance",
    "assume_lam",
    "assume_omega",
    "adapt_rate",
)
# Below this ω the labels carry no signal, and the prefactors would overflow.
_MIN_OMEGA = 1e-100
_NOISE_CITATION = "Biehl et al. 1995, eq. "
_CLUSTER_CITATION = "Riegler et al. 1996, eq. "


def hebb_error(alpha: ArrayLike, lam: float = 0.0, omega: float = 1.0) -> Array:
    """Return ε_g of Hebb's rule by [95] eq. 6, with 1 − 2λ replaced by ω under weight noise."""
    signal = (1 - 2 * lam) * omega
    return np.arctan2(math.sqrt(math.pi / 2), signal * np.sqrt(alpha)) / math.pi


def _compute_hebb_direction(rho: float, eta: float) -> tuple[float, float]:
    """Return the coefficients of B and C in the mean update of Hebb's rule: [96] eq. 5."""
    mean_field = eta * rho
    teacher_coefficient = math.sqrt(2 / math.pi) * math.exp(-mean_field * mean_field / 2)
    return teacher_coefficient, rho * math.erf(mean_field / math.sqrt(2))


def hebb_overlaps(alpha: Array, rho: float, eta: float) -> tuple[Array, Array, Array]:
    """Return r, D and Q of Hebb's rule on clusters, starting from Q = 1.

    This is [96] eq. 4, with erf(ηρ/√2) in place of its misprint erf(ηρ/2).
    """
    teacher_coefficient, axis_coefficient = _compute_hebb_direction(rho, eta)
    teacher_overlap = (teacher_coefficient + eta * axis_coefficient) * alpha
    axis_overlap = (eta * teacher_coefficient + axis_coefficient) * alpha
    q = (1 + axis_coefficient * axis_overlap + teacher_coefficient * teacher_overlap) * alpha + 1
    return teacher_overlap / np.sqrt(q), axis_overlap / np.sqrt(q), q


def hebb_residual_error(rho: float, eta: float) -> float:
    """Return ε_g(∞) of Hebb's rule on clusters: the error of the vector in [96] eq. 5."""
    teacher_coefficient, axis_coefficient = _compute_hebb_direction(rho, eta)
    # The vector's components parallel and orthogonal to the teacher.
    parallel = teacher_coefficient + eta * axis_coefficient
    orthogonal = math.sqrt(1 - eta * eta) * axis_coefficient
    norm = math.hypot(parallel, orthogonal)
    student_mean = rho * (eta * parallel + math.sqrt(1 - eta * eta) * orthogonal) / norm
    cosine, sine = parallel / norm, abs(orthogonal) / norm
    with np.errstate(all="ignore"):
        return float(disagreement_probability(student_mean, rho * eta, cosine, sine))


def _normal_cdf(x: Array) -> Array:
    return np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()])


def _integrate_on_grid(integrand: Array) -> float:
    """Return ∫dx/√(2π) of a function, given its values at `_GRID`."""
    return float(integrand.sum() * _GRID_SPACING / math.sqrt(2 * math.pi))


@cache
def output_noise_prefactor(lam: float) -> float:
    """Return c in ε_g → c/α for the optimal rule: [95] eq. 8."""
    signal = 1 - 2 * lam
    integral = _integrate_on_grid(np.exp(-(_GRID**2)) / (signal * _normal_cdf(_GRID) + lam))
    return 2 / (signal**2 * integral)


@cache
def weight_noise_prefactor(omega: float) -> float:
    """Return c in ε_g → c/√α for the optimal rule: [95] eq. 10, integrated over x/ω."""
    integrand = np.exp(-(1 + omega**2) * _GRID**2 / 2) / _normal_cdf(omega * _GRID)
    integral = omega * _integrate_on_grid(integrand)
    return (1 - omega**2) ** 0.25 / math.sqrt(omega * math.pi * integral)


def perceptron_prefactor(rho: float, eta: float) -> float:
    """Return c in ε_g → c α^(−1/3) for the perceptron: [96] eq. 6."""
    return (2 / 3 * math.exp(-((eta * rho) ** 2))) ** (1 / 3) / math.pi


def adatron_prefactor(rate: float = 1.0) -> float:
    """Return c in ε_g → c/α for AdaTron at a `rate` below 3. It is 3/2 at rate 1: [96] eq. 7."""
    return 1 / (rate * (1 - rate / 3))


class Asymptote(NamedTuple):
    """The power law ε_g → prefactor · α^power, with the citation `source`."""

    prefactor: float
    power: float
    source: str

    def __call__(self, alpha: Array) -> Array:
        return self.prefactor * alpha**self.power

    def format_text(self) -> str:
        """Return the formula as plain text, such as "1.5/α"."""
        suffixes = {0: "", -1: "/α", -1 / 2: "/√α", -1 / 3: " α^(-1/3)"}
        return f"{self.prefactor:.5g}{suffixes[self.power]}"

    def format_tex(self) -> str:
        """Return the formula in TeX, including the dollar signs."""
        suffixes = {0: "", -1: r"/\alpha", -1 / 2: r"/\sqrt{\alpha}", -1 / 3: r"\,\alpha^{-1/3}"}
        return f"${self.prefactor:.3g}{suffixes[self.power]}$"

    def __str__(self) -> str:
        return f"ε_g → {self.format_text()} ({self.source})"


def _has_only_supported_parameters(parameters: Mapping[str, object]) -> bool:
    """Return whether only `_SUPPORTED_PARAMETERS` are set, and only λ follows a schedule."""
    if any(name.endswith("_schedule") and name != "lam_schedule" for name in parameters):
        return False
    return not any(
        parameters.get(name, baseline) != baseline
        for name, baseline in BASELINE_VALUES.items()
        if name not in _SUPPORTED_PARAMETERS
    )


def find_asymptote(parameters: Mapping[str, object]) -> Asymptote | None:
    """Return the papers' asymptote of ε_g at large α, or None if they give none for this model.

    Args:
        parameters: the parameters of one point of a result, by name. A schedule of λ is the text
            `lam_schedule`, whose last value applies.
    """
    if not _has_only_supported_parameters(parameters):
        return None
    rule, numeric = parameters["rule"], cast(Mapping[str, float], parameters)
    omega, rho, eta, rate = (numeric[name] for name in ("omega", "rho", "eta", "rate"))
    lam = numeric.get("lam")
    if lam is None:
        lam = float(str(parameters["lam_schedule"]).rpartition(":")[2])
    if lam == 0.5 or omega < _MIN_OMEGA:
        return None
    if rule == "hebb" and not rho:
        prefactor = 1 / (math.sqrt(2 * math.pi) * (1 - 2 * lam) * omega)
        return Asymptote(prefactor, -1 / 2, _NOISE_CITATION + "6")
    if rule == "hebb" and omega == 1:
        return Asymptote(hebb_residual_error(rho, eta), 0, _CLUSTER_CITATION + "5")
    is_noiseless = (lam, omega) == (0, 1)
    if rule == "perceptron" and is_noiseless:
        return Asymptote(perceptron_prefactor(rho, eta), -1 / 3, _CLUSTER_CITATION + "6")
    if rule == "adatron" and is_noiseless and (rate == 1 or (rate < 3 and not rho)):
        source = _CLUSTER_CITATION + ("7" if rate == 1 else "7, extended to this rate")
        return Asymptote(adatron_prefactor(rate), -1, source)
    if rho or rate != 1 or numeric.get("adapt_rate") == 0:
        return None
    assumed_noise = numeric.get("assume_lam", lam), numeric.get("assume_omega", omega)
    uses_true_noise = rule == "oracle" or (rule == "optimal" and assumed_noise == (lam, omega))
    if omega == 1 and (uses_true_noise or rule == "adaptive"):
        return Asymptote(output_noise_prefactor(lam), -1, _NOISE_CITATION + "8")
    if omega < 1 and lam == 0 and (uses_true_noise or rule == "adaptive-omega"):
        return Asymptote(weight_noise_prefactor(omega), -1 / 2, _NOISE_CITATION + "10")
    return None
