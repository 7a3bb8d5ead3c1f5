"""Mini-batches: the number of examples at each α, resumption, and the validation of options.

The student at α is the student after the last batch that round(α·N) examples complete.
"""

import json
import math

import numpy as np
import pytest
from helpers import (
    MAX_STANDARD_ERRORS,
    assert_same_run,
    full,
    resolve_options,
    simulate,
    simulate_with_resumption,
    solve_theory,
)
from hypothesis import given
from hypothesis import strategies as st

from perceptron_sim import BadInput, fit, load, tune
from perceptron_sim.model.model import count_examples_at

HEBB = {"scenario": "output-noise", "rule": "hebb", "inputs": "gaussian", "n": 100}
LINEAR = {"scenario": "regression"}


@given(st.floats(0, 1e4), st.integers(4, 10**6), st.integers(1, 10**6))
def test_example_count_is_rounded_down_to_complete_batches(alpha, n, batch):
    example_count = count_examples_at(alpha, n, batch)
    assert example_count % batch == 0 and 0 <= round(alpha * n) - example_count < batch
    assert count_examples_at(example_count / n, n, batch) == example_count


def test_alpha_counts_examples_not_batches():
    configuration = resolve_options(**LINEAR, batch=400, alpha_max=2)
    model = configuration.models[0]
    example_counts = [model.count_examples_at(alpha) for alpha in configuration.alphas]
    assert example_counts == [400, 800, 1200, 1600, 2000]


def test_batch_size_sweep_reports_example_counts(psim):
    line = "output-noise --rule hebb --inputs gaussian --n 100 --sweep batch=1,400,600,1900"
    rows = psim(f"{line} --alphas 10 --seed 1 -o a.h5").stdout.splitlines()
    assert [row.split()[2] for row in rows] == ["examples", "1000", "800", "600", "0"]
    assert "best" in rows[1]
    result = load("a.h5").isel(alpha=0)
    # Hebbian updates do not depend on J, so the batch size affects only the number of examples.
    expected = solve_theory(**HEBB, alphas=[0, 6, 8, 10]).eps_g_theory.values[::-1]
    tolerance = MAX_STANDARD_ERRORS * result.eps_g_sem + 0.01 * expected
    assert (abs(result.eps_g_mean - expected) <= tolerance).all()
    # Control: rounding to the nearest batch would give 1200 and 1900 examples.
    nearest_batch_errors = solve_theory(**HEBB, alphas=[12, 19]).eps_g_theory.values
    assert (abs(result.eps_g_mean[2:] - nearest_batch_errors) > tolerance[2:]).all()
    np.testing.assert_allclose(result.eps_g_theory, expected, rtol=2e-3)


@pytest.mark.parametrize(
    "overrides",
    [{}, {"passage": ["q>0.5", "q>2"]}, pytest.param({"inputs": "binary", "n": 12}, marks=full)],
    ids=["overlap engine", "first-passage times", "counted errors"],
)
def test_incomplete_first_batch_records_the_initial_student(overrides):
    options = HEBB | {"q0": 1, "r0": 0.5, "batch": 1900, "students": 4} | overrides
    result = simulate(**options, alphas=[1, 10], no_theory=False)
    initial = simulate(**options, alphas=[0, 400]).isel(alpha=0)
    assert not result.examples.any() and "failure" not in result.attrs
    np.testing.assert_array_equal(result.eps_g.isel(alpha=1), initial.eps_g)
    np.testing.assert_allclose(result.r_theory, 0.5)
    if "passage" in overrides:
        assert result.passage.values.tolist() == [[0, np.inf]] * 4


def test_task_switch_is_rounded_down_to_a_batch_boundary():
    options = HEBB | {"batch": 40, "switch": 1.1}  # the nearest boundary is at 120 examples
    assert resolve_options(**options).models[0].get_stage_start_examples() == [0, 80]
    result = solve_theory(**options, alphas=[0.5, 1.1, 1.3])
    task_indices = [0, 1, 1]
    expected = [
        result.eps_task_theory[alpha_index, task_index]
        for alpha_index, task_index in enumerate(task_indices)
    ]
    np.testing.assert_allclose(result.eps_g_theory, expected)
    assert result.eps_g_theory[1] == pytest.approx(0.5)


def test_default_alpha_grid_is_not_reduced_by_a_batch_that_never_completes():
    assert len(resolve_options(**HEBB, sweep={"batch": [1, 1900]}, alpha_max=10).alphas) > 40


@full
@pytest.mark.parametrize("engine", ["overlaps", "weights"])
def test_run_resumes_from_a_checkpoint_within_a_batch(engine):
    options = LINEAR | {"n": 50, "batch": 100_003, "rate": 1e-4, "sigma": 0.3, "engine": engine}
    options |= {"students": 5, "alphas": [2000, 6000 if engine == "weights" else 40_000]}
    resumed, stop_count = simulate_with_resumption(**options)
    assert stop_count > 0
    assert_same_run(resumed, simulate(**options))


def test_fit_is_nan_only_for_the_sweep_point_without_a_complete_batch():
    report = fit(solve_theory(**HEBB, sweep={"batch": [1, 2000]}, alphas=[1, 5, 10]))
    assert report.exponent.isnull().values.tolist() == [False, True]


@full
def test_tune_does_not_select_a_batch_that_exceeds_the_example_count(psim):
    line = "tune --scenario output-noise --rule hebb --inputs gaussian --n 100 --at 10 --json"
    report = json.loads(psim(f"{line} --over batch=1:1900").stdout)
    unbatched_error = solve_theory(**HEBB, alphas=[10]).eps_g_theory.item()
    assert report["best"]["batch"] <= 1000
    assert report["eps_g"] == pytest.approx(unbatched_error, rel=2e-3)


@full
def test_tune_finds_the_optimal_integer_batch_size():
    options = LINEAR | {"teacher": "erf", "sigma": 0.2, "n": 20, "rate": 2.5}
    optimum = tune(**options, over={"batch": (1, 12)}, at=3)
    errors = solve_theory(**options, sweep={"batch": range(1, 13)}, alphas=[3]).eps_g_theory[:, 0]
    assert optimum.batch == errors.idxmin()
    assert optimum.batch.dtype.kind == "i"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"momentum": 1}, "below 1"),
        ({"batch": 0.5}, "must be an integer"),
        ({"batch": 100, "decay": 10}, "below N/b = 10"),
        ({"batch": 10**6, "switch": 5}, "before the first step ends"),
    ],
)
def test_invalid_optimizer_options_are_rejected(options, expected_message):
    with pytest.raises(BadInput, match=expected_message):
        simulate(**LINEAR, **options)


def test_theory_requires_n_for_batches_but_not_for_averaging():
    with pytest.raises(BadInput, match="add n"):
        solve_theory(**LINEAR, batch=2)
    assert math.isfinite(solve_theory(**LINEAR, average=1, alphas=[2]).eps_averaged_theory.item())
