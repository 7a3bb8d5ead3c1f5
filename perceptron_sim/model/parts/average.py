"""Polyak–Ruppert averaging: the mean of the student after each step that begins at α ≥ `average`.

The mean of J follows from the auxiliary vector `total`, the integral of J over α. A step adds the
value of J from before that step, so accumulation begins one step late and omits the current J.

A learnt scalar (bias or second-layer weight) instead has a state variable `NAME_lag`, which is
(mean − current value) times the length of the averaging interval. It does not change while the
scalar is constant, so the second-layer weights of an inactive task need no updates.
"""

from typing import TYPE_CHECKING

from ... import limits, parsing
from ..effects import Effect
from ..part import WEIGHTS, AuxiliaryVector, Parameter, Part, StateVariable

if TYPE_CHECKING:
    from ...arrays import Array
    from ..model import Model
    from ..state_transform import StateTransform

part = Part(
    Parameter(
        name="average",
        default=None,
        parse=parsing.make_float_parser(0, limits.MAX_ALPHA),
        help="Average the student's weights from this α on (Polyak–Ruppert averaging), and record "
        "the error of the average as eps_averaged.",
        symbol=r"\alpha_\mathrm{average}",
        metavar="A",
    ),
    vector=AuxiliaryVector("total"),
    states=[StateVariable("scalar_lag", scales_with="total")],
    effects=Effect.LINEAR_AUXILIARY_VECTORS,
)


def _compute_averaged_step_alpha(model: "Model", step_index: int) -> float:
    """Return the α at which averaged step `step_index` begins, counting from 0."""
    assert model.parameters.average is not None
    return model.ceil_to_step(model.parameters.average, step_offset=step_index)


@part.derive_constant
def averaging_start_alpha(model: "Model") -> float:
    """Return the α at which the first averaged step begins."""
    return _compute_averaged_step_alpha(model, 0)


@part.derive_constant
def is_accumulating(model: "Model") -> parsing.Schedule:
    """Return a schedule that changes from 0 to 1 after the first averaged step."""
    return (0.0, 0.0), (_compute_averaged_step_alpha(model, 1), 1.0)


@part.define_quantity
def total_from_weights(is_accumulating: float) -> float:
    """Return the rate at which J is added to the vector `total`: 1 while averaging, and else 0."""
    return is_accumulating


@part.define_quantity
def scalar_lag_change(scalar_change: float, alpha: float, averaging_start_alpha: float) -> float:
    """Return the derivative of a scalar's lag, (mean − scalar) · (α − `averaging_start_alpha`)."""
    return -scalar_change * max(alpha - averaging_start_alpha, 0.0)


@part.add_auxiliary_error
def eps_averaged(model: "Model", alphas: "Array") -> "StateTransform":
    """Return the transform from the student at each of `alphas` to its average.

    It is the identity until the first averaged step is complete.
    """
    import numpy as np

    from ..state_transform import StateTransform

    interval = alphas - _compute_averaged_step_alpha(model, 0)
    has_started = interval > model.alpha_per_step / 2
    inverse_interval = np.divide(1.0, interval, out=np.zeros_like(interval), where=has_started)
    # `total` omits the current J, which has the weight of one step in the average.
    current_weight = np.where(has_started, model.alpha_per_step * inverse_interval, 1.0)
    return StateTransform(
        vector_coefficients={WEIGHTS: current_weight, "total": inverse_interval},
        scalar_coefficients={
            name: {name: np.ones_like(interval), f"{name}_lag": inverse_interval}
            for name in model.step.learned_scalars
        },
    )
