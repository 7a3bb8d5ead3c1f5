"""Compute the datasets of a merged result one block at a time, in bounded memory."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import schema, storage
from .hdf5_writer import DatasetBlock
from .layout import ResultLayout
from .moments import Moments
from .result import Result, StoredArray, StudentIndices

# The number of values, over all datasets, that are merged at once (32 MiB of float64).
_BLOCK_ELEMENTS = 2**22


class MergeSource(NamedTuple):
    """An input file of a merge, and its position in the merged result.

    Attributes:
        skeleton: The file's result, with placeholders instead of the datasets' values.
        cached_layout: The argument of `storage.open_result` for reopening the file.
        point_indices: The indices of the file's points in the merged result.
        student_indices: The ascending indices of the file's students in the merged result.
    """

    path: Path
    skeleton: Result
    cached_layout: ResultLayout | None
    point_indices: range
    student_indices: StudentIndices


class _Hyperslab(NamedTuple):
    """A box in the grid of a sweep: its flat point indices, its slice of each axis, its shape."""

    points: range
    slices: tuple[slice, ...]
    shape: tuple[int, ...]


def make_placeholder(shape: tuple[int, ...], dtype: DTypeLike) -> StoredArray:
    """Return a read-only array of NaN, "" or 0, depending on `dtype`, that takes no memory."""
    fill_value = {"f": np.nan, "O": ""}.get(np.dtype(dtype).kind, 0)
    return np.broadcast_to(np.array(fill_value, dtype), shape)


def iter_merged_blocks(merged: Result, sources: Sequence[MergeSource]) -> Iterator[DatasetBlock]:
    """Yield the values of all datasets of `merged`, which has only placeholders, from `sources`.

    Shared datasets are those without the dimension `student`, such as means and theories.
    """
    per_student_names = [
        name for name, variable in merged.datasets.items() if "student" in variable.dimensions
    ]
    shared_names = [name for name in merged.datasets if name not in per_student_names]
    student_count = len(merged.student_indices) if per_student_names else 0
    elements_per_student = sum(merged[name][0, :1].size for name in per_student_names)
    shared_elements = sum(merged[name][0].size for name in shared_names)
    points_per_block = _BLOCK_ELEMENTS // (elements_per_student * student_count + shared_elements)
    students_per_block = max(1, _BLOCK_ELEMENTS // max(elements_per_student, 1))

    for points, point_slices, grid_shape in _iter_hyperslabs(merged.sweep_shape, points_per_block):
        overlapping_sources = [source for source in sources if _intersect_points(source, points)[0]]
        shared = _merge_shared_datasets(merged, overlapping_sources, shared_names, points)
        for name, values in shared.items():
            yield DatasetBlock(name, point_slices, values.reshape(grid_shape + values.shape[1:]))
        for first_student in range(0, student_count, students_per_block):
            students = range(first_student, min(first_student + students_per_block, student_count))
            slices = (*point_slices, slice(students.start, students.stop))
            for name, values in _merge_per_student_datasets(
                merged, overlapping_sources, per_student_names, points, students
            ).items():
                if "failed_at" in merged.table and "alpha" in merged.datasets[name].dimensions:
                    has_failed = _compute_failure_mask(merged, points, shared["examples"])
                    values.swapaxes(1, 2)[has_failed] = np.nan
                yield DatasetBlock(name, slices, values.reshape(grid_shape + values.shape[1:]))


def _iter_hyperslabs(grid_shape: tuple[int, ...], max_points: int) -> Iterator[_Hyperslab]:
    """Partition a grid into boxes of consecutive points, each with 1 to `max_points` of them.

    A box has one index on each outer axis, a slice of the split axis, and all of the inner axes.
    """
    if not grid_shape:
        yield _Hyperslab(range(1), (), ())
        return
    max_points = max(max_points, 1)
    split_axis = next(
        axis for axis in range(len(grid_shape)) if math.prod(grid_shape[axis + 1 :]) <= max_points
    )
    axis_size, inner_shape = grid_shape[split_axis], grid_shape[split_axis + 1 :]
    inner_size = math.prod(inner_shape)
    step = max_points // inner_size
    inner_slices = (slice(None),) * len(inner_shape)
    for row, outer_indices in enumerate(np.ndindex(grid_shape[:split_axis])):
        outer_slices = [slice(index, index + 1) for index in outer_indices]
        row_offset = row * axis_size
        for start in range(0, axis_size, step):
            stop = min(start + step, axis_size)
            yield _Hyperslab(
                range((row_offset + start) * inner_size, (row_offset + stop) * inner_size),
                (*outer_slices, slice(start, stop), *inner_slices),
                (1,) * split_axis + (stop - start, *inner_shape),
            )


def _compute_failure_mask(
    merged: Result, points: range, example_counts: StoredArray
) -> NDArray[np.bool_]:
    """Return a [point, α] mask that is true from the first failure of any student at a point on.

    The curves of the remaining students are a biased sample there, so they are set to NaN too.
    """
    rows = slice(points.start, points.stop)
    actual_alphas = example_counts / merged.table["n"][rows, None]
    return np.asarray(actual_alphas >= merged.table["failed_at"][rows, None])


def _intersect_points(source: MergeSource, points: range) -> tuple[range, slice]:
    """Return the points common to `source` and the block `points`, relative to each one's start."""
    source_start = source.point_indices.start
    start = max(points.start, source_start)
    stop = min(points.stop, source.point_indices.stop)
    source_points = range(start - source_start, stop - source_start)
    return source_points, slice(start - points.start, stop - points.start)


