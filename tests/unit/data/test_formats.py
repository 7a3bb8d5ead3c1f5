"""Each supported file format yields the same examples as an .npz file, or a specific error."""

import gc
import os
from pathlib import Path

import h5py
import numpy as np
import pandas
import pytest
import scipy.io
import xarray
from helpers import full, resolve_options

from perceptron_sim import BadInput
from perceptron_sim.data.source import TableOptions
from perceptron_sim.data.tables import read_table

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 6)), RNG.integers(3, size=40)
X[:, 1] = X[:, 1].round()
TEXT_LABELS = np.array(["ant", "bee, wild", "cat"])[Y]
SPLIT_ARRAYS = {"x_train": X[:30], "y_train": Y[:30], "x_test": X[30:], "y_test": Y[30:]}
INPUT_FRAME = pandas.DataFrame(X, columns=[f"size {k}" for k in range(6)])


def load_data(source, **options):
    return resolve_options(scenario="data", data=source, **options).models[0].data


def assert_reads_as(source, expected_arrays, **options):
    """Assert that `source` yields the same examples as an .npz file of `expected_arrays`."""
    np.savez("expected.npz", **expected_arrays)
    assert load_data(source, **options).content_hash == load_data("expected.npz").content_hash


def get_error_message(source, **options):
    """Return the message of the BadInput that reading `source` must raise."""
    with pytest.raises(BadInput) as error:
        load_data(source, **options)
    return str(error.value)


# Tables


