"""All of psim's uses of numba's internal API, `numba.core`, which may change in any release.

The pipelines here use numba only for type inference and lowering to LLVM IR. By default numba would
optimise and emit each small function separately, which takes several times as long, with its own
settings and target CPU. tests/unit/jit/test_numba_adapter.py names what a new release has broken.
"""

import copy
import importlib
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, reduce
from types import FunctionType
from typing import NamedTuple

import llvmlite.binding as llvm
import llvmlite.ir as llvm_ir
import numba
from numba import types
from numba.core import cgutils as cgutils
from numba.core import (
    codegen,
    compiler,
    compiler_machinery,
    ir,
    ir_utils,
    lowering,
    typed_passes,
    untyped_passes,
)
from numba.core.base import BaseContext as BaseContext
from numba.core.datamodel import DataModelManager as DataModelManager
from numba.core.dispatcher import Dispatcher as Dispatcher
from numba.core.registry import cpu_target
from numba.core.typing import Context as Context
from numba.core.typing import Signature as Signature
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, lower_setattr_generic
from numba.np import linalg

# The function that replaces each operator in user-defined code. semantics.py fills this table.
OPERATOR_REPLACEMENTS: dict[object, object] = {}
# The key in that table for `**` with a constant, non-negative integer exponent.
CONSTANT_POWER = "constant power"
_call_signatures: dict[tuple[object, ...], Signature] = {}


class ConstantCall(NamedTuple):
    """A kernel constant that compiled code obtains by calling `function` without arguments."""

    function: object


# Pipelines


class _UnoptimizedLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """A numba code library that stores LLVM IR without optimising it or emitting machine code."""

    @property
    def codegen(self) -> "codegen.Codegen":
        """A code generator that ignores Python environments, since this library is never run."""
        inert_codegen = copy.copy(self._codegen)
        inert_codegen.set_env = lambda _name, _environment: None
        return inert_codegen

    def _optimize_functions(self, ll_module: llvm_ir.Module) -> None:
        """Set only the data layout of `ll_module`, and skip numba's optimisation."""
        ll_module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        """Mark the library as finalized without linking in its dependencies, as numba would."""
        self._finalized = True

    def _get_module_for_linking(self) -> llvm.ModuleRef:
        """Return the linked module, with a linkage that allows duplicate definitions."""
        module = self.link_dependencies()
        for function in module.functions:
            if not function.is_declaration and function.linkage.name == "external":
                function.linkage = "linkonce_odr"
        return module

    def link_dependencies(self) -> llvm.ModuleRef:
        """Return a copy of this library's LLVM module, linked with its transitive dependencies."""
        libraries = [self]
        for library in libraries:
            callees = library._linking_libraries if isinstance(library, _UnoptimizedLibrary) else ()
            libraries += [callee for callee in dict.fromkeys(callees) if callee not in libraries]
        module = self._final_module.clone()
        # numba's libraries come last, since only symbols already referenced are linked from them.
        dependencies = sorted(
            libraries[1:], key=lambda library: not isinstance(library, _UnoptimizedLibrary)
        )
        for library in dependencies:
            if isinstance(library, _UnoptimizedLibrary):
                module.link_in(library._final_module, preserve=True)
            else:
                module.link_in(library._get_module_for_linking(), preserve=True)
        return module

    def get_pointer_to_function(self, name: str) -> int:
        """Return a null pointer, since this library has no machine code."""
        self._ensure_finalized()
        return 0


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _ViewTypeInference(typed_passes.NopythonTypeInference):  # type: ignore[misc]
    """Type inference that allows a function to return an array.

    numba forbids that without its runtime's reference counts, but a kernel's arrays are all views.
    """

    _name = "psim_types_with_views"

    def run_pass(self, state: compiler.StateDict) -> bool:
        context = state.targetctx
        state.targetctx = context.subtarget(enable_nrt=True)
        try:
            return super().run_pass(state)
        finally:
            state.targetctx = context


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _InsertConstantsPass(compiler_machinery.FunctionPass):  # type: ignore[misc]
    """Replaces an access like `state.shape.unit_count` by the global "shape.unit_count".

    `FunctionCompiler` defines those globals. numba treats them as constants, and prunes the
    branches that they rule out before type inference. A `ConstantCall` is replaced by its call.
    """

    _name = "psim_insert_constants"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: compiler.StateDict) -> bool:
        scope = state.func_id.func.__globals__
        constant_names = {name.partition(".")[0] for name in scope if "." in name}
        for block in state.func_ir.blocks.values() if constant_names else ():
            owner_assignments: dict[str, ir.Assign] = {}
            for statement in [*block.find_insts(ir.Assign)]:
                value = statement.value
                if not (isinstance(value, ir.Expr) and value.op == "getattr"):
                    continue
                if owner := owner_assignments.get(value.value.name):
                    name = f"{owner.value.attr}.{value.attr}"
                    if isinstance(scope[name], ConstantCall):
                        _replace_by_call(block, statement, scope[name].function, ())
                    else:
                        statement.value = ir.Global(name, scope[name], statement.loc)
                    owner.value = ir.Const(None, statement.loc)
                elif value.attr in constant_names:
                    owner_assignments[statement.target.name] = statement
        state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
        return bool(constant_names)


