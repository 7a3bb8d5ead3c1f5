"""The step of step.py for a single unit, fused into one function for the tuned engines.

The unit's J/√N is represented by its `axis_components` and by `residual_norm2`, the squared length
of its part orthogonal to the axes. An engine supplies the example in the same frame, and all values
stay in registers from the fields to the update. That is several times as fast as the general step,
which passes each value through memory.
"""

import math
from collections.abc import Callable
from typing import Annotated, ClassVar, NamedTuple

from ..jit.composition import FloatSequence, compose_with_named_outputs
from ..jit.primitives import for_each_lane, multiply_add
from ..jit.records import Row, ScratchRow
from ..kernels.lanes import KernelShape
from ..model.effects import Effect
from ..model.model import Model
from ..model.step import ComposedFunction, StepGraph
from . import noise
from .state import EngineArguments, StudentGroup, StudentState

# The fused step updates J alone, after every example, which excludes batches and auxiliary vectors.
# Anisotropy is excluded because the tuned engines draw all input components with equal variance.
SUPPORTED_EFFECTS = (
    Effect.CLUSTERED_INPUTS
    | Effect.REUSED_EXAMPLES
    | Effect.TEACHER_FIELD_NOISE
    | Effect.TARGET_NOISE
    | Effect.TEACHER_DRIFT
    | Effect.TEACHER_SWITCHES
    | Effect.WEIGHTED_TEACHER_UNITS
    | Effect.EXPLICIT_INITIAL_OVERLAPS
    | Effect.WEIGHTED_STUDENT_UNITS
    | Effect.LEARNT_BIAS
    | Effect.LEARNT_HEAD
    | Effect.WEIGHT_DECAY
    | Effect.NORMALIZATION
)
# Up to these sizes, the compiler unrolls the loops over axes and clusters.
_MAX_AXIS_COUNT = 8
_MAX_CLUSTER_COUNT = 8
_STUDENT_QUANTITY_NAMES = ("q", "overlap", "orthogonal_norm2", "norm_gap")


def supports_model(model: Model) -> bool:
    """Return whether `model` has one unit, few axes and clusters, and only supported effects."""
    is_small = (
        model.axis_count <= _MAX_AXIS_COUNT and len(model.mixture.clusters) <= _MAX_CLUSTER_COUNT
    )
    return model.has_single_unit and is_small and model.has_only_effects(SUPPORTED_EFFECTS)


class SingleUnitOutputs(NamedTuple):
    """What one example does to a single unit. All values are still to be divided by N."""

    update: float  # γδ, the coefficient of ξ that is added to J/√N
    mixing_rate: float  # the multiple of J that is added to J, such as −decay
    state_changes: FloatSequence  # the change of each state variable


class SingleUnitQuantities(NamedTuple):
    """The model's quantities as functions of (state, unit 0, lane) and the inputs named below."""

    # Evaluates the label (model/students), the rule (model/rules) and the learning rate, given the
    # teacher's field, the student's field, the values of _STUDENT_QUANTITY_NAMES and α.
    learning: Callable[..., SingleUnitOutputs]
    # The factor on J that ends a step, given the Q after the update.
    rescaling: ComposedFunction
    # The bounds on h outside which the rule is 0, given the values of _STUDENT_QUANTITY_NAMES.
    window: ComposedFunction
    # Whether a label that is not flipped is the sign of the teacher's field.
    is_label_field_sign: bool


def compose_quantities(step: StepGraph, shape: KernelShape) -> SingleUnitQuantities:
    """Compose the quantities of `step` for one unit, with its fields and norms as arguments."""
    input_names = ("teacher_field", "field", *_STUDENT_QUANTITY_NAMES, "alpha")
    suppliers = noise.build_suppliers(step, shape)
    learning = compose_with_named_outputs(
        lambda names: step.compose_function(names, input_names, suppliers),
        SingleUnitOutputs,
        update="update",
        mixing_rate=step.mixing_names[0],
        state_changes=step.state_change_names,
    )
    window_names = ("window_low", "window_high") if shape.uses_skipping else ()
    has_field_noise = step.has_name("omega") or step.has_name("sigma")
    return SingleUnitQuantities(
        learning=learning,
        rescaling=step.compose_function(["rescaling"], ["q_after_update"]),
        window=step.compose_function(window_names, _STUDENT_QUANTITY_NAMES),
        is_label_field_sign=step.teacher.name == "sign" and not has_field_noise,
    )


class SingleUnitState(StudentState):
    """The rows that the fused step adds to those of every engine."""

    quantities: ClassVar[SingleUnitQuantities]

    residual_norm2: Row  # the squared length of the part of J/√N that is orthogonal to the axes
    example_on_axes: Annotated[ScratchRow, "axis_count"]  # the components of ξ along the axes


class ExampleResidual(NamedTuple):
    """The part of the input ξ that is orthogonal to the axes."""

    student_product: float  # its dot product with J/√N
    norm2: float  # its squared length


