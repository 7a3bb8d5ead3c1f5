"""Recovery files: results and checkpoints that could not be written to the output directory.

They are written to the user's state directory or the temporary directory instead. The next run of
the same command moves them back.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from ..files import write_atomically
from ..hashing import compute_digest
from ..results.saving import WriteError

log = logging.getLogger(__name__)


def _iter_recovery_directories(output_path: Path) -> Iterator[Path]:
    """Yield the recovery directories for the absolute `output_path`, in order of preference.

    Their name is a hash of the output directory. Those below another user's directory are skipped.
    """
    import platformdirs

    for root in (
        platformdirs.user_state_path("psim"),
        Path(tempfile.gettempdir(), f"psim-{os.getuid()}"),
    ):
        with suppress(OSError):
            if not root.exists() or root.stat().st_uid == os.getuid():
                yield root / f"rescued-{compute_digest(str(output_path.parent))[:12]}"


def write_with_fallback(path: Path, description: str, write: Callable[[Path], Path | None]) -> Path:
    """Write a file at the absolute `path`, and return the path that was written.

    Args:
        description: The file's name in the error message: "result" or "checkpoint".
        write: Writes the file at its argument. If it uses another path, it returns that.

    Raises:
        WriteError: `path` is not writable. The message names the recovery file, if one was written.
    """
    try:
        return write(path) or path
    except (OSError, WriteError) as error:
        cause = getattr(error.__cause__ or error, "strerror", None) or error
    message = f"cannot write the {description} {path}: {cause}. Nothing there was changed"
    for directory in _iter_recovery_directories(path):
        with suppress(OSError, WriteError):
            directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            directory.mkdir(exist_ok=True)
            recovery_path = directory / path.name
            message += f", and the work is kept as {write(recovery_path) or recovery_path}"
            break
    raise WriteError(f"{message}; fix the cause and run the same command again")


def find_recovery_files(output_path: Path, pattern: str) -> list[Path]:
    """Return the recovery files for the directory of `output_path` that match a glob `pattern`."""
    return [
        path
        for directory in _iter_recovery_directories(output_path.absolute())
        for path in directory.glob(pattern)
    ]


def restore_file(recovery_path: Path, path: Path) -> None:
    """Move a recovery file to `path` atomically, and remove its directory if that is then empty."""
    try:
        with recovery_path.open("rb") as source:
            write_atomically(path, lambda file: shutil.copyfileobj(source, file))
    except OSError as error:
        raise WriteError(
            f"cannot write {path}: {error.strerror}; the work is still kept as {recovery_path}"
        ) from error
    recovery_path.unlink()
    with suppress(OSError):
        recovery_path.parent.rmdir()
    log.info("restored %s from %s", path, recovery_path)
