"""Lowering of a plain Python function, and all that it calls, to the LLVM bitcode of a unit."""

import builtins
import gc
import math
import re
import warnings
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from types import CellType, FunctionType, ModuleType
from typing import Any, cast

import llvmlite.binding as llvm
import numba
import numpy as np
from numba import types

from ...errors import BadInput
from .. import primitives, references
from ..machine import create_target_machine
from ..optimizer import hide_symbols, optimize_module, simplify_module
from ..records import KernelArguments, Record
from ..symbols import MEMORY_SHAPE, SHAPE, LinkedFunction, LinkedNumber
from ..units import CompilationUnit
from . import intrinsics, numba_adapter, simd_intrinsics, thread_intrinsics
from .linked_symbols import NUMBER_TYPES, build_function_call, build_number_load
from .numba_adapter import Dispatcher
from .record_types import ArgumentsType, RecordType
from .semantics import FUNCTION_REPLACEMENTS
from .user_errors import format_compile_error

_CPU_INTRINSICS = vars(intrinsics) | vars(simd_intrinsics)
_GPU_INTRINSICS = vars(intrinsics) | vars(thread_intrinsics)
# Symbols that refer to this process's memory or to an unseeded random stream. Code that uses them
# could be neither cached nor reproduced.
_IMPURE_SYMBOL_PATTERN = r"numba\.(dynamic|unresolved)|random_state|^_?Py|^NRT_"

# Units have many internal functions in common, so each is lowered only once per process.
_dispatcher_cache: dict[Hashable, Dispatcher] = {}
_MAX_CACHED_DISPATCHERS = 1500  # Each user-defined function adds one, and they total about 1 GB.


@contextmanager
def _suspend_gc_and_warnings() -> Iterator[None]:
    """Silence numba's warnings and disable garbage collection, which its objects make slow."""
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore", category=numba.NumbaWarning):
            yield
    finally:
        if was_gc_enabled:
            gc.enable()


def lower_unit(unit: CompilationUnit) -> bytes:
    """Return the bitcode of `unit`, simplified but not yet optimised.

    Raises:
        BadInput: The function is user-defined, and numba cannot compile it, it does not return
            `unit.result_count` numbers, or it depends on random numbers or on this process's state.
    """
    if len(_dispatcher_cache) > _MAX_CACHED_DISPATCHERS:
        _dispatcher_cache.clear()
    machine = create_target_machine()
    with _suspend_gc_and_warnings():
        dispatcher, argument_types = _compile_unit(unit)
        module = numba_adapter.export_function(
            dispatcher, argument_types, unit.result_count, unit.symbol
        )
    hide_symbols(module, [unit.symbol])
    simplify_module(module, machine)
    if unit.user_function:
        _validate_purity(unit, module.clone(), machine)
    elif any("numba.unresolved" in symbol.name for symbol in module.global_variables):
        raise TypeError(f"{unit.function.__name__} recurses, so its kernel would crash")
    return bytes(module.as_bitcode())


def _compile_unit(unit: CompilationUnit) -> tuple[Dispatcher, tuple[types.Type, ...]]:
    """Compile the function of `unit`, and return its dispatcher and its argument types."""
    implementations = _GPU_INTRINSICS if unit.is_gpu_thread else _CPU_INTRINSICS
    function_compiler = FunctionCompiler(unit.constants, unit.low_precision, implementations)
    argument_types = tuple(_get_numba_type(unit, declared) for declared in unit.parameter_types)
    try:
        dispatcher = function_compiler.convert_value(unit.function)
        return_type = numba_adapter.compile_signature(dispatcher, argument_types)
    except Exception as error:  # numba's exceptions have no common base class.
        if not unit.user_function:
            raise
        function = cast(FunctionType, unit.user_function.implementation)
        raise BadInput(format_compile_error(error, function, _get_location(unit))) from None
    if unit.user_function:
        _validate_return_type(unit, return_type)
    return dispatcher, argument_types


