"""Targets, labels and losses of examples whose fields are known.

Fields have the shape [unit, …]. `teacher_fields` are the inputs' components along the teacher's
axes. `input_labels` are the labels that come with the inputs, from their cluster or from a data
file, and are used only if `model.has_labelled_inputs`.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Array
from ..kernels.elementwise import ElementwiseEvaluator
from ..model.geometry import (
    compute_teacher_directions,
    compute_teacher_scalars,
    has_correlated_teacher,
)
from ..model.model import Model
from ..model.students.sign import TEACHER_TIE_TOLERANCE
from .normal import build_sphere_nodes, cdf

# Replaces an orthogonal component's squared norm of 0, whose root is a divisor.
_MIN_SQUARED_NORM = 1e-300
# The Gauss nodes for the direction of weight noise, where it is combined with target noise.
_WEIGHT_NOISE_NODE_COUNT = 200
# The teacher's sign changes are bracketed on a grid that extends this far beyond each cluster.
_SEARCH_RANGE_SIGMAS = 10
_SEARCH_GRID_SIZE = 2**15
# The grid is shifted by this fraction of its range, so that no point falls on a round number.
_SEARCH_GRID_OFFSET = 1e-5
# These bisections reduce a bracket to rounding error.
_BISECTION_COUNT = 60
# A sign change that is this close to 0 is at 0.
_ZERO_POSITION_TOLERANCE = 1e-15


class PredictionInputs(NamedTuple):
    """The inputs of a student's predictions. The trailing dimensions are broadcast."""

    fields: Array  # [unit, …]
    state: Array  # [state variable, unit, …]; the output may depend on these, as on learnt heads
    tie_tolerance: float | Array = 0.0  # fields that differ by at most this are tied


