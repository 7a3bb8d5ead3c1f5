"""Standard output and error streams that do not abort a run when they are closed or hung up."""

import errno
import io
import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2
# A pipe was closed (as by `head`), the terminal hung up, or the descriptor is not open for writing.
_NO_READER_ERRORS = (errno.EPIPE, errno.EIO, errno.EBADF)


class _ErrorSuppressingFile(io.FileIO):
    """A standard stream that discards what it cannot write."""

    def write(self, data: "ReadableBuffer") -> int:
        """Write `data`, ignoring all errors on stderr, and those on stdout if it has no reader."""
        try:
            return super().write(data)
        except OSError as error:
            # A table that a full disk has truncated must still be reported as an error.
            if self.fileno() == _STDOUT_DESCRIPTOR and error.errno not in _NO_READER_ERRORS:
                raise
            return memoryview(data).nbytes


def wrap_standard_streams() -> None:
    """Replace sys.stdout and sys.stderr by streams that tolerate write and encoding errors."""
    # Open /dev/null on any closed standard descriptor, which a result file would otherwise receive.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR_DESCRIPTOR:
        pass
    os.close(descriptor)
    for descriptor, name in ((_STDOUT_DESCRIPTOR, "stdout"), (_STDERR_DESCRIPTOR, "stderr")):
        file = _ErrorSuppressingFile(descriptor, "w", closefd=False)
        stream = io.TextIOWrapper(
            io.BufferedWriter(file),
            encoding=getattr(getattr(sys, name), "encoding", "utf-8"),
            errors="backslashreplace",
            line_buffering=descriptor == _STDERR_DESCRIPTOR or file.isatty(),
        )
        setattr(sys, name, stream)
