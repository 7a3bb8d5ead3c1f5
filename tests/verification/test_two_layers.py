"""Learnt second-layer weights, graded teachers, explicit initial overlaps, and task switches.

test_reference_implementation.py verifies the distributions of these models at small N.
"""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from cases import GRADED_TEACHER, INITIAL_OVERLAPS, THREE_TASKS
from helpers import (
    LAYERS_REFERENCE,
    USER_TANH_ACTIVATION,
    assert_same_run,
    compute_reference_deviation,
    compute_theory_deviation,
    full,
    mark_slow_cases,
    resolve_options,
    simulate,
    simulate_with_resumption,
    solve_theory,
)
from hypothesis import given
from hypothesis import strategies as st

import perceptron_sim
from perceptron_sim import BadInput, load
from perceptron_sim.model.geometry import compute_teacher_factor
from perceptron_sim.model.order_parameters import build_initial_order_parameters
from perceptron_sim.model.state_transform import build_task_switch_transform

COMMITTEE = {"scenario": "committee"}
COMMAND = "committee --teacher-units 1 --head 1,0.5 --head-rate 1 --sigma 0.1 --switch 2,4 --n 400"


@pytest.mark.parametrize("index", mark_slow_cases([0, 1, 3], lambda index: index < 2))
def test_two_layer_theory_matches_reference_curve(index):
    assert compute_reference_deviation(LAYERS_REFERENCE[index]) < 1e-6


def test_reference_comparison_detects_perturbed_head_rate():
    curve = LAYERS_REFERENCE[0]
    perturbed_model = curve["model"] | {"head_rate": 1.001}
    assert compute_reference_deviation(curve | {"model": perturbed_model}) > 1e-5


@full
@pytest.mark.parametrize(("units", "teacher_units"), [(2, 2), (3, 2), (4, 1)])
def test_residual_error_grows_linearly_with_excess_units(units, teacher_units):
    """Goldt et al., NeurIPS 32 (2019), eq. 8: the small-rate limit, with the excess units at 0."""
    rate, sigma, assignment = 0.002, 0.1, np.eye(units, teacher_units)
    start = {"overlap_teacher": 0.99 * assignment, "overlap_student": assignment @ assignment.T}
    options = {"teacher_units": teacher_units, "rate": rate, "sigma": sigma, "start": start}
    actual = solve_theory(**COMMITTEE, **options, alphas=[1e8]).eps_g_theory.item()
    excess_units = units - teacher_units
    expected = rate * sigma**2 * (excess_units + teacher_units / math.sqrt(3)) / (2 * math.pi)
    assert actual == pytest.approx(expected, rel=0.01)


TWO_LAYER_MODELS = {
    "graded": GRADED_TEACHER | {"start": INITIAL_OVERLAPS, "head_rate": 1, "sigma": 0.1},
    "tasks": THREE_TASKS | {"teacher_units": 1, "head": [1, 0.5], "head_rate": 1, "sigma": 0.1},
}
ACTIVATION_OPTIONS = {
    "erf": {},
    "relu": {"teacher": "relu"},
    "user-defined": {"teacher": USER_TANH_ACTIVATION, "activation": USER_TANH_ACTIVATION},
}


@pytest.mark.parametrize(
    ("case", "activation", "engine"),
    mark_slow_cases(
        itertools.product(TWO_LAYER_MODELS, ACTIVATION_OPTIONS, ("overlaps", "weights")),
        lambda combination: combination == ("tasks", "erf", "overlaps"),
    ),
)
def test_simulation_matches_theory_at_large_n(case, activation, engine):
    options = COMMITTEE | TWO_LAYER_MODELS[case] | ACTIVATION_OPTIONS[activation]
    options |= {"engine": engine, "n": 1000}
    result = simulate(**options, rate=0.3, alphas=[1.4, 3], students=32, no_theory=False)
    names = ["eps_g", "heads", "overlap_teacher"]
    if case == "tasks":
        names.append("eps_task")
    for name in names:
        assert compute_theory_deviation(result, name, 0.01) < 1, name
    result["heads_theory"] *= 1.05
    assert compute_theory_deviation(result, "heads", 0.01) > 1


@full
@pytest.mark.parametrize("inputs", ["binary", "gaussian"])
def test_task_errors_of_sign_student_match_theory(inputs):
    options = {"rule": "oracle", "lam": 0.1, "switch": [3, 6], "similarity": 0.5, "inputs": inputs}
    result = simulate(**options, alphas=[2, 3, 5, 6, 8], no_theory=False)
    assert compute_theory_deviation(result, "eps_task", 0.01) < 1
    current_task = result.alpha.copy(data=[0, 1, 1, 0, 0])
    np.testing.assert_allclose(result.eps_task.isel(task=current_task), result.eps_g, rtol=1e-10)


