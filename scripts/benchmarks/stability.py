"""The section that times the search for `theory_holds_until`."""

from functools import partial

from timing import collect_minimum_times, start_table, time_call

from perceptron_sim.config.option_parsing import parse_options
from perceptron_sim.config.resolution import resolve_configuration
from perceptron_sim.theory.evaluation_cache import EvaluationCache
from perceptron_sim.theory.stability import find_validity_limit

SYMMETRIC = {"r0": 0, "alpha_max": 1000}
FOUR_UNITS = {"teacher_units": 4}
MODELS = {
    "2 + 2 erf units": {},
    "the same from r0 = 0": SYMMETRIC,
    "one square unit with random initialisation": {
        "teacher": "square",
        "teacher_units": 1,
        "r0": "random",
    },
    "4 + 4 erf units": FOUR_UNITS,
    "the same to α = 1000": FOUR_UNITS | {"alpha_max": 1000},
    **{
        f"4 + 4 {name} units from r0 = 0": FOUR_UNITS | SYMMETRIC | {"teacher": name}
        for name in ("erf", "relu", "tanh", "square")
    },
    **{
        f"4 + 4 erf units from r0 = 0, {name}": FOUR_UNITS | SYMMETRIC | options
        for name, options in {
            "N = 10⁹": {"n": 10**9},
            "trained heads": {"head_rate": 1},
            "biases": {"bias_rate": 1},
            "a graded teacher": {"teacher_gram": [1, 2, 3, 4]},
            "momentum": {"momentum": 0.5},
        }.items()
    },
    "4 + 4 relu units": FOUR_UNITS | {"teacher": "relu"},
    "4 + 4 erf units with biases": FOUR_UNITS | {"bias_rate": 1},
    "16 + 16 erf units from r0 = 0": {"teacher_units": 16, "r0": 0, "alpha_max": 1e4},
}


def search_validity_limit(configuration):
    """Return `theory_holds_until` for the only model of `configuration`, with an empty cache."""
    (model,) = configuration.models
    return find_validity_limit(model, configuration.alphas[-1], EvaluationCache())


def benchmark_stability():
    """Print the validity limit of each model in MODELS, and the time to find it."""
    print_row = start_table("Finding theory_holds_until", "model", "α", "seconds")
    for name, options in MODELS.items():
        configuration = resolve_configuration(parse_options({"scenario": "committee"} | options))
        validity_limit = search_validity_limit(configuration)
        timer = partial(time_call, search_validity_limit, configuration)
        print_row(name, validity_limit, *collect_minimum_times(timer, repeat_count=2))
