"""Collection of the curves, moments and failures of finished blocks into a result's datasets."""

import json
import math
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from ..arrays import Array, Indices
from ..engines.engine import StudentBlock, StudentFailure
from ..results.moments import Moments, compute_moments
from ..results.result import Variable
from .checkpoint import ArrayReader, CheckpointArrays
from .plan import ExecutionPlan, compute_example_counts
from .result_schema import ResultSchema, pad_with_nan

# If no curve has more elements over all runs, the students' curves stay in memory even with
# --means-only. Their means then do not depend on the division into blocks.
_MAX_RETAINED_ELEMENTS = 10**6

# For each curve's name: the points that occur in a block, and the block's moments at those points.
_BlockMoments = dict[str, tuple[Indices, Moments]]


class ResultCollector:
    """Accumulates the output of the blocks of `plan`. `add_block` is thread-safe.

    Points and students are indexed from 0 within the shard. A *row* is an index into the flattened
    axes [point, student].

    Attributes:
        arrays: The curves and weights that are retained for each student, as [point, student, …].
        moments: The running moments of the curves that are not retained.
        failures: The earliest failure at each point that has one.
    """

    def __init__(self, plan: ExecutionPlan) -> None:
        self.plan = plan
        self.student_indices = plan.get_student_indices()
        self.schema = schema = ResultSchema(plan.configuration)
        point_count, student_count = len(plan.point_indices), len(self.student_indices)
        curve_sizes = {name: math.prod(schema.get_shape(name)) for name in schema.curve_dimensions}
        is_large = point_count * student_count * max(curve_sizes.values()) > _MAX_RETAINED_ELEMENTS
        self.moments = {
            name: Moments.create_empty(point_count, size)
            for name, size in curve_sizes.items()
            if is_large and name not in schema.per_student_names
        }
        self.arrays = {
            name: np.full((point_count, student_count, *schema.get_shape(name)), np.nan)
            for name in schema.curve_dimensions | schema.vector_dimensions
            if name not in self.moments
        }
        self.failures: dict[int, StudentFailure] = {}
        self._used_row_count = 0  # later rows are still NaN, and a checkpoint omits them
        self._lock = Lock()
        # Moments are merged in execution order, so that their rounding does not depend on timing.
        # Until its turn, a block's stop position and moments are stored under its start position.
        self._next_merge_position = 0
        self._pending_moments: dict[int, tuple[int, _BlockMoments]] = {}

    def add_block(self, positions: range, block: StudentBlock) -> None:
        """Store the curves, weights and failures of the finished `block` at `positions`."""
        rows = self._get_row_indices(self.plan.get_run_indices(positions))
        points = rows // len(self.student_indices)
        outputs = block.compute_curves(self.plan.configuration.uses_overlap_matrices)
        if self.schema.vector_dimensions:
            outputs = outputs | block.get_weights()
        moments: _BlockMoments = {}
        for name, values in outputs.items():
            padded = pad_with_nan(values, self.schema.get_shape(name), leading_axis_count=1)
            if name in self.arrays:
                self._get_flat_array(name)[rows] = padded
            else:
                moments[name] = Moments.from_curves(padded, points)
        failures = block.get_failures()
        with self._lock:
            for model_index, failure in failures.items():
                point = int(points[block.block_spec.model_indices == model_index][0])
                self.failures[point] = min(failure, self.failures.get(point, failure))
            self._used_row_count = max(self._used_row_count, int(rows[-1]) + 1)
            self._pending_moments[positions.start] = positions.stop, moments
            while self._next_merge_position in self._pending_moments:
                self._merge_pending_moments(self._next_merge_position)

    def _merge_pending_moments(self, position: int) -> None:
        """Add the moments of the block that starts at `position` to the running moments."""
        self._next_merge_position, block_moments = self._pending_moments.pop(position)
        for name, (points, moments) in block_moments.items():
            self.moments[name].accumulate(points, moments)

    def _flush_pending_moments(self) -> None:
        """Merge all pending moments, without waiting for unfinished blocks at earlier positions."""
        for position in sorted(self._pending_moments):
            self._merge_pending_moments(position)

    def _get_row_indices(self, run_indices: NDArray[np.int64]) -> Indices:
        """Return the row of each run in the flattened axes [point, student] of this shard."""
        points, students = np.divmod(run_indices, self.plan.configuration.student_count)
        if isinstance(self.student_indices, range):
            student_offsets = students - self.student_indices.start
        else:
            student_offsets = self.student_indices.searchsorted(students)
        return (points - self.plan.point_indices[0]) * len(self.student_indices) + student_offsets

    def _get_flat_array(self, name: str) -> Array:
        """Return a view of `arrays[name]` whose point and student axes are merged into rows."""
        return self.arrays[name].reshape(-1, *self.arrays[name].shape[2:])

    def get_state(self) -> CheckpointArrays:
        """Return the collected curves, moments and failures as arrays for a checkpoint."""
        self._flush_pending_moments()
        state: CheckpointArrays = {
            f"curves.{name}": self._get_flat_array(name)[: self._used_row_count]
            for name in self.arrays
        }
        state |= {f"moments.{name}": np.array(moments) for name, moments in self.moments.items()}
        state["failures"] = np.array(json.dumps(list(self.failures.items())))
        return state

    def restore_state(self, read_array: ArrayReader, next_position: int) -> None:
        """Load the arrays of `get_state`. The next new block will start at `next_position`."""
        self._next_merge_position = next_position
        for name in self.arrays:
            saved_rows = read_array(f"curves.{name}")
            self._used_row_count = len(saved_rows)
            self._get_flat_array(name)[: len(saved_rows)] = saved_rows
        self.moments = {name: Moments(*read_array(f"moments.{name}")) for name in self.moments}
        failures = json.loads(str(read_array("failures")))
        self.failures = {point: tuple(failure) for point, failure in failures}

    def count_students_per_point(self) -> NDArray[np.int64]:
        """Return the number of this shard's students at each of its points."""
        points, runs = self.plan.point_indices, self.plan.run_indices
        run_boundaries = np.append(points, points[-1] + 1) * self.plan.configuration.student_count
        return np.diff(run_boundaries.clip(runs.start, runs.stop))

    def build_variables(self) -> dict[str, Variable]:
        """Return the simulation's datasets: means, standard errors and per-student values."""
        self._flush_pending_moments()
        schema = self.schema
        variables: dict[str, Variable] = {}
        for name, dimensions in schema.curve_dimensions.items():
            statistics = self._get_moments(name).to_datasets(name, schema.get_shape(name))
            variables |= {key: Variable(dimensions, array) for key, array in statistics.items()}
        self._mask_failed_points()
        per_student = {name: schema.curve_dimensions[name] for name in schema.per_student_names}
        for name, dimensions in (per_student | schema.vector_dimensions).items():
            variables[name] = Variable(("student", *dimensions), self.arrays[name])
        return variables

    def _get_moments(self, name: str) -> Moments:
        """Return the moments of the curve `name` over this shard's students at each point."""
        if name in self.moments:
            return self.moments[name]
        runs = self.plan.run_indices
        uses_all_rows = len(runs) == len(self.plan.point_indices) * len(self.student_indices)
        rows = None if uses_all_rows else self._get_row_indices(np.arange(runs.start, runs.stop))
        return compute_moments(self.arrays[name], rows)

    def _mask_failed_points(self) -> None:
        """Set the curves of all students at a point to NaN from that point's first failure on.

        The students that have not failed would be a biased sample.
        """
        configuration = self.plan.configuration
        for point, (failure_step, _student, _cause) in self.failures.items():
            model = configuration.models[self.plan.point_indices[point]]
            is_after_failure = compute_example_counts(configuration, model) >= failure_step
            for name, dimensions in self.schema.curve_dimensions.items():
                if name in self.arrays and "alpha" in dimensions:
                    self.arrays[name][point][:, is_after_failure] = np.nan
