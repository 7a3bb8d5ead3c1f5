"""Kernel arguments and state that all explicit-weight engines share.

The arguments hold each student's random streams for inputs and, if examples are stored, their
metadata and presentation order. Each engine declares the array of stored inputs itself, because one
reads them as float32 and the other as packed bits.
"""

from typing import Annotated

from numpy import float64, int32, uint64

from ...jit.records import UNSAVED, Array2, Array3, Row
from ...kernels.randomness import draw_word
from ..state import EngineArguments, StudentState

# The values of the parameter `order`. A kernel receives the index of one as `order_index`.
EXAMPLE_ORDERS = ("random", "shuffled", "fixed")
_RANDOM_ORDER = EXAMPLE_ORDERS.index("random")
_FIXED_ORDER = EXAMPLE_ORDERS.index("fixed")

# The columns of `example_metadata`: an example's noisy label and, for the bit pass only, the dot
# product of its input with the stored teacher vector.
LABEL_COLUMN = 0
TEACHER_PRODUCT_COLUMN = 1
METADATA_COLUMN_COUNT = 2


class ExplicitArguments(EngineArguments):
    """The kernel arguments that concern inputs and stored examples."""

    streams: Array3[uint64]  # [student, row, stream], as inputs.py describes
    # [student, example, column]. It is regenerated from the seed, so checkpoints omit it.
    example_metadata: Annotated[Array3[float64], UNSAVED]
    order_index: int  # an index into EXAMPLE_ORDERS
    permutations: Array2[int32]  # [student, position in the epoch], for the shuffled order


class ExplicitState(StudentState):
    """The row that explicit binary inputs add to a student's state."""

    # The probability that a component's sign is opposite to that of its cluster's centre.
    minority_probability: Row


def select_next_example(
    args: ExplicitArguments, state: StudentState, i: int, student: int, example_index: int
) -> int:
    """Return the index of the stored example that `student`, in lane `i`, learns from next.

    `example_index` counts the examples presented so far. Call this exactly once for each value, in
    increasing order, because it advances the lane's generator and the student's permutation.
    """
    stored_count = args.example_metadata.shape[1]
    if args.order_index == _FIXED_ORDER:
        return example_index % stored_count
    # The top 53 bits of a random word give a uniform float64 in [0, 1).
    uniform = (draw_word(state.generator, i) >> uint64(11)) * 2.0**-53
    if args.order_index == _RANDOM_ORDER:
        return int(uniform * stored_count)
    # The shuffled order performs one swap of the Fisher-Yates shuffle for each example.
    order, position = args.permutations[student], example_index % stored_count
    swap_position = position + int(uniform * (stored_count - position))
    order[position], order[swap_position] = order[swap_position], order[position]
    return int(order[position])
