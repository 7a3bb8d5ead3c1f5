"""Parse the tables `set`, `sweep` and `schedule`, whose keys are options or rule parameters."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, cast

from .. import parsing
from ..errors import BadInput, format_suggestion
from ..model.parts import PARAMETERS
from ..model.rule import Rule
from ..results.schema import is_reserved_name
from .options import (
    CATEGORICAL_OPTIONS,
    NAMES_ALLOWED_IN_RULES,
    OPTIONS,
    SWEEPABLE_OPTIONS,
    ParsedOptions,
    canonicalize_name,
    format_flag,
    get_number_parser,
    is_integer_option,
    normalize_key,
)
from .synonyms import format_synonym_hint

_MAX_LISTED_NAMES = 24  # in the message about an unknown name
_SCHEDULABLE_OPTIONS = [name for name, parameter in PARAMETERS.items() if parameter.is_schedulable]


class _RuleParameter(NamedTuple):
    """A parameter of a learning rule."""

    rule: Rule
    name: str  # as the rule's signature spells it


class ParameterTables(NamedTuple):
    """The parsed entries of `sweep`, `schedule` and `set`, by canonical name."""

    sweep: dict[str, list[object]]
    schedules: dict[str, parsing.Schedule]
    rule_parameter_names: frozenset[str]  # these denote a rule's parameter, never an option
    set_values: dict[str, float]  # the key RULE.NAME applies to one rule, and NAME to all

    def resolve_rule_parameters(
        self, rule: Rule | None, point: Mapping[str, object]
    ) -> tuple[dict[str, object], dict[str, parsing.Schedule]]:
        """Return the values and the schedules that the tables give to one model.

        Args:
            rule: the model's rule, or None if a built-in default is selected later.
            point: the swept values at the model's point of the sweep.

        Returns:
            The values of the rule's parameters, each as `user_NAME`, together with the value at
            α = 0 of each scheduled parameter; and the schedules that have more than one stage.
        """
        values: dict[str, object] = {}
        schedules = {
            name: schedule
            for name, schedule in self.schedules.items()
            if name not in self.rule_parameter_names
        }
        if rule:
            for name in rule.parameter_defaults:
                key = canonicalize_name(name)
                values[f"user_{name}"] = point.get(key, self._get_fixed_value(rule, name))
                if key in self.schedules:
                    schedules[f"user_{name}"] = self.schedules[key]
        values |= {name: schedule[0][1] for name, schedule in schedules.items()}
        return values, {name: schedule for name, schedule in schedules.items() if len(schedule) > 1}

    def _get_fixed_value(self, rule: Rule, name: str) -> float:
        """Return a parameter's value in `set`, where RULE.NAME overrides NAME, or its default."""
        value = rule.parameter_defaults[name]
        for key in (canonicalize_name(name), *_get_qualified_names(rule, name)):
            value = self.set_values.get(key, value)
        return value


def _get_qualified_names(rule: Rule, name: str) -> tuple[str, str]:
    """Return FUNCTION.NAME and FILE.py:FUNCTION.NAME, which set a parameter of this rule only."""
    return f"{rule.function.implementation.__name__}.{name}", f"{rule.name}.{name}"


def has_name_conflict(name: str) -> bool:
    """Return whether a rule's parameter `name` collides with a name that every result may use."""
    if is_reserved_name(name):
        return True
    option = OPTIONS.get(canonicalize_name(name))
    if option is None or name in NAMES_ALLOWED_IN_RULES:
        return False
    return option.is_always_reported or name in ("q0", "anneal") or option.name not in PARAMETERS


def parse_parameter_tables(options: ParsedOptions, rules: Sequence[Rule]) -> ParameterTables:
    """Parse the values of `--set`, `--sweep` and `--schedule` for a run with `rules`.

    The caller must already have evaluated any formulas in `options`.

    A name denotes a rule's parameter if any of `rules` has one of that name, and else an option.
    """
    rule_parameters = {
        canonicalize_name(name): _RuleParameter(rule, name)
        for rule in rules
        for name in rule.parameter_defaults
    }
    set_values = cast(dict[str, float], dict(options.get("set", {})))
    _validate_set_names(set_values.keys() - rule_parameters.keys(), rules, rule_parameters)
    for key, parameter in rule_parameters.items():
        if key in OPTIONS and key not in set_values:
            set_values |= _resolve_shadowed_option(options, parameter, rules)
    sweep = {
        name: _parse_sweep_axis(name, value, rule_parameters)
        for name, value in options.get("sweep", {}).items()
    }
    schedules = {
        name: _parse_schedule(name, value, rule_parameters)
        for name, value in options.get("schedule", {}).items()
    }
    return ParameterTables(sweep, schedules, frozenset(rule_parameters), set_values)


