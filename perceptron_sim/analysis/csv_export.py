"""Export datasets as a CSV table with one row for each point and α, and optionally each student."""

import csv
import hashlib
import io
import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TextIO

import numpy as np
from xarray import DataArray, Dataset

from ..arrays import Array
from ..errors import BadInput
from ..files import check_writable, get_cache_directory, write_temporary_file
from ..results import schema
from ..results.quantiles import summarize_passages
from .selection import (
    find_failed_points,
    get_dependent_parameters,
    get_parameter,
    get_swept_dimensions,
    is_passage,
    list_observables,
    parse_spec,
)

_PASSAGE_SUMMARY_NAMES = (
    "passage_median",
    "passage_lower_quartile",
    "passage_upper_quartile",
    "passage_passed",
)
# A spreadsheet evaluates a cell that begins with one of these characters.
_FORMULA_PREFIXES = tuple("=+-@\t\r")
# The number of hexadecimal digits of a table's hash in the name of its marker file.
_MARKER_NAME_LENGTH = 32


def export_csv(
    datasets: Mapping[Path, Dataset], output: Path, per_student: bool, force: bool
) -> None:
    """Write `datasets`, keyed by their paths, to the CSV file `output`, atomically.

    An existing file is replaced only if it is an unedited earlier export, or with `force`.
    """
    check_writable(output)
    if output.exists() and any(map(output.samefile, datasets)):
        raise BadInput(f"{output} is a result to export; choose another -o")

    def write_table(file: BinaryIO) -> None:
        text_stream = io.TextIOWrapper(file, encoding="utf-8", newline="")
        write_csv(datasets, text_stream, per_student)
        text_stream.detach()

    with write_temporary_file(output, write_table) as temporary_path:
        new_marker = _get_export_marker_path(temporary_path)
        if output.exists() and not force:
            old_marker = _get_export_marker_path(output)
            if old_marker != new_marker and not old_marker.exists():
                raise BadInput(
                    f"{output} exists, and is not an unedited export of psim; "
                    "choose another -o, or use --force"
                )
            with suppress(OSError):
                old_marker.unlink()
        temporary_path.replace(output)
    with suppress(OSError):
        new_marker.parent.mkdir(parents=True, exist_ok=True)
        new_marker.touch()


def _get_export_marker_path(csv_path: Path) -> Path:
    """Return the path of the empty cache file that marks the content of `csv_path` as an export."""
    with csv_path.open("rb") as file:
        content_hash = hashlib.file_digest(file, "sha256").hexdigest()
    return get_cache_directory() / "exports" / content_hash[:_MARKER_NAME_LENGTH]


def write_csv(datasets: Mapping[Path, Dataset], stream: TextIO, per_student: bool) -> None:
    """Write `datasets`, keyed by their paths, to `stream` as one CSV table.

    The columns are the keys that identify a point, `student` if `per_student`, `alpha`, `examples`,
    the observables, and finally the parameters that differ between points without being swept.
    """
    for path, dataset in datasets.items():
        if per_student and "eps_g" not in dataset and "passage" not in dataset:
            raise BadInput(f"{path} has no per-student curves; omit --per-student")
    key_names = _get_key_columns(datasets)
    dependent_names = dict.fromkeys(
        name for dataset in datasets.values() for name in get_dependent_parameters(dataset)
    )
    parameter_names = [name for name in dependent_names if name not in key_names]
    include_theory_range = not per_student and any(
        np.isfinite(get_parameter(dataset, "theory_holds_until", np.inf)).any()
        for dataset in datasets.values()
    )
    if include_theory_range:
        parameter_names.append("theory_holds_until")
    columns_by_path = {
        path: _build_value_columns(dataset, per_student, include_theory_range)
        for path, dataset in datasets.items()
    }
    value_names = dict.fromkeys(name for columns in columns_by_path.values() for name in columns)
    index_names = ["student", "alpha", "examples"] if per_student else ["alpha", "examples"]
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow([*key_names, *index_names, *value_names, *parameter_names])
    for path, dataset in datasets.items():
        value_columns = [columns_by_path[path].get(name) for name in value_names]
        named_dataset = dataset.assign_attrs(file=str(path))
        writer.writerows(
            _iter_rows(named_dataset, key_names, value_columns, parameter_names, per_student)
        )


def _get_key_columns(datasets: Mapping[Path, Dataset]) -> list[str]:
    """Return the names of the columns that identify a point.

    They are the swept options. With several files, `file` and the options in which the files differ
    come first.
    """
    names = []
    if len(datasets) > 1:
        names.append("file")
        for name in dict.fromkeys(name for dataset in datasets.values() for name in dataset.attrs):
            if name not in schema.METADATA_ATTRIBUTES:
                distinct_values = {dataset.attrs.get(name) for dataset in datasets.values()}
                if len(distinct_values) > 1:
                    names.append(name)
    for dataset in datasets.values():
        # A shard has the dimension `point` instead of one for each swept option.
        names += get_swept_dimensions(dataset) or parse_spec(dataset).get("sweep", {})
    return list(dict.fromkeys(names))


