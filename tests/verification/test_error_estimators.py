"""The Gaussian error estimators against independent integrals, for errors from 0.3 to 10⁻⁸.

All tolerances are relative, however small the error is. A deterministic estimate must be within
0.1%. A sampled estimate must be unbiased, within the standard error over its random keys.
"""

import math
from typing import NamedTuple

import numpy as np
import pytest
from helpers import (
    EXAMPLE_RULES,
    MAX_STANDARD_ERRORS,
    USER_TANH_ACTIVATION,
    build_options,
    full,
    resolve_options,
    simulate,
)
from scipy import optimize, special, stats

from perceptron_sim.metrics import gaussian
from perceptron_sim.model.order_parameters import OrderParameters

ERROR_MAGNITUDES = (0.3, 1e-2, 1e-4, 1e-6, 1e-8)
RANDOM_KEYS = np.arange(48, dtype=np.uint64)
RAMP_ACTIVATION = USER_TANH_ACTIVATION.replace(":soft", ":ramp")
WEDGE_TEACHER = f"{EXAMPLE_RULES}:reversed_wedge"
ACTIVATION_FUNCTIONS = {
    "linear": lambda y: y,
    "erf": lambda y: special.erf(y / math.sqrt(2)),
    "relu": lambda y: np.maximum(y, 0),
    "square": np.square,
    "tanh": np.tanh,
    USER_TANH_ACTIVATION: np.tanh,
    RAMP_ACTIVATION: lambda y: np.maximum(y, 0),
}


class Case(NamedTuple):
    """A model's options, a student of that model, and the student's exact errors."""

    options: dict
    student: OrderParameters
    eps_g: float
    eps_p: float


def build_normal_quadrature(breakpoints, mean=0.0, min_panel_width=1e-10):
    """Return composite Gauss-Legendre nodes and weights for a normal variable of variance 1.

    The panels shrink geometrically toward each of `breakpoints`.
    """
    offsets = np.geomspace(min_panel_width, 1, 30)
    uniform_edges = np.arange(-14, 14.1, 0.5) + mean
    graded_edges = [point + sign * offsets for point in breakpoints for sign in (-1, 0, 1)]
    edges = np.unique(np.concatenate([uniform_edges, *graded_edges]).clip(mean - 14, mean + 14))
    panel_nodes, panel_weights = np.polynomial.legendre.leggauss(8)
    half_widths = np.diff(edges)[:, None] / 2
    nodes = (edges[:-1, None] + half_widths * (1 + panel_nodes)).ravel()
    return nodes, (half_widths * panel_weights).ravel() * stats.norm.pdf(nodes - mean)


def build_student(axis_components, residual_factor, bias):
    """Return the order parameters of a student without state variables."""
    residual_factor = np.atleast_2d(residual_factor)
    return OrderParameters(
        axis_components=np.atleast_2d(axis_components),
        residual_factor=residual_factor,
        bias=np.atleast_1d(bias),
        state=np.zeros((0, len(residual_factor))),
        exponent=np.zeros(()),
    )


# Each of the following functions builds a `Case` whose error decreases as `scale` increases. If
# `in_tail`, the error is small because the cluster is far from the boundary or the kink. Otherwise
# it is small because the student is close to the teacher.


