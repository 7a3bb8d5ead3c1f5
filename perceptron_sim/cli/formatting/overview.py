"""The output of `psim show`, for a finished result and for a checkpoint."""

from pathlib import Path
from typing import TypedDict, cast

import numpy as np

from ...config.options import OPTIONS
from ...execution import checkpoint
from ...results.result import Result
from .configuration import select_displayed_parameters
from .summary import format_summary
from .text import format_assignments, format_cell, format_sweep_lines

_FAILURE_FIELDS = ("failure", "theory_failure")
_MAX_LISTED_FAILURES = 5  # for each of those fields
_MAX_ATTRIBUTE_LENGTH = 400  # characters
# These attributes hold source code and the scaling of each input, which are too long to print.
_HIDDEN_ATTRIBUTE_SUFFIXES = ("_source", "_mean", "_scale")


class CheckpointReport(TypedDict):
    """The JSON output for an unfinished run."""

    checkpoint: str  # the file's path
    finished: bool
    progress: float  # the completed fraction of the run
    start_time: str
    duration: float  # seconds
    spec: dict[str, object]


def format_overview(result: Result) -> str:
    """Return the parameters, sweep, provenance, failures and summary tables of a result."""
    common_parameters = result.get_common_parameters()
    parameters = select_displayed_parameters(common_parameters) | result.spec.get("set", {})
    attributes = _select_displayed_metadata(result)
    # These messages are stored with the parameters, but are printed on lines of their own.
    for name in (*_FAILURE_FIELDS, "theory_omission"):
        if name in parameters:
            attributes[name] = parameters.pop(name)
    theory_limits = np.ravel(result.table.get("theory_holds_until", np.inf))
    if np.isfinite(theory_limits).any():
        attributes["theory_holds_until"] = ", ".join(map(format_cell, theory_limits.tolist()))

    lines = [f"parameters: {format_assignments(parameters)}"]
    lines += format_sweep_lines(result.sweep_axes)
    lines += [f"{name}: {str(value)[:_MAX_ATTRIBUTE_LENGTH]}" for name, value in attributes.items()]
    for field in _FAILURE_FIELDS:
        if field not in common_parameters:
            messages = result.format_failures(field)[:_MAX_LISTED_FAILURES]
            lines += [f"failed {message}" for message in messages]
    return "\n".join([*lines, "progress: finished", "", format_summary(result)])


def _select_displayed_metadata(result: Result) -> dict[str, object]:
    """Return the provenance to print, with all versions in one entry and the observables' names."""
    attributes: dict[str, object] = {}
    versions = {}
    for name, value in result.metadata.items():
        if name.endswith("_version"):
            versions[name.removesuffix("_version")] = value
        elif not name.endswith(_HIDDEN_ATTRIBUTE_SUFFIXES):
            attributes[name] = value
    attributes["duration"] = f"{attributes['duration']:.3g} s"
    attributes["versions"] = format_assignments(versions)
    attributes["observables"] = " ".join(result.observables)
    return attributes


def build_result_report(result: Result) -> dict[str, object]:
    """Return the JSON output for a result that was read without its students' individual curves."""
    variables = result.build_variables()
    return {
        "finished": True,
        "progress": 1.0,
        "parameters": result.get_common_parameters(),
        "provenance": result.metadata,
        "spec": result.spec,
        "sweep": result.sweep_axes,
        "data": {name: variable.data for name, variable in variables.items() if name != "student"},
    }


def read_checkpoint_report(path: Path) -> CheckpointReport:
    header = checkpoint.read_header(path)
    return CheckpointReport(
        checkpoint=str(path),
        finished=False,
        progress=header["done"],
        start_time=header["start_time"],
        duration=header["duration"],
        spec=dict(header["spec"]),
    )


def format_checkpoint_report(report: CheckpointReport) -> str:
    """Return the options, sweep and progress of an unfinished run."""
    options = {name: value for name, value in report["spec"].items() if name in OPTIONS}
    sweep_axes = cast(dict[str, list[object]], options.pop("sweep", {}))
    options["alpha_max"] = cast(list[float], options.pop("alphas"))[-1]
    return "\n".join(
        [
            f"parameters: {format_assignments(options)}",
            *format_sweep_lines(sweep_axes),
            f"checkpoint: {report['checkpoint']}",
            f"start_time: {report['start_time']}",
            f"progress: {report['progress']:.1%} after {report['duration']:.3g} s; not finished",
        ]
    )
