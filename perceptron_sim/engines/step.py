"""One learning step of any model. The stages are numbered as in "One step" of docs/model.md.

The model's parts define the physics as `state.quantities`, which are scalar functions of one unit
`k` in one lane `i`. The engine's `state.algebra` holds the vectors: it draws an input, computes its
fields and forms linear combinations. They are independent of each other, and are joined here.
"""

import math

from ..jit.primitives import for_each_lane
from . import argmax
from .state import CHECK_INTERVAL_STEPS, EngineArguments, StudentGroup
from .step_state import StepState


def run_steps(
    args: EngineArguments, state: StepState, group: StudentGroup, start: int, stop: int
) -> None:
    """Train each student of the group on the examples from index `start` up to `stop`."""
    lane_count = group.lane_count
    inverse_n = 1 / group.n
    batch_size = args.batch_size if state.features.uses_batches else 1
    step_start = start - start % batch_size  # the index of the current step's first example
    for example_index in range(start, stop):
        # 1. Input: draw ξ, and compute the fields u_m of the teacher and y_k of the student.
        state.algebra.draw_example(args, state, group, example_index)
        is_norm_stale = example_index == max(step_start, start)
        is_check_step = example_index % CHECK_INTERVAL_STEPS == 0
        if (state.features.reads_norm and is_norm_stale) or is_check_step:
            state.algebra.measure_norms(args, state, group)
            for_each_lane(_store_norm, lane_count, (state, example_index))
        state.algebra.compute_fields(args, state, group)

        # 2. Target: T = Σ v*_m g(u_m). The output is Σ v_k g(y_k), or the class of the largest y_k.
        if state.quantities.sums_target:
            for m in range(state.shape.teacher_unit_count):
                for_each_lane(_add_to_target, lane_count, (state, m))
        if state.quantities.sums_output:
            for k in range(state.shape.unit_count):
                for_each_lane(_add_to_output, lane_count, (state, k))
        if state.quantities.compares_fields:
            argmax.compute_argmax(state, lane_count)

        # 3. Label and 4. Learn: the rule returns δ_k, and J_k += γ δ_k ξ/√N, summed over a batch.
        alpha, alpha_per_step = step_start * inverse_n, batch_size * inverse_n
        for k in range(state.shape.unit_count):
            for_each_lane(_apply_rule, lane_count, (state, k, alpha, inverse_n, alpha_per_step))
        if state.features.uses_batches:
            state.algebra.add_to_batch(args, state, group)
            if example_index + 1 < step_start + batch_size:
                continue
            for k in range(state.shape.unit_count):
                for_each_lane(_finish_batch, lane_count, (state, k))
        state.algebra.update_vectors(args, state, group)
        if state.features.has_rescaling:
            state.algebra.measure_norms(args, state, group)
            for k in range(state.shape.unit_count):
                for_each_lane(_compute_rescaling, lane_count, (state, k, alpha))
            state.algebra.rescale_weights(args, state, group)

        # 5. Drift: the teacher rotates toward a random direction.
        if state.features.has_drift:
            state.algebra.rotate_teacher(args, state, group)
        step_start = example_index + 1


def _add_to_target(i: int, state: StepState, m: int) -> None:
    """Add the response g(u_m) of teacher unit `m` to lane `i`'s target. Unit 0 resets the sum."""
    state.target[i] = (state.target[i] if m else 0.0) + state.quantities.response(state, m, i)[0]


def _add_to_output(i: int, state: StepState, k: int) -> None:
    """Add the activity g(y_k) of student unit `k` to lane `i`'s output. Unit 0 resets the sum."""
    state.output[i] = (state.output[i] if k else 0.0) + state.quantities.activity(state, k, i)[0]


def _apply_rule(
    i: int, state: StepState, k: int, alpha: float, inverse_n: float, alpha_per_step: float
) -> None:
    """Evaluate the label and the learning rule for unit `k` in lane `i` at time `alpha`.

    This stores the coefficients that `update_vectors` will apply. The changes of the bias and the
    state variables are applied at once, or accumulated within a batch.
    """
    outputs = state.quantities.learning(state, k, i, alpha)
    vectors_per_unit = state.shape.vectors_per_unit
    for v in range(vectors_per_unit):
        w = v * state.shape.unit_count + k
        state.update_coefficient[w, i] = outputs.vector_updates[v] * inverse_n
    update = outputs.update * inverse_n
    state.last_update_size[i] = abs(update) if update != 0 else state.last_update_size[i]
    for j in range(0 if state.features.learns_bias else 1, state.shape.scalar_count):
        if state.features.uses_batches:
            state.batch_changes[j, k, i] += outputs.scalar_changes[j] * inverse_n
        else:
            _add_to_scalar(state, j, k, i, outputs.scalar_changes[j] * inverse_n)
    if state.features.has_mixing:
        for pair in range(vectors_per_unit * vectors_per_unit):
            destination, source = pair // vectors_per_unit, pair % vectors_per_unit
            state.mixing[destination, source, k, i] = outputs.mixing_rates[pair] * alpha_per_step


def _add_to_scalar(state: StepState, j: int, k: int, i: int, change: float) -> None:
    """Add `change` to unit `k`'s bias in lane `i` if `j` is 0, else to its state variable j − 1."""
    if j == 0:
        state.bias[k, i] += change
    else:
        state.state[j - 1, k, i] += change


def _finish_batch(i: int, state: StepState, k: int) -> None:
    """Apply and clear the scalar changes that unit `k` in lane `i` has accumulated over a batch.

    Then set `update_coefficient` to 1 for the vectors that receive the batch's sum, and else to 0.
    """
    for j in range(0 if state.features.learns_bias else 1, state.shape.scalar_count):
        _add_to_scalar(state, j, k, i, state.batch_changes[j, k, i])
        state.batch_changes[j, k, i] = 0.0
    for v in range(state.shape.vectors_per_unit):
        w = v * state.shape.unit_count + k
        state.update_coefficient[w, i] = 1.0 if v < state.features.updated_vector_count else 0.0


def _compute_rescaling(i: int, state: StepState, k: int, alpha: float) -> None:
    """Store the factor on lane `i`'s J_k that ends a step, as for `--normalize`, and update Q."""
    factor = state.quantities.rescaling(state, k, i, alpha, state.q[k, i])[0]
    state.rescaling[k, i] = factor
    state.q[k, i] *= factor * factor
    state.norm_gap[k, i] = 1 - state.q[k, i]


def _store_norm(i: int, state: StepState, example_index: int) -> None:
    """Store √Q for lane `i`'s tie tolerance, at fixed steps only, so that pauses have no effect."""
    if example_index % CHECK_INTERVAL_STEPS == 0:
        state.norm[i] = math.sqrt(state.q[0, i])
