"""The Python side of every engine: a block of students, its memory, and the kernel that runs it.

Times named `…_step` or `…_steps` are numbers of examples, also when a mini-batch has several.
"""

import copy
import math
import time
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..arrays import Array, Indices, ScalarType
from ..jit.kernel import load_kernel
from ..jit.records import (
    Kernel,
    KernelProgram,
    copy_arguments,
    get_persistent_dtype,
    iter_argument_arrays,
)
from ..kernels.lanes import KernelShape, LaneGroups
from ..kernels.randomness import seed_generators
from ..kernels.user_functions import explain_fault
from ..metrics import gaussian
from ..model.model import Model
from ..model.order_parameters import OrderParameters, build_initial_states, compute_overlaps
from ..model.parts import PARTS
from ..model.state_transform import StateTransform, compute_auxiliary_errors
from ..model.step import StepGraph
from . import driver
from .failures import describe_norm_failure, describe_zero_weights
from .state import RECORDED_ARRAY_NAMES, EngineArguments, StudentState, get_step_features

_ERROR_OBSERVABLES = {"eps_g", "eps_p", "eps_t"}.union(*(part.auxiliary_errors for part in PARTS))
# The word of a student's first seeded generator that also seeds its error estimators.
_ESTIMATOR_KEY_WORD = 3

# These select code that only a GPU has, and the types of its arrays, so numba must know them.
THREAD_SHAPE_NAMES = ("shape.thread_group_size", "shape.thread_slice_size")

# Approximate costs of one student, for planning a run.
_BASE_STUDENT_BYTES = 3000
_BYTES_PER_OVERLAP = 64
_BYTES_PER_CLUSTER_COMPONENT = 16
_RECORD_NANOSECONDS_PER_UNIT_PAIR = 50.0

_ArgumentsT = TypeVar("_ArgumentsT", bound=EngineArguments, covariant=True)
_StateT = TypeVar("_StateT", bound=StudentState, covariant=True)

StudentFailure = tuple[int, int, str]  # the failure step, the student's index and the message


class BlockSpec(NamedTuple):
    """The students of a block, which one engine instance simulates.

    Position j of the block is student `student_indices[j]` of the model `models[model_indices[j]]`.
    """

    models: Sequence[Model]
    model_indices: Indices
    student_indices: Indices  # with the seed, these determine the students' random numbers
    record_steps: NDArray[np.int64]  # the ascending example counts at which students are recorded
    seed: int
    group_size: int  # students that share a record and step together
    allows_skipping: bool = True


class StudentCosts(NamedTuple):
    """Approximate costs of one student. Times are machine-independent, so that all shards agree."""

    update_nanoseconds: float  # per example
    record_nanoseconds: float  # for the errors at one α
    memory_bytes: int  # excluding the recorded curves
    group_size: int  # the most efficient number of students per record
    min_block_size: int = 8  # the minimum students per block, even beyond the memory budget
    overhead_nanoseconds: float = 0.0  # Python overhead per block and recorded α
    # Beyond this many examples, skipping makes the number of updates grow only logarithmically.
    dense_step_count: float = math.inf


def estimate_base_costs(model: Model, update_nanoseconds: float, group_size: int) -> StudentCosts:
    """Return the costs of a student of `model` that needs no memory beyond its lane of a record."""
    unit_count, axis_count = model.parameters.units, model.axis_count
    vector_count = unit_count * len(model.step.vector_names)
    memory_bytes = (
        _BASE_STUDENT_BYTES
        + _BYTES_PER_OVERLAP * vector_count * (vector_count + axis_count)
        + _BYTES_PER_CLUSTER_COMPONENT * axis_count * len(model.mixture.clusters)
    )
    record_nanoseconds = _RECORD_NANOSECONDS_PER_UNIT_PAIR * unit_count**2
    return StudentCosts(update_nanoseconds, record_nanoseconds, memory_bytes, group_size)


