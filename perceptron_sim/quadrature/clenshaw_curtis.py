"""Adaptive Clenshaw-Curtis quadrature of several integrands at once, for use inside kernels.

The integration range is divided into panels. The nodes include both ends of each panel, so a
discontinuity is always detected, and bisection then locates it. A panel's error is estimated from
the difference to a rule of half the order, which uses every second node.
"""

from collections.abc import Callable
from typing import Annotated, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..arrays import Array
from ..jit.primitives import dot
from ..jit.records import Float64Buffer, Record

Context = TypeVar("Context")

NODE_COUNT = 32
MAX_PANELS = 4000
MAX_BREAKPOINTS = 256
# Indices of an integral, the integral of its magnitude, and its estimated error.
SUM, MAGNITUDE, _ERROR = range(3)

# The rule has _ORDER + 1 nodes. One more node, of weight 0, fills the vector registers.
_ORDER = NODE_COUNT - 2
# No panel is narrower than this fraction of its position, or than _MIN_PANEL_WIDTH near 0.
_RELATIVE_RESOLUTION = 1e-13
_MIN_PANEL_WIDTH = 1e-40
# An error below this is accepted however small the integral is.
_ABSOLUTE_TOLERANCE = 1e-120
# A panel narrower than this fraction of its position is taken to contain a discontinuity. Its true
# error is as large as the estimate, whereas a smooth panel's is far smaller, so its tolerance is
# multiplied by _DISCONTINUITY_TOLERANCE_FACTOR.
_DISCONTINUITY_WIDTH = 1e-4
_DISCONTINUITY_TOLERANCE_FACTOR = 1e-3
# The ratio of the distances of successive panel boundaries from a breakpoint.
_GRADING_RATIO = 4


def _compute_weights(order: int) -> Array:
    """Return the weights on the nodes cos(kπ/order) that integrate each Chebyshev polynomial."""
    degrees = np.arange(order + 1)
    integrals = [0 if k % 2 else 2 / (1 - k * k) for k in degrees]
    polynomials = np.cos(np.outer(degrees, degrees) * np.pi / order)
    return np.linalg.solve(polynomials, integrals).astype(float)


