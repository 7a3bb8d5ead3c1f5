"""Both engines against the reference implementation, literal.py: per step, and in distribution."""

import random

import numpy as np
import pytest
from cases import (
    CASES,
    ENGINES,
    MIXTURE,
    MULTI_UNIT_CASES,
    NOISE_SETTINGS,
    OPTIMIZER_CASES,
    PAPER_CASES,
    SINGLE_UNIT_CASES,
    TWO_LAYER_CASES,
)
from helpers import MAX_STANDARD_ERRORS, build_options, full, mark_slow_cases, nan_safe_max
from literal import dot
from reference_comparison import (
    QUICK_CASES,
    build_small_n_options,
    compute_reference_z_score,
    create_reference,
    is_case_selected,
)

from perceptron_sim import BadInput
from perceptron_sim.config.option_parsing import parse_options
from perceptron_sim.config.resolution import resolve_configuration
from perceptron_sim.engines.engine import BlockSpec
from perceptron_sim.engines.overlaps import variates
from perceptron_sim.engines.selection import select_engine
from perceptron_sim.engines.state import CLUSTER_WORD, FLIP_WORD
from perceptron_sim.engines.weights import inputs
from perceptron_sim.engines.weights.bit_pass import BitPassEngine
from perceptron_sim.jit import kernel


def parametrize_cases(cases, engines):
    """Parametrize a test by the selected pairs of `cases` and `engines`, and mark the slow ones."""
    pairs = [
        (case, engine) for case in cases for engine in engines if is_case_selected(case, engine)
    ]

    def is_quick(pair):
        case, engine = pair
        return case in QUICK_CASES[engine]

    return pytest.mark.parametrize(("case", "engine"), mark_slow_cases(pairs, is_quick, "; ".join))


# Step by step: the reference implementation replays the examples of the weights engine.

REPLAY_STUDENT_COUNT = 3
# Drift and task switches change the axes, and the multiclass perceptron breaks ties at random. The
# replay reproduces neither, so those cases are compared only in distribution.
REPLAY_CASES = [
    case
    for case, options in (
        PAPER_CASES | SINGLE_UNIT_CASES | MULTI_UNIT_CASES | TWO_LAYER_CASES | OPTIMIZER_CASES
    ).items()
    if not {"drift", "switch"} & {*options} and "multiclass" not in options["rule"]
]


def read_last_input(engine, reference):
    """Return the input that `engine` has just learnt and its cluster index, for each student."""
    if engine.model.is_mirror_symmetric:
        cluster_indices = np.zeros(REPLAY_STUDENT_COUNT, int)
    else:
        uniforms = engine.get_row(engine.rows.noise_words)[:, CLUSTER_WORD] / 2.0**64
        thresholds = reference.cluster_weights.cumsum() / reference.cluster_weights.sum()
        cluster_indices = (uniforms[:, None] >= thresholds).sum(1)
    if isinstance(engine, BitPassEngine):
        # The bit pass buffers four inputs, and stores those of the second cluster negated.
        bits = engine.args.buffers[:, -1, (engine.example_index - 1) % 4].copy()
        padded_xi = inputs.unpack_examples(bits, reference.n)
        signs = 1 - 2 * cluster_indices[:, None]
    else:
        padded_xi, signs = engine.args.inputs[:REPLAY_STUDENT_COUNT], 1
    return signs * padded_xi[:, -reference.n :].astype(float), cluster_indices


def compute_last_label(engine, reference, xi, cluster_indices):
    """Return the label of `xi` from the teacher of `reference` and the last noise of `engine`."""
    target = reference.compute_target(xi, reference.cluster_labels[cluster_indices])
    if reference.omega < 1:
        orthogonal_norm = np.sqrt(np.abs(dot(xi, xi) - target**2))
        noise_field = engine.get_row(engine.rows.sphere_coordinate) * orthogonal_norm
        target = reference.omega * target + np.sqrt(1 - reference.omega**2) * noise_field
    label = target + reference.sigma * engine.get_row(engine.rows.target_noise_normal)

    flip_words = engine.get_row(engine.rows.noise_words)[:, FLIP_WORD]
    flip_uniforms = flip_words / 2.0**64
    is_flipped = flip_uniforms < reference.lam
    if reference.activation == "sign":
        tie_signs = 2.0 * (flip_words & 1) - 1
        return np.where(label == 0, tie_signs, np.sign(label)) * np.where(is_flipped, -1, 1)
    if reference.activation == "argmax":
        class_offsets = 1 + flip_uniforms / reference.lam * (reference.units - 1) // 1
        return (label + is_flipped * class_offsets) % reference.units
    return label


