"""Line plots of an observable against α, another observable or a swept option.

`varied_names` are the options in which the curves differ. The `draw_*` functions return their
legend entries.
"""

import logging
from collections import defaultdict
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from xarray import Dataset

from ..analysis.fitting import fit_dataset
from ..analysis.selection import (
    get_central_statistic,
    is_passage,
    list_scalar_observables,
)
from ..errors import BadInput
from ..parsing import is_user_function_name
from . import series, style
from .curves import (
    Curve,
    PlotOptions,
    get_distinguishing_options,
)
from .dense_theory import DenseTheorySolver
from .labels import format_axis_label, format_legend_label
from .series import NEUTRAL_COLOR, PlotSeries
from .single_alpha import select_alpha
from .style import LegendEntry

log = logging.getLogger(__name__)

_MIN_ASYMPTOTE_ALPHA = 10  # a curve that ends earlier is not yet in its asymptotic regime


def _get_series_key(curve: Curve, varied_names: list[str]) -> str:
    """Return a key that is equal for curves with the same component and legend options."""
    return repr((curve.component_key, get_distinguishing_options(curve, varied_names)))


def draw_curves(
    axes: Axes, curves: list[Curve], varied_names: list[str], plot_options: PlotOptions
) -> list[LegendEntry]:
    """Draw each distinct curve against α, with its asymptote."""
    curves = [*{_get_series_key(curve, varied_names): curve for curve in curves}.values()]
    x_grid = curves[0].x[curves[0].x != 0]
    if plot_options.xlim:
        curves = [curve.crop_alpha_range(*sorted(plot_options.xlim)) for curve in curves]
    solver = DenseTheorySolver(plot_options.functions)
    all_series = [
        PlotSeries(
            format_legend_label([curve], varied_names, plot_options),
            curve.x,
            curve.mean,
            curve.sem,
            curve.theory,
            solve_dense_theory=partial(solver.solve_over_alpha, curve),
            compute_fit=partial(_fit_curves, [curve], "alpha", plot_options),
            theory_label=curve.theory_label,
            theory_holds_until=curve.theory_holds_until,
            is_single_student="student" in curve.source_indices,
        )
        for curve in curves
    ]
    entries = series.draw_series(axes, all_series, x_grid, plot_options, "alpha")
    axes.autoscale_view()
    if not plot_options.fit:
        entries += _draw_asymptotes(axes, curves, plot_options)
    axes.set_xlabel(style.format_symbol("alpha"))
    axes.set_ylabel(format_axis_label(curves[0], plot_options))
    return entries


def _draw_asymptotes(
    axes: Axes, curves: list[Curve], plot_options: PlotOptions
) -> list[LegendEntry]:
    """Draw each visible asymptote over the last decade of α. One that all share is drawn once."""
    bottom, top = axes.get_ylim()
    asymptotes = [
        (style.get_color(index, len(curves)), curve.asymptote, curve.x[-1])
        for index, curve in enumerate(curves)
        if curve.asymptote
        and curve.x[-1] >= _MIN_ASYMPTOTE_ALPHA
        and bottom < curve.asymptote(curve.x[-1]) < top
    ]
    if len(asymptotes) > 1 and len({asymptote for _, asymptote, _ in asymptotes}) == 1:
        asymptotes = [(NEUTRAL_COLOR, asymptotes[0][1], max(alpha for _, _, alpha in asymptotes))]
    entries: list[LegendEntry] = []
    for default_color, asymptote, final_alpha in asymptotes:
        initial_alpha = max(final_alpha / 10, _MIN_ASYMPTOTE_ALPHA / 2)
        x = np.geomspace(initial_alpha, final_alpha, series.GUIDE_POINT_COUNT)
        color = plot_options.line_style.get("color", default_color)
        label = f"asymptote {asymptote.format_tex()}"
        line = Line2D(x, asymptote(x), label=label, color=color, **series.GUIDE_LINE_STYLE)
        entries.append(axes.add_artist(line))  # Unlike `plot`, this leaves the limits unchanged.
    return entries


