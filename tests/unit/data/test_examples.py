"""Reading examples from arrays: their types and names, their validation and the holdout split."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from digits_data import DATA_COMMAND, TRAIN_COUNT, X, Y, simulate_data_file, split_digits
from helpers import assert_same_run, resolve_options

from perceptron_sim import load


def save_hdf5(**arrays):
    with h5py.File("saved.h5", "w") as file:
        for name, array in arrays.items():
            file[name] = array.astype(object) if array.dtype.kind == "U" else array
    return "saved.h5"


def save_npz(**arrays):
    np.savez_compressed("saved.npz", **arrays)
    return "saved.npz"


@pytest.mark.parametrize("save_arrays", [save_npz, save_hdf5])
@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param({"x": X.astype(np.uint8).reshape(-1, 8, 8)}, id="uint8 images"),
        pytest.param({"x": np.asfortranarray(X.reshape(-1, 8, 8, 1), ">f4")}, id="Fortran order"),
        pytest.param({"y": (Y % 2)[:, None].astype(np.uint8)}, id="label column"),
        pytest.param({"y": 2.0 * (Y % 2) - 1}, id="signed labels"),
        pytest.param({"y": Y % 2 + 1}, id="one-based labels"),
        pytest.param({"y": Y % 2 == 1}, id="boolean labels"),
        pytest.param({"y": np.where(Y % 2, "odd", "even")}, id="str labels"),
        pytest.param({"y": np.where(Y % 2, b"odd", b"even")}, id="bytes labels"),
    ],
)
def test_result_is_independent_of_dtype_and_layout(save_arrays, overrides):
    np.savez("d.npz", **split_digits())
    path = save_arrays(**split_digits(**overrides))
    assert_same_run(simulate_data_file(path), simulate_data_file())


@pytest.mark.parametrize(
    ("overrides", "fragment"),
    [
        ({"x_train": None}, "no x_train"),
        ({"y_train": None}, "no y_train"),
        ({"y_test": None}, "no y_test"),
        ({"x_test": X[TRAIN_COUNT:, 1:]}, "x_test has 63"),
        ({"y_train": Y[:7]}, "1400 examples"),
        ({"y_train": np.ones((TRAIN_COUNT, 10))}, "one number"),
        ({"y_train": np.ones(TRAIN_COUNT)}, "single class"),
        ({"y_test": 2 * (Y[TRAIN_COUNT:] % 2) - 1}, "class -1.0, which y_train lacks"),
        ({"x_train": X[:TRAIN_COUNT].T}, "transpose"),
        ({"x_train": np.where(X[:TRAIN_COUNT] == 16, np.nan, 1)}, "nan"),
        ({"x_train": np.ones((TRAIN_COUNT, 64))}, "all the same"),
        ({"y_train": np.array([Path()] * TRAIN_COUNT)}, "never unpickles"),
        ({"y_train": np.arange(TRAIN_COUNT)}, "--activation linear"),
    ],
)
def test_invalid_arrays_are_rejected_without_creating_a_file(psim, overrides, fragment):
    arrays = split_digits() | overrides
    np.savez("d.npz", **{name: array for name, array in arrays.items() if array is not None})
    assert fragment in psim(f"{DATA_COMMAND} d.npz", code=2).stderr
    assert [path.name for path in Path().iterdir()] == ["d.npz"]


def test_array_names_are_case_insensitive():
    np.savez("d.npz", **split_digits())
    path = save_npz(**{name.capitalize(): array for name, array in split_digits().items()})
    assert_same_run(simulate_data_file(path), simulate_data_file())


@pytest.mark.parametrize("scenario", ["regression", "output-noise", "multiclass"])
def test_labelled_data_is_rejected_by_a_scenario_with_a_default_teacher(psim, scenario):
    np.savez("d.npz", **split_digits())
    assert "use psim data" in psim(f"{scenario} --data d.npz", code=2).stderr


def test_run_prints_the_split_sizes_and_the_label_type(psim):
    np.savez("d.npz", **split_digits(y=Y + 0.5))
    stderr = psim(f"{DATA_COMMAND} d.npz").stderr
    assert "1,400 examples train and 397 test, with real" in stderr


def test_unsupported_missing_and_oversized_files_are_rejected(psim):
    Path("d.pdf").write_text("1,2\n")
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("x_train", (10**9, 784), np.uint8, chunks=True)
    fragments = {"d.pdf": ".npz, HDF5", "none": "no such", "huge.h5": "of memory"}
    for path, fragment in fragments.items():
        assert fragment in psim(f"{DATA_COMMAND} {path}", code=2).stderr


def test_holdout_split_is_representative_of_a_file_sorted_by_label(psim):
    order = np.argsort(Y % 2)
    np.savez("d.npz", x_train=X[order], y_train=Y[order] % 2)
    assert "20%" in psim("data --data d.npz --students 3 --seed 1 -o a.h5").stderr
    assert 0.03 < load("a.h5").eps_g_mean[-1] < 0.15


def test_holdout_split_is_fixed():
    """Stored results identify their data by a hash that depends on the split."""
    example_count = 100_000
    indices = np.arange(example_count)
    arrays = {"x": indices[:, None], "y": indices % 2}
    data = resolve_options(scenario="data", data=arrays, raw_inputs=True).models[0].data
    is_test = np.argsort(np.random.Philox(0).random_raw(example_count)) < example_count // 5
    np.testing.assert_array_equal(data.test.x[:, -1], np.flatnonzero(is_test))
