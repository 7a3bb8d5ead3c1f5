"""The closed forms of committees, against sampled fields and quasi-Monte Carlo (QMC) quadrature."""

import numpy as np
import pytest
from helpers import MAX_STANDARD_ERRORS, full, solve_theory

from perceptron_sim.model.activations import ACTIVATIONS
from perceptron_sim.theory.systems import committee, qmc_quadrature
from perceptron_sim.theory.systems.erf_committee import ErfAverages
from perceptron_sim.theory.systems.quadruples import FieldQuadruples
from perceptron_sim.theory.systems.relu_committee import ReluAverages

# Each activation's closed-form averages, its function g and its derivative g′.
ACTIVATION_CASES = {
    "relu": (ReluAverages(), lambda y: np.maximum(y, 0), lambda y: y > 0),
    "tanh": (ErfAverages(*ACTIVATIONS["tanh"].erf_sums[:2]), np.tanh, lambda y: np.cosh(y) ** -2),
}
# Fields 0 and 1 are the teacher's, and fields 2 to 4 are the student's.
STUDENT_FIELD_PAIRS = np.array([[2, 2], [2, 3], [3, 4]])
SAMPLE_COUNT = 10**5


def compute_z_scores(activation, dimension_count, distance, scale_factor=1.0):
    """Return |closed form − sample mean| of ⟨error² g′ g′⟩ in standard errors, for each pair.

    Each of the 3 student units is one of the 2 teacher units plus noise of scale `distance`.
    `scale_factor` multiplies the closed form, for a negative control.
    """
    averages, g, derivative = ACTIVATION_CASES[activation]
    rng = np.random.default_rng(dimension_count)
    teacher = rng.normal(size=(2, dimension_count))
    generic_matrix = rng.random((5, 5))
    student = teacher[[0, 1, 1]] + distance * rng.normal(size=(3, dimension_count))
    vectors = np.vstack([teacher, student])
    weights = np.array([1, 2, -1, -0.5, -1.5])
    fields = vectors @ rng.normal(size=(dimension_count, SAMPLE_COUNT))
    samples = (weights @ g(fields)) ** 2 * derivative(fields[STUDENT_FIELD_PAIRS]).prod(axis=1)

    quadruples = FieldQuadruples.from_pairs(STUDENT_FIELD_PAIRS, generic_matrix + generic_matrix.T)
    products = averages.compute_delta_products(vectors @ vectors.T, weights, quadruples, 0.0)
    standard_errors = np.sqrt(samples.var(axis=1) / SAMPLE_COUNT)
    return np.abs(scale_factor * products - samples.mean(axis=1)) / standard_errors


@pytest.mark.parametrize("distance", [1, 0.05, 0.002])
@pytest.mark.parametrize("dimension_count", [2, 3, 5])
@pytest.mark.parametrize("activation", ACTIVATION_CASES)
def test_delta_products_match_samples_even_for_dependent_fields(
    activation, dimension_count, distance
):
    assert (compute_z_scores(activation, dimension_count, distance) < MAX_STANDARD_ERRORS).all()
    control = compute_z_scores(activation, dimension_count, distance, scale_factor=1.1)
    assert control.max() > MAX_STANDARD_ERRORS


@full
@pytest.mark.parametrize("activation", ACTIVATION_CASES)
def test_closed_form_curve_matches_qmc_theory(monkeypatch, activation):
    options = {"scenario": "committee", "teacher": activation, "units": 3, "sigma": 0.2, "r0": 0.3}
    options |= {"alphas": [0.5, 2]}
    closed_form = solve_theory(**options, rate=0.5).eps_g_theory
    control = solve_theory(**options, rate=0.53).eps_g_theory
    monkeypatch.setattr(committee.CommitteeTheory, "supports_model", lambda self, model: False)
    monkeypatch.setattr(qmc_quadrature, "_NODE_POWERS", [14])
    qmc = solve_theory(**options, rate=0.5)
    assert "eps_g_theory_error" in qmc
    np.testing.assert_allclose(closed_form, qmc.eps_g_theory, rtol=5e-3, equal_nan=False)
    assert not np.allclose(control, qmc.eps_g_theory, rtol=5e-3, atol=0)


@full
@pytest.mark.parametrize("activation", ACTIVATION_CASES)
def test_approximate_closed_forms_preserve_validity_limit(monkeypatch, activation):
    options = {"scenario": "committee", "teacher": activation, "r0": 0, "n": 10**4}
    approximate_limit = solve_theory(**options, alphas=[3000]).theory_holds_until.item()
    select_closed_forms = committee._select_closed_forms

    def select_accurate_forms(model, is_approximate=False):
        return select_closed_forms(model, is_approximate=False)

    monkeypatch.setattr(committee, "_select_closed_forms", select_accurate_forms)
    accurate_limit = solve_theory(**options, alphas=[3000]).theory_holds_until.item()
    assert approximate_limit == pytest.approx(accurate_limit, rel=0.02)
    assert approximate_limit < 3000


@full
@pytest.mark.parametrize("rule", ["gradient", "correlation"])
def test_polynomial_closed_forms_match_qmc_theory(rule, monkeypatch):
    options = {"scenario": "committee", "teacher": "he2", "activation": "square", "rule": rule}
    options |= {"head": [1, -0.5, 0.3], "head_rate": 1, "teacher_overlap": 0.3, "sigma": 0.3}
    closed_form = solve_theory(**options, rate=0.02, alphas=[2, 5])
    monkeypatch.setattr(committee.CommitteeTheory, "supports_model", lambda self, model: False)
    qmc = solve_theory(**options, rate=0.02, alphas=[2, 5])
    for name in ("eps_g_theory", "heads_theory", "overlap_student_theory"):
        np.testing.assert_allclose(closed_form[name], qmc[name], rtol=3e-3, atol=1e-3)


@full
def test_solver_converges_when_relu_units_become_parallel():
    start = {"overlap_teacher": [[0.2], [0.1]], "overlap_student": [[0.5, 0], [0, 0.3]]}
    options = {"teacher": "relu", "teacher_units": 1, "units": 2, "start": start, "rate": 0.2}
    final = solve_theory(scenario="committee", **options, alphas=[1e6]).isel(alpha=0)
    assert final.overlap_student_theory.sum().item() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("batch", [1, 250])
def test_teacher_drift_preserves_student_norms_at_negligible_rate(batch):
    options = {"teacher_units": 1, "units": 2, "r0": 0.6, "drift": 0.4, "rate": 1e-12}
    theory = solve_theory(scenario="committee", **options, batch=batch, n=1000, alphas=[2])
    squared_norms = theory.overlap_student_theory[0].values.diagonal()
    np.testing.assert_allclose(squared_norms, 0.25, rtol=1e-6)
    assert theory.overlap_teacher_theory.max() == pytest.approx(0.3 * np.exp(-0.8), rel=0.05)
