"""Additive Gaussian noise on the target. A sign student's label is the sign of the noisy target."""

from typing import TYPE_CHECKING

from ... import parsing
from ...errors import BadInput
from ..effects import Effect
from ..part import TEACHER_SECTION, Parameter, Part

if TYPE_CHECKING:
    from ..model import Model

part = Part(
    Parameter(
        name="sigma",
        default=0.0,
        parse=parsing.make_float_parser(0, 1e6),
        help="Standard deviation σ of Gaussian noise that is added to the teacher's output.",
        section=TEACHER_SECTION,
        symbol=r"\sigma",
        is_schedulable=True,
    ),
    effects=Effect.TARGET_NOISE,
)


@part.define_quantity
def noisy_target(noisy_target: float, sigma: float, normal: float) -> float:
    """Add `sigma` times the standard normal variate `normal` to the target."""
    return noisy_target + sigma * normal


@part.add_validator
def _validate_target_noise(model: "Model") -> None:
    """Reject additive noise if the target is a class index."""
    if model.student.name == "argmax":
        raise BadInput("--sigma cannot be added to a class; give --sigma 0, and use --lam")
