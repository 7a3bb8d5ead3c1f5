"""The entry point of every GPU kernel: each thread runs the driver for a single student.

In device memory the students' records have the CPU's layout, with one lane per student, so that the
Python side and checkpoints are the same for both devices. A thread copies its student's lane to a
private record of one lane, which lives in registers, trains it, and writes it back. All threads of
a thread group hold identical copies of those scalars.
"""

from collections.abc import Callable
from typing import ClassVar, Generic, NamedTuple, TypeVar

from ...jit.threads import copy_lane, get_thread_index, prevent_hoisting, store_lane
from ...kernels.lanes import KernelShape
from .. import driver
from ..state import EngineArguments, StudentGroup, StudentState

_ArgumentsT = TypeVar("_ArgumentsT", bound=EngineArguments)
_StateT = TypeVar("_StateT", bound=StudentState)


def _skip_transfer(_args: EngineArguments, _state: StudentState, _student: int) -> None:
    """Do nothing. This is the transfer for an engine whose students have only their record."""


class StudentTransfer(NamedTuple, Generic[_ArgumentsT, _StateT]):
    """An engine's functions for moving a student's data outside the record, such as its vectors.

    Each takes the kernel arguments, the thread's private record and the student's index.
    """

    # Copies from device memory to the private record, before the first step of a launch.
    load_student: Callable[[_ArgumentsT, _StateT, int], None] = _skip_transfer
    # Copies back to device memory, after the last step.
    store_student: Callable[[_ArgumentsT, _StateT, int], None] = _skip_transfer


class ThreadArguments(driver.DriverArguments):
    """The kernel arguments of any engine, with the constants of `run_thread`."""

    shape: ClassVar[KernelShape]  # of the private record
    transfer: ClassVar[StudentTransfer[EngineArguments, StudentState]]


def run_thread(args: ThreadArguments) -> None:
    """Kernel entry: train this thread's student from example `args.start` to `args.stop`."""
    student = get_thread_index() // args.shape.thread_group_size
    if student >= args.student_count:  # the last thread block may be only partly used
        return
    record, lane = args.groups[student // args.group_size], student % args.group_size
    state, initial_state = copy_lane(record, lane)
    args.transfer.load_student(args, state, student)
    driver.run_group(args, state, StudentGroup(student, 1, 1, args.n))  # one student in one lane
    # These are recomputed so that they occupy no registers during the training loop.
    student = prevent_hoisting(get_thread_index()) // args.shape.thread_group_size
    record, lane = args.groups[student // args.group_size], student % args.group_size
    args.transfer.store_student(args, state, student)
    store_lane(record, lane, state, initial_state)
