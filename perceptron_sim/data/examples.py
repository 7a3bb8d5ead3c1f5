"""Prepare a user's examples: split them for training and testing, flatten, centre and scale."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import Array
from ..errors import BadInput
from . import array_names, formats
from .scaling import compute_scaling, iterate_chunks, prepare_inputs
from .source import DataSource, TableOptions
from .validation import Labels, RawSplit, check_splits_compatible, validate_inputs, validate_labels

HOLDOUT_FRACTION = 0.2  # of the examples, used for testing if the source has no test split
_POWER_ITERATION_COUNT = 20  # enough for the largest eigenvalue to within a few percent
_MAX_LISTED_ARRAYS = 20  # keeps the note on unused arrays short


class PreparedSplit(NamedTuple):
    """The training or test examples, in the layout that the kernels read."""

    x: NDArray[np.float32]  # [example, component], left-padded with zeros to PADDING_MULTIPLE
    y: Labels | None


@dataclass(frozen=True, eq=False)
class PreparedData:
    """All examples of a source. A student's input is (raw input − `mean`) · `scale`."""

    source: DataSource
    train: PreparedSplit
    test: PreparedSplit
    mean: Array
    scale: Array
    uses_holdout: bool  # whether the test examples were held out from the training split
    notes: list[str]  # sentences for the run's header, on how the source was read

    @property
    def n(self) -> int:
        """The input dimension N, without padding."""
        return len(self.mean)

    @property
    def path(self) -> Path | None:
        return self.source if isinstance(self.source, Path) else None

    @cached_property
    def content_hash(self) -> str:
        """A hash of the prepared inputs and labels, which results store as `data_hash`."""
        digest = hashlib.sha256()
        for x, y in (self.train, self.test):
            digest.update(x.data)
            digest.update(repr(None if y is None else y.tolist()).encode())
        return digest.hexdigest()[:32]

    @cached_property
    def classes(self) -> tuple[float | str, ...] | None:
        """The sorted distinct labels if they are text or integers, and otherwise None."""
        if self.train.y is None or self.test.y is None:
            return None
        labels = np.unique(np.concatenate([self.train.y, self.test.y]))
        are_classes = labels.dtype.kind == "U" or not (labels % 1).any()
        return tuple(labels.tolist()) if are_classes else None

    @cached_property
    def test_only_labels(self) -> list[float | str]:
        """The labels that occur in the source's test split but not in its training split."""
        if self.uses_holdout or self.train.y is None or self.test.y is None:
            return []
        return [*np.setdiff1d(self.test.y, self.train.y).tolist()]

    @cached_property
    def largest_variance(self) -> float:
        """The largest eigenvalue of ⟨ξξᵀ⟩ over the training inputs, by power iteration."""
        x = self.train.x
        # A deterministic, irregular initial vector is unlikely to be orthogonal to the eigenvector.
        vector = np.cos(np.square(np.arange(x.shape[1])), dtype=x.dtype)
        for _ in range(_POWER_ITERATION_COUNT):
            vector = x @ (vector / (np.linalg.norm(vector) or 1)) @ x / len(x)
        return float(np.linalg.norm(vector))

    @cached_property
    def max_squared_norm(self) -> float:
        """The maximum of ξ·ξ over the training inputs."""
        return max(float(np.square(x).sum(axis=1).max()) for x in iterate_chunks(self.train.x))

    @cached_property
    def has_integer_inputs(self) -> bool:
        """Whether all training inputs are integers, so that a student's field can be exactly 0."""
        return all((x == x.round()).all() for x in iterate_chunks(self.train.x))


def read_data(
    source: DataSource, raw: bool, standardize: bool, table_options: TableOptions
) -> PreparedData:
    """Read, validate and prepare the examples in `source`.

    Args:
        raw: --raw-inputs: neither centre nor scale the inputs.
        standardize: --standardize: scale each column separately.
        table_options: How to read `source` if it is a text table.
    """
    if raw and standardize:
        raise BadInput("give --raw-inputs or --standardize, not both")
    splits, notes = _read_splits(source, table_options)
    uses_holdout = len(splits) == 1
    if uses_holdout:
        splits = _split_train_test(splits[0], source)
    check_splits_compatible(splits[0], splits[1], source)
    train, test = (RawSplit(x.reshape(len(x), -1), y) for x, y in splits)
    n = train.x.shape[1]
    if raw:
        mean, scale = np.zeros(n), np.ones(n)
    else:
        mean, scale = compute_scaling(train.x, standardize, source)
    prepared = [PreparedSplit(prepare_inputs(x, mean, scale, source), y) for x, y in (train, test)]
    return PreparedData(source, prepared[0], prepared[1], mean, scale, uses_holdout, notes)


def _read_splits(
    source: DataSource, table_options: TableOptions
) -> tuple[list[RawSplit], list[str]]:
    """Return the training split with any test split, and sentences on how they were read."""
    if isinstance(source, Path):
        if not source.is_file():
            raise BadInput(f"cannot read {source}: there is no such file")
        if formats.is_table(source):
            from .tables import read_table  # Imported lazily, since it imports pandas.

            split, notes = read_table(source, table_options)
            return [split], notes
    for name, value in table_options._asdict().items():
        if value is not None:
            option = ("--no-" if value is False else "--") + name.replace("_", "-")
            raise BadInput(f"{option} is for a table, but {source} has arrays; drop it")
    return _read_arrays(source)


def _read_arrays(source: DataSource) -> tuple[list[RawSplit], list[str]]:
    """Return the splits of a source of named arrays, and a sentence that lists its other arrays."""
    with formats.open_source(source) as reader:
        splits = []
        split_names = array_names.find_splits(reader.names, source)
        for names in split_names:
            x = validate_inputs(reader.read_array(names.x), f"{source}: {names.x}")
            y = None
            if names.y:
                y = validate_labels(reader.read_array(names.y), x, f"{source}: {names.y}")
            splits.append(RawSplit(x, y))
    unused_names = [
        name for name in reader.names if not any(name in names for names in split_names)
    ]
    return splits, [
        f"These arrays are not used: {', '.join(unused_names[:_MAX_LISTED_ARRAYS])}."
    ] if unused_names else []


def _split_train_test(split: RawSplit, source: DataSource) -> list[RawSplit]:
    """Return a training and a test split, by a fixed random choice since files are often sorted."""
    example_count = len(split.x)
    if example_count < 1 / HOLDOUT_FRACTION:
        raise BadInput(
            f"{source} has too few examples ({example_count}) for a test split; "
            "add x_test and y_test"
        )
    # The lowest bit of a random key marks a test example. Sorting is much faster than argsort.
    keys = np.random.Philox(0).random_raw(example_count) & ~np.uint64(1)
    keys[: round(HOLDOUT_FRACTION * example_count)] |= np.uint64(1)
    is_test = (np.sort(keys) & np.uint64(1)).astype(bool)

    def select_rows(rows: NDArray[np.intp]) -> RawSplit:
        return RawSplit(split.x[rows], None if split.y is None else split.y[rows])

    return [select_rows(np.flatnonzero(mask)) for mask in (~is_test, is_test)]
