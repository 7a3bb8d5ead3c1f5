"""The comparison in distribution of an engine with the reference implementation, literal.py."""

import zlib

import numpy as np
from cases import (
    CASES,
    ENGINES,
    MULTI_UNIT_CASES,
    OPTIMIZER_CASES,
    PAPER_CASES,
    SINGLE_UNIT_CASES,
    STORED_EXAMPLE_CASES,
    TWO_LAYER_CASES,
)
from helpers import nan_safe_max, simulate
from literal import ReferenceSimulation

# The cases of each engine in the default tier. They cover each option on at least one engine.
QUICK_CASES = {
    "binary": (
        "optimal, output noise",
        "schedule",
        "clusters",
        "teacher on the axis",
        "unequal classes",
        "training set",
    ),
    "gaussian": ("optimal, output noise", "all options", "softmax"),
    "chain": (
        "optimal, output noise",
        "adaptive, output noise",
        "clusters",
        "all options",
        "regression",
        "as many units",
        "multiclass perceptron",
    ),
}
# The errors that the reference implementation samples on a single input per student.
SINGLE_INPUT_ERRORS = ("eps_g", "eps_p", "eps_task", "eps_averaged")


def hash_case_name(case):
    """Return an integer that depends only on the name `case`, so new cases affect no others."""
    return zlib.crc32(case.encode())


def is_case_selected(case, engine):
    """Return whether the key `case` of CASES is tested on the key `engine` of ENGINES."""
    options = CASES[case]
    if engine == "chain":
        return "training_set" not in options
    supports_binary = "cluster" not in options and options.get("clusters", 2) == 2
    if case in QUICK_CASES[engine] or ("batch" in options and supports_binary):
        return True
    # Any other case runs on the weights engine with either binary or Gaussian inputs.
    uses_binary = supports_binary and (case in PAPER_CASES or hash_case_name(case) % 2 == 0)
    return uses_binary == (engine == "binary")


def build_small_n_options(case, engine):
    """Return the options of `case` on `engine` at a small N, to expose finite-size errors."""
    if case == "all on two layers":
        n = 10  # the minimum N at which the overlap engine supports this model
    elif case in MULTI_UNIT_CASES | STORED_EXAMPLE_CASES | TWO_LAYER_CASES | OPTIMIZER_CASES:
        n = 9 + hash_case_name(case) // 2 % 4
    else:
        min_n = 6 if case in SINGLE_UNIT_CASES else 5
        n = min_n + hash_case_name(case) // 2 % 5
    return CASES[case] | ENGINES[engine] | {"n": n}


def create_reference(options, student_count, seed):
    """Return an initialised ReferenceSimulation of the model that psim's `options` describe."""
    model_options = {
        name: value
        for name, value in options.items()
        if value is not None and name not in ("engine", "device")
    }
    return ReferenceSimulation(**model_options).initialize_students(student_count, seed)


def compute_mean_z_scores(samples, min_error):
    """Return the absolute difference between the means of two samples, in standard errors.

    Args:
        samples: An array [2, student, column].
        min_error: Added to the standard error, to allow for rounding in a constant column.
    """
    standard_error = np.sqrt(samples.var(axis=1).sum(axis=0) / samples.shape[1]) + min_error
    return np.abs(samples[0].mean(axis=0) - samples[1].mean(axis=0)) / standard_error


def compute_variance_z_scores(samples, min_error):
    """Return `compute_mean_z_scores` of the squared deviations from the pooled mean."""
    return compute_mean_z_scores((samples - samples.mean(axis=(0, 1))) ** 2, min_error)


def compute_reference_z_score(options, student_count, reference_options=None, corrupt_result=None):
    """Return the maximum z-score between the moments of psim and of the reference, at α ≈ 3.

    Args:
        options: The options of psim's simulation.
        student_count: The size of each sample.
        reference_options: For a control, different options for the reference implementation.
        corrupt_result: For a control, a function that is applied to psim's result.
    """
    n, batch = options["n"], options.get("batch", 1)
    example_count = 3 * n // batch * batch
    result = simulate(**options, students=student_count, alphas=[example_count / n]).isel(alpha=0)
    if corrupt_result:
        result = corrupt_result(result)
    reference = create_reference(reference_options or options, student_count, seed=2)
    reference.train_students(example_count)
    order_parameters, errors = reference.compute_observables(), reference.sample_errors()
    observables = order_parameters | errors

    z_scores = []
    for name in result.keys() & observables:
        expected = observables[name].reshape(student_count, -1)
        actual = result[name].values.reshape(student_count, -1)[:, : expected.shape[1]]
        samples = np.array([actual, expected])
        if name not in SINGLE_INPUT_ERRORS:
            samples = np.arcsinh(10 * samples)  # the norms under some rules have heavy tails
        z_scores.append(compute_mean_z_scores(samples, min_error=1e-7))
        if name not in errors:
            z_scores.append(compute_variance_z_scores(samples, min_error=1e-7))
    assert len(z_scores) >= 6
    return nan_safe_max(z_scores)