# The nodes on [0, 1]. The end nodes lie just inside, so that at a discontinuity on a panel
# boundary, each of the two panels evaluates the limit from its own side.
ABSCISSAS = ((1 + np.cos(np.arange(NODE_COUNT) * np.pi / _ORDER)) / 2).clip(
    _RELATIVE_RESOLUTION, 1 - _RELATIVE_RESOLUTION
)
_FULL_ORDER_WEIGHTS, _HALF_ORDER_WEIGHTS = np.zeros((2, NODE_COUNT))
_FULL_ORDER_WEIGHTS[:-1] = _compute_weights(_ORDER) / 2
_HALF_ORDER_WEIGHTS[:-1:2] = _compute_weights(_ORDER // 2) / 2
_ERROR_WEIGHTS = _FULL_ORDER_WEIGHTS - _HALF_ORDER_WEIGHTS


class QuadratureWorkspace(Record):
    """The working memory of one adaptive integral of `shape.integrand_count` integrands."""

    # The integrands at the nodes of the current panel.
    values: Annotated[Float64Buffer, "integrand_count", NODE_COUNT]
    # Non-negative scales of those values. The tolerance is relative to their integral.
    magnitudes: Annotated[Float64Buffer, "integrand_count", NODE_COUNT]
    # The SUM and the MAGNITUDE over all panels.
    totals: Annotated[Float64Buffer, 2, "integrand_count"]
    panel_bounds: Annotated[Float64Buffer, MAX_PANELS, 2]
    # The SUM, the MAGNITUDE and the _ERROR of each panel.
    panel_sums: Annotated[Float64Buffer, MAX_PANELS, 3, "integrand_count"]
    # The indices of the panels that have yet to be evaluated.
    pending_panels: Annotated[NDArray[np.int64], 2 * MAX_PANELS]
    # The position and the layer width of each breakpoint.
    breakpoints: Annotated[Float64Buffer, MAX_BREAKPOINTS, 2]
    breakpoint_count: int
    # Set when MAX_PANELS or MAX_BREAKPOINTS is exceeded.
    has_failed: int


def add_breakpoint(workspace: QuadratureWorkspace, position: float, layer_width: float) -> None:
    """Make `create_panels` end a panel at `position`.

    The panels become narrower toward `position`, down to `layer_width`, which may be infinite.
    """
    if workspace.breakpoint_count < MAX_BREAKPOINTS:
        workspace.breakpoints[workspace.breakpoint_count, 0] = position
        workspace.breakpoints[workspace.breakpoint_count, 1] = layer_width
        workspace.breakpoint_count += 1
    else:
        workspace.has_failed = 1


def create_panels(workspace: QuadratureWorkspace, low: float, high: float, max_width: float) -> int:
    """Cover [low, high] with panels that are graded toward the breakpoints; return their number."""
    panel_count = 0
    while low < high and panel_count < MAX_PANELS:
        end = min(low + max_width, high)
        for k in range(workspace.breakpoint_count):
            offset, layer_width = workspace.breakpoints[k, 0] - low, workspace.breakpoints[k, 1]
            graded_width = (1 - 1 / _GRADING_RATIO if offset > 0 else 1 - _GRADING_RATIO) * offset
            end = min(end, low + max(layer_width, graded_width, _RELATIVE_RESOLUTION * abs(low)))
            end = min(end, workspace.breakpoints[k, 0]) if offset > 0 else end
        workspace.panel_bounds[panel_count, 0], workspace.panel_bounds[panel_count, 1] = low, end
        panel_count, low = panel_count + 1, end
    return panel_count


def exceeds_tolerance(workspace: QuadratureWorkspace, tolerance: float) -> bool:
    """Return whether the first integrand's relative error on this panel exceeds `tolerance`."""
    error = abs(dot(workspace.values[0], _ERROR_WEIGHTS))
    return error > tolerance * dot(workspace.magnitudes[0], _FULL_ORDER_WEIGHTS)


def make_integrator(
    integrand: Callable[[QuadratureWorkspace, Context, float, float], None],
) -> Callable[[QuadratureWorkspace, Context, int, float], None]:
    """Return a function that integrates `integrand` adaptively.

    `integrand(workspace, context, low, high)` must fill `workspace.values` and
    `workspace.magnitudes` at the nodes of the panel [low, high]. Each integrand gets a separate
    function, because integrals are nested and a kernel cannot recurse.
    """

    def integrate(
        workspace: QuadratureWorkspace, context: Context, panel_count: int, tolerance: float
    ) -> None:
        """Fill `workspace.totals`, bisecting the initial panels until each meets `tolerance`."""
        pending_count = panel_count
        for panel in range(panel_count):
            workspace.pending_panels[panel] = panel
        while pending_count:
            for k in range(pending_count):
                panel = workspace.pending_panels[k]
                low, high = workspace.panel_bounds[panel, 0], workspace.panel_bounds[panel, 1]
                integrand(workspace, context, low, high)
                _sum_panel(workspace, panel)
            _sum_totals(workspace, panel_count)
            pending_count = _bisect_unconverged_panels(workspace, panel_count, tolerance)
            panel_count += pending_count // 2

    return integrate


def _sum_panel(workspace: QuadratureWorkspace, panel: int) -> None:
    """Apply the quadrature rule to the current node values, and store the sums under `panel`."""
    width = workspace.panel_bounds[panel, 1] - workspace.panel_bounds[panel, 0]
    for row in range(len(workspace.values)):
        values, magnitudes = workspace.values[row], workspace.magnitudes[row]
        workspace.panel_sums[panel, SUM, row] = width * dot(values, _FULL_ORDER_WEIGHTS)
        workspace.panel_sums[panel, MAGNITUDE, row] = width * dot(magnitudes, _FULL_ORDER_WEIGHTS)
        workspace.panel_sums[panel, _ERROR, row] = width * abs(dot(values, _ERROR_WEIGHTS))


def _sum_totals(workspace: QuadratureWorkspace, panel_count: int) -> None:
    """Fill `workspace.totals` with the sums over the first `panel_count` panels."""
    for statistic in (SUM, MAGNITUDE):
        for row in range(len(workspace.values)):
            total = 0.0
            for panel in range(panel_count):
                total += workspace.panel_sums[panel, statistic, row]
            workspace.totals[statistic, row] = total


def _bisect_unconverged_panels(
    workspace: QuadratureWorkspace, panel_count: int, tolerance: float
) -> int:
    """Bisect each panel whose error exceeds `tolerance` times the total magnitude.

    Both halves are listed in `workspace.pending_panels`. Return the number of halves.
    """
    pending_count = 0
    for panel in range(0 if workspace.has_failed else panel_count):
        low, high = workspace.panel_bounds[panel, 0], workspace.panel_bounds[panel, 1]
        new_panel = panel_count + pending_count // 2
        has_discontinuity = high - low < _DISCONTINUITY_WIDTH * abs(high + low)
        tolerance_factor = _DISCONTINUITY_TOLERANCE_FACTOR if has_discontinuity else 1.0
        panel_tolerance = tolerance * tolerance_factor
        is_unconverged = False
        for row in range(len(workspace.values)):
            max_error = panel_tolerance * workspace.totals[MAGNITUDE, row] + _ABSOLUTE_TOLERANCE
            is_unconverged |= workspace.panel_sums[panel, _ERROR, row] > max_error
        min_width = _RELATIVE_RESOLUTION * abs(high + low) + _MIN_PANEL_WIDTH
        if new_panel == MAX_PANELS:
            workspace.has_failed = 1
        elif is_unconverged and high - low > min_width:
            middle = (low + high) / 2
            workspace.panel_bounds[panel, 1] = workspace.panel_bounds[new_panel, 0] = middle
            workspace.panel_bounds[new_panel, 1] = high
            workspace.pending_panels[pending_count] = panel
            workspace.pending_panels[pending_count + 1] = new_panel
            pending_count += 2
    return pending_count
