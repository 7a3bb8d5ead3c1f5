"""LSODA gives the same results through SciPy's extension module and through its public function."""

import numpy as np
import pytest

from perceptron_sim.theory import lsoda
from perceptron_sim.theory.systems.ode_system import IntegrationError

RATES = np.array([1.0, 1e4])
TIMES = np.array([0.0, 0.0, 0.5, 2.0])


def solve_decay(**options):
    return lsoda.solve_with_lsoda(lambda y, _: -RATES * y, np.ones(2), TIMES, **options)


def test_both_paths_give_the_same_exact_solution(monkeypatch):
    options = {"rtol": 1e-10, "atol": np.full(2, 1e-13), "Dfun": lambda y, _: -np.diag(RATES)}
    solution = solve_decay(**options, mxstep=10_000)
    np.testing.assert_allclose(solution, np.exp(-np.outer(TIMES, RATES)), atol=1e-8)
    monkeypatch.setattr(lsoda, "_load_extension", lambda: None)
    np.testing.assert_array_equal(solve_decay(**options, mxstep=10_000), solution)


@pytest.mark.parametrize("uses_public_function", [False, True])
def test_failure_raises_an_error(monkeypatch, uses_public_function):
    if uses_public_function:
        monkeypatch.setattr(lsoda, "_load_extension", lambda: None)
    with pytest.raises(IntegrationError, match="accuracy"):
        solve_decay(mxstep=2)
