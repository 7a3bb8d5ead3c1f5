"""The base class of theories that integrate an ODE system, and the observables of a trajectory.

Values that the solver does not resolve are replaced by NaN, so that no inaccurate number is shown.
"""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import Array, Indices
from ..metrics import gaussian
from ..model.model import Model
from ..model.order_parameters import (
    OrderParameters,
    build_initial_order_parameters,
    compute_overlaps,
)
from ..model.state_transform import StateTransform, compute_auxiliary_errors
from .base import Theory, TheorySolution
from .discrete_trajectory import solve_trajectory
from .evaluation_cache import EvaluationCache
from .systems.ode_system import ODESystem
from .trajectory import Trajectory, TrajectorySegment

# The solver's absolute tolerance can only matter where Q is below this, or where ε_g is below this
# fraction of its maximum.
_SMALL_VALUE_THRESHOLD = 1e-5
# Up to this α, a tiny J is assumed to be growing from J = 0 rather than to have collapsed.
_INITIAL_GROWTH_ALPHA = 1.0
# The solver's accumulated error, in units of its tolerance for one step.
_ERROR_ACCUMULATION_FACTOR = 10


class ODESolution(NamedTuple):
    """The observables along a trajectory, with the data that decide which of them are accurate.

    Attributes:
        order_parameters: the student at each α.
        curves: each observable by name, as [α, …].
        uncertainty: the estimated absolute error of ε_g at each α.
        max_relative_error: the largest uncertainty/ε_g at which a value is reported.
        is_collapsed: at each α, whether J is too small for the solver to resolve.
        failure: where and why the integration failed, or None.
    """

    order_parameters: OrderParameters
    curves: dict[str, Array]
    uncertainty: Array
    max_relative_error: float
    is_collapsed: NDArray[np.bool_]
    failure: str | None


class ODETheory(Theory):
    """A theory whose order parameters follow an ODE system."""

    @abstractmethod
    def create_system(self, model: Model, initial_student: OrderParameters) -> ODESystem:
        """Create this theory's equations for a model.

        Args:
            model: a supported model.
            initial_student: the order parameters at α = 0, without leading dimensions.

        Returns:
            A new system, with ODE tolerances that achieve the theory's `tolerance`.
        """

    def solve(
        self, model: Model, alphas: Array, as_matrices: bool, evaluation_cache: EvaluationCache
    ) -> TheorySolution:
        system = self.create_system(model, build_initial_order_parameters(model))
        trajectory = solve_trajectory(system, alphas, evaluation_cache, cache_key=0)
        solution = compute_observables(trajectory, as_matrices, seed=0)
        return self.build_solution(model, alphas, solution)

    def build_solution(self, model: Model, alphas: Array, solution: ODESolution) -> TheorySolution:
        """Return the curves of `solution` with NaN for unresolved values, and the reason for it."""
        inaccuracy_reason = self.mask_inaccurate_values(model, alphas, solution)
        reason = _mask_collapsed_values(model, alphas, solution) or inaccuracy_reason
        return TheorySolution(solution.curves, solution.failure, omission_reason=reason)

    def mask_inaccurate_values(
        self, model: Model, alphas: Array, solution: ODESolution
    ) -> str | None:
        """Set the error curves to NaN, in place, where ε_g is too uncertain.

        Returns:
            The explanation for the user, or None if no value was masked.
        """
        eps_g, eps_p = solution.curves["eps_g"], solution.curves["eps_p"]
        is_masked = find_inaccurate_values(alphas, solution)
        if not is_masked.any():
            return None
        # A classifier's ε_g is also uncertain where J is tiny, which says nothing about ε_g's size.
        has_tiny_norm = _is_near_origin(solution.order_parameters) & (model.student.name != "real")
        is_too_low = is_masked & ~has_tiny_norm
        # Later values below the first unresolved one are masked too, since the two solutions from
        # which the uncertainty is estimated can agree there by coincidence.
        if is_too_low.any():
            is_too_low |= (eps_g < eps_g[is_too_low][0]) & (alphas > alphas[is_too_low][0])
            is_masked |= is_too_low
        eps_p[is_masked & (eps_g > solution.max_relative_error * eps_p)] = np.nan
        resolution_limit = eps_g[is_too_low].max(initial=-1) * (1 + solution.max_relative_error)
        for name in model.auxiliary_errors:
            errors = solution.curves[name]
            errors[errors <= resolution_limit] = np.nan
            errors[is_masked & ~is_too_low] = np.nan
        eps_g[is_masked] = np.nan
        return (
            "the theory is omitted where ε_g is below the solver's accuracy, "
            f"first at α = {alphas[is_masked][0]:.4g}"
        )


def find_inaccurate_values(alphas: Array, solution: ODESolution) -> NDArray[np.bool_]:
    """Return at each α > 0 whether the relative uncertainty of ε_g exceeds the solution's limit."""
    max_uncertainty = solution.max_relative_error * solution.curves["eps_g"]
    return (solution.uncertainty > max_uncertainty) & (alphas > 0)


