"""The error rates of `compare`, and the exponents and standard errors of `fit`."""

import json
import math

import numpy as np
import pytest
from helpers import full, simulate
from scipy import stats

from perceptron_sim import compare, fit

MODELS = {
    "default": {"lam": 0.1},
    "Gaussian, N = 100": {"lam": 0.1, "inputs": "gaussian", "n": 100},
    "N = 20": {"lam": 0.1, "n": 20, "alpha_max": 10, "points": 12},
    "Hebb": {"rule": "hebb", "lam": 0.1, "inputs": "gaussian"},
    "clustered": {"scenario": "clustered", "n": 300, "alpha_max": 20},
    "regression": {"scenario": "regression"},
}
FALSE_POSITIVE_CASES = [*((name, 3) for name in MODELS if name != "N = 20"), ("default", 20)]


def simulate_replicates(options, student_count, replicate_count):
    """Return independent results of `student_count` students each, as slices of a single run.

    `compare` and `fit` recompute the means of each slice.
    """
    pooled = simulate(**options, students=student_count * replicate_count, no_theory=False)
    return [
        pooled.isel(student=slice(offset, None, replicate_count))
        for offset in range(replicate_count)
    ]


def scale_errors(result, factor):
    """Return `result` with the simulated ε_g multiplied by `factor`, and the theory unchanged."""
    names = ("eps_g", "eps_g_mean", "eps_g_sem")
    return result.assign({name: result[name] * factor for name in names})


@full
@pytest.mark.parametrize(
    ("model_name", "student_count"),
    FALSE_POSITIVE_CASES,
)
def test_compare_false_positive_rate_is_at_most_1_percent(model_name, student_count):
    replicates = simulate_replicates(MODELS[model_name], student_count, 100)
    failure_count = sum(not compare(result).passed for result in replicates)
    assert failure_count <= stats.binom.isf(1e-3, len(replicates), 0.01)


@full
@pytest.mark.parametrize("model_name", MODELS)
def test_compare_tolerates_finite_size_bias_with_many_students(model_name):
    (result,) = simulate_replicates(MODELS[model_name], 1000, 1)
    assert compare(result).passed


@full
@pytest.mark.parametrize("student_count", [20, 100])
def test_compare_detects_5_percent_deviation(student_count):
    factors = (0.95, 1, 1.05, np.nan)
    for result in simulate_replicates(MODELS["default"], student_count, 100 // student_count):
        verdicts = [compare(scale_errors(result, factor)).passed.item() for factor in factors]
        assert verdicts == [False, True, False, False]


def test_compare_detects_25_percent_deviation_at_small_n():
    result = simulate(
        lam=0.1, n=20, inputs="gaussian", students=1000, alpha_max=10, no_theory=False
    )
    assert compare(result).passed
    assert not compare(scale_errors(result, 1.25)).passed


@full
def test_fit_recovers_known_exponents(psim):
    options = {"inputs": "gaussian", "n": 200, "students": 64, "alpha_max": 1e4}
    simulate(**options, sweep={"rule": ["optimal", "hebb", "perceptron"]}, output="a.h5")
    fits = json.loads(psim("fit a.h5 --json").stdout)["fits"]
    for curve_fit, expected_exponent in zip(fits, (-1, -1 / 2, -1 / 3), strict=True):
        tolerance = 4.5 * curve_fit["exponent_error"] + 0.003
        assert abs(curve_fit["exponent"] - expected_exponent) < tolerance < 0.03
        assert curve_fit["verdict"] == "a power law"
    assert fits[0]["prefactor"] == pytest.approx(0.8834, rel=0.1)
    simulate(**options, rule="perceptron", lam=0.1, means_only=True, output="b.h5")
    assert "levelled off near 0.20" in psim("fit b.h5").stdout
    assert "levelled" not in psim("fit a.h5 --from 0.1 --to 0.3").stdout
    assert "too few" in psim("fit a.h5 --from 9000", code=2).stderr
    reports = json.loads(psim("fit a.h5 b.h5 --json").stdout)
    assert [report["file"] for report in reports] == ["a.h5", "b.h5"]


@full
def test_fit_standard_errors_match_standard_deviation_of_replicates():
    options = {"lam": 0.1, "inputs": "gaussian", "n": 100, "alpha_max": 20}
    reports = [fit(result) for result in simulate_replicates(options, 50, 40)]
    for name in ("exponent", "prefactor"):
        values = np.array([report[name] for report in reports])
        errors = np.array([report[f"{name}_error"] for report in reports])
        assert abs(values.std(ddof=1) / errors.mean() - 1) < 4.5 / math.sqrt(2 * 39)


@full
def test_variance_and_bias_scale_as_1_over_n():
    options = {"lam": 0.1, "inputs": "gaussian", "students": 20_000, "alphas": [2, 5]}
    result = simulate(**options, rule="hebb", sweep={"n": [20, 40, 80, 160]}, no_theory=False)
    for statistic in ("var", "bias"):
        report = fit(result, stat=statistic, against="n", at=2)
        assert abs(report.exponent + 1) < 4.5 * report.exponent_error + 1 / 20 < 1
