"""Derived defaults are constant along numeric sweep axes and in `tune`.

Any parameter that does differ between points is stored, displayed and exported.
"""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    MAX_STANDARD_ERRORS,
    assert_same_run,
    full,
    resolve_options,
    simulate,
    solve_theory,
)

import perceptron_sim
from perceptron_sim import BadInput, fit, load, plot
from perceptron_sim.theory.systems.one_unit import OneUnitTheory

DERIVED_NAMES = ("rate", "bias_rate", "q0", "r0")
REGRESSION, COMMITTEE = {"scenario": "regression"}, {"scenario": "committee"}
SMALL_FLAGS = "--n 20 --alphas 1,2 --students 3 --seed 1"


def resolve_point_values(name, **options):
    """Return the resolved value of the parameter `name` at each point of the sweep."""
    return [model.values[name] for model in resolve_options(**options).models]


def export_rows(psim, *paths):
    """Return the rows that `psim export` writes for `paths`, as dictionaries."""
    return [*csv.DictReader(io.StringIO(psim("export -o -", *paths).stdout))]


@pytest.mark.parametrize(
    ("options", "name", "expected"),
    [
        (REGRESSION | {"sweep": {"momentum": [0, 0.5, 0.9]}}, "rate", 0.05),
        (COMMITTEE | {"sweep": {"units": [2, 4, 8]}}, "rate", 0.375),
        (COMMITTEE | {"sweep": {"teacher_units": [2, 6]}}, "rate", 0.5),
        (COMMITTEE | {"sweep": {"head": [-2, 1]}}, "rate", 0.38),
        (REGRESSION | {"teacher": "he3", "sweep": {"n": [3200, 100, 1600]}}, "rate", 0.00095),
        (REGRESSION | {"n": 100, "sweep": {"batch": [1, 151]}}, "rate", 0.25),
        (REGRESSION | {"batch": "n/4", "sweep": {"n": [8, 80], "momentum": [0, 0.5]}},
         "rate", 0.25),
        (REGRESSION | {"teacher": "erf", "sweep": {"units": [1, 2]}}, "q0", 1),
        (REGRESSION | {"teacher": "erf", "sweep": {"teacher_units": [1, 2]}}, "q0", 0.25),
        (REGRESSION | {"teacher": "erf", "sweep": {"teacher_units": [1, 2]}}, "r0", 0.3),
    ],
)  # fmt: skip
def test_numeric_axis_uses_most_conservative_default(options, name, expected):
    assert {*resolve_point_values(name, **options)} == {expected}


def test_default_bias_rate_for_data_is_constant_along_sweep():
    inputs = np.random.default_rng(0).normal(size=(50, 8))
    options = {"scenario": "data", "data": {"x": inputs, "y": inputs[:, 0] + 0.1}}
    separate_rates = [
        resolve_point_values("bias_rate", **options, momentum=beta)[0] for beta in (0, 0.9)
    ]
    assert separate_rates[0] < separate_rates[1]
    swept_rates = resolve_point_values("bias_rate", **options, sweep={"momentum": [0, 0.9]})
    assert swept_rates == separate_rates[:1] * 2


def test_defaults_vary_along_categorical_axis_and_explicit_values_are_kept():
    sweep = {"teacher": ["he3", "erf"], "n": [3200, 100]}
    assert resolve_point_values("rate", **REGRESSION, sweep=sweep) == [0.00095, 0.00095, 0.5, 0.5]
    assert resolve_point_values("r0", **REGRESSION, sweep=sweep) == [0.7, 0.7, 0, 0]
    explicit_rates = resolve_point_values("rate", **REGRESSION, rate="1/n", sweep={"n": [10, 100]})
    assert explicit_rates == [0.1, 0.01]


@full
def test_momentum_sweep_changes_error_and_header_shows_rate(psim):
    output = psim("theory --scenario regression --n 1000 --sweep momentum=0,0.5,0.9 --alphas 20")
    errors = [float(line.split()[2]) for line in output.stdout.splitlines()[1:]]
    assert errors[0] > 2 * errors[1] > 4 * errors[2] and "rate=0.05 " in output.stderr
    output = psim("theory --scenario regression --teacher he3 --sweep n=3200,100,1600 --alphas 1")
    assert "rate=0.00095 " in output.stderr
    assert "rate=1 " in psim("theory --scenario output-noise --alphas 1").stderr


