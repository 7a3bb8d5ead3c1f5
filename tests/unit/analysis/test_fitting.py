"""`fit`: its models, verdicts and selections, and its handling of failed points.

Its standard errors are tested in tests/verification/test_analysis_calibration.py.
"""

import csv
import io
import json

import numpy as np
import pytest
from helpers import full, simulate, solve_theory

from perceptron_sim import BadInput, fit, plot, save
from perceptron_sim.analysis.selection import compute_statistic

PASSAGE_OPTIONS = {
    "scenario": "regression",
    "n": 20,
    "students": 9,
    "alphas": [60],
    "passage": "q>0.8",
}


@pytest.fixture(scope="module")
def optimal_result():
    """A simulation of the rule `optimal`, with its theory."""
    return simulate(lam=0.15, inputs="gaussian", n=200, students=40, no_theory=False)


@full
def test_verdict_reports_curve_that_is_not_yet_asymptotic(psim):
    psim("output-noise --lam 0.48 --seed 1 -o early.h5")
    assert "hardly begun to fall" in psim("fit early.h5").stdout
    psim("output-noise --seed 1 -o default.h5")
    assert "still moving" in psim("fit default.h5").stdout
    assert fit(solve_theory(lam=0.1, alpha_max=1e6)).exponent == pytest.approx(-1, abs=1e-3)


@full
def test_exponential_and_logarithmic_models_recover_known_coefficients():
    linear = solve_theory(scenario="regression", sigma=0, rate=0.5, alphas=np.linspace(0, 8, 17))
    report = fit(linear, law="exp", start=0.1)
    assert (report.slope, report.prefactor) == pytest.approx((-0.75, 0.5), rel=1e-5)
    assert report.verdict == "an exponential"
    assert fit(linear, law="log").still_moving

    sweep = {"n": [10**4, 10**5, 10**6]}
    options = {"teacher": "he2", "rule": "correlation", "normalize": True, "r0": "n**-0.5"}
    escape = solve_theory(
        scenario="regression", **options, rate=1e-3, passage="r>0.5", sweep=sweep, alphas=[1e4]
    )
    report = fit(escape, "passage", against="n", law="log")
    assert report.slope == pytest.approx(1 / 4e-3, rel=0.01)
    assert not report.dims
    fitted_time = report.intercept + report.slope * np.log(1e5)
    assert fitted_time == pytest.approx(escape.passage_theory.values[1, 0], rel=1e-4)


@pytest.mark.parametrize(
    ("fit_model", "coefficient_name", "expected"),
    [("exp", "slope", -1e-9), ("power", "exponent", -1)],
)
def test_narrow_window_at_large_alpha_keeps_precision(fit_model, coefficient_name, expected):
    result = solve_theory(scenario="output-noise", alphas=np.linspace(1e9 - 1000, 1e9, 11))
    assert fit(result, law=fit_model)[coefficient_name] == pytest.approx(expected, rel=1e-3)


def test_median_is_computed_and_fitted_from_per_student_curves(optimal_result):
    median = compute_statistic(optimal_result, "eps_g", "median").value
    np.testing.assert_allclose(median, optimal_result.eps_g.median("student"))
    median_fit, mean_fit = fit(optimal_result, stat="median"), fit(optimal_result)
    assert abs(median_fit.exponent - mean_fit.exponent) < 3 * median_fit.exponent_error < 0.1
    with pytest.raises(BadInput, match="needs the per-student dataset"):
        fit(optimal_result.drop_vars("eps_g"), stat="median")


def test_observable_is_fitted_and_plotted_against_another(optimal_result, psim):
    # With Hebb's rule, Q grows as α² and ε_g decreases as 1/√α.
    hebb = solve_theory(rule="hebb", alpha_max=1e6)
    assert fit(hebb, against="q").exponent == pytest.approx(-0.25, rel=1e-3)
    axes = plot(optimal_result, y="eps_g", against="r")
    x, y = axes.lines[0].get_data()
    np.testing.assert_allclose(y, np.arccos(x) / np.pi, rtol=1e-6)
    assert axes.get_xlabel() == "$r$" and len(x) > 100
    save(optimal_result, "a.h5")
    assert "ln q, for α from" in psim("fit a.h5 --against q --law log").stdout
    psim("plot a.h5 --against q --law exp -o a.png")


@full
def test_where_selects_individual_students(optimal_result, psim):
    axes = plot(optimal_result, where={"student": [0, 3]}, no_theory=True)
    plotted_curves = [line.get_ydata() for line in axes.lines]
    np.testing.assert_array_equal(plotted_curves, optimal_result.eps_g.sel(student=[0, 3]))
    save(optimal_result, "a.h5")
    fits = json.loads(psim("fit a.h5 --where student=0,3 --json").stdout)["fits"]
    assert [curve_fit["point"] for curve_fit in fits] == [{"student": 0}, {"student": 3}]
    assert fits[1]["exponent"] == pytest.approx(fit(optimal_result.sel(student=3)).exponent.item())
    psim("plot a.h5 --where student=0,3 -o a.png")
    assert len(psim("export a.h5 --where student=3 -o -").stdout.splitlines()) == 51


def test_failed_points_are_reported_and_excluded(psim):
    stable_rates = [0.1, 0.2, 0.4, 0.8]
    options = PASSAGE_OPTIONS | {"passage": "eps_g<0.05"}
    result = simulate(**options, sweep={"rate": [*stable_rates, 30]})
    stable_result = simulate(**options, sweep={"rate": stable_rates})
    for keywords in ({"y": "passage", "stat": "median"}, {"y": "passage"}, {"y": "eps_g"}):
        report = fit(result, against="rate", **keywords)
        assert report.exponent == fit(stable_result, against="rate", **keywords).exponent
        assert "rate=30" in report.attrs["notes"]
    save(result, "a.h5")
    assert "not fitted: rate=30" in psim("fit a.h5 -y passage --against rate").stdout
    last_row = psim("show a.h5").stdout.splitlines()[-1]
    assert last_row.endswith("failed") and "inf" not in last_row
    rows = [*csv.DictReader(io.StringIO(psim("export a.h5 -o -").stdout))]
    assert [bool(row["passage_median_0"]) for row in rows] == [True] * 4 + [False]


@full
def test_sweep_of_failed_points_is_rejected(psim):
    command_line = "regression --teacher he3 --sigma 0 --rate 0.05 --sweep n=20,50,100,800"
    command_line += " --passage r>0.9 --stop --alpha-max 300 --seed 1 --no-theory -o a.h5"
    psim(command_line, code=1)
    message = psim("fit a.h5 -y passage --against n --stat median", code=2).stderr
    assert "n=20, n=50, n=100" in message and "failed" in message


def test_infinite_median_passage_time_suggests_larger_alpha():
    result = simulate(**PASSAGE_OPTIONS | {"alphas": [1]}, sweep={"rate": [0.01, 0.02, 0.04]})
    with pytest.raises(BadInput, match="try a larger α"):
        fit(result, "passage", against="rate", stat="median")
