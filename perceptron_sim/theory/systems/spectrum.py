"""The theory of one unit whose inputs have a spectrum of variances s_i.

Component i of J is m(s_i) B_i plus noise of variance v(s_i), where B is the teacher. With (a, b)
the regression coefficients of the update δ on the teacher's and the student's field,

    dm/dα = s (a + b m)        dv/dα = s (2 b v + ⟨δ²⟩)

plus the terms of deterministic_terms.py. Both are smooth in ln s, so a few dozen values of s
represent any number of components. The equations omit terms of order s_i/N, which a steep spectrum
makes large at any N. So they are solved again with the leading such term, to estimate their error.
"""

import math
from typing import NamedTuple

import numpy as np

from ...arrays import Array
from ...model.effects import Effect
from ...model.model import Model
from ...model.order_parameters import OrderParameters, build_initial_order_parameters
from ...model.spectrum import compute_input_variances, compute_teacher_components
from ..base import TheorySolution
from ..discrete_trajectory import solve_trajectory
from ..evaluation_cache import EvaluationCache
from ..fluctuations import Fluctuations
from ..ode_theory import ODESolution, ODETheory, compute_observables, find_inaccurate_values
from ..trajectory import Trajectory
from .deterministic_terms import DeterministicTerms
from .ode_system import ODESystem
from .one_unit import OneUnitSystem

# The variables describe one vector against one fixed teacher vector, in continuous time, with a
# rule that acts through the fields alone. The other effects add axes, vectors or discrete steps,
# change the teacher, or are not part of the derivation.
SUPPORTED_EFFECTS = (
    Effect.ANISOTROPY
    | Effect.TARGET_NOISE
    | Effect.LEARNT_BIAS
    | Effect.WEIGHT_DECAY
    | Effect.NORMALIZATION
)
# The theory is omitted where its relative error at the model's N may exceed this.
_MAX_RELATIVE_ERROR = 0.02
# The number of Chebyshev nodes in each interval of ln s of width 1.
_NODES_PER_INTERVAL = 7
# A narrower range of ln s is represented by a single node.
_MIN_LOG_RANGE = 1e-9
# Fluctuations of the overlaps shift the mean ε_g by up to this many times their variance. The
# values were fitted to simulations. The default covers superlinear activations, such as `square`.
_SENSITIVITY_BY_ACTIVATION = {"sign": 1.0, "linear": 1.0, "erf": 1.0, "relu": 2.0}
_DEFAULT_SENSITIVITY = 20.0
# The largest N that a message may recommend, since a spectrum is simulated with explicit vectors.
_MAX_FEASIBLE_N = 10**6
# `initial_step` as a fraction of the time scale on which the initial student can change.
_INITIAL_STEP_FRACTION = 1e-3
# The Q from which that time scale is computed for a student that starts at J = 0.
_NOMINAL_Q_AT_ORIGIN = 1e-9
# For the variables m, v, and θ with the states. Those of v are finer, since it is a square.
_ABSOLUTE_TOLERANCES = 1e-11, 1e-20, 1e-12
_VARIABLE_SCALES = 1e-2, 1e-10, 1e-2


