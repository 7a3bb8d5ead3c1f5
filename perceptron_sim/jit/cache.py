"""The on-disk cache of compiled code, keyed by a hash of all inputs of the compilation.

numba's cache misses edits to other files, cannot store a user-defined rule, and has a race
condition when jobs start concurrently. This cache avoids those problems, and loading from it does
not import numba.
"""

import ast
import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import RLock

import llvmlite

from .. import IMPORT_TIME
from ..files import get_cache_directory, write_atomically
from ..hashing import compute_digest
from ..versions import get_package_version
from .machine import get_target_cpu

log = logging.getLogger(__name__)

# numba's environment variables that do not affect the generated code.
_IGNORED_NUMBA_VARIABLES = ("NUMBA_NUM_THREADS", "NUMBA_CACHE_DIR", "NUMBA_THREADING_LAYER")
_CHECKSUM_BYTES = 32  # A cache entry ends with the SHA-256 digest of its content.
# The entries that this process has created but could not write, by path.
_unsaved_entries: dict[Path, bytes] = {}
_creation_lock = RLock()  # Creating an entry may create those from which it is built.


def get_entry_path(key: object, suffix: str) -> Path:
    """Return the path of the cache entry for `key`, with this compiler and this processor.

    `key` is any value with a stable repr, and `suffix` is the file's extension.
    """
    return get_cache_directory() / f"{compute_digest((key, _describe_compiler()))}{suffix}"


def load_or_create(path: Path, create: Callable[[], bytes]) -> bytes:
    """Return the cache entry at `path`, or call `create` and store its result there."""
    if (content := read_entry(path)) is not None:
        return content
    with _creation_lock:
        if (content := read_entry(path)) is None:  # Another thread may have created it.
            content = create()
            _write_entry(path, content)
    return content


def read_entry(path: Path) -> bytes | None:
    """Return the cache entry at `path`, or None if it is missing, unreadable or corrupt."""
    with suppress(OSError):
        stored = path.read_bytes()
        content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if hashlib.sha256(content).digest() == checksum:
            return content
    return _unsaved_entries.get(path)


def run_once(key: object, action: Callable[[], object]) -> None:
    """Call `action` unless it has already succeeded for `key`, which an empty entry records."""
    path = get_entry_path(key, ".ok")
    if read_entry(path) is None:
        action()
        _write_entry(path, b"")


def increment_counter(path: Path, amount: int) -> int:
    """Add `amount` to a counter that all processes share, and return its value.

    The value is the size of the file at `path`, because appending is atomic. It is 0 if the file
    cannot be written.
    """
    with suppress(OSError), path.open("ab") as file:
        file.write(bytes(amount))
        return file.tell()
    return 0


def _write_entry(path: Path, content: bytes) -> None:
    """Write `content` and its checksum to `path` atomically, or else keep it in memory."""
    try:
        # If the compiler's source changed after its import, `content` may not match its hash.
        if all(source.stat().st_mtime <= IMPORT_TIME for source in _list_compiler_sources()):
            path.parent.mkdir(parents=True, exist_ok=True)
            checksum = hashlib.sha256(content).digest()
            write_atomically(path, lambda file: file.write(content + checksum))
            return
    except OSError as error:
        _warn_of_unwritable_cache(path.parent, error.strerror)
    _unsaved_entries[path] = content


@cache
def _warn_of_unwritable_cache(directory: Path, cause: str) -> None:
    log.warning(
        "cannot write compiled code to %s (%s); set PSIM_CACHE_DIR to a writable directory",
        directory,
        cause,
    )


@cache
def _describe_compiler() -> str:
    """Return a hash of what affects all compiled code: this package, numba and the processor."""
    numba_settings = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith("NUMBA_") and name not in _IGNORED_NUMBA_VARIABLES
    )
    versions = get_package_version("numba"), llvmlite.__version__
    return compute_digest((_hash_compiler_syntax(), versions, numba_settings, get_target_cpu()))


@cache
def _list_compiler_sources() -> list[Path]:
    """Return this package's source files, except special.py, which code_digest.py covers."""
    paths = Path(__file__).parent.rglob("*.py")
    return sorted(path for path in paths if path.name != "special.py")


def _hash_compiler_syntax() -> bytes:
    """Return a hash of the compiler's source that ignores comments and docstrings.

    Parsing is slow, so the hash is itself cached under a hash of the text.
    """
    sources = [path.read_bytes() for path in _list_compiler_sources()]

    def hash_syntax() -> bytes:
        return compute_digest([*map(_dump_syntax, sources)]).encode()

    text_hash = hashlib.sha256(b"".join(sources)).hexdigest()[:32]
    return load_or_create(get_cache_directory() / f"{text_hash}.hash", hash_syntax)


def _dump_syntax(source: bytes) -> str:
    """Return the syntax tree of `source` as text, with its docstrings emptied."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.dump(tree)
