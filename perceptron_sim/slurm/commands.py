"""Wrappers of the Slurm commands sbatch, squeue, scancel, scontrol and sinfo."""

import logging
import math
import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import parsing
from ..errors import PsimError
from .options import OPTION_VARIABLES

log = logging.getLogger(__name__)

# These environment variables are hidden from Slurm's commands. They would filter the queue, turn
# the merge job into an array or make sbatch wait.
_HIDDEN_VARIABLE_PREFIXES = ("SQUEUE_", "SCANCEL_", "SINFO_", "SBATCH_ARRAY_INX", "SBATCH_WAIT")
# An enclosing job's SLURM_CPUS_PER_TASK would limit the threads of a job that uses --cpus-per-gpu.
_HIDDEN_VARIABLES = {*OPTION_VARIABLES, "SLURM_CPUS_PER_TASK"}
_DEFAULT_MAX_ARRAY_SIZE = 1001  # Slurm's default for MaxArraySize


class JobId(NamedTuple):
    """A Slurm job or array. Its string form is that of sbatch --parsable: NUMBER[;CLUSTER]."""

    number: str
    cluster: str = ""

    def __str__(self) -> str:
        return f"{self.number};{self.cluster}" if self.cluster else self.number


def _run_command(command: Sequence[str], directory: Path | None = None, quiet: bool = False) -> str:
    """Run `command` in `directory` and return its stdout. Its stderr is logged unless `quiet`.

    Raises:
        PsimError: The exit code is not 0.
    """
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_HIDDEN_VARIABLE_PREFIXES) and name not in _HIDDEN_VARIABLES
    }
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, check=False
    )
    stderr = process.stderr.strip()
    if process.returncode:
        raise PsimError(f"{command[0]} failed: {stderr}")
    if stderr and not quiet:
        log.warning("%s", stderr)
    return process.stdout


def _get_cluster_arguments(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def parse_time_limit(text: str) -> float:
    """Return the seconds in a duration with a unit, such as 2h, or in one of Slurm's time formats.

    Those are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. No limit (0, -1, "unlimited" or "infinite")
    gives infinity.
    """
    if text.strip().lower() in ("unlimited", "infinite", "-1"):
        return math.inf
    match = re.fullmatch(r"(?:(\d{1,5})-)?(\d{1,8})(?::(\d{1,8}))?(?::(\d{1,8}))?", text.strip())
    if not match:
        return parsing.parse_duration(text)
    days, *fields = map(int, match.groups("0"))
    starts_with_hours = match[1] or match[4]  # there are days, or all three fields
    hours, minutes, seconds = fields if starts_with_hours else (0, *fields[:2])
    return 86400 * days + 3600 * hours + 60 * minutes + seconds or math.inf


def submit_job(directory: Path, arguments: Sequence[str]) -> JobId:
    """Submit a job from `directory`. `arguments` are its options, script and script arguments."""
    stdout = _run_command(["sbatch", "--parsable", *arguments], directory)
    if not (match := re.search(r"^(\d+)(?:;(\S+))?$", stdout, re.MULTILINE)):
        raise PsimError(f"expected a job id from sbatch, got {stdout.strip()!r}")
    return JobId(*match.groups(""))


def probe_submission(directory: Path, options: Sequence[str], script: str) -> str | None:
    """Check that Slurm accepts a job, without leaving it in the queue.

    Returns:
        Slurm's message if it accepts the job but cannot schedule it at present; otherwise None.

    Raises:
        PsimError: Slurm rejects the job.
    """
    try:
        _run_command(["sbatch", *options, "--test-only", script], directory, quiet=True)
    except PsimError as error:
        # --test-only also fails while the nodes are drained, so only a real submission is decisive.
        cancel_jobs([submit_job(directory, [*options, "--hold", "--mail-type=NONE", script])])
        return str(error).removeprefix("sbatch failed: ")
    return None


def iter_queued_tasks(jobs: Sequence[JobId], user_id: int) -> Iterator[tuple[JobId, str]]:
    """Yield each pending or running task of the user's `jobs`; nothing if squeue is not installed.

    A task is its job and its array index, which is not a number if the job is not an array.
    """
    if not shutil.which("squeue"):
        return
    command = ["squeue", "--all", "--noheader", "--array", "--format=%F %K", f"--user={user_id}"]
    for cluster in dict.fromkeys(job.cluster for job in jobs):
        stdout = _run_command([*command, *_get_cluster_arguments(cluster)])
        for number, task_index in re.findall(r"^\s*(\d+) (\S+)", stdout, re.MULTILINE):
            if (job := JobId(number, cluster)) in jobs:
                yield job, task_index


def cancel_jobs(jobs: Sequence[JobId]) -> None:
    """Cancel `jobs`, with one call of scancel for each cluster."""
    numbers_by_cluster = defaultdict(list)
    for job in jobs:
        numbers_by_cluster[job.cluster].append(job.number)
    for cluster, numbers in numbers_by_cluster.items():
        _run_command(["scancel", *_get_cluster_arguments(cluster), *numbers])


def _try_run_command(command: list[str]) -> str:
    """Return the stdout of `command`, or "" if it fails, since a site may restrict queries."""
    try:
        return _run_command(command)
    except (PsimError, OSError):
        return ""


def get_max_array_size(cluster: str) -> int:
    """Return the maximum number of tasks in a job array on `cluster`; 0 if arrays are disabled."""
    config = _try_run_command(["scontrol", *_get_cluster_arguments(cluster), "show", "config"])
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
    return min(map(int, limits), default=_DEFAULT_MAX_ARRAY_SIZE)


def get_max_node_megabytes(cluster: str, partition: str) -> int | None:
    """Return the memory of the largest node, or None if sinfo reports none.

    An empty `partition` stands for all partitions of `cluster`.
    """
    command = ["sinfo", "--all", "--noheader", "--Node", "--format=%m"]
    command += _get_cluster_arguments(cluster)
    if partition:
        command.append(f"--partition={partition}")
    sizes = re.findall(r"^(\d+)", _try_run_command(command), re.MULTILINE)
    return max(map(int, sizes), default=None)
