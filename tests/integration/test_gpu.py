"""The GPU engines: compilation, agreement with the CPU, checkpoints and unsupported configurations.

A test with the fixture `gpu_backend` runs twice: on tests/emulated_gpu, which executes the GPU
kernels on the CPU, and on a real GPU if there is one.
"""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import emulated_gpu
import numpy as np
import pytest
from cases import CASES, ENGINES, STORED_EXAMPLE_CASES
from cuda.pathfinder import find_nvidia_binary_utility
from helpers import (
    EXAMPLE_RULES,
    MAX_STANDARD_ERRORS,
    ROOT,
    assert_same_run,
    build_options,
    full,
    resolve_options,
    simulate,
    start_command,
    wait_for_exit,
    wait_until,
)
from reference_comparison import build_small_n_options, compute_reference_z_score, is_case_selected

from perceptron_sim import BadInput, PsimError, load
from perceptron_sim.engines.gpu import engine as gpu_engine
from perceptron_sim.engines.selection import select_engine
from perceptron_sim.jit import cuda_driver

OPTIMAL = {"rule": "optimal", "lam": 0.15}
CHAIN, GAUSSIAN = ENGINES["chain"], ENGINES["gaussian"]
COMMAND_LINE = (
    "output-noise --lam 0.15 --inputs gaussian --n 50 --alphas 1,20 --students 40 --seed 1"
)
FLOAT32_TOLERANCE = 2e-5  # the rounding of float32 inputs and vectors over a few hundred steps


def get_gpu_unavailable_reason():
    """Return the error message of `find_gpu`, or "" if this machine has a usable GPU."""
    try:
        cuda_driver.find_gpu()
    except BadInput as error:
        return str(error)
    return ""


requires_gpu = pytest.mark.skipif(bool(get_gpu_unavailable_reason()), reason="needs an NVIDIA GPU")


@pytest.fixture(params=["emulated", pytest.param("real", marks=requires_gpu)])
def gpu_backend(request, monkeypatch):
    """Either "emulated", with the emulator installed, or "real"."""
    if request.param == "emulated":
        emulated_gpu.install_driver(monkeypatch)
    return request.param


def simulate_on_gpu_and_cpu(**options):
    return simulate(**options, device="gpu"), simulate(**options, device="cpu")


def assert_order_parameters_close(actual, expected):
    """Assert that all per-student variables except the errors agree within FLOAT32_TOLERANCE."""
    for name, variable in expected.data_vars.items():
        if "student" in variable.dims and not name.startswith("eps"):
            tolerance = FLOAT32_TOLERANCE * float(abs(variable).max())
            np.testing.assert_allclose(
                actual[name], variable, rtol=0, atol=tolerance, equal_nan=False, err_msg=name
            )


def assert_gpu_matches_cpu(options):
    """Assert that the devices agree: exactly on the overlap engine, and else up to rounding."""
    gpu_result, cpu_result = simulate_on_gpu_and_cpu(**{"students": 5} | options)
    # A user-defined function may call libm, which rounds differently on a GPU.
    has_user_function = any(".py:" in str(value) for value in options.values())
    if gpu_result.attrs["engine"] == "overlaps" and not has_user_function:
        assert_same_run(gpu_result, cpu_result)
    assert_order_parameters_close(gpu_result, cpu_result)


# Compilation to PTX, which needs no GPU

# The test below selects its assertions by the words "chain", "committee" and "classes" in a key.
KERNEL_CASES = {
    "one unit on the chain, skipping": OPTIMAL | CHAIN,
    "bit pass in registers": OPTIMAL,
    "bit pass in memory": OPTIMAL | {"n": 10**5},
    "bit pass with clusters": CASES["clusters"],
    "one unit on the chain, with all options": CASES["all options"] | CHAIN,
    "one Gaussian unit": OPTIMAL | GAUSSIAN,
    "one Gaussian unit in memory": OPTIMAL | GAUSSIAN | {"n": 10**5},
    "user-defined activation": CASES["user-defined activation"] | CHAIN,
    "committee on the chain": CASES["as many units"] | CHAIN,
    "committee with weights": CASES["as many units"] | {"n": 100},
    "one unit on the chain, in batches": CASES["batch"] | CHAIN,
    "one unit on the chain, with momentum": CASES["momentum"] | CHAIN,
    "classes on the chain": CASES["softmax"] | CHAIN,
}


def compile_ptx(options):
    configuration = resolve_options(**build_options(**options))
    model = configuration.models[0]
    engine = select_engine(configuration.engine, model, "gpu")
    return engine.compile_ptx(model, allows_skipping=True)


