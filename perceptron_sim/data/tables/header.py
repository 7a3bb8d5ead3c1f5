"""Decide whether a table has column names, and reject a first row that could be either."""

import math
from dataclasses import replace

import numpy as np

from ...arrays import Array
from ...errors import BadInput
from ..source import TableOptions
from ..validation import Labels, RawSplit
from . import names as conventions
from .cells import FIRST_ROW, Cells
from .dialect import SEPARATORS, WHITESPACE, Dialect
from .text import COMMENT_MARKS
from .values import find_missing_marks, is_number

_HEADER_HINT = "add --header if it has the column names, or --no-header if it is an example"
_SAMPLED_ROWS = 1000  # enough to estimate the frequency of a value
_MIN_ROWS = 10  # with fewer, the range of a column says little
_MIN_NAMES = 3  # fewer numbers than this are often in order by coincidence
# A first row 0, 1, 2, … is ambiguous if an example has these values with a higher probability.
_MAX_COINCIDENCE_PROBABILITY = 1e-3
# If more than this fraction of the values below it are not integers, a row of integers is suspect.
_MIN_NON_INTEGER_FRACTION = 0.8


def split_header(first_row: list[str], body: Cells, options: TableOptions) -> Cells:
    """Return the examples with their column names, if `first_row` or a comment has them."""
    if options.header is False:
        return body.prepend_row(first_row)
    comment_names = _find_comment_names(body)
    if comment_names and all(_is_data(cell, body, k) for k, cell in enumerate(first_row)):
        return replace(body.prepend_row(first_row), names=comment_names)
    if options.header or _is_header(first_row, body, options):
        return replace(body, names=_align_names(first_row, body))
    return body.prepend_row(first_row)


def _is_data(cell: str, body: Cells, column: int) -> bool:
    """Return whether a cell of the first row has the type of its column."""
    return is_number(cell, body.text.dialect.decimal) or _has_text(body, column)


def _has_text(body: Cells, column: int) -> bool:
    """Return whether `column` is text, with no number in its first rows."""
    return column in body.text_columns and bool(np.isnan(body.numbers[:_MIN_ROWS, column]).all())


def _find_comment_names(body: Cells) -> list[str] | None:
    """Return the names in the last leading comment, where numpy.savetxt puts its header."""
    comments = [line for line in body.text.leading_comments if line.strip("#%-= ")]
    if not comments:
        return None
    for line in (comments[-1].lstrip(COMMENT_MARKS).strip(), comments[-1]):
        for separator in (body.text.dialect.separator, *SEPARATORS, WHITESPACE):
            names = Dialect(separator).split_row([line])
            is_named = not any(map(is_number, names)) or any(map(_is_conventional, names))
            if len(names) == body.column_count and is_named:
                return names
    return None


def _is_conventional(name: str) -> bool:
    """Return whether `name` is a conventional name of a label or a row index."""
    return bool(conventions.LABEL.fullmatch(name) or conventions.ROW_INDEX.fullmatch(name))


def _is_header(row: list[str], body: Cells, options: TableOptions) -> bool:
    """Return whether the first row has names, from how its cells differ from those below."""
    decimal = body.text.dialect.decimal
    numeric_columns = [k for k, cell in enumerate(row) if is_number(cell, decimal)]
    other_columns = sorted({*range(len(row))} - {*numeric_columns})
    missing_marks = find_missing_marks([row[k] for k in other_columns])
    word_columns = [k for k in other_columns if row[k] not in missing_marks]
    name_columns = [k for k in word_columns if not _has_text(body, k)]  # a word above numbers
    text_columns = {*word_columns} - {*name_columns}
    if numeric_columns and any(body.text_columns[k].count_value(row[k]) for k in text_columns):
        return False  # A word that recurs in its column is a label, not a name.
    if len(name_columns) >= len(numeric_columns):
        return bool(name_columns) or not missing_marks - {""}
    option_names = {options.label_column, *(options.ignore_columns or ())}
    if any(_is_conventional(row[k]) or row[k] in option_names for k in word_columns):
        return True
    return _has_default_names(row, numeric_columns, body, options)


