"""The record on which step.py works, and its interfaces to an engine and to the model."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, ClassVar, NamedTuple, Protocol, TypeVar

from ..jit.composition import FloatSequence, compose_with_named_outputs
from ..jit.primitives import multiply_add
from ..jit.records import Row, ScratchRow
from ..kernels.lanes import KernelShape
from ..model.step import StepGraph, Supplier
from . import noise
from .state import EngineArguments, StudentGroup, StudentState

# Two fields are tied if they differ by less than the sum of these fractions of the student's norm
# and of its last update. Such a difference may be a rounding error.
NORM_TIE_TOLERANCE = 1e-12
UPDATE_TIE_TOLERANCE = 1e-9

_ArgumentsT = TypeVar("_ArgumentsT", bound=EngineArguments, contravariant=True)
_StateT = TypeVar("_StateT", bound="StepState", contravariant=True)


class VectorAlgebra(Protocol[_ArgumentsT, _StateT]):
    """The operations of a general engine on students' vectors, independent of the learning rule.

    The modules overlaps/algebra.py, weights/algebra.py and gpu/algebra.py implement this protocol.
    A method acts on all students of a group unless it takes a lane, and writes to rows of `state`.

    Args:
        args: The kernel's arguments, which hold any arrays that are not in the record.
        state: The group's record, with one lane for each student.
        group: The position and size of the group, and the input dimension N.
    """

    def draw_example(
        self, args: _ArgumentsT, state: _StateT, group: StudentGroup, example_index: int, /
    ) -> None:
        """Draw or load each student's input ξ, with its `example_label` and the step's noise.

        Args:
            example_index: The number of examples that each student has seen before this one.
        """

    def compute_fields(self, args: _ArgumentsT, state: _StateT, group: StudentGroup, /) -> None:
        """Fill `axis_field`, `field` and, under weight noise, `off_teacher_length` for this ξ."""

    def measure_norms(self, args: _ArgumentsT, state: _StateT, group: StudentGroup, /) -> None:
        """Fill `q` and, if the step reads them, `norm_gap`, `overlap` and `orthogonal_norm2`."""

    def add_to_batch(self, args: _ArgumentsT, state: _StateT, group: StudentGroup, /) -> None:
        """Add ξ times the `update_coefficient` of each unit's J to that unit's batch sum."""

    def update_vectors(self, args: _ArgumentsT, state: _StateT, group: StudentGroup, /) -> None:
        """Add `update_coefficient` · ξ to each V/√N, and `mixing` times its unit's vectors to V.

        At the end of a batch, the unit's batch sum replaces ξ and is then reset to 0.
        """

    def rescale_weights(self, args: _ArgumentsT, state: _StateT, group: StudentGroup, /) -> None:
        """Multiply each unit's J by its factor in `state.rescaling`."""

    def rotate_teacher(self, args: _ArgumentsT, state: _StateT, group: StudentGroup, /) -> None:
        """Replace B by `drift_cosine` · B + `drift_sine` · v, for a random v orthogonal to B."""

    def measure_overlaps(self, args: _ArgumentsT, state: _StateT, group: StudentGroup, /) -> None:
        """Fill `axis_components` and `residual_factor`, which the driver records."""

    def scale_vectors(
        self, args: _ArgumentsT, state: _StateT, group: StudentGroup, i: int, factor: float, /
    ) -> None:
        """Multiply all vectors of one student by a factor.

        Args:
            i: The student's lane.
            factor: The factor for J. `get_vector_factor` derives that of each vector from it.
        """


class LearningOutputs(NamedTuple):
    """What one example does to one unit. Updates and changes are still to be divided by N."""

    # For each of the unit's vectors V, the coefficient of ξ that is added to V/√N.
    vector_updates: FloatSequence
    # The change of the bias, followed by that of each state variable.
    scalar_changes: FloatSequence
    # The rate, per unit of α, at which each vector is added to each: a row-major matrix
    # [destination, source]. It is empty unless `StepFeatures.has_mixing` is true.
    mixing_rates: FloatSequence
    # γδ, the learning rate times the rule's value.
    update: float


class StepQuantities(NamedTuple):
    """The model's quantities as functions of (state, unit, lane, …), and which the step needs."""

    # A teacher unit's contribution to the target: g(u) times any second-layer weight.
    response: Callable[["StepState", int, int], FloatSequence]
    # g(y) of a student unit.
    activity: Callable[["StepState", int, int], FloatSequence]
    # exp(y − max_field) of a student unit.
    boltzmann: Callable[["StepState", int, int], FloatSequence]
    # Evaluates the label (model/students), the rule (model/rules) and the learning rate, given α.
    learning: Callable[["StepState", int, int, float], LearningOutputs]
    # The factor on J that ends a step, given α and the Q after the update.
    rescaling: Callable[["StepState", int, int, float, float], FloatSequence]

    sums_target: bool  # the target is a sum over teacher units, and does not come with the input
    sums_output: bool  # the rule reads the sum of the student's activities
    compares_fields: bool  # the student's output is the class of its largest field
    sums_partition: bool  # the rule reads the softmax denominator
    selects_argmax: bool  # the rule reads which unit has the largest field


