"""The outer loop of every engine's kernel: train each group, check its norms, and record it."""

import math

from numpy import float64

from ..arrays import Array, round_up_to_multiple
from ..jit.primitives import for_each_lane, power_of_two
from ..jit.records import Array2, RecordArray
from .state import CHECK_INTERVAL_STEPS, EngineArguments, StudentGroup, StudentState

# Between these limits Q is still a normal float64, so a scale-free student can be rescaled.
_MIN_RESCALABLE_Q = 1e-290
_MAX_RESCALABLE_Q = 1e290
# The largest squared norm of the passive vectors: far above J's rescaled Q, and far from overflow.
_MAX_PASSIVE_Q = 1e160


class DriverArguments(EngineArguments):
    """The kernel arguments of any engine, with the records typed by their common base class."""

    groups: RecordArray[StudentState]


def run_all_groups(args: DriverArguments) -> None:
    """Advance all students from example `args.start` to `args.stop`. CPU kernels enter here."""
    for group_index in range(len(args.groups)):
        state = args.groups[group_index]
        first_index = group_index * args.group_size
        student_count = min(args.group_size, args.student_count - first_index)
        lane_count = round_up_to_multiple(student_count, state.shape.lane_multiple)
        run_group(args, state, StudentGroup(first_index, student_count, lane_count, args.n))


def run_group(args: EngineArguments, state: StudentState, group: StudentGroup) -> None:
    """Advance one group from example `args.start` to `args.stop`.

    Its order parameters are recorded at each of `args.record_steps` in that range, ends included.
    """
    example_index = args.start
    record_index = args.next_record_index
    while record_index < len(args.record_steps) and (
        example_index < args.stop or example_index == args.record_steps[record_index]
    ):
        segment_stop = min(args.stop, args.record_steps[record_index])
        if segment_stop > example_index and _has_live_student(state, group):
            state.routines.advance_group(args, state, group, example_index, segment_stop)
        example_index = segment_stop
        if example_index == args.record_steps[record_index]:
            state.routines.measure_overlaps(args, state, group)
            _record_order_parameters(args, state, group, record_index)
            record_index += 1


