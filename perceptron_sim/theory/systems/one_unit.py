"""The theory of a single unit, by adaptive quadrature. one_unit_kernel.py has its equations."""

import math

import numpy as np

from ...arrays import Array
from ...jit.kernel import load_kernel
from ...kernels.user_functions import explain_fault
from ...model.effects import Effect
from ...model.model import Model
from ...model.order_parameters import OrderParameters
from ...quadrature.integration_method import (
    UnitRecord,
    create_unit_record,
    get_unit_shape,
    select_integration_method,
)
from ...quadrature.unit_averages import set_student
from ..ode_theory import ODETheory
from .ode_system import EXPONENT_STEP, IntegrationError, ODESystem
from .one_unit_kernel import (
    BIAS_OFFSET,
    NORM_GAP_OFFSET,
    RESIDUAL_OFFSET,
    STATES_OFFSET,
    DerivativeArguments,
    build_program,
)
from .symmetry import find_zero_axes

# The equations have one vector and continuous time, which excludes auxiliary vectors and batches.
# Reused examples are not independent of the student. Of the two causes of anisotropy, a teacher
# spectrum has no effect on the overlaps, and `supports_model` excludes an input spectrum.
SUPPORTED_EFFECTS = (
    Effect.CLUSTERED_INPUTS
    | Effect.ANISOTROPY
    | Effect.TEACHER_FIELD_NOISE
    | Effect.TARGET_NOISE
    | Effect.TEACHER_DRIFT
    | Effect.TEACHER_SWITCHES
    | Effect.WEIGHTED_TEACHER_UNITS
    | Effect.EXPLICIT_INITIAL_OVERLAPS
    | Effect.WEIGHTED_STUDENT_UNITS
    | Effect.LEARNT_BIAS
    | Effect.LEARNT_HEAD
    | Effect.WEIGHT_DECAY
    | Effect.NORMALIZATION
)
# `initial_step` as a fraction of the time scale on which the initial student can change. A sign
# student leaves the singular origin by one explicit Euler step, which must therefore be tiny.
_SIGN_INITIAL_STEP_FRACTION = 1e-13
_REAL_INITIAL_STEP_FRACTION = 1e-3
# The Q from which that time scale is computed for a real-valued student that starts at J = 0.
_NOMINAL_Q_AT_ORIGIN = 1e-6
# The smallest initial c²/Q, since asinh(A/c) would be infinite for a student equal to the teacher.
_MIN_SQUARED_RESIDUAL = 1e-24
# A smaller ⟨δ²⟩ comes from the lower bound of `normal_pdf`, and counts as 0.
_MIN_SQUARED_UPDATE = 1e-200
# Between these values of √Q, `check_norm` cannot fail and is skipped.
_MIN_SAFE_NORM = 1e-90
_MAX_SAFE_NORM = 1e2


class OneUnitTheory(ODETheory):
    name = "one unit"
    method = "adaptive quadrature over the student's and the teacher's field, in a compiled kernel"
    tolerance = 1e-6

    def supports_model(self, model: Model) -> bool:
        return (
            model.has_single_unit
            and not model.parameters.spectrum
            and model.has_only_effects(SUPPORTED_EFFECTS)
        )

    def create_system(self, model: Model, initial_student: OrderParameters) -> ODESystem:
        return OneUnitSystem(model, initial_student)

    def create_reference_system(self, model: Model, initial_student: OrderParameters) -> ODESystem:
        return self.create_system(model, initial_student)


