"""Checks before submission of the software, disk space and memory that a Slurm job needs."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from .. import resources
from ..config.configuration import Configuration
from ..config.resolution import validate_shard_count
from ..errors import BadInput
from ..execution.plan import compute_shard_boundaries, create_plan
from ..execution.resource_requirements import ResourceRequirements, estimate_requirements
from ..execution.result_schema import ResultSchema
from ..jit import cuda_driver
from ..kernels import user_functions
from . import commands
from .allocation import BYTES_PER_MEGABYTE, Allocation, count_cpus, get_requested_bytes
from .options import MEMORY_OPTIONS, get_value

_GPU_DRIVER_BYTES = 1e9  # the host memory that NVIDIA's driver uses
_DATA_COPY_COUNT = 3  # an allowance for copies of the --data inputs while they are prepared
# Slurm kills a job that exceeds its memory, so the default --mem has a margin over the estimate:
# a factor, and a fixed amount for the process and for each of its CPUs.
_MEMORY_MARGIN_FACTOR = 1.1
_MEMORY_MARGIN_BYTES = 2e8
_UNCONFIGURED_NODE_MEGABYTES = 1  # Slurm's default node size, where it does not count memory
_MEMORY_HINT = "use more --shards, or --means-only"


def check_requirements(
    configuration: Configuration, shard_count: int, device: str, directory: Path, dry_run: bool
) -> None:
    """Raise BadInput for a problem that would otherwise fail every task or the merge job later.

    This checks `shard_count`, the GPU libraries, sbatch (unless `dry_run`), the disk space at
    `directory` and the user-defined functions.
    """
    validate_shard_count(configuration, shard_count)
    if device == "gpu":
        cuda_driver.check_gpu_dependencies()
    if not dry_run and not shutil.which("sbatch"):
        raise BadInput(
            "sbatch is not on the PATH. With another scheduler or GNU parallel, run "
            "psim run --seed S --shard I/K for each I, then psim merge"
        )
    _check_disk_space(configuration, directory.absolute())
    for models in configuration.model_groups:
        if models[0].step.user_definitions:
            user_functions.compile_user_functions(models[0])
            user_functions.verify_user_functions(models, configuration.alphas[-1])


def _check_disk_space(configuration: Configuration, directory: Path) -> None:
    """Raise BadInput unless `directory` has space for the missing shards and the merged result."""
    point_count, student_count = len(configuration.models), configuration.student_count
    result_bytes = ResultSchema(configuration).estimate_result_bytes(point_count, student_count)
    written_files = (*directory.glob("shards/*.h5"), *directory.glob("result.h5"))
    existing_directory = next(path for path in (directory, *directory.parents) if path.is_dir())
    resources.check_disk_space(
        2 * result_bytes - sum(path.stat().st_size for path in written_files),
        existing_directory,
        "the result, with its shards,",
        "use --means-only, or fewer --students or --points",
    )


def get_shard_megabytes(
    configuration: Configuration, shard_count: int, allocation: Allocation
) -> int | None:
    """Return the default --mem of a shard, or None if Slurm does not count memory.

    Raises:
        BadInput: The user's memory option, or else the largest node, is too small for a shard.
    """
    options = allocation.user_options
    cpu_count = count_cpus(options, allocation.cpu_count)
    required_bytes = _estimate_shard_bytes(configuration, shard_count, allocation.device, cpu_count)
    requirement = f"a shard needs {resources.format_bytes(required_bytes)} of memory"
    if (requested_bytes := get_requested_bytes(options, cpu_count)) < required_bytes:
        raise BadInput(
            f"{requirement}, but the sbatch options request "
            f"{resources.format_bytes(requested_bytes)}; request more, or {_MEMORY_HINT}"
        )
    partition = get_value(options, "partition")
    node_megabytes = commands.get_max_node_megabytes(allocation.cluster, partition)
    if node_megabytes is not None and node_megabytes <= _UNCONFIGURED_NODE_MEGABYTES:
        return None
    margin_bytes = _MEMORY_MARGIN_BYTES * (1 + cpu_count)
    default_bytes = _MEMORY_MARGIN_FACTOR * required_bytes + margin_bytes
    default_megabytes = math.ceil(default_bytes / BYTES_PER_MEGABYTE)
    if node_megabytes is None:
        return default_megabytes
    node_bytes = node_megabytes * BYTES_PER_MEGABYTE
    has_memory_option = any(option.name in MEMORY_OPTIONS for option in options)
    if not has_memory_option and required_bytes > node_bytes:
        node_size = resources.format_bytes(node_bytes)
        raise BadInput(f"{requirement}, and the largest node has {node_size}; {_MEMORY_HINT}")
    return min(default_megabytes, node_megabytes)


def _estimate_shard_bytes(
    configuration: Configuration, shard_count: int, device: str, cpu_count: int
) -> float:
    """Estimate the peak host memory of any shard.

    It combines the result of the shard that has the most runs with the largest working memory of
    any point.
    """

    def estimate(subset: Configuration) -> ResourceRequirements:
        return estimate_requirements(subset, create_plan(subset, device), cpu_count)

    run_counts = np.diff(compute_shard_boundaries(configuration, shard_count))
    largest_shard = replace(configuration, shard=(int(run_counts.argmax()), shard_count))
    requirements = ResourceRequirements(
        estimate(largest_shard).result_bytes, estimate(configuration).working_bytes
    )
    data = configuration.models[0].data
    data_bytes = _DATA_COPY_COUNT * (data.train.x.nbytes + data.test.x.nbytes) if data else 0
    driver_bytes = _GPU_DRIVER_BYTES if device == "gpu" else 0
    return requirements.peak_memory_bytes + data_bytes + driver_bytes
