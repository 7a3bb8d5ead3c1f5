"""Weight noise ([95]): each label comes from a new random vector that has the overlap ω with B."""

import math
from typing import TYPE_CHECKING

from ... import parsing
from ...errors import BadInput
from ..effects import Effect
from ..part import TEACHER_SECTION, Parameter, Part

if TYPE_CHECKING:
    from ..model import Model

part = Part(
    Parameter(
        name="omega",
        default=1.0,
        parse=parsing.make_float_parser(0, 1, exclude_min=True),
        help="Weight noise ω: each label comes from a randomly perturbed teacher, whose overlap "
        "with the true teacher is ω. 1 means no noise.",
        section=TEACHER_SECTION,
        symbol=r"\omega",
        is_schedulable=True,
        is_always_reported=True,
    ),
    effects=Effect.TEACHER_FIELD_NOISE,
)


@part.define_quantity
def omega_sine(omega: float) -> float:
    """Return √(1 − ω²), the sine of the angle between the noisy teacher and the true one."""
    return math.sqrt(1 - omega * omega)


@part.define_quantity
def noisy_teacher_field(
    noisy_teacher_field: float, omega: float, omega_sine: float, orthogonal_field: float
) -> float:
    """Return the field of the noisy teacher, which has the overlap `omega` with the true one.

    `orthogonal_field` is the input's component along a random direction orthogonal to the teacher.
    """
    return omega * noisy_teacher_field + omega_sine * orthogonal_field


@part.add_validator
def _validate_weight_noise(model: "Model") -> None:
    """Require a sign teacher and a sign student."""
    if model.teacher.name != "sign" or model.student.name != "sign":
        raise BadInput(
            f"--omega needs a sign teacher and student, got teacher {model.teacher.name} and "
            f"activation {model.activation.name}; give --omega 1, and use --sigma"
        )
