"""Open a file of named arrays, through the library for its format."""

import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from ..errors import BadInput
from ..resources import check_memory
from . import fill_values, hdf5
from .source import DataSource, InMemoryArrays

AnyArray = NDArray[np.generic]
_COMPRESSION_SUFFIX_PATTERN = re.compile(r"\.(gz|bz2|xz|zip)$")
# The suffix may be absent, or a number as in Fortran's fort.10.
_TABLE_SUFFIX_PATTERN = re.compile(
    r"(\.([ctps]sv|te?xt|tab|data?|asc|prn|out|train|test|tra|tes|\d+))?"
)
_MAX_GROUP_DEPTH = 3  # as in mnist/train/x; a limit also ends a cycle of links
_MATLAB_TEXT_CLASS = b"char"
_MATLAB_OBJECT_CLASSES = (b"cell", b"struct", b"string", b"categorical", b"table")


class ArrayReader(NamedTuple):
    """The names of the arrays in an open file, and the function that reads one of them."""

    names: list[str]
    read_array: Callable[[str], AnyArray]


def is_table(path: Path) -> bool:
    """Return whether a file is read as text: it has a table's suffix, and holds no arrays."""
    suffix = Path(_COMPRESSION_SUFFIX_PATTERN.sub("", path.name.lower())).suffix
    try:
        return bool(_TABLE_SUFFIX_PATTERN.fullmatch(suffix)) and not (
            h5py.is_hdf5(path) or _is_npz(path)
        )
    except (OSError, zipfile.BadZipFile) as error:
        raise BadInput(f"cannot read {path}: {error}") from error


def _is_npz(path: Path) -> bool:
    """Return whether `path` is a ZIP archive of .npy files, as opposed to a zipped table."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    return not names or any(name.endswith(".npy") for name in names)


@contextmanager
def open_source(source: DataSource) -> Iterator[ArrayReader]:
    """Open the arrays of `source`, converting any exception of its library to BadInput."""
    try:
        with _open_by_format(source) as reader:
            yield reader
    except BadInput:
        raise
    except Exception as error:  # each library has its own exception classes for a corrupt file
        cause = str(error)
        if "allow_pickle" in cause:
            cause = "it holds Python objects, which psim never unpickles; save numbers or str"
        raise BadInput(f"cannot read {source}: {cause}") from error


def _open_by_format(source: DataSource) -> AbstractContextManager[ArrayReader]:
    """Select the reader for `source` by its content, or else by its suffix."""
    if isinstance(source, InMemoryArrays):
        arrays = source.by_name
        return nullcontext(
            ArrayReader([*map(str, arrays)], lambda name: _convert_to_numpy(arrays[name]))
        )
    if h5py.is_hdf5(source):
        with hdf5.open_unlocked(source) as file:
            is_netcdf = "_NCProperties" in file.attrs or source.suffix.lower() == ".nc"
        return _open_netcdf(source) if is_netcdf else _open_hdf5(source)
    if _is_npz(source):
        return _open_npz(source)
    if source.suffix.lower() == ".mat":
        return nullcontext(_read_matlab(source))
    if source.suffix.lower() in (".nc", ".cdf"):
        return _open_netcdf(source)
    raise ValueError(
        "it is not .npz, HDF5, netCDF, .mat or a table such as .csv or .txt, or it is truncated; "
        "numpy.savez(FILE, x_train=…, y_train=…) makes one"
    )


def _check_array_memory(byte_count: int, path: Path | str) -> None:
    """Raise an error unless an array of `byte_count` bytes from `path` fits in memory."""
    check_memory(byte_count, f"{path}", "use fewer of its examples")


def _convert_to_numpy(array: object) -> AnyArray:
    """Convert `array`, which may be sparse, to a NumPy array. Masked elements become NaN."""
    if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        return np.where(np.ma.getmaskarray(array), np.nan, np.ma.getdata(array))
    return np.asarray(array.toarray() if hasattr(array, "toarray") else array)


@contextmanager
def _open_npz(path: Path) -> Iterator[ArrayReader]:
    def read_array(name: str) -> AnyArray:
        _check_array_memory(archive.zip.getinfo(f"{name}.npy").file_size, path)
        return np.asarray(archive[name])

    with np.load(path, allow_pickle=False) as archive:
        yield ArrayReader([*archive], read_array)


@contextmanager
def _open_netcdf(path: Path) -> Iterator[ArrayReader]:
    """Open netCDF with xarray, which unpacks the numbers once they are checked for fill values."""
    import xarray

    def read_array(name: str) -> AnyArray:
        _check_array_memory(dataset[name].nbytes, path)
        stored = stored_dataset[name]
        if file is not None:
            # netCDF renames a variable that shares its name with a dimension.
            hdf5_dataset = file.get(f"_nc4_non_coord_{name}", file[name])
            fill_values.check_written(hdf5_dataset, stored.shape, name)
        fill_values.check_netcdf_fill(stored.to_numpy(), stored.attrs, name)
        return dataset[name].to_numpy()

    with ExitStack() as stack:
        file = stack.enter_context(hdf5.open_unlocked(path)) if h5py.is_hdf5(path) else None
        store = path if file is None else stack.enter_context(hdf5.open_netcdf_store(file))
        engine = "scipy" if file is None else "store"
        stored_dataset = stack.enter_context(
            xarray.open_dataset(store, engine=engine, mask_and_scale=False, decode_times=False)
        )
        dataset = xarray.decode_cf(stored_dataset, decode_times=False)
        # The coordinates of an image's dimensions are often called x and y.
        axes = {axis for array in dataset.data_vars.values() for axis in array.dims[1:]}
        yield ArrayReader([str(name) for name in dataset.variables if name not in axes], read_array)


def _read_matlab(path: Path) -> ArrayReader:
    """Read a .mat file from before version 7.3. Later ones are HDF5."""
    from scipy.io import loadmat

    def read_array(name: str) -> AnyArray:
        array = _strip_text_padding(_convert_to_numpy(arrays[name]))
        return array[:, None] if array.ndim == 1 else array  # loadmat has squeezed a column

    arrays = dict(_flatten_structs(loadmat(path, simplify_cells=True)))
    return ArrayReader([name for name in arrays if not name.startswith("__")], read_array)


def _flatten_structs(struct: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Yield each array with its name, which is train/X for the field X of the struct train."""
    for name, value in struct.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}/{field}", array) for field, array in _flatten_structs(value))
        else:
            yield name, value


