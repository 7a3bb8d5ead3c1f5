"""Measure first-passage times: the first step at which each student satisfies each condition.

The monitor uses the engine's own recording. A clone of the engine records a chunk of check steps,
the conditions are evaluated on those records, and the records are discarded. Students that have
stopped are periodically removed from the engine, so that they use no more time.
"""

import json
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import limits
from ..arrays import Array
from ..model.conditions import PassageCondition, get_check_steps
from ..model.model import Model
from .engine import (
    AnyEngine,
    BlockSpec,
    StudentBlock,
    StudentCosts,
    StudentFailure,
    is_error_observable,
    mask_curves_from,
)

# Checks are 0.1% apart, so a student runs at most 13% longer than its passage time in one chunk.
_MAX_CHECKS_PER_CHUNK = 128
_MIN_CHECKS_PER_CHUNK = 2  # The first chunk must advance beyond the check at step 0.
_MAX_VALUES_PER_CHUNK = 2**22  # bounds the memory of a chunk's records
# Removing students copies the engine, so it waits until this fraction of them has ended.
_MIN_REMOVAL_FRACTION = 0.2


class PassageSpec(NamedTuple):
    """The first-passage times to measure."""

    conditions: Sequence[PassageCondition]
    stops_at_passage: bool  # whether a student stops once it has satisfied every condition
    uses_matrices: bool  # whether overlaps are matrices over units, not scalars


