"""The resources that psim submit requests for the shard jobs and for the merge job.

These tests require the cluster of scripts/local-slurm, with its GPUs and its partition gpu-only.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_run, wait_until
from slurm_helpers import (
    GPU_SUBMIT_COMMAND,
    METACHARACTER_DIRECTORY,
    RUN_FLAGS,
    SUBMIT_COMMAND,
    apply_user_options,
    read_job_ids,
    requires_slurm,
    run_program,
)

from perceptron_sim import load

ONE_GPU = {"TresPerNode": "gres:gpu:1"}
GPU_FIELDS = (
    *("TresPerJob", "TresPerNode", "TresPerSocket", "TresPerTask", "TresBind", "TresFreq"),
    *("CpusPerTres", "MemPerTres", "NtasksPerTRES", "GresEnforceBind"),
)


def list_queued_jobs():
    """Return the ids of the queued jobs that were submitted from under the current directory."""
    rows = (row.split(" ", 1) for row in run_program("squeue", "-h", "-o", "%F %Z").splitlines())
    return {job_id for job_id, directory in rows if Path(directory).is_relative_to(Path.cwd())}


@pytest.fixture(autouse=True)
def job_cleanup(temporary_working_directory):
    """Cancel the jobs that a test leaves in the queue."""
    yield
    has_submitted = os.environ.get("PSIM_TEST_SLURM") and any(Path().glob("*/jobs.txt"))
    if has_submitted and (job_ids := list_queued_jobs()):
        run_program("scancel", *job_ids)


def describe_jobs():
    """Return scontrol's fields for each job in job/jobs.txt."""
    descriptions = [run_program("scontrol", "show", "job", job_id) for job_id in read_job_ids()]
    return [dict(re.findall(r"(\S+?)=(\S*)", description)) for description in descriptions]


def get_gpu_fields(job):
    return {name: job[name] for name in GPU_FIELDS if name in job}


def submit_held_jobs(psim, monkeypatch, user_options, command_line=GPU_SUBMIT_COMMAND):
    """Submit held jobs, and return scontrol's fields for the array and for the merge."""
    psim(command_line, "--sbatch=--hold", *apply_user_options(monkeypatch, user_options))
    return describe_jobs()


