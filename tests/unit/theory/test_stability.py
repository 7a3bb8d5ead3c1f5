"""The validity limit `theory_holds_until`, and how the commands report it.

verification/test_departure.py compares the limit with simulations.
"""

import csv
import io
import math

import numpy as np
import pytest
from helpers import full, mark_slow_cases, solve_theory

import perceptron_sim

COMMITTEE = {"scenario": "committee"}
STABLE_MODELS = {
    "default committee": COMMITTEE,
    "N = 10": COMMITTEE | {"n": 10, "alpha_max": 1000},
    "four units": COMMITTEE | {"teacher_units": 4, "n": 50, "alpha_max": 1000},
    "multiclass": {"scenario": "multiclass", "n": 20},
    "single unit": {"scenario": "output-noise", "n": 10},
    "clusters orthogonal to the teacher": {"scenario": "clustered", "eta": 0, "n": 20},
}


@pytest.mark.parametrize("case", mark_slow_cases(STABLE_MODELS, lambda case: case == "N = 10"))
def test_validity_limit_is_infinite_for_stable_models(case):
    assert solve_theory(**{"n": 1000} | STABLE_MODELS[case]).theory_holds_until == math.inf


@pytest.mark.parametrize("scenario", ["output-noise", "weight-noise", "adaptive", "clustered"])
@pytest.mark.parametrize("n", [10, 1000])
def test_validity_limit_is_infinite_for_paper_scenarios(scenario, n):
    assert solve_theory(scenario=scenario, n=n, alpha_max=1e4).theory_holds_until == math.inf


@full
def test_validity_limit_is_infinite_if_initial_asymmetry_exceeds_fluctuations():
    limits = solve_theory(**COMMITTEE, r0=0.01, sweep={"n": [10**3, 10**9]}).theory_holds_until
    assert limits[0] < 60 and limits[1] == math.inf


@full
def test_validity_limit_is_independent_of_recorded_alphas():
    options = COMMITTEE | {"r0": 0, "n": 1000}
    limits = [
        solve_theory(**options, alphas=[alpha]).theory_holds_until.item() for alpha in (20, 60, 1e5)
    ]
    assert limits == pytest.approx([limits[1]] * 3, rel=0.02)


@full
def test_validity_limit_grows_as_log_n_over_twice_the_growth_rate():
    options = COMMITTEE | {"r0": "random", "rate": 1, "alpha_max": 1000}
    growth_rate = 0.059140  # of the plateau's unstable mode
    limits = solve_theory(**options, sweep={"n": [10**5, 10**9]}).theory_holds_until.values
    grid_spacing = 0.04 * limits[1]  # of the α at which the limit is searched for
    expected_increase = math.log(10**4) / (2 * growth_rate)
    assert limits[1] - limits[0] == pytest.approx(expected_increase, abs=grid_spacing)
    infinite_n_theory = solve_theory(**options)
    assert infinite_n_theory.theory_holds_until == math.inf
    assert infinite_n_theory.eps_g_theory[-1] == pytest.approx(0.020657, rel=1e-4)


@full
def test_theory_beyond_validity_limit_is_stored_and_marked(psim):
    output = psim("committee --units 3 --rate 0.5 --alpha-max 1000 --students 8 --seed 1 -o a.h5")
    result = perceptron_sim.load("a.h5")
    limit = result.theory_holds_until
    lines = output.stdout.splitlines()
    assert "saddle" in output.stderr and "theory_holds_until" in lines[-1]
    rows = [line.split() for line in lines[1:-1]]
    is_marked = [row[3].endswith("*") for row in rows]
    assert is_marked[-1] and is_marked == [float(row[0]) > limit for row in rows]
    assert result.eps_g_theory[-1] == pytest.approx(0.0051, abs=1e-4)
    assert "theory_holds_until" in psim("show a.h5").stdout

    for row in csv.DictReader(io.StringIO(psim("export a.h5 -o -").stdout)):
        assert float(row["eps_g_theory"]) > 0
        assert float(row["theory_holds_until"]) == limit
        assert float(row["theory_holds"]) == (float(row["alpha"]) <= limit)

    # The plot draws the theory opaque up to the limit, and translucent beyond it.
    curves = [line for line in perceptron_sim.plot(result).lines if len(line.get_xdata()) > 100]
    max_x_by_opacity = {line.get_alpha() or 1: np.nanmax(line.get_xdata()) for line in curves}
    min_opacity = min(max_x_by_opacity)
    assert max_x_by_opacity[1] <= limit
    assert max_x_by_opacity[min_opacity] == 1000 and min_opacity < 0.5


@full
def test_export_marks_validity_for_each_sweep_point(psim):
    line = "theory --scenario committee --r0 0 --n 1000 --sweep rate=1,1.5 --sweep sigma=0,0.001"
    psim(f"{line} --alphas 10,55,100 -o a.h5")
    rows = [*csv.DictReader(io.StringIO(psim("export a.h5 -o -").stdout))]
    assert [float(row["theory_holds"]) for row in rows] == [1, 1, 0] * 2 + [1, 0, 0] * 2
    assert all(row["eps_g_theory"] for row in rows)
