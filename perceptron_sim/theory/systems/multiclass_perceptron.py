"""The theory of the rule `multiclass-perceptron`, where a symmetry makes all classes equivalent.

Its δ depends only on the label and on the unit with the largest field. The fields are independent
except for a common shift. With their means m in units of their standard deviation, the probability
that unit k has the largest field is one integral,

    P_k = ∫ φ(t − m_k) Π_{l≠k} Φ(t − m_l) dt = ∫ hazard_k(t) Π_l Φ(t − m_l) dt

where the hazard is φ/Φ. Unlike a quasi-Monte Carlo estimate this is smooth in m, so the ODE solver
can take long steps.
"""

import math

import numpy as np

from ...arrays import Array
from ...model.effects import Effect
from ...model.model import Model
from ...model.order_parameters import OrderParameters, build_initial_order_parameters
from ..ode_theory import ODETheory
from .multi_unit import (
    MultiUnitSystem,
    Overlaps,
    SymmetryReduction,
    UpdateAverages,
    get_step_tolerance,
)
from .ode_system import ODESystem

# These effects keep the fields normal within each cluster, and δ a function of the label and the
# argmax. Anisotropy changes the fields' covariance, and reused examples are not independent of the
# student. The other effects concern a teacher's fields, heads or explicit initial overlaps, for
# which this theory is not derived.
SUPPORTED_EFFECTS = (
    Effect.CLUSTERED_INPUTS
    | Effect.LEARNT_BIAS
    | Effect.WEIGHT_DECAY
    | Effect.NORMALIZATION
    | Effect.BATCHES
    | Effect.LINEAR_AUXILIARY_VECTORS
)
# The nodes for the largest field, in standard deviations from the largest mean.
_NODE_SPACING = 0.3
_NODES = _NODE_SPACING * np.arange(-25, 26)
# A unit whose mean is this many standard deviations below the largest has the probability 0.
_MAX_MEAN_DISTANCE = 1e3
# Replaces the variance of a student at J = 0.
_MIN_VARIANCE = 1e-24
# The relative difference up to which variances count as equal.
_EQUAL_VARIANCE_TOLERANCE = 1e-9


class MulticlassPerceptronTheory(ODETheory):
    """This is not a `MultiUnitTheory`, since fluctuations break the symmetry that it requires."""

    name = "multiclass perceptron"
    method = "one integral for the probability that each class has the largest field"
    tolerance = 1e-6

    def supports_model(self, model: Model) -> bool:
        return (
            model.rule.name == "multiclass-perceptron"
            and model.has_labelled_inputs
            and model.has_only_effects(SUPPORTED_EFFECTS)
            and _has_isotropic_contrasts(model)
        )

    def create_system(self, model: Model, initial_student: OrderParameters) -> ODESystem:
        return MulticlassPerceptronSystem(model, initial_student, get_step_tolerance(model))


def _has_isotropic_contrasts(model: Model) -> bool:
    """Return whether symmetry keeps the fields independent and of equal variance, up to a shift."""
    symmetry = SymmetryReduction(model, build_initial_order_parameters(model))
    generic = symmetry.sample_generic_overlaps()
    variances = _get_contrast_variances(_compute_field_covariance(generic, model.parameters.units))
    return bool(np.ptp(variances) <= _EQUAL_VARIANCE_TOLERANCE * variances.max())


