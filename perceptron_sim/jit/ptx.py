"""Compilation of a kernel to PTX, which NVIDIA's driver assembles for the GPU.

LLVM's NVPTX target generates the code, so no CUDA toolkit is needed. As on the CPU, a product and a
sum are fused only where the source calls `multiply_add`, so that both devices round alike.
"""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

import llvmlite.binding as llvm

from ..errors import BadInput
from . import cache
from .branchless import substitute_branchless_math
from .cuda_driver import GPU_ENTRY_SYMBOL, MIN_COMPUTE_CAPABILITY
from .lane_copies import IS_CONSTANT_PLACEHOLDER, format_lane_copies
from .linker import KernelLinker
from .optimizer import (
    create_pass_builder,
    hide_symbols,
    mark_for_inlining,
    optimize_module,
    simplify_module,
)
from .records import get_argument_layout
from .symbols import MEMORY_SHAPE, SHAPE

log = logging.getLogger(__name__)

_TARGET_TRIPLE = "nvptx64-nvidia-cuda"
# LLVM fully unrolls a loop up to this many instructions. The default is restored afterwards.
_UNROLL_THRESHOLD = 8000
_DEFAULT_UNROLL_THRESHOLD = 300
# A loop whose trip count is an outer loop's index can only be unrolled in a subsequent pass.
_UNROLL_PASS_COUNT = 3
# Replacements for the functions that LLVM could otherwise round differently than on a CPU.
_EXACT_ROUNDING_RENAMES = {
    "llvm.fmuladd.": "llvm.fma.",
    "sqrtf(": "llvm.sqrt.f32(",
    "sqrt(": "llvm.sqrt.f64(",
}
# The intrinsics that LLVM lowers to calls of libm, which a GPU does not have.
_LIBM_FUNCTION_PATTERN = "exp2?|exp10|log|log2|log10|pow|a?sin|a?cos|a?tan|atan2|sinh|cosh|tanh"
# The functions whose libm name is not their numba name without the prefix `numba_`.
_NUMBA_TO_LIBM_NAMES = {"numba_gamma": "tgamma"}
_ENTRY_WRAPPER_TEMPLATE = """
define ptx_kernel void @{name}(ptr byval([{word_count} x i64]) align 8 %args)
    "nvvm.maxntid"="{block_size}" "nvvm.minctasm"="1" {{
  call void @"{entry}"(ptr %args)
  ret void
}}
"""


def load_ptx(linker: KernelLinker, block_size: int, bit_exact: bool) -> bytes:
    """Return the PTX code of the kernel of `linker`, compiling what is not cached.

    The kernel must be launched with `block_size` threads per block. With `bit_exact`, results equal
    those of a CPU. Otherwise division and square roots use the faster code of branchless.py.

    Raises:
        BadInput: If a user-defined function is recursive or calls a function that a GPU lacks.
    """
    path = cache.get_entry_path((linker.cache_key, block_size, bit_exact), ".ptx")
    return cache.load_or_create(path, lambda: _compile_ptx(linker, block_size, bit_exact))


def _compile_ptx(linker: KernelLinker, block_size: int, bit_exact: bool) -> bytes:
    """Generate the PTX code that `load_ptx` describes."""
    machine, module = _create_ptx_machine(), link_thread_kernel(linker)
    log.info("optimising %s for this model (once)…", linker.entry.title)
    layout = get_argument_layout(linker.program.arguments_class)
    word_count = sum(1 + slot.dimension_count for slot in layout.values())
    llvm_ir = re.sub(r"(?m)^target (triple|datalayout).*", "", str(module))
    llvm_ir += _ENTRY_WRAPPER_TEMPLATE.format(
        name=GPU_ENTRY_SYMBOL,
        entry=linker.entry.symbol,
        word_count=word_count,
        block_size=block_size,
    )
    module = _parse_module(_rename_functions(llvm_ir, _EXACT_ROUNDING_RENAMES), machine)
    _inline_and_unroll(module, machine)
    llvm_ir = _rename_functions(str(module), {IS_CONSTANT_PLACEHOLDER: "llvm.is.constant"})
    if not bit_exact:
        llvm_ir = substitute_branchless_math(llvm_ir)
    module = _link_libdevice(_parse_module(llvm_ir, machine), machine)
    optimize_module(module, machine, [GPU_ENTRY_SYMBOL])
    for function in module.functions:
        if function.name != GPU_ENTRY_SYMBOL and _is_unsupported_on_gpu(function):
            callee = function.name if function.is_declaration else "itself"
            raise BadInput(
                f"on a GPU a user-defined function cannot call {callee}; use --device cpu"
            )
    return str(machine.emit_assembly(module)).encode()


