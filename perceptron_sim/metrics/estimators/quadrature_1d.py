"""The squared error of a single unit, if the teacher or the student has a closed-form activation.

The other activation is called the general one. Let t be its standardised field, and f its value.
Given t, the closed-form unit has a mean G and a variance V, and ε_g = ½⟨(f − G)²⟩ + ½⟨V⟩. Only the
first term needs quadrature, and only over t.
"""

import math
from typing import ClassVar, NamedTuple

import numpy as np
from numpy import float64

from ...arrays import Array
from ...jit.kernel import load_kernel
from ...jit.primitives import for_each_lane
from ...jit.records import Array1, Array2, KernelProgram, RecordArray
from ...jit.special import normal_cdf, normal_pdf
from ...kernels.lanes import KernelShape, LaneGroups, LaneRecord
from ...model.activation import GatedPower
from ...model.mixture import Cluster
from ...model.model import Model
from ...model.order_parameters import OrderParameters
from ...model.step import ComposedFunction, StepGraph
from ...quadrature.clenshaw_curtis import (
    ABSCISSAS,
    NODE_COUNT,
    SUM,
    QuadratureWorkspace,
    add_breakpoint,
    create_panels,
    make_integrator,
)
from ...quadrature.integration_method import compute_extra_range
from ...quadrature.normal import average_gated_product
from ..estimator import Estimate, PerModelEstimator, StudentGroup
from .quadrature_2d import KERNEL_TITLE, StudentRangeArguments, run_on_students

# The range of t extends this far beyond 0, and beyond any distant point at which a field is 0.
_RANGE_SIGMAS = 7.0
# It never extends beyond this, where `normal_pdf` saturates.
_MAX_RANGE_SIGMAS = 24.0
# The relative tolerance of the quadrature's error estimate, which far exceeds the true error.
_TOLERANCE = 1e-4
# The formula for ⟨V⟩ cancels if the closed-form field's width given t is below this fraction of its
# slope. It is then evaluated at this width, and scaled down.
_MIN_RELATIVE_WIDTH = 2e-4
# (f − G)² is not refined below this fraction of f², where it is rounding error.
_RELATIVE_ROUNDING_FLOOR = 1e-14
# Replaces a width of 0. Its square does not underflow.
_MIN_WIDTH = 1e-150


class Quadrature1DEstimator(PerModelEstimator):
    """Integrates over the general unit's field, and averages over the other field analytically."""

    method = "one-dimensional quadrature"
    priority = 20
    tolerance = 1e-3
    # The theory has few points, so the more general estimators are fast enough for it.
    supports_theory = False

    def supports_model(self, model: Model) -> bool:
        return (
            model.student.name == "real"
            and model.has_single_unit
            and model.has_unmodified_units
            # The tails of a polynomial of high degree extend beyond the range of t.
            and not compute_extra_range(model)
            and _get_closed_form(model) is not None
        )

    def estimate_errors(self, group: StudentGroup) -> Estimate:
        model, step = group.model, group.model.evaluation_step
        form = _get_closed_form(model)
        assert form
        kernel = load_kernel(KERNEL_TITLE, _build_program, step, form, _uses_student_form(model))
        records = LaneGroups(_IntegrationRecord, step, _get_kernel_shape(step), [model])
        records.enter_stage(0)  # Unmodified units are the same in every stage.
        eps_g = np.zeros(len(group.keys))
        args = _Quadrature1DArguments(records=records, errors=np.empty(len(eps_g)))
        for cluster in group.list_clusters():
            args.field_parameters = _tabulate_field_parameters(model, form, group.students, cluster)
            run_on_students(kernel, args, len(eps_g))
            eps_g += cluster.weight * args.errors
        return Estimate(eps_g, eps_g)


ESTIMATOR = Quadrature1DEstimator()


class _ActivationPair(NamedTuple):
    """The general activation, and the closed form offset + scale · y^power · Φ(y/softness)."""

    evaluate_general: ComposedFunction
    power: int
    is_gated: bool  # whether the factor Φ is present
    softness: float
    scale: float
    offset: float


