"""The steps of the tuned Markov chain for one unit.

Let A be the axis components of J/√N and L the length of its residual. Let ζ and z be the example's
components along the axes and along that residual. With the update coefficient g, a step is

    A_f ← A_f + g ζ_f        L² ← (L + g z)² + g² spread² χ²

It is fast because it needs no rotations, and because a single loop body takes each SIMD register of
students from the normal variates to the update.
"""

import math

from ...jit.primitives import for_each_lane, for_each_lane_interleaved
from ...jit.records import Row
from .. import noise, single_unit
from ..single_unit import ExampleResidual, SingleUnitState
from ..state import DRIFT_WORD, EngineArguments, StudentGroup
from . import variates

NOT_SKIPPING = -1.0  # the `next_step` of a student that processes every example
_RESIDUAL_NORMAL_INDEX = 1  # the index of z among an example's normals; the others are for the axes


class SingleChainState(SingleUnitState, variates.VariateState):
    """The record of single-unit students on the Markov chain."""

    next_step: Row  # the index of a skipping student's next candidate example, or NOT_SKIPPING


def run_steps(
    _args: EngineArguments, state: SingleChainState, group: StudentGroup, start: int, stop: int
) -> None:
    """Draw and learn each example from index `start` up to `stop`, and apply the teacher's drift.

    Students that have started skipping also draw random numbers here, but are not updated.
    """
    for example_index in range(start, stop):
        # With one axis a step needs three normals, so the fourth is reused by the next step.
        reuses_normal = example_index & 1 if state.shape.axis_count == 1 else 0
        variates.draw_from_generator(state, group, reuses_normal)
        for_each_lane_interleaved(_learn_example, group.lane_count, (state, group.n, example_index))
        if state.features.has_drift:
            noise.make_coordinates(state, group, DRIFT_WORD)
            for_each_lane(_rotate_teacher, group.lane_count, (state,))


def _learn_example(i: int, state: SingleChainState, n: int, example_index: int) -> None:
    """Build lane `i`'s example from its variates, and train on it unless the student skips."""
    z, spread, _ = build_example(state, i)  # z is the example's component along J's residual.
    residual = ExampleResidual(
        student_product=math.sqrt(state.residual_norm2[i]) * z,
        norm2=z * z + spread * spread * state.chi_square[i],
    )
    is_active = state.next_step[i] < 0 if state.shape.uses_skipping else True
    single_unit.apply_update(
        state, i, n, example_index * 1.0, residual, tie_tolerance=0.0, is_active=is_active
    )


def build_example(state: SingleChainState, i: int) -> tuple[float, float, float]:
    """Fill lane `i`'s `example_on_axes` and `example_label` from its normals and its cluster.

    Returns:
        The example's component along J's residual, the spread of its cluster, and the mean of
        J·ξ/√N in that cluster.
    """
    spread, mean_field = 1.0, 0.0
    if state.shape.cluster_count:
        spread, label = state.cluster_spread[0, i], state.cluster_target[0, i]
        for c in range(1, state.shape.cluster_count):
            is_at_least_c = noise.is_cluster_at_least(state, i, c)
            spread = state.cluster_spread[c, i] if is_at_least_c else spread
            label = state.cluster_target[c, i] if is_at_least_c else label
        if state.shape.is_labelled:
            state.example_label[i] = label
    for f in range(state.shape.axis_count):
        component = spread * variates.get_normal(state, i, f + (f >= _RESIDUAL_NORMAL_INDEX))
        if state.shape.cluster_count:
            centre = state.cluster_centre[0, f, i]
            for c in range(1, state.shape.cluster_count):
                is_at_least_c = noise.is_cluster_at_least(state, i, c)
                centre = state.cluster_centre[c, f, i] if is_at_least_c else centre
            component += centre
            mean_field += state.axis_components[0, f, i] * centre
        state.example_on_axes[f, i] = component
    return spread * variates.get_normal(state, i, _RESIDUAL_NORMAL_INDEX), spread, mean_field


def _rotate_teacher(i: int, state: SingleChainState) -> None:
    """Rotate lane `i`'s teacher by one drift step toward a random unit vector.

    `state.sphere_coordinate` is that vector's component along J's residual.
    """
    drift_component = state.sphere_coordinate[i] * math.sqrt(state.residual_norm2[i])
    single_unit.rotate_teacher(state, i, drift_component)
