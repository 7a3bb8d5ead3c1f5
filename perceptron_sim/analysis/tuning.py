"""`psim tune`: find the parameters or schedules that minimize the error at one α.

The error is ε_g, or `eps_averaged` if the model averages its weights. An array `fractions` gives
each tuned parameter as a fraction of its `SearchRange`. It is [parameter] for constant values, and
[parameter, stage] for schedules.
"""

import logging
import math
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import tomli_w
from xarray import Dataset

from .. import parsing
from ..arrays import Array
from ..config.config_file import STORED_RELEASE_KEY
from ..config.configuration import Configuration
from ..config.derived_defaults import DerivedDefaults, get_conservative_defaults
from ..config.model_factory import resolve_rules
from ..config.options import (
    NAMES_ALLOWED_IN_RULES,
    OPTIONS,
    SWEEPABLE_OPTIONS,
    ParsedOptions,
    TableName,
    canonicalize_name,
    drop_options,
    replace_options,
)
from ..config.resolution import load_data, resolve_configuration
from ..errors import BadInput, PsimError
from ..execution import destination
from ..execution.cancellation import StopController
from ..execution.job import JobExecutor
from ..files import check_writable, write_atomically
from ..kernels import user_functions
from ..theory import solver
from . import search
from .search import FAILURE_LOSS, SearchRange, parse_range

log = logging.getLogger(__name__)

MAX_STAGE_COUNT = 100
# A smaller change in ln ε_g could be caused by the theory's numerical error alone.
_LOSS_TOLERANCE = 1e-7
# A fraction this close to 0 or 1 is moved onto that bound of its range.
_BOUND_TOLERANCE = 1e-4
# A schedule is initialized from the best one with this many times fewer stages.
_STAGE_REFINEMENT_FACTOR = 4
# The finite-size check is slow, so it is applied only to every third point of a scan.
_VALIDITY_CHECK_STRIDE = 3
# The options that do not apply to the evaluation of a single error.
_IGNORED_OPTIONS = ("alpha_max", "points", "spacing", "output", "passage", "stop")

# For each tuned parameter, its value or its schedule as (start α, value) pairs.
ParameterAssignment = dict[str, float | list[tuple[float, float]]]


class TuningResult(NamedTuple):
    """The outcome of `tune_parameters`.

    Attributes:
        best: The best values or schedules.
        objective: The name of the error that was minimized.
        errors: `eps_g` and the objective at `best`, each with its standard error NAME_sem.
        defaults: The derived defaults that were held fixed, and would otherwise have varied.
        on_a_bound: The parameters with a best value on a bound of their range.
        method: A description of how the errors were computed.
        configuration: The configuration with the values `best`.
    """

    best: ParameterAssignment
    objective: str
    errors: dict[str, float]
    defaults: DerivedDefaults
    on_a_bound: list[str]
    method: str
    configuration: Configuration

    def build_report(self) -> dict[str, object]:
        """Return the fields that `psim tune --json` prints."""
        return {
            "best": self.best,
            **self.errors,
            "objective": self.objective,
            "defaults": self.defaults,
            "on_a_bound": self.on_a_bound,
            "method": self.method,
            "at": self.configuration.alphas[-1],
        }

    def to_dataset(self) -> Dataset:
        """Return the errors and best values as a dataset. A schedule has the dimension `alpha`."""
        variables: dict[str, object] = {
            name: value
            for name, value in self.errors.items()
            if self.configuration.student_count or not name.endswith("_sem")
        }
        for name, assignment in self.best.items():
            if isinstance(assignment, list):
                variables[name] = ("alpha", [value for _, value in assignment])
                variables["alpha"] = [start_alpha for start_alpha, _ in assignment]
            else:
                variables[name] = assignment
        attributes = {
            "at": self.configuration.alphas[-1],
            "objective": self.objective,
            **self.defaults,
            "method": self.method,
            "on_a_bound": " ".join(self.on_a_bound),
        }
        return Dataset(variables, attrs=attributes)