def build_sign_case(rng, scale, in_tail, teacher="sign", units=1, sigma=0.0):
    """Build a sign student's case. The target depends only on the sum of the teacher's fields."""
    teacher_direction = np.append(np.ones(units), 0) / math.sqrt(units)
    orthogonal = rng.normal(size=units + 1)
    orthogonal -= orthogonal @ teacher_direction * teacher_direction
    if in_tail:
        angle, teacher_mean = rng.uniform(0.2, 1), 9 * scale
    else:
        angle, teacher_mean = 10 ** (-9 * scale), rng.uniform(-1, 1)
    if teacher == WEDGE_TEACHER and in_tail:
        teacher_mean += 1.5
    orthogonal_centre = rng.uniform(-0.5, 0.5) * orthogonal / np.linalg.norm(orthogonal)
    centre = teacher_mean * teacher_direction + orthogonal_centre
    components = teacher_direction + angle * orthogonal / 2
    residual_norm = angle * rng.uniform(0.1, 1)
    bias = angle * rng.normal()
    if teacher == WEDGE_TEACHER and in_tail:
        components = -components

    # Conditional on the teacher's field u, the student's field has the mean overlap · u + offset.
    overlap = components @ teacher_direction
    field_std = math.hypot(np.linalg.norm(components - overlap * teacher_direction), residual_norm)
    offset = components @ (centre - teacher_mean * teacher_direction) + bias
    u, weights = build_normal_quadrature([0, -1.5, 1.5, -offset / overlap], teacher_mean)
    standardized_mean = (overlap * u + offset) / field_std
    target = u * (1.5 - u) * (1.5 + u) if teacher == WEDGE_TEACHER else u * math.sqrt(units)
    if not in_tail:
        sigma *= angle
    loss = noisy_loss = special.ndtr(-np.sign(target) * standardized_mean)
    if sigma:
        false_negative = special.ndtr(target / sigma) * special.ndtr(-standardized_mean)
        false_positive = special.ndtr(-target / sigma) * special.ndtr(standardized_mean)
        noisy_loss = false_negative + false_positive
    options = {"teacher": teacher, "activation": "sign", "rule": "hebb", "sigma": sigma}
    options |= {"cluster": [{"centre": centre.tolist()}], "teacher_units": units}
    student = build_student(components, residual_norm, bias)
    return Case(options, student, loss @ weights, noisy_loss @ weights)


def build_weight_noise_case(rng, scale, in_tail, n):
    """Build a case whose noisy teacher has the field ωu + √(1 − ω²) · (coordinate on a sphere)."""
    if in_tail:
        angle, teacher_mean = rng.uniform(0.2, 1), 9 * scale
    else:
        angle, teacher_mean = 10 ** (-7 * scale), 0.0
    sine = rng.uniform(0.1, 0.5) * (1 if in_tail else angle)
    omega = math.sqrt(1 - sine * sine)
    sine = math.sqrt(1 - omega * omega)  # consistent with the rounded ω
    u, weights = build_normal_quadrature([0], teacher_mean)
    eps_g = special.ndtr(-np.sign(u) * u / angle) @ weights

    student_direction = np.array([1, angle, 0]) / math.hypot(1, angle)
    student_mean = teacher_mean * student_direction[0]
    y, weights = build_normal_quadrature([0], student_mean)
    cosines, jacobi_weights = special.roots_jacobi(24, n / 2 - 2, n / 2 - 2)
    eps_p = 0.0
    for cosine, probability in zip(cosines, jacobi_weights / jacobi_weights.sum(), strict=True):
        noisy_teacher = np.array([omega, sine * cosine, sine * math.sqrt(1 - cosine**2)])
        # The distribution of the noisy teacher's field, conditional on the student's field y.
        mean = teacher_mean * omega + noisy_teacher @ student_direction * (y - student_mean)
        std = np.linalg.norm(np.cross(noisy_teacher, student_direction))
        eps_p += probability * special.ndtr(-np.sign(y) * mean / std) @ weights
    options = {"rule": "hebb", "omega": omega, "n": n, "cluster": [{"centre": [teacher_mean]}]}
    return Case(options, build_student([1.0], angle, 0.0), eps_g, eps_p)


def build_cluster_label_case(rng, scale, _in_tail):
    """Build the case of a sign student whose target is the label of two opposite clusters."""
    overlap, bias = rng.uniform(0.5, 2), rng.uniform(-0.2, 0.2)
    norm, rho = math.hypot(overlap, 0.5), 9 * scale
    error = special.ndtr(-(overlap * rho + np.array([bias, -bias])) / norm).mean()
    options = {"teacher": "cluster", "rho": rho, "rule": "hebb", "bias_rate": 1}
    return Case(options, build_student([overlap], 0.5, bias), error, error)