class MulticlassPerceptronSystem(MultiUnitSystem):
    """The general equations with ⟨δ⟩ = γ(L − P) in each cluster.

    L is the distribution of the label, and P that of the unit with the largest field.
    """

    def __init__(
        self, model: Model, initial_student: OrderParameters, step_tolerance: float
    ) -> None:
        super().__init__(model, initial_student, step_tolerance)
        clusters = model.mixture.clusters
        self.cluster_centres = np.array([cluster.centre for cluster in clusters])
        self.cluster_probabilities = np.array([cluster.weight for cluster in clusters])
        self.cluster_spreads = np.array([cluster.spread for cluster in clusters])
        classes = [int(target) for target in model.cluster_targets]
        self.is_target_class = np.eye(model.parameters.units)[classes]  # [cluster, unit]

    def create_restarted(self, initial_student: OrderParameters) -> "MulticlassPerceptronSystem":
        return MulticlassPerceptronSystem(self.model, initial_student, self.relative_tolerance)

    def compute_averages(self, student: Overlaps, alpha: float) -> UpdateAverages:
        unit_count, rate = self.model.parameters.units, self.compute_learning_rate(alpha)
        probabilities, spreads = self.cluster_probabilities, self.cluster_spreads
        components = student.axis_components[:unit_count]
        lam = self.deterministic_terms.lam
        # These arrays are [cluster, unit].
        label_probabilities = np.where(self.is_target_class, 1 - lam, lam / (unit_count - 1))
        field_means = (self.cluster_centres @ components.T + student.scalars[0]) / spreads[:, None]
        argmax_probabilities, gradients = _compute_argmax_probabilities(
            field_means, _compute_field_covariance(student, unit_count)
        )
        mean_updates = rate * probabilities[:, None] * (label_probabilities - argmax_probabilities)

        slopes = -rate * np.tensordot(probabilities * spreads, gradients, 1)  # by Stein's lemma
        # The label and the argmax are independent within a cluster.
        cluster_weights = rate**2 * probabilities * spreads**2
        cross_term = label_probabilities.T * cluster_weights @ argmax_probabilities
        diagonal = cluster_weights @ (label_probabilities + argmax_probabilities)
        scalar_changes = 0 * student.scalars
        if self.model.step.has_name("bias_rate"):
            scalar_changes[:1] = self.compute_scalar_changes(
                student.scalars, alpha, 1, update=mean_updates.sum(axis=0)
            )
        weight_averages = UpdateAverages(
            axis_products=mean_updates.T @ self.cluster_centres + slopes @ components,
            slopes=slopes,
            second_moment=np.diag(diagonal) - cross_term - cross_term.T,
            scalar_changes=scalar_changes,
        )
        return self.extend_to_all_vectors(weight_averages)


def _compute_field_covariance(student: Overlaps, unit_count: int) -> Array:
    """Return the covariance of the units' fields in a cluster of spread 1."""
    components = student.axis_components[:unit_count]
    return components @ components.T + student.gram[:unit_count, :unit_count]


def _compute_argmax_probabilities(means: Array, covariance: Array) -> tuple[Array, Array]:
    """Compute the probability that each unit has the largest field.

    Args:
        means: the fields' means, as [cluster, unit].
        covariance: the fields' covariance, whose contrast variances must be equal.

    Returns:
        The probabilities as [cluster, unit], and their derivatives with respect to `means` as
        [cluster, unit, unit].
    """
    from scipy.special import log_ndtr

    std = math.sqrt(max(_get_contrast_variances(covariance).mean(), _MIN_VARIANCE))
    means = (means - means.max(axis=1, keepdims=True)) / std
    z = _NODES - np.maximum(means, -_MAX_MEAN_DISTANCE)[..., None]  # t − m: [cluster, unit, node]
    log_cdf = log_ndtr(z)
    hazard = np.exp(-z * z / 2 - log_cdf) / math.sqrt(2 * math.pi)
    integrand = _NODE_SPACING * np.exp(log_cdf.sum(axis=1, keepdims=True)) * hazard
    tie_densities = integrand @ hazard.mT  # of two units both having the largest field
    gradients = np.eye(len(covariance)) * tie_densities.sum(axis=2, keepdims=True) - tie_densities
    return integrand.sum(axis=2), gradients / std


def _get_contrast_variances(covariance: Array) -> Array:
    """Return the fields' principal variances without their common shift, which keeps the argmax."""
    from scipy.linalg import helmert

    contrasts = helmert(len(covariance))  # orthonormal rows of sum 0
    return np.asarray(np.linalg.eigvalsh(contrasts @ covariance @ contrasts.T))
