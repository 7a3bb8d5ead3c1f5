"""Progress reports: a bar on a terminal or in a notebook, and occasional lines in a log."""

import logging
import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm

log = logging.getLogger(__name__)

_BAR_DELAY_SECONDS = 0.25  # a shorter job shows no bar, and does not import tqdm
# The interval between log lines doubles up to the maximum, so that a long job's log stays short.
_INITIAL_LOG_INTERVAL_SECONDS = 5.0
_MAX_LOG_INTERVAL_SECONDS = 600.0


def is_stderr_interactive() -> bool:
    """Return whether stderr is a terminal or a notebook."""
    return sys.stderr is not None and (
        sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    )


class ProgressReporter:
    """Reports progress from `initial_count` to `total_count` of a `unit`, such as "updates"."""

    def __init__(self, unit: str, initial_count: int, total_count: int, is_quiet: bool) -> None:
        self.unit = unit
        self.initial_count = initial_count
        self.total_count = total_count
        self.is_quiet = is_quiet
        self.is_interactive = not is_quiet and is_stderr_interactive()
        self.started_at = time.monotonic()
        self.next_log_seconds = _INITIAL_LOG_INTERVAL_SECONDS  # measured from `started_at`
        self.bar: tqdm[NoReturn] | None = None

    def update(self, completed_count: int) -> None:
        """Move the bar to `completed_count`; without a bar, log a line if its time has come."""
        elapsed_seconds = time.monotonic() - self.started_at
        if self.is_interactive and self.bar is None and elapsed_seconds > _BAR_DELAY_SECONDS:
            from tqdm import tqdm

            self.bar = tqdm(
                total=self.total_count,
                initial=completed_count,
                unit=f" {self.unit}",
                unit_scale=True,
                leave=False,
            )
        has_advanced = completed_count > self.initial_count
        if self.bar is not None:
            self.bar.update(completed_count - self.bar.n)
        elif not self.is_quiet and has_advanced and elapsed_seconds > self.next_log_seconds:
            self.next_log_seconds += min(self.next_log_seconds, _MAX_LOG_INTERVAL_SECONDS)
            self._log_progress(completed_count, elapsed_seconds)

    def _log_progress(self, completed_count: int, elapsed_seconds: float) -> None:
        """Log the completed percentage, and the remaining time at the mean speed so far."""
        seconds_per_unit = elapsed_seconds / (completed_count - self.initial_count)
        remaining = timedelta(
            seconds=round(seconds_per_unit * (self.total_count - completed_count))
        )
        percentage = 100 * completed_count / self.total_count
        log.info("%.1f%% of %.3g %s, %s left", percentage, self.total_count, self.unit, remaining)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
