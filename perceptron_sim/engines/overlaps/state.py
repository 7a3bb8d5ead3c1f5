"""The record of the general overlap engine. algebra.py defines the symbols."""

from typing import Annotated

from ...jit.records import Row, ScratchRow
from ..step_state import StepState
from .variates import VariateState


class ChainState(StepState, VariateState):
    """The rows that the Markov chain adds to those of any general engine."""

    example_spread: ScratchRow  # the standard deviation of the example's cluster
    example_on_axes: Annotated[ScratchRow, "axis_count"]  # ζ
    example_residual: Annotated[ScratchRow, "vector_count"]  # z
    example_tail: ScratchRow  # the length of the example's part outside the axes and the span of L

    # The current Givens rotation.
    cosine: ScratchRow
    sine: ScratchRow
    # For each row of L, one element outside the triangle that a rotation will eliminate.
    fill_in: Annotated[ScratchRow, "vector_count"]
    # A temporary copy of one column of a unit's vectors, while they are being mixed.
    mixed_column: Annotated[ScratchRow, "vectors_per_unit"]

    # Each unit's sums over the current batch, which batches.py explains.
    sum_on_axes: Annotated[Row, "batched_unit_count", "axis_count"]
    sum_residual: Annotated[Row, "batched_unit_count", "batched_unit_count"]
    # The lower triangle of their covariance, which its Cholesky factor replaces at a batch's end.
    sum_covariance: Annotated[Row, "batched_unit_count", "batched_unit_count"]
    bartlett_factor: Annotated[ScratchRow, "batched_unit_count", "batched_unit_count"]
