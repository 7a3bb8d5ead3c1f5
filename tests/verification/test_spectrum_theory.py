"""The theories for inputs with a power-law spectrum, against a recurrence and simulations."""

import numpy as np
import pytest
from helpers import MAX_STANDARD_ERRORS, full, simulate, solve_theory

SIGMA = 0.3
LINEAR = {"scenario": "regression", "sigma": SIGMA}


def compute_exact_linear_errors(n, spectrum, teacher_spectrum, rate, alphas):
    """Return a linear unit's mean ε_g at `alphas`, by iterating its second moments step by step."""
    indices, step_size = np.arange(1.0, n + 1), rate / n
    variances = indices**-spectrum / (indices**-spectrum).mean()
    # The mean squared difference between each component of the student and of the teacher.
    residuals = indices**-teacher_spectrum / (variances * indices**-teacher_spectrum).mean()
    decay_factors = 1 - 2 * step_size * variances + 2 * (step_size * variances) ** 2
    errors = []
    for step in range(1, round(alphas[-1] * n) + 1):
        noise = step_size**2 * variances * (variances @ residuals + n * SIGMA**2)
        residuals = residuals * decay_factors + noise
        if step / n in alphas:
            errors.append(variances @ residuals / (2 * n))
    return np.array(errors)


def get_theory_and_statistics(result, name):
    """Return the theory, the students' mean and its standard error for the observable `name`."""
    return tuple(result[f"{name}_{suffix}"] for suffix in ("theory", "mean", "sem"))


@full
@pytest.mark.parametrize(
    ("n", "spectrum", "rate"), [(12, 1.5, 0.4), (400, 1, 1.2), (1000, 1.5, 0.5), (3000, 0.5, 0.4)]
)
def test_linear_theory_matches_exact_recurrence_at_finite_n(n, spectrum, rate):
    parameters = {"n": n, "spectrum": spectrum, "teacher_spectrum": 0.7, "rate": rate}
    actual = solve_theory(**LINEAR, **parameters, alphas=[1, 5, 12]).eps_g_theory
    expected = compute_exact_linear_errors(**parameters, alphas=[1, 5, 12])
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@full
@pytest.mark.parametrize(
    "extra_options",
    [
        {},
        {"q0": 2, "r0": 0.3},
        {"q0": 2, "r0": "random", "anneal": 3, "decay": 0.1, "bias_rate": 2},
    ],
)
def test_linear_theory_matches_simulation_at_small_n(extra_options):
    options = LINEAR | extra_options
    options |= {"n": 12, "spectrum": 1.5, "teacher_spectrum": 0.7, "rate": 0.4}
    result = simulate(**options, students=10_000, alphas=[1 / 12, 1, 5, 20], no_theory=False)
    for name in ("eps_g", "q"):
        theory, mean, sem = get_theory_and_statistics(result, name)
        assert (abs(mean - theory) < MAX_STANDARD_ERRORS * sem).all()
        assert (abs(mean - 1.1 * theory) > MAX_STANDARD_ERRORS * sem).any()


@full
@pytest.mark.parametrize(
    "model_options",
    [
        {"rule": "perceptron", "lam": 0.05, "decay": 0.02},
        {"rule": "hebb", "q0": 1, "r0": 0.2},
        LINEAR | {"teacher": "erf", "rate": 3, "q0": 0.5},
    ],
    ids=["perceptron", "hebb", "erf"],
)
def test_nonlinear_theory_is_within_2_percent_or_omitted(model_options):
    options = model_options | {"inputs": "gaussian", "n": 600, "alphas": [0.5, 3, 20]}
    result = simulate(**options, spectrum=0.55, teacher_spectrum=0.3, students=150, no_theory=False)
    assert result.eps_g_theory.notnull().any()
    for name in ("eps_g", "q", "r"):
        theory, mean, sem = get_theory_and_statistics(result, name)
        assert not (abs(mean - theory) > 0.02 * abs(theory) + MAX_STANDARD_ERRORS * sem).any()
    # Negative control: the theory for isotropic inputs is outside that tolerance.
    isotropic_theory = solve_theory(**options).eps_g_theory
    tolerance = 0.02 * isotropic_theory + MAX_STANDARD_ERRORS * result.eps_g_sem
    assert (abs(result.eps_g_mean - isotropic_theory) > tolerance).any()


@pytest.mark.parametrize(("spectrum", "suggests_larger_n"), [(0.8, True), (1.5, False)])
def test_error_suggests_larger_n_only_if_theory_would_apply(psim, spectrum, suggests_larger_n):
    line = f"theory --scenario regression --teacher erf --n 200 --spectrum {spectrum}"
    stderr = psim(line, code=2).stderr
    assert "flatter" in stderr and ("larger N" in stderr) == suggests_larger_n