def _replace_by_call(
    block: ir.Block, statement: ir.Assign, function: object, arguments: Sequence[ir.Var]
) -> None:
    """Make `statement` of `block` assign the result of `function(*arguments)`."""
    location = statement.loc
    variable = block.scope.redefine("$callee", location)
    assignment = ir.Assign(ir.Global("callee", function, location), variable, location)
    index = next(k for k, other in enumerate(block.body) if other is statement)
    block.body.insert(index, assignment)
    statement.value = ir.Expr.call(variable, [*arguments], (), location)


class _DirectLowering(lowering.Lower):  # type: ignore[misc]
    """Emits a kernel's most frequent operations directly, and leaves all others to numba.

    They are integer indices into C-contiguous arrays, and squares. numba's general implementations
    take longer to generate than the rest of a kernel, and have the same results.
    """

    def lower_getitem(
        self,
        result_type: types.Type,
        expression: ir.Expr,
        array: ir.Var,
        index: ir.Var,
        signature: Signature,
    ) -> llvm_ir.Value:
        if not (element := self._emit_element_pointer(array, index)):
            return super().lower_getitem(result_type, expression, array, index, signature)
        (pointer, extents), item_type = element, signature.return_type
        if extents:
            item = emit_array_view(self.context, self.builder, item_type, pointer, extents)
        else:
            item = self.builder.load(pointer)
        return self.context.cast(self.builder, item, item_type, result_type)

    def lower_setitem(
        self, array: ir.Var, index: ir.Var, value: ir.Var, signature: Signature
    ) -> None:
        target = self._emit_element_pointer(array, index)
        if not target or target[1]:
            super().lower_setitem(array, index, value, signature)
            return
        value_type, element_type = self.typeof(value.name), self.typeof(array.name).dtype
        element = self.context.cast(
            self.builder, self.loadvar(value.name), value_type, element_type
        )
        self.builder.store(element, target[0])

    def lower_binop(
        self, result_type: types.Type, expression: ir.Expr, operation: object
    ) -> llvm_ir.Value:
        if operation is not operator.pow:  # Only a power has an implementation for constants.
            expression.static_lhs = expression.static_rhs = ir.UNDEFINED
        if expression.static_rhs != 2:
            return super().lower_binop(result_type, expression, operation)
        name = expression.lhs.name
        base = self.context.cast(self.builder, self.loadvar(name), self.typeof(name), result_type)
        multiply = self.builder.fmul if isinstance(result_type, types.Float) else self.builder.mul
        return multiply(base, base)

    def _emit_element_pointer(
        self, array: ir.Var, index: ir.Var
    ) -> tuple[llvm_ir.Value, list[llvm_ir.Value]] | None:
        """Emit the address and the extents of `array[index]`, or return None if unsupported."""
        builder, array_type, index_type = (
            self.builder,
            self.typeof(array.name),
            self.typeof(index.name),
        )
        is_tuple = isinstance(index_type, types.BaseTuple)
        index_types = [*index_type] if is_tuple else [index_type]
        if not (
            isinstance(array_type, types.Array)
            and array_type.layout == "C"
            and isinstance(array_type.dtype, types.Integer | types.Float)
            and all(isinstance(item, types.Integer) for item in index_types)
        ):
            return None
        model, structure = self.context.data_model_manager[array_type], self.loadvar(array.name)
        extents = cgutils.unpack_tuple(builder, model.get(builder, structure, "shape"))
        index_value = self.loadvar(index.name)
        positions = cgutils.unpack_tuple(builder, index_value) if is_tuple else [index_value]
        offset = cgutils.intp_t(0)
        for dimension, (position, position_type) in enumerate(
            zip(positions, index_types, strict=True)
        ):
            position = self.context.cast(builder, position, position_type, types.intp)
            if position_type.signed:  # A negative index counts from the end.
                is_negative = builder.icmp_signed("<", position, cgutils.intp_t(0))
                position = builder.select(
                    is_negative, builder.add(extents[dimension], position), position
                )
            offset = builder.add(offset, reduce(builder.mul, extents[dimension + 1 :], position))
        return builder.gep(model.get(builder, structure, "data"), [offset]), extents[
            len(positions) :
        ]


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _DirectLoweringPass(typed_passes.NativeLowering):  # type: ignore[misc]
    _name = "psim_direct_lowering"
    lowering_class = _DirectLowering


