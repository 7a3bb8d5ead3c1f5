"""The macroscopic state of students in all engines and the theory, and its observables."""

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import Array, Indices
from ..errors import BadInput
from .geometry import compute_teacher_directions, compute_teacher_factor, factorize_initial_overlaps
from .model import Model

# Up to this number of vectors, `einsum` is faster than a stack of small matrix products.
_MAX_EINSUM_VECTORS = 4
# Any float64 times 2^±this is 0 or infinite, so clipping exponents here changes no result.
_MAX_EXPONENT = 4000


class OrderParameters(NamedTuple):
    """The coordinates of students' vectors, from which all overlaps follow, and their scalars.

    Each array has leading dimensions, such as [student, α], before those listed here. Row v·K + k
    is vector v of unit k, so the first K rows are the weights J. All vectors are divided by √N.

    Attributes:
        axis_components: The components on the model's F axes, as [vector, axis].
        residual_factor: A factor R of the Gram matrix RRᵀ of the residuals that are orthogonal to
            all axes, as [vector, vector]. The rows of J use only the first K columns.
        bias: The biases, as [unit].
        state: The state variables, as [state variable, unit].
        exponent: The true vectors and biases are 2^exponent times the stored ones. It is 0 unless
            a scale-free rule's student was rescaled to avoid overflow or underflow.
    """

    axis_components: Array
    residual_factor: Array
    bias: Array
    state: Array
    exponent: Array

    def select_index(
        self, index: slice | Indices | NDArray[np.bool_] | tuple[None, EllipsisType] | int
    ) -> "OrderParameters":
        """Apply a NumPy `index` to the leading dimensions of each array."""
        return OrderParameters(*(array[index] for array in self))

    def copy(self) -> "OrderParameters":
        return OrderParameters(*(array.copy() for array in self))

    def select_weights(self) -> "OrderParameters":
        """Return the order parameters of the weights J, without the auxiliary vectors."""
        unit_count = self.bias.shape[-1]
        return self._replace(
            axis_components=self.axis_components[..., :unit_count, :],
            residual_factor=self.residual_factor[..., :unit_count, :unit_count],
        )

    def compute_gram(self) -> Array:
        """Return the overlaps V·U/N of the vectors as […, vector, vector], ignoring `exponent`."""
        components, residuals = self.axis_components, self.residual_factor
        vector_count = residuals.shape[-1]
        if vector_count == 1:  # elementwise operations are faster still
            return (np.square(components).sum(-1) + np.square(residuals[..., 0]))[..., None]
        if vector_count <= _MAX_EINSUM_VECTORS:
            axis_gram = np.einsum("...kf,...lf->...kl", components, components)
            residual_gram = np.einsum("...kf,...lf->...kl", residuals, residuals)
            return np.asarray(axis_gram + residual_gram)
        return components @ components.mT + residuals @ residuals.mT

    def get_states_by_name(self, model: Model) -> dict[str, Array]:
        """Return each state variable of `model` by name, as […, unit]."""
        return {
            variable.name: self.state[..., index, :]
            for index, variable in enumerate(model.step.states)
        }


class StudentOverlaps(NamedTuple):
    """The input of an observable that a part adds: arrays with the leading dimensions [student, α].

    The unit dimensions are present even for a single unit. Values are NaN after a divergence.

    Attributes:
        teacher: R_km = J_k·B_m/N, as [unit, teacher unit]. It is not divided by √Q, unlike `r`.
            If `model.has_labelled_inputs`, there is no teacher, and the B_m are cluster axes.
        student: Q_kl = J_k·J_l/N, as [unit, unit].
        bias: The biases, as [unit].
        states: Each state variable by name, as [unit].
        teacher_gram: T_mn = B_m·B_n/N, as [teacher unit, teacher unit] without leading dimensions.
    """

    teacher: Array
    student: Array
    bias: Array
    states: dict[str, Array]
    teacher_gram: Array


def triangularize_rows(rows: Array) -> Array:
    """Return a lower triangular matrix whose rows have the same inner products as `rows`."""
    if rows.shape[-2] == 1:
        return np.asarray(np.linalg.norm(rows, axis=-1, keepdims=True))
    return np.asarray(np.linalg.qr(rows.mT, "r")).mT


def build_initial_order_parameters(model: Model) -> OrderParameters:
    """Return the order parameters of one student at α = 0.

    For `--r0 random` they are those of the limit N → ∞, in which r0 = 0.
    """
    parameters = model.parameters
    unit_count, teacher_unit_count = parameters.units, parameters.teacher_units
    r0 = 0.0 if isinstance(parameters.r0, str) else parameters.r0
    axis_components = np.zeros((unit_count, model.axis_count))
    residual_factor = math.sqrt(parameters.q0 * (1 - r0 * r0)) * np.eye(unit_count)
    if parameters.start:
        axis_components[:, :teacher_unit_count], residual_factor = factorize_initial_overlaps(model)
    elif r0:
        directions = compute_teacher_directions(model)[np.arange(unit_count) % teacher_unit_count]
        axis_components[:, :teacher_unit_count] = r0 * math.sqrt(parameters.q0) * directions
    return OrderParameters(
        *append_auxiliary_vectors(model, axis_components, residual_factor),
        bias=np.zeros(unit_count),
        state=build_initial_states(model),
        exponent=np.zeros(()),
    )


def build_initial_states(model: Model) -> Array:
    """Return the values of the state variables at α = 0, as [state variable, unit]."""
    values = np.zeros((len(model.step.states), model.parameters.units))
    for row, variable in zip(values, model.step.states, strict=True):
        row[:] = variable.get_initial_value(model)
    return values


