"""Leases, which keep two jobs from resuming the same checkpoint.

They use no file locks, which a cluster's file system may lack.
"""

import glob
import itertools
import os
import time
from contextlib import suppress
from pathlib import Path

from ..files import get_process_tag, has_process_exited

_RENEWAL_INTERVAL_SECONDS = 10.0
# A lease of another host expires without a renewal in this time. It spans many renewal intervals.
_LEASE_TIMEOUT_SECONDS = 120.0


class Lease:
    """A hidden file .CHECKPOINT.GENERATION.claim, which holds its owner's host and process id.

    An expired lease is not replaced, which would be a race. It is superseded by a file with the
    next generation number, which only one job can create.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._renewed_at = time.monotonic()

    @classmethod
    def acquire(cls, checkpoint_path: Path) -> "Lease | None":
        """Return a lease on `checkpoint_path`, or None if another job holds an active one."""
        for generation in itertools.count():
            path = checkpoint_path.with_name(f".{checkpoint_path.name}.{generation}.claim")
            try:
                with path.open("x") as file:
                    file.write(get_process_tag())
                break
            except FileExistsError:
                if _is_lease_active(path):
                    return None
            except OSError:  # the directory is not writable, which check_writable will report
                break
        return cls(path)

    def renew(self) -> None:
        """Update the file's modification time, at most once in each renewal interval."""
        if time.monotonic() > self._renewed_at + _RENEWAL_INTERVAL_SECONDS:
            self._renewed_at = time.monotonic()
            with suppress(OSError):
                os.utime(self.path)

    def release(self) -> None:
        """Delete the files of this lease and of all other generations."""
        prefix, _generation, _suffix = self.path.name.rsplit(".", 2)
        with suppress(OSError):
            for path in self.path.parent.glob(f"{glob.escape(prefix)}.*.claim"):
                path.unlink(missing_ok=True)


def _is_lease_active(path: Path) -> bool:
    """Return whether the lease's owner is running on this host, or has renewed it from another.

    An unreadable lease counts as active.
    """
    try:
        host, _, pid = path.read_text().partition("-")
        is_expired = time.time() - path.stat().st_mtime > _LEASE_TIMEOUT_SECONDS
    except OSError:
        return True
    local_host = get_process_tag().partition("-")[0]
    if pid and host == local_host:
        return not has_process_exited(host, int(pid))
    return not is_expired
