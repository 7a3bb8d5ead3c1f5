"""Access to an NVIDIA GPU through the CUDA driver API: discovery, memory and kernel launches."""

import ctypes
import math
import os
import weakref
from collections.abc import Collection
from functools import cache
from types import ModuleType
from typing import NamedTuple, SupportsInt

import numpy as np
from numpy.typing import NDArray

from ..errors import BadInput, PsimError
from .machine import is_jit_disabled
from .records import KernelArguments, iter_argument_arrays

GPU_ENTRY_SYMBOL = "psim_threads"
# Volta is the first architecture whose threads may diverge and reconverge within a warp.
MIN_COMPUTE_CAPABILITY = (7, 0)
_MAX_DEVICE_NAME_BYTES = 256
_MIN_DRIVER_VERSION = 12000  # CUDA 12.0, which came with driver 525
_USE_CPU_HINT = "or use --device cpu"
_OLD_DRIVER_MESSAGE = (
    f"NVIDIA's driver here is too old; psim needs version 525 or later, {_USE_CPU_HINT}"
)
_DRIVER_LIBRARY = "libcuda.so.1"
_FORK_MESSAGE = (
    "CUDA cannot be used in a process that was forked after its parent initialized CUDA; start "
    'worker processes with the spawn method, as in multiprocessing.get_context("spawn")'
)
# The cause and the remedy of each error that cuInit is known to return.
_INIT_ERROR_MESSAGES = {
    "CUDA_ERROR_NO_DEVICE": (
        "NVIDIA's driver finds no GPU; check CUDA_VISIBLE_DEVICES, request a GPU from the scheduler"
    ),
    "CUDA_ERROR_INVALID_DEVICE": (
        "NVIDIA's driver rejects the selected GPU; check CUDA_VISIBLE_DEVICES for invalid or "
        "repeated entries"
    ),
    "CUDA_ERROR_STUB_LIBRARY": (
        f"the loaded {_DRIVER_LIBRARY} is the CUDA toolkit's stub library, not the driver; remove "
        "the stubs directory from LD_LIBRARY_PATH"
    ),
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": (
        f"the versions of {_DRIVER_LIBRARY} and NVIDIA's kernel module differ; remove other copies "
        "of the library from LD_LIBRARY_PATH or the container, reboot after a driver update"
    ),
    "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": (
        f"the loaded {_DRIVER_LIBRARY} is a forward compatibility library that this GPU does not "
        "support; remove the compat directory from LD_LIBRARY_PATH or the container"
    ),
    "CUDA_ERROR_SYSTEM_NOT_READY": (
        "the system is not ready for CUDA; ask the administrator to check the driver's daemons, "
        "such as nvidia-fabricmanager"
    ),
    # Another library, such as PyTorch, may have initialized CUDA before the fork.
    "CUDA_ERROR_NOT_INITIALIZED": (
        f"NVIDIA's driver cannot be initialized. {_FORK_MESSAGE}. Otherwise check nvidia-smi"
    ),
}
_OTHER_INIT_ERROR_MESSAGE = "NVIDIA's driver cannot be initialized; check nvidia-smi"


class GPUDevice(NamedTuple):
    """The properties and the primary context of the first visible GPU."""

    name: str
    driver_version: int
    max_resident_threads: int  # The number of threads that the GPU can hold concurrently.
    context: SupportsInt
    has_memory_pools: bool  # cuMemAllocAsync requires them. Some virtual GPUs have none.
    process_id: int  # The only process in which `context` is valid.


def check_gpu_dependencies() -> None:
    """Raise BadInput if the libraries of psim's `gpu` extra are not installed."""
    try:
        from cuda import bindings, pathfinder  # noqa: F401

        pathfinder.find_bitcode_lib("device")
    except (ImportError, RuntimeError):
        raise BadInput(
            "--device gpu needs psim's extra gpu; in psim's source directory, run "
            "pip install '.[gpu]' or scripts/environment gpu"
        ) from None


@cache
def load_driver() -> ModuleType:
    """Return the CUDA driver bindings. Raise BadInput if they or the driver are missing."""
    check_gpu_dependencies()
    try:
        ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        raise BadInput(
            f"--device gpu needs NVIDIA's driver, and this machine has none; use a machine "
            f"with a GPU, {_USE_CPU_HINT}"
        ) from None
    from cuda.bindings import driver

    return driver


