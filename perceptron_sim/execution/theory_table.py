"""The theory at all points of a job.

One thread solves the points in order, concurrently with the simulation. If much work then remains,
it is distributed over forked processes, since the solver is Python code.
"""

import json
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from threading import Event, Lock

import numpy as np
from numpy.typing import NDArray

from ..config.configuration import Configuration
from ..results.result import Variable
from ..theory import solver
from ..theory.evaluation_cache import EvaluationCache, SolverCancelled
from ..theory.first_passage import find_first_passages
from .checkpoint import ArrayReader, CheckpointArrays
from .plan import compute_example_counts
from .processes import can_fork, map_in_child_processes
from .result_schema import ResultSchema, pad_with_nan
from .threads import submit_to_daemon_thread, wait_with_polling

_FORK_THRESHOLD_SECONDS = 0.15  # forking is worthwhile if more work than this remains
_WARMUP_ALPHA = 0.01  # solving up to this α compiles the kernels, and takes little other time
_SIMULATION_ONLY_OBSERVABLES = ("eps_t", "eps_gap")

TheoryAttributes = dict[str, str | float]  # the theory's columns of the result's table at a point


class TheoryTable:
    """Solves and stores the theory at `point_indices`. An `index` is an offset into that array.

    Attributes:
        unsupported_reasons: For each point, why its model has no theory; None if it has one.
        arrays: The curves as [point, …], which are NaN until solved. Empty without a theory.
        error_estimates: The quadrature error of ε_g as [point, α]; NaN where there is no estimate.
        completed_mask: For each point, whether it is solved or needs no solving.
    """

    def __init__(self, configuration: Configuration, point_indices: NDArray[np.int64]) -> None:
        self.configuration = configuration
        self.point_indices = point_indices
        self.schema = ResultSchema(configuration)
        self.unsupported_reasons = [
            solver.get_unsupported_reason(configuration.models[point])
            for point in point_indices.tolist()
        ]
        has_theory = not configuration.no_theory and not all(self.unsupported_reasons)
        self.arrays = {
            name: np.full((len(point_indices), *self.schema.get_shape(name)), np.nan)
            for name in self.schema.curve_dimensions
            if has_theory and name not in _SIMULATION_ONLY_OBSERVABLES
        }
        alpha_count = len(configuration.alphas) if has_theory else 0
        self.error_estimates = np.full((len(point_indices), alpha_count), np.nan)
        self.completed_mask = np.array(
            [bool(reason) or not has_theory for reason in self.unsupported_reasons]
        )
        self._attributes_by_index: dict[int, TheoryAttributes] = {}
        self._evaluation_cache = EvaluationCache()  # of the first unsolved point
        self._lock = Lock()
        self._stop_event = Event()  # ends the solver thread after its current point
        self._min_point_seconds = math.inf  # the shortest time in which a point was solved
        self._solver_future: Future[None] | None = None

    @property
    def is_finished(self) -> bool:
        return bool(self.completed_mask.all())

    @property
    def progress_counts(self) -> tuple[int, int]:
        """The numbers of completed points, and of cached evaluations at the current point.

        The tuple increases whenever a new checkpoint would contain more work than the last.
        """
        return int(self.completed_mask.sum()), len(self._evaluation_cache.entries)

    def _get_unsolved_indices(self) -> list[int]:
        return np.flatnonzero(~self.completed_mask).tolist()

    def get_attributes(self, index: int) -> TheoryAttributes:
        """Return the theory's entries in the result's table, for the completed point `index`."""
        if self.configuration.no_theory:
            return {}
        defaults: TheoryAttributes = {"theory_holds_until": math.inf} if self.arrays else {}
        if reason := self.unsupported_reasons[index]:
            return defaults | {"theory_failure": reason}
        return defaults | self._attributes_by_index[index]

    def _store_solution(self, index: int, solution: solver.TheorySolution) -> None:
        """Store the curves and attributes of `solution`, and mark the point `index` as complete."""
        messages = {"theory_failure": solution.failure, "theory_omission": solution.omission_reason}
        attributes: TheoryAttributes = {name: text for name, text in messages.items() if text}
        attributes["theory_holds_until"] = solution.holds_until
        with self._lock:
            for name, curve in solution.curves.items():
                shape = self.schema.get_shape(name)
                self.arrays[name][index] = pad_with_nan(curve, shape, leading_axis_count=0)
            error = solution.quadrature_error
            self.error_estimates[index] = np.nan if error is None else error
            self._attributes_by_index[index] = attributes
            self.completed_mask[index] = True

    def start_solver_thread(self) -> Future[None]:
        """Start the thread that solves the points unless it is running, and return its future."""
        if self._solver_future is None or self._solver_future.done():
            self._stop_event.clear()
            self._solver_future = submit_to_daemon_thread(self._solve_sequentially)
        return self._solver_future

    def _solve_sequentially(self) -> None:
        """Solve and store the unsolved points in order, until `_stop_event` is set."""
        for index in self._get_unsolved_indices():
            started_at = time.perf_counter()
            with suppress(SolverCancelled):
                point = self.point_indices[index]
                solution = _solve_point(self.configuration, point, self._evaluation_cache)
                # Reset the cache first, or a checkpoint could attribute it to the next point.
                self._evaluation_cache = EvaluationCache()
                self._store_solution(index, solution)
            self._min_point_seconds = min(self._min_point_seconds, time.perf_counter() - started_at)
            if self._stop_event.is_set():
                return

    def cancel_solver(self) -> None:
        """Make the solver thread exit at its next evaluation of a derivative."""
        self._stop_event.set()
        self._evaluation_cache.is_cancelled = True

    def solve_remaining_points(self, cpu_count: int, poll: Callable[[], None]) -> None:
        """Solve all unsolved points, in up to `cpu_count` processes if that is worthwhile.

        `poll` is called periodically, and may raise an exception to stop waiting.
        """

        def poll_and_check_for_fork() -> None:
            poll()
            queued_count = int((~self.completed_mask).sum()) - 1  # excludes the thread's point
            remaining_seconds = self._min_point_seconds * queued_count
            if can_fork(cpu_count) and _FORK_THRESHOLD_SECONDS < remaining_seconds < math.inf:
                self._stop_event.set()

        def solve_in_child(index: int) -> solver.TheorySolution:
            return _solve_point(self.configuration, self.point_indices[index], EvaluationCache())

        if not self.is_finished:
            wait_with_polling([self.start_solver_thread()], poll_and_check_for_fork)
        if not self.is_finished and can_fork(cpu_count):
            indices = self._get_unsolved_indices()
            map_in_child_processes(solve_in_child, indices, cpu_count, self._store_solution, poll)
        if not self.is_finished:  # a fork failed, or a child died
            wait_with_polling([self.start_solver_thread()], poll)

    def compile_kernels(self) -> None:
        """Compile the theory's kernels, by solving the first unsolved point up to a small α."""
        if indices := self._get_unsolved_indices():
            model = self.configuration.models[self.point_indices[indices[0]]]
            solver.solve_model(model, np.array([_WARMUP_ALPHA]))

    def get_state(self) -> CheckpointArrays:
        """Return the solved points and the evaluation cache as arrays for a checkpoint.

        The solver thread may be running. A point that it completes during the write is not in the
        saved mask, so a resumed job solves it again.
        """
        with self._lock:
            state: CheckpointArrays = {
                f"theory.cache.{name}": array
                for name, array in self._evaluation_cache.get_state().items()
            }
            attributes = list(self._attributes_by_index.items())
            state["theory.attributes"] = np.array(json.dumps(attributes))
            state["theory.completed"] = self.completed_mask.copy()
        state |= {f"theory.curves.{name}": array for name, array in self.arrays.items()}
        state["theory.errors"] = self.error_estimates
        return state

    def restore_state(self, read_array: ArrayReader) -> None:
        """Load the arrays of `get_state`."""
        for name, array in self.arrays.items():
            array[...] = read_array(f"theory.curves.{name}")
        self.completed_mask[...] = read_array("theory.completed")
        self.error_estimates[...] = read_array("theory.errors")
        self._attributes_by_index = dict(json.loads(str(read_array("theory.attributes"))))
        self._evaluation_cache.restore_state(lambda name: read_array(f"theory.cache.{name}"))

    def build_variables(self) -> dict[str, Variable]:
        """Return the datasets NAME_theory, and eps_g_theory_error if any point has an estimate."""
        variables = {
            f"{name}_theory": Variable(self.schema.curve_dimensions[name], array)
            for name, array in self.arrays.items()
        }
        if not np.isnan(self.error_estimates).all():
            variables["eps_g_theory_error"] = Variable(("alpha",), self.error_estimates)
        return variables


def _solve_point(
    configuration: Configuration, point: int, evaluation_cache: EvaluationCache
) -> solver.TheorySolution:
    """Solve the theory, and any first-passage times, for the model at `point` of the sweep.

    If N is finite, each α is rounded to the step at which the students are recorded.
    """
    model, is_finite_size = configuration.models[point], not configuration.exact_alphas
    as_matrices = configuration.uses_overlap_matrices
    if is_finite_size:
        alphas = compute_example_counts(configuration, model) / model.parameters.n
    else:
        alphas = np.array(configuration.alphas)
    solution = solver.solve_model(
        model,
        alphas,
        as_matrices=as_matrices,
        check_finite_size=is_finite_size,
        evaluation_cache=evaluation_cache,
    )
    if configuration.conditions:
        solution.curves["passage"] = find_first_passages(
            model, configuration.conditions, alphas.item(-1), as_matrices, evaluation_cache
        )
    return solution
