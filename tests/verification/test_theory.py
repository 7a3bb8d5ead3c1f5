"""The theory of one sign unit, against independent values and the papers' formulas and claims."""

import math

import numpy as np
import pytest
from helpers import (
    REFERENCE,
    format_curve_id,
    full,
    get_reference_options,
    mark_slow_cases,
    simulate,
    solve_theory,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import perceptron_sim
from perceptron_sim.papers.claims import check_claims
from perceptron_sim.quadrature.normal import disagreement_probability
from perceptron_sim.theory import closed_forms
from perceptron_sim.theory.critical_noise import compute_critical_estimate

ALPHA_GRID = np.geomspace(1e-3, 1e6, 28)
OMEGA = math.cos(0.1 * math.pi)


def solve_eps_g(alphas, **options):
    return solve_theory(**options, alphas=alphas).eps_g_theory.values


@pytest.mark.parametrize(
    "curve",
    mark_slow_cases(
        REFERENCE["curves"], lambda curve: curve["model"]["rule"] == "optimal", format_curve_id
    ),
)
def test_theory_matches_reference_curves(curve):
    result = solve_theory(**get_reference_options(curve), alphas=REFERENCE["alpha"])
    for name in curve.keys() - {"model"}:
        np.testing.assert_allclose(result[f"{name}_theory"], curve[name], rtol=1e-6, err_msg=name)


@settings(max_examples=25)
@given(st.floats(0, 0.49), st.floats(0.05, 1), st.floats(0.01, 100))
def test_hebb_with_noise_matches_closed_form(lam, omega, rate):
    actual = solve_eps_g(ALPHA_GRID, rule="hebb", lam=lam, omega=omega, rate=rate)
    np.testing.assert_allclose(actual, closed_forms.hebb_error(ALPHA_GRID, lam, omega), rtol=1e-7)


@settings(max_examples=25)
@given(st.floats(0.1, 8), st.floats(-1, 1))
def test_hebb_on_clusters_matches_closed_form(rho, eta):
    result = solve_theory(rule="hebb", rho=rho, eta=eta, q0=1, alphas=ALPHA_GRID)
    overlaps = closed_forms.hebb_overlaps(ALPHA_GRID, rho, eta)
    for name, expected in zip(("r", "d", "q"), overlaps, strict=True):
        np.testing.assert_allclose(result[f"{name}_theory"], expected, rtol=1e-7, atol=1e-10)


@full
@pytest.mark.parametrize(("lam", "omega"), [(0, 1), (0.1, 1), (0.37, 1), (0, 0.6), (0.2, 0.99)])
def test_optimal_rule_matches_one_dimensional_integral(lam, omega):
    """Under the optimal rule dr²/dα = ⟨F²⟩, so α is an integral over the angle to the teacher."""

    def compute_alpha_derivative(log_tangent):
        """Return |dα/d ln tan(angle)|."""
        sine_squared = 1 / (1 + np.exp(-2 * log_tangent))
        r_squared = 1 / (1 + np.exp(2 * log_tangent))
        # The variance of the noisy teacher's field, conditional on the student's field x.
        variance = 1 - omega**2 + omega**2 * sine_squared
        slope = omega * np.sqrt(r_squared / variance)
        # The grid covers x or t = slope · x, whichever varies faster.
        grid, spacing = np.linspace(-12, 12, 1201, retstep=True)
        x, t = (grid / slope, grid) if slope > 1 else (grid, grid * slope)
        kernel = stats.norm.pdf(t) ** 2 / (lam + (1 - 2 * lam) * stats.norm.cdf(t))
        average = 2 * (stats.norm.pdf(x) * kernel).sum() * spacing / max(slope, 1)
        mean_square_update = ((1 - 2 * lam) * omega * sine_squared) ** 2 / variance * average
        return 2 * r_squared * sine_squared / mean_square_update

    alphas = np.array([0.7, 30, 1e6])
    for rule in ("optimal", "oracle"):
        angles = np.pi * solve_eps_g(alphas, rule=rule, lam=lam, omega=omega)
        integrals = [
            integrate.quad(compute_alpha_derivative, log_tangent, 20, epsrel=1e-10)[0]
            for log_tangent in np.log(np.tan(angles))
        ]
        np.testing.assert_allclose(integrals, alphas, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "exponent", "prefactor", "tolerance"),
    [
        ({"rule": "optimal"}, 1, 0.8834, 1e-4),
        ({"rule": "hebb"}, 1 / 2, 0.398942, 1e-5),
        ({"rule": "perceptron"}, 1 / 3, 0.278069, 1e-4),
        ({"rule": "adatron"}, 1, 3 / 2, 1e-4),
        ({"rule": "adatron", "rate": 1.5}, 1, 4 / 3, 1e-4),
        (
            {"rule": "adaptive-omega", "omega": OMEGA},
            1 / 2,
            closed_forms.weight_noise_prefactor(OMEGA),
            1e-4,
        ),
    ],
)
def test_asymptotic_prefactor_matches_published_value(options, exponent, prefactor, tolerance):
    actual = solve_eps_g([1e6], **options) * 1e6**exponent
    assert actual == pytest.approx(prefactor, rel=tolerance)


