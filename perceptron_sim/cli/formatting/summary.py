"""The tables of errors and of first-passage times that summarise a result.

A `point` is the index of a sweep point among those that the result holds.
"""

import math
import re
from itertools import product

import numpy as np

from ...arrays import Array
from ...results.quantiles import summarize_passages
from ...results.result import Result
from ...theory.closed_forms import find_asymptote
from .text import MAX_SWEEP_ROWS, format_cell, format_table

_ERROR_COLUMNS = (
    "eps_g_mean",
    "eps_g_sem",
    "eps_g_theory",
    "eps_p_mean",
    "eps_p_theory",
    "eps_t_mean",
    "eps_averaged_mean",
    "eps_averaged_theory",
)
_MAX_CURVE_ROWS = 8  # the number of a single curve's α that the table shows
_SAME_ERROR_TOLERANCE = 1e-12  # ε_p within this relative distance of ε_g is equal up to rounding
_STATUS_COLUMN = ""  # the title of the last column, which says "← best" or "failed"
_PAST_RANGE_MARK = "*"  # follows a value of the theory at an α beyond theory_holds_until
_PAST_RANGE_NOTE = f"{_PAST_RANGE_MARK} past theory_holds_until: the students have left the theory"


def format_summary(result: Result) -> str:
    """Return a table of the errors, and one of the first-passage times if any were recorded."""
    tables = []
    if not result.sweep_axes:
        tables.append(_format_curve_table(result))
    elif not result.spec.get("stop"):  # stopped students have no errors at the last α
        tables.append(_format_sweep_table(result))
    if "passage" in result.spec:
        tables.append(_format_passage_table(result))
    text = "\n\n".join(tables)
    # A marked value ends in a digit, or in the f of inf.
    has_marks = re.search(rf"[\df]{re.escape(_PAST_RANGE_MARK)}(\s|$)", text)
    return f"{text}\n{_PAST_RANGE_NOTE}" if has_marks else text


def _format_curve_table(result: Result) -> str:
    """Return a table of a single curve's errors at a few α, followed by its asymptote if known."""
    columns = _get_error_columns(result)
    alpha_indices = _get_evenly_spaced_indices(len(result.alpha), _MAX_CURVE_ROWS)
    table = format_table([_build_error_row(result, columns, 0, index) for index in alpha_indices])
    asymptote = find_asymptote(result.get_parameters(0))
    return f"{table}\nasymptote: {asymptote}" if asymptote else table


def _format_sweep_table(result: Result) -> str:
    """Return a table of the errors at the last α, for evenly spaced points and the best point."""
    columns = _get_error_columns(result)
    point_count = len(result.point_indices)
    points = {*_get_evenly_spaced_indices(point_count, MAX_SWEEP_ROWS)}
    if (best_point := _find_best_point(result)) is not None:
        points.add(best_point)
    rows, statuses = [], []
    for point in sorted(points):
        parameters = result.get_parameters(point)
        row = _get_point_cells(result, point) | _build_error_row(result, columns, point, -1)
        if asymptote := find_asymptote(parameters):
            row["asymptote"] = asymptote.format_text()
        rows.append(row)
        if point == best_point:
            statuses.append("← best")
        else:
            statuses.append("failed" if "failure" in parameters else "")
    # Every row gets every title, so that the status stays last even if only some have an asymptote.
    empty_row = {title: "-" for row in rows for title in row}
    table = format_table(
        [
            empty_row | row | {_STATUS_COLUMN: status}
            for row, status in zip(rows, statuses, strict=True)
        ]
    )
    if omitted_count := point_count - len(rows):
        table += f"\n{omitted_count} more points are in the file; see psim export"
    return table


