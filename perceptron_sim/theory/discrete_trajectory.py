"""Solve a theory that takes discrete steps of h in α, at a cost independent of their number.

A step is the map x ← x + h f(x). Steps are taken individually until they change smoothly. From
there on the solver integrates the ODE whose time-h map they are, which to second order is

    dx/dα = f(x) − (f(x + h f(x)) − f(x))/2

That ODE is stable wherever the map is, but the converse does not hold. So it is used only while no
mode of the map grows significantly in one step.
"""

import math

import numpy as np

from ..arrays import Array
from .evaluation_cache import EvaluationCache
from .systems.ode_system import ODESystem
from .trajectory import Trajectory, estimate_jacobian

# The fraction by which a mode may change in one step. The ODE is off by a third of its square.
_MAX_SLOW_MODE_CHANGE = 0.01
# After this many consecutive steps, every faster mode has decayed by e⁻¹⁰.
_MAX_DISCRETE_STEPS = 1000
# For fewer steps than this, the ODE solver would need more evaluations than the map does.
_MIN_ODE_INTERVAL_STEPS = 300
# The factor by which the number of steps taken grows between two checks of the map's stability.
_ODE_INTERVAL_GROWTH_FACTOR = 30
# The number of consecutive increments that a second difference needs.
_SMOOTHNESS_STEP_COUNT = 3


def solve_trajectory(
    system: ODESystem, alphas: Array, evaluation_cache: EvaluationCache, cache_key: object
) -> Trajectory:
    """Return the solution of `system` at `alphas`, in discrete steps if its model takes them.

    `cache_key` distinguishes the trajectory from others in `evaluation_cache`.
    """
    model = system.model
    if not model.is_discrete:
        return Trajectory(system, alphas, evaluation_cache, cache_key)
    step_alphas = np.array([model.floor_to_step(alpha) for alpha in alphas.tolist()])
    return _DiscreteTrajectory(system, step_alphas, evaluation_cache, cache_key)


