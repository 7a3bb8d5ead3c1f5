"""Students whose norm collapses or diverges.

With a scale-free rule, the engines and the theory rescale J and remain accurate. With any other
rule, the theory is NaN once Q is below the solver's accuracy.
"""

from pathlib import Path

import numpy as np
import pytest
from helpers import compute_theory_deviation, full, simulate, solve_theory

ADATRON = {"rule": "adatron", "lam": 0.3}
ALPHAS = [30, 300, 1000, 3000]
WITH_BIAS = {"bias_rate": 1, "rho": 1, "eta": 0.5, "balance": 0.7}
MODELS = {
    "average": ADATRON | {"average": 0},
    "momentum": ADATRON | {"momentum": 0.1},
    "late average, momentum and bias": ADATRON | WITH_BIAS | {"average": 500, "momentum": 0.3},
    "diverging average": {"rule": "oracle", "lam": 0.1, "drift": 0.5, "average": 1},
}


@pytest.fixture
def unscaled_adatron():
    """AdaTron as a user-defined rule that is not declared scale-free, and so is never rescaled."""
    Path("r.py").write_text("def f(h):\n    return -h if h <= 0 else 0.0\n")
    return "r.py:f"


@full
@pytest.mark.parametrize(
    "optimizer_options", [{"batch": 2}, {"average": 0}, {"momentum": 1e-3}], ids=str
)
def test_theory_retains_the_overlap_while_the_norm_collapses(optimizer_options):
    expected = solve_theory(**ADATRON, alphas=ALPHAS)
    result = solve_theory(**ADATRON, **optimizer_options, n=1000, alphas=ALPHAS, passage="r>0.9")
    np.testing.assert_allclose(result.r_theory, 0.460, atol=1e-3)
    np.testing.assert_allclose(result.eps_p_theory, 0.439, atol=1e-3)
    np.testing.assert_allclose(
        np.log(result.q_theory[:3]), np.log(expected.q_theory[:3]), rtol=1e-3
    )
    assert result.passage_theory == np.inf and "theory_omission" not in result.attrs


def test_theory_of_large_batches_remains_stationary_up_to_alpha_1e8():
    result = solve_theory(**ADATRON, batch=500, n=1000, alphas=[100, 1e8])
    assert result.r_theory[1] == pytest.approx(result.r_theory[0].item(), rel=1e-5)


@full
@pytest.mark.parametrize("case", MODELS)
def test_simulation_matches_theory_at_extreme_norms(case):
    options = MODELS[case] | {"inputs": "gaussian", "n": 200, "students": 64, "alphas": ALPHAS}
    result = simulate(**options, no_theory=False)
    assert not 1e-200 < result.q_mean[-1] < 1e200
    for observable in {"eps_g", "eps_averaged"} & {*result}:
        assert compute_theory_deviation(result, observable, 0.03) < 1
        result[f"{observable}_theory"] = 1.3 * result[f"{observable}_theory"]  # control
        assert compute_theory_deviation(result, observable, 0.03) > 1


@pytest.mark.parametrize(
    "engine_options",
    [{"inputs": "gaussian"}, pytest.param({"inputs": "binary", "n": 20}, marks=full)],
    ids=["overlap engine", "counted errors"],
)
@pytest.mark.parametrize(
    "model_options", [{}, pytest.param(WITH_BIAS | {"momentum": 0.3}, marks=full)]
)
def test_rescaling_does_not_change_the_errors(engine_options, model_options, unscaled_adatron):
    """The unscaled rule is a valid baseline here, because it fails only below Q = 1e-200."""
    options = {"lam": 0.3, "n": 100, "average": 20, "q0": 1, "students": 4}
    options |= engine_options | model_options | {"alphas": [30, 300, 600]}
    rescaled = simulate(**options, rule="adatron")
    unscaled = simulate(**options, rule=unscaled_adatron)
    assert (rescaled.q.isel(alpha=-1) < 1e-70).all()
    for name in ("eps_g", "eps_averaged", "q"):
        np.testing.assert_allclose(rescaled[name], unscaled[name], rtol=1e-6, equal_nan=False)
    # Later iterates are too small to change the average.
    long_run = simulate(**options | {"alphas": [600, 20_000]}, rule="adatron")
    np.testing.assert_allclose(
        long_run.eps_averaged[:, 1], rescaled.eps_averaged[:, -1], rtol=1e-6, equal_nan=False
    )


@full
def test_theory_without_rescaling_omits_all_observables_after_collapse(unscaled_adatron):
    options = {"rule": unscaled_adatron, "lam": 0.3, "q0": 1, "batch": 2, "average": 0, "n": 1000}
    result = solve_theory(**options, alphas=[10, 300, 1000, 3000], passage="r>0.9")
    for name in ("eps_g", "eps_p", "eps_averaged", "r", "q"):
        assert result[f"{name}_theory"].isnull().values.tolist() == [False, True, True, True]
    assert result.passage_theory.isnull() and "accuracy" in result.attrs["theory_omission"]


def test_theory_of_a_regression_student_that_decays_to_zero_omits_r_but_not_eps_g():
    options = {"scenario": "regression", "q0": 1, "r0": 0.5, "decay": 1, "average": 0}
    result = solve_theory(**options, schedule={"rate": [(0, 0.5), (1, 0)]}, alphas=[1, 3, 100])
    assert result.r_theory[1] == pytest.approx(result.r_theory[0].item(), rel=1e-6)
    assert result.r_theory[2].isnull() and result.eps_g_theory[2] == pytest.approx(0.5)