def apply_update(
    state: SingleUnitState,
    i: int,
    n: int,
    example_index: float,
    residual: ExampleResidual,
    tie_tolerance: float,
    is_active: bool,
) -> tuple[float, float]:
    """Train lane `i` on one example: update its overlaps, its bias and its state variables.

    Args:
        state: The group's record. `example_on_axes` holds the input's components along the axes.
        i: The student's lane.
        n: The input dimension N.
        example_index: The number of earlier examples, which is Nα.
        residual: The remaining part of the input.
        tie_tolerance: With binary inputs, a field of at most this magnitude counts as 0.
        is_active: If false, the rule's update and the rescaling are not applied.

    Returns:
        The coefficients of the update J/√N ← decay_factor · J/√N + update_coefficient · ξ, in that
        order. Both include any rescaling. An engine with explicit vectors applies them to its J.
    """
    overlap = state.axis_components[0, 0, i]
    residual_norm2 = state.residual_norm2[i]
    teacher_field = state.example_on_axes[0, i]
    inverse_n = 1 / n
    weights_field = multiply_add(overlap, teacher_field, residual.student_product)  # J·ξ/√N
    # The squared lengths of the parts of ξ and of J/√N that are orthogonal to the teacher.
    example_orthogonal_norm2, orthogonal_norm2 = residual.norm2, residual_norm2
    for f in range(1, state.shape.axis_count):
        example_orthogonal_norm2 += state.example_on_axes[f, i] * state.example_on_axes[f, i]
        orthogonal_norm2 += state.axis_components[0, f, i] * state.axis_components[0, f, i]
        weights_field += state.axis_components[0, f, i] * state.example_on_axes[f, i]
    field = weights_field + state.bias[0, i] if state.features.learns_bias else weights_field
    if state.shape.has_binary_inputs:
        field = field if abs(field) > tie_tolerance else 0.0
    if state.features.has_weight_noise and not state.shape.stores_examples:
        state.off_teacher_length[i] = math.sqrt(example_orthogonal_norm2)

    q = overlap * overlap + orthogonal_norm2
    norm_gap, alpha = state.norm_gap[0, i], example_index * inverse_n
    outputs = state.quantities.learning(
        state, 0, i, teacher_field, field, q, overlap, orthogonal_norm2, norm_gap, alpha
    )
    update_coefficient = outputs.update * inverse_n if is_active else 0.0
    mixing = outputs.mixing_rate * inverse_n if state.features.has_mixing else 0.0
    decay_factor = 1 + mixing
    if state.features.learns_bias:
        state.bias[0, i] += state.bias_rate[i] * update_coefficient
    for j in range(state.shape.state_count):
        state.state[j, 0, i] += outputs.state_changes[j] * inverse_n

    if state.features.reads_norm_gap or state.features.has_rescaling:
        example_norm2 = multiply_add(teacher_field, teacher_field, example_orthogonal_norm2)
        q_change = update_coefficient * multiply_add(
            update_coefficient, example_norm2, 2 * decay_factor * weights_field
        )
        if state.features.has_mixing:
            q_change += mixing * (2 + mixing) * q
        if state.features.has_rescaling:
            factor = state.quantities.rescaling(state, 0, i, q + q_change)[0] if is_active else 1.0
            decay_factor, update_coefficient = decay_factor * factor, update_coefficient * factor
        else:
            state.norm_gap[0, i] -= q_change
    for f in range(state.shape.axis_count):
        decayed_component = decay_factor * state.axis_components[0, f, i]
        state.axis_components[0, f, i] = multiply_add(
            update_coefficient, state.example_on_axes[f, i], decayed_component
        )
    # With d = decay_factor and g = update_coefficient, |dJ + gξ|² = g (g|ξ|² + 2d J·ξ) + d²|J|².
    # Rounding could make that negative.
    growth = multiply_add(
        update_coefficient, residual.norm2, 2 * decay_factor * residual.student_product
    )
    decayed_norm2 = decay_factor * decay_factor * residual_norm2
    state.residual_norm2[i] = abs(multiply_add(update_coefficient, growth, decayed_norm2))
    return decay_factor, update_coefficient


def rotate_teacher(state: SingleUnitState, i: int, drift_component: float) -> None:
    """Update lane `i`'s overlaps for one drift step, in which the teacher rotates toward some v.

    `drift_component` is the component of J/√N along v, which is orthogonal to the axes.
    """
    overlap = state.axis_components[0, 0, i]
    cosine, sine = state.drift_cosine[i], state.drift_sine[i]
    state.axis_components[0, 0, i] = cosine * overlap + sine * drift_component
    unchanged_norm2 = state.residual_norm2[i] - drift_component * drift_component
    rotated_component = cosine * drift_component - sine * overlap
    state.residual_norm2[i] = abs(unchanged_norm2 + rotated_component**2)


def compute_q(state: SingleUnitState, i: int) -> float:
    """Return Q = J·J/N of the student in lane `i`."""
    q = state.residual_norm2[i]
    for f in range(state.shape.axis_count):
        q += state.axis_components[0, f, i] * state.axis_components[0, f, i]
    return q


def measure_norms(_args: EngineArguments, state: SingleUnitState, group: StudentGroup) -> None:
    """Fill `state.q` for all students of the group."""
    for_each_lane(_measure_norm, group.lane_count, (state,))


def _measure_norm(i: int, state: SingleUnitState) -> None:
    state.q[0, i] = compute_q(state, i)


def measure_overlaps(_args: EngineArguments, state: SingleUnitState, group: StudentGroup) -> None:
    """Fill `state.residual_factor` for recording. `state.axis_components` is always up to date."""
    for i in range(group.student_count):
        state.residual_factor[0, 0, i] = math.sqrt(state.residual_norm2[i])


def scale_vectors(
    _args: EngineArguments, state: SingleUnitState, _group: StudentGroup, i: int, factor: float
) -> None:
    """Multiply J of the student in lane `i` by `factor`."""
    state.residual_norm2[i] *= factor * factor
    for f in range(state.shape.axis_count):
        state.axis_components[0, f, i] *= factor
