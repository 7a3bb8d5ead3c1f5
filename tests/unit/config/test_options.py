"""Parsing and validation of options, scenarios and sweeps."""

import inspect
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray
from helpers import EXAMPLE_RULES, SMALL_RUN_FLAGS, mark_slow_cases, resolve_options, simulate
from hypothesis import given
from hypothesis import strategies as st

import perceptron_sim
from perceptron_sim.config.options import OPTIONS
from perceptron_sim.config.scenarios import SCENARIOS
from perceptron_sim.files import get_cache_directory


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("run", "--scenario"),
        ("run --scenario output-nose", "did you mean output-noise"),
        ("output-noise --lam 0.6", "--lam must be at least 0 and at most 0.5"),
        ("output-noise --lam nan", "finite"),
        ("output-noise --rate inf", "finite"),
        ("output-noise --lam 0,1", "as in 0.1"),
        ("output-noise --n 3", "from 4"),
        ("output-noise --n 1.000", "ambiguous"),
        ("output-noise --students 2.5", "must be an integer"),
        ("output-noise --students 1e999999999", "must be an integer"),
        ("output-noise --seed -1", "--seed"),
        ("weight-noise --omega 0", "above 0"),
        ("clustered --n 100 --rho 10.1", "ρ ≤ √N"),
        ("clustered --sweep n=4,100 --rho 3", "ρ ≤ √N"),
        ("clustered --drift 0.1", "without clusters"),
        ("output-noise --eta 0.5", "--rate"),
        ("output-noise --sweep eta=0,0.5", "--rate"),
        ("weight-noise --lam 0.1", "state --omega"),
        ("weight-noise --lam-schedule 0:0,5:0.1", "state --omega"),
        ("adaptive --omega 0.9", "state --lam"),
        ("clustered --assume-lam 0.1", "no effect"),
        ("output-noise --adapt-rate 1", "no effect"),
        ("output-noise --q0 1", "start from J = 0"),
        ("clustered --rule adatron --q0 0", "never moves"),
        ("output-noise --assume-lam 0.5", "below 0.5"),
        ("output-noise --lam 0.5", "initial value 0"),
        ("output-noise --lam 0.1 --lam-schedule 0:0.2", "not both"),
        ("output-noise --lam-schedule 1:0.2", "start at α = 0"),
        ("output-noise --lam-schedule 0:0.2,5", "pairs"),
        ("output-noise --alphas 1,2 --points 5", "not both"),
        ("output-noise --alpha-max 0.0001", "less than one example"),
        ("output-noise --engine overlaps", "--inputs gaussian"),
        ("output-noise --engine overlaps --inputs gaussian --save-weights", "no weights"),
        ("output-noise --decay 1000", "below N"),
        ("regression --rule optimal", "use --rule gradient"),
        ("output-noise --rule gradient", "use --rule hebb or"),
        ("regression --lam 0.1", "use --sigma"),
        ("regression --omega 0.9", "use --sigma"),
        ("regression --normalize --q0 0", "no meaning"),
        ("regression --teacher relu --q0 0", "never moves"),
        ("regression --teacher cluster", "add --rho"),
        ("regression --balance 0.3", "add --rho"),
        ("regression --anneal-power 2", "add --anneal"),
        ("regression --schedule n=0:10,1:20", "cannot change"),
        ("regression --spectrum 1 --engine overlaps", "--engine weights"),
        ("committee --q0 0", "stay identical"),
        ("committee --units 65", "to 64"),
        ("committee --n 4", "N ≥ 5"),
        ("committee --drift 0.1", "one teacher unit"),
        ("multiclass --inputs binary", "--inputs gaussian"),
        ("multiclass --activation sign", "use --activation argmax"),
        ("multiclass --sigma 0.1", "use --lam"),
        ("output-noise --units 2", "one unit"),
        ("output-noise --spectrum 1", "--inputs gaussian"),
        ("output-noise --order fixed", "--training-set"),
        (f"output-noise --teacher {EXAMPLE_RULES}:reversed_wedge", "--activation"),
        ("theory --scenario regression --training-set 2", "no theory"),
        ("data", "--data FILE"),
        ("output-noise --rule hebbb", "did you mean hebb"),
        ("output-noise --set kappa=1", "no such parameter"),
        ("output-noise --set lam=0.2", "--lam"),
        ("output-noise --sweep lamb=0,0.1", "did you mean lam"),
        ("output-noise --sweep lam=0:0.6:3", "at most 0.5"),
        ("output-noise --sweep lam=0:0.1:3:log", "above 0"),
        ("output-noise --sweep lam=0.1,0.1", "twice"),
        ("output-noise --sweep lam=0,0.1 --lam 0.2", "keep one"),
        ("output-noise --sweep students=1,2", "can be swept"),
        ("output-noise --sweep lam", "NAME=VALUE"),
        ("output-noise --time-limit 30", "with a unit"),
        ("output-noise --time-limit 10:00", "with a unit"),
        ("output-noise --shard 0/2", "--seed"),
        ("output-noise --shard 2/2 --seed 1", "count from 0"),
        ("output-noise --shard 0/200 --seed 1", "use fewer"),
        ("output-noise -o nowhere/a.h5", "does not exist"),
        ("output-noise -o .", "is a directory"),
        ("output-noise -o /proc/a.h5", "cannot write"),
        ("output-noise -o /dev/null --force", "not a regular file"),
        ("run --config none.toml", "cannot read"),
        ("run --config /dev/zero", "at most 10 MB"),
        ("output-noise --n 1e10", "1,000,000,000"),
        ("output-noise --points 1e6", "100,000"),
        ("output-noise --sweep lam=0:0.4:1000 --sweep rate=1:2:1000", "limit is 100,000"),
        ("output-noise --n 1e6 --students 1e6 --alpha-max 1e6", "updates"),
        ("output-noise --students 1e8 --points 1e4", "of memory"),
        ("output-noise --n 1e9 --alphas 0.001 --inputs gaussian --save-weights", "of memory"),
    ],
)
def test_invalid_input_is_rejected_without_writing_files(psim, command_line, expected_message):
    assert expected_message in psim(command_line, code=2).stderr
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    "command_line", ["--help", "run --help", "clustered --lam 7", "clustered --rho 40"]
)
def test_help_and_option_errors_import_no_numerical_libraries(command_line):
    command = [sys.executable, "-X", "importtime", "-m", "perceptron_sim", *command_line.split()]
    import_log = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert "click" in import_log
    assert not any(name in import_log for name in ("numpy", "numba", "scipy", "h5py"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"scenario": "output-noise"}, ("optimal", 0.1, 1, 0, 0, 0)),
        ({"scenario": "weight-noise"}, ("optimal", 0, math.cos(0.1 * math.pi), 0, 0, 0)),
        ({"scenario": "clustered"}, ("hebb", 0, 1, 2, 0.2, 1)),
        ({"scenario": "adaptive"}, ("adaptive", 0.1, 1, 0, 0, 0)),
        ({"scenario": "clustered", "rule": "optimal", "lam": 0.2}, ("optimal", 0.2, 1, 2, 0.2, 0)),
        ({"scenario": "output-noise", "rule": "adatron"}, ("adatron", 0.1, 1, 0, 0, 1)),
        ({"scenario": "output-noise", "rho": 0, "eta": 0.5}, ("optimal", 0.1, 1, 0, 0, 0)),
    ],
)
def test_scenario_sets_overridable_defaults(options, expected):
    (model,) = resolve_options(**options).models
    names = ("rule", "lam", "omega", "rho", "eta", "q0")
    assert tuple(model.values[name] for name in names) == expected


