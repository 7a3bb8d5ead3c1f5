"""Solve the theory of a stored result again, at values of α or of options that it did not record.

psim never executes code from a result file. A user-defined function is therefore available only if
this process has run it, or if the user passes it again.
"""

from collections.abc import Mapping

import numpy as np
from xarray import Dataset

from ..arrays import Array
from ..config.option_parsing import parse_options
from ..config.options import (
    FUNCTION_OPTIONS,
    OPTIONS,
    SIMULATION_SECTION,
    TABLE_OPTIONS,
    ParsedOptions,
    replace_options,
)
from ..config.resolution import resolve_configuration
from ..errors import PsimError
from ..jit.machine import is_jit_disabled
from ..model.defaults import DERIVED_DEFAULTS, INITIAL_CONDITION_NAMES
from ..model.model import Model
from ..parsing import is_user_function_name
from ..results.result import Spec
from .selection import parse_spec

# The rules, teachers and activations that this process has run, by `rule_hash` and then by name.
_user_functions_by_hash: dict[str, dict[str, object]] = {}


def register_user_functions(rule_hash: str, models: list[Model]) -> None:
    """Remember the rule, teacher and activation of `models`, for results with this `rule_hash`."""
    functions = _user_functions_by_hash.setdefault(rule_hash, {})
    for model in models:
        for function in (model.rule, model.teacher, model.activation):
            functions[function.name] = function


def get_user_functions(dataset: Dataset, overrides: Mapping[str, object]) -> dict[str, object]:
    """Return the functions that are registered for `dataset`, updated with `overrides`, by name."""
    return {**_user_functions_by_hash.get(dataset.attrs.get("rule_hash", ""), {}), **overrides}


def recompute_theory(
    dataset: Dataset,
    point: Mapping[str, object],
    observable: str,
    alphas: Array,
    functions: Mapping[str, object],
    parameters: Mapping[str, object],
) -> Array | None:
    """Return the theory of `observable` at `alphas`, for the model of `dataset` at `point`.

    Args:
        point: A value for each swept option, which need not be on the stored grid.
        functions: User-defined functions by name, in addition to the registered ones.
        parameters: The parameters of a stored point, which provide the derived defaults.

    Returns:
        None if a user-defined function is unavailable, the point is invalid, the model has no
        theory for `observable`, or compilation is disabled.
    """
    from ..theory import solver

    spec = _build_point_spec(parse_spec(dataset), point, parameters)
    user_functions = get_user_functions(dataset, functions)
    try:
        options = parse_options(spec)
        for role in FUNCTION_OPTIONS:
            name = options.get(role, "")
            if isinstance(name, str) and is_user_function_name(name):
                if name not in user_functions:
                    return None
                options = replace_options(options, {role: user_functions[name]})
        _remove_unused_rule_parameters(options, spec.get("rule", ""))
        (model,) = resolve_configuration(options, theory_only=True).models
    except PsimError:
        return None
    if solver.get_unsupported_reason(model) or is_jit_disabled():
        return None
    as_matrices = "overlap_student_theory" in dataset
    theory = solver.solve_model(model, np.asarray(alphas, float), as_matrices=as_matrices)
    return theory.curves.get(observable)


def _build_point_spec(
    stored_spec: Spec, point: Mapping[str, object], parameters: Mapping[str, object]
) -> Spec:
    """Return `stored_spec` restricted to the single `point`, without the simulation's options.

    The derived defaults are fixed at their values in `parameters`.
    """
    spec = {
        name: value
        for name, value in stored_spec.items()
        if name not in (*point, "sweep", "shard") and OPTIONS[name].section != SIMULATION_SECTION
    }
    spec |= {role: point[role] for role in FUNCTION_OPTIONS if role in point}
    spec["point_defaults"] = {
        name: [parameters[name]]
        for name in (*DERIVED_DEFAULTS, *INITIAL_CONDITION_NAMES)
        if isinstance(parameters.get(name), float)
    }
    # A sweep with one value accepts both options and the parameters of a rule.
    spec["sweep"] = {name: [value] for name, value in point.items() if name not in FUNCTION_OPTIONS}
    return spec


def _remove_unused_rule_parameters(options: ParsedOptions, rule_name: str) -> None:
    """Remove from `options` the parameters that belong to the other rules of a sweep over rules.

    A key is NAME or RULE.NAME, where RULE is `rule_name` with or without its prefix "FILE.py:".
    """
    rule_parameters = getattr(options.get("rule"), "parameter_defaults", {})
    for table_name in TABLE_OPTIONS:
        options[table_name] = {
            key: value
            for key, value in options.get(table_name, {}).items()
            if key.rpartition(".")[2] in rule_parameters or (key in OPTIONS and table_name != "set")
        }
    valid_prefixes = ("", rule_name, rule_name.rpartition(":")[2])
    options["set"] = {
        key: value
        for key, value in options["set"].items()
        if key.rpartition(".")[0] in valid_prefixes
    }
