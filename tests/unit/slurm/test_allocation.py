"""The sbatch options that psim submit --dry-run writes or rejects. No Slurm is required."""

import re
import shlex
from pathlib import Path

import pytest
from slurm_helpers import GPU_SUBMIT_COMMAND, UNSEEDED_RUN_FLAGS, apply_user_options


def read_directives(script_name):
    """Return the argument of each #SBATCH line in job/`script_name`."""
    lines = Path("job", script_name).read_text().splitlines()
    return [shlex.split(line)[1] for line in lines if line.startswith("#SBATCH")]


@pytest.mark.parametrize(
    ("sbatch_values", "expected_directives"),
    [
        (["-p local"], ["-plocal"]),
        (["-p", "local", "--qos long -H"], ["-plocal", "--qos=long", "-H"]),
        (["--mem=4G --comment 'a b'"], ["--mem=4G", "'--comment=a b'"]),
    ],
)
def test_sbatch_values_are_split_into_one_directive_per_option(
    psim, sbatch_values, expected_directives
):
    command_line = f"submit {UNSEEDED_RUN_FLAGS} --shards 2 -o job"
    psim(f"{command_line} --dry-run", *(f"--sbatch={value}" for value in sbatch_values))
    lines = Path("job/job.sh").read_text().splitlines()
    for directive in expected_directives:
        assert f"#SBATCH {directive}" in lines
    assert "--sbatch" in psim(f"{command_line} --sbatch=local", code=2).stderr


@pytest.mark.parametrize(
    ("user_options", "expected_shard", "expected_merge"),
    [
        ("", "--cpus-per-task=4 --gres=gpu:1", "--cpus-per-task=1"),
        ("--gpus=h100:1", "--cpus-per-task=4 --gpus=h100:1", "--cpus-per-task=1"),
        ("--gres=mps:50", "--cpus-per-task=4 --gres=mps:50", "--cpus-per-task=1"),
        (
            "--gres=gpumem:8G",
            "--cpus-per-task=4 --gres=gpumem:8G,gpu:1",
            "--cpus-per-task=1 --gres=gpumem:8G",
        ),
        (
            "--tres-bind=gres/gpu:closest",
            "--cpus-per-task=4 --tres-bind=gres/gpu:closest --gres=gpu:1",
            "--cpus-per-task=1",
        ),
        (
            "--tres-per-task=cpu=2,gres/gpu=1",
            "--tres-per-task=cpu=2,gres/gpu=1 --ntasks=1",
            "--tres-per-task=cpu=2 --ntasks=1",
        ),
        (
            "SBATCH_TRES_PER_TASK=gres/shard:1",
            "--cpus-per-task=4 --tres-per-task=gres/shard:1 --ntasks=1",
            "--cpus-per-task=1",
        ),
    ],
)
def test_dry_run_writes_cpu_and_gpu_directives(
    psim, monkeypatch, user_options, expected_shard, expected_merge
):
    """The cases include resources and options that the cluster of scripts/local-slurm lacks."""
    psim(f"{GPU_SUBMIT_COMMAND} --dry-run", *apply_user_options(monkeypatch, user_options))
    for script, expected in (("job.sh", expected_shard), ("merge-job.sh", expected_merge)):
        directives = read_directives(script)
        actual = [word for word in directives if re.match("--(cpus|gpu|gres|tres|ntasks)", word)]
        assert actual == expected.split()
    assert "--device gpu" in Path("job/job.sh").read_text()


@pytest.mark.parametrize(
    ("user_options", "is_sufficient"),
    [
        ("--mem-per-gpu=1G", False),
        ("SBATCH_MEM_PER_GPU=1G", False),
        ("--mem-per-gpu=1G -G2", True),
        ("--mem-per-cpu=1G", True),
        ("--mem-per-cpu=1G -c1", False),
        ("--mem-per-cpu=1G --cpus-per-gpu=1", False),
        ("--mem-per-cpu=1G --cpus-per-gpu=1 --gres=gpu:2", True),
        ("SBATCH_MEM_PER_NODE=1G --mem-per-cpu=1G", True),
        ("--mem=0", True),
    ],
)
def test_memory_check_uses_the_requested_counts(psim, monkeypatch, user_options, is_sufficient):
    arguments = apply_user_options(monkeypatch, user_options)
    stderr = psim(
        f"{GPU_SUBMIT_COMMAND} --dry-run", *arguments, code=0 if is_sufficient else 2
    ).stderr
    assert ("of memory" not in stderr) == Path("job").exists() == is_sufficient


@pytest.mark.parametrize(
    "argument", ["local", "--comment=a\ntouch b", "--array=0-1", "-M b", "-d after:1?after:2"]
)
def test_invalid_merge_option_writes_nothing(psim, argument):
    stderr = psim(f"{GPU_SUBMIT_COMMAND} --dry-run", f"--merge-sbatch={argument}", code=2).stderr
    assert "--merge-sbatch" in stderr and not Path("job").exists()


def test_environment_variable_with_a_newline_writes_nothing(psim, monkeypatch):
    monkeypatch.setenv("SBATCH_GRES", "gpu:1\ntouch b")
    assert "SBATCH_GRES" in psim(f"{GPU_SUBMIT_COMMAND} --dry-run", code=2).stderr
    assert not Path("job").exists()