@full
@pytest.mark.parametrize("case", KERNEL_CASES)
def test_ptxas_assembles_kernel_within_spill_limit(case):
    ptx = compile_ptx(KERNEL_CASES[case])
    Path("kernel.ptx").write_bytes(ptx)
    command = find_nvidia_binary_utility("ptxas"), "-v", "-arch=sm_90", "kernel.ptx"
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "registers" in report
    if "committee" not in case and "classes" not in case:
        # With clusters, a larger thread group would avoid the spill, but would draw each biased
        # word twice, which costs more.
        max_spilled_bytes = 400 if case == "bit pass with clusters" else 0
        assert sum(map(int, re.findall(r"(\d+) bytes spill", report))) <= max_spilled_bytes
    if "chain" in case:  # ptxas may fuse operations that have no explicit rounding mode
        assert not re.search(rb"(div|sqrt)\.(approx|full)|\b(add|sub|mul)\.f(32|64)", ptx)


@full
def test_recursive_user_function_is_rejected():
    Path("r.py").write_text("def f(x):\n    return 1.0 if x < 1 else f(x - 1) * f(x - 2) + x\n")
    with pytest.raises(BadInput, match=r"itself|compile"):
        compile_ptx({"rule": "r.py:f"} | CHAIN)


# Agreement with the reference implementation and with the CPU

# The emulator compiles a second kernel for each case, so it runs only a representative subset.
EMULATED_CASES = {
    "chain": (
        "optimal, output noise",
        "all options",
        "user-defined committee",
        "multiclass perceptron",
        "all on two layers",
    ),
    "binary": ("optimal, output noise", "unequal classes", "all options", "as many units"),
    "gaussian": ("optimal, output noise", "mixture", "softmax", "all on two layers"),
}


def build_case_parameter(case, engine, backend):
    """Return a pytest parameter with the marks that `backend` needs."""
    marks = [requires_gpu] if backend == "real" else []
    return pytest.param(case, engine, backend, marks=marks)


EMULATED_GPU_PARAMETERS = [
    build_case_parameter(case, engine, "emulated")
    for engine, cases in EMULATED_CASES.items()
    for case in cases
]
REAL_GPU_PARAMETERS = [
    build_case_parameter(case, engine, "real")
    for case in CASES
    for engine in ENGINES
    if case not in STORED_EXAMPLE_CASES and is_case_selected(case, engine)
]


@full
@pytest.mark.parametrize(
    ("case", "engine", "gpu_backend"),
    EMULATED_GPU_PARAMETERS + REAL_GPU_PARAMETERS,
    indirect=["gpu_backend"],
)
def test_gpu_matches_reference_in_distribution_and_cpu_per_student(case, engine, gpu_backend):
    options = build_small_n_options(case, engine)
    student_count = 10_000 if gpu_backend == "real" or engine == "chain" else 1000
    z_score = compute_reference_z_score(options | {"device": "gpu"}, student_count)
    assert z_score < MAX_STANDARD_ERRORS
    assert_gpu_matches_cpu(options | {"alphas": [0, 0.5, 2]})


@full
def test_control_comparisons_detect_different_model(gpu_backend):
    options = build_small_n_options("optimal, output noise", "chain") | {"device": "gpu"}
    z_score = compute_reference_z_score(options, 30_000, options | {"lam": 0.16})
    assert z_score > MAX_STANDARD_ERRORS
    perturbed_result = simulate(**options | {"rate": 1.001})
    with pytest.raises(AssertionError):
        assert_order_parameters_close(simulate(**options), perturbed_result)


def test_skipping_is_bit_identical_to_cpu(gpu_backend):
    schedule = [(0, 0.15), (500, 0.3)]
    assert_gpu_matches_cpu(CHAIN | {"n": 50, "lam_schedule": schedule, "alphas": [30, 1e3, 1e7]})


@full
@pytest.mark.parametrize(
    "options",
    [
        OPTIMAL | {"n": 1000, "alphas": [0.1, 4.2], "save_weights": True},  # includes a refresh
        OPTIMAL | {"n": 2500, "alphas": [0.05]},  # the thread group spans several warps
        OPTIMAL | {"n": 20_000, "alphas": [0.002]},  # the vectors do not fit in registers
        OPTIMAL | GAUSSIAN | {"n": 5000, "alphas": [0.004], "save_weights": True},
        CASES["regression"] | GAUSSIAN | {"n": 100, "spectrum": 1.0, "alphas": [1]},
        CASES["as many units"]
        | CHAIN
        | {"units": 40, "r0": "random", "rate": 0.1, "alphas": [0.02]},
    ],
    ids=["N = 1000", "N = 2500", "N = 20,000", "Gaussian", "spectrum", "40 units"],
)
def test_gpu_matches_cpu_for_large_models(gpu_backend, options):
    assert_gpu_matches_cpu(options)


