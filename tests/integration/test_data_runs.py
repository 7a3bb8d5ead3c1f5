"""Runs with `--data`: their identity, their shards and their independence of the thread count."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from digits_data import DATA_COMMAND, Y, simulate_data_file, split_digits
from helpers import assert_same_run, full, start_command, wait_for_exit

from perceptron_sim import load


def test_identity_depends_on_the_content_of_the_data_file_and_not_its_path(psim):
    np.savez("d.npz", **split_digits())
    psim(f"{DATA_COMMAND} d.npz -o a.h5")
    shutil.copy("d.npz", "moved.npz")
    assert "already holds" in psim(f"{DATA_COMMAND} moved.npz -o a.h5").stderr
    submit_line = f"submit --scenario {DATA_COMMAND} d.npz --shards 2 --dry-run -o job"
    psim(submit_line)
    np.savez("d.npz", **split_digits(y=Y // 5))
    assert "another configuration" in psim(f"{DATA_COMMAND} d.npz -o a.h5", code=2).stderr
    for line in (submit_line, "run --config job/job.toml --shard 0/2", "run --config a.h5"):
        assert "has changed" in psim(line, code=2).stderr


@full
@pytest.mark.parametrize(
    "options",
    [
        {"lam": 0.1, "sweep": {"rate": [0.1, 1]}},
        {"teacher": "erf", "teacher_units": 2, "sigma": 0.1, "order": "random"},
        {"teacher": "sign", "rule": "perceptron", "raw_inputs": True},
    ],
    ids=["noisy labels", "committee", "sign"],
)
def test_merged_shards_equal_the_unsharded_run(psim, options):
    np.savez("d.npz", **split_digits())
    options = options | {"students": 5, "alphas": [1, 60]}
    for index in range(3):
        simulate_data_file(**options, shard=f"{index}/3", output=f"{index}.h5")
    psim("merge 0.h5 1.h5 2.h5 -o all.h5")
    merged = load("all.h5")
    assert_same_run(merged, simulate_data_file(**options))
    assert (merged.eps_g_mean.sel(alpha=60) < 0.8 * merged.eps_g_mean.sel(alpha=1)).all()


@full
@pytest.mark.parametrize(("core_type", "shape"), [("Haswell", (400, 784)), ("SkylakeX", (200, 40))])
def test_errors_are_independent_of_the_thread_and_student_counts(core_type, shape):
    rng = np.random.default_rng(0)
    np.savez("d.npz", x=rng.choice([-1, 1], shape), y=rng.integers(2, size=shape[0]))
    line = "data --data d.npz --raw-inputs --rule perceptron --alpha-max 10 --seed 1"
    has_avx512 = "avx512f" in Path("/proc/cpuinfo").read_text()
    env = {"OPENBLAS_CORETYPE": core_type} if core_type == "Haswell" or has_avx512 else {}

    def run_simulation(student_count, thread_count):
        path = f"{student_count}-{thread_count}.h5"
        flags = f"--students {student_count} --threads {thread_count} -o {path}"
        wait_for_exit(start_command(f"{line} {flags}", env=env))
        return load(path)

    single_threaded = run_simulation(student_count=64, thread_count=1)
    multithreaded = run_simulation(student_count=64, thread_count=2)
    single_student = run_simulation(student_count=1, thread_count=1)
    assert_same_run(single_threaded, multithreaded)
    np.testing.assert_array_equal(single_student.eps_g[0], single_threaded.eps_g[0])
