"""A text table yields the same examples as the equivalent arrays, or an error with a location."""

import bz2
import gzip
import lzma
import zipfile
from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import full
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from perceptron_sim import BadInput, resources
from perceptron_sim.data.examples import read_data
from perceptron_sim.data.source import InMemoryArrays, TableOptions

RNG = np.random.default_rng(0)
ROW_COUNT = 60
X, Y = RNG.normal(size=(ROW_COUNT, 4)).round(3), np.arange(ROW_COUNT) // 20  # sorted by class
TEXT_LABELS = np.array(["ant", "bee", "cat"])[Y]
INPUTS = pandas.DataFrame(X, columns=[*"abcd"])
FRAME = INPUTS.assign(species=Y)
HEADER, *ROWS = FRAME.to_csv(index=False).splitlines()
SPACED_ROWS = [row.replace(",", " ") for row in ROWS]
ROW_INDICES = np.arange(ROW_COUNT)
FILTERED_INDEX = np.sort(RNG.choice(2 * ROW_COUNT, ROW_COUNT, replace=False))


def read_source(source, **options):
    return read_data(source, raw=True, standardize=False, table_options=TableOptions(**options))


def assert_reads_as(x=X, y=Y, name="t.csv", **options):
    """Assert that the file `name` yields the examples `x` and `y`, and return its joined notes."""
    actual = read_source(Path(name), **options)
    expected = read_source(InMemoryArrays({"x": x, "y": y}))
    assert actual.content_hash == expected.content_hash
    return " ".join(actual.notes)


def assert_rejected(*fragments, name="t.csv", **options):
    with pytest.raises(BadInput) as error:
        read_source(Path(name), **options)
    assert [fragment for fragment in fragments if fragment not in str(error.value)] == []


def write_lines(*lines):
    Path("t.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")


def write_frame(frame, **options):
    frame.to_csv("t.csv", **{"index": False} | options)


def insert_column(frame, index, name, values):
    frame = frame.copy()
    frame.insert(index, name, values, allow_duplicates=True)
    return frame


# The label column


@pytest.mark.parametrize("name", ["label", "Class", "TARGET", "y", "labels"])
@pytest.mark.parametrize("index", [0, 2, 4])
def test_label_column_is_detected_by_name(name, index):
    write_frame(insert_column(INPUTS, index, name, Y))
    notes = assert_reads_as()
    assert f"The label is column {name!r}" in notes and "4 input columns" in notes


@pytest.mark.parametrize(
    "names", ["label,b,c,d,class", "a,b,c,x,y", "x,y,c,d,species", "x,b,Y,d,e"]
)
def test_ambiguous_label_name_requires_label_column(names):
    write_lines(names, *ROWS)
    assert_rejected("--label-column")
    assert_reads_as(label_column="-1")


@pytest.mark.parametrize("names", ["y0,y1,y2", "class_ant,class_bee,class_cat", "Y.1,Y.2,Y.3"])
def test_one_hot_columns_with_a_label_name_are_classes(names):
    one_hot = pandas.DataFrame(np.eye(3, dtype=int)[Y], columns=names.split(","))
    write_frame(INPUTS.join(one_hot))
    assert f"one-hot in the columns {names}" in assert_reads_as()
    write_frame(one_hot.join(INPUTS))
    assert_rejected(f"--label-column {names}")
    assert_reads_as(label_column=names)


@pytest.mark.parametrize(("header", "columns"), [(True, "ant,bee,cat"), (False, "4,5,6")])
def test_one_hot_columns_without_a_label_name_require_label_column(header, columns):
    write_frame(INPUTS.join(pandas.get_dummies(TEXT_LABELS)), header=header)
    assert_rejected(f"--label-column {columns}")
    assert_reads_as(label_column=columns)
    assert_reads_as(np.column_stack([X, Y == 0, Y == 1]), Y == 2, label_column="-1")
    assert_rejected("not one-hot", f"row {41 + header}", label_column="4,5")


def test_multiple_targets_require_label_column():
    write_lines("a,b,c,y1,y2", *ROWS)
    assert_rejected("y1,y2", "--label-column")
    assert_reads_as(X[:, :3], label_column="y2", ignore_columns=("y1",))


@pytest.mark.parametrize(
    "marker", ["?", "NA", "n/a", "NaN", "null", "#N/A", "#DIV/0!", "-", ".", ""]
)
@pytest.mark.parametrize("labels", [Y, TEXT_LABELS], ids=["numbers", "text"])
@pytest.mark.parametrize(("row", "header"), [(0, False), (0, True), (30, True)])
def test_a_missing_label_is_rejected_by_row(marker, labels, row, header):
    write_frame(INPUTS.assign(species=np.where(row == ROW_INDICES, marker, labels)), header=header)
    assert_rejected(f"row {row + 1 + header}, column 5", "missing")


