"""The teacher's second-layer weights v*_m: the target is T = Σ_m v*_m g(u_m)."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from ... import limits, parsing
from ..effects import Effect
from ..part import TEACHER_SECTION, Parameter, Part

if TYPE_CHECKING:
    from ..model import Model
    from ..parameters import ModelParameters

part = Part(
    Parameter(
        name="teacher_head",
        default=1.0,
        parse=parsing.make_numbers_parser(parsing.make_float_parser(-1e6, 1e6), limits.MAX_UNITS),
        help="Second-layer weight of each teacher unit: one number for all units, or a list, whose "
        "length sets --teacher-units.",
        section=TEACHER_SECTION,
        symbol="v^*",
        metavar="V,…",
        annotation="float | str | Sequence[float]",
        resolved_type="float | tuple[float, ...]",
    ),
    effects=Effect.WEIGHTED_TEACHER_UNITS,
)


@part.define_teacher_scalar
def teacher_head(model: "Model") -> float | tuple[float, ...]:
    """Return the second-layer weight of all teacher units, or of each one."""
    return model.parameters.teacher_head


@part.define_quantity
def response(response: float, teacher_head: float) -> float:
    """Multiply a teacher unit's contribution to the target by its second-layer weight."""
    return teacher_head * response


@part.add_default_setter
def _infer_teacher_unit_count(
    parameters: "ModelParameters", explicit_names: Collection[str]
) -> None:
    """Default the number of teacher units to the length of a list in `--teacher-head`."""
    if isinstance(parameters.teacher_head, tuple) and "teacher_units" not in explicit_names:
        parameters.teacher_units = len(parameters.teacher_head)


@part.add_validator
def _validate_teacher_head(model: "Model") -> None:
    """Require teacher units without weight noise, and one weight for each if given a list."""
    weights = model.parameters.teacher_head
    unit_count = len(weights) if isinstance(weights, tuple) else None
    model.validate_teacher_unit_option("--teacher-head", unit_count)
