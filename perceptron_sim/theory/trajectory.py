"""Integrate an ODE system through its model's schedule, and record the order parameters."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import Array
from ..model.order_parameters import OrderParameters
from ..model.state_transform import StateTransform
from .evaluation_cache import EvaluationCache
from .lsoda import ACCURACY_FAILURE, solve_with_lsoda
from .nonsmooth_intervals import LOG_ALPHA_SPACING, find_nonsmooth_intervals
from .systems.ode_system import IntegrationError, ODESystem

# After a failure, the curve is integrated again up to this fraction of the failure's α, and kept.
RETRY_ALPHA_FRACTION = 0.95
# The largest step in ln α, so that the solver cannot step over a late change.
_MAX_LOG_STEP = 1.0
# Times that agree to this many decimals are merged, since the solver rejects a shorter step.
_TIME_DIGITS = 13
# The fraction by which a variable is displaced in a finite-difference Jacobian.
_RELATIVE_DIFFERENCE_STEP = 1e-7
# The ODE tolerances for the rule's state while the student stays at J = 0.
_ORIGIN_RELATIVE_TOLERANCE = 1e-10
_ORIGIN_ABSOLUTE_TOLERANCE = 1e-14


class TrajectorySegment(NamedTuple):
    """The part of a trajectory that one call of the solver has produced."""

    system: ODESystem
    alpha_mask: NDArray[np.bool_]  # selects the segment's α among those of the trajectory
    variables: Array  # [selected α, variable]

    def to_order_parameters(self, shift: Array | float = 0.0) -> OrderParameters:
        """Return the order parameters at the segment's α, after adding `shift` to the variables."""
        students = self.system.to_order_parameters(self.variables + shift)
        return students._replace(exponent=students.exponent + self.system.initial_student.exponent)


