"""The options of config/options.py as click flags, and the command class that presents them."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from pathlib import Path

import click

from .. import parsing
from ..config.option_parsing import parse_options
from ..config.options import (
    OPTIONS,
    REPEATABLE_OPTIONS,
    ParsedOptions,
    format_flag,
    normalize_key,
    select_options,
)
from ..config.scenarios import SCENARIOS
from ..config.synonyms import format_synonym_hint
from ..errors import PsimError
from ..model.part import Parameter

_SHORT_FLAGS = {"output": "-o", "n": "-N"}
_MAX_REPORTED_FAILURES = 3


class SectionedCommand(click.Command):
    """A command that takes the model's options. It groups them in --help, and explains synonyms."""

    def __init__(
        self,
        name: str,
        params: list[click.Parameter],
        callback: Callable[..., None],
        help: str | None,
        main_options: Sequence[str],
    ) -> None:
        """Create a command whose help opens with `main_options`, which are names in `params`."""
        super().__init__(name, params=params, callback=callback, help=help)
        self.main_options = main_options

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse `args`. If an unknown flag is a synonym, the error names the intended option."""
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            names = {parameter.name for parameter in self.params}
            if hint := format_synonym_hint(normalize_key(error.option_name), names, format_flag):
                raise click.UsageError(f"unknown option {error.option_name}; {hint}", ctx) from None
            raise

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the main options, then the scenarios if one can be selected, then each section."""
        rows = {
            str(parameter.name): row
            for parameter in self.get_params(ctx)
            if (row := parameter.get_help_record(ctx))
        }
        sections: dict[str, list[tuple[str, str]]] = defaultdict(list)
        sections["Main options"] = [rows[name] for name in self.main_options]
        if "scenario" in rows:
            sections["Scenarios"] = [(name, entry.summary) for name, entry in SCENARIOS.items()]
        for name, row in rows.items():
            if name not in self.main_options:
                sections[OPTIONS[name].section if name in OPTIONS else "Other options"].append(row)
        for title, section_rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(section_rows)


def build_click_options(
    excluded: Collection[str] = (), scenario: str | None = None
) -> list[click.Parameter]:
    """Return a flag for each option whose name and section are not in `excluded`.

    The help shows the defaults of `scenario`. The flags themselves have no defaults and no types:
    `parse_command_options` parses their strings.
    """
    return [
        _build_click_option(option.name, _format_default(option, scenario))
        for option in select_options(excluded)
    ]


@cache  # Most flags are the same in all commands.
def _build_click_option(name: str, default_text: str) -> click.Option:
    """Return the flag for the option `name`, whose help shows `default_text` unless it is empty."""
    option = OPTIONS[name]
    is_flag = option.parse is parsing.parse_boolean
    is_repeatable = option.name in REPEATABLE_OPTIONS
    spellings = [format_flag(option.name)]
    if is_flag and option.default is None:
        # Neither value is the default, so each needs a flag.
        spellings = [f"{format_flag(option.name)}/{format_flag('no_' + option.name)}"]
    elif option.name in _SHORT_FLAGS:
        spellings.append(_SHORT_FLAGS[option.name])
    help_text = f"{option.help} Repeatable." if is_repeatable else option.help
    if default_text:
        help_text += f"  [default: {default_text}]"
    return click.Option(
        [*spellings, option.name],
        metavar=option.metavar or None,
        help=help_text,
        is_flag=is_flag,
        default=None,
        multiple=is_repeatable,
        type=click.Path() if option.metavar == "FILE" else None,  # for shell completion
    )


def _format_default(option: Parameter, scenario: str | None) -> str:
    """Return the default of `option` for the help, or "" if it is unset, off or infinite."""
    default = option.default
    if scenario:
        default = SCENARIOS[scenario].defaults.get(option.name, default)
    elif any(option.name in entry.defaults for entry in SCENARIOS.values()):
        return "by scenario"
    if isinstance(default, float):
        return "" if math.isinf(default) else f"{default:g}"
    return str(default or "")


def parse_command_options(
    raw_options: Mapping[str, object], scenario: str | None = None
) -> ParsedOptions:
    """Parse the flags of a command, merge them with its --config, and apply --quiet to logging.

    `scenario` is the command's name, if that is a scenario.
    """
    from ..config.config_file import apply_config_file

    # click passes () for a repeatable flag that is absent.
    explicit = {name: value for name, value in raw_options.items() if value != ()}
    if scenario:
        explicit["scenario"] = scenario
    options = apply_config_file(parse_options(explicit, format_flag))
    if options.get("quiet"):
        logging.getLogger(__name__.partition(".")[0]).setLevel(logging.WARNING)
    return options


def raise_on_failures(failures: list[str]) -> None:
    """Raise PsimError if there are `failures`, which has a message for each failed sweep point."""
    if not failures:
        return
    lines = failures[:_MAX_REPORTED_FAILURES]
    if omitted_count := len(failures) - len(lines):
        lines.append(f"… and at {omitted_count} more points")
    lines.append("What failed is NaN from there on; all else is kept.")
    raise PsimError("\n".join(lines))


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


class _ExpandedPath(click.Path):
    """A path type that expands a leading ~, which the shell does not do in --output=~/a."""

    def convert(
        self,
        value: str | os.PathLike[str],
        param: click.Parameter | None,
        ctx: click.Context | None,
    ) -> Path:
        return Path(os.path.expanduser(value))


EXPANDED_PATH = _ExpandedPath()
