"""Assign each column of a table its role: label, input or ignored."""

import re
from typing import NamedTuple

import numpy as np

from ...errors import BadInput, format_suggestion
from ..source import TableOptions
from . import names as conventions
from .cells import FIRST_ROW, Cells
from .counters import check_last_row, find_counters, find_possible_identifiers, has_distinct_values
from .text import COMMENT_MARKS

_KEEP_ALL = "none"  # the value of --ignore-columns that disables the detection of row counters
_MIN_ONE_HOT_ROWS = 8  # in fewer, binary columns often sum to 1 by coincidence
_MAX_LISTED_COLUMNS = 12  # a message abbreviates a longer list
_MAX_SUGGESTED_NAMES = 30  # the names that are searched for a suggestion


class ColumnRoles(NamedTuple):
    """The indices of the label and input columns, and sentences that state them."""

    labels: list[int]  # several if they are one-hot
    inputs: list[int]
    notes: list[str]


def assign_columns(cells: Cells, options: TableOptions) -> ColumnRoles:
    """Select the label and the inputs by the options, and otherwise by names and values."""
    references = options.ignore_columns or ()
    ignore_reasons = {
        _find_column(cells, "--ignore-columns", reference): "--ignore-columns lists it"
        for reference in references
        if reference != _KEEP_ALL
    }
    if cells.names and not cells.names[0]:
        ignore_reasons[0] = "it has the row names"
    candidates = [column for column in range(cells.column_count) if column not in ignore_reasons]
    labels = _select_labels(cells, candidates, options.label_column)
    inputs = [column for column in candidates if column not in labels]
    if not options.header:
        _check_names(cells, candidates)
    warnings = []
    if _KEEP_ALL not in references:
        counters = find_counters(cells, inputs)
        ignore_reasons |= {
            column: f"{reason}; --ignore-columns none keeps it"
            for column, reason in counters.items()
        }
        inputs = [column for column in inputs if column not in counters]
        warnings = find_possible_identifiers(cells, inputs)
    check_last_row(cells, [*ignore_reasons])
    notes = [
        f"Ignored {cells.describe_column(column)}: {ignore_reasons[column]}."
        for column in sorted(ignore_reasons)
    ]
    if not inputs:
        raise BadInput(" ".join([f"{cells.text.path} has no input column left.", *notes]))
    return ColumnRoles(labels, inputs, [_summarize_roles(cells, labels, inputs), *notes, *warnings])


def _summarize_roles(cells: Cells, labels: list[int], inputs: list[int]) -> str:
    """Return the note on whether there is a header, the input count and the label column."""
    label = cells.describe_column(labels[0])
    if len(labels) > 1:
        label = f"one-hot in the columns {_list_columns(cells, labels)}"
    noun = "columns" if len(inputs) > 1 else "column"
    return (
        f"The table has {'a' if cells.names else 'no'} header, and {len(inputs):,} input "
        f"{noun}. The label is {label}."
    )


def _list_columns(cells: Cells, columns: list[int]) -> str:
    """Format `columns` as a value of --label-column, abbreviated if there are many."""
    values = [cells.get_option_value(column) for column in columns]
    if len(values) > _MAX_LISTED_COLUMNS:
        values[2:-1] = ["…"]
    return ",".join(values)


def _check_names(cells: Cells, columns: list[int]) -> None:
    """Reject an inferred header in which one of `columns` has no name."""
    for column in columns:
        if cells.names and not cells.names[column]:
            raise BadInput(
                f"{cells.format_location(FIRST_ROW, column)} has no name; if this row is a title, "
                "begin it with #, and if it has the column names, add --header"
            )