class _KernelFrontEnd(compiler.CompilerBase):  # type: ignore[misc]
    """numba's nopython pipeline, reduced to the passes that psim's kernels need."""

    replaced_passes: Mapping[type, type] = {
        typed_passes.NopythonTypeInference: _ViewTypeInference,
        typed_passes.NativeLowering: _DirectLoweringPass,
    }
    # These passes handle closures, array expressions and reference counts, which kernels never use.
    skipped_passes: tuple[type, ...] = (
        untyped_passes.WithLifting,
        untyped_passes.InlineClosureLikes,
        untyped_passes.MakeFunctionToJitFunction,
        untyped_passes.InlineInlinables,
        untyped_passes.RewriteDynamicRaises,
        untyped_passes.LiteralUnroll,
        untyped_passes.LiteralPropagationSubPipelinePass,
        typed_passes.InlineOverloads,
        typed_passes.NopythonRewrites,
        typed_passes.NoPythonSupportedFeatureValidation,
        typed_passes.IRLegalization,
        typed_passes.DumpParforDiagnostics,
    )

    def define_pipelines(self) -> list[compiler_machinery.PassManager]:
        self.state.library = _UnoptimizedLibrary(self.state.targetctx.codegen(), "psim")
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.passes[:] = [
            (self.replaced_passes.get(pass_class, pass_class), description)
            for pass_class, description in passes.passes
            if pass_class not in self.skipped_passes
        ]
        passes.add_pass_after(_InsertConstantsPass, untyped_passes.IRProcessing)
        passes.finalize()
        return [passes]


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _ReplaceOperatorsPass(compiler_machinery.FunctionPass):  # type: ignore[misc]
    """Replaces binary operators by calls of the functions in OPERATOR_REPLACEMENTS."""

    _name = "psim_replace_operators"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: compiler.StateDict) -> bool:
        for block in state.func_ir.blocks.values():
            for statement in [*block.find_insts(ir.Assign)]:
                value = statement.value
                if not (isinstance(value, ir.Expr) and value.op in ("binop", "inplace_binop")):
                    continue
                operation = value.fn if value.op == "binop" else value.immutable_fn
                if operation is operator.pow:  # A constant integer exponent keeps the base's type.
                    exponent = ir_utils.guard(ir_utils.find_const, state.func_ir, value.rhs)
                    if type(exponent) is int and exponent >= 0:
                        operation = CONSTANT_POWER
                if operation in OPERATOR_REPLACEMENTS:
                    replacement = OPERATOR_REPLACEMENTS[operation]
                    _replace_by_call(block, statement, replacement, (value.lhs, value.rhs))
        state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
        return True


class _UserCodeFrontEnd(_KernelFrontEnd):
    """The pipeline for user-defined functions: all of numba's passes, and checked operators."""

    # User-defined code may use any Python that numba supports, and its indices are checked.
    replaced_passes: Mapping[type, type] = {typed_passes.NopythonTypeInference: _ViewTypeInference}
    skipped_passes = ()

    def define_pipelines(self) -> list[compiler_machinery.PassManager]:
        (passes,) = super().define_pipelines()
        passes.add_pass_after(_ReplaceOperatorsPass, untyped_passes.InlineClosureLikes)
        passes.finalize()
        return [passes]


