"""psim's use of the CUDA driver: memory allocation, initialization errors and forked processes."""

import gc
import multiprocessing
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import emulated_gpu
import numpy as np
import pytest
from helpers import assert_same_run, full, simulate, start_command, wait_for_exit

from perceptron_sim import BadInput, PsimError
from perceptron_sim.execution import theory_table
from perceptron_sim.jit import cuda_driver

OPTIONS = {"rule": "optimal", "lam": 0.15, "inputs": "gaussian", "n": 50, "alphas": [1, 2]}
COMMAND_LINE = "output-noise --inputs gaussian --n 50 --alphas 1 --device gpu --quiet -o a.h5"
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def run_in_forked_child(function):
    """Return what `function` returns in a forked process, or the PsimError that it raises."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def send_result():
        try:
            sender.send(function())
        except PsimError as error:
            sender.send(error)

    child = context.Process(target=send_result)
    child.start()
    sender.close()
    try:
        assert receiver.poll(120), "timed out"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


@pytest.fixture
def create_buffers(monkeypatch):
    """A factory of `DeviceBuffers` for arrays of `sizes` bytes, which compiles no kernel."""

    def upload_arrays(*sizes):
        arrays = [
            (SimpleNamespace(name=f"array{index}"), np.ones(size, np.uint8))
            for index, size in enumerate(sizes)
        ]
        monkeypatch.setattr(cuda_driver, "iter_argument_arrays", lambda _: arrays)
        return cuda_driver.DeviceBuffers(None, zero_filled=["array0"])

    return upload_arrays


@pytest.mark.parametrize(
    ("has_memory_pools", "expected_calls"),
    [(True, {"cuMemAllocAsync", "cuMemFreeAsync"}), (False, {"cuMemAlloc", "cuMemFree"})],
)
def test_allocator_follows_memory_pool_support(monkeypatch, has_memory_pools, expected_calls):
    driver = emulated_gpu.install_driver(
        monkeypatch, has_memory_pools=has_memory_pools, memory_bytes=500_000
    )
    actual = simulate(**OPTIONS, students=3000, device="gpu")  # in several blocks of students
    assert_same_run(actual, simulate(**OPTIONS, students=3000))
    gc.collect()
    allocator_calls = {name for name in driver.calls if name.startswith(("cuMemA", "cuMemF"))}
    assert allocator_calls == expected_calls
    assert not driver.allocations and not driver.unsafe_frees


@pytest.mark.parametrize("has_memory_pools", [True, False])
def test_failed_upload_frees_memory_after_pending_copies(
    monkeypatch, create_buffers, has_memory_pools
):
    driver = emulated_gpu.install_driver(
        monkeypatch, has_memory_pools=has_memory_pools, memory_bytes=250
    )
    with pytest.raises(PsimError, match="out of memory"):
        create_buffers(100, 100, 100)
    gc.collect()
    assert driver.peak_allocated_bytes == 200 and not driver.allocations and not driver.unsafe_frees
    # With memory pools the free is stream-ordered, so the host need not wait.
    assert ("cuEventSynchronize" in driver.calls) != has_memory_pools


@pytest.mark.parametrize(
    ("code", "name", "cause", "remedy"),
    [
        (100, "NO_DEVICE", "finds no GPU", "CUDA_VISIBLE_DEVICES"),
        (101, "INVALID_DEVICE", "rejects the selected GPU", "CUDA_VISIBLE_DEVICES"),
        (34, "STUB_LIBRARY", "stub library", "stubs directory from LD_LIBRARY_PATH"),
        (802, "SYSTEM_NOT_READY", "not ready", "nvidia-fabricmanager"),
        (803, "SYSTEM_DRIVER_MISMATCH", "kernel module differ", "reboot"),
        (804, "COMPAT_NOT_SUPPORTED_ON_DEVICE", "forward compatibility", "compat directory"),
        (3, "NOT_INITIALIZED", "forked", "spawn"),
        (304, "OPERATING_SYSTEM", "cannot be initialized", "nvidia-smi"),
        (999, "UNKNOWN", "cannot be initialized", "nvidia-smi"),
    ],
)
def test_init_error_names_its_cause_and_remedy(psim, monkeypatch, code, name, cause, remedy):
    emulated_gpu.install_driver(monkeypatch, init_status=code)
    stderr = psim(COMMAND_LINE, code=2).stderr
    assert f"CUDA_ERROR_{name}, code {code}" in stderr and cause in stderr and remedy in stderr
    assert ("finds no" in stderr) == (name == "NO_DEVICE")
    assert stderr.count("\n") == 1 and not list(Path().iterdir())


@full
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("int cuInit() { return 34; } int cuGetProcAddress_v2() { return 34; }", "stub library"),
        ("int cuInit() { return 0; }", "too old"),
    ],
    ids=["stub", "old driver"],
)
def test_stub_and_outdated_driver_libraries_are_diagnosed_with_the_real_bindings(source, expected):
    Path("driver.c").write_text(source)
    subprocess.run(["gcc", "-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1"], check=True)
    process = start_command(COMMAND_LINE, env={"LD_LIBRARY_PATH": str(Path.cwd())})
    assert expected in wait_for_exit(process, code=2)


@pytest.mark.parametrize("initializer", ["psim", "another library"])
def test_gpu_use_after_fork_advises_spawn(monkeypatch, initializer):
    driver = emulated_gpu.install_driver(monkeypatch)
    if initializer == "psim":
        simulate(**OPTIONS, students=4, device="gpu")
    else:
        driver.cuInit(0)
    error = run_in_forked_child(lambda: simulate(**OPTIONS, device="gpu", output="a.h5"))
    assert isinstance(error, BadInput) and 'get_context("spawn")' in str(error)
    assert not list(Path().iterdir())
    expected = simulate(**OPTIONS, students=4)
    assert_same_run(run_in_forked_child(lambda: simulate(**OPTIONS, students=4)), expected)
    assert_same_run(simulate(**OPTIONS, students=4, device="gpu"), expected)


def test_child_forked_before_initialization_can_use_the_gpu(monkeypatch):
    emulated_gpu.install_driver(monkeypatch)
    actual = run_in_forked_child(lambda: simulate(**OPTIONS, students=4, device="gpu"))
    assert_same_run(actual, simulate(**OPTIONS, students=4))


@pytest.mark.parametrize("has_memory_pools", [True, False])
def test_finalizer_in_forked_child_makes_no_driver_call(
    monkeypatch, create_buffers, has_memory_pools
):
    driver = emulated_gpu.install_driver(monkeypatch, has_memory_pools=has_memory_pools)
    live_buffers = [create_buffers(100)]

    def finalize_buffers():
        driver.calls.clear()
        live_buffers.clear()
        return driver.calls

    assert run_in_forked_child(finalize_buffers) == []
    assert driver.allocations and "cuStreamDestroy" in finalize_buffers() and not driver.allocations


@full
def test_theory_is_solved_in_forked_processes_after_gpu_use(monkeypatch):
    emulated_gpu.install_driver(monkeypatch)
    options = OPTIONS | {"lam": None, "sweep": {"lam": np.linspace(0.1, 0.3, 12).tolist()}}
    options |= {"students": 2, "no_theory": False}
    expected = simulate(**options, threads=1)
    parent, solve_point = multiprocessing.current_process(), theory_table._solve_point

    def solve_and_record_fork(*arguments):
        solution = solve_point(*arguments)
        if multiprocessing.current_process() is parent:
            time.sleep(0.2)  # so that psim estimates that forking is worthwhile
        else:
            Path("solved-in-child").touch()
        return solution

    monkeypatch.setattr(theory_table, "_solve_point", solve_and_record_fork)
    assert_same_run(simulate(**options, device="gpu", threads=2), expected)
    assert Path("solved-in-child").exists()
