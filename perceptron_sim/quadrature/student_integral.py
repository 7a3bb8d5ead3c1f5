"""The outer integral of a single unit's averages: over the student's field x, in one cluster.

The average over the teacher's field given x takes one of three forms:

- For a sign student whose teacher is linear or has no target noise, each label's probability is a
  sum of Φ.
- For a linear target and an update that is affine in it, two values of the teacher's field suffice.
- All other models use the inner integral of teacher_integral.py.

Throughout, `i` is the index of a node in the panel [low, high].
"""

import math

from ..jit.primitives import for_each_lane
from ..jit.special import normal_cdf, normal_pdf
from ..model.students.sign import apply_flip_noise
from .clenshaw_curtis import (
    ABSCISSAS,
    NODE_COUNT,
    SUM,
    QuadratureWorkspace,
    add_breakpoint,
    create_panels,
    exceeds_tolerance,
    make_integrator,
)
from .integrands import (
    FieldDistribution,
    accumulate_label_update,
    accumulate_update,
    clear_integrands,
    copy_inner_totals,
    get_update_inputs,
    make_node,
)
from .integration_method import MEAN_ROW, TEACHER_MOMENT_ROW, UPDATE_OUTPUT, UnitRecord
from .teacher_integral import NEGATIVE_ROW, POSITIVE_ROW, SLOPE_ROW, integrate_teacher_field

# The half-width of the integration range and the largest panel width, in standard deviations.
STUDENT_RANGE_SIGMAS = 9.0
_MAX_PANEL_SIGMAS = 2.0
# The same without `uses_cdf_sum`, where the tolerance is looser and nodes are more expensive.
_NESTED_RANGE_SIGMAS = STUDENT_RANGE_SIGMAS - 1
_NESTED_MAX_PANEL_SIGMAS = 4.0
# A breakpoint beyond this distance comes from a slope of nearly 0, and lies outside all panels.
_MAX_BREAKPOINT_DISTANCE = 1e6
# The magnitude of the teacher's moment is at least this fraction of the magnitude of the mean. Sums
# of Φ are accurate to full precision, whereas an inner integral is not.
_EXACT_FLOOR_FRACTION = 1e-30
_INTEGRATED_FLOOR_FRACTION = 1e-3

# A user-defined rule is scanned on panels of this width, whose nodes are less than 0.01 apart.
_SCAN_PANEL_WIDTH = 0.18
# The half-width of the scan in standard deviations, and an absolute limit that bounds its cost.
_SCAN_RANGE_SIGMAS = 7.0
_MAX_SCAN_RANGE = 70.0
# A scanned panel contains a feature if its relative quadrature error exceeds this.
_SCAN_TOLERANCE = 1e-6
# The scan sums the rule's outputs with weights near irrational numbers, so that no features cancel.
_NEGATIVE_LABEL_WEIGHT = 0.618
_OUTPUT_WEIGHT_INCREMENT = 0.414


def integrate_student_field(state: UnitRecord, distribution: FieldDistribution) -> None:
    """Integrate over the student's field, and fill `state.student_workspace.totals`."""
    workspace = state.student_workspace
    workspace.breakpoint_count = 0
    # Rules are typically discontinuous at a field of 0. For a sign student, the label's probability
    # also changes within a thin layer around each of the teacher's discontinuities.
    layer_width = 2 * distribution.teacher_width if state.method.is_sign_student else math.inf
    add_breakpoint(workspace, -distribution.origin, layer_width)
    min_separation = 2 * layer_width if state.method.is_sign_student else 0.0
    # A real student's record lists no discontinuities, so its one entry is a teacher field of 0.
    for k in range(state.discontinuity_count if state.method.is_sign_student else 1):
        teacher_field = state.discontinuities[k, 0]
        x = (teacher_field - distribution.teacher_intercept) / distribution.teacher_slope
        if abs(x + distribution.origin) > min_separation and abs(x) < _MAX_BREAKPOINT_DISTANCE:
            add_breakpoint(workspace, x, layer_width)
    if state.method.scans_rule:
        _add_feature_breakpoints(state, distribution)
    if state.method.uses_cdf_sum:
        half_range = STUDENT_RANGE_SIGMAS * distribution.spread
        max_width = _MAX_PANEL_SIGMAS * distribution.spread
    else:
        half_range = (_NESTED_RANGE_SIGMAS + state.method.extra_range) * distribution.spread
        max_width = _NESTED_MAX_PANEL_SIGMAS * distribution.spread
    low, high = distribution.mean - half_range, distribution.mean + half_range
    panel_count = create_panels(workspace, low, high, max_width)
    _integrate_student_panels(workspace, (state, distribution), panel_count, state.method.tolerance)


