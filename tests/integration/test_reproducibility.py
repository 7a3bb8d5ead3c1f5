"""Apart from the model, a student's curve depends only on the seed and the student's index."""

import numpy as np
import pytest
from helpers import ENGINES, assert_same_run, full, simulate

BASE_OPTIONS = {"n": 70, "lam": 0.1, "students": 37, "alphas": [0.5, 3, 70]}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "model_options",
    [{}, pytest.param({"rule": "adatron", "omega": 0.9, "rho": 1, "eta": 0.3}, marks=full)],
    ids=["default", "clusters"],
)
def test_curves_do_not_depend_on_threads_students_or_alphas(engine, model_options):
    options = BASE_OPTIONS | ENGINES[engine] | model_options
    expected = simulate(**options, threads=1)
    assert simulate(**options, threads=5).equals(expected)
    assert simulate(**options | {"students": 1}).eps_g.equals(expected.eps_g[:1])
    assert simulate(**options | {"students": 300}).eps_g[:37].equals(expected.eps_g)
    finer_grid = simulate(**options | {"alphas": [0, 0.1, 3, 13.3, 70, 80]})
    assert finer_grid.eps_g.sel(alpha=[3, 70]).equals(expected.eps_g[:, 1:])
    assert (finer_grid.eps_g[:, 0] == 0.5).all() or "rho" in model_options
    # Controls: the curves do depend on the seed, and on the student's index.
    assert not np.isin(simulate(**options, seed=2).eps_g, expected.eps_g).any()
    assert len(np.unique(expected.eps_g)) == expected.eps_g.size


@pytest.mark.parametrize("engine", ENGINES)
def test_sweep_point_equals_a_separate_run(engine):
    sweep = {"rule": ["adaptive", "hebb"], "n": [70, 9], "lam": [0.3, 0.1, 0]}
    options = ENGINES[engine] | {"students": 5, "alphas": [0.5, 3], "no_theory": False}
    swept = simulate(**options, sweep=sweep)
    assert swept.eps_g.dims == ("rule", "n", "lam", "student", "alpha")
    assert np.isnan(swept.lam_hat.sel(rule="hebb")).all()
    for point in ({"rule": "adaptive", "n": 9, "lam": 0.1}, {"rule": "hebb", "n": 70, "lam": 0.3}):
        separate = simulate(**options, **point)
        assert_same_run(separate, swept.sel(point)[list(separate.data_vars)])


@full
def test_each_student_has_an_independent_teacher():
    result = simulate(
        n=500, rho=2, eta=0.3, omega=0.9, rule="hebb", students=30, alphas=[1], save_weights=True
    )
    teachers, students = result.teacher.values, result.weights.values
    np.testing.assert_allclose(teachers.mean(axis=1), 0.3, rtol=1e-6)
    np.testing.assert_allclose((students**2).mean(axis=1), result.q[:, 0], rtol=1e-5)
    correlations = np.corrcoef(teachers)[np.triu_indices(30, 1)]
    assert 0.8 < correlations.std() * np.sqrt(500) < 1.2


@full
def test_means_only_gives_the_statistics_of_the_per_student_curves():
    options = {
        "n": 8,
        "inputs": "gaussian",
        "students": 200_000,
        "alphas": [0.5, 1, 2],
        "sweep": {"lam": [0, 0.1]},
    }
    per_student, means_only = simulate(**options), simulate(**options, means_only=True)
    assert "eps_g" not in means_only
    assert means_only.equals(simulate(**options, means_only=True, threads=1))
    assert_same_run(means_only, per_student[list(means_only.data_vars)])
    expected_sem = per_student.q.std("student", ddof=1) / np.sqrt(200_000)
    np.testing.assert_allclose(means_only.q_sem, expected_sem, rtol=1e-10)
    np.testing.assert_allclose(means_only.q_mean, per_student.q.mean("student"), rtol=1e-10)