class _FieldParameters(NamedTuple):
    """The two fields as functions of t.

    The general unit's field is general_mean + general_slope · t. The closed-form unit's field is
    normal given t, with the mean `mean` + slope · t and the standard deviation `width`.
    """

    general_mean: float
    general_slope: float
    mean: float
    slope: float
    width: float
    half_variance: float  # ½⟨V⟩


class _IntegrationRecord(LaneRecord):
    activations: ClassVar[_ActivationPair]
    workspace: QuadratureWorkspace


class _Quadrature1DArguments(StudentRangeArguments):
    records: RecordArray[_IntegrationRecord]
    field_parameters: Array2[float64]  # [student, entry of _FieldParameters]
    errors: Array1[float64]  # the output, [student]


def _uses_student_form(model: Model) -> bool:
    """Return whether the student, rather than the teacher, is the closed-form unit."""
    return bool(model.activation.closed_form and not model.has_labelled_inputs)


def _get_closed_form(model: Model) -> GatedPower | None:
    """Return the student's closed form, or else the teacher's. A label counts as linear."""
    if _uses_student_form(model):
        return model.activation.closed_form
    return model.teacher.closed_form if model.teacher.g else GatedPower(power=1)


def _tabulate_field_parameters(
    model: Model, form: GatedPower, students: OrderParameters, cluster: Cluster
) -> Array:
    """Return the `_FieldParameters` in `cluster`, as one row for each student."""
    components, spread = students.axis_components[:, 0], cluster.spread
    overlap, residual_norm = components[:, 0], students.residual_factor[:, 0, 0]
    orthogonal_norm = np.sqrt(np.square(components[:, 1:]).sum(axis=1) + np.square(residual_norm))
    student_mean = (components * cluster.centre).sum(axis=1) + students.bias[:, 0]
    teacher_mean = cluster.label if model.has_labelled_inputs else cluster.centre[0]
    if _uses_student_form(model):
        columns = [teacher_mean, spread, student_mean, spread * overlap, spread * orthogonal_norm]
    else:
        norm = np.hypot(overlap, orthogonal_norm) + _MIN_WIDTH
        teacher_std = 0.0 if model.has_labelled_inputs else spread
        slope, width = teacher_std * overlap / norm, teacher_std * orthogonal_norm / norm
        columns = [student_mean, spread * norm, teacher_mean, slope, width]
    general_mean, general_slope, mean, slope, width = np.broadcast_arrays(*columns)
    half_variance = _average_conditional_variance(form, mean, slope, width) / 2
    return np.column_stack([general_mean, general_slope, mean, slope, width, half_variance])


def _average_conditional_variance(
    form: GatedPower, mean: Array, slope: Array, width: Array
) -> Array:
    """Return ⟨V⟩, the mean over t of the variance of g = `form` given t.

    It is ⟨g(y)²⟩ − ⟨g(y) g(y′)⟩, where y and y′ are mean + slope · t plus independent normal noise
    of the standard deviation `width`.
    """
    safe_width = np.maximum(width, _MIN_RELATIVE_WIDTH * np.abs(slope) + math.sqrt(_MIN_WIDTH))
    variance = slope * slope + safe_width * safe_width
    mean_square, mean_product = (
        average_gated_product((form, form), (mean, mean), (variance, variance), covariance)
        for covariance in (variance, slope * slope)
    )
    return np.asarray(np.maximum(mean_square - mean_product, 0) * (width / safe_width) ** 2)


def _get_kernel_shape(step: StepGraph) -> KernelShape:
    """Return the shape of a record with one lane for each node, and a single integrand."""
    return KernelShape.from_step(step, NODE_COUNT)._replace(integrand_count=1)


