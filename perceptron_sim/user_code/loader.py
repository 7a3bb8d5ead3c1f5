"""Execute a user's Python file, using the current source of the modules in its directory.

Nothing is cached between calls, so a long-running process such as a notebook sees every edit.
"""

import importlib.machinery
import linecache
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import RLock
from types import CodeType, ModuleType
from typing import NamedTuple

from ..errors import BadInput
from ..jit.references import PACKAGE_NAME

_import_lock = RLock()  # sys.path and sys.modules are shared by all threads


class UserFile(NamedTuple):
    """A user's Python file after it has been executed."""

    path: Path
    text: str
    namespace: dict[str, object]  # its global variables
    imported_paths: tuple[Path, ...]  # the modules from its directory that it imported


def load_user_file(path: Path) -> UserFile:
    """Execute the file at `path` as a new module.

    Raises:
        BadInput: The file cannot be read, or raises an exception. The message names the line.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BadInput(f"cannot read {path}: {error}") from error
    module = ModuleType("psim_rule")
    module.__file__ = str(path)
    with _import_lock, _isolate_sibling_modules(path.absolute().parent) as imported_paths:
        sys.modules[module.__name__] = module
        try:
            exec(_compile_source(text, str(path)), vars(module))
        except SyntaxError as error:
            raise BadInput(f"{error.filename or path}:{error.lineno}: {error.msg}") from error
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
            line_number = line_numbers[-1] if line_numbers else 1
            raise BadInput(f"{path}:{line_number}: {type(error).__name__}: {error}") from error
    return UserFile(path.absolute(), text, vars(module), tuple(imported_paths))


def _compile_source(source: str | bytes, file_name: str) -> CodeType:
    """Compile a module's `source`, and invalidate the cached lines of `file_name`."""
    # linecache does not detect an edit that changes neither the size nor the modification time.
    linecache.cache.pop(file_name, None)
    return compile(source, file_name, "exec", dont_inherit=True)


class _SourceOnlyLoader(importlib.machinery.SourceFileLoader):
    """A loader that ignores .pyc files, which miss a same-size edit within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        """Compile the module from its source file."""
        return _compile_source(self.get_data(self.path), self.path)


class _SiblingModuleFinder:
    """A finder for `sys.meta_path` that imports from `directory`, and records the files."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.loaded_paths: list[Path] = []

    def contains_module(self, name: str) -> bool:
        """Return whether module `name` is in `directory`, and is not psim or a standard module."""
        top_level_name = name.partition(".")[0]
        if (
            top_level_name in (PACKAGE_NAME, "__main__")
            or top_level_name in sys.stdlib_module_names
        ):
            return False
        module_path = self.directory / f"{top_level_name}.py"
        package_path = self.directory / top_level_name
        if os.path.isfile(module_path) or os.path.isfile(package_path / "__init__.py"):
            return True
        # A directory without __init__.py counts only if it was imported as a namespace package.
        search_paths = getattr(sys.modules.get(top_level_name), "__path__", None) or ()
        return os.path.isdir(package_path) and str(package_path) in search_paths

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        """Return a spec that loads module `name` from source, or None to defer to other finders."""
        if not self.contains_module(name):
            return None
        parent_directory = self.directory.joinpath(*name.split(".")[:-1])
        finder = importlib.machinery.FileFinder(str(parent_directory), (_SourceOnlyLoader, [".py"]))
        spec = finder.find_spec(name)
        if not (spec and spec.origin):
            return None
        self.loaded_paths.append(Path(spec.origin))
        return spec


@contextmanager
def _isolate_sibling_modules(directory: Path) -> Iterator[list[Path]]:
    """Import the modules in `directory` from source within the context, and unload them on exit.

    Modules of the same names that were already imported are hidden, and restored on exit. The
    context's value is a list that receives the path of each module loaded from `directory`.
    """
    finder = _SiblingModuleFinder(directory)

    def unload_modules() -> dict[str, ModuleType]:
        """Remove from `sys.modules`, and return, the modules whose names are in `directory`."""
        entries = {entry.removesuffix(".py") for entry in os.listdir(directory)}
        names = [
            name
            for name in [*sys.modules]
            if name.partition(".")[0] in entries and finder.contains_module(name)
        ]
        return {name: sys.modules.pop(name) for name in names}

    hidden_modules = unload_modules()
    sys.meta_path.insert(0, finder)
    sys.path.insert(0, str(directory))
    try:
        yield finder.loaded_paths
    finally:
        unload_modules()
        sys.path.remove(str(directory))
        sys.meta_path.remove(finder)
        sys.modules.update(hidden_modules)
