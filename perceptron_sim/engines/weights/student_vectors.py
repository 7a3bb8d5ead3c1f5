"""The vector operations of a learning step for one student, shared by the CPU and the GPU.

weights/algebra.py and gpu/algebra.py locate a student's vectors and pass them to these functions,
which exchange scalars with engines/step.py through lane `i` of `state`.

A student's `vectors` are an array [row, padded component] with these rows:

1. the F axes;
2. the W vectors of its K units: each unit's J, then the auxiliary vectors that parts add, such as
   velocities. Vector v of unit k has the index v·K + k among them;
3. with mini-batches, each unit's sum of updates over the current batch.

`unit_vectors` is the same array without the axes. On a GPU, both hold only one thread's slice.

If the input components have a spectrum of variances s, every vector is stored multiplied by √s,
component by component. The inputs ξ are then drawn with unit variance, and fields and overlaps
remain ordinary dot products. Only the direction of an update changes: see `apply_spectrum`.
"""

import math

from ...arrays import Array
from ...jit.primitives import allocate_stack_array, for_each_lane, multiply_add
from ...jit.records import Row
from ...model.students.sign import TEACHER_TIE_TOLERANCE
from .. import noise
from ..state import get_vector_factor
from ..step_state import UPDATE_TIE_TOLERANCE, StepState, get_tie_tolerance
from .explicit_state import ExplicitState
from .inputs import Float32Array
from .vector_arithmetic import (
    FloatVector,
    add_multiple,
    compute_four_dot_products,
    dot_product,
    set_combination,
    set_multiple,
)

# An update below this fraction of the norm is skipped. It would change nothing, and could involve
# subnormal numbers, which are slow.
_MIN_RELATIVE_UPDATE = 1e-30
# A vector whose squared residual is below this fraction of its squared norm is linearly dependent
# on the axes and the earlier vectors, up to rounding.
_MIN_RELATIVE_RESIDUAL2 = 1e-28


class VectorStepState(StepState, ExplicitState):
    """The state of a general engine with explicit vectors."""

    # The largest |update coefficient| of any unit since the CPU's last check of float32 precision.
    max_update_size: Row


# Inputs


def select_cluster(state: VectorStepState, i: int) -> int:
    """Return the index of the cluster of lane `i`'s example, and set `example_label` to its target.

    The cluster follows from this step's noise words. Unclustered inputs give index 0.
    """
    cluster = 0
    for candidate in range(1, state.shape.cluster_count):
        cluster = candidate if noise.is_cluster_at_least(state, i, candidate) else cluster
    if state.shape.cluster_count:
        state.example_label[i] = _get_cluster_value(state.cluster_target, cluster, i)
    return cluster


def transform_to_cluster(
    state: VectorStepState, i: int, n: int, cluster: int, xi: Float32Array, axes: FloatVector
) -> None:
    """Multiply the standard normals `xi` by the spread of `cluster`, and add its centre, in place.

    The centre is added one axis at a time, and the pass for axis 0 also applies the spread.
    """
    for f in range(state.shape.axis_count):
        spread = 1.0 if f else _get_cluster_value(state.cluster_spread, cluster, i)
        centre = _get_cluster_value(state.cluster_centre[:, f], cluster, i)
        add_multiple(xi, centre / math.sqrt(n), axes[f], spread - 1)


def _get_cluster_value(rows: Array, cluster: int, i: int) -> float:
    """Return `rows[cluster, i]` without a run-time row index.

    On a GPU the state is in registers, which can be indexed only by compile-time constants.
    """
    value = rows[0, i]
    for candidate in range(1, len(rows)):
        candidate_value = rows[candidate, i]
        value = candidate_value if candidate == cluster else value
    return value


# Fields and norms


