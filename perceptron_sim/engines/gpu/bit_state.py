"""The data layout of the bit pass on a GPU.

A student is represented as weights/bit_state.py describes, with two differences. The float32
vectors P and E are distributed over a thread group (thread_groups.py), and an input block is a
single input, whose update is applied to P within the same step.
"""

from typing import Annotated

from ...jit.records import SCRATCH, CountRow, RecordArray, Row32, ScratchRow
from ..weights.bit_state import INPUTS_PER_SWEEP, BitPassArguments, BitPassState
from ..weights.inputs import Float32Array
from . import thread_slices


class BitSliceState(BitPassState, thread_slices.ThreadState):
    """A thread's private record in the bit pass."""

    # These rows are redeclared as scratch, since no block outlasts a step. They then need not be
    # loaded, stored or kept in registers between steps.
    pending_updates: Annotated[ScratchRow, INPUTS_PER_SWEEP]
    sweep_coefficients: Annotated[Row32, SCRATCH, 2, INPUTS_PER_SWEEP]
    product_sums: Annotated[Row32, SCRATCH, 2, INPUTS_PER_SWEEP]
    negative_counts: Annotated[CountRow, SCRATCH, INPUTS_PER_SWEEP]
    # This one is recomputed from `residual_norm2` whenever it is recorded.
    residual_factor: Annotated[ScratchRow, 1, 1]

    # The thread's slices of P and E. The array is empty if slices are in device memory.
    local_vectors: Annotated[Float32Array, 2, "thread_slice_size"]


class BitSliceArguments(BitPassArguments, thread_slices.ThreadGroupArguments):
    """The kernel arguments of the bit pass, with `vectors` and `ones` in the device layout."""

    groups: RecordArray[BitSliceState]  # type: ignore[assignment]
