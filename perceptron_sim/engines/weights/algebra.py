"""The `VectorAlgebra` of the general explicit-weight engine on a CPU, which engines/step.py calls.

Each public function loops over the students of a group, locates a student's vectors and input, and
calls student_vectors.py, which has the arithmetic and describes the rows of `vectors`. Only the
scalar parts of a step are vectorised across lanes. These loops are vectorised across components.

Every student has its vectors in two precisions, `args.vectors` and `args.vectors32`, and
`state.uses_float32` says which is current. Twice as many float32 components fit in the L1 cache, so
a student starts in float32 if its model permits. It switches to float64 permanently once its
updates become too small for float32 to resolve, or when it is rescaled.
"""

import math
from typing import Annotated

from numpy import float32, float64, uint64

from ...arrays import CACHE_LINE_BYTES
from ...jit.primitives import get_address, prefetch, view_memory
from ...jit.records import UNSAVED, Array1, Array2, Array3, IndexRow, RecordArray, Row
from .. import noise
from ..state import StudentGroup
from . import inputs, student_vectors
from .explicit_state import LABEL_COLUMN, ExplicitArguments, select_next_example
from .inputs import Float32Array
from .vector_arithmetic import set_multiple

# The number of examples between checks of whether float32 is still precise enough for a student.
_PRECISION_CHECK_STEPS = 256
# The smallest update, relative to a typical component, that is applied in float32. Its rounding
# error is 0.2%, and unbiased.
_MIN_FLOAT32_UPDATE = 2.0**-16
# The range of a typical component within which its square is safely a normal float32.
_MIN_FLOAT32_COMPONENT = 1e-10
_MAX_FLOAT32_COMPONENT = 1e10
# How much of the next stored input is prefetched. The hardware prefetcher takes over after that.
_PREFETCH_BYTES = 4096


class WeightsState(student_vectors.VectorStepState):
    """The rows that the CPU engine adds for stored examples and for its two precisions."""

    current_example_index: IndexRow  # of the stored example that this step presents
    next_example_index: IndexRow  # of the one that the next step presents
    uses_float32: Row  # 1 while `vectors32` is current, and 0 once `vectors` is


class WeightsArguments(ExplicitArguments):
    """The kernel arguments of the general CPU engine. The last dimension is always padded."""

    groups: RecordArray[WeightsState]
    vectors: Array3[float64]  # [student, row, component]
    vectors32: Array3[float32]  # the same in float32
    # [student, example, component]. A data file has one set of examples, which all students share.
    examples: Annotated[Array3[float32], UNSAVED]
    variances: Annotated[Array1[float32], UNSAVED]  # of the input components, under a spectrum
    inputs: Annotated[Array2[float32], UNSAVED]  # [lane, component], plus a last row of scratch
    scratch: Annotated[Array2[float64], UNSAVED]  # [vector, component], for Gram-Schmidt


# Inputs


def draw_example(
    args: WeightsArguments, state: WeightsState, group: StudentGroup, example_index: int
) -> None:
    """Draw the step's noise, and draw or fetch the input of each student in `group`.

    At regular values of `example_index`, this also checks whether float32 is still precise enough.
    """
    noise.draw_noise(state, group)
    for i in range(group.student_count):
        student = group.first_index + i
        if state.shape.stores_examples:
            _fetch_input(args, state, i, student, example_index)
        else:
            _draw_input(args, state, i, student)
        if state.uses_float32[i] and example_index % _PRECISION_CHECK_STEPS == 0 and example_index:
            _check_precision(args, state, i, student)


def _get_input(args: WeightsArguments, state: WeightsState, i: int, student: int) -> Float32Array:
    """Return the current input ξ of `student`, who is in lane `i`."""
    if state.shape.stores_examples:
        return _get_stored_input(args, student, state.current_example_index[i])
    return args.inputs[i]


def _get_stored_input(args: WeightsArguments, student: int, index: int) -> Float32Array:
    """Return input `index` of the student's training set, or of the one set of a data file."""
    return args.examples[min(student, len(args.examples) - 1), index]


