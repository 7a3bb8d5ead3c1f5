"""The source of a user's examples. Option parsing imports this, so it must not import NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .. import parsing

IN_MEMORY_SOURCE_NAME = "(arrays)"  # stored in a result instead of a file name


@dataclass(frozen=True, eq=False)
class InMemoryArrays:
    """Examples that were passed from Python, as arrays by name."""

    by_name: Mapping[str, object]

    def __str__(self) -> str:
        return IN_MEMORY_SOURCE_NAME


DataSource = Path | InMemoryArrays


class TableOptions(NamedTuple):
    """The options for reading a text table. None means that the value is inferred."""

    label_column: str | None = None  # a name, or an index from 0
    ignore_columns: tuple[str, ...] | None = None  # names or indices; ("none",) keeps all columns
    header: bool | None = None  # whether the first row holds names


def parse_source(value: object) -> DataSource:
    """Return the file or the arrays that the option `data` names."""
    if isinstance(value, Mapping):
        return InMemoryArrays(value)
    if hasattr(value, "shape") or isinstance(value, tuple | list):
        raise ValueError('must be a file name, or arrays by name, as in {"x": x, "y": y}')
    return parsing.parse_path(value)
