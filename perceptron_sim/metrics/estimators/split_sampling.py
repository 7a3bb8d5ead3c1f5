"""Counted errors on binary inputs, which are built by pairing samples of their two halves.

One half holds the even components and the other the odd ones. A field is the sum of the halves'
partial sums, so S samples of each half give up to S² inputs at one addition each.

At small N the samples are exhaustive. Otherwise they are the rows of an orthogonal array, with each
component's bits flipped at random. Each sample then has the correct distribution, while any two
components take all four combinations equally often, which reduces the variance.

In the kernels, `j` is the index of a sample.
"""

import math
from functools import cache
from itertools import count

import numpy as np
from numpy import float64, uint32, uint64
from numpy.typing import NDArray

from ...arrays import Array
from ...jit.kernel import load_kernel
from ...jit.primitives import for_each_lane, multiply_add
from ...jit.records import Array1, Array2, Array3, Array4, Kernel, KernelArguments, KernelProgram
from ...jit.special import exp
from ...kernels.randomness import compute_splitmix64
from ...model.model import Model
from ...model.students.sign import TEACHER_TIE_TOLERANCE
from ...quadrature.losses import LossEvaluator, PredictionInputs
from ..estimator import BinaryCluster, CountingEstimator, RandomKeys, StudentParameters

KERNEL_TITLE = "the error counter"
# Up to this N, errors are counted on all 2^N inputs.
MAX_EXHAUSTIVE_N = 12
# Above it, each half has this many samples per input dimension, within the two limits below, and
# each sample is paired with _PAIRING_COUNT samples of the other half.
_SAMPLES_PER_DIMENSION = 2
_MIN_SAMPLES = 512
_MAX_SAMPLES = 2048
_PAIRING_COUNT = 16
# The approximate time for one field of one input.
_NANOSECONDS_PER_FIELD = 5.0
# Temporary arrays of this size stay in the L2 cache.
_CHUNK_ELEMENTS = 2**17
# The number of components that `_add_four_components` adds in one pass over the samples.
_COMPONENTS_PER_PASS = 4
# An importance weight with a smaller logarithm is set to 0, because products would be subnormal.
_MIN_LOG_WEIGHT = -300.0
# Replaces a probability of 0, whose logarithm is needed.
_MIN_PROBABILITY = 1e-200


