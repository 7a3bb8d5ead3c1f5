"""Hash a function together with the helper functions and constants that it references.

Neither hash depends on the function's file name, line numbers or comments. Stored results contain
`hash_source`, so the structures that it digests must never change.
"""

import ast
import dis
import linecache
import sys
import textwrap
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, NamedTuple, cast

from ..hashing import compute_digest
from ..jit.references import (
    collect_references,
    is_internal,
    is_namespace,
    iter_code_objects,
    unwrap_function,
)

if TYPE_CHECKING:
    from numpy import generic
    from numpy.typing import NDArray

# The fields of a syntax node that do not affect what a function's body computes.
_IGNORED_SYNTAX_FIELDS = ("annotation", "returns", "decorator_list")
# The instructions whose presence depends on the code that was compiled along with a function.
_IGNORED_INSTRUCTIONS = ("PUSH_NULL", "NOP", "EXTENDED_ARG")

_CodeDescriber = Callable[[CodeType], object]


class _SourceDefinition(NamedTuple):
    """The syntax tree and the dedented source text of one function."""

    node: ast.AST
    text: str


class _FunctionCandidates(NamedTuple):
    """The syntax trees and code objects in a file that share a name and a first line."""

    nodes: list[ast.FunctionDef | ast.Lambda]
    code_objects: list[CodeType]


def hash_bytecode(function: FunctionType) -> str:
    """Return a hash of the loaded bytecode of `function`, as a cache key for its compiled code."""
    descriptions = _describe_references(function, _describe_bytecode)
    return compute_digest((sys.version_info[:2], descriptions))


def hash_source(function: FunctionType) -> str:
    """Return a hash of the syntax tree of `function`, which is the same in all Python versions."""
    return compute_digest(_describe_references(function, _describe_syntax))


def collect_source_text(function: FunctionType) -> str:
    """Return the source of `function` for display, after its helpers and numeric constants."""
    snippets = []
    for name, value in reversed(collect_references(function)):
        helper = unwrap_function(value)
        if helper and not is_internal(helper):
            if definition := _find_definition(helper.__code__):
                snippets.append(definition.text)
            else:
                snippets.append(f"# No source of {helper.__name__} was available.\n")
        elif isinstance(value, int | float):
            snippets.append(f"{name} = {value!r}\n")
        elif isinstance(value, tuple) and all(isinstance(item, int | float) for item in value):
            snippets.append(f"{name} = {tuple(value)!r}\n")
    return "".join(dict.fromkeys(snippets)) or f"# psim's {function.__name__}\n"


def _describe_references(
    function: FunctionType, describe_code: _CodeDescriber
) -> list[tuple[str, object]]:
    """Return a (name, description) pair for `function` and for each value that it references.

    `describe_code` describes the code of user-defined functions.
    """
    descriptions, has_optimal_weight = [], False
    for name, value in collect_references(function, skips_internal=True):
        helper = unwrap_function(value)
        if helper and is_internal(helper) and helper.__name__ == "optimal_weight":
            (_, syntax), *helper_descriptions = _read_frozen_optimal_weight()
            descriptions.append((name, syntax))
            if not has_optimal_weight:
                descriptions += helper_descriptions
            has_optimal_weight = True
        else:
            descriptions.append((name, _describe_value(value, describe_code)))
    return descriptions


def _describe_value(value: object, describe_code: _CodeDescriber) -> object:
    """Return a structure whose `repr` identifies a referenced `value` in any process.

    A user-defined function is described by `describe_code`, and a function of psim by its name.
    """
    if function := unwrap_function(value):
        return function.__name__ if is_internal(function) else describe_code(function.__code__)
    if isinstance(value, tuple):
        item_descriptions = [_describe_value(item, describe_code) for item in value]
        return getattr(value, "_fields", ()), item_descriptions
    if isinstance(value, type) and hasattr(value, "__members__"):  # an enum
        return repr(value.__members__)
    if is_namespace(value):  # the attributes that are used are listed as separate references
        return None
    if hasattr(value, "__name__"):  # a library's module, class or function
        return str(getattr(value, "__module__", "")).partition(".")[0], value.__name__
    if hasattr(value, "tobytes"):  # a NumPy array, whose repr would omit elements
        array = cast("NDArray[generic]", value)
        return str(array.dtype), array.shape, compute_digest(array.tobytes())
    return repr(value)


