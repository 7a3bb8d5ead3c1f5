"""Load the text of a table, and find its rows among blank lines and comments.

The text stays in bytes, and each scan of it is guarded by a faster search for a single byte,
because pandas parses a table in little more time than Python takes to decode and split it.
"""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pandas.io.common import get_handle

from ... import resources
from ...errors import BadInput
from .dialect import WHITESPACE, Dialect, infer_dialect
from .values import is_number

COMMENT_MARKS = "#%"
_MEMORY_PER_BYTE = 40  # at worst, each cell becomes a Python string
_SAMPLED_LINES = 20  # enough to infer the dialect
_COMMENT_START = re.compile(rf"[ \t]*[{COMMENT_MARKS}]|sep=.\s*$")  # or Excel's separator line
_MARKED_LINE = re.compile(rf"\n[ \t]*[{COMMENT_MARKS}][^\n]*".encode())
_LONE_CARRIAGE_RETURN = re.compile(rb"\r(?!\n)")


@dataclass(frozen=True)
class TableText:
    """The lines of a table. The body is all that follows its first row."""

    path: Path
    content: bytes  # UTF-8, with the file's line numbers; comments in the body are blanked
    dialect: Dialect
    leading_comments: list[str]
    first_row: list[str]
    first_row_offset: int  # in `content`
    body_offset: int
    is_rewritten: bool = False  # whether the body differs from the file's
    body_comment_count: int = 0

    @property
    def notes(self) -> list[str]:
        """Sentences for the run's header on a decimal comma and on skipped comments."""
        notes = ["Its numbers have a decimal comma."] if self.dialect.decimal == "," else []
        if self.body_comment_count:
            notes.append(f"Comment lines skipped among its rows: {self.body_comment_count:,}.")
        return notes

    def get_row_number(self, offset: int) -> int:
        """Return the line of an offset in `content`, counted from 1 as in an editor."""
        return self.content.count(b"\n", 0, offset) + 1

    def iterate_body(self) -> Iterator[tuple[int, str]]:
        """Yield the row number and the text of each line of the body that pandas does not skip."""
        separator = self.dialect.separator
        padding = " \r\n" if separator == "\t" else " \t\r\n"
        for row_number, line in enumerate(self.open_body(), self.get_row_number(self.body_offset)):
            if (decoded_line := line.decode()).strip(padding):
                yield row_number, decoded_line

    def open_body(self) -> io.BytesIO:
        stream = io.BytesIO(self.content)
        stream.seek(self.body_offset)
        return stream

    def replace_body(self, body: bytes) -> "TableText":
        return replace(self, content=self.content[: self.body_offset] + body, is_rewritten=True)


def load_text(path: Path) -> TableText:
    """Read and decompress a table, and split off its leading comments and its first row."""
    content = _read_bytes(path).removeprefix(codecs.BOM_UTF8)
    if b"\0" in content:
        raise UnicodeError("NUL byte")  # as in UTF-16; pandas would end the cell there
    if is_rewritten := b"\r" in content and bool(_LONE_CARRIAGE_RETURN.search(content)):
        content = _LONE_CARRIAGE_RETURN.sub(b"\n", content)
    sample = _sample_lines(content)
    dialect = infer_dialect(sample)
    cell_count = len(dialect.split_row(sample[-1:]))
    text = _split_first_row(path, content, dialect, cell_count)
    text = _clear_comments(replace(text, is_rewritten=is_rewritten), cell_count)
    _check_quotes(text)
    return _collapse_tabs(text)


def _split_first_row(path: Path, content: bytes, dialect: Dialect, cell_count: int) -> TableText:
    """Split `content` into leading comments, the first row of `cell_count` cells, and the body."""
    stream, comments, offset = io.BytesIO(content), [], 0
    lines = map(bytes.decode, stream)
    for line in lines:
        if _is_comment(line, dialect, cell_count):
            comments.append(line.strip())
        elif any(first_row := dialect.split_row(itertools.chain([line], lines))):
            return TableText(path, content, dialect, comments, first_row, offset, stream.tell())
        offset = stream.tell()
    raise BadInput(f"cannot read {path} as a table: it is empty")


