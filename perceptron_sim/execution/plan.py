"""The execution plan: which students a job simulates, in what order and in what blocks.

- A *point* is one model of the sweep.
- A *run* is one student at one point. Its index is point · student_count + student.
- A *shard* is a contiguous range of run indices.
- A *family* is the runs that have the same kernel, N, mini-batch size and schedule stages.
- A *position* is an index into the execution order, which lists the runs family by family.
- A *block* is a range of positions within one family, which one engine instance simulates.
- A *group* is the students of a block that step together, one in each SIMD lane.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ..arrays import round_up_to_multiple
from ..config.configuration import Configuration
from ..engines.engine import AnyEngine
from ..engines.selection import select_engine
from ..model.model import Model
from .result_schema import FLOAT_BYTES

# A block is long enough to amortize Python's overhead, and short enough to balance the threads.
_TARGET_BLOCK_NANOSECONDS = 2e7
# The fraction of a block's time that Python may take, if the engine returns to it at each α.
_MAX_OVERHEAD_FRACTION = 0.1
_MAX_BLOCK_BYTES = 3e7  # of working memory
# With --stop, finished students leave their block. With this many groups, its lanes nevertheless
# stay full for most of its time.
_MIN_EARLY_STOP_GROUPS = 8
# With fewer blocks for each thread, a thread that had no last block would idle noticeably.
_MIN_BLOCKS_PER_THREAD = 8
_LANE_MULTIPLE = 8  # the float64 lanes in the widest vector register
_INITIALIZATION_COST_UPDATES = 50  # initializing a student costs about as much as so many updates
# Memory allowances at each recorded α: scalar observables, and temporary copies of the overlaps.
_SCALARS_PER_RECORD = 20
_RECORD_COPY_COUNT = 5


def estimate_run_nanoseconds(configuration: Configuration, model: Model) -> float:
    """Estimate the time to initialize, train and record one student of `model`."""
    costs = select_engine(configuration.engine, model).estimate_costs(model)
    update_count: float = model.count_examples_at(configuration.alphas[-1])
    # Past `dense_step_count` examples, skipping makes the updates grow only logarithmically.
    if update_count > costs.dense_step_count and not configuration.no_skip:
        dense_count = costs.dense_step_count
        update_count = dense_count * (1 + math.log(update_count / dense_count))
    training_nanoseconds = (update_count + _INITIALIZATION_COST_UPDATES) * costs.update_nanoseconds
    return training_nanoseconds + len(configuration.alphas) * costs.record_nanoseconds


def get_shard_runs(configuration: Configuration) -> range:
    """Return the run indices of the configuration's shard, or all of them if it has no shard."""
    if not configuration.shard:
        return range(len(configuration.models) * configuration.student_count)
    shard_index, shard_count = configuration.shard
    boundaries = compute_shard_boundaries(configuration, shard_count)
    return range(boundaries[shard_index], boundaries[shard_index + 1])


def compute_shard_boundaries(configuration: Configuration, shard_count: int) -> NDArray[np.int64]:
    """Divide the runs into `shard_count` nonempty shards of nearly equal estimated cost.

    Returns:
        The first run index of each shard, followed by the total number of runs.
    """
    models, student_count = configuration.models, configuration.student_count
    point_costs = [
        estimate_run_nanoseconds(configuration, model) * student_count for model in models
    ]
    cumulative_costs = np.cumsum([0, *point_costs])
    cumulative_runs = np.arange(len(cumulative_costs)) * student_count
    indices = np.arange(shard_count + 1)
    target_costs = indices / shard_count * cumulative_costs[-1]
    boundaries = np.interp(target_costs, cumulative_costs, cumulative_runs).round().astype(np.int64)
    # The boundaries increase strictly if `boundaries - indices` never decreases.
    max_excess = len(models) * student_count - shard_count
    return np.maximum.accumulate(boundaries - indices).clip(0, max_excess) + indices


@dataclass
class RunFamily:
    """Runs that may be simulated in the same block. Its length is the number of runs."""

    model: Model  # that of the first point, which represents all of them
    engine: type[AnyEngine]
    record_steps: NDArray[np.int64]  # the example counts at which students are recorded
    first_run_indices: NDArray[np.int64]  # the first run at each of the family's points
    point_offsets: NDArray[np.int64]  # the family's run count before each point, then the total
    run_nanoseconds: float  # the estimated time of one run

    def __len__(self) -> int:
        return int(self.point_offsets[-1])