def _get_numba_type(unit: CompilationUnit, parameter_type: type) -> types.Type:
    """Return numba's type for one of the `parameter_types` of `unit`."""
    if issubclass(parameter_type, KernelArguments):
        shape_name = MEMORY_SHAPE if MEMORY_SHAPE in unit.constants else SHAPE
        return ArgumentsType(parameter_type, shape_name)
    if issubclass(parameter_type, Record):
        return RecordType(parameter_type)
    return NUMBER_TYPES[parameter_type]


def _get_location(unit: CompilationUnit) -> str:
    """Return "FILE:LINE" of the user-defined function of `unit`."""
    assert unit.user_function
    code = unit.user_function.implementation.__code__
    return f"{code.co_filename}:{code.co_firstlineno}"


def _create_user_error(unit: CompilationUnit, problem: str) -> BadInput:
    """Return an error that names the user-defined function of `unit`, followed by `problem`."""
    assert unit.user_function
    name = unit.user_function.implementation.__name__
    return BadInput(f"{_get_location(unit)}: {name} {problem}")


def _validate_return_type(unit: CompilationUnit, return_type: types.Type) -> None:
    """Raise BadInput unless `return_type` consists of `unit.result_count` numbers."""
    result_count = unit.result_count
    is_tuple = result_count > 1 and isinstance(return_type, types.BaseTuple)
    result_types = [*return_type] if is_tuple else [return_type]
    numeric_type = types.Float | types.Integer | types.Boolean
    if len(result_types) != result_count or not all(
        isinstance(result_type, numeric_type) for result_type in result_types
    ):
        expected = "one number" if result_count == 1 else f"{result_count} numbers"
        raise _create_user_error(unit, f"must return {expected} on every path")


def _validate_purity(
    unit: CompilationUnit, module: llvm.ModuleRef, machine: llvm.TargetMachine
) -> None:
    """Optimise the `module` of `unit`, and raise BadInput if it still uses an impure symbol."""
    optimize_module(module, machine, [unit.symbol])
    symbols = (*module.functions, *module.global_variables)
    if any(re.search(_IMPURE_SYMBOL_PATTERN, symbol.name) for symbol in symbols):
        raise _create_user_error(
            unit,
            "cannot draw random numbers, or use foreign functions or arrays above 1 MB; it can "
            "print only under NUMBA_DISABLE_JIT=1",
        )