@pytest.mark.parametrize(
    "classes", ["+ - 0+", "None Mild Severe", "C# F# #", "1D2 2d6 3D", "<=50K >50K 1-2", "y n m"]
)
@pytest.mark.parametrize("separator", [",", " "])
def test_class_names_that_resemble_numbers_or_markers_are_accepted(classes, separator):
    labels = np.array(classes.split())[Y]
    write_frame(insert_column(INPUTS, 0, "species", labels), header=False, sep=separator)
    assert_reads_as(y=labels, label_column="0")


@pytest.mark.parametrize("template", ["{}%", "${}", "[{}]", "tensor({})", "({}+0j)", "{} kg"])
def test_formatted_numbers_are_rejected_as_labels(template):
    write_frame(INPUTS.assign(species=[template.format(value) for value in X[:, 0]]))
    assert_rejected("row 2, column 5", "plain number")


# Row counters and ignored columns


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Id", RNG.normal(size=ROW_COUNT)),
        ("index", FILTERED_INDEX),
        ("Unnamed: 0", FILTERED_INDEX),
        ("Unnamed: 0.1", ROW_INDICES // 2),
        ("sample_id", 1000 * FILTERED_INDEX),
        ("PassengerId", RNG.permutation(FILTERED_INDEX)),
        ("t", ROW_INDICES),
        ("t", 1991.0 + ROW_INDICES),
        ("t", -ROW_INDICES),
        ("t", RNG.permutation(ROW_INDICES) + 7),
    ],
)
@pytest.mark.parametrize("index", [0, 2])
def test_a_row_counter_is_ignored_with_a_note(name, values, index):
    write_frame(insert_column(FRAME, index, name, values))
    assert f"Ignored column {name!r}" in assert_reads_as()
    x = np.insert(X, index, values, axis=1)
    assert "Ignored" not in assert_reads_as(x, label_column="-1", ignore_columns=("none",))


def test_unnamed_row_counters_are_ignored():
    write_frame(FRAME, index=True, header=False)
    assert "Ignored the column at index 0: it counts the rows" in assert_reads_as()
    write_frame(insert_column(FRAME, 0, "Unnamed: 0", ROW_INDICES), index=True)
    assert "Ignored the unnamed first column" in assert_reads_as()
    assert_reads_as(np.column_stack([ROW_INDICES, X]), label_column="-1", ignore_columns=("none",))


@pytest.mark.parametrize(("name", "last_cell"), [("", "Total"), ("id", "Summe"), ("id", "")])
def test_a_row_of_totals_is_rejected(name, last_cell):
    rows = [f"{k},{row}" for k, row in enumerate(ROWS)]
    write_lines(f"{name},{HEADER}", *rows, f"{last_cell},1.5,2.5,3.5,4.5,60")
    assert_rejected("row 62, column 1", "remove it")


def test_a_last_column_named_id_is_not_the_label():
    write_frame(FRAME.assign(id=ROW_INDICES))
    assert "The label is column 'species'" in assert_reads_as()


def test_a_counter_with_gaps_is_reported():
    x = np.column_stack([FILTERED_INDEX, X])
    write_frame(FRAME.set_index(FILTERED_INDEX), index=True, header=False)
    assert_rejected("--ignore-columns 0", "--ignore-columns none")
    assert_reads_as(ignore_columns=("0",))
    assert_reads_as(x, ignore_columns=("none",))
    write_frame(insert_column(FRAME, 0, "day", FILTERED_INDEX))
    assert "--ignore-columns day drops it" in assert_reads_as(x)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("age", ROW_INDICES // 2),
        ("price", ROW_INDICES**3),
        ("time", ROW_INDICES / 8),
        ("fluid", ROW_INDICES**2),
    ],
)
def test_an_ordered_input_is_kept(name, values):
    write_frame(insert_column(FRAME, 0, name, values))
    assert "Ignored" not in assert_reads_as(np.column_stack([values, X]))


def test_the_only_input_is_kept_although_it_counts_the_rows():
    write_frame(pandas.DataFrame({"t": ROW_INDICES, "height": X[:, 0]}), header=False)
    assert_reads_as(ROW_INDICES[:, None], X[:, 0])


