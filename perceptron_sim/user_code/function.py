"""A built-in or user-defined function that is compiled into the kernels."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Self

from ..errors import BadInput, format_suggestion
from ..jit.references import unwrap_function
from . import fingerprint
from .loader import UserFile, load_user_file


@dataclass(frozen=True, eq=False)
class ModelFunction:
    """A rule, a rule's window, an activation or the definition of a quantity.

    Attributes:
        name: A built-in's name, or `FILE.py:FUNCTION` without the directory.
        implementation: The plain Python function.
        is_user_defined: Whether it comes from the user instead of from psim.
        file: The file from which psim loaded it, if it was specified as `FILE.py:FUNCTION`.
    """

    name: str
    implementation: FunctionType
    is_user_defined: bool = False
    file: UserFile | None = field(default=None, repr=False)

    @classmethod
    def from_builtin(cls, function: Callable[..., object]) -> Self:
        """Wrap a function of psim, under its name with hyphens instead of underscores."""
        assert isinstance(function, FunctionType)
        return cls(function.__name__.replace("_", "-"), function)

    @classmethod
    def from_user(
        cls, specification: str | Callable[..., object], role: str, builtin_names: list[str]
    ) -> Self:
        """Wrap a user-defined function, given as `FILE.py:FUNCTION` or as a callable.

        Error messages call the function by its `role`, such as `rule`, and suggest one of
        `builtin_names` for a string of any other form.

        Raises:
            BadInput: The function cannot be loaded, or is not a plain Python function.
        """
        if not isinstance(specification, str):
            return cls._from_callable(specification, role)
        file_name, _, function_name = specification.rpartition(":")
        if file_name and function_name:
            return cls._from_file(file_name, function_name)
        if ".py" in specification:
            hint = "name the function too"
        else:
            hint = format_suggestion(specification, builtin_names)
        raise BadInput(
            f"unknown {role} {specification!r}: {hint} (a user-defined {role} is FILE.py:FUNCTION)"
        )

    @classmethod
    def _from_file(cls, file_name: str, function_name: str) -> Self:
        """Execute the file `file_name`, and wrap its function `function_name`."""
        file = load_user_file(Path(os.path.expanduser(file_name)))
        wrapper = file.namespace.get(function_name)
        function = unwrap_function(wrapper)
        if not function:
            function_names = [
                name for name, value in file.namespace.items() if unwrap_function(value)
            ]
            raise BadInput(
                f"{file_name} has no function {function_name!r}; "
                f"{format_suggestion(function_name, function_names)}"
            )
        _copy_rule_traits(wrapper, function)
        return cls(f"{file.path.name}:{function_name}", function, is_user_defined=True, file=file)

    @classmethod
    def _from_callable(cls, wrapper: Callable[..., object], role: str) -> Self:
        """Wrap a plain function, or the one inside a `functools.partial` or a numba decorator."""
        function = unwrap_function(wrapper)
        if not function:
            raise BadInput(
                f"the {role} must be a plain Python function, not {type(wrapper).__name__}"
            )
        _copy_rule_traits(wrapper, function)
        # The file name of a notebook cell does not exist, and changes when the notebook restarts.
        path = Path(function.__code__.co_filename)
        file_name = path.name if os.path.isfile(path) else "python"
        return cls(f"{file_name}:{function.__name__}", function, is_user_defined=True)

    @property
    def source_location(self) -> str:
        """The file and first line of the function, as `PATH:LINE`."""
        code = self.implementation.__code__
        return f"{code.co_filename}:{code.co_firstlineno}"

    @cached_property
    def cache_key(self) -> str:
        """A string that identifies the function among the kernels of a process.

        A built-in's name suffices, because the cache on disk hashes internal code itself.
        """
        if self.is_user_defined:
            return fingerprint.hash_bytecode(self.implementation)
        return f"{self.implementation.__module__}.{self.implementation.__name__}"

    @cached_property
    def source_hash(self) -> str:
        """A hash of the function's syntax and references, which identifies it in results."""
        return fingerprint.hash_source(self.implementation)

    @cached_property
    def source(self) -> str:
        """The text of `file`, or else the source of the function and its helpers."""
        return self.file.text if self.file else fingerprint.collect_source_text(self.implementation)


def _copy_rule_traits(wrapper: object, function: FunctionType) -> None:
    """Copy the traits that `@learning_rule` attached to `wrapper` to the `function` inside it."""
    if function is not wrapper and "traits" in getattr(wrapper, "__dict__", ()):
        vars(function)["traits"] = vars(wrapper)["traits"]