class ExecutionPlan:
    """The runs of a configuration's shard on a CPU, in families of decreasing cost per run."""

    device = "cpu"

    def __init__(self, configuration: Configuration) -> None:
        self.configuration = configuration
        self.run_indices = get_shard_runs(configuration)
        first_point = self.run_indices[0] // configuration.student_count
        last_point = self.run_indices[-1] // configuration.student_count
        self.point_indices = np.arange(first_point, last_point + 1)
        points_by_family = defaultdict(list)
        for point in self.point_indices.tolist():
            model = configuration.models[point]
            engine = select_engine(configuration.engine, model, self.device)
            points_by_family[engine, engine.get_compatibility_key(model)].append(point)
        families = map(self._build_family, points_by_family.values())
        self.families = sorted(families, key=lambda family: -family.run_nanoseconds)
        # The first position of each family, followed by the total number of runs.
        self._family_offsets = list(accumulate(map(len, self.families), initial=0))

    def _build_family(self, points: list[int]) -> RunFamily:
        """Return the family of this shard's runs at `points`, whose models are compatible."""
        configuration = self.configuration
        model, student_count = configuration.models[points[0]], configuration.student_count
        start_runs = np.maximum(np.array(points) * student_count, self.run_indices.start)
        stop_runs = np.minimum((np.array(points) + 1) * student_count, self.run_indices.stop)
        return RunFamily(
            model=model,
            engine=select_engine(configuration.engine, model, self.device),
            record_steps=compute_example_counts(configuration, model),
            first_run_indices=start_runs,
            point_offsets=np.cumsum([0, *(stop_runs - start_runs)]),
            run_nanoseconds=estimate_run_nanoseconds(configuration, model),
        )

    def get_student_indices(self) -> range | NDArray[np.int64]:
        """Return the sorted indices of the students that have a run in this shard.

        They are a range, unless the shard has only the last students of one point and the first
        students of the next.
        """
        student_count, runs = self.configuration.student_count, self.run_indices
        if len(runs) >= student_count:
            return range(student_count)
        first_student = runs.start % student_count
        if first_student + len(runs) <= student_count:
            return range(first_student, first_student + len(runs))
        return np.sort(np.arange(runs.start, runs.stop) % student_count)

    def locate_position(self, position: int) -> tuple[RunFamily, int]:
        """Return the family that contains `position`, and the offset within that family."""
        family_index = bisect_right(self._family_offsets, position) - 1
        return self.families[family_index], position - self._family_offsets[family_index]

    def get_run_indices(self, positions: range) -> NDArray[np.int64]:
        """Return the run index at each of `positions`, which must lie within one family."""
        family, first_offset = self.locate_position(positions.start)
        offsets = np.arange(first_offset, first_offset + len(positions))
        points = family.point_offsets.searchsorted(offsets, "right") - 1  # within the family
        return family.first_run_indices[points] + offsets - family.point_offsets[points]

    def count_updates(self) -> int:
        """Return the number of examples that all runs learn, including any that are skipped."""
        return sum(len(family) * int(family.record_steps[-1]) for family in self.families)

    def estimate_run_bytes(self, family: RunFamily) -> int:
        """Estimate the host memory of one active run of `family`, including its curves."""
        model = family.model
        vector_count = model.parameters.units * len(model.step.vector_names)
        values_per_vector = vector_count + model.axis_count + len(model.step.states)
        record_values = _SCALARS_PER_RECORD + _RECORD_COPY_COUNT * vector_count * values_per_vector
        curve_bytes = FLOAT_BYTES * record_values * len(family.record_steps)
        return family.engine.estimate_costs(model).memory_bytes + curve_bytes

    def count_workers(self, thread_count: int) -> int:
        """Return the number of concurrent blocks in a job that may use `thread_count` CPUs."""
        return thread_count

    def acquire_device(self) -> dict[str, str]:
        """Check that the device can execute the plan, and return its metadata for the result."""
        return {}

    def compute_block_shape(
        self, family: RunFamily, thread_count: int, offset: int = 0
    ) -> tuple[int, int]:
        """Return the run counts of the block at `offset` in `family`, and of its groups."""
        block_size, group_size = self._compute_preferred_block_shape(family)
        max_size = len(family) - offset
        runs_per_thread = math.ceil(len(family) / thread_count)
        if runs_per_thread < _MIN_BLOCKS_PER_THREAD * block_size:
            # Divide each thread's runs into equal blocks, so that all threads finish together.
            blocks_per_thread = math.ceil(runs_per_thread / block_size)
            multiple = 1 if group_size % _LANE_MULTIPLE else _LANE_MULTIPLE
            block_size = math.ceil(runs_per_thread / blocks_per_thread)
            block_size = round_up_to_multiple(block_size, multiple)
            max_size = min(max_size, runs_per_thread - offset % runs_per_thread)
        block_size = min(block_size, max_size)
        return block_size, min(group_size, block_size)

    def _compute_preferred_block_shape(self, family: RunFamily) -> tuple[int, int]:
        """Return the block size and the group size that meet the targets for time and memory."""
        costs = family.engine.estimate_costs(family.model)
        min_size = costs.min_block_size
        if self.configuration.stop:
            min_size = max(min_size, _MIN_EARLY_STOP_GROUPS * costs.group_size)
        max_size = int(_MAX_BLOCK_BYTES / self.estimate_run_bytes(family))
        max_size = max(max_size, costs.min_block_size)
        overhead_nanoseconds = costs.overhead_nanoseconds * len(family.record_steps)
        nanoseconds = _TARGET_BLOCK_NANOSECONDS + overhead_nanoseconds / _MAX_OVERHEAD_FRACTION
        block_size = min(max(int(nanoseconds / family.run_nanoseconds), min_size), max_size)
        group_size = min(costs.group_size, max_size)
        return group_size * max(1, block_size // group_size), group_size


def create_plan(configuration: Configuration, device: str) -> ExecutionPlan:
    """Return the plan of `configuration` for `device`, which is "cpu" or "gpu"."""
    if device == ExecutionPlan.device:
        return ExecutionPlan(configuration)
    # The GPU's modules are imported here, so that they cost a CPU job no start-up time.
    from .gpu_plan import GpuExecutionPlan

    return GpuExecutionPlan(configuration)


def compute_example_counts(configuration: Configuration, model: Model) -> NDArray[np.int64]:
    """Return the number of examples that a student of `model` has seen at each recorded α."""
    return np.array([model.count_examples_at(alpha) for alpha in configuration.alphas])
