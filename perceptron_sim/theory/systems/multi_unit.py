"""The equations for any number of units and vectors, given the averages over examples.

A holds the vectors' components on the axes, and G is the Gram matrix of their residuals. δ is the
update coefficient including the learning rate, ζ is the example's projection on the axes, and w is
the part of the fields that comes from the residuals. Let ⟨δ w⟩ = S G, and let T be S plus the
mixing rates. Then

    dA/dα = ⟨δ ζᵀ⟩        dG/dα = T G + G Tᵀ + h T G Tᵀ + ⟨spread² δ δᵀ⟩

plus the other terms of deterministic_terms.py, and each bias and state follows its mean change.
h is 0 unless the model has batches or momentum. In that case d/dα denotes the increment of a step
of h = b/N divided by h. Each subclass of `MultiUnitSystem` supplies the averages.
"""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...arrays import Array
from ...model.model import Model
from ...model.order_parameters import OrderParameters, triangularize_rows
from .deterministic_terms import DeterministicTerms
from .ode_system import IntegrationError, ODESystem
from .symmetry import compute_orbits, find_zero_axes

# The relative tolerance of each ODE step, which keeps ε_g accurate to 10⁻⁶.
_CONTINUOUS_STEP_TOLERANCE = 1e-10
# The same for a discrete model, where replacing the map by an ODE causes a far larger error.
_DISCRETE_STEP_TOLERANCE = 3e-6
# The absolute tolerance over the relative one. So G keeps the relative tolerance until it falls to
# this fraction of the norms.
_ABSOLUTE_TOLERANCE_FACTOR = 3e-6
# The rounding errors of the averages permit no finer absolute tolerance.
_MIN_ABSOLUTE_TOLERANCE = 1e-13
# The tolerances do not distinguish a smaller squared length from 0.
_MIN_SQUARED_LENGTH = 1e-14
# See `ODESystem.variable_scales`.
_VARIABLE_SCALE = 1e-2
# `initial_step` as a fraction of the time scale on which the initial student can change.
_INITIAL_STEP_FRACTION = 0.03
# The Q from which that time scale is computed for a student that starts at J = 0.
_NOMINAL_Q_AT_ORIGIN = 1e-2


class Overlaps(NamedTuple):
    """The variables of the equations, or their derivatives. Row v·K + k is vector v of unit k."""

    axis_components: Array  # A: [vector, axis]
    gram: Array  # G: [vector, vector]
    scalars: Array  # the bias θ and then the states: [1 + state, unit]


class UpdateAverages(NamedTuple):
    """Averages over the examples, in which δ has an element for each vector."""

    axis_products: Array  # ⟨δ ζᵀ⟩: [vector, axis]
    slopes: Array  # S: [vector, vector]
    second_moment: Array  # ⟨spread² δ δᵀ⟩: [vector, vector]
    scalar_changes: Array  # the mean change of the bias and of each state: [1 + state, unit]


