"""Draw each figure of `psim reproduce` from its datasets."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from xarray import Dataset

from ..analysis.selection import compute_statistic
from ..plots import style
from ..plots.heatmap import draw_heatmap
from ..plots.style import COLORS, MARKERS, format_label, format_symbol
from ..theory.closed_forms import hebb_residual_error
from ..theory.critical_noise import compute_critical_estimate
from . import escape

_THEORY_LABEL = r"theory, $N\to\infty$"
_MARKER_COUNT = 21  # per curve: a marker at each twentieth of the axis


def _make_legend_entry(index: int, label: str, **line_style: Any) -> Line2D:
    """Return a legend entry with the marker and default colour of the series `index`."""
    line_style = {"color": COLORS[index]} | line_style
    return Line2D([], [], marker=MARKERS[index], mfc="none", label=label, **line_style)


def _draw_curve(
    axes: Axes,
    dataset: Dataset,
    index: int,
    label: str,
    observable: str = "eps_g",
    **line_style: Any,
) -> Line2D:
    """Draw the theory of `observable` as a line and its mean as markers; return a legend entry."""
    line_style, alpha = {"color": COLORS[index]} | line_style, dataset.alpha.values
    mean, sem, theory = (array.values for array in compute_statistic(dataset, observable, "mean"))
    marked = style.select_marker_indices(axes, alpha, _MARKER_COUNT)
    axes.plot(alpha, theory, **line_style)
    color = line_style["color"]
    style.draw_points(axes, alpha[marked], mean[marked], sem[marked], index, color=color)
    return _make_legend_entry(index, label, **line_style)


def _configure_axes(
    axes: Axes, dataset: Dataset, x_name: str = "alpha", **properties: object
) -> None:
    """Set a title with N and the student count, default labels, and then `properties`."""
    n_label = format_label({"n": dataset.attrs["n"]}) + ", " if "n" in dataset.attrs else ""
    title = f"Symbols: {n_label}{dataset.attrs['students']} students. Lines: theory."
    axes.set_title(title, fontsize=10)
    axes.set(**{"xlabel": format_symbol(x_name), "ylabel": format_symbol("eps_g")} | properties)


def draw_noise(figure: Figure, output_noise: Dataset, weight_noise: Dataset) -> None:
    """Draw the learning curve of each rule with output noise and with weight noise."""
    axes, entries = figure.subplots(), []
    _configure_axes(axes, output_noise, xscale="log", yscale="log")
    noise_labels = (
        rf"output noise $\lambda = {output_noise.attrs['lam']:g}$",
        r"weight noise $\omega = \cos(0.1\pi)$",
    )
    for rule_index, rule in enumerate(output_noise.rule.values):
        for noise_index, dataset in enumerate((output_noise, weight_noise)):
            line_style = {"color": COLORS[noise_index], "ls": ":" if rule == "hebb" else "-"}
            label = f"{format_label({'rule': rule})}, {noise_labels[noise_index]}"
            index = 2 * rule_index + noise_index
            entries.append(_draw_curve(axes, dataset.sel(rule=rule), index, label, **line_style))
    axes.legend(handles=entries, loc="lower left")


def draw_adaptive(figure: Figure, dataset: Dataset, optimal: Dataset) -> None:
    """Draw the adaptive rule's error and noise estimate as the true noise changes in steps.

    The theory of the optimal rule at a constant noise, from `optimal`, is drawn for comparison.
    """
    axes, final_alpha = figure.subplots(), dataset.alpha.values[-1]
    stages = [stage.split(":") for stage in dataset.attrs["lam_schedule"].split(",")]
    start_alphas, noise = np.array(stages, float).T
    optimal_label = rf"$\epsilon_g$, optimal at constant $\lambda = {optimal.attrs['lam']:g}$"
    entries = [
        *axes.step(
            [*start_alphas, final_alpha],
            [*noise, noise[-1]],
            "k:",
            where="post",
            label=r"true noise $\lambda$",
        ),
        _draw_curve(axes, dataset, 1, r"estimate $\Lambda$", "lam_hat"),
        _draw_curve(axes, dataset, 0, r"$\epsilon_g$, adaptive"),
        *axes.plot(optimal.alpha, optimal.eps_g_theory, "--", color=COLORS[2], label=optimal_label),
    ]
    _configure_axes(
        axes,
        dataset,
        xlim=(0, final_alpha),
        ylim=(0, 0.5),
        ylabel=r"$\epsilon_g$, $\Lambda$, $\lambda$",
    )
    axes.legend(handles=entries)


def draw_clustered(figure: Figure, dataset: Dataset) -> None:
    """Draw three rules' learning curves for clustered inputs, with an inset of Hebb's minimum."""
    axes, final_alpha = figure.subplots(), dataset.alpha.values[-1]
    entries = [
        _draw_curve(axes, dataset.sel(rule=rule), index, format_label({"rule": rule}), ls=linestyle)
        for index, (rule, linestyle) in enumerate(
            zip(dataset.rule.values, ("-", ":", "--"), strict=True)
        )
    ]
    _configure_axes(axes, dataset, xlim=(0, final_alpha), ylim=(0, 0.52))
    axes.locator_params(axis="x", nbins=4)
    legend_title = format_label({name: dataset.attrs[name] for name in ("eta", "rho")})
    axes.legend(
        handles=entries,
        title=legend_title,
        title_fontsize=10.5,
        loc="upper left",
        bbox_to_anchor=(0.1, 1),
    )
    inset = axes.inset_axes((0.57, 0.67, 0.39, 0.29))
    _draw_curve(inset, dataset.sel(rule="hebb"), 0, "")
    inset.set(xlim=(0, final_alpha), ylim=(0.268, 0.278))
    inset.tick_params(labelsize=9)
    inset.text(0.95, 0.1, "Hebb's minimum", transform=inset.transAxes, ha="right", fontsize=9.5)


def draw_residual(figure: Figure, dataset: Dataset) -> None:
    """Draw the Hebb rule's error for α → ∞ against η, with a curve for each separation ρ."""
    axes, etas, final = figure.subplots(), np.linspace(0, 1, 501), dataset.isel(alpha=-1)
    for index, rho in enumerate(dataset.rho.values):
        axes.plot(etas, [hebb_residual_error(rho, eta) for eta in etas], color=COLORS[index])
        at_rho = final.sel(rho=rho)
        mean, sem = at_rho.eps_g_mean.values, at_rho.eps_g_sem.values
        style.draw_points(axes, at_rho.eta.values, mean, sem, index, color=COLORS[index])
    _configure_axes(
        axes, dataset, "eta", xlim=(0, 1), ylim=(0, None), ylabel=r"$\epsilon_g(\alpha\to\infty)$"
    )
    entries = [
        _make_legend_entry(index, format_label({"rho": rho}))
        for index, rho in enumerate(dataset.rho.values)
    ]
    axes.legend(
        handles=entries,
        title=f"Hebb, symbols at {format_label({'alpha': final.alpha.item()})}",
        title_fontsize=10.5,
    )


