"""The curves, markers and legends that `psim plot` and `perceptron_sim.plot` draw."""

from pathlib import Path

import numpy as np
import pytest
from helpers import full, simulate, solve_theory
from matplotlib import pyplot

from perceptron_sim import BadInput, load, plot
from perceptron_sim.plots import style

SMALL_RUN = "output-noise --inputs gaussian --n 100 --students 8 --alpha-max 20 --points 8 --seed 1"
SMALL_OPTIONS = {"inputs": "gaussian", "n": 100, "no_theory": False}
OPTIMAL_OPTIONS = {"lam": 0.15, "inputs": "gaussian", "n": 200, "students": 40, "no_theory": False}


@pytest.fixture
def saved_axes(monkeypatch):
    """A list that receives the first axes of each figure that is saved."""
    axes_list = []
    save_figure = style._save_figure

    def record_and_save(figure, path):
        axes_list.append(figure.axes[0])
        save_figure(figure, path)

    monkeypatch.setattr(style, "_save_figure", record_and_save)
    return axes_list


def get_legend_labels(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


@full
def test_plot_command_draws_curves_in_each_format_with_style_options(psim, saved_axes):
    for lam in (0.1, 0.2):
        psim(f"{SMALL_RUN} --lam {lam} -o {lam}.h5")
    for name, signature in (("a.png", b"\x89PNG"), ("a.pdf", b"%PDF"), ("a.svg", b"<?xml")):
        psim(f"plot 0.1.h5 0.2.h5 -o {name} --title $5_{{$")
        assert Path(name).read_bytes().startswith(signature)
    axes = saved_axes[0]
    expected_labels = [r"$\lambda$ = $0.1$", r"$\lambda$ = $0.2$", r"theory, $N\to\infty$"]
    assert get_legend_labels(axes)[:4] == [*expected_labels, r"asymptote $1.83/\alpha$"]
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    np.testing.assert_array_equal(axes.containers[1][0].get_ydata(), load("0.2.h5").eps_g_mean)
    psim("plot 0.1.h5 -o a.png --label custom --xlim 1,10 --ylim 0.1,0.3 --size 3,2 --fit")
    axes = saved_axes[-1]
    labels = get_legend_labels(axes)
    assert labels[0] == "custom" and labels[-1].startswith("fit")
    assert [*axes.axis(), *axes.figure.get_size_inches()] == [1, 10, 0.1, 0.3, 3, 2]
    assert len(axes.get_yticks()) >= 3
    assert "eps_g" in psim("plot 0.1.h5 -y d -o b.png", code=2).stderr
    assert ".pdf" in psim("plot 0.1.h5 -o 0.2.h5", code=2).stderr


@full
def test_sweep_is_drawn_as_heatmap_or_selected_curves(psim, saved_axes):
    psim(f"{SMALL_RUN} --sweep lam=0:0.3:5 --sweep rate=0.5:2:4 --no-theory -o a.h5")
    means = load("a.h5").eps_g_mean
    psim("plot a.h5 -o map.png")
    np.testing.assert_array_equal(saved_axes[0].collections[0].get_array(), means[..., -1].T)
    assert saved_axes[0].lines[0].get_xydata().tolist() == [[0, 1]]  # the best point
    psim("plot a.h5 --against rate --at 1 -o sweep.png")
    np.testing.assert_array_equal(
        saved_axes[1].containers[0][0].get_ydata(), means.sel(lam=0, alpha=1)
    )
    psim("plot a.h5 --where lam=0.075 --where rate=1,2 -y q -o curves.png")
    assert get_legend_labels(saved_axes[2]) == [r"$\gamma$ = $1$", r"$\gamma$ = $2$"]
    assert "nearest" in psim("plot a.h5 --at 7 -o b.png", code=2).stderr
    assert "only 0, 0.075" in psim("plot a.h5 --where lam=0.1 -o b.png", code=2).stderr
    assert "did you mean noise" in psim("reproduce nois -o b --threads 1", code=2).stderr


def test_theory_is_solved_between_swept_values():
    result = simulate(**SMALL_OPTIONS, lam=0.1, alphas=[10], sweep={"assume_lam": [0.01, 0.2, 0.4]})
    x, y = plot(result).lines[0].get_data()
    assert abs(x[y.argmin()] - 0.1) < 0.01
    expected = solve_theory(lam=0.1, assume_lam=x[5], alphas=[10]).eps_g_theory
    assert y[5] == pytest.approx(expected.item(), rel=1e-7)


def test_error_bar_is_one_standard_error():
    result = simulate(**SMALL_OPTIONS, alphas=[1, 3, 10])
    _, _, (bar_lines,) = plot(result).containers[0]
    bar_limits = np.array(bar_lines.get_segments())[..., 1]
    np.testing.assert_allclose(
        bar_limits.T, [result.eps_g_mean + sign * result.eps_g_sem for sign in (-1, 1)]
    )


def test_slice_is_drawn_with_subsampled_markers():
    result = simulate(**SMALL_OPTIONS, students=5, points=300, sweep={"lam": [0.1, 0.2]})
    _, axes = pyplot.subplots()
    assert plot(result.sel(lam=0.2).isel(student=[0, 1]), axes, y="r") is axes
    x, y = axes.containers[0][0].get_data()
    # Of 300 values, 25 get evenly spaced markers, and a few more mark the largest fluctuations.
    assert 10 < len(x) <= 30 and y[-1] == pytest.approx(result.r[1, :2, -1].mean().item())


def test_missing_means_are_computed_from_per_student_curves():
    result = simulate(**SMALL_OPTIONS, students=5, points=9, sweep={"lam": [0.1, 0.2]})
    expected = plot(result).containers[1]
    actual = plot(result[["eps_g"]]).containers[1]
    np.testing.assert_allclose(actual[0].get_ydata().tolist(), expected[0].get_ydata().tolist())
    np.testing.assert_allclose(actual[2][0].get_segments(), expected[2][0].get_segments())


@full
def test_each_observable_and_point_has_a_labelled_curve(psim, saved_axes):
    psim(f"{SMALL_RUN} --sweep lam=0.1,0.2 -o a.h5")
    result = load("a.h5").isel(alpha=-1)
    expected = [*result.eps_g_mean.values.tolist(), *result.eps_p_mean.values.tolist()]
    psim("plot a.h5 -y eps_g -y eps_p -o a.png")
    for axes in (saved_axes[-1], plot(load("a.h5"), y=["eps_g", "eps_p"])):
        assert [container[0].get_ydata()[-1] for container in axes.containers] == expected
        assert len({container.get_label() for container in axes.containers}) == 4


def test_variance_bias_and_histogram_match_per_student_values():
    result = simulate(
        **SMALL_OPTIONS | {"n": None}, lam=0.1, alphas=[1, 2], sweep={"n": [50, 100, 200]}
    )
    expected = {
        "var": result.eps_g.var("student", ddof=1),
        "bias": result.eps_g_mean - result.eps_g_theory,
    }
    for statistic, values in expected.items():
        axes = plot(result, stat=statistic, against="n", at=1)
        np.testing.assert_allclose(axes.containers[0][0].get_ydata().astype(float), values[:, 0])
    density, edges, _ = plot(result.sel(n=50), kind="histogram", at=1).patches[0].get_data()
    assert density @ np.diff(edges) == pytest.approx(1) and edges[0] == result.eps_g[0, :, 0].min()


def test_overlap_matrix_has_one_curve_per_element():
    result = simulate(scenario="committee", students=4, no_theory=False)
    axes = plot(result, y="overlap_teacher")
    assert get_legend_labels(axes)[:4] == ["$R_{11}$", "$R_{12}$", "$R_{21}$", "$R_{22}$"]
    final_values = [container[0].get_ydata()[-1] for container in axes.containers]
    np.testing.assert_allclose(final_values, [1, 0, 0, 1], atol=0.05)


@full
def test_steep_segments_have_markers_in_plot_of_several_curves():
    options = {"scenario": "committee", "r0": 0, "n": 100, "alpha_max": 1000, "students": 4}
    result = simulate(
        **options, sigma=0.005, sweep={"rate": [0.6, 0.8, 1, 1.2, 1.5]}, no_theory=False
    )
    axes = plot(result)
    log_height = np.ptp(np.log(axes.get_ylim()))
    log_curves = np.log(result.eps_g_mean.values)
    for container, log_errors in zip(axes.containers, log_curves, strict=True):
        x, y = container.lines[0].get_data()
        assert len(x) < len(log_errors)
        nearest_marker_distances = abs(log_errors[:, None] - np.log(y)).min(axis=1)
        assert nearest_marker_distances.max() < 0.06 * log_height


def test_no_theory_removes_theory_from_legend():
    result = simulate(scenario="committee", r0=0, n=100, students=4, no_theory=False)
    assert sum("theory" in label for label in get_legend_labels(plot(result))) == 2
    axes = plot(result, no_theory=True)
    assert not (axes.get_legend() and any("theory" in label for label in get_legend_labels(axes)))


def test_xlim_determines_y_limits_and_marker_subsampling():
    axes = plot(simulate(**OPTIMAL_OPTIONS, points=400), xlim=(30, 60))
    x, y = axes.containers[0][0].get_data()
    assert 20 <= len(x) <= 25 and x.min() >= 30 and x.max() <= 60
    assert y.min() / 1.3 < axes.get_ylim()[0] < axes.get_ylim()[1] < 1.3 * y.max()


def test_plot_adds_styled_curves_to_existing_axes():
    result = simulate(**OPTIMAL_OPTIONS)
    _, (left, right) = pyplot.subplots(1, 2)
    plot(result, left, color="red", marker="x", lw=3, label="first")
    plot(result, left, y="q", label="second")
    plot(result, right)
    assert left.containers[0][0].get_marker() == "x" and left.lines[0].get_linewidth() == 3
    assert left.lines[0].get_color() == "red" != left.containers[1][0].get_color()
    labels = get_legend_labels(left)
    assert {"first", "second"} <= {*labels} and len({*labels}) == len(labels)
    assert left.get_ylim()[1] > 0.9 and right.xaxis.label.get_fontfamily() == ["STIXGeneral"]
    assert right.xaxis.get_tick_params()["direction"] == "in"
    with pytest.raises(BadInput, match="color"):
        plot(result, right, colour="red")