class SpectrumTheory(ODETheory):
    name = "spectrum"
    method = "one unit's adaptive quadrature, with Chebyshev nodes for the input variances"
    tolerance = _MAX_RELATIVE_ERROR

    def supports_model(self, model: Model) -> bool:
        return bool(model.parameters.spectrum)

    def get_unsupported_reason(self, model: Model) -> str | None:
        if model.stores_examples:
            return super().get_unsupported_reason(model)
        if not model.has_single_unit:
            return "there is no theory for --spectrum with several student or teacher units"
        if unsupported_parts := model.get_unsupported_parts(SUPPORTED_EFFECTS):
            return f"there is no theory for --spectrum with {' and '.join(unsupported_parts)}"
        if _estimate_fluctuation_bias(model, model.parameters.n) < _MAX_RELATIVE_ERROR:
            return super().get_unsupported_reason(model)
        larger_n_helps = _estimate_fluctuation_bias(model, _MAX_FEASIBLE_N) < _MAX_RELATIVE_ERROR
        hint = "a flatter spectrum, a larger N" if larger_n_helps else "a flatter spectrum"
        return (
            f"there is no theory accurate to {_MAX_RELATIVE_ERROR:.0%} for --spectrum "
            f"{model.parameters.spectrum:g}, since a few components dominate the variance; "
            f"use {hint} or a linear unit"
        )

    def create_system(self, model: Model, initial_student: OrderParameters) -> ODESystem:
        return SpectrumSystem(model, initial_student)

    def create_reference_system(self, model: Model, initial_student: OrderParameters) -> ODESystem:
        return self.create_system(model, initial_student)

    def create_fluctuations(self, model: Model, student: OrderParameters) -> Fluctuations:
        return SpectrumFluctuations(SpectrumSystem(model, student))

    def solve(
        self, model: Model, alphas: Array, as_matrices: bool, evaluation_cache: EvaluationCache
    ) -> TheorySolution:
        """Solve the equations, and estimate their error by solving them with the s_i/N term too."""
        initial_student = build_initial_order_parameters(model)

        def solve_system(system: ODESystem, key: int) -> ODESolution:
            trajectory = solve_trajectory(system, alphas, evaluation_cache, key)
            return compute_observables(trajectory, as_matrices, key)

        solution = solve_system(self.create_system(model, initial_student), 0)
        corrected = solve_system(
            SpectrumSystem(model, initial_student, has_finite_size_term=True), 1
        )
        eps_g = solution.curves["eps_g"]
        correction = np.nan_to_num(np.abs(corrected.curves["eps_g"] - eps_g), nan=np.inf)
        fluctuation_bias = _estimate_fluctuation_bias(model, model.parameters.n) * eps_g
        uncertainty = solution.uncertainty + (correction + fluctuation_bias)
        return self.build_solution(model, alphas, solution._replace(uncertainty=uncertainty))

    def mask_inaccurate_values(
        self, model: Model, alphas: Array, solution: ODESolution
    ) -> str | None:
        """Set all curves to NaN where ε_g is too uncertain, since a finite N affects them all."""
        is_masked = find_inaccurate_values(alphas, solution)
        if not is_masked.any():
            return None
        for values in solution.curves.values():
            values[is_masked] = np.nan
        return (
            f"the theory is omitted where its error at N = {model.parameters.n} may exceed "
            f"{_MAX_RELATIVE_ERROR:.0%}, first at α = {alphas[is_masked][0]:.4g}"
        )


def _compute_overlap_variance(model: Model, n: int) -> float:
    """Return the variance of an overlap across students of size `n`, which is 1/N for white inputs.

    It is the mean of s_i/N, weighted by each component's contribution to the inputs' variance, or
    to that of the teacher's field if this gives a larger value.
    """
    component_numbers = np.arange(1.0, n + 1)
    variances = component_numbers**-model.parameters.spectrum  # s_i, up to a constant factor
    teacher_weights = variances * component_numbers**-model.parameters.teacher_spectrum
    return max(
        float(np.average(variances, weights=weights) / variances.sum())
        for weights in (variances, teacher_weights)
    )


def _estimate_fluctuation_bias(model: Model, n: int) -> float:
    """Return the fraction by which fluctuations at N = `n` may shift the students' mean ε_g."""
    sensitivity = _SENSITIVITY_BY_ACTIVATION.get(model.activation.name, _DEFAULT_SENSITIVITY)
    return sensitivity * _compute_overlap_variance(model, n)


class SpectrumQuadrature(NamedTuple):
    """Nodes in the variance s, with weights that sum a smooth f(s) over all N components."""

    variances: Array
    teacher_weights: Array  # for Σ f(s_i) s_i B_i²/N
    input_weights: Array  # for Σ f(s_i) s_i/N


