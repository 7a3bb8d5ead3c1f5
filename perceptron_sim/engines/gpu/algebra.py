"""The `VectorAlgebra` of the general explicit-weight engine on a GPU, which engines/step.py calls.

Each function locates the calling thread's slices of the student's float64 vectors and float32
input, and passes them to weights/student_vectors.py, which has the arithmetic and describes the
rows of the vectors. Slices are in the thread's private record if they fit in registers, and
otherwise in device memory (see thread_groups.py).

All threads of a group compute the same scalars redundantly, so they communicate only to sum dot
products. A `StudentGroup` here is a single student, whose index is `group.first_index`.
"""

from typing import Annotated

from numpy import float32, float64

from ...arrays import Array
from ...jit.records import UNSAVED, Array2, Array3, RecordArray
from ...jit.threads import prevent_hoisting
from .. import noise
from ..state import StudentGroup
from ..weights import student_vectors
from ..weights.inputs import Float32Array, WordArray
from . import thread_slices
from .thread_groups import WORD_BITS
from .thread_slices import LANE, SliceRange, copy_slice, get_memory_slice

# The rows of a thread's inputs: ξ and, only under a spectrum, the direction of the update.
_INPUT_ROW = 0
_DIRECTION_ROW = 1
INPUT_ROW_COUNT = 2


class VectorSliceState(student_vectors.VectorStepState, thread_slices.ThreadState):
    """A thread's private record. Its `local_` arrays are empty if slices are in device memory."""

    local_vectors: Annotated[Array, "explicit_vector_count", "thread_slice_size"]
    local_scratch: Annotated[Array, "vector_count", "thread_slice_size"]
    local_inputs: Annotated[Float32Array, INPUT_ROW_COUNT, "thread_slice_size"]


class VectorSliceArguments(thread_slices.ThreadGroupArguments):
    """The kernel arguments of the general GPU engine. The last dimension has the device layout."""

    groups: RecordArray[VectorSliceState]
    vectors: Array3[float64]  # [student, row, entry]
    inputs: Annotated[Array3[float32], UNSAVED]  # [student, row, entry], if slices are in memory
    scratch: Annotated[Array3[float64], UNSAVED]  # [student, vector, entry], for Gram-Schmidt
    variances: Annotated[Array2[float32], UNSAVED]  # [1, entry]: the spectrum of the inputs


# Access to a thread's slices


def load_student(args: VectorSliceArguments, state: VectorSliceState, student: int) -> None:
    """Load this thread's stream and, if they are held in registers, its slices of the vectors."""
    thread_slices.load_stream(args, state, student)
    memory_slice = get_memory_slice(state, args.vectors[student], float64)
    vector_count = state.shape.explicit_vector_count
    copy_slice(state.local_vectors, memory_slice, vector_count, state.shape.thread_slice_size)


def store_student(args: VectorSliceArguments, state: VectorSliceState, student: int) -> None:
    """Write this thread's stream, and any slices that it holds in registers, to device memory."""
    thread_slices.store_stream(args, state, student)
    memory_slice = get_memory_slice(state, args.vectors[student], float64)
    vector_count = state.shape.explicit_vector_count
    copy_slice(memory_slice, state.local_vectors, vector_count, state.shape.thread_slice_size)


def _get_vectors(args: VectorSliceArguments, state: VectorSliceState, group: StudentGroup) -> Array:
    """Return this thread's slices of all the student's vectors, in registers or in memory."""
    if state.shape.thread_slice_size:
        return state.local_vectors
    return get_memory_slice(state, args.vectors[group.first_index], float64)


def _get_inputs(
    args: VectorSliceArguments, state: VectorSliceState, group: StudentGroup
) -> Float32Array:
    """Return this thread's slices of the input and the update direction, as two rows."""
    if state.shape.thread_slice_size:
        return state.local_inputs
    return get_memory_slice(state, args.inputs[group.first_index], float32)


def _get_scratch(args: VectorSliceArguments, state: VectorSliceState, group: StudentGroup) -> Array:
    """Return this thread's slices of the scratch vectors, in registers or in memory."""
    if state.shape.thread_slice_size:
        return state.local_scratch
    return get_memory_slice(state, args.scratch[group.first_index], float64)


# Inputs


def draw_example(
    args: VectorSliceArguments, state: VectorSliceState, group: StudentGroup, _example_index: int
) -> None:
    """Draw the step's noise, and this thread's slice of the student's input."""
    noise.draw_noise(state, group)
    _draw_input(args, state, group)


def _draw_input(args: VectorSliceArguments, state: VectorSliceState, group: StudentGroup) -> None:
    """Select the example's cluster, and draw this thread's slice of a fresh input from it."""
    cluster = student_vectors.select_cluster(state, LANE)
    span = thread_slices.get_slice_range(args, state)
    xi = _get_inputs(args, state, group)[_INPUT_ROW]
    if state.shape.has_binary_inputs:
        words = thread_slices.get_input_words(args, state, group.first_index)
        thread_slices.draw_bits(state, span, words)
        # An input of cluster 1 is a negated input of cluster 0.
        _unpack_bits(state, span, words, xi, float32(1 - 2 * cluster))
    else:
        thread_slices.draw_normals(state, span, xi)
        if state.shape.cluster_count:
            axes = _get_vectors(args, state, group)
            student_vectors.transform_to_cluster(state, LANE, group.n, cluster, xi, axes)


