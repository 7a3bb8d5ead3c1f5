"""The end of an input block in the bit pass, and the refresh that keeps float32 accurate.

bit_state.py represents J as offsets on the axes, plus scale · P, plus pending updates. That is
accurate only while P is nearly orthogonal to the axes and has a length near √N, and the updates
gradually violate both conditions. A *refresh* restores them in three steps:

1. add the pending updates to P, in float64 arithmetic;
2. move P's components along the axes into `axis_offsets`;
3. set `scale` to the norm of J's residual, and renormalise P to match.

A student is refreshed at fixed intervals, and whenever `set_sweep_coefficients` flags it.
"""

import math

from numpy import float32

from ...jit.primitives import dot, for_each_lane
from ..driver import has_flagged_student
from ..state import StudentGroup
from . import inputs
from .bit_state import (
    C_COEFFICIENT,
    E_COEFFICIENT,
    INPUTS_PER_SWEEP,
    MIN_RELATIVE_SCALE2,
    MIN_SCALE2,
    RESIDUAL,
    SCALE_TIE_TOLERANCE,
    TEACHER,
    BitPassArguments,
    BitPassState,
)
from .bit_sweep import get_input_address
from .inputs import Float32Array
from .vector_arithmetic import dot_product, set_combination

# The steps between regular refreshes, which bounds the accumulated float32 rounding error.
REFRESH_INTERVAL_STEPS = 4096
# The factor by which P may grow or shrink between refreshes. It costs four bits of precision.
_MAX_SCALE_RATIO = 16
# How far `teacher_scale` may differ from 1 before E is renormalised.
_MAX_TEACHER_SCALE_DEVIATION = 0.3
# A smaller update would not change a float32 of P's typical size, which is 1, and is dropped.
_MIN_SWEEP_COEFFICIENT = 2.0**-40
# If P's mean square has fallen below this, the recursion for the overlaps has lost digits.
_MIN_MEAN_SQUARE = 1e-3


def finish_block(
    args: BitPassArguments, state: BitPassState, group: StudentGroup, step_count: int
) -> None:
    """Prepare the block's updates for the next sweep, and refresh the students that need it.

    `step_count` is the number of steps taken so far, and determines the regular refreshes.
    """
    for_each_lane(set_sweep_coefficients, group.lane_count, (state, group.n))
    refreshes_all = step_count % REFRESH_INTERVAL_STEPS == 0
    if refreshes_all or has_flagged_student(state, group):
        for i in range(group.student_count):
            if refreshes_all or state.flagged[i]:
                student = group.first_index + i
                scale = _apply_pending_updates(args, state, i, student)
                renormalize_residual(state, i, group.n, scale, args.vectors[student], args.ones)


def compute_axis_norm2(state: BitPassState, i: int) -> float:
    """Return the part of lane `i`'s Q that lies along the axes: Σ_f axis_components[f]²."""
    norm2 = 0.0
    for f in range(state.shape.axis_count):
        norm2 += state.axis_components[0, f, i] * state.axis_components[0, f, i]
    return norm2


def _compute_target_scale2(state: BitPassState, i: int) -> float:
    """Return the square of the `scale` at which lane `i`'s residual vector P has length √N.

    That is `residual_norm2`, with lower bounds that keep the scale positive.
    """
    relative_bound = MIN_RELATIVE_SCALE2 * compute_axis_norm2(state, i)
    return max(state.residual_norm2[i], relative_bound, MIN_SCALE2)


def set_sweep_coefficients(i: int, state: BitPassState, n: int) -> None:
    """Convert lane `i`'s pending updates to the multiples of inputs that a sweep adds to P and E.

    Also set `flagged[i]` to 1 if the lane needs a refresh, because P or an update is too large for
    the current `scale`, P has become too small, or E has drifted too far from its normal length.
    """
    scale, max_coefficient = state.scale[i], 0.0
    factor = math.sqrt(n) / scale
    for j in range(state.shape.input_block_size):
        coefficient = state.pending_updates[j, i] * factor
        if state.features.has_drift:
            teacher_update = state.teacher_updates[j, i] * math.sqrt(n) / state.teacher_scale[i]
            state.sweep_coefficients[TEACHER, j, i] = teacher_update
            # J's offset multiplies E, so P must cancel E's change, as rounded to float32.
            offset = state.axis_offsets[0, i]
            coefficient -= state.sweep_coefficients[TEACHER, j, i] * offset / scale
        is_significant = abs(coefficient) > _MIN_SWEEP_COEFFICIENT
        state.sweep_coefficients[RESIDUAL, j, i] = coefficient if is_significant else 0.0
        max_coefficient = max(max_coefficient, abs(coefficient))

    stored_norm2 = state.residual_norm2[i]  # becomes |scale · P|²/N, with P's part on the axes
    for f in range(state.shape.axis_count):
        offset = state.axis_offsets[f, i]
        if state.features.has_drift:
            offset /= state.teacher_scale[i]
        stored_norm2 += (state.axis_components[0, f, i] - offset) ** 2
    has_grown = stored_norm2 > _MAX_SCALE_RATIO**2 * scale * scale
    has_large_update = max_coefficient > _MAX_SCALE_RATIO
    has_shrunk = _MAX_SCALE_RATIO**2 * _compute_target_scale2(state, i) < scale * scale
    has_drifted = (
        state.features.has_drift
        and not abs(state.teacher_scale[i] - 1) < _MAX_TEACHER_SCALE_DEVIATION
    )
    state.flagged[i] = 1.0 if has_grown | has_large_update | has_shrunk | has_drifted else 0.0


