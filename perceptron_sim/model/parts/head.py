"""The student's second-layer weights v_k (`head`): its output is Σ_k v_k g(y_k).

They are constant unless head_rate.py is active.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING

from ... import limits, parsing
from ...errors import BadInput
from ..effects import Effect
from ..part import Parameter, Part, StateVariable

if TYPE_CHECKING:
    from ..model import Model
    from ..parameters import ModelParameters

HEAD_STATE = StateVariable("head", get_initial_value=lambda model: model.parameters.head)
part = Part(
    Parameter(
        name="head",
        default=1.0,
        parse=parsing.make_numbers_parser(parsing.make_float_parser(-1e6, 1e6), limits.MAX_UNITS),
        help="Initial second-layer weight of each student unit: one number for all units, or a "
        "list, whose length sets --units.",
        symbol="v",
        metavar="V,…",
        annotation="float | str | Sequence[float]",
        resolved_type="float | tuple[float, ...]",
    ),
    states=[HEAD_STATE],
    effects=Effect.WEIGHTED_STUDENT_UNITS,
)


@part.define_quantity
def activity(activity: float, head: float) -> float:
    """Multiply a unit's contribution to the output by its second-layer weight `head`."""
    return head * activity


@part.define_quantity
def slope(slope: float, head: float) -> float:
    """Multiply the derivative of a unit's contribution by its second-layer weight `head`."""
    return head * slope


@part.add_default_setter
def _infer_unit_count(parameters: "ModelParameters", explicit_names: Collection[str]) -> None:
    """Default the number of student units to the length of a list in `--head`."""
    if isinstance(parameters.head, tuple) and "units" not in explicit_names:
        parameters.units = len(parameters.head)


@part.add_stability_factor
def _compute_stability_factor(model: "Model") -> float:
    """Return the square of the largest second-layer weight during a run, or 1 if that is larger.

    A learnt weight may grow to the teacher's largest, times the teacher units per student unit.
    """
    parameters = model.parameters
    max_weight = max(map(abs, parsing.to_tuple(parameters.head)))
    if any(model.get_schedule_values("head_rate")):
        max_teacher_weight = max(map(abs, parsing.to_tuple(parameters.teacher_head)))
        unit_ratio = max(1, parameters.teacher_units / parameters.units)
        max_weight = max(max_weight, max_teacher_weight * unit_ratio)
    return max(1.0, max_weight**2)


@part.add_validator
def _validate_head(model: "Model") -> None:
    """Require a real-valued student, one weight per unit, and an output that can be nonzero."""
    head, unit_count = model.parameters.head, model.parameters.units
    if model.student.name != "real":
        raise BadInput(
            f"a student with activation {model.student.name} has no second-layer weights; "
            "drop --head and --head-rate, or choose an activation such as erf"
        )
    if isinstance(head, tuple) and len(head) != unit_count:
        raise BadInput(
            f"--head has {len(head)} numbers, but the student has K = {unit_count} units"
        )
    if not any(parsing.to_tuple(head)) and not any(model.get_schedule_values("head_rate")):
        raise BadInput("with --head 0 the output stays 0; add --head-rate, or give a nonzero value")
