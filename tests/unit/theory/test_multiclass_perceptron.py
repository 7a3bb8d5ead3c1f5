"""The multiclass perceptron's theory, against quasi-Monte Carlo (QMC) quadrature."""

import numpy as np
import pytest
from helpers import full, resolve_options, solve_theory

from perceptron_sim.theory.systems import qmc_quadrature
from perceptron_sim.theory.systems.multiclass_perceptron import MulticlassPerceptronTheory

MULTICLASS = {"scenario": "multiclass", "rule": "multiclass-perceptron", "alphas": [0.5, 2]}
FOUR_CLASSES = {"clusters": 4, "lam": 0.2, "bias_rate": 1, "decay": 0.3, "q0": 0.5, "r0": "random"}


@full
@pytest.mark.parametrize(
    "options",
    [{}, FOUR_CLASSES, {"batch": 100, "momentum": 0.5, "n": 1000}],
)
def test_multiclass_perceptron_theory_matches_qmc_theory(monkeypatch, options):
    exact = solve_theory(**MULTICLASS | options, rate=0.5)
    control = solve_theory(**MULTICLASS | options, rate=0.52)
    monkeypatch.setattr(MulticlassPerceptronTheory, "supports_model", lambda self, model: False)
    monkeypatch.setattr(qmc_quadrature, "_NODE_POWERS", [15])
    qmc = solve_theory(**MULTICLASS | options, rate=0.5)
    assert "eps_g_theory_error" in qmc and "eps_g_theory_error" not in exact

    names = ("eps_g_theory", "overlap_student_theory", "overlap_teacher_theory")
    tolerances = {name: 3e-3 * abs(exact[name]).max().item() for name in names}
    for name, tolerance in tolerances.items():
        np.testing.assert_allclose(exact[name], qmc[name], rtol=0, atol=tolerance, equal_nan=False)
    name = "overlap_teacher_theory"
    assert not np.allclose(control[name], qmc[name], rtol=0, atol=tolerances[name])


@full
@pytest.mark.parametrize("rule", ["softmax", "multiclass-perceptron"])
def test_recording_a_near_zero_student_does_not_affect_later_values(rule):
    options = {"scenario": "multiclass", "rule": rule, "schedule": {"rate": [(0, 0), (2, 1)]}}
    final_error = solve_theory(**options, alphas=[5]).eps_g_theory.item()
    errors = solve_theory(**options, alphas=[1, 2 + 1e-11, 5]).eps_g_theory.values
    assert errors[[0, 2]] == pytest.approx([2 / 3, final_error], rel=1e-3)


def test_asymmetric_classes_are_unsupported():
    clusters = [
        {"centre": [2, 0], "label": 0, "weight": 2},
        {"centre": [0, 2], "label": 1},
        {"centre": [-1, -1], "label": 2},
    ]
    options = {"scenario": "clustered", "teacher": "cluster", "rule": "multiclass-perceptron"}
    asymmetric_model = resolve_options(**options, inputs="gaussian", cluster=clusters).models[0]
    symmetric_model = resolve_options(**MULTICLASS).models[0]
    assert not MulticlassPerceptronTheory().supports_model(asymmetric_model)
    assert MulticlassPerceptronTheory().supports_model(symmetric_model)
