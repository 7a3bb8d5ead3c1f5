"""The general theory for isotropic inputs, by quasi-Monte Carlo (QMC) quadrature."""

from functools import partial

import numpy as np

from ...arrays import Array
from ...metrics import gaussian
from ...model.model import Model
from ...model.order_parameters import OrderParameters, build_initial_order_parameters
from ..base import TheorySolution
from ..discrete_trajectory import solve_trajectory
from ..evaluation_cache import EvaluationCache
from ..multi_unit_theory import MultiUnitTheory
from ..ode_theory import compute_observables
from ..trajectory import Trajectory
from .multi_unit import MultiUnitSystem
from .ode_system import ODESystem
from .qmc_system import QMCSystem

# log₂ of the node counts that are tried in turn, until the solutions on two node sets agree.
_NODE_POWERS = (12, 14, 17)
# They agree if they differ by less than this fraction of ε_g, or of a floor if that is larger.
_NODE_CONVERGENCE_TOLERANCE = 5e-4
# That floor, as a fraction of the maximum of ε_g.
_ERROR_FLOOR_FRACTION = 0.1
# log₂ of the node count for the stability analysis.
_APPROXIMATE_NODE_POWER = 11


class QMCTheory(MultiUnitTheory):
    """The fallback for any part or rule, since it averages the model's own step over the nodes."""

    name = "quasi-Monte Carlo"
    method = "two shifted lattices or Sobol sequences, refined until their solutions agree"
    tolerance = 1e-3  # typically. `TheorySolution.quadrature_error` estimates each value's error.

    def supports_model(self, model: Model) -> bool:
        return not model.parameters.spectrum

    def create_system(
        self,
        model: Model,
        initial_student: OrderParameters,
        node_set: int = 1,
        node_power: int = _NODE_POWERS[0],
    ) -> ODESystem:
        """Create the system on node set 1 or 2, with about 2^`node_power` nodes."""
        return QMCSystem(model, initial_student, node_set, node_power)

    def create_approximate_system(
        self, model: Model, initial_student: OrderParameters, step_tolerance: float
    ) -> MultiUnitSystem:
        # The nodes' error, and not `step_tolerance`, determines a useful ODE tolerance.
        return QMCSystem(model, initial_student, 1, _APPROXIMATE_NODE_POWER)

    def solve(
        self, model: Model, alphas: Array, as_matrices: bool, evaluation_cache: EvaluationCache
    ) -> TheorySolution:
        """Return the mean of the solutions on two node sets. Their difference is the error."""
        trajectories, difference = self._refine_nodes(model, alphas, evaluation_cache)
        first, second = (
            compute_observables(trajectory, as_matrices, seed)
            for seed, trajectory in enumerate(trajectories)
        )
        mean = first._replace(
            curves={
                name: (curve + second.curves[name]) / 2 for name, curve in first.curves.items()
            },
            uncertainty=difference + first.uncertainty,
            failure=first.failure or second.failure,
        )
        return self.build_solution(model, alphas, mean)._replace(quadrature_error=mean.uncertainty)

    def _refine_nodes(
        self, model: Model, alphas: Array, evaluation_cache: EvaluationCache
    ) -> tuple[list[Trajectory], Array]:
        """Solve on two node sets of increasing size, until they agree or a solution fails.

        Returns:
            The last two trajectories, and the absolute difference of their ε_g at each α.
        """
        initial_student = build_initial_order_parameters(model)
        for power in _NODE_POWERS:
            trajectories = []
            for node_set in (1, 2):
                system = self.create_system(model, initial_student, node_set, power)
                cache_key = 2 * power + node_set
                trajectories.append(solve_trajectory(system, alphas, evaluation_cache, cache_key))
            first_errors, second_errors = map(_estimate_approximate_errors, trajectories)
            difference = np.abs(first_errors - second_errors)
            eps_g = (first_errors + second_errors) / 2
            scale = np.maximum(eps_g, _ERROR_FLOOR_FRACTION * np.nanmax(eps_g, initial=0))
            has_failed = any(trajectory.failure for trajectory in trajectories)
            if has_failed or not (difference > _NODE_CONVERGENCE_TOLERANCE * scale).any():
                break
        return trajectories, difference


def _estimate_approximate_errors(trajectory: Trajectory) -> Array:
    """Return a cheap estimate of ε_g along `trajectory`, for comparison with another trajectory."""
    model, alphas = trajectory.system.model, trajectory.alphas
    return trajectory.evaluation_cache.get_or_compute(
        ("approximate errors", trajectory.cache_key, alphas),
        partial(gaussian.compute_probe_error, model, alphas, trajectory.curve),
    )
