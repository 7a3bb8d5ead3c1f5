"""Find the options in which runs differ, and build the spec of the sweep that they form."""

import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ..errors import BadInput
from ..model.parts import PARAMETERS
from ..parsing import is_user_function_name
from . import schema
from .result import Result, Spec, StoredValue

_FUNCTION_OPTIONS = ("rule", "teacher", "activation")
# The options that can be swept although their values are names rather than numbers.
_CATEGORICAL_OPTIONS = (*_FUNCTION_OPTIONS, "inputs", "order")
_UNCOMPARED_OPTIONS = ("seed", "students", "shard", "scenario", "set", "data", "point_defaults")
# The only defaults of a scenario that a spec does not state.
_IMPLICIT_SCENARIO_OPTIONS = ("q0", "r0")

# For each option, its value in each run.
_ValuesByOption = dict[str, list[StoredValue]]


class StackedSweep(NamedTuple):
    """The spec of a stacked result, and the flat index of each run in the grid of the new axes."""

    spec: Spec
    grid_indices: list[int]


def stack_runs(paths: Sequence[Path], runs: Sequence[Result]) -> StackedSweep:
    """Arrange `runs`, one for each model, as a grid over the options in which they differ.

    The new axes precede any that the runs already sweep. `paths` names the runs in messages.

    Raises:
        BadInput: The runs differ in something that cannot be swept, or do not fill a grid.
    """
    spec = dict(runs[0].spec)
    varying, common_options = _compare_options(runs)
    spec |= common_options
    for name in list(varying):
        # A default that is derived from the other options in every run is not an independent axis.
        if all(name in run.metadata.get("derived", "").split() for run in runs):
            del varying[name]
            spec.pop(name, None)
    varying_rule_parameters, fixed_rule_parameters = _compare_rule_parameters(runs)
    varying |= varying_rule_parameters
    _validate_same_code(paths, runs)
    _validate_sweepable(paths, runs, varying)
    _validate_full_grid(paths, varying)

    axis_names = sorted(varying, key=lambda name: name != "rule")  # The rule comes first.
    new_axes = {name: sorted(set(varying[name])) for name in axis_names}
    for name in (*new_axes, "set", "point_defaults", "sweep"):
        spec.pop(name, None)
    if fixed_rule_parameters:
        spec["set"] = fixed_rule_parameters
    spec["sweep"] = new_axes | runs[0].sweep_axes
    index_by_point = {point: index for index, point in enumerate(product(*new_axes.values()))}
    run_points = zip(*(varying[name] for name in new_axes), strict=True)
    return StackedSweep(spec, [index_by_point[point] for point in run_points])


def _compare_options(runs: Sequence[Result]) -> tuple[_ValuesByOption, Spec]:
    """Return the options that differ between `runs`, and those that differ only in being explicit.

    The first has each run's value, and the second the value that all runs have in effect.
    """
    explicit_options = [_get_compared_options(run) for run in runs]
    names = dict.fromkeys(name for options in explicit_options for name in options)
    if len({run.spec["scenario"] for run in runs}) > 1:
        names |= dict.fromkeys(_IMPLICIT_SCENARIO_OPTIONS)
    varying, common = {}, {}
    for name in names:
        if _is_constant([options.get(name) for options in explicit_options]):
            continue
        effective_values = [_get_effective_value(run, name) for run in runs]
        if _is_constant(effective_values):
            common[name] = effective_values[0]
        else:
            varying[name] = effective_values
    return varying, common


def _is_constant(values: Sequence[object]) -> bool:
    """Return whether `values`, which may be unhashable, all have the same repr and are not None."""
    return len(set(map(repr, values))) == 1 and values[0] is not None


def _get_compared_options(run: Result) -> Spec:
    """Return the explicit options of `run` that are compared with those of the other runs."""
    options = {name: value for name, value in run.spec.items() if name not in _UNCOMPARED_OPTIONS}
    # The axes become a list because their order determines that of the points.
    return options | {"sweep": list(run.sweep_axes.items())}


def _get_effective_value(run: Result, name: str) -> StoredValue:
    """Return the explicit or default value of an option; None if it does not apply, or varies."""
    default = PARAMETERS[name].default if name in PARAMETERS and name not in run.table else None
    return _get_compared_options(run).get(name, run.get_common_parameters().get(name, default))


