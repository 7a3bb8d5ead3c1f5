"""Worker threads that simulate the blocks of a plan.

A worker advances its block in short time slices, and can pause for a checkpoint between any two.
"""

import time
from collections.abc import Callable
from functools import partial
from threading import Event, Lock

import numpy as np
from numpy.typing import NDArray

from ..engines.engine import BlockSpec, StudentBlock
from ..engines.passage_monitor import PassageMonitor, PassageSpec
from ..jit.machine import is_jit_disabled
from ..kernels import user_functions
from .cancellation import USER_FUNCTION_TIMEOUT_SECONDS, StopController, UserFunctionTimeout
from .checkpoint import ArrayReader, CheckpointArrays
from .collector import ResultCollector
from .plan import ExecutionPlan
from .threads import POLL_INTERVAL_SECONDS, submit_to_daemon_thread, wait_with_polling

_TIME_SLICE_SECONDS = 0.03  # the target duration of a slice, which bounds the delay of a pause
_MAX_SLICE_GROWTH = 4  # from one slice to the next, in case a measured time was atypically short
# On a GPU a step takes at least a microsecond, however few the students.
_MAX_INITIAL_SLICE_STEPS = 2**14
# How much slower than estimated a step may be without compilation, or with a user-defined function.
_INTERPRETER_SLOWDOWN = 1e4
_USER_FUNCTION_SLOWDOWN = 64
# A kernel's timeout is extended by the time of so many steps, since one step of a large model can
# itself take seconds.
_TIMEOUT_MARGIN_STEPS = 100


