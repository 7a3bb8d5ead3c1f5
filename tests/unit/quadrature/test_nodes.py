"""The lattice nodes on which the general theory averages over normal fields."""

import numpy as np
import pytest
from scipy.special import erf

from perceptron_sim.quadrature.nodes import build_lattice_nodes


@pytest.mark.parametrize("seed", range(3))
def test_larger_max_std_reduces_lattice_error_on_smooth_integrand(seed):
    vector, shift = np.random.default_rng(seed).normal(size=4) / 2, 0.3
    expected = erf(shift / (1 + 2 * vector @ vector) ** 0.5)

    def compute_error(max_std):
        nodes, weights = build_lattice_nodes(
            field_count=4, noise_count=3, log2_count=14, seed=seed, max_std=max_std
        )
        np.testing.assert_allclose(nodes * weights @ nodes.T, np.eye(7), atol=1e-12)
        return abs(erf(shift + vector @ nodes[:4]) @ weights - expected)

    assert compute_error(2.0) < 2e-5
    assert compute_error(2.0) < compute_error(1.0)
