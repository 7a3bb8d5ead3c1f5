"""Detect columns that identify the rows. In a table sorted by class, they would leak the label."""

import numpy as np

from ...errors import BadInput
from . import names as conventions
from .cells import Cells

_SAMPLED_ROWS = 64  # enough to rule out nearly all columns cheaply
_MIN_ORDERED_ROWS = 5  # in fewer, consecutive integers are often a coincidence
_MIN_SHUFFLED_ROWS = 12  # the same for shuffled integers, where a coincidence is more likely
# Among n independent integers from a range of R, about n² / 2R pairs are equal. Where that many are
# expected and there is none, the values were assigned rather than measured.
_MIN_EXPECTED_COLLISIONS = 10


def find_counters(cells: Cells, inputs: list[int]) -> dict[int, str]:
    """Return the columns of `inputs` that identify the rows, each with the reason."""
    reasons = {}
    for column in inputs:
        name = cells.names[column] if cells.names else ""
        if conventions.ROW_INDEX.fullmatch(name):
            reasons[column] = "it has the name of a row index"
        elif conventions.IDENTIFIER.fullmatch(name) and has_distinct_values(cells, column):
            reasons[column] = "its name and its distinct values are those of a row index"
    other_inputs = [column for column in inputs if column not in reasons]
    counters = [k for k in _find_distinct_integers(cells, other_inputs) if _is_counter(cells, k)]
    if counters == other_inputs:  # then the last is the abscissa of a function
        counters = counters[:-1]
    return reasons | dict.fromkeys(counters, "it counts the rows")


def find_possible_identifiers(cells: Cells, inputs: list[int]) -> list[str]:
    """Return a warning for each input that could be a row counter with gaps.

    Raises:
        BadInput: Such an input is the first column of a table without a header, where pandas
            writes the index of a filtered frame.
    """
    warnings = []
    for column in _find_distinct_integers(cells, inputs) if len(inputs) > 1 else ():
        values = cells.numbers[:, column]
        if len(values) ** 2 / (2 * np.ptp(values)) < _MIN_EXPECTED_COLLISIONS:
            continue
        hint = f"--ignore-columns {cells.get_option_value(column)} drops it"
        problem = f"{cells.describe_column(column)} has a distinct integer in each row"
        if column == 0 and cells.names is None:
            raise BadInput(
                f"{cells.text.path}: {problem} ({values[0]:.0f}, {values[1]:.0f}, …), as a row "
                f"index has; {hint}, and --ignore-columns none keeps it"
            )
        warnings.append(f"An input may be a row index: {problem}; {hint}.")
    return warnings


def check_last_row(cells: Cells, ignored_columns: list[int]) -> None:
    """Reject a last row of totals or means, whose only sign is in a column that is ignored."""
    last_row = len(cells.numbers) - 1
    for column in ignored_columns:
        numbers = cells.numbers[:, column]
        ends_counter = last_row > 1 and np.isnan(numbers[-1]) and (np.diff(numbers[:-1]) == 1).all()
        if ends_counter or conventions.SUMMARY_ROW.fullmatch(cells.get_text(last_row, column)):
            problem = ", so this row may summarize the examples; remove it, or number it"
            raise cells.create_error(last_row, column, problem)


def has_distinct_values(cells: Cells, column: int) -> bool:
    """Return whether `column` has a distinct integer, or a distinct string, in each row."""
    text_column = cells.text_columns.get(column)
    if text_column and np.isnan(cells.numbers[:, column]).all():
        return len(np.unique(text_column.codes)) == len(text_column.codes)
    return bool(_find_distinct_integers(cells, [column]))


def _find_distinct_integers(cells: Cells, columns: list[int]) -> list[int]:
    """Return those of `columns` that have a distinct integer in each row."""
    for row_count in (_SAMPLED_ROWS, None):  # the first rows rule out nearly all columns
        values = np.sort(cells.numbers[:row_count, columns], axis=0)
        is_integer = np.isfinite(values) & (values == values.round())
        is_distinct = is_integer.all(axis=0) & (values[1:] > values[:-1]).all(axis=0)
        columns = np.array(columns, int)[is_distinct].tolist()
    return columns


def _is_counter(cells: Cells, column: int) -> bool:
    """Return whether a column of distinct integers has no gaps, in any order and from any start."""
    values = cells.numbers[:, column]
    is_ordered = (np.abs(np.diff(values)) == 1).all()
    min_row_count = _MIN_ORDERED_ROWS if is_ordered else _MIN_SHUFFLED_ROWS
    return bool(len(values) >= min_row_count and np.ptp(values) == len(values) - 1)
