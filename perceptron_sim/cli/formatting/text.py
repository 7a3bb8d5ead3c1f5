"""The building blocks of all output: JSON, aligned tables and lists of values."""

import json
import math
from collections.abc import Mapping, Sequence

import numpy as np

MAX_SWEEP_ROWS = 24  # the number of a sweep's points that a table shows
_MAX_LISTED_VALUES = 8


def format_json(report: object) -> str:
    """Return `report` as strict JSON, with null for NaN and infinity."""
    return json.dumps(_convert_to_json_types(report), indent=1, allow_nan=False)


def _convert_to_json_types(value: object) -> object:
    """Recursively convert NumPy values and ranges to built-in types, and NaN and ±∞ to None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _convert_to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_convert_to_json_types(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_cell(value: object) -> str:
    """Return `value` as text. A float has six significant digits, and NaN is a dash."""
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:.6g}"
    return str(value)


def format_table(rows: Sequence[Mapping[str, object]], align: str = ">") -> str:
    """Return a table with a column for each key of `rows`, in which a missing cell is a dash.

    `align` is ">" or "<", as in a format specification.
    """
    titles = list(dict.fromkeys(title for row in rows for title in row))
    lines = [titles, *([format_cell(row.get(title, "-")) for title in titles] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def format_line(cells: list[str]) -> str:
        padded = (f"{cell:{align}{width}}" for cell, width in zip(cells, widths, strict=True))
        return "  ".join(padded).rstrip()

    return "\n".join(map(format_line, lines))


def format_assignments(values: Mapping[str, object]) -> str:
    """Return `values` as space-separated NAME=VALUE pairs."""
    return " ".join(f"{name}={format_cell(value)}" for name, value in values.items())


def format_values(values: Sequence[object]) -> str:
    """Return `values` separated by commas. A long list shows only its first three and its last."""
    listed = values if len(values) <= _MAX_LISTED_VALUES else [*values[:3], "…", values[-1]]
    return ", ".join(map(format_cell, listed))


def format_sweep_lines(axes: Mapping[str, Sequence[object]]) -> list[str]:
    """Return one line for each axis of a sweep."""
    return [
        f"sweep {name}: {format_values(values)} ({len(values)} values)"
        for name, values in axes.items()
    ]
