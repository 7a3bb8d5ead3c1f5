"""Stored examples and their noisy labels: a training set for each student, or a shared data file.

Inputs and labels are generated once, from a NumPy generator that depends only on the seed and the
student's index. A resumed run therefore regenerates them, and a checkpoint need not hold them. The
label noise is drawn once for each student and example, so a repeated example keeps its label.

An input is a row of padded float32 components or, for the bit pass, of packed bits (see inputs.py).
products.py computes the fields of all inputs, from which the labels and the errors follow.
"""

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy import float32, float64, uint32

from ...arrays import Array, allocate_aligned_zeros
from ...kernels.randomness import create_student_generator
from ...metrics.counting import StudentParameters
from ...model.model import Model
from ...quadrature.losses import LossEvaluator, PredictionInputs
from ..engine import BlockSpec
from . import inputs
from .explicit_state import LABEL_COLUMN, METADATA_COLUMN_COUNT
from .products import (
    ProductFunction,
    StoredInputs,
    compute_float64_products,
    select_product_function,
)

if TYPE_CHECKING:
    from ...data.validation import Labels

# Inputs are drawn in runs of about this many components, which bounds the temporary arrays.
_COMPONENTS_PER_DRAW = 2**20
# Separates the generator of a student's examples from its generators for other purposes.
_EXAMPLES_SPAWN_KEY = 1
# Memory per example besides its input: the metadata, a permutation entry and temporary arrays. The
# second constant is for each teacher or student field of the example.
_BYTES_PER_EXAMPLE = 68
_BYTES_PER_FIELD = 24


def estimate_stored_bytes(model: Model, is_packed: bool) -> int:
    """Return the memory for one student's stored examples, excluding a data file's inputs."""
    length = inputs.get_padded_length(model.parameters.n)
    if model.data:
        input_bytes = 0
    elif is_packed:
        input_bytes = inputs.count_chunks(length) * inputs.CHUNK_BITS // 8
    else:
        input_bytes = 4 * length
    field_count = model.parameters.units + model.parameters.teacher_units
    example_bytes = input_bytes + _BYTES_PER_EXAMPLE + _BYTES_PER_FIELD * field_count
    return int(model.stored_example_count * example_bytes)