def _read_frozen_optimal_weight() -> list[tuple[str, object]]:
    """Return the constant description of the public `optimal_weight`, followed by its helpers'.

    The identity of each stored result whose rule calls that function depends on this text, so it
    must never change. All other functions of psim are described by their public names.
    """
    path = Path(__file__).with_name("frozen_optimal_weight.txt")
    return ast.literal_eval(path.read_text(encoding="utf-8"))


def _describe_bytecode(code: CodeType) -> object:
    """Return the instructions, names and constants of `code`, including its nested functions."""
    constants = [
        _describe_bytecode(constant) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
    ]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants


def _describe_syntax(code: CodeType) -> object:
    """Return the normalized syntax tree of `code`, or its instructions if it has no source."""
    definition = _find_definition(code)
    return _normalize_syntax(definition.node) if definition else _normalize_instructions(code)


def _normalize_syntax(node: object) -> object:
    """Return a syntax tree as nested tuples and lists, without docstrings and annotations.

    Decorators are omitted too, and so are empty fields, which differ between Python versions.
    """
    if isinstance(node, list):
        return [_normalize_syntax(child) for child in node if not _is_docstring(child)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = [
        (name, _normalize_syntax(value))
        for name, value in ast.iter_fields(node)
        if value and name not in _IGNORED_SYNTAX_FIELDS
    ]
    return type(node).__name__, fields


def _is_docstring(node: object) -> bool:
    """Return whether `node` is a statement that consists of a constant, as a docstring does."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _normalize_instructions(code: CodeType) -> list[tuple[str, object]]:
    """Return the (operation, argument) pairs of `code` and its nested functions.

    Details that depend on the surrounding module are removed: jump targets, padding instructions,
    and the difference between loading a method and loading an attribute.
    """
    return [
        (
            instruction.opname.replace("METHOD", "ATTR"),
            None if "JUMP" in instruction.opname else instruction.argval,
        )
        for nested_code in iter_code_objects(code)
        for instruction in dis.get_instructions(nested_code)
        if instruction.opname not in _IGNORED_INSTRUCTIONS
        and not isinstance(instruction.argval, CodeType)
    ]


def _find_definition(code: CodeType) -> _SourceDefinition | None:
    """Return the source of `code`, or None if it is missing, ambiguous or changed since loading."""
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename)
    candidates = _parse_functions("".join(lines)).get((code.co_name, code.co_firstlineno))
    if candidates is None or len(candidates.nodes) != 1:  # a line can have several lambdas
        return None
    is_unchanged = any(
        candidate == code or _normalize_instructions(candidate) == _normalize_instructions(code)
        for candidate in candidates.code_objects
    )
    if not is_unchanged:
        return None
    node = candidates.nodes[0]
    text = "".join(lines[code.co_firstlineno - 1 : node.end_lineno])
    return _SourceDefinition(node, textwrap.dedent(text))


@lru_cache(100)
def _parse_functions(source: str) -> dict[tuple[str, int], _FunctionCandidates]:
    """Return the functions in a module's `source` by (name, first line), or {} if it is invalid."""
    try:
        tree = ast.parse(source)
        module_code = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    functions: dict[tuple[str, int], _FunctionCandidates] = {}
    for code in iter_code_objects(module_code):
        key = code.co_name, code.co_firstlineno
        functions.setdefault(key, _FunctionCandidates([], [])).code_objects.append(code)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            # The first line of a code object is that of its first decorator.
            decorators = getattr(node, "decorator_list", ())
            first_line = min(element.lineno for element in (node, *decorators))
            key = getattr(node, "name", "<lambda>"), first_line
            functions.setdefault(key, _FunctionCandidates([], [])).nodes.append(node)
    return functions
