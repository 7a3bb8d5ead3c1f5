"""Linear maps from a student to a derived one, such as its average or its state in a new task."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..arrays import Array, Indices
from .definitions import format_task_state_name
from .model import Model
from .order_parameters import OrderParameters, triangularize_rows


class StateTransform(NamedTuple):
    """A linear map of a student's vectors and scalars. All that it does not name is unchanged.

    Its arrays have leading dimensions, such as [α], that broadcast against those of the students.

    Attributes:
        vector_coefficients: The new J is Σ_V vector_coefficients[V] · V over a unit's vectors V.
        scalar_coefficients: The new scalar `a` of a unit is Σ_b scalar_coefficients[a][b] · b over
            its old scalars `b`, which are named as in `StepGraph.scalar_names`.
        rotation: The new axes in the coordinates of the old ones, as […, new axis, old axis].
    """

    vector_coefficients: Mapping[str, Array] = {}
    scalar_coefficients: Mapping[str, Mapping[str, Array]] = {}
    rotation: Array | None = None

    @classmethod
    def stack_per_student(
        cls, transforms: "Sequence[StateTransform]", model_indices: Indices
    ) -> "StateTransform":
        """Return one transform that applies `transforms[model_indices[s]]` to each student s.

        Its arrays have a new first dimension for the students. A single transform is returned
        unchanged, since it broadcasts.
        """
        if len(transforms) == 1:
            return transforms[0]

        def stack_arrays(arrays: Sequence[Array | None]) -> Array:
            return np.array(arrays)[model_indices]

        def stack_coefficients(mappings: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
            return {
                name: stack_arrays([mapping[name] for mapping in mappings]) for name in mappings[0]
            }

        vector_mappings, scalar_mappings, rotations = zip(*transforms, strict=True)
        return cls(
            vector_coefficients=stack_coefficients(vector_mappings),
            scalar_coefficients={
                name: stack_coefficients([mapping[name] for mapping in scalar_mappings])
                for name in scalar_mappings[0]
            },
            rotation=None if rotations[0] is None else stack_arrays(rotations),
        )

    def transform_vectors(self, model: Model, vectors: Array) -> Array:
        """Return the new J as […, unit, component], from all `vectors` as […, vector, component].

        Row v·K + k of `vectors` is vector v of unit k.
        """
        names = model.step.vector_names
        vectors_by_name = dict(zip(names, np.split(vectors, len(names), axis=-2), strict=True))
        terms = [
            coefficient[..., None, None] * vectors_by_name[name]
            for name, coefficient in self.vector_coefficients.items()
        ]
        return sum(terms[1:], terms[0]) if terms else vectors_by_name[names[0]]

    def transform_scalars(self, model: Model, bias: Array, state: Array) -> tuple[Array, Array]:
        """Return the new `bias` as […, unit] and the new `state` as […, state variable, unit]."""
        names = model.step.scalar_names
        old_scalars = np.concatenate([bias[..., None, :], state], axis=-2)
        new_scalars = old_scalars.copy()
        for name, coefficients in self.scalar_coefficients.items():
            new_scalars[..., names.index(name), :] = sum(
                coefficient[..., None] * old_scalars[..., names.index(source), :]
                for source, coefficient in coefficients.items()
            )
        return new_scalars[..., 0, :], new_scalars[..., 1:, :]

    def transform_state(self, model: Model, students: OrderParameters) -> OrderParameters:
        """Apply `rotation` and `scalar_coefficients` to `students`, keeping all their vectors."""
        bias, state = self.transform_scalars(model, students.bias, students.state)
        axis_components = students.axis_components
        if self.rotation is not None:
            axis_components = axis_components @ self.rotation.mT
        return students._replace(axis_components=axis_components, bias=bias, state=state)

    def transform_for_evaluation(self, model: Model, students: OrderParameters) -> OrderParameters:
        """Apply the full transform to `students`, and return them without auxiliary vectors."""
        students = self.transform_state(model, students)
        if not self.vector_coefficients:
            return students.select_weights()
        axis_components = self.transform_vectors(model, students.axis_components)
        residuals = self.transform_vectors(model, students.residual_factor)
        return students._replace(
            axis_components=axis_components, residual_factor=triangularize_rows(residuals)
        )


def build_task_switch_transform(
    model: Model, switch_counts: float | Sequence[float]
) -> StateTransform:
    """Return the transform that advances a student by `switch_counts` tasks, cyclically.

    It rotates the new task's teacher onto the first axes, and shifts the copies of each per-task
    state variable, such as the second-layer weights. A sequence gives a leading dimension.
    """
    task_count = model.parameters.tasks
    shifts = np.array(switch_counts, np.intp) % task_count
    scalar_coefficients = {}
    for state in model.step.states:
        if state.is_per_task:
            names = [format_task_state_name(state.name, offset) for offset in range(task_count)]
            for new_offset, new_name in enumerate(names):
                source_offsets = (new_offset + shifts) % task_count
                scalar_coefficients[new_name] = {
                    old_name: 1.0 * (source_offsets == old_offset)
                    for old_offset, old_name in enumerate(names)
                }
    unit_rotations = _compute_task_rotations(task_count, model.parameters.similarity)
    rotations = np.asarray(np.kron(unit_rotations, np.eye(model.parameters.teacher_units)), float)
    return StateTransform(scalar_coefficients=scalar_coefficients, rotation=rotations[shifts])


def _compute_task_rotations(task_count: int, similarity: float) -> Array:
    """Return the rotations that map each task's teacher to that of task 0, as [task, axis, axis].

    The axes are those of one teacher unit, and any two tasks have the overlap `similarity`. In the
    symmetric frame, whose task vectors are the rows of the square root of their Gram matrix, each
    rotation is a cyclic shift of the axes. A reflection maps that frame to the model's, in which
    task 0 is the first axis.
    """
    # The Gram matrix has these eigenvalues for the differences of tasks and for their sum.
    eigenvalues = [1 - similarity, 1 + (task_count - 1) * similarity]
    difference_scale, sum_scale = np.sqrt(np.maximum(eigenvalues, 0))
    identity = np.eye(task_count)
    # This is task 0 plus the first axis, so the reflection about it exchanges the two.
    bisector = (1 + difference_scale) * identity[0] + (sum_scale - difference_scale) / task_count
    reflection = 2 * np.outer(bisector, bisector) / (bisector @ bisector) - identity
    rotations = (
        reflection @ np.roll(identity, task, axis=1) @ reflection for task in range(1, task_count)
    )
    return np.array([identity, *rotations])


def compute_auxiliary_errors(
    models: Sequence[Model],
    model_indices: Indices,
    alphas: Array,
    compute_eps_g: Callable[[StateTransform], Array],
) -> dict[str, Array]:
    """Return the errors that parts registered with `add_auxiliary_error`, by name.

    An error for which the part returns a list of transforms has an additional last dimension.

    Args:
        models: Models that have the same active parts.
        model_indices: The index into `models` of each student.
        alphas: The α at which the students are evaluated.
        compute_eps_g: Returns ε_g of the students after applying a transform to them.
    """

    def compute_error(model_transforms: Sequence[StateTransform]) -> Array:
        return compute_eps_g(StateTransform.stack_per_student(model_transforms, model_indices))

    errors = {}
    for name, get_transforms in models[0].auxiliary_errors.items():
        results = [get_transforms(model, alphas) for model in models]
        transform_lists = (
            [result] if isinstance(result, StateTransform) else result for result in results
        )
        columns = [*map(compute_error, zip(*transform_lists, strict=True))]
        is_single = isinstance(results[0], StateTransform)
        errors[name] = columns[0] if is_single else np.stack(columns, axis=-1)
    return errors
