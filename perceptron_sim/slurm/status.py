"""The status of a job's shards, from the files in its directory and from Slurm's queue."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from ..errors import BadInput
from ..execution import checkpoint
from ..results.identity import RunIdentity
from ..results.saving import read_identity
from .job_directory import read_frozen_configuration
from .submission import find_queued_jobs


class ShardStatus(TypedDict):
    """The report of psim status, whose keys are the fields of its JSON output."""

    shards: int  # the number of shards
    done: list[int]  # the indices of the shards that have a result
    under_way: list[int]  # unfinished shards that are queued or have a checkpoint
    missing: list[int]  # all other shards
    stopped: list[int]  # shards of a submitted job that have a checkpoint, but are not queued
    progress: dict[int, float]  # the completed fraction of each shard that has a checkpoint
    foreign: list[str]  # the paths of results that are damaged or belong to another job
    merge_queued: bool
    result: str | None  # the path of the merged result


def get_shard_status(directory: Path) -> ShardStatus:
    """Return the status of the shards in a `directory` of psim submit, or of psim run --shard."""
    if not directory.is_dir():
        raise BadInput(f"{directory} is not a directory; expected the directory of the shards")
    frozen = read_frozen_configuration(directory)
    shard_directory = directory / "shards" if frozen else directory
    results = {path: read_identity(path) for path in sorted(shard_directory.glob("[!.]*.h5"))}
    fractions = _read_checkpoint_fractions(shard_directory)
    if frozen:
        job_identity, shard_count = frozen.identity, frozen.shard_count
    else:
        job_identity, shard_count = _infer_job(directory, [*results.values(), *fractions])
    indices = {
        job_identity._replace(shard=(index, shard_count)): index for index in range(shard_count)
    }
    finished = {indices[identity] for identity in results.values() if identity in indices}
    progress = {
        index: fractions[identity]
        for identity, index in indices.items()
        if identity in fractions and index not in finished
    }
    queued_shards, merge_jobs = find_queued_jobs(directory)
    in_progress = {*queued_shards, *progress} - finished
    was_submitted = (directory / "jobs.txt").exists()
    merged_paths = [
        *(path for path in directory.glob("result.h5") if read_identity(path) == job_identity),
        *(path for path, identity in results.items() if identity == job_identity),
    ]
    return {
        "shards": shard_count,
        "done": sorted(finished),
        "under_way": sorted(in_progress),
        "missing": sorted(set(range(shard_count)) - finished - in_progress),
        "stopped": sorted(in_progress - set(queued_shards)) if was_submitted else [],
        "progress": progress,
        "foreign": [
            str(path)
            for path, identity in results.items()
            if identity != job_identity and identity not in indices
        ],
        "merge_queued": bool(merge_jobs),
        "result": str(merged_paths[0]) if merged_paths else None,
    }


def _read_checkpoint_fractions(directory: Path) -> dict[RunIdentity, float]:
    """Return the completed fraction of each readable checkpoint in `directory`, by identity."""
    fractions = {}
    for path in directory.glob("*.checkpoint"):
        with suppress(BadInput):  # a shard that has just finished deletes its checkpoint
            header = checkpoint.read_header(path)
            fractions[header["identity"]] = header["done"]
    return fractions


def _infer_job(
    directory: Path, identities: Iterable[RunIdentity | None]
) -> tuple[RunIdentity, int]:
    """Return the identity and shard count of the job whose shards are among `identities`.

    Raises:
        BadInput: The files of `directory` include no shards, or shards of several jobs.
    """
    jobs = {
        (identity._replace(shard=None), identity.shard[1])
        for identity in identities
        if identity and identity.shard
    }
    if not jobs:
        raise BadInput(f"{directory} holds no shards")
    if len(jobs) > 1:
        raise BadInput(
            f"{directory} holds shards of {len(jobs)} different runs; use a directory for each"
        )
    return jobs.pop()
