"""The compiled generators and variates of kernels/randomness.py, compared with NumPy and SciPy."""

import numba
import numpy as np
import pytest
from compilation import compile_function, evaluate_compiled
from helpers import full
from scipy import stats

from perceptron_sim.kernels import randomness
from perceptron_sim.kernels.randomness import seed_generators

RANDOM_WORDS = np.random.default_rng(1).integers(0, 2**64, 400_000, np.uint64)
# Clearing bits 8 to 31 makes a word's uniform variate tiny, and so its radius large.
TAIL_WORDS = (RANDOM_WORDS[:2000] >> 32 << 32) | (RANDOM_WORDS[:2000] & 255)
ACCURACY_WORDS = np.concatenate([TAIL_WORDS, RANDOM_WORDS[:20_000]])
SIGNIFICANCE_LEVEL = 1e-4


def compute_exact_polar(words):
    """Return in float64 the exponential variate, signed cosine and signed sine of each word."""
    uniform = (((words >> 1) & (2**31 - 1)) + 0.5) / 2**31
    angle = (words.view(np.int64) >> 32) * np.pi / 2**32
    sign = 1 - 2.0 * (words & 1)
    return -np.log(uniform), sign * np.cos(angle), sign * np.sin(angle)


def test_generator_matches_numpy_sfc64():
    state = np.ascontiguousarray(seed_generators(5, np.array([3]), 1)[0])
    reference = np.random.SFC64()
    reference.state = reference.state | {"state": {"state": state[:, 0].copy()}}
    draw_word = compile_function(randomness.draw_word)
    actual = numba.njit(lambda state: [draw_word(state, 0) for _ in range(1000)])(state)
    assert actual == reference.random_raw(1000).tolist()


def test_generator_states_depend_only_on_the_seed_and_the_student_index():
    states = seed_generators(2**100, np.arange(50), 17)
    assert len(np.unique(states)) == states.size
    student_indices = np.array([40, 3, 4, 40])
    assert (seed_generators(2**100, student_indices, 17) == states[student_indices]).all()
    assert not np.isin(seed_generators(2**100 + 1, np.arange(50), 17), states).any()


def test_normal_variates_meet_their_documented_accuracy():
    exponential, cosine, sine = compute_exact_polar(ACCURACY_WORDS)
    radius = np.sqrt(2 * exponential)
    actual = evaluate_compiled(randomness.convert_word_to_normal_pair, ACCURACY_WORDS)
    assert np.abs(actual).max() > 6
    error = np.abs(actual - np.column_stack([radius * cosine, radius * sine]))
    assert (error.max(axis=1) < 5e-7 * (radius + 1 / radius)).all()


@full
def test_normal_pairs_are_standard_normal_and_independent():
    z1, z2 = evaluate_compiled(randomness.convert_word_to_normal_pair, RANDOM_WORDS).T
    for sample in (z1, z2, (z1 + z2) / np.sqrt(2)):
        assert stats.kstest(sample, "norm").pvalue > SIGNIFICANCE_LEVEL
    assert stats.kstest(1.02 * z1, "norm").pvalue < SIGNIFICANCE_LEVEL  # negative control


@full
@pytest.mark.parametrize("dimension_count", [3, 4, 9, 10**6])
def test_sphere_coordinate_is_accurate_and_beta_distributed(dimension_count):
    def sample_coordinates(words):
        return evaluate_compiled(randomness.sample_sphere_coordinate, words, dimension_count)

    exponential, cosine, _ = compute_exact_polar(ACCURACY_WORDS)
    radius = np.sqrt(-np.expm1(-2 * exponential / (dimension_count - 2)))
    error = np.abs(sample_coordinates(ACCURACY_WORDS) - radius * cosine)
    assert (error < 1e-6 * radius * (1 + 1 / exponential)).all()

    sample = sample_coordinates(RANDOM_WORDS).astype(float)
    beta_shape = (dimension_count - 1) / 2
    expected = stats.beta(beta_shape, beta_shape, -1, 2)
    negative_control = stats.beta(1.05 * beta_shape, 1.05 * beta_shape, -1, 2)
    assert stats.kstest(sample, expected.cdf).pvalue > SIGNIFICANCE_LEVEL
    assert stats.kstest(sample, negative_control.cdf).pvalue < SIGNIFICANCE_LEVEL


@full
@pytest.mark.parametrize("degrees_of_freedom", [1, 2, 3, 7, 997])
def test_chi_square_variates_have_the_chi_square_distribution(degrees_of_freedom):
    propose_variate = compile_function(randomness.propose_chi_square)
    resolve_variate = compile_function(randomness.resolve_chi_square)

    @numba.njit
    def sample_variates(normals, words, state, degrees_of_freedom):
        variates = [
            propose_variate(z, word, degrees_of_freedom)
            for z, word in zip(normals, words)  # noqa: B905 (numba does not support `strict`)
        ]
        for k in range(len(variates)):
            if variates[k] < 0:  # the proposal needs the exact acceptance test
                variates[k] = resolve_variate(normals[k], words[k], degrees_of_freedom, state, 0)
        return np.array(variates)

    rng = np.random.default_rng(degrees_of_freedom)
    state = seed_generators(1, np.arange(1), 1)[0].copy()
    normals = rng.standard_normal(10**6, np.float32)
    words = rng.integers(0, 2**64, 10**6, np.uint64)
    sample = sample_variates(normals, words, state, degrees_of_freedom).astype(float)
    expected, negative_control = stats.chi2(degrees_of_freedom), stats.chi2(degrees_of_freedom + 1)
    assert stats.kstest(sample, expected.cdf).pvalue > SIGNIFICANCE_LEVEL
    assert stats.kstest(sample, negative_control.cdf).pvalue < SIGNIFICANCE_LEVEL
