"""The choice of α for the plots that show only one: sweeps, heat maps and histograms."""

from ..analysis.selection import (
    find_alpha_index,
    is_passage,
)
from . import style
from .curves import (
    Curve,
    PlotOptions,
)
from .labels import format_axis_label


def select_alpha(curves: list[Curve], plot_options: PlotOptions) -> tuple[float, list[int], str]:
    """Return the α to plot, its index in each curve, and the label of the observable at that α.

    The α is that of --at, or else the largest that all `curves` reach.
    """
    alpha = plot_options.at
    if alpha is None:
        alpha = min(curve.alpha[-1] for curve in curves)
    curve_by_source = {id(curve.source): curve for curve in curves}
    index_by_source = {
        source_id: find_alpha_index(curve.source, float(alpha), curve.options["file"])
        for source_id, curve in curve_by_source.items()
    }
    label = format_axis_label(curves[0], plot_options)
    if not is_passage(curves[0].source, curves[0].y):
        label += f" at {style.format_label({'alpha': alpha})}"
    return alpha, [index_by_source[id(curve.source)] for curve in curves], label
