"""User-defined rules: their accepted forms, their inputs, their loading and their errors."""

import functools
import inspect
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import EXAMPLE_RULES, PAPER_RULES, assert_same_run, full, simulate, solve_theory

import perceptron_sim
from perceptron_sim.model.rules import RULES

OPTIONS = {"n": 20, "students": 4, "alphas": [1, 5], "inputs": "gaussian", "lam": 0.1}
COMMAND = "output-noise --n 20 --students 4 --alphas 1,5 --inputs gaussian --seed 1 --no-theory"


# Accepted forms


@full
@pytest.mark.parametrize("name", PAPER_RULES[2::2])
def test_copy_of_a_builtin_rule_gives_the_same_result(name):
    source = inspect.getsource(inspect.getmodule(RULES[name].function.implementation))
    source = source.replace("from ...", "from perceptron_sim.")
    source = source.replace("from ..", "from perceptron_sim.model.")
    Path("copy.py").write_text(source)
    actual = simulate(**OPTIONS, rule=f"copy.py:{name.replace('-', '_')}")
    assert_same_run(actual, simulate(**OPTIONS, rule=name))
    assert actual.attrs["rule_source"] == source


@full
def test_rule_that_uses_the_math_module_works_in_both_engines_and_the_theory():
    @perceptron_sim.learning_rule(q0=0)
    def optimal_from_math(x, q, one_minus_q, lam):
        width = math.sqrt(one_minus_q)
        t = math.sqrt(q) * x / width
        numerator = (1 - 2 * lam) * width * math.exp(-t * t / 2) / math.gamma(0.5) / math.sqrt(2)
        denominator = lam + (1 - 2 * lam) * math.erfc(-t / math.sqrt(2)) / 2
        return numerator / denominator

    for inputs in ("gaussian", "binary"):
        options = OPTIONS | {"inputs": inputs, "no_theory": False}
        actual = simulate(**options, rule=optimal_from_math)
        expected = simulate(**options, rule="optimal")
        np.testing.assert_allclose(actual.eps_g, expected.eps_g, rtol=1e-4)
        np.testing.assert_allclose(actual.eps_g_theory, expected.eps_g_theory, rtol=1e-8)


@full
def test_rule_can_use_numpy_functions_and_keyword_only_parameters():
    def adatron(*, factor=1.0, h):
        # Each of the three terms equals max(−h, 0).
        total = np.where(h <= 0, -h, 0.0) + np.clip(-h, 0, None) - h * np.heaviside(-h, 1.0)
        return factor * total / 3

    actual = simulate(**OPTIONS, rule=adatron, q0=1)
    np.testing.assert_allclose(actual.eps_g, simulate(**OPTIONS, rule="adatron").eps_g, rtol=1e-9)


@full
def test_rule_can_be_a_functools_partial():
    def step_function(amplitude, x, shift=0.0):
        return amplitude if x < shift else 0.0

    options = OPTIONS | {"students": 2}
    actual = simulate(**options, rule=functools.partial(step_function, 2.0, shift=1e9))
    assert actual.q.equals(simulate(**options, rule="hebb", rate=2).q)


@full
def test_rule_inputs_satisfy_their_definitions():
    def checked_hebb(x, h, q, one_minus_q, r, one_minus_r2, alpha, lam_hat, lam, omega, n):
        residual = abs(h - x * math.sqrt(q))
        residual += abs(1 - q - one_minus_q) + abs(1 - r * r - one_minus_r2)
        are_parameters_valid = lam == 0.1 and omega == 1 and n >= 20
        is_in_range = 0 <= lam_hat <= 1 and 0 <= alpha <= 5.001
        return 0.01 if residual < 1e-6 and are_parameters_valid and is_in_range else math.nan

    result = simulate(**OPTIONS, rule=checked_hebb, no_theory=False)
    np.testing.assert_allclose(result.eps_g, simulate(**OPTIONS, rule="hebb").eps_g)
    expected_theory = solve_theory(**OPTIONS, rule="hebb").eps_g_theory
    np.testing.assert_allclose(result.eps_g_theory, expected_theory)


# Loading