class StepState(StudentState):
    """The rows through which the algebra and the quantities exchange values within a step."""

    algebra: ClassVar["VectorAlgebra[EngineArguments, StepState]"]
    quantities: ClassVar[StepQuantities]

    # The component of ξ along each of the teacher's axes.
    axis_field: Annotated[ScratchRow, "teacher_unit_count"]
    # The units' fields y_k with their biases, followed by V·ξ/√N of each auxiliary vector V.
    field: Annotated[ScratchRow, "vector_count"]
    overlap: ScratchRow  # J·B/N of a single unit
    orthogonal_norm2: ScratchRow  # Q − overlap², computed without cancellation
    norm: Row  # √Q of the first unit at the latest multiple of CHECK_INTERVAL_STEPS

    target: ScratchRow
    output: ScratchRow
    max_field: ScratchRow  # the largest y_k
    partition: ScratchRow  # Σ exp(y_k − max_field)
    tie_count: ScratchRow  # the number of units whose field equals max_field
    argmax_index: ScratchRow  # the index of the unit that an argmax student outputs

    # The multiple of ξ that the step adds to each V/√N.
    update_coefficient: Annotated[ScratchRow, "vector_count"]
    # The multiples of a unit's vectors that the step adds to each: [destination, source, unit].
    mixing: Annotated[ScratchRow, "vectors_per_unit", "vectors_per_unit", "unit_count"]
    # The factor on each unit's J that ends the step.
    rescaling: Annotated[ScratchRow, "unit_count"]
    # The changes of each unit's bias and state variables, summed over the current batch.
    batch_changes: Annotated[Row, "scalar_count", "batched_unit_count"]


def get_tie_tolerance(state: StepState, i: int) -> float:
    """Return the difference below which two fields in lane `i` count as equal."""
    return NORM_TIE_TOLERANCE * state.norm[i] + UPDATE_TIE_TOLERANCE * state.last_update_size[i]


def compose_quantities(step: StepGraph, shape: KernelShape) -> StepQuantities:
    """Compose the quantities of `step` into functions that read their inputs from a `StepState`.

    `StepQuantities` documents the result. If `shape` has labelled inputs or stored examples, the
    target comes with the input instead of being summed over the teacher's units.
    """
    is_real = step.student.name == "real"
    is_argmax = step.student.name == "argmax"
    sums_target = not (shape.is_labelled or shape.stores_examples)

    def compose_term(name: str, is_needed: bool) -> Callable[..., FloatSequence]:
        """Compose one unit's term of a sum over units, or an empty function if it is not needed."""
        return step.compose_function([name] if is_needed else [], (), unit_suppliers)

    unit_suppliers = _build_unit_suppliers(step, shape)
    # The rule is evaluated after the sums over the units, so it reads those from the record.
    rule_suppliers = dict(unit_suppliers)
    if sums_target:
        rule_suppliers["response"] = lambda state, _k, i: state.target[i]
    if is_real:
        rule_suppliers["output"] = lambda state, _k, i: state.output[i]
    learning = compose_with_named_outputs(
        lambda names: step.compose_function(names, ["alpha"], rule_suppliers),
        LearningOutputs,
        vector_updates=step.update_names,
        scalar_changes=("bias_change", *step.state_change_names),
        mixing_rates=step.mixing_names if any(map(step.has_name, step.mixing_names)) else (),
        update="update",
    )
    return StepQuantities(
        response=compose_term("response", sums_target),
        activity=compose_term("activity", is_real),
        boltzmann=compose_term("boltzmann", is_argmax),
        learning=learning,
        rescaling=step.compose_function(["rescaling"], ["alpha", "q_after_update"], rule_suppliers),
        sums_target=sums_target,
        sums_output=is_real and step.reads_any("output"),
        compares_fields=is_argmax,
        sums_partition=step.reads_any("partition"),
        selects_argmax=step.reads_any("argmax_index"),
    )


def _build_unit_suppliers(step: StepGraph, shape: KernelShape) -> dict[str, Supplier]:
    """Return, by quantity name, the functions that read a unit's inputs from a `StepState`.

    Each takes the state, the unit `k` and the lane `i`, which selects one student. `StepState`
    documents the rows that they read.
    """
    suppliers: dict[str, Supplier] = {
        **noise.build_suppliers(step, shape),
        "teacher_field": _compute_teacher_field,
        "field": lambda state, k, i: state.field[k, i],
        "weights_field": lambda state, k, i: state.field[k, i] - state.bias[k, i],
        "q": lambda state, k, i: state.q[k, i],
        "norm_gap": lambda state, k, i: state.norm_gap[k, i],
        "overlap": lambda state, _k, i: state.overlap[i],
        "orthogonal_norm2": lambda state, _k, i: state.orthogonal_norm2[i],
        "unit": lambda _state, k, _i: k * 1.0,
        "argmax_index": lambda state, _k, i: state.argmax_index[i],
        "max_field": lambda state, _k, i: state.max_field[i],
        "partition": lambda state, _k, i: state.partition[i],
    }
    for v, name in enumerate(step.vector_names[1:], 1):
        suppliers[f"{name}_field"] = partial(_get_auxiliary_field, v)
    return suppliers


def _compute_teacher_field(state: StepState, m: int, i: int) -> float:
    """Return the field u_m of teacher unit `m` in lane `i`, from the input's axis components.

    Unit `m` lies along axis `m`, unless the teacher's units are correlated.
    """
    field = 0.0 if state.shape.correlated_unit_count else state.axis_field[m, i]
    for f in range(state.shape.correlated_unit_count):
        field = multiply_add(state.teacher_direction[m, f, i], state.axis_field[f, i], field)
    return field


def _get_auxiliary_field(v: int, state: StepState, k: int, i: int) -> float:
    """Return the field of vector number `v` of unit `k` in lane `i`."""
    return state.field[v * state.shape.unit_count + k, i]
