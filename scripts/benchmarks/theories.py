"""The section that compares each special-case theory with the next theory in the registry."""

import time

import numpy as np
from timing import start_table

from perceptron_sim.config.option_parsing import parse_options
from perceptron_sim.config.resolution import resolve_configuration
from perceptron_sim.theory.closed_forms import hebb_error
from perceptron_sim.theory.evaluation_cache import EvaluationCache
from perceptron_sim.theory.registry import iter_supporting_theories

ALPHAS = np.array([0.1, 0.3, 1, 3, 10, 30, 100])
# Solving up to this α compiles a theory's kernels, which is not timed.
WARMUP_ALPHA = 0.01
FLIP_PROBABILITY = 0.1
ONE_UNIT = {"scenario": "output-noise", "lam": FLIP_PROBABILITY}
HEBB = ONE_UNIT | {"rule": "hebb"}
MODELS = {
    "linear unit, spectrum 0.3": {"scenario": "regression", "spectrum": 0.3, "sigma": 0.1},
    "optimal rule": ONE_UNIT,
    "optimal rule, averaged": ONE_UNIT | {"average": 1},
    "optimal rule, batches of 10": ONE_UNIT | {"batch": 10},
    "2 + 2 erf units": {"scenario": "committee"},
    "2 + 2 relu units": {"scenario": "committee", "teacher": "relu"},
    "3 classes": {"scenario": "multiclass", "rule": "multiclass-perceptron"},
}


def build_model(options):
    return resolve_configuration(parse_options({"inputs": "gaussian"} | options)).models[0]


def measure_theory(theory, model):
    """Return ε_g of `model` at ALPHAS by `theory`, and the CPU seconds without compiling."""
    theory.solve(model, np.array([WARMUP_ALPHA]), model.has_multiple_units, EvaluationCache())
    start_time = time.process_time()
    solution = theory.solve(model, ALPHAS, model.has_multiple_units, EvaluationCache())
    return solution.curves["eps_g"], time.process_time() - start_time


def format_relative_error(actual, expected):
    """Return the largest relative error as text, with the number of α that a curve omits."""
    errors = np.abs(actual / expected - 1)
    omitted_count = np.isnan(errors).sum()
    return f"{np.nanmax(errors):.0e}" + (f" ({omitted_count} α omitted)" if omitted_count else "")


def benchmark_theories():
    """Compare the time and the accuracy of theories that support the same model."""
    compare_with_next_theory()
    compare_with_closed_form()


def compare_with_next_theory():
    """Print the CPU times of each special case and the next theory, and the difference in ε_g."""
    title = "Each special-case theory against the next, to α = 100: CPU seconds"
    columns = "model", "theory", "tolerance", "seconds", "next theory", "seconds", "difference"
    print_row = start_table(title, *columns)
    for name, options in MODELS.items():
        model = build_model(options)
        preferred, fallback, *_ = iter_supporting_theories(model)
        expected, preferred_seconds = measure_theory(preferred, model)
        actual, fallback_seconds = measure_theory(fallback, model)
        preferred_cells = preferred.name, f"{preferred.tolerance:.0e}", preferred_seconds
        difference = format_relative_error(actual, expected)
        print_row(name, *preferred_cells, fallback.name, fallback_seconds, difference)


def compare_with_closed_form():
    """Print each theory's error for Hebb's rule, which shows the source of their differences."""
    title = "Each theory of Hebb's rule against its closed form, to α = 100"
    print_row = start_table(title, "theory", "method", "CPU seconds", "error of ε_g")
    start_time = time.process_time()
    expected = hebb_error(ALPHAS, FLIP_PROBABILITY)
    print_row("closed form", "Biehl et al. 1995, eq. 6", time.process_time() - start_time, 0)
    model = build_model(HEBB)
    for theory in iter_supporting_theories(model):
        actual, cpu_seconds = measure_theory(theory, model)
        print_row(theory.name, theory.method, cpu_seconds, format_relative_error(actual, expected))
