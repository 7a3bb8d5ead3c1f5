"""The sections for trained heads, batches, momentum, averaging and first-passage times."""

import importlib.util
import sys
import tracemalloc
from functools import partial

from timing import (
    BASELINE_DIRECTORY,
    GAUSSIAN_WEIGHTS,
    OVERLAP_ENGINE,
    collect_minimum_times,
    measure_baseline,
    measure_psim,
    parse_update_time,
    run_on_single_core,
    run_simulation,
    start_table,
    time_call,
    time_simulation,
)
from updates import COMMITTEE, REGRESSION

import perceptron_sim

OVERLAPS_WITHOUT_SKIPPING = OVERLAP_ENGINE | {"no_skip": True, "students": 512}
SHORT_WEIGHTS_RUN = GAUSSIAN_WEIGHTS | {"students": 16, "alpha_max": 10}
BATCH_SIZE = 64


def benchmark_heads():
    """Time an update of a committee with fixed and with trained second-layer weights."""
    print_row = start_table("4 + 4 erf units", "program", "ns per update", "speed-up over C")
    measure_committee = partial(measure_psim, **COMMITTEE, students=128)
    timers = {
        "C, fixed heads": partial(measure_baseline, "committee", students=10, alpha=50),
        "overlaps, fixed heads": measure_committee,
        "overlaps, trained heads": partial(measure_committee, head_rate=1),
        "the same with two tasks": partial(measure_committee, head_rate=1, switch=50),
    }
    times = collect_minimum_times(*timers.values())
    for name, nanoseconds in zip(timers, times, strict=True):
        print_row(name, nanoseconds, times[0] / nanoseconds)


def benchmark_batches():
    """Time batches, momentum and averaging in the simulation and in the theory."""
    compare_with_basic_step()
    if importlib.util.find_spec("jax"):
        compare_batches_with_jax()
    benchmark_discrete_theory()


def compare_with_basic_step():
    variants = {
        f"batch {BATCH_SIZE}": {"batch": BATCH_SIZE},
        "momentum": {"momentum": 0.5},
        "average": {"average": 0},
    }
    title = "Time per example, relative to the basic step"
    print_row = start_table(title, "model", "basic step, ns", *variants)
    linear_unit = OVERLAPS_WITHOUT_SKIPPING | REGRESSION
    for name, options in {
        "overlaps, optimal rule": OVERLAPS_WITHOUT_SKIPPING,
        "overlaps, linear unit": linear_unit,
        "the same at N = 10⁶": linear_unit | {"n": 10**6, "alpha_max": 0.1},
        "overlaps, 4 + 4 erf units": COMMITTEE | {"students": 128, "alpha_max": 30},
        "weights, Gaussian inputs": SHORT_WEIGHTS_RUN,
        "weights, 4 + 4 erf units": SHORT_WEIGHTS_RUN | COMMITTEE,
        "weights, binary inputs": {"students": 32, "alpha_max": 30},
    }.items():
        basic_timer = partial(measure_psim, **options)
        variant_timers = [partial(basic_timer, **variant) for variant in variants.values()]
        basic_ns, *variant_times = collect_minimum_times(basic_timer, *variant_timers)
        print_row(name, basic_ns, *(variant_ns / basic_ns for variant_ns in variant_times))


def compare_batches_with_jax():
    title = f"Explicit weights in batches of {BATCH_SIZE}: ns per example"
    print_row = start_table(title, "inputs", "psim", "JAX", "ratio")
    for inputs in ("binary", "gaussian"):
        psim_ns, jax_ns = collect_minimum_times(
            partial(measure_psim, **SHORT_WEIGHTS_RUN | {"inputs": inputs}, batch=BATCH_SIZE),
            partial(measure_jax_batches, inputs),
            repeat_count=2,
        )
        print_row(inputs, psim_ns, jax_ns, jax_ns / psim_ns)