class FunctionCompiler:
    """Creates numba dispatchers for a function and all plain functions that it references.

    The original functions are not modified.

    Attributes:
        constants: The kernel's constants, as `SymbolTable.declarations`.
        low_precision: Whether `PolynomialCoefficients` resolve to their shorter set.
        implementations: The compiled implementations of the primitives, by name.
        dispatchers: The dispatcher of each function converted so far.
    """

    def __init__(
        self,
        constants: Mapping[str, object] = {},
        low_precision: bool = False,
        implementations: Mapping[str, object] = _CPU_INTRINSICS,
    ) -> None:
        self.constants = constants
        self.low_precision = low_precision
        self.implementations = implementations
        self.dispatchers: dict[FunctionType, Dispatcher] = {}

    def convert_value(
        self, value: object, names: tuple[str, ...] = (), is_internal: bool = True
    ) -> Any:
        """Return the equivalent of `value` that compiled code can use.

        A function becomes a dispatcher, or an intrinsic if it is a primitive. Tuples are converted
        elementwise, and a namespace becomes a module of converted attributes.

        Args:
            value: A global, closure variable or default of the function being compiled.
            names: The attribute names that this function reads.
            is_internal: Whether this function belongs to psim. In user-defined code, library
                functions are replaced according to semantics.py.
        """
        if not is_internal and callable(value) and getattr(value, "__hash__", None):
            value = FUNCTION_REPLACEMENTS.get(value, value)
        if function := references.unwrap_function(value):
            if references.is_primitive(function):
                # The result is None for a GPU-only primitive in a CPU kernel.
                return self.implementations.get(function.__name__)
            return self.dispatchers.get(function) or self._jit_function(function)
        if isinstance(value, LinkedNumber):
            return build_number_load(value)
        if isinstance(value, LinkedFunction):
            return build_function_call(value)
        if isinstance(value, primitives.PolynomialCoefficients):
            return value.low_precision if self.low_precision else tuple(value)
        if isinstance(value, tuple):
            items = [self.convert_value(item, names, is_internal) for item in value]
            return tuple.__new__(type(value), items) if hasattr(value, "_make") else tuple(items)
        if references.is_namespace(value) or (not is_internal and (value is np or value is math)):
            namespace = ModuleType(getattr(value, "__name__", "object"))
            for name, member in references.get_attributes(value, [*names]).items():
                remaining_names = tuple(attribute for attribute in names if attribute != name)
                setattr(namespace, name, self.convert_value(member, remaining_names, is_internal))
            return namespace
        return value

    def _jit_function(self, function: FunctionType) -> Dispatcher:
        """Return the dispatcher of a clone of `function` whose references are all converted.

        Internal functions with equal code and equal references use the same cached dispatcher.
        """
        is_internal = references.is_internal(function)
        names = tuple(references.list_referenced_names(function))

        def convert_reference(value: object) -> object:
            return self.convert_value(value, names, is_internal)

        # numba mishandles keyword-only parameters, so they are made positional.
        code = function.__code__
        parameter_count = code.co_argcount + code.co_kwonlyargcount
        code = code.replace(co_argcount=parameter_count, co_kwonlyargcount=0)
        defaults = references.get_defaults(function)
        first_default = min(map(code.co_varnames.index, defaults), default=parameter_count)
        default_values = tuple(
            convert_reference(defaults.get(name))
            for name in code.co_varnames[first_default:parameter_count]
        )
        module_globals = function.__globals__
        scope = {"__name__": module_globals.get("__name__")}
        cells = tuple(CellType() for _ in code.co_freevars)
        clone = FunctionType(code, scope, None, default_values, cells)

        # A user-defined function may be recursive, so it is registered before its references.
        if not is_internal:
            dispatcher = numba_adapter.create_dispatcher(clone, numba_adapter.USER_CODE_OPTIONS)
            self.dispatchers[function] = dispatcher
        for name in references.list_global_names(function):
            if name in module_globals:
                scope[name] = convert_reference(module_globals[name])
            elif hasattr(builtins, name):
                scope[name] = convert_reference(getattr(builtins, name))
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = convert_reference(original.cell_contents)

        if is_internal:
            scope |= self._convert_constants(function)
            values = (*scope.values(), *default_values, *(cell.cell_contents for cell in cells))
            key = code, *(_compute_fingerprint(value, names) for value in values)
            if key not in _dispatcher_cache:
                _dispatcher_cache[key] = numba_adapter.create_dispatcher(
                    clone, numba_adapter.INTERNAL_OPTIONS
                )
            self.dispatchers[function] = _dispatcher_cache[key]
        return self.dispatchers[function]

    def _convert_constants(self, function: FunctionType) -> dict[str, object]:
        """Return the kernel constants that `function` reads, under keys like "shape.unit_count".

        numba_adapter.py replaces each such attribute access by a read of the global with that name.
        """
        return {
            f"{owner}.{name}": self.convert_value(getattr(self.constants[owner], name))
            for owner, name in references.list_attribute_pairs(function.__code__)
            if owner in self.constants
        }


def _compute_fingerprint(value: object, names: tuple[str, ...]) -> Hashable:
    """Return a cache key that differs between converted values that compile differently.

    Of a namespace, only the attributes `names` enter the key.
    """
    if isinstance(value, tuple):
        return type(value), *(_compute_fingerprint(item, names) for item in value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, ModuleType) and references.is_namespace(value):
        return tuple(_compute_fingerprint(vars(value).get(name), ()) for name in names)
    return repr(value) if isinstance(value, int | float | np.generic) else value