@full
def test_concurrently_loaded_rules_import_helpers_from_their_respective_directories():
    for value in (1, 2):
        directory = Path(str(value))
        directory.mkdir()
        (directory / "helper.py").write_text(f"import time\ntime.sleep(0.002)\nK = {value}.0\n")
        (directory / "r.py").write_text("import helper\ndef f():\n    return helper.K\n")

    def compute_max_q(directory_name):
        return simulate(**OPTIONS | {"students": 2}, rule=f"{directory_name}/r.py:f").q.max().item()

    with ThreadPoolExecutor(2) as pool:
        q_values = list(pool.map(compute_max_q, ["1", "2"] * 30))
    assert q_values == [q_values[0], 4 * q_values[0]] * 30


def test_code_stored_in_a_result_is_never_executed(psim):
    Path("r.py").write_text("open('executed', 'w').close()\ndef f(x):\n    return 1.0\n")
    psim(f"{COMMAND} --rule r.py:f -o a.h5")
    os.remove("executed")
    assert "--rule" in psim("run --config a.h5 -o b.h5", code=2).stderr
    for line in ("show a.h5", "export a.h5 -o a.csv", "merge a.h5 -o c.h5", "plot a.h5 -o a.png"):
        psim(line)
    assert not Path("executed").exists()
    assert "already holds" in psim("run --config a.h5 --rule r.py:f -o a.h5").stderr


# Errors


@pytest.mark.parametrize(
    ("source", "fragment"),
    [
        (None, "cannot read"),
        ("def g(x):\n    return 1.0", "no function 'f'"),
        ("def f(x)\n    return 1.0", "r.py:1"),
        ("\nimport nonexistent_module", "r.py:2: ModuleNotFoundError"),
        ("\ndef f(x, kappa):\n    return 1.0", "r.py:2: unknown parameter 'kappa'"),
        ("def f(*x):\n    return 1.0", "r.py:1"),
        ("def f(x):\n    y = x\n    return undefined(y)", "r.py:3"),
        ("from scipy.stats import norm\ndef f(x):\n    return norm.pdf(x)", "r.py:3"),
        ("def g(x):\n    return x.upper()\ndef f(x):\n    return g(x)", "r.py:2"),
        ("def f(x):\n    return 'text'", "one number"),
        ("def f(x):\n    if x < 0:\n        return 1.0", "one number"),
        ("def f(x):\n    return sum([x, 1.0])", "r.py:"),
        ("import random\ndef f(x):\n    return random.random()", "random numbers"),
    ],
)
def test_invalid_rule_is_rejected_with_a_one_line_message(psim, source, fragment):
    if source:
        Path("r.py").write_text(source)
    stderr = psim(f"{COMMAND} --rule r.py:f --quiet", code=2).stderr
    assert fragment in stderr and len(stderr) < 400 and stderr.count("\n") == 1
    assert not list(Path().glob("*.h5*"))


FAULTY_RULE = """import math
def f(h, alpha, fault=0):
    if fault == 1 and alpha > 3:
        return math.nan
    if fault == 2 and alpha > 3:
        return math.inf
    if fault == 3 and alpha > 3:
        raise ValueError("injected fault")
    if fault == 4:  # Q diverges
        return 2 * h + 1
    if fault == 5:  # Q collapses
        return -h
    return 0.0
"""


@full
@pytest.mark.parametrize("inputs", ["binary", "gaussian"])
def test_numerical_failure_of_a_rule_stops_the_run(psim, inputs):
    Path("r.py").write_text(FAULTY_RULE)
    line = f"output-noise --inputs {inputs} --n 100 --students 2 --alphas 1000 --rule r.py:f --set"
    for fault in (1, 2, 3):
        assert "by α = 3.2 " in psim(f"{line} fault={fault}", code=1).stderr
    assert "diverged" in psim(f"{line} fault=4", code=1).stderr
    assert "scale_free" in psim(f"{line} fault=5 --q0 1", code=1).stderr
    assert "--q0" in psim(f"{line} fault=0", code=1).stderr
    assert not list(Path().glob("*.h5*"))


@pytest.mark.parametrize("thread_count", [1, 2])
def test_error_names_the_sweep_point_at_which_the_weights_stay_zero(psim, thread_count):
    line = f"{COMMAND} --students 16 --rule {EXAMPLE_RULES}:margin --sweep kappa=0.5,0"
    assert "at kappa = 0.0: under rule" in psim(f"{line} --threads {thread_count}", code=1).stderr


@full
def test_weights_that_return_to_zero_are_not_an_error():
    options = {"rule": "perceptron", "lam": 0.3, "n": 4, "alphas": [0.5], "threads": 400}
    assert (simulate(**options, students=400).q == 0).any()
