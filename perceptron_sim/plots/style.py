"""The common style of all figures: colours, markers, labels and ticks, and saving to files."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.mathtext import MathTextParser
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from matplotlib.typing import ColorType

from ..arrays import Array, Indices
from ..config.options import FORMULA_OPTIONS, OPTIONS
from ..errors import BadInput
from ..files import check_writable, write_atomically
from ..model.parts import PARAMETERS
from ..results.schema import OBSERVABLES

KeywordArguments = dict[str, Any]  # properties of a matplotlib artist, whose types vary by key
LegendEntry = Artist | ErrorbarContainer

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
# Okabe and Ito's colour-blind-safe palette, without its yellow.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^Dv<>Ph"
_GREEK_LETTERS = (
    "alpha beta gamma delta epsilon zeta eta theta kappa mu nu xi rho sigma tau phi chi psi omega"
)
TEX_SYMBOLS = {name: f"\\{name}" for name in _GREEK_LETTERS.split()} | {
    name: entry.symbol for name, entry in (PARAMETERS | OBSERVABLES).items() if entry.symbol
}
FIGURE_WIDTH_INCHES = 5.2
FIGURE_HEIGHT_INCHES = 3.9
_MAX_LISTED_STAGES = 3  # the label of a longer schedule has only its first and last values
_MIN_LOG_AXIS_RATIO = 8  # a narrower range gains nothing from a logarithmic axis
_MARKER_OFFSET_COUNT = 4  # successive series are staggered, so that their markers do not overlap
_MIN_TICK_COUNT = 3
_MAX_CUSTOM_TICKS_RATIO = 300  # a wider logarithmic axis has enough ticks at powers of 10
_MAX_DENSE_TICKS_RATIO = 30  # a wider one has no space for three labels like 2×10⁻⁶ per decade
_DECIMAL_TICK_RANGE = (5e-5, 1e5)  # outside it, decimal notation is too long for a tick label
_RULE_TITLES = {"hebb": "Hebb", "adatron": "AdaTron"}
RC_PARAMS: dict[Any, Any] = {
    "font.family": "STIXGeneral",
    "mathtext.fontset": "stix",
    "font.size": 12,
    "xtick.direction": "in",
    "ytick.direction": "in",
    "xtick.top": True,
    "ytick.right": True,
    "legend.frameon": False,
    "legend.fontsize": 10.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 4.5,
    "lines.markeredgewidth": 0.9,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "text.usetex": False,
}


def escape_mathtext(text: object) -> str:
    """Escape the dollar signs in `text`, so that matplotlib does not parse it as mathtext."""
    return str(text).replace("$", r"\$")


def escape_invalid_mathtext(text: str) -> str:
    """Return `text` unchanged if it is valid mathtext, and otherwise escaped."""
    try:
        MathTextParser("path").parse(text)
    except ValueError:
        return escape_mathtext(text)
    return text


def format_symbol(name: str, indices: tuple[int, ...] = ()) -> str:
    """Return the TeX symbol of the observable or parameter `name`, or else its plain name.

    The zero-based unit `indices` become a one-based subscript, as in the literature.
    """
    subscript = ""
    if indices:
        numbers = [str(index + 1) for index in indices]
        separator = "," if any(len(number) > 1 for number in numbers) else ""
        subscript = f"_{{{separator.join(numbers)}}}"
    if name in TEX_SYMBOLS:
        return f"${TEX_SYMBOLS[name]}{subscript}$"
    plain_name = escape_mathtext(name.replace("_", " ").strip())
    return f"{plain_name}${{}}{subscript}$" if subscript else plain_name


def format_quantity(name: str, stat: str, subscript: str = "") -> str:
    """Return the axis label for the statistic `stat` of the observable `name`."""
    symbol = format_symbol(name)
    if subscript and name in TEX_SYMBOLS:
        symbol = f"${TEX_SYMBOLS[name]}_{{{subscript}}}$"
    return {
        "mean": symbol,
        "median": f"median {symbol}",
        "var": f"var({symbol})",
        "bias": f"{symbol} − theory",
    }[stat]


def format_number(value: float, as_power: bool = False) -> str:
    """Return `value` in TeX with four significant digits. `as_power` forces a power of 10."""
    if abs(value) == np.inf:
        return r"$\infty$"
    mantissa, _, exponent = f"{value:{'.3e' if as_power else '.4g'}}".partition("e")
    mantissa = mantissa.rstrip("0").rstrip(".") if as_power else mantissa
    if not exponent:
        return f"${mantissa}$"
    factor = "" if mantissa == "1" else rf"{mantissa}\times"
    return f"${factor}10^{{{int(exponent)}}}$"


def format_label(options: Mapping[str, object]) -> str:
    """Return the legend text for `options`, which maps their names to their values."""
    return ", ".join(_format_option(name, value) for name, value in options.items())


def _format_option(name: str, value: object) -> str:
    """Return the legend text for one option, such as "λ = 0.1", "Hebb" or "erf teacher"."""
    if name == "student":
        return f"student {value}"
    symbol, is_schedule = format_symbol(name.removesuffix("_schedule")), name.endswith("_schedule")
    accepts_formula = name in FORMULA_OPTIONS or is_schedule or name not in (*OPTIONS, "file")
    # Text with a bracket, a brace or the variable n is a formula, which is shown verbatim.
    if accepts_formula and isinstance(value, str) and re.search(r"[\[{]|\bn\b", value):
        return f"{symbol} = {escape_mathtext(value)}"
    if is_schedule:  # The value has the form "alpha:value,alpha:value,…".
        stages = [format_number(float(stage.partition(":")[2])) for stage in str(value).split(",")]
        if len(stages) > _MAX_LISTED_STAGES:
            stages[1:-1] = ["…"]
        return f"{symbol} = {' → '.join(stages)}"
    if name in PARAMETERS and PARAMETERS[name].annotation == "bool":
        return symbol if value else f"no {symbol}"
    if isinstance(value, str):
        # A user-defined function, "file.py:function_name", is shown without its file.
        text = value if name == "file" else value.rpartition(":")[2].replace("_", " ")
        title = _RULE_TITLES.get(value, escape_mathtext(text))
        return f"{title} {name}" if name in ("teacher", "activation", "inputs", "order") else title
    return f"{symbol} = {format_number(cast(float, value))}"


def get_color(index: int, count: int) -> ColorType:
    """Return the colour of series `index` of `count`, from viridis if `COLORS` has too few."""
    if count <= len(COLORS):
        return COLORS[index]
    return matplotlib.colormaps["viridis"](0.9 * index / (count - 1))


def infer_axis_scale(values: Array) -> str:
    """Return "log" if `values` are positive and spaced more geometrically than evenly."""
    values = np.unique(values)
    if len(values) < 3 or values[0] <= 0 or values[-1] < _MIN_LOG_AXIS_RATIO * values[0]:
        return "linear"
    gaps, ratios = np.diff(values), np.diff(np.log(values))
    return "log" if ratios.std() / ratios.mean() < gaps.std() / gaps.mean() else "linear"


def draw_points(
    axes: Axes, x: Array, y: Array, errors: Array | None, series_index: int, **properties: Any
) -> ErrorbarContainer:
    """Draw `y` ± `errors` as open markers with error bars. `series_index` selects their shape."""
    marker = MARKERS[series_index % len(MARKERS)]
    properties = {"marker": marker, "zorder": 3, **properties, "linestyle": "none"}
    # The legend's automatic position avoids lines but not error bars, so add invisible lines.
    if errors is not None:
        endpoints = np.column_stack([y - errors, y + errors, np.full(len(x), np.nan)])
        axes.add_artist(Line2D(np.repeat(x, 3), endpoints.ravel(), linestyle="none"))
    return axes.errorbar(x, y, errors, mfc="none", elinewidth=0.8, **properties)


def select_marker_indices(
    axes: Axes, x: Array, max_count: int, series_index: int = 0, xlim: Sequence[float] | None = None
) -> Indices:
    """Return the indices of at most `max_count` values of `x` that are evenly spaced on the axis.

    They lie within `xlim`, and include the last such value. The others are shifted by a fraction
    of their spacing that depends on `series_index`.
    """
    positions = axes.xaxis.get_transform().transform(x)
    low, high = sorted(xlim or (-np.inf, np.inf))
    is_visible = (low <= x) & (x <= high) & ((x > 0) | (axes.get_xscale() != "log"))
    visible_indices = np.flatnonzero(np.isfinite(positions) & is_visible)
    if len(visible_indices) <= max_count:
        return visible_indices
    positions = positions[visible_indices]
    steps = np.arange(max_count) + series_index % _MARKER_OFFSET_COUNT / _MARKER_OFFSET_COUNT
    targets = positions[-1] - steps * (positions[-1] - positions[0]) / (max_count - 1)
    targets[0] = positions[-1]
    nearest = np.abs(positions[:, None] - targets).argmin(axis=0)
    return visible_indices[np.unique(nearest)]


def set_log_ticks(axis: Axis) -> None:
    """Give a logarithmic `axis` at least three labelled ticks, however few decades it spans."""
    low, high = sorted(axis.get_view_interval())
    if axis.get_scale() != "log" or high / low > _MAX_CUSTOM_TICKS_RATIO:
        return
    is_decimal = low > _DECIMAL_TICK_RANGE[0] and high < _DECIMAL_TICK_RANGE[1]
    mantissas = (1, 2, 5) if is_decimal or high / low < _MAX_DENSE_TICKS_RATIO else (1, 3)
    ticks = np.asarray(LogLocator(subs=mantissas).tick_values(low, high))
    if ((low <= ticks) & (ticks <= high)).sum() < _MIN_TICK_COUNT:
        ticks = np.asarray(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high))
    axis.set_major_locator(FixedLocator(ticks[(low <= ticks) & (ticks <= high)].tolist()))
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value:g}" if is_decimal else format_number(value, True))
    )
    axis.set_minor_formatter(NullFormatter())


def finalize_axes(axes: Axes) -> None:
    """Set the ticks of any logarithmic axis. Call this once the limits are final."""
    set_log_ticks(axes.xaxis)
    set_log_ticks(axes.yaxis)


def apply_style(axes: Axes) -> None:
    """Apply the ticks and fonts of `RC_PARAMS` to `axes` that the user has created."""
    family, size = RC_PARAMS["font.family"], RC_PARAMS["font.size"]
    axes.tick_params(which="both", direction="in", top=True, right=True)
    axes.tick_params(which="both", labelsize=size, labelfontfamily=family)
    for text in axes.findobj(Text):
        text.set(fontfamily=family, math_fontfamily=RC_PARAMS["mathtext.fontset"])
    for text in (axes.xaxis.label, axes.yaxis.label):
        text.set_fontsize(size)


def check_figure_path(path: Path) -> None:
    """Raise BadInput unless `path` is writable and has the suffix of a supported format."""
    if path.suffix.lower() not in FIGURE_SUFFIXES:
        raise BadInput(f"the figure {path} must end in {', '.join(FIGURE_SUFFIXES)}")
    check_writable(path)


@contextmanager
def create_figure(
    *paths: Path, size: tuple[float, float] = (FIGURE_WIDTH_INCHES, FIGURE_HEIGHT_INCHES)
) -> Iterator[Figure]:
    """Yield a figure of `size` inches in psim's style, and save it to each of `paths` on exit."""
    with matplotlib.rc_context(RC_PARAMS):
        figure = Figure(size, layout="constrained")
        yield figure
        for axes in figure.axes:
            finalize_axes(axes)
        for path in paths:
            _save_figure(figure, path)


def _save_figure(figure: Figure, path: Path) -> None:
    write_atomically(path, lambda file: figure.savefig(file, format=path.suffix[1:].lower()))