@full
def test_escape_time_from_fixed_overlap_is_independent_of_n():
    """If the default rate were proportional to √N below N = 1000, the exponent would be −0.35."""
    options = REGRESSION | {"teacher": "he3", "sigma": 0, "passage": "r>0.9", "stop": True}
    n_values = [100, 200, 400, 800, 1600, 3200]
    result = simulate(**options, sweep={"n": n_values}, alpha_max=1000, students=32)
    report = fit(result, "passage", against="n", stat="median")
    assert abs(report.exponent) < MAX_STANDARD_ERRORS * report.exponent_error + 0.01 < 0.1


def test_sweep_point_is_identical_to_run_with_its_resolved_parameters():
    options = REGRESSION | {"n": 20, "students": 3, "alphas": [1, 2]}
    swept = simulate(**options, sweep={"rho": [0, 4]}, eta=0.5)
    rate = swept.attrs["rate"]
    assert rate < 0.5
    single_run = simulate(**options, rho=4, eta=0.5, rate=rate)
    np.testing.assert_array_equal(swept.q.sel(rho=4), single_run.q)


@full
def test_tune_evaluates_all_candidates_at_same_default_rate(psim):
    command_line = "tune --scenario regression --n 1000 --over momentum=0:0.95 --at 20"
    stdout = psim(f"{command_line} -o best.toml").stdout
    assert "rate=0.025" in stdout
    momentum = float(stdout.split()[1])
    scan = {"momentum": [0.71, momentum - 0.02, momentum, momentum + 0.02]}
    errors = solve_theory(**REGRESSION, n=1000, rate=0.025, sweep=scan, alphas=[20]).eps_g_theory
    assert errors.argmin("momentum") == 2
    optimum = perceptron_sim.solve_theory(config="best.toml")
    assert optimum.eps_g_theory[-1] == pytest.approx(errors.min().item(), rel=1e-3)


# Random sweeps. Only their parameters are tested, so only the theory is solved, up to α = 0.1.

SWEEP_COUNT = 30
NUMERIC_AXES = {
    "n": [20, 50, 2000],
    "units": [1, 2, 5],
    "teacher_units": [1, 2, 3],
    "momentum": [0, 0.5, 0.9],
    "batch": [1, 2, 40],
    "head": [0.5, 1, 3],
    "sigma": [0, 0.1, 0.3],
    "q0": [0.5, 1, 2],
}
CATEGORICAL_AXES = {
    "teacher": ["erf", "relu", "square", "he3"],
    "rule": ["gradient", "correlation"],
}
FORMULAS = [{}, {"decay": "2/n"}, {"rate": "0.02/sqrt(n)"}, {"r0": "n**-0.5"}]


def draw_sweep(seed):
    """Return a random sweep's command line, its numeric axis names and its explicit options."""
    rng = np.random.default_rng(seed)
    numeric_axes = rng.choice([*NUMERIC_AXES], rng.integers(1, 3), replace=False).tolist()
    categorical_axes = rng.choice([*CATEGORICAL_AXES], rng.integers(0, 2), replace=False).tolist()
    swept_names = numeric_axes + categorical_axes
    options = {"n": 100, "teacher": "erf", "q0": 1} | FORMULAS[rng.integers(len(FORMULAS))]
    if "r0" not in options:
        del options["q0"]
    flags = [f"--{name} {value}" for name, value in options.items() if name not in swept_names]
    for name in rng.permutation(swept_names).tolist():
        values = rng.choice((NUMERIC_AXES | CATEGORICAL_AXES)[name], 2, replace=False)
        flags.append(f"--sweep {name}={values[0]},{values[1]}")
    return f"theory --scenario regression --alphas 0.1 {' '.join(flags)}", numeric_axes, options


def parse_command(command_line):
    """Return the options of a command from `draw_sweep`, as keywords."""
    arguments = command_line.split()[1:]
    pairs = [*zip(arguments[::2], arguments[1::2], strict=True)]
    sweep = dict(value.split("=") for flag, value in pairs if flag == "--sweep")
    return {flag[2:]: value for flag, value in pairs} | {"sweep": sweep}


def find_varying_datasets(result):
    """Return the parameters that `result` stores per point, independently of psim's schema."""
    return {
        name: variable
        for name, variable in result.data_vars.items()
        if "alpha" not in variable.dims and not name.startswith("theory_")
    }


