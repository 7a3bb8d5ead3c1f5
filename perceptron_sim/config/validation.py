"""Checks that apply to a configuration as a unit. The model's parts validate each single model."""

import math
from collections.abc import Collection, Mapping, Sequence

from .. import limits
from ..errors import BadInput, format_suggestion
from ..model.model import Model
from ..model.parts import PARAMETERS
from ..results.schema import STATISTICS, get_scalar_observables, is_reserved_name
from .configuration import Configuration
from .options import OPTIONS, format_flag
from .parameter_tables import ParameterTables
from .scenarios import SCENARIOS

# How to make an option take effect. The hint for any other option is to drop it.
_NO_EFFECT_HINTS = {
    "eta": "it is the teacher's overlap with the axis of two clusters. Add --rho, "
    "or use --rate if you meant the learning rate",
    "assume_lam": "add --rule optimal, or drop it",
    "assume_omega": "add --rule optimal, or drop it",
    "adapt_rate": "add --rule adaptive, or drop it",
    "anneal_power": "add --anneal",
    "balance": "it needs two clusters; add --rho, or give each [[cluster]] a weight",
    "clusters": "add --rho",
    "teacher_overlap": "it needs several --teacher-units",
    "tasks": "add --switch",
    "similarity": "add --switch",
    "order": "add --training-set or --data",
    "raw_inputs": "add --data",
    "standardize": "add --data",
    "label_column": "add --data",
    "ignore_columns": "add --data",
    "header": "add --data",
}
# Each key is allowed to have no effect if the option that disables it, its value, is explicit too.
_EXEMPTING_OPTIONS = {
    "eta": "rho",
    "assume_lam": "rule",
    "assume_omega": "rule",
    "adapt_rate": "rule",
}


def validate_explicit_options(
    scenario: str, explicit_values: Mapping[str, Sequence[object]], models: Sequence[Model]
) -> None:
    """Raise BadInput if a scenario's defaults would silently distort or disable an explicit option.

    `explicit_values` has all values of each parameter that the user set, swept or scheduled.
    """
    scenario_defaults = SCENARIOS[scenario].defaults
    for noise, second_noise in (("lam", "omega"), ("omega", "lam")):
        is_noisy = any(value != OPTIONS[noise].default for value in explicit_values.get(noise, ()))
        if is_noisy and second_noise not in explicit_values and second_noise in scenario_defaults:
            flag = format_flag(second_noise)
            raise BadInput(
                f"--{noise} would add to the default {flag} {scenario_defaults[second_noise]:g} "
                f"of {scenario}; state {flag} too "
                f"({flag} {OPTIONS[second_noise].default:g} turns that noise off)"
            )
    for name in explicit_values.keys() & PARAMETERS.keys():
        parameter = PARAMETERS[name]
        if any(parameter.is_applicable(model) for model in models):
            continue
        if name in _EXEMPTING_OPTIONS:
            is_exempt = _EXEMPTING_OPTIONS[name] in explicit_values
        else:
            is_exempt = explicit_values[name] == [parameter.default]
        if not is_exempt:
            raise BadInput(
                f"{format_flag(name)} has no effect in this model of {scenario}, whose rule is "
                f"{models[0].rule.name}: {_NO_EFFECT_HINTS.get(name, 'drop it')}"
            )


def validate_sweep_size(tables: ParameterTables) -> None:
    """Raise BadInput if there are too many sweep points, or too many schedule stages in total."""
    point_count = math.prod(map(len, tables.sweep.values()))
    if point_count > limits.MAX_SWEEP_POINTS:
        raise BadInput(
            f"the sweep has {point_count:,} points; the limit is {limits.MAX_SWEEP_POINTS:,}"
        )
    stage_count = sum(map(len, tables.schedules.values()))
    if stage_count * point_count > limits.MAX_TOTAL_STAGES:
        raise BadInput(
            f"{stage_count:,} stages at each of {point_count:,} points are more than the limit of "
            f"{limits.MAX_TOTAL_STAGES:,} in all; use fewer of either"
        )


def validate_recorded_outputs(
    configuration: Configuration, rule_parameter_names: Collection[str]
) -> None:
    """Raise BadInput if a condition cannot be evaluated, or two outputs have the same name."""
    if configuration.stop and not configuration.conditions:
        raise BadInput("--stop needs a condition to stop at; add --passage")
    if configuration.stop and configuration.save_weights:
        raise BadInput("a student that has stopped keeps no weights; drop --save-weights or --stop")
    if "teacher" in configuration.sweep_axes and configuration.save_weights:
        raise BadInput("--save-weights stores `teacher`, so that cannot be swept too; drop one")
    for model, *_ in configuration.model_groups:
        observables = get_scalar_observables(model, configuration.uses_overlap_matrices)
        for condition in configuration.conditions:
            if condition.observable not in observables:
                raise BadInput(
                    f"--passage {condition}: {condition.observable} is not a scalar observable of "
                    f"this model; {format_suggestion(condition.observable, observables)}"
                )
        rule_names = {*rule_parameter_names, *model.rule.traits.state}
        for name in rule_names & _get_optional_output_names(configuration, model):
            raise BadInput(
                f"{model.rule.function.source_location}: this result uses the name {name} too; "
                "rename the rule's parameter or state"
            )
    for model, *_ in configuration.model_groups:
        _validate_state_names(model, {*_get_attribute_names(model), *rule_parameter_names})


def _get_optional_output_names(configuration: Configuration, model: Model) -> set[str]:
    """Return the names of the datasets and dimensions that only some results have, for `model`."""
    names = {*model.auxiliary_errors, *model.derived_observables}
    if model.step.has_name("head_rate"):
        names.add("heads")
    if model.parameters.switch:
        names.add("task")
    if configuration.conditions:
        names |= {"passage", "condition"}
    return names


def _get_attribute_names(model: Model) -> list[str]:
    """Return the parameters that a result of `model` stores as attributes."""
    return [
        name
        for name, parameter in PARAMETERS.items()
        if parameter.is_applicable(model)
        and (parameter.is_always_reported or name in model.nondefault_parameters)
    ]


def _validate_state_names(model: Model, used_names: Collection[str]) -> None:
    """Raise BadInput if the datasets of a rule's state variable would collide with other names."""
    for name in model.rule.traits.state:
        dataset_names = {name, *(f"{name}_{statistic}" for statistic in STATISTICS)}
        if (
            is_reserved_name(name)
            or not dataset_names.isdisjoint(used_names)
            or name.endswith(("_mean", "_sem", "_theory"))
        ):
            raise BadInput(
                f"{model.rule.function.source_location}: results use the name {name} too; "
                "rename that state"
            )