def _evaluate_student_panel(
    workspace: QuadratureWorkspace,
    context: tuple[UnitRecord, FieldDistribution],
    low: float,
    high: float,
) -> None:
    """Fill the integrands on the panel [low, high] of x, each averaged over the teacher's field."""
    state, distribution = context
    if state.method.uses_cdf_sum:
        base_probability = (
            (1 + distribution.label) / 2 if state.shape.is_labelled else state.base_probability
        )
        for_each_lane(_initialize_probabilities, NODE_COUNT, (state, base_probability))
        for k in range(state.discontinuity_count):
            position, jump = state.discontinuities[k, 0], state.discontinuities[k, 1]
            for_each_lane(
                _add_discontinuity, NODE_COUNT, (state, distribution, position, jump, low, high)
            )
    elif state.method.is_affine and state.method.has_linear_target:
        for_each_lane(
            _evaluate_affine_node, NODE_COUNT, (workspace, state, distribution, low, high)
        )
    else:
        for i in range(NODE_COUNT):
            x = low + (high - low) * ABSCISSAS[i]
            integrate_teacher_field(state, distribution, x)
            standard_score = (x - distribution.mean) / distribution.spread
            density = normal_pdf(standard_score) / distribution.spread
            copy_inner_totals(workspace, i, state.teacher_workspace, density)
            if state.method.is_sign_student:
                sums = state.teacher_workspace.totals[SUM]
                state.positive_probability[i] = sums[POSITIVE_ROW]
                state.negative_probability[i] = sums[NEGATIVE_ROW]
                state.probability_slope[i] = sums[SLOPE_ROW]
    if state.method.is_sign_student:
        for_each_lane(_evaluate_sign_node, NODE_COUNT, (workspace, state, distribution, low, high))


def _initialize_probabilities(i: int, state: UnitRecord, base_probability: float) -> None:
    """Set the target's probabilities at node `i` to their values before any discontinuity."""
    state.positive_probability[i] = base_probability
    state.negative_probability[i] = 1 - base_probability
    state.probability_slope[i] = 0.0


def _add_discontinuity(
    i: int,
    state: UnitRecord,
    distribution: FieldDistribution,
    position: float,
    jump: float,
    low: float,
    high: float,
) -> None:
    """Add one discontinuity of the teacher's sign to the target's probabilities at node `i`.

    The probability of a positive target changes by `jump` at the teacher field `position`. The
    average over the teacher's field smooths that step to jump · Φ(score).
    """
    x = low + (high - low) * ABSCISSAS[i]
    distance = distribution.teacher_intercept - position + distribution.teacher_slope * x
    score = distance / distribution.teacher_width
    tail = jump * normal_cdf(-abs(score))
    # The jump is added before the tail, so that a small tail keeps its precision.
    positive, negative = state.positive_probability[i], state.negative_probability[i]
    state.positive_probability[i] = positive + jump - tail if score > 0 else positive + tail
    state.negative_probability[i] = negative - jump + tail if score > 0 else negative - tail
    state.probability_slope[i] += jump * normal_pdf(score) / distribution.teacher_width


