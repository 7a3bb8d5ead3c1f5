"""Counted errors of a sign student with a linear target or a cluster label, on binary inputs.

Such errors lie in the wedge where two fields differ in sign. A fused kernel compares those signs on
pairs of the half samples of split_sampling.py, without storing any field. At small N the count is
exact. Otherwise it is unbiased: a thinner wedge gets more pairs, and rare errors are sampled from
inputs that are exponentially tilted toward the boundary, with importance weights.

In the kernel, `j` is the index of a sample of the first half, and `partner` one of the second half.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy import float64, int64, uint32, uint64
from numpy.typing import NDArray

from ...arrays import Array
from ...jit.kernel import load_kernel
from ...jit.primitives import dot, for_each_lane
from ...jit.records import Array1, Kernel, KernelProgram
from ...model.model import Model
from ...model.students.sign import TEACHER_TIE_TOLERANCE
from ...quadrature.losses import LossEvaluator
from ..estimator import BinaryCluster, CountingEstimator, RandomKeys, StudentParameters
from ..validity import has_wedge_errors
from . import split_sampling

# The number of pairs is _PAIRS_PER_DIMENSION · min(N, _MAX_DIMENSIONS), divided by the wedge's
# angle. The estimator's noise is then about a tenth of the scatter between students.
_PAIRS_PER_DIMENSION = 250
_MAX_DIMENSIONS = 200
# The number of samples of each half is between these, unless fewer enumerate a half.
_DEFAULT_SAMPLES = 256
_MAX_SAMPLES = 4096
# Biased components are less evenly spread over the samples, so clustered inputs get this many times
# the pairs and the default samples.
_CLUSTER_SAMPLE_FACTOR = 4
# Fewer samples would not fill the vector registers.
_MIN_SAMPLES = 32
# The number of pairings that the kernel evaluates while a sample is in a register.
_PAIRINGS_PER_PASS = 8
# The approximate time to count one student's errors, for each input dimension.
_NANOSECONDS_PER_DIMENSION = 200.0

# Inputs are tilted if both mean fields are this many standard deviations to the same side of 0.
_RARE_ERROR_SIGMAS = 1.0
_NEWTON_STEP_COUNT = 6
# A Newton step changes a typical component's tilt by at most this.
_MAX_NEWTON_STEP = 0.4
# At this tilt, a component's odds change by the factor e¹⁶.
_MAX_TILT = 8.0
# Replaces a divisor of 0.
_MIN_DIVISOR = 1e-200
# A vector with a smaller norm counts as 0, as the teacher's is if the target is a cluster label.
_MIN_NORM = 1e-9

_TABLE_INTERVAL_COUNT = 4096
# The ends of the table stand for infinite fields, and are moved inward by this to stay finite.
_TABLE_END_MARGIN = 1e-12
# The fields of `SplitSampleArguments.sums`.
_TEACHER_ROW, _STUDENT_ROW, _WEIGHT_ROW = range(3)
# The signs of the teacher's and the student's fields in the errors that one kernel call counts.
_FALSE_POSITIVES = (-1, 1)
_FALSE_NEGATIVES = (1, -1)
_ALL_ERRORS = (0, 0)


class WedgeEstimator(CountingEstimator):
    """Counts the inputs on which the student's field and the teacher's differ in sign."""

    method = "split sampling of a wedge"
    priority = 50
    tolerance = 0.04

    def supports_model(self, model: Model) -> bool:
        return has_wedge_errors(model)

    def estimate_errors(
        self,
        losses: LossEvaluator,
        students: StudentParameters,
        cluster: BinaryCluster,
        keys: RandomKeys,
    ) -> Array:
        model, n = losses.model, losses.model.parameters.n
        weights, bias = students.weights[:, 0], students.bias[:, 0]
        # The student is normalised, so that its distance from the teacher measures their angle.
        norm = np.sqrt(np.square(weights).mean(axis=1)) + np.abs(bias)
        inverse_norm = 1 / np.where(norm > 0, norm, 1)
        # A cluster label acts as a teacher with a zero vector and that label as its offset.
        teacher = 0 * weights if model.has_labelled_inputs else students.frame[:, 0]
        teacher_offset = cluster.label if model.has_labelled_inputs else 0.0
        vectors = np.stack([teacher, weights * inverse_norm[:, None]], axis=1)
        counter = _WedgeCounter(
            vectors=vectors * (cluster.sign / math.sqrt(n)),
            offsets=np.column_stack([np.full(len(keys), teacher_offset), bias * inverse_norm]),
            tie_tolerances=students.tie_tolerance * inverse_norm,
            keys=keys,
        )
        input_mean = model.parameters.rho / math.sqrt(n)
        eps_g = noisy_error = counter.count_errors(input_mean, _NO_NOISE)
        if losses.has_field_noise:
            noisy_error = counter.count_errors(input_mean, _build_noise_table(model, losses.stage))
        return np.array([eps_g, noisy_error])

    def estimate_nanoseconds(self, model: Model) -> float:
        return _NANOSECONDS_PER_DIMENSION * model.parameters.n

    def compile_kernel(self) -> None:
        _load_wedge_kernel()


ESTIMATOR = WedgeEstimator()


class _NoiseTable(NamedTuple):
    """A noisy teacher's probability of a positive label, as a function of its noiseless field u."""

    # On a uniform grid of u/(|u| + noise_width) from −1 to 1, with one entry of padding.
    probabilities: Array
    # The approximate |u| within which the probability rises from 0 to 1, or 0 without noise.
    noise_width: float


