"""The results and the documented examples of earlier releases still work.

tests/data/release-N/make.py generated the files of release N.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray
from helpers import ROOT, assert_same_run, format_curve_id, full, mark_slow_cases, run_examples

import perceptron_sim
from perceptron_sim import load

RELEASE_DIRECTORIES = {release: ROOT / f"tests/data/release-{release}" for release in (1, 2, 3)}
RESULT_PATHS = [
    path for directory in RELEASE_DIRECTORIES.values() for path in sorted(directory.glob("*.h5"))
]
SEEDED_CURVES = json.loads((RELEASE_DIRECTORIES[1] / "curves.json").read_text())


def copy_release_files(release):
    shutil.copytree(RELEASE_DIRECTORIES[release], ".", dirs_exist_ok=True)


def is_quick_curve(curve):
    return curve["options"]["rule"] == "optimal" and len(curve["options"]) <= 8


def format_seeded_curve_id(curve):
    """Return the options of `curve` as a test id, without the first five, which all curves have."""
    return format_curve_id({"model": dict(list(curve["options"].items())[5:])})


@pytest.mark.parametrize(
    "curve", mark_slow_cases(SEEDED_CURVES, is_quick_curve, format_seeded_curve_id)
)
def test_seeded_curves_match_release_1(curve):
    copy_release_files(1)
    result = perceptron_sim.simulate(**curve["options"])
    simulation_tolerance = 1e-12 if result.attrs["engine"] == "overlaps" else 1e-5
    for name in curve.keys() - {"options"}:
        tolerance = 1e-9 if name.endswith("theory") else simulation_tolerance
        np.testing.assert_allclose(
            result[name], curve[name], rtol=tolerance, atol=tolerance, err_msg=name
        )


@full
@pytest.mark.parametrize("path", RESULT_PATHS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_released_result_can_be_loaded_saved_and_analysed(psim, path):
    result = load(path)
    with xarray.open_dataset(path, engine="netcdf4") as expected:
        assert result.equals(expected)
        attributes = {name: result.attrs[name] for name in expected.attrs}
        np.testing.assert_equal(attributes, expected.attrs)
    perceptron_sim.save(result, "copy.h5")
    assert load("copy.h5").identical(result)
    for command_line in ("show", "export -o a.csv", "fit --from 1"):
        psim(command_line, path)
    assert perceptron_sim.plot(result, no_theory="eps_g_mean" in result).has_data()


@full
def test_results_of_releases_1_and_2_merge_only_with_each_other(psim):
    copy_release_files(1)
    psim("merge shard-0.h5 shard-1.h5 shard-2.h5 -o a.h5")
    assert_same_run(load("a.h5"), load("sweep.h5"))
    psim("merge seed-4.h5 seed-5.h5 -o b.h5")
    assert_same_run(load("b.h5"), load("pooled.h5"))
    psim("run --config seed-5.h5 --seed 6 -o new.h5")
    assert "psim version that wrote them" in psim("merge seed-4.h5 new.h5 -o c.h5", code=2).stderr
    copy_release_files(2)
    psim("merge shard-0.h5 shard-1.h5 shard-2.h5 -o d.h5")
    assert_same_run(load("d.h5"), load("units.h5"))
    assert "earlier psim" in psim("run --config weights.h5 -o weights.h5", code=2).stderr


# Each case is a release and the stem of a file in its directory.
REPLAY_CASES = [
    *((1, name) for name in ("means", "weights", "sweep", "shard-1", "own-rule")),
    *((2, name) for name in ("units", "shard-1", "default-rate", "weights", "classes")),
    *((2, name) for name in ("amounts", "state", "failed", "theory", "start")),
]
RULE_FLAGS = {"own-rule": "--rule rules.py:margin", "state": "--rule rules.py:annealing"}


@pytest.mark.parametrize(
    ("release", "name"),
    mark_slow_cases(REPLAY_CASES, lambda case: case[1] in ("means", "amounts", "theory")),
)
def test_replay_uses_the_parameters_of_the_released_result(psim, release, name):
    copy_release_files(release)
    command = "theory" if name == "theory" else "run"
    exit_code = 1 if name == "failed" else 0
    psim(f"{command} --config {name}.h5 -o a.h5 {RULE_FLAGS.get(name, '')}", code=exit_code)
    released, replayed = load(f"{name}.h5"), load("a.h5")
    assert replayed.attrs.get("rate") == released.attrs.get("rate")
    assert replayed.attrs["bias_rate"] == 0
    variables = {"r", "q", "r_mean", "q_sem", "weights", "overlap_teacher", "gain", "eps_t"}
    if release == 2:
        variables.add("eps_g")
    for variable in variables & set(released):
        np.testing.assert_allclose(replayed[variable], released[variable], rtol=1e-5, atol=1e-5)
    if "eps_g_theory" in released:
        rtol = 1e-3 if "eps_g_theory_error" in released else 1e-5
        np.testing.assert_allclose(replayed.eps_g_theory, released.eps_g_theory, rtol=rtol)


@full
@pytest.mark.parametrize(
    ("name", "shard_count"), [("tasks", 2), ("passages", 3), ("derived-rates", 2)]
)
def test_shards_of_release_3_merge_with_each_other_and_with_new_shards(psim, name, shard_count):
    copy_release_files(3)
    shard_paths = [f"{name}-shard-{index}.h5" for index in range(shard_count)]
    psim("merge -o old.h5", *shard_paths)
    assert_same_run(load("old.h5"), load(f"{name}.h5"))
    psim(f"run --config {shard_paths[0]} -o new.h5")
    psim("merge -o mixed.h5 new.h5", *shard_paths[1:])
    assert load("mixed.h5").attrs["psim_version"] == f"{perceptron_sim.__version__}, 3.0.0"


UNCHANGED_RESULTS = [
    *("passages", "tasks", "tasks-shard-1", "whole-batches", "table"),
    *("derived-rates", "derived-rates-shard-0"),
]


@pytest.mark.parametrize(
    "name", mark_slow_cases(UNCHANGED_RESULTS, lambda name: name == "passages")
)
def test_unchanged_result_of_release_3_replays_as_the_same_configuration(psim, name):
    copy_release_files(3)
    assert "will differ" not in psim(f"run --config {name}.h5 -o new.h5").stderr
    released, replayed = load(f"{name}.h5"), load("new.h5")
    assert replayed.attrs["model_hash"] == released.attrs["model_hash"]
    assert set(replayed) == set(released)
    for variable in set(released) - {"theory_holds_until"}:
        np.testing.assert_allclose(
            replayed[variable], released[variable], rtol=1e-5, atol=1e-5, err_msg=variable
        )
    assert "from psim 3.0.0" in psim(f"run --config {name}.h5 -o {name}.h5").stderr


CORRECTION_MESSAGES = {
    "sign-teacher": "is now sign(u)",
    "batches": "last completed batch",
    "table-with-ids": "misread row-ids.csv",
}


@full
@pytest.mark.parametrize("name", CORRECTION_MESSAGES)
def test_corrected_result_of_release_3_replays_as_a_different_configuration(psim, name):
    copy_release_files(3)
    assert CORRECTION_MESSAGES[name] in psim(f"run --config {name}.h5 -o new.h5").stderr
    released, replayed = load(f"{name}.h5"), load("new.h5")
    for attribute in ("rate", "seed", "rule", "students"):
        assert replayed.attrs[attribute] == released.attrs[attribute]
    assert not np.allclose(replayed.q, released.q, rtol=1e-3)
    assert "earlier psim" in psim(f"run --config {name}.h5 -o {name}.h5", code=2).stderr
    psim(f"run --config {name}.h5 --seed 99 -o seed-99.h5")
    psim(f"merge {name}.h5 seed-99.h5 -o mixed.h5", code=2)
    assert "will differ" not in psim("run --config new.h5 -o new.h5").stderr


def test_edited_csv_file_is_reported_as_changed_and_not_as_misread(psim):
    copy_release_files(3)
    Path("row-ids.csv").write_text(Path("row-ids.csv").read_text().replace("0.13", "0.14"))
    assert "has changed" in psim("run --config table-with-ids.h5 -o new.h5", code=2).stderr


def test_original_command_of_a_sweep_with_derived_rates_is_a_different_configuration(psim):
    copy_release_files(3)
    command_line = (
        "regression --teacher erf --sweep units=1,8,16 --n 20 --alphas 1,2,4 --students 4 --seed 3"
    )
    assert "earlier psim" in psim(f"{command_line} -o derived-rates.h5", code=2).stderr


def read_examples(release):
    """Return the (language, code) blocks of each page of the manual of `release`."""
    return json.loads((RELEASE_DIRECTORIES[release] / "examples.json").read_text())


@full
@pytest.mark.parametrize(
    ("release", "page"),
    [(release, page) for release in RELEASE_DIRECTORIES for page in read_examples(release)],
)
def test_examples_of_a_released_manual_run(release, page):
    run_examples(read_examples(release)[page])
