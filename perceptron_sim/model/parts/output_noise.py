"""Output noise: with probability λ a label is inverted, or replaced by a different class.

The quantities `label` and `noisy_class` in model/students apply it.
"""

from typing import TYPE_CHECKING

from ... import parsing
from ...errors import BadInput
from ..effects import Effect
from ..part import TEACHER_SECTION, Parameter, Part

if TYPE_CHECKING:
    from ..model import Model

part = Part(
    Parameter(
        name="lam",
        default=0.0,
        parse=parsing.make_float_parser(0, 0.5),
        help="Output (label) noise λ: the probability that a label is wrong, from 0 to 0.5.",
        section=TEACHER_SECTION,
        symbol=r"\lambda",
        is_schedulable=True,
        is_always_reported=True,
    ),
    is_always_active=True,
    effects=Effect.NONE,
)


@part.add_validator
def _validate_output_noise(model: "Model") -> None:
    """Reject label flips for a real-valued student."""
    if model.student.name == "real" and any(model.get_schedule_values("lam")):
        raise BadInput(
            f"--lam inverts classes, and a {model.activation.name} student learns real numbers; "
            "give --lam 0, and use --sigma for its noise (as psim regression does)"
        )
