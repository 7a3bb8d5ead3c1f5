"""Checkpoint files: NumPy archives of a JSON header and named arrays, replaced atomically."""

import glob
import hashlib
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import BinaryIO, TypedDict

import numpy as np
from numpy.typing import NDArray

from .. import __version__
from ..errors import BadInput, PsimError
from ..files import write_atomically
from ..results.identity import RunIdentity

TAG_GLOB_PATTERN = "[0-9a-f]" * 8  # matches the result of RunIdentity.compute_tag

CheckpointArrays = dict[str, NDArray[np.generic]]
ArrayReader = Callable[[str], NDArray[np.generic]]  # reads an array of a checkpoint by name

_NUMERICAL_DIRECTORIES = (
    "jit",
    "model",
    "kernels",
    "quadrature",
    "metrics",
    "theory",
    "engines",
    "execution",
)


class CheckpointHeader(TypedDict):
    """The description of a checkpoint.

    These keys must not change, since the checkpoints of other versions must be recognized too.
    """

    identity: RunIdentity
    written_by: str  # the result of `get_writer_version`
    start_time: str  # of the first attempt, in ISO 8601
    duration: float  # in seconds, summed over all attempts
    done: float  # the completed fraction of the job
    spec: Mapping[str, object]  # the configuration, in the form of a config file
    device: str | None  # the device that a resumed job must use; None if either will do


def get_checkpoint_path(output_path: Path, identity: RunIdentity) -> Path:
    """Return OUTPUT.TAG.checkpoint. The tag separates configurations with the same output."""
    return output_path.with_name(f"{output_path.name}.{identity.compute_tag()}.checkpoint")


def find_checkpoints(output_path: Path) -> list[Path]:
    """Return the checkpoints of all configurations whose output is `output_path`."""
    pattern = f"{glob.escape(output_path.name)}.{TAG_GLOB_PATTERN}.checkpoint"
    return sorted(output_path.parent.glob(pattern))


def write_checkpoint(path: Path, header: CheckpointHeader, arrays: CheckpointArrays) -> None:
    """Write `header` and `arrays` to `path`, atomically replacing any earlier checkpoint."""

    def write_archive(file: BinaryIO) -> None:
        # mypy objects that a key of `arrays` could be the Boolean parameter `allow_pickle`.
        np.savez(file, header=json.dumps(header), **arrays)  # type: ignore[arg-type]

    write_atomically(path, write_archive)


@contextmanager
def open_checkpoint(path: Path) -> Iterator[tuple[CheckpointHeader, ArrayReader]]:
    """Open a checkpoint, and yield its header and a function that reads an array by name.

    Raises:
        BadInput: The header, or an array that is read within the context, is damaged or missing.
    """
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            header = json.loads(archive["header"].item())
            model_hash, student_count, seed, shard = header["identity"]
            shard = shard and tuple(shard)  # JSON stores a tuple as a list
            header["identity"] = RunIdentity(model_hash, student_count, seed, shard)
            yield header, archive.__getitem__
    except PsimError:  # BadInput is also a ValueError
        raise
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise BadInput(
            f"the checkpoint {path} is damaged ({error}); delete it, or restart with --force"
        ) from error


def read_header(path: Path) -> CheckpointHeader:
    with open_checkpoint(path) as (header, _):
        return header


def get_writer_version() -> str:
    """Return psim's version and source hash, which determine the layout of the saved arrays."""
    return f"{__version__} {_hash_sources()}"


@cache
def _hash_sources() -> str:
    """Return a hash of the source files that compute or arrange a checkpoint's arrays."""
    package = Path(__file__).parents[1]
    paths = [*package.glob("*.py")]
    for directory in _NUMERICAL_DIRECTORIES:
        paths += (package / directory).rglob("*.py")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


def is_current_version(header: CheckpointHeader) -> bool:
    """Return whether the checkpoint was written by this version and source code of psim."""
    return header.get("written_by") == get_writer_version()


def is_usable(path: Path) -> bool:
    """Return whether the checkpoint at `path` is of the current version and has valid checksums."""
    try:
        with open_checkpoint(path) as (header, _), zipfile.ZipFile(path) as archive:
            return is_current_version(header) and archive.testzip() is None
    except BadInput:
        return False
