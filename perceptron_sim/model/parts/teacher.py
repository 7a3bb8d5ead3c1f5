"""The target of an example: the sum T = Σ_m g(u_m) over the teacher's units, or a label.

The quantities below are identities that other parts refine. In order, they lead from the input's
component along a teacher unit to the noisy target.
"""

from ... import limits, parsing
from ..activations import ACTIVATIONS
from ..effects import Effect
from ..part import TEACHER_SECTION, Parameter, Part

part = Part(
    Parameter(
        name="teacher",
        default="sign",
        parse=parsing.parse_function,
        help=f"The teacher's activation function: sign, {', '.join(ACTIVATIONS)}, or user-defined "
        "FILE.py:FUNCTION. With cluster or data, the targets are the labels of the clusters or of "
        "the data file.",
        section=TEACHER_SECTION,
        metavar="NAME",
        annotation="str | Callable[[float], float]",
        resolved_type="str",
    ),
    Parameter(
        name="teacher_units",
        default=1,
        parse=parsing.make_integer_parser(1, limits.MAX_UNITS),
        help="Number M of the teacher's hidden units.",
        section=TEACHER_SECTION,
        symbol="M",
        metavar="M",
        annotation="int",
    ),
    is_always_active=True,
    effects=Effect.NONE,
)


@part.define_quantity
def noisy_teacher_field(teacher_field: float) -> float:
    """Return the input's component along the teacher unit. weight_noise.py adds noise to it."""
    return teacher_field


@part.define_quantity
def scaled_field(noisy_teacher_field: float) -> float:
    """Return the field u = B·ξ/√N for B·B = N. teacher_gram.py scales it for other norms."""
    return noisy_teacher_field


@part.define_quantity
def response(teacher_activity: float) -> float:
    """Return a teacher unit's contribution to the target: g(u), before any second-layer weight."""
    return teacher_activity


@part.define_quantity
def target(response: float) -> float:
    """Return the target T. With several teacher units, `response` is already their sum."""
    return response


@part.define_quantity
def noisy_target(target: float) -> float:
    """Return the target from which the label follows. target_noise.py adds noise to it."""
    return target
