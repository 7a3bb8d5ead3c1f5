"""Models beyond the papers, against an independent solver's curves and against closed forms."""

import math

import numpy as np
import pytest
from helpers import (
    EXAMPLE_RULES,
    GENERAL_REFERENCE,
    MAX_STANDARD_ERRORS,
    format_curve_id,
    full,
    get_reference_options,
    mark_slow_cases,
    simulate,
    solve_theory,
)
from scipy.special import ndtr

import perceptron_sim

LINEAR = {"scenario": "regression"}
ALPHAS = np.array([0.3, 2, 20, 200])


def solve_eps_g(alphas, **options):
    return solve_theory(**options, alphas=alphas).eps_g_theory.values


def compute_deviations(result, name, expected, finite_size=0.0):
    """Return |mean − `expected`| of the observable `name` at each α, in units of its tolerance.

    The tolerance is MAX_STANDARD_ERRORS standard errors plus `finite_size` times `expected`.
    """
    tolerance = MAX_STANDARD_ERRORS * result[f"{name}_sem"] + finite_size * np.abs(expected)
    return (np.abs(result[f"{name}_mean"] - expected) / tolerance).values


def is_quick_curve(curve):
    return curve["model"].get("teacher") == "linear" or "units" in curve["model"]


@pytest.mark.parametrize(
    "curve", mark_slow_cases(GENERAL_REFERENCE["curves"], is_quick_curve, format_curve_id)
)
def test_theory_matches_general_reference_curves(curve):
    theory = solve_theory(**get_reference_options(curve), alphas=GENERAL_REFERENCE["alpha"])
    uses_qmc = curve["model"]["rule"] == "softmax"
    actual = {"eps_g": theory.eps_g_theory, "gain": theory.get("gain_theory")}
    if "q_theory" in theory:
        actual["q_first_unit"] = theory.q_theory
    else:
        actual["q_first_unit"] = theory.overlap_student_theory[:, 0, 0]
    for name in curve.keys() - {"model"}:
        np.testing.assert_allclose(actual[name], curve[name], rtol=1e-3 if uses_qmc else 1e-6)
    assert ("eps_g_theory_error" in theory) == uses_qmc
    if uses_qmc:
        assert (theory.eps_g_theory_error < 1e-3 * theory.eps_g_theory).all()


@pytest.mark.parametrize("rate", [0.1, 1.9, 2.1])
def test_linear_unit_matches_closed_form(rate):
    alphas = ALPHAS[:3]
    fixed_point = rate * 0.3**2 / (2 * (2 - rate))
    expected = fixed_point + (0.5 - fixed_point) * np.exp(-rate * (2 - rate) * alphas)
    actual = solve_eps_g(alphas, **LINEAR, sigma=0.3, rate=rate)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_diverging_sweep_point_is_recorded_as_failure(psim):
    line = "regression --n 50 --students 4 --alphas 1,1000 --sweep rate=1,3 -o a.h5"
    assert "at rate = 3.0" in psim(line, code=1).stderr
    result = perceptron_sim.load("a.h5")
    is_finite = np.isfinite(result.eps_g).all("student")
    assert is_finite.values.tolist() == [[True, True], [True, False]]
    assert np.isnan(result.eps_g_theory[1, 1]) and "diverged" in result.failure.values[1]


@full
def test_linear_unit_with_optimal_rate_schedule_reaches_known_error():
    @perceptron_sim.learning_rule(state={"predicted_error": 0.5})
    def optimal_schedule(label, output, predicted_error):
        rate = 2 * predicted_error / (2 * predicted_error + 0.25)
        error_change = -2 * rate * predicted_error + rate * rate * (predicted_error + 0.125)
        return rate * (label - output), error_change

    theory = solve_theory(**LINEAR, sigma=0.5, rate=1, rule=optimal_schedule, alphas=[20])
    errors = [theory.eps_g_theory, theory.predicted_error_theory]
    np.testing.assert_allclose(errors, 0.00777084, rtol=1e-6)


@full
def test_erf_unit_converges_only_below_critical_rate():
    critical_rate = math.pi * math.sqrt(5 / 3)
    options = LINEAR | {"teacher": "erf", "sigma": 0}
    subcritical = solve_eps_g([300, 600], **options, rate=0.98 * critical_rate)
    supercritical = solve_eps_g([300, 600], **options, rate=1.02 * critical_rate)
    assert subcritical[1] < 0.01 * subcritical[0]
    assert supercritical[1] > 0.9 * supercritical[0] > 1e-4


@full
def test_phase_retrieval_converges_to_known_residual_error():
    options = LINEAR | {"teacher": "square", "normalize": True, "sigma": 0.5}
    for rate in (0.02, 0.05):
        expected = rate * 0.25 / (1 - 6 * rate)
        actual = solve_eps_g([3000], **options, rate=rate, r0=0.9)
        assert actual == pytest.approx(expected, rel=1e-6)


@full
def test_perceptron_converges_to_known_overlap_with_reversed_wedge():
    options = {"teacher": f"{EXAMPLE_RULES}:reversed_wedge", "activation": "sign"}
    theory = solve_theory(**options, rule="perceptron", q0=1, alphas=[1e4])
    assert theory.r_theory.item() == pytest.approx(1 - 2 * math.exp(-(1.5**2) / 2), rel=1e-6)


@full
def test_normalized_perceptron_with_optimal_annealing_has_known_asymptote():
    options = {"rule": "perceptron", "normalize": True, "anneal": 2 * math.sqrt(2 * math.pi)}
    assert 1e7 * solve_eps_g([1e7], **options) == pytest.approx(4 / math.pi, rel=1e-4)


