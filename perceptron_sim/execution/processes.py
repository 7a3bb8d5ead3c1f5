"""Forked child processes, for Python code that the global interpreter lock would serialize.

The standard library's pools are unsuitable. The workers of `ProcessPoolExecutor` outlive a killed
parent, and `multiprocessing.Pool` waits forever for the result of a killed worker.
`multiprocessing` is imported only when a child is forked, which saves start-up time.
"""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TypeVar

from ..jit.cache import run_once
from .cancellation import ignore_stop_signals
from .threads import POLL_INTERVAL_SECONDS

T = TypeVar("T")


def can_fork(cpu_count: int) -> bool:
    """Return whether `cpu_count` leaves a CPU for a child, and this process may safely fork one."""
    # A daemonic process, such as a pool's worker, may not have children.
    multiprocessing = sys.modules.get("multiprocessing")
    is_daemon = multiprocessing and multiprocessing.current_process().daemon
    return cpu_count > 1 and sys.platform == "linux" and not is_daemon


@contextmanager
def _run_in_child_process(function: Callable[[], None]) -> Iterator[None]:
    """Call `function` in a forked process, which is killed when the context exits."""
    import multiprocessing

    def run_child() -> None:
        ignore_stop_signals()  # the parent handles them
        function()

    child = multiprocessing.get_context("fork").Process(target=run_child, daemon=True)
    # From Python 3.12 on, forking a process that has threads issues this warning.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    try:
        yield
    finally:
        child.kill()
        child.join()


def map_in_child_processes(
    function: Callable[[int], T],
    indices: Sequence[int],
    process_count: int,
    store_result: Callable[[int, T], None],
    poll: Callable[[], None],
) -> None:
    """Evaluate `function` at each of `indices`, in up to `process_count` forked processes.

    If a fork fails or a child dies, that child's remaining indices are skipped without an error.

    Args:
        store_result: Called in this process with each index and its result, in any order.
        poll: Called periodically in this process. If it raises, the children are killed.
    """
    from multiprocessing.connection import Connection, Pipe, wait

    readers: list[Connection] = []

    def send_results(child_indices: Sequence[int], writer: Connection) -> None:
        # Without these inherited copies, `send` fails and ends the child if the parent is killed.
        for reader in readers:
            reader.close()
        for index in child_indices:
            writer.send((index, function(index)))

    with ExitStack() as stack:
        for offset in range(min(process_count, len(indices))):
            reader, writer = Pipe(duplex=False)
            readers.append(stack.enter_context(reader))
            run_child = partial(send_results, indices[offset::process_count], writer)
            with writer, suppress(OSError):
                stack.enter_context(_run_in_child_process(run_child))
        while readers:
            ready = wait(readers, POLL_INTERVAL_SECONDS)
            for reader in [reader for reader in readers if reader in ready]:
                try:
                    store_result(*reader.recv())
                except (EOFError, OSError):  # the child has exited; OSError if within a message
                    readers.remove(reader)
            poll()


@contextmanager
def compile_in_background(
    key: object, cpu_count: int, compile_kernels: Callable[[], None]
) -> Iterator[None]:
    """Call `compile_kernels` in a child process, to fill the kernel cache while the context lasts.

    The child is forked only the first time that the cache sees `key`, and only if `cpu_count`
    allows it. It is not awaited: any kernel that it has not finished is compiled on first use.
    """

    def compile_ignoring_errors() -> None:
        with suppress(Exception):  # the parent will raise the same error, and report it
            compile_kernels()

    with ExitStack() as stack:
        # A process that has already compiled is faster by itself, since it reuses its functions.
        if can_fork(cpu_count) and "numba" not in sys.modules:
            child = _run_in_child_process(compile_ignoring_errors)
            with suppress(OSError):  # for example, a limit on processes prevents the fork
                run_once(("background compilation", key), partial(stack.enter_context, child))
        yield
