"""Execution of a job: simulate, solve the theory, write checkpoints and save the result."""

import logging
import time
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np

from .. import resources
from ..config.configuration import THEORY_ENGINE, Configuration
from ..config.options import ParsedOptions, get_option
from ..errors import BadInput, PsimError, RunStoppedError
from ..files import remove_stale_temporary_files
from ..jit.machine import is_jit_disabled
from ..kernels import user_functions
from ..metrics import validity
from ..model.model import Model
from ..results.result import Result, Variable, build_table, compute_swept_values
from ..results.saving import save_result
from . import checkpoint, provenance
from .cancellation import (
    INTERRUPTED_EXIT_CODE,
    USER_FUNCTION_TIMEOUT_SECONDS,
    StopController,
    StopRequested,
    UserFunctionTimeout,
)
from .destination import Destination
from .leases import Lease
from .plan import compute_example_counts, create_plan
from .processes import compile_in_background
from .progress import ProgressReporter
from .recovery import write_with_fallback
from .resource_requirements import estimate_requirements
from .simulation import Simulation
from .theory_table import TheoryTable
from .threads import submit_to_daemon_thread

log = logging.getLogger(__name__)

_MAX_MESSAGES_PER_CATEGORY = 3  # so that a large sweep does not log a message for every point
# How long the theory may exceed the time limit before it has made any progress that can be saved.
_THEORY_TIMEOUT_SECONDS = 10 * USER_FUNCTION_TIMEOUT_SECONDS


