"""The directory that psim submit creates for a job, and the batch scripts in it.

It contains job.toml (the frozen configuration), rules/ (copies of user-defined functions), job.sh,
merge-job.sh, jobs.txt (the submitted job ids), logs/, shards/ and finally result.h5.
"""

import itertools
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple, cast

import tomli_w

from ..config.config_file import apply_config_file
from ..config.configuration import Configuration
from ..config.options import ParsedOptions, get_option
from ..config.resolution import resolve_configuration
from ..errors import BadInput
from ..execution.destination import ensure_seed
from ..files import write_atomically
from ..jit.references import PACKAGE_NAME
from ..results.identity import RunIdentity
from ..user_code.function import ModelFunction
from .allocation import Allocation
from .options import SbatchOptions, create_option

SHARD_SCRIPT_NAME = "job.sh"
MERGE_SCRIPT_NAME = "merge-job.sh"
# Slurm replaces %A by the array's id, %a by the task's index and %j by the job's id.
SHARD_LOG_PATTERN = "shard-%A_%a"
MERGE_LOG_PATTERN = "merge-%j"

_MERGE_SCRIPT_TEMPLATE = """\
#!/bin/bash
# Written by psim submit. The merge has its own script so that job.sh's directives do not apply.
{directives}

cd {directory} || exit 1
exec bash {shard_script} merge
"""

_SHARD_SCRIPT_TEMPLATE = """\
#!/bin/bash
# Written by psim submit. Each array task runs one shard; the argument "merge" joins them.
{directives}

cd {directory} || exit 1
# A thread limit inherited from the login node would override this job's CPU count.
unset OMP_NUM_THREADS NUMBA_NUM_THREADS
# psim limits its threads to this variable, which Slurm does not set with --cpus-per-gpu.
export SLURM_CPUS_PER_TASK=${{SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}}
psim=({psim})

if [[ $1 == merge ]]; then
    exec "${{psim[@]}}" merge shards -o result.h5
fi

# An array's indices are limited, so each array receives its first shard's index as the argument.
shard=$((SLURM_ARRAY_TASK_ID + ${{1:-0}}))

# Slurm signals only this shell: USR1 before the time limit, TERM to cancel or pre-empt.
pid= warned= cancelled=
trap 'warned=1; kill -USR1 $pid 2>/dev/null' USR1
trap 'cancelled=1; kill -TERM $pid 2>/dev/null' TERM
"${{psim[@]}}" run --config job.toml --shard "$shard/{shard_count}" \\
    -o "shards/shard-$shard.h5"{run_options} &
pid=$!
# A signal ends `wait` early, so wait until psim has exited, and then read its exit code.
while kill -0 $pid 2>/dev/null; do wait $pid; done
wait $pid
code=$?

# 75: stopped with a checkpoint. 138: killed by USR1 while Python was still starting.
if [[ ! $cancelled && ($code == 75 || ($warned && $code == 138)) ]]; then
    scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID"
fi
exit $code
"""


class FrozenConfiguration(NamedTuple):
    """The contents of a job directory's job.toml."""

    options: ParsedOptions
    identity: RunIdentity  # of the merged result
    shard_count: int


def get_shard_path(directory: Path, shard_index: int) -> Path:
    return directory / "shards" / f"shard-{shard_index}.h5"


def read_frozen_configuration(directory: Path) -> FrozenConfiguration | None:
    """Read job.toml in `directory`, or return None if it does not exist.

    Raises:
        BadInput: The file lacks the first line that psim submit writes.
    """
    path = directory / "job.toml"
    try:
        text = path.read_text(encoding="utf-8")
    except (FileNotFoundError, NotADirectoryError):
        return None
    match = re.match(r"# Frozen by psim submit: (\d+) shards of model (\w+)\.", text)
    if not match:
        raise BadInput(f"{path} was not written by psim submit; choose another directory")
    shard_count, model_hash = match.groups()
    options = apply_config_file({"config": path})
    identity = RunIdentity(model_hash, options["students"], options["seed"], None)
    return FrozenConfiguration(options, identity, int(shard_count))


def prepare_job_directory(
    configuration: Configuration,
    options: ParsedOptions,
    directory: Path,
    shard_count: int,
    allocation: Allocation,
) -> Configuration:
    """Freeze `configuration` in `directory` unless it is already there, and write the scripts.

    Returns:
        `configuration` with a seed. If it had none, that is the frozen seed or a new random one.

    Raises:
        BadInput: `directory` is not writable, or holds another job or conflicting files.
    """
    try:
        if frozen := read_frozen_configuration(directory):
            if configuration.seed is None:
                configuration = configuration.with_seed(frozen.identity.seed)
            _check_same_job(configuration, shard_count, frozen, directory)
        else:
            for name in (SHARD_SCRIPT_NAME, MERGE_SCRIPT_NAME, "result.h5", "shards", "rules"):
                if (directory / name).exists():
                    raise BadInput(f"{directory / name} exists already; choose another -o")
            configuration = ensure_seed(configuration)
            _check_frozen_copy(configuration)
            directory.mkdir(parents=True, exist_ok=True)
            _freeze_configuration(configuration, directory, shard_count)
        for name in ("shards", "logs"):
            (directory / name).mkdir(exist_ok=True)
        scenario = configuration.scenario
        shard_script = _format_shard_script(scenario, options, directory, shard_count, allocation)
        _write_script(directory / SHARD_SCRIPT_NAME, shard_script)
        _write_script(directory / MERGE_SCRIPT_NAME, _format_merge_script(directory, allocation))
    except OSError as error:
        raise BadInput(f"cannot write to the directory {directory}: {error.strerror}") from error
    return configuration


