"""A result in memory, and its conversion to the named dimensions of a file or an xarray dataset.

A point is one combination of the swept options' values. A run without a sweep has a single point.
"""

import math
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import parsing
from ..arrays import Array
from ..model.defaults import DERIVED_DEFAULTS, INITIAL_CONDITION_NAMES
from . import schema
from .identity import RunIdentity

# The types of these values are decided by the file, which h5py and tomllib read without types.
StoredValue = Any
StoredArray = NDArray[StoredValue]  # of floats, integers, or strings as objects
Attributes = dict[str, StoredValue]
Spec = dict[str, StoredValue]  # a configuration, with the keys of a config file
SweepAxes = dict[str, list[StoredValue]]  # the values of each swept option
# Consecutive indices are a range, which takes no memory however many students there are.
StudentIndices = range | NDArray[np.int64]


@dataclass
class ResultHeader:
    """The description of a result, without its arrays.

    Attributes:
        spec: The configuration. It has no seed if the result pools several.
        metadata: The provenance, under the names in `schema.METADATA_ATTRIBUTES`.
    """

    spec: Spec
    metadata: Attributes

    @property
    def format_version(self) -> int:
        return int(self.metadata["psim_format"])

    @property
    def major_version(self) -> int:
        """The major version of psim that wrote the result. Seeded curves are stable within one."""
        return int(str(self.metadata.get("psim_version", self.format_version)).partition(".")[0])

    @property
    def sweep_axes(self) -> SweepAxes:
        return self.spec.get("sweep", {})

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        """The number of values of each swept option in the full sweep, even for a shard."""
        return tuple(map(len, self.sweep_axes.values()))

    @property
    def shard(self) -> tuple[int, int] | None:
        """The shard's (index, count), or None if the result is not a shard."""
        return parsing.parse_shard(self.spec["shard"]) if "shard" in self.spec else None

    @property
    def identity(self) -> RunIdentity:
        seed = int(self.spec["seed"]) if "seed" in self.spec else None
        student_count = self.spec.get("students", 0)
        return RunIdentity(self.metadata["model_hash"], student_count, seed, self.shard)


class Variable(NamedTuple):
    """An array and the names of its dimensions."""

    dimensions: tuple[str, ...]
    data: StoredArray


class OutputVariable(NamedTuple):
    """A variable as it appears in a file or a dataset. The coordinate `student` can be a range."""

    dimensions: tuple[str, ...]
    data: StoredArray | range


