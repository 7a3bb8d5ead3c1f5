"""The structure of a result file, and the errors for files that are not valid results."""

import shutil
import tomllib
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
from helpers import ROOT, simulate

from perceptron_sim import load

RELEASE_1_RESULT = ROOT / "tests/data/release-1/format-1.h5"


def test_dimensions_and_attributes_are_readable_by_xarray_and_h5py():
    """Most dimensions have the same length, so a reader could not infer them from the shapes."""
    sweep = {"rule": ["adaptive", "optimal"], "lam": [0.1, 0.2]}
    result = simulate(
        sweep=sweep,
        n=4,
        students=2,
        alphas=[1, 2],
        save_weights=True,
        no_theory=False,
        output="a.h5",
    )
    expected_dimensions = {
        "examples": ("rule", "lam", "alpha"),
        "eps_g": ("rule", "lam", "student", "alpha"),
        "lam_hat_theory": ("rule", "lam", "alpha"),
        "weights": ("rule", "lam", "student", "component"),
        "assume_lam": ("rule", "lam"),
    }
    with xarray.open_dataset("a.h5", engine="netcdf4") as xarray_result:
        for name, dimensions in expected_dimensions.items():
            assert xarray_result[name].dims == dimensions
        assert xarray_result.identical(result) and load("a.h5").identical(result)
    with h5py.File("a.h5") as file:
        for name, dimensions in expected_dimensions.items():
            assert tuple(axis[0].name[1:] for axis in file[name].dims) == dimensions
        for dataset in file.values():
            assert dataset.attrs["long_name"] and dataset.dtype.kind in "fiO"
        for value in file.attrs.values():
            assert isinstance(value, str | np.integer | np.floating | np.bytes_)
        assert (file.attrs["psim_format"], file.attrs["seed"], file.attrs["n"]) == (2, "1", 4)
        assert tomllib.loads(file.attrs["spec"])["sweep"] == sweep
        provenance_names = {"engine", "numba_version", "command", "cpu", "start_time", "duration"}
        assert provenance_names < {*file.attrs}


@pytest.mark.parametrize(
    "command_line", ["show", "compare", "fit", "plot -o a.png", "export -o a.csv", "merge -o a.h5"]
)
def test_invalid_file_is_rejected_with_its_cause(psim, command_line):
    Path("partial.h5").write_bytes(RELEASE_1_RESULT.read_bytes()[:9000])
    Path("text.h5").write_text("hello")
    h5py.File("unrelated.h5", "w").close()
    for name in ("newer.h5", "incomplete.h5"):
        shutil.copyfile(RELEASE_1_RESULT, name)
    with h5py.File("newer.h5", "r+") as newer, h5py.File("incomplete.h5", "r+") as incomplete:
        newer.attrs["psim_format"] = 99
        del incomplete["examples"]
    # No file's name contains its expected message, since the error includes the name.
    expected_messages = {
        "nonexistent": "missing",
        "partial": "truncated",
        "text": "not an HDF5",
        "unrelated": "not a psim result",
        "newer": "upgrade",
        "incomplete": "damaged",
    }
    for name, expected_message in expected_messages.items():
        assert expected_message in psim(command_line, f"{name}.h5", code=2).stderr
    assert not list(Path().glob("a.*"))
