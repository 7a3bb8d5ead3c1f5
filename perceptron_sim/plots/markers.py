"""Add markers to a thinned curve wherever thinning would hide one of its features."""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from ..arrays import Array, Indices

# As fractions of the height of the axes.
_MAX_DEVIATION = 0.02  # of an omitted value from the line between the markers beside it
_MAX_VERTICAL_GAP = 0.1  # between two markers that have omitted values between them
_NOISE_SEM_FACTOR = 2  # standard errors, which are added to that deviation
_MAX_ADDED_MARKERS = 200  # a noisy curve of 10⁵ values would otherwise get nearly all


def add_feature_markers(
    axes: Axes, x: Array, y: Array, errors: Array, indices: Indices, y_values: ArrayLike
) -> Indices:
    """Return `indices` and additional ones, so that every peak, bend and drop has markers.

    Args:
        axes: The axes, with their scales already set.
        x, y: All values of the curve.
        errors: The standard errors of `y`, or NaN. A deviation within them is treated as noise.
        indices: The increasing indices of the evenly spaced markers.
        y_values: Values that span the range of the y axis.
    """
    if len(indices) < 2:
        return indices
    y_transform = axes.yaxis.get_transform()
    scaled_y_values = y_transform.transform(_select_drawable(axes, np.ravel(y_values)))
    scaled_x, scaled_y = axes.xaxis.get_transform().transform(x), y_transform.transform(y)
    candidates = np.arange(indices[0], indices[-1] + 1)
    candidates = candidates[np.isin(y[candidates], _select_drawable(axes, y))]
    if len(candidates) < 2 or not len(scaled_y_values) or not (height := np.ptp(scaled_y_values)):
        return indices
    noise = y_transform.transform(y + _NOISE_SEM_FACTOR * np.nan_to_num(errors)) - scaled_y
    max_deviation = _MAX_DEVIATION + noise[candidates] / height
    scaled_x, scaled_y = scaled_x[candidates], scaled_y[candidates] / height
    has_marker = np.isin(candidates, indices)
    has_marker[[0, -1]] = True
    for _ in range(_MAX_ADDED_MARKERS):
        excess = _compute_excess(scaled_x, scaled_y, np.flatnonzero(has_marker), max_deviation)
        if excess.max() <= 1:
            break
        has_marker[excess.argmax()] = True
    return np.union1d(indices, candidates[has_marker])


def _select_drawable(axes: Axes, y: Array) -> Array:
    """Return the finite values of `y`, and only the positive ones on a logarithmic axis."""
    return y[np.isfinite(y) & ((y > 0) | (axes.get_yscale() != "log"))]


def _compute_excess(x: Array, y: Array, markers: Indices, max_deviation: Array) -> Array:
    """Return each point's error relative to its tolerance, if only `markers` are drawn.

    The error is the deviation from the line between the adjacent markers (relative to
    `max_deviation`), or the vertical distance to the nearer one. Above 1, the point needs a marker.
    """
    right = markers[markers.searchsorted(np.arange(len(x)))]
    left = markers[markers.searchsorted(np.arange(len(x)), "right") - 1]
    width = x[right] - x[left]
    fraction = np.divide(x - x[left], width, out=np.zeros(len(x)), where=width != 0)
    deviation = np.abs(y - y[left] - fraction * (y[right] - y[left]))
    max_deviation = np.max([max_deviation, max_deviation[left], max_deviation[right]], axis=0)
    distance = np.minimum(np.abs(y - y[left]), np.abs(y - y[right]))
    return np.maximum(deviation / max_deviation, 2 * distance / _MAX_VERTICAL_GAP)