def _evaluate_sign_node(
    i: int,
    workspace: QuadratureWorkspace,
    state: UnitRecord,
    distribution: FieldDistribution,
    low: float,
    high: float,
) -> None:
    """Set a sign student's integrands at node `i`, following [95] eq. 4 and [96] eq. 3.

    They are the updates for the labels +1 and −1, weighted by those labels' probabilities.
    """
    node = make_node(distribution, low + (high - low) * ABSCISSAS[i], 0.0)
    lam = 0.0 if state.method.integrates_loss else state.lam[0]
    density = normal_pdf(node.student_factor) / distribution.spread
    label_slope = (1 - 2 * lam) * state.probability_slope[i]
    positive_outputs = state.step.compute_update(
        state, 0, i, *get_update_inputs(state, 1.0, node.field)
    )
    negative_outputs = state.step.compute_update(
        state, 0, i, *get_update_inputs(state, -1.0, node.field)
    )
    clear_integrands(workspace, i)
    positive_weight = density * apply_flip_noise(state.positive_probability[i], lam)
    accumulate_update(workspace, i, positive_outputs, node, positive_weight, 0.0)
    negative_weight = density * apply_flip_noise(state.negative_probability[i], lam)
    accumulate_update(workspace, i, negative_outputs, node, negative_weight, 0.0)

    # By Stein's lemma, the teacher's moment is the mean update's derivative by the teacher's field.
    positive_update = positive_outputs[UPDATE_OUTPUT]
    negative_update = negative_outputs[UPDATE_OUTPUT]
    update_difference = positive_update - negative_update
    workspace.values[TEACHER_MOMENT_ROW, i] = density * label_slope * update_difference
    if state.method.uses_cdf_sum:
        floor_fraction = _EXACT_FLOOR_FRACTION
    else:
        floor_fraction = _INTEGRATED_FLOOR_FRACTION / distribution.teacher_width
    min_magnitude = floor_fraction * workspace.magnitudes[MEAN_ROW, i]
    magnitude = density * abs(label_slope) * (abs(positive_update) + abs(negative_update))
    workspace.magnitudes[TEACHER_MOMENT_ROW, i] = magnitude + min_magnitude


def _evaluate_affine_node(
    i: int,
    workspace: QuadratureWorkspace,
    state: UnitRecord,
    distribution: FieldDistribution,
    low: float,
    high: float,
) -> None:
    """Set the integrands at node `i`, for a linear target and an update that is affine in it.

    The average over the teacher's field at ±1 standard deviation is then exact.
    """
    x = low + (high - low) * ABSCISSAS[i]
    mean_label = distribution.teacher_intercept + distribution.teacher_slope * x
    clear_integrands(workspace, i)
    for z in (-1.0, 1.0):
        node = make_node(distribution, x, z)
        label = mean_label + distribution.teacher_width * z
        weight = normal_pdf(node.student_factor) / (2 * distribution.spread)
        accumulate_label_update(workspace, i, state, node, label, weight)


def _add_feature_breakpoints(state: UnitRecord, distribution: FieldDistribution) -> None:
    """Add breakpoints around the narrow features of a user-defined rule.

    Wide panels could miss such a feature, so the rule is scanned on narrow panels first.
    """
    workspace = state.student_workspace
    centre = distribution.origin + distribution.mean
    half_range = min(_SCAN_RANGE_SIGMAS * distribution.spread, _MAX_SCAN_RANGE)
    first_panel = math.floor((centre - half_range) / _SCAN_PANEL_WIDTH)
    previous_has_feature = False
    for panel in range(first_panel, math.ceil((centre + half_range) / _SCAN_PANEL_WIDTH)):
        low = panel * _SCAN_PANEL_WIDTH
        for_each_lane(_evaluate_scan_node, NODE_COUNT, (workspace, state, low))
        has_feature = exceeds_tolerance(workspace, _SCAN_TOLERANCE)
        if has_feature or previous_has_feature:
            add_breakpoint(workspace, low - distribution.origin, math.inf)
        previous_has_feature = has_feature


def _evaluate_scan_node(
    i: int, workspace: QuadratureWorkspace, state: UnitRecord, low: float
) -> None:
    """Set the first integrand at node `i` to a weighted sum of the rule's outputs for labels ±1."""
    field = low + _SCAN_PANEL_WIDTH * ABSCISSAS[i]
    positive_outputs = state.step.compute_update(state, 0, i, *get_update_inputs(state, 1.0, field))
    negative_outputs = state.step.compute_update(
        state, 0, i, *get_update_inputs(state, -1.0, field)
    )
    workspace.values[0, i] = workspace.magnitudes[0, i] = 0.0
    for j in range(len(positive_outputs)):
        label_sum = positive_outputs[j] + _NEGATIVE_LABEL_WEIGHT * negative_outputs[j]
        workspace.values[0, i] += label_sum * (1 + _OUTPUT_WEIGHT_INCREMENT * j)
        workspace.magnitudes[0, i] += abs(positive_outputs[j]) + abs(negative_outputs[j])


_integrate_student_panels = make_integrator(_evaluate_student_panel)