def _strip_text_padding(array: AnyArray) -> AnyArray:
    """Strip the spaces with which MATLAB fills the rows of a matrix of text."""
    return np.char.rstrip(array.astype(str)) if array.dtype.kind == "U" else array


@contextmanager
def _open_hdf5(path: Path) -> Iterator[ArrayReader]:
    """Open HDF5 by its path, from which the library finds the files that it links to."""
    with hdf5.open_unlocked(path) as file:
        yield ArrayReader([*_list_arrays(file)], lambda name: _read_dataset(file, name))


def _list_arrays(group: h5py.Group, depth: int = 1) -> Iterator[str]:
    """Yield the paths of the members of a group, and of its subgroups and MATLAB structs."""
    for name in group:
        if name.startswith("#"):  # MATLAB's internal groups, such as #refs#
            continue
        member = group.get(name)
        is_group = isinstance(member, h5py.Group) and "MATLAB_sparse" not in member.attrs
        if is_group and depth < _MAX_GROUP_DEPTH:
            yield from (f"{name}/{path}" for path in _list_arrays(member, depth + 1))
        else:
            yield name


def _read_dataset(file: h5py.File, name: str) -> AnyArray:
    """Read the HDF5 dataset `name`, checking for fill values and undoing MATLAB's encoding."""
    dataset = file.get(name)
    if dataset is None:
        raise ValueError(f"{name} is a link to something that is missing")
    if (
        not isinstance(dataset, h5py.Dataset)
        or dataset.attrs.get("MATLAB_class") in _MATLAB_OBJECT_CLASSES
    ):
        raise ValueError(f"{name} is not a plain array; save it as a numeric or character matrix")
    if dataset.shape is None or "MATLAB_empty" in dataset.attrs:
        raise ValueError(f"{name} is empty")
    _check_array_memory(dataset.nbytes, file.filename)
    array = np.asarray(dataset)
    fill_values.check_hdf5_fill(dataset, array, name)
    if "MATLAB_class" not in dataset.attrs:
        return array
    if dataset.attrs["MATLAB_class"] == _MATLAB_TEXT_CLASS:
        return _strip_text_padding(np.array(["".join(map(chr, row)) for row in array.T.tolist()]))
    return array.T  # MATLAB stores its dimensions in reverse
