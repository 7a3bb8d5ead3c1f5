"""A student's sampled error does not depend on the students that it is evaluated with."""

import numpy as np
import pytest
from helpers import mark_slow_cases, simulate

SIGN_OF_COMMITTEE = {"teacher": "erf", "teacher_units": 3, "activation": "sign", "rule": "hebb"}


@pytest.mark.parametrize(
    "options",
    mark_slow_cases(
        [{"scenario": "multiclass", "clusters": 10}, SIGN_OF_COMMITTEE | {"inputs": "gaussian"}],
        lambda options: "clusters" in options,
    ),
)
def test_sampled_error_is_independent_of_student_count_threads_and_alphas(options):
    superset = simulate(**options, n=30, students=9, alphas=[0.5, 1, 2], threads=2)
    subset = simulate(**options, n=30, students=2, alphas=[1], threads=1)
    np.testing.assert_array_equal(subset.eps_g[:, 0], superset.eps_g[:2, 1])
