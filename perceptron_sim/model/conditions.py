"""The conditions of `--passage`, such as r>0.5, and the steps at which they are tested."""

import re
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from .. import formulas, limits, parsing

if TYPE_CHECKING:
    from numpy import bool_
    from numpy.typing import NDArray

    from ..arrays import Array

_CONDITION_PATTERN = re.compile(
    r"\s*(?:abs\(\s*(?P<absolute_observable>\w+)\s*\)|(?P<observable>\w+))"
    r"\s*(?P<comparison>[<>])"
    r"\s*(?P<threshold>[^<>=]+?)\s*"
)
# The interval between two tests is the step count divided by this, so that first-passage times have
# a relative resolution of 0.1%.
_CHECK_INTERVAL_DIVISOR = 1000


class PassageCondition(NamedTuple):
    """A comparison of an observable, or of its absolute value, with a threshold."""

    observable: str
    uses_absolute_value: bool
    comparison: str  # "<" or ">"
    threshold: str  # a number, or a formula in n

    def __str__(self) -> str:
        left_side = f"abs({self.observable})" if self.uses_absolute_value else self.observable
        return f"{left_side}{self.comparison}{self.threshold}"

    def evaluate_threshold(self, n: int | None) -> float:
        """Return the threshold at input dimension `n`, or raise ValueError as a parser does."""
        return float(parsing.make_float_parser()(formulas.evaluate_formulas(self.threshold, n)))

    def compute_margin(self, observed: "Array", threshold: "Array | float") -> "Array":
        """Return the distance of `observed` from `threshold`, positive if the condition holds."""
        excess = (abs(observed) if self.uses_absolute_value else observed) - threshold
        return excess if self.comparison == ">" else -excess

    def is_satisfied(self, observed: "Array", threshold: "Array | float") -> "NDArray[bool_]":
        return self.compute_margin(observed, threshold) > 0


def parse_conditions(value: object) -> tuple[PassageCondition, ...]:
    """Parse one condition from a string, or several distinct ones from a list of strings."""
    texts = [value] if isinstance(value, str) else parsing.parse_list(value, limits.MAX_CONDITIONS)
    return tuple(parsing.require_distinct([*map(_parse_condition, texts)]))


def _parse_condition(text: object) -> PassageCondition:
    """Parse a condition such as `r>0.5` or `abs(bias)<1/sqrt(n)`, or raise ValueError."""
    match = _CONDITION_PATTERN.fullmatch(str(text))
    if not match:
        raise ValueError(
            "must be an observable, < or >, and a number, as in 'r>0.5' (in a shell, with the "
            f"quotes), not {parsing.format_value(text)}"
        )
    condition = PassageCondition(
        observable=match["absolute_observable"] or match["observable"],
        uses_absolute_value=bool(match["absolute_observable"]),
        comparison=match["comparison"],
        threshold=match["threshold"],
    )
    if not formulas.depends_on_n(condition.threshold):
        condition.evaluate_threshold(None)  # raises ValueError unless it is a finite number
    return condition


@cache
def get_check_steps() -> tuple[int, ...]:
    """Return the steps at which conditions are tested: each up to 2,000, then 0.1% apart."""
    steps = [0]
    while steps[-1] < limits.MAX_UPDATES:
        steps.append(steps[-1] + max(1, steps[-1] // _CHECK_INTERVAL_DIVISOR))
    return tuple(steps)
