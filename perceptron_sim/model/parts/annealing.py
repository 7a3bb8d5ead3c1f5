"""A decreasing learning rate, rate/(1 + α/anneal). annealing_power.py adds an exponent."""

import math

from ... import parsing
from ..effects import Effect
from ..part import Parameter, Part

part = Part(
    Parameter(
        name="anneal",
        default=math.inf,
        parse=parsing.make_float_parser(1e-9, 1e12),
        help="Anneal the learning rate: divide it by 1 + α/X.",
        symbol=r"\alpha_0",
    ),
    effects=Effect.NONE,
)


@part.define_quantity
def inverse_anneal(anneal: float) -> float:
    """Return 1/`anneal`. As a constant, it saves a division in each step."""
    return 1 / anneal


@part.define_quantity
def annealing_divisor(alpha: float, inverse_anneal: float) -> float:
    """Return 1 + α/anneal, by which the learning rate is divided."""
    return 1 + alpha * inverse_anneal


@part.define_quantity
def learning_rate(learning_rate: float, annealing_divisor: float) -> float:
    return learning_rate / annealing_divisor