class OneUnitSystem(ODESystem):
    """The ODE system of a single unit, with those of the kernel's variables that can change.

    Attributes:
        free_indices: the indices of the system's variables among those of the kernel.
        is_zero_axis: for each axis, whether symmetry keeps J's component on it at 0.
    """

    def __init__(self, model: Model, initial_student: OrderParameters) -> None:
        super().__init__(model, initial_student)
        step = model.step
        self.axis_count = model.axis_count
        self.method = select_integration_method(model)
        shape = get_unit_shape(model, step)
        self.kernel = load_kernel("the theory of one unit", build_program, step, shape, self.method)
        self.unit_records = create_unit_record(model, step)
        self.unit_record = self.unit_records[0]
        variable_count = self.axis_count + STATES_OFFSET + len(step.states)
        self.args = DerivativeArguments(
            unit=self.unit_records,
            variables=np.zeros(variable_count),
            derivatives=np.zeros(variable_count),
        )
        self.args.averages_only = 0
        self.is_zero_axis = find_zero_axes(model, initial_student.axis_components)
        is_free = np.ones(variable_count, bool)
        is_free[: self.axis_count] = ~self.is_zero_axis
        is_free[self.axis_count + BIAS_OFFSET] = step.has_name("bias_rate")
        is_free[self.axis_count + NORM_GAP_OFFSET] = step.reads_any("norm_gap")
        self.free_indices = np.flatnonzero(is_free)
        self._set_tolerances()

    def _set_tolerances(self) -> None:
        """Set ODE tolerances slightly above the quadrature's error, which keeps ε_g to 10⁻⁶.

        A variable that decays to 0 with ε_g needs a far finer absolute tolerance than the others.
        That variable is 1 − Q for a sign student, and c² for a real-valued one.
        """
        # The lists have an entry for each group of variables: A and θ, c, 1 − Q, and the states.
        group_sizes = [self.axis_count + 1, 1, 1, len(self.model.step.states)]
        if self.method.is_sign_student:
            relative = 3e-11 if self.method.uses_cdf_sum else 3e-9
            absolute = [1e-13, relative, 1e-25, 1e-14]
            scales = [1.0, 1.0, 1e-30, 1e-12]
        else:
            relative = 1e-7 if self.method.integrates_noise else 3e-9
            absolute = [1e-4 * relative, 1e-24, 1e-12, 1e-14]
            scales = [1e-2, 1e-18, 1e-2, 1e-12]
        self.uses_angular_tolerance = self.method.is_sign_student
        self.relative_tolerance = relative
        self.absolute_tolerance = np.repeat(absolute, group_sizes)[self.free_indices]
        self.variable_scales = np.repeat(scales, group_sizes)[self.free_indices]

    def enter_stage(self, stage: int) -> None:
        self.unit_records.enter_stage(stage, n=math.inf)

    def evaluate_averages(
        self,
        axis_components: Array,
        squared_residual: float,
        bias: float,
        rule_state: Array,
        alpha: float,
    ) -> UnitRecord:
        """Compute the averages over examples for an arbitrary student at `alpha`.

        Args:
            axis_components: J/√N on the axes, as [axis].
            squared_residual: c², the squared length of J/√N off the axes.
            rule_state: the unit's states, as [state].

        Returns:
            The record that holds the averages. The next evaluation overwrites it.
        """
        unit, args = self.unit_record, self.args
        set_student(unit, axis_components, squared_residual)
        unit.bias, unit.norm_gap, unit.alpha = bias, 1 - unit.norm**2, alpha
        args.variables[self.axis_count + STATES_OFFSET :] = rule_state
        args.averages_only = 1
        self.kernel(args)
        args.averages_only = 0
        checksum = unit.mean_square_update + unit.mean_update_slope + unit.state_changes.sum()
        self._check_integrals(checksum)
        return unit

    def compute_changes_at_origin(self, rule_state: Array, alpha: float) -> Array:
        averages = self.evaluate_averages(np.zeros(self.axis_count), 0.0, 0.0, rule_state, alpha)
        return averages.state_changes.copy()

    def get_initial_variables(self, alpha: float, rule_state: Array) -> Array | None:
        student, states = self.initial_student, rule_state[:, 0]
        components = student.axis_components[0].copy()
        squared_residual = student.residual_factor.item() ** 2
        q, bias = student.compute_gram().item(), student.bias.item()
        if not self.method.is_sign_student:
            time_scale = self.compute_time_scale(q or _NOMINAL_Q_AT_ORIGIN)
            self.initial_step = _REAL_INITIAL_STEP_FRACTION * time_scale
            if not self.model.has_labelled_inputs:
                components[0] -= 1  # The variables are A − B.
            self.args.variables[:] = [*components, bias, squared_residual, 1 - q, *states]
            return self.args.variables[self.free_indices]
        squared_residual = max(squared_residual, _MIN_SQUARED_RESIDUAL * q)
        time_scale = self.compute_time_scale(squared_residual or 1)
        self.initial_step = _SIGN_INITIAL_STEP_FRACTION * time_scale
        if not q:
            # At J = 0 every example has the field 0, so a short first step is one of Hebb's rule.
            averages = self.evaluate_averages(components, 0.0, 0.0, states, alpha)
            if averages.mean_square_update < _MIN_SQUARED_UPDATE:
                return None
            components = averages.axis_coefficients * self.initial_step * ~self.is_zero_axis
            q = squared_residual = averages.mean_square_update * self.initial_step
        angles = np.arcsinh(np.append(components, bias) / math.sqrt(squared_residual))
        self.args.variables[:] = [*angles, math.log(squared_residual) / 2, 1 - q, *states]
        return self.args.variables[self.free_indices]

    def compute_derivatives(self, variables: Array, alpha: float) -> Array:
        args, unit = self.args, self.unit_record
        args.variables[self.free_indices], unit.alpha = variables, alpha
        self.kernel(args)
        derivatives, norm = args.derivatives[self.free_indices], unit.norm
        if not _MIN_SAFE_NORM < norm < _MAX_SAFE_NORM:
            q_growth = -args.derivatives[self.axis_count + NORM_GAP_OFFSET]
            self.check_norm(norm * norm, q_growth, alpha)
        self._check_integrals(sum(derivatives.tolist()))
        return derivatives

    def _check_integrals(self, checksum: float) -> None:
        """Raise `IntegrationError` unless the integrals converged and `checksum` is finite."""
        unit = self.unit_record
        if not math.isfinite(checksum):
            node = unit.fault.argmax()
            cause = explain_fault(self.model.step, unit.fault[node], unit.fault_arguments[:, node])
            details = f": {cause}" if cause else ""
            raise IntegrationError(f"its derivatives are nan or inf{details}")
        if unit.student_workspace.has_failed:
            raise IntegrationError(
                "the quadrature did not converge; the rule or the teacher is not smooth enough"
            )

    def to_order_parameters(self, variables: Array) -> OrderParameters:
        axis_count = self.axis_count
        kernel_variables = np.tile(self.args.variables, (len(variables), 1))
        kernel_variables[:, self.free_indices] = variables
        components_and_bias = kernel_variables[:, : axis_count + 1]
        exponent = np.zeros(len(variables))
        if self.method.is_sign_student:
            log_residual = kernel_variables[:, axis_count + RESIDUAL_OFFSET]
            if self.model.rule.traits.scale_free:
                exponent = np.round(log_residual / math.log(2) / EXPONENT_STEP) * EXPONENT_STEP
            residual = np.exp(log_residual - exponent * math.log(2))
            components_and_bias = np.sinh(components_and_bias) * residual[:, None]
        else:
            # The variables are A − B, where B is the first axis if there is a teacher.
            components_and_bias[:, 0] += 0.0 if self.model.has_labelled_inputs else 1.0
            residual = np.sqrt(np.abs(kernel_variables[:, axis_count + RESIDUAL_OFFSET]))
        return OrderParameters(
            axis_components=components_and_bias[:, None, :axis_count],
            residual_factor=residual[:, None, None],
            bias=components_and_bias[:, axis_count + BIAS_OFFSET, None],
            state=kernel_variables[:, axis_count + STATES_OFFSET :, None],
            exponent=exponent,
        )