MEMORY_PER_GPU = {"MemPerTres": "gres:gpu:8192"}
CPUS_PER_GPU = {"CpusPerTres": "gres:gpu:2"}
SHARD_GPU_FIELDS = {
    "": ONE_GPU,
    # Options that exclude psim's --mem or --cpus-per-task
    "--gres=gpu:1 --mem-per-gpu=8G": ONE_GPU | MEMORY_PER_GPU,
    "--gres=gpu:1 --cpus-per-gpu=4": ONE_GPU | {"CpusPerTres": "gres:gpu:4"},
    "--mem-per-gpu 8gb --cpus-per-gpu 2": ONE_GPU | MEMORY_PER_GPU | CPUS_PER_GPU,
    "--mem-per-g=8G --cpus-per-g=2": ONE_GPU | MEMORY_PER_GPU | CPUS_PER_GPU,
    "SBATCH_MEM_PER_GPU=8G SBATCH_CPUS_PER_GPU=2": ONE_GPU | MEMORY_PER_GPU | CPUS_PER_GPU,
    "SBATCH_MEM_PER_GPU=8G SBATCH_CPUS_PER_GPU=2 --mem=4G -c3": ONE_GPU,
    "SBATCH_MEM_PER_NODE=4G --mem-per-gpu=8G": ONE_GPU | MEMORY_PER_GPU,
    # Options that configure a GPU without requesting one
    "--gpu-bind=closest": ONE_GPU | {"TresBind": "gpu:closest"},
    "--gpu-freq=high": ONE_GPU | {"TresFreq": "gpu:high"},
    "SBATCH_GPU_BIND=closest SBATCH_GPU_FREQ=high": ONE_GPU
    | {"TresBind": "gpu:closest", "TresFreq": "gpu:high"},
    "--gres-flags=enforce-binding": ONE_GPU | {"GresEnforceBind": "Yes"},
    "--ntasks-per-gpu=1": ONE_GPU | {"NtasksPerTRES": "1"},
    "--gres=gpu:0": ONE_GPU,
    "--gres=none": ONE_GPU,
    "--gpus=0": ONE_GPU,
    "SBATCH_GRES=": ONE_GPU,
    # Options that request a GPU
    "--gres=shard:1": {"TresPerNode": "gres:shard:1"},
    "--gres gpu:dummy:2": {"TresPerNode": "gres:gpu:dummy:2"},
    "--gres=gres:gpu": {"TresPerNode": "gres:gpu"},
    "-G 1": {"TresPerJob": "gres:gpu:1"},
    "-HG1": {"TresPerJob": "gres:gpu:1"},
    "--gpus=dummy:1": {"TresPerJob": "gres:gpu:dummy:1"},
    "--gpus-per-n=2": {"TresPerNode": "gres:gpu:2"},
    "--gpus-per-task=1": {"TresPerTask": "gres:gpu:1"},
    "--gpus-per-socket=1 --sockets-per-node=1": {"TresPerSocket": "gres:gpu:1"},
    "--ntasks-per-gpu=1 -n1": {"NtasksPerTRES": "1"},
    "SBATCH_GRES=gpu:2": {"TresPerNode": "gres:gpu:2"},
    "SBATCH_GPUS=1": {"TresPerJob": "gres:gpu:1"},
    "SBATCH_GPUS_PER_NODE=2": {"TresPerNode": "gres:gpu:2"},
    "SBATCH_GPUS_PER_TASK=1": {"TresPerTask": "gres:gpu:1"},
    "SBATCH_GPUS_PER_SOCKET=1 --sockets-per-node=1": {"TresPerSocket": "gres:gpu:1"},
    "SBATCH_GPUS=1 --gres=gpu:2": {"TresPerNode": "gres:gpu:2"},
    "SBATCH_MEM_PER_GPU=8G --gres=shard:1": {"TresPerNode": "gres:shard:1"},
}


@requires_slurm
@pytest.mark.parametrize("user_options", SHARD_GPU_FIELDS)
def test_shards_get_a_gpu_and_the_merge_gets_none(psim, monkeypatch, user_options):
    array, merge = submit_held_jobs(psim, monkeypatch, user_options)
    assert get_gpu_fields(array) == SHARD_GPU_FIELDS[user_options]
    assert get_gpu_fields(merge) == {}


@requires_slurm
@pytest.mark.parametrize(
    ("user_options", "expected"),
    [
        ("--gres=tmpdisk:5", "gres:tmpdisk:5,gres:gpu:1"),
        ("SBATCH_GRES=tmpdisk:5", "gres:tmpdisk:5,gres:gpu:1"),
        ("--gres=gpu:2 --gres=tmpdisk:5", "gres:tmpdisk:5,gres:gpu:1"),
        ("--gres=gpu:2,tmpdisk:5", "gres:gpu:2,gres:tmpdisk:5"),
        ("SBATCH_GRES=tmpdisk:5,shard:2", "gres:tmpdisk:5,gres:shard:2"),
    ],
)
def test_other_generic_resources_apply_to_both_jobs(psim, monkeypatch, user_options, expected):
    array, merge = submit_held_jobs(psim, monkeypatch, user_options)
    assert get_gpu_fields(array) == {"TresPerNode": expected}
    assert get_gpu_fields(merge) == {"TresPerNode": "gres:tmpdisk:5"}