def draw_critical(figure: Figure, dataset: Dataset) -> None:
    """Draw the final error over the true and the assumed noise, with the boundary Λ_c(λ)."""
    axes, final, assumed_symbol = (
        figure.subplots(),
        dataset.isel(alpha=-1),
        format_symbol("assume_lam"),
    )
    title = f"{format_symbol('eps_g')} at {format_label({'alpha': final.alpha.item()})}"
    errors = final.eps_g_mean.values.T
    draw_heatmap(
        axes, dataset.lam.values, dataset.assume_lam.values, errors, title, log_colors=True
    )
    axes.autoscale_view()
    axes.autoscale(False)
    noise_grid = np.linspace(1e-3, 0.499, 80)
    critical_estimates = [*map(compute_critical_estimate, noise_grid)]
    axes.plot(noise_grid, critical_estimates, color=COLORS[1], lw=2, label=r"$\Lambda_c(\lambda)$")
    axes.plot(noise_grid, noise_grid, "--", color="white", label=rf"{assumed_symbol} = $\lambda$")
    axes.set(xlabel=format_symbol("lam"), ylabel=assumed_symbol)
    axes.legend(loc="upper left", labelcolor="white")
    n_label = format_label({"n": dataset.attrs["n"]})
    axes.set_title(
        f"Optimal rule with a fixed estimate; {n_label}, {dataset.attrs['students']} students.",
        fontsize=10,
    )


