"""The Python side of every GPU engine: compilation, device memory and the self-test.

A GPU engine keeps its arrays on the host in the same layout as any `Engine`. `_KernelLauncher`
uploads them at the first launch, and they stay on the GPU until `fetch_arrays` downloads them.

A kernel involves two shapes. The *kernel shape* describes the records in memory, which have a lane
for each student. The *thread shape* describes a thread's private record, which has one lane.

Before a kernel is first used on a given GPU and driver, a self-test compares a few steps with those
of the corresponding CPU engine.
"""

from functools import cache, lru_cache
from typing import ClassVar, TypeVar

import numpy as np

from ...arrays import Array
from ...errors import PsimError
from ...jit import cuda_driver
from ...jit.cache import run_once
from ...jit.linker import KernelLinker
from ...jit.machine import has_cpu_feature
from ...jit.ptx import load_ptx
from ...jit.records import (
    Kernel,
    KernelArguments,
    KernelProgram,
    get_record_dtype,
)
from ...jit.symbols import MEMORY_SHAPE
from ...jit.threads import WARP_SIZE
from ...kernels.lanes import KernelShape
from ...model.model import Model
from ...model.step import StepGraph
from ..engine import THREAD_SHAPE_NAMES, AnyEngine, BlockSpec, Engine, build_all_constants
from ..state import RECORDED_ARRAY_NAMES, EngineArguments, StudentState
from . import thread_entry

_ArgumentsT = TypeVar("_ArgumentsT", bound=EngineArguments, covariant=True)
_StateT = TypeVar("_StateT", bound=StudentState, covariant=True)

# The size of a thread block, unless a thread group is larger than a warp.
_DEFAULT_THREADS_PER_BLOCK = 128
# An upper bound on the memory of one random generator, including its scratch.
_BYTES_PER_GENERATOR = 64
# Kernel arguments whose contents do not matter at a launch, and so need not be uploaded.
_SCRATCH_ARRAY_NAMES = ("inputs", "bits", "scratch")

_SELF_TEST_STUDENT_COUNT = 4
_EXACT_SELF_TEST_STEPS = 300
# When results differ by rounding, the test is so short that no rule can amplify the differences.
_INEXACT_SELF_TEST_STEPS = 8
# Relative to a student's largest order parameter. Inputs and some vectors are only float32.
_SELF_TEST_TOLERANCE = 1e-3
# Rounding may put one student's field on the other side of a threshold of the rule.
_INEXACT_SELF_TEST_MAX_MISMATCHES = 1


class GpuEngine(Engine[_ArgumentsT, _StateT]):
    """A mixin that runs an engine's kernel on a GPU, by default with one thread per student."""

    cpu_engine: ClassVar[type[AnyEngine]]  # the reference for the self-test
    is_bit_identical: ClassVar[bool] = False  # whether results must equal the reference's exactly

    @classmethod
    def get_thread_shape(cls, model: Model, allows_skipping: bool) -> KernelShape:
        """Return the shape of a thread's private record: the kernel shape with a single lane."""
        shape = cls.get_kernel_shape(model, allows_skipping)
        return shape._replace(lane_count=1, thread_group_size=1)

    @classmethod
    def estimate_gpu_bytes(cls, model: Model) -> int:
        """Return the device memory for one student, excluding its recorded curves."""
        shape = cls.get_kernel_shape(model, True)
        lane_bytes = get_record_dtype(cls.state_type, shape).itemsize // shape.lane_count
        return lane_bytes + _BYTES_PER_GENERATOR * cls.generator_count

    @classmethod
    def get_thread_bytes(cls, model: Model) -> int:
        """Return the size of a thread's private record, which may spill to device memory."""
        return get_record_dtype(cls.state_type, cls.get_thread_shape(model, True)).itemsize

    @classmethod
    def compile_ptx(cls, model: Model, allows_skipping: bool) -> bytes:
        """Return the PTX code of the kernel for `model`, compiled or cached. This needs no GPU."""
        thread_shape = cls.get_thread_shape(model, allows_skipping)
        kernel_shape = cls.get_kernel_shape(model, allows_skipping)
        linker = _create_linker(cls, model.step, kernel_shape, thread_shape)
        return load_ptx(linker, _get_threads_per_block(thread_shape), cls.is_bit_identical)

    @classmethod
    def compile_kernel(cls, model: Model, allows_skipping: bool) -> Kernel:
        """Load the kernel for `model` on the GPU, and return a launcher for one student block."""
        thread_shape = cls.get_thread_shape(model, allows_skipping)
        ptx = cls.compile_ptx(model, allows_skipping)
        gpu_kernel = _load_gpu_kernel(ptx, _get_threads_per_block(thread_shape))
        return _KernelLauncher(gpu_kernel, thread_shape.thread_group_size)

    def fetch_arrays(self) -> None:
        """Download the kernel's arrays, so that the host may read or modify them."""
        assert isinstance(self.kernel, _KernelLauncher)
        self.kernel.fetch_arrays()

    @classmethod
    def verify_kernel(cls, model: Model, allows_skipping: bool) -> None:
        """Run the self-test for `model`, unless it has passed on this GPU and driver before.

        Raises:
            PsimError: If the GPU's results differ from those of `cpu_engine`.
        """
        gpu = cuda_driver.find_gpu()

        def check_against_cpu() -> None:
            if mismatch := _find_cpu_mismatch(cls, model, allows_skipping):
                raise PsimError(
                    f"GPU self-test failed on the {gpu.name} for {mismatch}; "
                    "use --device cpu, or another GPU or driver"
                )

        ptx = cls.compile_ptx(model, allows_skipping)
        run_once((ptx, gpu.name, gpu.driver_version), check_against_cpu)


