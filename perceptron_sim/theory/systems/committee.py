"""The theory of committees that learn by `gradient` or `correlation`, where closed forms exist."""

from typing import Protocol

import numpy as np

from ...arrays import Array
from ...model.effects import Effect
from ...model.geometry import compute_teacher_factor
from ...model.model import Model
from ...model.order_parameters import OrderParameters
from ..multi_unit_theory import MultiUnitTheory
from .erf_committee import ErfAverages
from .multi_unit import MultiUnitSystem, Overlaps, UpdateAverages, get_step_tolerance
from .ode_system import ODESystem
from .polynomial_committee import PolynomialAverages
from .quadruples import FieldQuadruples
from .relu_committee import ReluAverages

# The closed forms assume jointly normal fields of mean 0, whose covariance is that of the vectors.
# Clusters and biases shift the means, anisotropy and teacher field noise change the covariance, and
# reused examples are not independent of the student.
SUPPORTED_EFFECTS = (
    Effect.TARGET_NOISE
    | Effect.TEACHER_DRIFT
    | Effect.TEACHER_SWITCHES
    | Effect.WEIGHTED_TEACHER_UNITS
    | Effect.EXPLICIT_INITIAL_OVERLAPS
    | Effect.WEIGHTED_STUDENT_UNITS
    | Effect.LEARNT_HEAD
    | Effect.WEIGHT_DECAY
    | Effect.NORMALIZATION
    | Effect.BATCHES
    | Effect.LINEAR_AUXILIARY_VECTORS
)


class ClosedFormAverages(Protocol):
    """The Gaussian averages for one family of activations g.

    The fields are the teacher's `teacher_count` fields followed by the student's fields y_k. They
    have mean 0 and the covariance `covariance` [field, field]. The error is Σ weights · g(field)
    over all fields.

    Attributes:
        rounding_error: the finest absolute ODE tolerance that the averages' own error permits.
    """

    rounding_error: float

    def compute_activation_products(self, covariance: Array) -> Array:
        """Return ⟨g(x) g(y)⟩ for each pair of fields x and y, as [field, field]."""

    def compute_mean_slopes(self, covariance: Array, weights: Array, teacher_count: int) -> Array:
        """Return ⟨∂/∂field of error · g′(y_k)⟩, as [k, field]."""

    def compute_delta_products(
        self, covariance: Array, weights: Array, quadruples: FieldQuadruples, sigma: float
    ) -> Array:
        """Return ⟨(error + noise)² g′(y_k) g′(y_l)⟩ for each pair k, l of `quadruples.pairs`.

        The noise is normal, with the standard deviation `sigma`.
        """


def _select_closed_forms(model: Model, is_approximate: bool = False) -> ClosedFormAverages | None:
    """Return the averages for the model's activations, or None if there are no closed forms.

    If `is_approximate`, the expensive `compute_delta_products` may be off by 1%.
    """
    teacher, student = model.teacher, model.activation
    if teacher is student and student.erf_sums:
        high_precision, medium_precision, low_precision = student.erf_sums
        return ErfAverages(high_precision, low_precision if is_approximate else medium_precision)
    if teacher.name == student.name == "relu":
        return ReluAverages(is_approximate)
    if teacher.polynomial_coefficients and student.polynomial_coefficients:
        return PolynomialAverages(model)
    return None


class CommitteeTheory(MultiUnitTheory):
    name = "committee"
    method = "closed forms for erf, tanh, relu and polynomial units"
    tolerance = 1e-4  # for tanh, which is approximated by erf units. The others reach 10⁻⁶.

    def supports_model(self, model: Model) -> bool:
        return (
            model.rule.name in ("gradient", "correlation")
            and model.has_only_effects(SUPPORTED_EFFECTS)
            and _select_closed_forms(model) is not None
        )

    def create_system(self, model: Model, initial_student: OrderParameters) -> ODESystem:
        return CommitteeSystem(model, initial_student, get_step_tolerance(model))

    def create_approximate_system(
        self, model: Model, initial_student: OrderParameters, step_tolerance: float
    ) -> MultiUnitSystem:
        return CommitteeSystem(model, initial_student, step_tolerance, is_approximate=True)


