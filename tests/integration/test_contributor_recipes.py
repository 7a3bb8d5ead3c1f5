"""The observable and the error estimator of docs/contributing.md each work as one new file.

Each test adds the file to a copy of the package in the working directory, for `python -m`.
"""

import h5py
import numpy as np
import pytest
from helpers import MAX_STANDARD_ERRORS, full, start_command, wait_for_exit
from package_copy import copy_package_with_files, read_documented_files, run_simulation

pytestmark = full
OBSERVABLE_PATH = "model/parts/distance.py"
ESTIMATOR_PATH = "metrics/estimators/linear_on_sign.py"
LINEAR_MODEL = "regression --sigma 0 --n 200 --students 30 --alphas 0,1,4"


def install_recipe(path, replacements=()):
    """Copy the package and add the manual's file `path`, with (old, new) text `replacements`."""
    code = read_documented_files()[path]
    for old, new in replacements:
        assert old in code
        code = code.replace(old, new)
    copy_package_with_files({path: code})


def test_derived_observable_is_recorded_by_simulation_and_theory():
    """For a linear student and teacher, |J − B|²/N is 2 ε_g."""
    install_recipe(OBSERVABLE_PATH)
    line = f"{LINEAR_MODEL} --record-distance --sweep rate=0.3,0.6 --passage distance<0.5"
    result = run_simulation(line)
    np.testing.assert_allclose(result.distance, 2 * result.eps_g, rtol=1e-9, equal_nan=False)
    np.testing.assert_allclose(result.distance_theory, 2 * result.eps_g_theory, rtol=1e-6)
    tolerance = MAX_STANDARD_ERRORS * result.distance_sem + 0.02 * result.distance_theory
    assert (abs(result.distance_mean - result.distance_theory) < tolerance).all()
    assert not (abs(result.distance_mean - result.eps_g_theory) < tolerance).all()
    assert np.isfinite(result.passage).all()
    with h5py.File("a.h5") as file:
        assert file["distance"].attrs["long_name"] == "squared distance between student and teacher"
    wait_for_exit(start_command("plot a.h5 -y distance -o a.png"))

    without_observable = run_simulation(f"{LINEAR_MODEL} --sweep rate=0.3,0.6")
    assert "distance" not in without_observable
    np.testing.assert_array_equal(without_observable.eps_g, result.eps_g)


def test_derived_observable_receives_the_teacher_gram_matrix():
    """From J = 0, the squared distance is the teacher's squared norm."""
    install_recipe(OBSERVABLE_PATH)
    result = run_simulation(f"{LINEAR_MODEL} --record-distance --teacher-gram 2 --q0 0")
    np.testing.assert_allclose(result.distance.sel(alpha=0), 2, rtol=1e-12)
    np.testing.assert_allclose(result.distance, 2 * result.eps_g, rtol=1e-9, equal_nan=False)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (("def distance(", "def q("), "observable is called q,"),
        (("def distance(", "def rate("), "observable is called rate,"),
        (("[..., 0, 0]", "[..., 0]"), "observable distance returned the shape"),
    ],
    ids=["name of an observable", "name of a parameter", "wrong shape"],
)
def test_invalid_derived_observable_is_rejected(replacement, message):
    install_recipe(OBSERVABLE_PATH, [replacement])
    assert message in wait_for_exit(start_command(f"{LINEAR_MODEL} --record-distance"), code=2)


def test_new_estimator_is_discovered_and_agrees_with_built_in_one():
    """The recipe's ε_g is doubled here, which shows that it is the estimator in use."""
    line = f"{LINEAR_MODEL} --teacher sign --activation linear"
    expected = run_simulation(line)
    install_recipe(ESTIMATOR_PATH, [("Estimate(eps_g,", "Estimate(2 * eps_g,")])
    actual = run_simulation(line)
    for name in ("eps_g", "eps_g_theory"):
        np.testing.assert_allclose(actual[name], 2 * expected[name], rtol=1e-9, equal_nan=False)
