"""Compare the papers' claims with the theory solver and with the figures' simulations."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from xarray import Dataset

from ..arrays import Array
from ..config.option_parsing import parse_options
from ..config.resolution import resolve_configuration
from ..theory import closed_forms
from ..theory.critical_noise import compute_critical_estimate
from ..theory.solver import solve_model
from . import escape

_ALPHA_GRID = np.geomspace(0.1, 1e4, 101)
_ASYMPTOTIC_ALPHA = 1e6  # large enough for the leading order to be within _VALUE_RTOL
_LIMIT_ALPHA = 1e9  # large enough to distinguish a slowly vanishing error from a residual one
_VALUE_RTOL = 1e-3  # for an asymptotic value, which a finite α only approximates
_CURVE_RTOL = 1e-6  # for a closed form, from which only the ODE solver's error separates a curve
_MAX_STANDARD_ERRORS = 3  # by which a simulated value may deviate from its prediction
_OMEGA = math.cos(0.1 * math.pi)  # the weight noise that inverts as many labels as λ = 0.1


class ClaimCheck(NamedTuple):
    """One row of the table of claims that `psim reproduce` prints."""

    source: str  # the paper, and its equation or figure
    text: str
    expected: str
    actual: str
    holds: bool


def check_claims(datasets: Mapping[str, list[Dataset]] = {}) -> list[ClaimCheck]:
    """Check the papers' claims, and those about the figures in `datasets` (by figure name)."""
    escape_checks = _check_escape_claims(*datasets["escape"]) if "escape" in datasets else ()
    return [*_check_noisy_data_claims(), *_check_clustered_input_claims(), *escape_checks]


def _solve_scenario(alphas: ArrayLike, scenario: str, **options: object) -> dict[str, Array]:
    """Return the theory of each observable at `alphas`, for `scenario` with `options`."""
    parsed_options = parse_options({"scenario": scenario, **options})
    configuration = resolve_configuration(parsed_options, theory_only=True)
    return solve_model(configuration.models[0], np.atleast_1d(alphas).astype(float)).curves


def _solve_error_curve(alphas: ArrayLike, scenario: str, **options: object) -> Array:
    return _solve_scenario(alphas, scenario, **options)["eps_g"]


def _solve_prefactor(exponent: float, scenario: str, **options: object) -> Array:
    """Return α^`exponent` · ε_g at a large α: the prefactor if ε_g ∝ α^(−`exponent`)."""
    error = _solve_error_curve(_ASYMPTOTIC_ALPHA, scenario, **options)
    return error * math.pow(_ASYMPTOTIC_ALPHA, exponent)


def _check_value(
    source: str, text: str, expected: float, actual: ArrayLike, rtol: float = _VALUE_RTOL
) -> ClaimCheck:
    """Check that the single value in `actual` equals `expected` within the tolerance `rtol`."""
    value = np.asarray(actual).item()
    holds = abs(value / expected - 1) < rtol
    return ClaimCheck(source, text, f"{expected:.5g}", f"{value:.5g}", holds)


def _check_curve(source: str, text: str, expected: ArrayLike, actual: ArrayLike) -> ClaimCheck:
    """Check that every element of `actual` equals that of `expected` within `_CURVE_RTOL`."""
    max_error = np.abs(np.divide(actual, expected) - 1).max()
    holds = bool(max_error < _CURVE_RTOL)
    return ClaimCheck(source, text, "exact", f"within {max_error:.0e}", holds)


def _check_condition(source: str, text: str, holds: object, detail: str = "") -> ClaimCheck:
    """Report a qualitative claim. A `detail` replaces "yes" or "no" as its actual value."""
    return ClaimCheck(source, text, "yes", detail or ("yes" if holds else "no"), bool(holds))


def _check_noisy_data_claims() -> Iterator[ClaimCheck]:
    """Check the claims of the 1995 paper, on learning with output noise and weight noise."""
    output_noise_error = _solve_error_curve(_ALPHA_GRID, "output-noise", rule="hebb")
    weight_noise_error = _solve_error_curve(_ALPHA_GRID, "weight-noise", rule="hebb")
    expected_error = closed_forms.hebb_error(_ALPHA_GRID, 0.1)
    yield _check_curve("1995 eq. 6", "Hebb, λ = 0.1", expected_error, output_noise_error)
    expected_error = closed_forms.hebb_error(_ALPHA_GRID, (1 - _OMEGA) / 2)
    text = "Hebb, weight noise: λ = (1 − ω)/2"
    yield _check_curve("1995 eq. 6", text, expected_error, weight_noise_error)
    is_always_lower = (weight_noise_error < output_noise_error).all()
    yield _check_condition("1995 text", "Hebb: weight noise always better", is_always_lower)

    # The paper gives the noiseless prefactor to two decimals.
    prefactor = _solve_prefactor(1, "output-noise", lam=0)
    yield _check_value("1995 eq. 8", "optimal, λ = 0: α ε_g", 0.88, prefactor, rtol=0.005 / 0.88)
    optimal_prefactor = closed_forms.output_noise_prefactor(0.1)
    prefactor = _solve_prefactor(1, "output-noise")
    yield _check_value("1995 eq. 8", "optimal, λ = 0.1: α ε_g", optimal_prefactor, prefactor)
    yield _check_value(
        "1995 eq. 10",
        "optimal, weight noise: √α ε_g",
        closed_forms.weight_noise_prefactor(_OMEGA),
        _solve_prefactor(1 / 2, "weight-noise"),
    )
    optimal = _solve_scenario(_ALPHA_GRID, "output-noise")
    yield _check_curve("1995 text", "optimal: √Q = r", optimal["r"], np.sqrt(optimal["q"]))
    yield _check_noise_crossover(optimal["eps_g"])
    yield _check_critical_estimate()
    prefactor = _solve_prefactor(1, "adaptive")
    yield _check_value("1995 text", "adaptive reaches eq. 8: α ε_g", optimal_prefactor, prefactor)


