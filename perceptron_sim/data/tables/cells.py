"""The parsed cells of a table, and the messages that locate one of them in the file."""

import itertools
import math
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...arrays import Array
from ...errors import BadInput
from .text import TableText
from .values import find_missing_marks, parse_number

FIRST_ROW = -1  # in `Cells.body_rows`: the row that precedes the body
_MAX_SHOWN_LENGTH = 40  # characters of a cell or name that a message quotes


class TextColumn(NamedTuple):
    """A column that pandas did not parse as numbers. Row k has `values[codes[k]]`."""

    codes: NDArray[np.intp]
    values: list[str]  # which may repeat, or be unused

    def count_value(self, value: str) -> int:
        """Return the number of rows whose text is `value`."""
        return int((np.array(self.values, object) == value)[self.codes].sum())


@dataclass(frozen=True)
class Cells:
    """The rows and columns of a table that are not blank."""

    text: TableText
    numbers: Array  # [row, column]; NaN where a cell is not a number
    text_columns: dict[int, TextColumn]
    body_rows: NDArray[np.intp]  # the index of each row in `text.iterate_body()`
    column_numbers: list[int]  # from 1, as a spreadsheet counts them
    names: list[str] | None = None  # the header
    first_row: list[str] | None = None  # the text of row 0, if that is the table's first row

    @property
    def column_count(self) -> int:
        return len(self.column_numbers)

    @property
    def first_indexed_column(self) -> int:
        """The column that the options call 0. They do not count the row names of pandas and R."""
        return int(self.names is not None and self.names[0] in ("", "Unnamed: 0"))

    def prepend_row(self, row: list[str]) -> "Cells":
        """Return these cells with the table's first row as an example."""
        numbers = [parse_number(cell, self.text.dialect.decimal) for cell in row]
        text_columns = {
            column: TextColumn(np.append(len(values), codes), [*values, row[column]])
            for column, (codes, values) in self.text_columns.items()
        }
        return replace(
            self,
            numbers=np.concatenate([np.array([numbers], order="F"), self.numbers]),
            text_columns=text_columns,
            body_rows=np.append(FIRST_ROW, self.body_rows),
            first_row=row,
        )

    def get_text(self, row: int, column: int) -> str:
        """Return the text of a cell for a message. A parsed number is formatted again."""
        if row == 0 and self.first_row:
            return self.first_row[column]
        if text_column := self.text_columns.get(column):
            return text_column.values[text_column.codes[row]]
        return "" if math.isnan(number := self.numbers[row, column]) else f"{number:g}"

    def get_option_value(self, column: int) -> str:
        """Return the value that selects a column in --label-column and --ignore-columns."""
        if self.names and re.fullmatch(r"[^\W\d][\w.]*", name := self.names[column]):
            return name if self.names.count(name) == 1 else str(column - self.first_indexed_column)
        return str(column - self.first_indexed_column)

    def describe_column(self, column: int) -> str:
        """Return a column's name, or else its index in the options."""
        if self.names and self.names[column]:
            return f"column {self.names[column][:_MAX_SHOWN_LENGTH]!r}"
        if column < self.first_indexed_column:
            return "the unnamed first column"
        return f"the column at index {column - self.first_indexed_column}"

    def format_location(self, row: int, column: int) -> str:
        """Return the file, row and column of a cell, as an editor counts them."""
        if row == FIRST_ROW or self.body_rows[row] == FIRST_ROW:
            row_number = self.text.get_row_number(self.text.first_row_offset)
        else:
            row_number, _ = next(
                itertools.islice(self.text.iterate_body(), self.body_rows[row], None)
            )
        return f"{self.text.path}: row {row_number}, column {self.column_numbers[column]}"

    def create_error(self, row: int, column: int, problem: str) -> BadInput:
        """Return an error that locates and quotes a cell, followed by `problem`."""
        cell = self.get_text(row, column)[:_MAX_SHOWN_LENGTH]
        content = f"has {cell!r}" if cell else "is empty"
        may_be_header = row == 0 and self.names is None
        hint = "; if this row has the column names, add --header" if may_be_header else ""
        return BadInput(f"{self.format_location(row, column)} {content}{problem}{hint}")

    def get_numbers(self, columns: list[int]) -> Array:
        """Return the finite numbers of `columns`, or reject the first cell that has none."""
        is_range = columns == [*range(columns[0], columns[-1] + 1)]  # a slice avoids a copy
        numbers = self.numbers[:, slice(columns[0], columns[-1] + 1) if is_range else columns]
        if not (is_finite := np.isfinite(numbers)).all():
            row, index = map(int, np.unravel_index(is_finite.argmin(), is_finite.shape))
            raise self.create_error(row, columns[index], self._explain_cell(row, columns[index]))
        return numbers

    def _explain_cell(self, row: int, column: int) -> str:
        """Return why a cell is not a finite number, with a hint on how to correct it."""
        cell, option_value = self.get_text(row, column), self.get_option_value(column)
        hint = f"drop the column with --ignore-columns {option_value}"
        if find_missing_marks([cell]):
            return f", so a value is missing; fill it in, remove the row, or {hint}"
        if re.fullmatch(r"[-+]?\d+([.,;' \t]+-?\d+)+", cell):
            hint = "write all numbers with a decimal point, and without thousands separators"
        elif np.isnan(self.numbers[:, column]).all():
            hint += f", or select it with --label-column {option_value}"
        elif row == 0 and np.isnan(self.numbers[0]).mean() > 0.5:
            hint = "only one row may have names, so begin a title or a row of units with #"
        else:
            hint = f"correct it, or {hint}"
        return f", which is not a finite number; {hint}"
