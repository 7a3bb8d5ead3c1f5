"""The hashes of a user-defined rule cover every value that it references, but not its formatting.

Most tests double the value f of a rule, which multiplies Q by 4 unless a stale kernel is used.
"""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from helpers import ROOT, full, mark_slow_cases, simulate

import perceptron_sim

OPTIONS = {"n": 20, "students": 4, "alphas": [1, 5], "inputs": "gaussian", "lam": 0.1}
# The source of a rule `f` that calls the function `step`, by the type of its reference to it.
INDIRECT_CALLS = {
    "default": "def f(act=step):\n    return act()",
    "tuple": "STEPS = (step, 2.0)\ndef f():\n    return STEPS[0]()",
    "attribute": (
        "import types\nNAMESPACE = types.SimpleNamespace(act=step)\nf = lambda: NAMESPACE.act()"
    ),
}


@pytest.mark.parametrize(
    "reference_type", mark_slow_cases(INDIRECT_CALLS, lambda name: name == "default")
)
def test_edit_to_an_indirectly_referenced_function_is_detected(reference_type):
    def simulate_with_constant(value):
        helper_source = f"K = {value}\ndef step():\n    return K\n"
        Path("r.py").write_text(f"{helper_source}{INDIRECT_CALLS[reference_type]}\n")
        return simulate(**OPTIONS | {"students": 2}, rule="r.py:f")

    original, doubled = simulate_with_constant(1.0), simulate_with_constant(2.0)
    np.testing.assert_array_equal(4 * original.q, doubled.q)
    assert original.attrs["model_hash"] != doubled.attrs["model_hash"]


def test_lambdas_that_differ_only_in_a_constant_are_compiled_separately():
    rules = lambda: 1.0, lambda: 2.0
    q, doubled_q = (simulate(rule=rule, q0=0, inputs="gaussian", alphas=[1]).q for rule in rules)
    np.testing.assert_allclose(doubled_q, 4 * q)


@full
def test_closures_that_differ_only_in_a_captured_value_are_compiled_separately():
    def create_rule(value):
        return lambda: value

    original, doubled = (simulate(**OPTIONS, rule=create_rule(value)) for value in (1.0, 2.0))
    np.testing.assert_array_equal(4 * original.q, doubled.q)


@full
def test_change_inside_a_numba_decorated_helper_is_detected():
    def create_rule(value):
        helper = numba.vectorize(["float64(float64)"])(lambda x: value + 0 * x)
        return numba.njit(lambda x: helper(x))

    original, doubled = (simulate(**OPTIONS, rule=create_rule(value)) for value in (1.0, 2.0))
    np.testing.assert_array_equal(4 * original.q, doubled.q)


@full
@pytest.mark.parametrize("wrapper_type", ["wraps", "partial"])
def test_change_inside_a_wrapper_of_a_psim_function_is_detected(wrapper_type):
    def create_rule(lam):
        if wrapper_type == "wraps":
            namespace = {"lam": lam, "ratio": perceptron_sim.normal_ratio}
            helper = eval("lambda t: ratio(t, lam)", namespace)
            functools.update_wrapper(helper, perceptron_sim.optimal_weight)
        else:
            helper = functools.partial(perceptron_sim.normal_ratio, lam=lam)
        return lambda x: helper(x)

    original, changed = (simulate(**OPTIONS, rule=create_rule(lam)) for lam in (0.1, 0.3))
    assert (original.q != changed.q).all()
    assert original.attrs["rule_hash"] != changed.attrs["rule_hash"]


PRINT_MODEL_HASH_SCRIPT = """
from perceptron_sim.config.option_parsing import parse_options
from perceptron_sim.config.resolution import resolve_configuration
print(resolve_configuration(parse_options({"scenario": "clustered", "rule": "r.py:f"})).model_hash)
"""


def test_model_hash_is_independent_of_formatting_and_of_a_new_parameter():
    def compute_model_hash():
        return subprocess.check_output([sys.executable, "-c", PRINT_MODEL_HASH_SCRIPT], text=True)

    Path("r.py").write_text("import math\ndef f(x, k=0.5):\n    return math.exp(-k * x * x)\n")
    original_hash = compute_model_hash()
    # `python -c` imports this copy, because it is in the working directory.
    shutil.copytree(ROOT / "perceptron_sim", "perceptron_sim")
    Path("perceptron_sim/model/parts/novel.py").write_text(
        "from ..part import Parameter, Part\npart = Part(Parameter('novel', 0.0, float, 'New.'))\n"
    )
    Path("r.py").write_text(
        'import math\n\ndef f(x: float, k=0.5):\n    "Doc."\n    return math.exp((-k) * x*x)  # !\n'
    )
    assert compute_model_hash() == original_hash
