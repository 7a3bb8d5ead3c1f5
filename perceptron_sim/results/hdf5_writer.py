"""Write a result as HDF5 that is valid netCDF-4, with checksums on its structure and its data."""

import math
from collections.abc import Callable, Iterable
from typing import BinaryIO, NamedTuple

import h5py
import numpy as np

from . import schema
from .result import Result, StoredArray

# The maximum number of elements in a chunk (1 MiB of float64). Each chunk has a checksum.
_CHUNK_ELEMENTS = 2**17


class DatasetBlock(NamedTuple):
    """The `values` of one hyperslab of a dataset. `slices` may omit the last dimensions."""

    dataset_name: str
    slices: tuple[slice, ...]
    values: StoredArray


def write_result(
    result: Result, file: BinaryIO, blocks: Iterable[DatasetBlock] | None = None
) -> None:
    """Write `result` to `file`.

    Through a Python file object HDF5 takes no locks, and a full disk raises OSError instead of
    crashing the process.

    Args:
        blocks: The values of the datasets, if they are streamed. `result.datasets` then provides
            only the shapes and dtypes.
    """
    import h5netcdf

    guarded_file = _DeferredErrorFile(file)
    variables = result.build_variables()
    dimension_sizes = {
        name: len(values)
        for name, (dimensions, values) in variables.items()
        if dimensions == (name,)
    }
    with h5py.File(guarded_file, "w", track_order=True, libver=("v110", "v110")) as hdf5_file:
        with h5netcdf.File(hdf5_file, "w") as netcdf_file:
            netcdf_file.dimensions = dimension_sizes
            for name, (dimensions, values) in variables.items():
                options = _get_storage_options(values)
                variable = netcdf_file.create_variable(name, dimensions, **options)
                variable.attrs["long_name"] = schema.get_long_name(name, name in result.datasets)
        for name, (_, values) in variables.items():
            if blocks is None or name not in result.datasets:
                _write_values(hdf5_file[name], values)
        for block in blocks or ():
            hdf5_file[block.dataset_name][block.slices] = block.values
            if guarded_file.error:
                break
        # h5py stores scalar attributes as scalars, whereas h5netcdf would store arrays.
        hdf5_file.attrs.update(result.build_attributes())
    if guarded_file.error:
        raise guarded_file.error


def _write_values(dataset: h5py.Dataset, values: StoredArray | range) -> None:
    """Fill `dataset` with `values`. A range is expanded one chunk at a time, to bound memory."""
    if isinstance(values, range):
        for start in range(0, len(values), _CHUNK_ELEMENTS):
            chunk = values[start : start + _CHUNK_ELEMENTS]
            dataset[start : start + _CHUNK_ELEMENTS] = np.arange(chunk.start, chunk.stop)
    else:
        dataset[...] = values.astype(object) if values.dtype.kind == "U" else values


def _get_storage_options(values: StoredArray | range) -> dict[str, object]:
    """Return the dtype, chunk shape and filters for `values`, as keywords of `create_variable`."""
    if isinstance(values, range):
        chunk_shape = (min(len(values), _CHUNK_ELEMENTS),)
        options = {"dtype": np.int64, "chunks": chunk_shape, "fletcher32": True}
        if len(values) > _CHUNK_ELEMENTS:  # Consecutive integers compress to almost nothing.
            options |= {"compression": "gzip", "compression_opts": 1, "shuffle": True}
        return options
    if values.dtype.kind in "OU":
        return {"dtype": h5py.string_dtype()}
    if not values.ndim:  # HDF5 has no chunks for a scalar, and therefore no checksum.
        return {"dtype": values.dtype}
    return {"dtype": values.dtype, "chunks": _choose_chunk_shape(values.shape), "fletcher32": True}


def _choose_chunk_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a chunk shape of at most `_CHUNK_ELEMENTS` that spans the last axes of `shape` first.

    An axis that does not fit is divided evenly, since HDF5 stores a partial chunk at full size.
    """
    chunk_shape: list[int] = []
    max_length = _CHUNK_ELEMENTS
    for size in reversed(shape):
        chunk_count = math.ceil(size / max(max_length, 1))
        chunk_shape.insert(0, math.ceil(size / chunk_count))
        max_length //= size
    return tuple(chunk_shape)


class _DeferredErrorFile:
    """A file wrapper that stores the first OSError in `error` instead of raising it.

    HDF5 cannot close a file after an I/O error, so the caller raises it once the file is closed.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Callable[..., object]:
        method = getattr(self.file, name)

        def call_deferring_error(*arguments: object) -> object:
            try:
                return method(*arguments)
            except OSError as error:
                self.error = self.error or error
                return 0

        return call_deferring_error