def test_new_task_is_current_at_switch_between_steps():
    options = COMMITTEE | TWO_LAYER_MODELS["tasks"] | {"switch": [1.003], "n": 100, "students": 3}
    result = simulate(**options, alphas=[1.003], no_theory=False)
    np.testing.assert_allclose(result.eps_g, result.eps_task.sel(task=1), rtol=1e-12)
    assert (result.heads == [1, 0.5]).all() and (result.heads_theory == [1, 0.5]).all()
    assert result.eps_g_theory == result.eps_task_theory.sel(task=1) > result.eps_task_theory[0, 0]


@full
def test_saddle_point_after_switch_limits_validity_of_theory():
    """With similarity 0, the theory keeps both units' overlaps with the new teacher equal."""
    options = {"switch": 30, "n": 1000, "alpha_max": 400, "rate": 1}
    assert 60 < solve_theory(**COMMITTEE, **options).theory_holds_until < 200
    assert solve_theory(**COMMITTEE, **options, similarity=0.8).theory_holds_until == np.inf


@given(st.integers(2, 6), st.floats(0, 1))
def test_task_rotations_are_cyclic_and_preserve_similarity(task_count, fraction):
    # `fraction` spans the valid similarities, from 1 down to −1/(task_count − 1).
    similarity = 1 - fraction * task_count / (task_count - 1)
    options = {"teacher_overlap": 0.3, "switch": 1, "tasks": task_count, "similarity": similarity}
    try:
        (model,) = resolve_options(**COMMITTEE, **options).models
    except BadInput:
        assert fraction > 0.999  # Rounding may put the minimum similarity out of range.
        return
    rotations = build_task_switch_transform(model, range(task_count)).rotation
    factor = compute_teacher_factor(model)
    teachers = np.vstack([factor @ rotation[:2] for rotation in rotations])
    task_gram = similarity + (1 - similarity) * np.eye(task_count)
    expected_gram = np.kron(task_gram, factor @ factor.T)
    np.testing.assert_allclose(teachers @ teachers.T, expected_gram, atol=1e-12)
    full_cycle = np.linalg.matrix_power(rotations[1], task_count)
    np.testing.assert_allclose(full_cycle, rotations[0], atol=1e-12)


@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(1, 4), st.integers(1, 7))
def test_start_accepts_any_gram_matrix(seed, teacher_units, units, dimension_count):
    vectors = np.random.default_rng(seed).normal(size=(teacher_units + units, dimension_count))
    gram = vectors @ vectors.T
    teacher_gram = gram[:teacher_units, :teacher_units]
    start = {
        "overlap_teacher": gram[teacher_units:, :teacher_units],
        "overlap_student": gram[teacher_units:, teacher_units:],
    }
    (model,) = resolve_options(**COMMITTEE, teacher_gram=teacher_gram, start=start).models
    student = build_initial_order_parameters(model)
    np.testing.assert_allclose(student.compute_gram(), start["overlap_student"], atol=1e-7)
    overlap_teacher = student.axis_components @ compute_teacher_factor(model).T
    np.testing.assert_allclose(overlap_teacher, start["overlap_teacher"], atol=1e-7)


def test_start_accepts_rounded_overlaps_of_a_result():
    options = COMMITTEE | {"teacher_overlap": 0.4}
    final = solve_theory(**options, alphas=[300]).isel(alpha=0)
    start = {
        name: final[f"{name}_theory"].round(4) for name in ("overlap_teacher", "overlap_student")
    }
    restarted = solve_theory(**options, start=start, alphas=[0]).isel(alpha=0)
    np.testing.assert_allclose(
        restarted.overlap_student_theory, final.overlap_student_theory, atol=5e-4
    )


