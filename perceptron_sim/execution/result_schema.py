"""The names, dimensions and size of the datasets in a configuration's result."""

import math
from collections.abc import Iterable

import numpy as np

from ..arrays import Array
from ..config.configuration import Configuration
from ..metrics import validity
from ..results.schema import OBSERVABLES, get_observables

DimensionsByName = dict[str, tuple[str, ...]]

FLOAT_BYTES = 8  # all datasets are float64
_SUMMARIES_PER_CURVE = 3  # the mean, its standard error and the theory
_ATTRIBUTES_PER_POINT = 40  # an allowance for the parameters and other columns of the table


class ResultSchema:
    """The datasets of a result. Their dimensions exclude the leading point and student axes.

    Attributes:
        dimension_sizes: The maximum size of each dimension over all points, of all shards.
        curve_dimensions: The dimensions of each observable, and of the first-passage times.
        per_student_names: The curves that are stored for each student, and not only as means.
        vector_dimensions: The dimensions of the final weight vectors, with --save-weights.
    """

    def __init__(self, configuration: Configuration) -> None:
        models = configuration.models
        unit_count = max(model.parameters.units for model in models)
        self.dimension_sizes = {
            "alpha": len(configuration.alphas),
            "unit": unit_count,
            "other_unit": unit_count,
            "teacher_unit": max(model.parameters.teacher_units for model in models),
            "task": max(model.parameters.tasks for model in models),
            "component": max(model.parameters.n for model in models),
            "condition": len(configuration.conditions),
        }
        self.curve_dimensions = _get_curve_dimensions(configuration)
        # First-passage times are stored even with --means-only, as their mean is uninformative.
        self.per_student_names = [
            name
            for name in self.curve_dimensions
            if name == "passage" or not configuration.means_only
        ]
        self.vector_dimensions: DimensionsByName = {}
        if configuration.save_weights:
            has_unit_axis = configuration.uses_overlap_matrices
            if self.dimension_sizes["teacher_unit"]:
                self.vector_dimensions["teacher"] = (
                    ("teacher_unit", "component") if has_unit_axis else ("component",)
                )
            self.vector_dimensions["weights"] = (
                ("unit", "component") if has_unit_axis else ("component",)
            )

    def get_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of the dataset `name` for one student at one point."""
        dimensions = (self.curve_dimensions | self.vector_dimensions)[name]
        return tuple(self.dimension_sizes[dimension] for dimension in dimensions)

    def estimate_result_bytes(self, point_count: int, student_count: int) -> int:
        """Estimate the size of a result that has `student_count` students at each point."""

        def count_values(names: Iterable[str]) -> int:
            return sum(math.prod(self.get_shape(name)) for name in names)

        values_per_point = (
            student_count * count_values([*self.per_student_names, *self.vector_dimensions])
            + _SUMMARIES_PER_CURVE * count_values(self.curve_dimensions)
            + self.dimension_sizes["alpha"]  # the example counts
            + _ATTRIBUTES_PER_POINT
        )
        return FLOAT_BYTES * point_count * values_per_point


def _get_curve_dimensions(configuration: Configuration) -> DimensionsByName:
    """Return the dimensions of each curve that at least one point has, built-in ones first."""
    # Models with the same key have the same observables, so one of them suffices.
    representatives = {
        (model.step, model.mixture.is_mirror_pair, model.parameters.units > 1): model
        for model in configuration.models
    }
    observables: DimensionsByName = {}  # with the dimensions that follow alpha
    for model in representatives.values():
        for name, dimensions in get_observables(model, configuration.uses_overlap_matrices).items():
            observables[name] = dimensions or observables.get(name, ())
    last_alpha = configuration.alphas[-1]
    if any(
        not model.is_theory_only and validity.has_error_gap(model, model.floor_to_step(last_alpha))
        for model in configuration.models
    ):
        observables["eps_gap"] = ()
    curve_dimensions: DimensionsByName = {
        name: ("alpha", *observables[name])
        for name in (*OBSERVABLES, *observables)
        if name in observables
    }
    if configuration.conditions:
        curve_dimensions["passage"] = ("condition",)
    return curve_dimensions


def pad_with_nan(values: Array, shape: tuple[int, ...], leading_axis_count: int) -> Array:
    """Return `values` with the axes after the first `leading_axis_count` padded to `shape`.

    The padding is NaN, and stands for the units and components that only other points have. A unit
    axis of length 1 that `shape` lacks is removed.
    """
    if values.shape[leading_axis_count:] == shape:
        return values
    if values.ndim > leading_axis_count + len(shape):
        # The unit axis is last in a curve, and second in [student, unit, component].
        squeezed = values[..., 0] if values.shape[-1] == 1 else values[:, 0]
        return pad_with_nan(squeezed, shape, leading_axis_count)
    padded = np.full(values.shape[:leading_axis_count] + shape, np.nan)
    padded[tuple(slice(size) for size in values.shape)] = values
    return padded
