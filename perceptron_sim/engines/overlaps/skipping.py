"""Skip the examples that cause no update, so that the cost of a run grows only as ln α.

A rule's *window* says that it is 0 unless the student's normalised field y/√Q lies within ±w. An
example falls there with a probability of at most p = 2wφ(0)/spread. A student therefore waits a
geometric number of steps for a *candidate* example, draws its field uniformly within ±w, accepts it
in proportion to the true density at that field, and draws its other components given the field.

A student starts skipping only at fixed steps. From then on it has its own `next_step`, and its
random words are a function of that step, so neither pauses nor other students affect them.
"""

import math
from typing import Annotated

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from ...arrays import ScalarType
from ...jit.primitives import for_each_lane, polynomial
from ...jit.records import SCRATCH, Row, Row32, WordRow
from ...jit.special import normal_pdf
from ...kernels.randomness import (
    compute_splitmix64,
    convert_low_bits_to_uniform,
    convert_word_to_exponential,
    convert_word_to_uniform,
)
from ...model.effects import Effect
from ...model.model import Model
from .. import driver, single_unit
from ..single_unit import ExampleResidual, compute_q
from ..state import CHECK_INTERVAL_STEPS, GENERATOR_WORD_COUNT, EngineArguments, StudentGroup
from . import variates
from .single_steps import NOT_SKIPPING, SingleChainState, build_example

# Nothing about a student may change while its rule returns 0, which excludes decay, drift, batches,
# auxiliary vectors and a learnt head. The window's probability assumes new isotropic inputs and
# unweighted units, which excludes stored examples, anisotropy and second-layer weights.
SUPPORTED_EFFECTS = (
    Effect.CLUSTERED_INPUTS
    | Effect.TEACHER_FIELD_NOISE
    | Effect.TARGET_NOISE
    | Effect.TEACHER_SWITCHES
    | Effect.EXPLICIT_INITIAL_OVERLAPS
    | Effect.LEARNT_BIAS
    | Effect.NORMALIZATION
)
_DECISION_INTERVAL_STEPS = 256  # A student may start skipping at multiples of this.
# A student starts skipping below this p, because a candidate costs more than an ordinary step.
_MAX_START_PROBABILITY = 0.2
_MAX_SERIES_PROBABILITY = 0.5  # The series for the waiting time is accurate below this p.
_MAX_STANDARD_DEVIATIONS = 7.0  # A normal variate exceeds this with a probability of 10⁻¹².
_MAX_WAIT_STEPS = 2.0**55  # longer than any run, and small enough for a 64-bit word counter
_MAX_NORMAL_DENSITY = 1 / math.sqrt(2 * math.pi)
_ATANH_OVER_X_COEFFICIENTS = tuple(1 / (2 * k + 1) for k in range(8))

# The indices of a step's random words, after those of the noise and of the normal variates.
_FIELD_WORD = 16  # the candidate's field, and its acceptance test
_WAIT_WORD = 17  # the waiting time after a candidate
_FIRST_WAIT_WORD = 18  # the waiting time when skipping starts or restarts
_RESEED_WORD = 20  # the first word of a new generator state
_WORDS_PER_STEP = 32


def supports_model(model: Model) -> bool:
    """Return whether `model`'s rule has a window, and its student changes only by updates."""
    return bool(
        model.rule.window and not model.step.states and model.has_only_effects(SUPPORTED_EFFECTS)
    )


class SkippingState(SingleChainState):
    """The rows that skipping adds to the single-unit chain."""

    half_width: Row  # w, or infinity if the window is so wide that no example is skipped
    key: WordRow  # the key of the student's counter-based generator
    # These preserve the random state of non-skipping students while all lanes draw candidates.
    saved_generator: Annotated[WordRow, SCRATCH, GENERATOR_WORD_COUNT]
    saved_normals: Annotated[Row32, SCRATCH, "normal_count"]


