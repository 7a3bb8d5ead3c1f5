"""The approximations in jit/special.py, compared with SciPy and the `math` module."""

import math

import numpy as np
import pytest
import scipy.special
from compilation import evaluate_compiled, evaluate_interpreted, evaluate_low_precision
from helpers import full
from scipy import stats

from perceptron_sim.jit import special

GRID = np.concatenate([np.linspace(-24, 24, 2001), [0, 1e-300, -1e-300]])


@full
@pytest.mark.parametrize(
    ("evaluate", "rtol"),
    [(evaluate_compiled, 1e-12), (evaluate_interpreted, 1e-12), (evaluate_low_precision, 1e-7)],
)
def test_normal_functions_and_cosine_meet_their_documented_accuracy(evaluate, rtol):
    pdf, cdf = stats.norm.pdf(GRID), stats.norm.cdf(GRID)
    np.testing.assert_allclose(evaluate(special.normal_pdf, GRID), pdf, rtol=rtol)
    np.testing.assert_allclose(evaluate(special.normal_cdf, GRID), cdf, rtol=rtol)
    np.testing.assert_allclose(
        evaluate(special.normal_ratio, GRID, 0.1), pdf / (0.1 + 0.8 * cdf), rtol=rtol
    )

    lower_tail = -np.geomspace(1e-3, 1e30, 500)
    expected = np.sqrt(2 / np.pi) / scipy.special.erfcx(-lower_tail / np.sqrt(2))
    np.testing.assert_allclose(evaluate(special.normal_ratio, lower_tail, 0.0), expected, rtol=rtol)

    large_values = np.array([25, 40, 1e5, 1e200, np.inf])
    assert (evaluate(special.normal_pdf, large_values) < 1e-130).all()
    assert (evaluate(special.normal_cdf, large_values) == 1).all()
    assert (evaluate(special.normal_cdf, -large_values) < 1e-130).all()
    assert np.isnan(evaluate(special.normal_ratio, np.array([np.nan]), 0.0))

    x = np.linspace(-3, 3, 1001)
    np.testing.assert_allclose(
        evaluate(special.cos_pi, x), scipy.special.cosdg(180 * x), rtol=0, atol=2e-15
    )


@full
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("exp", 29 * GRID),
        ("erf", GRID / 4),
        ("tanh", GRID / 4),
        ("log", np.geomspace(1e-300, 1e300, 999)),
    ],
)
def test_elementary_functions_match_the_math_module(name, values):
    expected = evaluate_interpreted(getattr(math, name), values)
    for evaluate in (evaluate_compiled, evaluate_low_precision, evaluate_interpreted):
        np.testing.assert_allclose(evaluate(getattr(special, name), values), expected, rtol=1e-12)