@full
@pytest.mark.parametrize("engine", ["chain", "binary"])
def test_user_rule_can_call_libm_and_divide_by_infinity(gpu_backend, engine):
    Path("r.py").write_text(
        "import math, numpy\ndef f(x):\n"
        "    return math.atan(x) ** 2 + math.sqrt(0 * x) + 1 / (1 + numpy.exp(900 + x)) + 0.5\n"
    )
    assert_gpu_matches_cpu(ENGINES[engine] | {"rule": "r.py:f", "n": 30, "alphas": [1]})


@full
def test_divergence_is_detected_at_the_same_step_as_on_cpu(gpu_backend):
    options = CASES["regression"] | CHAIN | {"sweep": {"rate": [0.5, 50]}, "n": 20, "rate": None}
    gpu_result, cpu_result = simulate_on_gpu_and_cpu(**options, alphas=[0.1, 50], students=3)
    assert_same_run(gpu_result, cpu_result)
    assert np.isfinite(gpu_result.failed_at.sel(rate=50))


@full
@pytest.mark.parametrize("engine", ["chain", "binary"])
def test_first_passage_times_and_early_stopping_match_cpu(gpu_backend, engine):
    options = OPTIMAL | ENGINES[engine] | {"n": 50, "students": 20, "alphas": [0, 2, 10]}
    options |= {"passage": ["r>0.8", "q>0.3"], "stop": True}
    gpu_result, cpu_result = simulate_on_gpu_and_cpu(**options)
    assert gpu_result.passage.equals(cpu_result.passage)
    assert np.isfinite(gpu_result.passage).all()
    np.testing.assert_allclose(gpu_result.r, cpu_result.r, atol=FLOAT32_TOLERANCE)


def test_self_test_rejects_gpu_with_incorrect_results(monkeypatch):
    # No other test uses this driver version, so the cache has no passed self-test for it.
    emulated_gpu.install_driver(monkeypatch, driver_version=13001)
    launch_kernel = gpu_engine._KernelLauncher.run

    def launch_with_incorrect_n(self, args):
        args.n += 1
        launch_kernel(self, args)

    monkeypatch.setattr(gpu_engine._KernelLauncher, "run", launch_with_incorrect_n)
    for options in (OPTIMAL | CHAIN, OPTIMAL):
        with pytest.raises(PsimError, match="GPU self-test failed"):
            simulate(**options, n=6, device="gpu", output="a.h5")
    assert not list(Path().iterdir())


# Shards, checkpoints, device memory and errors


@full
def test_merged_gpu_shards_of_a_sweep_equal_the_cpu_result(gpu_backend, psim):
    line = COMMAND_LINE.replace("--lam 0.15", "--sweep lam=0.1,0.2")
    line = line.replace("--n 50", "--sweep n=50,60")
    for index in range(3):
        psim(f"{line} --device gpu --shard {index}/3 -o {index}.h5")
    psim("merge . -o merged.h5")
    psim(f"{line} -o cpu.h5")
    assert_same_run(load("merged.h5"), load("cpu.h5"))
    assert load("0.h5").attrs["gpu"] == cuda_driver.find_gpu().name
    assert "gpu" not in load("cpu.h5").attrs
    assert "already holds" in psim(f"{line} --device gpu -o cpu.h5").stderr


@full
def test_overlap_engine_checkpoint_resumes_on_either_device(gpu_backend):
    options = OPTIMAL | CHAIN | {"n": 50, "students": 300, "alphas": [1, 3000], "no_skip": True}
    for stop_count in range(1000):
        device = ("gpu", "cpu")[stop_count % 2]
        try:
            resumed = simulate(**options, device=device, output="a.h5", time_limit="0.001s")
            break
        except PsimError as error:
            assert "time limit" in str(error)
    assert stop_count >= 2
    assert_same_run(resumed, simulate(**options))


@full
def test_weights_engine_checkpoint_resumes_only_on_the_same_device(gpu_backend):
    options = OPTIMAL | {"n": 6, "students": 2, "alphas": [1, 1e4], "device": "gpu"}
    with pytest.raises(PsimError, match="time limit"):
        simulate(**options, output="a.h5", time_limit="0.001s")
    with pytest.raises(BadInput, match='finish with device="gpu"'):
        simulate(**options | {"device": "cpu"}, output="a.h5")
    assert_same_run(simulate(**options, output="a.h5"), simulate(**options))


