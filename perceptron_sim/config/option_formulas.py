"""Find the options that contain formulas in n, and evaluate them at a particular N."""

from .. import formulas, parsing
from ..errors import BadInput
from ..formulas import Formula
from .options import (
    OPTIONS,
    ParsedOptions,
    TableName,
    format_flag,
    is_integer_option,
    replace_options,
)

# The tables that may contain formulas, each with the parser of an evaluated entry. A schedule is
# parsed later, in parameter_tables.py.
_TABLE_ENTRY_PARSERS: dict[TableName, parsing.Parser[object]] = {
    "set": parsing.make_float_parser(),
    "schedule": lambda stages: stages,
}


def find_formula_options(options: ParsedOptions) -> list[str]:
    """Return a label, such as "--rate" or "--set kappa", for each option that depends on n."""
    labels = [format_flag(name) for name, value in options.items() if isinstance(value, Formula)]
    for table in _TABLE_ENTRY_PARSERS:
        entries = options.get(table, {}).items()
        labels += [f"--{table} {name}" for name, value in entries if isinstance(value, Formula)]
    for condition in options.get("passage", ()):
        if formulas.depends_on_n(condition.threshold):
            labels.append(f"--passage {condition}")
    return labels


def evaluate_options_at_n(options: ParsedOptions, n: int) -> ParsedOptions:
    """Return a copy of `options` in which each Formula is evaluated at `n` and parsed.

    The thresholds of `passage` conditions remain formulas, and are only validated.
    """
    evaluated = {
        name: _evaluate_option(
            value, n, format_flag(name), OPTIONS[name].parse, is_integer_option(name)
        )
        for name, value in options.items()
        if isinstance(value, Formula)
    }
    for table, parse in _TABLE_ENTRY_PARSERS.items():
        entries = dict(options.get(table, {}))
        for name, value in entries.items():
            if isinstance(value, Formula):
                entries[name] = _evaluate_option(value, n, f"--{table} {name}", parse)
        evaluated[table] = entries
    for condition in options.get("passage", ()):
        try:
            condition.evaluate_threshold(n)
        except ValueError as error:
            raise BadInput(f"at n = {n}, --passage {condition} {error}") from None
    return replace_options(options, evaluated)


def _evaluate_option(
    formula: Formula,
    n: int,
    label: str,
    parse: parsing.Parser[object],
    round_to_integer: bool = False,
) -> object:
    """Evaluate `formula` at `n` and parse the outcome. Errors name `n` and the option's `label`."""

    def evaluate_and_parse(raw_value: object) -> object:
        return parse(formulas.evaluate_formulas(raw_value, n, round_to_integer))

    return parsing.parse_value(evaluate_and_parse, formula.raw_value, f"at n = {n}, {label}")


def get_raw_value(value: object) -> object:
    """Return the original text or list of a Formula, and any other value unchanged."""
    return value.raw_value if isinstance(value, Formula) else value
