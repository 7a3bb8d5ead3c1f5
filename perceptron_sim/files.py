"""Atomic file output, and the paths and process identifiers that go with it.

A file is written under a temporary name and then renamed, so that a killed process, a full disk or
a concurrent job never leaves a partial file under the final name.
"""

import glob
import os
import platform
import re
import secrets
import shlex
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import BadInput

WriteCallback = Callable[[BinaryIO], object]
# File systems allow 255 bytes. The remainder is for the suffixes of checkpoint and temporary files.
MAX_FILENAME_BYTES = 190
# No running process goes this long without writing to its temporary file.
_STALE_AFTER_SECONDS = 600
_HOST_ID = f"{zlib.crc32(os.fsencode(platform.node())):08x}"


def get_cache_directory() -> Path:
    """Return $PSIM_CACHE_DIR if it is set, or else the platform's cache directory for psim."""
    import platformdirs

    override = os.path.expanduser(os.environ.get("PSIM_CACHE_DIR", ""))
    return Path(override or platformdirs.user_cache_dir("psim"))


def abbreviate_home(text: str) -> str:
    """Replace the home directory by ~ in `text`, so that a published result does not reveal it.

    A path is recognised at the start of `text`, and after = or a comma.
    """
    home = os.path.expanduser("~").rstrip("/")
    return re.sub(rf"(?<![^=,]){re.escape(home)}(?=/|$)", "~", text) if home else text


def get_command_line() -> str:
    """Return this process's command line, shell-quoted and with the home directory abbreviated."""
    program = "psim" if Path(sys.argv[0]).parent.name == __package__ else Path(sys.argv[0]).name
    arguments = [program, *map(abbreviate_home, sys.argv[1:])]
    return shlex.join(arguments).encode(errors="backslashreplace").decode()


def get_process_tag() -> str:
    """Return HOST_ID-PID, which identifies this process on a shared file system."""
    return f"{_HOST_ID}-{os.getpid()}"


def has_process_exited(host_id: str, pid: int) -> bool:
    """Return whether the process is known to have exited, which it never is on another host."""
    import psutil

    return host_id == _HOST_ID and not psutil.pid_exists(pid)


@contextmanager
def write_temporary_file(path: Path, write: WriteCallback) -> Iterator[Path]:
    """Fill a hidden file in the directory of `path` by calling `write`, sync it and yield its path.

    The file is deleted when the block exits, unless the block has renamed it.
    """
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}-{get_process_tag()}.tmp")
    try:
        with temporary_path.open("x+b") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, write: WriteCallback) -> None:
    """Create or replace `path`, in one step, with the content that `write` produces."""
    with write_temporary_file(path, write) as temporary_path:
        temporary_path.replace(path)


def link_if_absent(temporary_path: Path, path: Path) -> bool:
    """Hard-link `temporary_path` to `path` unless that exists, and return whether it was linked.

    Linking is atomic, so exactly one of several concurrent jobs succeeds.
    """
    try:
        os.link(temporary_path, path)
    except FileExistsError:
        return False
    except OSError:
        # The file system has no hard links, so fall back to a check and a rename.
        if os.path.lexists(path):
            return False
        temporary_path.replace(path)
    return True


def remove_stale_temporary_files(path: Path) -> None:
    """Delete the temporary files that killed jobs left while writing `path` or its checkpoints."""
    for temporary_path in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        with suppress(OSError, ValueError):
            host_id, pid = temporary_path.stem.split("-")[-2:]
            is_stale = time.time() - temporary_path.stat().st_mtime > _STALE_AFTER_SECONDS
            if is_stale or has_process_exited(host_id, int(pid)):
                temporary_path.unlink()


def check_writable(path: Path) -> None:
    """Raise BadInput if the output `path` cannot be written, so that a run can fail early."""
    if len(os.fsencode(path.name)) > MAX_FILENAME_BYTES:
        raise BadInput(
            f"the output's name is longer than {MAX_FILENAME_BYTES} bytes; choose a shorter one"
        )
    try:
        if path.exists() and not path.is_file():
            file_type = "a directory" if path.is_dir() else "not a regular file"
            raise BadInput(f"the output {path} is {file_type}; give -o a file name")
        if not path.parent.is_dir():
            raise BadInput(
                f"the directory {path.parent} does not exist; create it, or choose another -o"
            )
        with write_temporary_file(path, lambda _: None):
            pass
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}; choose another -o") from error
