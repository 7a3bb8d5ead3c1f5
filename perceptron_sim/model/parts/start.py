"""The initial weights J_k = √(N q0) (r0 e_m + √(1 − r0²) v_k).

e_m is the direction of teacher unit m = k mod M, and v_k is a unit vector orthogonal to all axes.
"""

from typing import TYPE_CHECKING

from ... import parsing
from ...errors import BadInput
from ..effects import Effect
from ..part import Parameter, Part

if TYPE_CHECKING:
    from ..model import Model

# The range of a nonzero q0, which leaves room for Q to shrink and grow within float64.
_MIN_Q0 = 1e-30
_MAX_Q0 = 1e30


def _parse_q0(value: object) -> float:
    """Parse the initial Q, which is 0 or between `_MIN_Q0` and `_MAX_Q0`."""
    q0: float = parsing.make_float_parser(0, _MAX_Q0)(value)
    if 0 < q0 < _MIN_Q0:
        raise ValueError(f"must be 0 or at least {_MIN_Q0}, not {q0}")
    return q0


def _parse_r0(value: object) -> float | str:
    """Parse the initial overlap, which is a cosine or the string `random`."""
    if isinstance(value, str) and parsing.normalize_name(value) == "random":
        return "random"
    return parsing.make_float_parser(-1, 1)(value)


def _has_no_start_option(model: "Model") -> bool:
    return not model.parameters.start


part = Part(
    Parameter(
        name="q0",
        default=0.0,
        parse=_parse_q0,
        help="Initial Q = J·J/N, the squared norm of each student unit's weights J over N. If the "
        "rule declares an initial Q, that overrides the scenario's default.",
        symbol="Q_0",
        is_applicable=_has_no_start_option,
    ),
    Parameter(
        name="r0",
        default=0.0,
        parse=_parse_r0,
        help="Initial overlap (cosine) of each student unit with its teacher unit: a number from "
        "−1 to 1, or random.",
        symbol="r_0",
        annotation="float | str",
        is_applicable=_has_no_start_option,
    ),
    is_always_active=True,
    effects=Effect.NONE,
)


@part.define_quantity
def initial_q(q0: float) -> float:
    """Return the unit's Q at α = 0."""
    return q0


@part.add_validator
def _validate_initial_conditions(model: "Model") -> None:
    """Reject a q0 from which the student cannot learn, and an r0 that is undefined."""
    if model.parameters.start:
        return
    q0, r0 = model.parameters.q0, model.parameters.r0
    if model.rule.traits.q0 == 0 and q0 != 0:
        raise BadInput(
            f"rule {model.rule.name} must start from J = 0, got --q0 {q0:g}; "
            "drop --q0, or give --q0 0"
        )
    if q0 == 0 and (reason := model.nonzero_init_reason):
        raise BadInput(f"{reason}; drop --q0, or give a value above 0")
    if q0 == 0 and r0 != 0:
        raise BadInput("--r0 has no meaning at J = 0; add --q0 1, if the rule allows it")
    if r0 not in (0, "random") and not model.parameters.teacher_units:
        raise BadInput(
            f"--r0 {r0} is an overlap with the teacher, but labels from a file have no teacher; "
            "give --r0 random, or drop it"
        )
