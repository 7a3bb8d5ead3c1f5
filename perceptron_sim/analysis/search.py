"""Minimize a loss over ranges of parameters that may span decades, and where evaluation may fail.

The search works in fractions: each parameter's range is mapped to [0, 1] by `SearchRange`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize

from .. import parsing
from ..arrays import Array

# A function of the fractions of all ranges. It returns the logarithm of an error.
LossFunction = Callable[[Array], float]

# The loss where evaluation fails. It exceeds the logarithm of any useful error.
FAILURE_LOSS = 200.0
# The number of values of a parameter that are scanned on each scale, to find the best of several
# local minima.
_SCAN_POINT_COUNT = 17
# Scanned fractions are rounded to this many decimals, so that near duplicates are evaluated once.
_SCAN_DECIMALS = 3
# A range whose ends differ by more than this factor is searched on a logarithmic scale.
_LOG_SCALE_RATIO = 10
# A logarithmic scale turns linear at this fraction of the end that is nearer to 0. In a range that
# includes 0, it does so at this fraction of the range's width, or of 1 if that is smaller.
_LINEAR_THRESHOLD_FACTOR = 1e-3
# A linear scale has its threshold at this multiple of the larger end, far outside the range.
_LINEAR_SCALE_FACTOR = 1e3
# The number of times that a descent is followed by scans, which lets the search leave a plateau.
_MAX_DESCENT_ROUNDS = 3
# The number of times that the grid around a one-dimensional minimum is bisected.
_SMOOTH_BISECTION_COUNT = 18
_NOISY_BISECTION_COUNT = 5
# In a descent, losses more than this above the initial one are compressed logarithmically.
_LOSS_COMPRESSION_MARGIN = 3
_SLSQP_OPTIONS = {"ftol": 1e-8, "maxiter": 200, "eps": 1e-5}
_COBYQA_OPTIONS = {"initial_tr_radius": 0.1, "final_tr_radius": 2e-3}
_COBYQA_EVALUATIONS_PER_VARIABLE = 60


class SearchRange(NamedTuple):
    """The interval of one parameter, and its mapping to fractions from 0 to 1.

    The fraction is linear in asinh(value / threshold). That scale is logarithmic above the
    threshold and linear below it, so it also covers 0 and negative values.

    Attributes:
        is_logarithmic: Whether the user requested a logarithmic scale. A wide range always has one.
        is_integer: Whether values are rounded to integers.
    """

    low: float
    high: float
    is_logarithmic: bool
    is_integer: bool = False

    @property
    def _linear_threshold(self) -> float:
        """The magnitude below which the scale is linear, and above which it is logarithmic."""
        if self.low <= 0 <= self.high:
            return _LINEAR_THRESHOLD_FACTOR * min(1, self.high - self.low)
        min_magnitude, max_magnitude = sorted((abs(self.low), abs(self.high)))
        if self.is_logarithmic or max_magnitude > _LOG_SCALE_RATIO * min_magnitude:
            return _LINEAR_THRESHOLD_FACTOR * min_magnitude
        return _LINEAR_SCALE_FACTOR * max_magnitude

    @property
    def _scaled_bounds(self) -> tuple[float, float]:
        """`low` and `high` on the asinh scale."""
        threshold = self._linear_threshold
        return math.asinh(self.low / threshold), math.asinh(self.high / threshold)

    def get_value(self, fraction: float) -> float:
        """Return the parameter's value at `fraction`. The bounds are returned exactly."""
        if 0 < fraction < 1:
            start, end = self._scaled_bounds
            value = self._linear_threshold * math.sinh(start + fraction * (end - start))
        else:
            value = self.high if fraction >= 1 else self.low
        return round(value) if self.is_integer else value

    def get_fractions(self, values: Array) -> Array:
        """Return the fractions at which `values` lie. This is the inverse of `get_value`."""
        start, end = self._scaled_bounds
        return np.asarray((np.arcsinh(values / self._linear_threshold) - start) / (end - start))

    def convert_linear_fractions(self, linear_fractions: Array) -> Array:
        """Convert fractions of the interval on a linear scale to fractions on this range's scale.

        They are returned unchanged if the user requested a logarithmic scale.
        """
        if self.is_logarithmic:
            return linear_fractions
        return self.get_fractions(self.low + linear_fractions * (self.high - self.low))

    def get_scan_fractions(self) -> Array:
        """Return the sorted union of uniform grids on this range's scale and on a linear scale."""
        grid = np.linspace(0, 1, _SCAN_POINT_COUNT)
        return np.unique(np.append(grid, self.convert_linear_fractions(grid)).round(_SCAN_DECIMALS))


def parse_range(value: object) -> SearchRange:
    """Parse "LOW:HIGH" or "LOW:HIGH:log", or a sequence of those fields, or raise ValueError."""
    # A fourth field is accepted here so that it gets the message below.
    fields = value.split(":") if isinstance(value, str) else parsing.parse_list(value, 4)
    suffixes = [parsing.normalize_name(str(field)) for field in fields[2:]]
    if len(fields) < 2 or suffixes not in ([], ["log"]):
        raise ValueError(f"must be LOW:HIGH or LOW:HIGH:log, not {parsing.format_value(value)}")
    low, high = map(parsing.make_float_parser(), fields[:2])
    is_logarithmic = bool(suffixes)
    if low >= high or (is_logarithmic and low < 0):
        raise ValueError(
            f"must rise from LOW to HIGH, with LOW at least 0 on a log scale, got {low:g}:{high:g}"
        )
    return SearchRange(low, high, is_logarithmic)