@full
def test_gpu_fault_preserves_the_last_checkpoint(psim, monkeypatch):
    line = f"{COMMAND_LINE} --alphas 1,3e4 --no-skip --no-theory"
    driver = emulated_gpu.install_driver(monkeypatch)
    psim(f"{line} --device gpu --time-limit 0.001s -o a.h5", code=75)
    (checkpoint_path,) = Path().iterdir()
    checkpoint_bytes = checkpoint_path.read_bytes()
    driver.launches_until_fault = 1
    stderr = psim(f"{line} --device gpu -o a.h5", code=1).stderr
    assert "has failed: cu" in stderr and "CUDA_ERROR_ILLEGAL_ADDRESS" in stderr
    assert checkpoint_path.read_bytes() == checkpoint_bytes
    assert "resuming" in psim(f"{line} -o a.h5").stderr
    psim(f"{line} -o b.h5")
    assert_same_run(load("a.h5"), load("b.h5"))


def test_student_blocks_fit_in_device_memory(monkeypatch):
    driver = emulated_gpu.install_driver(monkeypatch, memory_bytes=500_000)
    options = OPTIMAL | CHAIN | {"n": 50, "students": 3000, "alphas": [1, 2]}
    assert_same_run(*simulate_on_gpu_and_cpu(**options))
    assert driver.memory_bytes / 4 < driver.peak_allocated_bytes <= driver.memory_bytes


@requires_gpu
@pytest.mark.parametrize("flags", ["--inputs gaussian --students 1e6 --no-skip", "--students 1e4"])
def test_sigint_stops_gpu_run_with_a_checkpoint(flags):
    line = f"output-noise --device gpu --no-theory --means-only --alpha-max 1e5 {flags} -o a.h5"
    process = start_command(f"{line} --checkpoint-every 1s")
    wait_until(lambda: list(Path().glob("*.checkpoint")))
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    assert "resumes from" in wait_for_exit(process, 130)


@pytest.mark.parametrize(
    ("driver_options", "flags", "expected_message"),
    [
        ({"driver_version": 11080}, "", "driver here is too old"),
        ({"init_status": 100}, "", "finds no GPU"),
        ({"major_capability": 6}, "", "compute capability 7.0"),
        ({"memory_bytes": 10**6}, "--engine weights --n 1e6", "is free"),
        ({}, "--training-set 2", "stored examples of --training-set"),
    ],
)
def test_unsupported_gpu_or_model_is_rejected_before_compilation(
    psim, monkeypatch, driver_options, flags, expected_message
):
    emulated_gpu.install_driver(monkeypatch, **driver_options)
    monkeypatch.setattr(gpu_engine, "load_ptx", None)  # any compilation raises TypeError
    stderr = psim(f"{COMMAND_LINE} {flags} --device gpu --quiet -o a.h5", code=2).stderr
    assert expected_message in stderr and stderr.count("\n") == 1
    assert not list(Path().iterdir())


@pytest.mark.skipif(
    "NVIDIA's driver, and" not in get_gpu_unavailable_reason(),
    reason="needs a machine without NVIDIA's driver",
)
def test_gpu_run_is_rejected_without_a_driver(psim):
    assert "has none" in psim(f"{COMMAND_LINE} --device gpu", code=2).stderr
    assert not list(Path().iterdir())


@full
def test_missing_gpu_extra_prevents_only_gpu_runs():
    Path("startup").mkdir()
    Path("startup/sitecustomize.py").write_text("import sys\nsys.modules['cuda'] = None\n")
    env = {"PYTHONPATH": ":".join(["startup", str(ROOT), *sys.path])}
    gpu_process = start_command(f"{COMMAND_LINE} --device gpu -o a.h5", env=env)
    assert "extra gpu" in wait_for_exit(gpu_process, 2)
    assert not Path("a.h5").exists()
    wait_for_exit(start_command(f"{COMMAND_LINE} --no-theory -o a.h5", env=env))


def test_rule_parameter_can_be_named_device():
    Path("r.py").write_text("def f(x, device=0.5):\n    return 1.0 if x < device else 0.0\n")
    options = CHAIN | {"n": 20, "students": 3, "alphas": [2]}
    swept = simulate(**options, rule="r.py:f", sweep={"device": [0.1, 0.7]}, device="cpu")
    scheduled = simulate(**options, rule="r.py:f", schedule={"device": [(0, 0.7), (5, 0)]})
    assert swept.eps_g.sel(device=0.7, drop=True).equals(scheduled.eps_g)
    with pytest.raises(BadInput, match="cannot be swept"):
        simulate(**options, rule=f"{EXAMPLE_RULES}:margin", sweep={"device": ["cpu", "gpu"]})
