"""Spherical weights: after each step, each unit's J is rescaled to its initial Q = J·J/N."""

import math
from typing import TYPE_CHECKING

from ... import parsing
from ...errors import BadInput
from ..effects import Effect
from ..part import Parameter, Part

if TYPE_CHECKING:
    from ..model import Model

part = Part(
    Parameter(
        name="normalize",
        default=False,
        parse=parsing.parse_boolean,
        help="Rescale each unit's weights to their initial norm after every step.",
        metavar="",
        annotation="bool",
    ),
    effects=Effect.NORMALIZATION,
)


@part.define_quantity
def rescaling(q_after_update: float, initial_q: float) -> float:
    """Return the factor on J that restores its Q from `q_after_update` to `initial_q`."""
    return math.sqrt(initial_q / q_after_update)


@part.define_quantity
def rescaling_rate(q: float, q_growth: float) -> float:
    """Return the limit of N (rescaling − 1) for N → ∞. `q_growth` is dQ/dα without rescaling."""
    return -q_growth / (2 * q)


@part.add_validator
def _validate_rule_allows_normalization(model: "Model") -> None:
    """Reject a rule that must start from J = 0, since it has no initial norm to restore."""
    if model.rule.traits.q0 == 0:
        raise BadInput(
            f"rule {model.rule.name} starts from J = 0 and controls the norm itself; "
            "drop --normalize, or use a rule such as perceptron"
        )