class StudentBlock(Protocol):
    """A block of students as a run uses it. `Engine` and `PassageMonitor` implement it."""

    block_spec: BlockSpec
    model: Model  # the block's first model, which shares its kernel and N with all the others
    example_index: int  # the number of examples that each student has seen

    @property
    def is_finished(self) -> bool:
        """Whether the students have reached the last of `block_spec.record_steps`."""
        return bool(self.example_index == self.block_spec.record_steps[-1])

    @property
    @abstractmethod
    def kernel_start_time(self) -> float:
        """The `time.monotonic()` at which the running kernel call began, or infinity if idle."""

    @abstractmethod
    def estimate_costs(self, model: Model) -> StudentCosts:
        """Return the approximate time and memory that one student of `model` needs."""

    @abstractmethod
    def advance_students(self, step_count: int) -> None:
        """Train on at most `step_count` examples, and record the students at each record step.

        It may stop earlier, so read `example_index` afterwards. The results do not depend on how a
        run is divided into calls.
        """

    @abstractmethod
    def record_current_step(self) -> None:
        """Record the students without training, if `example_index` is a record step."""

    @abstractmethod
    def compute_curves(self, uses_matrices: bool) -> dict[str, Array]:
        """Return each observable of a finished block by name, as an array [student, α, …].

        Args:
            uses_matrices: Whether overlaps are reported as matrices over units, not as scalars.
        """

    @abstractmethod
    def get_weights(self) -> dict[str, Array]:
        """Return "teacher" and "weights" as [student, unit, component], from explicit vectors."""

    @abstractmethod
    def get_failures(self) -> dict[int, StudentFailure]:
        """Return the earliest failure of each model, keyed by its index in `block_spec.models`."""

    @abstractmethod
    def get_checkpoint_arrays(self) -> dict[str, NDArray[np.generic]]:
        """Return, by name, the arrays that `restore_checkpoint` needs to continue the block."""

    @abstractmethod
    def restore_checkpoint(
        self, example_index: int, read_array: Callable[[str], NDArray[np.generic]]
    ) -> None:
        """Restore a newly created block from a checkpoint.

        Args:
            example_index: The block's `example_index` when the checkpoint was written.
            read_array: Returns by name what `get_checkpoint_arrays` returned at that time.
        """


