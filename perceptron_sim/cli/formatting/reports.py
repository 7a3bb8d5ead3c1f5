"""The output of `psim compare`, `fit`, `tune`, `reproduce` and `status`."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .text import MAX_SWEEP_ROWS, format_assignments, format_cell, format_table

if TYPE_CHECKING:
    from xarray import Dataset

    from ...analysis.tuning import TuningResult
    from ...papers.claims import ClaimCheck
    from ...slurm.status import ShardStatus

# The content of --json, by field. The values come from xarray, which does not type them.
Report = dict[str, Any]

_COMPARISON_COLUMNS = (
    "tolerance",
    "worst_alpha",
    "eps_g_mean",
    "eps_g_theory",
    "difference",
    "allowed",
    "failures",
)
_SYMBOLS = {"alpha": "α", "eps_g": "ε_g"}


def split_report_by_point(report: "Dataset") -> list[Report]:
    """Flatten a dataset to one entry for each combination of its coordinates.

    An entry has the coordinates under "point", and the value of each data variable under its name.
    """
    columns = {
        name: variable.broadcast_like(report).transpose(*report.dims).values.ravel().tolist()
        for name, variable in (*report.coords.items(), *report.data_vars.items())
    }
    return [
        {"point": {name: columns[name][index] for name in report.coords}}
        | {str(name): columns[name][index] for name in report.data_vars}
        for index in range(math.prod(report.sizes.values()))
    ]


def format_comparison(entries: list[Report]) -> str:
    """Return a table of the `entries` of `compare_with_theory`, failures first, and a verdict."""
    checked_entries = sorted(
        (entry for entry in entries if entry["checked"] or entry["failed"]),
        key=lambda entry: entry["passed"],
    )
    rows = [
        entry["point"] | {name: entry[name] for name in _COMPARISON_COLUMNS}
        for entry in checked_entries[:MAX_SWEEP_ROWS]
    ]
    mismatch_count = sum(not entry["passed"] for entry in checked_entries)
    # These are the points whose simulation did not finish, as opposed to those that disagree.
    failed_points = [entry["point"] for entry in entries if entry["failed"]]
    if failed_points:
        verdict = "FAIL: the simulation has failed"
        if failed_points[0]:
            verdict += f" at {format_assignments(failed_points[0])}"
        if len(failed_points) > 1:
            verdict += f" and at {len(failed_points) - 1} more points"
        verdict += "; see psim show"
    elif mismatch_count:
        verdict = "FAIL: ε_g differs from the theory"
        if len(entries) > 1:
            verdict += f" at {mismatch_count} points"
    else:
        verdict = "pass: ε_g agrees with the theory at every α"
    allowance = f"{checked_entries[0]['standard_errors']:.3g} standard errors + tolerance · theory"
    lines = [format_table(rows), f"{verdict} (allowed: {allowance})"]
    if unchecked_count := sum(entry["unchecked"] for entry in entries):
        lines.append(f"{unchecked_count} values have no theory that holds, and were not checked")
    return "\n".join(lines)


def build_fit_report(fits: "Dataset") -> Report:
    """Return the attributes of the result of `fit_dataset`, with an entry for each fit in "fits".

    If there is a single fit, its fields are also at the top level.
    """
    entries = split_report_by_point(fits)
    report = fits.attrs | {"alphas": fits.attrs["values"], "fits": entries}
    return report if fits.dims else report | entries[0]


def format_fit_report(report: Report) -> str:
    """Return the fitted formula with its window, a table of the coefficients, and any notes."""
    from ...analysis.fit_models import FIT_MODELS

    fit_model = FIT_MODELS[report["law"]]
    rows = []
    for entry in report["fits"]:
        row = entry["point"] | {name: entry[name] for name in report["parameters"].split()}
        for name in (fit_model.slope_name, fit_model.intercept_name):
            row[name] = format_cell(float(f"{entry[name]:.5g}"))
            if not math.isnan(error := entry[f"{name}_error"]):
                row[name] += f" ± {error:.2g}"
        rows.append(row | {"verdict": entry["verdict"]})
    # The window is a range of α, not of x, if one observable is fitted against another.
    x, window_variable, y = (
        _SYMBOLS.get(report[field], report[field]) for field in ("against", "along", "observable")
    )
    if report["stat"] != "mean":
        y = f"{report['stat']}({y})"
    equation = f"{y} = {fit_model.formula.format(x=x)}"
    if "at" in report:
        equation += f" at α = {report['at']:g}"
    window = f"{window_variable} from {report['from']:g} to {report['to']:g}"
    heading = f"{equation}, for {window} ({report['values']} values); {report['method']}"
    return "\n".join([heading, format_table(rows), *report["notes"].splitlines()])


def format_tuning_result(optimum: "TuningResult") -> str:
    """Return a table of the best values or schedules, their error, and any caveats."""
    schedules = {name: value for name, value in optimum.best.items() if isinstance(value, list)}
    rows: list[Mapping[str, object]] = [optimum.best]
    if schedules:
        # All parameters are then schedules, with the same stages.
        stage_alphas = [alpha for alpha, _ in next(iter(schedules.values()))]
        rows = [
            {"from_alpha": alpha} | {name: stages[index][1] for name, stages in schedules.items()}
            for index, alpha in enumerate(stage_alphas)
        ]
    objective = optimum.objective
    minimum = f"{_SYMBOLS.get(objective, objective)} = {optimum.errors[objective]:.6g}"
    if (standard_error := optimum.errors[f"{objective}_sem"]) > 0:
        minimum += f" ± {standard_error:.2g}"
    lines = [
        format_table(rows),
        f"{minimum} at α = {optimum.configuration.alphas[-1]:g}, from {optimum.method}",
    ]
    if optimum.defaults:
        lines.append(f"with {format_assignments(optimum.defaults)} over the whole range")
    lines += [
        f"The best {name} lies on a bound of its range; a wider one may do better."
        for name in optimum.on_a_bound
    ]
    return "\n".join(lines)


def format_claims(claims: Sequence["ClaimCheck"]) -> str:
    """Return a table that compares each claim of the papers with the value that psim computed."""
    rows = [
        {
            "source": claim.source,
            "claim": claim.text,
            "paper": claim.expected,
            "psim": claim.actual,
            "verdict": "holds" if claim.holds else "FAILS",
        }
        for claim in claims
    ]
    return format_table(rows, "<")


def format_shard_status(status: "ShardStatus") -> str:
    """Return the result of `get_shard_status` as text."""
    from ...slurm.submission import format_index_ranges

    lines = []
    for state in ("done", "under_way", "missing"):
        indices = status[state]
        line = f"{state.replace('_', ' ')}: {len(indices)} of {status['shards']}"
        lines.append(f"{line} ({format_index_ranges(indices)})" if indices else line)
    if status["stopped"]:
        stopped = format_index_ranges(status["stopped"])
        lines.append(f"stopped at a checkpoint, and not in the queue: {stopped}")
    lines += [f"damaged or of another run: {path}" for path in status["foreign"]]
    placeholder = (
        "the merge is in the queue" if status["merge_queued"] else "none in this directory"
    )
    lines.append(f"result: {status['result'] or placeholder}")
    return "\n".join(lines)
