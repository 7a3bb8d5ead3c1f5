"""Compilation units: one function and all that it calls, as cached LLVM bitcode.

A unit defines one external function. It takes floats as `double`, integers as `i64`, and records
and kernel arguments as pointers. It returns its results as an array of `double`, or nothing.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ..hashing import compute_digest
from . import cache
from .code_digest import compute_code_digest
from .composition import UserFunction
from .records import describe_declaration

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class CompilationUnit:
    """Everything that determines the bitcode of `function`.

    Attributes:
        parameter_types: Each is float, int, or a subclass of `Record` or `KernelArguments`.
        result_count: The number of floats that `function` returns.
        constants: The `SymbolTable.declarations` of the kernel.
        low_precision: Whether to use the shorter polynomials of special.py.
        is_gpu_thread: Whether loops and thread primitives are compiled for a GPU thread.
        user_function: The function that `function` wraps, if it is user-defined.
        title: The name that is logged during compilation. An empty string logs nothing.
    """

    function: Callable[..., object]
    parameter_types: tuple[type, ...]
    result_count: int
    constants: Mapping[str, object] = field(default_factory=dict)
    low_precision: bool = False
    is_gpu_thread: bool = False
    user_function: UserFunction | None = None
    title: str = ""

    @cached_property
    def symbol(self) -> str:
        """The name of the unit's external function, which also identifies it in the cache."""
        key = (
            compute_code_digest(self.function, self.constants, self.low_precision),
            [*map(describe_declaration, self.parameter_types)],
            self.result_count,
            self.is_gpu_thread,
            self.user_function and self.user_function.cache_key,
        )
        return f"psim.unit.{compute_digest(key)}"

    def load_bitcode(self) -> bytes:
        """Return the unit's bitcode, which numba generates unless it is in the cache.

        Raises:
            BadInput: The function is user-defined, and is not valid in a kernel.
        """

        def lower_function() -> bytes:
            title = self.user_function.implementation.__name__ if self.user_function else self.title
            if title:
                log.info("compiling %s (once)…", title)
            from .backend.compiler import lower_unit

            return lower_unit(self)

        return cache.load_or_create(cache.get_entry_path(self.symbol, ".bc"), lower_function)
