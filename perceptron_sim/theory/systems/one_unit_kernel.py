"""The compiled right-hand side for one unit: [95] eq. 4 and [96] eq. 3, for any rule and teacher.

quadrature/unit_averages.py supplies the averages. A_f is J's component on axis f, c² is J's squared
length off the axes, and θ is the bias. K is mean_update_slope/√Q plus the mixing and rescaling
rates (see deterministic_terms.py). Then

    dA_f/dα = axis_coefficients_f + K A_f        dc²/dα = 2Kc² + ⟨δ²⟩        dθ/dα = bias_rate ⟨δ⟩

A sign student's variables are asinh(A_f/c), asinh(θ/c), ln c and 1 − Q. In these a small angle
keeps its precision, and a diverging norm does not overflow. A real-valued student's variables are
A − B, θ, c² and 1 − Q, where B is the teacher. The rule's states come last.
"""

import math
from typing import ClassVar, NamedTuple

from numpy import float64

from ...jit.records import Array1, KernelArguments, KernelProgram, RecordArray
from ...kernels.lanes import KernelShape
from ...model.step import ComposedFunction, StepGraph
from ...quadrature.clenshaw_curtis import NODE_COUNT
from ...quadrature.integration_method import IntegrationMethod, UnitRecord, compose_unit_functions
from ...quadrature.unit_averages import compute_averages, set_student

# The indices of the variables, counted from the end of the axis components.
BIAS_OFFSET = 0
RESIDUAL_OFFSET = 1
NORM_GAP_OFFSET = 2
STATES_OFFSET = 3
# The lower bound on a real-valued student's norm, by which the derivatives divide.
_MIN_NORM = 1e-100


class NormTerms(NamedTuple):
    """The terms of a step that change only the norm of J."""

    mixing_rate: ComposedFunction  # the coefficient of J in dJ/dα, as from weight decay
    rescaling_rate: ComposedFunction  # a function of Q and dQ/dα
    has_rescaling: bool
    is_scale_free: bool  # whether the norm has no effect, and may be set to 1


class DerivativeArguments(KernelArguments):
    terms: ClassVar[NormTerms]

    unit: RecordArray[UnitRecord]
    variables: Array1[float64]
    derivatives: Array1[float64]
    # If nonzero, `unit` already holds the student except for its states, and only the averages are
    # computed.
    averages_only: int


def build_program(step: StepGraph, shape: KernelShape, method: IntegrationMethod) -> KernelProgram:
    """Return the kernel `_compute_derivatives` with its constants for `step`."""
    assert step.rule
    mixing_rate = step.compose_function(step.mixing_names[:1])
    has_rescaling = step.has_name("rescaling")
    rescaling_names = ["rescaling_rate"] if has_rescaling else []
    rescaling_rate = step.compose_function(rescaling_names, ["q", "q_growth"])
    is_scale_free = method.is_sign_student and step.rule.traits.scale_free and not has_rescaling
    constants = {
        "shape": shape,
        "method": method,
        "step": compose_unit_functions(step, method),
        "terms": NormTerms(mixing_rate, rescaling_rate, has_rescaling, is_scale_free),
    }
    return KernelProgram(_compute_derivatives, DerivativeArguments, constants)


def _compute_derivatives(args: DerivativeArguments) -> None:
    """Write the derivatives of `args.variables` with respect to α to `args.derivatives`."""
    unit = args.unit[0]
    axis_count, residual_fraction = unit.shape.axis_count, 1.0
    for j in range(unit.shape.state_count):
        for node in range(NODE_COUNT):
            unit.state[j, 0, node] = args.variables[axis_count + STATES_OFFSET + j]
    if not args.averages_only:
        residual_fraction = _unpack_variables(args, unit)
    compute_averages(unit)
    if args.averages_only:
        return
    q = unit.norm * unit.norm
    scaling_rate = args.terms.mixing_rate(unit, 0, 0)[0]
    # This is d ln √Q/dα.
    norm_rate = unit.student_moment / unit.norm + unit.mean_square_update / (2 * q) + scaling_rate
    if args.terms.has_rescaling:
        rescaling_rate = args.terms.rescaling_rate(unit, 0, 0, q, 2 * q * norm_rate)[0]
        scaling_rate, norm_rate = scaling_rate + rescaling_rate, norm_rate + rescaling_rate
    growth = unit.mean_update_slope / unit.norm + scaling_rate  # K
    if unit.method.is_sign_student:
        _compute_sign_derivatives(args, unit, growth, residual_fraction)
    else:
        _compute_real_derivatives(args, unit, growth)
    args.derivatives[axis_count + NORM_GAP_OFFSET] = -2 * q * norm_rate
    for j in range(unit.shape.state_count):
        args.derivatives[axis_count + STATES_OFFSET + j] = unit.state_changes[j]