@requires_slurm
@pytest.mark.parametrize(
    ("psim_options", "user_options", "expected_array", "expected_merge"),
    [
        ("", "--mem=4G -c 2", "CPUs/Task=2 MinMemoryNode=4G", "CPUs/Task=2 MinMemoryNode=4G"),
        ("", "--mem-per-c=1GB", "CPUs/Task=4 MinMemoryCPU=1G", "CPUs/Task=1 MinMemoryCPU=1G"),
        ("", "SBATCH_MEM_PER_CPU=1g", "MinMemoryCPU=1G", "MinMemoryCPU=1G"),
        ("", "--mem-per-cpu=500", "MinMemoryCPU=500M", "MinMemoryNode=600M"),
        ("", "--mem-per-gpu=8G --cpus-per-gpu=2", "", "CPUs/Task=1 MinMemoryNode=600M"),
        ("", "--exclusive", "OverSubscribe=NO", "OverSubscribe=OK"),
        ("", "SBATCH_EXCLUSIVE=", "OverSubscribe=NO", "OverSubscribe=OK"),
        ("", "SBATCH_EXCLUSIVE=user", "OverSubscribe=USER", "OverSubscribe=USER"),
        ("--device cpu", "--exclusive", "OverSubscribe=NO", "OverSubscribe=NO"),
        ("--cpus 3", "SBATCH_CPUS_PER_GPU=2", "CPUs/Task=3", "CPUs/Task=1"),
        ("--merge-sbatch=--mem-per-cpu=1G", "--mem=4G", "MinMemoryNode=4G", "MinMemoryCPU=1G"),
        (
            "--time 2h --merge-sbatch=-t5 --merge-sbatch=--constraint=",
            "-C fast",
            "TimeLimit=02:00:00 Features=fast",
            "TimeLimit=00:05:00 Features=",
        ),
        (
            "--merge-sbatch=-G1 --merge-sbatch=--cpus-per-gpu=2 --merge-sbatch=--mem-per-gpu=1G",
            "",
            "CPUs/Task=4",
            "TresPerJob=gres:gpu:1 CpusPerTres=gres:gpu:2 MemPerTres=gres:gpu:1024",
        ),
    ],
)
def test_options_override_defaults_and_environment_variables(
    psim, monkeypatch, psim_options, user_options, expected_array, expected_merge
):
    jobs = submit_held_jobs(psim, monkeypatch, user_options, f"{GPU_SUBMIT_COMMAND} {psim_options}")
    for job, expected_fields in zip(jobs, (expected_array, expected_merge), strict=True):
        expected = dict(field.split("=") for field in expected_fields.split())
        assert {name: job.get(name) for name in expected} == expected


@requires_slurm
def test_per_gpu_variables_do_not_affect_a_cpu_run(psim, monkeypatch):
    variables = "SBATCH_MEM_PER_GPU=1M SBATCH_CPUS_PER_GPU=2"
    for job in submit_held_jobs(psim, monkeypatch, variables, f"{SUBMIT_COMMAND} -o job"):
        assert get_gpu_fields(job) == {} and job["MinMemoryNode"].endswith("M")


