"""The figure `escape`: the time to escape a saddle point against N, and its predicted slope."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from xarray import Dataset

from ..analysis.fit_models import FIT_MODELS
from ..analysis.fitting import fit_dataset
from ..analysis.selection import compute_statistic
from ..plots import style

FINITE_SIZE_TOLERANCE = 0.03  # the relative deviation of a slope at these N from its limit
_PLATEAU_GROWTH_RATE = 0.059140  # of the plateau's unstable mode, for two erf units at γ = 1


class EscapePanel(NamedTuple):
    """One panel of the figure, and the scaling with N that it tests."""

    title: str
    source: str  # the origin of the prediction
    claim: str
    fit_model: str  # a key of FIT_MODELS
    predict_slope: Callable[[Dataset], float]
    formula: str  # the legend label of the prediction
    min_n: int  # the smallest N that is included in the fit


PANELS = (
    EscapePanel(
        r"He$_2$: until $|r| > 1/2$",
        "Ben Arous 2021",
        "he2 escapes: dα/d ln N = 1/(4γ)",
        "log",
        lambda dataset: 1 / (4 * dataset.attrs["rate"]),
        r"$\ln N/(4\gamma)$ + const",
        1000,
    ),
    EscapePanel(
        r"He$_3$: until $r > 1/2$",
        "Ben Arous 2021",
        "he3 escapes: d ln α/d ln N = 1",
        "power",
        lambda _dataset: 1.0,
        r"$\propto N$",
        256,
    ),
    EscapePanel(
        r"Two erf units: until $\epsilon_g < 0.01$",
        "the plateau's mode",
        "committee escapes: dα/d ln N",
        "log",
        lambda _dataset: 1 / (2 * _PLATEAU_GROWTH_RATE),
        r"$\ln N/(2 \cdot 0.05914)$ + const",
        1000,
    ),
)


def fit_slope(panel: EscapePanel, dataset: Dataset) -> tuple[float, float]:
    """Fit how the median time to escape from a plateau grows with N, from `panel.min_n` on.

    Returns:
        The slope or exponent of `panel.fit_model`, and its standard error.
    """
    fit = fit_dataset(dataset, "passage", "median", "n", start=panel.min_n, law=panel.fit_model)
    name = FIT_MODELS[panel.fit_model].slope_name
    return fit[name].item(), fit[f"{name}_error"].item()


def draw_escape_times(figure: Figure, *datasets: Dataset) -> None:
    """Draw each dataset's median first-passage time against N, with the predicted slope."""
    figure.set_size_inches(10.4, 3.6)
    for index, (axes, panel, dataset) in enumerate(
        zip(figure.subplots(1, 3), PANELS, datasets, strict=True)
    ):
        fit_model, n, slope = (
            FIT_MODELS[panel.fit_model],
            dataset.n.values,
            panel.predict_slope(dataset),
        )
        statistics = compute_statistic(dataset, "passage", "median")
        median, error, _ = (array.values[:, 0] for array in statistics)
        passage_times = dataset.passage.values[..., 0]  # [n, student]
        quartiles = np.quantile(passage_times, [0.25, 0.75], axis=1, method="nearest")
        # Only the slope is predicted, so the intercept is fitted to the medians at large N.
        is_fitted, color = n >= panel.min_n, style.COLORS[index]
        intercepts = median / n**slope if fit_model.uses_log_y else median - slope * np.log(n)
        line = fit_model(n, slope, intercepts[is_fitted].mean())
        entries = [
            style.draw_points(axes, n, median, error, index, color=color, label="median"),
            axes.fill_between(n, *quartiles, color=color, alpha=0.15, lw=0, label="quartiles"),
            *axes.plot(n, line, "k", linewidth=0.9, label=panel.formula),
        ]
        axes.set(xscale="log", yscale="log" if fit_model.uses_log_y else "linear", xlabel="$N$")
        axes.set_title(f"{panel.title}; {dataset.attrs['students']} students", fontsize=10)
        axes.legend(handles=entries, loc="lower right")
    figure.axes[0].set_ylabel(r"escape time $\alpha$")
