"""Options of sbatch, parsed from a user's arguments and from SBATCH_* environment variables."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..errors import BadInput

# The variables that psim converts to options and hides from sbatch, so that it can pass each one
# to the shard jobs and omit it for the merge job.
OPTION_VARIABLES = {
    "SBATCH_CLUSTERS": "clusters",
    "SBATCH_PARTITION": "partition",
    "SBATCH_EXCLUSIVE": "exclusive",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_MEM_PER_CPU": "mem-per-cpu",
    "SBATCH_MEM_PER_GPU": "mem-per-gpu",
    "SBATCH_CPUS_PER_GPU": "cpus-per-gpu",
    "SBATCH_GRES": "gres",
    "SBATCH_GRES_FLAGS": "gres-flags",
    "SBATCH_GPUS": "gpus",
    "SBATCH_GPUS_PER_NODE": "gpus-per-node",
    "SBATCH_GPUS_PER_SOCKET": "gpus-per-socket",
    "SBATCH_GPUS_PER_TASK": "gpus-per-task",
    "SBATCH_GPU_BIND": "gpu-bind",
    "SBATCH_GPU_FREQ": "gpu-freq",
    "SBATCH_TRES_BIND": "tres-bind",
    "SBATCH_TRES_PER_TASK": "tres-per-task",
}
MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_SHORT_NAMES = {
    "a": "array",
    "c": "cpus-per-task",
    "d": "dependency",
    "G": "gpus",
    "M": "clusters",
    "n": "ntasks",
    "p": "partition",
}
_INTERPRETED_NAMES = {
    *OPTION_VARIABLES.values(),
    *_SHORT_NAMES.values(),
    "ntasks-per-gpu",
    "ntasks-per-node",
    "ntasks-per-tres",
}
_SHORT_FLAGS = "HOQsvW"  # they take no value, so another short option may follow in the same word


class SbatchOption(NamedTuple):
    """One option of sbatch, with its value."""

    name: str  # the full long name if psim interprets the option; otherwise empty
    value: str
    argument: str  # the word that is passed to sbatch

    @property
    def conflict_group(self) -> str:
        """A key that is equal for options that replace or exclude each other."""
        if self.name in MEMORY_OPTIONS:
            return "memory"
        return "cpus" if self.name == "cpus-per-gpu" or self.cpus_per_task else self.name

    @property
    def cpus_per_task(self) -> str:
        """The CPU count for each task that this option sets; empty if it sets none."""
        if self.name == "tres-per-task":
            match = re.search(r"(?:^|,)cpu[=:](\d+)", self.value)
            return match[1] if match else ""
        return self.value if self.name == "cpus-per-task" else ""


SbatchOptions = tuple[SbatchOption, ...]


def create_option(name: str, value: object) -> SbatchOption:
    """Return the option `--name=value`."""
    return _parse_option(f"--{name}={value}")


def parse_arguments(arguments: Sequence[str], flag: str) -> SbatchOptions:
    """Parse the values of psim's option `flag`, each of which holds one or more sbatch options.

    Of a repeated option that psim interprets, only the last is kept, as in sbatch.
    """
    words: list[str] = []
    for argument in arguments:
        try:
            _append_words(words, argument)
        except ValueError:
            message = f"{flag} expects sbatch options, as in {flag}=--mem=4G, got {argument!r}"
            raise BadInput(message) from None
    options = [_parse_option(word) for word in words]
    return tuple(
        option
        for index, option in enumerate(options)
        if not option.name or all(later.name != option.name for later in options[index + 1 :])
    )


def _append_words(words: list[str], argument: str) -> None:
    """Append one word for each option in `argument`: `-p local` becomes `-plocal`.

    A leading value is attached to the last of `words`.

    Raises:
        ValueError: `argument` has a control character, an open quote or a value without an option.
    """
    if not argument.isprintable():
        raise ValueError(argument)
    # A value after = may contain spaces, up to the next option.
    is_single = re.match(r"--[\w-]+=", argument) and not re.search(r" --?[a-zA-Z]", argument)
    for word in [argument] if is_single else shlex.split(argument):
        if word.startswith("-"):
            words.extend(_split_short_flags(word))
        elif words and re.fullmatch(r"-\w|--[\w-]+", words[-1]):
            separator = "=" if words[-1].startswith("--") else ""
            words[-1] += separator + word
        else:
            raise ValueError(word)


def _split_short_flags(word: str) -> Iterator[str]:
    """Yield the options in a word: `-Hc4` gives `-H` and `-c4`."""
    while re.match(rf"-[{_SHORT_FLAGS}]\w", word):
        yield word[:2]
        word = f"-{word[2:]}"
    yield word


def _parse_option(word: str) -> SbatchOption:
    """Parse `-Xvalue` or `--name=value`, and expand the name if psim interprets the option."""
    if not word.startswith("--"):
        return SbatchOption(_SHORT_NAMES.get(word[1:2], ""), word[2:], word)
    prefix, _, value = word[2:].partition("=")
    if prefix in _INTERPRETED_NAMES:
        return SbatchOption(prefix, value, word)
    # sbatch accepts any unambiguous prefix of a name, and itself rejects an ambiguous one.
    names = [name for name in _INTERPRETED_NAMES if name.startswith(prefix)]
    return SbatchOption(names[0] if len(names) == 1 else "", value, word)


def read_environment_options() -> SbatchOptions:
    """Return the options that `OPTION_VARIABLES` set in the environment."""
    options = []
    for variable, name in OPTION_VARIABLES.items():
        if value := os.environ.get(variable):
            if not value.isprintable():  # a newline would end the #SBATCH comment in job.sh
                raise BadInput(f"{variable} must be printable text, got {value!r}")
            options.append(create_option(name, value))
        elif value == "" and name == "exclusive":  # the only one whose value is optional
            options.append(_parse_option("--exclusive"))
    return tuple(options)


def get_value(options: SbatchOptions, name: str) -> str:
    """Return the value of the option with the long name `name`; empty if it is absent."""
    return next((option.value for option in reversed(options) if option.name == name), "")


def remove_options(options: SbatchOptions, *names: str) -> SbatchOptions:
    """Return `options` without those whose long name is in `names`."""
    return tuple(option for option in options if option.name not in names)


def override_options(defaults: SbatchOptions, overrides: SbatchOptions) -> SbatchOptions:
    """Return the `defaults` that conflict with none of `overrides`, followed by `overrides`.

    An option that psim does not interpret may then occur twice, and sbatch uses the last.
    """
    groups = {option.conflict_group for option in overrides if option.name}
    return (*(option for option in defaults if option.conflict_group not in groups), *overrides)