def _build_program(step: StepGraph, form: GatedPower, uses_student_form: bool) -> KernelProgram:
    """Return the program for one unit with the closed form `form`, and the other from `step`."""
    if uses_student_form:
        evaluate_general = step.compose_function(["target"], ["noisy_teacher_field"])
    else:
        evaluate_general = step.compose_function(["output"], ["field"])
    is_gated = form.softness is not None
    activations = _ActivationPair(
        evaluate_general, form.power, is_gated, form.softness or 0.0, form.scale, form.offset
    )
    constants = {"shape": _get_kernel_shape(step), "activations": activations}
    return KernelProgram(_compute_student_errors, _Quadrature1DArguments, constants)


def _compute_student_errors(args: _Quadrature1DArguments) -> None:
    """Fill `args.errors` with each student's ε_g, by adaptive quadrature over t."""
    state = args.records[0]
    workspace = state.workspace
    for student in range(args.start, args.stop):
        row = args.field_parameters[student]
        fields = _FieldParameters(row[0], row[1], row[2], row[3], row[4], row[5])
        workspace.breakpoint_count = workspace.has_failed = 0
        low = high = 0.0
        # An activation may have a kink where its field is 0, and all errors may lie near there.
        for mean, slope in (
            (fields.general_mean, fields.general_slope),
            (fields.mean, fields.slope),
        ):
            root = -mean / slope if slope else 0.0
            add_breakpoint(workspace, root, math.inf)
            if abs(root) > _RANGE_SIGMAS / 2:
                low, high = min(low, root), max(high, root)
        low = max(low - _RANGE_SIGMAS, -_MAX_RANGE_SIGMAS)
        high = min(high + _RANGE_SIGMAS, _MAX_RANGE_SIGMAS)
        panel_count = create_panels(workspace, low, high, _RANGE_SIGMAS)
        _integrate_panels(workspace, (state, fields), panel_count, _TOLERANCE)
        args.errors[student] = fields.half_variance + workspace.totals[SUM, 0]


def _evaluate_panel(
    workspace: QuadratureWorkspace,
    context: tuple[_IntegrationRecord, _FieldParameters],
    low: float,
    high: float,
) -> None:
    """Fill the integrand at all nodes of the panel [low, high] of t."""
    state, fields = context
    for_each_lane(_evaluate_node, NODE_COUNT, (workspace, state, fields, low, high))


def _evaluate_node(
    i: int,
    workspace: QuadratureWorkspace,
    state: _IntegrationRecord,
    fields: _FieldParameters,
    low: float,
    high: float,
) -> None:
    """Set the integrand at node `i` of the panel to ½(f − G)² times the normal density of t."""
    t = low + (high - low) * ABSCISSAS[i]
    general_field = fields.general_mean + fields.general_slope * t
    f = state.activations.evaluate_general(state, 0, i, general_field)[0]
    difference = f - _compute_conditional_mean(state, fields.mean + fields.slope * t, fields.width)
    workspace.values[0, i] = normal_pdf(t) * difference * difference / 2
    min_magnitude = fields.half_variance + _RELATIVE_ROUNDING_FLOOR * f * f
    workspace.magnitudes[0, i] = workspace.values[0, i] + normal_pdf(t) * min_magnitude


def _compute_conditional_mean(state: _IntegrationRecord, mean: float, width: float) -> float:
    """Return G, the mean of the closed-form activation on a field ~ N(`mean`, `width`²).

    By Stein's lemma, a gated power's mean is moment · Φ(score) + coefficient · φ(score).
    """
    power, softness = state.activations.power, state.activations.softness
    moment = 1.0 if power == 0 else mean if power == 1 else mean * mean + width * width
    if state.activations.is_gated:
        inverse_std = 1 / math.sqrt(softness * softness + width * width + _MIN_WIDTH * _MIN_WIDTH)
        # The covariance of the field with the gate's standardised argument.
        covariance = width * width * inverse_std
        if power == 0:
            coefficient = 0.0
        elif power == 1:
            coefficient = covariance
        else:
            coefficient = covariance * (mean * (2 - covariance * inverse_std))
        score = mean * inverse_std
        moment = moment * normal_cdf(score) + coefficient * normal_pdf(score)
    return state.activations.offset + state.activations.scale * moment


_integrate_panels = make_integrator(_evaluate_panel)
