"""Draw series on one pair of axes: markers for a simulation, and a line for its theory."""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType
from xarray import Dataset

from ..analysis.fit_models import FIT_MODELS
from ..arrays import Array
from ..errors import BadInput
from . import style
from .curves import PlotOptions
from .markers import add_feature_markers
from .style import KeywordArguments, LegendEntry

log = logging.getLogger(__name__)

NEUTRAL_COLOR = "0.3"  # dark grey, for elements that apply to all series
MIN_LINE_POINTS = 25  # a line through fewer values would misrepresent the curve between them
GUIDE_POINT_COUNT = 50  # enough for the smooth line of a fit or an asymptote
GUIDE_LINE_STYLE: style.KeywordArguments = {"linestyle": "--", "linewidth": 0.9}
MAX_LEGIBLE_CURVES = 8  # more are hard to distinguish in one plot
_INVALID_THEORY_OPACITY = 0.25  # of a theory beyond `theory_holds_until`
_MAX_SERIES_COUNT = 40  # more cannot be distinguished by colour and marker
# Markers per series. Beside a theory there are fewer, and fewer again with each added series, so
# that its line stays visible.
_MARKERS_WITHOUT_THEORY = 50
_MAX_MARKERS_WITH_THEORY = 25
_MIN_MARKERS_WITH_THEORY = 12
_MARKER_DECREMENT_PER_SERIES = 3
# The ratio of the largest to the smallest value above which the y axis is logarithmic.
_LOG_LOG_RATIO = 5  # on a logarithmic x axis, where a power law becomes a straight line
_SEMILOG_RATIO = 50  # on a linear x axis
_SIGNED_OBSERVABLES = ("r", "d", "overlap_teacher", "overlap_student", "bias", "heads")
_MAX_INSIDE_LEGEND_ENTRIES = 6  # a longer legend would hide data
_MAX_LEGEND_ROWS = 15  # as many as fit the height of the default figure


class PlotSeries(NamedTuple):
    """The simulated and theoretical values of one legend entry. Missing values are NaN."""

    label: str
    x: Array
    mean: Array
    sem: Array
    theory: Array
    # Takes whether the x axis is logarithmic. Returns x and the theory on a dense grid, or None.
    solve_dense_theory: Callable[[bool], tuple[Array, Array] | None]
    compute_fit: Callable[[], Dataset]
    theory_label: str
    theory_holds_until: float = np.inf  # the x beyond which the theory is drawn faintly
    is_single_student: bool = False  # if so, it is drawn as a thin line through all values

    @property
    def is_simulated(self) -> bool:
        return not np.isnan(self.mean).all()


def resolve_labels(default_labels: list[str], plot_options: PlotOptions) -> list[str]:
    """Return the legend labels from --label, or else `default_labels`."""
    if plot_options.label and len(plot_options.label) != len(default_labels):
        raise BadInput(
            f"there are {len(default_labels)} curves, but {len(plot_options.label)} of --label; "
            "give one for each"
        )
    return [*map(style.escape_invalid_mathtext, plot_options.label)] or default_labels


def draw_series(
    axes: Axes, all_series: list[PlotSeries], x_grid: Array, plot_options: PlotOptions, x_name: str
) -> list[LegendEntry]:
    """Draw the simulation, theory and fit of each series, and return the legend entries.

    Args:
        x_grid: The x values whose spacing determines the default scale of the x axis.
        x_name: The name of the x variable, for the formula of a fit.
    """
    if len(all_series) > _MAX_SERIES_COUNT:
        raise BadInput(
            f"{len(all_series)} curves are too many for one plot (at most {_MAX_SERIES_COUNT}); "
            "select fewer with --where"
        )
    y_values = np.concatenate([y for series in all_series for y in (series.mean, series.theory)])
    axes.set_xscale(plot_options.xscale or _infer_x_scale(x_grid, plot_options))
    axes.set_yscale(
        plot_options.yscale or infer_value_scale(y_values, plot_options, axes.get_xscale())
    )
    has_common_theory = _has_common_theory(all_series)
    theory_lines: list[Line2D] = []
    entries: list[LegendEntry] = []
    fit_lines: list[Line2D] = []
    # Colours and markers continue after those of any series that `axes` already has.
    first_index = len(axes.containers)
    labels = resolve_labels([series.label for series in all_series], plot_options)
    for index, (series, label) in enumerate(zip(all_series, labels, strict=True), first_index):
        default_color = style.get_color(index, first_index + len(all_series))
        properties = {"color": default_color, **plot_options.line_style}
        color = properties["color"]
        if np.isfinite(series.theory).any() and not (has_common_theory and theory_lines):
            overrides = {"label": label, "color": NEUTRAL_COLOR if has_common_theory else color}
            theory_lines.append(_draw_theory(axes, series, plot_options, properties | overrides))
        if series.is_simulated:
            marker_count = _get_marker_count(len(all_series), has_theory=bool(theory_lines))
            properties["label"] = label or "simulation"
            entry = _draw_students(
                axes, series, plot_options, marker_count, index, y_values, properties
            )
            entries.append(entry)
        else:
            entries += theory_lines[-1:]
        fitted_values = series.mean if series.is_simulated else series.theory
        if plot_options.fit and np.isfinite(fitted_values[-1]):
            fit_lines += _draw_fit(axes, series, color, x_name)
    if plot_options.stat == "bias" and axes.get_yscale() == "linear":
        axes.axhline(0, color=NEUTRAL_COLOR, linewidth=0.6)
    legend_color = color if len(all_series) == 1 else NEUTRAL_COLOR
    entries += _make_theory_entries(all_series, theory_lines, legend_color)
    is_informative = len(entries) > 1 or plot_options.label or plot_options.dependent_parameters
    return [*entries, *fit_lines] if is_informative else [*fit_lines]


