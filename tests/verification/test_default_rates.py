"""With the default learning rates, the error decreases and the students do not diverge."""

import numpy as np
import pytest
from helpers import (
    USER_TANH_ACTIVATION,
    full,
    mark_slow_cases,
    resolve_options,
    simulate,
    solve_theory,
)
from sklearn import datasets

from perceptron_sim import load


def measure_error_ratio(alpha, **options):
    """Return the mean ε_g at `alpha`, divided by the initial mean ε_g."""
    initial, final = simulate(**options, students=8, alphas=[0, alpha]).eps_g_mean.values
    return final / initial


@pytest.mark.parametrize("scenario", ["regression", "committee"])
@pytest.mark.parametrize(
    ("teacher", "units"),
    mark_slow_cases(
        [(teacher, units) for teacher in ("linear", "erf", "relu") for units in (1, 2, 5, 16)],
        lambda case: case in (("linear", 1), ("erf", 2), ("relu", 2)),
    ),
)
def test_default_rate_reduces_error_fivefold(scenario, teacher, units):
    assert measure_error_ratio(100, scenario=scenario, teacher=teacher, teacher_units=units) < 0.2


@full
@pytest.mark.parametrize("scenario", ["regression", "committee"])
@pytest.mark.parametrize("units", [1, 2, 16])
def test_default_rate_reduces_error_of_square_units_by_documented_alpha(scenario, units):
    options = {"scenario": scenario, "teacher": "square", "teacher_units": units}
    assert measure_error_ratio(50 * units, **options) < 0.2


@full
@pytest.mark.parametrize(
    "options",
    [
        {"teacher": USER_TANH_ACTIVATION, "activation": USER_TANH_ACTIVATION, "teacher_units": 8},
        {"teacher": "relu", "cluster": [{"centre": [1], "spread": 4}]},
        {"teacher": "linear", "rho": 100, "eta": 0.5},
    ],
    ids=["user-defined activation", "large spread", "large rho"],
)
def test_default_rate_reduces_error_for_user_activations_and_large_inputs(options):
    assert measure_error_ratio(100, scenario="committee", **options) < 0.2


@pytest.mark.parametrize(
    ("options", "expected_rate"),
    [
        ({"scenario": "committee"}, 1.5),
        ({"scenario": "committee", "teacher_units": 8}, 3 / 8),
        ({"scenario": "committee", "teacher": "relu"}, 1 / 2),
        ({"scenario": "committee", "teacher": "linear"}, 0.5 / 2),
        ({"scenario": "committee", "teacher": "linear", "rate": 2}, 2),
        ({"scenario": "regression", "teacher": "erf", "rho": 2}, 0.5),
        ({"scenario": "regression", "teacher": "square"}, 0.04),
    ],
)
def test_rate_resolves_to_expected_value(options, expected_rate):
    assert resolve_options(**options).models[0].parameters.rate == expected_rate


def test_sweep_shares_default_rate_and_merged_runs_keep_their_rates_on_replay(psim):
    line = "committee --n 20 --students 2 --alphas 1 --seed 1 --no-theory"
    psim(f"{line} --sweep teacher_units=2,5 -o sweep.h5")
    for units in (2, 5):
        psim(f"{line} --teacher-units {units} -o {units}.h5")
    psim("merge 2.h5 5.h5 -o merged.h5")
    psim("run --config merged.h5 -o replay.h5")
    sweep, merged, replay = load("sweep.h5"), load("merged.h5"), load("replay.h5")
    assert sweep.attrs["rate"] == 0.6
    assert merged.rate.values.tolist() == replay.rate.values.tolist() == [1.5, 0.6]
    np.testing.assert_array_equal(replay.eps_g, merged.eps_g)
    np.testing.assert_array_equal(sweep.eps_g[1], merged.eps_g[1])


def measure_test_errors(x, y, **options):
    """Return the test errors of the students at α = 100 and of the best constant predictor.

    A random fifth of the examples is the test set.
    """
    is_test = np.random.default_rng(0).permutation(len(x)) < len(x) / 5
    data = {"x_train": x[~is_test], "y_train": y[~is_test]}
    data |= {"x_test": x[is_test], "y_test": y[is_test]}
    result = simulate(scenario="data", data=data, students=10, alphas=[100], **options)
    if "classes" in result.attrs:
        baseline_error = 1 - np.bincount(y[is_test]).max() / is_test.sum()
    else:
        baseline_error = y[is_test].var() / 2
    return result.eps_g_mean.item(), baseline_error


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize(
    "dataset_name",
    mark_slow_cases(
        ["diabetes", "breast_cancer", "wine", "digits"], lambda name: name == "breast_cancer"
    ),
)
def test_default_rate_outperforms_baseline_on_public_datasets(dataset_name, standardize):
    """The datasets ship with scikit-learn, which credits their authors."""
    x, y = getattr(datasets, f"load_{dataset_name}")(return_X_y=True)
    options = {"activation": "linear"} if dataset_name == "diabetes" else {}
    error, baseline_error = measure_test_errors(x, y, standardize=standardize, **options)
    assert error < (0.7 if standardize else 0.9) * baseline_error


@pytest.mark.parametrize("raw_inputs", [False, True])
def test_default_rate_outperforms_baseline_with_input_outliers_and_target_offset(raw_inputs):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(2000, 20)) * np.where(rng.random((2000, 1)) < 0.01, 10, 1)
    y = x @ rng.normal(size=20) + rng.normal(size=2000) + 100
    error, baseline_error = measure_test_errors(x, y, raw_inputs=raw_inputs)
    assert error < 0.5 * baseline_error


def test_default_rate_outperforms_baseline_with_imbalanced_classes():
    x = np.random.default_rng(2).normal(size=(20_000, 7))
    labels = (x[:, 0] + 0.3 * x[:, 6] > 2.1).astype(int)
    error, baseline_error = measure_test_errors(x[:, :6], labels)
    assert error < baseline_error < 0.03


@pytest.mark.parametrize(
    "options",
    mark_slow_cases(
        [{"scenario": "regression"}, {"lam": 0.1}, {"rule": "adaptive", "adapt_rate": 0.1}],
        lambda options: "rule" not in options,
    ),
)
def test_rate_schedule_may_start_at_zero(options):
    warm_up = options | {"schedule": {"rate": [(0, 0), (2, 0.5)]}, "inputs": "gaussian"}
    result = simulate(**warm_up, alphas=[1, 2, 3, 10], no_theory=False)
    assert (result.q_mean[:2] == 0).all() and (result.q_theory[:2] == 0).all()
    for name in {"eps_g", "lam_hat"} & {*result}:
        np.testing.assert_allclose(result[f"{name}_mean"], result[f"{name}_theory"], rtol=0.05)
    assert simulate(**warm_up, alphas=[1], no_theory=False).eps_g_mean == result.eps_g_theory[0]
    assert solve_theory(**options, sweep={"rate": [0, 1]}, alphas=[1]).eps_g_theory[0] == 0.5