_NO_NOISE = _NoiseTable(np.zeros(0), 0.0)


@lru_cache(256)
def _build_noise_table(model: Model, stage: int) -> _NoiseTable:
    """Tabulate the effect of the weight noise and target noise of `model` in stage `stage`."""
    losses = LossEvaluator(model, stage)
    sigma, omega_sine = (losses.constants.get(name, 0.0) for name in ("sigma", "omega_sine"))
    noise_width = math.hypot(sigma, omega_sine) / losses.constants.get("omega", 1.0)
    grid = np.linspace(-1, 1, _TABLE_INTERVAL_COUNT + 1) * (1 - _TABLE_END_MARGIN)
    probabilities = losses.compute_positive_probability(noise_width * grid / (1 - np.abs(grid)))
    return _NoiseTable(np.append(probabilities, 0.0), noise_width)


class _WedgeArguments(split_sampling.SplitSampleArguments):
    pairing_counts: Array1[int64]  # [student]: the partners of each sample of the first half
    # Each cost is 1 if errors of that type are counted, and otherwise 0.
    false_positive_cost: float
    false_negative_cost: float
    # The fields of a `_NoiseTable`.
    probabilities: Array1[float64]
    noise_width: float

    sample_errors: Array1[float64]  # scratch space, [sample of the first half]
    errors: Array1[float64]  # the output, [student]


