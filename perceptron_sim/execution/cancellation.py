"""Stopping a job at a signal or at its time limit.

Computations run in daemon threads, so that the main thread is free to respond and can abandon them.
"""

import math
import signal
import time
from collections.abc import Callable

from .threads import submit_to_daemon_thread, wait_with_polling

# How long a user-defined function may take to return after a stop is requested.
USER_FUNCTION_TIMEOUT_SECONDS = 2.0
STOP_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)
INTERRUPTED_EXIT_CODE = 130  # 128 + SIGINT, as in a shell
_RESUMABLE_EXIT_CODE = 75  # EX_TEMPFAIL of sysexits.h


class StopRequested(Exception):
    """Raised after a signal or the time limit, at a point where a checkpoint can be saved."""


class UserFunctionTimeout(Exception):
    """A user-defined function did not return. The argument says when, as in "after α = 2"."""


def ignore_stop_signals() -> None:
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)


class StopController:
    """Records whether a stop signal has arrived or `time_limit_seconds` have elapsed."""

    def __init__(self, time_limit_seconds: float | None = None) -> None:
        self.deadline = time.monotonic() + (time_limit_seconds or math.inf)
        self.received_signal: signal.Signals | None = None

    def install_signal_handlers(self) -> "StopController":
        """Make `STOP_SIGNALS` request a stop, and return self. Only the command line calls this."""
        for signal_number in STOP_SIGNALS:
            # Under nohup, SIGHUP stays ignored.
            if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:
                signal.signal(signal_number, self._handle_signal)
        return self

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        """Record the first signal, and ignore later ones so that they cannot kill the process."""
        self.received_signal = self.received_signal or signal.Signals(signal_number)
        ignore_stop_signals()  # unlike a handler, SIG_IGN persists through Python's shutdown

    def run_interruptibly(
        self, function: Callable[[], None], timeout_seconds: float = math.inf
    ) -> None:
        """Call `function`, which has no state to save, in a thread that a signal abandons.

        Raises:
            StopRequested: A stop signal arrived before `function` returned.
            UserFunctionTimeout: `function` is still running `timeout_seconds` after the time
                limit, or after its start if that is later.
        """
        deadline = max(self.deadline, time.monotonic()) + timeout_seconds

        def check_for_stop() -> None:
            if self.received_signal:
                raise StopRequested
            if time.monotonic() > deadline:
                raise UserFunctionTimeout("when it is tested before the run")

        wait_with_polling([submit_to_daemon_thread(function)], check_for_stop)

    @property
    def is_requested(self) -> bool:
        """Whether a stop signal has arrived or the time limit has passed."""
        return self.received_signal is not None or time.monotonic() > self.deadline

    @property
    def reason(self) -> str:
        """The cause of the stop, for the message "stopped by …"."""
        return self.received_signal.name if self.received_signal else "the time limit"

    @property
    def exit_code(self) -> int:
        """The exit code of a stopped command, which distinguishes Ctrl-C from other causes."""
        is_interrupted = self.received_signal == signal.SIGINT
        return INTERRUPTED_EXIT_CODE if is_interrupted else _RESUMABLE_EXIT_CODE