@lru_cache(16)
def _get_check_steps(batch_size: int) -> NDArray[np.int64]:
    """Return the example counts at which conditions are checked, as multiples of `batch_size`."""
    steps = np.array(get_check_steps())
    return batch_size * steps[steps <= limits.MAX_UPDATES // batch_size]


class PassageMonitor(StudentBlock):
    """A block of students that wraps an engine, and adds "passage" to its observables."""

    def __init__(
        self, engine_class: type[AnyEngine], block_spec: BlockSpec, passage_spec: PassageSpec
    ) -> None:
        self.block_spec = block_spec
        self.passage_spec = passage_spec
        self.model = block_spec.models[0]
        self.example_index = 0
        self._engine = engine_class(block_spec)
        self._running_engine = self._engine  # the engine, or its latest clone
        student_count, conditions = len(block_spec.student_indices), passage_spec.conditions
        # The positions in the block of the students that are still in the engine.
        self._live_indices = np.arange(student_count)
        # First-passage times in examples, as [student, condition]; infinite until they occur.
        self._passage_steps = np.full((student_count, len(conditions)), math.inf)
        # The curves and failures of the block, filled in as students are removed from the engine.
        self._curves: dict[str, Array] = {}
        self._failures: dict[int, StudentFailure] = {}
        self._thresholds = [
            condition.evaluate_threshold(self.model.parameters.n) for condition in conditions
        ]

    @property
    def kernel_start_time(self) -> float:
        """The `time.monotonic()` at which the running kernel call began, or infinity if idle."""
        return self._running_engine.kernel_start_time

    def estimate_costs(self, model: Model) -> StudentCosts:
        """Return the wrapped engine's estimate of the costs of one student of `model`."""
        return self._engine.estimate_costs(model)

    def advance_students(self, step_count: int) -> None:
        """Train on at most `step_count` examples, and record any first passages on the way."""
        record_steps = self.block_spec.record_steps
        stop = min(self.example_index + step_count, int(record_steps[-1]))
        while self.example_index < stop:
            if self.example_index == 0 == record_steps[0]:
                self._engine.record_current_step()
            next_record_step = record_steps[record_steps.searchsorted(self.example_index, "right")]
            segment_stop = min(stop, int(next_record_step))
            have_all_passed = np.isfinite(self._passage_steps[self._live_indices]).all()
            if have_all_passed:
                self._engine.advance_students(segment_stop - self.example_index)
                self.example_index = self._engine.example_index
            else:
                self._monitor_until(segment_stop)
            if self.example_index == next_record_step:
                self._engine.record_current_step()
            if self.passage_spec.stops_at_passage:
                has_ended = self._get_ended_mask()
                if has_ended.mean() >= _MIN_REMOVAL_FRACTION:
                    self._remove_ended_students(has_ended)
        if self.is_finished and len(self._live_indices):
            self._remove_ended_students(np.ones(len(self._live_indices), bool))

    def record_current_step(self) -> None:
        """Record and check the initial students, and finish a block that has no steps to take."""
        self._engine.record_current_step()
        self._monitor_until(0)
        self._remove_ended_students(np.ones(len(self._live_indices), bool))

    def _monitor_until(self, stop: int) -> None:
        """Advance to step `stop` or through one chunk of checks, and record the first passages."""
        check_steps = self._get_next_check_steps()
        stop = min(stop, int(check_steps[-1]))
        check_steps = check_steps[check_steps <= stop]
        observables = {condition.observable for condition in self.passage_spec.conditions}
        needs_errors = any(map(is_error_observable, observables))
        clone = self._engine.clone_with_record_steps(np.union1d(check_steps, stop), needs_errors)
        self._running_engine = clone
        if self.example_index == 0:
            clone.record_current_step()
        while not clone.is_finished:
            clone.advance_students(stop - clone.example_index)
        self.example_index = self._engine.example_index = stop
        if len(check_steps):
            curves = clone.compute_observables(observables, self.passage_spec.uses_matrices)
            self._record_passages(check_steps, curves)

    def _get_next_check_steps(self) -> NDArray[np.int64]:
        """Return the next chunk of check steps, limited by the memory that its records need."""
        check_steps = _get_check_steps(self.model.parameters.batch)
        values_per_check = len(self._live_indices) * self._engine.shape.explicit_vector_count**2
        check_count = max(_MAX_VALUES_PER_CHUNK // values_per_check, _MIN_CHECKS_PER_CHUNK)
        first = check_steps.searchsorted(self.example_index, "right") if self.example_index else 0
        return check_steps[first : first + min(check_count, _MAX_CHECKS_PER_CHUNK)]

    def _record_passages(self, check_steps: NDArray[np.int64], curves: dict[str, Array]) -> None:
        """Update the live students' first-passage times from `curves`, taken at `check_steps`."""
        check_count = len(check_steps)
        for index, condition in enumerate(self.passage_spec.conditions):
            values = curves[condition.observable][:, :check_count].reshape(-1, check_count)
            is_satisfied = condition.is_satisfied(values, self._thresholds[index])
            first_steps = check_steps[is_satisfied.argmax(axis=1)]
            passage_steps = np.where(is_satisfied.any(axis=1), first_steps, math.inf)
            self._passage_steps[self._live_indices, index] = np.minimum(
                self._passage_steps[self._live_indices, index], passage_steps
            )

    def _get_stop_steps(self) -> Array:
        """Return the step at which each live student has stopped, or infinity if it has not."""
        if not self.passage_spec.stops_at_passage:
            return np.full(len(self._live_indices), math.inf)
        return self._passage_steps[self._live_indices].max(axis=1)

    def _get_ended_mask(self) -> NDArray[np.bool_]:
        """Return a mask of the live students that have stopped at their passage or have failed."""
        has_failed = self._engine.get_row(self._engine.rows.failure_step) > 0
        return np.isfinite(self._get_stop_steps()) | has_failed

    def _remove_ended_students(self, has_ended: NDArray[np.bool_]) -> None:
        """Store the results of the live students in the mask `has_ended`, and remove them."""
        self._store_results(has_ended)
        self._live_indices = self._live_indices[~has_ended]
        if len(self._live_indices):
            self._engine = self._engine.select_students(np.flatnonzero(~has_ended))
            self._running_engine = self._engine
        else:
            self.example_index = int(self.block_spec.record_steps[-1])

    def _store_results(self, has_ended: NDArray[np.bool_]) -> None:
        """Store the curves and failures of the live students in the mask `has_ended`.

        A student's curves are NaN after its stop step, and a student that has stopped cannot fail.
        """
        ended_engine = self._engine
        if not has_ended.all():
            ended_engine = self._engine.select_students(np.flatnonzero(has_ended))
        stop_steps, positions = self._get_stop_steps()[has_ended], self._live_indices[has_ended]
        curves = ended_engine.compute_curves(self.passage_spec.uses_matrices)
        curves = mask_curves_from(stop_steps + 1, self.block_spec.record_steps, curves)
        for name, curve in curves.items():
            shape = len(self.block_spec.student_indices), *curve.shape[1:]
            self._curves.setdefault(name, np.full(shape, np.nan))[positions] = curve
        # `ended_engine` numbers only the models of its own students.
        block_model_indices = np.unique(self.block_spec.model_indices[positions]).tolist()
        failures = ended_engine.get_failures(excluded=np.isfinite(stop_steps))
        for local_index, failure in failures.items():
            model_index = block_model_indices[local_index]
            self._failures[model_index] = min(failure, self._failures.get(model_index, failure))

    def compute_curves(self, uses_matrices: bool) -> dict[str, Array]:
        """Return the stored curves, and "passage": first-passage α as [student, condition].

        `uses_matrices` is ignored, since the curves were computed with that of `passage_spec`.
        """
        return self._curves | {"passage": self._passage_steps / self.model.parameters.n}

    def get_weights(self) -> dict[str, Array]:
        """Return B and J of the students in the wrapped engine, as [student, unit, component]."""
        return self._engine.get_weights()

    def get_failures(self) -> dict[int, StudentFailure]:
        """Return the earliest failure of each model, keyed by its index in `block_spec.models`."""
        return self._failures

    def get_checkpoint_arrays(self) -> dict[str, NDArray[np.generic]]:
        """Return, by name, the checkpoint arrays of the wrapped engine and of the monitor."""
        metadata = json.dumps([list(self._curves), list(self._failures.items())])
        return {
            **self._engine.get_checkpoint_arrays(),
            "live_indices": self._live_indices,
            "passage_steps": self._passage_steps,
            "monitor_metadata": np.array(metadata),
            **{f"curves.{name}": curve for name, curve in self._curves.items()},
        }

    def restore_checkpoint(
        self, example_index: int, read_array: Callable[[str], NDArray[np.generic]]
    ) -> None:
        """Continue at `example_index`, reading the checkpoint's arrays with `read_array(name)`."""
        curve_names, failures = json.loads(read_array("monitor_metadata").item())
        self._curves = {name: read_array(f"curves.{name}").astype(float) for name in curve_names}
        self._failures = {model_index: tuple(failure) for model_index, failure in failures}
        self.example_index = example_index
        self._passage_steps = read_array("passage_steps").astype(float)
        self._live_indices = read_array("live_indices").astype(np.intp)
        self._engine = self._running_engine = self._engine.select_students(self._live_indices)
        self._engine.restore_checkpoint(example_index, read_array)
