"""Read a text table that has a row for each example.

Each module is one stage: `text` and `dialect` find the rows and their format, `parser` turns them
into `cells`, `header` decides whether the first row has names, `columns` assigns each column its
role, and `labels` converts the labels. Importing this package imports pandas.
"""

from pathlib import Path

from ..source import TableOptions
from ..validation import RawSplit
from .columns import assign_columns
from .header import check_first_example, split_header
from .labels import read_labels
from .parser import parse_cells


def read_table(path: Path, options: TableOptions) -> tuple[RawSplit, list[str]]:
    """Return the examples of a table, and sentences that say how it was read.

    Raises:
        BadInput: The table is malformed or ambiguous. The message locates the cause.
    """
    first_row, body = parse_cells(path)
    cells = split_header(first_row, body, options)
    columns = assign_columns(cells, options)
    split = RawSplit(cells.get_numbers(columns.inputs), read_labels(cells, columns.labels))
    if options.header is None and cells.names is None:
        check_first_example(cells, split, columns.labels[0])
    return split, [*columns.notes, *cells.text.notes]
