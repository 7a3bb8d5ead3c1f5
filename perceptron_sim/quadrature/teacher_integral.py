"""The inner integrals of a single unit's averages: over the teacher's field, and over target noise.

The student's field x is fixed, and z is the teacher's field in standard deviations from its mean
given x. Throughout, `i` is the index of a node in the panel [low, high].
"""

import math

import numpy as np

from ..jit.primitives import dot, for_each_lane
from ..jit.special import normal_cdf, normal_pdf
from .clenshaw_curtis import (
    ABSCISSAS,
    MAGNITUDE,
    NODE_COUNT,
    SUM,
    QuadratureWorkspace,
    add_breakpoint,
    create_panels,
    make_integrator,
)
from .integrands import (
    FieldDistribution,
    QuadratureNode,
    accumulate_label_update,
    clear_integrands,
    copy_inner_totals,
    make_node,
)
from .integration_method import UnitRecord

# For a sign student, the rows of the inner integrands that give `positive_probability`,
# `negative_probability` and `probability_slope` of the `UnitRecord`.
POSITIVE_ROW, NEGATIVE_ROW, SLOPE_ROW = range(3)
# The slope is a small difference of large terms, so its magnitude is this fraction of theirs.
_SLOPE_MAGNITUDE_FRACTION = 1e-3

# The half-widths of the integration ranges, in standard deviations.
_TEACHER_RANGE_SIGMAS = 8.0
_NOISE_RANGE_SIGMAS = 6.0
_NOISE_TOLERANCE = 1e-6
# At this argument, Φ is exactly 0 or 1 in float64.
_CDF_SATURATION_SIGMAS = 40.0

# Gauss-Hermite quadrature resolves a smooth teacher up to this standard deviation of its field.
_MAX_GAUSS_HERMITE_WIDTH = 1
_GAUSS_HERMITE_NODES, _GAUSS_HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(NODE_COUNT)
_GAUSS_HERMITE_WEIGHTS /= math.sqrt(2 * math.pi)
_ONES = np.ones(NODE_COUNT)


def integrate_teacher_field(state: UnitRecord, distribution: FieldDistribution, x: float) -> None:
    """Integrate over the teacher's field given `x`, and fill `state.teacher_workspace.totals`."""
    workspace, context = state.teacher_workspace, (state, distribution, x)
    mean = distribution.teacher_intercept + distribution.teacher_slope * x
    if state.method.is_smooth and distribution.teacher_width <= _MAX_GAUSS_HERMITE_WIDTH:
        _evaluate_teacher_panel(workspace, context, 0.0, 0.0)
        for row in range(len(workspace.values)):
            workspace.totals[SUM, row] = dot(workspace.values[row], _ONES)
            workspace.totals[MAGNITUDE, row] = dot(workspace.magnitudes[row], _ONES)
        return
    workspace.breakpoint_count = 0
    add_breakpoint(workspace, -mean / distribution.teacher_width, math.inf)
    for k in range(state.discontinuity_count):
        z = (state.discontinuities[k, 0] - mean) / distribution.teacher_width
        add_breakpoint(workspace, z, math.inf)
    half_range = _TEACHER_RANGE_SIGMAS + state.method.extra_range
    panel_count = create_panels(workspace, -half_range, half_range, 2 * half_range / 3)
    _integrate_teacher_panels(workspace, context, panel_count, state.method.inner_tolerance)


def _evaluate_teacher_panel(
    workspace: QuadratureWorkspace,
    context: tuple[UnitRecord, FieldDistribution, float],
    low: float,
    high: float,
) -> None:
    """Fill the integrands on the panel [low, high] of z, each averaged over target noise.

    An empty panel, with `low` = `high`, selects the Gauss-Hermite nodes and weights instead.
    """
    state, distribution, x = context
    for_each_lane(
        _evaluate_teacher_node, NODE_COUNT, (workspace, state, distribution, x, low, high)
    )
    if state.method.integrates_noise:
        for i in range(NODE_COUNT):
            z, noise_workspace = state.inner_normal[i], state.noise_workspace
            panel_count = create_panels(
                noise_workspace, -_NOISE_RANGE_SIGMAS, _NOISE_RANGE_SIGMAS, _NOISE_RANGE_SIGMAS
            )
            noise_context = state, make_node(distribution, x, z), state.inner_target[i]
            _integrate_noise_panels(noise_workspace, noise_context, panel_count, _NOISE_TOLERANCE)
            copy_inner_totals(workspace, i, noise_workspace, normal_pdf(z))


