"""Skipping the examples that cause no update leaves the distribution of the students unchanged."""

import numpy as np
import pytest
from helpers import (
    MAX_STANDARD_ERRORS,
    assert_same_run,
    full,
    nan_safe_max,
    simulate,
)
from reference_comparison import compute_mean_z_scores, compute_variance_z_scores

from perceptron_sim import BadInput, PsimError, learning_rule, optimal_weight
from perceptron_sim.kernels import user_functions

CHAIN = {"inputs": "gaussian"}
MODELS = {
    "optimal": {"lam": 0.1},
    "noiseless optimal": {},
    "adatron": {"rule": "adatron"},
    "clusters": {"lam": 0.1, "rho": 1.5, "eta": 0.4},
    "bias": {"rule": "adatron", "rho": 1.0, "eta": 0.4, "balance": 0.7, "bias_rate": 0.5},
    "schedule": {"lam_schedule": [(0, 0.1), (300, 0.02)]},
}


def compute_skipping_z_score(options, student_count):
    """Return the maximum z-score between moments of ln ε_g and ln Q with and without skipping."""
    options = CHAIN | {"n": 10, "alphas": [200, 600], "students": student_count} | options
    results = simulate(**options), simulate(**options, seed=2, no_skip=True)
    small_run_options = options | {"students": 50}
    unskipped_result = simulate(**small_run_options, no_skip=True)
    assert not simulate(**small_run_options).equals(unskipped_result), "no example was skipped"
    z_scores = []
    for name in ("eps_g", "q"):
        samples = np.log([result[name] + 1e-12 for result in results])
        z_scores.append(compute_mean_z_scores(samples, min_error=1e-12))
        z_scores.append(compute_variance_z_scores(samples, min_error=1e-12))
    return nan_safe_max(z_scores)


@full
@pytest.mark.parametrize("case", MODELS)
def test_skipping_preserves_the_distribution(case):
    student_count = 100_000 if case == "optimal" else 15_000
    assert compute_skipping_z_score(MODELS[case], student_count) < MAX_STANDARD_ERRORS


def create_windowed_rule(half_width):
    """Return the optimal rule as a user-defined rule with the window |h| ≤ half_width·√(1 − Q)."""

    def window(one_minus_q):
        return -half_width * one_minus_q**0.5, half_width * one_minus_q**0.5

    @learning_rule(q0=0, window=window)
    def rule(h, one_minus_q, lam):
        return optimal_weight(h, one_minus_q, lam, 1.0)

    return rule


@full
def test_user_defined_window_is_used_and_validated(monkeypatch):
    options = {"rule": create_windowed_rule(7.0), "lam": 0.1}
    assert compute_skipping_z_score(options, 15_000) < MAX_STANDARD_ERRORS
    with pytest.raises(BadInput, match="outside its window"):
        simulate(**CHAIN, rule=create_windowed_rule(5.0), lam=0.1)
    # Control: without validation, a window that is too narrow changes the distribution.
    monkeypatch.setattr(user_functions, "validate_window", lambda *_: None)
    options = {"rule": create_windowed_rule(2.0), "lam": 0.1}
    assert compute_skipping_z_score(options, 15_000) > MAX_STANDARD_ERRORS


@full
def test_error_matches_the_asymptote_up_to_alpha_1e9():
    """The optimal rule at λ = 0.1 has ε_g → 1.8336/α."""
    result = simulate(**CHAIN, lam=0.1, alphas=[1e6, 1e9])
    mean, sem = result.eps_g_mean, result.eps_g_sem
    z_scores = abs(result.alpha * mean - 1.8336) / (result.alpha * sem)
    assert (z_scores < MAX_STANDARD_ERRORS + 0.01 * mean / sem).all()
    assert (sem < 0.005 * mean).all()


@full
def test_result_is_independent_of_threads_shards_recorded_alphas_and_resumption():
    options = CHAIN | {"n": 50, "students": 150, "alphas": [30, 70, 1e3, 1e7]}
    options |= {"lam_schedule": [(0, 0.1), (500, 0.3), (2e5, 0.05)]}
    expected = simulate(**options, threads=1)
    assert_same_run(simulate(**options, threads=3), expected)

    shard = simulate(**options, shard="6/7")
    assert shard.eps_g.equals(expected.eps_g.sel(student=shard.student))

    regridded = simulate(**options | {"alphas": [70, 77.7, 500, 12_345, 1e7, 2e7], "students": 3})
    assert regridded.eps_g.sel(alpha=[70, 1e7]).equals(expected.eps_g[:3].sel(alpha=[70, 1e7]))

    for stop_count in range(1000):
        thread_count = 1 + stop_count % 2
        try:
            resumed = simulate(**options, output="a.h5", time_limit="0.001s", threads=thread_count)
            break
        except PsimError:
            continue
    assert stop_count > 0  # the exact count depends on the machine's speed
    assert_same_run(resumed, expected)
