"""A result stores the input scaling and the classes, so that its weights can be used elsewhere."""

import numpy as np
import pytest
import xarray
from helpers import assert_same_run, simulate

from perceptron_sim import load

X = np.random.default_rng(0).normal(size=(40, 6))
X[:, 1] = X[:, 1].round()


@pytest.mark.parametrize("standardize", [False, True])
def test_saved_weights_and_scaling_reproduce_the_test_error(psim, standardize):
    x = np.column_stack([X * [1, 10, 100, 1, 1, 1] + 5, np.full(40, 0.1)])
    labels = np.where(X[:, 0] + X[:, 2] > 0.3, "yes", "no")
    data = {"x_train": x[:20], "y_train": labels[:20], "x_test": x[20:], "y_test": labels[20:]}
    options = {"scenario": "data", "students": 3, "alphas": [20], "standardize": standardize}
    simulate(**options, data=data, save_weights=True, output="a.h5")
    with xarray.open_dataset("a.h5", engine="netcdf4") as result:
        inputs = (x - result.input_mean) * result.input_scale
        fields = result.weights.values @ inputs[20:].T / 7**0.5 + result.bias.values
        predictions = np.array(result.classes)[(fields > 0).astype(int)]
        np.testing.assert_allclose((predictions != labels[20:]).mean(axis=1), result.eps_g[:, 0])
    assert np.allclose(inputs[:20].var(axis=0), [1] * 6 + [0]) == standardize
    # The result does not contain the arrays, so a rerun needs them as an argument.
    assert "give them again" in psim("run --config a.h5", code=2).stderr
    assert_same_run(simulate(scenario="data", config="a.h5", data=data), load("a.h5"))
