"""Parse the body of a table with pandas, into numbers and columns of text."""

import csv
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas
from numpy.typing import NDArray

from ...errors import BadInput
from .cells import Cells, TextColumn
from .dialect import WHITESPACE
from .text import TableText, load_text
from .values import is_number, parse_number

_ROW_HINT = "each row must have the same columns, so begin a title or a note with #"
_NEGATIVE_ZERO = re.compile(rb"-0+(?![\d.])")
_INTEGER = re.compile(r"[-+]?\d+")
# Before 3.1, pandas by default rounds some floats wrongly, and drops the extra cells of a row that
# begins one of its chunks. Later versions read with several threads unless low_memory is False.
_HAS_SAFE_DEFAULTS = tuple(map(int, pandas.__version__.split(".")[:2])) >= (3, 1)
_VERSION_OPTIONS = (
    {} if _HAS_SAFE_DEFAULTS else {"float_precision": "round_trip", "low_memory": False}
)


def parse_cells(path: Path) -> tuple[list[str], Cells]:
    """Return the first row of a table as text, and the other rows. Both have the same columns."""
    try:
        text, frame = _parse_body(load_text(path))
    except UnicodeError:
        raise BadInput(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    except (csv.Error, pandas.errors.ParserError) as error:
        raise BadInput(f"cannot read {path} as a table: {error}".strip()) from None
    first_row = text.first_row + [""] * (frame.shape[1] - len(text.first_row))
    return _convert_frame(text, first_row, frame)


def _parse_body(text: TableText) -> tuple[TableText, pandas.DataFrame]:
    """Parse with the types of the body's first row, or as text if the other rows differ from it."""
    second_row = text.dialect.split_row(line for _, line in text.iterate_body())
    if not second_row:
        raise _create_no_examples_error(text)
    column_count = max(len(text.first_row), len(second_row))
    try:
        return text, _read_frame(text, column_count, _predict_dtypes(text, second_row))
    except ValueError:
        text = _trim_rows(text, column_count)
        return text, _read_frame(text, column_count, defaultdict(lambda: "object"))


def _predict_dtypes(text: TableText, row: list[str]) -> Mapping[int, str]:
    """Return the dtype of each column, or omit those that pandas should infer."""
    dtypes = {
        column: "object"
        for column, cell in enumerate(row)
        if cell and not is_number(cell, text.dialect.decimal)
    }
    # pandas infers a type faster than it converts to a given one, but an integer loses its -0.
    integer_columns = [column for column, cell in enumerate(row) if _INTEGER.fullmatch(cell)]
    has_mostly_integers = 2 * len(integer_columns) > len(row)
    if has_mostly_integers and not (b"-" in text.content and _NEGATIVE_ZERO.search(text.content)):
        return dtypes
    return dtypes | dict.fromkeys(integer_columns, "float64")


def _read_frame(text: TableText, column_count: int, dtypes: Mapping[int, str]) -> pandas.DataFrame:
    """Parse the body of `text` with pandas into `column_count` columns of `dtypes`."""
    # pandas reads a path with several threads, but its line count depends on quotes.
    head = text.content[: text.body_offset]
    has_simple_head = b'"' not in head or head.count(b"\n") == 1
    uses_path = has_simple_head and not text.is_rewritten and _is_uncompressed(text)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pandas.errors.DtypeWarning)  # see _convert_text
        return pandas.read_csv(
            text.path.absolute() if uses_path else text.open_body(),
            skiprows=head.count(b"\n") if uses_path else 0,
            sep=r"\s+" if text.dialect.separator == WHITESPACE else text.dialect.separator,
            decimal=text.dialect.decimal,
            header=None,
            names=range(column_count),
            index_col=False,
            dtype=dtypes,
            skipinitialspace=text.content.find(b" ", text.body_offset) >= 0,  # which is slower
            keep_default_na=False,  # so that a message can quote the mark
            na_values=[""],
            **_VERSION_OPTIONS,
        )


def _is_uncompressed(text: TableText) -> bool:
    return pandas.io.common.infer_compression(text.path, "infer") is None


def _trim_rows(text: TableText, column_count: int) -> TableText:
    """Remove the empty cells that end rows, and reject a row that still has too many cells."""
    separator = text.dialect.separator
    lines = text.open_body().read().split(b"\n")
    text = text.replace_body(
        b"\n".join(line.rstrip(f" \t\r{separator}".encode()) for line in lines)
    )
    for row_number, line in text.iterate_body():
        may_be_long = separator == WHITESPACE or line.count(separator) >= column_count
        if may_be_long and (cell_count := len(text.dialect.split_row([line]))) > column_count:
            raise BadInput(
                f"cannot read {text.path} as a table: expected {column_count} columns in row "
                f"{row_number}, saw {cell_count}; {_ROW_HINT}"
            )
    return text


def _convert_text(series: pandas.Series) -> TextColumn:
    """Return the stripped text of a column, in which pandas may have converted some cells."""
    codes, values = pandas.factorize(series)
    texts = [str(value).strip() for value in values.tolist()]
    return TextColumn(np.where(codes < 0, len(texts), codes), [*texts, ""])


def _convert_frame(
    text: TableText, first_row: list[str], frame: pandas.DataFrame
) -> tuple[list[str], Cells]:
    """Return the first row and the cells, without the rows and columns that are wholly blank."""
    text_columns = {}
    for column, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biuf":
            codes, values = text_columns[column] = _convert_text(frame[column])
            numbers = [parse_number(value, text.dialect.decimal) for value in values]
            frame[column] = np.array(numbers)[codes]
    all_numbers = frame.to_numpy(float)
    is_filled = ~np.isnan(all_numbers)
    for column, (codes, values) in text_columns.items():
        is_filled[:, column] = np.array([*map(bool, values)])[codes]
    rows = np.flatnonzero(is_filled.any(axis=1))
    columns = np.flatnonzero(is_filled.any(axis=0) | [*map(bool, first_row)])
    _check_shape(text, rows, columns)
    if (len(rows), len(columns)) != all_numbers.shape:
        all_numbers = all_numbers[np.ix_(rows, columns)]
        text_columns = {
            index: TextColumn(text_columns[column].codes[rows], text_columns[column].values)
            for index, column in enumerate(columns.tolist())
            if column in text_columns
        }
    cells = Cells(text, all_numbers, text_columns, rows, (columns + 1).tolist())
    return [first_row[column] for column in columns], cells


def _check_shape(text: TableText, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> None:
    """Reject a table whose non-blank `rows` and `columns` cannot hold an input and a label."""
    if len(columns) < 2:
        row_number = text.get_row_number(text.first_row_offset)
        raise BadInput(
            f"{text.path}: row {row_number} has no second column; separate the inputs and the "
            "label by commas, semicolons, tabs or spaces"
        )
    if not len(rows):
        raise _create_no_examples_error(text)


def _create_no_examples_error(text: TableText) -> BadInput:
    return BadInput(f"{text.path} has a single row, and no examples below it")
