"""Reject the elements that HDF5 and netCDF files mark as missing, or that were never written."""

from collections.abc import Hashable, Mapping

import h5py
import numpy as np
from numpy.typing import NDArray

from .hdf5 import Mask, find_unwritten

_FILL_ATTRIBUTES = ("_FillValue", "missing_value")
# What netCDF stores where nothing was written, by NumPy's kind and item size. By its convention
# the one-byte types have no such value, since data such as images use their full range.
_NETCDF_DEFAULT_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


def check_hdf5_fill(dataset: h5py.Dataset, array: NDArray[np.generic], name: str) -> None:
    """Raise ValueError if `array`, the content of `dataset`, has an unwritten or filled element."""
    check_written(dataset, array.shape, name)
    fill_values = _get_attribute_fills(dataset.attrs)
    # Zero is HDF5's default, and ordinary data wherever it has storage.
    if array.dtype.kind in "iufOS" and dataset.fillvalue:
        fill_values["the dataset's fill value"] = dataset.fillvalue
    _check_values(array, fill_values, name)


def check_netcdf_fill(
    array: NDArray[np.generic], attributes: Mapping[Hashable, object], name: str
) -> None:
    """Raise ValueError if `array`, a netCDF variable before unpacking, has a filled element."""
    fill_values = _get_attribute_fills(attributes)
    default_fill = _NETCDF_DEFAULT_FILLS.get(array.dtype.str[1:])
    # xarray adds a _FillValue to floats as it saves them, and keeps any default fill among them.
    if default_fill and ("_FillValue" not in attributes or array.dtype.kind == "f"):
        fill_values["netCDF's default fill value"] = default_fill
    _check_values(array, fill_values, name)


def check_written(dataset: h5py.Dataset, shape: tuple[int, ...], name: str) -> None:
    """Raise ValueError unless all elements of `shape` have storage in `dataset`.

    A netCDF variable's `shape` exceeds its dataset's if it ends before an unlimited dimension does.
    """
    is_unwritten = find_unwritten(dataset)
    if dataset.ndim > len(shape):  # classic netCDF has a dimension for the characters of text
        is_unwritten = is_unwritten[..., 0]
    if shape != is_unwritten.shape:
        padding = [(0, excess) for excess in np.subtract(shape, is_unwritten.shape)]
        is_unwritten = np.pad(is_unwritten, padding, constant_values=True)
    _reject_missing(is_unwritten, name, "it was never written")


def _get_attribute_fills(attributes: Mapping[Hashable, object]) -> dict[str, object]:
    """Return the fill values that `attributes` declare, by their description for a message."""
    return {f"its {key}": attributes[key] for key in _FILL_ATTRIBUTES if key in attributes}


def _check_values(array: NDArray[np.generic], fill_values: dict[str, object], name: str) -> None:
    """Reject any of `fill_values`, which maps a description to one value or several."""
    if array.dtype.kind in "OSU":
        array, fill_values = _encode_text(array), fill_values | {"the fill value of text": ""}
    for description, values in fill_values.items():
        for value in np.ravel(np.asarray(values)):
            _reject_missing(_find_equal(array, value), name, f"it has {description}, '{value}'")


def _find_equal(array: NDArray[np.generic], value: object) -> Mask:
    """Return the mask `array == value`, for an attribute `value` whose type may differ."""
    if array.dtype.kind == "S":
        return array == _encode_text(np.asarray(value))
    if isinstance(value, str | bytes):
        try:
            value = float(value)
        except ValueError:  # a word such as "none"
            return np.zeros(array.shape, bool)
    with np.errstate(over="ignore"):  # the float64 1e20 must match a float32 that stores it
        return array == np.asarray(value, array.dtype if array.dtype.kind == "f" else None)


def _encode_text(array: NDArray[np.generic]) -> NDArray[np.bytes_]:
    """Return the elements of `array` as UTF-8 byte strings."""
    items = (item if isinstance(item, bytes) else str(item).encode() for item in array.flat)
    return np.array([*items], bytes).reshape(array.shape)


def _reject_missing(is_missing: Mask, name: str, cause: str) -> None:
    """Raise ValueError for the first element of the array `name` that `is_missing` marks."""
    if is_missing.any():
        is_missing = np.atleast_1d(is_missing)
        example, *index = map(int, np.unravel_index(is_missing.argmax(), is_missing.shape))
        location = f"example {example}, at {index}" if index else f"example {example}"
        raise ValueError(
            f"{name} has a missing value in {location} (counting from 0): {cause}; "
            "write the value, or remove the example"
        )
