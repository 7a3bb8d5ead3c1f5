"""Detection of available memory, disk space and CPUs, and rejection of oversized runs."""

import os
import resource
from pathlib import Path

import pytest
from helpers import simulate, start_command, wait_for_exit

from perceptron_sim import resources

SMALL_RUN = "output-noise --inputs gaussian --n 20 --alphas 1,2 --students 6"


def test_run_exceeding_memory_stage_or_disk_limit_is_rejected(psim, monkeypatch):
    def limit_address_space():
        resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)

    process = start_command("output-noise --students 2e6", preexec_fn=limit_address_space)
    assert "of memory" in wait_for_exit(process, code=2)
    schedule = ",".join(f"{alpha}:0.1" for alpha in range(2000))
    command_line = f"output-noise --lam-schedule {schedule} --sweep rate=1:2:1e4"
    assert "stages" in psim(command_line, code=2).stderr
    # 250 kB suffice for the result, but not for the result and a checkpoint.
    for free_bytes in (1000, 250_000):
        usage = resources.shutil.disk_usage(".")._replace(free=free_bytes)
        monkeypatch.setattr(resources.shutil, "disk_usage", lambda _, usage=usage: usage)
        assert "disk space" in psim("output-noise", code=2).stderr


def test_submit_rejects_insufficient_memory_and_oversized_result(psim):
    command_line = "submit --scenario output-noise --students 1e6 --shards 2 --dry-run -o job"
    assert "of memory" in psim(command_line, "--sbatch=--mem=500M", code=2).stderr
    oversized_flags = "--students 1e8 --points 1e4 --shards 1e4"
    assert "the result" in psim(f"{command_line} {oversized_flags}", code=2).stderr
    assert not Path("job").exists()


@pytest.mark.parametrize(
    "cgroup_files",
    [
        {"job/memory.max": 9e8, "job/memory.current": 8e8, "job/step/cpu.max": "50000 100000"}
        | {"job/step/memory.max": "max", "job/memory.stat": "inactive_file 100000000"},
        {"memory/job/memory.limit_in_bytes": 9e8, "memory/job/memory.usage_in_bytes": 7e8}
        | {"cpu,cpuacct/job/cpu.cfs_quota_us": 1e5, "cpu,cpuacct/job/cpu.cfs_period_us": 1e5},
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_cgroup_limits_bound_available_memory_and_cpu_count(psim, monkeypatch, cgroup_files):
    Path("cgroup").write_text("0::/job/step\n3:memory:/job\n2:cpu,cpuacct:/job\n")
    for name, value in cgroup_files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{value if isinstance(value, str) else int(value)}\n")
    monkeypatch.setattr(resources, "_PROC_CGROUP_PATH", Path("cgroup"))
    monkeypatch.setattr(resources, "_CGROUP_ROOT", Path())
    assert (resources.get_available_memory(), resources.get_available_cpu_count()) == (2e8, 1)
    assert "200 MB is free" in psim(SMALL_RUN, code=2).stderr


@pytest.mark.parametrize(
    "variable_name",
    ["SLURM_CPUS_PER_TASK", "OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "NSLOTS", "NCPUS"],
)
def test_environment_variable_limits_thread_count(monkeypatch, variable_name):
    # If this run imports numba, it does so before the environment changes.
    simulate(inputs="gaussian", alphas=[0.1])
    monkeypatch.setenv(variable_name, "1")
    assert simulate(inputs="gaussian", alphas=[0.1]).attrs["threads"] == 1
    monkeypatch.setenv(variable_name, "4000")
    assert resources.get_available_cpu_count() <= os.cpu_count()
