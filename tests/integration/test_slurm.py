"""psim submit and psim status. The tests marked `requires_slurm` use a real cluster."""

import json
import os
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_run, full, wait_until
from slurm_helpers import (
    GPU_SUBMIT_COMMAND,
    METACHARACTER_DIRECTORY,
    UNSEEDED_RUN_FLAGS,
    install_mock_programs,
    read_job_ids,
    requires_slurm,
    run_program,
)

from perceptron_sim import load


def get_status(psim, directory):
    return json.loads(psim("status --json", directory).stdout)


@full
def test_job_script_runs_the_frozen_configuration(psim):
    directory = Path(METACHARACTER_DIRECTORY)
    Path("constants.py").write_text("COEFFICIENT = 1.0\n")
    Path("r.py").write_text(
        "from constants import COEFFICIENT\ndef f(x):\n    return COEFFICIENT\n"
    )
    command_line = f"submit {UNSEEDED_RUN_FLAGS} --rule r.py:f --shards 2 --dry-run --time 2h"
    psim(command_line, "--sbatch=--comment=$(touch injected) b", "-o", directory)
    script = (directory / "job.sh").absolute()
    assert "--time=120" in script.read_text() and "--signal=B:USR1@60" in script.read_text()
    psim("run --rule r.py:f -o local.h5 --config", directory / "job.toml")
    frozen_config = (directory / "job.toml").read_text()
    psim(command_line, "-o", directory)
    assert (directory / "job.toml").read_text() == frozen_config  # including the random seed
    Path("constants.py").write_text("COEFFICIENT = 2.0\n")
    assert "another configuration" in psim(command_line, "-o", directory, code=2).stderr

    for index in range(2):
        assert get_status(psim, directory)["missing"] == list(range(index, 2))
        subprocess.run(
            ["bash", script], env=os.environ | {"SLURM_ARRAY_TASK_ID": str(index)}, check=True
        )
    run_program("bash", script, "merge")
    assert get_status(psim, directory)["result"]
    assert_same_run(load(directory / "result.h5"), load("local.h5"))
    assert not list(Path().rglob("injected"))


def test_invalid_submission_writes_nothing(psim, monkeypatch):
    command_line = f"submit {UNSEEDED_RUN_FLAGS} -o job"
    for flags, expected_message in [
        ("--shards 7", "fewer"),
        ("--shards 0", "--shards"),
        ("--shards 2 --time soon", "--time"),
    ]:
        assert expected_message in psim(f"{command_line} --dry-run {flags}", code=2).stderr
    command_line += " --shards 2"
    assert "--sbatch" in psim(command_line, "--sbatch=--a\ntouch b", code=2).stderr
    # This rule reads a file that psim submit does not copy to the job directory.
    Path("coefficient.txt").write_text("2")
    Path("r.py").write_text(
        "COEFFICIENT = float(open(__file__.replace('r.py', 'coefficient.txt')).read())\n"
        "f = lambda: COEFFICIENT\n"
    )
    assert "a copy" in psim(f"{command_line} --dry-run --rule r.py:f", code=2).stderr
    monkeypatch.setenv("PATH", "")  # sbatch is not available
    assert "--shard" in psim(command_line, code=2).stderr
    assert not Path("job").exists()


@full
def test_status_reports_shards_that_were_run_without_slurm(psim):
    command_line = "output-noise --students 4 --alphas 5000 --seed 1 --no-theory"
    assert "no shards" in psim("status .", code=2).stderr
    psim(f"{command_line} --shard 0/4")
    psim(f"{command_line} --shard 2/4 --time-limit 0.001s --threads 1", code=75)
    status = get_status(psim, ".")
    assert (status["done"], status["under_way"], status["missing"]) == ([0], [2], [1, 3])
    assert "missing: 2 of 4 (1,3)" in psim("status .").stdout


@full
def test_example_scripts_write_their_results():
    subprocess.run(["bash", ROOT / "scripts/shards.sh", METACHARACTER_DIRECTORY], check=True)
    assert load(f"{METACHARACTER_DIRECTORY}/result.h5").sizes["n"] == 5
    subprocess.run(["bash", ROOT / "scripts/sweep.sbatch"], check=True)
    assert load("sweep.h5").sizes["lam"] == 9


def get_queue_field(job_id, field_format):
    """Return squeue's output for `job_id` in `field_format`, such as %T for the job's state."""
    return run_program("squeue", "-h", "-j", job_id, "-o", field_format)


def start_requeued_job(job_id):
    """Start a requeued job now, since Slurm would delay it for several minutes."""
    wait_until(lambda: "PENDING" in get_queue_field(job_id, "%T"), poll_interval=0.2)
    time.sleep(3)  # Slurm kills a job that restarts within a second or two: "credential revoked"
    run_program("scontrol", "update", f"JobId={job_id}", "StartTime=now")


def has_checkpoint(job_directory, shard_index):
    return any(job_directory.glob(f"shards/shard-{shard_index}.*.checkpoint"))