def build_spectrum_quadrature(model: Model) -> SpectrumQuadrature:
    """Return a quadrature rule for the model's input variances, built per unit interval of ln s.

    An interval with few components, as the largest variances have, uses them as its nodes. Any
    other uses Chebyshev nodes, with weights that are exact for polynomials in ln s.
    """
    chebyshev = np.polynomial.chebyshev
    variances = compute_input_variances(model)  # in decreasing order
    log_variances = np.log(variances)
    teacher_masses = variances * compute_teacher_components(model) ** 2
    masses = np.array([teacher_masses, variances]) / len(variances)
    unit_nodes, degree = chebyshev.chebpts1(_NODES_PER_INTERVAL), _NODES_PER_INTERVAL - 1
    interval_starts = np.flatnonzero(np.diff(np.floor(log_variances))) + 1
    log_nodes, weights = [], []
    for indices in np.split(np.arange(len(variances)), interval_starts):
        logs = log_variances[indices]
        low, high = logs[-1], logs[0]
        if len(indices) <= _NODES_PER_INTERVAL:
            log_nodes.append(logs)
            weights.append(masses[:, indices])
        elif high - low < _MIN_LOG_RANGE:
            log_nodes.append(logs[:1])
            weights.append(masses[:, indices].sum(axis=1, keepdims=True))
        else:
            scaled_logs = (2 * logs - low - high) / (high - low)  # in [−1, 1]
            moments = masses[:, indices] @ chebyshev.chebvander(scaled_logs, degree)
            log_nodes.append((low + high + unit_nodes * (high - low)) / 2)
            weights.append(np.linalg.solve(chebyshev.chebvander(unit_nodes, degree).T, moments.T).T)
    return SpectrumQuadrature(np.exp(np.concatenate(log_nodes)), *np.hstack(weights))


class SpectrumSystem(ODESystem):
    """An ODE system whose variables are m − 1 at each node s, v at each node, θ and the states."""

    relative_tolerance = 1e-8
    max_relative_error = _MAX_RELATIVE_ERROR

    def __init__(
        self, model: Model, initial_student: OrderParameters, has_finite_size_term: bool = False
    ) -> None:
        """Set up the equations, with the leading term of order s_i/N if `has_finite_size_term`."""
        super().__init__(model, initial_student)
        self.one_unit_system = OneUnitSystem(model, initial_student)
        self.has_finite_size_term = has_finite_size_term
        self.uses_angular_tolerance = self.one_unit_system.uses_angular_tolerance
        self.variances, self.teacher_weights, self.input_weights = build_spectrum_quadrature(model)
        self.node_count = len(self.variances)
        time_scale = self.compute_time_scale(model.initial_q or _NOMINAL_Q_AT_ORIGIN)
        self.initial_step = _INITIAL_STEP_FRACTION * time_scale / self.variances[0]
        group_sizes = [self.node_count, self.node_count, 1 + len(model.step.states)]
        self.absolute_tolerance = np.repeat(_ABSOLUTE_TOLERANCES, group_sizes)
        self.variable_scales = np.repeat(_VARIABLE_SCALES, group_sizes)

    def enter_stage(self, stage: int) -> None:
        self.one_unit_system.enter_stage(stage)
        self.deterministic_terms = DeterministicTerms(self.model, stage)

    def get_initial_variables(self, alpha: float, rule_state: Array) -> Array | None:
        if self.one_unit_system.get_initial_variables(alpha, rule_state) is None:
            return None
        student = self.initial_student
        # The derivatives are singular at v = 0, so v starts at its absolute tolerance instead.
        v = student.residual_factor.item() ** 2 or self.absolute_tolerance[self.node_count]
        node_variables = np.repeat([student.axis_components.item() - 1, v], self.node_count)
        return np.concatenate([node_variables, student.bias, rule_state[:, 0]])

    def compute_changes_at_origin(self, rule_state: Array, alpha: float) -> Array:
        return self.one_unit_system.compute_changes_at_origin(rule_state, alpha)

    def _compute_overlaps(self, variables: Array) -> tuple[Array, Array]:
        """Return J's component on the teacher and its squared residual, in the metric of s."""
        count = self.node_count
        m_offset, v = variables[..., :count], variables[..., count : 2 * count]
        mean_offset = m_offset @ self.teacher_weights
        m_variance = np.square(m_offset - mean_offset[..., None]) @ self.teacher_weights
        return 1 + mean_offset, np.abs(m_variance + v @ self.input_weights)

    def compute_derivatives(self, variables: Array, alpha: float) -> Array:
        count, s, terms = self.node_count, self.variances, self.deterministic_terms
        m, v = 1 + variables[:count], variables[count : 2 * count]
        bias, rule_state = variables[2 * count], variables[2 * count + 1 :]
        overlap, squared_residual = map(float, self._compute_overlaps(variables))
        q = overlap * overlap + squared_residual
        self.check_norm(q, 0.0, alpha)
        averages = self.one_unit_system.evaluate_averages(
            np.array([overlap]), squared_residual, bias, rule_state, alpha
        )
        a, b = averages.axis_coefficients[0], averages.mean_update_slope / math.sqrt(q)
        mean_square_update, mixing_rate = averages.mean_square_update, terms.mixing_matrix.item()
        dm = s * (a + b * m) + mixing_rate * m
        dv = s * (2 * b * v + mean_square_update) + 2 * mixing_rate * v
        if self.has_finite_size_term:
            # δ² is larger for inputs that are aligned with the student's residual. This is the
            # mean square of the residual's components at each node.
            mean_square_teacher = np.abs(self.teacher_weights / self.input_weights)
            node_residuals = np.square(m - overlap) * mean_square_teacher + v
            total_residual = self.model.parameters.n * squared_residual
            dv += 2 * s * s * mean_square_update * node_residuals / total_residual
        q_growth = 2 * (m * dm) @ self.teacher_weights + dv @ self.input_weights
        rescaling_rate = terms.compute_rescaling_rate(q, q_growth)
        scalar_changes = [terms.bias_rate * averages.mean_update, *averages.state_changes]
        return np.concatenate(
            [dm + rescaling_rate * m, dv + 2 * rescaling_rate * v, scalar_changes]
        )

    def to_order_parameters(self, variables: Array) -> OrderParameters:
        overlap, squared_residual = self._compute_overlaps(variables)
        scalars = variables[:, 2 * self.node_count :]
        return OrderParameters(
            axis_components=overlap[:, None, None],
            residual_factor=np.sqrt(squared_residual)[:, None, None],
            bias=scalars[:, :1],
            state=scalars[:, 1:, None],
            exponent=0 * overlap,
        )


