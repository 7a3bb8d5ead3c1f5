"""The integrands of a single unit's averages: its update δ, multiplied by each of four factors.

Throughout, `i` is the index of a quadrature node, which is also its lane in the `UnitRecord`.
"""

from typing import NamedTuple

from ..jit.composition import FloatSequence
from .clenshaw_curtis import MAGNITUDE, SUM, QuadratureWorkspace
from .integration_method import (
    FIRST_CHANGE_OUTPUT,
    FIRST_CHANGE_ROW,
    MEAN_ROW,
    SQUARE_ROW,
    STUDENT_MOMENT_ROW,
    TEACHER_MOMENT_ROW,
    UPDATE_OUTPUT,
    UnitRecord,
)

# An update below this fraction of the label may be rounding error, so it is not refined.
_RELATIVE_ROUNDING_FLOOR = 1e-5


class FieldDistribution(NamedTuple):
    """The joint distribution of the student's and the teacher's fields in one cluster.

    The student's field divided by √Q is origin + x, where x is normal with `mean` and the standard
    deviation `spread`. Given x, the teacher's field is normal with the mean teacher_intercept +
    teacher_slope · x and the standard deviation `teacher_width`.
    """

    origin: float
    mean: float
    spread: float
    teacher_intercept: float
    teacher_slope: float
    teacher_width: float
    label: float  # the cluster's label


class QuadratureNode(NamedTuple):
    """A point of the integration domain, with the factors that multiply the update there."""

    field: float  # the student's field divided by √Q
    student_factor: float  # (x − mean) / spread
    teacher_factor: float  # the teacher's field minus its mean given x, divided by its variance


def make_node(distribution: FieldDistribution, x: float, z: float) -> QuadratureNode:
    """Return the node at `x`, with the teacher's field `z` standard deviations above its mean."""
    return QuadratureNode(
        distribution.origin + x,
        (x - distribution.mean) / distribution.spread,
        z / distribution.teacher_width,
    )


def get_update_inputs(state: UnitRecord, label: float, field: float) -> tuple[float, ...]:
    """Return the inputs of `UnitFunctions.compute_update` for `label` and a normalised `field`."""
    norm = state.norm
    inverse_norm = 1 / norm if norm > 0 else 0.0
    overlap = state.axis_components[0] * norm
    orthogonal_norm2 = state.orthogonal_fraction * norm * norm
    order_parameters = norm * norm, inverse_norm, overlap, orthogonal_norm2, state.norm_gap
    output_tie_bit = 1.0 if label > 0 else 0.0
    return label, field * norm, *order_parameters, state.alpha, output_tie_bit


def clear_integrands(workspace: QuadratureWorkspace, i: int) -> None:
    """Set all integrands at node `i` to 0."""
    for row in range(len(workspace.values)):
        workspace.values[row, i] = workspace.magnitudes[row, i] = 0.0


def accumulate_update(
    workspace: QuadratureWorkspace,
    i: int,
    outputs: FloatSequence,
    node: QuadratureNode,
    weight: float,
    rounding_floor: float,
) -> None:
    """Add the `outputs` of `compute_update`, times `weight`, to the integrands at node `i`.

    `rounding_floor` is added to the magnitude of each output, so that the quadrature does not try
    to resolve rounding error.
    """
    update = outputs[UPDATE_OUTPUT]
    weighted_update = weight * update
    magnitude = abs(weight) * (abs(update) + rounding_floor)
    for row, factor in (
        (MEAN_ROW, 1.0),
        (STUDENT_MOMENT_ROW, node.student_factor),
        (TEACHER_MOMENT_ROW, node.teacher_factor),
    ):
        workspace.values[row, i] += weighted_update * factor
        workspace.magnitudes[row, i] += magnitude * abs(factor)
    workspace.values[SQUARE_ROW, i] += weighted_update * update
    workspace.magnitudes[SQUARE_ROW, i] += magnitude * (abs(update) + rounding_floor)
    for j in range(len(outputs) - FIRST_CHANGE_OUTPUT):
        change = outputs[FIRST_CHANGE_OUTPUT + j]
        workspace.values[FIRST_CHANGE_ROW + j, i] += weight * change
        workspace.magnitudes[FIRST_CHANGE_ROW + j, i] += weight * (abs(change) + rounding_floor)


def accumulate_label_update(
    workspace: QuadratureWorkspace,
    i: int,
    state: UnitRecord,
    node: QuadratureNode,
    label: float,
    weight: float,
) -> None:
    """Add the update for a real-valued `label`, times `weight`, to the integrands at node `i`."""
    rounding_floor = _RELATIVE_ROUNDING_FLOOR * abs(label)
    if state.method.integrates_loss:  # The loss is a square, so its floor is squared too.
        rounding_floor *= abs(label) * _RELATIVE_ROUNDING_FLOOR
    outputs = state.step.compute_update(state, 0, i, *get_update_inputs(state, label, node.field))
    accumulate_update(workspace, i, outputs, node, weight, rounding_floor)


def copy_inner_totals(
    workspace: QuadratureWorkspace, i: int, inner: QuadratureWorkspace, weight: float
) -> None:
    """Set the integrands at node `i` to `weight` times the totals of the `inner` integral."""
    workspace.has_failed |= inner.has_failed
    for row in range(len(workspace.values)):
        workspace.values[row, i] = weight * inner.totals[SUM, row]
        workspace.magnitudes[row, i] = weight * inner.totals[MAGNITUDE, row]
