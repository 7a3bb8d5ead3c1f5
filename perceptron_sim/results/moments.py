"""Means and standard errors over students, which can be accumulated one chunk at a time."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..arrays import Array, Indices

# Values above this, or below its inverse, are rescaled so that their squares stay in range.
_RESCALE_THRESHOLD = 1e100
# The number of values that are processed at once, which bounds the temporary arrays.
_CHUNK_ELEMENTS = 2**20


class Moments(NamedTuple):
    """The first two moments over students of one observable.

    Each array is [point, value], where α and any later dimensions are flattened into one axis.
    `deviation_norm` is the square root of the sum of squared deviations from the mean.
    """

    sample_count: Array
    mean: Array
    deviation_norm: Array

    @classmethod
    def create_empty(cls, point_count: int, value_count: int) -> Self:
        return cls(*np.zeros((3, point_count, value_count)))

    @classmethod
    def from_mean_and_sem(cls, student_counts: NDArray[np.int64], mean: Array, sem: Array) -> Self:
        """Recover the moments from each point's `mean`, standard error and number of students."""
        mean, sem = mean.reshape(len(mean), -1), sem.reshape(len(sem), -1)
        count = np.broadcast_to(student_counts[:, None], mean.shape).astype(float)
        return cls(count, mean, np.where(count > 1, sem * np.sqrt(count * (count - 1)), 0))

    @classmethod
    @np.errstate(all="ignore")
    def from_curves(cls, curves: Array, row_points: Indices) -> tuple[Indices, Self]:
        """Return the distinct points in `row_points`, and the moments of each one's curves.

        Args:
            curves: One student's values in each row.
            row_points: The point of each row. The rows of one point must be adjacent.
        """
        curves = curves.reshape(len(curves), -1)
        starts = np.flatnonzero(np.diff(row_points, prepend=-1))
        counts = np.diff(starts, append=len(row_points))
        mean = np.add.reduceat(curves, starts) / counts[:, None]
        # Q can be so large or so small that its square overflows or underflows.
        magnitude = np.abs(mean) + np.abs(curves[starts])
        is_tiny = (magnitude > 0) & (magnitude < 1 / _RESCALE_THRESHOLD)
        scale = np.where((magnitude > _RESCALE_THRESHOLD) | is_tiny, magnitude, 1)
        deviations = curves - (mean if len(mean) == 1 else mean.repeat(counts, 0))
        if (scale != 1).any():
            deviations /= scale.repeat(counts, 0)
        sum_of_squares = np.add.reduceat(np.square(deviations, out=deviations), starts)
        sample_count = counts[:, None] + np.zeros_like(mean)
        return row_points[starts], cls(sample_count, mean, scale * np.sqrt(sum_of_squares))

    @np.errstate(all="ignore")
    def accumulate(self, points: Indices, added: "Moments") -> None:
        """Merge the moments `added` of additional students into the rows `points`, in place.

        This is the pairwise update of Chan, Golub and LeVeque.
        """
        old_count, old_mean = self.sample_count[points], self.mean[points]
        added_fraction = added.sample_count / (old_count + added.sample_count)
        mean_difference = added.mean - old_mean
        between_groups = np.where(
            old_count > 0, mean_difference * np.sqrt(old_count * added_fraction), 0
        )
        within_groups = np.hypot(self.deviation_norm[points], added.deviation_norm)
        self.deviation_norm[points] = np.hypot(within_groups, between_groups)
        new_mean = old_mean + mean_difference * added_fraction
        self.mean[points] = np.where(np.isinf(old_mean), old_mean, new_mean)
        self.sample_count[points] = old_count + added.sample_count

    @np.errstate(all="ignore")
    def to_datasets(self, name: str, trailing_shape: tuple[int, ...] = (-1,)) -> dict[str, Array]:
        """Return the datasets NAME_mean and NAME_sem, each as [point, *trailing_shape].

        The mean is NaN without students, and the standard error with fewer than two.
        """
        shape = (len(self.sample_count), *trailing_shape)
        mean = np.where(self.sample_count > 0, self.mean, np.nan)
        sem = self.deviation_norm / np.sqrt(self.sample_count * (self.sample_count - 1))
        return {f"{name}_mean": mean.reshape(shape), f"{name}_sem": sem.reshape(shape)}


def compute_moments(curves: Array, rows: Indices | None = None) -> Moments:
    """Return the moments over the students of `curves`, which is [point, student, …].

    Args:
        rows: The ascending flat indices into [point, student] to include. The default is all.
    """
    point_count, student_count = curves.shape[:2]
    value_count = curves[0, 0].size
    flat_curves = curves.reshape(-1, value_count)
    rows_per_chunk = max(1, _CHUNK_ELEMENTS // value_count)
    if rows is None:
        # Chunks are aligned with the points, so that a point's rounding is independent of the
        # other points. A group of rows is either one chunk of several points, or a single point.
        row_count = len(flat_curves)
        rows_per_group = student_count * max(1, rows_per_chunk // student_count)
        chunk_starts = [
            start
            for group_start in range(0, row_count, rows_per_group)
            for start in range(
                group_start, min(group_start + rows_per_group, row_count), rows_per_chunk
            )
        ]
        rows = np.arange(row_count)
    else:
        chunk_starts = list(range(0, len(rows), rows_per_chunk))
    moments = Moments.create_empty(point_count, value_count)
    for chunk in np.split(rows, chunk_starts[1:]):
        moments.accumulate(*Moments.from_curves(flat_curves[chunk], chunk // student_count))
    return moments