def link_thread_kernel(linker: KernelLinker) -> llvm.ModuleRef:
    """Return the complete code of one GPU thread, as a module that is not yet bound to a GPU."""
    module, constants = linker.link_kernel(), linker.program.constants
    assembly = format_lane_copies(
        linker.symbols.record_class, constants[MEMORY_SHAPE], constants[SHAPE]
    )
    module.link_in(llvm.parse_assembly(assembly))
    return module


def _create_ptx_machine() -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    processor = "sm_{}{}".format(*MIN_COMPUTE_CAPABILITY)
    return llvm.Target.from_triple(_TARGET_TRIPLE).create_target_machine(processor, "+ptx70", opt=3)


def _parse_module(llvm_ir: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(llvm_ir)
    module.triple, module.data_layout = _TARGET_TRIPLE, str(machine.target_data)
    return module


def _inline_and_unroll(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Inline all calls and unroll fixed-length loops, since registers need constant indices.

    The full optimiser would also partially unroll the other loops, which uses more registers.
    """
    hide_symbols(module, [GPU_ENTRY_SYMBOL])
    simplify_module(module, machine)  # The sizes of stack arrays must be known before inlining.
    mark_for_inlining(module)
    inliner = llvm.create_new_module_pass_manager()
    inliner.add_always_inliner_pass()
    inliner.run(module, create_pass_builder(machine))
    llvm.set_option("psim", f"-unroll-threshold-aggressive={_UNROLL_THRESHOLD}")
    try:
        for _ in range(_UNROLL_PASS_COUNT):
            builder = create_pass_builder(machine)
            builder.getFunctionPassManager().run(module.get_function(GPU_ENTRY_SYMBOL), builder)
    finally:
        llvm.set_option("psim", f"-unroll-threshold-aggressive={_DEFAULT_UNROLL_THRESHOLD}")


def _link_libdevice(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Return `module` linked with NVIDIA's libdevice, whose functions replace those of libm."""
    from cuda.pathfinder import find_bitcode_lib

    library = llvm.parse_bitcode(Path(find_bitcode_lib("device")).read_bytes())
    library.triple, library.data_layout = module.triple, module.data_layout
    libdevice_names, llvm_ir = {function.name for function in library.functions}, str(module)
    for name in [function.name for function in module.functions if function.is_declaration]:
        if (libdevice_name := f"__nv_{_get_libm_name(name)}") in libdevice_names:
            llvm_ir = _rename_functions(llvm_ir, {f"{name}(": f"{libdevice_name}("})
    for function in library.functions:
        if not function.is_declaration:
            function.linkage = "linkonce_odr"  # Only the functions that are called are linked.
    module = _parse_module(llvm_ir, machine)
    module.link_in(library)
    return module


def _rename_functions(llvm_ir: str, prefixes: Mapping[str, str]) -> str:
    """Return `llvm_ir` with the function name prefixes replaced according to `prefixes`.

    A prefix that ends with "(" matches a complete name.
    """
    for old_prefix, new_prefix in prefixes.items():
        if f"@{old_prefix}" in llvm_ir:
            # An existing declaration of the new name would become a duplicate.
            llvm_ir = re.sub(rf"(?m)^declare .*@{re.escape(new_prefix)}.*", "", llvm_ir)
            llvm_ir = llvm_ir.replace(f"@{old_prefix}", f"@{new_prefix}")
    return llvm_ir


def _get_libm_name(name: str) -> str:
    """Return the libm name of the LLVM intrinsic or numba helper `name`."""
    if match := re.fullmatch(rf"llvm\.({_LIBM_FUNCTION_PATTERN})\.f(32|64)", name):
        return match[1] + ("f" if match[2] == "32" else "")
    return _NUMBA_TO_LIBM_NAMES.get(name, name.removeprefix("numba_"))


def _is_unsupported_on_gpu(function: llvm.ValueRef) -> bool:
    """Return whether a `function` that remains after inlining is undefined or recursive."""
    is_libdevice = function.name.startswith(("__nv", "__internal"))
    return not (is_libdevice or function.name.startswith("llvm."))