@pytest.mark.parametrize(
    "scenario", mark_slow_cases([*SCENARIOS][:-1], lambda name: name in ("clustered", "regression"))
)
def test_each_scenario_is_a_command(psim, scenario):
    output = psim(f"{scenario} {SMALL_RUN_FLAGS} --seed 5 -o a.h5")
    assert "seed=5" in output.stderr and "eps_g_theory" in output.stdout
    assert "already holds" in psim(f"run --scenario {scenario} {SMALL_RUN_FLAGS} -o a.h5").stderr
    assert SCENARIOS[scenario].summary in psim(f"{scenario} --help").stdout


def test_rule_determines_student_for_two_classes():
    sweep = {"rule": "softmax,logistic"}
    models = resolve_options(scenario="multiclass", clusters=2, sweep=sweep).models
    students = [(model.parameters.activation, model.parameters.units) for model in models]
    assert students == [("argmax", 2), ("sign", 1)]


def test_state_name_that_conflicts_with_parameter_is_rejected():
    rule = perceptron_sim.learning_rule(state={"gain": 1})(lambda gain, gain_mean=1: (gain, 0))
    with pytest.raises(ValueError, match="rename that state"):
        resolve_options(scenario="clustered", rule=rule)


def test_default_engine_depends_on_inputs_and_saved_weights():
    cases = [{}, {"inputs": "gaussian"}, {"inputs": "gaussian", "save_weights": True}]
    engines = [resolve_options(scenario="adaptive", **options).engine for options in cases]
    assert engines == ["weights", "overlaps", "weights"]


