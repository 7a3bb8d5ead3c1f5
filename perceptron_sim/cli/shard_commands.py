"""The commands for runs that are split into shards: merge, submit and status."""

import logging
from pathlib import Path

import click

from .. import limits, parsing
from ..config.options import get_option
from ..errors import BadInput
from .flags import (
    EXPANDED_PATH,
    SectionedCommand,
    build_click_options,
    json_option,
    parse_command_options,
    raise_on_failures,
)

log = logging.getLogger(__name__)

_parse_shard_count = parsing.make_integer_parser(1, limits.MAX_SHARDS)
_parse_cpu_count = parsing.make_integer_parser(1, limits.MAX_THREADS)


@click.command()
@click.argument("sources", metavar="FILE_OR_DIR...", nargs=-1, required=True, type=EXPANDED_PATH)
@click.option(
    "-o", "--output", required=True, type=EXPANDED_PATH, metavar="FILE", help="The file to write."
)
@click.option("--force", is_flag=True, help="Overwrite an existing output file.")
def merge(sources: tuple[Path, ...], output: Path, force: bool) -> None:
    """Merge several results into one file.

    The shards of a run are concatenated, runs with different seeds are pooled, and runs that differ
    in one option are stacked into a sweep.
    """
    from ..results.merge import merge_results

    path, merged = merge_results(sources, output, force)
    log.info("merged into %s", path)
    raise_on_failures(merged.format_failures())


@click.command(
    cls=SectionedCommand,
    params=build_click_options(["output", "force", "shard"]),
    main_options=(
        "scenario",
        "config",
        "shards",
        "job_directory",
        "time",
        "cpus",
        "throttle",
        "sbatch",
        "merge_sbatch",
        "dry_run",
    ),
)
@click.option("--shards", required=True, metavar="K", help="The number of array tasks.")
@click.option(
    "-o",
    "--output",
    "job_directory",
    required=True,
    type=EXPANDED_PATH,
    metavar="DIR",
    help="The job's directory; the merged result is DIR/result.h5.",
)
@click.option(
    "--time",
    metavar="TIME",
    help="Slurm's time limit. A shard that reaches it resumes from its checkpoint.",
)
@click.option("--cpus", metavar="COUNT", help="CPUs for each shard.  [default: 1, or 4 with a GPU]")
@click.option("--throttle", metavar="COUNT", help="Run at most this many shards at once.")
@click.option(
    "--sbatch",
    multiple=True,
    metavar="ARG",
    help="Passed to sbatch, as in --sbatch=--partition=short. Repeatable.",
)
@click.option(
    "--merge-sbatch",
    multiple=True,
    metavar="ARG",
    help="Passed to sbatch for the merge job only, overriding --sbatch. Repeatable.",
)
@click.option("--dry-run", is_flag=True, help="Write the job scripts, but submit nothing.")
def submit(
    shards: str,
    job_directory: Path,
    time: str | None,
    cpus: str | None,
    throttle: str | None,
    sbatch: tuple[str, ...],
    merge_sbatch: tuple[str, ...],
    dry_run: bool,
    **raw_options: object,
) -> None:
    """Run as a Slurm job array, then merge the shards.

    Repeating the command submits only the shards that are missing.
    """
    from ..config.resolution import resolve_configuration
    from ..slurm import commands, requirements
    from ..slurm.allocation import create_allocation
    from ..slurm.job_directory import prepare_job_directory
    from ..slurm.submission import submit_missing_jobs
    from .formatting.configuration import format_configuration

    # K%T sets the throttle too, as in Slurm's --array.
    shards, _, inline_throttle = shards.partition("%")
    throttle = throttle or inline_throttle or None
    shard_count = parsing.parse_value(_parse_shard_count, shards, "--shards")
    options = parse_command_options(raw_options)
    allocation = create_allocation(
        time_limit_seconds=parsing.parse_value(
            lambda text: commands.parse_time_limit(str(text)), time, "--time"
        ),
        cpu_count=parsing.parse_value(_parse_cpu_count, cpus or None, "--cpus"),
        throttle=parsing.parse_value(_parse_shard_count, throttle, "--throttle"),
        device=get_option(options, "device"),
        sbatch_arguments=sbatch,
        merge_arguments=merge_sbatch,
    )
    if "shard" in options:
        raise BadInput("the config sets shard, but psim submit assigns the shards; remove it")
    configuration = resolve_configuration(options)
    requirements.check_requirements(
        configuration, shard_count, allocation.device, job_directory, dry_run
    )
    megabytes = requirements.get_shard_megabytes(configuration, shard_count, allocation)
    allocation = allocation._replace(memory_megabytes=megabytes)
    configuration = prepare_job_directory(
        configuration, options, job_directory, shard_count, allocation
    )
    log.info("%s", format_configuration(configuration))
    if dry_run:
        log.info("wrote %s; nothing was submitted", job_directory / "job.sh")
    else:
        submit_missing_jobs(configuration, job_directory, shard_count, allocation)


@click.command()
@click.argument("directory", metavar="DIR", type=EXPANDED_PATH)
@json_option
def status(directory: Path, as_json: bool) -> None:
    """List the finished, running and missing shards in DIR."""
    from ..slurm.status import get_shard_status
    from .formatting.reports import format_shard_status
    from .formatting.text import format_json

    shard_status = get_shard_status(directory)
    click.echo(format_json(shard_status) if as_json else format_shard_status(shard_status))


COMMANDS = [merge, submit, status]
