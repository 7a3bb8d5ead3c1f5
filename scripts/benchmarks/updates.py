"""The sections that measure the time per update through the Python API."""

import importlib.util
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
from timing import (
    GAUSSIAN_WEIGHTS,
    OVERLAP_ENGINE,
    collect_minimum_times,
    measure_baseline,
    measure_psim,
    run_program,
    start_table,
    time_call,
)

CLUSTERS = {"rho": 2, "eta": 0.2}
PAPER_RULES = ("hebb", "perceptron", "adatron", "oracle", "optimal", "adaptive", "adaptive-omega")
# The model of baselines/committee.c.
COMMITTEE = {"scenario": "committee", "teacher_units": 4, "rate": 1, "q0": 0.25, "r0": 0.2}
REGRESSION = {"scenario": "regression"}
# User-defined equivalents of built-in rules and activations, with the same names.
USER_CODE_SOURCE = """
import math
from perceptron_sim import learning_rule, optimal_weight

@learning_rule(q0=0)
def optimal(h, one_minus_q, assume_lam, assume_omega):
    return optimal_weight(h, one_minus_q, assume_lam, assume_omega)

@learning_rule(q0=0)
def adaptive(h, one_minus_q, lam_hat):
    return optimal_weight(h, one_minus_q, min(lam_hat, 0.5), 1.0)

def perceptron(h): return 1.0 if h <= 0 else 0.0
def logistic(h): return 1 / (1 + math.exp(h))
def gradient(label, output, slope): return (label - output) * slope
def erf(u): return math.erf(u / math.sqrt(2))
def relu(u): return max(u, 0.0)
"""


def benchmark_default_job():
    """Time the default job on each engine against the baselines in C, NumPy and JAX."""
    columns = "inputs", "program", "ns per update", "speed-up over C"
    print_row = start_table("The default job", *columns)
    for inputs, student_count in (("binary", 100), ("gaussian", 20)):
        timers = {
            "C": partial(measure_baseline, "c", inputs, students=student_count),
            "psim, weights": partial(
                measure_psim, inputs=inputs, engine="weights", students=student_count
            ),
        }
        if inputs == "binary":
            timers["psim, weights, 2 threads"] = partial(measure_psim, threads=2)
        else:
            measure_overlaps = partial(measure_psim, **OVERLAP_ENGINE)
            timers["psim, overlaps"] = measure_overlaps
            timers["psim, overlaps, 1,024 students"] = partial(measure_overlaps, students=1024)
        minimum_times = collect_minimum_times(*timers.values(), repeat_count=7)
        times = dict(zip(timers, minimum_times, strict=True))
        for library in ("NumPy", "JAX"):
            if importlib.util.find_spec(library.lower()):
                times[library] = measure_baseline(library.lower(), inputs, students=100, alpha=2)
        for name, nanoseconds in times.items():
            print_row(inputs, name, nanoseconds, times["C"] / nanoseconds)


def benchmark_avx2():
    """Run the default section in a subprocess, with psim and the C baseline compiled for AVX2."""
    features = "+avx,+avx2,+fma,+bmi,+bmi2,+popcnt,+sse4.2,+lzcnt"
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
    output = run_program(sys.executable, Path(__file__).parent, env=environment)
    _, _, table = output.partition("\n")  # the first line describes the machine
    print(table.replace("default job", "default job for AVX2"), end="")


