"""The text of a plot's legend and axes. `varied_names` are the options in which curves differ."""

from collections.abc import Sequence

from ..analysis.selection import (
    is_passage,
)
from . import style
from .curves import (
    Curve,
    PlotOptions,
    get_distinguishing_options,
)


def format_legend_label(
    curves: Sequence[Curve], varied_names: list[str], plot_options: PlotOptions
) -> str:
    """Return the label of the series of `curves`: its component, options and dependent values."""
    curve, component = curves[0], ""
    if is_passage(curve.source, curve.y):
        conditions = curve.source.attrs["conditions"].split("; ")
        component = style.escape_mathtext(conditions[curve.unit_indices[0]])
    elif curve.y == "eps_task":
        component = f"task {curve.unit_indices[0]}"
    elif curve.unit_indices or "," in plot_options.y:
        component = style.format_symbol(curve.y, curve.unit_indices)
    options = style.format_label(get_distinguishing_options(curve, varied_names))
    dependent_parameters = describe_dependent_parameters(curves, plot_options)
    return ", ".join(filter(None, [component, options, dependent_parameters]))


def describe_dependent_parameters(curves: Sequence[Curve], plot_options: PlotOptions) -> str:
    """Return each dependent parameter's value in `curves`, or its first and last if it varies."""
    descriptions = []
    for name in plot_options.dependent_parameters:
        values = [curve.parameters[name] for curve in curves if name in curve.parameters]
        distinct_values = [*dict.fromkeys(values)]
        if not distinct_values:
            continue
        description = style.format_label({name: distinct_values[0]})
        if len(distinct_values) > 1:
            last_value = style.format_label({name: distinct_values[-1]}).rpartition(" = ")[2]
            description += f" to {last_value}"
        descriptions.append(description)
    return ", ".join(filter(None, descriptions))


def format_axis_label(curve: Curve, plot_options: PlotOptions) -> str:
    """Return the label of the plotted observables. A single one has subscripts, as in R_km."""
    index_symbols = {"unit": "k", "teacher_unit": "m", "other_unit": "l"}
    observables, subscript = plot_options.y.split(","), ""
    if len(observables) == 1:
        subscript = "".join(index_symbols.get(name, "") for name in curve.source_indices)
    return ", ".join(style.format_quantity(y, plot_options.stat, subscript) for y in observables)