def _draw_input(args: WeightsArguments, state: WeightsState, i: int, student: int) -> None:
    """Select the cluster of lane `i`'s example, and draw a fresh input into `args.inputs[i]`."""
    streams, xi, scratch = args.streams[student], args.inputs[i], args.inputs[-1]
    cluster = student_vectors.select_cluster(state, i)
    if state.shape.has_binary_inputs:
        chunk_count = inputs.count_chunks(len(xi))
        words = view_memory(get_address(scratch), (chunk_count, inputs.STREAM_COUNT), uint64)
        if state.shape.cluster_count:
            inputs.draw_biased_words(streams, words, state.minority_probability[i])
        else:
            inputs.draw_words(streams, words)
        # An input of cluster 1 is a negated input of cluster 0.
        inputs.unpack_bits(get_address(scratch), xi, args.n, float32(1 - 2 * cluster))
    else:
        inputs.draw_normals(streams, xi, args.n, scratch)
        if state.shape.cluster_count:
            axes = args.vectors32[student]
            student_vectors.transform_to_cluster(state, i, args.n, cluster, xi, axes)


def _fetch_input(
    args: WeightsArguments, state: WeightsState, i: int, student: int, example_index: int
) -> None:
    """Advance lane `i` to its next stored example, and set `example_label` to that one's label.

    Examples are selected one step ahead, so that their inputs can be prefetched from memory.
    """
    if example_index == 0:
        state.next_example_index[i] = select_next_example(args, state, i, student, 0)
    state.current_example_index[i] = state.next_example_index[i]
    state.next_example_index[i] = select_next_example(args, state, i, student, example_index + 1)
    metadata = args.example_metadata[student, state.current_example_index[i]]
    state.example_label[i] = metadata[LABEL_COLUMN]
    next_input = _get_stored_input(args, student, state.next_example_index[i])
    for offset in range(0, min(4 * len(next_input), _PREFETCH_BYTES), CACHE_LINE_BYTES):
        prefetch(get_address(next_input) + uint64(offset))


# Fields and norms


def compute_fields(args: WeightsArguments, state: WeightsState, group: StudentGroup) -> None:
    """Compute each student's teacher and student fields for its current input."""
    for i in range(group.student_count):
        student = group.first_index + i
        xi = _get_input(args, state, i, student)
        if state.uses_float32[i]:
            student_vectors.compute_fields(state, i, group.n, xi, args.vectors32[student])
        else:
            student_vectors.compute_fields(state, i, group.n, xi, args.vectors[student])


def measure_norms(args: WeightsArguments, state: WeightsState, group: StudentGroup) -> None:
    """Compute each unit's Q and, if the step reads the angle to the teacher, the overlaps too."""
    for i in range(group.student_count):
        student = group.first_index + i
        if state.uses_float32[i]:
            student_vectors.measure_norms(state, i, group.n, args.vectors32[student])
        else:
            student_vectors.measure_norms(state, i, group.n, args.vectors[student])
        if state.features.reads_angle:
            _measure_lane_overlaps(args, state, i, student)


def measure_overlaps(args: WeightsArguments, state: WeightsState, group: StudentGroup) -> None:
    """Compute each student's `axis_components` and `residual_factor`, which the driver records."""
    measure_norms(args, state, group)
    for i in range(group.student_count):
        _measure_lane_overlaps(args, state, i, group.first_index + i)


def _measure_lane_overlaps(
    args: WeightsArguments, state: WeightsState, i: int, student: int
) -> None:
    """Compute lane `i`'s `axis_components` and `residual_factor`, always in float64."""
    _copy_from_float32(args, state, i, student)
    student_vectors.measure_overlaps(state, i, args.n, args.vectors[student], args.scratch)


# Linear combinations


