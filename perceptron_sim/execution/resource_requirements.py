"""Estimates of the memory and disk space that a job needs."""

from pathlib import Path
from typing import NamedTuple

from .. import resources
from ..config.configuration import THEORY_ENGINE, Configuration
from .plan import ExecutionPlan
from .result_schema import ResultSchema

_MAX_NEGLIGIBLE_BYTES = 1e7  # less working memory is ignored in the size of a checkpoint
_RESULT_MEMORY_FACTOR = 1.15  # allows for temporary arrays while the result is built and written
_RESULT_SIZE_HINT = "use --means-only, fewer --students or --points, or --shard"


class ResourceRequirements(NamedTuple):
    """The estimated sizes of a job's data."""

    result_bytes: int
    working_bytes: int  # of the active blocks, which a checkpoint stores too
    # How the user can reduce `working_bytes`.
    working_memory_hint: str = "lower --n or --threads, or use --inputs gaussian"

    @property
    def peak_memory_bytes(self) -> float:
        """The memory for the result, the active blocks and the interpreter."""
        result_bytes = _RESULT_MEMORY_FACTOR * self.result_bytes
        return result_bytes + self.working_bytes + resources.MEMORY_OVERHEAD_BYTES

    @property
    def peak_disk_bytes(self) -> float:
        """The disk space for a checkpoint while the next one, or the result, is being written."""
        is_negligible = self.working_bytes <= _MAX_NEGLIGIBLE_BYTES
        return 2 * self.result_bytes + (0 if is_negligible else self.working_bytes)

    def check_availability(self, output_path: Path | None) -> None:
        """Raise BadInput if the free memory, or the disk space at `output_path`, is too small."""
        is_result_larger = self.result_bytes > self.working_bytes
        memory_hint = _RESULT_SIZE_HINT if is_result_larger else self.working_memory_hint
        resources.check_memory(self.peak_memory_bytes, "this job", memory_hint)
        if output_path:
            description = "the result, with its checkpoint,"
            resources.check_disk_space(
                self.peak_disk_bytes, output_path.parent, description, _RESULT_SIZE_HINT
            )


def estimate_requirements(
    configuration: Configuration, plan: ExecutionPlan | None, thread_count: int
) -> ResourceRequirements:
    """Estimate the requirements of executing `plan`, which is None for the theory alone."""
    schema = ResultSchema(configuration)
    if configuration.engine == THEORY_ENGINE or plan is None:
        return ResourceRequirements(schema.estimate_result_bytes(len(configuration.models), 0), 0)
    run_count, worker_count = len(plan.run_indices), plan.count_workers(thread_count)
    student_count = min(run_count, configuration.student_count)
    result_bytes = schema.estimate_result_bytes(len(plan.point_indices), student_count)
    working_bytes = 0
    for family in plan.families:
        block_size, _ = plan.compute_block_shape(family, thread_count)
        active_run_count = min(block_size * worker_count, run_count)
        working_bytes = max(working_bytes, plan.estimate_run_bytes(family) * active_run_count)
    if configuration.models[0].parameters.training_set:
        hint = "lower --training-set, --n or --threads"
        return ResourceRequirements(result_bytes, working_bytes, hint)
    return ResourceRequirements(result_bytes, working_bytes)