@pytest.mark.parametrize(("header", "column"), [(True, "name"), (False, "0")])
def test_a_text_column_can_be_ignored(header, column):
    write_frame(insert_column(FRAME, 0, "name", [f"item_{k}" for k in ROW_INDICES]), header=header)
    assert_rejected(f"row {1 + header}, column 1", "item_0", f"--ignore-columns {column}")
    assert "--ignore-columns lists it" in assert_reads_as(ignore_columns=(column,))
    assert_reads_as(X[:, :3], ignore_columns=(column, "-2"))


def test_ignore_columns_prefers_a_name_to_an_index():
    write_lines("3,2,1,0,label", *ROWS)
    assert_reads_as(X[:, :3], ignore_columns=("0",))
    assert_reads_as(X[:, :3], X[:, 3], ignore_columns=("label",))


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        ({"ignore_columns": ("speices",)}, "did you mean species"),
        ({"ignore_columns": ("5",)}, "0 to 4"),
        ({"ignore_columns": ("species",), "label_column": "4"}, "also in --ignore-columns"),
        ({"ignore_columns": (*"abcd",)}, "no input column"),
        ({"ignore_columns": (*"abcd", "species")}, "every column"),
        ({"header": False}, "row 1, column 1"),
    ],
)
def test_invalid_options_are_rejected(options, fragment):
    write_frame(FRAME)
    assert_rejected(fragment, **options)


@pytest.mark.parametrize("option", ["--label-column 0", "--ignore-columns a", "--no-header"])
def test_table_options_are_rejected_for_arrays(psim, option):
    np.savez("d.npz", x=X, y=Y)
    stderr = psim(f"data --data d.npz {option}", code=2).stderr
    assert f"{option.split()[0]} is for a table" in stderr


def test_the_run_prints_how_the_table_was_read(psim):
    write_frame(insert_column(FRAME, 0, "id", ROW_INDICES))
    line = "submit --scenario data --data t.csv --ignore-columns a,2 --shards 1 --dry-run -o job"
    stderr = psim(line).stderr
    assert "2 input columns. The label is column 'species'" in stderr
    assert all(f"Ignored column {name!r}" in stderr for name in ("id", "a", "b"))


# The header


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ("400,410,420,430,grade", TEXT_LABELS),
        ("0.4,0.3,0.2,0.1,grade", TEXT_LABELS),
        ("400,410,420,430,grade", Y),
        ("400,410,420,430,0", Y),
        ("1,2,3,4,5", Y + 0.5),
        ("17,3,99,5,1", Y),
    ],
)
def test_ambiguous_numeric_header_requires_the_header_option(names, labels):
    write_frame(INPUTS.assign(species=labels), header=names.split(","))
    assert_rejected("row 1", "--header")
    assert_reads_as(y=labels, header=True)


@pytest.mark.parametrize("names", ["400,410,420,430,class", "0,1,2,3,0", "a,b,2019,2020,species"])
def test_unambiguous_numeric_header_is_detected(names):
    write_lines(names, *ROWS)
    assert "has a header" in assert_reads_as()


def test_first_row_that_resembles_default_column_names_requires_no_header():
    x = np.tile([[0, 1], [1, 0], [1, 1], [0, 0]], (5, 1))
    write_frame(pandas.DataFrame(x).assign(species=x[:, 0]), header=False)
    assert_rejected("row 1", "--no-header")
    assert_reads_as(x, x[:, 0], header=False)
    labels = np.array(["no", "yes"])[x[:, 0]]
    write_frame(pandas.DataFrame(x).assign(species=labels), header=False)
    assert_reads_as(x, labels)


def test_first_row_with_a_unique_class_is_not_a_header():
    labels = np.where(ROW_INDICES == 0, "dog", TEXT_LABELS)
    write_frame(INPUTS.assign(species=labels), header=False)
    assert_reads_as(y=labels)


# Formats

