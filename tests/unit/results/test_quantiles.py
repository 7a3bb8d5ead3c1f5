"""Medians and their standard errors, for samples whose censored values are infinite."""

import numpy as np
import pytest
from helpers import MAX_STANDARD_ERRORS
from hypothesis import given
from hypothesis import strategies as st

from perceptron_sim.results.quantiles import compute_quantile, estimate_median_error


@given(st.lists(st.floats(0, 1e6) | st.just(np.inf), min_size=1, max_size=30))
def test_median_is_finite_if_fewer_than_half_of_values_are_infinite(values):
    median = compute_quantile(np.array(values), 0.5)
    assert np.isfinite(median) == (2 * np.isinf(values).sum() < len(values))
    assert median == pytest.approx(np.median(values))


def test_median_error_matches_standard_deviation_of_medians():
    samples = np.random.default_rng(0).exponential(size=(4000, 200))
    samples[samples > 1.5] = np.inf
    expected_error = compute_quantile(samples, 0.5).std()
    tolerance = MAX_STANDARD_ERRORS / np.sqrt(2 * 4000) + 0.02
    assert estimate_median_error(samples).mean() == pytest.approx(expected_error, rel=tolerance)
    assert np.isnan(estimate_median_error(np.array([1, 2, np.nan])))