@full
def test_oracle_residual_error_scales_as_cube_root_of_drift():
    drift = 1e-8
    prefactor = solve_eps_g([1e5], rule="oracle", drift=drift) / drift ** (1 / 3)
    assert prefactor == pytest.approx(0.447, abs=1e-3)


@full
def test_all_claims_of_the_papers_hold():
    claims = {claim.text: claim for claim in check_claims()}
    assert [text for text, claim in claims.items() if not claim.holds] == []
    assert claims["optimal: weight noise first ahead"].actual == "until α = 43"
    assert claims["Hebb's ε_g has a minimum"].actual == "0.26976 at α = 3.3"
    assert claims["Hebb's residual error"].actual == "0.27736"
    assert claims["optimal, λ = 0: α ε_g"].actual == "0.8834"


@pytest.mark.parametrize(
    ("orthogonal_separation", "expected_sign"),
    [(0.3, 1), (0.7, 1), (0.95, 1), (1.05, -1), (2, -1)],
)
def test_adatron_d_approaches_eta_from_predicted_side(orthogonal_separation, expected_sign):
    """The sign of D − η changes where `orthogonal_separation` = ρ √(1 − η²) is 1."""
    result = solve_theory(rule="adatron", rho=orthogonal_separation / 0.8, eta=0.6, alpha_max=3000)
    assert np.sign(result.d_theory[-1] - 0.6) == expected_sign
    assert (np.diff(result.eps_g_theory) < 0).all()


def test_misprinted_equation_4_underestimates_q_by_12_percent():
    teacher_term = np.sqrt(2 / np.pi) * np.exp(-0.08)
    axis_term = 2 * math.erf(0.4 / np.sqrt(2))
    misprinted_axis_term = 2 * math.erf(0.4 / 2)
    printed_q = misprinted_axis_term * (0.2 * teacher_term + axis_term)
    printed_q += teacher_term * (teacher_term + 0.2 * axis_term)
    theory = solve_theory(rule="hebb", rho=2, eta=0.2, q0=1, alphas=[1e6])
    actual_q = theory.q_theory.item() / 1e12  # per α², as is `printed_q`
    assert 0.11 < 1 - printed_q / actual_q < 0.14


def test_critical_estimate_matches_reference_and_increases_with_lam(psim):
    lines = psim("critical-estimate 0.1 0.3 0 0.5").stdout.splitlines()
    expected = [*REFERENCE["critical_estimate"].items(), (0, 0), (0.5, 0.5)]
    np.testing.assert_allclose(np.loadtxt(lines), np.array(expected, float), rtol=1e-6)
    noise_levels = (1e-3, 0.02, 0.0999, 0.1, 0.4998, 0.49995)
    estimates = [compute_critical_estimate(lam) for lam in noise_levels]
    assert (np.diff(estimates) > 0).all()
    assert "at most 0.5" in psim("critical-estimate 0.6", code=2).stderr


@full
@settings(max_examples=30)
@given(st.floats(0.05, 3.1), st.floats(-3, 3), st.floats(-3, 3))
def test_disagreement_probability_matches_quadrature(angle, student_mean, teacher_mean):
    def compute_error_density(y):
        conditional_mean = teacher_mean + np.cos(angle) * (y - student_mean)
        error_probability = stats.norm.cdf(-np.sign(y) * conditional_mean / np.sin(angle))
        return stats.norm.pdf(y - student_mean) * error_probability

    expected = sum(
        integrate.quad(compute_error_density, *interval, epsabs=1e-11)[0]
        for interval in ((-12, 0), (0, 12))
    )
    actual = disagreement_probability(student_mean, teacher_mean, np.cos(angle), np.sin(angle))
    assert actual == pytest.approx(expected, abs=1e-8)


def test_theory_command_prints_asymptote_and_stores_same_curve_as_simulation(psim):
    assert "1.8336/α" in psim("theory --scenario output-noise -o theory.h5").stdout
    theory = perceptron_sim.load("theory.h5")
    simulation = simulate(lam=0.1, students=2, no_theory=False)
    np.testing.assert_array_equal(theory.eps_g_theory, simulation.eps_g_theory)
    assert "student" not in theory.dims
    assert "asymptote" not in psim("theory --scenario output-noise --rule perceptron").stdout


