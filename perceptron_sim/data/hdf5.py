"""Open HDF5 files without file locks, and find the elements that were never written."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import h5py
import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import xarray

Mask = NDArray[np.bool_]


def open_unlocked(path: Path) -> h5py.File:
    """Open an HDF5 file for reading without `flock`, which some network file systems lack.

    The targets of its external links and virtual datasets inherit the setting. HDF5 rejects
    `locking=False` for a file that this process has open with locking, but compares only files of
    the same driver: hence "stdio" rather than the default driver.
    """
    for file_id in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        if _is_writing(file_id, path):  # another driver would miss what HDF5 has not yet flushed
            return h5py.File(file_id.reopen())
    return h5py.File(path, "r", driver="stdio", locking=False)


def _is_writing(file_id: h5py.h5f.FileID, path: Path) -> bool:
    """Return whether `file_id` has `path` open for writing, with the default driver."""
    return bool(
        file_id.get_intent() & h5py.h5f.ACC_RDWR
        and file_id.get_access_plist().get_driver() == h5py.h5fd.SEC2
        and os.path.samestat(os.fstat(file_id.get_vfd_handle()), path.stat())
    )


@contextmanager
def open_netcdf_store(file: h5py.File) -> Iterator["xarray.backends.H5NetCDFStore"]:
    """Wrap an open netCDF-4 file for `xarray.open_dataset`, which would lock it given its path."""
    import h5netcdf
    import xarray

    with h5netcdf.File(file, "r", decode_vlen_strings=True) as netcdf:
        yield xarray.backends.H5NetCDFStore(netcdf, mode="r")


def find_unwritten(dataset: h5py.Dataset) -> Mask:
    """Return a mask of the elements without storage, which HDF5 reads as the fill value.

    Raises:
        ValueError: A source of a virtual dataset is missing, or has such elements itself.
    """
    if dataset.is_virtual:
        for mapping in dataset.virtual_sources():
            _check_virtual_source(dataset, mapping.file_name, mapping.dset_name, mapping.src_space)
        return _find_unmapped(dataset)
    if dataset.chunks:
        return _find_unallocated_chunks(dataset)
    return np.broadcast_to(not dataset.id.get_storage_size(), dataset.shape)


def _find_unallocated_chunks(dataset: h5py.Dataset) -> Mask:
    """Return a mask of the elements of a chunked dataset whose chunk has no storage."""
    chunk_count = math.prod(np.ceil(np.divide(dataset.shape, dataset.chunks)))
    if dataset.id.get_num_chunks() == chunk_count:
        return np.broadcast_to(False, dataset.shape)
    is_unwritten = np.ones(dataset.shape, bool)

    def mark_written(chunk: h5py.h5d.StoreInfo) -> None:
        stops = np.add(chunk.chunk_offset, dataset.chunks)
        is_unwritten[tuple(map(slice, chunk.chunk_offset, stops))] = False

    dataset.id.chunk_iter(mark_written)
    return is_unwritten


def _find_unmapped(dataset: h5py.Dataset) -> Mask:
    """Return a mask of the elements of a virtual dataset to which no source is mapped."""
    # Only HDF5 can apply its selections, so the mask is built in an in-memory file.
    with h5py.File(io.BytesIO(), "w") as scratch_file:
        mask = scratch_file.create_dataset("mask", data=np.ones(dataset.shape, np.uint8))
        for mapping in dataset.virtual_sources():
            zeros = np.zeros(mapping.vspace.get_select_npoints(), np.uint8)
            mask.id.write(h5py.h5s.create_simple(zeros.shape), mapping.vspace, zeros)
        return np.asarray(mask, bool)


def _check_virtual_source(
    dataset: h5py.Dataset, file_name: str, source_name: str, selection: h5py.h5s.SpaceID
) -> None:
    """Reject a source that is missing, or unwritten within the bounds of `selection`."""
    parent_path = Path(dataset.file.filename)
    source_path = Path(parent_path.name if file_name == "." else file_name)
    description = f"{dataset.name.lstrip('/')} takes values from {source_name} in {source_path}"
    directory = parent_path.parent
    # These are the locations that HDF5 searches, in its order.
    search_paths = (directory / source_path, source_path, directory / source_path.name)
    for path in filter(h5py.is_hdf5, search_paths):
        with open_unlocked(path) as file:
            if (source := file.get(source_name)) is not None:
                if index := _find_first_selected(find_unwritten(source), selection):
                    raise ValueError(f"{description}, which is unwritten at index {index}")
                return
    raise ValueError(f"{description}, which is missing")


def _find_first_selected(mask: Mask, selection: h5py.h5s.SpaceID) -> list[int]:
    """Return the first true index of `mask` within the bounding box of `selection`, or []."""
    starts, ends = np.zeros(mask.ndim, int), np.array(mask.shape)
    if mask.any() and selection.get_select_type() == h5py.h5s.SEL_HYPERSLABS:
        starts, ends = map(np.array, selection.get_select_bounds())
    box = mask[tuple(map(slice, starts, ends + 1))]
    return (starts + np.unravel_index(box.argmax(), box.shape)).tolist() if box.any() else []