@full
def test_hebb_on_cluster_labels_matches_closed_form():
    actual = solve_eps_g(ALPHAS, rule="hebb", teacher="cluster", rho=1.3)
    np.testing.assert_allclose(actual, ndtr(-1.3 / np.sqrt(1 + 1 / (ALPHAS * 1.3**2))), rtol=1e-6)


@full
@pytest.mark.parametrize("units", [2, 3, 16])
def test_committee_plateau_matches_closed_form(units):
    options = {"scenario": "committee", "teacher_units": units, "r0": 0, "rate": 1e-3 / units}
    plateau = units / math.pi * (math.pi / 6 - units * math.asin(1 / (2 * units)))
    assert solve_eps_g([1e5 * units**2], **options) == pytest.approx(plateau, rel=2e-3)


@full
def test_overlap_engine_matches_theory_on_plateau_and_down_to_1e_minus_10():
    options = {"scenario": "committee", "students": 16, "no_theory": False}
    plateau = simulate(**options, r0=0, n=10**4, rate=0.2, alphas=[50, 200])
    assert (compute_deviations(plateau, "eps_g", plateau.eps_g_theory, 0.002) < 1).all()
    assert (compute_deviations(plateau, "eps_g", 1.05 * plateau.eps_g_theory, 0.002) > 1).all()

    result = simulate(**options, n=5000, alphas=np.arange(20, 400, 20))
    # The theory is omitted below the solver's accuracy of about 10⁻⁸. Extrapolate it exponentially.
    log_theory = np.log(result.eps_g_theory.dropna("alpha"))
    slope, intercept = np.polyfit(log_theory.alpha[-2:], log_theory[-2:], 1)
    theory = result.eps_g_theory.fillna(np.exp(intercept + slope * result.alpha))
    theory = theory.where(theory > 1e-12, drop=True)
    assert log_theory[-1] < math.log(1e-7) and theory[-1] < 1e-10
    log_ratios = np.log(result.eps_g / theory)
    sem = log_ratios.std("student") / math.sqrt(options["students"])
    assert (abs(log_ratios.mean("student")) < MAX_STANDARD_ERRORS * sem + 0.03).all()
    assert log_ratios.std("student").max() < 0.5


@full
@pytest.mark.parametrize("scenario", ["regression", "committee", "multiclass"])
def test_default_scenario_passes_compare(psim, scenario):
    psim(f"{scenario} --seed 1 -o a.h5")
    psim("compare a.h5")


@full
def test_sweep_over_units_matches_single_run_and_pads_with_nan():
    options = {"scenario": "committee", "students": 3, "alphas": [1, 5], "no_theory": False}
    sweep = simulate(**options, sweep={"units": [1, 2, 3]})
    single = simulate(**options, rate=sweep.attrs["rate"])  # the default rate for three units
    assert sweep.overlap_teacher.dims == ("units", "student", "alpha", "unit", "teacher_unit")
    assert sweep.overlap_student_theory.dims == ("units", "alpha", "unit", "other_unit")
    two_units = sweep.sel(units=2)
    np.testing.assert_array_equal(two_units.overlap_teacher[:, :, :2], single.overlap_teacher)
    np.testing.assert_allclose(two_units.eps_g_theory, single.eps_g_theory)
    unit_counts = sweep.overlap_teacher_mean.notnull().sum("unit").max("alpha")[:, 0]
    assert unit_counts.values.tolist() == [1, 2, 3]


@full
def test_input_noise_is_equivalent_to_weight_noise():
    """Normal input noise of standard deviation s acts as weight noise with ω = 1/√(1 + s²)."""
    rng, n, noise_std = np.random.default_rng(1), 400, 0.7
    input_std = math.hypot(1, noise_std)
    weights = np.zeros((300, n))
    for _ in range(2 * n):
        inputs = rng.standard_normal(weights.shape)
        noisy_inputs = (inputs + noise_std * rng.standard_normal(weights.shape)) / input_std
        weights += np.sign(inputs[:, :1]) * noisy_inputs
    r = weights[:, 0] / np.linalg.norm(weights, axis=1)
    tolerance = MAX_STANDARD_ERRORS * r.std() / math.sqrt(len(r))
    theory = solve_theory(rule="hebb", alphas=[2], sweep={"omega": [1 / input_std, 1]})
    noisy_r, noiseless_r = theory.r_theory.values
    assert abs(r.mean() - noisy_r) < tolerance < abs(r.mean() - noiseless_r)


@pytest.mark.parametrize(
    "inputs", mark_slow_cases(["binary", "gaussian"], lambda inputs: inputs == "binary")
)
def test_hebb_on_training_set_matches_closed_form(inputs):
    lam, decay, training_set, rate, alphas = 0.1, 0.3, 1.5, 0.7, np.array([1.0, 4, 10])
    n = 400
    options = {"rule": "hebb", "lam": lam, "decay": decay, "rate": rate, "inputs": inputs}
    result = simulate(**options, n=n, training_set=training_set, alphas=alphas, no_theory=False)

    signal = (1 - 2 * lam) * math.sqrt(2 / math.pi)  # ⟨label · teacher's field⟩
    effective_alpha = (1 - np.exp(-decay * alphas)) / decay
    noise_variance = (1 - np.exp(-2 * decay * alphas)) / (2 * decay)
    q = rate**2 * (noise_variance + (signal**2 + 1 / training_set) * effective_alpha**2)
    r = rate * signal * effective_alpha / np.sqrt(q)
    assert (compute_deviations(result, "q", q, 2 / n) < 1).all()
    assert (compute_deviations(result, "q", 1.05 * q, 2 / n) > 1).all()
    assert (compute_deviations(result, "r", r, 2 / n) < 1).all()
    assert (result.eps_t_mean < result.eps_p_mean - 0.1).all() and "eps_g_theory" not in result