def _call_driver(name: str, *arguments: object) -> SupportsInt:
    """Call the driver function `name` and return its first result, or 0 if it has none.

    Raises:
        PsimError: If the driver returns an error status.
    """
    status, *results = getattr(load_driver(), name)(*arguments)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise PsimError("the GPU is out of memory; stop other processes that use it and run again")
    if status:
        raise PsimError(f"the GPU has failed: {name} returned {status.name}")
    return results[0] if results else 0


def _check_init_status(code: int) -> None:
    """Raise BadInput with the cause and the remedy if the CUresult `code` is an error."""
    if code:
        name = load_driver().CUresult(code).name
        message = _INIT_ERROR_MESSAGES.get(name, _OTHER_INIT_ERROR_MESSAGE)
        raise BadInput(f"{message}, {_USE_CPU_HINT} ({name}, code {int(code)})")


def _initialize_driver() -> int:
    """Initialize the driver and return its CUDA version, or raise BadInput with the cause."""
    try:
        status, version = load_driver().cuDriverGetVersion()
    except RuntimeError:
        # The bindings resolve no function in a stub library or an old driver. cuInit tells which.
        _check_init_status(ctypes.CDLL(_DRIVER_LIBRARY).cuInit(0))
        raise BadInput(_OLD_DRIVER_MESSAGE) from None
    _check_init_status(status)
    if version < _MIN_DRIVER_VERSION:
        raise BadInput(_OLD_DRIVER_MESSAGE)
    _check_init_status(load_driver().cuInit(0)[0])
    return int(version)


@cache
def find_gpu() -> GPUDevice:
    """Return the first visible GPU, or raise BadInput with the reason why it is unusable."""
    if is_jit_disabled():
        raise BadInput(f"a GPU requires compiled code; unset NUMBA_DISABLE_JIT, {_USE_CPU_HINT}")
    cuda, version = load_driver(), _initialize_driver()
    device = _call_driver("cuDeviceGet", 0)
    name = cuda.cuDeviceGetName(_MAX_DEVICE_NAME_BYTES, device)[1].partition(b"\0")[0].decode()

    def get_attribute(key: str) -> int:
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{key}")
        return int(_call_driver("cuDeviceGetAttribute", attribute, device))

    major = get_attribute("COMPUTE_CAPABILITY_MAJOR")
    minor = get_attribute("COMPUTE_CAPABILITY_MINOR")
    if (major, minor) < MIN_COMPUTE_CAPABILITY:
        raise BadInput(
            f"the {name} is too old; psim needs compute capability 7.0, got {major}.{minor}; "
            f"select another GPU, {_USE_CPU_HINT}"
        )
    status, context = cuda.cuDevicePrimaryCtxRetain(device)
    if status:
        raise BadInput(
            f"the {name} is out of memory or in exclusive use ({status.name}); "
            f"stop the processes that use it, {_USE_CPU_HINT}"
        )
    thread_count = get_attribute("MULTIPROCESSOR_COUNT") * get_attribute(
        "MAX_THREADS_PER_MULTIPROCESSOR"
    )
    has_memory_pools = bool(get_attribute("MEMORY_POOLS_SUPPORTED"))
    return GPUDevice(name, version, thread_count, context, has_memory_pools, os.getpid())


def _activate_context() -> None:
    """Make the GPU's context current in the calling thread. Raise BadInput after a fork."""
    gpu = find_gpu()
    if gpu.process_id != os.getpid():
        raise BadInput(f"{_FORK_MESSAGE}, {_USE_CPU_HINT}")
    _call_driver("cuCtxSetCurrent", gpu.context)


def get_free_bytes() -> int:
    """Return the amount of free GPU memory in bytes."""
    _activate_context()
    return int(_call_driver("cuMemGetInfo"))


class GPUKernel(NamedTuple):
    """A kernel that is loaded on the GPU."""

    function: SupportsInt
    block_size: int  # The number of threads per block.

    @classmethod
    def load(cls, ptx: bytes, block_size: int) -> "GPUKernel":
        """Assemble and load `ptx`. The driver caches the assembled code itself."""
        _activate_context()
        module = _call_driver("cuModuleLoadData", ptx + b"\0")
        return cls(
            _call_driver("cuModuleGetFunction", module, GPU_ENTRY_SYMBOL.encode()), block_size
        )


