"""A failed sweep point, a failed write, a closed stream or a concurrent job loses no other data."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import (
    PSIM_COMMAND,
    assert_same_run,
    full,
    simulate,
    start_command,
    wait_for_exit,
    wait_until,
)

import perceptron_sim
from perceptron_sim import load
from perceptron_sim.execution import checkpoint

SHORT_RUN = "output-noise --inputs gaussian --n 20 --alphas 1,2 --students 6 --seed 1"
ONE_SECOND_RUN = "output-noise --students 6 --alphas 1,5000 --no-theory --threads 1"


def list_checkpoints():
    return sorted(Path().glob("*.checkpoint"))


@full
def test_collapsed_norm_affects_only_its_sweep_point(psim):
    command_line = "clustered --inputs gaussian --seed 1 --rule perceptron --eta 1 --rho 8"
    stderr = psim(f"{command_line} --sweep decay=0,1,3,10 -o a.h5", code=1).stderr
    assert "at decay = 10.0" in stderr
    psim(f"{command_line} --decay 1 -o single.h5")
    sweep = load("a.h5")
    assert sweep.eps_g.sel(decay=1, drop=True).equals(load("single.h5").eps_g)
    failed_point = sweep.sel(decay=10)
    assert (np.isnan(failed_point.eps_g) == (failed_point.alpha >= failed_point.failed_at)).all()
    assert failed_point.failed_at > 1
    assert "collapsed" in psim("show a.h5").stdout


def test_sweep_point_with_random_labels_is_nan(psim):
    command_line = f"{SHORT_RUN} --sweep lam=0.1,0.5"
    assert "λ = 0.5" in psim(f"{command_line} -o a.h5", code=1).stderr
    assert np.isnan(load("a.h5").eps_g_mean).values.tolist() == [[False] * 2, [True] * 2]
    psim(f"{command_line} -o a.h5", code=1)
    for index in range(3):
        psim(f"{command_line} --shard {index}/3 -o {index}.h5", code=int(index > 0))
    psim("merge 0.h5 1.h5 2.h5 -o b.h5", code=1)
    assert_same_run(load("b.h5"), load("a.h5"))
    psim(f"{SHORT_RUN} --lam 0.5", code=2)


@full
def test_result_is_recovered_after_the_output_directory_is_renamed(psim):
    Path("out").mkdir()
    process = start_command(f"{ONE_SECOND_RUN} -o out/a.h5")
    assert "output-noise" in process.stderr.readline()
    wait_until(lambda: psutil.Process(process.pid).num_threads() > 1)  # the job has started
    Path("out").rename("renamed")
    assert "the work is kept" in wait_for_exit(process, 1)
    Path("out").mkdir()
    assert "already holds" in psim(f"{ONE_SECOND_RUN} -o out/a.h5").stderr


@full
def test_concurrent_jobs_without_a_seed_resume_distinct_checkpoints():
    command_line = f"{ONE_SECOND_RUN} --checkpoint-every 0.05s"
    processes = [start_command(command_line) for _ in range(3)]
    wait_until(lambda: len(list_checkpoints()) == 3)
    for process in processes:
        process.terminate()
    for process in processes:
        wait_for_exit(process, 75)
    resumed_processes = [start_command(command_line) for _ in range(3)]
    for process in resumed_processes:
        assert "resuming" in wait_for_exit(process)
    assert len({load(path).attrs["seed"] for path in Path().iterdir()}) == 3


def test_export_does_not_overwrite_an_edited_csv_file(psim):
    psim(f"{SHORT_RUN} -o a.h5")
    psim("export a.h5 -o a.csv")
    psim("export a.h5 -o a.csv --per-student")
    edited_text = Path("a.csv").read_text() + "appended row\n"
    Path("a.csv").write_text(edited_text)
    assert "--force" in psim("export a.h5 -o a.csv", code=2).stderr
    assert Path("a.csv").read_text() == edited_text


@full
@pytest.mark.parametrize("redirection", [">&-", "2>&-", ">&- 2>&- <&-", "2>&1 | head -0"])
def test_run_completes_with_closed_standard_streams(redirection):
    script = f'set -o pipefail; "$@" {SHORT_RUN} -o a.h5 {redirection}'
    subprocess.run(["bash", "-c", script, "bash", *PSIM_COMMAND], check=True)
    assert load("a.h5").sizes["student"] == 6


@full
def test_run_completes_after_its_terminal_is_closed():
    controller_fd, terminal_fd = pty.openpty()
    process = start_command(f"{ONE_SECOND_RUN} -o a.h5", stdout=terminal_fd, stderr=terminal_fd)
    os.read(controller_fd, 10)
    os.close(controller_fd)
    assert process.wait() == 0 and load("a.h5").sizes["student"] == 6


@full
@pytest.mark.parametrize(
    ("condition", "stop_signal"),
    [("alpha > 1", None), ("1.5 < alpha < 1.50001", signal.SIGTERM), ("alpha > 1", signal.SIGINT)],
)
def test_signal_or_time_limit_stops_a_rule_with_an_infinite_loop(psim, condition, stop_signal):
    body = f"    while {condition} and x < 1e9:\n        x = 0.5 * x\n    return x\n"
    Path("r.py").write_text(f"def f(x, alpha):\n{body}")
    line = "output-noise --inputs gaussian --q0 1 --rule r.py:f --students 1 --no-theory"
    # The rule is compiled in advance, at an α where it returns.
    psim(f"{line} --n 100 --alphas 0.5 -o warm-up.h5")
    process = start_command(f"{line} --n 1e6 --alphas 2 {'' if stop_signal else '--time-limit 1s'}")
    if stop_signal:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(6)
        process.send_signal(stop_signal)
    _, stderr = process.communicate(timeout=60)
    assert "stopped" in stderr and process.returncode > 0


def test_checkpoint_of_another_version_is_rejected_and_preserved(psim, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "__version__", "0.9")
        psim(f"{ONE_SECOND_RUN} -o a.h5 --time-limit 0.01s", code=75)
    original_bytes = list_checkpoints()[0].read_bytes()
    assert "another version" in psim(f"{ONE_SECOND_RUN} -o a.h5", code=2).stderr
    assert list_checkpoints()[0].read_bytes() == original_bytes


@full
@pytest.mark.parametrize(
    "options",
    [
        {"scenario": "committee", "sweep": {"rate": [0.5, 1]}, "alphas": [1, 1000]},
        {
            "rule": "perceptron",
            "lam": 0.2,
            "training_set": 3,
            "order": "shuffled",
            "alphas": [1, 3000],
        },
        {"scenario": "clustered", "n": 100, "rho": 7, "alphas": [1, 100, 10_000]},
    ],
    ids=["committee", "training set", "binary clusters"],
)
def test_resumed_run_is_identical_to_an_uninterrupted_run(options):
    options = {"n": 300, "students": 40} | options
    for stop_count in range(1000):
        thread_count = 1 + stop_count % 2
        try:
            resumed = simulate(**options, output="a.h5", time_limit="0.001s", threads=thread_count)
            break
        except perceptron_sim.PsimError:
            continue
    assert stop_count > 1
    assert_same_run(resumed, simulate(**options))


@full
def test_plot_ignores_a_notebook_backend_and_expands_the_home_directory(psim, tmp_path):
    psim(f"{SHORT_RUN} -o a.h5")
    # With a new HOME, matplotlib would otherwise rebuild its font cache.
    font_cache_directory = subprocess.check_output(
        [sys.executable, "-c", "import matplotlib; print(end=matplotlib.get_cachedir())"], text=True
    )
    environment = {
        "MPLBACKEND": "module://no_such.backend_inline",
        "HOME": str(tmp_path),
        "MPLCONFIGDIR": font_cache_directory,
    }
    wait_for_exit(start_command("plot a.h5 --output=~/a.png", env=environment))
    assert Path("a.png").exists()