def replace_coordinate(fractions: Array, index: int, fraction: float) -> Array:
    """Return a copy of `fractions` whose element `index` is `fraction`."""
    return np.where(np.arange(len(fractions)) == index, fraction, fractions)


def optimize_constants(loss: LossFunction, ranges: list[SearchRange], is_noisy: bool) -> Array:
    """Return the fraction of each of `ranges` that minimizes `loss`.

    `is_noisy` says that the loss comes from a simulation, and so has no useful derivatives.
    """
    has_integers = any(search_range.is_integer for search_range in ranges)
    best = _optimize_continuous(loss, ranges, is_noisy or has_integers)
    for index, search_range in enumerate(ranges):
        if search_range.is_integer:
            while (neighbor := _find_best_neighbor(loss, best, index, search_range)) is not best:
                best = find_local_minimum(loss, neighbor, is_noisy) if len(ranges) > 1 else neighbor
    return best


def _find_best_neighbor(
    loss: LossFunction, fractions: Array, index: int, search_range: SearchRange
) -> Array:
    """Move the integer parameter `index` by ±1, ±2, ±4, …, and return the best fractions.

    The array `fractions` itself is returned if no move lowers the loss.
    """
    low, high = search_range.low, search_range.high
    steps = 2 ** np.arange(math.ceil(math.log2(high - low + 1)))
    values = (search_range.get_value(fractions[index]) + np.append(steps, -steps)).clip(low, high)
    return _scan_coordinate(loss, fractions, index, search_range.get_fractions(values))


def _scan_coordinate(loss: LossFunction, fractions: Array, index: int, grid: Array) -> Array:
    """Set element `index` of `fractions` to each value of `grid`, and return the best fractions.

    The array `fractions` itself is returned if no value lowers the loss.
    """
    candidates = [replace_coordinate(fractions, index, fraction) for fraction in grid]
    return min([fractions, *candidates], key=loss)


def _optimize_continuous(loss: LossFunction, ranges: list[SearchRange], is_noisy: bool) -> Array:
    """Return the fractions that minimize `loss`, treating every parameter as continuous.

    It starts from the best of a quasi-random sample, then alternates between a local descent and a
    scan of each parameter until the scans find nothing better.
    """
    if len(ranges) == 1:
        return _optimize_single_parameter(loss, ranges[0], is_noisy)
    from scipy.stats import qmc

    samples = qmc.Halton(len(ranges), rng=0).random(_SCAN_POINT_COUNT * len(ranges))
    linear_samples = np.column_stack(
        [
            search_range.convert_linear_fractions(column)
            for search_range, column in zip(ranges, samples.T, strict=True)
        ]
    )
    best = min([*samples, *linear_samples], key=loss)
    for _ in range(_MAX_DESCENT_ROUNDS):
        best = local_minimum = find_local_minimum(loss, best, is_noisy)
        for index, search_range in enumerate(ranges):
            best = _scan_coordinate(loss, best, index, search_range.get_scan_fractions())
        if best is local_minimum:
            return best
    return find_local_minimum(loss, best, is_noisy)


def _optimize_single_parameter(
    loss: LossFunction, search_range: SearchRange, is_noisy: bool
) -> Array:
    """Scan `search_range`, then repeatedly bisect the two intervals beside the best fraction.

    The best fraction stays in the grid, so the loss never increases. The result has length 1.
    """

    def compute_loss(fraction: float) -> float:
        return loss(np.array([fraction]))

    grid = search_range.get_scan_fractions()
    for _ in range(_NOISY_BISECTION_COUNT if is_noisy else _SMOOTH_BISECTION_COUNT):
        best_index = int(np.argmin([compute_loss(fraction) for fraction in grid]))
        bracket = grid[max(best_index - 1, 0) : best_index + 2]
        grid = np.union1d(bracket, (bracket[1:] + bracket[:-1]) / 2)
    return np.array([min(grid, key=compute_loss)])


def find_local_minimum(loss: LossFunction, initial: Array, is_noisy: bool) -> Array:
    """Return a local minimum of `loss` near the fractions `initial`, or `initial` if none is lower.

    Large losses are compressed, so that `FAILURE_LOSS` does not distort the optimizer's model.
    """
    threshold = loss(initial) + _LOSS_COMPRESSION_MARGIN

    def compute_compressed_loss(flat_fractions: Array) -> float:
        value = loss(flat_fractions.reshape(initial.shape).clip(0, 1))
        return value if value < threshold else threshold + math.log1p(value - threshold)

    if is_noisy:  # A simulation has no useful derivatives, even with a fixed seed.
        max_evaluations = _COBYQA_EVALUATIONS_PER_VARIABLE * initial.size
        method, options = "COBYQA", _COBYQA_OPTIONS | {"maxfev": max_evaluations}
    else:
        method, options = "SLSQP", _SLSQP_OPTIONS
    bounds = [(0, 1)] * initial.size
    solution = optimize.minimize(
        compute_compressed_loss, initial.ravel(), method=method, bounds=bounds, options=options
    )
    return solution.x.clip(0, 1).reshape(initial.shape) if solution.fun < loss(initial) else initial
