"""ε_g and ε_p agree with independent counts on fresh examples, also for binary inputs."""

import math
import random

import numpy as np
import pytest
from helpers import (
    EXAMPLE_RULES,
    MAX_STANDARD_ERRORS,
    USER_TANH_ACTIVATION,
    build_options,
    full,
    mark_slow_cases,
    simulate,
)
from scipy.optimize import minimize
from scipy.special import betainc, erf, expit, logsumexp

from perceptron_sim.config.option_parsing import parse_options
from perceptron_sim.config.resolution import resolve_configuration
from perceptron_sim.metrics import counting, validity

# The functions by their names in a result's attributes. `sample_losses` applies the sign itself.
ACTIVATION_FUNCTIONS = {
    "sign": lambda y: y,
    "linear": lambda y: y,
    "erf": lambda y: erf(y / math.sqrt(2)),
    "relu": lambda y: np.maximum(y, 0),
    "square": np.square,
    "functions.py:soft": np.tanh,
    "rules.py:reversed_wedge": lambda u: u * (1.5 - u) * (1.5 + u),
}
CUBE_ACTIVATION = USER_TANH_ACTIVATION.replace(":soft", ":cube")
FAR_STEP_ACTIVATION = USER_TANH_ACTIVATION.replace(":soft", ":far_step")
CHUNK_SIZE = 2000  # inputs that are sampled at once