def _get_marker_count(series_count: int, has_theory: bool) -> int:
    """Return the number of evenly spaced markers for each of `series_count` series."""
    if not has_theory:
        return _MARKERS_WITHOUT_THEORY
    decrement = _MARKER_DECREMENT_PER_SERIES * (series_count - 1)
    return max(_MIN_MARKERS_WITH_THEORY, _MAX_MARKERS_WITH_THEORY - decrement)


def _make_theory_entries(
    all_series: list[PlotSeries], theory_lines: list[Line2D], color: ColorType
) -> list[Line2D]:
    """Return the legend entries that explain `theory_lines` and their faint continuations."""
    entries = []
    if theory_lines and any(series.is_simulated for series in all_series):
        entry = Line2D([], [], color=color, markersize=12, label=all_series[0].theory_label)
        entry.set(linestyle=theory_lines[0].get_linestyle(), marker=theory_lines[0].get_marker())
        entries.append(entry)
    if any(
        np.isfinite(series.theory[series.x > series.theory_holds_until]).any()
        for series in all_series
    ):
        label = "theory, past its range"
        entries.append(Line2D([], [], color=color, alpha=_INVALID_THEORY_OPACITY, label=label))
    return entries


def _has_common_theory(all_series: list[PlotSeries]) -> bool:
    """Return whether there are several series, all simulated, that end on the same theory.

    That is the case in a sweep over N. The last two values are compared, to below a pixel.
    """
    first = all_series[0]
    return len(all_series) > 1 and all(
        series.is_simulated
        and np.isclose(series.x[-1], first.x[-1])
        and series.theory_holds_until == first.theory_holds_until
        and np.allclose(
            np.interp(first.x, series.x, series.theory)[-2:], first.theory[-2:], rtol=1e-4, atol=0
        )
        for series in all_series
    )


def _draw_students(
    axes: Axes,
    series: PlotSeries,
    plot_options: PlotOptions,
    marker_count: int,
    series_index: int,
    y_values: Array,
    properties: KeywordArguments,
) -> LegendEntry:
    """Draw a statistic over the students as markers, or a single student as a line.

    Args:
        marker_count: The number of markers on a smooth curve. Peaks and drops get additional ones.
        series_index: Selects the shape and the offset of the markers.
        y_values: The values of all series, which determine the range of the y axis.
        properties: The matplotlib properties of the markers or the line.
    """
    x, y = series.x, series.mean
    if series.is_single_student and len(x) >= MIN_LINE_POINTS:
        x, y = _clip_to_x_limits(axes, x, y, plot_options)
        properties = {"linewidth": 0.7, **properties}
        return axes.plot(x, y, **properties)[0]
    indices = style.select_marker_indices(
        axes, np.where(np.isfinite(y), x, np.nan), marker_count, series_index, plot_options.xlim
    )
    indices = add_feature_markers(axes, x, y, series.sem, indices, plot_options.ylim or y_values)
    errors = None if series.is_single_student else series.sem[indices]
    return style.draw_points(axes, x[indices], y[indices], errors, series_index, **properties)


def _clip_to_x_limits(
    axes: Axes, x: Array, y: Array, plot_options: PlotOptions
) -> tuple[Array, Array]:
    """Return the points within --xlim and one beyond each end, less any x ≤ 0 on a log axis."""
    low, high = sorted(plot_options.xlim or (-np.inf, np.inf))
    is_inside_or_adjacent = np.convolve((low <= x) & (x <= high), np.ones(3))[1:-1] > 0
    is_drawn = is_inside_or_adjacent & ((x > 0) | (axes.get_xscale() != "log"))
    return x[is_drawn], y[is_drawn]


def _draw_theory(
    axes: Axes, series: PlotSeries, plot_options: PlotOptions, properties: KeywordArguments
) -> Line2D:
    """Draw the theory of `series` as a line with `properties`, on a dense grid if possible.

    Sparse values that are not constant get a dash each, since a line would be misleading.
    """
    properties = {key: value for key, value in properties.items() if not key.startswith("marker")}
    x, y = series.solve_dense_theory(axes.get_xscale() == "log") or (series.x, series.theory)
    is_constant = len(x) > 1 and np.allclose(y, y[0], rtol=1e-9, atol=0)
    if len(x) < MIN_LINE_POINTS and not is_constant:
        properties |= {"marker": "_", "markersize": 14, "linestyle": "none"}
    x, y = _clip_to_x_limits(axes, x, y, plot_options)
    is_valid = x <= series.theory_holds_until
    if not is_valid.all():
        axes.plot(x, y, **properties)[0].set(alpha=_INVALID_THEORY_OPACITY, label="_faint")
    return axes.plot(x[is_valid], y[is_valid], **properties)[0]


