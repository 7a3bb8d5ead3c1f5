"""The random numbers of a step other than the input: label noise, cluster, drift and tie breaks.

Each is made from one random 64-bit word of `state.noise_words`, at a `*_WORD` index of state.py.
"""

from collections.abc import Callable

from numpy import uint64

from ..arrays import round_up_to_multiple
from ..jit.primitives import for_each_lane, for_each_lane32
from ..kernels.lanes import KernelShape
from ..kernels.randomness import (
    convert_word_to_normal_pair,
    convert_word_to_uniform,
    draw_word,
    sample_sphere_coordinate,
)
from ..model.step import QuantitySuppliers, StepGraph
from .state import (
    CLUSTER_WORD,
    DRIFT_WORD,
    FLIP_WORD,
    OMEGA_WORD,
    SIGMA_WORD,
    TIE_WORD,
    S,
    StudentGroup,
    StudentState,
)

# A function of (state, lane, word index) that returns 64 random bits. A sequential generator
# ignores the word index, and a counter-based generator makes it part of the counter.
WordSource = Callable[[S, int, int], uint64]


def draw_next_word(state: StudentState, i: int, _word_index: int) -> uint64:
    """Return the next word of lane `i`'s sequential generator. This is the usual `WordSource`."""
    return draw_word(state.generator, i)


def draw_noise(state: StudentState, group: StudentGroup) -> None:
    """Draw one step's noise for each student of the group, except the direction of the drift."""
    for_each_lane(draw_words, group.lane_count, (state, draw_next_word, False))
    make_variates(state, group)


def draw_words(i: int, state: S, word_source: WordSource[S], includes_drift: bool) -> None:
    """Fill those of lane `i`'s `noise_words` that the model needs, from `word_source`.

    The drift's word is drawn only if `includes_drift` is true. A stored example already has its
    noisy label, so it needs at most the word that breaks ties.
    """
    if not state.shape.stores_examples:
        state.noise_words[FLIP_WORD, i] = word_source(state, i, FLIP_WORD)
        if state.features.has_weight_noise:
            state.noise_words[OMEGA_WORD, i] = word_source(state, i, OMEGA_WORD)
        if state.features.has_drift and includes_drift:
            state.noise_words[DRIFT_WORD, i] = word_source(state, i, DRIFT_WORD)
        if state.features.has_target_noise:
            state.noise_words[SIGMA_WORD, i] = word_source(state, i, SIGMA_WORD)
        if state.shape.cluster_count > 1:
            state.noise_words[CLUSTER_WORD, i] = word_source(state, i, CLUSTER_WORD)
    if state.features.breaks_ties:
        state.noise_words[TIE_WORD, i] = word_source(state, i, TIE_WORD)


def make_variates(state: StudentState, group: StudentGroup) -> None:
    """Convert the noise words into the variates of the weight noise and of the target noise.

    These are `state.sphere_coordinate` and `state.target_noise_normal`, if the model needs them.
    """
    if not state.shape.stores_examples:
        if state.features.has_weight_noise:
            make_coordinates(state, group, OMEGA_WORD)
        if state.features.has_target_noise:
            lane_count = round_up_to_multiple(group.lane_count, state.shape.float32_lane_multiple)
            for_each_lane32(_make_normal, lane_count, (state,))


def make_coordinates(state: StudentState, group: StudentGroup, word_index: int) -> None:
    """Fill `state.sphere_coordinate` in all lanes from the noise word at `word_index`.

    It is one coordinate of a random unit vector that is orthogonal to the teacher B.
    """
    lane_count = round_up_to_multiple(group.lane_count, state.shape.float32_lane_multiple)
    for_each_lane32(_make_coordinate, lane_count, (state, group.n, word_index))


def _make_coordinate(i: int, state: StudentState, n: int, word_index: int) -> None:
    """Convert a noise word of lane `i` into a coordinate of a unit vector in n − 1 dimensions."""
    state.sphere_coordinate[i] = sample_sphere_coordinate(state.noise_words[word_index, i], n - 1)


def _make_normal(i: int, state: StudentState) -> None:
    """Convert 64 random bits of student `i` into the standard normal z of the target noise σz."""
    state.target_noise_normal[i] = convert_word_to_normal_pair(state.noise_words[SIGMA_WORD, i])[0]


def is_cluster_at_least(state: StudentState, i: int, c: int) -> bool:
    """Return whether lane `i`'s example comes from a cluster whose index is at least `c`."""
    uniform = convert_word_to_uniform(state.noise_words[CLUSTER_WORD, i])
    return bool(uniform >= state.cluster_cdf_before[c, i])


def build_suppliers(step: StepGraph, shape: KernelShape) -> QuantitySuppliers:
    """Return, by quantity name, the functions of (state, unit, lane) that read a step's noise."""
    if shape.stores_examples:
        return {step.noisy_label_name: _get_example_label, "output_tie_bit": _get_tie_break_bit}
    return {
        "flip_uniform": lambda state, _k, i: convert_word_to_uniform(
            state.noise_words[FLIP_WORD, i]
        ),
        "label_tie_bit": lambda state, _k, i: state.noise_words[FLIP_WORD, i] & uint64(1) != 0,
        "output_tie_bit": _get_tie_break_bit,
        "normal": lambda state, _k, i: state.target_noise_normal[i],
        "orthogonal_field": _compute_orthogonal_field,
        "input_label": _get_example_label,
    }


def _compute_orthogonal_field(state: StudentState, _k: int, i: int) -> float:
    """Return the component of lane `i`'s input along a random direction orthogonal to B."""
    return state.sphere_coordinate[i] * state.off_teacher_length[i]


def _get_tie_break_bit(state: StudentState, _k: int, i: int) -> float:
    """Return 0 or 1 with equal probability, to break a tie in the output of lane `i`'s student."""
    return state.noise_words[TIE_WORD, i] & uint64(1) != 0


def _get_example_label(state: StudentState, _k: int, i: int) -> float:
    """Return the label that comes with lane `i`'s example: its cluster's, or the stored one."""
    return state.example_label[i]
