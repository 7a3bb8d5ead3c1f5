"""An emulator of NVIDIA's CUDA driver, which runs psim's GPU kernels on the CPU.

psim lowers a thread's code to LLVM IR as it does for a GPU. The emulator compiles that IR for the
CPU, and threads.c implements the intrinsics for thread indices, shuffles and barriers. Device
memory is separate from the host's arrays and initially NaN, so that a missing copy is detected.
"""

import ctypes
import itertools
import os
import re
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
from cuda.bindings import driver as bindings

from perceptron_sim.engines.gpu import engine
from perceptron_sim.jit import cache as kernel_cache
from perceptron_sim.jit import cuda_driver
from perceptron_sim.jit.kernel import load_object_code
from perceptron_sim.jit.lane_copies import IS_CONSTANT_PLACEHOLDER
from perceptron_sim.jit.machine import create_target_machine
from perceptron_sim.jit.optimizer import hide_symbols, optimize_generic_module
from perceptron_sim.jit.ptx import link_thread_kernel

GPU_NAME = "emulated GPU"
ENTRY_SYMBOL = "psim_thread"
Status = bindings.CUresult
OK = Status.CUDA_SUCCESS

_launch_lock = threading.Lock()  # threads.c keeps the state of a launch in static variables


@cache
def load_thread_library():
    """Compile threads.c, and load it with global symbols so that kernels can link to it."""
    with tempfile.TemporaryDirectory() as build_directory:
        source_path = Path(__file__).with_name("threads.c")
        library_path = f"{build_directory}/threads.so"
        # _FORTIFY_SOURCE would abort at a longjmp between the stacks of two coroutines.
        flags = "-O2", "-U_FORTIFY_SOURCE", "-shared", "-fPIC"
        subprocess.run(["gcc", *flags, source_path, "-o", library_path], check=True)
        return ctypes.CDLL(library_path, ctypes.RTLD_GLOBAL)


def load_cpu_object_code(linker, block_size, bit_exact):
    """Replace `jit.ptx.load_ptx`: return the kernel as CPU object code instead of PTX.

    The code is in hexadecimal, because the driver receives it as a null-terminated string.
    """

    def compile_object_code():
        ir = str(link_thread_kernel(linker)).replace(linker.entry.symbol, ENTRY_SYMBOL)
        ir = ir.replace(" addrspace(3)", "")  # shared memory becomes ordinary global variables
        # Each NVVM intrinsic becomes a call to the corresponding function of threads.c.
        ir = re.sub(r"@llvm\.nvvm\.([\w.]+)", lambda match: "@" + match[1].replace(".", "_"), ir)
        # The inline PTX of prevent_hoisting becomes an empty assembly statement.
        ir = ir.replace('"mov.b64 $0, $1;", "=l,l"', '"", "=r,0"')
        ir = ir.replace(IS_CONSTANT_PLACEHOLDER, "llvm.is.constant")
        machine, module = create_target_machine(), llvm.parse_assembly(ir)
        hide_symbols(module, [ENTRY_SYMBOL])
        return machine.emit_object(optimize_generic_module(module, machine)).hex().encode()

    path = kernel_cache.get_entry_path((GPU_NAME, linker.cache_key), ".hex")
    return kernel_cache.load_or_create(path, compile_object_code)


