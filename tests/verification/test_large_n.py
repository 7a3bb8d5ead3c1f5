"""The engines against the N → ∞ limit, also at α so large that float32 alone would lose updates."""

import numpy as np
import pytest
from helpers import (
    ENGINES,
    MAX_STANDARD_ERRORS,
    REFERENCE,
    format_curve_id,
    full,
    get_reference_options,
    simulate,
    solve_theory,
)

parametrize_engines = pytest.mark.parametrize("engine", ENGINES)


def is_within_tolerance(result, name, expected, finite_size):
    """Return whether the mean of the observable `name` agrees with `expected` at every α.

    The tolerance is MAX_STANDARD_ERRORS standard errors plus `finite_size` times |expected|. NaN is
    outside any tolerance.
    """
    expected = np.asarray(expected)
    tolerance = MAX_STANDARD_ERRORS * result[f"{name}_sem"] + finite_size * np.abs(expected)
    return bool((np.abs(result[f"{name}_mean"] - expected) <= tolerance).all())


@full
@parametrize_engines
@pytest.mark.parametrize(
    "curve",
    REFERENCE["curves"],
    ids=format_curve_id,
)
def test_simulation_matches_reference_curve(curve, engine):
    options = get_reference_options(curve)
    result = simulate(**options, **ENGINES[engine], alphas=REFERENCE["alpha"][:4])
    # The estimate Λ fluctuates by 1/√N, which biases the rules that use it by about 20/N.
    finite_size = 20 / 1000 if "lam_hat" in curve else 10 / 1000
    for name in curve.keys() - {"model"}:
        assert is_within_tolerance(result, name, curve[name][:4], finite_size)
    # Control: an error of 5% is detected.
    assert not is_within_tolerance(result, "eps_g", 1.05 * np.array(curve["eps_g"][:4]), 10 / 1000)


@full
@pytest.mark.parametrize(("engine", "alpha"), [("weights", 2e4), ("overlaps", 1e5)])
@pytest.mark.parametrize("rule", ["adatron", "adaptive"])
def test_simulation_matches_theory_at_large_alpha(engine, alpha, rule):
    options = {"rule": rule, "lam": 0.1, "n": 1000, "alphas": [alpha / 10, alpha / 2, alpha]}
    result = simulate(**options, **ENGINES[engine], students=8)
    expected = solve_theory(**options).eps_g_theory
    if rule == "adatron":
        assert np.allclose(expected, 0.20758, atol=1e-5)
    assert is_within_tolerance(result, "eps_g", expected, 10 / 1000)
    assert not is_within_tolerance(result, "eps_g", 1.2 * expected, 10 / 1000)


@full
@pytest.mark.parametrize("options", [{"rule": "optimal"}, {"rule": "hebb", "rho": 2, "eta": 0.2}])
def test_engines_agree_when_updates_are_below_float32_resolution(options):
    """At α = 10⁶, adding an update to float32 weights would leave them unchanged."""
    options = options | {"lam": 0.1, "inputs": "gaussian", "n": 8, "alphas": [1e6], "students": 16}
    weights_result = simulate(**options, engine="weights")
    overlaps_result = simulate(**options, engine="overlaps")
    difference = abs(weights_result.eps_g_mean - overlaps_result.eps_g_mean)
    standard_error = np.hypot(weights_result.eps_g_sem, overlaps_result.eps_g_sem)
    assert difference < MAX_STANDARD_ERRORS * standard_error < overlaps_result.eps_g_mean


@full
@parametrize_engines
def test_oracle_tracks_a_drifting_teacher_while_its_norm_diverges(engine):
    options = {"rule": "oracle", "drift": 1.0, "n": 200, "alphas": [10, 3000]}
    result = simulate(**options, **ENGINES[engine], students=16, save_weights=engine == "weights")
    assert result.q[:, -1].min() > 1e100
    assert is_within_tolerance(result, "eps_g", solve_theory(**options).eps_g_theory, 10 / 200)
    if engine == "weights":
        scaled_weights = result.weights / np.abs(result.weights).max("component")
        assert ((scaled_weights * result.teacher).sum("component") > 0).all()


@full
@parametrize_engines
@pytest.mark.parametrize(
    "options",
    [
        {
            "rule": "optimal",
            "lam": 0.05,
            "rate": 0.7,
            "anneal": 2,
            "decay": 0.3,
            "drift": 0.2,
            "omega": 0.9,
        },
        {"rule": "adatron", "rate": 1.5},
        {"rule": "adaptive", "lam": 0.2, "adapt_rate": 0.1, "assume_lam": 0.3},
    ],
    ids=["all", "rate", "adapt_rate"],
)
def test_simulation_matches_theory_with_non_default_rates(options, engine):
    result = simulate(**options, **ENGINES[engine], alphas=[1, 5, 20], no_theory=False)
    assert is_within_tolerance(result, "eps_g", result.eps_g_theory, 10 / 1000)
    assert is_within_tolerance(result, "q", result.q_theory, 20 / 1000)
    assert not is_within_tolerance(result, "eps_g", 1.08 * result.eps_g_theory, 10 / 1000)
