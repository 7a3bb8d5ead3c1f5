"""The student's units, and the update J ← J + rate · δ ξ/√N ([95] eq. 3, [96] eq. 2)."""

from ... import limits, parsing
from ..activations import ACTIVATIONS
from ..effects import Effect
from ..part import Parameter, Part
from ..rule import MIN_GAP
from ..rules import RULES

part = Part(
    Parameter(
        name="rule",
        default=None,
        parse=parsing.parse_function,
        help=f"Learning rule: {', '.join(RULES)}, or user-defined FILE.py:FUNCTION.",
        metavar="NAME",
        annotation="str | Callable[..., object]",
        resolved_type="str",
        is_always_reported=True,
    ),
    Parameter(
        name="activation",
        default=None,
        parse=parsing.parse_function,
        help=f"The student's activation function: sign, argmax, {', '.join(ACTIVATIONS)}, or "
        "user-defined FILE.py:FUNCTION. By default it matches the teacher or the type of labels.",
        metavar="NAME",
        annotation="str | Callable[[float], float]",
        resolved_type="str",
    ),
    Parameter(
        name="units",
        default=None,
        parse=parsing.make_integer_parser(1, limits.MAX_UNITS),
        help="Number K of the student's hidden units. By default the teacher's number, or one per "
        "class.",
        symbol="K",
        metavar="K",
        annotation="int",
        resolved_type="int",
    ),
    Parameter(
        name="rate",
        default=1.0,
        parse=parsing.make_float_parser(0, 1e6),
        help="Learning rate: a factor on every update. For real-valued outputs, the default is "
        "limited to the largest stable learning rate of the model.",
        symbol=r"\gamma",
        is_schedulable=True,
        is_always_reported=True,
    ),
    is_always_active=True,
    effects=Effect.NONE,
)


@part.define_quantity
def one_minus_q(norm_gap: float) -> float:
    """Return 1 − Q, floored at `MIN_GAP`. Engines supply `norm_gap` = 1 − Q at full precision."""
    return MIN_GAP if norm_gap < MIN_GAP else norm_gap


@part.define_quantity
def learning_rate(rate: float) -> float:
    """Return the learning rate γ, which other parts may refine."""
    return rate


@part.define_quantity
def update(learning_rate: float, delta: float) -> float:
    """Return γδ, the coefficient of ξ/√N in this example's update. It also drives the bias."""
    return learning_rate * delta


@part.define_quantity
def weights_update(update: float) -> float:
    """Return the coefficient of ξ/√N in the step of J. A part may redirect it to another vector."""
    return update