class Engine(StudentBlock, Generic[_ArgumentsT, _StateT]):
    """A block of students that a compiled kernel trains.

    A subclass sets the class attributes and implements the abstract methods. One that has explicit
    vectors also overrides `rotate_axes` and `get_weights`.
    """

    title: ClassVar[str]  # the engine's name in log messages
    arguments_type: type[_ArgumentsT]  # the class of the kernel's arguments
    state_type: type[_StateT]  # the class of a group's record
    generator_count: ClassVar[int] = 1  # random generators per student

    # The interface for subclasses

    @staticmethod
    def supports_model(model: Model) -> bool:
        """Return whether the engine can run `model`. Only tuned engines override this."""
        return True

    @staticmethod
    @abstractmethod
    def get_kernel_shape(model: Model, allows_skipping: bool, /) -> KernelShape:
        """Return the sizes and flags for which the kernel of a model is compiled.

        Args:
            model: The model to simulate.
            allows_skipping: Whether the kernel may skip examples that cause no update.
        """

    @staticmethod
    @abstractmethod
    def build_constants(step: StepGraph, shape: KernelShape) -> dict[str, object]:
        """Return the ClassVars of `state_type` by name, except `shape` and `features`.

        They include "routines", an `EngineRoutines`.

        Args:
            step: The model's quantities, from which the kernel's functions are composed.
            shape: The kernel's sizes and flags.
        """

    @classmethod
    @abstractmethod
    def estimate_costs(cls, model: Model) -> StudentCosts:
        """Return the approximate time and memory that one student of `model` needs."""

    @abstractmethod
    def initialize_students(self, generators: NDArray[np.uint64]) -> None:
        """Set the students' vectors at α = 0, and any rows and arguments that the subclass adds.

        Args:
            generators: The seeded SFC64 states, as [student, word, generator]. Generator 0 has
                already been copied into the records.
        """

    # Setup

    @classmethod
    def get_compatibility_key(cls, model: Model) -> Hashable:
        """Return a key that is equal for models whose students can share a block."""
        return (
            model.step,
            cls.get_kernel_shape(model, True),
            model.parameters.n,
            model.parameters.batch,
            *model.get_stage_start_examples(),
        )

    @classmethod
    def compile_kernel(cls, model: Model, allows_skipping: bool) -> Kernel:
        """Compile the training kernel for `model`, or load it from the cache."""
        shape = cls.get_kernel_shape(model, allows_skipping)
        return load_kernel(cls.title, _build_program, cls, model.step, shape, low_precision=True)

    @classmethod
    def compile_helpers(cls, model: Model) -> None:
        """Load any auxiliary kernels for `model` in advance, so that they do not stall a run."""

    @classmethod
    def verify_kernel(cls, model: Model, allows_skipping: bool) -> None:
        """Raise PsimError if the kernel fails its self-test. Only GPU engines have such a test."""

    def __init__(self, block_spec: BlockSpec) -> None:
        """Load the kernel, allocate the records, and initialise the students of `block_spec`."""
        self.block_spec = block_spec
        self.model = model = block_spec.models[0]
        self.example_index = 0
        self.shape = self.get_kernel_shape(model, block_spec.allows_skipping)
        self.kernel = self.compile_kernel(model, block_spec.allows_skipping)
        self._kernel_start_time = math.inf
        self._stage_start_steps = model.get_stage_start_examples()

        self._lane_positions = _assign_lanes(block_spec, self.shape.lane_count)
        lane_model_indices = block_spec.model_indices[self._lane_positions]
        self.groups = LaneGroups(
            self.state_type, model.step, self.shape, block_spec.models, lane_model_indices
        )
        self.rows = self.groups.all_records  # Each attribute is an array [group, …, lane].
        self.args = self.arguments_type(
            groups=self.groups,
            student_count=len(block_spec.student_indices),
            group_size=block_spec.group_size,
            n=model.parameters.n,
            batch_size=model.parameters.batch,
        )
        self.allocate_outputs()
        self._initialize_records()

    def _initialize_records(self) -> None:
        """Seed the generators, and set all rows of the records to their values at α = 0."""
        spec = self.block_spec
        generators = seed_generators(spec.seed, spec.student_indices, self.generator_count)
        self.set_row(self.rows.generator, generators[:, :, 0])
        self.estimator_keys = generators[:, _ESTIMATOR_KEY_WORD, 0].copy()
        self.groups.fill_row(self.rows.norm_gap, [[1 - model.initial_q] for model in spec.models])
        if self.model.step.states:
            initial_states = [build_initial_states(model) for model in spec.models]
            self.groups.fill_row(self.rows.state, initial_states)
        self.initialize_students(generators)

    def allocate_outputs(self, with_errors: bool = True) -> None:
        """Allocate the arrays into which the kernel records at `block_spec.record_steps`.

        Args:
            with_errors: Whether errors will be requested. It matters only to subclasses that must
                compute them from explicit vectors during the run.
        """
        args, shape = self.args, self.shape
        args.record_steps = self.block_spec.record_steps
        curve_shape = (len(args.record_steps), len(self.block_spec.student_indices))
        args.axis_components = np.zeros((shape.vector_count, shape.axis_count, *curve_shape))
        args.residual_factor = np.zeros((shape.vector_count, shape.vector_count, *curve_shape))
        args.bias = np.zeros((shape.unit_count, *curve_shape))
        args.state = np.zeros((shape.state_count, shape.unit_count, *curve_shape))
        args.exponent = np.zeros(curve_shape)

    def clone_with_record_steps(self, record_steps: NDArray[np.int64], with_errors: bool) -> Self:
        """Return an engine that shares this one's students, but records them at `record_steps`.

        Advancing the clone trains the shared students, but does not change this engine's
        `example_index` or its recorded arrays. `with_errors` is passed to `allocate_outputs`.
        """
        clone = copy.copy(self)
        clone.block_spec = self.block_spec._replace(record_steps=record_steps)
        clone.args = copy_arguments(self.args)
        clone.allocate_outputs(with_errors)
        return clone

    def select_students(self, positions: Indices) -> Self:
        """Return a new engine with a copy of the current students at `positions` of this block."""
        spec = self.block_spec
        used_models, model_indices = np.unique(spec.model_indices[positions], return_inverse=True)
        subset_spec = spec._replace(
            models=[spec.models[index] for index in used_models.tolist()],
            model_indices=model_indices,
            student_indices=spec.student_indices[positions],
            group_size=min(spec.group_size, len(positions)),
        )
        subset = type(self)(subset_spec)
        source_arrays = self.get_checkpoint_arrays()
        subset.example_index = self.example_index
        for name, array in subset.get_checkpoint_arrays().items():
            if name != "groups":
                student_axis = -1 if name in RECORDED_ARRAY_NAMES else 0
                array[...] = source_arrays[name].take(positions, student_axis)
        # The records are copied row by row, because the students change their groups and lanes.
        for name in get_persistent_dtype(self.state_type, self.shape).names or ():
            values = self.get_row(self.groups.memory[name])[positions]
            subset.set_row(subset.groups.memory[name], values)
        return subset

    def set_row(self, row: NDArray[ScalarType], values: NDArray[ScalarType]) -> None:
        """Fill `row`, an array [group, …, lane] of `self.rows`, from `values` [student, …]."""
        row[...] = np.moveaxis(values[self._lane_positions], 1, -1)

    def get_row(self, row: NDArray[ScalarType]) -> NDArray[ScalarType]:
        """Return `row`, an array [group, …, lane] of `self.rows`, rearranged as [student, …]."""
        values = np.moveaxis(row[..., : self.block_spec.group_size], -1, 1)
        values = values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])
        return values[: len(self.block_spec.student_indices)]

    def get_parameter_values(self, name: str) -> Array:
        """Return the value of the model parameter `name` for each student."""
        model_values = np.array([model.values[name] for model in self.block_spec.models], float)
        return model_values[self.block_spec.model_indices]

    # Training

    @property
    def kernel_start_time(self) -> float:
        """The `time.monotonic()` at which the running kernel call began, or infinity if idle."""
        return self._kernel_start_time

    def advance_students(self, step_count: int) -> None:
        """Train on at most `step_count` examples, with a kernel call per stage of the schedule."""
        stop = min(self.example_index + step_count, int(self.block_spec.record_steps[-1]))
        while self.example_index < stop:
            old_stage = self._get_current_stage()
            later_stage_starts = self._stage_start_steps[old_stage + 1 :]
            self._run_kernel_until(min(stop, later_stage_starts[0]) if later_stage_starts else stop)
            new_stage = self._get_current_stage()
            if new_stage > old_stage and self.model.get_stage_transform(old_stage, new_stage):
                self._apply_state_transform(old_stage, new_stage)
                # A record at the stage boundary must show the transformed students.
                self._run_kernel_until(self.example_index)
        if self.is_finished:
            self.fetch_arrays()

    def record_current_step(self) -> None:
        """Record the students without training, if `example_index` is a record step."""
        self._run_kernel_until(self.example_index)
        self.fetch_arrays()

    def _get_current_stage(self) -> int:
        """Return the index of the schedule's stage that contains `example_index`."""
        return bisect_right(self._stage_start_steps, self.example_index) - 1

    def _run_kernel_until(self, stop: int) -> None:
        """Call the kernel once, to advance to example `stop` within the current stage."""
        args, stage = self.args, self._get_current_stage()
        if stage != self.groups.stage:
            self.fetch_arrays()
            self.groups.enter_stage(stage)
        args.start, args.stop = self.example_index, stop
        args.stage_start = self._stage_start_steps[stage]
        args.next_record_index = int(self.block_spec.record_steps.searchsorted(self.example_index))
        self.kernel.prepare()  # Compilation must not count toward the timeout of a user's function.
        self._kernel_start_time = time.monotonic()
        self.kernel.run(args)
        self.example_index = stop
        self._kernel_start_time = math.inf

    def _apply_state_transform(self, old_stage: int, new_stage: int) -> None:
        """Transform the students' axes, biases and states between two stages, as at a new task."""
        self.fetch_arrays()
        spec = self.block_spec
        transforms = (model.get_stage_transform(old_stage, new_stage) for model in spec.models)
        model_transforms = [transform for transform in transforms if transform]
        transform = StateTransform.stack_per_student(model_transforms, spec.model_indices)
        bias, states = transform.transform_scalars(
            self.model, self.get_row(self.rows.bias), self.get_row(self.rows.state)
        )
        self.set_row(self.rows.bias, bias)
        self.set_row(self.rows.state, states)
        if transform.rotation is not None:
            self.rotate_axes(transform.rotation)

    def rotate_axes(self, rotation: Array) -> None:
        """Change each student's axes by `rotation`, an array [student, new axis, old axis]."""
        axis_components = self.get_row(self.rows.axis_components)
        self.set_row(self.rows.axis_components, axis_components @ rotation.mT)

    def fetch_arrays(self) -> None:
        """Copy the kernel's arrays back from device memory. A CPU engine has nothing to copy."""

    def get_checkpoint_arrays(self) -> dict[str, NDArray[np.generic]]:
        """Return the arrays that a checkpoint saves, by name. They are references, not copies."""
        self.fetch_arrays()
        arrays = iter_argument_arrays(self.args)
        return {slot.name: array for slot, array in arrays if slot.is_saved}

    def restore_checkpoint(
        self, example_index: int, read_array: Callable[[str], NDArray[np.generic]]
    ) -> None:
        """Continue at `example_index`, and overwrite each saved array with `read_array(name)`."""
        self.example_index = example_index
        for name, array in self.get_checkpoint_arrays().items():
            array[...] = read_array(name)

    # Results

    def get_order_parameters(self) -> OrderParameters:
        """Return the recorded order parameters, as views [student, α, …]."""
        args = self.args
        arrays = args.axis_components, args.residual_factor, args.bias, args.state, args.exponent
        return OrderParameters(*(np.moveaxis(array, (-1, -2), (0, 1)) for array in arrays))

    def get_recorded_stages(self) -> Indices:
        """Return the index of the schedule's stage at each record step."""
        return np.searchsorted(self._stage_start_steps, self.block_spec.record_steps, "right") - 1

    def compute_errors(self, students: OrderParameters) -> dict[str, Array]:
        """Return ε_g, ε_p and the parts' auxiliary errors of `students`, as [student, α, …]."""
        spec = self.block_spec
        compute_student_errors = partial(
            gaussian.compute_student_errors,
            spec.models,
            spec.model_indices,
            self.get_recorded_stages(),
            keys=self.estimator_keys,
        )

        def compute_transformed_eps_g(transform: StateTransform) -> Array:
            transformed_students = transform.transform_for_evaluation(self.model, students)
            return compute_student_errors(transformed_students).eps_g

        errors = compute_student_errors(students.select_weights())
        alphas = spec.record_steps / self.model.parameters.n
        auxiliary_errors = compute_auxiliary_errors(
            spec.models, spec.model_indices, alphas, compute_transformed_eps_g
        )
        return {"eps_g": errors.eps_g, "eps_p": errors.eps_p} | auxiliary_errors

    def compute_curves(self, uses_matrices: bool) -> dict[str, Array]:
        """Return each observable as [student, α, …], with NaN from a student's failure onward."""
        students, spec = self.get_order_parameters(), self.block_spec
        errors = self.compute_errors(students)
        overlaps = compute_overlaps(spec.models, spec.model_indices, students, uses_matrices)
        return mask_curves_from(self.get_failure_steps(), spec.record_steps, errors | overlaps)

    def compute_observables(self, names: Collection[str], uses_matrices: bool) -> dict[str, Array]:
        """Return only the observables `names`, as [student, α, …] with NaN after a divergence.

        Unlike `compute_curves`, this omits the errors or the overlaps if none is requested.
        """
        students, spec = self.get_order_parameters(), self.block_spec
        curves: dict[str, Array] = {}
        if not all(map(is_error_observable, names)):
            curves |= compute_overlaps(spec.models, spec.model_indices, students, uses_matrices)
        if any(map(is_error_observable, names)):
            curves |= self.compute_errors(students)
        requested = {name: curves[name] for name in names}
        return mask_curves_from(self.get_row(self.rows.failure_step), spec.record_steps, requested)

    def get_weights(self) -> dict[str, Array]:
        """Raise an error. Engines with explicit vectors override this to return B and J."""
        raise NotImplementedError(f"{self.title} has no explicit weights")

    def get_failure_steps(self) -> Array:
        """Return the step at which each student's failure was detected, or 0 if it has not failed.

        A student that has stayed at J = 0 despite a nonzero learning rate has failed at step 1.
        """
        spec = self.block_spec
        failure_steps = self.get_row(self.rows.failure_step)
        last_alpha = spec.record_steps[-1] / self.model.parameters.n
        has_zero_norm = (self.get_row(self.rows.q) == 0).all(axis=1)
        was_never_updated = self.get_row(self.rows.last_update_size) == 0
        has_zero_rate = np.array([model.has_zero_rate_until(last_alpha) for model in spec.models])
        is_stuck_at_zero = has_zero_norm & was_never_updated & ~has_zero_rate[spec.model_indices]
        return np.where(is_stuck_at_zero & (failure_steps == 0), 1, failure_steps)

    def get_failures(self, excluded: NDArray[np.bool_] | bool = False) -> dict[int, StudentFailure]:
        """Return the earliest failure of each model, keyed by its index in `block_spec.models`.

        Args:
            excluded: A mask of the students whose failures are ignored.
        """
        failure_steps = np.where(excluded, 0, self.get_failure_steps())
        failed_positions = np.flatnonzero(failure_steps).tolist()
        failures: dict[int, StudentFailure] = {}
        for position in sorted(failed_positions, key=lambda position: failure_steps[position]):
            model_index = int(self.block_spec.model_indices[position])
            if model_index not in failures:
                student_index = int(self.block_spec.student_indices[position])
                message = self._describe_failure(position)
                failures[model_index] = int(failure_steps[position]), student_index, message
        return failures

    def _describe_failure(self, position: int) -> str:
        """Return the message that explains why the student at `position` of the block failed."""
        rows, spec = self.rows, self.block_spec
        model = spec.models[spec.model_indices[position]]
        failure_step = self.get_row(rows.failure_step)[position]
        if not failure_step:
            return describe_zero_weights(model)
        fault = self.get_row(rows.fault)[position]
        cause = explain_fault(model.step, fault, self.get_row(rows.fault_arguments)[position])
        if not cause:
            cause = describe_norm_failure(model, self.get_row(rows.failure_q)[position])
        return (
            f"rule {model.rule.name} failed by α = {failure_step / model.parameters.n:.6g} "
            f"(student {spec.student_indices[position]}): {cause}"
        )