class _InvalidTheoryError(Exception):
    """The theory does not predict the students' error at a value that the search has tried."""


class _TuningObjective:
    """The loss ln(error at `target_alpha`), as a cached function of the fractions of `ranges`.

    Attributes:
        options: The options that all evaluations have in common.
        uses_simulation: Whether the error is simulated rather than taken from the theory.
        error_name: The observable that is minimized.
        frozen_defaults: The derived defaults that are held fixed, and would otherwise vary.
        failure_reason: Why the most recent failed evaluation gave no error.
    """

    def __init__(
        self, options: ParsedOptions, ranges: dict[str, SearchRange], target_alpha: float
    ) -> None:
        self.ranges = ranges
        self.target_alpha = target_alpha
        self.failure_reason = ""
        self._loss_cache: dict[bytes, float] = {}
        self.options = _build_common_options(options, ranges, target_alpha)
        self.uses_simulation = options.get("no_theory", False) or "data" in options
        # Both bounds are resolved first, so that an invalid range is rejected immediately.
        low_model, high_model = (
            self.build_configuration(np.full(len(ranges), bound)).models[0] for bound in (0.0, 1.0)
        )
        # Later evaluations reuse these functions instead of loading them again.
        self.options |= {"rule": low_model.rule, "teacher": low_model.teacher}
        if "activation" in options:
            self.options["activation"] = low_model.activation
        is_averaged = "eps_averaged" in high_model.auxiliary_errors
        self.error_name = "eps_averaged" if is_averaged else "eps_g"
        self.frozen_defaults = self._freeze_derived_defaults()
        if self.uses_simulation or any(map(solver.get_unsupported_reason, (low_model, high_model))):
            self.switch_to_simulation()
        elif low_model.step.user_definitions:
            user_functions.compile_user_functions(low_model)
            user_functions.verify_user_functions([low_model], target_alpha)

    def __call__(self, fractions: Array) -> float:
        """Return the logarithm of the error at `fractions`, or `FAILURE_LOSS` if there is none."""
        key = fractions.tobytes()
        if key not in self._loss_cache:
            error = self.compute_errors(fractions)[self.error_name]
            loss = FAILURE_LOSS
            if math.isfinite(error):
                loss = min(math.log(max(error, sys.float_info.min)), FAILURE_LOSS)
            self._loss_cache[key] = loss
        return self._loss_cache[key]

    def _freeze_derived_defaults(self) -> DerivedDefaults:
        """Fix the derived defaults at their most conservative values, and return those that varied.

        Each is monotonic in a parameter or in its absolute value, so the corners of the search box
        bound it.
        """
        models = []
        for corner in product((0.0, 1.0), repeat=len(self.ranges)):
            with suppress(BadInput):
                models.append(self.build_configuration(np.array(corner)).models[0])
        explicit_names = {*self.options, *self.options["schedule"], *self.ranges}
        defaults = get_conservative_defaults(models, explicit_names)
        self.options["point_defaults"] = {name: [value] for name, value in defaults.items()}
        return {
            name: value
            for name, value in defaults.items()
            if any(model.values[name] != value for model in models)
        }

    def switch_to_simulation(self) -> None:
        """Make all later evaluations simulate students, with one common seed."""
        self.uses_simulation = True
        self._loss_cache = {}
        seed = destination.ensure_seed(self.build_configuration(np.ones(len(self.ranges)))).seed
        self.options = replace_options(self.options, {"seed": seed, "no_theory": True})

    def get_assignment(self, fractions: Array) -> ParameterAssignment:
        """Convert `fractions` to each parameter's value, or to a schedule with equal stages."""
        rows = fractions.reshape(len(self.ranges), -1).tolist()
        stage_count = len(rows[0])
        # Rounding to 12 digits keeps rounding errors out of the reported α.
        start_alphas = [
            float(f"{self.target_alpha * stage / stage_count:.12g}") for stage in range(stage_count)
        ]
        assignment: ParameterAssignment = {}
        for (name, search_range), row in zip(self.ranges.items(), rows, strict=True):
            values = [search_range.get_value(fraction) for fraction in row]
            schedule = list(zip(start_alphas, values, strict=True))
            assignment[name] = schedule if stage_count > 1 else values[0]
        return assignment

    def build_configuration(self, fractions: Array) -> Configuration:
        """Return the configuration whose tuned parameters are at `fractions` of their ranges."""
        assignment = self.get_assignment(fractions)
        tuned_options: ParsedOptions
        if fractions.size > len(self.ranges):
            tuned_options = {"schedule": self.options["schedule"] | assignment}
        else:  # A sweep with one value accepts both options and the parameters of a rule.
            tuned_options = {"sweep": {name: [value] for name, value in assignment.items()}}
        options = self.options | tuned_options
        return resolve_configuration(options, theory_only=not self.uses_simulation)

    def compute_errors(self, fractions: Array, check_finite_size: bool = False) -> dict[str, float]:
        """Return `eps_g` and the objective at `fractions`, each with its standard error NAME_sem.

        If the evaluation fails, they are NaN and `failure_reason` is set.

        Raises:
            _InvalidTheoryError: The theory is inaccurate, or `check_finite_size` shows that
                students of finite N depart from it before `target_alpha`.
        """
        names = list(dict.fromkeys(("eps_g", self.error_name)))
        errors = {key: math.nan for name in names for key in (name, f"{name}_sem")}
        try:
            configuration = self.build_configuration(fractions)
        except BadInput as error:
            self.failure_reason = str(error)
            return errors
        if self.uses_simulation:
            result = JobExecutor(configuration, self.options, StopController()).run()
            self.failure_reason = next(iter(result.format_failures()), self.failure_reason)
            for name in names:
                errors[name] = result[f"{name}_mean"].item()
                errors[f"{name}_sem"] = result[f"{name}_sem"].item()
            return errors
        alphas = np.array([self.target_alpha])
        theory = solver.solve_model(
            configuration.models[0], alphas, check_finite_size=check_finite_size
        )
        if theory.holds_until < self.target_alpha:
            raise _InvalidTheoryError("the students leave the theory")
        if theory.omission_reason:
            raise _InvalidTheoryError("the theory is not accurate enough")
        self.failure_reason = theory.failure or self.failure_reason
        if theory.curves:
            for name in names:
                errors[name], errors[f"{name}_sem"] = theory.curves[name].item(), 0.0
        return errors