def _apply_pending_updates(
    args: BitPassArguments, state: BitPassState, i: int, student: int
) -> float:
    """Add lane `i`'s pending updates to its vector P now, instead of in the next sweep.

    Under drift, the teacher's pending updates are also added to E, which is then renormalised.

    Returns:
        The factor of the updated P in J, which `renormalize_residual` expects. It is larger than
        `state.scale` if an update would otherwise be too large for P.
    """
    residual, teacher = args.vectors[student, RESIDUAL], args.vectors[student, TEACHER]
    xi, root_n = args.scratch, math.sqrt(args.n)
    scale, offset = state.scale[i], state.axis_offsets[0, i]
    for j in range(INPUTS_PER_SWEEP):
        if state.features.has_drift:
            # J's offset multiplies E, so P must cancel E's change.
            teacher_update = state.teacher_updates[j, i]
            state.pending_updates[j, i] -= teacher_update * offset / state.teacher_scale[i]
        scale = max(scale, abs(state.pending_updates[j, i]) * root_n)
    for j in range(INPUTS_PER_SWEEP):
        # The pass for the first input also converts each vector to its new scale.
        inputs.unpack_bits(get_input_address(args, state, i, student, j), xi, args.n, float32(1))
        residual_factor = 1.0 if j else state.scale[i] / scale
        set_combination(residual, residual_factor, state.pending_updates[j, i] * root_n / scale, xi)
        if state.features.has_drift:
            teacher_factor = 1.0 if j else state.teacher_scale[i]
            set_combination(teacher, teacher_factor, state.teacher_updates[j, i] * root_n, xi)
        state.pending_updates[j, i] = state.teacher_updates[j, i] = 0.0
        state.sweep_coefficients[RESIDUAL, j, i] = state.sweep_coefficients[TEACHER, j, i] = 0.0
    if state.features.has_drift:
        teacher_norm = math.sqrt(dot(teacher, teacher) / args.n)
        set_combination(teacher, 1 / teacher_norm, 0.0, teacher)
        state.axis_offsets[0, i] = offset * teacher_norm / state.teacher_scale[i]
        state.teacher_scale[i] = 1.0
    return scale


def renormalize_residual(
    state: BitPassState, i: int, n: int, scale: float, vectors: Float32Array, ones: Float32Array
) -> None:
    """Make lane `i`'s vector P orthogonal to the axes, renormalise it, and set `state.scale`.

    The overlaps are known twice: from their float64 recursion, and from P. The recursion is usually
    kept, since it includes updates that are too small for P. But when the norm has changed by a
    large factor, so has the recursion's relative error, and the overlaps are then taken from P.

    Args:
        scale: The current factor of P in J. There must be no pending updates.
        vectors: The student's vectors P and E.
        ones: The cluster axis C.
    """
    residual = vectors[RESIDUAL]
    _move_into_offsets(state, i, n, scale, residual, vectors[TEACHER], E_COEFFICIENT)
    if state.shape.cluster_count:
        _move_into_offsets(state, i, n, scale, residual, ones, C_COEFFICIENT)
    mean_square = dot_product(state, residual, residual) / n
    if (state.flagged[i] or mean_square < _MIN_MEAN_SQUARE) and state.residual_norm2[i] != 0:
        is_above_rounding = mean_square > SCALE_TIE_TOLERANCE**2
        state.residual_norm2[i] = scale * scale * mean_square if is_above_rounding else 0.0
        for f in range(state.shape.axis_count):
            state.axis_components[0, f, i] = state.axis_offsets[f, i]
    for f in range(state.shape.axis_count):
        state.axis_offsets[f, i] = state.axis_components[0, f, i]
    state.scale[i] = math.sqrt(_compute_target_scale2(state, i))
    if mean_square > 0:
        factor = math.sqrt(state.residual_norm2[i] / mean_square) / state.scale[i]
        set_combination(residual, factor, 0.0, residual)


def _move_into_offsets(
    state: BitPassState,
    i: int,
    n: int,
    scale: float,
    residual: Float32Array,
    basis_vector: Float32Array,
    column: int,
) -> None:
    """Subtract from `residual` its projection on `basis_vector`, and add that to `axis_offsets`.

    J is unchanged, given that `residual` has the factor `scale` in it. `basis_vector` is E or C,
    and `column` is the matching column of `axis_coefficients`.
    """
    projection = dot_product(state, residual, basis_vector) / n
    set_combination(residual, 1.0, -projection, basis_vector)
    for f in range(state.shape.axis_count):
        state.axis_offsets[f, i] += scale * projection * state.axis_coefficients[f, column, i]
