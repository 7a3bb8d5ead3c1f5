"""The interface between the N → ∞ equations of a family of models and the ODE solver."""

import math
from abc import ABC, abstractmethod

from ...arrays import Array
from ...errors import PsimError
from ...model.model import Model
from ...model.order_parameters import OrderParameters
from ...model.parts.teacher_gram import build_teacher_gram

# A Q counts as large above this multiple of the initial Q, the teacher's and 1. A student that
# learns does not reach it quickly.
_LARGE_Q_FACTOR = 1e4
# A norm that is factored out is reported as 2^exponent, with a multiple of this as the exponent. So
# the exponent is 0 unless the norm is extreme.
EXPONENT_STEP = 256


class IntegrationError(PsimError):
    """The equations of a model cannot be integrated any further."""


class ODESystem(ABC):
    """The equations of one model, for a student that starts from `initial_student`.

    A system chooses its variables, which the solver treats as a flat array. They are integrated
    over the time ln(α − start + initial_step), in which a power law is smooth. For each stage of
    the schedule the solver calls `enter_stage`, then `get_initial_variables` if the student has not
    moved yet, and then `compute_derivatives` repeatedly.

    A subclass must set `absolute_tolerance` and `variable_scales`, and may override the others.

    Attributes:
        relative_tolerance: the solver's relative tolerance for one step.
        absolute_tolerance: its absolute tolerance for each variable.
        relative_jump_tolerance: added to `relative_tolerance` if the derivatives are discontinuous.
        absolute_jump_tolerance: added to `absolute_tolerance` in that case.
        variable_scales: the magnitude that is assumed for each variable near 0, which sets the
            steps of the finite-difference Jacobian.
        initial_step: an interval of α over which the initial student hardly changes.
        max_evaluations: the limit on the evaluations in one interval. A curve takes a few thousand.
        is_stiff: whether the solver uses an implicit method.
        uses_angular_tolerance: whether the tolerances are relative to the angle between student and
            teacher, however small that is.
        max_relative_error: a value of ε_g whose relative error may exceed this is omitted.
        min_displacement: the relative displacement over which a difference of
            `compute_derivatives` exceeds its numerical error.
        divergence_exponent: a large Q that grows faster than this power of α has diverged.
    """

    relative_tolerance = 1e-9
    absolute_tolerance: Array
    relative_jump_tolerance: Array | float = 0.0
    absolute_jump_tolerance: Array | float = 0.0
    variable_scales: Array
    initial_step = 1e-3
    max_evaluations = 100_000
    is_stiff = True
    uses_angular_tolerance = False
    max_relative_error = 1e-3
    min_displacement = 1e-4
    divergence_exponent = 30.0

    def __init__(self, model: Model, initial_student: OrderParameters) -> None:
        self.model = model
        self.initial_student = initial_student
        largest_q = max(model.initial_q, 1, *map(max, build_teacher_gram(model)))
        self.large_q_threshold = _LARGE_Q_FACTOR * largest_q

    @abstractmethod
    def enter_stage(self, stage: int) -> None:
        """Use the parameters of one stage of the schedule in subsequent calls.

        Args:
            stage: an index into `model.stage_alphas`.
        """

    @abstractmethod
    def get_initial_variables(self, alpha: float, rule_state: Array) -> Array | None:
        """Convert `initial_student` to the variables from which the integration starts.

        Args:
            alpha: the start of the current stage.
            rule_state: the states as [state, unit]. They differ from those of `initial_student` if
                they have changed while the student stayed at J = 0.

        Returns:
            The variables just after `alpha` as [variable], or None if the student stays at J = 0
            throughout the stage. A system that may return None must implement
            `compute_changes_at_origin`.
        """

    @abstractmethod
    def compute_derivatives(self, variables: Array, alpha: float) -> Array:
        """Evaluate the right-hand side of the equations.

        Args:
            variables: the student as [variable]. The array must not be modified.
            alpha: the time, on which annealing and a user-defined rule may depend.

        Returns:
            The derivatives with respect to α as [variable]. For a discrete model, they are the
            increments of one step divided by its length in α.

        Raises:
            IntegrationError: if the norm is out of range, or an average is not finite.
        """

    @abstractmethod
    def to_order_parameters(self, variables: Array) -> OrderParameters:
        """Convert variables to the representation that the engines and error estimators share.

        Args:
            variables: any number of students, as [α, variable].

        Returns:
            Their order parameters, with the same leading dimension.
        """

    def compute_changes_at_origin(self, rule_state: Array, alpha: float) -> Array:
        """Return d state/dα at `alpha` for a single unit at J = 0, given its states as [state]."""
        raise NotImplementedError

    def create_restarted(self, initial_student: OrderParameters) -> "ODESystem":
        """Return the same equations for a new initial student, as after a switch of the teacher.

        A subclass whose constructor takes additional arguments must override this.
        """
        return type(self)(self.model, initial_student)

    def check_norm(self, q: float, q_growth: float, alpha: float) -> None:
        """Raise `IntegrationError` if Q has left the student's range, or is certain to.

        `q_growth` is dQ/dα at `alpha`.
        """
        min_q, max_q = self.model.student.q_range
        is_real = self.model.student.name == "real"
        is_diverging = (
            is_real
            and q > self.large_q_threshold
            and alpha * q_growth > self.divergence_exponent * q
        )
        if q >= max_q or math.isnan(q) or is_diverging:
            hint = ", since the rate is too high; lower --rate" if is_real else ""
            raise IntegrationError(f"the student's norm diverged{hint}")
        if 0 < q < min_q:
            raise IntegrationError("the student's norm collapsed")

    def compute_time_scale(self, q: float) -> float:
        """Return the α over which updates at the highest rate could change a squared norm `q`."""
        return float(min(q, 1) / max(*self.model.get_schedule_values("rate"), 1) ** 2)