AnyEngine = Engine[EngineArguments, StudentState]


def _assign_lanes(block_spec: BlockSpec, lane_count: int) -> Indices:
    """Return, as an array [group, lane], the position in the block of each lane's student.

    Padding lanes repeat the last student of their group, so that they hold valid numbers.
    """
    student_count, group_size = len(block_spec.student_indices), block_spec.group_size
    group_starts = np.arange(0, student_count, group_size)
    lane_offsets = np.minimum(np.arange(lane_count), group_size - 1)
    return np.minimum(group_starts[:, None] + lane_offsets, student_count - 1)


def is_error_observable(observable: str) -> bool:
    """Return whether `observable` needs an error estimator, and is not just an overlap."""
    return observable in _ERROR_OBSERVABLES


def mask_curves_from(
    end_steps: Array, record_steps: NDArray[np.int64], curves: dict[str, Array]
) -> dict[str, Array]:
    """Return `curves` with NaN from each student's end step onward, without modifying them.

    Args:
        end_steps: For each student, the first step to mask, or 0 to mask nothing.
        record_steps: The step of each recorded α.
        curves: Arrays [student, α, …] by name.
    """
    if not end_steps.any():
        return curves
    is_masked = (end_steps[:, None] > 0) & (record_steps >= end_steps[:, None])
    masked_curves = {name: np.array(curve) for name, curve in curves.items()}
    for curve in masked_curves.values():
        curve[is_masked] = np.nan
    return masked_curves


def _build_program(engine: type[AnyEngine], step: StepGraph, shape: KernelShape) -> KernelProgram:
    """Return the CPU kernel's entry point with its constants for `engine`, `step` and `shape`."""
    constants = build_all_constants(engine, step, shape)
    return KernelProgram(
        driver.run_all_groups, engine.arguments_type, constants, THREAD_SHAPE_NAMES
    )


def build_all_constants(
    engine: type[AnyEngine], step: StepGraph, shape: KernelShape
) -> dict[str, object]:
    """Return the values of all ClassVars of `engine`'s record by name, for compiling its kernel."""
    return {
        "shape": shape,
        "features": get_step_features(step),
        **engine.build_constants(step, shape),
    }
