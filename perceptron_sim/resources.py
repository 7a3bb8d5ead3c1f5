"""The CPUs, memory and disk space that are available to this process."""

import math
import os
import resource
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from .errors import BadInput

MEMORY_OVERHEAD_BYTES = 3e8  # for Python, its libraries and the compiler
# The environment variables through which a scheduler or the user limits a job's CPU count.
_CPU_COUNT_VARIABLES = (
    "SLURM_CPUS_PER_TASK",  # Slurm
    "NSLOTS",  # Grid Engine
    "NCPUS",  # PBS
    "PBS_NUM_PPN",  # Torque
    "LSB_DJOB_NUMPROC",  # LSF
    "OMP_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
_PROC_CGROUP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_TYPICAL_CACHE_KIB = {1: 32, 2: 512}  # by cache level, for systems that do not report the size
_BYTE_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup (v1 or v2) and of all its ancestors.

    `controller` is "cpu" or "memory". It selects the hierarchy in v1; v2 has only one.
    """
    if not _PROC_CGROUP_PATH.exists():
        return
    for line in _PROC_CGROUP_PATH.read_text().splitlines():
        _, controllers, cgroup_path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            for cgroup in (Path(cgroup_path), *Path(cgroup_path).parents):
                yield _CGROUP_ROOT / controllers / cgroup.relative_to("/")


def _read_tokens(directory: Path, *file_names: str) -> list[str]:
    """Return the whitespace-separated tokens of those of the named files that are readable."""
    paths = (directory / name for name in file_names)
    return [
        token for path in paths if os.access(path, os.R_OK) for token in path.read_text().split()
    ]


def get_available_cpu_count() -> int:
    """Return the number of CPUs that this job may use, where os.cpu_count() counts the full node.

    That is the minimum of the CPU affinity, the scheduler's allocation and the cgroups' quotas.
    """
    if hasattr(os, "sched_getaffinity"):
        cpu_limits = [len(os.sched_getaffinity(0))]
    else:
        cpu_limits = [os.cpu_count() or 1]
    counts = (os.environ.get(name, "").partition(",")[0].strip() for name in _CPU_COUNT_VARIABLES)
    cpu_limits += [int(count) for count in counts if count.isdecimal() and int(count)]
    for directory in _iter_cgroup_directories("cpu"):
        # The tokens are the quota and the period. An unlimited quota is "max" or -1.
        tokens = _read_tokens(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(tokens) == 2 and tokens[0].isdecimal():
            cpu_limits.append(math.ceil(int(tokens[0]) / int(tokens[1])))
    return max(1, min(cpu_limits))


def get_available_memory() -> float:
    """Return the bytes that can be allocated within free memory, cgroup limits and `ulimit -v`."""
    import psutil

    available_bytes = [float(psutil.virtual_memory().available)]
    address_space_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space_limit != resource.RLIM_INFINITY:
        available_bytes.append(address_space_limit - psutil.Process().memory_info().vms)
    for directory in _iter_cgroup_directories("memory"):
        limit_tokens = _read_tokens(directory, "memory.max", "memory.limit_in_bytes")
        if limit_tokens and limit_tokens[0].isdecimal():
            available_bytes.append(int(limit_tokens[0]) - _read_cgroup_memory_usage(directory))
    return min(available_bytes)


def _read_cgroup_memory_usage(directory: Path) -> int:
    """Return the bytes that a cgroup uses, less its page cache, which the kernel can reclaim."""
    used_bytes = sum(map(int, _read_tokens(directory, "memory.current", "memory.usage_in_bytes")))
    tokens = _read_tokens(directory, "memory.stat")
    counters = dict(zip(tokens[::2], map(int, tokens[1::2]), strict=True))
    for name in ("active_file", "inactive_file"):
        used_bytes -= counters.get(f"total_{name}", counters.get(name, 0))
    return max(used_bytes, 0)


@cache
def get_cpu_cache_bytes(level: int) -> int:
    """Return the size of the CPU's level 1 or 2 data cache, or a typical size if it is unknown."""
    index = 2 * level - 2  # index 1 is the level 1 instruction cache
    try:
        text = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text()
        return 1024 * int(text.strip().removesuffix("K"))
    except (OSError, ValueError):
        return 1024 * _TYPICAL_CACHE_KIB[level]


def check_memory(required_bytes: float, subject: str, hint: str) -> None:
    """Raise BadInput, as "SUBJECT needs …; HINT", unless `required_bytes` of memory are free."""
    if required_bytes > (free_bytes := get_available_memory()):
        raise BadInput(
            f"{subject} needs {format_bytes(required_bytes)} of memory, "
            f"and {format_bytes(free_bytes)} is free; {hint}"
        )


def check_disk_space(required_bytes: float, directory: Path, subject: str, hint: str) -> None:
    """Raise BadInput, as "SUBJECT needs …, or HINT", unless `directory` has that much space."""
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise BadInput(
            f"{subject} needs {format_bytes(required_bytes)} of disk space, "
            f"and {directory} has {format_bytes(free_bytes)}; free some, or {hint}"
        )


def format_bytes(byte_count: float) -> str:
    """Return a size with three significant digits and a decimal unit, as in "1.5 GB"."""
    unit_index = min(int(math.log10(max(byte_count, 1)) / 3), len(_BYTE_UNITS) - 1)
    return f"{max(byte_count, 0) / 1000**unit_index:.3g} {_BYTE_UNITS[unit_index]}"
