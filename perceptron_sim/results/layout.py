"""Interpret named dimensions as a result: which points, students and α does it contain?

A user may have sliced a result with xarray, which does not update the attribute `spec`. The
coordinates are therefore authoritative, and the spec is rewritten to match them.

In the canonical layout, which psim writes, α is ascending and each variable has the leading
dimensions (the swept options, or `point` in a shard) followed by its trailing dimensions in the
order of `schema.DIMENSIONS`. Converting any other layout to it is left to xarray.
"""

import math
import tomllib
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from ..errors import BadInput
from ..hashing import compute_digest
from ..model.parts import PARAMETERS
from . import schema
from .result import Attributes, ResultHeader, StoredArray, StoredValue, StudentIndices, SweepAxes

# The number of student indices that are read at once, which bounds the memory to 32 MiB.
_READ_CHUNK_ELEMENTS = 2**22
# The dimensions whose coordinates can be a subset of 0, 1, … after slicing.
_LABELED_DIMENSIONS = ("unit", "teacher_unit", "other_unit", "task", "condition", "component")


class VariableInfo(NamedTuple):
    """The description of a stored variable, without its values."""

    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[StoredValue]


class VariableStore(Protocol):
    """A source of named arrays: `HDF5Store` or `XarrayStore`."""

    def describe_variables(self) -> dict[str, VariableInfo]:
        """Return the description of every variable, including the coordinates."""

    def read_array(self, name: str, selection: Mapping[str, slice]) -> StoredArray:
        """Read a hyperslab of the variable `name`.

        `selection` maps each dimension of the returned array, in order, to the slice to read.
        """