class SymmetryReduction:
    """Packs overlaps into one variable per orbit: a set of elements that symmetry keeps equal.

    An element is an entry of the concatenation of the flattened arrays of `Overlaps`.

    Attributes:
        orbit_indices: the orbit of each element.
        orbit_sizes: the number of elements in each orbit.
        is_zero_axis: for each axis, whether symmetry keeps all components on it at 0.
        nonzero_mask: 0 for each element on such an axis, and otherwise 1.
    """

    def __init__(self, model: Model, initial_student: OrderParameters) -> None:
        self.initial_overlaps = to_overlaps(initial_student)
        axis_components, gram, _ = self.initial_overlaps
        self.orbit_indices = compute_orbits(model, *self.initial_overlaps)
        self.orbit_sizes = np.bincount(self.orbit_indices)
        self.is_zero_axis = find_zero_axes(model, axis_components)
        self._gram_offset = axis_components.size
        self._scalars_offset = axis_components.size + gram.size
        self.nonzero_mask = np.ones(len(self.orbit_indices))
        self.nonzero_mask[: self._gram_offset] = np.tile(~self.is_zero_axis, len(axis_components))

    def pack(self, overlaps: Overlaps) -> Array:
        """Return the variables: the mean of `overlaps` over each orbit."""
        elements = np.concatenate(overlaps, None) * self.nonzero_mask
        return np.bincount(self.orbit_indices, elements) / self.orbit_sizes

    def unpack(self, variables: Array) -> Overlaps:
        """Return the overlaps for `variables`, which may have leading dimensions."""
        elements, leading_shape = variables[..., self.orbit_indices], variables.shape[:-1]
        template = self.initial_overlaps
        axis_components = elements[..., : self._gram_offset]
        gram = elements[..., self._gram_offset : self._scalars_offset]
        scalars = elements[..., self._scalars_offset :]
        return Overlaps(
            axis_components.reshape(*leading_shape, *template.axis_components.shape),
            gram.reshape(*leading_shape, *template.gram.shape),
            scalars.reshape(*leading_shape, *template.scalars.shape),
        )

    def sample_generic_overlaps(self) -> Overlaps:
        """Return fixed random overlaps, whose elements are equal only within each orbit."""
        return self.unpack(np.random.default_rng(0).random(len(self.orbit_sizes)))

    def symmetrize(self, overlaps: Overlaps) -> Overlaps:
        """Return `overlaps` with each element replaced by the mean over its orbit."""
        return self.unpack(self.pack(overlaps))


def get_step_tolerance(model: Model) -> float:
    """Return the relative ODE tolerance for a system whose averages are exact."""
    return _DISCRETE_STEP_TOLERANCE if model.is_discrete else _CONTINUOUS_STEP_TOLERANCE


def to_overlaps(student: OrderParameters) -> Overlaps:
    """Convert the order parameters of one student to A, G and its scalars."""
    axis_components, residual_factor, bias, state, _ = student
    return Overlaps(axis_components, residual_factor @ residual_factor.T, np.vstack([bias, state]))