def measure_jax_batches(inputs, students=16, alpha=6.4, n=1000):
    """Return the nanoseconds per example of baselines/batches.py on one core."""
    script = BASELINE_DIRECTORY / "batches.py"
    output = run_on_single_core(sys.executable, script, inputs, n, students, alpha, BATCH_SIZE)
    return parse_update_time(output, students * alpha * n)


def benchmark_discrete_theory():
    title = "The theory of one unit at N = 10⁶: seconds"
    print_row = start_table(title, "model", "batch n/10", "momentum 0.9")
    for name, options in {
        "optimal rule": {"scenario": "output-noise"},
        "erf": REGRESSION | {"teacher": "erf"},
    }.items():
        timer = partial(time_call, perceptron_sim.solve_theory, **options, n=10**6, rate=0.1)
        times = collect_minimum_times(
            partial(timer, batch="n/10"), partial(timer, momentum=0.9), repeat_count=2
        )
        print_row(name, *times)


def benchmark_first_passage():
    """Measure the time and memory of `--passage`, and the efficiency of `--stop`."""
    benchmark_passage_overhead()
    benchmark_passage_memory()
    benchmark_early_stopping()


def benchmark_passage_overhead():
    title = "Overhead of --passage, at 10⁶ steps per student"
    print_row = start_table(title, "model", "condition", "seconds without it", "relative overhead")
    long_run = {"alpha_max": 1000, "points": 5, "students": 256}
    committee = {"scenario": "committee", "sigma": 0.1, "students": 128}
    for name, options, condition in (
        ("overlaps", OVERLAPS_WITHOUT_SKIPPING | long_run, "r>0.9"),
        ("overlaps", OVERLAPS_WITHOUT_SKIPPING | long_run, "eps_g<0.01"),
        ("overlaps, he3", long_run | REGRESSION | {"teacher": "he3"}, "eps_g<0.01"),
        ("weights, binary inputs", long_run | {"students": 32}, "eps_g<0.01"),
        ("2 + 2 erf units", long_run | committee, "eps_g<0.01"),
    ):
        timer = partial(time_simulation, **options)
        reference_seconds, passage_seconds = collect_minimum_times(
            partial(timer, passage=None), partial(timer, passage=condition), repeat_count=2
        )
        print_row(name, condition, reference_seconds, passage_seconds / reference_seconds - 1)


def benchmark_passage_memory():
    print_row = start_table("Memory with --passage, 1,000 students", "steps", "peak MB")
    for alpha in (10, 10**3, 10**6):
        tracemalloc.start()
        run_simulation(**OVERLAP_ENGINE, students=1000, alphas=[alpha], passage="r>0.9")
        _, peak_bytes = tracemalloc.get_traced_memory()
        print_row(f"{1000 * alpha:,}", peak_bytes / 1e6)
        tracemalloc.stop()


def benchmark_early_stopping():
    title = "Time with --stop, relative to a run to the mean first-passage time"
    print_row = start_table(title, "model", "students", "ratio")
    he3 = REGRESSION | {"teacher": "he3", "rule": "correlation", "normalize": True, "sigma": 0}
    plateau = {"scenario": "committee", "rate": 1, "r0": "random", "n": 3000}
    for name, options, condition in (
        ("he3", he3 | {"n": 256, "r0": "n**-0.5", "rate": "0.02/sqrt(n)"}, "r>0.5"),
        ("2 + 2 erf units", plateau, "eps_g<0.01"),
    ):
        for student_count in (100, 500):
            simulate = partial(run_simulation, **options, students=student_count)
            simulate_until_passage = partial(simulate, passage=condition, stop=True, alphas=[1e5])
            mean_passage_alpha = simulate_until_passage().passage.mean().item()
            stopping_seconds, reference_seconds = collect_minimum_times(
                partial(time_call, simulate_until_passage),
                partial(time_call, simulate, alphas=[mean_passage_alpha]),
                repeat_count=1,
            )
            print_row(name, student_count, stopping_seconds / reference_seconds)
