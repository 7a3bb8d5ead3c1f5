"""The GPU section. It needs psim's extra `gpu` and nvcc. One row is omitted without JAX."""

import importlib.util
import os
import sys
from functools import cache, partial

from timing import (
    BASELINE_DIRECTORY,
    GAUSSIAN_WEIGHTS,
    OVERLAP_ENGINE,
    collect_minimum_times,
    measure_psim,
    parse_update_time,
    run_program,
    run_simulation,
    start_table,
    time_simulation,
)

CORE_COUNT = len(os.sched_getaffinity(0))
GPU_OPTIONS = {"device": "gpu", "means_only": True, "threads": CORE_COUNT}
COMMITTEE = {"scenario": "committee", "teacher_units": 4}


@cache
def compile_cuda_baseline():
    """Compile baselines/direct.cu into the working directory, and return the executable's path."""
    flags = "-O3", "-arch=native", "--use_fast_math"
    run_program("nvcc", *flags, BASELINE_DIRECTORY / "direct.cu", "-o", "direct-gpu")
    return "./direct-gpu"


def measure_gpu_baseline(program, inputs, alpha, students=100_000, n=1000):
    """Return the nanoseconds per update of the baseline `program`, which is "cuda" or "jax"."""
    if program == "jax":
        command = [sys.executable, BASELINE_DIRECTORY / "arrays.py", "jax"]
    else:
        command = [compile_cuda_baseline()]
    output = run_program(*command, inputs, n, students, alpha)
    return parse_update_time(output, students * alpha * n)


def benchmark_gpu():
    """Time psim on the GPU against the GPU baselines, and against psim on the CPU."""
    gpu_name = run_simulation(**GPU_OPTIONS, **OVERLAP_ENGINE, alphas=[1]).attrs["gpu"]
    compare_with_baselines(gpu_name)
    compare_with_cpu(gpu_name)


def compare_with_baselines(gpu_name):
    columns = "job", "ns per update", "baseline", "ns per update", "speed-up"
    print_row = start_table(f"On the {gpu_name}, at N = 1000", *columns)
    binary_weights = partial(measure_psim, **GPU_OPTIONS, students=50_000)
    gaussian_weights = partial(measure_psim, **GPU_OPTIONS, **GAUSSIAN_WEIGHTS, students=10_000)
    overlaps = partial(measure_psim, **GPU_OPTIONS, **OVERLAP_ENGINE, students=10**6)
    binary_cuda = partial(measure_gpu_baseline, "cuda", "binary", alpha=10)
    gaussian_cuda = partial(measure_gpu_baseline, "cuda", "gaussian", alpha=10)

    binary_name = "weights, binary inputs, 50,000 students"
    cases = [(binary_name, binary_weights, "direct.cu", binary_cuda)]
    if importlib.util.find_spec("jax"):
        binary_jax = partial(measure_gpu_baseline, "jax", "binary", alpha=1)
        cases.append((binary_name, binary_weights, "JAX", binary_jax))
    cases += [
        ("weights, Gaussian inputs, 10,000 students", gaussian_weights, "direct.cu", gaussian_cuda),
        ("overlaps, 10⁶ students", overlaps, "direct.cu", gaussian_cuda),
        ("the same without skipping", partial(overlaps, no_skip=True), "direct.cu", gaussian_cuda),
    ]
    for name, psim_timer, baseline_name, baseline_timer in cases:
        psim_ns, baseline_ns = collect_minimum_times(psim_timer, baseline_timer, repeat_count=2)
        print_row(name, psim_ns, baseline_name, baseline_ns, f"{baseline_ns / psim_ns:.3g}×")


def compare_with_cpu(gpu_name):
    title = f"Seconds on the {gpu_name}, and on {CORE_COUNT} cores"
    print_row = start_table(title, "job", "students", "GPU", "CPU")
    committee_weights = COMMITTEE | GAUSSIAN_WEIGHTS | {"alpha_max": 10}
    for name, options, student_counts in (
        ("overlaps", OVERLAP_ENGINE, (100, 1000, 10**4, 10**5)),
        ("weights, binary inputs", {}, (10, 100, 1000)),
        ("the same at N = 10⁵, to α = 0.1", {"n": 10**5, "alpha_max": 0.1}, (100,)),
        ("overlaps, 4 + 4 erf units", COMMITTEE, (100, 10**4)),
        ("weights, 4 + 4 erf units, to α = 10", committee_weights, (100, 2000)),
    ):
        for student_count in student_counts:
            timer = partial(time_simulation, **GPU_OPTIONS | options, students=student_count)
            times = collect_minimum_times(timer, partial(timer, device="cpu"), repeat_count=2)
            print_row(name, f"{student_count:,}", *times)