def compute_replay_deviation(options, example_count, reference_options=None):
    """Train the reference implementation on the inputs and the noise of the weights engine.

    Args:
        options: The options of the engine's model.
        example_count: The number of examples to replay.
        reference_options: For a control, different options for the reference implementation.

    Returns:
        The maximum relative deviation of the weights at any step, and of the final observables.
    """
    (model,) = resolve_configuration(parse_options(build_options(**options))).models
    student_count = REPLAY_STUDENT_COUNT
    block_spec = BlockSpec(
        models=[model],
        model_indices=np.zeros(student_count, int),
        student_indices=np.arange(student_count),
        record_steps=np.array([example_count]),
        seed=7,
        group_size=student_count,
    )
    engine = select_engine("weights", model)(block_spec)
    reference_options = (reference_options or options) | {"tie_tolerance": 1e-5}
    reference = create_reference(reference_options, student_count, seed=0)
    axes, weights = engine.get_vectors()
    reference.cluster_axis = np.ones((student_count, options["n"]))
    reference.axes, reference.weights = axes.copy(), weights[:, : reference.units].copy()

    deviations = []
    for _ in range(example_count):
        engine.advance_students(1)
        xi, cluster_indices = read_last_input(engine, reference)
        reference.learn_example(xi, compute_last_label(engine, reference, xi, cluster_indices))
        _, weights = engine.get_vectors()
        norms = np.sqrt(reference.compute_observables()["q"] + 1e-3)[:, None, None]
        deviations.append(np.abs(weights[:, : reference.units] - reference.weights) / norms)

    curves = engine.compute_curves(model.has_multiple_units)
    observables = reference.compute_observables()
    for name in curves.keys() & observables:
        expected = observables[name].reshape(student_count, -1)
        actual = curves[name][:, -1].reshape(student_count, -1)[:, : expected.shape[1]]
        deviations.append(np.abs(actual - expected) / (1 + np.abs(actual)))
    return nan_safe_max(deviations)


@parametrize_cases(REPLAY_CASES, ["binary", "gaussian"])
def test_weights_match_reference_at_each_step(case, engine):
    for n in (30, 1100):  # N = 30 is padded, and N = 1100 spans several chunks of bits
        assert compute_replay_deviation(CASES[case] | ENGINES[engine] | {"n": n}, 121) < 1e-4


@full
def test_weights_match_reference_across_bit_pass_refreshes():
    assert compute_replay_deviation({"rule": "hebb", "n": 64, "lam": 0.1}, 4200) < 1e-4


def test_control_replay_detects_different_rate_and_nan():
    options = {"rule": "optimal", "n": 30, "lam": 0.1}
    assert compute_replay_deviation(options, 120, options | {"rate": 1.01}) > 1e-3
    assert compute_replay_deviation(options, 120, options | {"rate": np.nan}) > 1e-3


# In distribution: the engine and the reference implementation draw independent samples.


@parametrize_cases(CASES, ENGINES)
def test_distribution_matches_reference(case, engine):
    student_count = 5000
    if case in PAPER_CASES:
        student_count = 20_000 if engine == "chain" else 10_000
    options = build_small_n_options(case, engine)
    assert compute_reference_z_score(options, student_count) < MAX_STANDARD_ERRORS