@full
def test_saved_vectors_match_teacher_gram_and_overlaps():
    options = COMMITTEE | GRADED_TEACHER | {"head_rate": 1, "sigma": 0.1, "n": 30, "students": 2}
    result = simulate(**options, alphas=[1], save_weights=True)
    teacher, weights = result.teacher.values, result.weights.values
    expected_grams = [GRADED_TEACHER["teacher_gram"]] * 2
    np.testing.assert_allclose(teacher @ teacher.mT / 30, expected_grams, atol=1e-6)
    np.testing.assert_allclose(weights @ teacher.mT / 30, result.overlap_teacher[:, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--teacher-gram [[1,2],[2,1]]", "has the eigenvalue -1, but no Gram matrix"),
        ("--teacher-gram [[1,0.5],[0,1]]", "symmetric"),
        ("--teacher-gram [[1,0],[0]]", "different lengths"),
        ("--teacher-gram [[1,0,0],[0,1,0]]", "square"),
        ("--teacher-gram [[1,0],[0,1]", "written like"),
        ("--teacher-gram 1,0", "above 0"),
        ("--teacher-gram 1,2 --teacher-units 3", "for 2 units, but the teacher has M = 3"),
        ("--teacher-gram 1,2 --teacher-head 1,2,3", "for 2 units"),
        ("--teacher-gram 1,2 --teacher-overlap 0.1", "not both"),
        ("--teacher-overlap -0.6 --teacher-units 3", "at least −1/2"),
        ("--teacher-overlap 0.5 --teacher-units 1", "several --teacher-units"),
        ("--head 1,2,3 --units 2", "K = 2"),
        ("--head 0", "stays 0"),
        ("--activation sign --rule hebb --head 2", "no second-layer weights"),
        ("--rule r.py:f --head-rate 1", "does not read slope"),
        ("--start {overlap_teacher=[[2,0]],overlap_student=[[1]]}", "no Gram matrix"),
        ("--start {overlap_teacher=[[0.1]],overlap_student=[[1]]}", "must be 1 × 2"),
        ("--start {overlap_teacher=[[0.1,0]]}", "needs overlap_student"),
        ("--start {overlap_student=[[1]]} --q0 1", "not both"),
        ("--tasks 3", "add --switch"),
        ("--switch 2,1", "must be increasing"),
        ("--switch 1e-6", "before the first step"),
        ("--switch 1 --tasks 3 --similarity -0.6", "at least −1/2"),
        ("--switch 1 --rho 1", "clusters"),
        ("--switch 1 --training-set 1", "stored examples"),
        ("--switch 1 --teacher-units 1 --drift 1", "--drift"),
    ],
)
def test_invalid_two_layer_options_are_rejected(psim, arguments, message):
    Path("r.py").write_text("def f(label, output):\n    return label - output\n")
    assert message in psim(f"committee {arguments} -o a.h5", code=2).stderr
    assert not Path("a.h5").exists()


@full
def test_task_sweep_supports_shards_replay_and_analysis(psim):
    line = f"{COMMAND} --sweep similarity=0.2,0.7 --sweep teacher_head=1,2"
    line += " --rate 1 --alphas 1,2,3,5"
    for index in range(3):
        psim(f"{line} --students 20 --seed 1 --shard {index}/3 -o shard{index}.h5")
    psim("merge shard0.h5 shard1.h5 shard2.h5 -o merged.h5")
    psim("run --config merged.h5 -o replay.h5")
    merged = load("merged.h5")
    assert_same_run(merged, load("replay.h5"))
    point = {"similarity": 0.7, "teacher_head": 2}
    single = perceptron_sim.simulate(config="merged.h5", **point)
    assert single.eps_task.equals(merged.eps_task.sel(point, drop=True))
    assert merged.attrs["psim_format"] == 3 and merged.attrs["head"] == "[1.0, 0.5]"

    psim("compare merged.h5")
    assert "eps_task_mean_1" in psim("export merged.h5 -o -").stdout
    axes = perceptron_sim.plot(merged, y="eps_task", where={"teacher_head": 1, "task": 1})
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert labels[0].startswith("task 1") and labels[1].startswith("task 1")


@full
def test_resumption_preserves_current_task():
    options = COMMITTEE | TWO_LAYER_MODELS["tasks"] | {"switch": np.arange(1, 400) / 2, "n": 400}
    options |= {"students": 8, "alphas": [50, 150.5, 200]}
    resumed, stop_count = simulate_with_resumption(**options)
    assert stop_count > 0
    assert_same_run(resumed, simulate(**options))


@full
def test_tune_optimizes_head_rate():
    options = COMMITTEE | GRADED_TEACHER | {"sigma": 0.3, "rate": 0.5}
    optimum = perceptron_sim.tune(**options, over={"head_rate": (0.01, 30)}, at=5)
    head_rates = optimum.head_rate.item() * np.array([0.8, 1])
    theory = solve_theory(**options, sweep={"head_rate": head_rates}, alphas=[5])
    assert optimum.eps_g.item() == pytest.approx(theory.eps_g_theory.min().item(), rel=1e-6)


def test_user_rule_may_use_names_of_inactive_options_and_datasets():
    Path("r.py").write_text(
        "from perceptron_sim import learning_rule\n"
        "@learning_rule(state={'momentum': 1.0})\n"
        "def f(x, momentum, task=0.5, batch=0.5, stop=1.0):\n"
        "    return momentum * stop * (x < task + batch), -0.1\n"
    )
    options = {"rule": "r.py:f", "inputs": "gaussian", "n": 20, "students": 3, "alphas": [1, 2, 3]}
    sweep = {"task": [0.1, 0.7], "batch": [0.2, 0.4], "stop": [1, 2]}
    simulate(**options, sweep=sweep, output="a.h5")
    result = load("a.h5")
    assert result.momentum.dims == (*sweep, "student", "alpha")
    assert perceptron_sim.fit(result).exponent.dims == (*sweep,)
    with pytest.raises(BadInput, match="uses the name task too"):
        simulate(**options, switch=1)