def _unpack_variables(args: DerivativeArguments, unit: UnitRecord) -> float:
    """Store the student that `args.variables` describe in `unit`, and return its c²/Q."""
    axis_count, variables = unit.shape.axis_count, args.variables
    is_sign_student = unit.method.is_sign_student
    # A kernel cannot allocate, so `derivatives` is the scratch space for A and θ.
    components = args.derivatives
    for f in range(axis_count + 1):
        components[f] = math.sinh(variables[f]) if is_sign_student else variables[f]
    if not (is_sign_student or unit.shape.is_labelled):
        components[0] += 1.0
    squared_residual = 1.0 if is_sign_student else abs(variables[axis_count + RESIDUAL_OFFSET])
    set_student(unit, components, squared_residual)
    length = unit.norm
    unit.bias = components[axis_count + BIAS_OFFSET]
    unit.norm_gap = variables[axis_count + NORM_GAP_OFFSET]
    if is_sign_student:  # The length and the bias are still in units of c.
        if args.terms.is_scale_free:
            unit.norm = 1.0
        else:
            unit.norm = math.exp(variables[axis_count + RESIDUAL_OFFSET]) * length
        unit.bias = unit.bias * unit.norm / length
    else:
        unit.norm = max(length, _MIN_NORM)
    return squared_residual / (length * length) if length > 0 else 1.0


def _compute_sign_derivatives(
    args: DerivativeArguments, unit: UnitRecord, growth: float, residual_fraction: float
) -> None:
    """Write the derivatives of asinh(A/c), asinh(θ/c) and ln c to `args.derivatives`.

    `growth` is K, which cancels in A/c, and `residual_fraction` is c²/Q.
    """
    axis_count, norm = unit.shape.axis_count, unit.norm
    r, drift = unit.axis_components[0], unit.drift[0]
    relative_residual = math.sqrt(residual_fraction)
    # This is d ln c/dα − K.
    diffusion = (unit.mean_square_update / (2 * norm * norm) + drift * r * r) / residual_fraction
    for f in range(axis_count + 1):
        ratio = math.sinh(args.variables[f])  # A_f/c, or θ/c
        if f == axis_count + BIAS_OFFSET:
            update_term = unit.bias_rate[0] * unit.mean_update / (norm * relative_residual)
            ratio_change = update_term - ratio * (growth + diffusion)
        else:
            update_term = unit.axis_coefficients[f] / norm - (drift * r if f == 0 else 0.0)
            ratio_change = update_term / relative_residual - ratio * diffusion
        args.derivatives[f] = ratio_change / math.sqrt(1 + ratio * ratio)
    args.derivatives[axis_count + RESIDUAL_OFFSET] = growth + diffusion


def _compute_real_derivatives(args: DerivativeArguments, unit: UnitRecord, growth: float) -> None:
    """Write the derivatives of A, θ and c² to `args.derivatives`, where `growth` is K."""
    axis_count, drift = unit.shape.axis_count, unit.drift[0]
    for f in range(axis_count):
        rate = growth - (drift if f == 0 else 0.0)
        args.derivatives[f] = unit.axis_coefficients[f] + rate * unit.norm * unit.axis_components[f]
    args.derivatives[axis_count + BIAS_OFFSET] = unit.bias_rate[0] * unit.mean_update
    drift_term = 2 * drift * (unit.axis_components[0] * unit.norm) ** 2
    squared_residual = args.variables[axis_count + RESIDUAL_OFFSET]
    args.derivatives[axis_count + RESIDUAL_OFFSET] = (
        2 * growth * squared_residual + unit.mean_square_update + drift_term
    )
