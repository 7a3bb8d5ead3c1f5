"""Weight decay: each step multiplies J by 1 − decay/N."""

from ... import parsing
from ..effects import Effect
from ..part import Parameter, Part

part = Part(
    Parameter(
        name="decay",
        default=0.0,
        parse=parsing.make_float_parser(0, 1e6),
        help="Weight decay: each step multiplies the student's weights by 1 − X/N.",
        symbol="d",
        is_schedulable=True,
        is_per_step=True,
        is_always_reported=True,
    ),
    effects=Effect.WEIGHT_DECAY,
)


@part.define_quantity
def weights_from_weights(weights_from_weights: float, decay: float) -> float:
    """Subtract `decay` from the coefficient c in the step J ← J + c·J/N."""
    return weights_from_weights - decay
