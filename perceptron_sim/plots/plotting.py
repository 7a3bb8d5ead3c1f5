"""The entry point of plotting: select the curves and the type of plot, and finish the axes.

In this module `varied_names` are the options in which the curves differ, and `numeric_names` are
those of them whose values are numbers.
"""

import logging
from collections.abc import Mapping

from matplotlib.axes import Axes
from xarray import Dataset

from ..analysis.alignment import align_units
from ..analysis.selection import (
    get_parameter,
    is_passage,
    list_scalar_observables,
)
from ..config.options import canonicalize_name
from ..errors import BadInput, format_suggestion
from . import series, style
from .curves import (
    Curve,
    PlotOptions,
    extract_curves,
    filter_curves,
    find_dependent_parameters,
    find_varied_options,
)
from .heatmap import draw_sweep_heatmap
from .histograms import draw_histograms
from .line_plots import draw_curves, draw_parametric_curves, draw_sweep

log = logging.getLogger(__name__)

_MIN_HEATMAP_VALUES = 4  # of each option; fewer are clearer as separate curves


def plot_datasets(
    datasets: Mapping[str, Dataset], axes: Axes, plot_options: PlotOptions, allow_resize: bool
) -> None:
    """Draw `datasets` on `axes`, in the type of plot that --kind or else their sweeps determine.

    Args:
        datasets: The results, by the name that messages and the legend use.
        allow_resize: Whether the figure may be widened for a long legend.
    """
    curves = _collect_curves(datasets, plot_options)
    varied_options = find_varied_options(curves)
    varied_names = [*varied_options]
    dependent_parameters = find_dependent_parameters(curves, varied_names)
    plot_options = plot_options._replace(dependent_parameters=dependent_parameters)
    numeric_names = [name for name in varied_names if _is_numeric_option(curves, name)]
    x_name = plot_options.against and canonicalize_name(plot_options.against)
    observables = [
        name for name in list_scalar_observables(curves[0].source) if name not in numeric_names
    ]
    valid_x_names = ["alpha", *numeric_names, *observables]
    if x_name and x_name not in valid_x_names:
        hint = format_suggestion(x_name, valid_x_names)
        raise BadInput(f"--against {x_name}: not a numeric option that varies; {hint}")
    # The first numeric option is the x axis of a sweep: --against, or else that with most values.
    numeric_names.sort(key=lambda name: (name != x_name, -len(varied_options[name])))
    # A shell expands a pattern of files in alphabetical order, but the legend should be numerical.
    has_single_numeric_option = len(numeric_names) == len(varied_names) == 1
    if len(datasets) > 1 and has_single_numeric_option and not plot_options.label:
        curves.sort(key=lambda curve: curve.options[numeric_names[0]])
    plot_type = plot_options.kind
    if plot_type == "auto":
        plot_type = _infer_plot_type(curves, varied_options, numeric_names, plot_options)
    _check_plot_type(plot_type, curves, varied_names, numeric_names, plot_options)

    entries = []
    if x_name and x_name in observables:
        entries = draw_parametric_curves(axes, curves, varied_names, plot_options, x_name)
    elif plot_type == "curves":
        entries = draw_curves(axes, curves, varied_names, plot_options)
    elif plot_type == "sweep":
        entries = draw_sweep(axes, curves, varied_names, plot_options, numeric_names[0])
    elif plot_type == "histogram":
        entries = draw_histograms(axes, curves, varied_names, plot_options)
    else:
        draw_sweep_heatmap(axes, curves, numeric_names if x_name else varied_names, plot_options)
    if plot_options.xlim:
        axes.set_xlim(plot_options.xlim)
    if plot_options.ylim:
        axes.set_ylim(plot_options.ylim)
    if plot_options.title:
        axes.set_title(style.escape_invalid_mathtext(plot_options.title))
    series.add_legend(axes, entries, allow_resize and not plot_options.size)
    style.finalize_axes(axes)


def _collect_curves(datasets: Mapping[str, Dataset], plot_options: PlotOptions) -> list[Curve]:
    """Return the curves of `datasets` that --y and --where select. Warn of failed sweep points."""
    if plot_options.align:
        datasets = {
            name: align_units(dataset, plot_options.functions, name)
            for name, dataset in datasets.items()
        }
    curves = [
        curve
        for name, dataset in datasets.items()
        for y in plot_options.y.split(",")
        for curve in extract_curves(dataset, name, plot_options._replace(y=y))
    ]
    curves = filter_curves(curves, plot_options)
    for name, dataset in datasets.items():
        if failure_count := int(get_parameter(dataset, "failed_at").notnull().sum()):
            log.warning(
                "in %s, %d points have failed, and end there; see `failure`", name, failure_count
            )
    return curves


def _is_numeric_option(curves: list[Curve], name: str) -> bool:
    """Return whether the option `name` is a number in all `curves`. A student index is not."""
    values = (curve.options.get(name) for curve in curves)
    return name != "student" and all(isinstance(value, int | float) for value in values)


def _infer_plot_type(
    curves: list[Curve],
    varied_options: dict[str, set[str]],
    numeric_names: list[str],
    plot_options: PlotOptions,
) -> str:
    """Return the value that `--kind auto` resolves to: "curves", "sweep", "map" or "histogram".

    Args:
        curves: One curve for each sweep point, observable and unit index.
        varied_options: The distinct values, as text, of each option in which `curves` differ.
        numeric_names: The keys of `varied_options` whose values are numbers.
    """
    if plot_options.against:
        return "sweep" if canonicalize_name(plot_options.against) in numeric_names else "curves"
    if not numeric_names:
        return "histogram" if is_passage(curves[0].source, curves[0].y) else "curves"
    has_single_alpha = plot_options.at is not None or len(curves[0].alpha) == 1
    final_alphas = {curve.alpha[-1] for curve in curves}
    point_count = len(curves) // len({curve.component_key for curve in curves})
    if not has_single_alpha and (point_count <= series.MAX_LEGIBLE_CURVES or len(final_alphas) > 1):
        return "curves"
    is_heatmap = (
        len(numeric_names) == len(varied_options) == 2
        and len(varied_options[numeric_names[1]]) >= _MIN_HEATMAP_VALUES
        and not (curves[0].unit_indices or plot_options.fit or "," in plot_options.y)
    )
    return "map" if is_heatmap else "sweep"


def _check_plot_type(
    plot_type: str,
    curves: list[Curve],
    varied_names: list[str],
    numeric_names: list[str],
    plot_options: PlotOptions,
) -> None:
    """Raise BadInput if `curves` cannot be drawn as `plot_type` with `plot_options`."""
    if plot_type == "curves" and is_passage(curves[0].source, curves[0].y):
        raise BadInput(
            "a first-passage time is not a curve over α; plot it --against a swept number, or as "
            "a histogram"
        )
    component_count = len({curve.component_key for curve in curves})
    is_plane = len(numeric_names) == len(varied_names) == 2 and component_count == 1
    if plot_type == "map" and not is_plane:
        raise BadInput(
            f"a map needs two swept numeric options, not {varied_names}; select fewer with --where"
        )
    if plot_type == "sweep" and not numeric_names:
        raise BadInput("no number varies between these curves, so there is no sweep to plot")
    if plot_options.fit and plot_type in ("map", "histogram"):
        raise BadInput(f"a {plot_type} has no fit to draw; drop --fit")
