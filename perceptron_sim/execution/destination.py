"""The choice of a job's output path and seed, given the results and checkpoints that exist.

This makes a repeated command safe: it resumes a stopped job, does not recompute a finished one,
and overwrites nothing else without --force.
"""

import glob
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..config.configuration import THEORY_ENGINE, Configuration
from ..errors import BadInput
from ..files import check_writable
from ..results.identity import RunIdentity
from ..results.saving import make_output_exists_error, read_identity
from . import checkpoint, recovery
from .leases import Lease

_RANDOM_SEED_BITS = 48  # collisions are negligible, and the seed is exact as a float64


class Destination(NamedTuple):
    """The output of a job.

    Attributes:
        configuration: The configuration, with its seed.
        path: The path of the result file.
        is_complete: Whether `path` already holds the result of `configuration`.
        superseded_checkpoints: Checkpoints of other configurations, which --force deletes once the
            result is saved.
        lease: Keeps other jobs without --seed and -o from resuming this job's checkpoint.
    """

    configuration: Configuration
    path: Path
    is_complete: bool = False
    superseded_checkpoints: tuple[Path, ...] = ()
    lease: Lease | None = None


def _needs_seed(configuration: Configuration) -> bool:
    return configuration.seed is None and configuration.engine != THEORY_ENGINE


def ensure_seed(configuration: Configuration) -> Configuration:
    """Return `configuration`, with a random seed if it is a simulation that has none."""
    if _needs_seed(configuration):
        return configuration.with_seed(secrets.randbits(_RANDOM_SEED_BITS))
    return configuration


def get_default_output_path(configuration: Configuration) -> Path:
    """Return SCENARIO[-theory]-TAG[-shard-I-of-K].h5. All shards of a job have the same tag."""
    name_parts = [configuration.scenario]
    if configuration.engine == THEORY_ENGINE:
        name_parts.append("theory")
    name_parts.append(configuration.identity._replace(shard=None).compute_tag())
    if configuration.shard:
        shard_index, shard_count = configuration.shard
        width = len(str(shard_count - 1))
        name_parts.append(f"shard-{shard_index:0{width}}-of-{shard_count}")
    return Path("-".join(name_parts) + ".h5")


def resolve_destination(
    configuration: Configuration, path: Path | None, force: bool
) -> Destination:
    """Return the destination of a job whose output is `path`, or the default path if it is None.

    Matching recovery files are first moved back. Unless `force` is set, a configuration without a
    seed adopts that of a matching result or checkpoint.

    Raises:
        BadInput: `path` is not writable; or `force` is not set, and `path` holds another file or
            has only checkpoints of other configurations.
    """
    if path is None:
        return _resolve_default_destination(configuration, force)
    if os.path.islink(path):
        path = Path(os.path.realpath(path))
    if _restore_matching_files(configuration, path, force):
        force = False  # the restored result is the one that --force asked for
    identity = None if force else read_identity(path)
    if identity and _matches_identity(configuration, identity):
        return Destination(configuration.with_seed(identity.seed), path, is_complete=True)
    check_writable(path)
    checkpoint_paths = checkpoint.find_checkpoints(path)
    if force:
        configuration = ensure_seed(configuration)
        current = checkpoint.get_checkpoint_path(path, configuration.identity)
        superseded = tuple(candidate for candidate in checkpoint_paths if candidate != current)
        return Destination(configuration, path, superseded_checkpoints=superseded)
    if path.exists():
        raise make_output_exists_error(path)
    for checkpoint_path in checkpoint_paths:
        identity = checkpoint.read_header(checkpoint_path)["identity"]
        if _matches_identity(configuration, identity):
            return Destination(configuration.with_seed(identity.seed), path)
    if checkpoint_paths:
        raise BadInput(
            f"{checkpoint_paths[0]} is the checkpoint of another configuration; finish that job, "
            "choose another -o, or discard it with --force"
        )
    return Destination(ensure_seed(configuration), path)


def _resolve_default_destination(configuration: Configuration, force: bool) -> Destination:
    """Return the destination of a job without -o.

    The default path depends on the seed. A job that has none adopts the seed of a stopped job
    unless `force` is set, or else draws one. In both cases it leases its checkpoint.
    """
    lease = None
    if _needs_seed(configuration):
        if not force and (stopped_job := _acquire_stopped_job(configuration)):
            configuration, lease = stopped_job
        else:
            configuration = ensure_seed(configuration)
            lease = _acquire_lease(configuration)
    try:
        path = get_default_output_path(configuration)
        return resolve_destination(configuration, path, force)._replace(lease=lease)
    except BaseException:
        if lease:
            lease.release()
        raise


def _matches_identity(configuration: Configuration, identity: RunIdentity) -> bool:
    """Return whether `configuration` has this `identity`. Without a seed, it matches any seed."""
    if configuration.seed is None:
        return configuration.identity._replace(seed=identity.seed) == identity
    return configuration.identity == identity


def _acquire_lease(configuration: Configuration) -> Lease | None:
    """Lease the checkpoint of the default output path, or return None if another job has it."""
    output_path = get_default_output_path(configuration)
    return Lease.acquire(checkpoint.get_checkpoint_path(output_path, configuration.identity))


def _acquire_stopped_job(configuration: Configuration) -> tuple[Configuration, Lease] | None:
    """Lease a checkpoint or recovery file that the same command left without --seed and -o.

    Returns:
        `configuration` with that file's seed, and the lease; or None if no such file is free.
    """
    output_pattern = f"{configuration.scenario}-{checkpoint.TAG_GLOB_PATTERN}.h5"
    candidates = [
        *Path().glob(f"{output_pattern}.{checkpoint.TAG_GLOB_PATTERN}.checkpoint"),
        *recovery.find_recovery_files(Path(output_pattern), f"{output_pattern}*"),
    ]
    for candidate in sorted(candidates):
        identity = _try_read_identity(candidate)
        if identity and _matches_identity(configuration, identity):
            seeded_configuration = configuration.with_seed(identity.seed)
            if lease := _acquire_lease(seeded_configuration):
                if candidate.exists():
                    return seeded_configuration, lease
                lease.release()  # another job has just finished it
    return None


def _try_read_identity(path: Path) -> RunIdentity | None:
    """Return the identity of a checkpoint or a result, or None if the file is unreadable."""
    if path.suffix != ".checkpoint":
        return read_identity(path)
    with suppress(BadInput):
        return checkpoint.read_header(path)["identity"]
    return None


def _restore_matching_files(configuration: Configuration, path: Path, force: bool) -> bool:
    """Move back the recovery files of an earlier attempt to write `configuration` to `path`.

    A result replaces an existing file only if `force` is set.

    Returns:
        Whether a finished result was restored, and not merely a checkpoint.
    """
    for recovery_path in sorted(recovery.find_recovery_files(path, f"{glob.escape(path.stem)}*")):
        identity = _try_read_identity(recovery_path)
        if not (identity and _matches_identity(configuration, identity)):
            continue
        checkpoint_path = checkpoint.get_checkpoint_path(path, identity)
        # save_result appends the tag if the name is already in use.
        result_stems = (path.stem, f"{path.stem}-{identity.compute_tag()}")
        is_result = recovery_path.suffix != ".checkpoint" and recovery_path.stem in result_stems
        if recovery_path.name == checkpoint_path.name:
            recovery.restore_file(recovery_path, checkpoint_path)
        elif is_result and (force or not path.exists()):
            check_writable(path)
            recovery.restore_file(recovery_path, path)
            checkpoint_path.unlink(missing_ok=True)
            return True
    return False