@full
def test_simulation_is_stored_if_theory_fails(psim, tmp_path):
    (tmp_path / "r.py").write_text("def f(x, n):\n    return n / 1000\n")  # The theory has N = ∞.
    arguments = "--scenario output-noise --rule r.py:f --inputs gaussian --alpha-max 1"
    assert "simulation is kept" in psim(f"run {arguments} -o a.h5").stderr
    result = perceptron_sim.load("a.h5")
    assert np.isfinite(result.eps_g).all() and np.isnan(result.eps_g_theory).all()
    assert "theory" in psim("compare a.h5", code=2).stderr
    assert "nan or inf" in psim(f"theory {arguments}", code=1).stderr


@full
@pytest.mark.parametrize(
    "options",
    [
        {"rule": "adaptive-omega"},  # The estimate of ω converges to 1 within rounding error.
        {"rule": "adaptive-omega", "lam": 0.01, "drift": 0.1},  # r decays to rounding error.
        {"rule": "perceptron", "lam": 0.1, "rho": 2, "eta": 0},  # D = 0 is unstable.
    ],
)
def test_ill_conditioned_model_at_large_alpha_is_independent_of_grid(options):
    single_point, curve = solve_eps_g([1e6], **options), solve_eps_g(ALPHA_GRID, **options)
    assert single_point == pytest.approx(curve[-1], rel=1e-6)


def test_optimal_rule_is_delayed_while_labels_are_pure_noise():
    delayed = solve_eps_g([1, 5, 7, 105], rule="optimal", lam_schedule=[(0, 0.5), (5, 0.1)])
    undelayed = solve_eps_g([2, 100], rule="optimal", lam=0.1)
    np.testing.assert_allclose(delayed, [0.5, 0.5, *undelayed], rtol=1e-8)


MODELS_WITH_ASYMPTOTE = {
    "Hebb": {"rule": "hebb", "lam": 0.1, "omega": 0.9},
    "Hebb residual error": {"rule": "hebb", "rho": 2, "eta": 0.2, "lam": 0.1},
    "perceptron": {"rule": "perceptron", "rho": 2, "eta": 0.2},
    "AdaTron": {"rule": "adatron", "rho": 2, "eta": 0.2},
    "AdaTron at rate 2": {"rule": "adatron", "rate": 2},
    "optimal with a noise schedule": {"lam_schedule": [(0, 0.3), (5, 0.1)]},
    "oracle": {"rule": "oracle", "omega": 0.9},
    "adaptive": {"rule": "adaptive", "lam": 0.2},
    "adaptive-omega": {"rule": "adaptive-omega", "omega": 0.9},
}
MODELS_WITHOUT_ASYMPTOTE = {
    "noisy perceptron": {"rule": "perceptron", "lam": 0.1},
    "misspecified noise": {"lam": 0.1, "assume_lam": 0.3},
    "output and weight noise": {"lam": 0.1, "omega": 0.9},
    "clusters": {"rho": 1},
    "optimal at rate 0.5": {"rate": 0.5},
    "rate schedule": {"rule": "hebb", "schedule": {"rate": [(0, 1), (1, 2)]}},
    "target noise": {"rule": "hebb", "sigma": 1},
    "constant noise estimate": {"rule": "adaptive", "adapt_rate": 0},
}
ASYMPTOTE_CASES = MODELS_WITH_ASYMPTOTE | MODELS_WITHOUT_ASYMPTOTE


@pytest.mark.parametrize(
    "case", mark_slow_cases(ASYMPTOTE_CASES, lambda case: case in ("Hebb", "misspecified noise"))
)
def test_asymptote_is_returned_only_where_it_matches_theory(case):
    theory = solve_theory(**ASYMPTOTE_CASES[case], alphas=[1e8])
    asymptote = closed_forms.find_asymptote(theory.attrs)
    assert (asymptote is None) == (case in MODELS_WITHOUT_ASYMPTOTE)
    if asymptote is not None:
        assert asymptote(1e8) == pytest.approx(theory.eps_g_theory.item(), rel=1e-3)


@full
def test_sweep_theory_is_independent_of_thread_count():
    options = {"sweep": {"lam": "0:0.4:100"}, "students": 1, "n": 10, "inputs": "gaussian"}
    serial = simulate(**options, no_theory=False, threads=1)
    parallel = simulate(**options, no_theory=False, threads=2)
    assert serial.equals(parallel) and np.isfinite(serial.eps_g_theory).all()