def _validate_set_names(
    names: set[str], rules: Sequence[Rule], rule_parameters: Mapping[str, _RuleParameter]
) -> None:
    """Raise BadInput unless all `names` from `set` have the form RULE.NAME for one of `rules`."""
    qualified_names = {
        qualified_name
        for rule in rules
        for name in rule.parameter_defaults
        for qualified_name in _get_qualified_names(rule, name)
    }
    for name in names - qualified_names:
        if name in OPTIONS:
            hint = f"give the option as {format_flag(name)} (in a config, above any [table])"
        else:
            synonym_hint = format_synonym_hint(normalize_key(name), OPTIONS, format_flag)
            hint = synonym_hint or format_suggestion(name, rule_parameters)
        rule_names = " or ".join(rule.name for rule in rules) or "the default rule"
        raise BadInput(f"--set {name}: {rule_names} has no such parameter; {hint}")


def _resolve_shadowed_option(
    options: ParsedOptions, parameter: _RuleParameter, rules: Sequence[Rule]
) -> dict[str, float]:
    """Handle a rule's parameter that has the name of an option, and is not in `set`.

    Returns:
        The entry to add to `set`, if the stored configuration would be ambiguous without it.

    Raises:
        BadInput: if the option was given another value than the parameter's default, since the
            user may have meant the parameter.
    """
    rule, name = parameter
    key, default = canonicalize_name(name), rule.parameter_defaults[name]
    if key in PARAMETERS and options.get(key, default) != default:
        raise BadInput(
            f"{format_flag(key)} is psim's option, but {rule.name} has a parameter {name} too; "
            f"give the parameter with --set {name}=X, or rename it"
        )
    distinct_defaults = {swept_rule.parameter_defaults.get(name, default) for swept_rule in rules}
    return {key: default} if has_name_conflict(name) and len(distinct_defaults) == 1 else {}


def _parse_sweep_axis(
    name: str, raw_value: object, rule_parameters: Mapping[str, _RuleParameter]
) -> list[object]:
    """Parse the values of `--sweep name=raw_value`."""
    label = f"--sweep {name}"
    _validate_varied_name(name, label, rule_parameters, SWEEPABLE_OPTIONS, "cannot be swept")
    is_option = name not in rule_parameters
    parse_axis = partial(
        parsing.parse_sweep_values,
        parse_element=OPTIONS[name].parse if is_option else parsing.make_float_parser(),
        round_to_integer=is_option and is_integer_option(name),
    )
    values: list[object] = parsing.parse_required_value(parse_axis, raw_value, label)
    if name not in CATEGORICAL_OPTIONS and any(isinstance(value, str | tuple) for value in values):
        raise BadInput(f"{label}: only numbers can be swept")
    return values


def _parse_schedule(
    name: str, raw_value: object, rule_parameters: Mapping[str, _RuleParameter]
) -> parsing.Schedule:
    """Parse the stages of `--schedule name=raw_value`."""
    label = f"--schedule {name}"
    restriction = "cannot change in a run"
    _validate_varied_name(name, label, rule_parameters, _SCHEDULABLE_OPTIONS, restriction)
    is_option = name not in rule_parameters
    parse_element = get_number_parser(name) if is_option else parsing.make_float_parser()
    parse_stages = partial(parsing.parse_schedule, parse_element=parse_element)
    return parsing.parse_required_value(parse_stages, raw_value, label)


def _validate_varied_name(
    name: str,
    label: str,
    rule_parameters: Mapping[str, _RuleParameter],
    allowed_options: Sequence[str],
    restriction: str,
) -> None:
    """Raise BadInput unless `name` is one of `allowed_options` or an unambiguous rule parameter.

    The message starts with `label`. `restriction` says what applies to all other options, as in
    "cannot be swept".
    """
    if name in rule_parameters:
        if has_name_conflict(name):
            rule_name = rule_parameters[name].rule.name
            raise BadInput(f"{label}: psim uses that name too; rename the parameter of {rule_name}")
        return
    if name in allowed_options:
        return
    cause = f"that {restriction}" if name in OPTIONS else "there is no such parameter"
    key = normalize_key(name)
    if hint := format_synonym_hint(key, allowed_options):
        raise BadInput(f"{label}: {cause}; {hint}")
    if hint := format_synonym_hint(key, OPTIONS, format_flag):
        raise BadInput(f"{label}: {cause}; {hint} That {restriction}")
    hint = format_suggestion(name, [*rule_parameters, *allowed_options], _MAX_LISTED_NAMES)
    raise BadInput(f"{label}: {cause}; {hint}")
