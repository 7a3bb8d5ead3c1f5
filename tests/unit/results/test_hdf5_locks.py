"""HDF5 files open where `flock` fails with ENOLCK, and while this process has them open."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
from helpers import full, simulate

from perceptron_sim import load
from perceptron_sim.data.examples import read_data
from perceptron_sim.data.source import InMemoryArrays, TableOptions

RNG = np.random.default_rng(0)
ARRAYS = {"x": RNG.normal(size=(20, 3)), "y": RNG.integers(2, size=20)}
DATA_FILES = ["plain.h5", "linked.h5", "chained.h5", "virtual.h5", "netcdf.nc", "matlab.mat"]
FAILING_FLOCK_SOURCE = """
#include <errno.h>
int flock(int descriptor, int operation) { errno = ENOLCK; return -1; }
"""
PRINT_HASHES_SCRIPT = """
import pathlib, sys
from perceptron_sim.data.examples import read_data
from perceptron_sim.data.source import TableOptions
for name in sys.argv[1:]:
    print(read_data(pathlib.Path(name), False, False, TableOptions()).content_hash)
"""


def compute_content_hash(source):
    return read_data(source, False, False, TableOptions()).content_hash


@pytest.fixture
def data_files():
    """The names of files that store ARRAYS in each of the formats that are based on HDF5."""
    with h5py.File("plain.h5", "w") as file:
        file.update(ARRAYS)
    for path, target in (("linked.h5", "plain.h5"), ("chained.h5", "virtual.h5")):
        with h5py.File(path, "w") as file:
            file.update({name: h5py.ExternalLink(target, name) for name in ARRAYS})
    with h5py.File("virtual.h5", "w") as file:
        for name, array in ARRAYS.items():
            layout = h5py.VirtualLayout(array.shape, array.dtype)
            layout[...] = h5py.VirtualSource("plain.h5", name, array.shape)
            file.create_virtual_dataset(name, layout)
    with h5py.File("matlab.mat", "w", userblock_size=512) as file:
        for name, array in ARRAYS.items():
            file[name] = array.T
            file[name].attrs["MATLAB_class"] = np.bytes_("double")
    variables = {"x": (("i", "j"), ARRAYS["x"]), "y": ("i", ARRAYS["y"])}
    xarray.Dataset(variables).to_netcdf("netcdf.nc", engine="h5netcdf")
    return DATA_FILES


@pytest.fixture
def packed_result():
    """A result that is also saved as packed.nc, with `eps_g` scaled to 16-bit integers."""
    result = simulate(inputs="gaussian", n=20, students=2, alphas=[1])
    packing = {"dtype": "int16", "scale_factor": 1e-4, "_FillValue": -9999}
    result.to_netcdf("packed.nc", encoding={"eps_g": packing})
    return result


@pytest.fixture
def run_without_flock():
    """A function that runs Python code in a process whose every `flock` fails with ENOLCK."""
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("the LD_PRELOAD library requires Linux and gcc")
    Path("flock.c").write_text(FAILING_FLOCK_SOURCE)
    subprocess.run(["gcc", "-shared", "-fPIC", "flock.c", "-o", "flock.so"], check=True)
    environment = os.environ | {"LD_PRELOAD": os.path.abspath("flock.so")}
    environment.pop("HDF5_USE_FILE_LOCKING", None)

    def run_code(code, *arguments):
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run_code


@full
def test_data_files_open_without_flock(data_files, run_without_flock):
    control = run_without_flock("import h5py; h5py.File('plain.h5')")
    assert control.returncode and "unable to lock file" in control.stderr
    process = run_without_flock(PRINT_HASHES_SCRIPT, *data_files)
    expected_hashes = [compute_content_hash(InMemoryArrays(ARRAYS))] * len(data_files)
    assert process.stdout.split() == expected_hashes, process.stderr


@full
def test_packed_result_opens_without_flock(packed_result, run_without_flock):
    code = "import perceptron_sim; print(perceptron_sim.load('packed.nc').eps_g.sum().item())"
    process = run_without_flock(code)
    assert process.returncode == 0, process.stderr
    assert float(process.stdout) == pytest.approx(packed_result.eps_g.sum().item(), abs=2e-4)


@pytest.mark.parametrize("options", [{"mode": "r"}, {"mode": "r+"}, {"locking": False}], ids=str)
def test_data_files_are_readable_while_open_in_h5py(data_files, options):
    for name in data_files:
        with h5py.File(name, **options) as file:
            assert compute_content_hash(Path(name)) == compute_content_hash(InMemoryArrays(ARRAYS))
            assert file["x"].size == 60
    with h5py.File("plain.h5", **options):
        for name in ("linked.h5", "virtual.h5"):
            assert compute_content_hash(Path(name)) == compute_content_hash(InMemoryArrays(ARRAYS))


def test_unflushed_data_file_is_readable():
    with h5py.File("open.h5", "w", libver="latest") as file:
        file.update(ARRAYS)
        assert compute_content_hash(Path("open.h5")) == compute_content_hash(InMemoryArrays(ARRAYS))


@pytest.mark.parametrize("engine", ["h5netcdf", "netcdf4"])
def test_files_are_readable_while_open_in_xarray(data_files, packed_result, engine):
    with xarray.open_dataset("netcdf.nc", engine=engine) as dataset:
        assert compute_content_hash(Path("netcdf.nc")) == compute_content_hash(
            InMemoryArrays(ARRAYS)
        )
        np.testing.assert_array_equal(dataset.x, ARRAYS["x"])
    with xarray.open_dataset("packed.nc", engine=engine) as dataset:
        np.testing.assert_array_equal(load("packed.nc").eps_g, dataset.eps_g)
