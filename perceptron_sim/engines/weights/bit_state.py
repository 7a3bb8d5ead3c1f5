"""The data layout of the bit pass, the fast engine for one unit with binary inputs.

Inputs are packed as bits, and are processed in *input blocks* of four. A student has two float32
vectors, which one *sweep* per block reads and writes (bit_sweep.py):

- the teacher vector E, of length √N. Each axis is a combination of E and C = (1, …, 1), so E is the
  teacher B itself if there are no clusters. The product of C with an input is a count of bits, so
  the ties of a teacher along C are exact;
- the residual vector P, which holds the part of J that is off the axes.

A float32 J could not resolve an angle of 10⁻⁶ to the teacher. J is therefore represented as

    J = Σ_f axis_offsets[f] · (axis f) + scale · P + √N Σ_j pending_updates[j] · ξ_j

with float64 coefficients. The last sum is over the inputs of the current block, and the next sweep
adds it to P. An occasional *refresh* (bit_maintenance.py) moves P's components along the axes into
the offsets and renormalises P, so that its rounding errors stay small relative to the residual.

Under drift, every second input is not an example but the direction in which the teacher rotates.
The teacher is then represented like the student, and J's offset multiplies E instead of B:

    B = teacher_scale · E + √N Σ_j teacher_updates[j] · ξ_j
"""

from typing import Annotated

from numpy import float32, uint32

from ...jit.records import (
    UNSAVED,
    Array1,
    Array3,
    Array4,
    CountRow,
    IndexRow,
    RecordArray,
    Row,
    Row32,
)
from ..single_unit import SingleUnitState
from .explicit_state import ExplicitArguments, ExplicitState

INPUTS_PER_SWEEP = 4  # the size of an input block

# The indices of a student's two stored vectors, P and E.
RESIDUAL = 0
TEACHER = 1
# The columns of `axis_coefficients`.
E_COEFFICIENT = 0
C_COEFFICIENT = 1
# The buffer that holds the current block's inputs. Buffers 0 and 1 hold the nibbles of even blocks,
# and buffers 2 and 3 those of odd blocks (see bit_sweep.py).
INPUT_BUFFER_INDEX = 4

# With binary inputs J·ξ is often exactly 0, and rounding must not give it a sign. A field counts as
# 0 below these fractions of `scale` and of the last update, which are far above the rounding error
# and far below any nonzero field.
SCALE_TIE_TOLERANCE = 2.0**-16
UPDATE_TIE_TOLERANCE = 2.0**-10
# `scale` follows the norm of J's residual, but must stay positive. Its square is at least this
# fraction of J's squared norm on the axes, and at least this absolute value.
MIN_RELATIVE_SCALE2 = 1e-24
MIN_SCALE2 = 1e-280


class BitPassState(SingleUnitState, ExplicitState):
    """The float64 coefficients of J and B, and what is known about the current input block.

    The inherited `axis_components` and `residual_norm2` are updated by their own recursion in
    float64. P supplies the fields, and only some refreshes recompute those overlaps from it.
    """

    # The coefficients in the module's docstring.
    axis_offsets: Annotated[Row, "axis_count"]
    scale: Row
    pending_updates: Annotated[Row, INPUTS_PER_SWEEP]
    teacher_scale: Row
    teacher_updates: Annotated[Row, INPUTS_PER_SWEEP]
    # Axis f is axis_coefficients[f, E_COEFFICIENT] · E + axis_coefficients[f, C_COEFFICIENT] · C.
    axis_coefficients: Annotated[Row, "axis_count", 2]

    # [vector, input]: the multiples of the previous block's inputs that the sweep adds to P and E.
    sweep_coefficients: Annotated[Row32, 2, INPUTS_PER_SWEEP]
    # [vector, input]: the products of P and E with the inputs, in the encoding that
    # `bit_sweep.get_input_product` reads. For stored examples, those of E are not encoded.
    product_sums: Annotated[Row32, 2, INPUTS_PER_SWEEP]
    # The number of components of each input that are −1. It is filled only if there are clusters.
    negative_counts: Annotated[CountRow, INPUTS_PER_SWEEP]
    # [input, earlier input]: the number of components in which two inputs differ.
    hamming_distances: Annotated[CountRow, INPUTS_PER_SWEEP, INPUTS_PER_SWEEP]
    # For stored examples: their indices in this block and in the next, and this block's labels.
    current_example_indices: Annotated[IndexRow, INPUTS_PER_SWEEP]
    next_example_indices: Annotated[IndexRow, INPUTS_PER_SWEEP]
    labels: Annotated[Row, INPUTS_PER_SWEEP]


class BitPassArguments(ExplicitArguments):
    """The kernel arguments of the bit pass. Vectors are padded, as inputs.py describes."""

    groups: RecordArray[BitPassState]
    vectors: Array3[float32]  # [student, RESIDUAL or TEACHER, component]
    buffers: Array4[uint32]  # [student, buffer, input, word]
    examples: Annotated[Array3[uint32], UNSAVED]  # [student, example, word]
    ones: Annotated[Array1[float32], UNSAVED]  # the vector C, which is 0 in the padding
    component_mask: Annotated[Array1[uint32], UNSAVED]  # a packed input's bits that are not padding
    scratch: Annotated[Array1[float32], UNSAVED]  # one unpacked input
