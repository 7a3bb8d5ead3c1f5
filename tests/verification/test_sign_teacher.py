"""For a real-valued student, the teacher `sign` gives the target sign(u)."""

import math

import numpy as np
import pytest
from helpers import (
    MAX_STANDARD_ERRORS,
    USER_TANH_ACTIVATION,
    compute_theory_deviation,
    full,
    mark_slow_cases,
    simulate,
)
from literal import FUNCTIONS

SIGN_TEACHER = {"scenario": "regression", "teacher": "sign", "sigma": 0}
# Limits on the size of the Monte Carlo test set.
MAX_INPUT_COUNT = 400_000
MAX_ELEMENT_COUNT = 3 * 10**7


@full
def test_linear_student_converges_to_the_analytic_error():
    options = SIGN_TEACHER | {"activation": "linear", "rate": 0.1, "alphas": [100]}
    result = simulate(**options, no_theory=False)
    assert result.eps_g_theory.item() == pytest.approx((1 - 2 / math.pi) / 1.9, rel=1e-6)
    assert compute_theory_deviation(result, "eps_g", 1e-3) < 1


STUDENT_CASES = {
    "linear": {"activation": "linear"},
    "erf": {"activation": "erf", "sigma": 0.2},
    "tanh": {"activation": "tanh", "bias_rate": 1, "rho": 1, "eta": 0.6},
    "relu": {"activation": "relu", "bias_rate": 1},
    "he3": {"activation": "he3", "rate": 0.002},
    "user-defined": {"activation": USER_TANH_ACTIVATION},
    "two erf units": {"activation": "erf", "units": 2, "teacher_head": 2},
}


@pytest.mark.parametrize("name", mark_slow_cases(STUDENT_CASES, lambda name: name == "linear"))
def test_simulation_agrees_with_the_theory(name):
    options = SIGN_TEACHER | STUDENT_CASES[name] | {"n": 500, "students": 32, "alphas": [1, 10]}
    assert compute_theory_deviation(simulate(**options, no_theory=False), "eps_g", 0.01) < 1


INPUT_CASES = {
    "Gaussian inputs": {"inputs": "gaussian", "n": 12},
    "binary inputs": {"inputs": "binary", "n": 600},
    "ties on the cluster axis": {"inputs": "binary", "n": 600, "rho": 0.01, "eta": 1},
}


@full
@pytest.mark.parametrize("activation", ["linear", "erf"])
@pytest.mark.parametrize("name", INPUT_CASES)
def test_generalization_error_matches_a_monte_carlo_estimate(name, activation):
    options = SIGN_TEACHER | INPUT_CASES[name] | {"activation": activation, "save_weights": True}
    result = simulate(**options, students=8, alphas=[5])
    n = options["n"]
    input_count = min(MAX_INPUT_COUNT, MAX_ELEMENT_COUNT // n)
    rng, shape = np.random.default_rng(0), (input_count, n)
    inputs = rng.normal(size=shape) if name == "Gaussian inputs" else rng.choice([-1.0, 1], shape)
    teacher_fields, student_fields = (
        inputs @ result[key].values.T / n**0.5 for key in ("teacher", "weights")
    )
    g, _ = FUNCTIONS[activation]
    outputs = g(student_fields)

    def compute_deviation(targets):
        """Return the deviation of ε_g from the test loss beyond 1%, in standard errors."""
        losses = ((outputs - targets) ** 2 / 2).mean(axis=1)
        difference = abs(losses.mean() - result.eps_g_mean.item()) - 0.01 * losses.mean()
        return difference / (losses.std() / input_count**0.5)

    assert compute_deviation(np.sign(teacher_fields.round(10))) < MAX_STANDARD_ERRORS
    assert compute_deviation(teacher_fields) > MAX_STANDARD_ERRORS  # negative control
