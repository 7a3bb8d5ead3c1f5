"""psim merge joins shards, pools seeds and stacks runs into a sweep, without changing a value."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ENGINES, EXAMPLE_RULES, assert_same_run, full, simulate

from perceptron_sim import load

SHORT_RUN = "output-noise --inputs gaussian --n 20 --alphas 1,2,4 --students 6"
MARGIN_RULE = f"{EXAMPLE_RULES}:margin"


@full
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("shard_count", [1, 3, 11])
@pytest.mark.parametrize(
    "run_options",
    [
        {"students": 12, "n": 30},
        {"students": 3, "sweep": {"rule": ["adaptive", "hebb"], "n": [70, 9]}},
        {"students": 5, "sweep": {"rate": [1, 2, 3]}, "means_only": True, "n": 30},
    ],
    ids=["single point", "sweep", "means only"],
)
def test_merged_shards_equal_the_unsharded_run(psim, engine, shard_count, run_options):
    options = {
        "lam": 0.1,
        "alphas": [1, 3],
        "no_theory": False,
        "save_weights": engine == "weights",
    }
    options |= ENGINES[engine] | run_options
    for index in range(shard_count):
        simulate(**options, shard=f"{index}/{shard_count}", output=f"{index}.h5")
    psim("merge . -o all.h5")
    merged, expected = load("all.h5"), simulate(**options)
    assert_same_run(merged, expected)
    for name in expected.coords:
        assert merged[name].equals(expected[name])
    for name in ("spec", "students", "model_hash", "lam"):
        assert merged.attrs[name] == expected.attrs[name]
    assert "already holds" in psim("merge . -o all.h5").stderr
    psim("merge . -o second.h5")  # skips all.h5, which was merged from the other files
    assert_same_run(load("second.h5"), expected)


@full
def test_invalid_merge_reports_the_cause_and_modifies_no_file(psim):
    for index in range(3):
        psim(f"{SHORT_RUN} --seed 1 --shard {index}/3 -o {index}.h5")
    psim(f"{SHORT_RUN} --seed 1 --shard 1/2 -o half.h5")
    psim(f"{SHORT_RUN} --seed 1 --lam 0.2 --shard 2/3 -o unrelated-shard.h5")
    psim(f"{SHORT_RUN} --seed 1 --lam 0.2 --rate 2 -o unrelated-run.h5")
    psim(f"{SHORT_RUN} --seed 1 --students 4 -o subset.h5")
    shutil.copy("1.h5", "duplicate.h5")
    Path("partial.h5").write_bytes(Path("2.h5").read_bytes()[:-500])
    original_contents = {path: path.read_bytes() for path in Path().iterdir()}
    for input_files, expected_message in [
        ("0.h5 2.h5", "shard 1/3"),
        ("0.h5 1.h5 2.h5 duplicate.h5", "duplicate.h5"),
        ("0.h5 1.h5 2.h5 half.h5", "half.h5"),
        ("0.h5 1.h5 unrelated-shard.h5", "unrelated-shard.h5"),
        ("0.h5 1.h5 partial.h5", "partial.h5 is truncated"),
        ("0.h5 1.h5 2.h5 unrelated-run.h5", "lam and rate"),
        ("0.h5 1.h5 2.h5 subset.h5", "student 0 of seed 1"),
        ("0.h5 none.h5", "none.h5 is missing"),
    ]:
        assert expected_message in psim(f"merge {input_files} -o out.h5", code=2).stderr
    valid_merge = "merge 0.h5 1.h5 2.h5"
    assert "one of the files" in psim(f"{valid_merge} -o 1.h5 --force", code=2).stderr
    assert "another configuration" in psim(f"{valid_merge} -o unrelated-run.h5", code=2).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_contents


@full
@pytest.mark.parametrize("means_only_flag", ["", "--means-only"])
def test_runs_with_different_seeds_are_pooled(psim, means_only_flag):
    psim(f"{SHORT_RUN} {means_only_flag} --seed 7 -o a.h5")
    psim(f"{SHORT_RUN} {means_only_flag} --seed 8 --students 3 -o b.h5")
    psim("merge a.h5 b.h5 -o ab.h5")
    psim("merge . -o second.h5")  # skips ab.h5, which was merged from the other files
    pooled = load("second.h5")
    runs = [
        simulate(inputs="gaussian", n=20, alphas=[1, 2, 4], lam=0.1, seed=seed, students=count)
        for seed, count in ((7, 6), (8, 3))
    ]
    curves = np.concatenate([run.eps_g for run in runs])
    assert pooled.student_seed.values.tolist() == ["7"] * 6 + ["8"] * 3
    assert pooled.student_index.values.tolist() == [*range(6), *range(3)]
    assert means_only_flag or (pooled.eps_g == curves).all()
    np.testing.assert_allclose(pooled.eps_g_mean, curves.mean(axis=0), rtol=1e-12)
    np.testing.assert_allclose(pooled.eps_g_sem, curves.std(axis=0, ddof=1) / 3, rtol=1e-12)
    assert "seed 7" in psim("merge ab.h5 a.h5 -o twice.h5", code=2).stderr
    assert "--seed" in psim("run --config ab.h5", code=2).stderr


@full
@pytest.mark.parametrize(
    ("common_flags", "flag_prefix", "axis_name", "values"),
    [
        ("", "--lam ", "lam", ["0", "0.1", "0.2"]),
        ("--sweep lam=0,0.1", "--rule ", "rule", ["adaptive", "adatron", "hebb"]),
        (f"--rule {MARGIN_RULE}", "--set kappa=", "kappa", ["0.1", "0.3"]),
    ],
    ids=["lam", "rule", "rule parameter"],
)
def test_stacked_runs_equal_the_sweep(psim, common_flags, flag_prefix, axis_name, values):
    Path("runs").mkdir()
    for index, value in enumerate(reversed(values)):
        psim(f"{SHORT_RUN} --seed 1 {common_flags} {flag_prefix}{value} -o runs/{index}.h5")
    psim("merge runs -o stacked.h5")
    psim(f"{SHORT_RUN} --seed 1 --sweep {axis_name}={','.join(values)} {common_flags} -o swept.h5")
    stacked, swept = load("stacked.h5"), load("swept.h5")
    assert stacked.equals(swept) and stacked.attrs["spec"] == swept.attrs["spec"]


def test_stacked_runs_keep_their_random_seeds(psim):
    for n in (20, 40):
        psim(f"{SHORT_RUN} --n {n} -o {n}.h5")
    psim("merge 20.h5 40.h5 -o all.h5")
    stacked = load("all.h5")
    for n in (20, 40):
        assert (stacked.student_seed.sel(n=n) == load(f"{n}.h5").attrs["seed"]).all()
        assert (stacked.eps_g.sel(n=n) == load(f"{n}.h5").eps_g).all()
    assert stacked.examples.values.tolist() == [[20, 40, 80], [40, 80, 160]]


@full
def test_runs_with_different_axis_order_or_rule_code_are_not_stacked(psim):
    psim(f"{SHORT_RUN} --sweep lam=0,0.3 --sweep rate=1,2 --n 20 -o a.h5")
    psim(f"{SHORT_RUN} --sweep rate=1,2 --sweep lam=0,0.3 --n 30 -o b.h5")
    assert "sweep" in psim("merge a.h5 b.h5 -o all.h5", code=2).stderr
    Path("r.py").write_text("from constants import COEFFICIENT\ndef f():\n    return COEFFICIENT\n")
    for n in (20, 30):
        Path("constants.py").write_text(f"COEFFICIENT = {n}.0\n")
        psim(f"{SHORT_RUN} --rule r.py:f --no-theory --n {n} -o {n}.h5")
    assert "the rule's code" in psim("merge 20.h5 30.h5 -o all.h5", code=2).stderr


@full
def test_user_defined_rule_with_parameters_stacks_with_a_builtin_rule(psim):
    psim(f"{SHORT_RUN} --seed 1 --rule {MARGIN_RULE} --set kappa=0.3 -o margin.h5")
    psim("run --config margin.h5 --rule optimal -o optimal.h5")
    psim("merge optimal.h5 margin.h5 -o stacked.h5")
    psim(f"{SHORT_RUN} --seed 1 --sweep rule=optimal,{MARGIN_RULE} --set kappa=0.3 -o swept.h5")
    assert load("stacked.h5").equals(load("swept.h5"))