def train_with_checks(
    args: EngineArguments, state: StudentState, group: StudentGroup, start: int, stop: int
) -> None:
    """Train a group on the examples from `start` to `stop`, with periodic divergence checks."""
    while start < stop:
        segment_stop = min(stop, (start // CHECK_INTERVAL_STEPS + 1) * CHECK_INTERVAL_STEPS)
        state.routines.train_group(args, state, group, start, segment_stop)
        # Weights are rescaled only at fixed example indices, so that neither pauses nor the
        # recorded α affect the result. The period is a multiple of the batch size.
        batch_size = args.batch_size if state.features.uses_batches else 1
        rescaling_period = CHECK_INTERVAL_STEPS * batch_size
        may_rescale = segment_stop % rescaling_period == 0
        check_divergence(args, state, group, segment_stop, may_rescale)
        start = segment_stop


def check_divergence(
    args: EngineArguments,
    state: StudentState,
    group: StudentGroup,
    example_index: int,
    may_rescale: bool,
) -> None:
    """Find the students that are out of range, and either rescale them or mark them as failed.

    A student of a scale-free rule whose only fault is its norm is rescaled to Q ≈ 1 if
    `may_rescale` is true, and is otherwise left for a later check. Any other student that is out
    of range gets `example_index` as its `failure_step`, and its vectors are set to NaN.
    """
    state.routines.measure_norms(args, state, group)
    for k in range(state.shape.unit_count):
        for_each_lane(_flag_out_of_range, group.lane_count, (state, k))
    for i in range(group.student_count if has_flagged_student(state, group) else 0):
        q = state.q[0, i]
        needs_rescaling = (
            _MIN_RESCALABLE_Q < q < _MAX_RESCALABLE_Q
            and not state.features.min_q < q < state.features.max_q
        )
        is_recoverable = state.features.is_scale_free and needs_rescaling and state.fault[i] == 0
        if not state.flagged[i] or (is_recoverable and not may_rescale):
            continue
        # A failed student's lane keeps running, and subnormal numbers would be slower than NaN.
        factor = math.nan
        if is_recoverable:
            # A power of two changes no bit of any mantissa.
            exponent = float(-math.floor(math.log2(q) / 2))
            factor = power_of_two(exponent)
            state.exponent[i] -= exponent
            state.bias[0, i] *= factor
            state.last_update_size[i] *= factor
            if state.shape.vectors_per_unit > state.features.updated_vector_count:
                state.passive_factor[i] = _get_passive_factor(args, state, group, i, factor)
            _scale_states(state, i, factor)
            state.q[0, i] *= factor * factor
        else:
            state.failure_step[i] = example_index
            state.failure_q[i] = q
            state.passive_factor[i] = factor
        state.routines.scale_vectors(args, state, group, i, factor)


def _get_passive_factor(
    args: EngineArguments, state: StudentState, group: StudentGroup, i: int, factor: float
) -> float:
    """Return the factor for lane `i`'s passive vectors when its J is multiplied by `factor`.

    A passive vector does not receive J's update. It may keep its size while J collapses, as the
    running total of `--average` does, so J's factor could make it overflow. The factor is therefore
    capped at a squared norm of `_MAX_PASSIVE_Q`, where adding J no longer changes any of its bits.
    """
    state.routines.measure_overlaps(args, state, group)
    passive_q = 0.0
    for w in range(state.features.updated_vector_count, state.shape.vector_count):
        for f in range(state.shape.axis_count):
            passive_q += state.axis_components[w, f, i] * state.axis_components[w, f, i]
        for j in range(w + 1):
            passive_q += state.residual_factor[w, j, i] * state.residual_factor[w, j, i]
    if passive_q * factor * factor <= _MAX_PASSIVE_Q:
        return factor
    return power_of_two(float(math.floor(math.log2(_MAX_PASSIVE_Q / passive_q) / 2)))


def _scale_states(state: StudentState, i: int, factor: float) -> None:
    """Rescale those state variables of lane `i` that are proportional to one of its vectors.

    Those that scale with J get `factor`, and those of a passive vector get `state.passive_factor`.
    """
    for j in range(state.shape.state_count):
        if state.features.active_state_mask >> j & 1:
            state.state[j, 0, i] *= factor
        if state.features.passive_state_mask >> j & 1:
            state.state[j, 0, i] *= state.passive_factor[i]


def _flag_out_of_range(i: int, state: StudentState, k: int) -> None:
    """Flag lane `i` if unit `k`'s Q, bias or state is out of range, or a user's function failed.

    Unit 0 resets the flag, and later units can only set it. A failed student is not flagged again.
    """
    q, max_q = state.q[k, i], state.features.max_q
    is_valid = (q == 0) | ((state.features.min_q < q) & (q < max_q))
    is_valid &= abs(state.bias[k, i]) < max_q
    is_valid &= state.fault[i] == 0
    for j in range(state.shape.state_count):
        is_valid &= abs(state.state[j, k, i]) < math.inf
    previous_flag = state.flagged[i] if k else 0.0
    state.flagged[i] = previous_flag if is_valid | (state.failure_step[i] != 0) else 1.0


def has_flagged_student(state: StudentState, group: StudentGroup) -> bool:
    """Return whether `state.flagged` is set for any student of the group."""
    is_any_flagged = False
    for i in range(group.student_count):  # An early exit would prevent vectorisation.
        is_any_flagged |= state.flagged[i] != 0
    return is_any_flagged


def _has_live_student(state: StudentState, group: StudentGroup) -> bool:
    """Return whether any student of the group has not failed."""
    is_any_live = False
    for i in range(group.student_count):
        is_any_live |= state.failure_step[i] == 0
    return is_any_live


def _record_order_parameters(
    args: EngineArguments, state: StudentState, group: StudentGroup, record_index: int
) -> None:
    """Copy the group's order parameters into the output arrays of `args`, at `record_index`."""
    for w in range(state.shape.vector_count):
        for f in range(state.shape.axis_count):
            _copy_row(args.axis_components[w, f], record_index, state.axis_components[w, f], group)
        for j in range(w + 1):
            _copy_row(args.residual_factor[w, j], record_index, state.residual_factor[w, j], group)
    for k in range(state.shape.unit_count):
        for j in range(state.shape.state_count):
            _copy_row(args.state[j, k], record_index, state.state[j, k], group)
        _copy_row(args.bias[k], record_index, state.bias[k], group, state.features.learns_bias)
    _copy_row(args.exponent, record_index, state.exponent, group, state.features.is_scale_free)


def _copy_row(
    output: Array2[float64],
    record_index: int,
    row: Array,
    group: StudentGroup,
    can_be_nonzero: bool = True,
) -> None:
    """Copy the group's lanes of `row` into `output`, of shape [α, student], at `record_index`.

    If `can_be_nonzero` is false, zeros are written without reading `row`. That saves GPU registers.
    """
    for i in range(group.student_count):
        output[record_index, group.first_index + i] = row[i] if can_be_nonzero else 0.0
