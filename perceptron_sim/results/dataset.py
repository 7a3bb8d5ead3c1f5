"""Convert between a `Result` and an xarray dataset."""

import logging
from pathlib import Path

import numpy as np
import pandas
import xarray

from ..errors import BadInput
from . import schema, storage
from .layout import ResultLayout
from .reader import ResultReader
from .result import Result, StoredArray
from .xarray_store import XarrayStore

log = logging.getLogger(__name__)

# A longer range of student indices becomes a RangeIndex, which takes no memory.
_MAX_EXPANDED_RANGE_LENGTH = 10**6


def convert_result_to_dataset(result: Result) -> xarray.Dataset:
    """Return `result` as a dataset with the variables and attributes of its file."""
    variables = {}
    for name, (dimensions, data) in result.build_variables().items():
        attributes = {"long_name": schema.get_long_name(name, name in result.datasets)}
        values = _convert_range(data) if isinstance(data, range) else data
        variables[name] = (dimensions, values, attributes)
    return xarray.Dataset(variables, attrs=result.build_attributes())


def _convert_range(indices: range) -> StoredArray | pandas.RangeIndex:
    """Return `indices` in a type that xarray accepts as a coordinate."""
    if len(indices) > _MAX_EXPANDED_RANGE_LENGTH:
        return pandas.RangeIndex.from_range(indices)
    return np.array(indices)


def convert_dataset_to_result(dataset: xarray.Dataset) -> Result:
    """Return `dataset`, which may be sliced or transposed, as a result with an updated spec."""
    if not isinstance(dataset, xarray.Dataset):
        raise BadInput(
            "expected a dataset from simulate or load, or a slice of one, "
            f"got a {type(dataset).__name__}"
        )
    attributes = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in dataset.attrs.items()
    }
    store = XarrayStore(dataset)
    return ResultReader(ResultLayout(attributes, store, "this dataset"), store).read_result()


def load_dataset(path: Path, student_curves: bool | list[str] = True) -> xarray.Dataset:
    """Read the result at `path` as a dataset. `student_curves` is as in `storage.read_result`."""
    result = storage.read_result(path, student_curves=student_curves)
    if result.shard and student_curves is not True:
        log.warning("%s is only shard %d/%d of its run; see psim merge", path, *result.shard)
    return convert_result_to_dataset(result)
