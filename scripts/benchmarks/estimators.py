"""The section that compares each special-purpose error estimator with its fallback.

The fallback is what the registry uses when the special estimator is disabled. The students are
random perturbations of their teacher, so that no engine needs to be compiled. The error of a
sampling method is its standard deviation between seeds. That of a deterministic method is bounded
by its deviation from the mean of the other method. Both are relative, and root mean squares over
the students.
"""

import math
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from timing import start_table

from perceptron_sim.config.option_parsing import parse_options
from perceptron_sim.config.resolution import resolve_configuration
from perceptron_sim.metrics import counting, gaussian
from perceptron_sim.metrics.estimator import CountingEstimator, StudentParameters
from perceptron_sim.metrics.estimators import (
    argmax_error,
    get_counting_estimators,
    get_gaussian_estimators,
    hermite_series,
    quadrature_1d,
    wedge,
)
from perceptron_sim.model.order_parameters import OrderParameters

STUDENT_COUNT = 16
SEED_COUNT = 8
# The distance of a student from its teacher at each recorded α, as along a learning curve.
DISTANCES = np.geomspace(1, 0.05, 16)
# A user-defined activation has no closed form.
ACTIVATION_SOURCE = "import math\n\n\ndef smooth(y):\n    return math.tanh(y)\n"
USER_ACTIVATION = "activation.py:smooth"
REGRESSION = {"scenario": "regression", "teacher": USER_ACTIVATION}
COMMITTEE = {"scenario": "committee", "teacher": USER_ACTIVATION}
MULTICLASS = {"scenario": "multiclass", "clusters": 10}
SIGN = {"scenario": "output-noise", "lam": 0.1, "n": 20}
CASES = (
    (quadrature_1d, "erf learns a user-defined unit", REGRESSION | {"activation": "erf"}),
    (quadrature_1d, "relu learns a user-defined unit", REGRESSION | {"activation": "relu"}),
    (hermite_series, "one user-defined unit", REGRESSION | {"activation": USER_ACTIVATION}),
    (hermite_series, "2 + 2 user-defined units", COMMITTEE | {"activation": USER_ACTIVATION}),
    (argmax_error, "10 classes, ρ = 2", MULTICLASS | {"rho": 2}),
    (argmax_error, "10 classes, ρ = 6", MULTICLASS | {"rho": 6}),
    (wedge, "N = 20", SIGN),
    (wedge, "N = 20, weight noise", SIGN | {"omega": 0.9}),
    (wedge, "clusters, N = 200, ρ = 4", {"scenario": "clustered", "n": 200, "rho": 4, "eta": 0.7}),
)


def make_gaussian_task(model, rng):
    """Return a function from seeds to ε_g [student, α], for random order parameters."""
    unit_count, shape = model.parameters.units, (STUDENT_COUNT, len(DISTANCES))
    dimension_count = model.axis_count + unit_count
    perturbations = rng.normal(size=(*shape, unit_count, dimension_count))
    perturbations *= DISTANCES[:, None, None] / math.sqrt(dimension_count)
    vectors = np.eye(unit_count, dimension_count) + perturbations
    students = OrderParameters(
        axis_components=vectors[..., : model.axis_count],
        residual_factor=np.tril(vectors[..., model.axis_count :]),
        bias=np.zeros((*shape, unit_count)),
        state=np.zeros((*shape, 0, unit_count)),
        exponent=np.zeros(shape),
    )
    model_indices, stages = (np.zeros(count, np.intp) for count in shape)
    compute = partial(gaussian.compute_student_errors, [model], model_indices, stages, students)
    return lambda keys: compute(keys).eps_g


def make_counting_task(model, rng):
    """Return a function from seeds to ε_g [student, α], for random weights of one unit."""
    n, eta = model.parameters.n, model.parameters.eta
    # The clusters lie along (1, …, 1), with which each teacher has the overlap η.
    orthogonal = rng.normal(size=(STUDENT_COUNT, 1, n))
    orthogonal -= orthogonal.mean(axis=-1, keepdims=True)
    teachers = eta + math.sqrt(1 - eta**2) * orthogonal / orthogonal.std(axis=-1, keepdims=True)
    snapshots = [
        StudentParameters(
            frame=teachers,
            weights=teachers + distance * rng.normal(size=teachers.shape),
            bias=np.zeros((STUDENT_COUNT, 1)),
            state=np.zeros((STUDENT_COUNT, 0, 1)),
            tie_tolerance=np.zeros(STUDENT_COUNT),
        )
        for distance in DISTANCES
    ]
    count = partial(counting.count_errors, [model], np.zeros(STUDENT_COUNT, np.intp), 0)
    return lambda keys: np.column_stack([count(keys, students)[0] for students in snapshots])


def measure_task(compute_errors):
    """Return the minimum CPU time per error in µs, and the errors as [seed, student, α]."""
    rng, durations, errors = np.random.default_rng(1), [], []
    for keys in rng.integers(2**64, size=(SEED_COUNT, STUDENT_COUNT), dtype=np.uint64):
        start_time = time.process_time()
        errors.append(compute_errors(keys))
        durations.append(time.process_time() - start_time)
    return 1e6 * min(durations) / errors[0].size, np.array(errors)


def format_relative_error(errors, alternative_errors):
    """Format the relative error of one method's `errors`, as the module's docstring defines it."""
    is_deterministic = (errors == errors[0]).all()
    if is_deterministic:
        deviations = errors[0] / alternative_errors.mean(axis=0) - 1
    else:
        # The two means are pooled, since one method may never sample a rare error.
        deviations = errors.std(axis=0, ddof=1) / np.mean([errors, alternative_errors], axis=(0, 1))
    return f"{'≤ ' if is_deterministic else ''}{np.sqrt(np.square(deviations).mean()):.1e}"


def benchmark_estimators():
    """Print the time and the error of each estimator in CASES and of its fallback."""
    Path("activation.py").write_text(ACTIVATION_SOURCE)
    columns = "estimator", "model", "µs", "error", "fallback", "µs", "error", "speed-up"
    print_row = start_table("Error estimators: CPU time and relative error of one ε_g", *columns)
    for module, name, options in CASES:
        (model,) = resolve_configuration(parse_options(options)).models
        estimator = module.ESTIMATOR
        is_counted = isinstance(estimator, CountingEstimator)
        registry = get_counting_estimators() if is_counted else get_gaussian_estimators()
        later_entries = registry[registry.index(estimator) + 1 :]
        fallback = next(entry for entry in later_entries if entry.supports_model(model))
        assert estimator.supports_model(model)

        make_task = make_counting_task if is_counted else make_gaussian_task
        task = make_task(model, np.random.default_rng(0))
        microseconds, errors = measure_task(task)
        with mock.patch.object(estimator, "supports_model", lambda _model: False):
            fallback_microseconds, fallback_errors = measure_task(task)
        print_row(
            estimator.method,
            name,
            microseconds,
            format_relative_error(errors, fallback_errors),
            fallback.method,
            fallback_microseconds,
            format_relative_error(fallback_errors, errors),
            fallback_microseconds / microseconds,
        )
