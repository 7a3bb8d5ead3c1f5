"""`psim merge`: validate the input files, and plan the merged result that `streaming` fills.

Files are combined on three levels. The shards of a run are joined, runs of one model with different
seeds are pooled along `student`, and different models are stacked into a sweep.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import BadInput
from ..files import check_writable, get_command_line
from ..hashing import compute_digest
from ..resources import check_disk_space
from . import schema, stacking, storage
from .identity import RunIdentity
from .layout import ResultLayout
from .result import (
    Attributes,
    Result,
    StoredArray,
    StoredValue,
    StudentIndices,
    Variable,
    build_table,
    compute_swept_values,
)
from .saving import make_output_exists_error, read_identity, save_result
from .streaming import MergeSource, iter_merged_blocks, make_placeholder

log = logging.getLogger(__name__)

_BYTES_PER_ELEMENT = 8
# The number of missing shards that an error message lists.
_MAX_LISTED_SHARDS = 12


class _InputFile(NamedTuple):
    """A file to merge. Its fields are as in `MergeSource`."""

    path: Path
    skeleton: Result
    cached_layout: ResultLayout | None

    @property
    def run_identity(self) -> RunIdentity:
        """The identity of the full run, which all of its shards have in common."""
        return self.skeleton.identity._replace(shard=None)

    @property
    def merged_from(self) -> set[str]:
        """The tags of the runs that this file was pooled or stacked from."""
        return set(self.skeleton.metadata.get("merged_from", "").split())


# The shards of one run in order, or its single file.
RunFiles = list[_InputFile]


def merge_results(input_paths: Sequence[Path], output: Path, force: bool) -> tuple[Path, Result]:
    """Merge the files and directories `input_paths` into `output`, without modifying any input.

    Returns:
        The path of the merged file, and its result with placeholders for the datasets' values.

    Raises:
        BadInput: The files cannot be merged, or `output` holds something else and `force` is false.
    """
    check_writable(output)
    runs = _group_into_runs([_read_input_file(path) for path in _expand_paths(input_paths)])
    if output.exists() and any(output.samefile(file.path) for run in runs for file in run):
        raise BadInput(f"the output {output} is one of the files to merge; choose another -o")
    runs_by_model: dict[str, list[RunFiles]] = defaultdict(list)
    for run in runs:
        _validate_shards_complete(run, runs)
        runs_by_model[run[0].run_identity.model_hash].append(run)
    merged, sources = _plan_merge(list(runs_by_model.values()))
    merged.metadata["merge_command"] = get_command_line()
    if len(runs) > 1:
        tag_sets = (run[0].merged_from or {run[0].run_identity.compute_tag()} for run in runs)
        merged.metadata["merged_from"] = " ".join(sorted(set().union(*tag_sets)))
    if output.exists() and not force:
        if not _contains_merge(output, merged):
            raise make_output_exists_error(output)
        log.info("%s already holds this merge", output)
        return output, merged
    element_count = sum(variable.data.size for variable in merged.datasets.values())
    check_disk_space(
        _BYTES_PER_ELEMENT * element_count, output.parent, "the result", "choose another -o"
    )
    return save_result(merged, output, force, iter_merged_blocks(merged, sources)), merged


def _contains_merge(path: Path, merged: Result) -> bool:
    """Return whether the file at `path` has the identity of `merged`, and the same input runs."""
    if read_identity(path) != merged.identity:
        return False
    stored_tags = storage.read_header(path).metadata.get("merged_from")
    return stored_tags == merged.metadata.get("merged_from")


def _expand_paths(input_paths: Sequence[Path]) -> list[Path]:
    """Replace each directory by the visible .h5 files in it and in its subdirectory `shards`."""
    file_paths = []
    for path in input_paths:
        if not path.is_dir():
            file_paths.append(path)
        elif matches := sorted([*path.glob("[!.]*.h5"), *path.glob("shards/[!.]*.h5")]):
            file_paths += matches
        else:
            raise BadInput(f"there is no .h5 file in {path}")
    return file_paths


def _read_input_file(path: Path) -> _InputFile:
    """Read the header and the table at `path`, and the shapes of the datasets."""
    with storage.open_result(path) as reader:
        skeleton = reader.read_result([])
    layout = reader.layout
    if not layout.is_complete:
        raise BadInput(f"{path} lacks the dataset examples or eps_g_sem; merge complete results")
    for name in layout.get_dataset_names():
        dimensions = layout.get_trailing_dimensions(name)
        sizes = [layout.dimension_sizes.get(dimension, 1) for dimension in dimensions]
        shape = (len(layout.point_indices), *sizes)
        placeholder = make_placeholder(shape, layout.variables[name].dtype)
        skeleton.datasets[name] = Variable(dimensions, placeholder)
    return _InputFile(path, skeleton, storage.get_cacheable_layout(reader))


def _group_into_runs(files: list[_InputFile]) -> list[RunFiles]:
    """Group `files` into runs, sorted by seed. Skip any file that is a merge of the others."""
    shards_by_run: dict[RunIdentity, RunFiles] = defaultdict(list)
    for file in files:
        if file.skeleton.shard:
            shards_by_run[file.run_identity].append(file)
    runs = [
        sorted(shards, key=lambda file: file.skeleton.shard or ())
        for shards in shards_by_run.values()
    ]
    unmerged_tags = {file.run_identity.compute_tag() for file in files if not file.merged_from}
    for file in files:
        is_merge_of_shards = file.skeleton.identity in shards_by_run
        is_merge_of_runs = file.merged_from and file.merged_from <= unmerged_tags
        if is_merge_of_shards or is_merge_of_runs:
            log.info("skipping %s, which was merged from the other files", file.path)
        elif not file.skeleton.shard:
            runs.append([file])
    return sorted(runs, key=lambda run: run[0].run_identity.seed or 0)


def _validate_shards_complete(run: RunFiles, all_runs: list[RunFiles]) -> None:
    """Reject a sharded `run` unless it has each shard exactly once, with all of its students."""
    first_file = run[0]
    if first_file.skeleton.shard is None:
        return
    _, shard_count = first_file.skeleton.shard
    paths_by_index: dict[int, Path] = {}
    for file in run:
        assert file.skeleton.shard
        index, count = file.skeleton.shard
        if count != shard_count:
            raise BadInput(
                f"{first_file.path} is one of {shard_count} shards, but {file.path} one of {count}"
            )
        if index in paths_by_index:
            raise BadInput(
                f"shard {index}/{count} occurs twice: {paths_by_index[index]} and {file.path}"
            )
        paths_by_index[index] = file.path
    missing_shards = [
        f"{index}/{shard_count}" for index in range(shard_count) if index not in paths_by_index
    ]
    if missing_shards:
        raise _make_missing_shards_error(run, missing_shards, all_runs)
    actual_count = sum(int(file.skeleton.table["students"].sum()) for file in run)
    point_count = math.prod(first_file.skeleton.sweep_shape)
    expected_count = first_file.run_identity.student_count * point_count
    if actual_count != expected_count:
        raise BadInput(
            f"the shards of the run of {first_file.path} have {actual_count} students over all "
            f"points, expected {expected_count}; merge shards that have not been sliced"
        )


def _make_missing_shards_error(
    run: RunFiles, missing_shards: list[str], all_runs: list[RunFiles]
) -> BadInput:
    """Return an error that lists `missing_shards`, and names a shard of any unrelated run."""
    description = ", ".join(missing_shards[:_MAX_LISTED_SHARDS])
    if len(missing_shards) > _MAX_LISTED_SHARDS:
        description += f" and {len(missing_shards) - _MAX_LISTED_SHARDS} more"
    unrelated_paths = [
        files[0].path for files in all_runs if files is not run and files[0].skeleton.shard
    ]
    if unrelated_paths:
        description += f" ({unrelated_paths[0]} is of another configuration, seed, data or code)"
    return BadInput(
        f"missing from the run of {run[0].path} (seed {run[0].run_identity.seed}): "
        f"shard {description}; run what is missing"
    )


def _validate_distinct_seeds(runs: list[RunFiles]) -> None:
    """Reject `runs` with a common seed: each begins with student 0, so students would repeat."""
    if len(runs) == 1:
        return
    paths_by_seed: dict[str, Path] = {}
    for file, *_ in runs:
        for seed in file.skeleton.metadata.get("seed", "").split(","):
            if seed in paths_by_seed:
                duplicate = f"student 0 of seed {seed}" if seed else "the same theory"
                raise BadInput(
                    f"{paths_by_seed[seed]} and {file.path} both hold {duplicate}; "
                    "it would count twice"
                )
            paths_by_seed[seed] = file.path


def _plan_merge(model_runs: list[list[RunFiles]]) -> tuple[Result, list[MergeSource]]:
    """Return the merged result with placeholders as datasets, and each file's position in it.

    `model_runs` has the list of runs of each distinct model.
    """
    for runs in model_runs:
        _validate_distinct_seeds(runs)
    first_files = [runs[0][0] for runs in model_runs]
    is_stacked = len(model_runs) > 1
    if is_stacked:
        spec, grid_indices = stacking.stack_runs(
            [file.path for file in first_files], [file.skeleton for file in first_files]
        )
    else:
        spec, grid_indices = dict(first_files[0].skeleton.spec), [0]
    student_count = _count_pooled_students(model_runs)
    points_per_model = math.prod(first_files[0].skeleton.sweep_shape)
    point_count = len(model_runs) * points_per_model
    sources = []
    for grid_index, runs in sorted(dict(zip(grid_indices, model_runs, strict=True)).items()):
        sources += _locate_sources(runs, grid_index * points_per_model)

    metadata = _merge_provenance([source.skeleton.metadata for source in sources])
    if is_stacked:
        model_hashes = dict.fromkeys(source.skeleton.metadata["model_hash"] for source in sources)
        metadata["model_hash"] = compute_digest(list(model_hashes))
    point_indices = np.arange(point_count)
    table = _merge_tables(sources, point_count)
    table |= compute_swept_values(spec.get("sweep", {}), point_indices)
    spec.pop("shard", None)
    if student_count:
        spec["students"] = student_count
        table["students"] = np.full(point_count, student_count)
    datasets = _build_placeholders(sources, point_count, student_count)
    merged = Result(spec, metadata, point_indices, range(student_count), table, datasets)

    if is_stacked and (point_defaults := _get_varying_defaults(merged)):
        spec["point_defaults"] = point_defaults
    has_several_seeds = "," in metadata.get("seed", "")
    if has_several_seeds:
        spec.pop("seed", None)
        for name, dtype in (("student_seed", object), ("student_index", np.int64)):
            placeholder = make_placeholder((point_count, student_count), dtype)
            merged.datasets[name] = Variable(("student",), placeholder)
    return merged, sources


def _count_pooled_students(model_runs: list[list[RunFiles]]) -> int:
    """Return the number of students in all runs of one model, which must be equal for all."""
    counts = {sum(run[0].run_identity.student_count for run in runs) for runs in model_runs}
    if len(counts) > 1:
        raise BadInput(
            f"runs with different numbers of students ({sorted(counts)}) cannot be stacked"
        )
    return counts.pop()


def _locate_sources(runs: list[RunFiles], point_offset: int) -> list[MergeSource]:
    """Assign merged indices to the points and students in the files of one model's `runs`.

    The model's points begin at `point_offset`. The students of each run follow the previous run's.
    A run is a list of shards or a single file. A file's `skeleton` is its result without values.
    """
    sources = []
    student_offset = 0
    for run in runs:
        for path, skeleton, cached_layout in run:
            first_point = point_offset + int(skeleton.point_indices[0])
            points = range(first_point, first_point + len(skeleton.point_indices))
            # A shard's indices are positions in its run. Those of a slice are renumbered from 0.
            students: StudentIndices = skeleton.student_indices
            if not skeleton.shard:
                students = range(len(students))
            if isinstance(students, range):
                students = range(students.start + student_offset, students.stop + student_offset)
            else:
                students = students + student_offset
            sources.append(MergeSource(path, skeleton, cached_layout, points, students))
        student_offset += run[0].run_identity.student_count
    return sources


def _get_varying_defaults(merged: Result) -> dict[str, list[float]]:
    """Return the derived defaults that vary along a numeric axis of the stacked result `merged`.

    A sweep would hold them constant along such an axis, so a replay needs them in the spec.
    """
    numeric_axes = tuple(
        axis
        for axis, values in enumerate(merged.sweep_axes.values())
        if not isinstance(values[0], str)
    )
    return {
        name: column
        for name, column in merged.get_point_defaults().items()
        if (np.ptp(np.reshape(column, merged.sweep_shape), axis=numeric_axes) > 0).any()
    }


def _merge_provenance(source_metadata: list[Attributes]) -> Attributes:
    """Combine the metadata of the input files.

    Durations are summed, and the earliest start is kept. Distinct seeds, code, processors and
    versions are listed. All other attributes are those of the first file.
    """

    def collect_values(name: str) -> list[StoredValue]:
        return [metadata[name] for metadata in source_metadata if name in metadata]

    merged = {
        name: value for name, value in source_metadata[0].items() if not name.startswith("shard")
    }
    merged["duration"] = sum(collect_values("duration"))
    merged["start_time"] = min(collect_values("start_time"))
    separators = {"seed": ",", "rule_hash": " ", "cpu": ", ", "gpu": ", "}
    separators |= {name: ", " for name in merged if name.endswith("_version")}
    for name, separator in separators.items():
        # The value of a file that was merged before is already a list.
        if entries := [entry for text in collect_values(name) for entry in text.split(separator)]:
            merged[name] = separator.join(dict.fromkeys(entries))
    for name in ("rule_source", "teacher_source", "activation_source"):
        if source_codes := collect_values(name):
            merged[name] = "\n".join(dict.fromkeys(source_codes))
    return merged


def _merge_tables(sources: list[MergeSource], point_count: int) -> dict[str, StoredArray]:
    """Combine the tables of `sources`. At each point, the source that failed first has priority."""
    rows: list[dict[str, StoredValue]] = [{} for _ in range(point_count)]
    for source in sources:
        for source_point, merged_point in enumerate(source.point_indices):
            source_row, merged_row = (
                source.skeleton.get_parameters(source_point),
                rows[merged_point],
            )
            if merged_row.get("failed_at", np.inf) <= source_row.get("failed_at", np.inf):
                rows[merged_point] = source_row | merged_row
            else:
                rows[merged_point] = merged_row | source_row
    return build_table(rows)


def _build_placeholders(
    sources: list[MergeSource], point_count: int, student_count: int
) -> dict[str, Variable]:
    """Return a placeholder for each dataset of `sources`, with the largest size of each dimension.

    The sizes differ if the sources have different numbers of units, or different N.
    """
    max_sizes = {"student": student_count}
    dimension_sets: dict[str, set[str]] = defaultdict(set)
    dtypes = {}
    for source in sources:
        for name, variable in source.skeleton.datasets.items():
            for dimension, size in zip(variable.dimensions, variable.data.shape[1:], strict=True):
                max_sizes[dimension] = max(size, max_sizes.get(dimension, 0))
            dimension_sets[name].update(variable.dimensions)
            dtypes[name] = variable.data.dtype
    placeholders = {}
    for name, dimension_set in dimension_sets.items():
        dimensions = tuple(entry for entry in schema.DIMENSIONS if entry in dimension_set)
        shape = (point_count, *(max_sizes[dimension] for dimension in dimensions))
        placeholders[name] = Variable(dimensions, make_placeholder(shape, dtypes[name]))
    return placeholders