@full
@pytest.mark.parametrize(
    "labels", [Y, Y + 0.25, TEXT_LABELS, Y > 0], ids=["integer", "real", "text", "boolean"]
)
@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize(
    "csv_options",
    [
        {},
        {"index": False},
        {"index": False, "header": False},
        {"encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"encoding": "utf-8-sig", "index": False, "header": False},
        {"quoting": 1},
        {"quoting": 2, "index": False},
        {"lineterminator": "\n\n"},
    ],
    ids=str,
)
def test_csv_dialects_of_pandas_and_spreadsheets_are_read(labels, separator, csv_options):
    unnamed_frame = pandas.DataFrame(X)
    for frame in (
        INPUT_FRAME.assign(species=labels),
        unnamed_frame.assign(y=labels),
        unnamed_frame.join(pandas.Series(labels, name=6)),
    ):
        frame.to_csv("t.csv", sep=separator, **csv_options)
        assert_reads_as("t.csv", {"x": X, "y": labels})


def build_lines(separator=","):
    """Return the lines of a table of `X` and `Y`. The first line is the header."""
    return INPUT_FRAME.assign(species=Y).to_csv(index=False, sep=separator).splitlines()


@pytest.mark.parametrize(
    "text",
    [
        "\n\n" + "\n".join(build_lines()) + "\n\n\n",
        "\n".join(line + ",," for line in build_lines()) + "\n,,,,,,,,\n",
        "\n".join(build_lines()).replace(",", ", "),
        "\n".join(build_lines(" ")[1:]),
        "\r".join(build_lines()),
        "\n".join(build_lines(";")).replace(".", ","),
        "\n".join(build_lines(";")[1:]).replace(".", ","),
        "\n".join(build_lines("\t")[1:]).replace(".", ","),
        "\n".join(["1,2,3,4,5,6,label", *build_lines()[1:]]),
    ],
    ids=[
        *("blank lines", "empty columns", "spaces", "savetxt", "CR newlines", "decimal comma"),
        *("decimal comma without a header", "decimal comma with tabs", "numeric names"),
    ],
)
def test_irregularly_formatted_tables_are_read(text):
    Path("t.CSV").write_bytes(text.encode())
    assert_reads_as("t.CSV", {"x": X, "y": Y})


@pytest.mark.parametrize("column", ["species", 2, "-5"])
@pytest.mark.parametrize("has_index", [False, True])
def test_label_column_is_selected_by_name_or_index(column, has_index):
    frame = INPUT_FRAME.copy()
    frame.insert(2, "species", TEXT_LABELS)
    frame.to_csv("t.tsv", sep="\t", index=has_index)
    assert_reads_as("t.tsv", {"x": X, "y": TEXT_LABELS}, label_column=column)
    assert "did you mean species" in get_error_message("t.tsv", label_column="speices")
    assert "0 to 6" in get_error_message("t.tsv", label_column=7)
    assert f"row 2, column {3 + has_index}" in get_error_message("t.tsv")


def replace_cell(row, column, text):
    """Return the lines of the table with `text` at the one-based `row` and `column`."""
    cells = [line.split(";") for line in build_lines(";")]
    cells[row - 1][column - 1] = text
    return [";".join(line) for line in cells]


@pytest.mark.parametrize(
    ("rows", "fragment"),
    [
        (["My measurements", *build_lines()], "row"),
        (["Measurements,,,,,,", *build_lines()], "row 1, column 2"),
        (["Measurements,,,,,,", "0,1,2,3,4,5,6", *build_lines()[1:]], "row 1, column 2"),
        (replace_cell(2, 1, "0,5"), "row 2, column 1"),
        (replace_cell(5, 3, ""), "row 5, column 3 is empty"),
        (replace_cell(2, 1, "")[1:], "row 1, column 1 is empty"),
        (replace_cell(2, 2, "NA")[1:], "row 1, column 2"),
        (replace_cell(5, 3, "nan"), "row 5, column 3"),
        (replace_cell(5, 7, ""), "row 5, column 7 is empty"),
        (replace_cell(5, 7, "?"), "row 5, column 7"),
        (replace_cell(5, 7, "1,5"), "row 5, column 7"),
        (["1,2,3,4,5,6,species", *(line + "x" for line in build_lines()[1:])], "row 1, column 7"),
        ([*build_lines()[:9], "1,2,3", *build_lines()[9:]], "row 10, column 4"),
        ([*build_lines()[:9], build_lines()[9] + ",1", *build_lines()[10:]], "row 10"),
        (replace_cell(5, 3, '"1"2'), "row 5, so check its quotes"),
        (build_lines()[:1], "no examples"),
        ([], "as a table"),
    ],
)
def test_ambiguous_table_is_rejected_by_location(rows, fragment):
    Path("t.csv").write_text("\n".join(rows))
    assert fragment in get_error_message("t.csv")


def test_leading_and_trailing_spaces_are_ignored():
    Path("t.txt").write_text(" \n1 2 3\n4 5 6 \n")
    (inputs, labels), _ = read_table(Path("t.txt"), TableOptions())
    assert (inputs.tolist(), labels.tolist()) == ([[1, 2], [4, 5]], [3, 6])


def test_utf16_table_is_rejected():
    INPUT_FRAME.assign(species=Y).to_csv("t.csv", encoding="utf-16")
    assert "UTF-8" in get_error_message("t.csv")


@pytest.mark.parametrize("variant", ["Café", "café.", "cafe\u0301"])
def test_inconsistent_spelling_of_a_class_is_rejected_by_row(variant):
    labels = ["café", "a", variant, "A", "café"]
    rows = [f"{k},{k * k},{label}" for k, label in enumerate(labels)]
    Path("t.csv").write_text("\n".join(rows), encoding="utf-8")
    with pytest.raises(BadInput, match="row 3, column 3"):
        load_data("t.csv")
    Path("t.csv").write_text("\n".join(rows).replace(variant, "café"), encoding="utf-8")
    assert load_data("t.csv").classes == ("A", "a", "café")


# Arrays


@pytest.mark.parametrize(
    "names",
    [
        "train_images train_labels test_images test_labels",
        "train_set_x train_set_y test_set_x test_set_y",
        "XTrain YTrain XTest YTest",
        "X y x_val y_val",
        "x_train y_train test_x test_y",
        "inputs targets validation_inputs validation_targets",
        "train/x train/y test/x test/y",
    ],
)
def test_role_and_split_are_inferred_from_array_names(names):
    arrays = dict(zip(names.split(), SPLIT_ARRAYS.values(), strict=True))
    with h5py.File("d.h5", "w") as file:
        file.update(arrays)
    assert_reads_as("d.h5", SPLIT_ARRAYS)
    assert_reads_as(arrays, SPLIT_ARRAYS)


def test_unused_arrays_are_listed_and_ambiguous_names_rejected(psim):
    np.savez("d.npz", **SPLIT_ARRAYS, x_val=X, y_val=Y, notes=[1])
    assert_reads_as("d.npz", SPLIT_ARRAYS)
    stderr = psim("submit --scenario data --data d.npz --shards 1 --dry-run -o job").stderr
    assert "not used: x_val, y_val, notes" in stderr
    assert "could each be" in get_error_message({"train_x": X, "train_images": X, "y": Y})


def test_in_memory_arrays_and_data_frames_are_converted_and_validated():
    assert_reads_as({"x": X, "y": np.eye(3)[Y]}, {"x": X, "y": Y})
    assert_reads_as({"x": INPUT_FRAME, "y": pandas.Series(TEXT_LABELS)}, {"x": X, "y": TEXT_LABELS})
    assert "not one-hot" in get_error_message({"x": X, "y": np.full((40, 3), 1 / 3)})
    assert "example 39" in get_error_message(
        {"x": X, "y": pandas.Series([*TEXT_LABELS[:39], None])}
    )
    assert "missing" in get_error_message({"x": np.ma.masked_greater(X, 2), "y": Y})
    assert "by name" in get_error_message(X)


def test_example_shapes_of_the_splits_must_be_compatible():
    images = SPLIT_ARRAYS | {"x_train": X[:30].reshape(-1, 2, 3)}
    assert_reads_as(images, SPLIT_ARRAYS)
    assert "2 × 3" in get_error_message(images | {"x_test": X[30:].reshape(-1, 3, 2)})


def test_virtual_datasets_and_external_links_are_resolved():
    Path("external").mkdir()
    with h5py.File("external/source.h5", "w") as file:
        file.update(SPLIT_ARRAYS)
    with (
        h5py.File("external/virtual.h5", "w") as virtual,
        h5py.File("external/linked.h5", "w") as linked,
    ):
        for name, array in SPLIT_ARRAYS.items():
            layout = h5py.VirtualLayout(array.shape, array.dtype)
            layout[...] = h5py.VirtualSource("source.h5", name, array.shape)
            virtual.create_virtual_dataset(name, layout)
            linked[name] = h5py.ExternalLink("source.h5", name)
        linked["unused"] = h5py.SoftLink("/nowhere")
    for name in ("external/virtual.h5", "external/linked.h5"):
        assert_reads_as(name, SPLIT_ARRAYS)
    os.remove("external/source.h5")
    assert all(
        "missing" in get_error_message(name)
        for name in ("external/virtual.h5", "external/linked.h5")
    )
    # Otherwise conftest.py would freeze the tracebacks' objects, and HDF5 would crash at exit.
    gc.collect()


@pytest.mark.parametrize("name", ["x_train", "y_train"])
@pytest.mark.parametrize("defect", ["empty", "no rows", "ragged", "dangling", "loop", "records"])
def test_malformed_hdf5_dataset_is_rejected(name, defect):
    with h5py.File("d.h5", "w") as file:
        file.update({key: array for key, array in SPLIT_ARRAYS.items() if key != name})
        if defect == "ragged":
            file.create_dataset(name, (30,), h5py.vlen_dtype(float))[0] = [1, 2]
        else:
            file[name] = {
                "empty": h5py.Empty("f"),
                "no rows": np.zeros((0, 6)),
                "dangling": h5py.SoftLink("/nowhere"),
                "loop": h5py.SoftLink(f"/{name}"),
                "records": np.zeros(30, [("a", float), ("b", int)]),
            }[defect]
    assert "d.h5" in get_error_message("d.h5")


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_64BIT"])
def test_packed_netcdf_is_unpacked_and_checked_for_fill_values(file_format):
    x = (8 * X).round() / 8 + 3
    dataset = xarray.Dataset(
        {"images": (("i", "x"), x), "labels": ("i", TEXT_LABELS)}, {"x": range(6)}
    )
    packing = {"dtype": "int16", "scale_factor": 0.125, "add_offset": 3.0, "_FillValue": -999}
    dataset.to_netcdf("d.nc", format=file_format, encoding={"images": packing})
    np.savez("expected.npz", x=x, y=TEXT_LABELS)
    expected = load_data("expected.npz", raw_inputs=True)
    assert load_data("d.nc", raw_inputs=True).content_hash == expected.content_hash
    dataset.images[7, 2] = np.nan
    dataset.to_netcdf("d.nc", format=file_format, encoding={"images": packing})
    assert "example 7, at [2]" in get_error_message("d.nc")


def test_matlab_v5_and_v73_matrices_are_read():
    square_arrays = {"X": X[:6], "Y": Y[:6, None] + 0.5}
    for arrays in (SPLIT_ARRAYS, square_arrays, {"X": X.reshape(-1, 2, 3), "Y": TEXT_LABELS}):
        scipy.io.savemat("v5.mat", arrays)
        assert_reads_as("v5.mat", arrays)
        with h5py.File("v73.mat", "w", userblock_size=512) as file:  # as MATLAB's -v7.3 writes it
            for name, array in arrays.items():
                if is_text := array.dtype.kind == "U":
                    code_points = np.char.ljust(array, 9).view(np.uint32).reshape(-1, 9)
                    file[name] = code_points.astype(np.uint16).T
                else:
                    file[name] = array.astype(float).T
                file[name].attrs["MATLAB_class"] = np.bytes_("char" if is_text else "double")
        assert_reads_as("v73.mat", arrays)


@pytest.mark.parametrize("input_count", [1, 6])
def test_matlab_column_vectors_and_structs_are_read(input_count):
    arrays = {
        name: array[:, :input_count] if name[0] == "x" else array[:, None]
        for name, array in SPLIT_ARRAYS.items()
    }
    structs = {
        split: {"X": arrays[f"x_{split}"], "y": arrays[f"y_{split}"]} for split in ("train", "test")
    }
    for variables in (arrays, structs, {"data": arrays}, {"mnist": structs}):
        scipy.io.savemat("v5.mat", variables)
        assert_reads_as("v5.mat", arrays)
        with h5py.File("v73.mat", "w", userblock_size=512) as file:
            write_matlab_struct(file, variables)
        assert_reads_as("v73.mat", arrays)


def write_matlab_struct(group, fields):
    """Write the nested dictionary `fields` to the HDF5 `group`, as MATLAB's -v7.3 does."""
    for name, value in fields.items():
        if is_struct := isinstance(value, dict):
            write_matlab_struct(group.create_group(name), value)
        else:
            group[name] = value.astype(float).T
        group[name].attrs["MATLAB_class"] = np.bytes_("struct" if is_struct else "double")