def _unpack_bits(
    state: VectorSliceState, span: SliceRange, words: WordArray, xi: Float32Array, value: float32
) -> None:
    """Expand `words` to the slice `xi`: `value` for a clear bit, −`value` if set, 0 for padding."""
    for word_index in range(len(words)):
        word = words[word_index]
        for bit_rank in range(thread_slices.get_positions_per_word(state)):
            position = thread_slices.get_position_of_bit(state, bit_rank)
            index = word_index * WORD_BITS + position
            masked_value = thread_slices.mask_padding(state, span, index, value)
            xi[index] = -masked_value if thread_slices.has_bit(word, position) else masked_value


# Fields and norms


def compute_fields(
    args: VectorSliceArguments, state: VectorSliceState, group: StudentGroup
) -> None:
    """Compute the teacher's and the student's fields for the current input."""
    xi = _get_inputs(args, state, group)[_INPUT_ROW]
    student_vectors.compute_fields(state, LANE, group.n, xi, _get_vectors(args, state, group))


def measure_norms(args: VectorSliceArguments, state: VectorSliceState, group: StudentGroup) -> None:
    """Compute each unit's Q and, if the step reads the angle to the teacher, the overlaps too."""
    vectors = _get_vectors(args, state, group)
    student_vectors.measure_norms(state, LANE, group.n, vectors)
    if state.features.reads_angle:
        scratch = _get_scratch(args, state, group)
        student_vectors.measure_overlaps(state, LANE, group.n, vectors, scratch)


def measure_overlaps(
    args: VectorSliceArguments, state: VectorSliceState, group: StudentGroup
) -> None:
    """Compute the student's `axis_components` and `residual_factor`, which the driver records.

    This is rare, so it works in device memory and needs no registers for the scratch vectors.
    """
    student = prevent_hoisting(group.first_index)
    store_student(args, state, student)
    vectors = get_memory_slice(state, args.vectors[student], float64)
    scratch = get_memory_slice(state, args.scratch[student], float64)
    student_vectors.measure_norms(state, LANE, group.n, vectors)
    student_vectors.measure_overlaps(state, LANE, group.n, vectors, scratch)


# Linear combinations


def add_to_batch(args: VectorSliceArguments, state: VectorSliceState, group: StudentGroup) -> None:
    """Add the current example's update to each unit's sum over the mini-batch."""
    unit_vectors = _get_vectors(args, state, group)[state.shape.axis_count :]
    student_vectors.add_to_batch(state, LANE, _compute_direction(args, state, group), unit_vectors)


def update_vectors(
    args: VectorSliceArguments, state: VectorSliceState, group: StudentGroup
) -> None:
    """Apply the step's `update_coefficient` and `mixing` to this thread's slices of the vectors."""
    unit_vectors = _get_vectors(args, state, group)[state.shape.axis_count :]
    direction = _compute_direction(args, state, group)
    student_vectors.update_vectors(state, LANE, group.n, direction, unit_vectors)


def _compute_direction(
    args: VectorSliceArguments, state: VectorSliceState, group: StudentGroup
) -> Float32Array:
    """Return the slice of the update's direction: ξ, times the input variances under a spectrum."""
    inputs = _get_inputs(args, state, group)
    direction = inputs[_DIRECTION_ROW if state.shape.has_spectrum else _INPUT_ROW]
    if state.shape.has_spectrum:
        variances = get_memory_slice(state, args.variances, float32)[0]
        student_vectors.apply_spectrum(direction, variances, inputs[_INPUT_ROW])
    return direction


def rescale_weights(
    args: VectorSliceArguments, state: VectorSliceState, group: StudentGroup
) -> None:
    """Multiply each unit's J by its `rescaling` factor."""
    student_vectors.rescale_weights(state, LANE, _get_vectors(args, state, group))


def rotate_teacher(
    args: VectorSliceArguments, state: VectorSliceState, group: StudentGroup
) -> None:
    """Apply drift: rotate the teacher toward a newly drawn input."""
    _draw_input(args, state, group)
    xi, teacher = _get_inputs(args, state, group)[_INPUT_ROW], _get_vectors(args, state, group)[0]
    student_vectors.rotate_teacher(state, LANE, group.n, xi, teacher)


def scale_vectors(
    args: VectorSliceArguments, state: VectorSliceState, group: StudentGroup, _i: int, factor: float
) -> None:
    """Multiply the student's vectors, except the axes, by `factor`."""
    student_vectors.scale_vectors(state, LANE, _get_vectors(args, state, group), factor)