def _read_bytes(path: Path) -> bytes:
    """Return the decompressed content, of which no more is read than could be parsed."""
    max_size = int(max(resources.get_available_memory(), 0) / _MEMORY_PER_BYTE)
    try:
        with get_handle(path.absolute(), "rb", compression="infer", is_text=False) as handles:
            content: bytes = handles.handle.read(max_size + 1)
    except Exception as error:  # each decompressor has its own exception classes
        raise BadInput(f"cannot read {path}: {error}") from error
    if len(content) > max_size:
        text_limit = resources.format_bytes(max_size)
        free_memory = resources.format_bytes(max_size * _MEMORY_PER_BYTE)
        raise BadInput(
            f"{path} has more than {text_limit} of text, whose parsing needs more than the "
            f"{free_memory} of memory that is free; save it as .npz instead"
        )
    return content


def _sample_lines(content: bytes) -> list[str]:
    """Return the first lines that have a cell, preferring those that cannot be comments."""

    def iterate_lines() -> Iterator[str]:
        return (line for line in map(bytes.decode, io.BytesIO(content)) if re.search(r"\w", line))

    unmarked_lines = itertools.filterfalse(_COMMENT_START.match, iterate_lines())
    sample = [*itertools.islice(unmarked_lines, _SAMPLED_LINES)]
    return sample or [*itertools.islice(iterate_lines(), _SAMPLED_LINES)]


def _is_comment(line: str, dialect: Dialect, cell_count: int) -> bool:
    """Return whether a line is a comment, as opposed to a row that begins with #N/A or #1."""
    if not _COMMENT_START.match(line):
        return False
    cells = dialect.split_row([line])
    if len(cells) != cell_count or line.startswith("sep="):
        return True
    if not cells[0].strip(COMMENT_MARKS) and dialect.separator == WHITESPACE:
        return not all(map(is_number, cells[1:]))  # the mark may be a label
    return bool(re.match(rf"[{COMMENT_MARKS}]+ ", cells[0]))


def _clear_comments(text: TableText, cell_count: int) -> TableText:
    """Empty the body's comment lines. pandas' own option would also cut a label such as C#."""
    if all(text.content.find(mark, text.body_offset) < 0 for mark in COMMENT_MARKS.encode()):
        return text
    comment_count = 0

    def clear_comment(match: re.Match[bytes]) -> bytes:
        nonlocal comment_count
        is_comment = _is_comment(match[0][1:].decode(), text.dialect, cell_count)
        comment_count += is_comment
        return b"\n" if is_comment else match[0]

    body = _MARKED_LINE.sub(clear_comment, text.content[text.body_offset - 1 :])[1:]
    if not comment_count:
        return text
    return replace(text.replace_body(body), body_comment_count=comment_count)


def _collapse_tabs(text: TableText) -> TableText:
    """Replace runs of tabs by one if they only align the cells, so that all rows become equal."""
    if text.dialect.separator != "\t" or b"\t\t" not in text.content:
        return text
    body = re.sub(rb"\t\t+", b"\t", text.open_body().read())
    first_row = text.first_row[:1] + [cell for cell in text.first_row[1:] if cell]
    tab_counts = {line.rstrip().count(b"\t") for line in body.splitlines() if line.strip()}
    if tab_counts != {len(first_row) - 1}:
        return text
    return replace(text.replace_body(body), first_row=first_row)


def _check_quotes(text: TableText) -> None:
    """Reject a quoted cell that is unclosed or has text after it: pandas reads "1"2 as 12."""
    if text.content.find(b'"', text.first_row_offset) < 0:
        return
    is_whitespace = text.dialect.separator == WHITESPACE
    boundary = (r" \t" if is_whitespace else re.escape(text.dialect.separator)) + r"\r\n"
    quoted_cell = rf'"[^"]*+(?:""[^"]*+)*+"(?=[ \t]*(?:[{boundary}]|\Z))'
    inner_quote = rf'(?<=[^{boundary} ])"' + ("" if is_whitespace else rf'|(?<=[^{boundary} ] )"')
    valid_text = re.compile(rf'[^"]*+(?:(?:{inner_quote}|{quoted_cell})[^"]*+)*+'.encode())
    match = valid_text.match(text.content, text.first_row_offset)
    if match and match.end() < len(text.content):
        raise BadInput(
            f"cannot read {text.path} as a table: a quoted cell does not end at its closing quote "
            f"in row {text.get_row_number(match.end())}, so check its quotes"
        )
