"""The registry of theories selects the expected theory for typical models."""

import pytest
from helpers import EXAMPLE_RULES, build_options, resolve_options

from perceptron_sim.theory.registry import THEORIES, iter_supporting_theories, select_theory

REGRESSION = {"scenario": "regression"}
COMMITTEE = {"scenario": "committee"}
MULTICLASS = {"scenario": "multiclass"}
# Each case has a model's options, and the `name` of the theory that is selected for it.
SELECTION_CASES = {
    "output noise": ({"lam": 0.1}, "one unit"),
    "clustered inputs": ({"scenario": "clustered"}, "one unit"),
    "user-defined rule": ({"rule": f"{EXAMPLE_RULES}:margin"}, "one unit"),
    "linear unit": (REGRESSION, "one unit"),
    "linear unit with a spectrum": (REGRESSION | {"spectrum": 0.5}, "linear spectrum"),
    "erf unit with a spectrum": (REGRESSION | {"teacher": "erf", "spectrum": 0.5}, "spectrum"),
    "linear unit with batches": (REGRESSION | {"batch": 10}, "committee"),
    "erf committee": (COMMITTEE, "committee"),
    "relu committee with learnt heads": (
        COMMITTEE | {"teacher": "relu", "head_rate": 1},
        "committee",
    ),
    "multiclass perceptron": (
        MULTICLASS | {"rule": "multiclass-perceptron"},
        "multiclass perceptron",
    ),
    "perceptron with momentum": ({"rule": "perceptron", "momentum": 0.5}, "adaptive quadrature"),
    "committee with biases": (COMMITTEE | {"bias_rate": 1}, "quasi-Monte Carlo"),
    "softmax": (MULTICLASS | {"rule": "softmax"}, "quasi-Monte Carlo"),
}


def resolve_model(**options):
    (model,) = resolve_options(**build_options(**options, inputs="gaussian", n=1000)).models
    return model


@pytest.mark.parametrize("case", SELECTION_CASES)
def test_expected_theory_is_selected(case):
    options, expected_name = SELECTION_CASES[case]
    assert select_theory(resolve_model(**options)).name == expected_name


def test_every_registered_theory_is_selected_by_a_case():
    selected_names = {name for _, name in SELECTION_CASES.values()}
    assert sorted(selected_names) == sorted(theory.name for theory in THEORIES)


@pytest.mark.parametrize(
    ("options", "expected_names"),
    [
        (REGRESSION, ["one unit", "committee", "adaptive quadrature", "quasi-Monte Carlo"]),
        (REGRESSION | {"spectrum": 0.5}, ["linear spectrum", "spectrum"]),
    ],
    ids=["isotropic", "spectrum"],
)
def test_supporting_theories_are_ordered_from_special_to_general(options, expected_names):
    model = resolve_model(**options)
    assert [theory.name for theory in iter_supporting_theories(model)] == expected_names
    reversed_theories = iter_supporting_theories(model, general_first=True)
    assert [theory.name for theory in reversed_theories] == expected_names[::-1]