@given(
    st.floats(0.25, 1e6),
    st.integers(1, 300),
    st.sampled_from(["log", "linear"]),
    st.lists(st.integers(4, 10**4), min_size=1, max_size=3, unique=True),
)
def test_recorded_alphas_round_to_distinct_steps(alpha_max, point_count, spacing, n_values):
    grid_options = {"alpha_max": alpha_max, "points": point_count, "spacing": spacing}
    alphas = resolve_options(scenario="adaptive", **grid_options, sweep={"n": n_values}).alphas
    assert alphas[-1] == alpha_max and len(alphas) <= point_count
    for n in n_values:
        steps = [round(alpha * n) for alpha in alphas]
        assert (np.diff([0, *steps]) > 0).all()


def test_default_alphas_are_rounded_and_log_spaced():
    alphas = resolve_options(scenario="adaptive").alphas
    assert len(alphas) == 50 and {0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100} < {*alphas}
    assert all(alpha == float(f"{alpha:.3g}") for alpha in alphas)
    log_intervals = np.diff(np.log(alphas))
    assert log_intervals.max() < 1.3 * log_intervals.min()


def test_sweep_ranges_have_no_rounding_errors():
    axes = resolve_options(
        scenario="clustered", sweep=["lam=0:0.3:4", "N=10:1e4:4:log", "eta=-0.3:0.6:4"]
    ).sweep_axes
    assert axes == {
        "lam": [0, 0.1, 0.2, 0.3],
        "n": [10, 100, 1000, 10000],
        "eta": [-0.3, 0, 0.3, 0.6],
    }


def test_docstring_lists_every_option_and_unknown_names_are_rejected():
    assert all(f" {name}: " in perceptron_sim.simulate.__doc__ for name in OPTIONS)
    with pytest.raises(ValueError, match="did you mean students"):
        simulate(student=3)
    with pytest.raises(ValueError, match="no such parameter"):
        simulate(rule=f"{EXAMPLE_RULES}:margin", set={"kapa": 1})


def test_api_messages_use_keyword_syntax():
    with pytest.raises(ValueError, match=r"sweep=\{'lam'"):
        simulate(lam=[0.1, 0.2])
    with pytest.raises(ValueError, match=r"set=\{'kappa'"):
        simulate(rule=f"{EXAMPLE_RULES}:margin", kappa=1)
    with pytest.raises(ValueError, match='add inputs="gaussian"'):
        simulate(engine="overlaps")
    assert "--" not in perceptron_sim.simulate.__doc__
    assert "bias_rate" in inspect.signature(perceptron_sim.simulate).parameters


def test_numpy_and_xarray_values_are_accepted_and_rounded():
    def resolve_axis(name, values):
        return resolve_options(scenario="clustered", sweep={name: values}).sweep_axes[name]

    assert resolve_axis("n", np.geomspace(16, 1024, 7)) == [16, 32, 64, 128, 256, 512, 1024]
    assert resolve_axis("omega", np.arange(0.8, 1.01, 0.05)) == [0.8, 0.85, 0.9, 0.95, 1]
    lams = xarray.DataArray(np.linspace(0, 0.4, 5))
    assert resolve_axis("lam", lams) == [0, 0.1, 0.2, 0.3, 0.4]
    result = simulate(lam=lams[1], alphas=10 * lams + 1, inputs="gaussian", n=np.int32(20))
    assert result.attrs["lam"] == 0.1 and result.alpha.values.tolist() == [1, 2, 3, 4, 5]


def test_alphas_that_round_to_same_step_record_same_values():
    result = simulate(alphas=[1, 1.0001, 2], inputs="gaussian")
    assert (result.eps_g[:, 0] == result.eps_g[:, 1]).all() and (result.eps_g[:, 2] < 0.4).all()


def test_cache_directory_expands_tilde(monkeypatch):
    monkeypatch.setenv("PSIM_CACHE_DIR", "~/kernels")
    assert get_cache_directory() == Path.home() / "kernels"


def test_linear_spacing_gives_equidistant_alphas():
    configuration = resolve_options(
        scenario="output-noise", spacing="linear", alpha_max=10, points=4
    )
    assert [*configuration.alphas] == [2.5, 5, 7.5, 10]


@pytest.mark.parametrize(
    "teacher_options",
    [
        {"teacher_gram": [1, 2, 3]},
        {"teacher_gram": [[1, 0, 0], [0, 1, 0]]},
        {"teacher_gram": [[1, 2], [2, 1]]},
        {"teacher_gram": [1, -1]},
        {"teacher_overlap": -1, "teacher_units": 3},
        {"teacher_head": [1, 2, 3]},
    ],
    ids=str,
)
def test_invalid_teacher_is_rejected_before_initial_overlaps_are_validated(teacher_options):
    start = {"overlap_teacher": [[0.1, 0.1]], "overlap_student": [[1]]}
    options = {"scenario": "committee", "teacher_units": 2, "start": start} | teacher_options
    with pytest.raises(perceptron_sim.BadInput, match="--teacher-"):
        resolve_options(**options)
