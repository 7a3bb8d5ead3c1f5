"""Parsing and validation of the options from one source: a command line, a config or a call."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import cast

from .. import formulas, limits, parsing
from ..errors import BadInput, find_closest_name
from ..formulas import Formula
from ..model.parts import PARAMETERS
from ..parsing import (
    Parser,
    make_float_parser,
)
from .options import (
    CATEGORICAL_OPTIONS,
    FORMULA_OPTIONS,
    FUNCTION_OPTIONS,
    MUTUALLY_EXCLUSIVE_OPTIONS,
    NAMES_ALLOWED_IN_RULES,
    OPTIONS,
    SWEEPABLE_OPTIONS,
    TABLE_OPTIONS,
    NameFormatter,
    ParsedOptions,
    TableName,
    canonicalize_name,
    is_integer_option,
    normalize_key,
)
from .synonyms import format_synonym_hint

_MAX_QUOTED_NAME_LENGTH = 40


def parse_options(
    raw_options: Mapping[str, object], format_name: NameFormatter = str
) -> ParsedOptions:
    """Parse and validate the options from one source: a command line, a config file or a call.

    Args:
        raw_options: values by option name, in any spelling. None means that an option is not set.
        format_name: spells an option's name in error messages, as that source does.

    Raises:
        BadInput: if a name is unknown, a value is invalid or two options conflict.
    """
    values: dict[str, object] = {}
    for key, raw_value in raw_options.items():
        name = normalize_key(key)
        if name not in OPTIONS:
            hint = _format_unknown_option_hint(key, raw_options.get("rule"))
            raise BadInput(f"unknown option {parsing.format_value(key)}; {hint}")
        if name in values:
            raise BadInput(f"{format_name(name)} is given twice, in different spellings; keep one")
        if raw_value is not None:
            values[name] = _parse_option(name, raw_value, format_name(name))

    # The parser of a table gives a list of assignments, and `lam_schedule` is one more of those.
    assignments = cast(dict[str, list[tuple[str, object]]], values)
    if "lam_schedule" in values:
        assignments.setdefault("schedule", []).append(("lam", values.pop("lam_schedule")))
    for table in TABLE_OPTIONS:
        if table in values:
            values[table] = _parse_table(table, assignments[table], format_name(table))
    options = cast(ParsedOptions, values)
    _validate_no_conflicts(options, format_name)
    return options


def _format_unknown_option_hint(key: str, rule: object) -> str:
    """Return the hint for an unknown config key or keyword, given the raw value of `rule`."""
    set_hint = (
        f"a parameter of a user-defined rule goes in set={{{key[:_MAX_QUOTED_NAME_LENGTH]!r}: …}}"
    )
    if synonym_hint := format_synonym_hint(normalize_key(key), OPTIONS):
        # A name such as `lr` is also a plausible parameter of the user's rule.
        has_user_rule = callable(rule) or parsing.is_user_function_name(rule)
        return f"{synonym_hint} Otherwise, {set_hint}" if has_user_rule else synonym_hint
    closest_name = find_closest_name(normalize_key(key), OPTIONS)
    return f"did you mean {closest_name}?" if closest_name else set_hint


def _parse_option(name: str, raw_value: object, label: str) -> object:
    """Parse the value of the option `name`, which error messages call `label`."""
    option = OPTIONS[name]
    is_scalar_option = name in SWEEPABLE_OPTIONS and "Sequence" not in option.annotation
    if is_scalar_option and parsing.is_sequence(raw_value):
        expected = f"one {name}" if name in CATEGORICAL_OPTIONS else "a number"
        raise BadInput(
            f"{label} must be {expected}, not several; for those, use sweep={{{name!r}: […]}}"
        )
    parse = option.parse
    if name in FORMULA_OPTIONS:
        parse = partial(_parse_value_or_formula, name, parse)
    return parsing.parse_value(parse, raw_value, label)


def _parse_value_or_formula(name: str, parse: Parser[object], value: object) -> object:
    """Evaluate the formulas in `value` and parse it, or wrap it in a Formula if it depends on n."""
    if not formulas.depends_on_n(value):
        return parse(formulas.evaluate_formulas(value, round_to_integer=is_integer_option(name)))
    if name == "n":
        raise ValueError("cannot be a formula in itself")
    return Formula(value)


def _parse_table(
    table: TableName, assignments: list[tuple[str, object]], table_label: str
) -> dict[str, object]:
    """Return the entries of `set`, `sweep` or `schedule` by canonical name, except None values."""
    entries: dict[str, object] = {}
    for key, raw_value in assignments:
        name, label = canonicalize_name(key), f"{table_label} {key}"
        if raw_value is None:
            continue
        if name in entries:
            raise BadInput(f"{label} is given twice; keep one")
        is_non_model_option = name in OPTIONS and name not in PARAMETERS
        if table != "set" and is_non_model_option and name not in NAMES_ALLOWED_IN_RULES:
            raise BadInput(
                f"{label}: only the model's options and a rule's parameters can be swept or "
                "scheduled (in a config, other options go above any [table])"
            )
        entry = parsing.parse_value(partial(_parse_table_entry, table, name), raw_value, label)
        if table == "sweep" and isinstance(entry, Formula):
            raise BadInput(f"{label}: a swept value cannot be a formula in n; sweep n instead")
        entries[name] = entry
    return entries


def _parse_table_entry(table: TableName, name: str, value: object) -> object:
    """Parse one entry of a table, as far as that is possible before the rules are known.

    In swept and scheduled numbers only the formulas are evaluated. Their valid range depends on
    whether `name` is an option or a rule's parameter.
    """
    if table == "set":
        # A rule's parameter is a float even if it has the name of an integer option.
        return _parse_value_or_formula("", make_float_parser(), value)
    if table == "sweep" and name in FUNCTION_OPTIONS:
        return parsing.parse_sweep_values(value, parsing.parse_function)
    if isinstance(value, Formula):
        return value
    if isinstance(value, Iterator):  # the entry is read more than once
        value = parsing.parse_list(value, limits.MAX_SWEEP_POINTS)
    return _parse_value_or_formula(name, lambda evaluated: evaluated, value)


def _validate_no_conflicts(options: ParsedOptions, format_name: NameFormatter) -> None:
    """Raise BadInput if a name gets its value in two ways, or if two options exclude each other."""
    fixed_names = {*options.get("set", {}), *(options.keys() - NAMES_ALLOWED_IN_RULES)}
    sweep = options.get("sweep", {})
    for name in sweep:
        if name in fixed_names:
            raise BadInput(f"{name} is both given a value and swept; keep one")
    for name in options.get("schedule", {}):
        if name in fixed_names or name in sweep:
            label = format_name(name) if name in OPTIONS else name
            raise BadInput(f"give {label} or its schedule, not both")
    for alternatives in MUTUALLY_EXCLUSIVE_OPTIONS:
        first, second = (sorted(names & {*options, *sweep}) for names in alternatives)
        if first and second:
            raise BadInput(f"give {format_name(first[0])} or {format_name(second[0])}, not both")
