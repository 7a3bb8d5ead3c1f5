"""The normal and χ² variates of one example on the Markov chain, and the initial overlaps."""

from collections.abc import Callable
from typing import Annotated, TypeVar

import numpy as np
from numpy import float32, uint32
from numpy.typing import NDArray

from ...arrays import Array, round_up_to_multiple
from ...jit.primitives import for_each_lane, for_each_lane32
from ...jit.records import SCRATCH, Row32, WordRow
from ...kernels.randomness import (
    convert_halves_to_polar,
    convert_polar_to_normals,
    create_student_generator,
    propose_chi_square,
    resolve_chi_square,
)
from ...model.order_parameters import append_auxiliary_vectors, build_initial_order_parameters
from .. import noise
from ..engine import BlockSpec
from ..state import FLIP_WORD, NOISE_WORD_COUNT, StudentGroup, StudentState

_CHI_NORMAL_ROW = 2  # the row of `normals` from which χ² is proposed
# Creating a NumPy generator is slow, so this many students share one for their initial overlaps.
_STUDENTS_PER_GENERATOR = 64


class VariateState(StudentState):
    """The rows that hold the random variates of one example."""

    pair_words: Annotated[WordRow, SCRATCH, "normal_pair_count"]  # one word per pair of normals
    normals: Annotated[Row32, "normal_count"]
    chi_square: Annotated[Row32, SCRATCH]  # with N − F − W degrees of freedom


StateT = TypeVar("StateT", bound=VariateState)


def draw_variates(
    state: StateT,
    group: StudentGroup,
    reuses_normal: int,
    word_source: noise.WordSource[StateT],
    reseed: Callable[[StateT, int], None],
) -> None:
    """Fill `state.normals` and `state.chi_square`, and draw the step's noise, for each student.

    Args:
        state: The group's record.
        group: The size of the group, and the input dimension N.
        reuses_normal: If 1, χ² is proposed from the normal that the previous call left unused, and
            the last pair of normals is not drawn. If 0, all pairs are drawn.
        word_source: Returns the random words.
        reseed: Prepares the generator of one lane, in the rare case that its χ² needs more words.
    """
    lane_count = round_up_to_multiple(group.student_count, state.shape.float32_lane_multiple)
    pair_count = state.shape.normal_pair_count
    for pair in range(pair_count - 2):
        for_each_lane(_draw_pair, lane_count, (state, word_source, pair))
    if reuses_normal:  # Two loops are written out, so that each is compiled without a branch.
        for_each_lane(_draw_last_words, lane_count, (state, word_source, False))
    else:
        for_each_lane(_draw_last_words, lane_count, (state, word_source, True))
    noise.make_variates(state, group)
    _convert_words_to_normals(state, lane_count, pair_count, pair_count - reuses_normal)
    degrees_of_freedom = group.n - state.shape.axis_count - state.shape.vector_count
    for_each_lane32(_propose_chi_square, lane_count, (state, reuses_normal, degrees_of_freedom))
    _resolve_undecided_proposals(state, lane_count, reuses_normal, degrees_of_freedom, reseed)


def draw_from_generator(state: VariateState, group: StudentGroup, reuses_normal: int) -> None:
    """Draw one example's variates by `draw_variates`, from each lane's sequential generator."""
    draw_variates(state, group, reuses_normal, noise.draw_next_word, _skip_reseeding)


def draw_with_reduced_dof(state: VariateState, group: StudentGroup, reduction: int) -> None:
    """Draw one example's variates, with `reduction` fewer degrees of freedom in its χ²."""
    n = group.n - reduction
    reduced_group = StudentGroup(group.first_index, group.student_count, group.lane_count, n)
    draw_from_generator(state, reduced_group, 0)


def draw_observed_variates(state: VariateState, group: StudentGroup) -> None:
    """Draw the step's noise, and only the normals along the axes and the units' J, without χ²."""
    lane_count = round_up_to_multiple(group.student_count, state.shape.float32_lane_multiple)
    last_normal_index = state.shape.axis_count + state.shape.unit_count - 1
    pair_count = _get_normal_row(last_normal_index) // 2 + 1
    for pair in range(pair_count - 1):
        for_each_lane(_draw_pair, lane_count, (state, noise.draw_next_word, pair))
    for_each_lane(_draw_pair_and_noise, lane_count, (state, pair_count - 1))
    noise.make_variates(state, group)
    _convert_words_to_normals(state, lane_count, pair_count, pair_count)


