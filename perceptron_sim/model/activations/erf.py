"""The activation g(y) = erf(y/√2) of the soft committee machine.

See Saad and Solla, Phys. Rev. E 52, 4225 (1995).
"""

import math

from ...jit import special
from ..activation import ErfSum, GatedPower, build_activation


def erf(y: float) -> float:
    """Return the activation erf(y/√2) for the field `y`."""
    return special.erf(y * math.sqrt(0.5))


def slope(y: float) -> float:
    """Return the derivative of erf(y/√2)."""
    return 2 * special.normal_pdf(y)


ACTIVATION = build_activation(
    erf,
    slope=slope,
    stable_rate=3.0,
    closed_form=GatedPower(power=0, softness=1, scale=2, offset=-1),
    erf_sums=(ErfSum(softness=(1.0,), weights=(1.0,)),) * 3,  # exact at every precision
)