class JobExecutor:
    """Executes a configuration. The constructor validates the device, memory and disk space.

    Args:
        configuration: What to compute. A simulation must have a seed.
        options: The user's options, of which those for threads, device and checkpoints are used.
        stop_controller: Reports signals and the time limit.
        output_path: The result file, beside which checkpoints are written; None for no checkpoints.
        lease: A lease on the checkpoint, which is renewed while the job runs.
    """

    def __init__(
        self,
        configuration: Configuration,
        options: ParsedOptions,
        stop_controller: StopController,
        output_path: Path | None = None,
        lease: Lease | None = None,
    ) -> None:
        self.configuration = configuration
        self.options = options
        self.stop_controller = stop_controller
        self.lease = lease
        if is_jit_disabled():
            self.thread_count = 1
        else:
            self.thread_count = options.get("threads") or resources.get_available_cpu_count()
        identity = configuration.identity
        self.checkpoint_path = output_path and checkpoint.get_checkpoint_path(output_path, identity)
        # Resolved at once, since the working directory may be changed or deleted during the job.
        self._absolute_checkpoint_path = self.checkpoint_path and self.checkpoint_path.absolute()
        plan = None
        if configuration.engine != THEORY_ENGINE:
            plan = create_plan(configuration, get_option(options, "device"))
        self._device_metadata = plan.acquire_device() if plan else {}
        requirements = estimate_requirements(configuration, plan, self.thread_count)
        requirements.check_availability(output_path)
        self.point_indices = plan.point_indices if plan else np.arange(len(configuration.models))
        self.simulation = Simulation(plan, self.thread_count) if plan else None
        self.theory = TheoryTable(configuration, self.point_indices)
        if not plan and all(self.theory.unsupported_reasons):
            raise BadInput(f"{self.theory.unsupported_reasons[0]}; simulate it with psim run")
        if (
            self.checkpoint_path
        ):  # It is cached now, since the source may be updated during the job.
            checkpoint.get_writer_version()
        self.start_time = datetime.now(UTC).isoformat(timespec="seconds")
        self._started_at = self._saved_at = time.monotonic()
        self._checkpoint_interval_seconds: float = get_option(options, "checkpoint_every")
        self._can_save_checkpoint = False

    def run(self) -> Result:
        """Compute and return the result, resuming from the checkpoint if there is one.

        Raises:
            RunStoppedError: A signal or the time limit stopped the job. A checkpoint was saved,
                unless a user-defined function did not return.
        """
        try:
            self._compile_and_resume()
            if self.checkpoint_path and self.thread_count > 1:
                submit_to_daemon_thread(_preload_output_modules)
            self._run_simulation()
            self._solve_theory()
        except StopRequested:
            self._save_checkpoint()
            raise self._create_stop_error() from None
        except UserFunctionTimeout as timeout:
            raise self._create_timeout_error(timeout) from None
        except KeyboardInterrupt:  # in the Python interface, which installs no signal handlers
            self._save_checkpoint()
            raise
        finally:
            self.theory.cancel_solver()
        return self._build_result()

    def _compile_and_resume(self) -> None:
        """Verify the user-defined functions, compile the kernels and load any checkpoint."""
        # An existing checkpoint must not be overwritten before it has been loaded.
        self._can_save_checkpoint = not self._has_checkpoint()
        configuration = self.configuration
        run_interruptibly = self.stop_controller.run_interruptibly
        for models in configuration.model_groups:
            if models[0].step.user_definitions:
                run_interruptibly(partial(user_functions.compile_user_functions, models[0]))
                run_interruptibly(
                    partial(user_functions.verify_user_functions, models, configuration.alphas[-1]),
                    timeout_seconds=USER_FUNCTION_TIMEOUT_SECONDS,
                )
        if self.simulation:
            key = (self.simulation.plan.families[0].engine, configuration.no_theory)
            with compile_in_background(key, self.thread_count, self._compile_helpers_and_theory):
                run_interruptibly(self.simulation.compile_kernels)
        if self._has_checkpoint():
            self._restore_checkpoint()
        self._can_save_checkpoint = True

    def _compile_helpers_and_theory(self) -> None:
        """Compile all kernels of the job except the engines' main kernels."""
        assert self.simulation
        for family in self.simulation.plan.families:
            family.engine.compile_helpers(family.model)
        self.theory.compile_kernels()

    def _has_checkpoint(self) -> bool:
        return bool(self.checkpoint_path and self.checkpoint_path.exists())

    def _run_simulation(self) -> None:
        """Simulate all students, pausing for each checkpoint and for a requested stop."""
        if not (simulation := self.simulation):
            return
        if self.thread_count > 1:  # the kernels release the global interpreter lock
            self.theory.start_solver_thread()
        with self._create_progress_reporter(
            "updates", simulation.completed_update_count, simulation.total_update_count
        ) as progress:

            def should_pause() -> bool:
                progress.update(simulation.completed_update_count)
                self._renew_lease()
                return self._is_checkpoint_due() or self.stop_controller.is_requested

            while not simulation.is_finished:
                simulation.run_until_paused(should_pause, self.stop_controller)
                if not (simulation.is_finished and self.theory.is_finished):
                    self._handle_pause()

    def _solve_theory(self) -> None:
        """Solve the remaining theory, with periodic checkpoints and checks for a requested stop.

        The time limit applies only after some progress, so that repeating a job with a very short
        limit eventually finishes it. A solver without progress is stopped after a timeout.
        """
        initial_counts = self.theory.progress_counts
        deadline = max(self.stop_controller.deadline, time.monotonic()) + _THEORY_TIMEOUT_SECONDS
        with self._create_progress_reporter(
            "theory curves", initial_counts[0], len(self.point_indices)
        ) as progress:

            def poll() -> None:
                counts = self.theory.progress_counts
                progress.update(counts[0])
                self._renew_lease()
                can_pause = (
                    counts > initial_counts
                    or time.monotonic() > deadline
                    or self.stop_controller.received_signal
                )
                if can_pause and not self.theory.is_finished:
                    self._handle_pause()

            self.theory.solve_remaining_points(self.thread_count, poll)

    def _create_progress_reporter(
        self, unit: str, initial_count: int, total_count: int
    ) -> closing[ProgressReporter]:
        """Return a reporter as a context manager. It is silent with --quiet, or a total of 1."""
        is_quiet = get_option(self.options, "quiet") or total_count == 1
        return closing(ProgressReporter(unit, initial_count, total_count, is_quiet))

    def _handle_pause(self) -> None:
        """Raise StopRequested if a stop is requested; otherwise save a checkpoint if one is due."""
        if self.stop_controller.is_requested:
            raise StopRequested
        if self._is_checkpoint_due():
            self._save_checkpoint()

    def _renew_lease(self) -> None:
        if self.lease:
            self.lease.renew()

    def _is_checkpoint_due(self) -> bool:
        """Return whether the job writes checkpoints, and --checkpoint-every has elapsed."""
        return (
            self.checkpoint_path is not None
            and time.monotonic() > self._saved_at + self._checkpoint_interval_seconds
        )

    def _get_completed_fraction(self) -> float:
        """Return the completed fraction of the updates, or of the points for the theory alone."""
        if simulation := self.simulation:
            return simulation.completed_update_count / max(simulation.total_update_count, 1)
        return float(self.theory.completed_mask.mean())

    def _save_checkpoint(self) -> None:
        """Write a checkpoint, unless the job has no output or has yet to load an existing one."""
        if not (self._absolute_checkpoint_path and self._can_save_checkpoint):
            return
        arrays = self.theory.get_state()
        if self.simulation:
            arrays |= self.simulation.get_state()
        header = checkpoint.CheckpointHeader(
            identity=self.configuration.identity,
            written_by=checkpoint.get_writer_version(),
            start_time=self.start_time,
            duration=time.monotonic() - self._started_at,
            done=self._get_completed_fraction(),
            spec=self.configuration.build_spec(),
            device=self._get_checkpoint_device(),
        )
        write = partial(checkpoint.write_checkpoint, header=header, arrays=arrays)
        write_with_fallback(self._absolute_checkpoint_path, "checkpoint", write)
        self._saved_at = time.monotonic()

    def _get_checkpoint_device(self) -> str | None:
        """Return the device to which the checkpoint is specific, or None if it is portable.

        Only explicit weights are laid out differently on the CPU and the GPU.
        """
        has_explicit_weights = self.configuration.engine == "weights"
        return get_option(self.options, "device") if has_explicit_weights else None

    def _restore_checkpoint(self) -> None:
        """Load the checkpoint, or raise BadInput if it is of another version or device."""
        path, device = self.checkpoint_path, self._get_checkpoint_device()
        assert path
        with checkpoint.open_checkpoint(path) as (header, read_array):
            if not checkpoint.is_current_version(header):
                raise BadInput(
                    f"{path} was written by another version of psim; "
                    "finish with that version, or restart with --force"
                )
            if header["device"] != device:
                raise BadInput(
                    f"{path} was written with --device {header['device']}, got --device {device}; "
                    f"finish with --device {header['device']}, or restart with --force"
                )
            self.theory.restore_state(read_array)
            if self.simulation:
                self.simulation.restore_state(read_array)
        self.start_time = header["start_time"]
        self._started_at -= header["duration"]
        log.info("resuming from %s, %.1f%% done", path, 100 * header["done"])

    def _create_stop_error(self) -> RunStoppedError:
        """Return the error that says why the job stopped, how far it got and how to resume it."""
        message = f"stopped by {self.stop_controller.reason}"
        if self._can_save_checkpoint:  # otherwise the saved progress has not been loaded
            message += f" at {100 * self._get_completed_fraction():.1f}%"
        if self.checkpoint_path:
            command = "the same command"
            # With --force, a job does not adopt the seed of a checkpoint.
            if get_option(self.options, "force") and "seed" not in self.options and self.simulation:
                command += f" with --seed {self.configuration.seed}"
            message += f"; {command} resumes from {self.checkpoint_path}"
        return RunStoppedError(message, self.stop_controller.exit_code)

    def _create_timeout_error(self, timeout: UserFunctionTimeout) -> RunStoppedError:
        """Return the error that names the user-defined functions, one of which did not return."""
        names = " or ".join(
            function.name
            for functions in self.configuration.functions_by_role.values()
            for function in functions
            if function.is_user_defined
        )
        # The exit code must not say that the job is resumable, or Slurm would requeue it forever.
        is_interrupted = self.stop_controller.exit_code == INTERRUPTED_EXIT_CODE
        return RunStoppedError(
            f"stopped: {names} does not return {timeout}; look for an infinite loop in it",
            INTERRUPTED_EXIT_CODE if is_interrupted else PsimError.exit_code,
        )

    def _build_result(self) -> Result:
        """Assemble the metadata, the table of points and the datasets of the finished job."""
        configuration = self.configuration
        models = [configuration.models[point] for point in self.point_indices.tolist()]
        metadata = provenance.build_metadata(configuration) | {"start_time": self.start_time}
        table_rows = [
            {**provenance.serialize_parameters(model), **self.theory.get_attributes(index)}
            for index, model in enumerate(models)
        ]
        datasets = {"examples": _build_examples_variable(configuration, models)}
        if simulation := self.simulation:
            datasets |= simulation.collector.build_variables()
            _add_simulation_attributes(table_rows, models, simulation)
            metadata["threads"] = self.thread_count
            metadata |= self._device_metadata
            if configuration.shard:
                runs = simulation.plan.run_indices
                metadata["shard_runs"] = [int(runs.start), int(runs.stop)]
        metadata["duration"] = time.monotonic() - self._started_at
        swept_values = compute_swept_values(configuration.sweep_axes, self.point_indices)
        return Result(
            spec=configuration.build_spec(),
            metadata=metadata,
            point_indices=self.point_indices,
            student_indices=simulation.collector.student_indices if simulation else range(0),
            table=build_table(table_rows) | swept_values,
            datasets=datasets | self.theory.build_variables(),
        )


