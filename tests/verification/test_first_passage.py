"""Hermite units, first-passage times, and students that stop at their first passage."""

import math
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    LAYERS_REFERENCE,
    MAX_STANDARD_ERRORS,
    assert_same_run,
    compute_reference_deviation,
    full,
    mark_slow_cases,
    nan_safe_max,
    simulate,
    simulate_with_resumption,
    solve_theory,
)
from numpy.polynomial.hermite_e import hermegauss, hermeval
from scipy.integrate import quad
from scipy.special import erf

import perceptron_sim
from perceptron_sim import load
from perceptron_sim.engines.engine import Engine
from perceptron_sim.model.conditions import get_check_steps
from perceptron_sim.theory.systems.one_unit import OneUnitTheory

HERMITE = {"scenario": "regression", "rule": "correlation", "normalize": True, "sigma": 0}
HERMITE |= {"r0": "n**-0.5", "passage": "r>0.5", "stop": True}
OPTIMAL = {"lam": 0.15, "inputs": "gaussian", "n": 50}
COMMAND = "output-noise --lam 0.15 --inputs gaussian --n 50 --seed 1 --students 30 --alpha-max 30"
DEGREES = range(2, 9)

# Hermite units


def test_hermite_theory_matches_reference_curve():
    assert compute_reference_deviation(LAYERS_REFERENCE[2]) < 1e-6


def evaluate_activation(name, y):
    """Return relu, erf, or the normalized Hermite polynomial he2 to he8, at `y`."""
    if name == "relu":
        return np.maximum(y, 0)
    if name == "erf":
        return erf(y / math.sqrt(2))
    degree = int(name.removeprefix("he"))
    return hermeval(y, np.eye(9)[degree]) / math.sqrt(math.factorial(degree))


@pytest.mark.parametrize(
    ("teacher", "activation"),
    mark_slow_cases(
        [("he3", "he3"), ("he8", "he2"), ("he4", "relu"), ("erf", "he5")],
        lambda pair: pair[1] == "he3",
    ),
)
def test_hermite_error_matches_quadrature(teacher, activation):
    nodes, weights = hermegauss(120)

    def compute_integrand(z):
        """Return the density of the student's standardized field `z`, times its mean loss."""
        output = evaluate_activation(activation, math.sqrt(0.8) * z)
        loss = (output - evaluate_activation(teacher, 0.6 * z + 0.8 * nodes)) ** 2 / 2
        return loss @ weights * math.exp(-z * z / 2) / (2 * math.pi)

    options = {"teacher": teacher, "activation": activation, "q0": 0.8, "r0": 0.6, "rate": 0}
    actual = simulate(scenario="regression", **options, students=1, alphas=[0.01]).eps_g.item()
    expected, _ = quad(compute_integrand, -14, 14, points=[0])
    assert actual == pytest.approx(expected, rel=1e-8)


@full
@pytest.mark.parametrize("degree", DEGREES)
def test_hermite_defaults_halve_error_by_documented_alpha(degree, monkeypatch):
    alphas = [0, 10 ** (degree - 1)]
    options = {"scenario": "regression", "teacher": f"he{degree}", "alphas": alphas}
    quadrature_errors = solve_theory(**options).eps_g_theory
    assert quadrature_errors[1] < quadrature_errors[0] / 2
    # The registry then falls back to the closed forms for polynomial committees.
    monkeypatch.setattr(OneUnitTheory, "supports_model", lambda self, model: False)
    closed_form_errors = solve_theory(**options).eps_g_theory
    assert nan_safe_max([abs(closed_form_errors - quadrature_errors)]) < 1e-7
    if degree < 5:  # Higher degrees need at least 10⁷ steps.
        errors = simulate(**options).eps_g_mean
        assert errors[1] < errors[0] / 2
    errors = simulate(**options | {"alphas": [0, 2e4]}, n=30).eps_g_mean
    assert errors[1] < errors[0]


@full
@pytest.mark.parametrize(
    ("options", "expected_example_count"),
    [
        ({"teacher": "he3", "rate": "0.02/sqrt(n)", "n": 64}, 56_000),
        ({"teacher": "he2", "rate": 0.02, "n": 1024}, 75_500),
    ],
)
def test_median_escape_time_of_hermite_unit_matches_reference(options, expected_example_count):
    result = simulate(**HERMITE, **options, students=1000, alphas=[1e4])
    assert options["n"] * result.passage.median() == pytest.approx(expected_example_count, rel=0.05)