def get_normal(state: VariateState, i: int, normal_index: int) -> float:
    """Return the standard normal at `normal_index` of lane `i`'s example, as a float64."""
    return np.float64(state.normals[_get_normal_row(normal_index), i])


def _get_normal_row(normal_index: int) -> int:
    """Return the row of `normals` for an example's normal, skipping the row reserved for χ²."""
    return normal_index + (normal_index >= _CHI_NORMAL_ROW)


def _convert_words_to_normals(
    state: VariateState, lane_count: int, pair_count: int, drawn_pair_count: int
) -> None:
    """Convert the first `drawn_pair_count` of `pair_words` into `normals` by the Box–Muller method.

    It takes two passes, each short enough to stay in registers. The loops run to `pair_count`,
    which is a link-time constant, so that they can be unrolled.
    """
    for pair in range(pair_count):
        if pair < drawn_pair_count:
            halves = state.pair_words[pair].view(uint32)
            for_each_lane32(_make_polar, lane_count, (state, pair, halves))
    for pair in range(pair_count):
        if pair < drawn_pair_count:
            for_each_lane32(_make_normals, lane_count, (state, pair))


def _draw_pair_and_noise(i: int, state: VariateState, pair: int) -> None:
    """Draw lane `i`'s word for the normals of `pair`, and then its noise words.

    One loop body draws both, so that the generator stays in registers.
    """
    _draw_pair(i, state, noise.draw_next_word, pair)
    noise.draw_words(i, state, noise.draw_next_word, False)


def _skip_reseeding(_state: VariateState, _i: int) -> None:
    """Do nothing: a sequential generator can supply more words without being reseeded."""


def _draw_pair(i: int, state: StateT, word_source: noise.WordSource[StateT], pair: int) -> None:
    """Draw the random word from which lane `i`'s two normals of index `pair` will be made."""
    state.pair_words[pair, i] = word_source(state, i, NOISE_WORD_COUNT + pair)


def _draw_last_words(
    i: int, state: StateT, word_source: noise.WordSource[StateT], with_last_pair: bool
) -> None:
    """Draw lane `i`'s words for the last two pairs of normals, and then its noise words.

    The last pair is omitted unless `with_last_pair` is true. One loop body draws all these words,
    so that the generator stays in registers.
    """
    _draw_pair(i, state, word_source, state.shape.normal_pair_count - 2)
    if with_last_pair:
        _draw_pair(i, state, word_source, state.shape.normal_pair_count - 1)
    noise.draw_words(i, state, word_source, True)


def _make_polar(i: int, state: VariateState, pair: int, halves: NDArray[uint32]) -> None:
    """Convert lane `i`'s word for `pair` into a squared radius and an angle, stored in `normals`.

    `halves` is the row of those words, viewed as two 32-bit integers per lane.
    """
    radius2, angle = convert_halves_to_polar(halves[2 * i], halves[2 * i + 1])
    state.normals[2 * pair, i], state.normals[2 * pair + 1, i] = radius2, angle


def _make_normals(i: int, state: VariateState, pair: int) -> None:
    """Replace the squared radius and angle of lane `i`'s `pair` by two standard normals."""
    radius2, angle = state.normals[2 * pair, i], state.normals[2 * pair + 1, i]
    state.normals[2 * pair, i], state.normals[2 * pair + 1, i] = convert_polar_to_normals(
        radius2, angle
    )


def _get_chi_normal(state: VariateState, i: int, reuses_normal: int) -> float32:
    """Return the normal for lane `i`'s χ² proposal: the previous step's spare if `reuses_normal`.

    Both rows are read, because on a GPU a row with a variable index cannot be kept in a register.
    """
    new_normal = state.normals[_CHI_NORMAL_ROW, i]
    spare_normal = state.normals[_CHI_NORMAL_ROW + 1, i]
    return spare_normal if reuses_normal else new_normal


