"""Find the α at which the mean of students of finite N departs from the N → ∞ theory.

A student's order parameters x scatter about the theory by about 1/√N. Where the ODE has an unstable
mode, as near a saddle, that scatter grows exponentially, and the mean of ε_g leaves the theory.
This module follows the scatter as a normal distribution of mean offset m and covariance Σ:

    dm/dα = ⟨f(x + m + z)⟩ − f(x) + d        dΣ/dα = JΣ + ΣJᵀ + D        z ~ N(0, Σ)

f is the right-hand side of the ODE and J its Jacobian. The drift d and noise D are of order 1/N.
That is van Kampen's linear-noise approximation with the leading shift of the mean. The averages and
J are taken over sigma points at ±√3 standard deviations along Σ's principal axes, as in the
unscented transform, so a mode that grows only by its nonlinear terms is found too.

The growth rate λ is the largest real part of J's eigenvalues, and the growth exponent is
∫max(λ, 0) dα. The computation is deterministic, and its cost does not grow with N.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..model.model import Model
from ..model.order_parameters import OrderParameters
from .evaluation_cache import EvaluationCache
from .fluctuations import Fluctuations
from .linear_system import integrate_linear_system
from .systems.ode_system import IntegrationError
from .trajectory import Trajectory

# The relative difference between the students' mean ε_g and the theory that defines a departure.
_DEPARTURE_THRESHOLD = 0.1
# From this growth exponent on, the mean is compared with the theory.
_MIN_GROWTH_TO_COMPARE = 0.1
# Below this growth exponent, a fivefold amplification, a difference counts as an ordinary effect of
# finite size. The default initial state of four units is amplified about fourfold.
_MIN_GROWTH = math.log(5)
# If the offset exceeds the first fraction of the overlaps while the theory moves by less than the
# second in one step, the instability is nonlinear, and counts whatever the growth exponent.
_LARGE_OFFSET = 0.2
_MAX_STATIONARY_DISTANCE = 0.01
# The theory is solved up to these multiples of the last α in turn, while fluctuations still grow.
_HORIZON_FACTORS = 1, 3, 30
# The logarithmic grid on which the theory is solved.
_MIN_GRID_ALPHA = 1e-3
_POINTS_PER_DECADE = 100
# Additional grid points lie at these distances in α after the start of each stage.
_STAGE_ALPHA_OFFSETS = np.logspace(-2, 9, 111)
# In standard deviations. At this distance the sigma points reproduce a normal's fourth moment.
_SIGMA_POINT_DISTANCE = math.sqrt(3)
# The largest relative displacement of a sigma point. Beyond it the students are no longer normally
# distributed, and the growth is extrapolated instead.
_MAX_DISPLACEMENT = 0.3
# The relative scatter below which J does not depend on Σ.
_MAX_LINEAR_SCATTER = 0.03
# The target growth exponent of one step, above that scatter and far below it.
_MIN_STEP_GROWTH = 0.25
_MAX_STEP_GROWTH = 2.0
# The largest change of the theory in one step, as `_measure_distances` defines it.
_MAX_UNSTABLE_STEP_DISTANCE = 0.15
_MAX_STABLE_STEP_DISTANCE = 0.5
# The value of λ·α below which a mode, such as a conserved norm, counts as neutral.
_MAX_NEUTRAL_GROWTH = 1e-3
# The largest factor by which α grows in one step.
_MAX_STEP_FACTOR = 3.0
# Replaces a scatter of 0 in a logarithm.
_MIN_SCATTER = 1e-300


class _Scatter(NamedTuple):
    """The distribution of the students about the theory, in the variables of a `Fluctuations`."""

    offset: Array  # m
    covariance: Array  # Σ
    jacobian: Array  # J of the last step, with which Σ is predicted halfway through the next


class _SigmaPoints(NamedTuple):
    """Displacements along the principal axes of a covariance."""

    displacements: Array  # [axis, variable]
    inverse: Array  # of `displacements`, as [variable, axis]
    weights: Array  # of each axis's second difference, in an average over the distribution
    relative_scatter: float  # the largest standard deviation, in units of the variables' scales


def find_departure(
    model: Model,
    last_alpha: float,
    solve_reference: Callable[[Array], Trajectory],
    create_fluctuations: Callable[[OrderParameters], Fluctuations],
    evaluation_cache: EvaluationCache,
) -> float:
    """Return the first α at which the students' mean ε_g is 10% off the theory, or infinity.

    The result is rounded to three significant digits.

    Args:
        last_alpha: the end of the run. Only fluctuations that are growing by then are followed
            beyond it.
        solve_reference: returns the theory's trajectory at an array of α.
        create_fluctuations: returns the fluctuations about the solution that starts from a student.
    """
    if not last_alpha:
        return math.inf
    tracker = _DepartureTracker(model, create_fluctuations, evaluation_cache)
    for factor in _HORIZON_FACTORS:
        trajectory = solve_reference(_build_grid(model, factor * last_alpha))
        try:
            with np.errstate(all="ignore"):
                departure = tracker.follow_trajectory(trajectory)
        except (IntegrationError, np.linalg.LinAlgError):  # The scatter has left the model's range.
            departure = tracker.departure_alpha or math.inf
        if departure is not None:
            return float(f"{departure:.3g}")
        if tracker.growth_rate * factor * last_alpha < _MIN_GROWTH_TO_COMPARE:
            break
    return math.inf


def _build_grid(model: Model, horizon: float) -> Array:
    """Return increasing α from 0 to just beyond `horizon`, including the start of each stage.

    The grid is a prefix of that for any larger horizon, so a tracker can continue on the latter.
    """
    count = math.ceil(_POINTS_PER_DECADE * math.log10(max(horizon / _MIN_GRID_ALPHA, 1)))
    alphas = (_MIN_GRID_ALPHA * 10 ** (np.arange(count + 1) / _POINTS_PER_DECADE)).tolist()
    stage_alphas = [alpha for alpha in model.stage_alphas if alpha <= alphas[-1]]
    # A new stage may start a transient that is fast compared with the grid's spacing at its α.
    for start, end in pairwise([*stage_alphas[1:], alphas[-1]]):
        offsets = _STAGE_ALPHA_OFFSETS[min(end - start, start / 2) > _STAGE_ALPHA_OFFSETS]
        alphas += (start + offsets).tolist()
    if model.is_discrete:
        alphas = [model.floor_to_step(alpha) for alpha in alphas]
        stage_alphas = [model.ceil_to_step(alpha) for alpha in stage_alphas]
    return np.union1d(alphas, stage_alphas)


class _DepartureTracker:
    """Integrates m and Σ along the theory's trajectory, in steps between points of its grid.

    Attributes:
        grid_index: the index of the current α in the grid.
        growth_rate: λ in the last step.
        relative_scatter: the largest standard deviation in the last step, relative to its scale.
        growth_exponent: ∫max(λ, 0) dα up to the current α.
        is_amplified: whether an instability has grown enough for a difference to be a departure.
        last_comparison: the α of the last comparison with the theory, and the relative difference.
        departure_alpha: the α since which that difference exceeds the threshold, or None.
    """

    def __init__(
        self,
        model: Model,
        create_fluctuations: Callable[[OrderParameters], Fluctuations],
        evaluation_cache: EvaluationCache,
    ) -> None:
        self.model = model
        self.create_fluctuations = create_fluctuations
        self.evaluation_cache = evaluation_cache
        self.fluctuations: Fluctuations | None = None
        self.scatter = _Scatter(np.zeros(0), np.zeros((0, 0)), np.zeros((0, 0)))
        self.grid_index = 0
        self.growth_rate = 0.0
        self.relative_scatter = 0.0
        self.growth_exponent = 0.0
        self.is_amplified = False
        self.last_comparison = 0.0, 0.0
        self.departure_alpha: float | None = None

    def follow_trajectory(self, trajectory: Trajectory) -> float | None:
        """Continue the integration from `grid_index` to the end of `trajectory`.

        Returns:
            The α of the departure, infinity if the theory fails first, or None if the trajectory
            ends without a departure.
        """
        if self.fluctuations is None:
            self.fluctuations = self.create_fluctuations(trajectory.curve.select_index(0))
            covariance = self.fluctuations.get_initial_covariance()
            self.scatter = _Scatter(np.zeros(len(covariance)), covariance, 0 * covariance)
        stages = self.model.get_stage_indices(trajectory.alphas)
        while self.grid_index < len(trajectory.alphas) - 1:
            stage = int(stages[self.grid_index])
            stage_end_index = min(int(stages.searchsorted(stage, "right")), len(stages) - 1)
            end_index = self._choose_end_index(trajectory, stage_end_index)
            if np.isnan(trajectory.curve.exponent[end_index]):
                return math.inf
            self.fluctuations.enter_stage(stage)
            while not self._try_step(trajectory, end_index, stage_end_index):
                end_index = (self.grid_index + end_index) // 2
            if stages[end_index] > stage:
                self._transform_scatter(trajectory, stage, int(stages[end_index]))
            self._update_departure(trajectory)
            if self.departure_alpha is not None and self.is_amplified:
                return self.departure_alpha
        return None

    def _choose_end_index(self, trajectory: Trajectory, max_index: int) -> int:
        """Return the grid index up to `max_index` until which the theory and Σ change little."""
        alpha = trajectory.alphas[self.grid_index]
        is_unstable = self.growth_rate * alpha > _MAX_NEUTRAL_GROWTH
        max_alpha = max(_MAX_STEP_FACTOR * alpha, 1.0)
        if is_unstable:
            max_alpha = min(max_alpha, alpha + self._get_step_growth() / self.growth_rate)
        last_index = min(int(trajectory.alphas.searchsorted(max_alpha)), max_index)
        distances = _measure_distances(trajectory, self.grid_index, last_index)
        if is_unstable or self.is_amplified:
            is_near = distances < _MAX_UNSTABLE_STEP_DISTANCE
        else:
            is_near = distances < _MAX_STABLE_STEP_DISTANCE
        leading_near_count = int(np.logical_and.accumulate(is_near).sum())
        return self.grid_index + max(1, leading_near_count)

    def _get_step_growth(self) -> float:
        """Return the next step's target growth exponent, which is larger for a small scatter."""
        growth_to_nonlinear = math.log(
            _MAX_LINEAR_SCATTER / max(self.relative_scatter, _MIN_SCATTER)
        )
        return float(np.clip(growth_to_nonlinear, _MIN_STEP_GROWTH, _MAX_STEP_GROWTH))

    def _try_step(self, trajectory: Trajectory, end_index: int, stage_end_index: int) -> bool:
        """Advance the scatter to `end_index`, or return False if it grows too much for one step."""
        assert self.fluctuations
        start_index, alphas = self.grid_index, trajectory.alphas
        # The coefficients are evaluated at the step's midpoint. The student at `stage_end_index`
        # belongs to the next stage, so it is not used.
        middle_indices = [
            (start_index + end_index) // 2,
            min((start_index + end_index + 1) // 2, stage_end_index - 1),
        ]
        if not self.fluctuations.is_resolved(trajectory, middle_indices[1]):
            self.grid_index, self.growth_rate = end_index, 0.0
            return True
        alpha = float(alphas[middle_indices].mean())
        duration = float(alphas[end_index] - alphas[start_index])
        variables = np.mean(
            [self.fluctuations.get_variables(trajectory, index) for index in middle_indices], axis=0
        )
        packed = self.evaluation_cache.get_or_compute(
            ("scatter", alpha, duration, *self.scatter),
            partial(_advance_scatter, self.fluctuations, self.scatter, variables, alpha, duration),
        )
        growth_rate, relative_scatter, scatter = _unpack_step_result(packed, len(variables))
        growth = max(growth_rate, 0.0) * duration
        if growth > 2 * self._get_step_growth() and end_index > start_index + 1:
            return False
        self.grid_index, self.scatter = end_index, scatter
        self.growth_rate, self.relative_scatter = growth_rate, relative_scatter
        self.growth_exponent += growth
        distance = _measure_distances(trajectory, start_index, end_index)[-1]
        has_large_offset = np.abs(scatter.offset).max() > _LARGE_OFFSET * np.abs(variables).max()
        is_nonlinear_escape = bool(has_large_offset and distance < _MAX_STATIONARY_DISTANCE)
        self.is_amplified |= self.growth_exponent > _MIN_GROWTH or is_nonlinear_escape
        return True

    def _transform_scatter(self, trajectory: Trajectory, previous_stage: int, stage: int) -> None:
        """Map the scatter to new axes if `stage` transforms the student, as for a new task."""
        assert self.fluctuations
        if transform := self.model.get_stage_transform(previous_stage, stage):
            successor = self.create_fluctuations(trajectory.curve.select_index(self.grid_index))
            matrix = self.fluctuations.get_transition_matrix(transform, successor)
            covariance = matrix @ self.scatter.covariance @ matrix.T
            self.fluctuations = successor
            self.scatter = _Scatter(matrix @ self.scatter.offset, covariance, 0 * covariance)

    def _update_departure(self, trajectory: Trajectory) -> None:
        """Compare the mean ε_g with the theory at `grid_index`, and update `departure_alpha`."""
        assert self.fluctuations
        index = self.grid_index
        alpha, difference = trajectory.alphas.item(index), 0.0
        has_grown = self.growth_exponent > _MIN_GROWTH_TO_COMPARE
        if has_grown and self.fluctuations.is_resolved(trajectory, index):
            variables = self.fluctuations.get_variables(trajectory, index)
            difference = self.evaluation_cache.get_or_compute(
                ("departure", alpha, *self.scatter),
                partial(_compare_errors, self.fluctuations, self.scatter, variables, alpha),
            ).item()
        previous_alpha, previous_difference = self.last_comparison
        self.last_comparison = alpha, difference
        if not difference > _DEPARTURE_THRESHOLD:
            self.departure_alpha = None
        elif self.departure_alpha is None and not previous_difference > 0:
            self.departure_alpha = alpha
        elif self.departure_alpha is None:
            # The difference grows exponentially between the two comparisons.
            growth_to_threshold = math.log(_DEPARTURE_THRESHOLD / previous_difference)
            fraction = growth_to_threshold / math.log(difference / previous_difference)
            self.departure_alpha = previous_alpha + fraction * (alpha - previous_alpha)


def _measure_distances(trajectory: Trajectory, first_index: int, last_index: int) -> Array:
    """Return how far the theory moves from `first_index` to each later index up to `last_index`.

    The distance is the largest among the changes of the axis components and biases relative to the
    units' norm, the changes of the states, and half the change of the logarithm of the units'
    length off the axes, which decreases with ε_g.
    """
    students = trajectory.curve.select_index(slice(first_index, last_index + 1)).select_weights()
    unit_count = students.bias.shape[1]
    norm = np.sqrt(np.trace(students.compute_gram(), axis1=1, axis2=2).mean() / unit_count)
    changes = [
        np.abs(values - values[0]).reshape(len(values), -1).max(1, initial=0)
        for values in (students.axis_components / norm, students.bias / norm, students.state)
    ]
    log_squared_residual = np.log(np.square(students.residual_factor).sum(axis=(1, 2)))
    changes.append(np.abs(log_squared_residual - log_squared_residual[0]) / 4)
    return np.nan_to_num(np.max(changes, axis=0)[1:], nan=0.0)


def _compute_sigma_points(
    fluctuations: Fluctuations, covariance: Array, variables: Array
) -> _SigmaPoints:
    """Return sigma points along the principal axes of `covariance`, for a student at `variables`.

    The axes are those of the free variables in units of their scales. Each displacement is clipped
    to the range in which a difference is reliable, and its weight compensates for that.
    """
    scales, is_free = fluctuations.get_scales(variables), fluctuations.is_free
    scaled_covariance = covariance / scales / scales[:, None]
    variances, free_axes = np.linalg.eigh(scaled_covariance[is_free][:, is_free])
    axes = np.eye(len(scales))[:, is_free] @ free_axes
    variances = variances.clip(0)
    lengths = np.clip(
        _SIGMA_POINT_DISTANCE * np.sqrt(variances), fluctuations.min_displacement, _MAX_DISPLACEMENT
    )
    return _SigmaPoints(
        displacements=(axes * lengths).T * scales,
        inverse=axes / lengths / scales[:, None],
        weights=fluctuations.multiplicities @ np.square(axes) * variances / (2 * lengths**2),
        relative_scatter=math.sqrt(variances[-1]),
    )


def _advance_scatter(
    fluctuations: Fluctuations, scatter: _Scatter, variables: Array, alpha: float, duration: float
) -> Array:
    """Integrate `scatter` over `duration`, with the coefficients of the theory at its midpoint.

    Args:
        variables: the theory's solution at the midpoint `alpha`.

    Returns:
        The growth rate λ, the relative scatter and the new `_Scatter`, in one flat array that the
        evaluation cache can store and `_unpack_step_result` reads.
    """
    model, is_free = fluctuations.model, fluctuations.is_free
    h = model.alpha_per_step if model.is_discrete else 0.0
    drift, noise = fluctuations.compute_noise(variables, alpha)
    noise = noise * is_free * is_free[:, None]
    half_step = integrate_linear_system(scatter.jacobian, 0 * variables, noise, duration / 2, h)
    middle_covariance = half_step.map_covariance(scatter.covariance)
    points = _compute_sigma_points(fluctuations, middle_covariance, variables)

    compute_f = partial(fluctuations.compute_derivatives, alpha=alpha)
    centre = variables + scatter.offset
    f_centre = compute_f(centre)
    f_plus = np.array([compute_f(point) for point in centre + points.displacements])
    f_minus = np.array([compute_f(point) for point in centre - points.displacements])
    jacobian = is_free[:, None] * (points.inverse @ (f_plus - f_minus) / 2).T
    mean_derivatives = drift + f_centre + points.weights @ (f_plus + f_minus - 2 * f_centre)
    offset_rate = is_free * fluctuations.symmetrize(mean_derivatives - compute_f(variables))

    step = integrate_linear_system(jacobian, offset_rate, noise, duration, h)
    eigenvalues = np.linalg.eigvals(jacobian)
    growth_rates = np.log(np.abs(1 + h * eigenvalues)) / h if h else eigenvalues.real
    new_scatter = scatter.offset + step.shift, step.map_covariance(scatter.covariance), jacobian
    return np.concatenate([(growth_rates.max(), points.relative_scatter), *new_scatter], None)


def _unpack_step_result(packed: Array, variable_count: int) -> tuple[float, float, _Scatter]:
    """Split the array of `_advance_scatter` into λ, the relative scatter and the new scatter."""
    offset, matrices = packed[2 : 2 + variable_count], packed[2 + variable_count :]
    covariance, jacobian = matrices.reshape(2, variable_count, variable_count)
    return packed.item(0), packed.item(1), _Scatter(offset, covariance, jacobian)


def _compare_errors(
    fluctuations: Fluctuations, scatter: _Scatter, variables: Array, alpha: float
) -> Array:
    """Return the relative difference of the students' mean ε_g from the theory at `variables`.

    The result is an array of length 1, which the evaluation cache can store.
    """
    points = _compute_sigma_points(fluctuations, scatter.covariance, variables)
    centre, displacements = variables + scatter.offset, points.displacements
    rows = np.vstack([variables, centre, centre + displacements, centre - displacements])
    errors = fluctuations.compute_errors(rows, alpha)
    theory_error, centre_error = errors[:2]
    second_differences = errors[2:].reshape(2, -1).sum(axis=0) - 2 * centre_error
    mean_error = centre_error + points.weights @ second_differences
    return np.array([abs(mean_error / theory_error - 1)])