def _build_common_options(
    options: ParsedOptions, ranges: dict[str, SearchRange], target_alpha: float
) -> ParsedOptions:
    """Return `options` without the parameters in `ranges`, recording only at `target_alpha`."""
    removed_names = (*ranges, *_IGNORED_OPTIONS, STORED_RELEASE_KEY)
    common_options = drop_options(options, removed_names)
    table_names: tuple[TableName, ...] = ("set", "schedule")
    for table_name in table_names:
        entries = options.get(table_name, {}).items()
        common_options[table_name] = {name: value for name, value in entries if name not in ranges}
    common_options |= {"alphas": [target_alpha], "means_only": True, "quiet": True}
    if "data" in options:  # The file is read once, rather than for each evaluation.
        common_options["data"] = load_data(options)
    return common_options


def tune_parameters(
    options: ParsedOptions, over: Mapping[str, object], at: object, stages: object
) -> TuningResult:
    """Minimize the error of the model `options`, by its theory or, failing that, by simulation.

    Args:
        over: The unparsed range of each parameter to tune, as `parse_range` accepts it.
        at: The unparsed α at which the error is minimized.
        stages: The unparsed number of stages in each parameter's schedule; 1 for a constant.
    """
    target_alpha = cast(float, parsing.parse_required_value(OPTIONS["alpha_max"].parse, at, "--at"))
    parse_stage_count = parsing.make_integer_parser(1, MAX_STAGE_COUNT)
    stage_count = parsing.parse_required_value(parse_stage_count, stages, "--stages")
    ranges = _parse_search_ranges(options, over)
    objective = _TuningObjective(options, ranges, target_alpha)
    if stage_count > 1:
        try:  # This rejects a parameter that cannot have a schedule.
            objective.build_configuration(np.ones((len(ranges), stage_count)))
        except BadInput as error:
            raise BadInput(str(error).replace("--schedule", "--stages with --over")) from None
    try:
        return _minimize_objective(objective, stage_count)
    except _InvalidTheoryError as reason:
        log.info("for some values %s before α = %g, so tuning simulates", reason, target_alpha)
        objective.switch_to_simulation()
        return _minimize_objective(objective, stage_count)


