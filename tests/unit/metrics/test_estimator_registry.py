"""The registry of error estimators selects the expected estimator for typical models."""

import numpy as np
import pytest
from helpers import USER_TANH_ACTIVATION, build_options, resolve_options

from perceptron_sim.metrics import counting, gaussian
from perceptron_sim.metrics.estimators import (
    get_counting_estimators,
    get_estimators,
    get_gaussian_estimators,
)
from perceptron_sim.model.order_parameters import build_initial_order_parameters

RAMP_ACTIVATION = USER_TANH_ACTIVATION.replace(":soft", ":ramp")
REGRESSION = {"scenario": "regression", "rate": 0.1}
COMMITTEE = {"scenario": "committee", "rate": 0.1}
# Each case has a model's options, and the `method` of the estimator that resolves its student.
GAUSSIAN_CASES = {
    "sign student": ({"rule": "perceptron", "lam": 0.1}, "closed form"),
    "erf committee": (COMMITTEE, "closed form"),
    "3 classes": ({"scenario": "multiclass"}, "closed form"),
    "10 classes": ({"scenario": "multiclass", "clusters": 10}, "quasi-Monte Carlo on lines"),
    "user-defined activation, erf teacher": (
        REGRESSION | {"teacher": "erf", "activation": USER_TANH_ACTIVATION},
        "one-dimensional quadrature",
    ),
    "smooth user-defined committee": (
        COMMITTEE | {"teacher": USER_TANH_ACTIVATION, "activation": USER_TANH_ACTIVATION},
        "Hermite series",
    ),
    "user-defined unit with a kink": (
        REGRESSION | {"teacher": RAMP_ACTIVATION, "activation": RAMP_ACTIVATION},
        "two-dimensional quadrature",
    ),
    "sign of a committee": (
        {"teacher": "erf", "teacher_units": 3, "activation": "sign", "rule": "hebb"},
        "quasi-Monte Carlo",
    ),
}
COUNTING_CASES = {
    "sign student": ({"lam": 0.1}, "split sampling of a wedge"),
    "cluster labels": (
        {"teacher": "cluster", "rho": 1, "rule": "hebb"},
        "split sampling of a wedge",
    ),
    "erf committee": (COMMITTEE, "split sampling"),
}


def resolve_model(**options):
    (model,) = resolve_options(**build_options(**options)).models
    return model


@pytest.mark.parametrize("case", GAUSSIAN_CASES)
def test_expected_gaussian_estimator_resolves_initial_student(monkeypatch, case):
    """An estimator may pass a student on to the next one, so the last one called resolves it."""
    options, expected_method = GAUSSIAN_CASES[case]
    called_methods = []

    class RecordingEstimator:
        def __init__(self, estimator):
            self.estimator = estimator
            self.supports_model = estimator.supports_model

        def estimate_chunk(self, chunk, is_requested):
            called_methods.append(self.estimator.method)
            return self.estimator.estimate_chunk(chunk, is_requested)

    estimators = [RecordingEstimator(estimator) for estimator in get_gaussian_estimators()]
    monkeypatch.setattr(gaussian, "get_gaussian_estimators", lambda: estimators)
    model = resolve_model(**options, inputs="gaussian", q0=1, r0=0.3)
    students = build_initial_order_parameters(model).select_index((None, None, ...))
    model_indices, stages, keys = np.zeros(1, int), np.zeros(1, int), np.zeros(1, np.uint64)
    errors = gaussian.compute_student_errors([model], model_indices, stages, students, keys)
    assert called_methods[-1] == expected_method
    assert errors.eps_g.item() > 0


@pytest.mark.parametrize("case", COUNTING_CASES)
def test_expected_counting_estimator_is_selected(case):
    options, expected_method = COUNTING_CASES[case]
    model = resolve_model(**options, inputs="binary", n=20)
    assert counting._select_estimator(model).method == expected_method


def test_every_registered_estimator_is_selected_by_a_case():
    cases = [*GAUSSIAN_CASES.values(), *COUNTING_CASES.values()]
    selected_methods = {method for _, method in cases}
    assert sorted(selected_methods) == sorted(estimator.method for estimator in get_estimators())


def test_general_estimators_are_tried_last():
    assert get_gaussian_estimators()[-1].method == "quasi-Monte Carlo"
    assert get_counting_estimators()[-1].method == "split sampling"
