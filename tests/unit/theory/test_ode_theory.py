"""A theory omits values below the solver's accuracy, and reports why it has diverged."""

import numpy as np
import pytest
from helpers import full, mark_slow_cases, simulate, solve_theory

from perceptron_sim import compare

COMMITTEE = {"scenario": "committee"}


@pytest.mark.parametrize("rate", [0.1, 0.5, 1.5])
def test_exponentially_decaying_error_is_accurate_or_omitted(rate):
    alphas = np.geomspace(1, 1000, 100)
    theory = solve_theory(scenario="regression", sigma=0, rate=rate, alphas=alphas)
    actual = theory.eps_g_theory.values
    expected = np.exp(-rate * (2 - rate) * alphas) / 2
    assert np.isnan(actual[-1]) and "accuracy" in theory.attrs["theory_omission"]
    is_stored = ~np.isnan(actual)
    assert is_stored[expected > 1e-15].all()
    np.testing.assert_allclose(actual[is_stored], expected[is_stored], rtol=1e-3)


@full
@pytest.mark.parametrize(
    "options",
    [
        COMMITTEE | {"teacher": "relu", "rate": 0.3, "alpha_max": 1000},
        COMMITTEE | {"alpha_max": 1000},
        COMMITTEE | {"teacher": "linear", "alpha_max": 1000},
    ],
    ids=["relu", "erf", "linear"],
)
def test_committee_error_below_solver_accuracy_is_omitted(options):
    result = simulate(**options, no_theory=False, students=30)
    ratio = (result.eps_g_mean / result.eps_g_theory).dropna("alpha")
    assert ((ratio > 0.7) & (ratio < 1.5)).all() and result.eps_g_theory.min() < 1e-3
    assert result.eps_g_theory[-1].isnull() and compare(result).passed


@pytest.mark.parametrize(
    "arguments",
    mark_slow_cases(
        [
            "regression --rate 3",
            "committee --teacher relu --rate 1.5",
            "regression --teacher square --rate 0.5",
            "committee --teacher square --rate 0.5",
        ],
        lambda arguments: arguments == "regression --rate 3",
    ),
)
def test_diverging_theory_suggests_lower_rate(psim, arguments):
    stderr = psim(f"theory --alphas 0.001,1000 --scenario {arguments}", code=1).stderr
    assert "lower --rate" in stderr and "stiff" not in stderr