def _build_examples_variable(configuration: Configuration, models: list[Model]) -> Variable:
    """Return the number of examples at each recorded α, as [model, α]."""
    # The counts depend only on N and the mini-batch size, so each pair is computed once.
    keys = [(model.parameters.n, model.parameters.batch) for model in models]
    representatives = dict(zip(keys, models, strict=True))
    counts = {
        key: compute_example_counts(configuration, model) for key, model in representatives.items()
    }
    return Variable(("alpha",), np.array([counts[key] for key in keys]))


def _add_simulation_attributes(
    table_rows: list[dict[str, object]], models: list[Model], simulation: Simulation
) -> None:
    """Add the student count, the error estimator and any failure to the row of each model."""
    last_alpha = simulation.plan.configuration.alphas[-1]
    student_counts = simulation.collector.count_students_per_point().tolist()
    for row, model, student_count in zip(table_rows, models, student_counts, strict=True):
        row["students"] = student_count
        row["error_method"] = validity.describe_error_method(model, model.floor_to_step(last_alpha))
    for index, (failure_step, _student, cause) in simulation.collector.failures.items():
        row, model = table_rows[index], models[index]
        row["failed_at"] = failure_step / model.parameters.n
        row["failure"] = model.rule.traits.get_no_learning_reason(model) or cause