def _draw_fit(axes: Axes, series: PlotSeries, color: ColorType, x_name: str) -> list[Line2D]:
    """Fit `series`, log the fit's warnings, and draw it over the fitted range of x."""
    fit = series.compute_fit()
    fit_model = FIT_MODELS[fit.attrs["law"]]
    start, stop = fit.attrs["from"], fit.attrs["to"]
    if fit.attrs["against"] != fit.attrs["along"]:  # The range is in α, which is not the x axis.
        fitted_x = series.x[-fit.attrs["values"] :]
        start, stop = np.nanmin(fitted_x), np.nanmax(fitted_x)
    if fit_model.uses_log_x:
        x = np.geomspace(max(start, 1e-300), stop, GUIDE_POINT_COUNT)  # geomspace rejects 0
    else:
        x = np.linspace(start, stop, GUIDE_POINT_COUNT)
    if (verdict := fit.verdict.item()) != fit_model.title:
        log.warning("the fit is drawn, but %s", verdict)
    for note in fit.attrs["notes"].splitlines():
        log.warning("%s", note)
    slope, intercept = fit[fit_model.slope_name].item(), fit[fit_model.intercept_name].item()
    slope_error = fit[f"{fit_model.slope_name}_error"].item()
    label = f"fit: {_format_fit(fit.attrs['law'], slope, slope_error, intercept, x_name)}"
    return axes.plot(x, fit_model(x, slope, intercept), "-.", color=color, lw=0.9, label=label)


def _format_fit(model_name: str, slope: float, error: float, intercept: float, x_name: str) -> str:
    """Return the TeX formula of a fit, with `slope` rounded to two digits of its `error`."""
    digits = int(np.clip(1 - np.floor(np.log10(error)), 1, 6)) if 0 < error < np.inf else 3
    slope_text = f"{slope:.{digits}f}" + (rf" \pm {error:.{digits}f}" if error > 0 else "")
    intercept_text = style.format_number(float(f"{intercept:.3g}"))
    symbol = style.format_symbol(x_name)
    return {
        "power": rf"{intercept_text} {symbol}${{}}^{{{slope_text}}}$",
        "log": rf"{intercept_text} $+\ ({slope_text})\,\ln$ {symbol}",
        "exp": rf"{intercept_text} exp[$({slope_text})$ {symbol}]",
    }[model_name]


def _infer_x_scale(x: Array, plot_options: PlotOptions) -> str:
    """Return the x scale on which a requested fit is straight, or else that of the spacing of x."""
    if plot_options.fit:
        return "log" if FIT_MODELS[plot_options.law].uses_log_x and np.nanmin(x) > 0 else "linear"
    return style.infer_axis_scale(x[np.isfinite(x)])


def infer_value_scale(y: Array, plot_options: PlotOptions, xscale: str) -> str:
    """Return "log" or "linear" as the default scale for the values `y`, given the x scale."""
    y = y[np.isfinite(y)]
    if not len(y) or y.min() <= 0:
        return "linear"
    if plot_options.fit:
        return "log" if FIT_MODELS[plot_options.law].uses_log_y else "linear"
    if plot_options.stat in ("var", "bias") and xscale == "log":
        return "log"
    if plot_options.y in _SIGNED_OBSERVABLES:
        return "linear"
    min_ratio = _LOG_LOG_RATIO if xscale == "log" else _SEMILOG_RATIO
    return "log" if y.max() > min_ratio * y.min() else "linear"


def add_legend(axes: Axes, entries: list[LegendEntry], allow_resize: bool) -> None:
    """Add `entries` to the legend of `axes`, creating it if necessary.

    A long legend is put beside the axes, and widens the figure if `allow_resize` is set.
    """
    if old_legend := axes.get_legend():
        old_labels = [text.get_text() for text in old_legend.get_texts()]
        # A legend's handles are simplified copies, so prefer the artists that were drawn.
        artists, artist_labels = axes.get_legend_handles_labels()
        artist_by_label = dict(zip(artist_labels, artists, strict=True))
        old_entries = map(artist_by_label.get, old_labels, old_legend.legend_handles)
        new_entries = [entry for entry in entries if entry.get_label() not in old_labels]
        entries = cast(list[LegendEntry], [*old_entries, *new_entries])
    if len(entries) > _MAX_INSIDE_LEGEND_ENTRIES:
        column_count = math.ceil(len(entries) / _MAX_LEGEND_ROWS)
        legend = axes.legend(
            handles=entries, loc="upper left", bbox_to_anchor=(1, 1), ncols=column_count
        )
        if allow_resize:
            figure = cast(Figure, axes.figure)
            legend_width = legend.get_window_extent().width / figure.dpi
            figure.set_figwidth(figure.get_figwidth() + legend_width)
    elif entries:
        axes.legend(handles=entries)