class CommitteeSystem(MultiUnitSystem):
    """The general equations with closed-form averages, for δ_k = γ · head_k · error · g′(y_k).

    The error's weights are the teacher's heads and, under `gradient`, minus the student's heads.
    """

    def __init__(
        self,
        model: Model,
        initial_student: OrderParameters,
        step_tolerance: float,
        is_approximate: bool = False,
    ) -> None:
        """Select the closed forms. If `is_approximate`, the expensive ⟨δ δᵀ⟩ may be off by 1%."""
        super().__init__(model, initial_student, step_tolerance)
        unit_count, teacher_count = model.parameters.units, model.parameters.teacher_units
        closed_forms = _select_closed_forms(model, is_approximate)
        assert closed_forms
        self.closed_forms = closed_forms
        self.is_approximate = is_approximate
        self.student_coefficient = -1.0 if model.rule.name == "gradient" else 0.0
        teacher_axes = np.eye(teacher_count, model.axis_count)
        self.teacher_components = compute_teacher_factor(model) @ teacher_axes
        self.teacher_heads = np.broadcast_to(model.parameters.teacher_head, teacher_count)
        self.absolute_tolerance = np.maximum(self.absolute_tolerance, closed_forms.rounding_error)
        # ⟨δ δᵀ⟩ is expensive, so it is computed for one pair of units from each orbit.
        generic = self.symmetry.sample_generic_overlaps()
        _, representatives, self.pair_orbit_indices = np.unique(
            generic.gram[:unit_count, :unit_count], return_index=True, return_inverse=True
        )
        pairs = np.column_stack(np.divmod(representatives, unit_count)) + teacher_count
        covariance = self._compute_field_covariance(generic, self._stack_axis_components(generic))
        self.quadruples = FieldQuadruples.from_pairs(pairs, covariance)

    def _stack_axis_components(self, student: Overlaps) -> Array:
        """Return the components of the teacher's units and then the student's, as [field, axis]."""
        student_components = student.axis_components[: self.model.parameters.units]
        return np.vstack([self.teacher_components, student_components])

    def _compute_field_covariance(self, student: Overlaps, components: Array) -> Array:
        """Return the covariance of all fields, given `components` from `_stack_axis_components`."""
        unit_count, covariance = self.model.parameters.units, components @ components.T
        covariance[-unit_count:, -unit_count:] += student.gram[:unit_count, :unit_count]
        return covariance

    def create_restarted(self, initial_student: OrderParameters) -> "CommitteeSystem":
        return CommitteeSystem(
            self.model, initial_student, self.relative_tolerance, self.is_approximate
        )

    def compute_averages(self, student: Overlaps, alpha: float) -> UpdateAverages:
        step, forms = self.model.step, self.closed_forms
        unit_count, teacher_count = self.model.parameters.units, len(self.teacher_components)
        if step.has_name("head"):
            heads = student.scalars[step.scalar_names.index("head")]
        else:
            heads = np.ones(unit_count)
        weights = np.concatenate([self.teacher_heads, self.student_coefficient * heads])
        rates = self.compute_learning_rate(alpha) * heads[:, None]
        components = self._stack_axis_components(student)
        covariance = self._compute_field_covariance(student, components)

        slopes = rates * forms.compute_mean_slopes(covariance, weights, teacher_count)
        sigma = self.deterministic_terms.sigma
        orbit_products = forms.compute_delta_products(covariance, weights, self.quadruples, sigma)
        products = orbit_products[self.pair_orbit_indices].reshape(unit_count, unit_count)
        scalar_changes = 0 * student.scalars
        if step.has_name("head_rate"):
            head_delta = forms.compute_activation_products(covariance)[teacher_count:] @ weights
            scalar_changes = self.compute_scalar_changes(
                student.scalars, alpha, len(scalar_changes), head_delta=head_delta
            )
        weight_averages = UpdateAverages(
            axis_products=slopes @ components,  # by Stein's lemma
            slopes=slopes[:, teacher_count:],
            second_moment=rates * rates.T * products,
            scalar_changes=scalar_changes,
        )
        return self.extend_to_all_vectors(weight_averages)
