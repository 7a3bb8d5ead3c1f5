"""Find, add and remove the options of sbatch that request or configure a GPU."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from .options import SbatchOption, SbatchOptions, create_option, get_value, remove_options

PER_GPU_OPTIONS = ("cpus-per-gpu", "mem-per-gpu")
_TASKS_PER_GPU_OPTIONS = ("ntasks-per-gpu", "ntasks-per-tres")
_SETTING_OPTIONS = ("gpu-bind", "gpu-freq", "gres-flags", "tres-bind")
_COUNT_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")  # [type:]count,...
_LIST_OPTIONS = ("gres", "tres-per-task")  # name[:type][:count],...
_GPU_RESOURCES = ("gpu", "shard", "mps")  # the last two are fractions of a GPU


class _GenericResource(NamedTuple):
    """One entry of a comma-separated list of Slurm's generic resources."""

    name: str
    quantity: int


def has_gpu_request(options: SbatchOptions) -> bool:
    """Return whether `options` request a GPU or a fraction of one."""
    return any(
        resource.name in _GPU_RESOURCES and resource.quantity
        for resource in _iter_resources(options)
    )


def count_gpus(options: SbatchOptions) -> int:
    """Return the number of entire GPUs that `options` request for a job with one task."""
    return sum(resource.quantity for resource in _iter_resources(options) if resource.name == "gpu")


def ensure_gpu_request(options: SbatchOptions) -> SbatchOptions:
    """Return `options`, with one GPU added unless they request one."""
    if has_gpu_request(options):
        return options
    options = remove_gpu_requests(options)  # any that remain are for 0 GPUs
    # sbatch uses only the last --gres, so the GPU must join the user's list.
    gres = get_value(options, "gres")
    entries = [entry for entry in gres.split(",") if entry not in ("", "none")]
    return (*remove_options(options, "gres"), create_option("gres", ",".join([*entries, "gpu:1"])))


def ensure_task_count(options: SbatchOptions) -> SbatchOptions:
    """Return `options`, with --ntasks=1 added if sbatch needs it to count resources per task."""
    names = {option.name for option in options}
    is_required = names & {"gpus-per-task", "tres-per-task"}
    is_implied = names & {"ntasks", "ntasks-per-node", "gpus"}
    return (*options, create_option("ntasks", 1)) if is_required and not is_implied else options


def remove_gpu_requests(options: SbatchOptions) -> SbatchOptions:
    """Return `options` without their GPU counts. A list such as --gres keeps its other entries."""
    remaining = []
    for option in remove_options(options, *_COUNT_OPTIONS):
        if option.name not in _LIST_OPTIONS:
            remaining.append(option)
        elif entries := _get_non_gpu_entries(option):
            remaining.append(create_option(option.name, ",".join(entries)))
    return tuple(remaining)


def remove_gpu_options(options: SbatchOptions) -> SbatchOptions:
    """Return `options` without those that request a GPU or have no meaning without one."""
    # On a GPU node, --exclusive allocates every GPU. Its values "user" and "mcs" do not.
    if has_gpu_request(options) and get_value(options, "exclusive") in ("", "exclusive"):
        options = remove_options(options, "exclusive")
    return remove_options(
        remove_gpu_requests(options), *PER_GPU_OPTIONS, *_TASKS_PER_GPU_OPTIONS, *_SETTING_OPTIONS
    )


def _get_non_gpu_entries(option: SbatchOption) -> list[str]:
    """Return the entries of a resource list, such as --gres, that do not request a GPU."""
    entries = filter(None, option.value.split(","))
    return [entry for entry in entries if _parse_resource(entry).name not in _GPU_RESOURCES]


def _iter_resources(options: SbatchOptions) -> Iterator[_GenericResource]:
    """Yield the generic resources that `options` request."""
    for option in options:
        entries = filter(None, option.value.split(","))
        if option.name in _LIST_OPTIONS:
            yield from map(_parse_resource, entries)
        elif option.name in _COUNT_OPTIONS:
            yield from (_parse_resource(f"gpu:{entry}") for entry in entries)
        elif option.name in _TASKS_PER_GPU_OPTIONS and option.value.isdecimal():
            # With --ntasks, Slurm derives the GPU count. Without it, this requests no GPU.
            task_count = get_value(options, "ntasks")
            if task_count.isdecimal() and int(option.value):
                yield _GenericResource("gpu", math.ceil(int(task_count) / int(option.value)))


def _parse_resource(entry: str) -> _GenericResource:
    """Parse `gpu`, `gpu:a100:2`, `gres:gpu:2` or `gres/gpu=2`. The default quantity is 1."""
    name, *fields = re.split("[:=]", re.sub("^gres[:/]", "", entry))
    return _GenericResource(name, int(fields[-1]) if fields and fields[-1].isdecimal() else 1)