# No fast-math: IEEE arithmetic gives a student the same bits in whichever lane it runs.
# No run-time library: a kernel allocates nothing, so it needs nothing from this process.
_COMMON_OPTIONS = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
INTERNAL_OPTIONS = _COMMON_OPTIONS | {
    "pipeline_class": _KernelFrontEnd,
    "error_model": "numpy",
    "boundscheck": False,
}
CHECKED_OPTIONS = INTERNAL_OPTIONS | {"error_model": "python", "boundscheck": True}
USER_CODE_OPTIONS = CHECKED_OPTIONS | {"pipeline_class": _UserCodeFrontEnd}


def create_dispatcher(function: FunctionType, options: Mapping[str, object]) -> Dispatcher:
    """Return a numba dispatcher that compiles `function` lazily with the njit `options`."""
    dispatcher = numba.njit(**options)(function)
    if options is INTERNAL_OPTIONS:
        # Literal types are erased, or numba would recompile for each constant argument.
        get_template = dispatcher.get_call_template
        dispatcher.get_call_template = lambda argument_types, keyword_types: get_template(
            [*map(types.unliteral, argument_types)], keyword_types
        )
    return dispatcher


@contextmanager
def _cache_numba_lookups() -> Iterator[None]:
    """Import numba's registries only once, and cache the signatures and sizes that it finds."""
    load_numba_runtime()
    target, get_call_type = cpu_target.target_context, types.BaseFunction.get_call_type

    def install_new_entries() -> None:
        for registry in [*target._registries]:
            target.install_registry(registry)

    def get_cached_call_type(
        function: types.Type,
        context: Context,
        arguments: Sequence[types.Type],
        keywords: Mapping[str, types.Type],
    ) -> Signature:
        if keywords:
            return get_call_type(function, context, arguments, keywords)
        key = context, function, *arguments
        if key not in _call_signatures:
            _call_signatures[key] = get_call_type(function, context, arguments, keywords)
        return _call_signatures[key]

    with (
        _patch_attribute(target, "load_additional_registries", install_new_entries),
        _patch_attribute(target, "get_abi_sizeof", cache(target.get_abi_sizeof)),
        _patch_attribute(types.BaseFunction, "get_call_type", get_cached_call_type),
    ):
        yield


def load_numba_runtime() -> None:
    """Load numba's implementations, and register its C library so that object code can call it."""
    if "numba.np.arraymath" not in sys.modules:
        # On import it loads scipy.linalg, which is slow, only to find out that SciPy is installed.
        with _patch_attribute(linalg, "ensure_blas", lambda: None):
            importlib.import_module("numba.np.arraymath")
    cpu_target.target_context.refresh()


@contextmanager
def _patch_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set the attribute `name` of `owner` to `value` while the context lasts."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


# Types and values

# Takes the target context, the IR builder, the owner's type and value, and an attribute's name.
_AttributeEmitter = Callable[..., llvm_ir.Value]


def define_attributes(
    owner_class: type,
    resolve_type: Callable[..., types.Type | None],
    emit_value: _AttributeEmitter,
    emit_pointer: _AttributeEmitter | None = None,
) -> None:
    """Give attributes to all numba types of `owner_class`.

    Args:
        resolve_type: Returns an attribute's type, given the owner's type and the attribute's name.
        emit_value: Emits a read of an attribute.
        emit_pointer: Emits the address of a scalar attribute. Without it they are read-only.
    """

    @infer_getattr
    class Attributes(AttributeTemplate):  # type: ignore[misc]
        key = owner_class
        generic_resolve = staticmethod(resolve_type)

    def emit_store(
        context: BaseContext,
        builder: llvm_ir.IRBuilder,
        signature: Signature,
        values: Sequence[llvm_ir.Value],
        name: str,
    ) -> None:
        assert emit_pointer
        owner_type, value_type = signature.args
        value = context.cast(builder, values[1], value_type, resolve_type(owner_type, name))
        builder.store(value, emit_pointer(context, builder, owner_type, values[0], name))

    lower_getattr_generic(owner_class)(emit_value)
    if emit_pointer:
        lower_setattr_generic(owner_class)(emit_store)