def _has_default_names(
    row: list[str], numeric_columns: list[int], body: Cells, options: TableOptions
) -> bool:
    """Return whether the `numeric_columns` of `row` have pandas' default names 0, 1, 2, …"""
    label = numeric_columns[0] if options.label_column == "0" else numeric_columns[-1]
    candidates = [numeric_columns]
    # The label may have been concatenated from another data frame, with its own column name.
    if row[label] == "0" or len(numeric_columns) > _MIN_NAMES:
        candidates.append([column for column in numeric_columns if column != label])
    if not any(
        columns and [row[k] for k in columns] == [*map(str, range(len(columns)))]
        for columns in candidates
    ):
        return False
    if len(numeric_columns) == len(row):
        values = np.array([*map(float, row)])
        if _estimate_probability(values, body.numbers) > _MAX_COINCIDENCE_PROBABILITY:
            raise BadInput(
                f"{body.format_location(FIRST_ROW, 0)} begins {', '.join(row[:5])}, like "
                f"pandas' default column names but also like the other rows; {_HEADER_HINT}"
            )
    return True


def _estimate_probability(row: Array, numbers: Array) -> float:
    """Return the probability that an example equals `row`, if the columns are independent."""
    sample = numbers[:: math.ceil(len(numbers) / _SAMPLED_ROWS)]
    frequencies = (sample == row).mean(axis=0)
    if len(numbers) > 2 and np.allclose(np.diff([row[0], *numbers[:3, 0]], 2), 0):
        frequencies[0] = 1  # it starts a counter or a grid
    return float(frequencies.prod())


def _align_names(row: list[str], body: Cells) -> list[str]:
    """Shift a header that lacks a cell for the row names, as R's write.table writes it."""
    if len(body.text.first_row) != body.column_count - 1 or not row[0]:
        return row
    _, second_line = next(body.text.iterate_body())
    first_column = body.numbers[:, 0]
    is_counter = len(first_column) > 2 and (np.diff(first_column) == 1).all()
    has_row_names = second_line.lstrip().startswith('"') or _has_text(body, 0) or is_counter
    return ["", *row[:-1]] if has_row_names else row


def check_first_example(cells: Cells, split: RawSplit, label_column: int) -> None:
    """Reject a first example that looks like numeric column names, such as wavelengths."""
    row, steps = split.x[0], np.diff(split.x[0])
    is_ordered = (steps > 0).all() or (steps < 0).all()
    is_integer = not (row % 1).any() and len(np.unique(row)) == len(row)
    if split.y is None or not (is_ordered or is_integer):
        return
    has_text_labels, has_enough_names = split.y.dtype.kind == "U", len(row) >= _MIN_NAMES
    if (has_text_labels or has_enough_names) and _is_only_singleton(split.y):
        problem = "a label that no other row has"
    elif (
        has_enough_names
        and len(split.x) > _MIN_ROWS
        and _is_outlier(row, np.asarray(split.x[1:], float))
    ):
        problem = "beside inputs that are unlike those of all other rows"
    else:
        return
    raise BadInput(
        f"{cells.format_location(0, label_column)} has {cells.get_text(0, label_column)!r}, "
        f"{problem}; {_HEADER_HINT}"
    )


def _is_only_singleton(labels: Labels) -> bool:
    """Return whether the first label occurs once, and every other label several times."""
    if (labels == labels[0]).sum() > 1:
        return False
    return bool((np.unique(labels[1:], return_counts=True)[1] > 1).all())


def _is_outlier(row: Array, other_rows: Array) -> bool:
    """Return whether most of `row` is far outside its columns' ranges, or their only integers."""
    minimum, maximum = other_rows.min(axis=0), other_rows.max(axis=0)
    is_far = (row < 2 * minimum - maximum) | (row > 2 * maximum - minimum)
    non_integer_fraction = (other_rows[:_SAMPLED_ROWS] % 1 != 0).mean()
    is_only_integer = not (row % 1).any() and non_integer_fraction > _MIN_NON_INTEGER_FRACTION
    return bool(is_far.mean() > 0.5 or is_only_integer)
