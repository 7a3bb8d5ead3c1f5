"""Submission of the shards that are neither finished nor queued, and of the merge job."""

import logging
from collections.abc import Container
from itertools import groupby
from pathlib import Path

from ..config.configuration import Configuration
from ..errors import BadInput, PsimError
from ..results.saving import read_identity
from . import commands
from .allocation import Allocation
from .commands import JobId
from .job_directory import (
    MERGE_LOG_PATTERN,
    MERGE_SCRIPT_NAME,
    SHARD_LOG_PATTERN,
    SHARD_SCRIPT_NAME,
    get_shard_path,
)
from .options import SbatchOptions, get_value

log = logging.getLogger(__name__)

_MERGE_HINT = (
    "repeat this command with options for the merge job, such as --merge-sbatch=--partition=NAME "
    "for a CPU partition, or --merge-sbatch=--gres=gpu:1 if only GPU jobs are accepted"
)


def find_queued_jobs(directory: Path) -> tuple[dict[int, JobId], list[JobId]]:
    """Return the pending or running jobs that were submitted from `directory`.

    Each line of its jobs.txt has a job id and a role: "merge", or an array's shard offset.

    Returns:
        The array of each queued shard, by shard index; and the queued merge jobs.
    """
    jobs_path = directory / "jobs.txt"
    if not jobs_path.exists():
        return {}, []
    roles = {}
    for line in jobs_path.read_text().splitlines():
        job_id, role = line.split()
        roles[JobId(*job_id.split(";"))] = role
    queued_shards, merge_jobs = {}, []
    for job, task_index in commands.iter_queued_tasks(list(roles), jobs_path.stat().st_uid):
        if roles[job] == "merge":
            merge_jobs.append(job)
        elif task_index.isdecimal():
            queued_shards[int(roles[job]) + int(task_index)] = job
    return queued_shards, merge_jobs


