"""Read the variables of a result, with the points of its sweep flattened onto one axis."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from . import schema
from .layout import ResultLayout, VariableStore
from .moments import compute_moments
from .result import Result, StoredArray, Variable, compute_swept_values


class ResultReader(NamedTuple):
    """An open result: the `store` that has its values, and the `layout` that interprets them."""

    layout: ResultLayout
    store: VariableStore

    def read_result(self, dataset_names: Iterable[str] | None = None) -> Result:
        """Read the header, the table and the datasets `dataset_names`, by default all of them."""
        layout = self.layout
        if dataset_names is None:
            dataset_names = layout.get_dataset_names()
        datasets = {
            name: Variable(layout.get_trailing_dimensions(name), self.read_variable(name))
            for name in dataset_names
        }
        return Result(
            layout.header.spec,
            layout.header.metadata,
            layout.point_indices,
            layout.student_indices,
            self._read_table(),
            datasets,
            layout.coordinate_labels,
        )

    def read_variable(
        self, name: str, points: range | None = None, students: slice = slice(None)
    ) -> StoredArray:
        """Read the variable `name` as [point, *trailing dimensions].

        A mean or a standard error is recomputed if the user has selected a subset of the students.

        Args:
            points: Positions among this result's points, by default all. They must form a
                hyperslab of the leading dimensions.
            students: Positions on the dimension `student`, if the variable has it.
        """
        layout = self.layout
        observable, statistic = schema.split_dataset_name(name)
        if layout.is_resampled and statistic in ("mean", "sem") and observable in layout.variables:
            curves = self.read_variable(observable, points)
            return compute_moments(curves).to_datasets(observable, curves.shape[2:])[name]
        if points is None:
            points = range(len(layout.point_indices))
        selection = self._select_points(points)
        for dimension in layout.get_trailing_dimensions(name):
            if dimension not in layout.variables[name].dimensions:
                selection[dimension] = slice(1)  # A scalar selection has dropped it.
            else:
                selection[dimension] = students if dimension == "student" else slice(None)
        values = self.store.read_array(name, selection)
        return values.reshape(len(points), *values.shape[len(layout.leading_dimensions) :])

    def _select_points(self, points: range) -> dict[str, slice]:
        """Return the slice of each leading dimension from the first to the last of `points`."""
        first, last = (np.unravel_index(points[end], self.layout.leading_shape) for end in (0, -1))
        return {
            dimension: slice(int(first[axis]), int(last[axis]) + 1)
            for axis, dimension in enumerate(self.layout.leading_dimensions)
        }

    def _read_table(self) -> dict[str, StoredArray]:
        """Return `Result.table`, from the attributes and the variables with one value per point."""
        layout = self.layout
        point_count = len(layout.point_indices)
        swept_columns = compute_swept_values(layout.header.sweep_axes, layout.point_indices)
        table = {
            name: np.full(point_count, value, object if isinstance(value, str) else None)
            for name, value in layout.attributes.items()
            if name not in schema.METADATA_ATTRIBUTES
            and not name.startswith("_")
            and isinstance(value, str | int | float)
        }
        for name in layout.variables:
            if name in swept_columns:
                table[name] = swept_columns[name]
            elif name not in schema.DIMENSIONS and not layout.get_trailing_dimensions(name):
                column = self.read_variable(name)
                is_all_nan = (column != column).all()
                if not is_all_nan:
                    table[name] = column
        if layout.is_resampled:
            table["students"] = np.full(point_count, len(layout.student_indices))
        return table | swept_columns