class _WedgeCounter(NamedTuple):
    """Students that each have two fields, vectors · ξ + offsets: the teacher's, then their own.

    In the methods, `input_mean` is the mean of each input component, and `noise_width` is that of
    the teacher's `_NoiseTable`.
    """

    vectors: Array  # [student, field, component]
    offsets: Array  # [student, field]
    tie_tolerances: Array  # [student]: the magnitude below which the student's field counts as 0
    keys: RandomKeys

    def count_errors(self, input_mean: float, noise: _NoiseTable) -> Array:
        """Return each student's probability of disagreeing with its teacher, which has `noise`."""
        errors = np.zeros(len(self.keys))
        sample_counts, pairing_counts = self._choose_sample_counts(input_mean, noise.noise_width)
        is_rare = np.zeros(len(errors), bool)
        if input_mean and self.vectors.shape[2] > split_sampling.MAX_EXHAUSTIVE_N:
            scores = self._compute_standardized_means(input_mean, noise.noise_width)
            are_both_positive = scores.min(axis=1) > _RARE_ERROR_SIGMAS
            are_both_negative = scores.max(axis=1) < -_RARE_ERROR_SIGMAS
            is_rare = are_both_positive | are_both_negative
        # Students that need the same kernel arguments are counted together.
        for sample_count, is_tilted in {
            *zip(sample_counts.tolist(), is_rare.tolist(), strict=True)
        }:
            in_group = (sample_counts == sample_count) & (is_rare == is_tilted)
            group = _WedgeCounter(*(array[in_group] for array in self))
            args = _WedgeArguments(
                pairing_counts=pairing_counts[in_group],
                probabilities=noise.probabilities,
                noise_width=noise.noise_width,
                sample_errors=np.empty(sample_count),
            )
            for signs in (_FALSE_POSITIVES, _FALSE_NEGATIVES) if is_tilted else (_ALL_ERRORS,):
                errors[in_group] += group._run_kernel(args, input_mean, np.array(signs))
        return errors

    def _choose_sample_counts(
        self, input_mean: float, noise_width: float
    ) -> tuple[NDArray[int64], NDArray[int64]]:
        """Return the two sample sizes of each student's error estimate, as [student].

        A test input is assembled from two halves of its components, which are sampled separately.
        The first array is the number of samples of each half. The second is the number of samples
        of the other half with which each one is combined. A smaller angle between student and
        teacher makes errors rarer, and so requires more combinations.

        Args:
            input_mean: The mean of an input component, which is nonzero only in a cluster.
            noise_width: The angle by which noise widens the region of misclassified inputs.
        """
        n = self.vectors.shape[2]
        sample_factor = _CLUSTER_SAMPLE_FACTOR if input_mean else 1
        distance = np.sqrt(np.square(self.vectors[:, 0] - self.vectors[:, 1]).sum(axis=1))
        angle = distance + noise_width
        pair_counts = np.nan_to_num(
            sample_factor * _PAIRS_PER_DIMENSION * min(n, _MAX_DIMENSIONS) / (angle + _MIN_NORM)
        )
        min_samples = max(n / 2, sample_factor * _DEFAULT_SAMPLES)
        # A half needs no more samples than it has values, including two components that break ties.
        component_count = min(n, _MAX_DIMENSIONS) + 2
        exhaustive_samples = max(
            split_sampling.count_exhaustive_samples(component_count), _MIN_SAMPLES
        )
        sample_counts = 2 ** np.ceil(np.log2(np.maximum(np.sqrt(pair_counts), min_samples)))
        sample_counts = np.minimum(sample_counts, min(exhaustive_samples, _MAX_SAMPLES))
        if n <= split_sampling.MAX_EXHAUSTIVE_N:
            pairing_counts = sample_counts
        else:
            pass_counts = np.ceil(pair_counts / sample_counts / _PAIRINGS_PER_PASS)
            pairing_counts = _PAIRINGS_PER_PASS * pass_counts
            pairing_counts = pairing_counts.clip(2 * _PAIRINGS_PER_PASS, sample_counts)
        return sample_counts.astype(int64), pairing_counts.astype(int64)

    def _run_kernel(self, args: _WedgeArguments, input_mean: float, signs: Array) -> Array:
        """Return each student's probability of the errors whose two fields have these `signs`.

        Nonzero `signs` tilt the inputs toward those errors, and zeros select all errors.
        """
        student_count, _, n = self.vectors.shape
        # Two extra unbiased components, each with a tiny coefficient in one field, break the
        # teacher's ties and the student's at random.
        student_tolerances = self.tie_tolerances[:, None, None] * [[0], [1]]
        tie_breakers = np.eye(2) * np.maximum(student_tolerances, TEACHER_TIE_TOLERANCE)
        vectors = np.concatenate([self.vectors, tie_breakers], axis=2)
        minus_probabilities = np.append(np.full(n, max((1 - input_mean) / 2, 0.0)), [0.5, 0.5])
        if signs.any():
            tilt = self._compute_tilt(input_mean, signs, args.noise_width)
            odds_factor = np.exp(2 * np.column_stack([tilt, np.zeros((student_count, 2))]))
            plus_weights = (1 - minus_probabilities) * odds_factor
            proposal = minus_probabilities / (minus_probabilities + plus_weights)
        elif n <= split_sampling.MAX_EXHAUSTIVE_N:
            proposal = np.full(n + 2, 0.5)
        else:
            proposal = minus_probabilities
        split_sampling.set_inputs(args, vectors, self.offsets, minus_probabilities, proposal)
        split_sampling.set_samples(args, len(args.sample_errors), self.keys)
        args.false_positive_cost = float(signs[_STUDENT_ROW] >= 0)
        args.false_negative_cost = float(signs[_TEACHER_ROW] >= 0)
        args.errors = np.empty(student_count)
        _load_wedge_kernel()(args)
        return args.errors

    def _compute_standardized_means(self, input_mean: float, noise_width: float) -> Array:
        """Return each field's mean in standard deviations, as [student, field]."""
        means = input_mean * self.vectors.sum(axis=2) + self.offsets
        norms2 = np.square(self.vectors).sum(axis=2) + np.array([noise_width * noise_width, 0.0])
        input_variance = max(1 - input_mean * input_mean, 0)
        return np.nan_to_num(means / np.sqrt(norms2 * input_variance + _MIN_DIVISOR))

    def _compute_tilt(self, input_mean: float, signs: Array, noise_width: float) -> Array:
        """Return the tilt [student, component] under which the two fields often have these `signs`.

        A tilt t multiplies a component's odds of +1 by e²ᵗ. It is proportional to the vector of the
        field that is furthest from its sign, and moves that field's mean to 0.
        """
        means = input_mean * self.vectors.sum(axis=2) + self.offsets
        norms = np.sqrt(np.square(self.vectors).sum(axis=2))
        # The inputs cover this fraction of the distance, and the teacher's noise the remainder.
        input_fraction = np.array([1 / (1 + noise_width * noise_width), 1.0])
        distances = -signs * means * np.sqrt(input_fraction) / (norms + _MIN_DIVISOR)
        distances = distances * (norms > _MIN_NORM)
        field_indices = np.nan_to_num(distances).argmax(axis=1)
        selection = np.arange(len(means)), field_indices
        direction = self.vectors[selection] / np.maximum(norms[selection], _MIN_DIVISOR)[:, None]
        distance = np.maximum(distances[selection], 0)
        shift = signs[field_indices] * distance * np.sqrt(input_fraction[field_indices])
        target_mean = input_mean * direction.sum(axis=1) + shift
        # Newton's method finds the strength at which direction · ⟨ξ⟩ equals `target_mean`.
        base_tilt = math.atanh(min(input_mean, math.nextafter(1, 0)))
        max_step = _MAX_NEWTON_STEP * math.sqrt(direction.shape[1])
        strength = np.zeros(len(means))
        for _ in range(_NEWTON_STEP_COUNT):
            tilted_means = np.tanh(base_tilt + strength[:, None] * direction)
            variances = 1 - tilted_means * tilted_means
            slope = (direction * direction * variances).sum(axis=1) + _MIN_DIVISOR
            residual = target_mean - (direction * tilted_means).sum(axis=1)
            strength += np.clip(residual / slope, -max_step, max_step)
        return np.nan_to_num(strength[:, None] * direction).clip(-_MAX_TILT, _MAX_TILT)


