"""Open and read result files, and report a missing or damaged one as BadInput.

A file in the canonical layout is read with h5py alone, to keep the start-up of `psim run` and
`psim show` short. One that another program has transposed, squeezed, sorted by descending α,
packed or converted to classic netCDF is read through xarray.
"""

import glob
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import h5py
import numpy as np

from ..data.hdf5 import open_netcdf_store
from ..errors import BadInput
from . import schema
from .global_heap import HeapValidatingFile
from .hdf5_store import HDF5Store
from .layout import ResultLayout, VariableStore
from .reader import ResultReader
from .result import Attributes, Result, ResultHeader, StoredValue, compute_checksum

if TYPE_CHECKING:
    import xarray

_NETCDF_3_SIGNATURE = b"CDF"


def read_header(path: Path) -> ResultHeader:
    with open_result(path) as reader:
        return reader.layout.header


def read_result(path: Path, *, student_curves: bool | list[str] = True) -> Result:
    """Read the result at `path` into memory.

    Args:
        student_curves: Whether to read the per-student datasets, or the names of those to read.
            First-passage times are always read. The checksums of skipped datasets are verified.
    """
    with open_result(path) as reader:
        if student_curves is True:
            return reader.read_result()
        requested_names = ["passage", *(student_curves or ())]
        dataset_names = reader.layout.get_dataset_names()
        skipped_names = [
            name
            for name in dataset_names
            if "student" in reader.layout.get_trailing_dimensions(name)
            and name not in requested_names
        ]
        if skipped_names and not _is_netcdf_3(path):
            _verify_chunk_checksums(path, skipped_names)
        return reader.read_result(name for name in dataset_names if name not in skipped_names)


@contextmanager
def open_result(path: Path, cached_layout: ResultLayout | None = None) -> Iterator[ResultReader]:
    """Open the result at `path`, without a file lock.

    Args:
        cached_layout: What `get_cacheable_layout` returned for this file. It makes reopening the
            file several times as fast.

    Raises:
        BadInput: The file is missing, unreadable, damaged or not a result. Read errors within
            the `with` block are converted too.
    """
    if not os.path.isfile(path):
        if glob.glob(f"{glob.escape(str(path))}.*.checkpoint"):
            raise BadInput(f"{path} is missing: its run has a checkpoint, but has not finished")
        problem = "a directory, not a result file" if os.path.isdir(path) else "missing"
        raise BadInput(f"{path} is {problem}")
    try:
        with _open_reader(path, cached_layout) as reader:
            yield reader
    except BadInput:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, struct.error) as error:
        if isinstance(error, OSError) and error.errno:
            raise BadInput(f"cannot read {path}: {os.strerror(error.errno)}") from error
        if "signature not found" in str(error):
            raise BadInput(f"{path} is not an HDF5 file, so not a psim result") from error
        problem = "truncated" if "truncated" in str(error) else f"damaged ({error})"
        raise BadInput(f"{path} is {problem}; copy or compute it again") from error


def get_cacheable_layout(reader: ResultReader) -> ResultLayout | None:
    """Return the layout to pass to a later `open_result`, or None if the file requires xarray."""
    return reader.layout if isinstance(reader.store, HDF5Store) else None


@contextmanager
def _open_reader(path: Path, cached_layout: ResultLayout | None) -> Iterator[ResultReader]:
    """Open `path` with h5py if it is canonical and unencoded, and otherwise with xarray."""
    if _is_netcdf_3(path):
        import xarray

        with xarray.open_dataset(path, engine="scipy", cache=False) as dataset:
            yield _create_xarray_reader(dataset, path)
        return
    with _open_hdf5(path) as file:
        store, layout = HDF5Store(file), cached_layout
        if layout is None:
            attributes = _read_attributes(file.attrs, path)
            if not store.requires_decoding():
                layout = _build_layout(attributes, store, path)
        if layout and (layout is cached_layout or layout.is_canonical):
            yield ResultReader(layout, store)
            return
        import xarray

        with open_netcdf_store(file) as netcdf_store:
            dataset = xarray.open_dataset(netcdf_store, engine="store", cache=False)
            yield _create_xarray_reader(dataset, path)


def _is_netcdf_3(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_NETCDF_3_SIGNATURE)) == _NETCDF_3_SIGNATURE


@contextmanager
def _open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open `path` through a Python file object, which HDF5 neither locks nor shares."""
    with HeapValidatingFile(path) as stream, h5py.File(stream) as file:
        yield file


def _create_xarray_reader(dataset: "xarray.Dataset", path: Path) -> ResultReader:
    from .xarray_store import XarrayStore

    store = XarrayStore(dataset, convert_dtypes=True)
    return ResultReader(_build_layout(_read_attributes(dataset.attrs, path), store, path), store)


def _read_attributes(raw_attributes: Mapping[str, StoredValue], path: Path) -> Attributes:
    """Decode the global attributes of the file at `path`, and verify their checksum."""
    attributes = {name: _decode_attribute(value) for name, value in raw_attributes.items()}
    if "psim_format" not in attributes:
        raise BadInput(f"{path} is an HDF5 file, but not a psim result")
    # A newer format may define the checksum differently. `ResultLayout` rejects such a file.
    is_verifiable = attributes["psim_format"] <= schema.FORMAT_VERSION and "checksum" in attributes
    if is_verifiable and attributes["checksum"] != compute_checksum(attributes):
        raise ValueError("its attributes do not match their checksum")
    return attributes


def _decode_attribute(value: StoredValue) -> StoredValue:
    """Return an attribute as a Python number, string or list. netCDF stores arrays and bytes."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, bytes):
        return value.decode()
    return "" if isinstance(value, h5py.Empty) else value


def _build_layout(attributes: Attributes, store: VariableStore, path: Path) -> ResultLayout:
    """Return the layout of the file at `path`. In format 1, a lack of `examples` means damage."""
    layout = ResultLayout(attributes, store, path)
    if layout.header.format_version == 1 and "examples" not in layout.variables:
        raise ValueError("its dataset examples is missing")
    return layout


def _verify_chunk_checksums(path: Path, dataset_names: list[str]) -> None:
    """Read and discard each chunk of `dataset_names`, so that HDF5 verifies its checksum."""
    with _open_hdf5(path) as file:
        for name in dataset_names:
            dataset = file[name]
            if dataset.fletcher32:
                for chunk_slices in dataset.iter_chunks():
                    dataset[chunk_slices]