def emit_array_view(
    context: BaseContext,
    builder: llvm_ir.IRBuilder,
    array_type: types.Array,
    address: llvm_ir.Value,
    extents: Sequence[llvm_ir.Value],
) -> llvm_ir.Value:
    """Emit a C-contiguous array of `array_type` and shape `extents` over existing memory.

    `address` is an integer or a pointer. The array has no reference count, so it does not need
    numba's runtime.
    """
    model, index_type = context.data_model_manager[array_type], cgutils.intp_t
    array = model.get_value_type()(None)
    strides = [index_type(array_type.dtype.bitwidth // 8)]
    for extent in reversed(extents[1:]):
        strides.insert(0, builder.mul(strides[0], extent))
    if isinstance(address.type, llvm_ir.IntType):
        address = builder.inttoptr(address, context.get_data_type(array_type.dtype).as_pointer())
    members = {"nitems": reduce(builder.mul, extents), "itemsize": strides[-1], "data": address}
    for name, value in members.items():
        array = builder.insert_value(array, value, model.get_field_position(name))
    for name, values in (("shape", extents), ("strides", strides)):
        for dimension, value in enumerate(values):
            array = builder.insert_value(array, value, [model.get_field_position(name), dimension])
    return array


# The calling convention


def emit_dispatcher_call(
    context: BaseContext,
    builder: llvm_ir.IRBuilder,
    dispatcher: Dispatcher,
    argument_types: tuple[types.Type, ...],
    values: Sequence[llvm_ir.Value],
) -> llvm_ir.CallInstr:
    """Emit a call of a compiled function that ignores its outcome, and return that instruction."""
    compiled = dispatcher.overloads[argument_types]
    context.add_linking_libs([compiled.library])
    _emit_native_call(context, builder, compiled, values)
    instructions = reversed(builder.block.instructions)
    return next(item for item in instructions if isinstance(item, llvm_ir.CallInstr))


def _emit_native_call(
    context: BaseContext,
    builder: llvm_ir.IRBuilder,
    compiled: compiler.CompileResult,
    values: Sequence[llvm_ir.Value],
) -> tuple[llvm_ir.Value, llvm_ir.Value]:
    """Emit a call in numba's convention, and return whether it raised, and its value."""
    callee, signature = (
        context.declare_function(builder.module, compiled.fndesc),
        compiled.signature,
    )
    status, value = context.call_conv.call_function(
        builder, callee, signature.return_type, signature.args, values
    )
    return status.is_error, value


def compile_signature(dispatcher: Dispatcher, argument_types: tuple[types.Type, ...]) -> types.Type:
    """Compile `dispatcher` for `argument_types`, and return the type of its result."""
    with _cache_numba_lookups():
        dispatcher.compile(argument_types)
    return dispatcher.overloads[argument_types].signature.return_type


def export_function(
    dispatcher: Dispatcher, argument_types: tuple[types.Type, ...], result_count: int, symbol: str
) -> llvm.ModuleRef:
    """Return a module in which `symbol` calls a compiled function, as jit/units.py specifies.

    Each of its `result_count` results is converted to float64, and is NaN if the function raises.
    """
    compiled = dispatcher.overloads[argument_types]
    context, return_type = compiled.target_context, compiled.signature.return_type
    module, double_type = context.create_module(symbol), llvm_ir.DoubleType()
    results_type = (
        llvm_ir.ArrayType(double_type, result_count) if result_count else llvm_ir.VoidType()
    )
    function_type = llvm_ir.FunctionType(results_type, map(context.get_value_type, argument_types))
    function = llvm_ir.Function(module, function_type, symbol)
    builder = llvm_ir.IRBuilder(function.append_basic_block())
    has_raised, value = _emit_native_call(context, builder, compiled, function.args)
    if result_count:
        typed_results = [(value, return_type)]
        if isinstance(return_type, types.BaseTuple):
            typed_results = [*zip(cgutils.unpack_tuple(builder, value), return_type, strict=True)]
        results = [context.cast(builder, *result, types.float64) for result in typed_results]
        nan = double_type(float("nan"))
        builder.ret(
            cgutils.pack_array(builder, [builder.select(has_raised, nan, x) for x in results])
        )
    else:
        builder.ret_void()
    linked_module = compiled.library.link_dependencies()
    linked_module.link_in(llvm.parse_assembly(str(module)))
    return linked_module
