"""The activation function g of a teacher or student unit, and its known analytic forms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..user_code.function import ModelFunction


class GatedPower(NamedTuple):
    """g(y) = offset + scale · y^power · Φ(y/softness), whose Gaussian averages have closed forms.

    Φ is the standard normal distribution function. With `softness` 0 that factor is a step
    function, and with None it is omitted.
    """

    power: int
    softness: float | None = None
    scale: float = 1.0
    offset: float = 0.0


class ErfSum(NamedTuple):
    """g(y) = Σ_j weights[j] · erf(y/(√2·softness[j])).

    Its Gaussian averages have closed forms if the fields have mean 0.
    """

    softness: tuple[float, ...]
    weights: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Activation:
    """The value of `--teacher` or `--activation`, with the properties that fast paths can use.

    Attributes:
        name: The name in options and results.
        g: The function of a unit's field. It is None for `sign`, `argmax`, `cluster` and `data`.
        slope: The derivative g′. If it is None, a central difference is used.
        closed_form: g as a `GatedPower`. Without it, errors are integrated numerically.
        erf_sums: Approximations of g at high, medium and low precision.
        learns_from_zero: Whether gradient descent can move a unit away from J = 0.
        polynomial_coefficients: The coefficients of y⁰, y¹, … if g is a polynomial.
        stable_rate: A learning rate at which one such unit is stable. If it is None, it is
            estimated from ⟨g′²⟩.
        min_n_for_rate: The minimum N for `stable_rate`. Below it, the rate is proportional to √N.
        defaults: The defaults of other parameters for a student with this activation.
    """

    name: str
    g: ModelFunction | None = None
    slope: Callable[[float], float] | None = None
    closed_form: GatedPower | None = None
    erf_sums: tuple[ErfSum, ErfSum, ErfSum] | None = None
    learns_from_zero: bool = True
    polynomial_coefficients: tuple[float, ...] = ()
    stable_rate: float | None = None
    min_n_for_rate: int = 0
    defaults: Mapping[str, float] = field(default_factory=dict)

    @property
    def closed_form_terms(self) -> list[GatedPower]:
        """The terms whose sum is g or its most precise `ErfSum`, or none if neither is known."""
        if self.closed_form:
            return [self.closed_form]
        if not self.erf_sums:
            return []
        erf_sum = self.erf_sums[0]
        return [
            GatedPower(power=0, softness=softness, scale=2 * weight, offset=-weight)
            for softness, weight in zip(erf_sum.softness, erf_sum.weights, strict=True)
        ]

    @property
    def degree(self) -> int:
        """The degree of g if it is a polynomial, and otherwise 1."""
        return max(1, len(self.polynomial_coefficients) - 1)


def build_activation(g: Callable[[float], float], **attributes: object) -> Activation:
    """Return a built-in activation named after `g`. `attributes` are fields of `Activation`."""
    function = ModelFunction.from_builtin(g)
    return Activation(g.__name__, function, **attributes)  # type: ignore[arg-type]