def compute_fields(
    state: VectorStepState, i: int, n: int, xi: Float32Array, vectors: FloatVector
) -> None:
    """Set lane `i` of `axis_field` and `field` to the fields V·ξ/√N of the input `xi`.

    The field of a unit's J includes its bias. A field within rounding error of 0 is set to exactly
    0, so that it counts as a tie. Under weight noise this also sets `off_teacher_length`, the
    length of the part of ξ that is orthogonal to the teacher.
    """
    inverse_root_n = 1 / math.sqrt(n)
    if state.quantities.sums_target:
        _compute_products(state, state.axis_field, i, xi, vectors)
        for f in range(state.shape.teacher_unit_count):
            axis_field = state.axis_field[f, i] * inverse_root_n
            state.axis_field[f, i] = axis_field if abs(axis_field) > TEACHER_TIE_TOLERANCE else 0.0
    field_count = state.shape.unit_count * state.features.field_count
    _compute_products(state, state.field[:field_count], i, xi, vectors[state.shape.axis_count :])
    for w in range(field_count):
        bias = state.bias[w, i] if w < state.shape.unit_count else 0.0
        field = state.field[w, i] * inverse_root_n + bias
        state.field[w, i] = 0.0 if abs(field) <= get_tie_tolerance(state, i) else field
    if state.features.has_weight_noise and not state.shape.stores_examples:
        off_teacher_norm2 = _compute_input_norm2(state, n, xi) - state.axis_field[0, i] ** 2
        state.off_teacher_length[i] = math.sqrt(max(off_teacher_norm2, 0.0))