def symmetric_sqrt(gram: Array) -> Array:
    """Return the symmetric square root of `gram`. Negative eigenvalues from rounding count as 0."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    return np.asarray((eigenvectors * np.sqrt(eigenvalues.clip(0))[..., None, :]) @ eigenvectors.mT)


class MultiUnitSystem(ODESystem):
    """An ODE system for any number of units, with one variable per symmetry orbit of overlaps."""

    def __init__(
        self, model: Model, initial_student: OrderParameters, step_tolerance: float
    ) -> None:
        """Set up the equations, with `step_tolerance` as the relative tolerance of the solver."""
        super().__init__(model, initial_student)
        self.symmetry = SymmetryReduction(model, initial_student)
        self.relative_tolerance = step_tolerance
        variable_count = len(self.symmetry.orbit_sizes)
        absolute = max(step_tolerance * _ABSOLUTE_TOLERANCE_FACTOR, _MIN_ABSOLUTE_TOLERANCE)
        self.absolute_tolerance = np.full(variable_count, absolute)
        self.variable_scales = np.full(variable_count, _VARIABLE_SCALE)
        vector_count, unit_count = len(initial_student.axis_components), model.parameters.units
        # [unit, vector]: selects the units' J among all vectors.
        self._weight_selector = np.eye(unit_count, vector_count)
        # [vector, unit]: 1 where a vector receives the unit's update.
        self._update_coefficients = np.tile(np.eye(unit_count), (vector_count // unit_count, 1))
        self._update_coefficients[unit_count * model.step.active_vector_count :] = 0
        time_scale = self.compute_time_scale(model.initial_q or _NOMINAL_Q_AT_ORIGIN)
        self.initial_step = _INITIAL_STEP_FRACTION * time_scale

    @abstractmethod
    def compute_averages(self, student: Overlaps, alpha: float) -> UpdateAverages:
        """Average the update over the examples of the current stage.

        Args:
            student: the overlaps of all vectors. The solver may pass a G that is slightly
                indefinite.
            alpha: the time, on which annealing and a user-defined rule may depend.

        Returns:
            The averages for all vectors. `extend_to_all_vectors` derives them from those of J.
        """

    def enter_stage(self, stage: int) -> None:
        self.deterministic_terms = DeterministicTerms(self.model, stage)

    def get_initial_variables(self, alpha: float, rule_state: Array) -> Array:
        return self.symmetry.pack(self.symmetry.initial_overlaps)

    def extend_to_all_vectors(self, weight_averages: UpdateAverages) -> UpdateAverages:
        """Extend the averages for J to auxiliary vectors that receive the same update, or none."""
        if not self.model.step.auxiliary_vectors:
            return weight_averages
        coefficients = self._update_coefficients
        return UpdateAverages(
            coefficients @ weight_averages.axis_products,
            coefficients @ weight_averages.slopes @ self._weight_selector,
            coefficients @ weight_averages.second_moment @ coefficients.T,
            weight_averages.scalar_changes,
        )

    def compute_learning_rate(self, alpha: float) -> float:
        """Return the learning rate γ at `alpha` in the current stage, including any annealing."""
        values = self.deterministic_terms.parameter_values | {"alpha": alpha}
        return self.model.step.build_python_evaluator("learning_rate")(values)[0]

    def compute_scalar_changes(
        self, scalars: Array, alpha: float, row_count: int, **means: ArrayLike
    ) -> Array:
        """Return the mean change of the first `row_count` rows of `scalars` [1 + state, unit].

        `means` are the averages of quantities of the step, by name. The result is exact if the
        changes are linear in those quantities.
        """
        step = self.model.step
        scalars_by_name = dict(zip(step.scalar_names, scalars, strict=True))
        values = self.deterministic_terms.parameter_values | scalars_by_name | means
        change_names = ("bias_change", *step.state_change_names)[:row_count]
        evaluate = step.build_python_evaluator(*change_names, inputs=tuple(means))
        changes = np.zeros((row_count, scalars.shape[1]))
        for row, change in zip(changes, evaluate(values | {"alpha": alpha}), strict=True):
            row[:] = change
        return changes

    def compute_overlap_derivatives(self, student: Overlaps, alpha: float) -> Overlaps:
        """Return dA/dα, dG/dα and the scalars' derivatives by the module's equations."""
        averages, terms = self.compute_averages(student, alpha), self.deterministic_terms
        growth = averages.slopes + terms.mixing_matrix  # T
        growth_gram = growth @ student.gram
        second_order = terms.step_length * growth_gram @ growth.T
        d_gram = growth_gram + growth_gram.T + second_order + averages.second_moment
        d_components = (
            averages.axis_products * ~self.symmetry.is_zero_axis
            + terms.mixing_matrix @ student.axis_components
        )
        d_components, d_gram = terms.apply_rescaling(*student, d_components, d_gram)
        d_components, d_gram = terms.apply_drift(student.axis_components, d_components, d_gram)
        return Overlaps(d_components, d_gram, averages.scalar_changes)

    def compute_derivatives(self, variables: Array, alpha: float) -> Array:
        student = self.symmetry.unpack(variables)
        change = self.compute_overlap_derivatives(student, alpha)
        q = np.square(student.axis_components).sum(axis=1) + student.gram.diagonal()
        k = q[: self.model.parameters.units].argmax()  # the unit with the largest norm
        q_growth = 2 * student.axis_components[k] @ change.axis_components[k] + change.gram[k, k]
        self.check_norm(abs(q[k]), q_growth, alpha)
        derivatives = self.symmetry.pack(change)
        if not np.isfinite(derivatives).all():
            raise IntegrationError("its derivatives are nan or inf")
        return derivatives

    def to_order_parameters(self, variables: Array) -> OrderParameters:
        axis_components, gram, scalars = self.symmetry.unpack(variables)
        if self.model.step.auxiliary_vectors:
            # The vectors' lengths may differ by many orders of magnitude, so they are divided out.
            squared_lengths = np.abs(np.diagonal(gram, axis1=1, axis2=2)) + _MIN_SQUARED_LENGTH
            lengths = np.sqrt(squared_lengths)[..., None]
            factor = triangularize_rows(lengths * symmetric_sqrt(gram / lengths / lengths.mT))
        else:
            factor = symmetric_sqrt(gram)
        exponents = np.zeros(len(scalars))
        return OrderParameters(axis_components, factor, scalars[:, 0], scalars[:, 1:], exponents)
