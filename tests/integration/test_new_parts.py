"""A new part either takes effect in every engine and theory, or is rejected with its name.

Each test adds files to a copy of the package, as a contributor would. The parts declare no
`effects`, so every fast path must fall back to the general path.
"""

import math

import h5py
import numpy as np
import pytest
from helpers import MAX_STANDARD_ERRORS, full, start_command, wait_for_exit
from package_copy import copy_package_with_files, read_documented_files, run_simulation

from perceptron_sim import load

pytestmark = full
HEBB_COMMAND = "output-noise --lam 0 --rule hebb --n 200 --students 60"
BIASED_HEBB_COMMAND = (
    "clustered --rule hebb --teacher cluster --inputs gaussian --balance 0.8 --bias-rate 1 --n 200"
)

# The source of a part, up to the definition of its only quantity.
PART_PREAMBLE = """from ... import parsing
from ..part import Parameter, Part

part = Part(Parameter("strength", 0.0, parsing.make_float_parser(0), "A parameter of the test."))


@part.define_quantity
"""
# A decay of J that depends on the example, which neither `--decay` nor a rule can express.
CONDITIONAL_DECAY = """def weights_from_weights(weights_from_weights, strength, field):
    return weights_from_weights - (strength if field > 0 else 0.0)
"""
# The update is nonzero even where the rule returns 0, so no example may be skipped.
HEBBIAN_TERM = """def update(update, strength, label):
    return update + strength * label
"""
SHIFTED_TARGET = """def target(target, strength):
    return target + strength
"""
BIAS_FEEDBACK = """def update(update, strength, field, weights_field):
    return update - strength * (field - weights_field)
"""
INVERTED_LABEL = """def label(label, strength):
    return -label
"""
AUXILIARY_ERROR_PART = """import numpy as np

from ... import parsing
from ..part import WEIGHTS, Parameter, Part

part = Part(Parameter("multiplier", 1.0, parsing.make_float_parser(0), "A parameter of the test."))


@part.add_auxiliary_error
def eps_scaled(model, alphas):
    from ..state_transform import StateTransform

    return StateTransform({WEIGHTS: np.full(len(alphas), model.parameters.multiplier)})
"""


def add_part(definition):
    """Add the part `perturbation`, with the parameter `strength` and the quantity `definition`."""
    copy_package_with_files({"model/parts/perturbation.py": PART_PREAMBLE + definition})


def run_process(line, code=0):
    """Run `psim LINE` as a subprocess, assert its exit `code`, and return its standard error."""
    return wait_for_exit(start_command(line), code)


def is_mean_close(result, name, expected, finite_size=0.0):
    """Return whether the mean of the observable `name` equals `expected` within a tolerance.

    The tolerance is MAX_STANDARD_ERRORS standard errors plus `finite_size` times `expected`.
    """
    tolerance = MAX_STANDARD_ERRORS * result[f"{name}_sem"] + finite_size * abs(expected)
    return bool((abs(result[f"{name}_mean"] - expected) < tolerance).all())


@pytest.mark.parametrize("inputs", ["binary", "gaussian"])
def test_both_engines_apply_a_decay_that_depends_on_the_example(inputs):
    """Half of all steps shrink J, which is equivalent to a decay of `strength`/2."""
    add_part(CONDITIONAL_DECAY)
    line = f"{HEBB_COMMAND} --strength 2 --inputs {inputs} --alphas 8 --seed 1 -o a.h5"
    assert "no theory with perturbation" in run_process(line)
    result, expected_q = load("a.h5"), 2 / math.pi + 1 / 2
    assert is_mean_close(result, "q", expected_q, 0.02)
    assert not is_mean_close(result, "q", 1.2 * expected_q, 0.02)


def test_skipping_and_the_one_unit_theory_fall_back_for_a_refined_update():
    """The rule returns 0 for most examples, so the added term alone gives Hebb's Q = 2α²/π."""
    add_part(HEBBIAN_TERM)
    line = "output-noise --lam 0 --rule perceptron --inputs gaussian --n 20 --students 20"
    result = run_simulation(f"{line} --strength 1 --alphas 3000")
    assert result.q_theory.item() == pytest.approx(2 * 3000**2 / math.pi, rel=0.03)
    assert is_mean_close(result, "q", result.q_theory, 0.01)