class StoredExamples:
    """The training examples of a student block and, with a data file, its test examples."""

    # [student, example, component or word]. A data file's have no dimension for students.
    inputs: StoredInputs
    metadata: Array  # [student, example, column], with the columns of explicit_state.py
    compute_products: ProductFunction

    def __init__(self, spec: BlockSpec, axes: Array, is_packed: bool) -> None:
        """Draw or load the inputs of the students in `spec`, and label them.

        Args:
            axes: [student, axis, component], of which the leading ones are the teacher's.
            is_packed: Whether to store binary inputs as bits instead of as float32.
        """
        self.model = model = spec.models[0]
        self.model_indices = spec.model_indices
        self.is_packed = is_packed
        self.evaluators = [*map(LossEvaluator, spec.models)]
        self.compute_products = select_product_function(model, is_packed)
        metadata_shape = len(axes), model.stored_example_count, METADATA_COLUMN_COUNT
        self.metadata = allocate_aligned_zeros(metadata_shape, float64)
        generators = [
            create_student_generator(spec.seed, int(student), _EXAMPLES_SPAWN_KEY)
            for student in spec.student_indices
        ]
        teacher_unit_count = model.teacher_field_count
        teachers = self._scale_and_pad_vectors(axes[:, :teacher_unit_count])
        if model.data:
            self._label_file_examples(teachers, generators)
        else:
            self._draw_training_sets(axes, teachers, generators)

    def _scale_and_pad_vectors(self, vectors: Array) -> Array:
        """Return `vectors` divided by √N and padded, so that products with inputs are fields."""
        n = self.model.parameters.n
        padded = np.zeros((*vectors.shape[:-1], inputs.get_padded_length(n)))
        padded[..., -n:] = vectors / math.sqrt(n)
        return padded

    def _label_file_examples(self, teachers: Array, generators: list[np.random.Generator]) -> None:
        """Load the data file's examples, and draw each student's noisy training labels.

        The targets come from the file's labels or, if the model has a teacher, from `teachers`.
        """
        assert self.model.data
        train, test = self.model.data.train, self.model.data.test
        self.inputs, self.test_inputs = train.x, test.x
        self.test_teacher_fields = self.compute_products(self.test_inputs, teachers)
        self.test_targets = self._convert_labels_to_targets(test.y)
        targets = self._convert_labels_to_targets(train.y)
        teacher_fields = self.compute_products(self.inputs, teachers)
        for student, generator in enumerate(generators):
            evaluator = self.evaluators[self.model_indices[student]]
            self.metadata[student, :, LABEL_COLUMN] = evaluator.sample_noisy_labels(
                teacher_fields[student], targets, 0.0, generator
            )

    def _convert_labels_to_targets(self, labels: "Labels | None") -> Array:
        """Return a data file's `labels` as numeric targets, or an empty array if unused."""
        if labels is None or not (self.model.has_labelled_inputs and self.model.data):
            return np.zeros(0)
        unique_labels, indices = np.unique(labels, return_inverse=True)
        targets = self.model.encode_labels(unique_labels.tolist(), self.model.data.classes or ())
        return np.array(targets)[indices]

    def _draw_training_sets(
        self, axes: Array, teachers: Array, generators: list[np.random.Generator]
    ) -> None:
        """Allocate `self.inputs`, and draw each student's inputs and noisy labels."""
        length = inputs.get_padded_length(self.model.parameters.n)
        leading_shape = self.metadata.shape[:2]
        if self.is_packed:
            word_count = inputs.count_chunks(length) * inputs.CHUNK_WORDS
            self.inputs = allocate_aligned_zeros((*leading_shape, word_count), uint32)
        else:
            self.inputs = allocate_aligned_zeros((*leading_shape, length), float32)
        for student, generator in enumerate(generators):
            evaluator = self.evaluators[self.model_indices[student]]
            cluster_targets, input_norms2 = self._draw_inputs(
                evaluator.model, axes[student], self.inputs[student], generator
            )
            selection = slice(student, student + 1)
            teacher_fields = compute_float64_products(self.inputs[selection], teachers[selection])
            self.metadata[student, :, LABEL_COLUMN] = evaluator.sample_noisy_labels(
                teacher_fields[0], cluster_targets, input_norms2, generator
            )

    def _draw_inputs(
        self, model: Model, axes: Array, output: StoredInputs, generator: np.random.Generator
    ) -> tuple[Array, Array]:
        """Fill `output`, [example, component or word], with one student's random inputs.

        Returns:
            For each example, the target of its cluster, and the squared norm ξ·ξ of its input.
        """
        n, mixture, example_count = model.parameters.n, model.mixture, len(output)
        probabilities = [cluster.weight for cluster in mixture.clusters]
        cluster_indices = generator.choice(len(probabilities), example_count, p=probabilities)
        centres_on_axes = np.array([cluster.centre for cluster in mixture.clusters])
        centres = (centres_on_axes @ axes / math.sqrt(n)).astype(float32)
        spreads = np.array([cluster.spread for cluster in mixture.clusters], float32)
        norms2 = np.full(example_count, float(n))
        streams_shape = 1, inputs.STREAM_ROW_COUNT, inputs.STREAM_COUNT
        streams = generator.bit_generator.random_raw(streams_shape)
        examples_per_draw = max(1, _COMPONENTS_PER_DRAW // n)
        for start in range(0, example_count, examples_per_draw):
            rows = slice(start, start + examples_per_draw)
            clusters = cluster_indices[rows]
            if model.parameters.inputs == "gaussian":
                xi = inputs.draw_gaussian_vectors(streams, len(clusters), n)[0]
                if mixture.is_clustered:
                    xi = xi * spreads[clusters, None] + centres[clusters]
                output[rows, -n:] = xi
                norms2[rows] = np.einsum("ij,ij->i", xi, xi)
                continue
            if mixture.is_clustered:
                # A ±1 component with mean m is negative with probability (1 − m)/2.
                uniforms = generator.random((len(clusters), n), float32)
                bits = inputs.pack_signs(uniforms < (1 - centres[clusters]) / 2)
            else:
                word_count = inputs.count_chunks(inputs.get_padded_length(n)) * inputs.STREAM_COUNT
                bits = generator.bit_generator.random_raw((len(clusters), word_count)).view(uint32)
            output[rows] = bits if self.is_packed else inputs.unpack_examples(bits, n)
        return np.array(model.cluster_targets)[cluster_indices], norms2

    def compute_errors(self, students: StudentParameters) -> Array:
        """Return the errors of `students` as [(ε_g, ε_p, ε_t), student].

        ε_t is the training error. ε_g and ε_p are NaN unless a data file provides a test set.
        """
        errors = np.full((3, len(self.metadata)), np.nan)
        errors[2] = self._compute_training_errors(students)
        if self.model.data:
            errors[:2] = self._compute_test_errors(students)
        return errors

    def _compute_fields(self, stored_inputs: StoredInputs, students: StudentParameters) -> Array:
        """Return the fields J·ξ/√N + bias of `students` as [student, unit, example]."""
        weights = self._scale_and_pad_vectors(students.weights)
        return self.compute_products(stored_inputs, weights) + students.bias[..., None]

    def _compute_training_errors(self, students: StudentParameters) -> Array:
        """Return each student's mean loss against the noisy labels of its training examples."""
        fields = self._compute_fields(self.inputs, students)
        errors = np.empty(len(fields))
        for model_index, evaluator in enumerate(self.evaluators):
            # With a single model, a slice selects all students without copying the arrays.
            rows = self.model_indices == model_index if len(self.evaluators) > 1 else slice(None)
            predictions = PredictionInputs(
                fields[rows].swapaxes(0, 1),
                np.moveaxis(students.state[rows], 0, -1)[..., None],
                students.tie_tolerance[rows, None],
            )
            labels = self.metadata[rows, :, LABEL_COLUMN]
            errors[rows] = evaluator.compute_losses(predictions, labels).mean(axis=1)
        return errors

    def _compute_test_errors(self, students: StudentParameters) -> Array:
        """Return [(ε_g, ε_p), student] on the test set of the data file."""
        fields = self._compute_fields(self.test_inputs, students)
        errors = np.empty((2, len(fields)))
        for student, model_index in enumerate(self.model_indices):
            evaluator = self.evaluators[model_index]
            predictions = PredictionInputs(
                fields[student], students.state[student, ..., None], students.tie_tolerance[student]
            )
            unflipped_errors = evaluator.compute_unflipped_errors(
                predictions, self.test_teacher_fields[student], self.test_targets
            )
            errors[:, student] = evaluator.apply_output_noise(unflipped_errors)
        return errors
