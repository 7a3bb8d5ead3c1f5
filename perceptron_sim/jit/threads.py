"""GPU-only primitives. backend/thread_intrinsics.py has their compiled implementations.

All threads of a launch run the same code. A *thread group* consists of consecutive threads that
cooperate on one task. Its size is a power of two.
"""

from typing import TypeVar

import numpy as np

from .records import RecordT

ScalarTupleT = TypeVar("ScalarTupleT")  # A tuple of scalars of one type.
IntegerT = TypeVar("IntegerT", int, np.uint64)
WARP_SIZE = 32  # The number of threads that execute in lockstep and can exchange registers.


def get_thread_index() -> int:
    """Return the index of the calling thread among all threads of the launch."""
    raise NotImplementedError("this primitive is only available in GPU kernels")


def prevent_hoisting(number: IntegerT) -> IntegerT:
    """Return `number` through an optimisation barrier.

    Without it the compiler hoists expressions that depend on `number` out of all loops, and their
    results occupy registers throughout.
    """
    raise NotImplementedError("this primitive is only available in GPU kernels")


def count_bits(word: np.uint64) -> int:
    """Return the number of set bits in `word`."""
    raise NotImplementedError("this primitive is only available in GPU kernels")


def sum_over_thread_group(numbers: ScalarTupleT, group_size: int) -> ScalarTupleT:
    """Return each of `numbers` summed over the thread group, bit-identical in all its threads.

    All `group_size` threads must call it together. A group larger than a warp must be a full block.
    """
    raise NotImplementedError("this primitive is only available in GPU kernels")


def copy_lane(record: RecordT, lane: int) -> tuple[RecordT, RecordT]:
    """Return two thread-local copies of lane `lane` of `record`, as records with one lane.

    `record` has the kernel's "memory_shape", and the copies have its "shape". Only their persistent
    rows are initialized. The caller modifies one copy and passes both to `store_lane`. They stay in
    registers as long as every index into them is a constant after loop unrolling.
    """
    raise NotImplementedError("this primitive is only available in GPU kernels")


def store_lane(record: RecordT, lane: int, current: RecordT, original: RecordT) -> None:
    """Write the persistent rows of `current` back to lane `lane` of `record`.

    An element is skipped if the compiler can prove that it equals its value in `original`.
    """
    raise NotImplementedError("this primitive is only available in GPU kernels")