def _format_passage_table(result: Result) -> str:
    """Return a table of the first-passage times, with a row for each point and condition."""
    rows = []
    points = _get_evenly_spaced_indices(len(result.point_indices), MAX_SWEEP_ROWS)
    for point, (column, condition_index) in product(points, enumerate(result.condition_indices)):
        row = _get_point_cells(result, point) | {"passage": result.spec["passage"][condition_index]}
        has_failed = "failure" in result.get_parameters(point)
        if "passage" in result.datasets:
            passage_alphas = result["passage"][point, :, column]
            # NaN marks the students of other shards.
            statistics = summarize_passages(passage_alphas[~np.isnan(passage_alphas)])
            # The first-passage time of a student that has diverged is unknown, not infinite.
            row |= {name: "-" if has_failed else value.item() for name, value in statistics.items()}
        if "passage_theory" in result.datasets:
            passage_alpha = result["passage_theory"].item(point, column)
            reached_alpha = min(passage_alpha, result.alpha.item(-1))
            row["theory"] = _format_theory_cell(result, point, reached_alpha, passage_alpha)
        row[_STATUS_COLUMN] = "failed" if has_failed else ""
        rows.append(row)
    return format_table(rows)


def _get_error_columns(result: Result) -> dict[str, Array]:
    """Return the columns of the error table by title, each with the shape [point, α].

    The columns of ε_p are omitted if they only repeat ε_g. The number of examples is included if it
    differs from α·N.
    """
    columns = {"examples": result["examples"]} if _has_incomplete_batches(result) else {}
    columns |= {name: result[name] for name in _ERROR_COLUMNS if name in result.datasets}
    eps_p_names = [name for name in columns if name.startswith("eps_p")]
    repeats_eps_g = all(
        np.allclose(
            columns[name],
            columns.get(name.replace("eps_p", "eps_g"), 0),
            rtol=_SAME_ERROR_TOLERANCE,
            atol=0,
            equal_nan=True,
        )
        for name in eps_p_names
    )
    if repeats_eps_g:
        return {name: column for name, column in columns.items() if name not in eps_p_names}
    return columns


def _has_incomplete_batches(result: Result) -> bool:
    """Return whether some α falls within a batch, so that fewer than α·N examples were learnt."""
    if "batch" not in result.table or "examples" not in result.datasets:
        return False
    return bool((result["examples"] < (result.alpha * result.table["n"][:, None]).round()).any())


def _get_point_cells(result: Result, point: int) -> dict[str, object]:
    """Return the swept options at `point`, and the other parameters that differ between points."""
    parameters = result.get_parameters(point)
    dependent = {name: parameters.get(name, "-") for name in result.get_dependent_parameters()}
    return result.get_swept_values(point) | dependent


def _build_error_row(
    result: Result, columns: dict[str, Array], point: int, alpha_index: int
) -> dict[str, object]:
    """Return the cells of α and of all `columns`, at one point and one α."""
    alpha = float(result.alpha[alpha_index])
    row: dict[str, object] = {"alpha": alpha}
    for name, column in columns.items():
        value = column.item(point, alpha_index)
        if name.endswith("_theory"):
            row[name] = _format_theory_cell(result, point, alpha, value)
        elif name == "eps_g_sem":
            row[name] = float(f"{value:.2g}")
        else:
            row[name] = value
    return row


def _format_theory_cell(result: Result, point: int, alpha: float, value: float) -> str:
    """Return a `value` of the theory as text, marked if the theory no longer holds at `alpha`."""
    is_past_range = alpha > result.get_parameters(point).get("theory_holds_until", math.inf)
    mark = _PAST_RANGE_MARK if is_past_range and not math.isnan(value) else ""
    return format_cell(value) + mark


def _find_best_point(result: Result) -> int | None:
    """Return the point with the smallest error at the last α.

    The error is that of the averaged student where there is one, and else ε_g. There is no best
    point if there is only one, if N is swept, or if all errors are NaN.
    """
    errors = np.full(len(result.point_indices), np.nan)
    statistic = "mean" if "eps_g_mean" in result.datasets else "theory"
    for name in (f"eps_g_{statistic}", f"eps_averaged_{statistic}"):
        if name in result.datasets:
            column = result.get_valid_theory(name) if statistic == "theory" else result[name]
            errors = np.where(np.isnan(column[:, -1]), errors, column[:, -1])
    has_best = len(errors) > 1 and "n" not in result.sweep_axes and not np.isnan(errors).all()
    return int(np.nanargmin(errors)) if has_best else None


def _get_evenly_spaced_indices(length: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices below `length`, with the first and last."""
    return sorted({round((length - 1) * (1 - k / (max_count - 1))) for k in range(max_count)})
