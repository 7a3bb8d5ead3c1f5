"""A hash of all the code and data that a compiled function reaches, as the key of its unit.

It is computed from loaded bytecode, so comments, docstrings and line numbers do not affect it.
"""

import hashlib
import sys
from collections.abc import Mapping
from types import CodeType, FunctionType

import numpy as np

from ..hashing import compute_digest
from . import references, special
from .primitives import PolynomialCoefficients

_IDENTIFYING_ATTRIBUTES = ("__module__", "__name__", "_fields", "_field_defaults", "__members__")


def compute_code_digest(
    function: object, constants: Mapping[str, object], low_precision: bool
) -> str:
    """Return a hash of `function`, and of all functions and values that it reaches.

    Args:
        constants: The kernel's constants, which functions read as in `state.routines.train_group`.
        low_precision: Whether `PolynomialCoefficients` stand for their shorter set.
    """
    walker = _ReferenceWalker(constants, low_precision)
    return compute_digest((sys.version_info[:2], walker.describe_value(function, ())))


class _ReferenceWalker:
    """Converts values to nested structures whose repr is the same in every process."""

    def __init__(self, constants: Mapping[str, object], low_precision: bool) -> None:
        self.constants = constants
        self.low_precision = low_precision
        self.function_indices: dict[object, int] = {}  # A repeated function is described by this.

    def describe_value(self, value: object, names: tuple[str, ...]) -> object:
        """Describe a value that is referenced by a function which reads the attributes `names`."""
        if function := references.unwrap_function(value):
            if value in self.function_indices:  # Each unwrapping of a partial gives a new function.
                return self.function_indices[value]
            self.function_indices[value] = len(self.function_indices)
            return self._describe_function(function)
        if isinstance(value, PolynomialCoefficients) and self.low_precision:
            return value.low_precision
        if isinstance(value, tuple):
            items = [self.describe_value(item, names) for item in value]
            return getattr(value, "_fields", ()), items
        if isinstance(value, np.ndarray):
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()
        if references.is_namespace(value):
            return getattr(value, "__name__", None), {
                name: self.describe_value(member, tuple(other for other in names if other != name))
                for name, member in references.get_attributes(value, [*names]).items()
            }
        if hasattr(value, "__name__"):  # a NamedTuple, an enum, or a member of a library
            return [getattr(value, name, None) for name in _IDENTIFYING_ATTRIBUTES]
        return value

    def _describe_function(self, function: FunctionType) -> object:
        """Describe `function` together with its references."""
        if references.is_primitive(function):
            return function.__name__
        if not references.is_internal(function):  # It may use any Python, and recurse.
            referenced = references.collect_references(function, skips_internal=True)
            referenced += special.LIBRARY_REPLACEMENTS.items()
            return _describe_code(function.__code__, function.__doc__), [
                (name, self.describe_value(value, ())) for name, value in referenced
            ]
        # `names` also has attributes, which may match a global. Finding the exact set of globals
        # would need the disassembler, which is too slow for every start.
        names = tuple(references.list_referenced_names(function))
        values = [
            *(function.__globals__[name] for name in names if name in function.__globals__),
            *(self.constants[name] for name in names if name in self.constants),
            *(cell.cell_contents for cell in function.__closure__ or ()),
            *references.get_defaults(function).items(),
        ]
        return _describe_code(function.__code__, function.__doc__), [
            self.describe_value(value, names) for value in values
        ]


def _describe_code(code: CodeType, docstring: str | None) -> object:
    """Return the instructions, names and constants of `code`, except for its `docstring`."""
    constants = [
        _describe_code(value, None) if isinstance(value, CodeType) else value
        for value in code.co_consts
        if not (docstring and value is docstring)
    ]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_code, code.co_names, parameters, constants
