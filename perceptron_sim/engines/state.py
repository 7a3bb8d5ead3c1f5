"""What the kernels of all engines share: their arguments, a group's record, and its routines."""

from collections.abc import Callable
from itertools import combinations
from typing import Annotated, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from numpy import float64, int64

from ..jit.records import (
    SCRATCH,
    UNSAVED,
    Array1,
    Array2,
    Array3,
    Array4,
    KernelArguments,
    Row,
    ScratchRow,
    WordRow,
)
from ..kernels.lanes import LaneRecord
from ..model.step import StepGraph

# The arrays of `EngineArguments` into which a kernel records, in the order of `OrderParameters`.
RECORDED_ARRAY_NAMES = ("axis_components", "residual_factor", "bias", "state", "exponent")
CHECK_INTERVAL_STEPS = 32  # examples between two divergence checks
GENERATOR_WORD_COUNT = 4  # 64-bit words in the state of an SFC64 generator

# The indices of a step's random words in `StudentState.noise_words`.
FLIP_WORD = 0  # label flips; its other bits serve the χ² acceptance test and the teacher's ties
OMEGA_WORD = 1  # weight noise
DRIFT_WORD = 2  # the direction in which the teacher drifts
SIGMA_WORD = 3  # target noise
CLUSTER_WORD = 4  # the example's cluster
TIE_WORD = 5  # ties in the student's output
NOISE_WORD_COUNT = 6

# A scale-free student is rescaled when Q leaves this range, so that √Q is well within float32's.
_SCALE_FREE_Q_RANGE = (1e-40, 1e40)


class StudentGroup(NamedTuple):
    """The students of one record: lane i holds student `first_index` + i of the block."""

    first_index: int
    student_count: int
    # `student_count` rounded up to full SIMD registers. Padding lanes repeat the last student.
    lane_count: int
    n: int  # the input dimension N


class StepFeatures(NamedTuple):
    """The properties of a model's step. A specialised kernel omits the code of unused features.

    A unit's first `updated_vector_count` vectors are *active*: they receive J's update. The others
    are *passive*.
    """

    has_weight_noise: bool
    has_target_noise: bool
    has_drift: bool
    learns_bias: bool
    uses_batches: bool
    updated_vector_count: int
    field_count: int  # the step reads the fields of this many of a unit's first vectors
    has_upward_mixing: bool  # a vector is added to an earlier one, as the velocity is to J
    has_mixing: bool  # multiples of a unit's vectors are added to its vectors, as in weight decay
    has_rescaling: bool  # J is rescaled after the update, as by --normalize
    breaks_ties: bool  # the step reads the student's discrete output, which may be a tie
    reads_norm: bool  # the norms must be measured in every step
    reads_angle: bool  # the step reads the overlap with the teacher
    reads_norm_gap: bool  # the step reads 1 − Q, and a recurrence can keep that up to date
    is_scale_free: bool
    active_state_mask: int  # bit j is set if state variable j scales with the active vectors
    passive_state_mask: int  # bit j is set if state variable j scales with the passive vectors
    # A student whose Q leaves this range has failed or, if it is scale-free, is rescaled.
    min_q: float
    max_q: float


def get_step_features(step: StepGraph) -> StepFeatures:
    """Derive the features of `step` from the quantities that it defines and reads."""
    assert step.rule
    min_q, max_q = _SCALE_FREE_Q_RANGE if step.is_scale_free else step.student.q_range
    reads_gap = step.reads_any("norm_gap", outputs=(*step.learning_quantities, "window_low"))
    has_gap_recurrence = not (
        step.has_name("rescaling") or step.has_name("batch") or step.auxiliary_vectors
    )
    must_measure_gap = reads_gap and not has_gap_recurrence
    upward_mixing_names = (
        f"{destination}_from_{source}" for destination, source in combinations(step.vector_names, 2)
    )
    return StepFeatures(
        has_weight_noise=step.has_name("omega"),
        has_target_noise=step.has_name("sigma"),
        has_drift=step.has_name("drift"),
        learns_bias=step.has_name("bias_rate"),
        uses_batches=step.has_name("batch"),
        updated_vector_count=step.active_vector_count,
        field_count=len(step.vector_names) if step.reads_auxiliary_fields else 1,
        has_upward_mixing=any(map(step.has_name, upward_mixing_names)),
        has_mixing=any(map(step.has_name, step.mixing_names)),
        has_rescaling=step.has_name("rescaling"),
        breaks_ties=step.reads_any("output_tie_bit", "argmax_index"),
        reads_norm=step.reads_any("q", "overlap", "orthogonal_norm2") or must_measure_gap,
        reads_angle=step.reads_any("overlap", "orthogonal_norm2"),
        reads_norm_gap=reads_gap and has_gap_recurrence,
        is_scale_free=step.is_scale_free,
        active_state_mask=_get_state_mask(step, "active"),
        passive_state_mask=_get_state_mask(step, "passive"),
        min_q=min_q,
        max_q=max_q,
    )


def _get_state_mask(step: StepGraph, scaling_group: str) -> int:
    """Return a bit mask of the state variables that scale with the vectors of `scaling_group`."""
    state_groups = step.scalar_scaling_groups[1:]  # Scalar 0 is the bias.
    return sum(1 << j for j, group in enumerate(state_groups) if group == scaling_group)


