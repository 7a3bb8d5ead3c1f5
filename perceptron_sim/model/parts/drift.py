"""Teacher drift: after each step B ← kB + √(1 − k²) v, for a random v orthogonal to B."""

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
        name="drift",
        default=0.0,
        parse=parsing.make_float_parser(0, 1e6),
        help="Rate of the teacher's random drift: its overlap with its previous value is 1 − X/N "
        "per example. Requires one teacher unit and no clusters.",
        section=TEACHER_SECTION,
        symbol=r"\nu",
        is_schedulable=True,
        is_per_step=True,
        is_always_reported=True,
    ),
    effects=Effect.TEACHER_DRIFT,
)


@part.define_quantity
def drift_cosine(drift: float, batch: float, n: float) -> float:
    """Return k, the cosine of the angle by which the teacher rotates in one step."""
    return 1 - batch * drift / n


@part.define_quantity
def drift_sine(drift: float, batch: float, n: float) -> float:
    """Return √(1 − k²) for k = `drift_cosine`, without cancellation when k is close to 1."""
    return math.sqrt(batch * drift / n * (2 - batch * drift / n))


@part.add_validator
def _validate_drift(model: "Model") -> None:
    """Require one teacher unit, and isotropic inputs that are newly drawn in each step."""
    if model.mixture.is_clustered:
        raise BadInput("--drift is defined only without clusters; give --rho 0, or drop --drift")
    if model.stores_examples or model.has_spectrum:
        raise BadInput(
            "--drift needs one teacher unit and newly drawn isotropic inputs, so it cannot be "
            "combined with --training-set, --data, --spectrum or --teacher-spectrum"
        )
    if model.parameters.teacher_units != 1:
        raise BadInput(f"--drift needs one teacher unit, got {model.parameters.teacher_units}")
