"""Futures that are completed by daemon threads.

`ThreadPoolExecutor` is unsuitable, because the interpreter joins its threads at exit. psim must be
able to exit while a thread is compiling, or is in a user-defined function that never returns.
"""

from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from threading import Thread
from typing import TypeVar

T = TypeVar("T")

# Short enough that a signal or a time limit takes effect without a noticeable delay.
POLL_INTERVAL_SECONDS = 0.02


def submit_to_daemon_thread(function: Callable[[], T]) -> Future[T]:
    """Call `function` in a new daemon thread, and return a future of its result or exception."""
    future: Future[T] = Future()

    def complete_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    # cli.main looks for this name, and skips the interpreter's shutdown if such a thread is alive.
    Thread(target=complete_future, name="psim", daemon=True).start()
    return future


def wait_with_polling(futures: Collection[Future[T]], poll: Callable[[], None]) -> list[T]:
    """Return the results of `futures`, calling `poll` periodically until all are done.

    If `poll` raises an exception, the threads of unfinished futures keep running.
    """
    while wait(futures, POLL_INTERVAL_SECONDS).not_done:
        poll()
    return [future.result() for future in futures]
