"""Reductions over the units of an argmax student: largest field, softmax sum and winning unit."""

from ..jit.primitives import for_each_lane
from ..kernels.randomness import convert_word_to_uniform
from .state import TIE_WORD
from .step_state import StepState, get_tie_tolerance


def compute_argmax(state: StepState, lane_count: int) -> None:
    """Fill the rows `max_field` and, if the rule reads them, `partition` and `argmax_index`.

    If several units are tied for the largest field, the winner is drawn uniformly among them.
    """
    for k in range(state.shape.unit_count):
        for_each_lane(_update_max_field, lane_count, (state, k))
    if state.quantities.sums_partition:
        for k in range(state.shape.unit_count):
            for_each_lane(_add_to_partition, lane_count, (state, k))
    if state.quantities.selects_argmax:
        for k in range(state.shape.unit_count):
            for_each_lane(_count_tie, lane_count, (state, k))
        for_each_lane(_draw_tie_break, lane_count, (state,))
        for k in range(state.shape.unit_count):
            for_each_lane(_select_argmax, lane_count, (state, k))


def _update_max_field(i: int, state: StepState, k: int) -> None:
    """Update the running maximum of the fields in lane `i` with unit `k`. Unit 0 resets it."""
    is_new_maximum = (k == 0) | (state.field[k, i] > state.max_field[i])
    state.max_field[i] = state.field[k, i] if is_new_maximum else state.max_field[i]


def _add_to_partition(i: int, state: StepState, k: int) -> None:
    """Add exp(y_k − max_field) of unit `k` to lane `i`'s softmax denominator. Unit 0 resets it."""
    partial_sum = state.partition[i] if k else 0.0
    state.partition[i] = partial_sum + state.quantities.boltzmann(state, k, i)[0]


def _is_at_max_field(state: StepState, k: int, i: int) -> float:
    """Return 1.0 if unit `k` has lane `i`'s largest field within the tie tolerance, else 0.0."""
    return 1.0 if state.field[k, i] >= state.max_field[i] - get_tie_tolerance(state, i) else 0.0


def _count_tie(i: int, state: StepState, k: int) -> None:
    """Increment lane `i`'s `tie_count` if unit `k` has the largest field. Unit 0 resets it."""
    state.tie_count[i] = (state.tie_count[i] if k else 0.0) + _is_at_max_field(state, k, i)


def _draw_tie_break(i: int, state: StepState) -> None:
    """Replace lane `i`'s `tie_count` by a uniform variate between 0 and that count."""
    state.tie_count[i] *= convert_word_to_uniform(state.noise_words[TIE_WORD, i])


def _select_argmax(i: int, state: StepState, k: int) -> None:
    """Make unit `k` lane `i`'s winner if it has the largest field and `tie_count` is positive.

    Each tied unit then decrements `tie_count`, which holds the variate of `_draw_tie_break`. After
    a call for every unit, the winner is therefore uniformly distributed over the tied units.
    """
    is_selected = (_is_at_max_field(state, k, i) > 0) & (state.tie_count[i] > 0)
    state.argmax_index[i] = k if is_selected else state.argmax_index[i]
    state.tie_count[i] -= _is_at_max_field(state, k, i)