class _DiscreteTrajectory(Trajectory):
    """A trajectory of the map x ← x + h f(x), where f is the system's `compute_derivatives`."""

    def _get_stage_starts(self) -> list[float]:
        """Return the α of the first step of each stage of the schedule."""
        model = self.system.model
        return [examples / model.parameters.n for examples in model.get_stage_start_examples()]

    def _convert_step_to_alpha(self, step: int) -> float:
        parameters = self.system.model.parameters
        return float(step * parameters.batch / parameters.n)

    def _advance_interval(
        self, variables: Array, low: float, high: float, max_log_step: float
    ) -> Array:
        """Advance `variables` from α = `low` to `high`, and return their final values.

        This alternates between individual steps and the ODE, which is used while the map is stable.
        """
        h = self.system.model.alpha_per_step
        first_step, last_step = round(low / h), round(high / h)
        step, min_step_count = first_step, 0
        self._evaluation_count = 0
        while step < last_step:
            variables, step = self._take_discrete_steps(variables, step, last_step, min_step_count)
            # If the ODE turns out not to apply, this many steps are taken before the next attempt.
            if last_step - step >= _MIN_ODE_INTERVAL_STEPS:
                min_step_count = max(_MIN_ODE_INTERVAL_STEPS, step - first_step)
            else:
                min_step_count = last_step - step
            while last_step - step >= _MIN_ODE_INTERVAL_STEPS and self._is_map_stable(
                variables, step
            ):
                end_step = _choose_ode_end_step(first_step, step, last_step)
                start_alpha, end_alpha = map(self._convert_step_to_alpha, (step, end_step))
                advanced = super()._advance_interval(
                    variables, start_alpha, end_alpha, max_log_step
                )
                if not self._is_map_stable(advanced, end_step - 1):
                    min_step_count = end_step - step  # Repeat the interval in individual steps.
                    break
                variables, step = advanced, end_step
        return variables

    def _take_discrete_steps(
        self, variables: Array, step: int, last_step: int, min_step_count: int
    ) -> tuple[Array, int]:
        """Iterate the map from `step` until its increments are smooth, or until `last_step`.

        Returns:
            The variables and the step index, after at least `min_step_count` steps if that many
            remain.
        """
        h, first_step = self.system.model.alpha_per_step, step
        increments: list[Array] = []
        recorded_alphas = set(self.alphas.tolist())
        while step < last_step:
            self._current_alpha = self._convert_step_to_alpha(step)
            increment = h * super()._compute_alpha_derivatives(variables, self._current_alpha)
            increments = [*increments, increment][-_SMOOTHNESS_STEP_COUNT:]
            variables, step = variables + increment, step + 1
            if (alpha := self._convert_step_to_alpha(step)) in recorded_alphas:
                alpha_mask = self.alphas == alpha
                self._append_segment(alpha_mask, np.tile(variables, (alpha_mask.sum(), 1)))
            step_count = step - first_step
            if step_count >= max(min_step_count, _SMOOTHNESS_STEP_COUNT) and (
                step_count >= _MAX_DISCRETE_STEPS or self._are_steps_smooth(variables, increments)
            ):
                break
        return variables, step

    def _are_steps_smooth(self, variables: Array, increments: list[Array]) -> bool:
        """Return whether three consecutive `increments` have a negligible second difference."""
        system = self.system
        second_difference = np.abs(increments[0] - 2 * increments[1] + increments[2])
        tolerance = system.relative_tolerance * np.abs(variables) + system.absolute_tolerance
        limit = _MAX_SLOW_MODE_CHANGE**2 * np.abs(increments[1]) + _MAX_SLOW_MODE_CHANGE * tolerance
        return bool((second_difference <= limit).all())

    def _is_map_stable(self, variables: Array, step: int) -> bool:
        """Return whether each mode of the map at `variables` either decays or changes slowly."""
        jacobian = self._compute_increment_jacobian(variables, self._convert_step_to_alpha(step))
        mode_changes = self.system.model.alpha_per_step * np.linalg.eigvals(jacobian)
        is_decaying = np.abs(1 + mode_changes) < 1
        return bool((is_decaying | (np.abs(mode_changes) < _MAX_SLOW_MODE_CHANGE)).all())

    def _compute_increment_jacobian(self, variables: Array, alpha: float) -> Array:
        """Return the Jacobian of f, the map's increment per unit of α."""
        return estimate_jacobian(
            lambda values: Trajectory._compute_alpha_derivatives(self, values, alpha),
            variables,
            self.system.variable_scales,
        )

    def _compute_jacobian(self, variables: Array, time: float) -> Array:
        """Return the ODE's Jacobian from that of f, which takes half as many evaluations."""
        h = self.system.model.alpha_per_step
        jacobian = self._compute_increment_jacobian(variables, self._convert_time_to_alpha(time))
        return math.exp(time) * (jacobian - h / 2 * jacobian @ jacobian)

    def _compute_alpha_derivatives(self, variables: Array, alpha: float) -> Array:
        """Return dx/dα of the ODE whose time-h map is x ← x + h f(x), to second order in h."""
        h = self.system.model.alpha_per_step
        f_current = super()._compute_alpha_derivatives(variables, alpha)
        next_alpha = min(alpha + h, self._max_alpha)
        f_next = super()._compute_alpha_derivatives(variables + h * f_current, next_alpha)
        return f_current - (f_next - f_current) / 2


def _choose_ode_end_step(first_step: int, step: int, last_step: int) -> int:
    """Return the step up to which the ODE is integrated from `step`, before stability is rechecked.

    The intervals grow geometrically from `first_step`. A short remainder before `last_step` is
    included in the interval.
    """
    length = max(_MIN_ODE_INTERVAL_STEPS, (_ODE_INTERVAL_GROWTH_FACTOR - 1) * (step - first_step))
    return last_step if last_step - (step + length) < _MIN_ODE_INTERVAL_STEPS else step + length
