"""The base class of theories in the general overlap variables, and their fluctuations."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..arrays import Array
from ..model.model import Model
from ..model.order_parameters import OrderParameters
from ..model.state_transform import StateTransform
from .fluctuations import MIN_RELATIVE_RESIDUAL, Fluctuations
from .ode_theory import ODETheory
from .systems.multi_unit import MultiUnitSystem, Overlaps, SymmetryReduction, to_overlaps
from .systems.ode_system import ODESystem
from .systems.qmc_system import QMCSystem
from .systems.scale_free import normalize_if_scale_free
from .trajectory import Trajectory, estimate_jacobian

# The ODE tolerance of the stability analysis, as a fraction of the students' scatter 1/√N.
_APPROXIMATE_TOLERANCE_FACTOR = 1e-3
# log₂ of the node count for the noise. An error of 20% in the noise moves a departure by about 2%.
_NOISE_NODE_POWER = 10
# This many units and axes of each symmetric set suffice to excite every mode.
_DISTINGUISHED_MEMBER_COUNT = 2
# Enlarges the difference steps for the Jacobian of the rescaling, which is nearly linear.
_RESCALING_STEP_FACTOR = 1e3


class MultiUnitTheory(ODETheory):
    """A theory whose `MultiUnitSystem` is valid for any overlaps, and so for their fluctuations."""

    @abstractmethod
    def create_approximate_system(
        self, model: Model, initial_student: OrderParameters, step_tolerance: float
    ) -> MultiUnitSystem:
        """Create a cheaper version of this theory's system, for the stability analysis.

        Args:
            model: a supported model.
            initial_student: the order parameters at the start. They may have less symmetry than
                the model's own initial state.
            step_tolerance: the relative ODE tolerance that suffices to follow fluctuations.

        Returns:
            A new system. Its ⟨δ δᵀ⟩ may be off by about 1%.
        """

    def create_reference_system(self, model: Model, initial_student: OrderParameters) -> ODESystem:
        """Create the equations about whose solution the stability analysis expands."""
        return normalize_if_scale_free(model, self._make_system_factory(model), initial_student)

    def create_fluctuations(self, model: Model, student: OrderParameters) -> Fluctuations:
        return OverlapFluctuations(model, student, self._make_system_factory(model))

    def _make_system_factory(self, model: Model) -> Callable[[OrderParameters], MultiUnitSystem]:
        """Return a function that creates the approximate system for an initial student."""
        step_tolerance = _APPROXIMATE_TOLERANCE_FACTOR / math.sqrt(model.parameters.n)
        return partial(self.create_approximate_system, model, step_tolerance=step_tolerance)


class OverlapFluctuations(Fluctuations):
    """Fluctuations of the overlaps, biases and states of any student whose inputs are isotropic.

    K equivalent units have about K² order parameters, but few distinct modes. So only two units
    and two axes of each symmetric set are distinguished, and the variables are the means over the
    orbits of the remaining symmetry. The linearised equations are exact for those means. The
    omitted modes are copies of the included ones, and are counted through `multiplicities`.
    """

    system: MultiUnitSystem

    def __init__(
        self,
        model: Model,
        student: OrderParameters,
        create_system: Callable[[OrderParameters], MultiUnitSystem],
    ) -> None:
        """Describe the fluctuations about the solution that starts from `student`."""
        self.full_symmetry = SymmetryReduction(model, student)
        super().__init__(create_system(_break_symmetry(self.full_symmetry, student)))
        self.symmetry = self.system.symmetry
        self._noise_system = QMCSystem(model, self.system.initial_student, 1, _NOISE_NODE_POWER)
        step = model.step
        # A vector that only accumulates J, as the sum for `average` does, has no effect on J.
        self._is_active = self._select_variables(
            len(step.vector_names) if step.has_feedback else step.active_vector_count
        )
        axis_components, gram, scalars = self.symmetry.initial_overlaps
        is_learnt = np.array([step.has_name(f"{name}_change") for name in step.scalar_names])
        may_change = Overlaps(
            np.ones_like(axis_components), np.ones_like(gram), is_learnt[:, None] + 0 * scalars
        )
        self.is_free = self._is_active & (self.symmetry.pack(may_change) > 0)
        self.multiplicities = self._compute_multiplicities()

    def _select_variables(self, vector_count: int) -> NDArray[np.bool_]:
        """Return a mask of all scalars, and of overlaps among the first `vector_count` vectors."""
        axis_components, gram, scalars = self.symmetry.initial_overlaps
        rows = 1.0 * (np.arange(len(gram)) < vector_count * self.model.parameters.units)[:, None]
        indicators = Overlaps(rows + 0 * axis_components, rows * rows.T, np.ones_like(scalars))
        return self.symmetry.pack(indicators) > 0

    def enter_stage(self, stage: int) -> None:
        if stage != self._stage:
            self._noise_system.enter_stage(stage)
        super().enter_stage(stage)
        # Sigma points lie off the sphere of `normalize`. Forcing them back within one step would
        # damp the fluctuations that they represent.
        self.system.deterministic_terms.preserves_current_norm = True

    def get_variables(self, trajectory: Trajectory, index: int) -> Array:
        overlaps = to_overlaps(trajectory.curve.select_index(index))
        return self._is_active * self.symmetry.pack(overlaps)

    def get_scales(self, variables: Array) -> Array:
        """Return scales that follow from the length of each unit's J off the axes.

        They also serve for the unit's other vectors, since a velocity acts only through J.
        """
        axis_components, gram, scalars = self.symmetry.unpack(variables)
        unit_count = self.model.parameters.units
        lengths = np.resize(np.sqrt(np.abs(gram.diagonal()[:unit_count])), len(gram))[:, None]
        lengths = np.maximum(lengths, MIN_RELATIVE_RESIDUAL**0.5 * lengths.max())
        scalar_scales = np.ones_like(scalars)
        scalar_scales[0] = lengths[:unit_count, 0]  # of the biases
        element_scales = np.concatenate(
            [lengths + 0 * axis_components, lengths * lengths.T, scalar_scales], None
        )
        # A variable is the mean over an orbit, so it has the mean scale over √(orbit size).
        orbit_sums = np.bincount(self.symmetry.orbit_indices, element_scales)
        return np.asarray(orbit_sums / self.symmetry.orbit_sizes**1.5)

    def get_initial_covariance(self) -> Array:
        """Return the covariance of uniformly random vectors if r0 is "random", and otherwise 0."""
        axis_components, gram, scalars = self.symmetry.initial_overlaps
        parameters = self.model.parameters
        is_weights = 1.0 * (np.arange(len(gram)) < parameters.units)[:, None]
        q0 = parameters.q0 if parameters.r0 == "random" else 0.0
        # The factor 2 is for G_kl and G_lk, which are one random number in an orbit's mean.
        gram_variances = 2 * q0 * q0 * is_weights * is_weights.T * (1 - np.eye(len(gram)))
        variances = self.symmetry.pack(
            Overlaps(q0 * is_weights + 0 * axis_components, gram_variances, 0 * scalars)
        )
        return np.diag(variances / self.symmetry.orbit_sizes / parameters.n)

    def compute_derivatives(self, variables: Array, alpha: float) -> Array:
        student, unit_count = self.symmetry.unpack(variables), self.model.parameters.units
        weights_gram = student.gram[:unit_count, :unit_count]
        eigenvalues, eigenvectors = np.linalg.eigh(weights_gram)
        # Identical units have a singular G, so a nearby sigma point can have an indefinite one.
        if eigenvalues[0] < 0:
            weights_gram[...] = (eigenvectors * eigenvalues.clip(0)) @ eigenvectors.T
        return self.symmetry.pack(self.system.compute_overlap_derivatives(student, alpha))

    def compute_noise(self, variables: Array, alpha: float) -> tuple[Array, Array]:
        student = self.symmetry.unpack(variables)
        terms = self._noise_system.compute_finite_size_terms(student, alpha)
        drift, covariance = (term / self.model.parameters.n for term in terms)
        if not self.model.step.has_name("rescaling"):
            return drift, covariance

        def rescale_increment(increment: Array) -> Array:
            changes = self.symmetry.unpack(increment)
            rescaled = self.system.deterministic_terms.apply_rescaling(
                *student, changes.axis_components, changes.gram
            )
            return self.symmetry.pack(Overlaps(*rescaled, changes.scalars))

        # The rescaling projects out the part of the noise that would change the norm.
        scales = _RESCALING_STEP_FACTOR * self.get_scales(variables)
        projection = estimate_jacobian(rescale_increment, 0 * variables, scales)
        return projection @ drift, projection @ covariance @ projection.T

    def compute_errors(self, variable_rows: Array, alpha: float) -> Array:
        """Evaluate J alone, since a sigma point's other vectors may have no valid Gram matrix."""
        return super().compute_errors(variable_rows * self._select_variables(1), alpha)

    def _compute_multiplicities(self) -> Array:
        """Return the number of order parameters that each variable's variance represents.

        All elements of an orbit of the full symmetry have the same variance. The variables that
        average the fewest elements show it undiminished, so they represent that orbit.
        """
        orbit_sizes, full_orbits = self.symmetry.orbit_sizes, np.zeros(len(self.is_free), np.intp)
        full_orbits[self.symmetry.orbit_indices] = self.full_symmetry.orbit_indices
        multiplicities = np.zeros(len(orbit_sizes))
        for orbit in np.unique(full_orbits[self.is_free]).tolist():
            is_in_orbit = self.is_free & (full_orbits == orbit)
            is_representative = is_in_orbit & (orbit_sizes == orbit_sizes[is_in_orbit].min())
            element_count = self.full_symmetry.orbit_sizes[orbit]
            multiplicities[is_representative] = element_count / orbit_sizes[is_representative].sum()
        return multiplicities

    def symmetrize(self, vector: Array) -> Array:
        return self.symmetry.pack(self.full_symmetry.symmetrize(self.symmetry.unpack(vector)))

    def get_transition_matrix(self, transform: StateTransform, successor: Fluctuations) -> Array:
        assert isinstance(successor, OverlapFluctuations)
        # Transform the unit vector of each variable. G takes the field of the residual factor,
        # which the transform passes through unchanged.
        axis_components, gram, scalars = self.symmetry.unpack(
            np.eye(len(self.symmetry.orbit_sizes))
        )
        exponents = np.zeros(len(gram))
        basis = OrderParameters(axis_components, gram, scalars[:, 0], scalars[:, 1:], exponents)
        axis_components, gram, bias, state, _ = transform.transform_state(self.model, basis)
        scalars = np.concatenate([bias[:, None], state], axis=1)
        images = map(Overlaps, axis_components, gram, scalars)
        return np.column_stack([successor.symmetry.pack(image) for image in images])


def _break_symmetry(symmetry: SymmetryReduction, student: OrderParameters) -> OrderParameters:
    """Return a student in which the first two units and axes of each symmetric set are distinct."""
    orbits = symmetry.unpack(np.arange(len(symmetry.orbit_sizes), dtype=float))
    units = _select_first_members(orbits.scalars[0])
    axes = _select_first_members(orbits.axis_components.min(axis=0))
    axis_components = student.axis_components.copy()
    perturbation = 1 + np.random.default_rng(0).random((len(units), len(axes)))
    axis_components[np.ix_(units, axes)] += perturbation
    return student._replace(axis_components=axis_components)


def _select_first_members(labels: Array) -> list[int]:
    """Return the indices of the first `_DISTINGUISHED_MEMBER_COUNT` occurrences of each label."""
    return [
        index
        for index, label in enumerate(labels)
        if (labels[:index] == label).sum() < _DISTINGUISHED_MEMBER_COUNT
    ]
