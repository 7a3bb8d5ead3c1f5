"""Means and standard errors that are accumulated over chunks of students."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from perceptron_sim.results.moments import Moments


@given(
    st.lists(st.floats(-10, 10), min_size=2, max_size=30),
    st.integers(1, 29),
    st.sampled_from([1, 1e-200, 1e200]),
)
def test_moments_of_two_chunks_accumulate_to_those_of_all_values(values, split_index, scale):
    curves = np.array(values)[:, None] + 11
    moments = Moments.create_empty(1, 1)
    for chunk in (curves[:split_index], curves[split_index:]):
        if len(chunk):
            moments.accumulate(*Moments.from_curves(scale * chunk, np.zeros(len(chunk), int)))
    mean, sem = moments.to_datasets("x").values()
    assert mean / scale == pytest.approx(curves.mean())
    assert sem / scale == pytest.approx(curves.std(ddof=1) / np.sqrt(len(curves)), abs=1e-12)
