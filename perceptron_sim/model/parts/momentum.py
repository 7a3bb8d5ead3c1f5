"""Polyak's heavy-ball momentum β: V ← βV + the step's update, and then J ← J + V.

Biases and second-layer weights have scalar velocities that follow the same recursion.
"""

from typing import TYPE_CHECKING

from ... import parsing
from ..effects import Effect
from ..part import AuxiliaryVector, Parameter, Part, StateVariable

if TYPE_CHECKING:
    from ..model import Model

part = Part(
    Parameter(
        name="momentum",
        default=0.0,
        parse=parsing.make_float_parser(0, 1, exclude_max=True),
        help="Momentum β: the fraction of each step that is added to the next one.",
        symbol=r"\beta",
    ),
    vector=AuxiliaryVector("velocity", shares_weights_update=True),
    states=[StateVariable("scalar_velocity", scales_with="velocity")],
    is_discrete=True,
    effects=Effect.LINEAR_AUXILIARY_VECTORS,
)


@part.derive_constant
def steps_per_alpha(model: "Model") -> float:
    """Return N/batch, which converts a change per step into a rate per unit of α."""
    return model.parameters.n / model.parameters.batch


@part.define_quantity
def velocity_from_velocity(momentum: float, steps_per_alpha: float) -> float:
    """Return the rate per unit of α that multiplies the velocity by `momentum` in each step."""
    return (momentum - 1) * steps_per_alpha


@part.define_quantity
def weights_from_velocity(momentum: float, steps_per_alpha: float) -> float:
    """Return the rate per unit of α that adds `momentum` times the old velocity to J in each step.

    J also receives the step's update, so in total it changes by the new velocity.
    """
    return momentum * steps_per_alpha


@part.define_quantity
def scalar_change(
    scalar_change: float, scalar_velocity: float, weights_from_velocity: float
) -> float:
    """Add the momentum term to the derivative of a bias or second-layer weight."""
    return scalar_change + weights_from_velocity * scalar_velocity


@part.define_quantity
def scalar_velocity_change(
    scalar_change: float, scalar_velocity: float, steps_per_alpha: float
) -> float:
    """Return the derivative that replaces a scalar's velocity by its total change in this step."""
    return scalar_change - steps_per_alpha * scalar_velocity


@part.add_stability_factor
def _compute_stability_factor(model: "Model") -> float:
    """Return 1/(1 − β), the factor by which momentum β increases the effective learning rate."""
    return 1 / (1 - model.parameters.momentum)
