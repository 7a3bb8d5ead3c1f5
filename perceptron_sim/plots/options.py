"""Parse and validate the options of a plot, from the command line or from Python."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import cast

from .. import parsing
from ..analysis.fit_models import FIT_MODELS
from ..analysis.selection import STATISTIC_NAMES
from ..config.options import FUNCTION_OPTIONS, format_flag
from ..errors import BadInput, format_suggestion
from ..model.builder import resolve_activation, resolve_rule
from .curves import PlotOptions

_MAX_OBSERVABLES = 20  # in --y; more would not be legible in one plot
_MAX_SIZE_INCHES = 50  # a larger --size is probably in pixels


def _build_pair_parser(
    parse_element: Callable[[object], float],
) -> Callable[[object], tuple[float, float]]:
    """Return a parser of two numbers: a sequence, or text such as "1,100", "1:100" or "5x4"."""

    def parse_pair(value: object) -> tuple[float, float]:
        normalized = re.sub("[x:]", ",", value.lower()) if isinstance(value, str) else value
        elements = parsing.parse_list(normalized, 3)
        if len(elements) != 2:
            raise ValueError(f"must be two numbers, as in 1,100, not {parsing.format_value(value)}")
        return parse_element(elements[0]), parse_element(elements[1])

    return parse_pair


def _parse_observables(value: object) -> str:
    """Return the names in the value of --y, joined by commas."""
    return ",".join(str(name).strip() for name in parsing.parse_list(value, _MAX_OBSERVABLES))


def _parse_labels(value: object) -> list[str]:
    """Return the legend labels in `value`. A string is one label, even if it contains commas."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [str(value)]
    return [*map(str, value)]


def resolve_functions(option_name: str, value: object) -> dict[str, object]:
    """Return the rules or activations in `value`, which is None, one or a sequence, by name."""
    if value is None:
        return {}
    items = value if isinstance(value, list | tuple) else [value]
    functions = [
        resolve_rule(item) if option_name == "rule" else resolve_activation(item, option_name)
        for item in cast(list[parsing.FunctionReference], items)
    ]
    return {function.name: function for function in functions}


# The supported matplotlib line properties, by their full names and their abbreviations.
_LINE_STYLE_ALIASES = {
    "color": "color",
    "alpha": "alpha",
    "marker": "marker",
    "zorder": "zorder",
    "linestyle": "linestyle",
    "ls": "linestyle",
    "linewidth": "linewidth",
    "lw": "linewidth",
    "markersize": "markersize",
    "ms": "markersize",
}
_SCALE_PARSER = parsing.make_choice_parser("linear", "log")
_OPTION_PARSERS: dict[str, Callable[[object], object]] = {
    "y": _parse_observables,
    **dict.fromkeys(("against", "title"), str),
    **dict.fromkeys(("xlim", "ylim"), _build_pair_parser(parsing.make_float_parser())),
    **dict.fromkeys(("no_theory", "fit", "align"), parsing.parse_boolean),
    "xscale": _SCALE_PARSER,
    "yscale": _SCALE_PARSER,
    "at": parsing.make_float_parser(0),
    "size": _build_pair_parser(parsing.make_float_parser(1, _MAX_SIZE_INCHES)),
    "stat": parsing.make_choice_parser(*STATISTIC_NAMES),
    "law": parsing.make_choice_parser(*FIT_MODELS),
    "kind": parsing.make_choice_parser("auto", "curves", "sweep", "map", "histogram"),
    "where": lambda value: dict(parsing.parse_assignments(value)),
    "label": _parse_labels,
}


def parse_plot_options(raw_options: Mapping[str, object]) -> PlotOptions:
    """Parse `raw_options`, where None means unset, or raise BadInput for an invalid one."""
    fields: dict[str, object] = {}
    line_style: dict[str, object] = {}
    functions: dict[str, object] = {}
    for name, value in raw_options.items():
        if name in _LINE_STYLE_ALIASES:
            line_style[_LINE_STYLE_ALIASES[name]] = value
        elif name in FUNCTION_OPTIONS:
            functions |= resolve_functions(name, value)
        elif name not in _OPTION_PARSERS:
            hint = format_suggestion(name, [*_OPTION_PARSERS, *_LINE_STYLE_ALIASES])
            raise BadInput(f"plot has no option {name!r}; {hint}")
        elif value is not None:
            fields[name] = parsing.parse_value(_OPTION_PARSERS[name], value, format_flag(name))
    if "law" in fields:
        fields["fit"] = True
    # Each parser returns the type of its field, which mypy cannot follow through the dictionary.
    options = PlotOptions(**fields, line_style=line_style, functions=functions)  # type: ignore[arg-type]
    for name, limits in (("xlim", options.xlim), ("ylim", options.ylim)):
        if limits and limits[0] == limits[1]:
            raise BadInput(f"--{name} needs two different numbers, got {limits[0]:g} twice")
    return options
