"""A cyclic sequence of tasks, each with a different teacher.

The overlaps between the units of any two teachers are `similarity` · Γ, where Γ is the Gram matrix
of one teacher. All tasks are therefore equivalent, and the current teacher can always lie on the
first axes. A switch rotates the axes and shifts the per-task second-layer weights by one task, so
the learning step itself is independent of tasks.
"""

from collections.abc import Collection
from itertools import pairwise
from typing import TYPE_CHECKING

from ... import limits, parsing
from ...errors import BadInput
from ..effects import Effect
from ..part import TEACHER_SECTION, Parameter, Part

if TYPE_CHECKING:
    from ...arrays import Array
    from ..model import Model
    from ..parameters import ModelParameters
    from ..state_transform import StateTransform

_parse_switch_alpha = parsing.make_float_parser(0, limits.MAX_ALPHA, exclude_min=True)


def _has_task_switch(model: "Model") -> bool:
    return model.parameters.switch is not None


def _get_switch_alphas(model: "Model") -> tuple[float, ...]:
    """Return the values of `--switch` as a tuple."""
    assert model.parameters.switch is not None
    return parsing.to_tuple(model.parameters.switch)


part = Part(
    Parameter(
        name="switch",
        default=None,
        parse=parsing.make_numbers_parser(_parse_switch_alpha, limits.MAX_SCHEDULE_STAGES),
        help="Continual learning: the values of α at which the teacher is replaced by that of the "
        "next task, as in 10,20.",
        section=TEACHER_SECTION,
        symbol=r"\alpha_\mathrm{switch}",
        metavar="A,B,…",
        annotation="float | str | Sequence[float]",
        resolved_type="float | tuple[float, ...] | None",
    ),
    Parameter(
        name="tasks",
        default=1,
        parse=parsing.make_integer_parser(2, limits.MAX_TASKS),
        help="Number of tasks (teachers) through which --switch cycles; with that option the "
        "default is 2.",
        section=TEACHER_SECTION,
        symbol="T",
        metavar="COUNT",
        annotation="int",
        is_applicable=_has_task_switch,
    ),
    Parameter(
        name="similarity",
        default=0.0,
        parse=parsing.make_float_parser(-1, 1),
        help="Overlap (cosine) between the teachers of any two tasks.",
        section=TEACHER_SECTION,
        symbol="s",
        is_applicable=_has_task_switch,
    ),
    effects=Effect.TEACHER_SWITCHES,
)


@part.derive_constant
def switch_count(model: "Model") -> parsing.Schedule:
    """Return the schedule of the number of completed task switches.

    Each α is rounded down to a step, as recorded values of α are, so a record at the α of a switch
    belongs to the new task.
    """
    alphas = map(model.floor_to_step, _get_switch_alphas(model))
    return (0.0, 0.0), *((alpha, count) for count, alpha in enumerate(alphas, 1))


@part.add_stage_transform
def _get_task_switch_transform(
    model: "Model", previous_stage: int, stage: int
) -> "StateTransform | None":
    """Return the transform for all task switches between two stages, or None if there are none."""
    from ..state_transform import build_task_switch_transform

    previous_count = model.get_stage_value("switch_count", previous_stage)
    new_switch_count = model.get_stage_value("switch_count", stage) - previous_count
    return build_task_switch_transform(model, new_switch_count) if new_switch_count > 0 else None


@part.add_auxiliary_error
def eps_task(model: "Model", alphas: "Array") -> list["StateTransform"]:
    """Return, for each task, the transform that makes it the current task at each of `alphas`."""
    from ..state_transform import build_task_switch_transform

    stages = model.get_stage_indices(alphas).tolist()
    completed_counts = [model.get_stage_value("switch_count", stage) for stage in stages]
    return [
        build_task_switch_transform(model, [task - count for count in completed_counts])
        for task in range(model.parameters.tasks)
    ]


@part.add_default_setter
def _infer_task_count(parameters: "ModelParameters", explicit_names: Collection[str]) -> None:
    """Set the number of tasks to 1 without `--switch`, and to at least 2 with it."""
    parameters.tasks = 1 if parameters.switch is None else max(parameters.tasks, 2)


@part.add_validator
def _validate_tasks(model: "Model") -> None:
    """Reject features that break the symmetry between tasks, and invalid switches or overlaps."""
    parameters = model.parameters
    for is_used, feature in (
        (model.has_labelled_inputs or model.mixture.is_clustered, "clusters or a file's labels"),
        (model.stores_examples, "stored examples"),
        (any(model.get_schedule_values("drift")), "--drift"),
        (parameters.teacher_spectrum, "--teacher-spectrum"),
    ):
        if is_used:
            raise BadInput(f"tasks cannot be combined with {feature}; remove it or --switch")
    alphas = _get_switch_alphas(model)
    for earlier, later in pairwise(alphas):
        if earlier >= later:
            raise BadInput(
                f"--switch must be increasing, as in 10,20, got {later:g} after {earlier:g}"
            )
    if not model.floor_to_step(alphas[0]):
        raise BadInput(f"--switch {alphas[0]:g} is before the first step ends; give a larger α")
    task_count = parameters.tasks
    if parameters.similarity * (task_count - 1) < -1:
        raise BadInput(
            f"{task_count} tasks need a --similarity of at least −1/{task_count - 1}, "
            f"got {parameters.similarity:g}"
        )
    total_unit_count = task_count * parameters.teacher_units
    if total_unit_count > limits.MAX_AXES:
        raise BadInput(
            f"{task_count} tasks have {total_unit_count} teacher units, "
            f"and the limit is {limits.MAX_AXES}"
        )
