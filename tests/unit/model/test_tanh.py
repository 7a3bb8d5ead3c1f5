"""The approximations of the activation tanh by sums of erf functions."""

import numpy as np
from scipy.special import erf

from perceptron_sim.model.activations import ACTIVATIONS


def test_erf_sums_approximate_tanh_within_their_tolerances():
    y = np.linspace(0, 20, 2001)
    erf_sums, tolerances = ACTIVATIONS["tanh"].erf_sums, (4e-8, 2e-5, 2e-3)
    for (softness, weights), tolerance in zip(erf_sums, tolerances, strict=True):
        approximation = erf(y[:, None] / softness / 2**0.5) @ weights
        assert abs(approximation - np.tanh(y)).max() < tolerance
