"""Learning from `--data`, compared with scikit-learn and with a direct implementation."""

import numpy as np
import pytest
from digits_data import TRAIN_COUNT, X, Y, simulate_data_file, split_digits
from helpers import simulate
from sklearn.linear_model import SGDClassifier, SGDRegressor

from perceptron_sim import load

# Two epochs of plain SGD, in the order of the file and without a bias.
SGD_OPTIONS = {
    "penalty": None,
    "fit_intercept": False,
    "shuffle": False,
    "max_iter": 2,
    "learning_rate": "constant",
    "tol": None,
}


@pytest.mark.parametrize("rule", ["logistic", "gradient"])
def test_weights_and_errors_match_scikit_learn(rule):
    is_classification = rule == "logistic"
    if is_classification:
        y, rate = Y % 2, 0.5
        reference = SGDClassifier("log_loss", eta0=rate, **SGD_OPTIONS)
    else:
        y, rate = Y + 0.5, 0.05
        reference = SGDRegressor(eta0=rate, **SGD_OPTIONS)
    np.savez("d.npz", **split_digits(y=y))
    result = simulate_data_file(
        rate=rate, order="fixed", bias_rate=0, alphas=[2 * TRAIN_COUNT / 64], save_weights=True
    )
    assert result.attrs["rule"] == rule

    centred = X - X[:TRAIN_COUNT].mean(axis=0)
    x = centred / np.sqrt(np.square(centred[:TRAIN_COUNT]).mean()) / 8  # 8 is √N
    reference.fit(x[:TRAIN_COUNT], y[:TRAIN_COUNT])
    np.testing.assert_allclose(result.weights[0], reference.coef_.ravel(), rtol=0, atol=1e-4)
    assert np.abs(reference.coef_).max() > 1
    for name, rows in (("eps_t", slice(TRAIN_COUNT)), ("eps_g", slice(TRAIN_COUNT, None))):
        mean_squared_error = np.square(reference.predict(x[rows]) - y[rows]).mean()
        expected = mean_squared_error if is_classification else mean_squared_error / 2
        assert result[name][0].item() == pytest.approx(expected, 1e-4)


def test_softmax_learns_the_ten_digit_classes(psim):
    np.savez("d.npz", **split_digits(y=Y))
    assert "no theory" in psim("data --data d.npz --students 4 --seed 1 -o a.h5").stderr
    result = load("a.h5")
    assert result.sizes["unit"] == 10 and result.eps_g_mean[0] > 0.5
    assert result.eps_t_mean[-1] < 0.04 < result.eps_g_mean[-1] < 0.12
    assert "no theory" in psim("compare a.h5", code=2).stderr
    psim("plot a.h5 -y eps_t -o a.png")


def test_exact_tie_on_integer_inputs_counts_as_half_an_error():
    rng = np.random.default_rng(0)
    x, y = rng.choice([-1, 1], (200, 10)), rng.choice([-1, 1], 200)
    data = {"x_train": x[:100], "y_train": y[:100], "x_test": x[100:], "y_test": y[100:]}
    options = {"raw_inputs": True, "rule": "perceptron", "order": "fixed", "bias_rate": 0}
    result = simulate(scenario="data", data=data, students=1, alphas=[10], **options)
    weights = np.zeros(10, int)
    for xi, label in zip(x[:100], y[:100], strict=True):
        if label * xi @ weights <= 0:
            weights += label * xi
    signs = np.sign(x[100:] @ weights * y[100:])
    assert (signs == 0).any()
    assert result.eps_g.item() == pytest.approx((1 - signs.mean()) / 2)
