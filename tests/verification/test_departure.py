"""`theory_holds_until` is the α at which the students' mean ε_g deviates from the theory by 10%."""

import json
import math

import pytest
from helpers import full, simulate, solve_theory

from perceptron_sim import compare

COMMITTEE = {"scenario": "committee"}
SQUARE = {"scenario": "regression", "teacher": "square"}
DEPARTURE_TOLERANCE = 0.3  # relative to the measured departure
STUDENT_COUNT = 512
UNSTABLE_MODELS = {
    "symmetric": COMMITTEE | {"r0": 0},
    "nearly symmetric": COMMITTEE | {"r0": 1e-6},
    "small random initial weights": COMMITTEE | {"r0": "random", "q0": 1e-4},
    "small random initial weights, low rate": COMMITTEE
    | {"r0": "random", "q0": 1e-4, "rate": 0.5, "alpha_max": 300},
    "phase retrieval": SQUARE
    | {"sigma": 0.01, "normalize": True, "r0": 0.01848, "rate": 0.1, "n": 3000, "alpha_max": 50},
    "batches with normalization": SQUARE
    | {"r0": "random", "normalize": True, "batch": 200, "alpha_max": 40},
    "overparameterized": COMMITTEE | {"units": 3, "rate": 0.5, "n": 200, "alpha_max": 400},
    "four units": COMMITTEE | {"teacher_units": 4, "r0": 0, "n": 200, "alpha_max": 200},
    "relu": COMMITTEE | {"teacher": "relu", "r0": 0, "n": 500, "alpha_max": 60},
    "learnt heads": COMMITTEE
    | {"r0": "random", "head_rate": 1, "rate": 0.5, "n": 300, "alpha_max": 150},
    "biases": COMMITTEE | {"r0": "random", "bias_rate": 1, "rate": 1, "n": 300},
    "momentum": COMMITTEE | {"r0": 0, "momentum": 0.5, "batch": 10, "rate": 0.5, "n": 300},
    "four units with momentum and averaging": COMMITTEE
    | {"teacher_units": 4, "r0": 0, "momentum": 0.5, "average": 10, "n": 100, "alpha_max": 150},
    "task switch": COMMITTEE | {"switch": 100, "rate": 1, "n": 300, "alpha_max": 250},
    "no linear instability": SQUARE
    | {"teacher": "he3", "rule": "correlation", "normalize": True, "r0": 0, "rate": 0.1}
    | {"alpha_max": 250},
}
# Models whose theory is still at a saddle point at `alpha_max`.
SADDLE_POINT_MODELS = {
    "overparameterized": COMMITTEE | {"units": 3, "rate": 0.5, "alpha_max": 1000},
    "random initial weights": COMMITTEE | {"r0": "random", "rate": 1, "alpha_max": 500},
    "small N": COMMITTEE | {"r0": 0, "n": 30, "alpha_max": 500},
    "four units": COMMITTEE | {"r0": 0, "teacher_units": 4, "n": 300, "alpha_max": 2000},
    "phase retrieval": SQUARE | {"r0": "random"},
    "relu": COMMITTEE | {"teacher": "relu", "r0": 0, "alpha_max": 150},
}


def measure_departure(result):
    """Return the first recorded α at which the mean ε_g deviates from the theory by 10%."""
    has_departed = abs(result.eps_g_mean / result.eps_g_theory - 1) > 0.1
    assert has_departed.any()
    return result.alpha[has_departed][0].item()


def is_within_tolerance(predicted, measured):
    return abs(predicted / measured - 1) < DEPARTURE_TOLERANCE


@full
@pytest.mark.parametrize("case", UNSTABLE_MODELS)
def test_validity_limit_is_within_30_percent_of_measured_departure(case):
    sampling = {"students": STUDENT_COUNT, "spacing": "linear", "points": 100, "means_only": True}
    result = simulate(**UNSTABLE_MODELS[case], **sampling, no_theory=False)
    measured, predicted = measure_departure(result), result.theory_holds_until.item()
    assert is_within_tolerance(predicted, measured), (predicted, measured)
    for control in (predicted / 2, math.inf, math.nan):
        assert not is_within_tolerance(control, measured)


@full
def test_validity_limit_matches_measured_departure_with_spectrum():
    options = SQUARE | {"r0": "random", "n": 1200, "spectrum": 0.2, "alpha_max": 25}
    result = simulate(**options, students=64, spacing="linear", points=25, no_theory=False)
    assert is_within_tolerance(result.theory_holds_until.item(), measure_departure(result))


@full
@pytest.mark.parametrize("case", SADDLE_POINT_MODELS)
def test_validity_limit_precedes_escape_from_saddle_point(case):
    options = SADDLE_POINT_MODELS[case]
    result = simulate(**options, no_theory=False)
    limit = result.theory_holds_until.item()
    has_escaped = abs(result.eps_g_mean / result.eps_g_theory - 1) > 0.2
    assert has_escaped[-1] and limit < result.alpha[has_escaped][0] < 2 * limit
    assert compare(result).passed
    assert not compare(result.drop_vars("theory_holds_until")).passed
    resampled = simulate(**options, no_theory=False, seed=2, students=2, points=3)
    assert resampled.theory_holds_until == limit


@full
def test_validity_limit_of_32_symmetric_units_matches_published_growth_rate():
    """The limit grows as ln N/(2λ), with Saad and Solla's growth rate λ for a small rate."""
    unit_count, rate = 32, 1e-3
    options = COMMITTEE | {"r0": 0, "teacher_units": unit_count, "rate": rate, "alpha_max": 1e7}
    limits = solve_theory(**options, sweep={"n": [10**5, 10**9]}).theory_holds_until.values
    growth_rate = 2 * rate * unit_count / math.pi
    growth_rate /= (2 * unit_count - 1) ** 0.5 * (2 * unit_count + 1) ** 1.5
    assert limits[1] - limits[0] == pytest.approx(math.log(10**4) / (2 * growth_rate), rel=0.05)


@full
def test_tune_simulates_beyond_validity_limit(psim):
    line = "tune --scenario committee --r0 random --over rate=0.1:3 --at 300 --seed 1 --json"
    report = json.loads(psim(line).stdout)
    assert 1.5 < report["best"]["rate"] < 2.1 and "students" in report["method"]


@full
def test_tune_simulates_for_nearly_symmetric_initial_overlaps(psim):
    line = "tune --scenario committee --r0 1e-6 --n 1000 --over rate=0.2:2.2 --at 120"
    report = json.loads(psim(f"{line} --students 32 --seed 1 --json").stdout)
    assert 1.5 < report["best"]["rate"] < 1.9 and 2e-5 < report["eps_g"] < 2e-4


@full
def test_tune_simulates_if_theory_stays_at_saddle_point(psim):
    line = "tune --scenario regression --teacher square --r0 random --normalize --at 100"
    report = json.loads(psim(f"{line} --over rate=0.001:0.15 --students 32 --seed 1 --json").stdout)
    assert "students" in report["method"] and report["eps_g"] < 0.01 and not report["on_a_bound"]