class DeviceBuffers:
    """GPU copies of the arrays among a kernel's arguments.

    Each instance has a separate CUDA stream, so that several can run kernels concurrently.
    """

    def __init__(self, arguments: KernelArguments, zero_filled: Collection[str]) -> None:
        """Upload the arrays of `arguments`. Those named in `zero_filled` are zeroed, not copied."""
        _activate_context()
        cuda, self.arguments = load_driver(), arguments
        self._stream = _call_driver("cuStreamCreate", cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        # Waiting for a blocking event frees the CPU core. Waiting for the stream would spin.
        self._event = _call_driver("cuEventCreate", cuda.CUevent_flags.CU_EVENT_BLOCKING_SYNC)
        self._addresses: dict[str, int] = {}
        finalizer = weakref.finalize(
            self, _release_resources, cuda, find_gpu(), self._stream, self._event, self._addresses
        )
        finalizer.atexit = False  # A kernel that never terminates would block the exit.
        for slot, array in iter_argument_arrays(arguments):
            if array.size:
                self._addresses[slot.name] = self._upload_array(array, slot.name in zero_filled)

    def _upload_array(self, array: NDArray[np.generic], is_zero_filled: bool) -> int:
        """Allocate GPU memory for `array`, enqueue its initialization and return its address."""
        if find_gpu().has_memory_pools:
            address = int(_call_driver("cuMemAllocAsync", array.nbytes, self._stream))
        else:
            address = int(_call_driver("cuMemAlloc", array.nbytes))
        if is_zero_filled:
            _call_driver("cuMemsetD8Async", address, 0, array.nbytes, self._stream)
        else:
            _call_driver(
                "cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self._stream
            )
        return address

    def launch_kernel(self, kernel: GPUKernel, thread_count: int) -> None:
        """Run `kernel` on at least `thread_count` threads and wait until it finishes.

        It receives the current scalar arguments and the GPU addresses of the arrays.
        """
        _activate_context()
        words = vars(self.arguments)["_words"].copy()
        for slot, _ in iter_argument_arrays(self.arguments):
            words[slot.word_offset] = self._addresses.get(slot.name, 0)
        parameters = np.array([words.ctypes.data], np.uintp)
        grid = math.ceil(thread_count / kernel.block_size), 1, 1
        block = kernel.block_size, 1, 1
        dynamic_shared_bytes, extra_options = 0, 0
        _call_driver(
            "cuLaunchKernel",
            kernel.function,
            *grid,
            *block,
            dynamic_shared_bytes,
            self._stream,
            parameters.ctypes.data,
            extra_options,
        )
        self._synchronize_stream()

    def download_arrays(self) -> None:
        """Copy the arrays that a checkpoint stores from the GPU back into the host arrays."""
        _activate_context()
        for slot, array in iter_argument_arrays(self.arguments):
            if slot.is_saved and array.size:
                address = self._addresses[slot.name]
                _call_driver(
                    "cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self._stream
                )
        self._synchronize_stream()

    def _synchronize_stream(self) -> None:
        _call_driver("cuEventRecord", self._event, self._stream)
        _call_driver("cuEventSynchronize", self._event)


def _release_resources(
    cuda: ModuleType,
    gpu: GPUDevice,
    stream: SupportsInt,
    event: SupportsInt,
    addresses: dict[str, int],
) -> None:
    """Free the memory, event and stream of a `DeviceBuffers`.

    Errors are ignored, since a failed GPU rejects every call.
    """
    if gpu.process_id != os.getpid():  # A forked child inherits finalizers but not resources.
        return
    cuda.cuCtxSetCurrent(gpu.context)
    if gpu.has_memory_pools:
        for address in addresses.values():
            cuda.cuMemFreeAsync(address, stream)
    else:
        # cuMemFree is not stream-ordered, and copies are still pending after a failed upload.
        cuda.cuEventRecord(event, stream)
        cuda.cuEventSynchronize(event)
        for address in addresses.values():
            cuda.cuMemFree(address)
    cuda.cuEventDestroy(event)
    cuda.cuStreamDestroy(stream)
