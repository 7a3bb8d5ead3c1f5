"""Save a result atomically, without overwriting a different file at its path."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from .. import MAJOR_VERSION
from ..errors import BadInput, PsimError
from ..files import link_if_absent, write_temporary_file
from . import storage
from .hdf5_writer import DatasetBlock, write_result
from .identity import RunIdentity
from .result import Result


class WriteError(PsimError):
    """A file could not be written. Any existing file at its path is unchanged."""


def read_identity(path: Path) -> RunIdentity | None:
    """Return the identity of the result at `path`, or None if there is no readable result."""
    try:
        return storage.read_header(path).identity
    except BadInput:
        return None


def make_output_exists_error(path: Path) -> BadInput:
    """Return the error for an output `path` that holds something other than the expected result."""
    try:
        header = storage.read_header(path)
    except BadInput:
        problem = "exists and is not a psim result"
    else:
        problem = "holds the result of another configuration"
        if header.major_version < MAJOR_VERSION:
            problem += ", or of an earlier psim"
        if "data" in header.spec:
            problem += ", or of other data"
    return BadInput(f"{path} {problem}; choose another -o, or replace it with --force")


def save_result(
    result: Result, path: Path, force: bool, blocks: Iterable[DatasetBlock] | None = None
) -> Path:
    """Write `result` to a temporary file, move that to `path`, and return the final path.

    Args:
        force: Whether to replace an existing file. Otherwise, if a different file has appeared at
            `path`, the identity's tag is appended to the file name.
        blocks: The streamed values of the datasets, as in `write_result`.

    Raises:
        WriteError: The file could not be written.
    """
    try:
        with write_temporary_file(
            path, lambda file: write_result(result, file, blocks)
        ) as temporary_path:
            if force:
                temporary_path.replace(path)
                return path
            return _link_without_overwriting(temporary_path, path, result.identity)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from error


def _link_without_overwriting(temporary_path: Path, path: Path, identity: RunIdentity) -> Path:
    """Link `temporary_path` to the first free name of NAME, NAME-TAG, NAME-TAG-2, …, and return it.

    The search also ends at a file that already holds a result with this `identity`.
    """
    candidate_path = path
    for attempt in itertools.count(1):
        is_linked = link_if_absent(temporary_path, candidate_path)
        if is_linked or read_identity(candidate_path) == identity:
            break
        suffix = "" if attempt == 1 else f"-{attempt}"
        candidate_path = path.with_stem(f"{path.stem}-{identity.compute_tag()}{suffix}")
    return candidate_path