@full
@pytest.mark.parametrize("seed", range(SWEEP_COUNT))
def test_varying_parameters_are_stored_displayed_and_exported(psim, monkeypatch, seed):
    monkeypatch.setattr("perceptron_sim.theory.solver.find_validity_limit", lambda *_: np.inf)
    # This selects the closed forms of `CommitteeTheory`, which require no compilation.
    monkeypatch.setattr(OneUnitTheory, "supports_model", lambda _self, _model: False)
    command_line, numeric_axes, explicit_options = draw_sweep(seed)
    run_table = psim(f"{command_line} -o a.h5").stdout
    result, rows = load("a.h5"), export_rows(psim, "a.h5")
    models = resolve_options(config="a.h5").models
    varying_names = {
        name for name in models[0].values if len({repr(model.values[name]) for model in models}) > 1
    }
    swept_names = {*result.examples.dims[:-1]}
    stored_names = {*find_varying_datasets(result)}
    assert swept_names <= varying_names <= stored_names | swept_names, command_line
    show_table = psim("show a.h5").stdout.partition("\n\n")[2]
    for table in (run_table, show_table):
        assert varying_names <= {*table.splitlines()[0].split()}, command_line
    for name in varying_names:
        expected_column = [str(model.values[name]) for model in models]
        assert [row[name] for row in rows] == expected_column, command_line
    for name in ({*DERIVED_NAMES} & stored_names) - explicit_options.keys():
        for axis in numeric_axes:
            assert (result[name] == result[name].isel({axis: 0})).all(), command_line


@pytest.mark.parametrize("seed", range(SWEEP_COUNT))
def test_spec_of_random_sweep_resolves_to_same_models(seed):
    original = resolve_options(**parse_command(draw_sweep(seed)[0]), seed=1)
    assert resolve_options(**original.build_spec()).model_hash == original.model_hash


@pytest.mark.parametrize(
    "extra_options", [{}, {"normalize": True}, {"n": 20, "momentum": 0.5}], ids=str
)
@pytest.mark.parametrize("role", ["teacher", "activation"])
def test_spec_preserves_initial_state_if_points_share_only_r0(role, extra_options):
    original = resolve_options(
        **REGRESSION | extra_options,
        sweep={"teacher_units": [1, 2], role: ["erf", "square"]},
        seed=1,
    )
    assert resolve_options(**original.build_spec()).model_hash == original.model_hash


def test_random_sweeps_include_defaults_that_would_vary():
    """Control: in many of the sweeps, separately resolved points have different defaults."""
    varying_count = 0
    for seed in range(SWEEP_COUNT):
        command_line, numeric_axes, explicit_options = draw_sweep(seed)
        fixed_options = parse_command(command_line)
        sweep = fixed_options.pop("sweep")
        first_point = {name: values.split(",")[0] for name, values in sweep.items()}
        second_point = first_point | {name: sweep[name].split(",")[1] for name in numeric_axes}
        first_model = resolve_options(**fixed_options | first_point).models[0]
        second_model = resolve_options(**fixed_options | second_point).models[0]
        varying_count += any(
            first_model.values[name] != second_model.values[name]
            for name in {*DERIVED_NAMES} - explicit_options.keys()
        )
    assert varying_count >= 8


@full
def test_merged_runs_display_and_replay_their_separate_rates(psim):
    for rho in (0, 4):
        psim(f"regression --rho {rho} --eta 0.5 {SMALL_FLAGS} -o {rho}.h5")
    psim("merge 0.h5 4.h5 -o merged.h5")
    merged = load("merged.h5")
    rates = merged.rate.values.tolist()
    assert rates[0] > rates[1]
    assert "rate" in psim("show merged.h5").stdout.split("\n\n")[1]
    assert [float(row["rate"]) for row in export_rows(psim, "merged.h5")[::2]] == rates
    Path("merged.toml").write_text(merged.attrs["spec"])
    for config in ("merged.h5", "merged.toml"):
        psim(f"run --config {config} -o replay.h5 --force")
        np.testing.assert_array_equal(load("replay.h5").q, merged.q)
    psim("run --config merged.h5 --sigma 0.2 -o changed.h5")
    assert load("changed.h5").attrs["rate"] == rates[1]


def test_replay_keeps_stored_defaults_unless_model_changes(psim):
    Path("r.py").write_text(
        "from perceptron_sim import learning_rule\n"
        "def f(label, output):\n    return label - output\n"
        "@learning_rule(q0=1)\ndef g(label, output):\n    return label - output\n"
    )
    axes = {"rule": ["gradient", "r.py:f"], "rho": [0, 1]}
    rates = [0.5, 0.25, 0.4, 0.2]
    options = REGRESSION | {"n": 20, "alphas": [1], "eta": 0.5, "output": "a.h5"}
    solve_theory(**options, sweep=axes, point_defaults={"rate": rates})
    replay = {"config": "a.h5", "sweep": {"rule": "gradient,r.py:f"}}
    assert resolve_point_values("rate", **replay) == rates
    assert resolve_point_values("rate", **replay, n=20) == rates
    assert resolve_point_values("rate", config="a.h5", sweep=axes | {"rho": "0:1:2"}) == rates
    for override in ({"n": 21}, {"sweep": axes | {"rho": [0, 0.5]}}):
        assert resolve_point_values("rate", **replay | override) == [0.5] * 4
    q0_values = resolve_point_values("q0", config="a.h5", sweep={"rule": "gradient,r.py:g"})
    assert q0_values == [0, 0, 1, 1]
    assert resolve_point_values("q0", config="a.h5", rule="r.py:g") == [1, 1]


