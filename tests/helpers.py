"""Constants and functions that the tests share."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import perceptron_sim
from perceptron_sim.config.config_file import apply_config_file
from perceptron_sim.config.option_parsing import parse_options
from perceptron_sim.config.resolution import resolve_configuration

ROOT = Path(__file__).parents[1]
REFERENCE = json.loads((ROOT / "tests/data/reference.json").read_text())
GENERAL_REFERENCE = json.loads((ROOT / "tests/data/reference-general.json").read_text())
LAYERS_REFERENCE = json.loads((ROOT / "tests/data/reference-layers.json").read_text())["curves"]
USER_TANH_ACTIVATION = f"{ROOT}/tests/data/functions.py:soft"
EXAMPLE_RULES = ROOT / "configs/rules.py"
SMALL_RUN_FLAGS = "--n 20 --students 4 --alpha-max 2 --inputs gaussian"
PSIM_COMMAND = [sys.executable, "-m", "perceptron_sim"]
PAPER_RULES = ("hebb", "perceptron", "adatron", "oracle", "optimal", "adaptive", "adaptive-omega")
ENGINES = {"weights": {"inputs": "binary"}, "overlaps": {"inputs": "gaussian"}}
# With about 5,000 such comparisons in the suite, a false positive at 4.5 has a probability of 3%.
MAX_STANDARD_ERRORS = 4.5
full = pytest.mark.full


def mark_slow_cases(cases, is_quick, ids=str):
    """Return pytest parameters, marked `full` unless `is_quick(case)` is true."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else (case,)),
            marks=() if is_quick(case) else full,
            id=ids(case),
        )
        for case in cases
    ]


def nan_safe_max(values):
    """Return the maximum over a list of arrays. NaN counts as infinity, so it exceeds any bound."""
    flat = np.concatenate([np.ravel(array) for array in values])
    return np.where(np.isnan(flat), np.inf, flat).max()


def build_options(**options):
    """Return `options` completed to a model without noise or clusters, unless they specify some."""
    explicit_names = {*options, *options.get("sweep", ()), *options.get("schedule", ())}
    noise = {} if {"lam_schedule", "lam", "scenario"} & explicit_names else {"lam": 0}
    return {"scenario": "output-noise", **noise, **options}


def simulate(**options):
    """Simulate `build_options(**options)`, by default with seed 1 and without the theory."""
    return perceptron_sim.simulate(**build_options(**{"seed": 1, "no_theory": True} | options))


def simulate_with_resumption(**options):
    """Rerun with a tiny time limit until the run ends. Return its result and the stop count."""
    for stop_count in range(1000):
        try:
            return simulate(**{"output": "a.h5"} | options, time_limit="0.001s"), stop_count
        except perceptron_sim.PsimError as error:
            assert "time limit" in str(error)
    raise AssertionError("the run is incomplete after 1000 resumptions")


def solve_theory(**options):
    return perceptron_sim.solve_theory(**build_options(**options))


def get_reference_options(curve):
    options = dict(curve["model"])
    if options["rule"] == "margin":
        options |= {"rule": f"{EXAMPLE_RULES}:margin", "set": {"kappa": options.pop("kappa")}}
    if options["rule"] == "self_annealing":
        options["rule"] = f"{EXAMPLE_RULES}:self_annealing"
    if "*" in options.get("teacher", ""):
        options["teacher"] = f"{EXAMPLE_RULES}:reversed_wedge"
    return options


def compute_reference_deviation(curve):
    """Return the maximum relative deviation of the theory from a `curve` of LAYERS_REFERENCE."""
    theory = solve_theory(**curve["model"], inputs="gaussian", alphas=curve["alpha"])
    if "r_theory" in theory:
        theory["overlap_teacher_theory"] = theory.r_theory * theory.q_theory**0.5
    observables = curve.keys() - {"model", "alpha"}
    return nan_safe_max(
        abs(theory[f"{k}_theory"].values.ravel() / np.ravel(curve[k]) - 1) for k in observables
    )


def compute_theory_deviation(result, name, finite_size):
    """Return the maximum |mean − theory| of the observable `name`, in units of its tolerance.

    The tolerance is MAX_STANDARD_ERRORS standard errors plus `finite_size` times the theory.
    """
    mean, sem, expected = (result[f"{name}_{suffix}"] for suffix in ("mean", "sem", "theory"))
    return nan_safe_max(
        [abs(mean - expected) / (MAX_STANDARD_ERRORS * sem + finite_size * abs(expected))]
    )


def format_curve_id(curve):
    return " ".join(f"{key}={value}" for key, value in curve["model"].items())[:90]


def start_command(line, *extra_arguments, env=None, **popen):
    """Start `psim LINE` as a subprocess. `line` is split at spaces, unlike `extra_arguments`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    arguments = [*PSIM_COMMAND, *line.split(), *map(str, extra_arguments)]
    return subprocess.Popen(arguments, env=os.environ | (env or {}), **pipes | popen)


def wait_for_exit(process, code=0):
    """Wait for `process`, assert that its exit code is `code`, and return its standard error."""
    try:
        _, stderr = process.communicate(timeout=300)
    finally:
        process.kill()  # after a timeout, it would slow down all later tests
    assert process.returncode == code, stderr
    assert "Traceback" not in stderr
    return stderr


def run_examples(blocks):
    """Run each (language, code) pair of `blocks` in the current directory, and assert success."""
    assert blocks
    Path("configs").symlink_to(ROOT / "configs")
    for language, code in blocks:
        # scripts/psim would set up an environment, and scripts/test would run this very test.
        code = re.sub(r"^scripts/test.*", "", code.replace("scripts/psim", "psim"), flags=re.M)
        command = ["bash", "-euc", code] if language == "sh" else [sys.executable, "-c", code]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
        assert process.returncode == 0, code + process.stderr


def wait_until(condition, timeout=120, poll_interval=0.005):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(poll_interval)


def assert_same_run(actual, expected):
    """Assert that per-student variables are identical, and all others equal up to rounding."""
    assert set(actual.data_vars) == set(expected.data_vars)
    for name, variable in actual.data_vars.items():
        if "student" in variable.dims or variable.dtype.kind in "OU":
            np.testing.assert_array_equal(variable, expected[name], err_msg=name)
        else:
            np.testing.assert_allclose(
                variable, expected[name], rtol=1e-12, atol=1e-15, err_msg=name
            )


def resolve_options(**options):
    return resolve_configuration(apply_config_file(parse_options(options)))