class EngineArguments(KernelArguments):
    """The arguments of a kernel call that advances a block of students from `start` to `stop`.

    Times are numbers of examples. Each engine's subclass adds `groups`, the array of its records.
    """

    student_count: int
    group_size: int  # students per record
    n: int  # the input dimension N
    batch_size: int  # examples per step
    start: int
    stop: int
    stage_start: int  # the time at which the current stage of the schedule began
    record_steps: Annotated[Array1[int64], UNSAVED]  # the times at which students are recorded
    next_record_index: int  # the index of the first of `record_steps` that is not before `start`

    # The recorded `OrderParameters`, each with the trailing dimensions [α, student].
    axis_components: Array4[float64]
    residual_factor: Array4[float64]
    bias: Array3[float64]
    state: Array4[float64]
    exponent: Array2[float64]


class StudentState(LaneRecord):
    """The rows that every engine has. Overlaps and norms are as of their latest measurement."""

    features: ClassVar[StepFeatures]
    routines: ClassVar["GroupRoutines[EngineArguments, StudentState]"]

    # Vector w is √N · 2^exponent · (axis_components[w], residual_factor[w]). `residual_factor` is
    # lower triangular, in an orthonormal basis of the vectors' parts orthogonal to the axes.
    axis_components: Annotated[Row, "vector_count", "axis_count"]
    residual_factor: Annotated[Row, "vector_count", "vector_count"]
    exponent: Row
    bias: Annotated[Row, "unit_count"]
    q: Annotated[Row, "unit_count"]
    norm_gap: Annotated[Row, "unit_count"]  # 1 − Q, stored separately to avoid cancellation
    last_update_size: Row  # the latest nonzero |γδ|/N, which enters the tie tolerance

    flagged: ScratchRow  # 1 in the lanes that need further processing, and else 0
    passive_factor: ScratchRow  # the factor that `scale_vectors` applies to the passive vectors
    failure_step: Row  # the number of examples after which a failure was detected, or 0
    failure_q: Row  # Q at that time

    generator: Annotated[WordRow, GENERATOR_WORD_COUNT]
    noise_words: Annotated[WordRow, SCRATCH, NOISE_WORD_COUNT]
    # A coordinate of a random unit vector orthogonal to B, for weight noise or drift.
    sphere_coordinate: ScratchRow
    target_noise_normal: ScratchRow  # the standard normal z of the target noise σz
    off_teacher_length: ScratchRow  # the length of the input's part that is orthogonal to B
    example_label: ScratchRow  # the noisy label of a stored example, or else its cluster's label


J = TypeVar("J", bound=EngineArguments)  # the type of an engine's kernel arguments
S = TypeVar("S", bound=StudentState)  # the type of an engine's record
_ArgumentsT = TypeVar("_ArgumentsT", bound=EngineArguments, contravariant=True)
_StateT = TypeVar("_StateT", bound=StudentState, contravariant=True)


class GroupRoutines(Protocol[_ArgumentsT, _StateT]):
    """The compiled functions of an engine that driver.py calls as `state.routines`.

    An engine supplies them as an `EngineRoutines`. All take the same first three arguments.

    Args:
        args: The kernel's arguments, which hold any arrays that are not in the record.
        state: The group's record, with one lane for each student.
        group: The position and size of the group, and the input dimension N.
    """

    def advance_group(
        self, args: _ArgumentsT, state: _StateT, group: StudentGroup, start: int, stop: int, /
    ) -> None:
        """Train the group on a range of examples, with divergence checks.

        This is `driver.train_with_checks`, unless the engine skips examples.

        Args:
            start: The index of the first example.
            stop: The index after the last example. The range lies in one stage of the schedule.
        """

    def train_group(
        self, args: _ArgumentsT, state: _StateT, group: StudentGroup, start: int, stop: int, /
    ) -> None:
        """Train the group on at most `CHECK_INTERVAL_STEPS` examples, without divergence checks.

        Args:
            start: The index of the first example, which may lie within a mini-batch.
            stop: The index after the last example. Results must not depend on how a run is split.
        """

    def measure_norms(self, args: _ArgumentsT, state: _StateT, group: StudentGroup, /) -> None:
        """Fill `state.q` for all units of the group's students."""

    def measure_overlaps(self, args: _ArgumentsT, state: _StateT, group: StudentGroup, /) -> None:
        """Fill `state.axis_components` and `state.residual_factor`, which the driver records."""

    def scale_vectors(
        self, args: _ArgumentsT, state: _StateT, group: StudentGroup, i: int, factor: float, /
    ) -> None:
        """Multiply all vectors of one student by a factor.

        Args:
            i: The student's lane.
            factor: The factor for J: a power of two, or NaN for a student that has failed.
                `get_vector_factor` derives that of each vector from it.
        """


class EngineRoutines(NamedTuple, Generic[J, S]):
    """An implementation of `GroupRoutines` by plain functions, which that protocol documents."""

    advance_group: Callable[[J, S, StudentGroup, int, int], None]
    train_group: Callable[[J, S, StudentGroup, int, int], None]
    measure_norms: Callable[[J, S, StudentGroup], None]
    measure_overlaps: Callable[[J, S, StudentGroup], None]
    scale_vectors: Callable[[J, S, StudentGroup, int, float], None]


def get_vector_factor(state: StudentState, w: int, i: int, factor: float) -> float:
    """Return the factor for vector `w` of lane `i` when its J is multiplied by `factor`.

    It is `factor` itself, except for the passive vectors of a scale-free student.
    """
    first_passive_index = state.features.updated_vector_count * state.shape.unit_count
    is_passive = first_passive_index <= w < state.shape.vector_count
    return state.passive_factor[i] if state.features.is_scale_free and is_passive else factor