@full
def test_shards_and_slices_replay_with_defaults_of_full_sweep(psim):
    command_line = "regression --sweep teacher=linear,erf --sweep rho=0,6 --eta 0.5"
    psim(f"{command_line} {SMALL_FLAGS} -o sweep.h5")
    psim(f"{command_line} {SMALL_FLAGS} --shard 0/4 -o shard.h5")
    assert "already holds" in psim("run --config shard.h5 -o shard.h5").stderr
    sweep = load("sweep.h5")
    perceptron_sim.save(sweep.sel(rho=[0]), "slice.h5")
    psim("run --config slice.h5 -o replay.h5")
    np.testing.assert_array_equal(load("replay.h5").q, sweep.q.sel(rho=[0]))
    psim("run --config replay.h5 -o second-replay.h5")
    assert_same_run(load("second-replay.h5"), load("replay.h5"))


@pytest.mark.parametrize(
    ("point_defaults", "expected_message"),
    [
        ({"rate": [1]}, "each of the 2 points"),
        ({"lam": [0, 0]}, "table of"),
        ({"rate": [-1, 1]}, "at least 0"),
    ],
)
def test_invalid_point_defaults_are_rejected(point_defaults, expected_message):
    with pytest.raises(BadInput, match=expected_message):
        resolve_options(**REGRESSION, sweep={"n": [10, 20]}, point_defaults=point_defaults)


def test_legends_and_fits_show_parameter_defined_by_formula(psim):
    result = solve_theory(**REGRESSION, rate="2/sqrt(n)", sweep={"n": [25, 100, 400]}, alpha_max=10)
    labels = [text.get_text() for text in plot(result).get_legend().get_texts()]
    assert all(rate in label for rate, label in zip(("0.4", "0.2", "0.1"), labels, strict=False))
    (label,) = (text.get_text() for text in plot(result, against="n").get_legend().get_texts())
    assert r"\gamma" in label and "0.4" in label and "0.1" in label
    assert len(fit(result, against="n").attrs["notes"].splitlines()) == 1
    assert fit(result).rate.values.tolist() == [0.4, 0.2, 0.1]
    perceptron_sim.save(result, "a.h5")
    assert "rate" in psim("fit a.h5").stdout.splitlines()[1].split()
    stdout = psim("fit a.h5 --against n").stdout
    assert "rate differs between the fitted points, from 0.4 to 0.1" in stdout


def build_data_options(class_count=2):
    """Return options for a dataset of 40 examples with `class_count` classes."""
    inputs = np.random.default_rng(0).normal(size=(40, 6))
    return {"scenario": "data", "data": {"x": inputs, "y": inputs[:, :class_count].argmax(axis=1)}}


@pytest.mark.parametrize(
    ("class_count", "extra_options", "expected_count"),
    [
        (2, {}, 1),
        (3, {}, 1),
        (2, {"rule": "perceptron", "batch": 4, "momentum": 0.5}, 1),
        (2, {"students": 5}, 5),
        (2, {"order": "shuffled"}, 100),
        (2, {"q0": 1}, 100),
        (2, {"lam": 0.1}, 100),
        (2, {"sweep": {"sigma": [0, 0.1]}}, 100),
        (2, {"teacher": "sign"}, 100),
        (3, {"rule": "multiclass-perceptron"}, 100),
    ],
    ids=str,
)
def test_deterministic_model_defaults_to_one_student(class_count, extra_options, expected_count):
    options = build_data_options(class_count) | {"order": "fixed"} | extra_options
    assert resolve_options(**options).student_count == expected_count


def test_students_of_deterministic_model_are_identical():
    options = build_data_options()
    options |= {"order": "fixed", "alphas": [5], "students": 3, "save_weights": True}
    weights = simulate(**options).weights.values
    assert (weights == weights[0]).all()
    # Control: random initial weights make the students differ.
    assert np.ptp(simulate(**options, q0=1).weights.values, axis=0).all()