@full
def test_committee_escape_time_grows_as_log_n():
    options = {"scenario": "committee", "rate": 1, "r0": "random"}
    assert solve_theory(**options, alphas=[1000]).eps_g_theory == pytest.approx(0.020657, abs=1e-6)
    options |= {"passage": "eps_g<0.01", "stop": True, "alphas": [400], "students": 2000}
    result = simulate(**options, sweep={"n": [100, 400, 1600]})
    fit = perceptron_sim.fit(result, "passage", stat="median", against="n", law="log")
    assert fit.slope_error < 0.35
    growth_rate = 0.059140  # of the plateau's unstable mode
    expected_slope = 1 / (2 * growth_rate)
    tolerance = 0.05 * expected_slope + 3 * fit.slope_error  # finite-size and sampling errors
    assert abs(fit.slope - expected_slope) < tolerance < abs(fit.slope - 1.25 * expected_slope)


# First-passage times


def test_conditions_are_checked_every_step_and_then_at_relative_spacing_1e_minus_3():
    check_steps = np.array(get_check_steps())
    assert check_steps[:1001].tolist() == [*range(1001)] and len(check_steps) < 40_000
    assert (np.diff(check_steps)[1000:] <= check_steps[1000:-1] / 1000).all()


PASSAGE_CASES = {
    "skipping": OPTIMAL | {"passage": ["r>0.9", "eps_g<0.05"]},
    "binary inputs": OPTIMAL | {"inputs": "binary", "passage": ["r>0.9", "q>0.5"]},
    "counted errors": OPTIMAL | {"inputs": "binary", "n": 10, "passage": ["eps_g<0.1"]},
    "batches": {"scenario": "regression", "n": 50, "batch": 3, "average": 1, "sigma": 0.5}
    | {"passage": ["eps_averaged<0.01", "abs(r)>0.9"]},
    "tasks": {"scenario": "committee", "n": 50, "engine": "weights", "switch": [3], "rate": 1}
    | {"similarity": 0.9, "passage": ["eps_g<0.02"]},
    "training set": {"rule": "perceptron", "n": 30, "training_set": 0.5, "passage": ["eps_t<0.01"]},
}


@pytest.mark.parametrize(
    "case", mark_slow_cases(PASSAGE_CASES, lambda case: case in ("skipping", "binary inputs"))
)
def test_passage_time_is_first_step_that_satisfies_condition(case):
    options = PASSAGE_CASES[case] | {"students": 12}
    n, batch = options["n"], options.get("batch", 1)
    alphas = [0, 300 / n, 900 / n]
    every_step = simulate(**options | {"passage": None}, alphas=np.arange(0, 901, batch) / n)
    monitored = simulate(**options, alphas=alphas)
    for index, condition in enumerate(options["passage"]):
        is_satisfied = eval(condition, {name: every_step[name] for name in every_step})
        first_alpha = is_satisfied.idxmax("alpha").where(is_satisfied.any("alpha"), np.inf)
        np.testing.assert_allclose(monitored.passage[:, index], first_alpha)
    assert np.isfinite(monitored.passage).any()
    assert_same_run(
        monitored.drop_dims("condition"), every_step.sel(alpha=monitored.alpha, method="nearest")
    )

    stopped = simulate(**options, alphas=alphas, stop=True)
    assert stopped.passage.equals(monitored.passage)
    is_running = monitored.alpha <= monitored.passage.max("condition")
    np.testing.assert_array_equal(stopped.eps_g, monitored.eps_g.where(is_running))


@full
def test_passage_times_are_independent_of_threads_shards_checkpoints_and_alphas(psim):
    options = OPTIMAL | {"passage": ["eps_g<0.003", "q>2"], "students": 150, "alphas": [2000]}
    options |= {"no_skip": True, "means_only": True}
    expected = simulate(**options, threads=1).passage
    assert np.isfinite(expected[:, 0]).all() and np.isinf(expected[:, 1]).all()
    threaded = simulate(**options | {"alphas": [0.3, 77.7, 2000]}, threads=2)
    assert threaded.passage.equals(expected)

    options |= {"passage": "eps_g<0.003", "stop": True}
    for index in range(2):
        shard_options = {"shard": f"{index}/2", "output": f"{index}.h5"}
        _, stop_count = simulate_with_resumption(**options, **shard_options)
        assert stop_count > 0
    psim("merge 0.h5 1.h5 -o merged.h5")
    assert load("merged.h5").passage.equals(expected[:, :1])