def build_multiclass_case(rng, scale, _in_tail, class_count):
    """Build a case whose unit k has components on axis k and on one direction common to all."""
    diagonal = rng.uniform(0.7, 1.3, class_count)
    common, bias = rng.uniform(-0.4, 0.4, (2, class_count))
    rho = 14 * scale
    z, weights = np.polynomial.hermite_e.hermegauss(90)
    weights = np.outer(weights, weights) / (2 * math.pi)
    error = 0.0
    for label in range(class_count):
        # The correct unit's field, as [node on its axis, node on the common direction, 1].
        field = (diagonal[label] * (rho + z[:, None]) + bias[label] + common[label] * z)[..., None]
        # The log probability that each unit's field is below it.
        log_probabilities = special.log_ndtr((field - bias - common * z[:, None]) / diagonal)
        log_accuracy = np.delete(log_probabilities, label, axis=-1).sum(axis=-1)
        error += (-np.expm1(log_accuracy) * weights).sum() / class_count
    centres = rho * np.eye(class_count)
    clusters = [{"centre": centre.tolist(), "label": k} for k, centre in enumerate(centres)]
    options = {"teacher": "cluster", "cluster": clusters, "rule": "softmax", "bias_rate": 1}
    residual_factor = np.column_stack([common, np.zeros((class_count, class_count - 1))])
    return Case(options, build_student(np.diag(diagonal), residual_factor, bias), error, error)


def build_regression_case(rng, scale, in_tail, teacher, activation=None, units=1, is_centred=False):
    """Build a case whose unit k overlaps only teacher unit k, so the units are independent."""
    student_function = ACTIVATION_FUNCTIONS[activation or teacher]
    teacher_function = ACTIVATION_FUNCTIONS[teacher]
    if in_tail:
        distance, centre_offset = rng.uniform(0.05, 0.2), -14 * scale
    else:
        distance, centre_offset = 3 * 10 ** (-6 * scale), 0.0
    perturbations = distance * rng.uniform(0.2, 1, (3, units))
    overlaps, residual_norms, biases = np.array([[1], [0], [0]]) + perturbations
    centre = centre_offset + rng.uniform(-0.3, 0.3, units) * (not is_centred)

    # Integrate each unit's difference from its teacher unit over the teacher's field u, and over
    # the residual field z on both sides of the point where the student's field is 0.
    nodes, node_weights = np.polynomial.legendre.leggauss(60)
    means, mean_squares = np.zeros((2, units))
    for unit in range(units):
        overlap, residual_norm, bias = overlaps[unit], residual_norms[unit], biases[unit]
        u, u_weights = build_normal_quadrature([0, -bias / overlap], centre[unit], 1e-7)
        kink = (-(overlap * u + bias) / residual_norm).clip(-12, 12)[:, None]
        for bound in (-12, 12):
            z = (kink + bound) / 2 + (bound - kink) / 2 * nodes
            output = student_function(overlap * u[:, None] + bias + residual_norm * z)
            difference = output - teacher_function(u)[:, None]
            weights = u_weights[:, None] * abs(bound - kink) / 2 * node_weights * stats.norm.pdf(z)
            means[unit] += (weights * difference).sum()
            mean_squares[unit] += (weights * difference**2).sum()
    error = (mean_squares.sum() - np.square(means).sum() + means.sum() ** 2) / 2
    options = {"teacher": teacher, "activation": activation or teacher, "teacher_units": units}
    options |= {"rule": "gradient", "bias_rate": 1, "cluster": [{"centre": centre.tolist()}]}
    student = build_student(np.diag(overlaps), np.diag(residual_norms), biases)
    return Case(options, student, error, error)


def build_tanh_teacher_case(rng, scale, in_tail, activation=None):
    """Build a case with two tanh teacher units and unclustered inputs."""
    case = build_regression_case(rng, scale, in_tail, "tanh", activation, units=2, is_centred=True)
    del case.options["cluster"]
    return case


