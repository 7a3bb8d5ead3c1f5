"""One point of the model: every parameter, resolved."""

import math
from typing import NamedTuple

from .rule import Rule

Schedule = tuple[tuple[float, float], ...]


class Model(NamedTuple):
    rule: Rule
    lam_schedule: Schedule  # (α, λ) pairs from α = 0; a constant λ is one pair
    omega: float
    rho: float
    eta: float
    q0: float
    assume_lam: float | None  # None: the true value, and Λ starts at 0
    assume_omega: float | None
    adapt_rate: float
    rate: float
    anneal: float  # infinite for a constant rate
    decay: float
    drift: float
    inputs: str
    n: int
    settings: tuple[float, ...]  # the rule's own parameters, in the order of rule.settings

    def switches(self) -> list[int]:
        """The number of examples after which each λ of the schedule is in force."""
        # The margin keeps 0.07 · 100 = 7.000000000000001 from rounding up.
        return [math.ceil(alpha * self.n * (1 - 1e-15)) for alpha, _ in self.lam_schedule]

    def observables(self) -> tuple[str, ...]:
        clustered = ("d",) if self.rho > 0 else ()
        adaptive = ("lam_hat",) if "lam_hat" in self.rule.inputs else ()
        return ("eps_g", "eps_p", "r", "q", *clustered, *adaptive)