def draw_parametric_curves(
    axes: Axes, curves: list[Curve], varied_names: list[str], plot_options: PlotOptions, x_name: str
) -> list[LegendEntry]:
    """Draw each curve against the observable `x_name` of the same students, parametrized by α."""
    solver = DenseTheorySolver(plot_options.functions)
    x_stat = get_central_statistic(plot_options.stat)
    all_series = []
    for curve in curves:
        x_curve = curve.replace_observable(x_name, x_stat)
        all_series.append(
            PlotSeries(
                format_legend_label([curve], varied_names, plot_options),
                x_curve.theory if np.isnan(x_curve.mean).all() else x_curve.mean,
                curve.mean,
                curve.sem,
                curve.valid_theory,
                solve_dense_theory=partial(solver.solve_parametric_curve, curve, x_curve),
                compute_fit=partial(_fit_curves, [curve], x_name, plot_options),
                theory_label=curve.theory_label,
                is_single_student="student" in curve.source_indices,
            )
        )
    entries = series.draw_series(axes, all_series, all_series[0].x, plot_options, x_name)
    axes.set_xlabel(style.format_quantity(x_name, x_stat))
    axes.set_ylabel(format_axis_label(curves[0], plot_options))
    return entries


def _fit_curves(
    curves: list[Curve], x_name: str, plot_options: PlotOptions, alpha: float | None = None
) -> Dataset:
    """Fit one curve against α or an observable, or several at `alpha` against a swept option."""
    first = curves[0]
    is_swept = x_name in first.source.dims and x_name != "alpha"
    is_function_of_alpha = x_name in ("alpha", *list_scalar_observables(first.source))
    has_one_source = all(curve.source is first.source for curve in curves)
    if not (has_one_source and (is_swept or is_function_of_alpha)):
        raise BadInput(
            f"--fit needs the values of {x_name} in one result; join the files with psim merge"
        )
    indexer: dict[str, int | list[int]] = {**first.source_indices}
    if is_swept:
        indexer[x_name] = [curve.source_indices[x_name] for curve in curves]
    alpha = None if is_passage(first.source, first.y) else alpha
    dataset = first.source.isel(indexer)
    return fit_dataset(dataset, first.y, plot_options.stat, x_name, alpha, law=plot_options.law)


def draw_sweep(
    axes: Axes, curves: list[Curve], varied_names: list[str], plot_options: PlotOptions, x_name: str
) -> list[LegendEntry]:
    """Draw the values at one α against the option `x_name`, a series per set of other options."""
    legend_names = [name for name in varied_names if name != x_name]
    curves = sorted(curves, key=lambda curve: curve.options[x_name])
    alpha, alpha_indices, y_label = select_alpha(curves, plot_options)
    groups = defaultdict(list)
    for curve, alpha_index in zip(curves, alpha_indices, strict=True):
        groups[_get_series_key(curve, legend_names)].append((curve, alpha_index))
    solver, all_series = DenseTheorySolver(plot_options.functions), []
    for group in groups.values():
        group_curves = [curve for curve, _ in group]
        rows = [
            (curve.options[x_name], curve.mean[i], curve.sem[i], curve.valid_theory[i])
            for curve, i in group
        ]
        x, mean, sem, theory = np.transpose(rows)
        first_curve, alpha_index = group[0]
        actual_alpha = first_curve.x[alpha_index]
        all_series.append(
            PlotSeries(
                format_legend_label(group_curves, legend_names, plot_options),
                x,
                mean,
                sem,
                theory,
                partial(solver.solve_over_option, group_curves, x_name, actual_alpha, theory),
                partial(_fit_curves, group_curves, x_name, plot_options, alpha),
                first_curve.theory_label,
            )
        )
    x_grid = np.concatenate([plot_series.x for plot_series in all_series])
    entries = series.draw_series(axes, all_series, x_grid, plot_options, x_name)
    has_sparse_theory = any(line.get_marker() == "_" for line in axes.lines)
    if has_sparse_theory and any(map(is_user_function_name, curves[0].options.values())):
        log.info("the theory is marked at the swept values; for a line, give your --rule again")
    # The x axis also covers the sweep points that have failed and have no marker.
    axes.dataLim.update_from_data_x([curve.options[x_name] for curve in curves], ignore=False)
    axes.autoscale_view()
    axes.set(xlabel=style.format_symbol(x_name), ylabel=y_label)
    return entries