def _build_value_columns(
    dataset: Dataset, per_student: bool, include_theory_range: bool
) -> dict[str, Array]:
    """Return the observables' columns by header, each as [point, student, α].

    An observable with dimensions after α has a column for each index, such as overlap_teacher_0_1.
    Without `per_student`, the columns are statistics and the student axis has length 1.
    `include_theory_range` adds `theory_holds`, which is 1 up to `theory_holds_until` and 0 beyond.
    """
    dataset = _broadcast_passages(dataset)
    names = list_observables(dataset)
    if not per_student:
        names = [f"{name}_{statistic}" for name in names for statistic in schema.STATISTICS]
        names += ["eps_g_theory_error", *_PASSAGE_SUMMARY_NAMES]
    alpha_count = dataset.sizes["alpha"]
    columns = {}
    for name in names:
        if name not in dataset:
            continue
        variable = dataset[name]
        student_count = dataset.sizes["student"] if per_student else 1
        trailing_shape = variable.shape[variable.dims.index("alpha") + 1 :]
        values = variable.values.reshape(-1, student_count, alpha_count, *trailing_shape)
        for index in np.ndindex(trailing_shape):
            columns["_".join(map(str, (name, *index)))] = values[(..., *index)]
    if include_theory_range and "theory_holds_until" in dataset:
        is_valid = (dataset.alpha <= dataset.theory_holds_until).transpose(..., "alpha")
        columns["theory_holds"] = is_valid.values.reshape(-1, 1, alpha_count).astype(float)
    return columns


def _broadcast_passages(dataset: Dataset) -> Dataset:
    """Add the quantiles of the first-passage times, and repeat all their variables at each α."""
    if not is_passage(dataset, "passage"):
        return dataset
    if "passage" in dataset and "shard" not in dataset.attrs:
        passages = dataset.passage.transpose(..., "student")
        for statistic, values in summarize_passages(passages.values).items():
            dataset = dataset.assign({f"passage_{statistic}": (passages.dims[:-1], values)})
    # The first-passage time of a student that has diverged is unknown rather than infinite.
    has_succeeded = ~find_failed_points(dataset)
    for name in ("passage_mean", "passage_sem", *_PASSAGE_SUMMARY_NAMES):
        if name in dataset:
            dataset = dataset.assign({name: dataset[name].where(has_succeeded)})
    if "passage" in dataset:
        is_known = np.isfinite(dataset.passage) | has_succeeded
        dataset = dataset.assign(passage=dataset.passage.where(is_known))
    repeated_variables = {
        name: variable.expand_dims(alpha=dataset.alpha).transpose(..., "alpha", "condition")
        for name, variable in dataset.data_vars.items()
        if "condition" in variable.dims
    }
    return dataset.assign(repeated_variables)


def _iter_rows(
    dataset: Dataset,
    key_names: list[str],
    value_columns: list[Array | None],
    parameter_names: list[str],
    per_student: bool,
) -> Iterator[tuple[object, ...]]:
    """Yield the rows of `dataset`, with the columns in the order that `write_csv` describes.

    `value_columns` are [point, student, α], or None for a column that only other datasets have.
    A NaN value or parameter becomes None, which is written as an empty cell.
    """
    if "examples" not in dataset:
        dataset = dataset.assign(examples=np.nan * dataset[next(iter(dataset.data_vars))])
    point_grid = dataset.examples.isel(alpha=0, drop=True)
    alphas = dataset.alpha.values.tolist()
    example_counts = dataset.examples.values.reshape(point_grid.size, -1)
    key_columns = [_list_point_cells(dataset, name, point_grid) for name in key_names]
    parameter_columns = [_list_point_cells(dataset, name, point_grid) for name in parameter_names]
    students = dataset.student.values.tolist() if per_student else [None]
    empty_curve = np.full(len(alphas), np.nan)
    for point, (row, student) in itertools.product(range(point_grid.size), enumerate(students)):
        curves = np.array(
            [empty_curve if column is None else column[point, row] for column in value_columns]
        )
        is_missing = np.isnan(curves)
        if per_student and "shard" in dataset.attrs and is_missing.all():
            continue  # At this point, the student belongs to another shard.
        key_cells = [column[point] for column in key_columns]
        if per_student:
            key_cells.append(student)
        parameters = (column[point] for column in parameter_columns)
        parameter_cells = [None if value != value else value for value in parameters]
        value_cells = np.where(is_missing, np.array(None), curves).tolist()
        for cells in zip(alphas, example_counts[point].tolist(), *value_cells, strict=True):
            yield (*key_cells, *cells, *parameter_cells)


def _list_point_cells(dataset: Dataset, name: str, point_grid: DataArray) -> list[object]:
    """Return the variable or attribute `name` as one CSV cell for each element of `point_grid`."""
    if name not in dataset.variables:
        return [_escape_formula(dataset.attrs.get(name))] * point_grid.size
    values = dataset[name].broadcast_like(point_grid).transpose(*point_grid.dims).values
    return [_escape_formula(value) for value in values.ravel().tolist()]


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string, such as a file name, that a spreadsheet would evaluate."""
    return "'" + value if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) else value