def advance_group(
    args: EngineArguments, state: SkippingState, group: StudentGroup, start: int, stop: int
) -> None:
    """Advance a group from example `start` to `stop`, skipping examples where that is faster.

    The first loop trains the students that process every example, and lets them start skipping.
    The second trains each skipping student on its candidates, until its `next_step` reaches `stop`.
    """
    lane_count = group.lane_count
    example_index = start
    while example_index < stop:
        may_start = example_index % _DECISION_INTERVAL_STEPS == 0
        is_new_stage = example_index == args.stage_start
        for_each_lane(_flag_wait_start, lane_count, (state, example_index, may_start, is_new_stage))
        if driver.has_flagged_student(state, group):
            for_each_lane(_draw_waiting_time, lane_count, (state, _FIRST_WAIT_WORD))
        if not _has_step_in_range(state, group, NOT_SKIPPING, 0.0):
            break
        next_decision = (example_index // _DECISION_INTERVAL_STEPS + 1) * _DECISION_INTERVAL_STEPS
        segment_stop = min(stop, next_decision)
        driver.train_with_checks(args, state, group, example_index, segment_stop)
        example_index = segment_stop
    while _has_step_in_range(state, group, 0.0, stop):
        _copy_rows(state.saved_generator, state.generator, group)
        _copy_rows(state.saved_normals, state.normals, group)
        for _ in range(CHECK_INTERVAL_STEPS):
            variates.draw_variates(state, group, 0, _get_keyed_word, _reseed_generator)
            for_each_lane(_learn_within_window, lane_count, (state, group.n, stop))
            for_each_lane(_draw_waiting_time, lane_count, (state, _WAIT_WORD))
            if not driver.has_flagged_student(state, group):
                break
        _copy_rows(state.generator, state.saved_generator, group)
        _copy_rows(state.normals, state.saved_normals, group)
        are_all_skipping = not _has_step_in_range(state, group, NOT_SKIPPING, 0.0)
        driver.check_divergence(args, state, group, stop, are_all_skipping)


def _flag_wait_start(
    i: int, state: SkippingState, example_index: int, may_start: bool, is_new_stage: bool
) -> None:
    """Flag lane `i` and set its `next_step` to `example_index`, if it needs a new waiting time.

    A non-skipping student does if `may_start` is true and its window is narrow enough. A skipping
    student does if `is_new_stage` is true, since its window may have changed. The geometric
    distribution is memoryless, so a wait can restart at any step.
    """
    is_not_skipping = state.next_step[i] < 0
    _, window_probability = _compute_window(state, i)
    is_window_narrow = window_probability < _MAX_START_PROBABILITY
    starts_skipping = is_not_skipping & may_start & is_window_narrow
    starts_waiting = starts_skipping | (is_new_stage & (not is_not_skipping))
    state.flagged[i] = 1.0 if starts_waiting else 0.0
    state.next_step[i] = example_index if starts_waiting else state.next_step[i]


def _compute_window(state: SkippingState, i: int) -> tuple[float, float]:
    """Return the half width of lane `i`'s window in y/√Q, and an upper bound on its probability.

    The window is the range of the student's field outside which the rule makes no update.
    """
    q, overlap = compute_q(state, i), state.axis_components[0, 0, i]
    orthogonal_norm2 = state.residual_norm2[i]
    for f in range(1, state.shape.axis_count):
        orthogonal_norm2 += state.axis_components[0, f, i] * state.axis_components[0, f, i]
    # `max_component` bounds an input's component along any direction orthogonal to the teacher.
    min_spread = math.inf if state.shape.cluster_count else 1.0
    max_component = 0.0 if state.shape.cluster_count else _MAX_STANDARD_DEVIATIONS
    for c in range(state.shape.cluster_count):
        min_spread = min(min_spread, state.cluster_spread[c, i])
        cluster_bound = _MAX_STANDARD_DEVIATIONS * state.cluster_spread[c, i]
        for f in range(1, state.shape.axis_count):
            cluster_bound += abs(state.cluster_centre[c, f, i])
        max_component = max(max_component, cluster_bound)
    low, high = state.quantities.window(
        state, 0, i, q, overlap, orthogonal_norm2, state.norm_gap[0, i]
    )
    if state.quantities.is_label_field_sign:
        # Without label flips, only the bias and J's part orthogonal to the teacher can give the
        # field the wrong sign. That bounds h, the field times the label, from below.
        min_aligned_field = -max_component * math.sqrt(orthogonal_norm2) - abs(state.bias[0, i])
        low = max(low, min_aligned_field) if (state.lam[i] == 0) & (overlap > 0) else low
    half_width = max(abs(low), abs(high)) / np.sqrt(q)
    return half_width, 2 * _MAX_NORMAL_DENSITY * half_width / min_spread


def _draw_waiting_time(i: int, state: SkippingState, word_index: int) -> None:
    """If lane `i` is flagged, advance its `next_step` by a geometric time to the next candidate.

    `word_index` selects the random word. It is `_WAIT_WORD` if the example at `next_step` has been
    processed, and `_FIRST_WAIT_WORD` if that example may itself be the candidate. If the window is
    too wide to skip anything, the wait is 0 and `half_width` is set to infinity.
    """
    half_width, probability = _compute_window(state, i)
    x = probability / (2 - probability)  # −ln(1 − p) = 2 atanh x
    hazard_rate = 2 * x * polynomial(x * x, _ATANH_OVER_X_COEFFICIENTS)
    exponential = convert_word_to_exponential(_get_keyed_word(state, i, word_index))
    waiting_time: float = exponential / hazard_rate  # type: ignore[assignment]
    can_skip = probability < _MAX_SERIES_PROBABILITY
    skipped_count = np.floor(min(waiting_time, _MAX_WAIT_STEPS)) if can_skip else 0.0
    if state.flagged[i]:
        state.half_width[i] = half_width if can_skip else math.inf
        state.next_step[i] += skipped_count + (1.0 if word_index == _WAIT_WORD else 0.0)


def _learn_within_window(i: int, state: SkippingState, n: int, stop: int) -> None:
    """Train lane `i` on its candidate example, and flag it, if its `next_step` is before `stop`.

    An unconditioned example is shifted along J until its normalised field equals a uniform variate
    within the window. Rejection sampling then restores the Gaussian density of that field.
    """
    # z is the example's component along J's residual.
    z, spread, mean_field = build_example(state, i)
    residual_norm = math.sqrt(state.residual_norm2[i])
    inverse_norm = 1 / math.sqrt(compute_q(state, i)) if state.next_step[i] >= 0 else 0.0
    drawn_field = residual_norm * z + state.bias[0, i]
    for f in range(state.shape.axis_count):
        drawn_field += state.axis_components[0, f, i] * state.example_on_axes[f, i]

    word, min_spread = _get_keyed_word(state, i, _FIELD_WORD), spread
    for c in range(state.shape.cluster_count):
        min_spread = min(min_spread, state.cluster_spread[c, i])
    proposed_field = (2 * convert_word_to_uniform(word) - 1) * state.half_width[i]
    has_window = state.half_width[i] < math.inf
    density = normal_pdf((proposed_field - (mean_field + state.bias[0, i]) * inverse_norm) / spread)
    threshold = convert_low_bits_to_uniform(word) * _MAX_NORMAL_DENSITY * spread
    is_accepted = (threshold <= density * min_spread) | (not has_window)

    shift = (proposed_field - drawn_field * inverse_norm) * inverse_norm if has_window else 0.0
    for f in range(state.shape.axis_count):
        state.example_on_axes[f, i] += shift * state.axis_components[0, f, i]
    z += shift * residual_norm
    is_in_range = (state.next_step[i] >= 0) & (state.next_step[i] < stop)
    residual = ExampleResidual(residual_norm * z, z * z + spread * spread * state.chi_square[i])
    example_index = min(max(state.next_step[i], 0.0), stop - 1.0)
    single_unit.apply_update(state, i, n, example_index, residual, 0.0, is_in_range & is_accepted)
    state.flagged[i] = 1.0 if is_in_range else 0.0


def _get_keyed_word(state: SkippingState, i: int, word_index: int) -> uint64:
    """Return a random word determined by `word_index` and by lane `i`'s key and `next_step`."""
    counter = np.int64(max(state.next_step[i], 0.0)) * _WORDS_PER_STEP + word_index
    return compute_splitmix64(state.key[i], uint64(counter))


def _reseed_generator(state: SkippingState, i: int) -> None:
    """Seed lane `i`'s sequential generator from its `next_step`, to redraw a rejected χ²."""
    for j in range(GENERATOR_WORD_COUNT):
        state.generator[j, i] = _get_keyed_word(state, i, _RESEED_WORD + j)


def _has_step_in_range(
    state: SkippingState, group: StudentGroup, start: float, stop: float
) -> bool:
    """Return whether any student that has not failed has `start` ≤ `next_step` < `stop`.

    The range from `NOT_SKIPPING` to 0 matches the students that process every example.
    """
    has_match = False
    for i in range(group.student_count):
        is_in_range = (state.next_step[i] >= start) & (state.next_step[i] < stop)
        has_match |= is_in_range & (state.failure_step[i] == 0)
    return has_match


def _copy_rows(
    destination: NDArray[ScalarType], source: NDArray[ScalarType], group: StudentGroup
) -> None:
    """Copy the group's lanes from `source` to `destination`, which are both [row, lane]."""
    for row in range(len(source)):
        for i in range(group.student_count):
            destination[row, i] = source[row, i]