NEAR_TEACHER, IN_TAIL, BOTH_REGIMES = [False], [True], [False, True]
# Each family's builder, the builder's keyword arguments, and the values of `in_tail` to test.
CASE_FAMILIES = {
    "sign teacher": (build_sign_case, {}, BOTH_REGIMES),
    "sign teacher, target noise": (build_sign_case, {"sigma": 0.3}, BOTH_REGIMES),
    "weight noise": (build_weight_noise_case, {"n": 1000}, BOTH_REGIMES),
    "weight noise at small N": (build_weight_noise_case, {"n": 9}, BOTH_REGIMES),
    "cluster labels": (build_cluster_label_case, {}, IN_TAIL),
    "reversed wedge": (build_sign_case, {"teacher": WEDGE_TEACHER}, IN_TAIL),
    "reversed wedge, target noise": (
        build_sign_case,
        {"teacher": WEDGE_TEACHER, "sigma": 0.3},
        IN_TAIL,
    ),
    "sign of a sum": (build_sign_case, {"teacher": "linear", "units": 2}, BOTH_REGIMES),
    "sign of a sum, target noise": (
        build_sign_case,
        {"teacher": "linear", "units": 3, "sigma": 0.3},
        BOTH_REGIMES,
    ),
    **{
        f"{count} classes": (build_multiclass_case, {"class_count": count}, IN_TAIL)
        for count in (2, 3, 4, 10)
    },
    "linear": (build_regression_case, {"teacher": "linear"}, NEAR_TEACHER),
    "square": (build_regression_case, {"teacher": "square"}, NEAR_TEACHER),
    "erf": (build_regression_case, {"teacher": "erf"}, BOTH_REGIMES),
    "relu": (build_regression_case, {"teacher": "relu"}, BOTH_REGIMES),
    "3 erf units": (build_regression_case, {"teacher": "erf", "units": 3}, BOTH_REGIMES),
    "3 relu units": (build_regression_case, {"teacher": "relu", "units": 3}, BOTH_REGIMES),
    "tanh units with a bias": (build_tanh_teacher_case, {}, NEAR_TEACHER),
    "user-defined activation": (
        build_regression_case,
        {"teacher": "erf", "activation": USER_TANH_ACTIVATION},
        IN_TAIL,
    ),
    "user-defined teacher": (
        build_regression_case,
        {"teacher": USER_TANH_ACTIVATION, "activation": "erf"},
        IN_TAIL,
    ),
    "user-defined unit": (build_regression_case, {"teacher": USER_TANH_ACTIVATION}, BOTH_REGIMES),
    "2 user-defined units": (
        build_regression_case,
        {"teacher": USER_TANH_ACTIVATION, "units": 2},
        BOTH_REGIMES,
    ),
    "user-defined unit with a kink": (
        build_regression_case,
        {"teacher": RAMP_ACTIVATION},
        BOTH_REGIMES,
    ),
    "2 user-defined units with a kink": (
        build_regression_case,
        {"teacher": RAMP_ACTIVATION, "units": 2},
        BOTH_REGIMES,
    ),
}


def find_case_with_error(family, in_tail, magnitude, seed):
    """Return the case of `family` whose ε_g is about `magnitude`, or else its largest ε_g."""
    builder, arguments, _ = CASE_FAMILIES[family]

    def build_case(scale):
        return builder(np.random.default_rng(seed), scale, in_tail, **arguments)

    def compute_log_ratio(scale):
        return math.log(build_case(scale).eps_g / magnitude + 1e-300)

    if compute_log_ratio(0.01) < 0:
        return build_case(0.01)
    return build_case(optimize.brentq(compute_log_ratio, 0.01, 1.5, xtol=0.01))


