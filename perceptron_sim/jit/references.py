"""Inspection of the functions and constants that a function references.

They are compiled together with the function, and they enter the hash of user-defined code.
"""

import dis
import enum
import functools
import numbers
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType

PACKAGE_NAME = __name__.partition(".")[0]
_PRIMITIVE_MODULES = [f"{__package__}.{name}" for name in ("primitives", "simd", "threads")]
_NUMBA_SUPPORTED_PACKAGES = {
    "builtins",
    "cmath",
    "math",
    "numba",
    "numpy",
    "operator",
    "random",
    "scipy",
}


def unwrap_function(value: object) -> FunctionType | None:
    """Return the Python function in `value`, unwrapping `partial` and numba's decorators.

    Return None if `value` is not a function, or if it belongs to a library that numba supports.
    """
    if isinstance(value, functools.partial):
        unwrapped = unwrap_function(value.func)
        return unwrapped and _bind_partial_defaults(unwrapped, value)
    is_numba_wrapper = type(value).__name__ in ("CPUDispatcher", "DUFunc", "CFunc")
    function = getattr(value, "__wrapped__", None) if is_numba_wrapper else value
    if isinstance(function, FunctionType) and not _is_supported_by_numba(
        get_defining_module(function)
    ):
        return function
    return None


def _bind_partial_defaults(
    function: FunctionType, partial: "functools.partial[object]"
) -> FunctionType:
    """Return a keyword-only clone of `function` with the arguments of `partial` as defaults."""
    code = function.__code__
    defaults = get_defaults(function) | dict(zip(code.co_varnames, partial.args, strict=False))
    code = code.replace(co_argcount=0, co_kwonlyargcount=code.co_argcount + code.co_kwonlyargcount)
    clone = FunctionType(code, function.__globals__, None, None, function.__closure__)
    clone.__kwdefaults__ = defaults | partial.keywords
    vars(clone).update(vars(function))
    return clone


def get_defaults(function: FunctionType) -> dict[str, object]:
    """Return the default values of the parameters of `function`, by name."""
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    trailing_defaults = zip(
        reversed(positional), reversed(function.__defaults__ or ()), strict=False
    )
    return dict(reversed([*trailing_defaults])) | (function.__kwdefaults__ or {})


def get_defining_module(function: FunctionType) -> str:
    """Return the module that defines a function. functools.wraps would falsify __module__."""
    return str(function.__globals__.get("__name__"))


def is_internal(function: FunctionType) -> bool:
    """Return whether `function` is defined in psim, as opposed to user-defined code."""
    return get_defining_module(function).partition(".")[0] == PACKAGE_NAME


def is_primitive(function: FunctionType) -> bool:
    """Return whether `function` is replaced by an intrinsic of `backend` in compiled code."""
    return get_defining_module(function) in _PRIMITIVE_MODULES


def _is_supported_by_numba(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _NUMBA_SUPPORTED_PACKAGES


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and, recursively, the code objects nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


def list_referenced_names(function: FunctionType) -> list[str]:
    """Return every global name and attribute in a function's code."""
    return sorted({name for code in iter_code_objects(function.__code__) for name in code.co_names})


def list_global_names(function: FunctionType) -> list[str]:
    """Return the global names that a function reads."""
    instructions = (
        instruction
        for code in iter_code_objects(function.__code__)
        for instruction in _get_instructions(code)
    )
    return sorted(
        {
            instruction.argval
            for instruction in instructions
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        }
    )


def list_attribute_pairs(code: CodeType) -> list[tuple[str, str]]:
    """Return ("b", "c") for each attribute chain `a.b.c` in `code`."""
    instructions = [
        instruction
        for instruction in _get_instructions(code)
        if instruction.opname != "EXTENDED_ARG"
    ]
    return [
        (first.argval, second.argval)
        for first, second in pairwise(instructions)
        if first.opname == "LOAD_ATTR" and second.opname in ("LOAD_ATTR", "LOAD_METHOD")
    ]


@functools.lru_cache(maxsize=2000)
def _get_instructions(code: CodeType) -> list[dis.Instruction]:
    return [*dis.get_instructions(code)]


def is_namespace(value: object) -> bool:
    """Return whether `value` is a module, class or object that only serves attribute lookups.

    This excludes tuples, enums, numbers, partials and anything from a library that numba supports.
    """
    if isinstance(value, ModuleType):
        return not _is_supported_by_numba(value.__name__)
    cls = value if isinstance(value, type) else type(value)
    value_types = (tuple, enum.Enum, numbers.Number, functools.partial)
    return not (issubclass(cls, value_types) or _is_supported_by_numba(cls.__module__))


def get_attributes(value: object, names: list[str]) -> dict[str, object]:
    """Return the attributes `names` of `value`, omitting those whose lookup fails."""
    attributes = {}
    for name in names:
        with suppress(Exception):
            # A module's __getattr__ might import or warn, so its dictionary is read directly.
            is_module = isinstance(value, ModuleType)
            attributes[name] = vars(value)[name] if is_module else getattr(value, name)
    return attributes


def get_referenced_scope(function: FunctionType) -> dict[str, object]:
    """Return the globals, closure variables and defaults that `function` reads, by name."""
    module_globals = function.__globals__
    scope = {
        name: module_globals[name] for name in list_global_names(function) if name in module_globals
    }
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return scope | {name: cell.cell_contents for name, cell in cells} | get_defaults(function)


def collect_references(
    function: FunctionType, skips_internal: bool = False
) -> list[tuple[str, object]]:
    """Return (name, value) for `function` and all that it references, in depth-first order.

    Functions of the `jit` package are listed without their references. With `skips_internal`, so
    are all other functions of psim.
    """
    references: list[tuple[str, object]] = []
    visited = set()

    def visit_value(name: str, value: object, attribute_names: list[str]) -> None:
        references.append((name, value))
        members: dict[str, object] = {}
        if unwrapped := unwrap_function(value):
            is_in_jit = get_defining_module(unwrapped).startswith(__package__)
            if not (is_in_jit or (skips_internal and is_internal(unwrapped))):
                attribute_names = list_referenced_names(unwrapped)
                members = get_referenced_scope(unwrapped)
            elif isinstance(value, functools.partial):
                members = get_defaults(unwrapped)
        elif isinstance(value, tuple):
            members = {f"{name}[{k}]": item for k, item in enumerate(value) if not _is_number(item)}
        elif is_namespace(value):
            members = get_attributes(value, attribute_names)
        if (key := (id(value), *attribute_names)) not in visited:
            visited.add(key)
            for member_name, member in members.items():
                visit_value(member_name, member, attribute_names)

    visit_value("", function, [])
    return references


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Number)