def _check_same_job(
    configuration: Configuration, shard_count: int, frozen: FrozenConfiguration, directory: Path
) -> None:
    """Raise BadInput unless `configuration` and `shard_count` are those frozen in `directory`."""
    if configuration.identity._replace(shard=None) != frozen.identity:
        data_hash = configuration.serialized_options.get("data_hash")
        is_same_data = data_hash == frozen.options.get("data_hash")
        cause = "" if is_same_data else " (the data file has changed)"
        raise BadInput(f"{directory} holds another configuration{cause}; choose another -o")
    if shard_count != frozen.shard_count:
        raise BadInput(
            f"{directory} was created with --shards {frozen.shard_count}, got {shard_count}; "
            "use the same count, or choose another -o"
        )


def _check_frozen_copy(configuration: Configuration) -> None:
    """Raise BadInput unless a frozen copy of `configuration` loads, and has the same model hash.

    This detects a user-defined function that depends on files other than its modules, which would
    otherwise fail in every task.
    """
    with tempfile.TemporaryDirectory() as directory:
        _freeze_configuration(configuration, Path(directory), shard_count=1)
        try:
            copy = resolve_configuration(apply_config_file({"config": Path(directory, "job.toml")}))
            cause = None if copy.model_hash == configuration.model_hash else "its constants differ"
        except BadInput as error:
            cause = str(error).replace(directory, "DIR")
    if cause:
        raise BadInput(
            f"a copy of the rule does not reproduce the original ({cause}); "
            "define its inputs as constants, or read them from absolute paths"
        )


def _freeze_configuration(configuration: Configuration, directory: Path, shard_count: int) -> None:
    """Write job.toml in `directory`, with references to copies of the user-defined functions."""
    spec = configuration.build_spec()
    subdirectories = (Path("rules", str(index)) for index in itertools.count())
    for role, functions in configuration.functions_by_role.items():
        frozen_names = {
            function.name: _copy_function_sources(function, directory, next(subdirectories))
            for function in functions
            if function.file
        }
        if role in spec:
            spec[role] = frozen_names.get(str(spec[role]), spec[role])
        elif role in configuration.sweep_axes:
            names = map(str, configuration.sweep_axes[role])
            swept_names = [frozen_names.get(name, name) for name in names]
            spec["sweep"] = cast(dict[str, object], spec["sweep"]) | {role: swept_names}
    data = configuration.models[0].data
    if data and data.path:  # the file may be too large to copy, so the tasks check its hash
        spec["data"] = str(data.path.absolute())
    header = f"# Frozen by psim submit: {shard_count} shards of model {configuration.model_hash}.\n"
    text = header + tomli_w.dumps(spec)
    write_atomically(directory / "job.toml", lambda file: file.write(text.encode()))


def _copy_function_sources(function: ModelFunction, directory: Path, subdirectory: Path) -> str:
    """Copy the file of `function`, and the local modules that it imports, to a job directory.

    Returns:
        The copy's name, SUBDIRECTORY/FILE.py:FUNCTION, which is relative to `directory`.
    """
    assert function.file
    for source_path in (function.file.path, *function.file.imported_paths):
        copy_path = directory / subdirectory / source_path.relative_to(function.file.path.parent)
        copy_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source_path, copy_path)
    return f"{subdirectory}/{function.name}"


def _write_script(path: Path, script: str) -> None:
    """Write `script` atomically, preserving any bytes of its paths that are not valid UTF-8."""
    write_atomically(path, lambda file: file.write(script.encode(errors="surrogateescape")))


def _format_directives(options: SbatchOptions, log_pattern: str) -> str:
    """Return the #SBATCH lines for `options`, after a default log file in logs/."""
    options = (create_option("output", f"logs/{log_pattern}.log"), *options)
    # Unlike a shell, sbatch treats a backslash as an escape even within single quotes.
    arguments = (option.argument.replace("\\", "\\\\") for option in options)
    return "\n".join(f"#SBATCH {shlex.quote(argument)}" for argument in arguments)


def _format_merge_script(directory: Path, allocation: Allocation) -> str:
    """Return the text of merge-job.sh."""
    return _MERGE_SCRIPT_TEMPLATE.format(
        directives=_format_directives(allocation.get_merge_options(), MERGE_LOG_PATTERN),
        directory=shlex.quote(str(directory.absolute())),
        shard_script=SHARD_SCRIPT_NAME,
    )


def _format_shard_script(
    scenario: str, options: ParsedOptions, directory: Path, shard_count: int, allocation: Allocation
) -> str:
    """Return the text of job.sh, which runs one shard in each array task."""
    return _SHARD_SCRIPT_TEMPLATE.format(
        directives=_format_directives(allocation.get_shard_options(scenario), SHARD_LOG_PATTERN),
        directory=shlex.quote(str(directory.absolute())),
        psim=shlex.join([sys.executable, "-P", "-m", PACKAGE_NAME]),
        shard_count=shard_count,
        run_options=_format_run_options(options),
    )


def _format_run_options(options: ParsedOptions) -> str:
    """Return the options of psim run that job.toml does not store, each after a space."""
    text = "".join(
        f" --{name} {options[name]}" for name in ("device", "threads") if name in options
    )
    for name in ("time_limit", "checkpoint_every"):
        if seconds := get_option(options, name):
            decimal = f"{seconds:.6f}".rstrip("0").rstrip(".")  # without an exponent
            text += f" --{name.replace('_', '-')} {decimal}s"
    return text