def _parse_search_ranges(
    options: ParsedOptions, over: Mapping[str, object]
) -> dict[str, SearchRange]:
    """Parse the ranges `over`, and reject a parameter that is not tunable or is in `options`."""
    rule_parameters = {
        canonicalize_name(name)
        for rule in resolve_rules(options)
        for name in rule.parameter_defaults
    }
    explicit_names = options.keys() - NAMES_ALLOWED_IN_RULES
    explicit_names |= {*options.get("set", ()), *options.get("schedule", ())}
    ranges: dict[str, SearchRange] = {}
    for raw_name, raw_range in over.items():
        name, label = canonicalize_name(raw_name), f"--over {raw_name}"
        search_range = parsing.parse_required_value(parse_range, raw_range, label)
        is_option = name in SWEEPABLE_OPTIONS and name not in rule_parameters
        if is_option and name == "batch":
            for bound in (search_range.low, search_range.high):
                parsing.parse_value(OPTIONS[name].parse, bound, label)
            search_range = search_range._replace(is_integer=True)
        elif is_option and not OPTIONS[name].annotation.startswith("float"):
            raise BadInput(f"{label}: only real numbers and batch can be tuned; use --sweep")
        # A value from a config file is overridden rather than rejected.
        if name in explicit_names and "config" not in options:
            raise BadInput(f"{name} has both a fixed value and a range in --over; keep one")
        ranges[name] = search_range
    if not ranges or options.get("sweep") or "shard" in options:
        raise BadInput("tune needs --over NAME=LOW:HIGH, and takes neither --sweep nor --shard")
    return ranges


def _minimize_objective(objective: _TuningObjective, stage_count: int) -> TuningResult:
    """Find the best constant values, and refine them into schedules if `stage_count` exceeds 1.

    The search variables, `fractions`, map each parameter's range to [0, 1].

    Raises:
        _InvalidTheoryError: The theory is invalid at an evaluated value, so the caller must repeat
            the search by simulation.
    """
    ranges = objective.ranges
    fractions = search.optimize_constants(
        objective, list(ranges.values()), objective.uses_simulation
    )
    if objective(fractions) >= FAILURE_LOSS:
        raise PsimError(
            f"no value in the range gave an error to minimise: {objective.failure_reason}"
        )
    _validate_optimum(objective, fractions, require_dependence=stage_count == 1)
    if stage_count > 1:
        fractions = _optimize_schedules(objective, fractions[:, None], stage_count)
    for index, search_range in enumerate(ranges.values()):
        if search_range.is_integer:
            rounded_value = search_range.get_value(fractions[index])
            fractions[index] = search_range.get_fractions(np.array(rounded_value))
    is_near_bound = np.abs(fractions - 0.5) > 0.5 - _BOUND_TOLERANCE
    fractions = np.where(is_near_bound, fractions.round(), fractions)
    names_on_bound = [
        name for name, row in zip(ranges, fractions, strict=True) if np.isin(row, (0, 1)).any()
    ]
    configuration = objective.build_configuration(fractions)
    method = "the theory"
    if objective.uses_simulation:
        method = f"{configuration.student_count} students of seed {configuration.seed}"
    return TuningResult(
        best=objective.get_assignment(fractions),
        objective=objective.error_name,
        errors=objective.compute_errors(fractions, check_finite_size=True),
        defaults=objective.frozen_defaults,
        on_a_bound=names_on_bound,
        method=method,
        configuration=configuration,
    )