def _compute_products(
    state: VectorStepState, products: Array, i: int, xi: Float32Array, vectors: FloatVector
) -> None:
    """Set `products[w, i]` to xi·vectors[w] for every row w of `products`, four rows at a time."""
    for w in range(0, len(products) - 3, 4):
        values = compute_four_dot_products(state, xi, vectors[w:])
        products[w, i], products[w + 1, i], products[w + 2, i], products[w + 3, i] = values
    for w in range(len(products) // 4 * 4, len(products)):
        products[w, i] = dot_product(state, xi, vectors[w])


def _compute_input_norm2(state: VectorStepState, n: int, xi: FloatVector) -> float:
    """Return ξ·ξ, which is exactly N for a binary input."""
    return n * 1.0 if state.shape.has_binary_inputs else dot_product(state, xi, xi)


def measure_norms(state: VectorStepState, i: int, n: int, vectors: FloatVector) -> None:
    """Set lane `i` of `q` to each unit's Q = J·J/N, and of `norm_gap` to 1 − Q.

    If the step reads `norm_gap`, `_update_unit` maintains it more accurately, and it is left alone.
    """
    for k in range(state.shape.unit_count):
        weights = vectors[state.shape.axis_count + k]
        q = dot_product(state, weights, weights) / n
        # When the last update has cancelled J, all that remains is rounding error.
        has_cancelled = q < (UPDATE_TIE_TOLERANCE * state.last_update_size[i]) ** 2
        state.q[k, i] = 0.0 if has_cancelled else q
        if not state.features.reads_norm_gap:
            state.norm_gap[k, i] = 1 - state.q[k, i]


def measure_overlaps(state: VectorStepState, i: int, n: int, vectors: Array, basis: Array) -> None:
    """Set lane `i` of `axis_components` and `residual_factor` by modified Gram-Schmidt.

    Each of the student's W vectors is projected on the axes and then on the normalised residuals of
    the earlier vectors. Unlike a Gram matrix, this stays accurate when a vector is almost parallel
    to the teacher. If the step reads the angle to the teacher, this also sets `overlap` and
    `orthogonal_norm2` from the first unit. `measure_norms` must have been called before.

    Args:
        basis: Scratch memory for W vectors, in which the orthogonal basis is built.
    """
    for w in range(state.shape.vector_count):
        vector, residual = vectors[state.shape.axis_count + w], basis[w]
        if w < state.shape.unit_count:
            # For one unit the modulo makes the index constant, as a GPU's registers require.
            norm2 = state.q[w % state.shape.unit_count, i]
        else:
            norm2 = dot_product(state, vector, vector) / n
        set_multiple(residual, 1.0 if norm2 else 0.0, vector)
        for f in range(state.shape.axis_count):
            state.axis_components[w, f, i] = dot_product(state, residual, vectors[f]) / n
            set_combination(residual, 1.0, -state.axis_components[w, f, i], vectors[f])
        for earlier in range(w):
            state.residual_factor[w, earlier, i] = dot_product(state, residual, basis[earlier]) / n
            set_combination(residual, 1.0, -state.residual_factor[w, earlier, i], basis[earlier])
        residual_norm = math.sqrt(dot_product(state, residual, residual) / n)
        state.residual_factor[w, w, i] = residual_norm
        if w < state.shape.vector_count - 1:
            is_independent = residual_norm**2 > _MIN_RELATIVE_RESIDUAL2 * norm2
            set_combination(residual, 1 / residual_norm if is_independent else 0.0, 0.0, residual)
    if state.features.reads_angle:
        state.overlap[i] = state.axis_components[0, 0, i]
        state.orthogonal_norm2[i] = state.residual_factor[0, 0, i] ** 2
        for f in range(1, state.shape.axis_count):
            state.orthogonal_norm2[i] += state.axis_components[0, f, i] ** 2


# Linear combinations


def apply_spectrum(direction: Float32Array, variances: Float32Array, xi: Float32Array) -> None:
    """Set `direction` to variances · xi, the direction of an update under an input spectrum s.

    The true input is √s ξ, and a second factor √s arises because J is stored multiplied by √s.
    """
    for_each_lane(_apply_spectrum_component, len(xi), (direction, variances, xi))


def _apply_spectrum_component(
    j: int, direction: Float32Array, variances: Float32Array, xi: Float32Array
) -> None:
    direction[j] = variances[j] * xi[j]


def add_to_batch(
    state: VectorStepState, i: int, direction: Float32Array, unit_vectors: FloatVector
) -> None:
    """Add each unit's `update_coefficient` times `direction` to its sum over the mini-batch."""
    for k in range(state.shape.unit_count):
        coefficient = state.update_coefficient[k, i]
        state.max_update_size[i] = max(state.max_update_size[i], abs(coefficient))
        if abs(coefficient) > _MIN_RELATIVE_UPDATE * state.norm[i]:
            add_multiple(unit_vectors[state.shape.vector_count + k], coefficient, direction, None)


def update_vectors(
    state: VectorStepState, i: int, n: int, direction: Float32Array, unit_vectors: FloatVector
) -> None:
    """Apply the step's update along `direction` to every unit of the student in lane `i`.

    With mini-batches, each unit's sum over the batch replaces `direction`, and is then reset to 0.
    """
    for k in range(state.shape.unit_count):
        if state.features.uses_batches:
            batch_sum = unit_vectors[state.shape.vector_count + k]
            _update_unit(state, k, i, n, batch_sum, unit_vectors)
            set_multiple(batch_sum, 0.0, batch_sum)
        else:
            update_size = abs(state.update_coefficient[k, i])
            state.max_update_size[i] = max(state.max_update_size[i], update_size)
            _update_unit(state, k, i, n, direction, unit_vectors)


def _update_unit(
    state: VectorStepState,
    k: int,
    i: int,
    n: int,
    direction: FloatVector,
    unit_vectors: FloatVector,
) -> None:
    """Apply J ← J + mixing · J + update_coefficient · √N · direction to unit `k` of lane `i`.

    `mixing` is the relative change of J in a step, such as weight decay. A unit that has auxiliary
    vectors is passed on to `_mix_vectors`.
    """
    root_n = math.sqrt(n)
    if state.shape.vectors_per_unit > 1:
        _mix_vectors(state, k, i, root_n, direction, unit_vectors)
        return
    coefficient = state.update_coefficient[k, i]
    mixing = state.mixing[0, 0, k, i] if state.features.has_mixing else 0.0
    if state.features.reads_norm_gap:
        # Update 1 − Q by the change of Q, since subtracting Q from 1 would lose significant digits.
        field = state.field[k, i]
        if state.shape.has_spectrum or state.features.learns_bias:
            field = dot_product(state, direction, unit_vectors[k]) / root_n
        direction_norm2 = _compute_input_norm2(state, n, direction)
        q_change = coefficient * (2 * (1 + mixing) * field + coefficient * direction_norm2)
        state.norm_gap[k, i] -= q_change + mixing * (2 + mixing) * (1 - state.norm_gap[k, i])
    if state.features.has_mixing:
        add_multiple(unit_vectors[k], coefficient * root_n, direction, mixing)
    elif abs(coefficient) > _MIN_RELATIVE_UPDATE * state.norm[i]:
        add_multiple(unit_vectors[k], coefficient * root_n, direction, None)


def _mix_vectors(
    state: VectorStepState,
    k: int,
    i: int,
    root_n: float,
    direction: FloatVector,
    unit_vectors: FloatVector,
) -> None:
    """Update J and the auxiliary vectors of unit `k` in lane `i`, in one pass over the components.

    Each vector V becomes V + update_coefficient[V] · √N · direction + Σ_U mixing[V, U] · U. The
    coefficients are first copied to the stack, so that the loop need not reload them from `state`.
    """
    vector_count = state.shape.vectors_per_unit
    coefficients = allocate_stack_array(state.shape.vectors_per_unit)
    mixing = allocate_stack_array(state.shape.vector_pair_count)
    for v in range(vector_count):
        coefficients[v] = state.update_coefficient[v * state.shape.unit_count + k, i] * root_n
        for source in range(vector_count):
            mixing[v * vector_count + source] = state.mixing[v, source, k, i]
    for_each_lane(
        _mix_component, len(direction), (state, coefficients, mixing, direction, unit_vectors[k:])
    )


def _mix_component(
    j: int,
    state: VectorStepState,
    coefficients: Array,
    mixing: Array,
    direction: FloatVector,
    vectors: FloatVector,
) -> None:
    """Update component `j` of all vectors of one unit, from their values before the step.

    Args:
        coefficients: The multiple of `direction` that is added to each vector.
        mixing: The flattened matrix [target vector, source vector] of the multiples of one another
            that are added to the vectors.
        vectors: A view in which the unit's vector v is row v · unit_count.
    """
    vector_count, unit_count = state.shape.vectors_per_unit, state.shape.unit_count
    old_values = allocate_stack_array(state.shape.vectors_per_unit)
    component = direction[j]
    for v in range(vector_count):
        old_values[v] = vectors[v * unit_count, j]
    for v in range(vector_count):
        change = coefficients[v] * component
        for source in range(vector_count):
            change = multiply_add(mixing[v * vector_count + source], old_values[source], change)
        vectors[v * unit_count, j] = old_values[v] + change


def rescale_weights(state: VectorStepState, i: int, vectors: FloatVector) -> None:
    """Multiply each unit's J by its `rescaling` factor in lane `i`.

    This is computed as J + (rescaling − 1) · J, since float32 would round a factor close to 1.
    """
    for k in range(state.shape.unit_count):
        weights = vectors[state.shape.axis_count + k]
        add_multiple(weights, state.rescaling[k, i] - 1, weights, None)


def scale_vectors(state: VectorStepState, i: int, vectors: Array, factor: float) -> None:
    """Multiply all `vectors` except the axes by `factor`.

    Under a scale-free rule, vectors that do not feed back into J get `passive_factor[i]` instead.
    """
    for row in range(state.shape.axis_count, state.shape.explicit_vector_count):
        vector_factor = get_vector_factor(state, row - state.shape.axis_count, i, factor)
        set_combination(vectors[row], vector_factor, 0.0, vectors[row])


def rotate_teacher(
    state: VectorStepState, i: int, n: int, xi: Float32Array, teacher: Array
) -> None:
    """Apply one step of drift in place: B ← drift_cosine · B + drift_sine · v.

    v is the part of the random input `xi` that is orthogonal to the teacher B, scaled to length √N.
    """
    projection = dot_product(state, xi, teacher) / n
    orthogonal_norm2 = _compute_input_norm2(state, n, xi) / n - projection * projection
    input_factor = state.drift_sine[i] / math.sqrt(orthogonal_norm2)
    set_combination(teacher, state.drift_cosine[i] - input_factor * projection, input_factor, xi)