@requires_slurm
def test_job_completes_after_one_shard_is_requeued_and_another_is_cancelled(psim):
    flags = "--scenario output-noise --students 3 --alphas 1,50000 --seed 4"
    psim(f"run {flags} -o local.h5")
    directory = Path(METACHARACTER_DIRECTORY)
    command_line = f"submit {flags} --shards 3 --time 10m --checkpoint-every 0.1s -o"
    psim(command_line, directory)
    array_id = read_job_ids(directory)[0]
    # Shard 0 receives the signal that precedes the time limit, and shard 1 is cancelled.
    for index, scancel_options in enumerate([("--batch", "--signal=USR1"), ()]):
        wait_until(partial(has_checkpoint, directory, index))
        run_program("scancel", *scancel_options, f"{array_id}_{index}")
    wait_until(lambda: get_status(psim, directory)["stopped"] == [1], poll_interval=0.2)
    assert "shards 1\n" in psim(command_line, directory).stderr
    assert "nothing is missing" in psim(command_line, directory).stderr
    start_requeued_job(f"{array_id}_0")
    wait_until((directory / "result.h5").exists, poll_interval=0.2)

    log = (directory / f"logs/shard-{array_id}_0.log").read_text()
    assert "stopped by SIGUSR1" in log and "resuming" in log
    assert_same_run(load(directory / "result.h5"), load("local.h5"))
    assert get_status(psim, directory)["done"] == [0, 1, 2]
    assert "done already" in psim(command_line, directory).stderr


@requires_slurm
def test_shard_count_may_exceed_the_maximum_array_size(psim):
    psim(f"submit {UNSEEDED_RUN_FLAGS} --students 1500 --shards 1200 --sbatch=--hold -o job")
    try:
        assert get_status(psim, "job")["under_way"] == list(range(1200))
    finally:
        run_program("scancel", *read_job_ids())


@requires_slurm
def test_slurm_environment_variables_do_not_affect_the_submission(psim, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "none")
    monkeypatch.setenv("SQUEUE_STATES", "COMPLETED")
    monkeypatch.setenv("SBATCH_TIMELIMIT", "1")
    monkeypatch.setenv("SBATCH_SIGNAL", "KILL@1")
    command_line = (
        f"submit {UNSEEDED_RUN_FLAGS} --shards 4 --throttle 2 --time 1:2:3 --sbatch=--hold -o job"
    )
    psim(command_line)
    job_ids = read_job_ids()
    try:
        assert "nothing is missing" in psim(command_line).stderr
        description = run_program("scontrol", "show", "job", job_ids[0])
        assert "TimeLimit=01:03:00" in description and "ArrayTaskThrottle=2" in description
    finally:
        run_program("scancel", *job_ids)


def test_submission_to_a_remote_cluster_splits_arrays_and_logs_warnings(psim, monkeypatch):
    """Multiple clusters require Slurm's database, so mocks print the output in Slurm's manuals."""
    scripts = {
        "sbatch": "[[ $* == *--test-only* ]] && exit; "
        'echo "$@" >>../calls; echo low on credit >&2; echo "$(wc -l <../calls);b"',
        "squeue": r'[[ $* == *--all*--clusters=b* ]] && printf "CLUSTER: b\n1 0\n1 1\n2 0\n3 N/A"',
        "scontrol": "echo MaxArraySize = 2",
        "sinfo": "echo 64000",
    }
    install_mock_programs(monkeypatch, scripts)
    command_line = f"submit {UNSEEDED_RUN_FLAGS} --shards 3 --sbatch=--clusters=b -o job"
    assert "low on credit" in psim(command_line).stderr
    assert "nothing is missing" in psim(command_line).stderr
    first_array, second_array, merge = Path("calls").read_text().splitlines()
    assert "--array=0-1" in first_array
    assert "--array=0 " in second_array and second_array.endswith("job.sh 2")
    assert "--dependency=afterany:1:2" in merge
    assert "--mem=" in first_array and "--mem=" in merge


def test_merge_that_is_rejected_after_the_array_can_be_resubmitted(psim, monkeypatch):
    """A limit on queued jobs requires Slurm's database, so a mock emulates a limit of one job."""
    scripts = {
        "sbatch": "[[ $* == *--test-only* ]] && exit; mkdir ../queued && echo 7",
        "squeue": "echo 7 0; echo 7 1",
        "sinfo": "",
        "scontrol": "",
    }
    install_mock_programs(monkeypatch, scripts)
    stderr = psim(GPU_SUBMIT_COMMAND, code=1).stderr
    assert "repeat this command to submit only the merge" in stderr
    Path("queued").rmdir()
    stderr = psim(GPU_SUBMIT_COMMAND).stderr
    assert "submitted merge" in stderr and "submitted array" not in stderr


@requires_slurm
@pytest.mark.parametrize("separator", ["?", ","])
def test_merge_depends_on_the_array_with_any_user_dependency(psim, separator):
    partition = run_program("sinfo", "-h", "-o", "%R").split()[0]
    held_ids = [
        run_program("sbatch", "--parsable", "--hold", "--wrap", "true").strip() for _ in range(2)
    ]
    user_dependency = separator.join(f"afterok:{job_id}" for job_id in held_ids)
    psim(
        f"submit {UNSEEDED_RUN_FLAGS} --shards 2 -o job",
        f"--sbatch=--dependency={user_dependency}",
        f"--sbatch=-p {partition}",
    )
    array_id, merge_id = read_job_ids()
    try:
        assert separator in get_queue_field(array_id, "%E")
        merge_dependency = get_queue_field(merge_id, "%E")
        assert f"afterany:{array_id}" in merge_dependency and "?" not in merge_dependency
    finally:
        run_program("scancel", merge_id, array_id, *held_ids)