def compute_max_deviation(case, scale_factor=1.0):
    """Return the largest deviation of the estimates from the exact errors, in units of tolerance.

    `scale_factor` multiplies the estimates, for a negative control.
    """
    (model,) = resolve_options(**build_options(**case.options, inputs="gaussian")).models
    expected, key_count = np.array([case.eps_g, case.eps_p]), len(RANDOM_KEYS)
    stages, model_indices = np.zeros(1, int), np.zeros(key_count, int)

    # Evaluate one copy of the student for each key, as [student, α].
    copies = OrderParameters(
        *(np.tile(array, (key_count, 1, *[1] * array.ndim)) for array in case.student)
    )
    estimates = gaussian.compute_student_errors([model], model_indices, stages, copies, RANDOM_KEYS)
    ratios = scale_factor * np.hstack([estimates.eps_g, estimates.eps_p]) / expected
    sem = ratios.std(axis=0, ddof=1) / math.sqrt(key_count)
    tolerance = np.where(sem > 1e-12, MAX_STANDARD_ERRORS * sem + 1e-4, 1e-3)
    # The standard error is bounded too, since a very noisy estimate would pass any comparison.
    deviations = [abs(ratios.mean(axis=0) - 1) / tolerance, sem / 0.03]

    if "omega" not in case.options:  # The theory of weight noise is for N = ∞, unlike the case.
        curve = case.student.select_index((None, ...))
        theory = gaussian.compute_theory_errors(model, stages, curve)
        ratios = scale_factor * np.hstack([theory.eps_g, theory.eps_p]) / expected
        # This exceeds the estimator's target of 0.025% if the maximum node count is reached.
        sem = theory.standard_error / case.eps_g
        tolerance = np.maximum(1e-3, MAX_STANDARD_ERRORS * sem)
        deviations += [abs(ratios - 1) / tolerance, sem / 2e-3]
    return np.concatenate(deviations).max()


@full
@pytest.mark.parametrize("family", CASE_FAMILIES)
def test_estimates_match_exact_errors_at_every_magnitude(family):
    _, _, regimes = CASE_FAMILIES[family]
    for in_tail in regimes:
        for seed, magnitude in enumerate(ERROR_MAGNITUDES):
            case = find_case_with_error(family, in_tail, magnitude, seed)
            assert case.eps_g < 3 * magnitude
            assert compute_max_deviation(case) < 1, (in_tail, magnitude)


@pytest.mark.parametrize(
    "family", ["sign teacher", "10 classes", pytest.param("sign of a sum", marks=full)]
)
def test_comparison_detects_1_percent_bias_and_nan(family):
    case = find_case_with_error(family, in_tail=True, magnitude=1e-8, seed=0)
    assert compute_max_deviation(case, scale_factor=1.01) > 1
    assert not compute_max_deviation(case, scale_factor=np.nan) < 1


@pytest.mark.parametrize("activation", ["relu", "erf", "linear"])
def test_estimates_match_exact_errors_for_tanh_teacher(activation):
    case = build_tanh_teacher_case(np.random.default_rng(0), 0.2, False, activation)
    assert compute_max_deviation(case) < 1 < compute_max_deviation(case, scale_factor=1.002)


@full
def test_adatron_error_equals_angle_to_sum_of_two_linear_units():
    options = {"teacher": "linear", "teacher_units": 2, "activation": "sign", "rule": "adatron"}
    result = simulate(**options, inputs="gaussian", n=100, alphas=[1e4, 1e5], students=32)
    overlap = result.overlap_teacher.sum("teacher_unit")
    cosine = overlap / np.sqrt(2 * result.overlap_student[..., 0])
    ratio = result.eps_g / (np.arccos(cosine[..., 0]) / math.pi)
    sem = ratio.std("student") / 32**0.5
    assert (abs(ratio.mean("student") - 1) < MAX_STANDARD_ERRORS * sem).all()
    np.testing.assert_allclose(result.eps_g_mean, [1.5e-4, 1.5e-5], rtol=0.1)


@full
@pytest.mark.parametrize("rho", [6, 8])
def test_error_of_ten_well_separated_classes_matches_integral(rho):
    options = {"scenario": "multiclass", "clusters": 10, "rho": rho, "r0": 1, "q0": 1, "rate": 1e-9}
    result = simulate(**options, alphas=[1], no_theory=False)
    z, weights = build_normal_quadrature([])
    expected = -np.expm1(9 * special.log_ndtr(z + rho)) @ weights
    tolerance = MAX_STANDARD_ERRORS * result.eps_g_sem
    assert abs(result.eps_g_mean - expected) < tolerance < 0.01 * expected
    assert result.eps_g_theory.item() == pytest.approx(expected, rel=1e-3)
