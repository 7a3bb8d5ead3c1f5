"""Mini-batches, momentum and iterate averaging against exact results, the theory and scikit-learn.

test_reference_implementation.py verifies their distribution at small N.
"""

import pytest
from cases import OPTIMIZER_CASES
from helpers import (
    LAYERS_REFERENCE,
    MAX_STANDARD_ERRORS,
    compute_reference_deviation,
    compute_theory_deviation,
    full,
    mark_slow_cases,
    nan_safe_max,
    simulate,
    solve_theory,
)

import perceptron_sim
from perceptron_sim.theory import discrete_trajectory
from perceptron_sim.theory.trajectory import Trajectory

LINEAR = {"scenario": "regression"}


@pytest.mark.parametrize("curve_index", [4, 5])
def test_theory_matches_reference_curve(curve_index):
    assert compute_reference_deviation(LAYERS_REFERENCE[curve_index]) < 1e-5


def compute_exact_linear_error(n, batch, rate, sigma, step_count):
    """Return the exact mean ε_g of a linear unit after `step_count` batches, from J = 0."""
    step_size = rate / n
    squared_distance = 1.0  # the mean of |J − B|²/N
    for _ in range(step_count):
        squared_distance *= 1 - 2 * step_size * batch + step_size**2 * batch * (batch + n + 1)
        squared_distance += step_size**2 * batch * n * sigma**2
    return squared_distance / 2


@pytest.mark.parametrize(
    ("n", "batch", "engine"),
    mark_slow_cases(
        [
            (n, batch, engine)
            for n, batch in ((4, 2), (10, 3), (10, 25))
            for engine in ("overlaps", "weights")
        ],
        lambda case: "overlaps" in case,
    ),
)
def test_linear_unit_matches_exact_mean_error_at_finite_n(n, batch, engine):
    options = LINEAR | {"n": n, "batch": batch, "rate": 0.3, "sigma": 0.3, "engine": engine}
    result = simulate(**options, alphas=[4 * batch / n], students=50_000, means_only=True)
    mean, tolerance = result.eps_g_mean.item(), MAX_STANDARD_ERRORS * result.eps_g_sem.item()
    assert result.examples == 4 * batch
    expected = compute_exact_linear_error(n, batch, rate=0.3, sigma=0.3, step_count=4)
    control = compute_exact_linear_error(n, batch, rate=0.31, sigma=0.3, step_count=4)
    assert abs(mean - expected) < tolerance
    assert abs(mean - control) > tolerance


@full
@pytest.mark.parametrize(("batch", "momentum"), [(1, 0.5), (150, 0.6)])
def test_momentum_is_stable_only_below_the_critical_rate(batch, momentum):
    n = 200
    critical_rate = 2 * n * (1 - momentum**2) / ((1 + momentum) * (n + 1) + (1 - momentum) * batch)
    options = LINEAR | {"n": n, "batch": batch, "momentum": momentum, "sigma": 0, "students": 400}
    sweep = {"rate": [0.98 * critical_rate, 1.02 * critical_rate]}
    result = simulate(**options, sweep=sweep, alphas=[30, 120], no_theory=False)
    for errors in (result.eps_g_mean, result.eps_g_theory):
        stable_ratio, unstable_ratio = errors.isel(alpha=1) / errors.isel(alpha=0)
        assert stable_ratio < 0.5 and unstable_ratio > 2


@full
@pytest.mark.parametrize("rate", [0.5, 1.2])
def test_averaged_error_reaches_its_asymptote(rate):
    """The averaged linear unit has ε_g → σ²/((2 − rate)·α)."""
    options = LINEAR | {"average": 0, "rate": rate, "sigma": 0.5}
    prefactor = 0.5**2 / (2 - rate)
    theory = solve_theory(**options, alphas=[1e5])
    assert 1e5 * theory.eps_averaged_theory == pytest.approx(prefactor, rel=1e-3)
    result = simulate(**options, n=200, alphas=[1000], students=64, no_theory=False)
    assert compute_theory_deviation(result, "eps_averaged", 0.02) < 1
    assert 1000 * result.eps_averaged_mean == pytest.approx(prefactor, rel=0.1)


def test_averaged_error_equals_eps_g_until_two_iterates_are_averaged():
    options = LINEAR | {"average": 2, "sigma": 0.5, "n": 10, "students": 3, "no_theory": False}
    result = simulate(**options, alphas=[0, 1, 2, 2.1, 2.2])
    relative_difference = abs(result.eps_averaged / result.eps_g - 1)
    assert (relative_difference.sel(alpha=slice(2.1)) < 1e-12).all()
    assert (relative_difference.sel(alpha=2.2) > 1e-6).all()


LARGE_N_CASES = (
    "batch",
    "batch below K",
    "batch of classes",
    "momentum",
    "average",
    "all on two layers",
    "batch, momentum and average",
)