def benchmark_dimensions():
    """Time both engines and the C baseline for input dimensions N from 10 to 10⁶."""
    columns = "N", "students", "α", "C, binary", "weights", "speed-up over C", "overlaps"
    print_row = start_table("Input dimension: ns per update", *columns)
    for n in (10, 50, 127, 333, 500, 777, 1025, 2500, 5001, 20_000, 50_000, 10**6):
        # Limit the number of weight components that are updated, so that each row takes seconds.
        base_student_count = 100 if n < 2000 else 8 if n < 10**5 else 2
        max_component_updates = 2e9 if n < 2000 else 6e9
        alpha = min(100, round(max_component_updates / n / base_student_count) / n)
        student_count = base_student_count * (10 if n < 100 else 1)
        c_ns, weights_ns, overlaps_ns = collect_minimum_times(
            partial(measure_baseline, "c", n=n, students=base_student_count // 2, alpha=alpha),
            partial(measure_psim, n=n, students=student_count, alpha_max=alpha),
            partial(measure_psim, **OVERLAP_ENGINE, n=n, alpha_max=4e5 / n, no_skip=True),
        )
        speed_up = c_ns / weights_ns
        print_row(f"{n:,}", student_count, f"{alpha:g}", c_ns, weights_ns, speed_up, overlaps_ns)


def benchmark_models():
    """Time the papers' rules and the options of a sign student on each engine."""
    columns = "model", "weights, binary", "weights, Gaussian", "overlaps"
    print_row = start_table("Rules and options: ns per update", *columns)
    cases = {name: {"rule": name} for name in PAPER_RULES} | {
        "optimal, weight noise": {"omega": 0.95},
        "optimal, clusters": CLUSTERS,
        "hebb, clusters": {"rule": "hebb", **CLUSTERS},
        "optimal, rate, anneal, decay": {"rate": 0.9, "anneal": 1e3, "decay": 1e-4},
        "oracle, drift": {"rule": "oracle", "drift": 0.01},
    }
    for name, options in cases.items():
        times = collect_minimum_times(
            partial(measure_psim, **options, students=32),
            partial(measure_psim, **options, **GAUSSIAN_WEIGHTS, students=4),
            partial(measure_psim, **options, **OVERLAP_ENGINE, alpha_max=300, no_skip=True),
        )
        print_row(name, *times)


def benchmark_single_unit():
    """Time single-unit models with various activations, losses and clusters."""
    title = "Single-unit models: time relative to the default job"
    print_row = start_table(title, "model", "overlaps", "weights, binary")
    three_clusters = [
        {"centre": [0.5, 1], "weight": 2},
        {"centre": [-1, 0, 0.7]},
        {"centre": [0, -1, -1]},
    ]
    clustered_regression = REGRESSION | {"cluster": three_clusters, "bias_rate": 1}
    cases = {
        **{
            f"regression, {name}": REGRESSION | {"teacher": name}
            for name in ("linear", "erf", "relu", "square")
        },
        "linear, no noise": REGRESSION | {"sigma": 0},
        "erf learns relu, bias, normalised": REGRESSION
        | {"teacher": "relu", "activation": "erf", "bias_rate": 1, "normalize": True},
        "logistic, σ, power-law annealing": {
            "rule": "logistic",
            "sigma": 0.2,
            "anneal": 5,
            "anneal_power": 0.6,
        },
        "hinge, sign of relu": {"rule": "hinge", "teacher": "relu", "activation": "sign"},
        "logistic, imbalanced classes, bias": {
            "rule": "logistic",
            "teacher": "cluster",
            "rho": 1,
            "balance": 0.8,
            "bias_rate": 1,
        },
        "optimal, three clusters": {"cluster": three_clusters},
        "erf, three clusters, bias": clustered_regression | {"teacher": "erf"},
        "relu, three clusters, bias": clustered_regression | {"teacher": "relu"},
    }
    for name, options in cases.items():
        has_clusters = "cluster" in options or "rho" in options
        gaussian_ratio = compare_with_default_job(options, "gaussian")
        binary_ratio = "-" if has_clusters else compare_with_default_job(options, "binary")
        print_row(name, gaussian_ratio, binary_ratio)


def compare_with_default_job(options, inputs):
    """Return the time per update with `options`, divided by that of the default job."""
    model_ns, default_ns = collect_minimum_times(
        partial(measure_psim, **options, inputs=inputs), partial(measure_psim, inputs=inputs)
    )
    return model_ns / default_ns


def benchmark_user_code():
    """Time user-defined rules and activations against the equivalent built-in ones."""
    title = "User-defined functions: speed relative to the built-in equivalent"
    print_row = start_table(title, "function", "weights", "overlaps")
    Path("functions.py").write_text(USER_CODE_SOURCE)
    cases = [
        *(("rule", name, {}) for name in ("perceptron", "logistic", "optimal", "adaptive")),
        ("rule", "gradient", REGRESSION),
        *(("teacher", name, REGRESSION | {"activation": name}) for name in ("erf", "relu")),
        ("activation", "erf", REGRESSION | {"teacher": "erf"}),
    ]
    weights, overlaps = {"inputs": "binary"}, OVERLAP_ENGINE | {"students": 500, "no_skip": True}
    for option_name, function_name, model_options in cases:
        relative_speeds = []
        for engine_options in (weights, overlaps):
            timer = partial(measure_psim, **model_options | engine_options)
            built_in_ns, user_defined_ns = collect_minimum_times(
                partial(timer, **{option_name: function_name}),
                partial(timer, **{option_name: f"functions.py:{function_name}"}),
                repeat_count=4,
            )
            relative_speeds.append(built_in_ns / user_defined_ns)
        print_row(f"{option_name} {function_name}", *relative_speeds)


def benchmark_committees():
    """Time committees of erf units against the C baseline, and for up to 64 + 64 units."""
    compare_committee_with_baseline()
    benchmark_unit_counts()


def compare_committee_with_baseline():
    print_row = start_table("4 + 4 erf units", "program", "N", "ns per update", "speed-up over C")
    measure_committee = partial(measure_psim, **COMMITTEE)
    timers = {
        ("C", 1000): partial(measure_baseline, "committee", students=10, alpha=50),
        ("psim, weights", 1000): partial(
            measure_committee, engine="weights", students=10, alpha_max=50
        ),
    }
    for n in (1000, 20, 10**6):
        timers["psim, overlaps", n] = partial(measure_committee, n=n, alpha_max=1e5 / n)
    times = collect_minimum_times(*timers.values())
    for (name, n), nanoseconds in zip(timers, times, strict=True):
        print_row(name, f"{n:,}", nanoseconds, times[0] / nanoseconds)


def benchmark_unit_counts():
    columns = "K", "ns per update", "divided by K(K + M)"
    print_row = start_table("K + K erf units on the overlap engine", *columns)
    for unit_count in (2, 4, 8, 16, 32, 64):
        options = COMMITTEE | {
            "teacher_units": unit_count,
            "students": 64,
            "alphas": [min(100, 3000 / unit_count**2)],
            "rate": 0.5,
        }
        (nanoseconds,) = collect_minimum_times(partial(measure_psim, **options), repeat_count=2)
        print_row(unit_count, nanoseconds, nanoseconds / (2 * unit_count**2))


def benchmark_inputs():
    """Time correlated inputs, stored training sets and data files, each against a reference."""
    columns = "case", "ns per update", "reference", "ns per update", "ratio"
    print_row = start_table("Correlated and stored inputs", *columns)

    def print_comparison(name, timer, reference_name, reference_timer, repeat_count=3):
        case_ns, reference_ns = collect_minimum_times(
            timer, reference_timer, repeat_count=repeat_count
        )
        print_row(name, case_ns, reference_name, reference_ns, case_ns / reference_ns)

    regression = partial(measure_psim, **REGRESSION, engine="weights", students=8)
    optimal = partial(measure_psim, **GAUSSIAN_WEIGHTS, students=8)
    for name, timer in (("regression", regression), ("optimal", optimal)):
        print_comparison(f"spectrum, {name}", partial(timer, spectrum=0.5), "white inputs", timer)

    perceptron = partial(measure_psim, rule="perceptron", students=32)
    for name, timer in {
        "training set, Gaussian": regression,
        "training set, binary, α = 1,000, one point": partial(perceptron, alphas=[1000]),
        "the same to α = 100": partial(perceptron, alphas=[100]),
        "the same with 50 training errors": perceptron,
    }.items():
        print_comparison(name, partial(timer, training_set=2), "i.i.d. examples", timer)

    if importlib.util.find_spec("sklearn"):
        psim_timer, sklearn_timer = create_dataset_timers()
        name = "60,000 × 784, 10 epochs, 16 students"
        print_comparison(name, psim_timer, "SGDClassifier", sklearn_timer, repeat_count=2)


def create_dataset_timers():
    """Write a random dataset of MNIST's shape, and return timers for psim and for scikit-learn.

    Each timer trains by logistic regression and returns the nanoseconds per update.
    """
    from sklearn.linear_model import SGDClassifier

    n, train_count, test_count, epoch_count = 784, 60_000, 10_000, 10
    update_count = epoch_count * train_count
    rng = np.random.default_rng(0)
    x = rng.standard_normal((train_count + test_count, n), np.float32)
    y = np.sign(x @ rng.standard_normal(n) + 10 * rng.standard_normal(len(x)))
    x_train, x_test = np.split(x, [train_count])
    y_train, y_test = np.split(y, [train_count])
    np.savez("data.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    classifier = SGDClassifier(
        "log_loss",
        penalty=None,
        learning_rate="constant",
        eta0=1 / n,
        max_iter=epoch_count,
        tol=None,
    )
    return (
        partial(
            measure_psim, scenario="data", data="data.npz", students=16, alphas=[update_count / n]
        ),
        lambda: 1e9 * time_call(classifier.fit, x_train, y_train) / update_count,
    )


def benchmark_result_shapes():
    """Time runs with extreme numbers of students and of recorded points."""
    title = "Students and recorded points: ns per update"
    print_row = start_table(title, "job", "weights", "overlaps")
    cases = {
        "1 student, α = 2,000": {"students": 1, "alpha_max": 2000},
        "7 students, α = 500": {"students": 7, "alpha_max": 500},
        "10⁵ students, N = 50, α = 10, means only": {
            "students": 10**5,
            "n": 50,
            "alpha_max": 10,
            "means_only": True,
        },
        "10⁶ students, N = 10, α = 10, 5 points, means only": {
            "students": 10**6,
            "n": 10,
            "alpha_max": 10,
            "points": 5,
            "means_only": True,
        },
        "default job, 1 point": {"points": 1},
        "default job, 10⁴ points": {"points": 10**4, "spacing": "linear"},
    }
    for name, options in cases.items():
        times = collect_minimum_times(
            partial(measure_psim, **options),
            partial(measure_psim, **options, **OVERLAP_ENGINE, no_skip=True),
            repeat_count=2,
        )
        print_row(name, *times)