class SpectrumFluctuations(Fluctuations):
    """Fluctuations of one unit whose inputs have a spectrum, in the variables of `SpectrumSystem`.

    Each node s represents a band of components, whose m fluctuates independently of the other
    bands. The size of an update is assumed to be independent of the teacher's field.
    """

    system: SpectrumSystem

    def __init__(self, system: SpectrumSystem) -> None:
        super().__init__(system)
        self._band_weights = np.maximum(np.abs(system.teacher_weights), np.finfo(float).eps)
        self._variable_count = len(system.absolute_tolerance)

    def get_variables(self, trajectory: Trajectory, index: int) -> Array:
        for segment in trajectory.segments:
            if segment.alpha_mask[index]:
                return np.asarray(segment.variables[segment.alpha_mask[:index].sum()])
        # No segment contains α = 0.
        variables = self.system.get_initial_variables(0.0, self.system.initial_student.state)
        assert variables is not None
        return variables

    def get_scales(self, variables: Array) -> Array:
        band_count, scales = self.system.node_count, np.ones(self._variable_count)
        residual = self.system.to_order_parameters(variables[None]).residual_factor.item()
        scales[:band_count] = residual / np.sqrt(self._band_weights)
        scales[band_count : 2 * band_count] = residual * residual
        return scales

    def get_initial_covariance(self) -> Array:
        parameters = self.model.parameters
        q0 = parameters.q0 if parameters.r0 == "random" else 0.0
        return self._compute_band_covariance(q0 * self.system.variances)

    def compute_derivatives(self, variables: Array, alpha: float) -> Array:
        return self.system.compute_derivatives(variables, alpha)

    def compute_noise(self, variables: Array, alpha: float) -> tuple[Array, Array]:
        system = self.system
        student = system.to_order_parameters(variables[None]).select_index(0)
        mean_square_update = system.one_unit_system.evaluate_averages(
            student.axis_components[0],
            student.residual_factor.item() ** 2,
            student.bias.item(),
            student.state[:, 0],
            alpha,
        ).mean_square_update
        covariance = self._compute_band_covariance(mean_square_update * system.variances**2)
        bias_index, n = 2 * system.node_count, self.model.parameters.n
        bias_rate = system.deterministic_terms.bias_rate
        covariance[bias_index, bias_index] = bias_rate**2 * mean_square_update / n
        return 0 * variables, covariance

    def _compute_band_covariance(self, weighted_variances: Array) -> Array:
        """Return the variables' covariance if each band's m fluctuates independently.

        `weighted_variances` is s times the variance of one component of J, for each band.
        """
        diagonal = np.zeros(self._variable_count)
        band_variances = weighted_variances / self._band_weights / self.model.parameters.n
        diagonal[: len(band_variances)] = band_variances
        return np.diag(diagonal)
