"""Formulas in n as values of options, and sweeps over categorical options."""

import math
from pathlib import Path

import numpy as np
import pytest
from helpers import USER_TANH_ACTIVATION, assert_same_run, full, resolve_options, simulate
from hypothesis import given
from hypothesis import strategies as st

import perceptron_sim
from perceptron_sim import load
from perceptron_sim.formulas import evaluate_formula

SMALL_RUN = "regression --students 3 --seed 1 --alphas 1,2"


def test_formulas_are_evaluated_at_each_swept_n_and_stored(psim):
    psim(f"{SMALL_RUN} --sweep n=16,100,400 --rate 2/sqrt(N) --q0 1 --r0 n**-0.5 -o a.h5")
    result = load("a.h5")
    assert result.rate.values.tolist() == [0.5, 0.2, 0.1] and '"2/sqrt(N)"' in result.attrs["spec"]
    psim(f"{SMALL_RUN} --n 100 --rate 0.2 --q0 1 --r0 0.1 -o b.h5")
    assert result.eps_g.sel(n=100, drop=True).equals(load("b.h5").eps_g)
    psim("run --config a.h5 -o c.h5")
    assert_same_run(result, load("c.h5"))
    axes = perceptron_sim.plot(result, against="n")
    assert len(axes.containers) == 1 and len(axes.containers[0][0].get_xdata()) == 3


def test_formulas_are_accepted_in_lists_tables_and_schedules():
    Path("r.py").write_text("def f(label, output, slope, k=1.0):\n    return k * label * slope\n")
    configuration = resolve_options(
        scenario="committee",
        rule="r.py:f",
        batch="n/3",
        head="1,10/n",
        teacher_gram=[[1, "1/n"], ["1/n", 2]],
        sigma="1/4",
        set={"k": "log(n)"},
        schedule={"rate": "0:1/n,n/100:exp(-2)"},
        sweep={"n": "10^2,2*10**2"},
    )
    model_100, model_200 = configuration.models
    assert (model_100.parameters.batch, model_200.parameters.batch) == (33, 67)
    assert model_200.parameters.head == (1, 0.05)
    assert model_200.parameters.teacher_gram[0] == (1, 0.005)
    assert model_200.parameters.sigma == 0.25
    assert model_200.values["user_k"] == math.log(200)
    assert model_200.schedules["rate"] == ((0, 0.005), (2, math.exp(-2)))
    spec = configuration.with_seed(1).build_spec() | {"rule": "r.py:f"}
    assert resolve_options(**spec).model_hash == configuration.model_hash


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--rate 2n/3", "malformed"),
        ("--rate 1/m", "malformed"),
        ("--rate sin(n)", "malformed"),
        ("--rate n.real*2", "malformed"),
        ("--rate __import__('os')/n", "malformed"),
        ("--rate 9**9**9**9", "no finite value"),
        (f"--rate {'n+' * 200}1", "longer than"),
        ("--rate 1/(n-100) --sweep n=200,100", "at n = 100, --rate has the formula"),
        ("--rate sqrt(150-n) --sweep n=100,200", "at n = 200"),
        ("--r0 20/n --q0 1 --sweep n=100,10", "at n = 10, --r0 must be"),
        ("--decay n*n/50 --sweep n=10,100", "at n = 100, --decay must be below"),
        ("--schedule sigma=0:1,1:50-n --sweep n=10,100", "at n = 100, --schedule sigma"),
        ("--passage r>1/(n-10) --n 10", "at n = 10, --passage"),
        ("--batch n/5000", "must be an integer from 1"),
        ("--n 2*n", "in itself"),
        ("--sweep rate=1/n,2/n", "sweep n instead"),
        ("--students n/2", "must be a number"),
    ],
)
def test_invalid_formula_is_rejected_with_its_sweep_point(psim, flags, expected_message):
    assert expected_message in psim(f"{SMALL_RUN} {flags} -o a.h5", code=2).stderr
    assert not Path("a.h5").exists()


def test_theory_requires_n_for_formula(psim):
    assert "needs --n" in psim("theory --scenario regression --rate 1/n", code=2).stderr


@given(st.text("n0123456789.+-*/() esqrtlogxp", max_size=14))
def test_arbitrary_text_evaluates_to_finite_number_or_raises_value_error(text):
    try:
        assert math.isfinite(evaluate_formula(text, 100))
    except ValueError as error:
        assert str(error).startswith("has the formula")


@full
@pytest.mark.parametrize(
    ("name", "values", "extra_options"),
    [
        ("teacher", ["linear", "erf"], {}),
        ("activation", ["erf", USER_TANH_ACTIVATION], {"teacher": "erf"}),
        ("inputs", ["gaussian", "binary"], {"engine": "weights"}),
        ("order", ["fixed", "random"], {"training_set": 0.5}),
    ],
)
def test_categorical_sweep_equals_separate_runs(psim, name, values, extra_options):
    options = {
        "scenario": "regression",
        "n": 40,
        "students": 3,
        "alphas": [1, 2, 3],
    } | extra_options
    swept = simulate(**options, sweep={name: values}, output="a.h5", no_theory=False)
    for index, value in enumerate(values):
        single_run = simulate(**options, **{name: value}, output=f"{index}.h5", no_theory=False)
        np.testing.assert_array_equal(swept.eps_g[index], single_run.eps_g)
    assert load("a.h5").eps_g.dims == (name, "student", "alpha")
    psim("merge 0.h5 1.h5 -o b.h5")
    assert load("b.h5").eps_g.sel({name: swept[name]}).equals(swept.eps_g)
    perceptron_sim.save(swept.isel({name: 0}), "c.h5")
    assert perceptron_sim.simulate(config="c.h5").eps_g.equals(load("0.h5").eps_g)
    psim("plot a.h5 -o a.png")
    assert name in psim("export a.h5 -o -").stdout.partition("\n")[0]


def test_teacher_sweep_is_rejected_with_save_weights(psim):
    assert "drop one" in psim(f"{SMALL_RUN} --sweep teacher=erf,relu --save-weights", code=2).stderr