FORTRAN_ROWS = [
    "".join(f"{value:16.6E}" for value in row).replace("E", "D") for row in FRAME.to_numpy()
]
FORMATS = {
    "savetxt header": ["# a b c d y", *SPACED_ROWS],
    "savetxt header with commas": ["# created today", "# a,b,c,d,y", *SPACED_ROWS, "# end"],
    "savetxt header without a space": ["#" + HEADER, *ROWS],
    "comment above the header": ["# one, two, three, four, five", HEADER, *ROWS],
    "comment with a quote": ['% a 5" disk', *ROWS],
    "commented row": [*ROWS[:9], "# 1,2,3,4,5", *ROWS[9:]],
    "Octave": ["# name: data", "# rows: 60", "# columns: 5", *(" " + row for row in SPACED_ROWS)],
    "R write.table": ['"a" "b" "c" "d" "y"', *(f'"{k * k}" {SPACED_ROWS[k]}' for k in ROW_INDICES)],
    "R write.csv": ['"","a","b","c","d","y"', *(f'"car {k}",{ROWS[k]}' for k in ROW_INDICES)],
    "pandas to_string": FRAME.to_string().splitlines(),
    "MATLAB row names": ["Row," + HEADER, *(f"s{k},{ROWS[k]}" for k in ROW_INDICES)],
    "Fortran": FORTRAN_ROWS,
    "double tabs": [row.replace(",", "\t" * (1 + k % 3)) for k, row in enumerate(ROWS)],
    "tabs and spaces": [row.replace(",", "\t", 1).replace(",", " ") for row in ROWS],
    "spaces and decimal commas": [row.replace(".", ",") for row in SPACED_ROWS],
    "commas and tabs": [row.replace(",", ",\t") for row in ROWS],
    "vertical bars": [row.replace(",", "|") for row in (HEADER, *ROWS)],
    "Excel separator line": ["sep=;", *(row.replace(",", ";") for row in (HEADER, *ROWS))],
    "quoted decimal commas": [f'"{row}"'.replace(",", '","').replace(".", ",") for row in ROWS],
    "Unicode minus": [row.replace("-", "\N{MINUS SIGN}") for row in ROWS],
    "name of two lines": ['"a\n(cm)",b,c,d,species', *ROWS],
    "names with commas": ['"a, 1, 2, 3, 4, 5";b;c;d;y', *(row.replace(",", ";") for row in ROWS)],
    "empty cells after a row": [*ROWS[:9], ROWS[9] + ",,,", ",,", *ROWS[10:]],
}


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_output_formats_of_common_programs_are_read(format_name, newline):
    Path("t.csv").write_text("\n".join(FORMATS[format_name]), encoding="utf-8", newline=newline)
    assert_reads_as()


def test_a_comment_header_names_the_label():
    np.savetxt("t.csv", np.column_stack([Y, X]), header="label a b c d")
    assert_reads_as()


def test_fortran_exponents_in_labels_are_parsed():
    labels = np.array(["1.500000D+00", "-0.25d-1", "0.1500-100"])[Y]
    write_frame(INPUTS.assign(species=labels), header=False, sep=" ")
    assert_reads_as(y=np.array([1.5, -0.025, 0.15e-100])[Y])


def test_negative_zero_keeps_its_sign():
    np.savetxt("t.csv", np.column_stack([X.round(), Y]), fmt="%g")
    assert "-0 " in Path("t.csv").read_text()
    assert_reads_as(X.round())