def _check_noise_crossover(output_noise_error: Array) -> ClaimCheck:
    """Check that the optimal rule's error is lower with weight noise only up to one crossing."""
    log_ratio = np.log(_solve_error_curve(_ALPHA_GRID, "weight-noise") / output_noise_error)
    crossing_indices = np.flatnonzero(np.diff(np.sign(log_ratio)))
    bracket = slice(crossing_indices[0], crossing_indices[0] + 2)
    crossing_alpha = np.exp(np.interp(0, log_ratio[bracket], np.log(_ALPHA_GRID[bracket])))
    holds = log_ratio[0] < 0 and len(crossing_indices) == 1
    detail = f"until α = {crossing_alpha:.0f}"
    return _check_condition("1995 text", "optimal: weight noise first ahead", holds, detail)


def _check_critical_estimate() -> ClaimCheck:
    """Check that ε_g ∝ 1/α for an assumed noise 10% above Λ_c, and is constant 10% below it."""
    critical_estimate = compute_critical_estimate(0.1)
    decade = [_ASYMPTOTIC_ALPHA, 10 * _ASYMPTOTIC_ALPHA]
    error_above = _solve_error_curve(decade, "output-noise", assume_lam=1.1 * critical_estimate)
    error_below = _solve_error_curve(decade, "output-noise", assume_lam=0.9 * critical_estimate)
    decays_above = abs(error_above[0] / error_above[1] - 10) < 0.1
    saturates_below = abs(error_below[0] / error_below[1] - 1) < 0.01
    holds, detail = decays_above and saturates_below, f"Λ_c(0.1) = {critical_estimate:.4g}"
    return _check_condition("1995 text", "ε_g ∝ 1/α just for Λ > Λ_c", holds, detail)


def _check_clustered_input_claims() -> Iterator[ClaimCheck]:
    """Check the claims of the 1996 paper on clustered inputs, by default at ρ = 2 and η = 0.2."""
    hebb = _solve_scenario(_ALPHA_GRID, "clustered")
    yield _check_curve(
        "1996 eq. 4",
        "Hebb's r, D, Q (misprint corrected)",
        closed_forms.hebb_overlaps(_ALPHA_GRID, 2, 0.2),
        [hebb["r"], hebb["d"], hebb["q"]],
    )
    is_increasing = (np.diff([hebb["r"], hebb["d"]]) > 0).all()
    yield _check_condition("1996 text", "Hebb: r and D rise monotonically", is_increasing)
    yield _check_value(
        "1996 eq. 5",
        "Hebb's residual error",
        closed_forms.hebb_residual_error(2, 0.2),
        _solve_error_curve(_ASYMPTOTIC_ALPHA, "clustered"),
    )
    vanishes_at_boundary = all(
        _solve_error_curve(_LIMIT_ALPHA, "clustered", rho=rho, eta=eta) < 1e-4
        for rho, eta in ((0, 0.5), (2, 0), (2, 1))
    )
    is_positive_elsewhere = all(
        _solve_error_curve(_LIMIT_ALPHA, "clustered", rho=rho, eta=eta) > 1e-3
        for rho in (0.5, 2)
        for eta in (0.1, 0.5, 0.9)
    )
    holds = vanishes_at_boundary and is_positive_elsewhere
    yield _check_condition("1996 text", "it is 0 only at ρ = 0, η = 0 or 1", holds)
    alphas = np.linspace(2, 5, 301)  # around the minimum in the paper's figure
    errors = _solve_error_curve(alphas, "clustered")
    is_interior = 0 < errors.argmin() < len(alphas) - 1
    detail = f"{errors.min():.5f} at α = {alphas[errors.argmin()]:.1f}"
    yield _check_condition("1996 fig. 1", "Hebb's ε_g has a minimum", is_interior, detail)

    yield _check_value(
        "1996 eq. 6",
        "perceptron: α^(1/3) ε_g",
        closed_forms.perceptron_prefactor(2, 0.2),
        _solve_prefactor(1 / 3, "clustered", rule="perceptron"),
    )
    prefactor = _solve_prefactor(1, "clustered", rule="adatron")
    yield _check_value("1996 eq. 7", "AdaTron: α ε_g", 1.5, prefactor)
    eta, last_decade = 0.6, slice(-20, None)
    adatron = _solve_scenario(_ALPHA_GRID, "clustered", rule="adatron", rho=1, eta=eta)
    is_above_eta = (adatron["d"][last_decade] > eta).all()
    yield _check_condition("1996 text", "AdaTron, ρ√(1 − η²) = 0.8: D → η from above", is_above_eta)
    is_decreasing = (np.diff(adatron["eps_g"]) < 0).all()
    yield _check_condition("1996 text", "while its ε_g falls monotonically", is_decreasing)


def _check_escape_claims(*datasets: Dataset) -> Iterator[ClaimCheck]:
    """Compare the fitted slope of each panel of the figure `escape` with its prediction."""
    for panel, dataset in zip(escape.PANELS, datasets, strict=True):
        slope, error = escape.fit_slope(panel, dataset)
        predicted = panel.predict_slope(dataset)
        tolerance = _MAX_STANDARD_ERRORS * error + escape.FINITE_SIZE_TOLERANCE * predicted
        holds = abs(slope - predicted) < tolerance
        yield ClaimCheck(
            panel.source, panel.claim, f"{predicted:.4g}", f"{slope:.4g} ± {error:.2g}", holds
        )
