"""Power-law spectra: input i has a variance ∝ i^(−spectrum), and B_i² ∝ i^(−teacher_spectrum)."""

from typing import TYPE_CHECKING

from ... import parsing
from ...errors import BadInput
from ..effects import Effect
from ..part import INPUTS_SECTION, TEACHER_SECTION, Parameter, Part

if TYPE_CHECKING:
    from ..model import Model

part = Part(
    Parameter(
        name="spectrum",
        default=0.0,
        parse=parsing.make_float_parser(0, 10),
        help="Power-law spectrum of Gaussian inputs: the variance of component i is proportional "
        "to i^(−X), and the mean variance is 1.",
        section=INPUTS_SECTION,
        symbol="a",
    ),
    Parameter(
        name="teacher_spectrum",
        default=0.0,
        parse=parsing.make_float_parser(-10, 10),
        help="Power-law teacher: the square of its weight i is proportional to i^(−X).",
        section=TEACHER_SECTION,
        symbol="b",
    ),
    effects=Effect.ANISOTROPY,
)


@part.add_validator
def _validate_spectrum(model: "Model") -> None:
    """Require Gaussian inputs, no weight noise, and for `teacher_spectrum` one teacher unit."""
    parameters = model.parameters
    has_gaussian_inputs = parameters.inputs == "gaussian" or model.is_theory_only
    if parameters.data or not has_gaussian_inputs:
        raise BadInput("a spectrum is defined for Gaussian inputs; add --inputs gaussian")
    if parameters.teacher_spectrum and parameters.teacher_units != 1:
        raise BadInput(
            f"--teacher-spectrum requires --teacher-units 1, got {parameters.teacher_units}"
        )
    min_omega = min(model.get_schedule_values("omega"))
    if min_omega < 1:
        raise BadInput(
            f"--omega {min_omega:g} cannot be combined with a spectrum; "
            "give --omega 1, and use --sigma"
        )