def _load_wedge_kernel() -> Kernel:
    return load_kernel(split_sampling.KERNEL_TITLE, _build_program)


def _build_program() -> KernelProgram:
    return KernelProgram(_count_student_errors, _WedgeArguments)


def _count_student_errors(args: _WedgeArguments) -> None:
    """Fill `args.errors` with each student's weighted fraction of misclassified pairs."""
    sample_errors, sums, sample_count = args.sample_errors, args.sums, len(args.sample_errors)
    for student in range(len(args.keys)):
        split_sampling.fill_partial_sums(args, student)
        for j in range(sample_count):
            sample_errors[j] = 0.0
        for shift in range(0, args.pairing_counts[student], _PAIRINGS_PER_PASS):
            pairs = sample_errors, sums, uint64(shift)
            if args.noise_width:
                costs = args.false_positive_cost, args.false_negative_cost
                noise = args.probabilities, args.noise_width
                for_each_lane(_accumulate_noisy_errors, sample_count, (*pairs, *costs, *noise))
            elif args.false_positive_cost == args.false_negative_cost:
                for_each_lane(_accumulate_all_errors, sample_count, pairs)
            else:
                is_label_positive = args.false_negative_cost > 0
                for_each_lane(_accumulate_label_errors, sample_count, (*pairs, is_label_positive))
        total = dot(sample_errors, sums[0, _WEIGHT_ROW][:sample_count])
        args.errors[student] = total / (sample_count * args.pairing_counts[student])


