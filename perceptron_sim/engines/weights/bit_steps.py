"""The training loop of the bit pass: one sweep over the vectors for every four inputs.

bit_state.py defines the vectors P and E and their coefficients. For each block of four inputs:

1. `_begin_block` draws or fetches the inputs. A sweep (bit_sweep.py) then adds the previous block's
   updates to P, and computes the products of the new inputs with P and E.
2. `learn_example` takes one step per input, using only scalars, so it is vectorised across lanes.
   The updates of earlier inputs in the block are not yet in P. They enter the field through the
   exact products ξ_i·ξ_j = N − 2 · (Hamming distance).
3. `bit_maintenance.finish_block` prepares the next sweep, and refreshes P if necessary.

`j` is the index of an input within its block.
"""

import math

from numpy import uint64

from ...arrays import CACHE_LINE_BYTES
from ...jit.primitives import (
    for_each_lane,
    for_each_lane_interleaved,
    get_address,
    prefetch,
    view_memory,
)
from .. import noise, single_unit
from ..single_unit import ExampleResidual
from ..state import StudentGroup
from . import bit_maintenance, inputs
from .bit_state import (
    C_COEFFICIENT,
    E_COEFFICIENT,
    INPUT_BUFFER_INDEX,
    INPUTS_PER_SWEEP,
    RESIDUAL,
    SCALE_TIE_TOLERANCE,
    TEACHER,
    UPDATE_TIE_TOLERANCE,
    BitPassArguments,
    BitPassState,
)
from .bit_sweep import get_input_product, make_nibbles, sweep_vectors
from .explicit_state import LABEL_COLUMN, TEACHER_PRODUCT_COLUMN, select_next_example
from .inputs import STREAM_COUNT, STREAM_ROW_COUNT

# A squared norm below this fraction of the last update's squared norm is rounding error.
_CANCELLATION_TOLERANCE = 2.0**-20
# How much of a stored input is prefetched. The hardware prefetcher takes over after that.
_PREFETCH_BYTES = 256


