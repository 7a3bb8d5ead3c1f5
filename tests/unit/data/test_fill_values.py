"""Fill values in HDF5 and netCDF files are rejected by index, and similar valid data is read."""

from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
from helpers import full

from perceptron_sim import BadInput
from perceptron_sim.data.examples import read_data
from perceptron_sim.data.source import InMemoryArrays, TableOptions

RNG = np.random.default_rng(0)
X, Y = RNG.integers(5, size=(20, 4)), RNG.integers(2, size=20)
NETCDF_TYPES = [("NETCDF3_CLASSIC", dtype) for dtype in ("i2", "i4", "f4", "f8")]
NETCDF_TYPES += [("NETCDF4", dtype) for dtype in ("i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")]


def read_content_hash(source):
    data = read_data(source, raw=False, standardize=False, table_options=TableOptions())
    return data.content_hash


def assert_reads_as(path, x):
    assert read_content_hash(Path(path)) == read_content_hash(InMemoryArrays({"x": x, "y": Y}))


def assert_rejected(path, fragment):
    with pytest.raises(BadInput) as error:
        read_content_hash(Path(path))
    assert fragment in str(error.value)


def create_hdf5():
    file = h5py.File("d.h5", "w")
    file["y"] = Y
    return file


def create_netcdf(file_format, example_count=20):
    file = netCDF4.Dataset("d.nc", "w", format=file_format)
    file.createDimension("i", example_count)
    file.createDimension("j", 4)
    file.createVariable("y", "i4", "i")[:] = Y
    return file


@pytest.mark.parametrize(
    ("dtype", "stored_value", "attribute_value"),
    [
        ("f4", -9999, -9999),
        ("f4", 1e20, np.float64(1e20)),
        (">i2", -1, [-2, -1]),
        ("u1", 255, 255),
        ("i8", -999, "-999"),
    ],
)
@pytest.mark.parametrize("attribute", ["_FillValue", "missing_value"])
def test_value_of_an_hdf5_fill_attribute_is_rejected(
    dtype, stored_value, attribute_value, attribute
):
    with create_hdf5() as file:
        file.create_dataset("x", data=X, dtype=dtype).attrs[attribute] = attribute_value
    assert_reads_as("d.h5", X)
    with h5py.File("d.h5", "r+") as file:
        file["x"][7, 2] = stored_value
    assert_rejected("d.h5", f"example 7, at [2] (counting from 0): it has its {attribute}")


@pytest.mark.parametrize(
    "options",
    [{"fillvalue": -9}, {"chunks": (5, 4)}, {"chunks": (5, 3), "compression": "gzip"}],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["i1", "f8"])
def test_unwritten_hdf5_rows_are_rejected(options, dtype):
    with create_hdf5() as file:
        file.create_dataset("x", X.shape, dtype, **options)
    assert_rejected("d.h5", "example 0, at [0]")
    with h5py.File("d.h5", "r+") as file:
        file["x"][:15] = X[:15]
    assert_rejected("d.h5", "example 15, at [0]")
    with h5py.File("d.h5", "r+") as file:
        file["x"][15:] = X[15:]
    assert_reads_as("d.h5", X)


@pytest.mark.parametrize("dtype", [h5py.string_dtype(), "S3"])
def test_unwritten_text_labels_are_rejected(dtype):
    with h5py.File("d.h5", "w") as file:
        file["x"] = X
        file.create_dataset("y", (20,), dtype)[:18] = [b"ant", b"bee"] * 9
    assert_rejected("d.h5", "y has a missing value in example 18")


@pytest.mark.parametrize(
    ("mapped_row_count", "written_row_count", "fragment"),
    [(15, 20, "example 15, at [0]"), (20, 10, "unwritten at index [10, 0]"), (20, 20, None)],
)
def test_virtual_dataset_must_be_fully_mapped_and_written(
    mapped_row_count, written_row_count, fragment
):
    with h5py.File("source.h5", "w") as file:
        file.create_dataset("x", (30, 4), int, chunks=(5, 4))[:written_row_count] = X[
            :written_row_count
        ]
    layout = h5py.VirtualLayout(X.shape, int)
    layout[:mapped_row_count] = h5py.VirtualSource("source.h5", "x", (30, 4))[:mapped_row_count]
    with create_hdf5() as file:
        file.create_virtual_dataset("x", layout)
    if fragment:
        assert_rejected("d.h5", fragment)
    else:
        assert_reads_as("d.h5", X)


@full
@pytest.mark.parametrize(("file_format", "dtype"), NETCDF_TYPES)
@pytest.mark.parametrize("example_count", [20, None], ids=["fixed", "unlimited"])
@pytest.mark.parametrize("scale", [None, 0.5])
def test_unwritten_netcdf_rows_are_rejected(file_format, dtype, example_count, scale):
    with create_netcdf(file_format, example_count) as file:
        variable = file.createVariable("x", dtype, ("i", "j"))
        variable.setncatts({"scale_factor": scale} if scale else {})
        variable[:15] = X[:15]
    assert_rejected("d.nc", "x has a missing value in example 15, at [0]")
    with netCDF4.Dataset("d.nc", "a") as file:
        file["x"][15:] = X[15:]
    assert_reads_as("d.nc", X)


def test_maximum_of_an_unsigned_dtype_is_not_mistaken_for_a_fill_value():
    images = np.where(X == 4, 255, X).astype(np.uint8)
    with create_hdf5() as file:
        file.create_dataset("x", data=images, fillvalue=0, chunks=(3, 3))
    assert_reads_as("d.h5", images)
    with create_netcdf("NETCDF4") as file:
        file.createVariable("x", "u1", ("i", "j"))[:] = images
    assert_reads_as("d.nc", images)
    uint16_images = np.where(X == 4, 65535, X)
    with create_netcdf("NETCDF4") as file:
        file.createVariable("x", "u2", ("i", "j"), fill_value=9)[:] = uint16_images
    assert_reads_as("d.nc", uint16_images)


def test_unwritten_netcdf_rows_of_uint8_are_rejected():
    with create_netcdf("NETCDF4", None) as file:
        file.createVariable("x", "u1", ("i", "j"))[:15] = X[:15]
    assert_rejected("d.nc", "example 15, at [0]")
