"""Histograms over students, at one α."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

from ..arrays import Array
from ..errors import BadInput
from . import series, style
from .curves import (
    Curve,
    PlotOptions,
)
from .labels import format_legend_label
from .series import NEUTRAL_COLOR
from .single_alpha import select_alpha
from .style import LegendEntry

_MIN_BIN_COUNT = 5  # to show the shape of a small sample
_MAX_BIN_COUNT = 80  # to keep the bins wider than the line


def draw_histograms(
    axes: Axes, curves: list[Curve], varied_names: list[str], plot_options: PlotOptions
) -> list[LegendEntry]:
    """Draw each curve's distribution over students at one α, and its theory as a vertical line."""
    if plot_options.stat != "mean" or any(curve.y not in curve.source for curve in curves):
        raise BadInput("a histogram needs per-student values, and does not support --stat")
    if len(curves) > series.MAX_LEGIBLE_CURVES:
        raise BadInput(
            f"{len(curves)} histograms are too many for one plot "
            f"(at most {series.MAX_LEGIBLE_CURVES}); select fewer with --where"
        )
    _, alpha_indices, x_label = select_alpha(curves, plot_options)
    default_labels = [format_legend_label([curve], varied_names, plot_options) for curve in curves]
    labels = series.resolve_labels(default_labels, plot_options)
    entries: list[LegendEntry] = []
    theory_colors = {}  # by the rounded value, so that equal theories are drawn once
    for index, (curve, alpha_index) in enumerate(zip(curves, alpha_indices, strict=True)):
        per_student = curve.source[curve.y].isel(curve.source_indices | {"alpha": alpha_index})
        default_color = style.get_color(index, len(curves))
        color = plot_options.line_style.get("color", default_color)
        entries += _draw_histogram(axes, per_student.dropna("student").values, color, labels[index])
        if np.isfinite(theory := curve.valid_theory[alpha_index]):
            theory_colors[float(f"{theory:.4g}")] = default_color
    for theory, color in theory_colors.items():
        color = color if len(theory_colors) > 1 else NEUTRAL_COLOR
        axes.axvline(theory, color=color, **series.GUIDE_LINE_STYLE)
    if theory_colors:
        label = curves[0].theory_label
        entries.append(Line2D([], [], color=NEUTRAL_COLOR, label=label, **series.GUIDE_LINE_STYLE))
    axes.set(xlabel=x_label, ylabel="probability density")
    axes.set(xscale=plot_options.xscale or "linear", yscale=plot_options.yscale or "linear")
    return entries


def _draw_histogram(axes: Axes, sample: Array, color: ColorType, label: str) -> list[LegendEntry]:
    """Draw the density of `sample`. Infinite first-passage times are only counted in the label."""
    if infinite_count := int(np.isinf(sample).sum()):
        note = f"{infinite_count:,} of {len(sample):,} never pass"
        label = f"{label}, {note}" if label else note
        sample = sample[np.isfinite(sample)]
    if not len(sample):
        return []
    rice_rule_bin_count = 2 * len(sample) ** (1 / 3)
    bin_count = int(np.clip(rice_rule_bin_count, _MIN_BIN_COUNT, _MAX_BIN_COUNT))
    density, edges = np.histogram(sample, bin_count, density=True)
    label = label or f"{len(sample):,} students"
    return [axes.stairs(density, edges, color=color, linewidth=1.2, label=label)]