def _is_positive(sums: Array, field: int, j: int, partner: uint64) -> bool:
    """Return whether `field` is positive on the input that joins the samples `j` and `partner`.

    Comparing the two partial sums saves adding them.
    """
    return bool(sums[1, field, partner] > -sums[0, field, j])


def _accumulate_all_errors(j: int, sample_errors: Array, sums: Array, shift: uint64) -> None:
    """Add to `sample_errors[j]` the weight of each partner from j + `shift` on that is an error."""
    total = 0.0
    for k in range(_PAIRINGS_PER_PASS):
        partner = uint64(j + k) + shift
        is_teacher_positive = _is_positive(sums, _TEACHER_ROW, j, partner)
        is_error = is_teacher_positive != _is_positive(sums, _STUDENT_ROW, j, partner)
        weight = sums[1, _WEIGHT_ROW, partner]
        total += weight if is_error else 0.0
    sample_errors[j] += total


def _accumulate_label_errors(
    j: int, sample_errors: Array, sums: Array, shift: uint64, is_label_positive: bool
) -> None:
    """Add to `sample_errors[j]` the partners' weights of the errors on inputs with one label."""
    total = 0.0
    for k in range(_PAIRINGS_PER_PASS):
        partner = uint64(j + k) + shift
        has_label = _is_positive(sums, _TEACHER_ROW, j, partner) == is_label_positive
        weight = sums[1, _WEIGHT_ROW, partner]
        is_error = has_label & (_is_positive(sums, _STUDENT_ROW, j, partner) != is_label_positive)
        total += weight if is_error else 0.0
    sample_errors[j] += total


def _accumulate_noisy_errors(
    j: int,
    sample_errors: Array,
    sums: Array,
    shift: uint64,
    false_positive_cost: float,
    false_negative_cost: float,
    probabilities: Array,
    noise_width: float,
) -> None:
    """Add to `sample_errors[j]` each partner's weight times its expected cost under label noise.

    The probability of a positive label is interpolated in the `_NoiseTable` of `probabilities` and
    `noise_width`.
    """
    total = 0.0
    for k in range(_PAIRINGS_PER_PASS):
        partner = uint64(j + k) + shift
        u = sums[0, _TEACHER_ROW, j] + sums[1, _TEACHER_ROW, partner]
        position = (1 + u / (abs(u) + noise_width)) * (_TABLE_INTERVAL_COUNT / 2)
        position = position if position > 0 else 0.0  # This also replaces a failed student's NaN.
        index = uint32(position)
        increment = probabilities[index + uint32(1)] - probabilities[index]
        probability = probabilities[index] + (position - index) * increment
        cost = (
            false_positive_cost * (1 - probability)
            if _is_positive(sums, _STUDENT_ROW, j, partner)
            else false_negative_cost * probability
        )
        total += cost * sums[1, _WEIGHT_ROW, partner]
    sample_errors[j] += total
