"""A compiled rule computes the same values as in Python, or the run stops with the cause."""

from pathlib import Path

import numpy as np
import pytest
from helpers import full, mark_slow_cases, simulate, solve_theory

from perceptron_sim import PsimError, load

OPTIONS = {"n": 20, "students": 2, "alphas": [1, 5], "inputs": "gaussian", "lam": 0.1}
COMMAND = "output-noise --n 20 --students 2 --alphas 1,5 --inputs gaussian --seed 1 --no-theory"
RULE_TEMPLATE = """import math, numpy
RATES = numpy.array([1.0, 0.5, 0.25])
RATE_TUPLE = (1.0, 0.5, 0.25)
def f(x, alpha):
    return {expression}
"""


def write_rule(expression):
    """Write a rule that returns `expression` to r.py, and return its value for `--rule`."""
    Path("r.py").write_text(RULE_TEMPLATE.format(expression=expression))
    return "r.py:f"


# Each key relies on Python's integer semantics or on negative indices, and its value does not.
EQUIVALENT_EXPRESSIONS = {
    "2 ** -int(alpha)": "2.0 ** -math.floor(alpha)",
    "float(x <= 0) + RATES[-1 - int(alpha) % 3] + 10 ** (5 * int(alpha)) / 1e5 ** int(alpha)": (
        "(1.0 if x <= 0 else 0.0) + RATE_TUPLE[2 - int(alpha) % 3] + 1.0"
    ),
}


@pytest.mark.parametrize(
    "expression",
    mark_slow_cases(EQUIVALENT_EXPRESSIONS, lambda expression: expression.startswith("2 **")),
)
def test_compiled_rule_follows_python_semantics(expression):
    actual = simulate(**OPTIONS, rule=write_rule(expression))
    expected = simulate(**OPTIONS, rule=write_rule(EQUIVALENT_EXPRESSIONS[expression]))
    np.testing.assert_allclose(actual.q, expected.q, rtol=1e-12)


ERROR_BY_EXPRESSION = {
    "RATES[int(alpha)]": "alpha=3) raises IndexError",
    "min(1.0, 1 / (3 - int(alpha)))": "alpha=3) raises ZeroDivisionError",
    "1.0 if math.sqrt(2.99 - alpha) > 0 else 0.5": "alpha=3) raises ValueError",
    "1 / (1 + math.exp(300 * int(alpha)))": "alpha=3) raises OverflowError",
    "1.0 if (1 << (25 * int(alpha))) > 0 else 0.0": "alpha=3) needs a number beyond 64 bits",
}


@pytest.mark.parametrize(
    "expression",
    mark_slow_cases(ERROR_BY_EXPRESSION, lambda expression: expression.startswith("RATES")),
)
def test_exception_in_a_rule_stops_the_run_and_reports_the_arguments(psim, expression):
    stderr = psim(f"{COMMAND} --rule {write_rule(expression)} -o a.h5", code=1).stderr
    assert ERROR_BY_EXPRESSION[expression] in stderr
    assert np.isfinite(load("a.h5").eps_g_mean).values.tolist() == [True, False]


@full
def test_exception_in_a_rule_stops_the_theory():
    with pytest.raises(PsimError, match="IndexError"):
        solve_theory(rule=write_rule("RATES[int(alpha)]"), alphas=[5])
