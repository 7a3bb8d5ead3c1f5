"""The integration of linear stochastic systems, against the closed forms for one variable."""

import math

import numpy as np
import pytest

from perceptron_sim.theory.linear_system import integrate_linear_system


@pytest.mark.parametrize("rate", [-50.0, -0.3, 0.2])
def test_scalar_linear_system_matches_closed_form(rate):
    jacobian, forcing, noise = np.array([[rate]]), np.array([2.0]), np.array([[3.0]])
    continuous = integrate_linear_system(jacobian, forcing, noise, duration=4.0, step_length=0.0)
    assert continuous.shift == pytest.approx(2 * math.expm1(4 * rate) / rate, rel=0.02)
    assert continuous.covariance == pytest.approx(1.5 * math.expm1(8 * rate) / rate, rel=0.02)

    discrete = integrate_linear_system(jacobian, forcing, noise, duration=0.07, step_length=0.01)
    factor = 1 + 0.01 * rate
    assert discrete.matrix == pytest.approx(factor**7)
    assert discrete.covariance == pytest.approx(0.03 * sum(factor ** (2 * k) for k in range(7)))