class SplitSamplingEstimator(CountingEstimator):
    """The general counting estimator, which evaluates the model's loss on each paired input."""

    method = "split sampling"
    priority = 100
    tolerance = 0.05

    def supports_model(self, model: Model) -> bool:
        return True

    def estimate_errors(
        self,
        losses: LossEvaluator,
        students: StudentParameters,
        cluster: BinaryCluster,
        keys: RandomKeys,
    ) -> Array:
        model, n = losses.model, losses.model.parameters.n
        teacher_count = model.teacher_field_count
        pairing_count, sample_count = _choose_sample_counts(n)
        vectors = np.concatenate([students.frame[:, :teacher_count], students.weights], axis=1)
        vectors *= cluster.sign / math.sqrt(n)
        offsets = np.column_stack([np.zeros((len(keys), teacher_count)), students.bias])
        minus_probability = np.array(max((1 - model.parameters.rho / math.sqrt(n)) / 2, 0.0))
        proposal_probability = np.array(0.5) if n <= MAX_EXHAUSTIVE_N else minus_probability
        field_count, input_count = vectors.shape[1], pairing_count * sample_count
        chunk_size = max(1, _CHUNK_ELEMENTS // (field_count * input_count))
        args, kernel = _JoinArguments(teacher_unit_count=teacher_count), _load_join_kernel()
        errors = np.empty((2, len(keys)))
        for start in range(0, len(keys), chunk_size):
            rows = slice(start, start + chunk_size)
            set_inputs(args, vectors[rows], offsets[rows], minus_probability, proposal_probability)
            set_samples(args, sample_count, keys[rows])
            row_count = field_count + args.is_weighted
            args.fields = np.empty((row_count, len(args.keys), pairing_count, sample_count))
            kernel(args)
            fields = args.fields.reshape(row_count, len(args.keys), input_count)
            inputs = PredictionInputs(
                fields[teacher_count:field_count],
                np.moveaxis(students.state[rows], 0, -1)[..., None],
                students.tie_tolerance[rows, None],
            )
            weights = fields[field_count] / input_count if args.is_weighted else None
            errors[:, rows] = losses.compute_unflipped_errors(
                inputs, fields[:teacher_count], cluster.label, weights
            )
        return errors

    def estimate_nanoseconds(self, model: Model) -> float:
        field_count = model.parameters.units + model.parameters.teacher_units
        input_count = math.prod(_choose_sample_counts(model.parameters.n))
        return _NANOSECONDS_PER_FIELD * field_count * input_count

    def compile_kernel(self) -> None:
        _load_join_kernel()


ESTIMATOR = SplitSamplingEstimator()


def _choose_sample_counts(n: int) -> tuple[int, int]:
    """Return the pairings of each sample, and the samples of each half, for `n` components."""
    if n <= MAX_EXHAUSTIVE_N:
        sample_count = count_exhaustive_samples(n)
        return sample_count, sample_count
    sample_count = 2 ** math.ceil(math.log2(_SAMPLES_PER_DIMENSION * n))
    return _PAIRING_COUNT, min(max(sample_count, _MIN_SAMPLES), _MAX_SAMPLES)


# The samples of each half, which wedge.py uses too


class SplitSampleArguments(KernelArguments):
    """The arguments of `fill_partial_sums`. Each student's fields are vectors · ξ + offsets."""

    # [student, field, component]. If `is_weighted`, the last field is an input's log weight.
    vectors: Array3[float64]
    offsets: Array2[float64]  # [student, field]
    minus_probabilities: Array2[float64]  # [student, component]: that of drawing −1
    is_weighted: int  # whether the inputs have importance weights
    log_weight_offsets: Array2[float64]  # [student, half]: the constant term of the log weight
    keys: Array1[uint64]  # [student]
    # [half, position]: a shift-register sequence, which each component reads from its own start.
    sequence: Array2[uint32]
    stride: int  # the distance between the starts of successive components

    signs: Array2[float64]  # [component, sample]: scratch space for the components of one pass
    # The output, [half, field, sample], with the weights as the last field. The second half's
    # samples are stored twice in a row, so that any cyclic shift of them is contiguous.
    sums: Array3[float64]


def count_exhaustive_samples(component_count: int) -> int:
    """Return the number of samples that enumerates half of `component_count` bits, at least 4."""
    return int(2 ** max(math.ceil(component_count / 2), 2))


def set_inputs(
    args: SplitSampleArguments,
    vectors: Array,
    offsets: Array,
    minus_probabilities: Array,
    proposal_probabilities: Array,
) -> None:
    """Store the fields and the distribution of the inputs in `args`.

    Args:
        vectors: The fields' coefficients as [student, field, component].
        offsets: The fields' constant terms as [student, field].
        minus_probabilities: Each component's true probability of being −1.
        proposal_probabilities: The probability with which it is drawn as −1. If the two differ, the
            inputs get importance weights. Both are broadcast to [student, component].
    """
    student_count, _, n = vectors.shape
    args.is_weighted = not np.array_equal(minus_probabilities, proposal_probabilities)
    args.minus_probabilities = proposal = np.zeros((student_count, n)) + proposal_probabilities
    log_weight_offsets = np.zeros((student_count, 2))
    if args.is_weighted:
        # The logarithm of a weight is affine in the components, so it is treated as one more field.
        log_plus = np.log((1 - minus_probabilities) / (1 - proposal))
        log_minus = np.log(
            np.maximum(minus_probabilities, _MIN_PROBABILITY)
            / np.maximum(proposal, _MIN_PROBABILITY)
        )
        vectors = np.concatenate([vectors, (log_plus - log_minus)[:, None] / 2], axis=1)
        log_weight_offsets = np.column_stack(
            [(log_plus + log_minus)[:, half::2].sum(axis=1) / 2 for half in (0, 1)]
        )
    args.vectors, args.offsets = np.ascontiguousarray(vectors), np.ascontiguousarray(offsets)
    args.log_weight_offsets = log_weight_offsets


def set_samples(args: SplitSampleArguments, sample_count: int, keys: RandomKeys) -> None:
    """Prepare `args` for `sample_count` samples of each half, seeded by each student's key.

    `sample_count` must be a power of 2, and `set_inputs` must have been called.
    """
    args.keys, args.sequence = np.ascontiguousarray(keys), _generate_lfsr_sequences(sample_count)
    # The stride is coprime to the period, so the starts differ. It is large, so that a component's
    # leading bits are not a neighbouring component's lower bits.
    min_stride, period = 3 * sample_count // 8, sample_count - 1
    args.stride = next(stride for stride in count(min_stride) if math.gcd(stride, period) == 1)
    args.signs = np.zeros((_COMPONENTS_PER_PASS, sample_count))
    args.sums = np.empty((2, args.offsets.shape[1] + 1, 2 * sample_count))


@cache
def _generate_lfsr_sequences(sample_count: int) -> NDArray[uint32]:
    """Return two periods of a linear-feedback shift register of period `sample_count` − 1.

    The states are scaled to the range of uint32. The sequence's cyclic shifts, each with a 0
    appended, are the columns of an orthogonal array (Golomb, Shift Register Sequences, ch. 4). The
    second row, for the second half, is the reversed sequence, which is uncorrelated with the first.
    """
    for taps in count(sample_count // 2):
        states = [1]
        while (state := (states[-1] >> 1) ^ (taps * (states[-1] & 1))) != 1:
            states.append(state)
        if len(states) == sample_count - 1:
            break
    return np.tile(np.array([states, states[::-1]], uint32) * uint32(2**32 // sample_count), 2)


def fill_partial_sums(args: SplitSampleArguments, student: int) -> None:
    """Draw the samples of both halves for `student`, and fill `args.sums`.

    It receives each half's contribution to each field, and its factor of the importance weight.
    """
    field_count, sample_count = args.offsets.shape[1], args.signs.shape[1]
    for half in range(2):
        sums = args.sums[half]
        for field in range(field_count):
            offset = half * args.offsets[student, field]  # Only the second half includes it.
            for_each_lane(_set_element, sample_count, (sums[field], offset))
        weights = sums[field_count]
        initial_value = args.log_weight_offsets[student, half] if args.is_weighted else 1.0
        for_each_lane(_set_element, sample_count, (weights, initial_value))
        for start in range(half, args.vectors.shape[2], 2 * _COMPONENTS_PER_PASS):
            _add_components(args, student, half, start)
        if args.is_weighted:
            for_each_lane(_exponentiate_element, sample_count, (weights,))
    for field in range(field_count + 1):
        for_each_lane(_duplicate_element, sample_count, (args.sums[1, field], uint64(sample_count)))


def _add_components(args: SplitSampleArguments, student: int, half: int, start: int) -> None:
    """Draw the components start, start + 2, …, start + 6, and add their terms to `args.sums`."""
    sample_count, n = args.signs.shape[1], args.vectors.shape[2]
    for row in range(min(_COMPONENTS_PER_PASS, (n - start + 1) // 2)):
        component, signs = start + 2 * row, args.signs[row]
        flip_mask = uint32(compute_splitmix64(args.keys[student], uint64(component)) >> uint64(32))
        threshold = uint32(min(args.minus_probabilities[student, component] * 2.0**32, 2.0**32 - 1))
        column = args.sequence[half, component // 2 * args.stride % (sample_count - 1) :]
        for_each_lane(_draw_sign, sample_count, (signs, column, flip_mask, threshold))
        # The last sample is the orthogonal array's row of zeros.
        signs[sample_count - 1] = -1.0 if flip_mask < threshold else 1.0
    for field in range(args.vectors.shape[1]):
        vector, sums = args.vectors[student, field], args.sums[half, field]
        a, b = _get_component(vector, start), _get_component(vector, start + 2)
        c, d = _get_component(vector, start + 4), _get_component(vector, start + 6)
        for_each_lane(_add_four_components, sample_count, (sums, args.signs, a, b, c, d))


def _get_component(vector: Array, index: int) -> float:
    """Return `vector[index]`, or 0 beyond its end."""
    return vector[index] if index < len(vector) else 0.0


def _draw_sign(
    j: int, signs: Array, column: Array1[uint32], flip_mask: uint32, threshold: uint32
) -> None:
    """Set `signs[j]` to −1 if `column[j]` XOR `flip_mask` is below `threshold`, and else to +1."""
    signs[j] = -1.0 if uint32(column[j] ^ flip_mask) < threshold else 1.0


def _add_four_components(
    j: int, sums: Array, signs: Array, a: float, b: float, c: float, d: float
) -> None:
    """Add the dot product of (a, b, c, d) with `signs[:, j]` to `sums[j]`."""
    total = multiply_add(b, signs[1, j], multiply_add(a, signs[0, j], sums[j]))
    sums[j] = multiply_add(d, signs[3, j], multiply_add(c, signs[2, j], total))


def _set_element(j: int, row: Array, value: float) -> None:
    row[j] = value


def _duplicate_element(j: int, row: Array, offset: uint64) -> None:
    row[uint64(j) + offset] = row[j]


def _exponentiate_element(j: int, row: Array) -> None:
    """Convert the log weight `row[j]` to a weight, which is 0 if it is negligible."""
    row[j] = exp(row[j]) if row[j] > _MIN_LOG_WEIGHT else 0.0


# Complete inputs


class _JoinArguments(SplitSampleArguments):
    """The arguments of `_join_halves`."""

    # The number of leading fields that are the teacher's, in which rounding error is snapped to 0.
    teacher_unit_count: int
    # The output, [field, student, pairing, sample]. If `is_weighted`, the last field is the weight.
    fields: Array4[float64]


def _load_join_kernel() -> Kernel:
    return load_kernel(KERNEL_TITLE, _build_program)


def _build_program() -> KernelProgram:
    return KernelProgram(_join_halves, _JoinArguments)


def _join_halves(args: _JoinArguments) -> None:
    """Fill `args.fields` by pairing sample j of the first half with j + shift of the second."""
    row_count, student_count, pairing_count, sample_count = args.fields.shape
    left, right = args.sums
    for student in range(student_count):
        fill_partial_sums(args, student)
        for row in range(row_count):
            tie_tolerance = TEACHER_TIE_TOLERANCE if row < args.teacher_unit_count else 0.0
            for shift in range(pairing_count):
                arrays = args.fields[row, student, shift], left[row], right[row, shift:]
                if row < args.offsets.shape[1]:
                    for_each_lane(_join_fields, sample_count, (*arrays, tie_tolerance))
                else:
                    for_each_lane(_join_weights, sample_count, arrays)


def _join_fields(j: int, fields: Array, left: Array, right: Array, tie_tolerance: float) -> None:
    """Set `fields[j]` to the sum of both halves, or to 0 if that is within `tie_tolerance`."""
    field = left[j] + right[j]
    fields[j] = 0.0 if abs(field) <= tie_tolerance else field


def _join_weights(j: int, weights: Array, left: Array, right: Array) -> None:
    """Set `weights[j]` to the product of both halves' importance weights."""
    weights[j] = left[j] * right[j]