def test_stopped_students_add_less_than_30_percent_of_steps(monkeypatch):
    step_counts = []
    run_kernel_until = Engine._run_kernel_until

    def run_and_count_steps(self, stop):
        student_count = len(self.block_spec.student_indices)
        step_counts.append((stop - self.example_index) * student_count)
        run_kernel_until(self, stop)

    monkeypatch.setattr(Engine, "_run_kernel_until", run_and_count_steps)
    result = simulate(**HERMITE, teacher="he3", rate=0.004, n=64, students=300, alphas=[1e4])
    required_step_count = 64 * result.passage.clip(max=1e4).sum()
    assert 0 < sum(step_counts) < 1.3 * required_step_count


def test_theory_passage_time_matches_theory_curve_and_simulation():
    conditions = ["eps_g<0.1", "r>0.999", "q>2", "eps_g<1"]
    times = solve_theory(lam=0.15, passage=conditions, alphas=[1000]).passage_theory.values
    at_passage = solve_theory(lam=0.15, alphas=times[:2])
    assert at_passage.eps_g_theory[0] == pytest.approx(0.1, rel=1e-5)
    assert 1 - at_passage.r_theory[1] == pytest.approx(0.001, rel=1e-5)
    assert times[2:].tolist() == [np.inf, 0]
    result = simulate(**OPTIMAL | {"n": 20_000}, passage="eps_g<0.1", alphas=[20], students=32)
    tolerance = MAX_STANDARD_ERRORS * result.passage_sem + 0.005 * times[0]
    assert abs(result.passage_mean - times[0]) < tolerance < 0.1 * times[0]


@full
def test_stop_succeeds_unless_students_diverge_before_passage(psim):
    stdout = psim(f"{COMMAND} --passage r>0.8 --passage q>0.1 --stop -o a.h5").stdout
    assert all(word in stdout for word in ("median", "lower_quartile", "passed", "r>0.8"))
    psim("compare a.h5")
    psim(f"{COMMAND} --passage r>-1 --stop -o b.h5")
    line = "regression --n 20 --students 8 --sweep rate=0.5,40 --seed 1 --stop"
    psim(f"{line} --passage q>1e6 -o c.h5")  # The students stop before they overflow.
    psim(f"{line} --passage r>0.999 -o d.h5", code=1)
    assert np.isinf(load("d.h5").passage.sel(rate=40)).all()


@full
def test_infinite_passage_times_are_kept_by_fit_plot_and_export(psim):
    psim(f"{COMMAND.replace('--n 50', '--sweep n=40,50,60')} --passage eps_g<0.07 -o a.h5")
    result = load("a.h5")
    passed_fraction = np.isfinite(result.passage).mean("student")
    assert ((passed_fraction > 0.5) & (passed_fraction < 1)).all()
    assert np.isinf(result.passage_mean).all()

    assert "--stat median" in psim("fit a.h5 -y passage --against n", code=2).stderr
    psim("fit a.h5 -y passage --against n --stat median")

    assert "have met the condition" in psim("plot a.h5 -y passage --against n -o a.png").stderr
    axes = perceptron_sim.plot(result.sel(n=50), y="passage")
    assert "never pass" in axes.get_legend().get_texts()[0].get_text()

    psim("export a.h5 -o a.csv")
    table = np.genfromtxt("a.csv", delimiter=",", names=True)
    assert {*table["passage_passed_0"]} == {*passed_fraction.values.ravel()}
    assert {*table["passage_median_0"]} == {*np.median(result.passage, axis=1).ravel()}
    assert ",inf" in psim("export a.h5 --per-student -o -").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--passage r", "with the quotes"),
        ("--passage r>=0.5", "< or >"),
        ("--passage r>big", "must be a number"),
        ("--passage epsg<0.1", "eps_g"),
        ("--passage r>0.5 --passage r>0.5", "twice"),
        (
            "--passage r>0.5 --teacher erf --teacher-units 2 --activation sign --rule hebb",
            "r is not a scalar observable",
        ),
        ("--stop", "add --passage"),
        ("--stop --passage r>0.5 --save-weights", "keeps no weights"),
    ],
)
def test_invalid_passage_options_are_rejected(psim, arguments, message):
    assert message in psim(f"{COMMAND} {arguments} -o a.h5", code=2).stderr
    assert not Path("a.h5").exists()