def run_steps(
    args: BitPassArguments, state: BitPassState, group: StudentGroup, start: int, stop: int
) -> None:
    """Train each student of `group` on the examples with indices from `start` to `stop` − 1."""
    # Under drift, each example is followed by an input toward which the teacher rotates.
    inputs_per_step = 2 if state.features.has_drift else 1
    for example_index in range(start, stop):
        input_index = inputs_per_step * example_index
        j = input_index % INPUTS_PER_SWEEP
        if j == 0:
            _begin_block(args, state, group, example_index, input_index // INPUTS_PER_SWEEP & 1)
        noise.draw_noise(state, group)
        for_each_lane_interleaved(
            learn_example, group.lane_count, (state, group.n, example_index, j)
        )
        if state.features.has_drift:
            for_each_lane(_rotate_teacher, group.lane_count, (state, group.n, j + 1))
        if j == INPUTS_PER_SWEEP - inputs_per_step:
            bit_maintenance.finish_block(args, state, group, example_index + 1)


def _begin_block(
    args: BitPassArguments,
    state: BitPassState,
    group: StudentGroup,
    example_index: int,
    parity: int,
) -> None:
    """Obtain each student's next four inputs, from `example_index` on, and sweep its vectors.

    Each phase has its own loop over the students, so that the processor can overlap their work.
    `parity` is the block's number modulo 2, and selects the buffer for its nibbles.
    """
    for i in range(group.student_count):
        if state.shape.stores_examples:
            _fetch_inputs(args, state, i, group.first_index + i, example_index)
        else:
            _draw_inputs(args, state, i, group.first_index + i)
    for i in range(group.student_count):
        make_nibbles(args, state, i, group.first_index + i, parity)
    for i in range(group.student_count):
        student = group.first_index + i
        if state.shape.stores_examples:
            _select_examples(args, state, i, student, example_index + INPUTS_PER_SWEEP)
        sweep_vectors(args, state, i, student, parity)
    for_each_lane(_clear_pending_updates, group.lane_count, (state,))


def _clear_pending_updates(i: int, state: BitPassState) -> None:
    """Reset lane `i`'s pending updates to 0, after the sweep has added them to the vectors."""
    for j in range(INPUTS_PER_SWEEP):
        state.pending_updates[j, i] = state.teacher_updates[j, i] = 0.0


def _draw_inputs(args: BitPassArguments, state: BitPassState, i: int, student: int) -> None:
    """Draw a block of packed inputs into the input buffer of `student`, who is in lane `i`.

    With clusters, all are drawn from cluster 0. `learn_example` negates those of cluster 1.
    """
    chunk_count = INPUTS_PER_SWEEP * len(args.component_mask) // inputs.CHUNK_WORDS
    buffer_address = get_address(args.buffers[student, INPUT_BUFFER_INDEX])
    chunks = view_memory(buffer_address, (chunk_count, STREAM_COUNT), uint64)
    streams_address = get_address(args.streams[student])
    streams = view_memory(streams_address, (STREAM_ROW_COUNT, STREAM_COUNT), uint64)
    if state.shape.cluster_count:
        inputs.draw_biased_words(streams, chunks, state.minority_probability[i])
    else:
        inputs.draw_words(streams, chunks)


def _select_examples(
    args: BitPassArguments, state: BitPassState, i: int, student: int, example_index: int
) -> None:
    """Select and prefetch the stored examples of the block that begins at `example_index`."""
    for j in range(INPUTS_PER_SWEEP):
        index = select_next_example(args, state, i, student, example_index + j)
        state.next_example_indices[j, i] = index
        prefetch(get_address(args.example_metadata[student, index]))
        input_bytes = 4 * len(args.component_mask)
        for offset in range(0, min(input_bytes, _PREFETCH_BYTES), CACHE_LINE_BYTES):
            prefetch(get_address(args.examples[student, index]) + uint64(offset))


def _fetch_inputs(
    args: BitPassArguments, state: BitPassState, i: int, student: int, example_index: int
) -> None:
    """Make current the stored examples that were selected for lane `i` during the previous block.

    This copies their indices, labels and precomputed products with the teacher vector to `state`.
    """
    if example_index == 0:
        _select_examples(args, state, i, student, example_index)
    for j in range(INPUTS_PER_SWEEP):
        state.current_example_indices[j, i] = index = state.next_example_indices[j, i]
        metadata = args.example_metadata[student, index]
        state.labels[j, i] = metadata[LABEL_COLUMN]
        state.product_sums[TEACHER, j, i] = metadata[TEACHER_PRODUCT_COLUMN]


def learn_example(i: int, state: BitPassState, n: int, example_index: int, j: int) -> None:
    """Take one learning step in lane `i` on input `j` of the current block.

    This updates the overlaps and the coefficients that represent J. The vector P is not touched:
    the multiple of the input that J gains is left in `pending_updates[j]`.
    """
    sign = 1.0  # −1 for an example of cluster 1, whose input is the negated drawn input
    if state.shape.stores_examples:
        state.example_label[i] = state.labels[j, i]
    else:
        if state.shape.cluster_count > 1:
            sign = -1.0 if noise.is_cluster_at_least(state, i, 1) else 1.0
        if state.shape.is_labelled:
            state.example_label[i] = sign * state.cluster_target[0, i]
    residual = _project_example(state, i, n, j, sign)
    tie_tolerance = (
        SCALE_TIE_TOLERANCE * state.scale[i] + UPDATE_TIE_TOLERANCE * state.last_update_size[i]
    )
    decay_factor, coefficient = single_unit.apply_update(
        state, i, n, example_index, residual, tie_tolerance, True
    )
    if state.features.has_mixing or state.features.has_rescaling:
        _scale_coefficients(state, i, decay_factor, state.shape.input_block_size - 1)
    update_size = abs(coefficient) if coefficient != 0 else state.last_update_size[i]
    state.pending_updates[j, i], state.last_update_size[i] = sign * coefficient, update_size
    _clear_rounding_residue(state, i, _CANCELLATION_TOLERANCE * n * coefficient * coefficient)


def _project_example(state: BitPassState, i: int, n: int, j: int, sign: float) -> ExampleResidual:
    """Split ξ = sign · (input `j`) of lane `i` into its components on the axes and its residual.

    The components are written to `example_on_axes`. Everything is computed from the sweep's
    products and bit counts, without reading a vector.

    Returns:
        The residual's product with J/√N, and its squared norm.
    """
    inverse_root_n = math.sqrt(1 / n)
    if state.shape.stores_examples:
        e_field = state.product_sums[TEACHER, j, i] * inverse_root_n
    else:
        e_field = get_input_product(state, TEACHER, j, i) * inverse_root_n
    c_field = 0.0
    if state.shape.cluster_count:
        negative_count = state.negative_counts[j, i]
        c_field = (n - 2.0 * negative_count) * inverse_root_n
        # The inputs ±C are exactly orthogonal to E, whatever float32 rounding gives.
        e_field = 0.0 if (negative_count == 0) | (negative_count == n) else e_field

    student_product = state.scale[i] * inverse_root_n * get_input_product(state, RESIDUAL, j, i)
    drift_field = 0.0  # (B − E)·ξ/√N, the part of the teacher's field that E does not yet hold
    # The trip count is a constant. That is correct because the updates from j on are still 0.
    for earlier in range(state.shape.input_block_size - 1):
        input_product = n - 2.0 * state.hamming_distances[j, earlier, i]
        student_product += state.pending_updates[earlier, i] * input_product
        drift_field += state.teacher_updates[earlier, i] * input_product

    norm2 = n * 1.0
    for f in range(state.shape.axis_count):
        component = e_field
        if state.shape.cluster_count:
            component = (
                state.axis_coefficients[f, E_COEFFICIENT, i] * e_field
                + state.axis_coefficients[f, C_COEFFICIENT, i] * c_field
            )
        # Subtract what P and the pending updates have along this axis, to leave J's residual.
        student_product -= (state.axis_components[0, f, i] - state.axis_offsets[f, i]) * component
        if state.features.has_drift:
            drift_field += (state.teacher_scale[i] - 1) * component
            student_product -= state.axis_components[0, f, i] * drift_field
            component += drift_field
        norm2 -= component * component
        state.example_on_axes[f, i] = sign * component
    return ExampleResidual(sign * student_product, norm2 if norm2 > 0 else 0.0)


def _clear_rounding_residue(state: BitPassState, i: int, noise_floor: float) -> None:
    """Set to exactly 0 the parts of lane `i`'s J that the last update cancelled up to rounding.

    The residual is cleared if its squared norm is below `noise_floor`. The components on the axes
    are cleared if Q is below `noise_floor` by another factor of _CANCELLATION_TOLERANCE.
    """
    if state.residual_norm2[i] < noise_floor:
        state.residual_norm2[i] = 0.0
    q = bit_maintenance.compute_axis_norm2(state, i) + state.residual_norm2[i]
    has_cancelled = q < _CANCELLATION_TOLERANCE * noise_floor
    for f in range(state.shape.axis_count):
        state.axis_components[0, f, i] = 0.0 if has_cancelled else state.axis_components[0, f, i]


def _rotate_teacher(i: int, state: BitPassState, n: int, j: int) -> None:
    """Apply drift in lane `i`: rotate the teacher toward the part of input `j` orthogonal to it.

    The change B ← teacher_factor · B + input_factor · √N ξ is recorded in `teacher_scale` and
    `teacher_updates`. The next sweep applies it to the vector E.
    """
    residual = _project_example(state, i, n, j, 1.0)
    inverse_norm = 1 / math.sqrt(residual.norm2)
    single_unit.rotate_teacher(state, i, residual.student_product * inverse_norm)
    input_factor = state.drift_sine[i] * inverse_norm
    teacher_factor = state.drift_cosine[i] - input_factor * state.example_on_axes[0, i]
    for earlier in range(INPUTS_PER_SWEEP - 1):
        state.teacher_updates[earlier, i] *= teacher_factor
    state.teacher_scale[i] *= teacher_factor
    state.teacher_updates[j, i] = input_factor


def _scale_coefficients(state: BitPassState, i: int, factor: float, pending_count: int) -> None:
    """Multiply J's coefficients in lane `i` by `factor`, without touching a vector.

    They are `scale`, `axis_offsets` and the first `pending_count` of the `pending_updates`.
    """
    state.scale[i] *= factor
    for f in range(state.shape.axis_count):
        state.axis_offsets[f, i] *= factor
    for j in range(pending_count):
        state.pending_updates[j, i] *= factor


def scale_vectors(
    args: BitPassArguments, state: BitPassState, group: StudentGroup, i: int, factor: float
) -> None:
    """Multiply J in lane `i` by `factor`. Only its coefficients change, and not the vector P."""
    single_unit.scale_vectors(args, state, group, i, factor)
    _scale_coefficients(state, i, factor, state.shape.input_block_size)