class EmulatedDriver:
    """The functions of cuda.bindings.driver that psim calls, with the enums of the real bindings.

    Work runs immediately, but counts as pending until an event on its stream is synchronized.

    Args:
        driver_version: The result of cuDriverGetVersion.
        init_status: The CUresult that cuInit returns.
        major_capability: The major number of the compute capability.
        memory_bytes: The size of the device memory in bytes.
        has_memory_pools: Whether cuMemAllocAsync and cuMemFreeAsync are supported.

    Attributes:
        calls: The names of the functions that have been called, in order.
        allocations: The current allocations, as arrays by address.
        peak_allocated_bytes: The peak number of allocated bytes.
        unsafe_frees: The addresses passed to cuMemFree while their stream had pending work.
        launches_until_fault: How many more kernel launches succeed, or None for no limit.
    """

    CUresult, CUdevice_attribute = Status, bindings.CUdevice_attribute
    CUstream_flags, CUevent_flags = bindings.CUstream_flags, bindings.CUevent_flags

    def __init__(
        self,
        driver_version=13000,
        init_status=OK,
        major_capability=9,
        memory_bytes=10**9,
        has_memory_pools=True,
    ):
        self.driver_version, self.init_status = driver_version, Status(init_status)
        self.major_capability = major_capability
        self.memory_bytes, self.has_memory_pools = memory_bytes, has_memory_pools
        self.allocations, self.peak_allocated_bytes = {}, 0
        self.calls, self.unsafe_frees = [], []
        self.launches_until_fault = None
        self._has_fault = False
        self._process_id = None  # of the process that called cuInit
        self._handles = itertools.count(1)
        self._pending_streams, self._stream_by_address, self._stream_by_event = set(), {}, {}

    def __getattribute__(self, name):
        """Record each driver call, and fail it before cuInit or after a fork, as CUDA does."""
        attribute = super().__getattribute__(name)
        if not name.startswith("cu"):
            return attribute
        self.calls.append(name)
        is_first_init = name == "cuInit" and self._process_id is None
        if name == "cuDriverGetVersion" or is_first_init or self._process_id == os.getpid():
            return attribute
        return lambda *_: (Status.CUDA_ERROR_NOT_INITIALIZED, None)

    def cuDriverGetVersion(self):
        if self.init_status == Status.CUDA_ERROR_STUB_LIBRARY:  # a stub fails every call
            return self.init_status, None
        return OK, self.driver_version

    def cuInit(self, flags):
        if self.init_status == OK:
            self._process_id = os.getpid()
        return (self.init_status,)

    def cuDeviceGetName(self, size, device):
        return OK, GPU_NAME.encode().ljust(size, b"\0")

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, {
            "COMPUTE_CAPABILITY_MAJOR": self.major_capability,
            "COMPUTE_CAPABILITY_MINOR": 0,
            "MULTIPROCESSOR_COUNT": 8,
            "MAX_THREADS_PER_MULTIPROCESSOR": 8,
            "MEMORY_POOLS_SUPPORTED": int(self.has_memory_pools),
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _count_allocated_bytes(self):
        # The values are copied first, because another thread may allocate concurrently.
        return sum(array.nbytes for array in [*self.allocations.values()])

    def cuMemGetInfo(self):
        return OK, self.memory_bytes - self._count_allocated_bytes(), self.memory_bytes

    def cuMemAlloc(self, size):
        if self._count_allocated_bytes() + size > self.memory_bytes:
            return Status.CUDA_ERROR_OUT_OF_MEMORY, 0
        array = np.full(size, 255, np.uint8)  # NaN in both float32 and float64
        self.allocations[array.ctypes.data] = array
        self.peak_allocated_bytes = max(self.peak_allocated_bytes, self._count_allocated_bytes())
        return OK, array.ctypes.data

    def cuMemAllocAsync(self, size, stream):
        if not self.has_memory_pools:
            return Status.CUDA_ERROR_NOT_SUPPORTED, None
        return EmulatedDriver.cuMemAlloc(self, size)

    def cuMemFree(self, address):
        """NVIDIA documents only that this function may synchronize, so this one does not."""
        if self._stream_by_address.pop(address, None) in self._pending_streams:
            self.unsafe_frees.append(address)
        del self.allocations[address]
        return (OK,)

    def cuMemFreeAsync(self, address, stream):
        if not self.has_memory_pools:
            return (Status.CUDA_ERROR_NOT_SUPPORTED,)
        del self.allocations[address]
        return (OK,)

    def _record_access(self, address, stream):
        self._stream_by_address[address] = stream
        self._pending_streams.add(stream)
        return self._get_status()

    def cuMemsetD8Async(self, address, value, size, stream):
        ctypes.memset(address, value, size)
        return self._record_access(address, stream)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        ctypes.memmove(target, source, size)
        return self._record_access(target, stream)

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        ctypes.memmove(target, source, size)
        return self._record_access(source, stream)

    def cuEventRecord(self, event, stream):
        self._stream_by_event[event] = stream
        return self._get_status()

    def cuEventSynchronize(self, event):
        self._pending_streams.discard(self._stream_by_event.pop(event, None))
        return self._get_status()

    def cuModuleLoadData(self, image):
        load_thread_library()
        code = bytes.fromhex(image.rstrip(b"\0").decode())
        return OK, load_object_code([code], ENTRY_SYMBOL)

    def cuModuleGetFunction(self, entry_address, name):
        return OK, SimpleNamespace(address=entry_address)

    def cuLaunchKernel(self, function, block_count, _grid_y, _grid_z, block_size, *launch_options):
        """Run the kernel to completion. A fault is reported by later calls, as on a GPU."""
        _block_y, _block_z, _shared_bytes, stream, parameters_address, _extra = launch_options
        arguments = ctypes.c_void_p.from_address(parameters_address)
        self._pending_streams.add(stream)
        if self.launches_until_fault is not None:
            self.launches_until_fault -= 1
            self._has_fault = self.launches_until_fault < 0
        entry = ctypes.c_void_p(function.address)
        with _launch_lock:
            library = load_thread_library()
            is_deadlocked = library.launch_kernel(entry, arguments, block_count, block_size)
        assert not is_deadlocked, "deadlock: not all threads reached a shuffle or a barrier"
        return (OK,)

    def _get_status(self, *_):
        return (Status.CUDA_ERROR_ILLEGAL_ADDRESS if self._has_fault else OK,)

    def _create_handle(self, *_):
        return *self._get_status(), next(self._handles)

    cuCtxSetCurrent = cuEventDestroy = cuStreamDestroy = _get_status
    cuDeviceGet = cuDevicePrimaryCtxRetain = cuStreamCreate = cuEventCreate = _create_handle


def install_driver(monkeypatch, **driver_options):
    """Make psim use a new `EmulatedDriver(**driver_options)` through `monkeypatch`. Return it."""
    driver = EmulatedDriver(**driver_options)
    monkeypatch.setattr(cuda_driver, "load_driver", lambda: driver)
    # A new cache discards any GPU that an earlier test found.
    uncached_find_gpu = getattr(cuda_driver.find_gpu, "__wrapped__", cuda_driver.find_gpu)
    monkeypatch.setattr(cuda_driver, "find_gpu", cache(uncached_find_gpu))
    monkeypatch.setattr(engine, "load_ptx", load_cpu_object_code)
    return driver
