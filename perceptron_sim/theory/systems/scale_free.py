"""The general ODE system in normalised variables, for a scale-free rule.

Under such a rule the norm of J may collapse or diverge exponentially while its direction converges.
The solver's absolute tolerance cannot follow that, so the norm is factored out: J = s·J̃, and ln s
is an additional variable. A passive vector only accumulates J, as the sum for `average` does. It
keeps its size when J collapses, so the passive vectors have a second scale.
"""

import math
from collections.abc import Callable

import numpy as np

from ...arrays import Array
from ...model.model import Model
from ...model.order_parameters import OrderParameters
from .deterministic_terms import compute_norm_growth
from .multi_unit import MultiUnitSystem, Overlaps
from .ode_system import EXPONENT_STEP, ODESystem

# The limit on ln(passive scale/s). Beyond it, J adds nothing to a passive vector.
_MAX_LOG_RATIO = math.log(1e60)
# Below this normalised Q, growth of the norm is not fully factored out, so that J can leave 0.
_MIN_NORMALISED_Q = 0.25
# The indices of the two groups of vectors and scalars that share a scale.
_ACTIVE = 0
_PASSIVE = 1


class ScaleFreeSystem(ODESystem):
    """A system whose variables are those of an inner system for J̃, ln s and ln(passive scale/s)."""

    def __init__(
        self,
        model: Model,
        create_system: Callable[[OrderParameters], MultiUnitSystem],
        initial_student: OrderParameters,
    ) -> None:
        """Wrap the system that `create_system` returns for the normalised `initial_student`."""
        super().__init__(model, initial_student)
        self._create_system = create_system
        step = model.step
        # The power of each group's scale in each vector and scalar, as [group, vector or scalar].
        is_active = np.arange(len(step.vector_names)) < step.active_vector_count
        self._vector_powers = np.array([is_active, ~is_active], float)
        is_in_group = [
            [scalar_group == group for scalar_group in step.scalar_scaling_groups]
            for group in ("active", "passive")
        ]
        self._scalar_powers = np.array(is_in_group, float)
        self._scalar_powers *= [step.has_name(f"{name}_change") for name in step.scalar_names]

        passive_q = (self._vector_powers @ initial_student.compute_gram().diagonal())[_PASSIVE]
        active_q = initial_student.select_weights().compute_gram().item() or 1.0
        self._initial_log_scales = np.log([active_q, 1 + passive_q / active_q]) / 2
        normalised = self._scale_student(initial_student, -self._initial_log_scales.cumsum())
        self.inner_system = create_system(normalised)
        self._variable_powers = np.array([*map(self._get_variable_powers, (_ACTIVE, _PASSIVE))])
        self._copy_solver_settings(self.inner_system)

    def _copy_solver_settings(self, inner: ODESystem) -> None:
        """Adopt the solver settings of `inner`, extended to the two logarithmic scales."""
        self.relative_tolerance = inner.relative_tolerance
        self.initial_step = inner.initial_step
        self.is_stiff = inner.is_stiff
        self.max_relative_error = inner.max_relative_error
        self.max_evaluations = inner.max_evaluations
        self.absolute_tolerance = np.append(inner.absolute_tolerance, [self.relative_tolerance] * 2)
        self.variable_scales = np.append(inner.variable_scales, [1.0, 1.0])
        self.relative_jump_tolerance, self.absolute_jump_tolerance = (
            np.append(tolerance + 0 * inner.variable_scales, [np.max(tolerance)] * 2)
            for tolerance in (inner.relative_jump_tolerance, inner.absolute_jump_tolerance)
        )

    def _get_variable_powers(self, group: int) -> Array:
        """Return the power of the scale of `group` in each variable of the inner system."""
        symmetry, vector_powers = self.inner_system.symmetry, self._vector_powers[group, :, None]
        powers = Overlaps(
            axis_components=vector_powers + 0 * symmetry.initial_overlaps.axis_components,
            gram=vector_powers + vector_powers.T,
            scalars=self._scalar_powers[group, :, None],
        )
        return symmetry.pack(powers)

    def _scale_student(self, student: OrderParameters, log_scales: Array) -> OrderParameters:
        """Multiply the active and passive vectors and scalars by exp(`log_scales`) […, group]."""
        vector_factors = np.exp(log_scales @ self._vector_powers)[..., None]
        scalar_factors = np.exp(log_scales @ self._scalar_powers)[..., None]
        return student._replace(
            axis_components=student.axis_components * vector_factors,
            residual_factor=student.residual_factor * vector_factors,
            bias=student.bias * scalar_factors[..., 0, :],
            state=student.state * scalar_factors[..., 1:, :],
        )

    def create_restarted(self, initial_student: OrderParameters) -> "ScaleFreeSystem":
        return ScaleFreeSystem(self.model, self._create_system, initial_student)

    def enter_stage(self, stage: int) -> None:
        self.inner_system.enter_stage(stage)

    def get_initial_variables(self, alpha: float, rule_state: Array) -> Array:
        inner_variables = self.inner_system.get_initial_variables(alpha, rule_state)
        return np.append(inner_variables, self._initial_log_scales)

    def compute_derivatives(self, variables: Array, alpha: float) -> Array:
        """Return the inner system's derivatives minus the growth that the two scales absorb."""
        inner, normalised = self.inner_system, variables[:-2]
        h = inner.deterministic_terms.step_length
        scale_ratio = math.exp(min(variables[-1], _MAX_LOG_RATIO))
        # These factors express all vectors in units of s.
        factors = scale_ratio ** self._variable_powers[_PASSIVE]
        derivatives = inner.compute_derivatives(normalised * factors, alpha) / factors
        log_rates = self._compute_log_scale_rates(normalised, derivatives, scale_ratio)
        shrinkage = log_rates @ self._variable_powers
        if h:  # A discrete step ends with a division by the scales' growth.
            scaled_derivatives = derivatives * np.exp(-h * shrinkage)
            derivatives = scaled_derivatives + normalised * np.expm1(-h * shrinkage) / h
        else:
            derivatives = derivatives - shrinkage * normalised
        active_rate, passive_rate = log_rates
        return np.append(derivatives, [active_rate, passive_rate - active_rate])

    def _compute_log_scale_rates(
        self, normalised: Array, derivatives: Array, scale_ratio: float
    ) -> Array:
        """Return d ln(scale)/dα of both groups, such that their normalised lengths stay constant.

        s² follows |J|², and the squared passive scale follows |J|² plus the passive vectors'
        squared lengths.

        Args:
            normalised: the inner system's variables.
            derivatives: their derivatives at constant scales.
            scale_ratio: the passive scale over s.
        """
        inner = self.inner_system
        h = inner.deterministic_terms.step_length
        student, change = inner.symmetry.unpack(normalised), inner.symmetry.unpack(derivatives)
        vector_q, vector_q_growth = compute_norm_growth(
            student.axis_components, student.gram, change.axis_components, change.gram, h
        )
        weights = np.array([np.eye(len(vector_q))[0], self._vector_powers[_PASSIVE]])
        weights[_PASSIVE, 0] = scale_ratio**-2
        q, q_growth = weights @ vector_q, weights @ vector_q_growth
        relative_growth = q_growth / np.maximum(q, np.where(q_growth < 0, 0, _MIN_NORMALISED_Q))
        return np.log1p(h * relative_growth) / (2 * h) if h else relative_growth / 2

    def to_order_parameters(self, variables: Array) -> OrderParameters:
        log_scale, log_ratio = variables[:, -2], variables[:, -1].clip(max=_MAX_LOG_RATIO)
        exponent = np.round(log_scale / math.log(2) / EXPONENT_STEP) * EXPONENT_STEP
        log_scales = np.column_stack([log_scale - exponent * math.log(2), log_ratio]).cumsum(axis=1)
        normalised = self.inner_system.to_order_parameters(variables[:, :-2])
        return self._scale_student(normalised, log_scales)._replace(exponent=exponent)


def normalize_if_scale_free(
    model: Model,
    create_system: Callable[[OrderParameters], MultiUnitSystem],
    initial_student: OrderParameters,
) -> ODESystem:
    """Return the system of `create_system`, with the norm factored out if the step ignores it."""
    if model.step.is_scale_free and not model.step.has_name("rescaling"):
        return ScaleFreeSystem(model, create_system, initial_student)
    return create_system(initial_student)
