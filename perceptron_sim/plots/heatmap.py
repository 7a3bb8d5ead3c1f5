"""Heat maps over two swept options, at one α."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from ..analysis.selection import (
    get_central_statistic,
)
from ..arrays import Array
from . import series, style
from .curves import (
    Curve,
    PlotOptions,
)
from .labels import describe_dependent_parameters
from .single_alpha import select_alpha


def draw_sweep_heatmap(
    axes: Axes, curves: list[Curve], axis_names: list[str], plot_options: PlotOptions
) -> None:
    """Draw the values at one α over the two options `axis_names`, and mark the minimal error."""
    _, alpha_indices, colorbar_label = select_alpha(curves, plot_options)
    mean = np.array([curve.mean[i] for curve, i in zip(curves, alpha_indices, strict=True)], float)
    theory = [curve.valid_theory[i] for curve, i in zip(curves, alpha_indices, strict=True)]
    values = np.array(theory, float) if np.isnan(mean).all() else mean
    x_name, y_name = axis_names
    x, columns = np.unique([curve.options[x_name] for curve in curves], return_inverse=True)
    y, rows = np.unique([curve.options[y_name] for curve in curves], return_inverse=True)
    grid = np.full((len(y), len(x)), np.nan)
    grid[rows, columns] = values
    color_scale = plot_options.yscale or series.infer_value_scale(values, plot_options, "log")
    draw_heatmap(axes, x, y, grid, colorbar_label, color_scale == "log", plot_options.xscale)
    is_minimum_meaningful = (
        plot_options.y.startswith("eps")
        and plot_options.stat == get_central_statistic(plot_options.stat)
        and "n" not in axis_names
    )
    if is_minimum_meaningful and not np.isnan(values).all():
        index = np.nanargmin(values)
        axes.plot(x[columns[index]], y[rows[index]], "w*", mec="black", markersize=11, mew=0.6)
        minimum = style.format_number(float(f"{values[index]:.3g}"))
        location = style.format_label({name: curves[index].options[name] for name in axis_names})
        axes.set_title(rf"$\bigstar$ least, {minimum}, at {location}", fontsize=10)
    if description := describe_dependent_parameters(curves, plot_options):
        axes.set_title("\n".join(filter(None, [axes.get_title(), description])), fontsize=10)
    axes.set(xlabel=style.format_symbol(x_name), ylabel=style.format_symbol(y_name))


def draw_heatmap(
    axes: Axes,
    x: Array,
    y: Array,
    grid: Array,
    colorbar_label: str,
    log_colors: bool,
    xscale: str | None = None,
) -> None:
    """Draw `grid`, of shape [len(y), len(x)], as cells centred on `x` and `y` with a colour bar."""
    xscale, yscale = xscale or style.infer_axis_scale(x), style.infer_axis_scale(y)
    edges = _compute_cell_edges(x, xscale), _compute_cell_edges(y, yscale)
    mesh = axes.pcolormesh(*edges, grid, norm=LogNorm() if log_colors else None, rasterized=True)
    axes.set(xscale=xscale, yscale=yscale)
    axes.tick_params(which="both", direction="out", top=False, right=False)
    colorbar = axes.figure.colorbar(mesh, ax=axes, label=colorbar_label)
    colorbar.ax.tick_params(which="both", direction="out")
    style.finalize_axes(colorbar.ax)


def _compute_cell_edges(centres: Array, scale: str) -> Array:
    """Return the edges of cells around increasing `centres`, midway on an axis with `scale`."""
    if scale == "log" and centres[0] > 0:
        return np.exp(_compute_cell_edges(np.log(centres), "linear"))
    midpoints = (centres[1:] + centres[:-1]) / 2
    margin = np.diff(centres).min() / 2
    return np.array([centres[0] - margin, *midpoints, centres[-1] + margin])
