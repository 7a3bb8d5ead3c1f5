"""A student whose real output is the sum of its units' activities. Its rule returns each δ."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..part import Part

if TYPE_CHECKING:
    from ...arrays import Array

part = Part()


def compute_prediction_error(error: "Array", constants: Mapping[str, "Array | float"]) -> "Array":
    """Return half the mean squared error against noisy labels: the noiseless `error` plus σ²/2."""
    return error + constants.get("sigma", 0.0) ** 2 / 2


@part.define_quantity
def label(noisy_target: float) -> float:
    return noisy_target


@part.define_quantity
def activity(unit_activity: float) -> float:
    """Return a unit's contribution to the output: g(y), before any second-layer weight."""
    return unit_activity


@part.define_quantity
def slope(unit_slope: float) -> float:
    """Return the derivative of the output with respect to the unit's field."""
    return unit_slope


@part.define_quantity
def output(activity: float) -> float:
    """Return the student's output. With several units, the engine supplies their sum instead."""
    return activity


@part.define_quantity
def delta(f: float) -> float:
    """Return the error signal δ, which is the rule's value `f`."""
    return f
