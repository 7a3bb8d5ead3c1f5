"""Constants and functions that the tests of psim submit share."""

import os
import subprocess
from pathlib import Path

import pytest
from helpers import full

UNSEEDED_RUN_FLAGS = "--scenario output-noise --inputs gaussian --n 20 --alphas 1,2 --students 6"
RUN_FLAGS = f"{UNSEEDED_RUN_FLAGS} --seed 1 --no-theory"
SUBMIT_COMMAND = f"submit {RUN_FLAGS} --shards 2"
GPU_SUBMIT_COMMAND = f"{SUBMIT_COMMAND} --device gpu -o job"
# A directory name that contains shell metacharacters and one of Slurm's filename patterns.
METACHARACTER_DIRECTORY = "my $(touch injected) 'runs' %j; x"


def requires_slurm(test):
    """Mark `test` as `full`, and skip it unless PSIM_TEST_SLURM is set."""
    skip_without_slurm = pytest.mark.skipif(
        not os.environ.get("PSIM_TEST_SLURM"),
        reason="requires Slurm: start it with scripts/local-slurm, and set PSIM_TEST_SLURM=1",
    )
    return full(skip_without_slurm(test))


def run_program(*arguments):
    """Run a program and return its stdout. A nonzero exit code raises CalledProcessError."""
    return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout


def read_job_ids(job_directory="job"):
    """Return the ids in the jobs.txt of `job_directory`, in order of submission."""
    lines = Path(job_directory, "jobs.txt").read_text().splitlines()
    return [line.split()[0] for line in lines]


def apply_user_options(monkeypatch, user_options):
    """Export each SBATCH_*=VALUE word of `user_options`, and return the others as --sbatch=WORD."""
    arguments = []
    for word in user_options.split():
        if word.startswith("SBATCH_"):
            monkeypatch.setenv(*word.split("=", 1))
        else:
            arguments.append(f"--sbatch={word}")
    return arguments


def install_mock_programs(monkeypatch, scripts):
    """Put an executable on the PATH for each name in `scripts`, whose values are bash code."""
    directory = Path("bin").absolute()
    directory.mkdir()
    for name, script in scripts.items():
        (directory / name).write_text(f"#!/bin/bash\n{script}\n")
        (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