def submit_missing_jobs(
    configuration: Configuration, directory: Path, shard_count: int, allocation: Allocation
) -> None:
    """Submit the missing shards and a merge job from a `directory` that is already prepared."""
    result_path = directory / "result.h5"
    if result_path.exists():
        if read_identity(result_path) != configuration.identity:
            raise BadInput(f"{result_path} is not the result of this configuration; move it away")
        log.info("%s is done already", result_path)
        return
    queued_shards, merge_jobs = find_queued_jobs(directory)
    missing_shards = _find_missing_shards(configuration, directory, shard_count, queued_shards)
    if merge_jobs and not missing_shards:
        log.info("nothing is missing; %d shards and the merge are in the queue", len(queued_shards))
        return
    if not (array_size := commands.get_max_array_size(allocation.cluster)):
        raise BadInput("this Slurm allows no job arrays; run psim run --shard I/K in separate jobs")
    submitter = _JobSubmitter(directory, allocation, configuration.scenario)
    submitter.check_merge_job(has_missing_shards=bool(missing_shards))
    arrays = sorted(set(queued_shards.values()))
    for array_index, shard_indices in groupby(missing_shards, lambda index: index // array_size):
        arrays.append(submitter.submit_array(array_index * array_size, list(shard_indices), arrays))
    commands.cancel_jobs(merge_jobs)  # they do not wait for the new arrays, so they would fail
    merge_job = submitter.submit_merge(arrays)
    log.info(
        "submitted merge %s, which will write %s; follow it with psim status",
        merge_job.number,
        result_path,
    )


def _find_missing_shards(
    configuration: Configuration, directory: Path, shard_count: int, queued_shards: Container[int]
) -> list[int]:
    """Return the indices of the shards that are neither finished nor in `queued_shards`.

    Raises:
        BadInput: A shard's file is damaged, or belongs to another configuration.
    """
    missing_shards = []
    for index in range(shard_count):
        path = get_shard_path(directory, index)
        if not path.exists():
            if index not in queued_shards:
                missing_shards.append(index)
        elif read_identity(path) != configuration.identity._replace(shard=(index, shard_count)):
            raise BadInput(
                f"{path} is damaged or of another configuration; move it away and submit again"
            )
    return missing_shards


class _JobSubmitter:
    """Submits the jobs of one directory, and records their ids in its jobs.txt.

    All options go on sbatch's command line, since SBATCH_* variables override a script's.
    """

    def __init__(self, directory: Path, allocation: Allocation, scenario: str) -> None:
        self._directory = directory
        self._throttle = allocation.throttle
        self._shard_options = allocation.get_shard_options(scenario)
        self._merge_options = allocation.get_merge_options()

    def check_merge_job(self, has_missing_shards: bool) -> None:
        """Raise BadInput if Slurm would reject the merge job, before any shard is queued."""
        arguments = self._get_arguments(self._merge_options, MERGE_LOG_PATTERN, [])
        try:
            reason = commands.probe_submission(self._directory, arguments, MERGE_SCRIPT_NAME)
        except PsimError as error:
            if has_missing_shards:  # if Slurm rejects them too, --merge-sbatch is not the remedy
                arguments = self._get_arguments(self._shard_options, SHARD_LOG_PATTERN, [])
                commands.probe_submission(self._directory, arguments, SHARD_SCRIPT_NAME)
            raise BadInput(
                f"Slurm rejects the merge job, so nothing was submitted; {_MERGE_HINT}. {error}"
            ) from None
        if reason:
            log.warning(
                "Slurm cannot schedule the merge job at present (%s). If it stays pending, cancel "
                "it and %s",
                reason,
                _MERGE_HINT,
            )

    def submit_array(
        self, offset: int, shard_indices: list[int], earlier_arrays: list[JobId]
    ) -> JobId:
        """Submit an array for `shard_indices`, in which task I runs shard `offset` + I."""
        task_ranges = format_index_ranges([index - offset for index in shard_indices])
        throttle = f"%{self._throttle}" if self._throttle else ""
        arguments = self._get_arguments(self._shard_options, SHARD_LOG_PATTERN, earlier_arrays)
        arguments.append(f"--array={task_ranges}{throttle}")
        if throttle and earlier_arrays:  # Slurm throttles each array separately
            previous = earlier_arrays[-1:]
            arguments.append(_format_dependency(previous, self._shard_options, is_merge=False))
        array = self._submit_job([*arguments, SHARD_SCRIPT_NAME, str(offset)], role=str(offset))
        suffix = f" + {offset}" if offset else ""
        log.info("submitted array %s: shards %s%s", array.number, task_ranges, suffix)
        return array

    def submit_merge(self, arrays: list[JobId]) -> JobId:
        """Submit the merge job, which starts when all of `arrays` have ended."""
        arguments = self._get_arguments(self._merge_options, MERGE_LOG_PATTERN, arrays)
        if arrays:
            arguments.append(_format_dependency(arrays, self._merge_options, is_merge=True))
        try:
            return self._submit_job([*arguments, MERGE_SCRIPT_NAME], role="merge")
        except PsimError as error:  # for example, the arrays have reached a limit on queued jobs
            raise PsimError(
                "the merge job was not submitted, but queued shards will run; repeat this command "
                f"to submit only the merge, with --merge-sbatch if it needs other options. {error}"
            ) from None

    def _get_arguments(
        self, options: SbatchOptions, log_pattern: str, earlier_arrays: list[JobId]
    ) -> list[str]:
        """Return sbatch's arguments for a job on the same cluster as `earlier_arrays`."""
        clusters = [f"--clusters={job.cluster}" for job in earlier_arrays[:1] if job.cluster]
        log_argument = _format_log_option(self._directory, log_pattern)
        return [log_argument, *(option.argument for option in options), *clusters]

    def _submit_job(self, arguments: list[str], role: str) -> JobId:
        """Submit a job, and append its id and `role` to jobs.txt for `find_queued_jobs`."""
        job = commands.submit_job(self._directory, arguments)
        with (self._directory / "jobs.txt").open("a") as file:
            file.write(f"{job} {role}\n")
        return job


def _format_dependency(arrays: list[JobId], options: SbatchOptions, is_merge: bool) -> str:
    """Return the option that makes a job wait for `arrays`, and for the dependency in `options`.

    The type is afterany, so that the merge job reports a failed shard instead of waiting forever.
    """
    user_dependency = get_value(options, "dependency")
    numbers = ":".join(array.number for array in arrays)
    if not user_dependency:
        return f"--dependency=afterany:{numbers}"
    if "?" not in user_dependency:
        return f"--dependency=afterany:{numbers},{user_dependency}"
    # Slurm cannot combine "?" (or) with "," (and). The user's dependency is omitted, since
    # `arrays` already wait for it.
    return f"--dependency={'afterany' if is_merge else 'afterok'}:{numbers}"


def format_index_ranges(indices: list[int]) -> str:
    """Format increasing `indices` in Slurm's notation: [0, 1, 2, 3, 7] gives "0-3,7"."""
    ranges = []
    # Consecutive indices have the same difference from their offset in the list.
    for _, pairs in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        consecutive = [index for _, index in pairs]
        first, last = consecutive[0], consecutive[-1]
        ranges.append(f"{first}-{last}" if last > first else str(first))
    return ",".join(ranges)


def _format_log_option(directory: Path, log_pattern: str) -> str:
    """Return the --output option for a log file in the logs/ of `directory`."""
    escaped_directory = str(directory.absolute()).replace("%", "%%")  # Slurm would expand a %
    return f"--output={escaped_directory}/logs/{log_pattern}.log"
