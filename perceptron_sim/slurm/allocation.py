"""The options of sbatch for the shard jobs and for the merge job.

In rising precedence they come from psim's defaults, SBATCH_* variables, --sbatch and, for the merge
job, --merge-sbatch. The merge job inherits no option that concerns a GPU.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import BadInput
from . import gpu_options
from .options import (
    MEMORY_OPTIONS,
    SbatchOptions,
    create_option,
    get_value,
    override_options,
    parse_arguments,
    read_environment_options,
    remove_options,
)

BYTES_PER_MEGABYTE = 2**20  # as in Slurm
_DEFAULT_CPUS = {"cpu": 1, "gpu": 4}  # a GPU needs several to initialize and score its students
_MERGE_MEGABYTES = 600  # the merge streams its input, whatever the size of the result
# A shard is signalled this long before its time limit, so that it can save a checkpoint. A short
# job gets less notice, or little of its time would remain for work.
_WARNING_SECONDS = 60
_SHORT_JOB_WARNING_SECONDS = 10
_SHORT_JOB_SECONDS = 300


class Allocation(NamedTuple):
    """The resources of one submission."""

    time_limit_seconds: float | None  # the time limit of each job
    cpu_count: int  # of a shard, unless `user_options` set them
    user_options: SbatchOptions  # from SBATCH_* and --sbatch, with the GPU for --device gpu
    merge_overrides: SbatchOptions  # from --merge-sbatch
    throttle: int | None  # the maximum number of shards that run at once
    device: str
    memory_megabytes: int | None = None  # a shard's default; None if Slurm does not count memory

    @property
    def cluster(self) -> str:
        """The value of --clusters; empty for the local cluster."""
        return get_value(self.user_options, "clusters")

    def get_shard_options(self, scenario: str) -> SbatchOptions:
        """Return the options of the array whose tasks run the shards."""
        is_short = (self.time_limit_seconds or math.inf) < _SHORT_JOB_SECONDS
        warning_seconds = _SHORT_JOB_WARNING_SECONDS if is_short else _WARNING_SECONDS
        defaults = (
            *self._get_default_options(scenario, self.cpu_count, self.memory_megabytes),
            create_option("signal", f"B:USR1@{warning_seconds}"),
        )
        return gpu_options.ensure_task_count(override_options(defaults, self.user_options))

    def get_merge_options(self) -> SbatchOptions:
        """Return the options of the job that merges the shards."""
        megabytes = _MERGE_MEGABYTES if self.memory_megabytes else None
        defaults = self._get_default_options("merge", 1, megabytes)
        inherited = gpu_options.remove_gpu_options(self.user_options)
        # A --mem-per-cpu that suffices for a shard's CPUs can be too small for a single CPU.
        if get_requested_bytes(inherited, default_cpus=1) < _MERGE_MEGABYTES * BYTES_PER_MEGABYTE:
            inherited = remove_options(inherited, *MEMORY_OPTIONS)
        options = override_options(override_options(defaults, inherited), self.merge_overrides)
        return gpu_options.ensure_task_count(options)

    def _get_default_options(
        self, job_name: str, cpu_count: int, megabytes: int | None
    ) -> SbatchOptions:
        """Return psim's defaults for a job called psim-`job_name`, which may be requeued."""
        arguments = [f"--job-name=psim-{job_name}", f"--cpus-per-task={cpu_count}"]
        if self.time_limit_seconds == math.inf:
            arguments.append("--time=0")  # Slurm's notation for no limit
        elif self.time_limit_seconds:
            arguments.append(f"--time={math.ceil(self.time_limit_seconds / 60)}")
        if megabytes:
            arguments.append(f"--mem={megabytes}M")
        return parse_arguments([*arguments, "--requeue", "--open-mode=append"], "--sbatch")


def create_allocation(
    *,
    time_limit_seconds: float | None,
    cpu_count: int | None,
    throttle: int | None,
    device: str,
    sbatch_arguments: Sequence[str],
    merge_arguments: Sequence[str],
) -> Allocation:
    """Return the allocation for the options of psim submit. An omitted number is None."""
    explicit_options = parse_arguments(sbatch_arguments, "--sbatch")
    if array := get_value(explicit_options, "array"):
        throttle = _parse_array_throttle(array)
    explicit_options = remove_options(explicit_options, "array")
    user_options = _resolve_user_options(explicit_options, cpu_count, device)
    merge_overrides = parse_arguments(merge_arguments, "--merge-sbatch")
    _check_merge_overrides(merge_overrides)
    cpu_count = cpu_count or _DEFAULT_CPUS[device]
    return Allocation(
        time_limit_seconds, cpu_count, user_options, merge_overrides, throttle, device
    )


def _parse_array_throttle(array: str) -> int:
    """Return T of --array=INDICES%T, the only part of that option that a user may set."""
    if not (match := re.fullmatch(r"[\d,-]*%(\d+)", array)):
        raise BadInput(
            f"--sbatch cannot set --array={array}, since psim chooses the task indices; "
            "use --shards, and --throttle to limit the concurrent tasks"
        )
    return int(match[1])


def _resolve_user_options(
    explicit_options: SbatchOptions, cpu_count: int | None, device: str
) -> SbatchOptions:
    """Return `explicit_options` with the applicable SBATCH_* variables and the device's GPU."""
    defaults = read_environment_options()
    if cpu_count:
        defaults = remove_options(defaults, "cpus-per-gpu")
    if gpu_options.has_gpu_request(explicit_options):
        defaults = gpu_options.remove_gpu_requests(defaults)

    def combine_with(defaults: SbatchOptions) -> SbatchOptions:
        options = override_options(defaults, explicit_options)
        return gpu_options.ensure_gpu_request(options) if device == "gpu" else options

    # sbatch rejects these without an entire GPU, and a login script may set them for all jobs.
    if not gpu_options.count_gpus(combine_with(defaults)):
        defaults = remove_options(defaults, *gpu_options.PER_GPU_OPTIONS)
    return combine_with(defaults)


def _check_merge_overrides(options: SbatchOptions) -> None:
    """Reject an option with which the merge job could not depend on the shard jobs."""
    for option in options:
        is_alternative = option.name == "dependency" and "?" in option.value
        if is_alternative or option.name in ("array", "clusters"):
            raise BadInput(
                f"--merge-sbatch cannot take {option.argument}: the merge is a single job that "
                "waits for all shards, on their cluster"
            )


def count_cpus(options: SbatchOptions, default_cpus: int) -> int:
    """Return the number of CPUs that `options` request, or `default_cpus` if they set none."""
    for option in options:
        if option.cpus_per_task.isdecimal():
            return int(option.cpus_per_task)
        if option.name == "cpus-per-gpu" and option.value.isdecimal():
            return int(option.value) * max(1, gpu_options.count_gpus(options))
    return default_cpus


def get_requested_bytes(options: SbatchOptions, default_cpus: int) -> float:
    """Return the memory that `options` request.

    It is infinite if they set no limit: no memory option, a size of 0 (the entire node), or a
    malformed size, which sbatch reports.
    """
    multipliers = {
        "mem": 1,
        "mem-per-cpu": count_cpus(options, default_cpus),
        "mem-per-gpu": gpu_options.count_gpus(options),
    }
    for name, multiplier in multipliers.items():
        if size := re.fullmatch(r"(\d+)([KMGT]?)B?", get_value(options, name).upper()):
            unit_bytes = 1024 ** ("KMGT".index(size[2] or "M") + 1)
            return multiplier * int(size[1]) * unit_bytes or math.inf
    return math.inf
