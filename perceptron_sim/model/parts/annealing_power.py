"""The exponent of an annealed learning rate, rate/(1 + α/anneal)^anneal_power.

This is a separate part, so that the default exponent 1 avoids the cost of a power in each step.
"""

import math

from ... import parsing
from ...jit.special import exp, log
from ..effects import Effect
from ..part import Parameter, Part

part = Part(
    Parameter(
        name="anneal_power",
        default=1.0,
        parse=parsing.make_float_parser(0, 10),
        help="Exponent of the annealing: divide the learning rate by (1 + α/anneal)^X.",
        symbol="p",
        is_applicable=lambda model: model.parameters.anneal < math.inf,
    ),
    effects=Effect.NONE,
)


@part.define_quantity
def annealing_divisor(annealing_divisor: float, anneal_power: float) -> float:
    """Raise the divisor of the learning rate to `anneal_power`, using vectorised functions."""
    return exp(anneal_power * log(annealing_divisor))