class LossEvaluator:
    """Evaluates the targets, outputs and losses of `model` in schedule stage `stage`, on arrays."""

    def __init__(self, model: Model, stage: int = 0) -> None:
        self.model = model
        self.stage = stage
        self.constants = model.compute_constants(stage)
        self._function_cache: dict[tuple[str, ...], ElementwiseEvaluator] = {}

    def _evaluate_quantity(self, name: str, **inputs: ArrayLike) -> Array:
        """Return the step's quantity `name`, computed elementwise from the quantities `inputs`."""
        key = (name, *inputs)
        if key not in self._function_cache:
            step = self.model.evaluation_step
            self._function_cache[key] = ElementwiseEvaluator(self.model, step, [name], [*inputs])
            self._function_cache[key].enter_stage(self.stage)
        (values,) = self._function_cache[key](**inputs)
        return values

    def compute_total_response(self, teacher_fields: Array, input_labels: float | Array) -> Array:
        """Return the sum of the teacher units' responses, or `input_labels` if there are none."""
        if self.model.has_labelled_inputs:
            return np.asarray(input_labels, float)
        if self.model.has_linear_target:
            return teacher_fields[0]
        if has_correlated_teacher(self.model):
            teacher_fields = np.tensordot(compute_teacher_directions(self.model), teacher_fields, 1)
        return np.asarray(self.compute_unit_responses(teacher_fields).sum(axis=0))

    def compute_unit_responses(self, fields: Array) -> Array:
        """Return each teacher unit's contribution to the target, as [teacher unit, …].

        `fields` has the inputs' components along the units' directions, including any weight noise.
        """
        step = self.model.evaluation_step
        trailing_axes = tuple(range(2, fields.ndim + 1))
        scalars = np.expand_dims(compute_teacher_scalars(self.model, step), trailing_axes)
        scalars_by_name = dict(zip(step.teacher_scalars, scalars, strict=True))
        return self._evaluate_quantity("response", noisy_teacher_field=fields, **scalars_by_name)

    def compute_target(self, teacher_fields: Array, input_labels: float | Array) -> Array:
        """Return the noiseless target: the total response, as modified by the model's parts."""
        response = self.compute_total_response(teacher_fields, input_labels)
        if self.model.has_unmodified_units:
            return response
        return self._evaluate_quantity("target", response=response)

    def compute_noisy_fields(self, teacher_fields: Array, orthogonal_fields: Array) -> Array:
        """Return the teacher's fields under weight noise.

        `orthogonal_fields` are the inputs' components along a random direction orthogonal to B.
        """
        return self._evaluate_quantity(
            "noisy_teacher_field", teacher_field=teacher_fields, orthogonal_field=orthogonal_fields
        )

    def compute_output(self, fields: Array, state: Array) -> Array:
        """Return a student's real-valued output, from its units' fields and state variables."""
        return np.asarray(self.compute_activities(fields, state).sum(axis=0))

    def compute_activities(self, fields: Array, state: Array) -> Array:
        """Return each unit's contribution to a student's real-valued output."""
        # The first scalar of a step is the bias, and the others are its state variables.
        state_names = self.model.step.scalar_names[1:]
        required_names = self.model.evaluation_step.scalar_names[1:]
        state_by_name = {name: state[state_names.index(name)] for name in required_names}
        return self._evaluate_quantity("activity", field=fields, **state_by_name)

    def compute_partition_function(self, fields: Array, max_field: Array) -> Array:
        """Return the denominator of an argmax student's softmax, relative to its largest field."""
        return self._evaluate_quantity("boltzmann", field=fields, max_field=max_field).sum(axis=0)

    def sample_noisy_labels(
        self,
        teacher_fields: Array,
        input_labels: Array,
        squared_norms: float | Array,
        rng: np.random.Generator,
    ) -> Array:
        """Draw the noisy label of each stored example. `squared_norms` are the inputs' |ξ|²."""
        if self.model.parameters.inputs == "binary":
            teacher_fields = snap_to_zero(teacher_fields, TEACHER_TIE_TOLERANCE)
        count = len(input_labels) if self.model.has_labelled_inputs else teacher_fields.shape[1]
        noise = {
            "flip_uniform": rng.random(count),
            "label_tie_bit": rng.random(count) < 0.5,
            "normal": rng.standard_normal(count),
        }
        if self.model.step.has_name("omega"):
            # A coordinate of a random unit vector in N − 1 dimensions has a beta distribution.
            beta_shape = self.model.parameters.n / 2 - 1
            cosines = 2 * rng.beta(beta_shape, beta_shape, count) - 1
            orthogonal_norms = np.sqrt(np.abs(squared_norms - teacher_fields[0] ** 2))
            teacher_fields = self.compute_noisy_fields(teacher_fields, cosines * orthogonal_norms)
        return self._evaluate_quantity(
            self.model.step.noisy_label_name,
            response=self.compute_total_response(teacher_fields, input_labels),
            **noise,
        )

    def compute_losses(self, inputs: PredictionInputs, labels: Array) -> Array:
        """Return each example's loss: the zero-one loss of a classifier, or half the squared error.

        A tie has the expected loss of a uniform random choice. A sign student's `labels` may be
        expected values in [−1, 1].
        """
        fields, state, tie_tolerance = inputs
        match self.model.student.name:
            case "sign":
                return (1 - np.sign(snap_to_zero(fields[0], tie_tolerance)) * labels) / 2
            case "argmax":
                is_max = fields >= fields.max(axis=0) - tie_tolerance
                classes = np.broadcast_to(labels, fields.shape[1:]).astype(np.intp)[None]
                return 1 - np.take_along_axis(is_max, classes, 0)[0] / is_max.sum(axis=0)
        return (self.compute_output(fields, state) - labels) ** 2 / 2

    def compute_unflipped_errors(
        self,
        inputs: PredictionInputs,
        teacher_fields: Array,
        input_labels: float | Array,
        weights: Array | None = None,
    ) -> Array:
        """Average the losses over the last axis, uniformly or with `weights` that sum to about 1.

        Returns:
            ε_g and the error against the noisy target before label flips, along a new first axis.
            They differ only for a sign student with weight noise or target noise.
        """
        target = self.compute_target(teacher_fields, input_labels)
        is_sign_student = self.model.student.name == "sign"

        def average_losses(labels: Array) -> Array:
            losses = self.compute_losses(inputs, labels)
            return losses.mean(axis=-1) if weights is None else (losses * weights).sum(axis=-1)

        eps_g = noisy_error = average_losses(np.sign(target) if is_sign_student else target)
        if is_sign_student and self.has_field_noise:
            noisy_error = average_losses(2 * self.compute_positive_probability(target) - 1)
        return np.array([eps_g, noisy_error])

    def apply_output_noise(self, errors: Array) -> Array:
        """Return ε_g and ε_p, from the two `errors` that `compute_unflipped_errors` returns."""
        eps_g, noisy_error = errors
        eps_p = self.model.student.compute_prediction_error(noisy_error, self.constants)
        return np.array([eps_g, eps_p])

    @cached_property
    def has_field_noise(self) -> bool:
        """Whether weight noise or target noise is nonzero in this stage."""
        return bool(self.constants.get("omega_sine") or self.constants.get("sigma"))

    def compute_positive_probability(self, target: Array) -> Array:
        """Return the probability that `target` is positive after weight noise and target noise.

        With weight noise this assumes binary inputs, for which |ξ|² = N.
        """
        sigma, n = self.constants.get("sigma", 0.0), self.model.parameters.n
        omega_sine = self.constants.get("omega_sine")
        if not omega_sine:
            return cdf(target / sigma) + 0 * target  # The second term restores the shape.
        mean = self.constants["omega"] * target
        max_deviation = omega_sine * np.sqrt(np.maximum(n - target**2, _MIN_SQUARED_NORM))
        if sigma:
            nodes, weights = build_sphere_nodes(n - 1, _WEIGHT_NOISE_NODE_COUNT)
            return cdf((mean[..., None] + max_deviation[..., None] * nodes) / sigma) @ weights
        from scipy.special import betainc

        return betainc(n / 2 - 1, n / 2 - 1, np.clip(0.5 + mean / max_deviation / 2, 0, 1))

    @cached_property
    def sign_discontinuities(self) -> tuple[float, Array, Array]:
        """The probability of a positive target, as a step function of a single teacher field.

        The tuple holds its value at −∞, the positions of its jumps, and their signed sizes.
        """
        if self.model.has_linear_target:
            return 0.0, np.zeros(1), np.ones(1)
        max_field = max(
            abs(cluster.centre[0]) + _SEARCH_RANGE_SIGMAS * cluster.spread
            for cluster in self.model.mixture.clusters
        )
        grid = np.linspace(-max_field, max_field, _SEARCH_GRID_SIZE)
        grid += _SEARCH_GRID_OFFSET * max_field

        def compute_probability(fields: Array) -> Array:
            return (1 + np.sign(self.compute_target(fields[None], 0.0))) / 2

        probabilities = compute_probability(grid)
        jump_indices = np.flatnonzero(np.diff(probabilities))
        low, high = grid[jump_indices], grid[jump_indices + 1]
        for _ in range(_BISECTION_COUNT if len(jump_indices) else 0):
            middle = (low + high) / 2
            is_before_jump = compute_probability(middle) == probabilities[jump_indices]
            low = np.where(is_before_jump, middle, low)
            high = np.where(is_before_jump, high, middle)
        positions = snap_to_zero(high, _ZERO_POSITION_TOLERANCE)
        return probabilities[0], positions, np.diff(probabilities)[jump_indices]


def snap_to_zero(values: Array, tolerance: float | Array) -> Array:
    """Return `values`, with 0 for those whose magnitude is at most `tolerance`."""
    return np.where(np.abs(values) <= tolerance, 0.0, values)
