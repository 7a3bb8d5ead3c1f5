"""The grid of α = examples/N at which learning curves are recorded."""

import math
from collections.abc import Iterable
from itertools import pairwise

from ..errors import BadInput
from ..model.model import count_examples_at
from .options import ParsedOptions, get_option

_LOG_GRID_START = 0.1
_MIN_LOG_GRID_START = 1e-300  # keeps the start of the grid from underflowing to 0
_MIN_LOG_SPACING = 1e-15  # keeps the spacing in ln α from rounding to 0
# The largest spacings in ln α that resolve 1, 2, 5, 10, … (ln 2.5 = 0.92) and 1, 10, … (ln 10).
_MAX_SPACING_FOR_1_2_5 = 0.9
_MAX_SPACING_FOR_DECADES = 2.31


def compute_recorded_alphas(
    options: ParsedOptions, sizes: Iterable[tuple[int, int]]
) -> list[float]:
    """Return the α to record, in increasing order: the option `alphas`, or a generated grid.

    Args:
        options: the options that define the grid.
        sizes: the (N, batch size) of each model. A generated grid is thinned until its values fall
            on distinct learning steps for all of these.

    Raises:
        BadInput: if the last α is less than one example.
    """
    alphas = options.get("alphas") or _build_alpha_grid(
        get_option(options, "alpha_max"),
        get_option(options, "points"),
        get_option(options, "spacing"),
    )
    # The model with the longest step in α comes first. Once one resolves the grid, all others do.
    for n, batch in sorted(sizes, key=lambda size: size[0] / size[1]):
        if round(alphas[-1] * n) == 0:
            raise BadInput(
                f"α = {alphas[-1]:g} is less than one example at N = {n}; "
                f"raise --alpha-max or --alphas to at least {1 / n:g}"
            )
        if all((later - earlier) * n > batch for earlier, later in pairwise([0, *alphas])):
            break
        if "alphas" not in options and count_examples_at(alphas[-1], n, batch):
            alphas = _deduplicate_by_step(alphas, n, batch)
    return alphas


def _build_alpha_grid(alpha_max: float, point_count: int, spacing: str) -> list[float]:
    """Return up to `point_count` α that end at `alpha_max`, with "linear" or "log" `spacing`."""
    if point_count == 1:
        return [alpha_max]
    if spacing == "linear":
        # This resolves the spacing to three significant digits.
        decimals = 2 - math.floor(math.log10(alpha_max) - math.log10(point_count))
        alphas = [round(alpha_max * k / point_count, decimals) for k in range(1, point_count)]
    elif alpha_max > _LOG_GRID_START:
        alphas = _build_log_grid(_LOG_GRID_START, alpha_max, point_count)
    else:
        alphas = _build_log_grid(max(alpha_max / 10, _MIN_LOG_GRID_START), alpha_max, point_count)
    return [*sorted({alpha for alpha in alphas if 0 < alpha < alpha_max}), alpha_max]


def _build_log_grid(alpha_min: float, alpha_max: float, point_count: int) -> list[float]:
    """Return a nearly logarithmic grid of `point_count` values, without its last, `alpha_max`.

    Round values such as 1, 2, 5 and 10 replace the grid points nearest to them, if the grid is
    dense enough. The points between these anchors are evenly spaced in ln α.
    """
    log_spacing = max(math.log(alpha_max / alpha_min) / (point_count - 1), _MIN_LOG_SPACING)
    mantissas: tuple[int, ...] = ()
    if log_spacing < _MAX_SPACING_FOR_1_2_5:
        mantissas = (1, 2, 5)
    elif log_spacing < _MAX_SPACING_FOR_DECADES:
        mantissas = (1,)
    anchors = {0: alpha_min}  # by index in the grid
    for exponent in range(-1, 10):  # from _LOG_GRID_START to limits.MAX_ALPHA
        for mantissa in mantissas:
            alpha = float(f"{mantissa}e{exponent}")
            index = round(math.log(alpha / alpha_min) / log_spacing)
            if 0 < index < point_count - 1:
                anchors.setdefault(index, alpha)
    anchors[point_count - 1] = alpha_max
    # With this many significant digits, rounding moves a point by at most a tenth of the spacing.
    digits = max(2, math.ceil(1.7 - math.log10(log_spacing)))
    return [
        float(f"{low * (high / low) ** (k / (high_index - low_index)):.{digits}g}")
        for (low_index, low), (high_index, high) in pairwise(anchors.items())
        for k in range(high_index - low_index)
    ]


def _deduplicate_by_step(alphas: list[float], n: int, batch: int) -> list[float]:
    """Return one α for each learning step that `alphas` fall on: the one nearest to that step.

    The last α is always retained, and those before the first step are dropped.
    """
    farthest_first = sorted(
        alphas, key=lambda alpha: -abs(alpha * n - count_examples_at(alpha, n, batch))
    )
    # A later entry overwrites an earlier one.
    alpha_by_example_count = {
        count_examples_at(alpha, n, batch): alpha for alpha in (*farthest_first, alphas[-1])
    }
    return sorted(alpha for count, alpha in alpha_by_example_count.items() if count > 0)