def append_auxiliary_vectors(
    model: Model, axis_components: Array, residual_factor: Array
) -> tuple[Array, Array]:
    """Extend the initial `axis_components` and `residual_factor` of J to all vectors of a student.

    Row v·K + k of the results is vector v of unit k. Each auxiliary vector is 0 or a copy of J.
    """
    factors = [1.0, *(float(vector.starts_as_weights) for vector in model.step.auxiliary_vectors)]
    components = np.concatenate([factor * axis_components for factor in factors], -2)
    residuals = np.concatenate([factor * residual_factor for factor in factors], -2)
    zero_columns = np.zeros((*residuals.shape[:-1], residuals.shape[-2] - residuals.shape[-1]))
    return components, np.concatenate([residuals, zero_columns], -1)


@np.errstate(all="ignore")
def compute_overlaps(
    models: Sequence[Model], model_indices: Indices, students: OrderParameters, as_matrices: bool
) -> dict[str, Array]:
    """Return all observables of `students` except the errors, by their names in a result.

    Args:
        models: Models that have the same structure.
        model_indices: The index into `models` of each student.
        students: Order parameters with the leading dimensions [student, α].
        as_matrices: Whether to return `overlap_teacher` and `overlap_student`, and give the other
            observables a unit dimension. Otherwise there is one unit, which has `r` and `q`.
    """
    students = students.select_weights()
    gram = students.compute_gram()
    norm = np.sqrt(np.diagonal(gram, axis1=-2, axis2=-1))
    inverse_norm = 1 / np.where(norm == 0, np.inf, norm)
    has_teacher = models[0].parameters.teacher_units > 0
    curves = {}
    if has_teacher and as_matrices:
        curves["overlap_teacher"] = _compute_teacher_overlaps(models, model_indices, students)
    elif has_teacher:
        curves["r"] = students.axis_components[..., 0] * inverse_norm
    if as_matrices:
        curves["overlap_student"] = _apply_exponent(gram, 2 * students.exponent)
    else:
        curves["q"] = _apply_exponent(gram[..., 0], 2 * students.exponent)
    curves |= _compute_unit_observables(models, model_indices, students, inverse_norm)
    if not as_matrices:  # drop the dimension of the single unit
        curves = {name: array[..., 0] for name, array in curves.items()}
    return curves | _compute_derived_observables(models, model_indices, students)


def _compute_teacher_overlaps(
    models: Sequence[Model], model_indices: Indices, students: OrderParameters
) -> Array:
    """Return R_km = J_k·B_m/N as [student, α, unit, teacher unit]."""
    overlaps = students.axis_components[..., : models[0].parameters.teacher_units]
    if models[0].step.has_name("teacher_gram"):  # the teacher's units are then not the axes
        teacher_factors = np.array([*map(compute_teacher_factor, models)])
        overlaps = overlaps @ teacher_factors[model_indices, None].mT
    return _apply_exponent(overlaps, students.exponent)


def _compute_derived_observables(
    models: Sequence[Model], model_indices: Indices, students: OrderParameters
) -> dict[str, Array]:
    """Return the observables of `Part.add_observable` by name, as [student, α]."""
    curves = {name: np.empty(students.exponent.shape) for name in models[0].derived_observables}
    if not curves:
        return curves
    for model_index in np.unique(model_indices).tolist():
        model, in_model = models[model_index], model_indices == model_index
        selected = students.select_index(in_model)
        teacher_factor = compute_teacher_factor(model)
        overlaps = StudentOverlaps(
            teacher=_compute_teacher_overlaps(models, model_indices[in_model], selected),
            student=_apply_exponent(selected.compute_gram(), 2 * selected.exponent),
            bias=_apply_exponent(selected.bias, selected.exponent),
            states=selected.get_states_by_name(model),
            teacher_gram=teacher_factor @ teacher_factor.T,
        )
        for name, observable in model.derived_observables.items():
            values, expected_shape = observable.compute(model, overlaps), selected.exponent.shape
            if np.shape(values) != expected_shape:
                raise BadInput(
                    f"observable {name} returned the shape {np.shape(values)}, expected "
                    f"{expected_shape}: one number for each student and α"
                )
            curves[name][in_model] = values
    return curves


def _compute_unit_observables(
    models: Sequence[Model], model_indices: Indices, students: OrderParameters, inverse_norm: Array
) -> dict[str, Array]:
    """Return the observables with one value per unit by name, as [student, α, unit].

    They are the learnt `bias`, the cosine `d` between J and the axis of a mirror pair of clusters,
    and the recorded state variables, if the model has them. `inverse_norm` is 1/√Q, or 0 at J = 0.
    """
    first_model, observables = models[0], {}
    if first_model.step.has_name("bias_rate"):
        observables["bias"] = _apply_exponent(students.bias, students.exponent)
    if first_model.mixture.is_mirror_pair:
        eta = np.array([model.parameters.eta for model in models])[model_indices, None, None]
        centre_component = eta * students.axis_components[..., 0]
        if first_model.axis_count > 1:
            centre_component += np.sqrt(1 - eta * eta) * students.axis_components[..., 1]
        observables["d"] = centre_component * inverse_norm
    for index, variable in enumerate(first_model.step.states):
        if variable.output_name:
            observables[variable.output_name] = students.state[..., index, :]
    return observables


def _apply_exponent(array: Array, exponent: Array) -> Array:
    """Return `array` · 2^`exponent`. `exponent` has only the leading dimensions of `array`."""
    if not exponent.any():
        return array
    clipped_exponent = np.nan_to_num(exponent).clip(-_MAX_EXPONENT, _MAX_EXPONENT)
    trailing_axes = tuple(range(clipped_exponent.ndim, array.ndim))
    return np.ldexp(array, np.expand_dims(clipped_exponent.astype(np.int32), trailing_axes))