@pytest.mark.parametrize(
    "scenario", ["regression --sigma 0", "committee", "output-noise --lam 0 --rule hebb"]
)
def test_closed_forms_fall_back_for_a_shifted_target(scenario):
    """A student that is odd in its input cannot learn the shift, which bounds ε_g from below."""
    add_part(SHIFTED_TARGET)
    if "hebb" in scenario:
        rate_flag, min_error = "", math.erf(0.5 / math.sqrt(2)) / 2
    else:
        rate_flag, min_error = "--rate 0.3", 0.5**2 / 2
    result = run_simulation(
        f"{scenario} {rate_flag} --inputs gaussian --strength 0.5 --n 200 --students 20 --alphas 60"
    )
    assert min_error < result.eps_g_theory.item() < 1.6 * min_error
    assert is_mean_close(result, "eps_g", result.eps_g_theory, 0.02)


@pytest.mark.parametrize(
    ("definition", "fragment"),
    [
        (INVERTED_LABEL, "part perturbation defines label"),
        (CONDITIONAL_DECAY.replace("from_weights", "from_wieghts"), "weights_from_weights"),
        ("def weights_from_weights(strength):\n    return -strength\n", "discards what decay"),
    ],
    ids=["protected quantity", "misspelt quantity", "discarded definition"],
)
def test_invalid_definition_is_rejected_by_name(definition, fragment):
    add_part(definition)
    assert fragment in run_process(f"{HEBB_COMMAND} --strength 1 --decay 1", code=2)


def test_documented_parameter_and_activation_work_in_runs_and_jobs():
    copy_package_with_files(read_documented_files())
    flags = "--scenario regression --teacher softsign --rate 2 --sweep clip=0.05,10 --seed 1"
    flags += " --n 300 --alphas 1,5 --students 40"
    for engine in ("overlaps", "weights"):
        run_process(f"run {flags} --engine {engine} -o {engine}.h5")
        run_process(f"compare {engine}.h5")
        clipped_error, unclipped_error = load(f"{engine}.h5").eps_g_mean.values[:, 0]
        assert clipped_error > 1.5 * unclipped_error
    assert "already holds" in run_process("run --config weights.h5 -o weights.h5")
    run_process(f"submit {flags} --shards 1 --dry-run -o job")
    assert "already holds" in run_process("run --config job/job.toml -o overlaps.h5")


@pytest.mark.parametrize("inputs", ["gaussian", "binary"])
def test_documented_auxiliary_vector_matches_the_exact_solution(inputs):
    """Hebb's updates do not depend on J, so J·B/N follows from two linear equations."""
    copy_package_with_files(read_documented_files())
    result = run_simulation(f"{HEBB_COMMAND} --inputs {inputs} --friction 2 --alphas 1,3")
    alpha = result.alpha.values
    overlap = result.r_theory * np.sqrt(result.q_theory)
    expected_overlap = math.sqrt(2 / math.pi) * (alpha - (1 - np.exp(-2 * alpha)) / 2)
    np.testing.assert_allclose(overlap, expected_overlap, rtol=2e-3)
    assert is_mean_close(result, "q", result.q_theory, 0.02)
    plain_hebb_q = 2 * alpha**2 / math.pi + alpha
    assert not is_mean_close(result, "q", plain_hebb_q, 0.02)


def test_weights_field_excludes_the_bias():
    """The part adds −θ to the update, so the bias θ converges to the mean label."""
    add_part(BIAS_FEEDBACK)
    result = run_simulation(f"{BIASED_HEBB_COMMAND} --strength 1 --alphas 10")
    assert result.bias_theory.item() == pytest.approx(0.6, rel=1e-3)
    assert is_mean_close(result, "bias", 0.6)


def test_auxiliary_vector_does_not_change_the_bias_update():
    copy_package_with_files(read_documented_files())
    result = run_simulation(f"{BIASED_HEBB_COMMAND} --friction 2 --alphas 5")
    assert result.bias_theory.item() == pytest.approx(5 * (0.8 - 0.2), rel=1e-3)
    assert is_mean_close(result, "bias", 3)


def test_part_records_an_auxiliary_error():
    """A converged linear student whose weights are multiplied by 3 has the error (3 − 1)²/2."""
    copy_package_with_files({"model/parts/weight_scaling.py": AUXILIARY_ERROR_PART})
    line = "regression --sigma 0 --multiplier 3 --n 50 --students 4 --alphas 0,30"
    result = run_simulation(f"{line} --passage eps_scaled>1")
    np.testing.assert_allclose(result.eps_scaled_mean, [0.5, 2], rtol=1e-3)
    np.testing.assert_allclose(result.eps_scaled_theory, [0.5, 2], rtol=1e-3)
    assert np.isfinite(result.passage).all()
    with h5py.File("a.h5") as file:
        assert "part weight_scaling" in file["eps_scaled"].attrs["long_name"]
    run_process("plot a.h5 -y eps_scaled -o a.png")
