"""The Hermite series estimator resolves only the students for which its series converges."""

import math

import numpy as np
import pytest
from helpers import MAX_STANDARD_ERRORS, USER_TANH_ACTIVATION, full, resolve_options

from perceptron_sim.metrics import gaussian
from perceptron_sim.metrics.estimator import StudentGroup
from perceptron_sim.metrics.estimators import hermite_series, quasi_monte_carlo
from perceptron_sim.model.order_parameters import OrderParameters


@full
@np.errstate(all="ignore")
def test_series_matches_quasi_monte_carlo_where_it_converges():
    """The model has heads and correlated teacher units. The last student's norm is too large."""
    options = {"scenario": "committee", "teacher_overlap": 0.3, "teacher_head": [1, -2], "head": 2}
    options |= {"teacher": USER_TANH_ACTIVATION, "activation": USER_TANH_ACTIVATION}
    options |= {"rate": 0.1, "units": 3, "bias_rate": 1}
    (model,) = resolve_options(**options).models
    rng = np.random.default_rng(0)
    scales = np.array([0, 0.3, 1, 20])[:, None, None]
    axis_components = scales * rng.normal(size=(4, 3, 2)) / 2
    residual_factor = np.tril(scales * rng.normal(size=(4, 3, 3)) / 2)
    heads = rng.normal(size=(4, 1, 3))
    bias = rng.normal(size=(4, 3))
    students = OrderParameters(axis_components, residual_factor, bias, heads, np.zeros(4))
    # With `is_theory`, quasi-Monte Carlo refines its estimate and reports a standard error.
    keys = np.zeros(4, np.uint64)
    group = StudentGroup(model, 0, students, keys, spread_factor=1.0, is_theory=True)

    series = hermite_series.ESTIMATOR.estimate_errors(group)
    sampled = quasi_monte_carlo.ESTIMATOR.estimate_errors(group)
    tolerance = MAX_STANDARD_ERRORS * sampled.standard_error
    assert series.is_resolved.tolist() == [True, True, True, False]
    assert (abs(series.eps_g - sampled.eps_g) < tolerance)[:3].all()
    assert (abs(1.01 * series.eps_g - sampled.eps_g) > tolerance)[:3].all()

    relu_teacher_model = resolve_options(**options | {"teacher": "relu"}).models[0]
    assert not hermite_series.ESTIMATOR.supports_model(relu_teacher_model)


@pytest.mark.parametrize("field_std", [2.5, 10.0, 4 * math.pi])
def test_error_of_oscillating_activation_is_accurate(field_std):
    """At these `field_std`, sin 5y lies beyond the series' last term, or aliases on its grid."""
    activation = USER_TANH_ACTIVATION.replace(":soft", ":wave")
    options = {"scenario": "regression", "teacher": "linear", "activation": activation, "rate": 0.1}
    (model,) = resolve_options(**options).models
    curve = OrderParameters(
        axis_components=np.zeros((1, 1, 1)),
        residual_factor=np.full((1, 1, 1), field_std),
        bias=np.zeros((1, 1)),
        state=np.zeros((1, 0, 1)),
        exponent=np.zeros(1),
    )
    errors = gaussian.compute_theory_errors(model, np.zeros(1, int), curve)
    assert errors.eps_g.item() == pytest.approx(0.75, rel=1e-3)