@full
@pytest.mark.parametrize("case", LARGE_N_CASES)
def test_simulation_matches_theory_at_large_n(case):
    options = OPTIMIZER_CASES[case] | {"inputs": "gaussian", "n": 4000}
    if "batch" in options:
        options["batch"] = 400
    result = simulate(**options, alphas=[1, 4], students=64, no_theory=False)
    for name in {"eps_g", "eps_averaged", "eps_task", "bias", "q", "heads"} & {*result}:
        assert compute_theory_deviation(result, name, 0.01) < 1, name
    result["eps_g_theory"] *= 1.1  # control
    assert compute_theory_deviation(result, "eps_g", 0.01) > 1


@pytest.fixture
def derivative_calls(monkeypatch):
    """A list that receives the α of each evaluation of the theory's derivatives."""
    calls = []
    compute_derivatives = Trajectory._compute_alpha_derivatives

    def record_call(self, variables, alpha):
        calls.append(alpha)
        return compute_derivatives(self, variables, alpha)

    monkeypatch.setattr(Trajectory, "_compute_alpha_derivatives", record_call)
    return calls


@full
@pytest.mark.parametrize(
    "options",
    [
        LINEAR | {"batch": 10, "sigma": 0, "alphas": [1, 8]},
        LINEAR | {"momentum": 0.995, "rate": 0.005, "average": 1, "anneal": 2, "alphas": [1, 4]},
        {"scenario": "committee", "batch": 30, "momentum": 0.5, "normalize": True, "alphas": [60]},
        {"lam": 0.1, "batch": 2, "alphas": [0.1, 10]},
    ],
    ids=["exponential", "oscillating", "committee", "optimal"],
)
def test_ode_intervals_match_iteration_of_single_steps(options, derivative_calls, monkeypatch):
    actual = solve_theory(**options, n=1000)
    ode_call_count = len(derivative_calls)
    derivative_calls.clear()
    monkeypatch.setattr(discrete_trajectory, "_MIN_ODE_INTERVAL_STEPS", 10**9)
    expected = solve_theory(**options, n=1000)
    assert len(derivative_calls) != ode_call_count  # the two solutions used different methods
    for name in {"eps_g_theory", "eps_averaged_theory"} & {*expected}:
        assert nan_safe_max([abs(actual[name] / expected[name] - 1)]) < 1e-3


@full
def test_theory_cost_does_not_grow_with_n(derivative_calls):
    options = {"scenario": "committee", "sigma": 0.1, "alphas": [50]}
    # As N → ∞, momentum β is equivalent to dividing the learning rate by 1 − β.
    expected = solve_theory(**options, rate=1).eps_g_theory.item()
    for n in (10**6, 10**9):
        derivative_calls.clear()
        actual = solve_theory(**options, n=n, rate=0.1, momentum=0.9, batch=3).eps_g_theory.item()
        assert actual == pytest.approx(expected, rel=1e-3)
        assert len(derivative_calls) < 10_000


@full
def test_ode_intervals_do_not_skip_a_late_instability():
    """The rule's factor α/300 exceeds the stability limit at α = 400, after 800 stable steps."""

    def increasing_rate(label, output, alpha):
        return (label - output) * alpha / 300

    result = perceptron_sim.solve_theory(
        **LINEAR, rule=increasing_rate, rate=1, n=1000, batch=500, alphas=[300, 430]
    )
    assert result.eps_g_theory[1] > 100 * result.eps_g_theory[0]


@full
@pytest.mark.parametrize(
    "options",
    [
        LINEAR | {"momentum": 0.95},
        LINEAR | {"batch": 2000},
        LINEAR | {"batch": 100, "spectrum": 1.0},
        {"scenario": "committee", "batch": 600, "momentum": 0.9, "sigma": 0.1},
        {"scenario": "committee", "teacher": "relu", "head": 5, "teacher_head": 5, "sigma": 0.1},
    ],
    ids=str,
)
def test_default_learning_rate_is_stable(options):
    result = simulate(**options, n=200, students=8, alphas=[0, 300])
    assert result.eps_g_mean[1] < 0.5 * result.eps_g_mean[0]


@full
def test_averaging_matches_scikit_learn():
    from sklearn.datasets import load_digits
    from sklearn.linear_model import SGDClassifier

    pixels, digits = load_digits(return_X_y=True)
    inputs, labels = pixels / 16, digits % 2
    n, train_count, rate, epoch_count = 64, 1200, 3.0, 3
    x_train, x_test = inputs[:train_count], inputs[train_count:]
    y_train, y_test = labels[:train_count], labels[train_count:]
    data = {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}
    options = {"order": "fixed", "raw_inputs": True, "bias_rate": 0, "rate": rate, "average": 0}
    alpha = epoch_count * train_count / n
    result = simulate(scenario="data", data=data, **options, students=1, alphas=[alpha])
    for name, is_averaged in (("eps_averaged", True), ("eps_g", False)):
        classifier = SGDClassifier(
            "log_loss",
            penalty=None,
            learning_rate="constant",
            eta0=rate / n,
            shuffle=False,
            fit_intercept=False,
            max_iter=epoch_count,
            tol=None,
            average=is_averaged,
        )
        expected = 1 - classifier.fit(x_train, y_train).score(x_test, y_test)
        assert result[name].item() == pytest.approx(expected, abs=1e-12)
    assert result.eps_averaged != result.eps_g
