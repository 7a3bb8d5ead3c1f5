"""The LLVM passes that psim runs on its modules."""

from collections.abc import Container

import llvmlite.binding as llvm


def simplify_module(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Fold constants and remove dead code, without inlining and without changing any loop.

    Instructions are not combined yet, since doing that before inlining gives slower vector loops.
    """
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, create_pass_builder(machine))


def optimize_module(
    module: llvm.ModuleRef, machine: llvm.TargetMachine, exported: Container[str]
) -> None:
    """Optimise `module` fully, inlining all calls into the functions named `exported`."""
    hide_symbols(module, exported)
    mark_for_inlining(module)
    builder = create_pass_builder(machine)
    builder.getModulePassManager().run(module, builder)


def optimize_generic_module(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Return `module`, whose link-time constants are undefined, optimised in a moderate time."""
    # LLVM prints a remark if it cannot vectorise a loop at a requested width, as can happen here.
    module = llvm.parse_assembly(str(module).replace("llvm.loop.vectorize.width", "psim.ignored"))
    # A private function with one caller is always inlined, and huge functions are slow to compile.
    for function in module.functions:
        if function.linkage.name == "private":
            function.linkage = "linkonce_odr"
    builder = create_pass_builder(machine, speed_level=2)
    builder.getModulePassManager().run(module, builder)
    return module


def hide_symbols(module: llvm.ModuleRef, exported: Container[str]) -> None:
    """Make all definitions in `module` private, except those named `exported`."""
    for symbol in (*module.functions, *module.global_variables):
        if not (symbol.is_declaration or symbol.name in exported):
            symbol.linkage = "private"


def mark_for_inlining(module: llvm.ModuleRef) -> None:
    """Mark each private function of `module` as `alwaysinline`, unless it is `noinline`."""
    for function in module.functions:
        if function.linkage.name == "private" and b"noinline" not in b"".join(function.attributes):
            function.add_function_attribute("alwaysinline")


def create_pass_builder(machine: llvm.TargetMachine, speed_level: int = 3) -> llvm.PassBuilder:
    """Return an LLVM pass builder with loop vectorisation, but without SLP vectorisation."""
    options = llvm.create_pipeline_tuning_options(speed_level=speed_level)
    options.loop_vectorization, options.slp_vectorization = True, False
    return llvm.create_pass_builder(machine, options)
