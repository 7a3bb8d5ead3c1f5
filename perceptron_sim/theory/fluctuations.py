"""The interface that describes how students of finite N fluctuate about the theory.

departure.py integrates these fluctuations. It sees only a vector of variables. A subclass defines
those variables, their derivatives, and the noise that the examples add to them.
"""

from abc import ABC, abstractmethod

import numpy as np

from ..arrays import Array
from ..metrics import gaussian
from ..model.state_transform import StateTransform
from .systems.ode_system import ODESystem
from .trajectory import Trajectory

# The ratio G/Q below which the student has converged to the solver's accuracy.
MIN_RELATIVE_RESIDUAL = 1e-10
# Outside this range of Q, the student counts as being at J = 0 or as having diverged.
_MIN_RESOLVED_Q = 1e-30
_MAX_RESOLVED_Q = 1e30


class Fluctuations(ABC):
    """The variables in which students fluctuate about the solution of an ODE system.

    Attributes:
        min_displacement: the smallest relative displacement that gives a reliable difference of
            `compute_derivatives`.
        is_free: for each variable, whether it fluctuates.
        multiplicities: for each variable, how often its variance counts in the total.
    """

    def __init__(self, system: ODESystem) -> None:
        self.system = system
        self.model = system.model
        self.min_displacement = system.min_displacement
        self.is_free = np.ones(len(system.absolute_tolerance), bool)
        self.multiplicities = np.ones(len(self.is_free))
        self._stage = -1

    def enter_stage(self, stage: int) -> None:
        """Use the parameters of schedule stage `stage` in subsequent calls."""
        if stage != self._stage:
            self._stage = stage
            self.system.enter_stage(stage)

    def is_resolved(self, trajectory: Trajectory, index: int) -> bool:
        """Return whether the theory at `index` has a moderate norm and has not fully converged."""
        student = trajectory.curve.select_index(index).select_weights()
        q = np.trace(student.compute_gram())
        squared_residual = np.square(student.residual_factor).sum()
        is_in_range = _MIN_RESOLVED_Q < q < _MAX_RESOLVED_Q and not student.exponent
        return bool(is_in_range and squared_residual > MIN_RELATIVE_RESIDUAL * q)

    def compute_errors(self, variable_rows: Array, alpha: float) -> Array:
        """Return ε_g at `alpha` for each student in `variable_rows` [student, variable]."""
        students = self.system.to_order_parameters(variable_rows)
        alphas = np.full(len(variable_rows), alpha)
        return gaussian.compute_probe_error(self.model, alphas, students)

    def symmetrize(self, vector: Array) -> Array:
        """Return the mean of a vector's images under the symmetries of the theory's solution."""
        return vector

    def get_transition_matrix(self, transform: StateTransform, successor: "Fluctuations") -> Array:
        """Return the linear map to the variables of `successor`, when a stage applies `transform`.

        Only subclasses that support teacher switches need to implement this.
        """
        raise NotImplementedError

    @abstractmethod
    def get_variables(self, trajectory: Trajectory, index: int) -> Array:
        """Return the variables of the theory's solution at `trajectory.alphas[index]`."""

    @abstractmethod
    def get_scales(self, variables: Array) -> Array:
        """Return the change of each of `variables` that is comparable to the student's error."""

    @abstractmethod
    def get_initial_covariance(self) -> Array:
        """Return the covariance between students at α = 0, as [variable, variable]."""

    @abstractmethod
    def compute_derivatives(self, variables: Array, alpha: float) -> Array:
        """Return the derivatives of `variables` with respect to α, in the limit N → ∞."""

    @abstractmethod
    def compute_noise(self, variables: Array, alpha: float) -> tuple[Array, Array]:
        """Compute the terms of order 1/N for a student with `variables` at `alpha`.

        Returns:
            The drift as [variable] and the covariance as [variable, variable], per unit of α.
        """
