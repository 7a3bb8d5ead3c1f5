"""Convert the label column of a table to numbers or to class names."""

import re
import unicodedata

import numpy as np

from ..validation import Labels
from .cells import Cells, TextColumn
from .values import find_missing_marks

# One number with a currency, a percent sign, brackets, digit groups or an imaginary part, or in a
# call such as tensor(1.5). Or else one number with a unit.
_FORMATTED_NUMBER = re.compile(
    r"([\w.]+\(|[\[('$€£¥ ])*[-+−]?[$€£¥]?\d+([.,' \xa0\u202f]\d+)*(e[-+]?\d+)?"
    r"([-+][\d.e+-]+[ij])?([-\])'%$€£¥. \xa0]*|(?P<unit> ?[^\d\s,]+))",
    re.IGNORECASE,
)
_FRACTION = re.compile(r"\d[.,]\d")
_MAX_NUMERIC_CLASS_NAMES = 20  # such as 10% or 2.5mg; more of them are measurements


def read_labels(cells: Cells, columns: list[int]) -> Labels:
    """Return the label of each row. Several `columns` are one-hot, and give the classes 0, 1, …"""
    if len(columns) > 1:
        return _decode_one_hot(cells, columns)
    (column,) = columns
    is_text = np.isnan(cells.numbers[:, column])
    if not is_text.any():
        return cells.get_numbers(columns)[:, 0]
    text_column = cells.text_columns.get(column)
    if text_column is None:  # pandas has parsed all but an empty cell, or the first row's
        first_rows = {cells.get_text(int(is_text.argmax()), column): int(is_text.argmax())}
    else:
        first_rows = _find_first_rows(text_column)
    _check_missing(cells, column, first_rows)
    if text_column is None or not is_text.all():
        is_text_rarer = 2 * is_text.sum() < len(is_text)
        row = int((is_text == is_text_rarer).argmax())  # the first row of the rarer type
        problem = ", so the labels mix text and numbers; write them all as one or the other"
        raise cells.create_error(row, column, problem)
    _check_formatted_numbers(cells, column, first_rows)
    _check_spelling(cells, column, first_rows)
    return np.array(text_column.values, str)[text_column.codes]


def _decode_one_hot(cells: Cells, columns: list[int]) -> Labels:
    """Return the class index of each row, or raise BadInput if its `columns` are not one-hot."""
    numbers = cells.get_numbers(columns)
    is_one_hot = np.isin(numbers, (0, 1)).all(axis=1) & (numbers.sum(axis=1) == 1)
    if not is_one_hot.all():
        problem = ", and this row is not one-hot; give --label-column a single column"
        raise cells.create_error(int(is_one_hot.argmin()), columns[0], problem)
    return numbers.argmax(axis=1).astype(float)


def _find_first_rows(column: TextColumn) -> dict[str, int]:
    """Return the row in which each text first occurs, in the order of the rows."""
    row_count = len(column.codes)
    rows = np.full(len(column.values), row_count)
    np.minimum.at(rows, column.codes, np.arange(row_count))
    first_rows: dict[str, int] = {}
    for row in np.sort(rows[rows < row_count]).tolist():
        first_rows.setdefault(column.values[column.codes[row]], row)
    return first_rows


def _check_missing(cells: Cells, column: int, first_rows: dict[str, int]) -> None:
    """Reject the first label that marks a missing value. `first_rows` maps labels to rows."""
    if marks := find_missing_marks([*first_rows]):
        problem = ", so its label is missing; fill in the label, or remove the row"
        raise cells.create_error(min(first_rows[mark] for mark in marks), column, problem)


def _check_formatted_numbers(cells: Cells, column: int, first_rows: dict[str, int]) -> None:
    """Reject real targets such as 1.5% or 1,234, each of which would become a class."""
    matches = [match for text in first_rows if (match := _FORMATTED_NUMBER.fullmatch(text))]
    if 2 * len(matches) <= len(first_rows):
        return
    has_many = len(matches) > _MAX_NUMERIC_CLASS_NAMES
    for match in matches:
        has_fraction = bool(_FRACTION.search(match[0]))
        if (has_fraction and has_many) if match["unit"] else (has_fraction or has_many):
            problem = (
                ", which would be a class; write a target as a plain number with a decimal point, "
                "or begin a class with a letter"
            )
            raise cells.create_error(first_rows[match[0]], column, problem)


def _check_spelling(cells: Cells, column: int, first_rows: dict[str, int]) -> None:
    """Reject labels such as Cat and cat, which may be one class. Single letters may be two."""
    first_spellings: dict[str, str] = {}
    for text, row in first_rows.items():
        word = " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")
        if "\n" in text:
            raise cells.create_error(row, column, ", which spans several lines; check its quotes")
        if len(word) > 1 and (spelling := first_spellings.setdefault(word, text)) != text:
            problem = f", and an earlier row {spelling!r}; spell a class in one way"
            raise cells.create_error(row, column, problem)