class Simulation:
    """Simulates the runs of `plan` on `thread_count` CPUs, and passes them to its `collector`."""

    def __init__(self, plan: ExecutionPlan, thread_count: int) -> None:
        self.plan = plan
        self.thread_count = thread_count
        self.collector = ResultCollector(plan)
        self.total_update_count = plan.count_updates()
        self.completed_update_count = 0
        self._next_position = 0  # the first position that is not yet assigned to a block
        self._paused_blocks: list[tuple[range, StudentBlock]] = []  # each with its positions
        self._active_blocks: set[StudentBlock] = set()
        self._active_worker_count = 0
        self._lock = Lock()

    @property
    def is_finished(self) -> bool:
        """Whether no block remains to be started or resumed. Active ones may still be running."""
        return self._next_position == len(self.plan.run_indices) and not self._paused_blocks

    def compile_kernels(self) -> None:
        """Compile and verify all kernels, and validate the windows of user-defined rules.

        A rule's window is validated only if a kernel relies on it to skip examples.
        """
        configuration = self.plan.configuration
        allows_skipping = not configuration.no_skip
        for family in self.plan.families:
            family.engine.compile_kernel(family.model, allows_skipping)
            family.engine.compile_helpers(family.model)
            family.engine.verify_kernel(family.model, allows_skipping)
        for models in configuration.model_groups:
            if models[0].rule.function.is_user_defined and any(
                family.engine.get_kernel_shape(family.model, allows_skipping).uses_skipping
                for family in self.plan.families
                if family.model.step is models[0].step
            ):
                user_functions.validate_window(models, configuration.alphas[-1])

    def run_until_paused(
        self, should_pause: Callable[[], bool], stop_controller: StopController
    ) -> None:
        """Run the workers until all blocks are finished, or `should_pause` returns true.

        `should_pause` is polled periodically. Each worker completes at least one time slice. After
        a return or a KeyboardInterrupt no worker is active, so a checkpoint can be saved.

        Raises:
            UserFunctionTimeout: A stop is requested, and a user-defined function does not return.
        """
        pause_event, interrupt_event = Event(), Event()
        run_worker = partial(self._run_worker, pause_event, interrupt_event)
        worker_count = min(self.plan.count_workers(self.thread_count), len(self.plan.run_indices))

        def poll() -> None:
            if any(worker.done() and worker.exception() for worker in workers) or should_pause():
                pause_event.set()
            if stop_controller.is_requested:
                self._check_kernel_timeouts()

        try:
            workers = [submit_to_daemon_thread(run_worker) for _ in range(worker_count)]
            wait_with_polling(workers, poll)
        except KeyboardInterrupt:
            # The futures cannot be awaited: the interrupt may have come before one was returned,
            # or while its lock was held. The workers therefore count themselves.
            with self._lock:
                interrupt_event.set()
            pause_event.set()
            while self._active_worker_count:
                time.sleep(POLL_INTERVAL_SECONDS)
                self._check_kernel_timeouts()
            raise

    def _check_kernel_timeouts(self) -> None:
        """Raise UserFunctionTimeout if a kernel with a user-defined function has run too long."""
        if is_jit_disabled():  # the user may be in a debugger
            return
        for block in list(self._active_blocks):
            margin_seconds = _TIMEOUT_MARGIN_STEPS * _estimate_step_seconds(block)
            elapsed_seconds = time.monotonic() - block.kernel_start_time
            has_timed_out = elapsed_seconds > USER_FUNCTION_TIMEOUT_SECONDS + margin_seconds
            if has_timed_out and block.model.step.user_definitions:
                alpha = block.example_index / block.model.parameters.n
                raise UserFunctionTimeout(f"after α = {alpha:.6g}")

    def _run_worker(self, pause_event: Event, interrupt_event: Event) -> None:
        """Process blocks while counted as an active worker, unless `interrupt_event` is set."""
        with self._lock:
            if interrupt_event.is_set():
                return
            self._active_worker_count += 1
        try:
            self._process_blocks(pause_event)
        finally:
            with self._lock:
                self._active_worker_count -= 1

    def _process_blocks(self, pause_event: Event) -> None:
        """Simulate one block after another, until none remains or `pause_event` is set."""
        while assignment := self._take_next_block():
            positions, block = assignment
            self._active_blocks.add(block)
            self._advance_block(positions, block, pause_event)
            self._active_blocks.remove(block)
            del assignment, block  # frees the vectors before those of the next block are allocated
            if pause_event.is_set():
                return

    def _advance_block(self, positions: range, block: StudentBlock, pause_event: Event) -> None:
        """Advance `block` to its end and collect it, or queue it as paused if `pause_event` is set.

        The number of steps in a slice adapts, so that a slice takes `_TIME_SLICE_SECONDS`.
        """
        slice_steps = _estimate_initial_slice_steps(block)
        # If the last α completes no mini-batch, only the initial students are recorded.
        if block.is_finished:
            block.record_current_step()
        while not block.is_finished:
            start_index, started_at = block.example_index, time.perf_counter()
            block.advance_students(int(slice_steps) + 1)
            elapsed_seconds = time.perf_counter() - started_at + 1e-9  # never 0
            step_count = block.example_index - start_index
            if step_count > slice_steps:  # a truncated slice does not measure the speed
                target_steps = step_count * _TIME_SLICE_SECONDS / elapsed_seconds
                slice_steps = min(_MAX_SLICE_GROWTH * slice_steps, target_steps)
            with self._lock:
                self.completed_update_count += step_count * len(positions)
                if pause_event.is_set() and not block.is_finished:
                    self._paused_blocks.append((positions, block))
                    return
        self.collector.add_block(positions, block)

    def _take_next_block(self) -> tuple[range, StudentBlock] | None:
        """Return a paused block, or else a new one, with its positions; None if none remains."""
        with self._lock:
            if self._paused_blocks:
                return self._paused_blocks.pop()
            if self.is_finished:
                return None
            family, offset = self.plan.locate_position(self._next_position)
            block_size, group_size = self.plan.compute_block_shape(
                family, self.thread_count, offset
            )
            positions = range(self._next_position, self._next_position + block_size)
            self._next_position = positions.stop
        return positions, self._create_block(positions, group_size)

    def _create_block(self, positions: range, group_size: int) -> StudentBlock:
        """Return the students at `positions` at α = 0, with a monitor if --passage is used."""
        configuration = self.plan.configuration
        run_indices = self.plan.get_run_indices(positions)
        points, student_indices = np.divmod(run_indices, configuration.student_count)
        unique_points, model_indices = np.unique(points, return_inverse=True)
        family, _ = self.plan.locate_position(positions.start)
        assert configuration.seed is not None
        block_spec = BlockSpec(
            models=[configuration.models[point] for point in unique_points.tolist()],
            model_indices=model_indices,
            student_indices=student_indices,
            record_steps=family.record_steps,
            seed=configuration.seed,
            group_size=group_size,
            allows_skipping=not configuration.no_skip,
        )
        if not configuration.conditions:
            return family.engine(block_spec)
        passage_spec = PassageSpec(
            configuration.conditions, configuration.stop, configuration.uses_overlap_matrices
        )
        return PassageMonitor(family.engine, block_spec, passage_spec)

    def get_state(self) -> CheckpointArrays:
        """Return the arrays from which any number of threads can resume. Workers must be paused."""
        block_table = [
            (positions.start, positions.stop, block.block_spec.group_size, block.example_index)
            for positions, block in self._paused_blocks
        ]
        state: CheckpointArrays = {
            "progress": np.array([self._next_position, self.completed_update_count]),
            "blocks": np.array(block_table),
        }
        for positions, block in self._paused_blocks:
            for name, array in block.get_checkpoint_arrays().items():
                state[f"{positions.start}.{name}"] = array
        return state | self.collector.get_state()

    def restore_state(self, read_array: ArrayReader) -> None:
        """Load the arrays of `get_state`, and recreate the paused blocks."""
        self._next_position, self.completed_update_count = read_array("progress").tolist()
        self.collector.restore_state(read_array, self._next_position)
        for start, stop, group_size, example_index in read_array("blocks").tolist():
            positions = range(start, stop)
            block = self._create_block(positions, group_size)
            block.restore_checkpoint(example_index, partial(_read_block_array, read_array, start))
            self._paused_blocks.append((positions, block))


def _read_block_array(read_array: ArrayReader, position: int, name: str) -> NDArray[np.generic]:
    """Read the checkpoint array `name` of the block that starts at `position`."""
    return read_array(f"{position}.{name}")


def _estimate_step_seconds(block: StudentBlock) -> float:
    """Estimate the time in which all students of `block` learn one example."""
    update_nanoseconds = block.estimate_costs(block.model).update_nanoseconds
    return 1e-9 * update_nanoseconds * len(block.block_spec.student_indices)


def _estimate_initial_slice_steps(block: StudentBlock) -> float:
    """Return a conservative step count for the first time slice, before any speed is measured."""
    step_count = min(_TIME_SLICE_SECONDS / _estimate_step_seconds(block), _MAX_INITIAL_SLICE_STEPS)
    if is_jit_disabled():
        return step_count / _INTERPRETER_SLOWDOWN
    if block.model.step.user_definitions:
        return step_count / _USER_FUNCTION_SLOWDOWN
    return step_count
