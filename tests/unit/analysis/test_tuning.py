"""`tune`, compared with fine sweeps and with the exact optimal schedule."""

import json

import numpy as np
import pytest
from helpers import EXAMPLE_RULES, build_options, full, simulate, solve_theory

from perceptron_sim import load, tune

TUNE_REGRESSION = "tune --scenario regression --sigma 0.5 --at 20"
# Each case has the fixed options, the tuned parameter and its range.
MODELS = {
    "regression": ({"scenario": "regression", "sigma": 0.5}, "rate", (0.01, 1.9)),
    "perceptron": ({"rule": "perceptron", "lam": 0.1, "q0": 1}, "rate", (0.01, 3)),
    "assumed noise": ({"lam": 0.1}, "assume_lam", (0.01, 0.4)),
    "clusters": ({"scenario": "clustered", "rule": "adatron"}, "rate", (0.1, 2.9)),
    "margin": ({"rule": f"{EXAMPLE_RULES}:margin", "lam": 0.1}, "kappa", (0.05, 2)),
}


@full
@pytest.mark.parametrize("alpha", [3, 30])
@pytest.mark.parametrize("name", MODELS)
def test_optimum_of_one_parameter_matches_fine_sweep(name, alpha):
    options, parameter, (low, high) = MODELS[name]
    optimum = tune(**build_options(**options), over={parameter: (low, high)}, at=alpha)
    grid = np.linspace(low, high, 150)
    theory = solve_theory(**options, sweep={parameter: grid}, alphas=[alpha])
    swept_errors = theory.eps_g_theory.values[:, 0]
    assert abs(optimum[parameter] - grid[swept_errors.argmin()]) < grid[1] - grid[0]
    assert 0.99 * swept_errors.min() < optimum.eps_g <= swept_errors.min() * (1 + 1e-7)


@full
def test_16_stages_are_within_1_percent_of_optimal_schedule(psim):
    report = json.loads(
        psim(f"{TUNE_REGRESSION} --over rate=0.01:2 --stages 16 --json -o a.toml").stdout
    )
    assert 1 < report["eps_g"] / 0.00777084 < 1.01
    assert [alpha for alpha, _ in report["best"]["rate"]] == [1.25 * stage for stage in range(16)]
    psim("theory --config a.toml -o a.h5")
    assert load("a.h5").eps_g_theory[-1] == pytest.approx(report["eps_g"], rel=1e-6)


@full
@pytest.mark.parametrize(
    ("ranges", "min_error", "expected_optimum"),
    [
        ("rate=0.001:1000", 0.01203, {"rate": 0.1468}),
        ("rate=0:1e6", 0.01203, {"rate": 0.1468}),
        ("rate=0.01:10 --over anneal=0.01:1e4", 0.00789, {"rate": 1.15, "anneal": 1.24}),
        ("rate=0.01:300 --over decay=0:1", 0.01203, {}),
        ("rate=0:100 --over anneal=1e-3:1e9 --over anneal_power=0:3", 0.00789, {}),
    ],
)
def test_optimum_is_found_in_range_with_diverging_points(psim, ranges, min_error, expected_optimum):
    report = json.loads(psim(f"{TUNE_REGRESSION} --over {ranges} --json").stdout)
    assert report["eps_g"] < 1.0005 * min_error
    optimum = {name: report["best"][name] for name in expected_optimum}
    assert optimum == pytest.approx(expected_optimum, rel=0.02)


@full
def test_optimum_on_bound_is_reported_and_written_to_config(psim):
    stdout = psim(f"{TUNE_REGRESSION} --over rate=0.01:0.1:log --over q0=0:1 -o a.toml").stdout
    assert "best rate lies on a bound" in stdout
    psim("theory --config a.toml -o a.h5")
    assert (load("a.h5").attrs["rate"], load("a.h5").attrs["q0"]) == (0.1, 0)
    assert "exists" in psim(f"{TUNE_REGRESSION} --over rate=0.1:1 -o a.toml", code=2).stderr


@full
def test_model_without_theory_is_tuned_by_simulation():
    options = {"scenario": "regression", "sigma": 0.5, "n": 30, "training_set": 3, "seed": 1}
    optimum = tune(**options, over={"decay": (0, 0.5)}, at=30)
    swept_errors = simulate(**options, sweep={"decay": "0:0.5:51"}, alphas=[30]).eps_g_mean
    assert "100 students" in optimum.attrs["method"] and not optimum.attrs["on_a_bound"]
    assert 0.99 * swept_errors.min() < optimum.eps_g <= swept_errors.min() * (1 + 1e-4)
    assert swept_errors.min() < 0.95 * swept_errors[0]


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--over rate=0.1:1 --rate 0.3", "keep one"),
        ("--over r0=0:1 --q0 1e-30", "does not depend"),
        ("--over rate=1", "LOW:HIGH"),
        ("--over rate=2:1", "must rise"),
        ("--over rat=0.1:1", "did you mean rate"),
        ("--over rate=-1:1", "at least 0"),
        ("--over units=1:3", "--sweep"),
        ("--over q0=0:1 --stages 2", "cannot change"),
    ],
)
def test_invalid_range_is_rejected(psim, flags, expected_message):
    assert expected_message in psim(f"{TUNE_REGRESSION} {flags}", code=2).stderr


@full
def test_sweep_table_includes_best_point(psim):
    command_line = "theory --scenario regression --sweep rate=0.01:1.9:120 --alphas 20 -o a.h5"
    (row,) = (row for row in psim(command_line).stdout.splitlines() if "best" in row)
    best_rate = load("a.h5").eps_g_theory.idxmin("rate").item()
    assert float(row.split()[0]) == pytest.approx(best_rate, rel=1e-5)


@full
def test_averaged_error_is_the_objective_if_weights_are_averaged(psim):
    options = {"scenario": "regression", "sigma": 0.5, "average": 5}
    optimum = tune(**options, over={"rate": (0.01, 1.9, "log")}, at=100)
    scan = solve_theory(**options, sweep={"rate": [0.037, 0.1, 0.3, 1]}, alphas=[100]).isel(alpha=0)
    assert 0.2 < optimum.rate < 0.4
    assert optimum.eps_averaged <= scan.eps_averaged_theory.min()
    # Control: ε_g of the unaveraged weights has its minimum at a different rate.
    assert optimum.eps_g > 5 * optimum.eps_averaged
    assert scan.eps_g_theory.argmin("rate") == 0
    flags = "--scenario regression --sigma 0.5 --average 5"
    rows = psim(f"theory {flags} --sweep rate=0.037,0.3 --alphas 100").stdout.splitlines()
    assert "best" in rows[2]
    report = json.loads(psim(f"tune {flags} --over rate=0.01:1.9:log --at 100 --json").stdout)
    assert report["objective"] == "eps_averaged" and report["eps_g"] == optimum.eps_g
