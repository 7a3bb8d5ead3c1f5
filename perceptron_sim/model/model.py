"""A fully resolved model: the value of every parameter, and the properties derived from them."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, cast

from ..data.source import TableOptions
from ..errors import BadInput
from ..parsing import Schedule
from .activation import Activation
from .effects import Effect
from .mixture import Mixture
from .parameters import ModelParameters
from .part import AuxiliaryError, DerivedObservable, Part
from .part_validation import validate_parts
from .parts import PARAMETERS, PARTS
from .rule import USER_PREFIX, Rule
from .step import StepGraph
from .students import StudentType

if TYPE_CHECKING:
    from ..arrays import Array, Indices
    from ..data.examples import PreparedData
    from .state_transform import StateTransform

# Parameter values by name, for code that iterates over them. `ModelParameters` is the typed view.
ParameterValues = dict[str, object]
_SortedItems = list[tuple[str, object]]

# The resolved parameters of the basic model: one sign unit, with no options specified.
BASELINE_VALUES: ParameterValues = {
    **{name: parameter.default for name, parameter in PARAMETERS.items()},
    "activation": "sign",
    "units": 1,
}
# With these effects the step is invariant under inverting both the input and its label. A learnt
# bias breaks that symmetry, since it is not inverted with the input. The other effects either
# cannot be combined with a sign student and clusters, or are untested with this simplification.
_MIRROR_SUPPORTED_EFFECTS = (
    Effect.CLUSTERED_INPUTS
    | Effect.REUSED_EXAMPLES
    | Effect.TEACHER_FIELD_NOISE
    | Effect.TARGET_NOISE
    | Effect.WEIGHT_DECAY
    | Effect.NORMALIZATION
)
# The relative rounding error by which α·N may exceed an integer, as 0.07 · 100 = 7.000000000000001
# does, without being rounded up to the next step.
_STEP_ROUNDING_TOLERANCE = 1e-15
# The number of distinct model structures that are cached. The points of a sweep mostly share one.
_STRUCTURE_CACHE_SIZE = 256


@dataclass(eq=False)
class Model:
    """The model at one point of a sweep. `build_model` in builder.py creates and validates it.

    A run consists of *stages*: intervals of α in which all scheduled values are constant.

    Attributes:
        values: The value of each parameter at α = 0. The names of the rule's parameters have the
            prefix `USER_PREFIX`. Use `parameters` to read a specific model parameter.
        schedules: The (α, value) pairs of each parameter that changes during the run.
        student: The type of the student's output.
        teacher: The activation of the teacher's units, or the source of the labels.
        activation: The activation of the student's units.
        rule: The learning rule.
        mixture: The distribution of the inputs.
        data: The examples of `--data`, if any.
        is_theory_only: Whether no simulation is requested, so that `--inputs` is irrelevant.
        has_n: False if only the theory is requested and `--n` is not specified. Values of α are
            then not rounded to steps.
    """

    values: ParameterValues
    schedules: dict[str, Schedule]
    student: StudentType
    teacher: Activation
    activation: Activation
    rule: Rule
    mixture: Mixture
    data: "PreparedData | None"
    is_theory_only: bool
    has_n: bool

    @cached_property
    def parameters(self) -> ModelParameters:
        """A typed view of `values`, which follows later changes to that dictionary."""
        return create_parameter_view(self.values)

    @cached_property
    def nondefault_parameters(self) -> list[str]:
        """The names of the parameters that are scheduled or differ from `BASELINE_VALUES`."""
        return [
            name
            for name, baseline in BASELINE_VALUES.items()
            if self.values[name] != baseline or name in self.schedules
        ]

    def get_identity(self) -> tuple[_SortedItems, _SortedItems]:
        """Return the non-default values and the schedules, in the form that `model_hash` covers."""
        rule_parameters = (USER_PREFIX + name for name in self.rule.parameter_defaults)
        names = (*self.nondefault_parameters, *rule_parameters)
        values = {name: self.values[name] for name in names}
        if self.data:  # only its content counts, not its path or the options for parsing it
            for name in TableOptions._fields:
                values.pop(name, None)
            values["data"] = self.data.content_hash
        return _sort_for_identity(values), _sort_for_identity(self.schedules)

    # Parts

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """The active parts, in alphabetical order."""
        return _get_active_parts(frozenset(self.nondefault_parameters))

    @cached_property
    def step(self) -> StepGraph:
        """The quantities of a learning step."""
        task_count = self.parameters.tasks
        return _get_step_graph(
            self.student, self.teacher, self.activation, self.rule, self.parts, task_count
        )

    @cached_property
    def evaluation_step(self) -> StepGraph:
        """The step without the rule, so that all rules share the kernels that compute errors."""
        part_names = self.step.get_contributing_parts("output", "label")
        parts = tuple(
            part for part in self.parts if part.is_always_active or part.name in part_names
        )
        return _get_step_graph(self.student, self.teacher, self.activation, None, parts)

    def has_only_effects(self, supported: Effect) -> bool:
        """Return whether all effects of the active parts are among `supported`."""
        return all(part.effects in supported for part in self.parts)

    def get_unsupported_parts(self, supported: Effect) -> list[str]:
        """Return the names of the active parts with an effect that is not among `supported`."""
        return [part.name for part in self.parts if part.effects not in supported]

    @cached_property
    def has_unmodified_units(self) -> bool:
        """Whether target and output are unweighted sums of activations, apart from weight noise."""
        return self.step.get_effects_on("target", "output") in Effect.TEACHER_FIELD_NOISE

    @cached_property
    def auxiliary_errors(self) -> dict[str, AuxiliaryError]:
        """The functions that the active parts registered with `add_auxiliary_error`, by name."""
        return {
            name: function
            for part in self.parts
            for name, function in part.auxiliary_errors.items()
        }

    @cached_property
    def derived_observables(self) -> dict[str, DerivedObservable]:
        """The observables that the active parts registered with `add_observable`, by name."""
        return {name: entry for part in self.parts for name, entry in part.observables.items()}

    def validate_teacher_unit_option(self, option: str, unit_count: int | None) -> None:
        """Raise `BadInput` unless the teacher supports `option`, which describes its units.

        Such an option requires a teacher with units, and excludes weight noise (`--omega` < 1).
        `unit_count` is the number of units that the option's value describes, or None if the value
        applies to any number.
        """
        if self.has_labelled_inputs:
            raise BadInput(
                f"teacher {self.teacher.name} gives labels and has no units; drop {option}"
            )
        teacher_units = self.parameters.teacher_units
        if unit_count not in (None, teacher_units):
            hint = "; choose a teacher such as erf" if self.teacher.name == "sign" else ""
            raise BadInput(
                f"{option} is for {unit_count} units, but the teacher has M = {teacher_units}{hint}"
            )
        min_omega = min(self.get_schedule_values("omega"))
        if min_omega < 1:
            raise BadInput(
                f"--omega {min_omega:g} cannot be combined with {option}; "
                "give --omega 1, and use --sigma"
            )

    # Architecture, inputs and initial conditions

    @property
    def axis_count(self) -> int:
        """The number F of orthonormal axes that span all teacher units and cluster centres."""
        return self.mixture.axis_count

    @property
    def has_labelled_inputs(self) -> bool:
        """Whether the targets are labels of clusters or data, not functions of teacher fields."""
        return self.teacher.name in ("cluster", "data")

    @property
    def has_multiple_units(self) -> bool:
        """Whether the student or the teacher has more than one unit."""
        return self.parameters.units > 1 or self.parameters.teacher_units > 1

    @property
    def teacher_field_count(self) -> int:
        """The number of teacher fields on which a target depends: M, or 0 for labelled inputs."""
        return 0 if self.has_labelled_inputs else self.parameters.teacher_units

    @property
    def has_single_unit(self) -> bool:
        """Whether a step involves one student field and at most one teacher field."""
        has_single_target = self.parameters.teacher_units == 1 or self.has_labelled_inputs
        return self.parameters.units == 1 and has_single_target

    @property
    def has_linear_target(self) -> bool:
        """Whether the target is the teacher's field itself, T = u."""
        # That includes a sign teacher without g, whose sign is applied later, by the label.
        is_implicit_sign = not (self.teacher.g or self.has_labelled_inputs)
        is_linear = self.teacher.name == "linear" or is_implicit_sign
        return is_linear and self.parameters.teacher_units == 1 and self.has_unmodified_units

    @cached_property
    def is_mirror_symmetric(self) -> bool:
        """Whether the two clusters of a mirror pair give the same updates, so that one suffices.

        That holds if learning depends on the signed quantities only through h = label · field.
        """
        step, signed_names = self.step, ("field", "label", "output")
        outputs = ("f", "learning_rate", *step.state_change_names)
        return (
            self.mixture.is_mirror_pair
            and self.student.name == "sign"
            and (self.has_linear_target or self.has_labelled_inputs)
            and self.has_only_effects(_MIRROR_SUPPORTED_EFFECTS)
            and not step.reads_any(*signed_names, outputs=outputs, stop_at=["h"])
        )

    @property
    def has_spectrum(self) -> bool:
        """Whether the variances of the inputs or the teacher's components follow a power law."""
        return bool(self.parameters.spectrum or self.parameters.teacher_spectrum)

    @property
    def stores_examples(self) -> bool:
        """Whether the examples come from a fixed training set or from a file."""
        return bool(self.parameters.training_set or self.parameters.data)

    @property
    def stored_example_count(self) -> int:
        """The number of stored training examples, which is 0 if each example is newly drawn."""
        if self.data:
            return len(self.data.train.x)
        return round((self.parameters.training_set or 0) * self.parameters.n)

    @property
    def is_deterministic(self) -> bool:
        """Whether no random number affects the initial weights, examples, labels or tie breaks."""
        has_fixed_examples = self.teacher.name == "data" and self.parameters.order == "fixed"
        return has_fixed_examples and not (
            self.initial_q
            or self.parameters.lam
            or self.parameters.sigma
            or self.step.reads_any("output_tie_bit", "argmax_index")
        )

    @property
    def initial_q(self) -> float:
        """The mean of Q over the student's units at α = 0."""
        if not self.parameters.start:
            return float(self.parameters.q0)
        gram = self.parameters.start["overlap_student"]
        return float(sum(row[k] for k, row in enumerate(gram)) / len(gram))

    @property
    def nonzero_init_reason(self) -> str | None:
        """The reason why the student cannot start from J = 0, or None if it can."""
        if self.rule.traits.q0:
            return f"rule {self.rule.name} never moves from J = 0"
        if not self.activation.learns_from_zero:
            return f"a {self.activation.name} unit never moves from J = 0"
        if self.parameters.normalize:
            return "--normalize has no meaning at J = 0"
        if self.student.name == "real" and self.parameters.units > 1:
            return "from J = 0 the units of a committee stay identical"
        return None

    def encode_labels(
        self, labels: Iterable[float | str], classes: Sequence[float | str]
    ) -> list[float]:
        """Return `labels` as the targets of this model's student.

        A real-valued student gets each label itself, and an argmax student its index in `classes`.
        A sign student gets −1 for the first class and +1 for the second.
        """
        if self.student.name == "real":
            return [*map(float, labels)]
        class_indices = {label: float(index) for index, label in enumerate(classes)}
        if self.student.name == "sign":
            return [2 * class_indices[label] - 1 for label in labels]
        return [class_indices[label] for label in labels]

    @cached_property
    def cluster_targets(self) -> list[float]:
        """The label of each cluster, encoded as a target if the teacher is `cluster`."""
        labels = [cluster.label for cluster in self.mixture.clusters]
        if self.teacher.name == "cluster":
            return self.encode_labels(labels, self.mixture.classes)
        return labels

    # Conversion between α and steps

    @property
    def alpha_per_step(self) -> float:
        """The increase batch/N of α in one step, or 0 if the model has no N."""
        return self.parameters.batch / self.parameters.n if self.has_n else 0.0

    @property
    def is_discrete(self) -> bool:
        """Whether the theory advances α in finite steps instead of continuously."""
        return any(part.is_discrete for part in self.parts)

    def count_examples_at(self, alpha: float) -> int:
        """Return the number of examples in the steps that are completed at `alpha`."""
        return count_examples_at(alpha, self.parameters.n, self.parameters.batch)

    def floor_to_step(self, alpha: float) -> float:
        """Return the α at the end of the last step that is completed at `alpha`."""
        return self.count_examples_at(alpha) / self.parameters.n if self.has_n else alpha

    def ceil_to_step(self, alpha: float, step_offset: int = 0) -> float:
        """Return the first α ≥ `alpha` at which a step begins, advanced by `step_offset` steps."""
        example_count = self._count_examples_before(alpha) + step_offset * self.parameters.batch
        return example_count / self.parameters.n if self.has_n else alpha

    def _count_examples_before(self, alpha: float) -> int:
        """Return the number of examples in all steps that begin before `alpha`."""
        n, batch = self.parameters.n, self.parameters.batch
        return batch * math.ceil(alpha * n / batch * (1 - _STEP_ROUNDING_TOLERANCE))

    # Schedules

    @cached_property
    def _derived_schedules(self) -> dict[str, Schedule]:
        """The parts' derived constants by name. A plain number becomes a one-stage schedule."""
        schedules = {}
        for part in self.parts:
            for name, derive_constant in part.derived_constants.items():
                constant = derive_constant(self)
                schedules[name] = constant if isinstance(constant, tuple) else ((0.0, constant),)
        return schedules

    @cached_property
    def stage_alphas(self) -> list[float]:
        """The α at which each stage begins, in increasing order from 0."""
        schedules = (self.schedules | self._derived_schedules).values()
        return sorted({0.0, *(alpha for schedule in schedules for alpha, _ in schedule)})

    def get_stage_indices(self, alphas: "Array") -> "Indices":
        """Return the index of the stage that contains each of `alphas`."""
        import numpy as np  # imported lazily, since validating options does not need it

        return np.searchsorted(self.stage_alphas, alphas, "right") - 1

    def get_stage_start_examples(self) -> list[int]:
        """Return the number of examples after which each stage begins."""
        return [*map(self._count_examples_before, self.stage_alphas)]

    def get_stage_transform(self, previous_stage: int, stage: int) -> "StateTransform | None":
        """Return the first transform that a part applies between two stages, or None."""
        for part in self.parts:
            for get_transform in part.stage_transforms:
                if transform := get_transform(self, previous_stage, stage):
                    return transform
        return None

    def get_numeric_value(self, name: str) -> float:
        """Return the value at α = 0 of a numeric parameter whose name is known only at run time."""
        return cast(float, self.values[name])

    def get_schedule_values(self, name: str) -> list[float]:
        """Return the values of a numeric parameter: those of its schedule, or its single value."""
        if name in self.schedules:
            return [value for _, value in self.schedules[name]]
        return [self.get_numeric_value(name)]

    def has_zero_rate_until(self, alpha: float) -> bool:
        """Return whether the learning rate is 0 at every α below `alpha`."""
        schedule = self.schedules.get("rate", [(0.0, self.parameters.rate)])
        return not any(rate for start_alpha, rate in schedule if start_alpha < alpha)

    def get_unscheduled_value(self, name: str) -> object:
        """Return the value of the parameter `name`, or None if it has a schedule."""
        return None if name in self.schedules else self.values[name]

    def get_stage_values(self, stage: int) -> ParameterValues:
        """Return the values of all parameters and derived constants in stage `stage`."""
        if stage == 0 and not self._derived_schedules:
            return self.values
        # This key sorts after each (α, value) pair whose α is at or before the start of the stage.
        search_key = self.stage_alphas[stage], math.inf
        return self.values | {
            name: schedule[bisect_right(schedule, search_key) - 1][1]
            for name, schedule in (self.schedules | self._derived_schedules).items()
        }

    def get_stage_value(self, name: str, stage: int) -> float:
        """Return the value of a numeric parameter or derived constant in stage `stage`."""
        return cast(float, self.get_stage_values(stage)[name])

    def compute_constants(self, stage: int = 0) -> dict[str, float]:
        """Return the quantities that depend only on parameters, in schedule stage `stage`."""
        names = self.step.constant_names
        evaluate = self.step.build_python_evaluator(*names)
        return dict(zip(names, evaluate(self.get_stage_values(stage)), strict=True))


