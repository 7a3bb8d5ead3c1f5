"""Read a result in any layout or encoding through xarray.

This module imports xarray and pandas, so `psim run` and `psim show` must import it only on demand.
"""

from collections.abc import Mapping

import numpy as np
import xarray

from .layout import VariableInfo
from .result import StoredArray, StoredValue

# The dtype that psim writes, by `dtype.kind`.
_CANONICAL_DTYPES = {"f": np.dtype(float), "U": np.dtype(object)}


class XarrayStore:
    """A `VariableStore` that presents `dataset` in the canonical layout, with α ascending.

    Only the requested hyperslab of a lazily opened file is loaded. With `convert_dtypes`, floats
    become float64 and strings become objects, as in a file that psim has written.
    """

    def __init__(self, dataset: xarray.Dataset, convert_dtypes: bool = False) -> None:
        if "alpha" in dataset.dims and (np.diff(dataset["alpha"].values) < 0).any():
            dataset = dataset.sortby("alpha")
        self._dataset = dataset
        self._dtype_conversions = _CANONICAL_DTYPES if convert_dtypes else {}

    def describe_variables(self) -> dict[str, VariableInfo]:
        return {
            str(name): VariableInfo(
                tuple(map(str, variable.dims)), variable.shape, self._get_dtype(variable)
            )
            for name, variable in self._dataset.variables.items()
        }

    def read_array(self, name: str, selection: Mapping[str, slice]) -> StoredArray:
        """Read a hyperslab of `name`, transposed and broadcast to the dimensions of `selection`."""
        variable = self._dataset.variables[name]
        sizes = {
            dimension: len(range(self._dataset.sizes.get(dimension, 1))[dimension_slice])
            for dimension, dimension_slice in selection.items()
        }
        values = variable.isel(selection, missing_dims="ignore").load().set_dims(sizes).values
        # A broadcast array is read-only, and users expect to be able to modify what they load.
        return np.require(values, self._get_dtype(variable), "W")

    def _get_dtype(self, variable: xarray.Variable) -> np.dtype[StoredValue]:
        """Return the dtype in which `read_array` returns `variable`."""
        return self._dtype_conversions.get(variable.dtype.kind, variable.dtype)