def _evaluate_teacher_node(
    i: int,
    workspace: QuadratureWorkspace,
    state: UnitRecord,
    distribution: FieldDistribution,
    x: float,
    low: float,
    high: float,
) -> None:
    """Set the integrands at node `i` of z, or store its target if the noise needs an integral."""
    is_gauss_hermite = state.method.is_smooth and low == high
    z = _GAUSS_HERMITE_NODES[i] if is_gauss_hermite else low + (high - low) * ABSCISSAS[i]
    weight = _GAUSS_HERMITE_WEIGHTS[i] if is_gauss_hermite else normal_pdf(z)
    mean = distribution.teacher_intercept + distribution.teacher_slope * x
    teacher_field = mean + distribution.teacher_width * z
    target = state.step.compute_target(state, 0, i, teacher_field, distribution.label)[0]
    node = make_node(distribution, x, z)
    clear_integrands(workspace, i)
    if state.method.is_sign_student:
        sigma = state.sigma[0] if state.method.has_target_noise else 0.0
        _set_label_probabilities(workspace, i, target, sigma, node, weight)
    elif state.method.integrates_noise:
        state.inner_target[i], state.inner_normal[i] = target, z
    elif state.method.adds_noise:  # The update is affine, so two values of the noise suffice.
        for sign in (-1.0, 1.0):
            label = target + sign * state.sigma[0]
            accumulate_label_update(workspace, i, state, node, label, weight / 2)
    else:
        accumulate_label_update(workspace, i, state, node, target, weight)


def _set_label_probabilities(
    workspace: QuadratureWorkspace,
    i: int,
    target: float,
    sigma: float,
    node: QuadratureNode,
    weight: float,
) -> None:
    """Set a sign student's inner integrands at node `i`, each multiplied by `weight`.

    They are the probabilities that `target` plus noise of standard deviation `sigma` is positive
    and negative, and the integrand of the former's slope.
    """
    if sigma > 0:
        score = target / sigma
    else:
        score = math.copysign(_CDF_SATURATION_SIGMAS, target) if target else 0.0
    for row, probability in ((POSITIVE_ROW, normal_cdf(score)), (NEGATIVE_ROW, normal_cdf(-score))):
        workspace.values[row, i] = workspace.magnitudes[row, i] = weight * probability
    factor = node.teacher_factor
    workspace.values[SLOPE_ROW, i] = workspace.values[POSITIVE_ROW, i] * factor
    workspace.magnitudes[SLOPE_ROW, i] = weight * abs(factor) * _SLOPE_MAGNITUDE_FRACTION


def _evaluate_noise_panel(
    workspace: QuadratureWorkspace,
    context: tuple[UnitRecord, QuadratureNode, float],
    low: float,
    high: float,
) -> None:
    """Fill the integrands on the panel [low, high] of the standardised target noise."""
    state, node, target = context
    for_each_lane(_evaluate_noise_node, NODE_COUNT, (workspace, state, node, target, low, high))


def _evaluate_noise_node(
    i: int,
    workspace: QuadratureWorkspace,
    state: UnitRecord,
    node: QuadratureNode,
    target: float,
    low: float,
    high: float,
) -> None:
    """Set the integrands at node `i` of the noise, where the label is `target` + σ · noise."""
    noise = low + (high - low) * ABSCISSAS[i]
    clear_integrands(workspace, i)
    label = target + state.sigma[0] * noise
    accumulate_label_update(workspace, i, state, node, label, normal_pdf(noise))


_integrate_teacher_panels = make_integrator(_evaluate_teacher_panel)
_integrate_noise_panels = make_integrator(_evaluate_noise_panel)