@pytest.mark.parametrize(
    ("lines", "fragment"),
    [
        (["", "# note", HEADER, "", *ROWS[:3], "# note", "1,x,3,4,1", *ROWS], "row 9, column 2"),
        ([HEADER, *ROWS, "NA,NA,NA,NA,NA"], "row 62, column 1"),
        ([HEADER, *ROWS, "nan,nan,nan,nan,nan"], "row 62, column 1"),
        ([HEADER, *ROWS, "#N/A,1,2,3,1"], "row 62, column 1"),
        ([HEADER, *ROWS, "1,inf,2,3,1"], "row 62, column 2"),
        ([HEADER, *ROWS, "1,1_0,2,3,1"], "row 62, column 2"),
        ([HEADER, *ROWS, HEADER, *ROWS], "row 62, column 1"),
        ([HEADER, "m,s,kg,K,none", *ROWS], "row 2, column 1"),
        (["a,b,c,d", *ROWS], "row 1, column 5 has no name"),
        (["0.5,oops,1,2,0", *ROWS], "row 1, column 2"),
        (["0.5,oops,ant", "1,2,ant", "3,4,bee"], "row 1, column 2"),
        ([*SPACED_ROWS, "1 2 3 1"], "row 61, column 5"),
        ([*SPACED_ROWS, "1 2 3 4 5 1"], "row 61"),
        ([*(row.replace(",", "\t") for row in ROWS), "1\t\t3\t4\t1"], "row 61, column 2"),
        ([f"1,2{k}0;{k % 3};1" for k in range(10)], "thousands separators"),
        ([*(row.replace(",", ";").replace(".", ",") for row in ROWS), "1.234;1;2;3;1"], "row 61"),
        ([*ROWS, '1,2,3,4,"ant', '1,2,3,4,"bee'], "row 61, so check its quotes"),
        ([*ROWS, "1,2\0003,3,4,1"], "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_table_is_rejected_by_location(lines, fragment):
    write_lines(*lines)
    assert_rejected(fragment)


@full
def test_table_larger_than_a_pandas_chunk_is_read_and_validated():
    """pandas infers dtypes per chunk, and old versions do not count a chunk's first row's cells."""
    x = np.random.default_rng(0).integers(10**8, size=(2**18 + 9, 2)).astype(float)
    x[-1] += 0.5
    lines = [f"{a:.10g},{b:.10g},{k % 2}" for k, (a, b) in enumerate(x.tolist())]
    write_lines("a,b,y", *lines)
    assert_reads_as(x, np.arange(len(x)) % 2)
    write_lines("a,b,y", *lines[:-1], "1,?,1")
    assert_rejected(f"row {len(x) + 1}, column 2")
    lines[2**18] += ",1"
    Path("t.csv.gz").write_bytes(gzip.compress("\n".join(["a,b,y", *lines]).encode(), 1))
    assert_rejected(f"row {2**18 + 2}, saw 4", name="t.csv.gz")


# Files


def write_zip(path, content):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("t.csv", content)


def write_compressed(name, content):
    compressors = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
    if (suffix := Path(name).suffix.lower()) == ".zip":
        write_zip(name, content)
    else:
        Path(name).write_bytes(compressors.get(suffix, bytes)(content))


COMPRESSED_NAMES = ["t.csv.gz", "t.txt.bz2", "t.data.xz", "t.csv.zip", "t.zip", "T.CSV.GZ"]


@pytest.mark.parametrize("name", [*COMPRESSED_NAMES, "t.data", "t.dat", "t.tab", "fort.10", "t"])
def test_table_suffixes_are_recognized(name):
    write_compressed(name, "\n".join(ROWS).encode())
    assert_reads_as(name=name)


@pytest.mark.parametrize("name", ["d.dat", "d.zip"])
def test_npz_content_is_detected_despite_a_table_suffix(name):
    with open(name, "wb") as file:
        np.savez(file, x=X, y=Y)
    assert_reads_as(name=name)


@pytest.mark.parametrize("name", COMPRESSED_NAMES)
def test_a_truncated_archive_is_rejected(name):
    write_compressed(name, "\n".join(ROWS).encode())
    Path(name).write_bytes(Path(name).read_bytes()[:-30])
    assert_rejected(f"cannot read {name}", name=name)


@pytest.mark.parametrize("name", [*COMPRESSED_NAMES, "t.csv"])
def test_the_memory_limit_applies_to_the_decompressed_size(name, monkeypatch):
    write_compressed(name, b"1,2,0\n3,4,1\n" * 20_000)
    monkeypatch.setattr(resources, "get_available_memory", lambda: 4e6)
    assert_rejected("100 kB of text", "4 MB of memory", name=name)


@full
@settings(max_examples=100)
@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(st.integers(20, 40), st.integers(1, 6)),
    input_type=st.sampled_from(["normal", "any exponent", "integer"]),
    label_type=st.sampled_from(["integer", "real", "boolean", "text"]),
    label_name=st.sampled_from([None, "species", "Label"]),
    name=st.sampled_from(["t.csv", "t.dat", "t.csv.gz", "t.zip"]),
    csv_options=st.fixed_dictionaries(
        {
            "sep": st.sampled_from(",;\t |"),
            "decimal": st.sampled_from(".,"),
            "index": st.booleans(),
            "quoting": st.sampled_from([0, 1, 2]),
            "lineterminator": st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
            "encoding": st.sampled_from(["utf-8", "utf-8-sig"]),
        }
    ),
)
def test_random_tables_equal_their_arrays(
    seed, shape, input_type, label_type, label_name, name, csv_options
):
    assume((csv_options["sep"], csv_options["decimal"]) != (" ", ","))  # "0,5 ant" is ambiguous
    rng = np.random.default_rng(seed)
    x = rng.normal(size=shape)
    if input_type == "any exponent":
        x *= 10.0 ** rng.integers(-30, 15, shape)
    elif input_type == "integer":
        x = rng.integers(-(10**6), 10**6, shape)
    classes = rng.permutation(np.arange(len(x)) % 3)
    y = {
        "integer": classes,
        "real": rng.normal(size=len(x)),
        "boolean": classes > 0,
        "text": np.array(["ant", 'bee, "wild"', "gât; 1"])[classes],
    }[label_type]
    label_index = rng.integers(shape[1] + 1) if label_name == "Label" else shape[1]
    frame = insert_column(pandas.DataFrame(x).add_prefix("size "), label_index, label_name, y)
    frame.to_csv(name, header=label_name is not None, **csv_options)
    assert_reads_as(x, y, name)