@pytest.fixture
def emulated_gpu_in_jobs(monkeypatch):
    """In each job that is allocated a GPU, install tests/emulated_gpu and log the CPU limit."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import os\n"
        "if os.environ.get('SLURM_JOB_GPUS') or os.environ.get('CUDA_VISIBLE_DEVICES'):\n"
        "    import emulated_gpu, pytest\n"
        "    emulated_gpu.install_driver(pytest.MonkeyPatch())\n"
        "    print('GPU allocated; CPU limit', os.environ['SLURM_CPUS_PER_TASK'])\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{Path('site').absolute()}:{ROOT}:{ROOT / 'tests'}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@requires_slurm
@pytest.mark.usefixtures("emulated_gpu_in_jobs")
@pytest.mark.parametrize(
    ("user_options", "merge_option", "merge_has_gpu"),
    [
        ("-p gpu-only --cpus-per-gpu=2 --mem-per-gpu=4G", "--partition=local", False),
        ("SBATCH_PARTITION=gpu-only SBATCH_GRES=shard:1 -c2", "--gres=gpu:1", True),
    ],
)
def test_job_completes_on_a_gpu_only_partition_with_merge_sbatch(
    psim, monkeypatch, user_options, merge_option, merge_has_gpu
):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "7")  # as when submitting from within another job
    arguments = [
        *apply_user_options(monkeypatch, user_options),
        "--device=gpu",
        "-o",
        METACHARACTER_DIRECTORY,
    ]
    for _ in range(2):
        stderr = psim(SUBMIT_COMMAND, *arguments, code=2).stderr
        assert "--merge-sbatch=--partition=" in stderr and "--merge-sbatch=--gres=gpu:1" in stderr
        assert "partition gpu-only accepts only GPU jobs" in stderr
        assert not list_queued_jobs()

    psim(SUBMIT_COMMAND, *arguments, f"--merge-sbatch={merge_option}")
    wait_until(lambda: not list_queued_jobs(), timeout=300, poll_interval=0.5)
    log_paths = sorted(Path(METACHARACTER_DIRECTORY, "logs").iterdir())
    merge_log, *shard_logs = (path.read_text() for path in log_paths)
    assert ["GPU allocated; CPU limit 2" in log for log in shard_logs] == [True, True]
    assert ("GPU allocated" in merge_log) == merge_has_gpu
    psim(f"run {RUN_FLAGS} -o local.h5")
    assert_same_run(load(f"{METACHARACTER_DIRECTORY}/result.h5"), load("local.h5"))
    assert "done already" in psim(SUBMIT_COMMAND, *arguments).stderr


@requires_slurm
def test_retry_adds_a_merge_to_a_queued_array(psim):
    command_line = f"{GPU_SUBMIT_COMMAND} --sbatch=--partition=gpu-only --sbatch=--hold"
    psim(command_line, "--merge-sbatch=-p local")
    array_id, merge_id = read_job_ids()
    run_program("scancel", merge_id)
    assert "--merge-sbatch" in psim(command_line, code=2).stderr
    assert list_queued_jobs() == {array_id}
    assert "submitted array" not in psim(command_line, "--merge-sbatch=-p local").stderr
    new_merge = describe_jobs()[-1]
    assert new_merge["Partition"] == "local" and f"afterany:{array_id}" in new_merge["Dependency"]


@requires_slurm
def test_option_that_both_jobs_reject_is_not_attributed_to_the_merge(psim):
    stderr = psim(GPU_SUBMIT_COMMAND, "--sbatch=--partition=absent", code=1).stderr
    assert "invalid partition" in stderr and "--merge-sbatch" not in stderr
    assert not list_queued_jobs()


@requires_slurm
def test_submission_succeeds_while_the_nodes_are_drained(psim):
    run_program("scontrol", "update", "NodeName=node1", "State=DRAIN", "Reason=test")
    try:
        assert "cannot schedule the merge" in psim(GPU_SUBMIT_COMMAND, "--sbatch=--hold").stderr
    finally:
        run_program("scontrol", "update", "NodeName=node1", "State=RESUME")
    assert list_queued_jobs() == set(read_job_ids())


@requires_slurm
def test_job_scripts_request_the_resources_and_quote_their_arguments(psim):
    comment = "$(touch injected) it's #1 \\"
    psim(
        f"{GPU_SUBMIT_COMMAND} --dry-run --sbatch=--mem-per-gpu=8G --sbatch=--hold",
        f"--sbatch=--comment={comment}",
        f"--merge-sbatch=--comment=merge {comment}",
    )
    with Path("job/jobs.txt").open("w") as jobs_file:
        for script in ("job.sh", "merge-job.sh"):
            stdout = subprocess.check_output(["sbatch", "--parsable", script], cwd="job", text=True)
            jobs_file.write(f"{stdout.strip()} {script}\n")
    array, merge = describe_jobs()
    assert get_gpu_fields(array) == ONE_GPU | MEMORY_PER_GPU and get_gpu_fields(merge) == {}
    for job, expected in ((array, comment), (merge, f"merge {comment}")):
        assert run_program("squeue", "-h", "-j", job["JobId"], "-o", "%k") == f"{expected}\n"
