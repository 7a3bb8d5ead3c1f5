"""Read a result in the canonical layout with h5py, which is much faster to import than xarray."""

from collections.abc import Mapping

import h5py
import numpy as np

from .layout import VariableInfo
from .result import StoredArray

# The attributes with which netCDF's conventions describe packed numbers and encoded strings.
_ENCODING_ATTRIBUTES = frozenset(
    {"scale_factor", "add_offset", "missing_value", "_Unsigned", "_Encoding"}
)
# netCDF-4 gives this prefix to a variable that has the name of a dimension but is no coordinate.
_RENAMED_VARIABLE_PREFIX = "_nc4_non_coord_"


class HDF5Store:
    """A `VariableStore` that returns the arrays of a netCDF-4 `file` exactly as they are stored."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self._open_objects: dict[str, h5py.HLObject] = {}

    def requires_decoding(self) -> bool:
        """Return whether the file uses netCDF conventions that this class does not implement."""
        for name in self._file:
            attributes = self._open_object(name).attrs
            has_fill_value = (
                "_FillValue" in attributes and not np.isnan(attributes["_FillValue"]).all()
            )
            is_encoded = has_fill_value or not _ENCODING_ATTRIBUTES.isdisjoint(attributes)
            if is_encoded or name.startswith(_RENAMED_VARIABLE_PREFIX):
                return True
        # The classic data model stores strings as arrays of characters.
        return "_nc3_strict" in self._file.attrs

    def describe_variables(self) -> dict[str, VariableInfo]:
        objects = {name: self._open_object(name) for name in self._file}
        datasets = {name: item for name, item in objects.items() if isinstance(item, h5py.Dataset)}
        names_by_id = {dataset.id: name for name, dataset in datasets.items()}
        variables = {}
        for name, dataset in datasets.items():
            if "DIMENSION_LIST" in dataset.attrs:  # It refers to the coordinate of each axis.
                dimensions = tuple(
                    names_by_id[h5py.h5r.dereference(references[0], self._file.id)]
                    for references in dataset.attrs["DIMENSION_LIST"]
                )
            elif not dataset.ndim:
                dimensions = ()
            elif b"not a netCDF variable" in dataset.attrs["NAME"]:
                continue  # It is the placeholder for a dimension without a coordinate.
            else:
                dimensions = (name,)
            variables[name] = VariableInfo(dimensions, dataset.shape, dataset.dtype)
        return variables

    def read_array(self, name: str, selection: Mapping[str, slice]) -> StoredArray:
        """Read a hyperslab of `name`. `selection` must have the stored dimensions, in order."""
        dataset = self._open_object(name)
        if dataset.dtype.kind == "O":
            dataset = dataset.asstr()
        return np.asarray(dataset[tuple(selection.values()) or ...])

    def _open_object(self, name: str) -> h5py.HLObject:
        """Return the dataset or group `name`. It is cached, since opening it is slow."""
        if name not in self._open_objects:
            self._open_objects[name] = self._file[name]
        return self._open_objects[name]