def _read_source(
    merged: Result,
    source: MergeSource,
    names: list[str],
    points: range,
    students: slice = slice(None),
) -> dict[str, StoredArray]:
    """Read those datasets of `names` that `source` has, padded to their shapes in `merged`.

    `points` and `students` are positions in the source, as in `ResultReader.read_variable`.
    """
    with storage.open_result(source.path, source.cached_layout) as reader:
        return {
            name: _pad_to_merged_shape(
                merged,
                name,
                reader.read_variable(name, points, students),
                reader.layout.get_trailing_dimensions(name),
            )
            for name in names
            if name in reader.layout.variables
        }


def _pad_to_merged_shape(
    merged: Result, name: str, values: StoredArray, source_dimensions: tuple[str, ...]
) -> StoredArray:
    """Pad a source's `values` with NaN for the units and components that only other sources have.

    `values` is [point, *source_dimensions]. The axes of the points and students are not padded.
    """
    dimensions, placeholder = merged.datasets[name]
    missing_axes = [
        axis for axis, dimension in enumerate(dimensions, 1) if dimension not in source_dimensions
    ]
    values = np.expand_dims(values, missing_axes)
    first_padded_axis = 2 if "student" in dimensions else 1
    padding = [(0, 0)] * values.ndim
    for axis in range(first_padded_axis, values.ndim):
        padding[axis] = (0, placeholder.shape[axis] - values.shape[axis])
    return np.pad(values, padding, constant_values=np.nan) if np.any(padding) else values


def _merge_shared_datasets(
    merged: Result, sources: list[MergeSource], names: list[str], points: range
) -> dict[str, StoredArray]:
    """Return the shared datasets `names` at `points`.

    Means and standard errors are pooled over `sources`. The others are copied, since they are equal
    in all sources of a point.
    """
    blocks = {name: merged[name][points.start : points.stop].copy() for name in names}
    moments = {
        observable: Moments.create_empty(len(points), blocks[f"{observable}_mean"][0].size)
        for observable, statistic in map(schema.split_dataset_name, names)
        if statistic == "mean"
    }
    for source in sources:
        source_points, block_points = _intersect_points(source, points)
        arrays = _read_source(merged, source, names, source_points)
        for name, values in arrays.items():
            blocks[name][block_points] = values
        for observable, pooled in moments.items():
            if f"{observable}_mean" in arrays:
                source_moments = Moments.from_mean_and_sem(
                    source.skeleton.table["students"][source_points.start : source_points.stop],
                    arrays[f"{observable}_mean"],
                    arrays[f"{observable}_sem"],
                )
                pooled.accumulate(np.arange(block_points.start, block_points.stop), source_moments)
    for observable, pooled in moments.items():
        blocks |= pooled.to_datasets(observable, blocks[f"{observable}_mean"].shape[1:])
    return blocks


def _merge_per_student_datasets(
    merged: Result, sources: list[MergeSource], names: list[str], points: range, students: range
) -> dict[str, StoredArray]:
    """Return the per-student datasets `names` at `points` and `students`, copied from `sources`."""
    blocks = {
        name: merged[name][points.start : points.stop, students.start : students.stop].copy()
        for name in names
    }
    for source in sources:
        source_points, block_points = _intersect_points(source, points)
        source_students = slice(
            bisect_left(source.student_indices, students.start),
            bisect_left(source.student_indices, students.stop),
        )
        block_students = np.asarray(source.student_indices[source_students]) - students.start
        if not block_students.size:
            continue
        arrays = _read_source(merged, source, names, source_points, source_students)
        if "student_seed" in blocks and "student_seed" not in arrays:
            arrays["student_seed"] = np.array(source.skeleton.metadata["seed"], object)
            arrays["student_index"] = np.asarray(source.skeleton.student_indices[source_students])
        for name, values in arrays.items():
            if values.dtype.kind == "f" and source.skeleton.shard:
                # A shard has NaN for other shards' students, which must not overwrite their values.
                existing_values = blocks[name][block_points][:, block_students]
                values = np.where(np.isnan(values), existing_values, values)
            blocks[name][block_points, block_students] = values
    return blocks