def compute_observables(trajectory: Trajectory, as_matrices: bool, seed: int) -> ODESolution:
    """Compute the errors and overlaps along `trajectory`.

    Args:
        as_matrices: whether to report the overlaps as matrices, rather than as `r` and `q`.
        seed: seeds the errors that are estimated by sampling. It also keys the errors in the
            evaluation cache, so two trajectories of one model need different seeds.
    """
    model, alphas, curve = trajectory.system.model, trajectory.alphas, trajectory.curve
    stages = model.get_stage_indices(alphas)

    def compute_errors() -> Array:
        errors = gaussian.compute_theory_errors(model, stages, curve.select_weights(), seed)
        tolerance_error = _estimate_tolerance_error(trajectory, stages, errors.eps_g, seed)
        uncertainty = 2 * errors.standard_error + tolerance_error
        return np.concatenate([errors.eps_g, errors.eps_p, uncertainty])

    def compute_transformed_error(transform: StateTransform) -> Array:
        # The transform needs finite input. The exponent keeps the NaN that mark a failure.
        finite_curve = OrderParameters(*map(np.nan_to_num, curve))
        students = transform.transform_for_evaluation(model, finite_curve)
        students = students._replace(exponent=curve.exponent)
        return gaussian.compute_theory_errors(model, stages, students, seed).eps_g

    packed = trajectory.evaluation_cache.get_or_compute(("errors", seed, alphas), compute_errors)
    eps_g, eps_p, uncertainty = np.split(packed, 3)
    curves = {"eps_g": eps_g, "eps_p": eps_p} | compute_overlap_curves(model, curve, as_matrices)
    model_indices = np.zeros(1, np.intp)
    curves |= compute_auxiliary_errors([model], model_indices, alphas, compute_transformed_error)
    return ODESolution(
        order_parameters=curve,
        curves=curves,
        uncertainty=uncertainty,
        max_relative_error=trajectory.system.max_relative_error,
        is_collapsed=_find_collapse(trajectory),
        failure=trajectory.failure,
    )


def compute_overlap_curves(
    model: Model, curve: OrderParameters, as_matrices: bool
) -> dict[str, Array]:
    """Return all observables except the errors as [α, …]. They are NaN wherever `curve` is."""
    as_one_student = curve.select_index((None, ...))
    overlaps = compute_overlaps([model], np.zeros(1, np.intp), as_one_student, as_matrices)
    curves = {name: np.array(values[0]) for name, values in overlaps.items()}
    for values in curves.values():
        values[np.isnan(curve.exponent)] = np.nan
    return curves


def _estimate_tolerance_error(
    trajectory: Trajectory, stages: Indices, eps_g: Array, seed: int
) -> Array:
    """Return the change of `eps_g` at each α if the variables are off by the absolute tolerance.

    It is computed only where ε_g or J is small enough for that to matter, and is 0 elsewhere.
    """
    model, changes = trajectory.system.model, np.zeros(len(eps_g))
    is_small = eps_g < _SMALL_VALUE_THRESHOLD * np.nanmax(eps_g, initial=1)
    if model.student.name != "real":
        # A classifier's error depends on angles, which are uncertain if J is tiny.
        is_small |= _is_near_origin(trajectory.curve)
    for segment in trajectory.segments:
        mask = segment.alpha_mask & is_small
        if mask.any() and not segment.system.uses_angular_tolerance:
            shifted = _shift_by_tolerance(segment).select_index(is_small[segment.alpha_mask])
            errors = gaussian.compute_theory_errors(
                model, stages[mask], shifted.select_weights(), seed
            )
            changes[mask] = np.abs(errors.eps_g - eps_g[mask])
    return changes


def _shift_by_tolerance(segment: TrajectorySegment) -> OrderParameters:
    """Return the order parameters of `segment` with each variable shifted by the solver's error."""
    tolerance = segment.system.absolute_tolerance
    # The shifts are unequal, since equal ones might cancel in an observable.
    factors = np.linspace(1, 2, len(tolerance))
    return segment.to_order_parameters(_ERROR_ACCUMULATION_FACTOR * tolerance * factors)


def _find_collapse(trajectory: Trajectory) -> NDArray[np.bool_]:
    """Return at each α whether J has shrunk so far that the solver's tolerance determines it.

    A J that is still growing from 0 is equally small, but the solver's first steps resolve it.
    """
    model, q = trajectory.system.model, _get_largest_q(trajectory.curve)
    is_past_initial_growth = (q < model.initial_q) | (trajectory.alphas > _INITIAL_GROWTH_ALPHA)
    has_shrunk = _is_near_origin(trajectory.curve) & is_past_initial_growth
    is_unresolved = np.zeros(len(q), bool)
    for segment in trajectory.segments:
        mask = segment.alpha_mask
        if (mask & has_shrunk).any() and not segment.system.uses_angular_tolerance:
            change = np.abs(_get_largest_q(_shift_by_tolerance(segment)) - q[mask])
            is_unresolved[mask] = change > segment.system.max_relative_error * q[mask]
    return is_unresolved & has_shrunk


def _get_largest_q(curve: OrderParameters) -> Array:
    """Return at each α the largest squared norm Q among the student's units."""
    return np.asarray(curve.select_weights().compute_gram().max(axis=(1, 2)))


def _is_near_origin(curve: OrderParameters) -> NDArray[np.bool_]:
    """Return at each α whether J is close to 0, but not exactly 0."""
    largest_q = _get_largest_q(curve)
    return (largest_q > 0) & (largest_q < _SMALL_VALUE_THRESHOLD)


def _mask_collapsed_values(model: Model, alphas: Array, solution: ODESolution) -> str | None:
    """Set the curves to NaN, in place, where J has collapsed, and return the explanation or None.

    The errors of a real-valued student remain, since they equal those of J = 0 to the solver's
    accuracy.
    """
    if not solution.is_collapsed.any():
        return None
    valid_names = (
        ("eps_g", "eps_p", *model.auxiliary_errors) if model.student.name == "real" else ()
    )
    for name in solution.curves.keys() - valid_names:
        solution.curves[name][solution.is_collapsed] = np.nan
    return (
        "the theory is omitted where Q is below the solver's accuracy, "
        f"first at α = {alphas[solution.is_collapsed][0]:.4g}"
    )