class ResultLayout:
    """The structure of a result. It keeps no reference to the store, so it outlives an open file.

    Attributes:
        header: The spec and the metadata, updated to match the coordinates.
        leading_dimensions: The dimensions that enumerate the points.
        is_resampled: Whether the number of students differs from that of the original run, so that
            the stored means and standard errors are out of date.

    Raises:
        BadInput: The variables are no valid result. The message begins with `source_name`.
    """

    def __init__(self, attributes: Attributes, store: VariableStore, source_name: object) -> None:
        self.attributes = attributes
        self.header = _parse_header(attributes, source_name)
        self.variables = store.describe_variables()
        self.dimension_sizes = {
            dimension: size
            for variable in self.variables.values()
            for dimension, size in zip(variable.dimensions, variable.shape, strict=True)
        }
        self._original_sweep_axes = self.header.sweep_axes
        self._has_students = "student" in self.variables or "student" in self.dimension_sizes
        self._validate_coordinates(source_name)
        self._validate_not_broadcast(source_name)

        self._is_point_list = "point" in self.dimension_sizes and bool(self.header.shard)
        self.leading_dimensions = self._find_leading_dimensions()
        self.leading_shape = tuple(self.dimension_sizes[name] for name in self.leading_dimensions)
        if self._is_point_list:
            self.point_indices = self._read_coordinate(store, "point")
        else:
            self.point_indices = np.arange(math.prod(self.leading_shape))
        self.student_indices = self._read_student_indices(store)
        self.coordinate_labels = {
            name: self._read_coordinate(store, name)
            for name in _LABELED_DIMENSIONS
            if name in self.variables and name not in self._original_sweep_axes
        }
        self.is_resampled = (
            "eps_g" in self.variables
            and not self.header.shard
            and len(self.student_indices) != self.header.spec.get("students", 0)
        )
        self._update_header(store)

    @property
    def is_complete(self) -> bool:
        """Whether the datasets that every result has, or every simulation, are still present."""
        is_simulation = bool(self.header.spec.get("students"))
        return "examples" in self.variables and (not is_simulation or "eps_g_sem" in self.variables)

    @property
    def is_canonical(self) -> bool:
        """Whether α is ascending and all variables have their dimensions as psim writes them."""
        alphas = self.header.spec["alphas"]
        return alphas == sorted(alphas) and all(
            self.variables[name].dimensions
            == (*self.leading_dimensions, *self.get_trailing_dimensions(name))
            for name in self._get_data_variable_names()
        )

    def get_dataset_names(self) -> list[str]:
        """Return the names of the variables that have more than one value for each point."""
        names = self._get_data_variable_names()
        return [name for name in names if self.get_trailing_dimensions(name)]

    def get_trailing_dimensions(self, name: str) -> tuple[str, ...]:
        """Return the canonical dimensions of the variable `name` after the leading ones.

        They include `student`, `alpha` or `condition` even if a scalar selection has dropped it.
        """
        spec = self.header.spec
        observable, statistic = schema.split_dataset_name(name)
        is_curve = name not in self._original_sweep_axes and (
            bool(statistic) or f"{name}_mean" in self.variables or name in schema.OBSERVABLES
        )
        dimensions = set(self.variables[name].dimensions)
        if observable == "passage" and "passage" in spec:
            dimensions.add("condition")
        elif is_curve or name in ("examples", "eps_g_theory_error"):
            dimensions.add("alpha")
        is_per_student = (
            (is_curve and not statistic)
            or (name in ("teacher", "weights") and spec.get("save_weights"))
            or name in ("student_seed", "student_index")
        )
        if is_per_student and self._has_students:
            dimensions.add("student")
        dimensions -= {"point", *self._original_sweep_axes}
        return tuple(dimension for dimension in schema.DIMENSIONS if dimension in dimensions)

    def _get_data_variable_names(self) -> list[str]:
        """Return the names of the variables that are not the coordinate of a dimension."""
        coordinate_names = {*schema.DIMENSIONS, *self.leading_dimensions}
        return [name for name in self.variables if name not in coordinate_names]

    def _validate_coordinates(self, source_name: object) -> None:
        """Reject a slice that is empty, or that no longer identifies its models and students."""
        if "alpha" not in self.variables:
            raise BadInput(f"{source_name} has no alpha coordinate; select it without drop=True")
        for dimension, size in self.dimension_sizes.items():
            if size == 0:
                raise BadInput(f"{source_name} is empty: its dimension {dimension} has size 0")
        for name in self._original_sweep_axes:
            if name not in self.variables:
                raise BadInput(
                    f"{source_name} has no coordinate for the swept option {name}; "
                    "select it without drop=True"
                )
        if "eps_g" in self.variables and not self._has_students:
            raise BadInput(f"in {source_name}, eps_g has no student dimension; use eps_g_mean")

    def _validate_not_broadcast(self, source_name: object) -> None:
        """Reject statistics that depend on the student, and parameters that depend on α."""
        for name, variable in self.variables.items():
            is_student_independent = bool(schema.split_dataset_name(name)[1]) or name == "examples"
            # The teacher vector, or a rule's state (which has a mean), can have an option's name.
            is_parameter = (
                name in (*PARAMETERS, *schema.NON_MODEL_COLUMNS)
                and name != "teacher"
                and f"{name}_mean" not in self.variables
            )
            is_invalid_dimension = {"student": is_student_independent, "alpha": is_parameter}
            for dimension in variable.dimensions:
                if is_invalid_dimension.get(dimension):
                    raise BadInput(
                        f"in {source_name}, {name} has been broadcast over {dimension}, "
                        "as `where` does; select with sel or isel"
                    )

    def _find_leading_dimensions(self) -> list[str]:
        """Return any dimensions that the user has added, then the remaining swept options."""
        if self._is_point_list:
            return ["point"]
        known_dimensions = {*schema.DIMENSIONS, *self._original_sweep_axes}
        added = [name for name in self.dimension_sizes if name not in known_dimensions]
        return added + [name for name in self._original_sweep_axes if name in self.dimension_sizes]

    def _read_coordinate(self, store: VariableStore, name: str) -> StoredArray:
        """Read the coordinate `name`. A scalar coordinate becomes an array of length 1."""
        selection = dict.fromkeys(self.variables[name].dimensions, slice(None))
        return np.atleast_1d(store.read_array(name, selection))

    def _read_student_indices(self, store: VariableStore) -> StudentIndices:
        """Return the coordinate `student`, as a range if it is consecutive."""
        student_count = self.dimension_sizes.get("student", 0)
        if "student" not in self.variables:
            return range(student_count)
        if not student_count:  # The coordinate is a scalar.
            return self._read_coordinate(store, "student")
        first_index = int(store.read_array("student", {"student": slice(1)})[0])
        for start in range(0, student_count, _READ_CHUNK_ELEMENTS):
            chunk = store.read_array(
                "student", {"student": slice(start, start + _READ_CHUNK_ELEMENTS)}
            )
            if not np.array_equal(chunk, np.arange(len(chunk)) + first_index + start):
                return self._read_coordinate(store, "student")
        return range(first_index, first_index + student_count)

    def _update_header(self, store: VariableStore) -> None:
        """Make the spec match the coordinates, and give a partial result a new `model_hash`.

        The new hash keeps a slice from being mistaken for the full result of its configuration.
        """
        spec, metadata = self.header.spec, self.header.metadata
        original_digest, is_complete = compute_digest(spec), self.is_complete
        spec["alphas"] = self._read_coordinate(store, "alpha").tolist()
        if not self._is_point_list:
            self._update_sweep(store)
        if self.is_resampled:
            spec["students"] = len(self.student_indices)
        if compute_digest(spec) != original_digest or not is_complete:
            metadata["model_hash"] = compute_digest((metadata["model_hash"], spec))

    def _update_sweep(self, store: VariableStore) -> None:
        """Make the spec sweep the leading dimensions, and fix the options that are now scalars."""
        spec = self.header.spec
        sweep_axes: SweepAxes = {}
        for name in self.leading_dimensions:
            if name in self.variables:
                sweep_axes[name] = self._read_coordinate(store, name).tolist()
            else:
                sweep_axes[name] = list(range(self.dimension_sizes[name]))
            spec.pop(name, None)
        for name in self._original_sweep_axes:
            if name not in sweep_axes:
                # If an option of this name has an attribute, the sweep was over a rule's parameter.
                is_rule_parameter = name not in PARAMETERS or name in self.attributes
                section = spec.setdefault("set", {}) if is_rule_parameter else spec
                section[name] = self._read_coordinate(store, name).item(0)
        if list(sweep_axes.items()) != list(self._original_sweep_axes.items()):
            # They are indexed by the original points. The table still has each point's values.
            spec.pop("point_defaults", None)
        spec.pop("sweep", None)
        if sweep_axes:
            spec["sweep"] = sweep_axes


def _parse_header(attributes: Attributes, source_name: object) -> ResultHeader:
    """Extract the spec and the metadata from a result's global `attributes`."""
    if "psim_format" not in attributes or "spec" not in attributes:
        raise BadInput(
            f"{source_name} is not a psim result: it lacks the attribute psim_format or spec"
        )
    if attributes["psim_format"] > schema.FORMAT_VERSION:
        raise BadInput(
            f"{source_name} has format {attributes['psim_format']}, which is newer than this "
            f"psim's ({schema.FORMAT_VERSION}); upgrade psim"
        )
    metadata = {
        name: attributes[name]
        for name in schema.METADATA_ATTRIBUTES
        if name in attributes and name not in ("spec", "checksum")
    }
    return ResultHeader(tomllib.loads(attributes["spec"]), metadata)