def draw_candidate_options(rng):
    """Return a random combination of student, teacher, inputs and engine, which may be invalid."""
    student_options = [
        {
            "rule": rng.choice(["logistic", "hinge", "perceptron", "hebb"]),
            "activation": "sign",
            "rate": 0.83,
            "lam": rng.choice([0, 0.1]),
        },
        {
            "rule": "gradient",
            "activation": rng.choice(["linear", "erf", "relu"]),
            "units": rng.choice([1, 1, 2, 3]),
            "rate": 0.15,
        },
        {
            "rule": rng.choice(["softmax", "multiclass-perceptron"]),
            "activation": "argmax",
            "lam": 0.1,
        },
    ]
    options = rng.choice(student_options)
    options |= {
        "teacher": rng.choice(["sign", "linear", "erf", "relu", "cluster"]),
        "q0": rng.choice([0.0, 0.7, 0.7]),
        "n": rng.randint(8, 10),
    }
    cluster_options = [
        {},
        {"rho": 1.3, "eta": 0.5, "balance": 0.35},
        {"rho": 1.3},
        {"rho": 1.1, "clusters": 3},
        {"cluster": MIXTURE},
    ]
    options |= rng.choice(cluster_options)
    additional_options = {
        "sigma": 0.4,
        "omega": 0.85,
        "decay": 0.2,
        "drift": 0.2,
        "bias_rate": 0.6,
        "normalize": True,
        "anneal": 2.0,
        "r0": rng.choice([0.5, "random"]),
        "teacher_units": 2,
    }
    options |= dict(rng.sample([*additional_options.items()], 3))
    return options | rng.choice([*ENGINES.values()])


def draw_valid_options(seed):
    """Return the first result of `draw_candidate_options` that psim accepts."""
    rng = random.Random(seed)
    while True:
        options = draw_candidate_options(rng)
        try:
            resolve_configuration(parse_options(build_options(**options)))
        except BadInput:
            continue
        return options


@full
@pytest.mark.parametrize("seed", range(8))
def test_distribution_matches_reference_for_random_models(seed):
    assert compute_reference_z_score(draw_valid_options(seed), 5000) < MAX_STANDARD_ERRORS


@full
@pytest.mark.parametrize("engine", ["gaussian", "chain"])
@pytest.mark.parametrize(
    "noise",
    ["output noise", "both noises and clusters"],
)
def test_distribution_matches_reference_at_minimum_n(engine, noise):
    options = {"rule": "optimal", "n": 4, **ENGINES[engine], **NOISE_SETTINGS[noise]}
    assert compute_reference_z_score(options, 100_000) < MAX_STANDARD_ERRORS


@full
@pytest.mark.parametrize(
    "options",
    [
        {"rule": "perceptron", "n": 6, "lam": 0.1},  # the student's field is often exactly 0
        {"rule": "hebb", "n": 16, "rho": 3.0, "eta": 0.0, "q0": 1.0},  # likewise the teacher's
        {"rule": "hebb", "n": 9, "rho": 3.0, "eta": 0.0, "q0": 1.0},
        {"rule": "perceptron", "n": 4, "rho": 0.5, "eta": 1.0, "lam": 0.1},
    ],
    ids=str,
)
def test_ties_are_broken_uniformly_at_random(options):
    assert compute_reference_z_score(options | {"inputs": "binary"}, 30_000) < MAX_STANDARD_ERRORS


@full
@pytest.mark.parametrize(
    ("case", "engine", "overrides"),
    [
        ("optimal, output noise", "binary", {"lam": 0.16}),
        ("regression", "chain", {"sigma": 0.33}),
        ("as many units", "chain", {"rate": 1.6}),
        ("multiclass perceptron", "chain", {"lam": 0.13}),
        ("training set", "binary", {"training_set": 0.9}),
        *(
            (case, engine, overrides)
            for engine in ("chain", "gaussian")
            for case, overrides in (
                ("graded teacher, learnt heads", {"head_rate": 1.3}),
                ("three tasks", {"similarity": 0.45}),
                ("batch below K", {"batch": 6}),
                ("batch, momentum and average", {"momentum": 0.48}),
            )
        ),
    ],
)
def test_control_z_score_detects_different_model(case, engine, overrides):
    options = build_small_n_options(case, engine)
    assert compute_reference_z_score(options, 30_000, options | overrides) > MAX_STANDARD_ERRORS


def test_control_z_score_detects_nan():
    options = build_small_n_options("optimal, output noise", "chain")
    z_score = compute_reference_z_score(options, 100, corrupt_result=lambda result: result * np.nan)
    assert z_score == np.inf


@full
def test_control_z_score_detects_chi_square_replaced_by_its_mean(monkeypatch):
    monkeypatch.setattr(
        variates,
        "propose_chi_square",
        lambda z, word, degrees_of_freedom: float(degrees_of_freedom),
    )
    monkeypatch.setattr(kernel, "_loaded_kernels", {})  # The cache on disk notices the patch.
    options = build_small_n_options("optimal, output noise", "chain")
    assert compute_reference_z_score(options, 100_000) > MAX_STANDARD_ERRORS