def _is_simulation(result: Result) -> bool:
    """Return whether `result` has students, as opposed to the theory alone."""
    return "students" in result.spec


def get_fatal_failures(result: Result) -> list[str]:
    """Return the messages of the failures for which a command exits with code 1.

    A failure of the theory is fatal only if there is no simulation.
    """
    return result.format_failures("failure" if _is_simulation(result) else "theory_failure")


def is_total_failure(result: Result) -> bool:
    """Return whether failures left no ε_g at α > 0 and no finite simulated first-passage time.

    Such a result is not saved. A shard is never a total failure, since the merge needs it.
    """
    errors = result["eps_g_mean" if _is_simulation(result) else "eps_g_theory"]
    has_passages = "passage" in result.spec and _is_simulation(result)
    if result.shard or (has_passages and np.isfinite(result["passage"]).any()):
        return False
    return bool(get_fatal_failures(result)) and bool(np.isnan(errors[:, result.alpha > 0]).all())


def log_theory_warnings(result: Result) -> None:
    """Log the points whose theory failed beside a simulation, omits values or ceases to hold."""
    if _is_simulation(result) and "eps_g_theory" in result.datasets:
        for cause in result.format_failures("theory_failure")[:_MAX_MESSAGES_PER_CATEGORY]:
            log.warning("%s. The simulation is kept, with NaN for this theory", cause)
    for omission in result.format_failures("theory_omission")[:_MAX_MESSAGES_PER_CATEGORY]:
        log.info("%s", omission)
    holds_until = result.table.get("theory_holds_until", np.zeros(0))
    departing_points = np.flatnonzero(holds_until < result.alpha[-1]).tolist()
    for point in departing_points[:_MAX_MESSAGES_PER_CATEGORY]:
        log.info(
            "%sthe theory holds until α = %g. An unstable mode, as at a saddle point, amplifies "
            "the fluctuations at this N, and the students then deviate from the theory",
            result.format_point_prefix(point),
            holds_until[point],
        )


def run_to_file(
    destination: Destination, options: ParsedOptions, stop_controller: StopController
) -> tuple[Result, Path]:
    """Execute the destination's configuration, save the result and delete the checkpoints.

    Returns:
        The result and its path. That differs from `destination.path` if another file appeared
        there during the job, and --force is not set.

    Raises:
        PsimError: The job was stopped, all points failed, or the result could not be written.
    """
    configuration, path, lease = destination.configuration, destination.path, destination.lease
    force = get_option(options, "force")
    checkpoint_path = checkpoint.get_checkpoint_path(path, configuration.identity)
    try:
        if force and checkpoint_path.exists() and not checkpoint.is_usable(checkpoint_path):
            checkpoint_path.unlink()
        absolute_path = path.absolute()  # the working directory may change during the job
        result = JobExecutor(configuration, options, stop_controller, path, lease).run()
        if is_total_failure(result):
            checkpoint_path.unlink(missing_ok=True)
            raise PsimError(get_fatal_failures(result)[0])

        def write_result(target: Path) -> Path:
            # --force applies only to the output, and not to a recovery file.
            return save_result(result, target, force and target == absolute_path)

        saved_path = path.with_name(write_with_fallback(absolute_path, "result", write_result).name)
        if saved_path != path:
            log.warning("%s appeared during the run, so the result is kept as %s", path, saved_path)
        for obsolete_path in (checkpoint_path, *destination.superseded_checkpoints):
            obsolete_path.unlink(missing_ok=True)
    finally:
        if lease:
            lease.release()
    remove_stale_temporary_files(path)
    return result, saved_path


def _preload_output_modules() -> None:
    """Import the modules that saving needs, so that this time overlaps with the simulation."""
    import h5netcdf  # noqa: F401
    import tomli_w  # noqa: F401

    provenance.get_package_versions()