def add_to_batch(args: WeightsArguments, state: WeightsState, group: StudentGroup) -> None:
    """Add the current example's update to each unit's sum over the mini-batch."""
    for i in range(group.student_count):
        student, first_row = group.first_index + i, state.shape.axis_count
        direction = _compute_direction(args, state, i, student)
        if state.uses_float32[i]:
            student_vectors.add_to_batch(state, i, direction, args.vectors32[student, first_row:])
        else:
            student_vectors.add_to_batch(state, i, direction, args.vectors[student, first_row:])


def update_vectors(args: WeightsArguments, state: WeightsState, group: StudentGroup) -> None:
    """Apply the step's `update_coefficient` and `mixing` to the vectors of every student."""
    for i in range(group.student_count):
        student, first_row = group.first_index + i, state.shape.axis_count
        direction = _compute_direction(args, state, i, student)
        if state.uses_float32[i]:
            unit_vectors32 = args.vectors32[student, first_row:]
            student_vectors.update_vectors(state, i, group.n, direction, unit_vectors32)
        else:
            unit_vectors = args.vectors[student, first_row:]
            student_vectors.update_vectors(state, i, group.n, direction, unit_vectors)


def _compute_direction(
    args: WeightsArguments, state: WeightsState, i: int, student: int
) -> Float32Array:
    """Return the direction of lane `i`'s update: ξ, times the input variances under a spectrum.

    Under a spectrum the result is in scratch memory, which the next call overwrites.
    """
    xi = _get_input(args, state, i, student)
    if state.shape.has_spectrum:
        student_vectors.apply_spectrum(args.inputs[-1], args.variances, xi)
        return args.inputs[-1]
    return xi


def rescale_weights(args: WeightsArguments, state: WeightsState, group: StudentGroup) -> None:
    """Multiply each unit's J by its `rescaling` factor."""
    for i in range(group.student_count):
        if state.uses_float32[i]:
            student_vectors.rescale_weights(state, i, args.vectors32[group.first_index + i])
        else:
            student_vectors.rescale_weights(state, i, args.vectors[group.first_index + i])


def rotate_teacher(args: WeightsArguments, state: WeightsState, group: StudentGroup) -> None:
    """Apply drift: rotate each student's teacher toward a newly drawn input."""
    for i in range(group.student_count):
        student = group.first_index + i
        _draw_input(args, state, i, student)
        student_vectors.rotate_teacher(state, i, group.n, args.inputs[i], args.vectors[student, 0])


def scale_vectors(
    args: WeightsArguments, state: WeightsState, group: StudentGroup, i: int, factor: float
) -> None:
    """Switch the student in lane `i` to float64, and multiply its own vectors by `factor`."""
    student = group.first_index + i
    _switch_to_float64(args, state, i, student)
    student_vectors.scale_vectors(state, i, args.vectors[student], factor)


# Precision


def _check_precision(args: WeightsArguments, state: WeightsState, i: int, student: int) -> None:
    """Switch lane `i` to float64 if its updates or its components are too extreme for float32.

    The largest update since the last check is compared with a typical component of J/√N.
    """
    q = max(state.q[0, i], state.q[state.shape.unit_count - 1, i])
    component_size = math.sqrt(q / args.n)
    if not (
        state.max_update_size[i] > _MIN_FLOAT32_UPDATE * component_size
        and _MIN_FLOAT32_COMPONENT < component_size < _MAX_FLOAT32_COMPONENT
    ):
        _switch_to_float64(args, state, i, student)
    state.max_update_size[i] = 0.0


def _switch_to_float64(args: WeightsArguments, state: WeightsState, i: int, student: int) -> None:
    """Make the float64 vectors of `student`, in lane `i`, current for the rest of the run."""
    _copy_from_float32(args, state, i, student)
    state.uses_float32[i] = 0


def _copy_from_float32(args: WeightsArguments, state: WeightsState, i: int, student: int) -> None:
    """If lane `i` uses float32, copy its vectors except the axes to their float64 counterparts."""
    if state.uses_float32[i]:
        for row in range(state.shape.axis_count, state.shape.explicit_vector_count):
            set_multiple(args.vectors[student, row], 1.0, args.vectors32[student, row])