def _validate_optimum(
    objective: _TuningObjective, fractions: Array, require_dependence: bool
) -> None:
    """Scan each parameter through the optimum `fractions`, to check that it is meaningful.

    Raises:
        _InvalidTheoryError: Students depart from the theory at a scanned value, where they might do
            better than at the theory's optimum.
        BadInput: `require_dependence` is true, and the error does not depend on a parameter.
    """
    for index, (name, search_range) in enumerate(objective.ranges.items()):
        scan = [
            search.replace_coordinate(fractions, index, fraction)
            for fraction in search_range.get_scan_fractions()
        ]
        if not objective.uses_simulation:
            for scan_point in scan[::-_VALIDITY_CHECK_STRIDE]:
                objective.compute_errors(scan_point, check_finite_size=True)
        losses = [objective(scan_point) for scan_point in (fractions, *scan)]
        if require_dependence and np.ptp(losses) < _LOSS_TOLERANCE:
            raise BadInput(
                f"--over {name}: ε_g at α = {objective.target_alpha:g} does not depend on it"
            )


def _optimize_schedules(objective: _TuningObjective, fractions: Array, stage_count: int) -> Array:
    """Return the best fractions [parameter, stage] for `stage_count` stages.

    The descent starts from an interpolation of a schedule with fewer stages: `fractions`, or for
    many stages the result of a recursive call.
    """
    if stage_count > _STAGE_REFINEMENT_FACTOR:
        reduced_count = math.ceil(stage_count / _STAGE_REFINEMENT_FACTOR)
        fractions = _optimize_schedules(objective, fractions, reduced_count)
    new_midpoints, old_midpoints = (
        (np.arange(count) + 0.5) / count for count in (stage_count, fractions.shape[1])
    )
    initial = np.array([np.interp(new_midpoints, old_midpoints, row) for row in fractions])
    log.info("tuning %d stages…", stage_count)
    return search.find_local_minimum(objective, initial, objective.uses_simulation)


def check_config_path(path: Path, force: bool) -> None:
    """Raise an error if `path` is not writable, or if it exists and `force` is false."""
    check_writable(path)
    if path.exists() and not force:
        raise BadInput(f"{path} exists; choose another -o, or replace it with --force")


def write_config(result: TuningResult, path: Path) -> None:
    """Write a config file to `path` that runs the tuned model up to the α that it was tuned for."""
    configuration = result.configuration
    model = configuration.models[0]
    config = {
        "scenario": configuration.scenario,
        **configuration.serialized_options,
        "alpha_max": configuration.alphas[-1],
    }
    # The tuned constants are sweeps with a single value.
    for name, (value,) in configuration.sweep_axes.items():
        if name in model.rule.parameter_defaults or name not in OPTIONS:
            config["set"] = cast(dict[str, object], config.get("set", {})) | {name: value}
        else:
            config[name] = value
    # The paths in a config file are relative to its directory.
    for role, (function, *_) in configuration.functions_by_role.items():
        if function.file and role in config:
            relative_path = os.path.relpath(function.file.path, path.parent)
            config[role] = f"{relative_path}:{function.name.rpartition(':')[2]}"
    if model.data and model.data.path:
        config["data"] = os.path.relpath(model.data.path, path.parent)
    best_error = f"{result.objective} = {result.errors[result.objective]:.6g}"
    comment = f"# By psim tune: {best_error} at alpha_max, from {result.method}.\n"
    write_atomically(path, lambda file: file.write((comment + tomli_w.dumps(config)).encode()))
