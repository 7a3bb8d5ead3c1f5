"""A learnt bias θ: the field is J·ξ/√N + θ, and each example adds bias_rate · rate · δ/N to θ."""

from ... import parsing
from ..effects import Effect
from ..part import Parameter, Part

part = Part(
    Parameter(
        name="bias_rate",
        default=0.0,
        parse=parsing.make_float_parser(0, 1e6),
        help="Learn a bias for each unit, at this multiple of the learning rate. With labels from "
        "a data file the default is 1 or more.",
        symbol=r"\gamma_\theta",
        is_schedulable=True,
    ),
    learned_scalar="bias",
    effects=Effect.LEARNT_BIAS,
)


@part.define_quantity
def bias_change(bias_rate: float, update: float) -> float:
    """Return dθ/dα for the bias θ, where `update` is the learning rate times the error signal."""
    return bias_rate * update