def _propose_chi_square(
    i: int, state: VariateState, reuses_normal: int, degrees_of_freedom: int
) -> None:
    """Store a χ² proposal for lane `i`, or −1 if the fast test cannot confirm its acceptance."""
    normal = _get_chi_normal(state, i, reuses_normal)
    acceptance_word = state.noise_words[FLIP_WORD, i]
    state.chi_square[i] = propose_chi_square(normal, acceptance_word, degrees_of_freedom)


def _resolve_undecided_proposals(
    state: StateT,
    lane_count: int,
    reuses_normal: int,
    degrees_of_freedom: int,
    reseed: Callable[[StateT, int], None],
) -> None:
    """Complete the rejection sampling of χ² in the lanes whose `chi_square` is marked by −1.

    Those are rare, so each SIMD register of lanes is first tested as a unit. `reseed` prepares a
    lane's generator for any further proposals.
    """
    register_width = state.shape.float32_lane_multiple
    for first_lane in range(0, lane_count, register_width):
        is_any_undecided = False
        for i in range(first_lane, first_lane + register_width):
            is_any_undecided |= state.chi_square[i] < 0
        if not is_any_undecided:
            continue
        for i in range(first_lane, first_lane + register_width):
            if state.chi_square[i] < 0:
                reseed(state, i)
                normal = _get_chi_normal(state, i, reuses_normal)
                acceptance_word = state.noise_words[FLIP_WORD, i]
                state.chi_square[i] = resolve_chi_square(
                    normal, acceptance_word, degrees_of_freedom, state.generator, i
                )


def draw_initial_overlaps(block_spec: BlockSpec) -> tuple[Array, Array]:
    """Return `axis_components` and `residual_factor` at α = 0, each with a leading student axis.

    Students of a model with `--r0 random` get uniformly random directions, which depend only on the
    seed and the student's index. All others get the model's initial overlaps.
    """
    models, model_indices = block_spec.models, block_spec.model_indices
    initial_values = [build_initial_order_parameters(model) for model in models]
    axis_components = np.array([values.axis_components for values in initial_values])[model_indices]
    residual_factor = np.array([values.residual_factor for values in initial_values])[model_indices]
    is_random = np.array([model.parameters.r0 == "random" for model in models])[model_indices]
    n, unit_count = models[0].parameters.n, models[0].parameters.units
    axis_count = axis_components.shape[-1]
    generator_indices, offsets = np.divmod(block_spec.student_indices, _STUDENTS_PER_GENERATOR)
    for generator_index in np.unique(generator_indices[is_random]).tolist():
        is_member = is_random & (generator_indices == generator_index)
        generator = create_student_generator(block_spec.seed, generator_index, 0)
        directions = _draw_random_directions(generator, n, unit_count, axis_count)
        # These models' initial overlaps are those of r0 = 0, so this element is the norm √q0.
        vectors = directions[offsets[is_member]] * residual_factor[is_member, :1, :1]
        axis_components[is_member], residual_factor[is_member] = append_auxiliary_vectors(
            models[0], vectors[..., :axis_count], vectors[..., axis_count:]
        )
    return axis_components, residual_factor


def _draw_random_directions(
    generator: np.random.Generator, n: int, unit_count: int, axis_count: int
) -> Array:
    """Draw uniform unit vectors in `n` dimensions for each unit of one generator's students.

    They are Gaussian vectors in Bartlett's decomposition, each then normalised.

    Returns:
        An array [student, unit, axis_count + unit_count]: the components along the axes, followed
        by those in a basis in which the residuals are lower triangular.
    """
    shape = (_STUDENTS_PER_GENERATOR, unit_count, axis_count + unit_count)
    vectors = np.tril(generator.standard_normal(shape), axis_count - 1)
    unit_indices = np.arange(unit_count)
    squared_diagonal = generator.chisquare(n - axis_count - unit_indices, shape[:2])
    vectors[:, unit_indices, axis_count + unit_indices] = squared_diagonal**0.5
    return np.asarray(vectors / np.linalg.norm(vectors, axis=2, keepdims=True))