class Trajectory:
    """The solution of an ODE system from α = 0. The constructor performs the integration.

    Attributes:
        system: the system of the last stage that was integrated.
        alphas: the increasing α at which the solution is recorded.
        cache_key: distinguishes this trajectory from others in `evaluation_cache`.
        curve: the order parameters at each α. They are NaN from a failure on.
        failure: where and why the integration failed, or None.
        segments: the system's variables at the α that the solver has produced.
    """

    def __init__(
        self, system: ODESystem, alphas: Array, evaluation_cache: EvaluationCache, cache_key: object
    ) -> None:
        self.system = system
        self.alphas = alphas
        self.evaluation_cache = evaluation_cache
        self.cache_key = cache_key
        self.curve = OrderParameters(
            *(np.full((len(alphas), *array.shape), np.nan) for array in system.initial_student)
        )
        self.failure: str | None = None
        self.segments: list[TrajectorySegment] = []
        self._origin_alpha = 0.0  # from which the solver's logarithmic time is measured
        self._current_alpha = 0.0  # of the last evaluation, for the failure message
        self._max_alpha = 0.0  # at which the derivatives may be evaluated
        self._stage = 0
        self._evaluation_count = 0
        try:
            with np.errstate(all="ignore"):
                self._integrate_schedule()
        except (IntegrationError, ArithmeticError, np.linalg.LinAlgError) as error:
            self.failure = f"at α = {self._current_alpha:.4g}: {error}"

    def _record_order_parameters(
        self, alpha_mask: NDArray[np.bool_], students: OrderParameters
    ) -> None:
        """Write `students` into `curve` at the α that `alpha_mask` selects."""
        for curve_array, values in zip(self.curve, students, strict=True):
            curve_array[alpha_mask] = values

    def _append_segment(self, alpha_mask: NDArray[np.bool_], variables: Array) -> None:
        """Record `variables` [selected α, variable], unless `alpha_mask` selects no α."""
        if alpha_mask.any():
            self.segments.append(TrajectorySegment(self.system, alpha_mask, variables))
            self._record_order_parameters(alpha_mask, self.segments[-1].to_order_parameters())

    def _get_stage_starts(self) -> list[float]:
        """Return the α at which each stage of the schedule begins."""
        return self.system.model.stage_alphas

    def _integrate_schedule(self) -> None:
        """Integrate each stage of the schedule in turn, up to the last recorded α."""
        model, last_alpha = self.system.model, float(self.alphas[-1])
        rule_state = self.system.initial_student.state
        variables = None  # while the current system has not left its initial student
        has_moved = False
        self._record_order_parameters(self.alphas <= 0, self.system.initial_student)
        for stage, (start, end) in enumerate(pairwise([*self._get_stage_starts(), math.inf])):
            self._stage = stage
            if 0 < start <= last_alpha and (
                transform := model.get_stage_transform(stage - 1, stage)
            ):
                self._restart_system(transform, start, variables, rule_state)
                rule_state, variables = self.system.initial_student.state, None
            end = min(end, last_alpha)
            if start >= end:
                continue
            self.system.enter_stage(stage)
            if variables is None:
                self._origin_alpha = self._current_alpha = start
                variables = self.system.get_initial_variables(start, rule_state)
            # The student stays at J = 0, as at rate 0, or at λ = ½ under the optimal rule.
            if variables is None:
                rule_state = self._integrate_at_origin(rule_state, start, end)
                continue
            for low, high, max_log_step in self._iter_intervals(start, end):
                variables = self._advance_interval(variables, low, high, max_log_step)
                has_moved = True
        if not has_moved and not model.has_zero_rate_until(last_alpha) and last_alpha > 0:
            self.curve.exponent[:] = np.nan
            raise IntegrationError("J never leaves 0; start elsewhere with --q0 1")

    def _restart_system(
        self, transform: StateTransform, alpha: float, variables: Array | None, rule_state: Array
    ) -> None:
        """Apply a stage's `transform` to the student at `alpha`, and start a new system from it.

        Args:
            variables: the student at `alpha`, or None if it has not left its initial value.
            rule_state: the rule's state, which is used if `variables` is None.
        """
        is_at_restart = self.alphas == alpha
        if variables is None:
            student = self.system.initial_student._replace(state=rule_state)
        else:
            segment = TrajectorySegment(self.system, is_at_restart, variables[None])
            student = segment.to_order_parameters().select_index(0)
        student = transform.transform_state(self.system.model, student)
        self.system = self.system.create_restarted(student)
        self._record_order_parameters(is_at_restart, self.system.initial_student)
        # The last segment may end at `alpha` with the untransformed student, so remove that row.
        if self.segments:
            system, alpha_mask, rows = self.segments[-1]
            self.segments[-1] = TrajectorySegment(
                system, alpha_mask & (self.alphas < alpha), rows[self.alphas[alpha_mask] < alpha]
            )

    def _integrate_at_origin(self, rule_state: Array, start: float, end: float) -> Array:
        """Keep the student at J = 0 from α = `start` to `end`, and return its final states."""
        alpha_mask = (start < self.alphas) & (self.alphas <= end)
        alphas = np.array([start, *self.alphas[alpha_mask], end])
        states = np.zeros((len(alphas), *rule_state.shape))
        if rule_state.size:
            states[..., 0] = solve_with_lsoda(
                self.system.compute_changes_at_origin,
                rule_state[:, 0],
                alphas,
                rtol=_ORIGIN_RELATIVE_TOLERANCE,
                atol=_ORIGIN_ABSOLUTE_TOLERANCE,
            )
        students = self.system.initial_student._replace(state=states[1:-1])
        self._record_order_parameters(alpha_mask, students)
        return np.asarray(states[-1])

    def _iter_intervals(self, start: float, end: float) -> Iterator[tuple[float, float, float]]:
        """Split α from `start` to `end` into intervals (low, high, largest step in ln α).

        The steps are short where a user-defined rule is not smooth in α.
        """
        for low, high in find_nonsmooth_intervals(self.system.model, self._stage, start, end):
            yield start, low, _MAX_LOG_STEP
            yield low, high, LOG_ALPHA_SPACING
            start = high
        yield start, end, _MAX_LOG_STEP

    def _advance_interval(
        self, variables: Array, low: float, high: float, max_log_step: float
    ) -> Array:
        """Integrate `variables` from α = `low` to `high`, and return their final values.

        The recorded α in the interval are filled in. If the solver fails, those well before the
        failure are still filled in, and the `IntegrationError` is raised again.
        """
        alpha_mask = (low < self.alphas) & (self.alphas <= high)
        alphas = np.array([low, *self.alphas[alpha_mask], high])
        try:
            solution = self._solve_ode(variables, alphas, max_log_step)
        except IntegrationError:
            failure_alpha = self._current_alpha
            is_safe = self.alphas < RETRY_ALPHA_FRACTION * failure_alpha
            safe_alphas = self.alphas[alpha_mask & is_safe]
            if len(safe_alphas):
                Trajectory._advance_interval(self, variables, low, safe_alphas[-1], max_log_step)
            self._current_alpha = failure_alpha
            raise
        self._append_segment(alpha_mask, solution[1:-1])
        return np.asarray(solution[-1])

    def _solve_ode(self, variables: Array, alphas: Array, max_log_step: float) -> Array:
        """Return the solution at `alphas` as [α, variable], given `variables` at `alphas[0]`."""
        exact_times = np.log(alphas - self._origin_alpha + self.system.initial_step)
        times, time_indices = np.unique(exact_times.round(_TIME_DIGITS), return_inverse=True)
        if len(times) == 1:
            return np.tile(variables, (len(alphas), 1))
        # Times are rounded, and a rule must not be evaluated at a later α than the run reaches.
        self._max_alpha = float(np.nextafter(alphas[-1], 0))
        self._evaluation_count = 0
        if self.system.is_stiff:
            solution = self._integrate_implicitly(variables, times, max_log_step)
        else:
            solution = self._integrate_explicitly(variables, times, max_log_step)
        return solution[time_indices]

    def _integrate_implicitly(self, variables: Array, times: Array, max_log_step: float) -> Array:
        """Return the solution by LSODA as [time, variable], or raise IntegrationError."""
        return solve_with_lsoda(
            self._compute_time_derivatives,
            variables,
            times,
            Dfun=self._compute_jacobian,
            rtol=self.system.relative_tolerance + self.system.relative_jump_tolerance,
            atol=self.system.absolute_tolerance + self.system.absolute_jump_tolerance,
            mxstep=self.system.max_evaluations,
            hmax=max_log_step,
        )

    def _integrate_explicitly(self, variables: Array, times: Array, max_log_step: float) -> Array:
        """Return the solution by Runge-Kutta as [time, variable], or raise IntegrationError."""
        from scipy.integrate import solve_ivp

        solution = solve_ivp(
            lambda time, values: self._compute_time_derivatives(values, time),
            times[[0, -1]],
            variables,
            t_eval=times,
            max_step=max_log_step,
            rtol=self.system.relative_tolerance + self.system.relative_jump_tolerance,
            atol=self.system.absolute_tolerance + self.system.absolute_jump_tolerance,
        )
        if not solution.success:
            raise IntegrationError(ACCURACY_FAILURE)
        return np.asarray(solution.y.T)

    def _compute_time_derivatives(self, variables: Array, time: float) -> Array:
        """Return the derivatives of `variables` with respect to the solver's logarithmic time."""
        self._current_alpha = self._convert_time_to_alpha(time)
        return math.exp(time) * self._compute_alpha_derivatives(variables, self._current_alpha)

    def _convert_time_to_alpha(self, time: float) -> float:
        """Invert time = ln(α − origin + initial_step), keeping α within the current interval."""
        elapsed_alpha = max(math.exp(time) - self.system.initial_step, 0.0)
        return min(self._origin_alpha + elapsed_alpha, self._max_alpha)

    def _compute_alpha_derivatives(self, variables: Array, alpha: float) -> Array:
        """Return the derivatives of `variables` with respect to α, through the evaluation cache."""
        self._evaluation_count += 1
        if self._evaluation_count > self.system.max_evaluations:
            raise IntegrationError(
                "its equations are too stiff or not smooth enough to integrate in "
                f"{self.system.max_evaluations:,} evaluations"
            )
        return self.evaluation_cache.get_or_compute(
            (self.cache_key, self._stage, alpha, variables),
            lambda: self.system.compute_derivatives(variables, alpha),
        )

    def _compute_jacobian(self, variables: Array, time: float) -> Array:
        """Return the Jacobian of `_compute_time_derivatives` with respect to `variables`."""
        return estimate_jacobian(
            lambda values: self._compute_time_derivatives(values, time),
            variables,
            self.system.variable_scales,
        )


def estimate_jacobian(
    function: Callable[[Array], Array], variables: Array, variable_scales: Array
) -> Array:
    """Return the Jacobian of `function` at `variables` by forward differences.

    Each step is proportional to the larger of the variable and its entry in `variable_scales`.
    LSODA's built-in differences are dominated by rounding errors where a variable is 0.
    """
    steps = _RELATIVE_DIFFERENCE_STEP * np.maximum(np.abs(variables), variable_scales)
    base_value = function(variables)
    differences = [function(displaced) - base_value for displaced in variables + np.diag(steps)]
    return np.column_stack(differences) / steps