AnyGpuEngine = GpuEngine[EngineArguments, StudentState]


@lru_cache(64)
def _create_linker(
    engine: type[AnyGpuEngine],
    step: StepGraph,
    kernel_shape: KernelShape,
    thread_shape: KernelShape,
) -> KernelLinker:
    """Return the linker of `thread_entry.run_thread` with the constants of `engine` and `step`.

    `kernel_shape` describes the records in device memory, and `thread_shape` a thread's own record.
    """
    constants = {
        MEMORY_SHAPE: kernel_shape,
        "transfer": thread_entry.StudentTransfer(),  # a default, which the engine may override
        **build_all_constants(engine, step, thread_shape),
    }
    program = KernelProgram(
        thread_entry.run_thread, engine.arguments_type, constants, THREAD_SHAPE_NAMES
    )
    return KernelLinker(program, f"{engine.title} on a GPU", low_precision=True, is_gpu_thread=True)


def _get_threads_per_block(thread_shape: KernelShape) -> int:
    """Return the size of a thread block. A group larger than a warp must be a whole block."""
    if thread_shape.thread_group_size > WARP_SIZE:
        return thread_shape.thread_group_size
    return _DEFAULT_THREADS_PER_BLOCK


@cache
def _load_gpu_kernel(ptx: bytes, threads_per_block: int) -> cuda_driver.GPUKernel:
    """Load `ptx` into the CUDA driver, once per process."""
    return cuda_driver.GPUKernel.load(ptx, threads_per_block)


class _KernelLauncher(Kernel):
    """The `Kernel` of one student block on a GPU, which owns the device copies of its arrays."""

    def __init__(self, gpu_kernel: cuda_driver.GPUKernel, thread_group_size: int) -> None:
        self._gpu_kernel = gpu_kernel
        self._thread_group_size = thread_group_size
        self._buffers: cuda_driver.DeviceBuffers | None = None  # None while the host is current

    def run(self, args: KernelArguments, /) -> None:
        """Launch a thread group for each student, after uploading the arrays if necessary."""
        assert isinstance(args, EngineArguments)
        if self._buffers is None:
            # Before the first step, the recorded arrays are zero too, and need not be uploaded.
            zero_filled = _SCRATCH_ARRAY_NAMES + (() if args.start else RECORDED_ARRAY_NAMES)
            self._buffers = cuda_driver.DeviceBuffers(args, zero_filled=zero_filled)
        self._buffers.launch_kernel(self._gpu_kernel, args.student_count * self._thread_group_size)

    def fetch_arrays(self) -> None:
        """Download the arrays and release their device copies. The next launch uploads again."""
        if self._buffers is not None:
            self._buffers.download_arrays()
            self._buffers = None


def _find_cpu_mismatch(
    engine: type[AnyGpuEngine], model: Model, allows_skipping: bool
) -> str | None:
    """Train a few students of `model` with `engine` and with its CPU engine, and compare them.

    Returns:
        A description of the first order parameter that differs by more than the tolerance, or None
        if the self-test passes.
    """
    # A user's function may call libm, and a CPU without FMA rounds twice where a GPU rounds once.
    is_exact = (
        engine.is_bit_identical and not model.step.user_definitions and has_cpu_feature("fma")
    )
    step_count = _EXACT_SELF_TEST_STEPS if is_exact else _INEXACT_SELF_TEST_STEPS
    spec = BlockSpec(
        models=[model],
        model_indices=np.zeros(_SELF_TEST_STUDENT_COUNT, np.intp),
        student_indices=np.arange(_SELF_TEST_STUDENT_COUNT),
        record_steps=np.array([1, step_count]),
        seed=0,
        group_size=_SELF_TEST_STUDENT_COUNT,
        allows_skipping=allows_skipping,
    )
    expected, names = _simulate_order_parameters(engine.cpu_engine(spec))
    actual, _ = _simulate_order_parameters(engine(spec))
    if is_exact:
        tolerances, max_mismatches = np.zeros((len(expected), 1)), 0
    else:
        tolerances = _SELF_TEST_TOLERANCE * np.fmax.reduce(np.abs(expected), axis=1, keepdims=True)
        max_mismatches = _INEXACT_SELF_TEST_MAX_MISMATCHES
    differs = ~np.isclose(expected, actual, rtol=0, atol=tolerances, equal_nan=True)
    if differs.any(axis=1).sum() <= max_mismatches:
        return None
    student, column = np.argwhere(differs)[0]
    difference = abs(actual[student, column] - expected[student, column])
    return (
        f"{names[column]}: difference {difference:.2g} from the CPU "
        f"exceeds tolerance {tolerances[student, 0]:.2g}"
    )


def _simulate_order_parameters(engine: AnyEngine) -> tuple[Array, list[str]]:
    """Run `engine` to its last recorded step.

    Returns:
        All recorded order parameters, flattened to [student, column], and the name of each column.
    """
    while not engine.is_finished:
        engine.advance_students(int(engine.block_spec.record_steps[-1]))
    tables, names = [], []
    for name, values in engine.get_order_parameters()._asdict().items():
        tables.append(values.reshape(len(values), -1))
        names += [name] * tables[-1].shape[1]
    return np.hstack(tables), names