@dataclass
class Result(ResultHeader):
    """A result whose arrays have the points on their first axis, however many options are swept.

    A method's argument `point` is an index on that axis.

    Attributes:
        point_indices: The flat index of each point in the full sweep. A shard has only a subset.
        student_indices: The index of each student on the dimension `student`.
        table: Columns with one value for each point, which is NaN or "" where it does not apply.
            They hold the parameters and `schema.NON_MODEL_COLUMNS`.
        datasets: The curves and other arrays. Their `dimensions` omit the first axis.
        coordinate_labels: Coordinates of dimensions such as `unit`. The default is 0, 1, ….
    """

    point_indices: NDArray[np.int64]
    student_indices: StudentIndices
    table: dict[str, StoredArray]
    datasets: dict[str, Variable]
    coordinate_labels: dict[str, StoredArray] = field(default_factory=dict)

    def __getitem__(self, name: str) -> StoredArray:
        return self.datasets[name].data

    @property
    def alpha(self) -> Array:
        return np.array(self.spec["alphas"], float)

    @property
    def observables(self) -> list[str]:
        """The names of the observables that have a mean, a standard error or a theory."""
        return schema.list_observables(self.datasets)

    @property
    def condition_indices(self) -> list[int]:
        """The indices in `spec["passage"]` of the first-passage conditions in this result."""
        all_indices = range(len(self.spec.get("passage", ())))
        return [int(index) for index in self.coordinate_labels.get("condition", all_indices)]

    def get_parameters(self, point: int) -> dict[str, StoredValue]:
        """Return the table's row for `point`, without the entries that do not apply there."""
        row = {name: column.item(point) for name, column in self.table.items()}
        # Only NaN is unequal to itself.
        return {name: value for name, value in row.items() if value == value and value != ""}

    def get_swept_values(self, point: int) -> dict[str, StoredValue]:
        return {name: self.table[name].item(point) for name in self.sweep_axes}

    def format_point_prefix(self, point: int) -> str:
        """Return a prefix such as "at lam = 0.1: " for a message, or "" if nothing is swept."""
        assignments = [f"{name} = {value}" for name, value in self.get_swept_values(point).items()]
        return f"at {', '.join(assignments)}: " if assignments else ""

    def get_valid_theory(self, name: str) -> Array:
        """Return the theory dataset `name` as [point, α], with NaN beyond `theory_holds_until`."""
        max_alphas = self.table.get("theory_holds_until", np.full(len(self.point_indices), np.inf))
        return np.where(self.alpha > max_alphas[:, None], np.nan, self[name])

    def format_failures(self, column_name: str = "failure") -> list[str]:
        """Return a message for each point that has a reason in the table's column `column_name`."""
        reasons = self.table.get(column_name, np.array([])).tolist()
        return [
            self.format_point_prefix(point) + reason
            for point, reason in enumerate(reasons)
            if reason
        ]

    def get_common_parameters(self) -> dict[str, StoredValue]:
        """Return the unswept entries of the table that are equal at all points.

        They are stored as attributes, except for `theory_holds_until`, which is always a variable.
        """
        return {
            name: column.item(0)
            for name, column in self.table.items()
            if name not in (*self.sweep_axes, "theory_holds_until")
            and (column == column[0]).all()
            and column.item(0) != ""
        }

    def get_dependent_parameters(self) -> list[str]:
        """Return the names of the parameters that differ between points without being swept."""
        excluded = {*self.get_common_parameters(), *self.sweep_axes, *schema.NON_MODEL_COLUMNS}
        return [name for name in self.table if name not in excluded]

    def get_point_defaults(self) -> dict[str, list[float]]:
        """Return the derived defaults that the spec does not state, at each point of the sweep.

        That is the value of the option `point_defaults`. A point of another shard has NaN.
        """
        explicit_names = {*self.spec, *self.sweep_axes, *self.spec.get("schedule", ())}
        point_defaults = {}
        for name in (*DERIVED_DEFAULTS, *INITIAL_CONDITION_NAMES):
            is_float_column = name in self.table and self.table[name].dtype.kind == "f"
            if is_float_column and name not in explicit_names:
                column = np.full(math.prod(self.sweep_shape), np.nan)
                column[self.point_indices] = self.table[name]
                point_defaults[name] = column.tolist()
        return point_defaults

    def build_attributes(self) -> Attributes:
        """Return the global attributes: metadata, spec as TOML, common parameters and checksum."""
        import tomli_w

        attributes = self.metadata | {"spec": tomli_w.dumps(self.spec)}
        attributes |= self.get_common_parameters()
        return attributes | {"checksum": compute_checksum(attributes)}

    def build_variables(self) -> dict[str, OutputVariable]:
        """Return the coordinates and then the data variables, with all their dimensions named."""
        variables = {
            name: OutputVariable((name,), values)
            for name, values in self._build_coordinates().items()
        }
        return variables | self._build_data_variables()

    def _get_leading_coordinates(self) -> dict[str, StoredArray]:
        """Return the coordinates of the dimensions that enumerate the points.

        They are the swept options. The points of a shard form no grid, so it has `point` instead.
        """
        if self.sweep_axes and self.shard:
            return {"point": self.point_indices}
        return {name: np.asarray(values) for name, values in self.sweep_axes.items()}

    def _build_coordinates(self) -> dict[str, StoredArray | range]:
        """Return the coordinate of each dimension."""
        coordinates: dict[str, StoredArray | range] = {**self._get_leading_coordinates()}
        coordinates["alpha"] = self.alpha
        if len(self.student_indices):
            coordinates["student"] = self.student_indices
        for dimensions, data in self.datasets.values():
            for name, size in zip(dimensions, data.shape[1:], strict=True):
                if name not in coordinates:
                    coordinates[name] = self.coordinate_labels.get(name, np.arange(size))
        return coordinates

    def _build_data_variables(self) -> dict[str, OutputVariable]:
        """Return the varying table columns and the datasets, reshaped to the leading dimensions."""
        leading_coordinates = self._get_leading_coordinates()
        leading_shape = tuple(map(len, leading_coordinates.values()))
        assert math.prod(leading_shape) == len(self.point_indices)
        common_parameters = self.get_common_parameters()
        varying_columns = {
            name: Variable((), column)
            for name, column in self.table.items()
            if name not in leading_coordinates and name not in common_parameters
        }
        return {
            name: OutputVariable(
                (*leading_coordinates, *dimensions), data.reshape(leading_shape + data.shape[1:])
            )
            for name, (dimensions, data) in (varying_columns | self.datasets).items()
        }


def compute_swept_values(sweep_axes: SweepAxes, point_indices: ArrayLike) -> dict[str, StoredArray]:
    """Return the value of each swept option at the flat grid indices `point_indices`."""
    if not sweep_axes:
        return {}
    sweep_shape = tuple(map(len, sweep_axes.values()))
    axis_indices = np.unravel_index(np.asarray(point_indices), sweep_shape)
    return {
        name: np.array(values)[indices]
        for (name, values), indices in zip(sweep_axes.items(), axis_indices, strict=True)
    }


def build_table(rows: list[dict[str, StoredValue]]) -> dict[str, StoredArray]:
    """Convert one row for each point to columns. A missing entry becomes NaN, or "" in text."""
    table = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        if any(isinstance(row.get(name), str) for row in rows):
            table[name] = np.array([str(row.get(name, "")) for row in rows], object)
        else:
            table[name] = np.array([row.get(name, math.nan) for row in rows])
    return table


def compute_checksum(attributes: Attributes) -> float:
    """Return the CRC-32 of the `attributes` that are named in `schema.CHECKSUMMED_ATTRIBUTES`.

    It is a float because classic netCDF has no unsigned 32-bit integers.
    """
    text = "\0".join(attributes.get(name, "") for name in schema.CHECKSUMMED_ATTRIBUTES)
    return float(zlib.crc32(text.encode()))
