"""CPU kernels, which start as generic code and specialise themselves after a while.

*Generic* code is compiled once for all models. It loads sizes and flags from memory, and calls the
model's functions for one lane at a time. *Specialised* code has all of those inlined, which makes
it up to ten times as fast, but takes seconds to generate. Both come from the same bitcode, and have
the same memory layout and the same rounding, so a kernel can switch between any two calls.
"""

import ctypes
import logging
import os
import time
from collections.abc import Callable
from threading import Lock

import llvmlite.binding as llvm

from ..errors import BadInput
from . import cache
from .linker import KernelLinker
from .machine import create_target_machine, is_jit_disabled
from .optimizer import optimize_generic_module, optimize_module
from .records import Kernel, KernelArguments, KernelProgram

log = logging.getLogger(__name__)

_POLICY_VARIABLE = "PSIM_SPECIALIZE"
_POLICIES = ("auto", "always", "never")
# A kernel is specialised once its generic code has run for about twice as long as that would take,
# which is estimated from the size of the entry's generic code. All processes add up their times.
_THRESHOLD_SECONDS_PER_BYTE = 4e-5
_MIN_THRESHOLD_SECONDS = 0.2
_TICK_SECONDS = 0.005  # the resolution of that sum

_loaded_kernels: dict[str, Kernel] = {}
_loading_lock = Lock()


def load_kernel(
    title: str, build: Callable[..., KernelProgram], *arguments: object, low_precision: bool = False
) -> Kernel:
    """Return the CPU kernel for the program `build(*arguments)`, compiling what is not cached.

    Args:
        title: The name logged during compilation. An empty string logs nothing.
        build: Creates the program. It is called once in a process for equal `arguments`.
        *arguments: Their reprs must identify the program within this process.
        low_precision: Whether to use the shorter polynomials of special.py.
    """
    if is_jit_disabled():
        return _InterpretedKernel(build(*arguments))
    policy = _get_specialization_policy()
    key = repr((build.__module__, build.__qualname__, arguments, low_precision, policy))
    if key not in _loaded_kernels:
        linker = KernelLinker(build(*arguments), title, low_precision)
        _loaded_kernels.setdefault(key, CompiledKernel(linker, policy))
    return _loaded_kernels[key]


def _get_specialization_policy() -> str:
    policy = os.environ.get(_POLICY_VARIABLE) or "auto"
    if policy not in _POLICIES:
        raise BadInput(f"{_POLICY_VARIABLE} must be one of {', '.join(_POLICIES)}, got {policy!r}")
    return policy


class _InterpretedKernel(Kernel):
    def __init__(self, program: KernelProgram) -> None:
        self._program = program

    def run(self, arguments: KernelArguments) -> None:
        self._program.run_interpreted(arguments)


class CompiledKernel(Kernel):
    """The kernel of `linker`, which is specialised according to `policy`, one of `_POLICIES`."""

    def __init__(self, linker: KernelLinker, policy: str) -> None:
        self._linker = linker
        self._specialized_path = cache.get_entry_path(linker.cache_key, ".o")
        self.is_specialized = False
        self._should_specialize = False
        self._may_specialize = policy != "never"
        self._specialization_lock = Lock()
        self._generic_seconds = 0.0  # in this process
        self._saved_tick_count = 0  # the part of that time which is in the shared counter
        # Without symbols there is nothing to specialise on, so only one tier is compiled.
        has_symbols = bool(linker.symbols.numbers)
        is_cached = self._may_specialize and cache.read_entry(self._specialized_path)
        if policy == "always" or is_cached or not has_symbols:
            self._load_specialized_code()
        else:
            self._load_generic_code()

    def prepare(self) -> None:
        """Specialise the kernel if it has run long enough, while other threads run generic code."""
        if self._should_specialize and self._specialization_lock.acquire(blocking=False):
            try:
                if self._linker.entry.title:
                    log.info("optimising %s for this model (once)…", self._linker.entry.title)
                self._load_specialized_code()
            finally:
                self._should_specialize = self._may_specialize = False
                self._specialization_lock.release()

    def run(self, arguments: KernelArguments) -> None:
        if self.is_specialized:
            self._entry(vars(arguments)["_address"])
            return
        start_time = time.perf_counter()
        self._entry(vars(arguments)["_address"])
        self._add_generic_time(time.perf_counter() - start_time)

    def _add_generic_time(self, seconds: float) -> None:
        """Count `seconds` of running generic code, and decide whether to specialise."""
        self._generic_seconds += seconds
        new_tick_count = int(self._generic_seconds / _TICK_SECONDS) - self._saved_tick_count
        if new_tick_count > 0 and self._may_specialize:
            self._saved_tick_count += new_tick_count
            counter_path = self._specialized_path.with_suffix(".time")
            shared_seconds = _TICK_SECONDS * cache.increment_counter(counter_path, new_tick_count)
            self._should_specialize = (
                max(shared_seconds, self._generic_seconds) > self._threshold_seconds
            )

    def _load_generic_code(self) -> None:
        """Join the entry's code, which all models share, with this model's numbers and calls."""
        linker = self._linker

        def compile_entry() -> bytes:
            machine = create_target_machine()
            module = llvm.parse_bitcode(linker.entry.load_bitcode())
            return bytes(machine.emit_object(optimize_generic_module(module, machine)))

        def compile_sequences() -> bytes:
            machine, module = create_target_machine(), linker.link_sequences()
            optimize_module(module, machine, linker.symbols.sequences)
            return bytes(machine.emit_object(module))

        # The sequences come first, since a user-defined function among them may be invalid.
        sequence_path = cache.get_entry_path(linker.sequence_assembly, ".o")
        sequence_code = cache.load_or_create(sequence_path, compile_sequences)
        entry_path = cache.get_entry_path(linker.entry.symbol, ".o")
        entry_code = cache.load_or_create(entry_path, compile_entry)
        self._threshold_seconds = _MIN_THRESHOLD_SECONDS + _THRESHOLD_SECONDS_PER_BYTE * len(
            entry_code
        )
        self._load_entry([entry_code, sequence_code], linker.number_assembly)

    def _load_specialized_code(self) -> None:
        """Switch to code in which LLVM has optimised all components together."""

        def compile_kernel() -> bytes:
            machine, module = create_target_machine(), self._linker.link_kernel()
            optimize_module(module, machine, [self._linker.entry.symbol])
            return bytes(machine.emit_object(module))

        self._load_entry([cache.load_or_create(self._specialized_path, compile_kernel)])
        self.is_specialized = True

    def _load_entry(self, object_files: list[bytes], assembly: str = "") -> None:
        """Load `object_files` and `assembly`, and make later calls run their entry function."""
        address = load_object_code(object_files, self._linker.entry.symbol, assembly)
        self._entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


# An execution engine owns its machine code, which another thread may be running at any time.
_execution_engines: list[llvm.ExecutionEngine] = []


def load_object_code(object_files: list[bytes], symbol: str, assembly: str = "") -> int:
    """Link `object_files` and the LLVM `assembly` into this process; return `symbol`'s address."""
    # A user-defined function may call numba's C library, as math.gamma does.
    if any(b"numba_" in code for code in object_files):
        from .backend.numba_adapter import load_numba_runtime

        load_numba_runtime()
    with _loading_lock:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(assembly), create_target_machine())
        for code in object_files:
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _execution_engines.append(engine)
        return int(engine.get_function_address(symbol))
