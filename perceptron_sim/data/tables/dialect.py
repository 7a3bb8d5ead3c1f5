"""Infer the separator and the decimal mark of a table from its first lines."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .values import is_number

WHITESPACE = " "  # as a separator: any run of spaces and tabs
SEPARATORS = ("\t", ";", ",", "|")  # in order of preference
_SAMPLED_CHARACTERS = 300  # of each line, which bounds the time for a wide table
_DIGIT_GROUPS = re.compile(r"[-+]?[1-9]\d{0,2}([, ]\d{3})+([.,]\d+)?")  # as in 1,234 or 1 234.5


class Dialect(NamedTuple):
    """How a table separates its cells, and the integer part of a number from its fraction."""

    separator: str
    decimal: str = "."

    def split_row(self, lines: Iterable[str]) -> list[str]:
        """Return the cells of the first row in `lines`. A quoted cell may span several lines."""
        if self.separator == WHITESPACE:
            lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        return [cell.strip() for cell in next(reader, [])]


def infer_dialect(lines: Sequence[str]) -> Dialect:
    """Return the dialect in which most cells of `lines`, which are not comments, are numbers."""
    prefixes = [line[:_SAMPLED_CHARACTERS] for line in lines]
    separator = _select_separator(prefixes, SEPARATORS)
    cells = _split_cells(prefixes, separator)
    # Spaces are the last resort, since they also occur in labels and after other separators.
    has_few_numbers = 2 * sum(map(_is_any_number, cells)) < len(lines)
    if has_few_numbers or any(map(_has_several_numbers, cells)):
        separator = _select_separator(prefixes, (separator, WHITESPACE))
    # If the separator is a comma, only a quoted cell can contain one.
    has_comma_in_cells = any(('"' if separator == "," else ",") in line for line in lines)
    decimal = _infer_decimal(_split_cells(lines, separator)) if has_comma_in_cells else "."
    return Dialect(separator, decimal)


def _split_cells(lines: Sequence[str], separator: str) -> list[str]:
    """Return the cells of all lines. A line without the separator counts as an empty cell."""
    rows = (Dialect(separator).split_row([line]) for line in lines)
    return [cell for row in rows for cell in (row if len(row) > 1 else [""])]


def _select_separator(lines: Sequence[str], separators: Sequence[str]) -> str:
    """Return the separator that gives the largest fraction of numbers, and then most cells."""

    def compute_score(separator: str) -> tuple[float, int]:
        cells = _split_cells(lines, separator)
        return sum(map(_is_any_number, cells)) / max(len(cells), 1), len(cells)

    return max(separators, key=compute_score)


def _is_any_number(cell: str) -> bool:
    """Return whether `cell` is a Boolean, or a number with a decimal point or a decimal comma."""
    return is_number(cell) or is_number(cell, ",")


def _has_several_numbers(cell: str) -> bool:
    """Return whether `cell` is numbers separated by spaces, and not one with digit groups."""
    words = cell.split()
    return len(words) > 1 and all(map(is_number, words)) and not _DIGIT_GROUPS.fullmatch(cell)


def _infer_decimal(cells: Sequence[str]) -> str:
    """Return "," if no number has a point, and some comma cannot be a thousands separator."""
    has_comma = any(
        "," in cell and is_number(cell, ",") and not _DIGIT_GROUPS.fullmatch(cell) for cell in cells
    )
    return "," if has_comma and not any("." in cell and is_number(cell) for cell in cells) else "."