def _compare_rule_parameters(runs: Sequence[Result]) -> tuple[_ValuesByOption, Spec]:
    """Return the `set` parameters that differ between runs of one rule, and `set` for the others.

    A parameter whose value depends only on the rule is not an axis. Its keys are RULE.NAME.
    """
    rules = [run.spec.get("rule") for run in runs]
    varying, fixed = {}, {}
    for name in dict.fromkeys(name for run in runs for name in run.spec.get("set", {})):
        values = [_get_rule_parameter(run, name) for run in runs]
        value_by_rule = dict(zip(rules, values, strict=True))
        if values != [value_by_rule[rule] for rule in rules]:
            varying[name] = values
        elif len(set(values) - {None}) == 1:
            fixed[name] = next(value for value in values if value is not None)
        else:
            for rule, value in value_by_rule.items():
                if value is not None:
                    fixed[f"{rule}.{name}"] = value
    return varying, fixed


def _get_rule_parameter(run: Result, name: str) -> StoredValue:
    """Return the value of a rule's parameter in `run`; None if it does not apply, or varies."""
    default = None
    if "rule" not in run.spec or is_user_function_name(run.spec["rule"]):
        # A parameter that has the name of an option is stored as rule_NAME.
        common_parameters = run.get_common_parameters()
        default = common_parameters.get(f"rule_{name}", common_parameters.get(name))
    return run.spec.get("set", {}).get(name, default)


def _make_stacking_error(
    first_path: Path, second_path: Path, difference: str, hint: str = ""
) -> BadInput:
    return BadInput(
        f"{second_path} has a different model from {first_path}: they differ in {difference}. "
        f"Runs stack into a full grid of options that can be swept{hint}"
    )


def _validate_same_code(paths: Sequence[Path], runs: Sequence[Result]) -> None:
    """Reject runs of different major versions, or with different code under the same names."""
    first_seen: dict[tuple[object, ...], tuple[Path, object]] = {}
    for path, run in zip(paths, runs, strict=True):
        if run.major_version != runs[0].major_version:
            difference = "the psim version that wrote them, whose numbers may differ"
            raise _make_stacking_error(paths[0], path, difference)
        rule_source = run.metadata.get("rule_source") if run.format_version == 1 else None
        code = (run.metadata.get("rule_hash"), rule_source)
        function_names = tuple(run.spec.get(option) for option in _FUNCTION_OPTIONS)
        first_path, first_code = first_seen.setdefault(function_names, (path, code))
        if code != first_code:
            difference = "the rule's code, or that of the teacher or activation"
            raise _make_stacking_error(first_path, path, difference)


def _validate_sweepable(
    paths: Sequence[Path], runs: Sequence[Result], varying: _ValuesByOption
) -> None:
    """Reject runs if any option in `varying` cannot be an axis of a sweep."""
    for name, values in varying.items():
        if not _is_sweepable(name, values, runs):
            differing_run = next((run for run, value in enumerate(values) if value != values[0]), 1)
            hint = "; give all runs the same --alphas" if "alphas" in varying else ""
            raise _make_stacking_error(paths[0], paths[differing_run], " and ".join(varying), hint)


def _is_sweepable(name: str, values: list[StoredValue], runs: Sequence[Result]) -> bool:
    """Return whether `name`, which has these `values` in `runs`, can be an axis of a sweep."""
    # With saved weights, `teacher` is the name of a dataset.
    is_teacher_vector = name == "teacher" and runs[0].spec.get("save_weights")
    if name in _CATEGORICAL_OPTIONS and None not in values and not is_teacher_vector:
        return True
    is_rule_parameter = any(name in run.spec.get("set", {}) for run in runs)
    shadows_option = is_rule_parameter and any(f"rule_{name}" in run.table for run in runs)
    if shadows_option or schema.is_reserved_name(name):
        return False
    is_numeric = all(
        isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
        for value in values
    )
    return is_numeric and (name in PARAMETERS or is_rule_parameter)


def _validate_full_grid(paths: Sequence[Path], varying: _ValuesByOption) -> None:
    """Reject runs unless there is exactly one at each combination of the values in `varying`."""
    run_points = list(zip(*varying.values(), strict=True)) or [()] * len(paths)
    for index, point in enumerate(run_points):
        if (first_index := run_points.index(point)) != index:
            difference = "their code, or in the psim version that wrote them"
            raise _make_stacking_error(paths[first_index], paths[index], difference)
    axes = [sorted(set(values)) for values in varying.values()]
    if len(run_points) < math.prod(map(len, axes)):
        missing_point = next(point for point in product(*axes) if point not in run_points)
        assignments = ", ".join(
            f"{name} = {value}" for name, value in zip(varying, missing_point, strict=True)
        )
        hint = f", and there is no run at {assignments}"
        raise _make_stacking_error(paths[0], paths[-1], " and ".join(varying), hint)
