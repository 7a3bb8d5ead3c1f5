"""A student with one unit per class, which predicts the class with the largest field.

Its rule returns the error signal δ of each unit. The engines supply `unit` (the unit's index), and
three reductions over the units: `argmax_index` and `max_field` of the fields, and the sum
`partition` of `boltzmann`.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ...jit.special import exp
from ..part import Part

if TYPE_CHECKING:
    from ...arrays import Array

# The lower bound on the argument of `exp`, which keeps the result far from underflow.
_MIN_EXPONENT = -300.0

part = Part()


def compute_prediction_error(error: "Array", constants: Mapping[str, "Array | float"]) -> "Array":
    """Return the error rate against noisy labels, from the rate `error` against true classes."""
    lam = constants["lam"]
    return (1 - lam) * error + lam * (1 - error / (constants["units"] - 1))


@part.define_quantity
def noisy_class(noisy_target: float, flip_uniform: float, lam: float, units: float) -> float:
    """Return the target's class, or with probability `lam` a uniformly random different class.

    The uniform variate `flip_uniform` decides both whether the class is replaced, and by which.
    """
    if flip_uniform >= lam:
        return noisy_target
    shifted_class = noisy_target + 1 + math.floor(flip_uniform / lam * (units - 1))
    return shifted_class - units if shifted_class >= units else shifted_class


@part.define_quantity
def label(noisy_class: float, unit: float) -> float:
    """Return this unit's element of the one-hot label."""
    return 1.0 if noisy_class == unit else 0.0


@part.define_quantity
def output(argmax_index: float, unit: float) -> float:
    """Return this unit's element of the one-hot prediction."""
    return 1.0 if argmax_index == unit else 0.0


@part.define_quantity
def boltzmann(field: float, max_field: float) -> float:
    """Return the unnormalized softmax weight. Subtracting `max_field` prevents overflow."""
    return exp(max(field - max_field, _MIN_EXPONENT))


@part.define_quantity
def softmax(boltzmann: float, partition: float) -> float:
    """Return this unit's softmax probability. `partition` is the sum of `boltzmann` over units."""
    return boltzmann / partition


@part.define_quantity
def delta(f: float) -> float:
    """Return the error signal δ, which is the rule's value `f`."""
    return f