def _find_column(cells: Cells, option: str, reference: str, prefers_index: bool = False) -> int:
    """Return the column that `reference`, a name or an index in the value of `option`, selects."""
    indexed_columns = range(cells.first_indexed_column, cells.column_count)
    count, path = len(indexed_columns), cells.text.path
    is_integer = bool(re.fullmatch(r"-?\d+", reference))
    is_index = is_integer and -count <= int(reference) < count
    names = [_strip_comment_mark(name) for name in cells.names or ()]
    matches = [
        column for column, name in enumerate(names) if name == _strip_comment_mark(reference)
    ]
    if is_index and (prefers_index or not matches):
        return indexed_columns[int(reference)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        problem = "has several columns of that name; give an index from 0"
    elif is_integer:
        problem = f"has columns 0 to {count - 1}"
    elif names:
        suggestion = format_suggestion(reference, names[:_MAX_SUGGESTED_NAMES])
        problem = f"has no column of that name; give an index from 0, or {suggestion}"
    else:
        problem = "has no header; give an index from 0, or add --header"
    raise BadInput(f"{option} {reference}: {path} {problem}")


def _strip_comment_mark(name: str) -> str:
    """Remove the comment mark that a header's first name may carry."""
    return name.lstrip(COMMENT_MARKS + " ") or name


def _select_labels(cells: Cells, candidates: list[int], label_column: str | None) -> list[int]:
    """Return the label columns among `candidates`: those in `label_column`, or inferred ones."""
    if label_column is None:
        if not candidates:
            raise BadInput(f"--ignore-columns lists every column of {cells.text.path}")
        return _find_named_label(cells, candidates) or _find_last_label(cells, candidates)
    references = [label_column] if label_column in (cells.names or ()) else label_column.split(",")
    labels = [
        _find_column(cells, "--label-column", reference.strip(), prefers_index=True)
        for reference in references
    ]
    if not {*labels} <= {*candidates}:
        raise BadInput(f"--label-column {label_column} is also in --ignore-columns; remove one")
    return labels


def _find_named_label(cells: Cells, candidates: list[int]) -> list[int]:
    """Return the candidate named like a label, such as "y" or "target", as a list of 0 or 1."""
    names = (
        {column: _strip_comment_mark(cells.names[column]).lower() for column in candidates}
        if cells.names
        else {}
    )
    labels = [column for column, name in names.items() if conventions.LABEL.fullmatch(name)]
    if len(labels) > 1:
        raise BadInput(
            f"{cells.text.path}: each of the columns {_list_columns(cells, labels)} could be the "
            "label; select one with --label-column, and drop those that are not inputs with "
            "--ignore-columns"
        )
    if labels and names[labels[0]] == "y":
        neighbours = candidates[-2:] if labels == candidates[-1:] else candidates
        if any(names[column] == "x" for column in neighbours):
            raise BadInput(
                f"{cells.text.path}: {cells.describe_column(labels[0])} is next to x, so it may "
                f"be a coordinate; select the label, as in --label-column "
                f"{cells.get_option_value(candidates[-1])}"
            )
    return labels


def _find_last_label(cells: Cells, candidates: list[int]) -> list[int]:
    """Return the last column that is not a row index, or the one-hot columns that end with it."""
    names = cells.names or [""] * cells.column_count
    if conventions.ROW_INDEX.fullmatch(names[candidates[-1]]) and len(candidates) > 1:
        candidates = candidates[:-1] if has_distinct_values(cells, candidates[-1]) else candidates
    if components := _find_label_components(cells, candidates):
        return components
    if one_hot_columns := _find_trailing_one_hot(cells, candidates):
        raise _create_one_hot_error(cells, one_hot_columns, candidates[-1])
    return candidates[-1:]


def _find_label_components(cells: Cells, candidates: list[int]) -> list[int]:
    """Return the columns with names such as y0, y1 and y2, if the last column is among them."""
    groups: dict[str, list[int]] = {}
    for column in candidates:
        if cells.names and (match := conventions.LABEL_COMPONENT.fullmatch(cells.names[column])):
            groups.setdefault(match[1].lower(), []).append(column)
    for columns in (group for group in groups.values() if len(group) > 1):
        is_last, is_one_hot = candidates[-1] in columns, _is_one_hot(cells, columns)
        if is_last and is_one_hot:
            return columns
        if is_one_hot:
            raise _create_one_hot_error(cells, columns, candidates[-1])
        if is_last:
            raise BadInput(
                f"{cells.text.path}: the columns {_list_columns(cells, columns)} are named like "
                "labels, but are not one-hot; select one with --label-column, and drop those that "
                "are not inputs with --ignore-columns"
            )
    return []


def _is_one_hot(cells: Cells, columns: list[int]) -> bool:
    numbers = cells.numbers[:, columns]
    return bool(np.isin(numbers, (0, 1)).all() and (numbers.sum(axis=1) == 1).all())


def _find_trailing_one_hot(cells: Cells, candidates: list[int]) -> list[int]:
    """Return the last columns, if there are several of which each row has a 1 in exactly one."""
    row_sums = np.zeros(len(cells.numbers))
    for count, column in enumerate(reversed(candidates), 1):
        numbers = cells.numbers[:, column]
        row_sums += numbers
        if not ((numbers == 0) | (numbers == 1)).all() or row_sums.max() > 1:
            break
        if row_sums.all():
            return candidates[-count:] if count > 1 and len(numbers) >= _MIN_ONE_HOT_ROWS else []
    return []


def _create_one_hot_error(cells: Cells, columns: list[int], last_column: int) -> BadInput:
    """Return the error for one-hot `columns` that could be either the label or inputs."""
    column_list = _list_columns(cells, columns)
    return BadInput(
        f"{cells.text.path}: the columns {column_list} are one-hot; give --label-column "
        f"{column_list} if they are the classes, or --label-column "
        f"{cells.get_option_value(last_column)} if the last column alone is the label"
    )
