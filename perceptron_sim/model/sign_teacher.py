"""The teacher `sign` for a real-valued student, whose target is T = sign(u) for the field u.

A sign student instead has the target T = u, since its label applies the sign after the noise.
"""

from .activation import GatedPower, build_activation
from .students.sign import TEACHER_TIE_TOLERANCE


def sign(u: float) -> float:
    """Return sign(u), or 0 if u is 0 up to rounding errors, as can happen with binary inputs."""
    return 1.0 if u > TEACHER_TIE_TOLERANCE else -1.0 if u < -TEACHER_TIE_TOLERANCE else 0.0


SIGN_TARGET = build_activation(
    sign, closed_form=GatedPower(power=0, softness=0, scale=2, offset=-1)
)