def sample_losses(result, input_count):
    """Return the losses for ε_g and ε_p of the final weights, as [2, input].

    Each loss is a mean over the students, on one of `input_count` random inputs.
    """
    parameters, rng = result.attrs, np.random.default_rng(0)
    n, student_count = parameters["n"], result.sizes["student"]
    teacher = result.teacher.values.reshape(student_count, -1, n)
    weights = result.weights.values.reshape(student_count, -1, n)
    bias = result.bias.values[:, -1].reshape(student_count, -1, 1) if "bias" in result else 0.0

    def compute_fields(vectors, xi):
        return (vectors.reshape(-1, n) @ xi).reshape(student_count, -1, CHUNK_SIZE) / math.sqrt(n)

    chunks = []
    for _ in range(input_count // CHUNK_SIZE):
        is_first_cluster = rng.random(CHUNK_SIZE) < parameters.get("balance", 0.5)
        cluster_sign = np.where(is_first_cluster, 1.0, -1.0)
        mean = cluster_sign * parameters["rho"] / math.sqrt(n)
        if parameters["inputs"] == "binary":
            xi = 2.0 * (rng.random((n, CHUNK_SIZE), np.float32) < (1 + mean) / 2) - 1
        else:
            xi = mean + rng.standard_normal((n, CHUNK_SIZE))
        u, y = compute_fields(teacher, xi), compute_fields(weights, xi) + bias
        if parameters["teacher"] == "cluster":
            target = cluster_sign
        else:
            target = ACTIVATION_FUNCTIONS[parameters["teacher"]](u).sum(axis=1)

        noisy_target = target
        if (omega := parameters["omega"]) < 1:
            # The weight noise is uniform on the sphere that is orthogonal to the teacher.
            cosine = 2 * rng.beta(n / 2 - 1, n / 2 - 1, target.shape) - 1
            orthogonal_norm = np.sqrt(np.abs(np.square(xi).sum(axis=0) - target**2))
            noisy_target = omega * target + math.sqrt(1 - omega**2) * orthogonal_norm * cosine
        target_noise = parameters["sigma"] * rng.standard_normal((student_count, CHUNK_SIZE))
        noisy_target = noisy_target + target_noise

        output = ACTIVATION_FUNCTIONS[parameters["activation"]](y).sum(axis=1)
        if parameters["activation"] == "sign":
            norm = np.sqrt(np.square(weights).mean(axis=(1, 2)))[:, None] + 1e-300
            # Rounding gives a tie the sign 0, which counts as half an error.
            prediction, label, noisy_label = (
                np.sign(values.round(6)) for values in (output / norm, target, noisy_target)
            )
            noisy_agreement = (1 - 2 * parameters["lam"]) * prediction * noisy_label
            losses = (1 - prediction * label) / 2, (1 - noisy_agreement) / 2
        else:
            losses = (output - target) ** 2 / 2, (output - noisy_target) ** 2 / 2
        chunks.append(np.mean(losses, axis=1))
    return np.hstack(chunks)


def compute_count_deviation(
    options, input_count=100_000, relative_tolerance=0.01, scale_factor=1.0
):
    """Return the larger deviation of ε_g and ε_p from `sample_losses`, in units of tolerance.

    The tolerance is `relative_tolerance` plus the sampling error. `scale_factor` multiplies the
    recorded errors, for a negative control.
    """
    result = simulate(**{"students": 20, "save_weights": True} | options)
    losses = sample_losses(result, input_count)
    actual = scale_factor * np.array([result.eps_g_mean[-1], result.eps_p_mean[-1]])
    expected, sem = losses.mean(axis=1), np.sqrt(losses.var(axis=1) / input_count)
    tolerance = relative_tolerance * expected + MAX_STANDARD_ERRORS * sem
    return (np.abs(actual - expected) / tolerance).max()


CLUSTERED = {"scenario": "clustered", "alphas": [30]}
# Models for which the Gaussian approximation of the fields is inaccurate.
NON_GAUSSIAN_MODELS = {
    "tails": CLUSTERED | {"rho": 4, "eta": 0.3},
    "teacher field ties": CLUSTERED | {"eta": 1, "alphas": [1e4], "students": 4},
    "narrow clusters": CLUSTERED | {"n": 100, "rho": 7},
    "small N": {"lam": 0.1, "n": 10, "alphas": [30]},
    "small N, large alpha": {"lam": 0.1, "n": 21, "alphas": [3000]},
    "input equal to cluster axis": {"n": 5, "rho": 0.4, "eta": 0, "lam": 0.1, "alphas": [100]},
    "far tails": CLUSTERED | {"n": 200, "rho": 3, "eta": 0.9},
    "Hebb offset": {"rule": "hebb", "n": 40, "alphas": [1e4], "students": 60},
    "weight noise": {"omega": 0.8, "n": 6, "alphas": [30]},
    "Gaussian weight noise": {"omega": 0.8, "n": 6, "alphas": [30], "inputs": "gaussian"},
    "weight noise on clusters": CLUSTERED | {"omega": 0.8, "n": 9, "inputs": "gaussian"},
    "relu": {"scenario": "regression", "teacher": "relu", "inputs": "binary", "n": 30},
    "square": {"scenario": "regression", "teacher": "square", "inputs": "binary", "n": 50},
    "committee": {"scenario": "committee", "inputs": "binary", "n": 24, "alphas": [30]},
    "unrealizable committee": {"scenario": "regression", "teacher": "square", "n": 520}
    | {"activation": "relu", "units": 4, "bias_rate": 1, "r0": "random", "inputs": "binary"}
    | {"rate": 0.04, "sigma": 0, "alphas": [2000], "students": 4},
    "user-defined activation": {"scenario": "regression", "teacher": "erf"}
    | {"activation": USER_TANH_ACTIVATION, "n": 30},
    "user-defined teacher": {"teacher": f"{EXAMPLE_RULES}:reversed_wedge", "activation": "sign"}
    | {"rule": "hebb", "sigma": 0.3, "n": 40},
    "labelled clusters": {"teacher": "cluster", "rho": 2.5, "n": 60, "rule": "logistic"}
    | {"balance": 0.8, "bias_rate": 1},
}


@full
@pytest.mark.parametrize(
    "case",
    NON_GAUSSIAN_MODELS,
)
def test_errors_match_count_for_non_gaussian_fields(case):
    options = NON_GAUSSIAN_MODELS[case]
    input_count = 100_000 if options.get("n", 1000) > 300 else 400_000
    assert compute_count_deviation(options, input_count) < 1


@full
@pytest.mark.parametrize("units", [1, 2])
@pytest.mark.parametrize("alpha", [30, 120])
def test_small_errors_of_relu_units_with_bias_match_count(units, alpha):
    options = {"scenario": "regression", "teacher": "relu", "teacher_units": units, "sigma": 0}
    options |= {"rho": 1, "eta": 0.5, "bias_rate": 1, "r0": 0.9, "n": 20, "rate": 0.5 / units}
    assert compute_count_deviation(options | {"alphas": [alpha * units**2]}, 200_000) < 1


def test_comparison_detects_5_percent_bias_and_nan():
    options = NON_GAUSSIAN_MODELS["small N"]
    assert compute_count_deviation(options, scale_factor=1.05) > 1
    assert not compute_count_deviation(options, scale_factor=np.nan) < 1


def estimate_by_importance_sampling(parameters, teacher, student, rng, sample_count=1500):
    """Return ε_g and ε_p of a sign student on binary inputs, by exponential tilting.

    The proposal is a mixture of the input distribution and of distributions that are centred on
    the decision boundaries. Each of them contributes `sample_count` inputs.
    """
    n, omega, lam = parameters["n"], parameters["omega"], parameters["lam"]
    norm = np.sqrt(np.square(student).mean()) + 1e-300
    vectors = np.array([teacher, student / norm]) / math.sqrt(n)
    # A component ±1 whose natural parameter is θ has the mean tanh θ.
    input_theta = np.full(n, np.arctanh(min(parameters["rho"] / math.sqrt(n), 1 - 1e-16)))

    def find_tilted_theta(rows):
        """Return the natural parameters under which the fields of `rows` have the mean 0."""

        def compute_cumulant_and_gradient(tilt):
            theta = input_theta + tilt @ rows
            return np.logaddexp(theta, -theta).sum(), rows @ np.tanh(theta)

        initial_tilt, bounds = np.zeros(len(rows)), [(-30, 30)] * len(rows)
        optimum = minimize(compute_cumulant_and_gradient, initial_tilt, jac=True, bounds=bounds)
        return input_theta + optimum.x @ rows

    teacher_theta = find_tilted_theta(vectors[:1])
    thetas = np.array(
        [
            input_theta,
            teacher_theta,
            find_tilted_theta(vectors[1:]),
            find_tilted_theta(vectors),
            (input_theta + 2 * teacher_theta) / 3,  # Weight noise flips labels off the boundary.
        ]
    )
    is_positive = rng.random((sample_count, len(thetas), n)) < expit(2 * thetas)
    xi = np.where(is_positive, 1.0, -1.0).reshape(-1, n)
    log_densities = xi @ thetas.T - np.logaddexp(thetas, -thetas).sum(axis=1)
    weights = np.exp(log_densities[:, 0] - logsumexp(log_densities, axis=1)) / sample_count

    u, y = vectors @ xi.T
    u, prediction = u.round(12), np.sign(y.round(6))
    loss = noisy_loss = (1 - prediction * np.sign(u)) / 2
    if omega < 1:
        noise_scale = np.sqrt((1 - omega**2) * np.maximum(n - u * u, 1e-300))
        threshold = np.clip((1 - prediction * omega * u / noise_scale) / 2, 0, 1)
        noisy_loss = betainc(n / 2 - 1, n / 2 - 1, threshold)
    return loss @ weights, lam + (1 - 2 * lam) * noisy_loss @ weights


def compute_normalized_bias(options, scale_factor=1.0):
    """Return the larger bias of ε_g and ε_p against importance sampling, in units of tolerance.

    The tolerance is 1% plus the sampling error. `scale_factor` multiplies the recorded errors, for
    a negative control.
    """
    student_count, rng = 16, np.random.default_rng(0)
    result = simulate(**options, students=student_count, save_weights=True)
    expected = np.array(
        [
            estimate_by_importance_sampling(result.attrs, teacher, student, rng)
            for teacher, student in zip(result.teacher.values, result.weights.values, strict=True)
        ]
    )
    actual = scale_factor * np.column_stack([result.eps_g[:, -1], result.eps_p[:, -1]])
    differences = actual - expected
    sem = differences.std(axis=0, ddof=1) / math.sqrt(student_count)
    tolerance = 0.01 * expected.mean(axis=0) + MAX_STANDARD_ERRORS * sem
    # The importance sampling misses inputs far from every proposal, whose weight is below 10⁻¹⁵.
    return (np.abs(differences.mean(axis=0)) / (tolerance + 1e-15)).max()


def sample_binary_model_options(seed):
    """Return the options of a random model, in which boundary values are likely."""
    rng = random.Random(seed)
    n = rng.choice([4, 2000, *(round(4 * 500 ** rng.random()) for _ in range(10))])
    rho = rng.choice([0, math.sqrt(n), rng.random() * math.sqrt(n), *[rng.uniform(0, 4)] * 3])
    options = {"n": n, "rho": min(rho, math.sqrt(n)), "lam": rng.choice([0, 0.1])}
    options |= {"eta": rng.choice([-1, 0, 1, 0.999, *[rng.uniform(-1, 1)] * 6]) if rho else 0}
    options |= {"rule": rng.choice(["hebb", "perceptron", "optimal"])}
    return options | {"omega": rng.choice([1, 1, 0.9]), "alphas": [rng.choice([1, 10, 100])]}


@full
@pytest.mark.parametrize("seed", range(20))
def test_errors_of_random_binary_models_are_unbiased(seed):
    assert compute_normalized_bias(sample_binary_model_options(seed)) < 1


@full
@pytest.mark.parametrize("rho", [0.5, 2, 3, 4, 5, 5.4])
def test_counted_errors_are_unbiased_down_to_1e_minus_8(rho):
    options = CLUSTERED | {"n": 200, "rho": rho, "eta": 0.95, "alphas": [1]}
    assert compute_normalized_bias(options) < 1
    if rho > 5:
        assert 0 < simulate(**options, students=16).eps_g_mean < 1e-7
        assert compute_normalized_bias(options, scale_factor=1.1) > 1
        assert not compute_normalized_bias(options, scale_factor=np.nan) < 1


@pytest.mark.parametrize(
    "options",
    mark_slow_cases(
        [{"n": 20}, {"n": 24, "omega": 0.9}, {"scenario": "committee", "n": 40, "rate": 1}],
        lambda options: options == {"n": 20},
    ),
)
def test_counting_noise_is_small_relative_to_spread_of_students(monkeypatch, options):
    options = options | {"inputs": "binary", "students": 200, "alphas": [1, 10, 100]}
    eps_g = simulate(**options).eps_g
    count_errors = counting.count_errors

    def count_with_inverted_keys(models, model_indices, stage, keys, students):
        return count_errors(models, model_indices, stage, ~keys, students)

    monkeypatch.setattr(counting, "count_errors", count_with_inverted_keys)
    noise = (eps_g - simulate(**options).eps_g).std("student") / 2**0.5
    assert ((noise > 0) & (noise < 0.3 * eps_g.std("student"))).all()


def test_counted_error_is_constant_while_rate_is_zero():
    schedule = {"rate": [(0, 1), (2, 0)]}
    eps_g = simulate(n=20, rule="hebb", schedule=schedule, alphas=[1, 3, 4]).eps_g
    assert (eps_g[:, 1] == eps_g[:, 2]).all() and (eps_g[:, 0] != eps_g[:, 1]).any()


@pytest.mark.parametrize("rho", [0, 1.5])
def test_error_equals_exhaustive_enumeration_in_12_dimensions(rho):
    eta = 0.3 if rho else 0.0
    result = simulate(n=12, rho=rho, eta=eta, rule="hebb", alphas=[2], save_weights=True)
    bits = (np.arange(2**12) >> np.arange(12)[:, None]) & 1
    xi = 1 - 2 * bits
    labels = np.sign((result.teacher.values @ xi).round(5))
    predictions = np.sign((result.weights.values @ xi).round(5))
    probabilities = ((1 + xi * rho / 12**0.5) / 2).prod(axis=0)
    expected = (1 - labels * predictions) / 2 @ probabilities
    np.testing.assert_allclose(result.eps_g[:, 0], expected, rtol=1e-9)


def test_computed_error_of_linear_unit_is_exact_on_binary_inputs():
    options = {"scenario": "regression", "inputs": "binary", "n": 6, "rho": 1.5, "eta": 0.5}
    options |= {"rate": 0.1, "alphas": [1]}
    assert simulate(**options).attrs["error_method"] == "computed"
    assert compute_count_deviation(options, relative_tolerance=0) < 1


def test_result_records_error_method_of_each_sweep_point():
    result = simulate(sweep={"n": [10, 40, 1000]}, students=2, alphas=[1, 100])
    assert result.error_method.values.tolist() == [
        "counted",
        "computed, and counted from alpha = 75",
        "computed",
    ]
    assert np.isfinite(result.eps_g).all()


@full
@pytest.mark.parametrize(
    ("options", "name", "expected_mean"),
    [
        ({"n": 100, "rho": 10, "eta": 0, "alphas": [10]}, "q", 11),
        ({"n": 16, "rho": 3, "eta": 0}, "r", 0.806),
    ],
)
def test_ties_are_broken_uniformly_at_random(options, name, expected_mean):
    result = simulate(scenario="clustered", students=2000, **{"alphas": [10]} | options)
    final = result.isel(alpha=0)
    tolerance = MAX_STANDARD_ERRORS * final[f"{name}_sem"] + 0.001
    assert abs(final[f"{name}_mean"] - expected_mean) < tolerance


def assert_errors_within_1_percent(computed, counted):
    """Assert that two results for the same students agree within 1% plus the sampling error."""
    for name in ("eps_g", "eps_p"):
        difference = computed[name] - counted[name]
        sem = difference.std("student") / difference.sizes["student"] ** 0.5
        tolerance = 0.01 * counted[f"{name}_mean"] + MAX_STANDARD_ERRORS * sem
        assert (abs(difference.mean("student")) < tolerance).all()


@full
@pytest.mark.parametrize("seed", range(8))
def test_gaussian_approximation_is_accurate_at_smallest_n_that_uses_it(monkeypatch, seed):
    """The reference is psim's counting estimator, which is less noisy than `sample_losses`."""
    rng = random.Random(seed)
    rho = rng.choice([0, rng.uniform(0, 2), rng.uniform(2, 5), rng.uniform(5, 25)])
    options = {"rho": rho, "eta": rng.uniform(0, min(1, 2 / rho)) if rho else 0, "students": 24}
    options |= {"rule": rng.choice(["hebb", "perceptron", "optimal"]), "alphas": [0.3, 3, 17]}
    options |= {"lam": rng.choice([0, 0.1]), "omega": rng.choice([1, 1, 0.9])}
    for n in np.geomspace(max(20, rho**2 + 1), 10**4, 100).round():
        (model,) = resolve_configuration(parse_options(build_options(**options, n=n))).models
        if validity.get_counting_start_alpha(model) > 0:
            break
    computed = simulate(**options, n=n)
    monkeypatch.setattr(validity, "_MAX_RELATIVE_ERROR", 0)
    counted = simulate(**options, n=n)
    assert computed.attrs["error_method"] == "computed"
    assert counted.attrs["error_method"] == "counted"
    assert_errors_within_1_percent(computed, counted)


@full
@pytest.mark.parametrize(
    ("options", "counted_n", "computed_n"),
    [
        (
            {"scenario": "regression", "teacher": USER_TANH_ACTIVATION}
            | {"activation": USER_TANH_ACTIVATION},
            400,
            500,
        ),
        (
            {"scenario": "regression", "teacher": CUBE_ACTIVATION, "activation": "linear"},
            4900,
            5100,
        ),
        ({"teacher": FAR_STEP_ACTIVATION, "activation": "sign"}, 1000, 1800),
    ],
    ids=["soft", "cube", "far_step"],
)
def test_counting_threshold_depends_on_tails_of_user_function(
    monkeypatch, options, counted_n, computed_n
):
    options = options | {"inputs": "binary", "rate": 0.02, "alphas": [0.3, 10], "students": 40}
    options |= {"rule": "hebb"} if options["activation"] == "sign" else {"students": 12}
    assert simulate(**options, n=counted_n).attrs["error_method"] == "counted"
    computed = simulate(**options, n=computed_n)
    assert computed.attrs["error_method"] == "computed"
    monkeypatch.setattr(validity, "_MAX_RELATIVE_ERROR", 0)
    assert_errors_within_1_percent(computed, simulate(**options, n=computed_n))