def create_parameter_view(values: ParameterValues) -> ModelParameters:
    """Return an object whose typed attributes read and write the items of `values`."""
    parameters = ModelParameters()
    parameters.__dict__ = values
    return parameters


def count_examples_at(alpha: float, n: int, batch: int) -> int:
    """Return the number of examples in the batches that the first round(α·N) examples complete."""
    return round(alpha * n) // batch * batch


def _sort_for_identity(values: Mapping[str, object]) -> _SortedItems:
    """Return the sorted items of `values`, with `USER_PREFIX` spelt `own_` as in stored hashes."""
    return sorted(
        (re.sub(f"^{USER_PREFIX}", "own_", name), value) for name, value in values.items()
    )


@lru_cache(_STRUCTURE_CACHE_SIZE)
def _get_active_parts(nondefault_names: frozenset[str]) -> tuple[Part, ...]:
    """Return the parts that are active if the parameters `nondefault_names` are not at default."""
    directly_active_parts = [
        part
        for part in PARTS
        if part.is_always_active
        or any(parameter.name in nondefault_names for parameter in part.parameters)
    ]
    required_names = {name for part in directly_active_parts for name in part.required_parts}
    return tuple(
        part for part in PARTS if part in directly_active_parts or part.name in required_names
    )


@lru_cache(_STRUCTURE_CACHE_SIZE)
def _get_step_graph(
    student: StudentType,
    teacher: Activation,
    activation: Activation,
    rule: Rule | None,
    parts: tuple[Part, ...],
    task_count: int = 1,
) -> StepGraph:
    """Return the cached graph of a step, whose parts are validated if it has a rule."""
    step = StepGraph(student, teacher, activation, rule, parts, task_count)
    if rule:
        validate_parts(step)
    return step