def draw_finite_size(figure: Figure, dataset: Dataset) -> None:
    """Draw the variance and the bias of the final error against 1/N, with lines ∝ 1/N."""
    figure.set_size_inches(7.6, 3.5)
    panels, final, x = figure.subplots(1, 2), dataset.isel(alpha=-1), 1 / dataset.n.values
    titles = style.format_quantity("eps_g", "var"), f"|{style.format_quantity('eps_g', 'bias')}|"
    for axes, stat, title in zip(panels, ("var", "bias"), titles, strict=True):
        for index, rule in enumerate(dataset.rule.values):
            statistics = compute_statistic(final.sel(rule=rule), "eps_g", stat)
            y, error, _ = (np.abs(array.values) for array in statistics)
            style.draw_points(axes, x, y, error, index, color=COLORS[index])
            axes.plot(x, x * np.median(y / x), color=COLORS[index], linewidth=0.8)
        axes.set(xscale="log", yscale="log", xlabel="$1/N$", ylabel=title)
    entries = [
        _make_legend_entry(index, format_label({"rule": rule}), ls="none")
        for index, rule in enumerate(dataset.rule.values)
    ]
    panels[0].legend(
        handles=[*entries, Line2D([], [], color="0.3", linewidth=0.8, label=r"$\propto 1/N$")]
    )
    parameter_label = format_label({"lam": dataset.attrs["lam"], "alpha": final.alpha.item()})
    figure.suptitle(
        f"Gaussian inputs, {parameter_label}, {dataset.attrs['students']:,} students", fontsize=10
    )


def draw_plateau(figure: Figure, dataset: Dataset) -> None:
    """Draw the plateau of a soft committee machine for each N, with the theory for N → ∞."""
    axes, alpha, entries = figure.subplots(), dataset.alpha.values, []
    for index, n in enumerate(dataset.n.values):
        mean, sem = dataset.eps_g_mean.sel(n=n).values, dataset.eps_g_sem.sel(n=n).values
        marked, color = style.select_marker_indices(axes, alpha, 41), COLORS[index]
        axes.plot(alpha, mean, color=color, linewidth=0.5)
        style.draw_points(axes, alpha[marked], mean[marked], sem[marked], index, color=color)
        entries.append(_make_legend_entry(index, format_label({"n": n}), ls="none"))
    entries += axes.plot(alpha, dataset.eps_g_theory.isel(n=-1), "k", label=_THEORY_LABEL, zorder=4)
    axes.set(
        xlabel=format_symbol("alpha"),
        ylabel=format_symbol("eps_g"),
        yscale="log",
        xlim=(0, alpha[-1]),
        ylim=(1e-5, 0.5),
    )
    parameter_label = format_label(
        {name: dataset.attrs[name] for name in ("units", "teacher_units", "rate", "r0")}
    )
    axes.set_title(
        f"erf units, {parameter_label}; {dataset.attrs['students']} students", fontsize=10
    )
    axes.legend(handles=entries, loc="lower left")


def draw_multiclass(figure: Figure, dataset: Dataset) -> None:
    """Draw the learning curve of each multiclass rule."""
    axes = figure.subplots()
    _configure_axes(axes, dataset, xscale="log")
    entries = [
        _draw_curve(axes, dataset.sel(rule=rule), index, format_label({"rule": rule}))
        for index, rule in enumerate(dataset.rule.values)
    ]
    parameter_label = format_label(
        {name: dataset.attrs[name] for name in ("clusters", "rho", "rate")}
    )
    axes.legend(handles=entries, title=parameter_label, title_fontsize=10.5)


# For each figure: its drawing function, and the configs whose results that function receives.
FIGURES: dict[str, tuple[Callable[..., None], tuple[str, ...]]] = {
    "noise": (draw_noise, ("noise-output", "noise-weight")),
    "adaptive": (draw_adaptive, ("adaptive", "adaptive-optimal")),
    "clustered": (draw_clustered, ("clustered",)),
    "residual": (draw_residual, ("residual",)),
    "critical": (draw_critical, ("critical",)),
    "finite-size": (draw_finite_size, ("finite-size",)),
    "plateau": (draw_plateau, ("plateau",)),
    "multiclass": (draw_multiclass, ("multiclass",)),
    "escape": (escape.draw_escape_times, ("escape-he2", "escape-he3", "escape-committee")),
}
