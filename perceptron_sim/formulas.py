"""Formulas in the input dimension n, such as 0.02/sqrt(n), as values of numeric model options."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from . import limits, parsing

_ITEM_PATTERN = re.compile(r"[^,:]+")  # one item of a list (a,b) or of a schedule (α:x,α:y)
# The variable n, an operator, or a sign that follows a digit and is therefore binary.
_FORMULA_PATTERN = re.compile(r"(?i)\bn\b|[*/^(]|[\d.]\s*[-+−]")
_ALLOWED_FUNCTIONS = {"sqrt": math.sqrt, "log": math.log, "exp": math.exp}
_ALLOWED_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_ALLOWED_AST_NODES = ast.Expr, ast.Constant, ast.Name, ast.UnaryOp, ast.BinOp, ast.Call


class Formula(NamedTuple):
    """An option's value that contains a formula in n, and so stays unparsed until N is known."""

    raw_value: object


def is_formula(value: object) -> bool:
    """Return whether `value` is a string with an operator or n, unlike a number or a name."""
    return isinstance(value, str) and bool(_FORMULA_PATTERN.search(value))


def depends_on_n(value: object) -> bool:
    """Return whether a formula anywhere in an option's raw `value` uses the variable n.

    Raises:
        ValueError: if `value` is malformed inline TOML.
    """
    occurrences: list[str] = []

    def record_occurrences(formula: str) -> float:
        occurrences.extend(re.findall(r"(?i)\bn\b", formula))
        return 0.0

    _replace_formulas(value, record_occurrences)
    return bool(occurrences)


def evaluate_formulas(
    value: object, n: int | None = None, round_to_integer: bool = False
) -> object:
    """Return an option's raw `value` with each formula replaced by its value at dimension `n`."""

    def evaluate(formula: str) -> float:
        number = evaluate_formula(formula, n)
        return round(number) if round_to_integer else number

    return _replace_formulas(value, evaluate)


def _replace_formulas(value: object, evaluate: Callable[[str], float]) -> object:
    """Replace each formula in `value` by the text of `evaluate(formula)`, recursively.

    `value` may be a mapping, a list, inline TOML, or a string of items separated by , or :.
    Any other value is returned unchanged.
    """
    if isinstance(value, Mapping):
        return {key: _replace_formulas(item, evaluate) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_formulas(item, evaluate) for item in value]
    if not (isinstance(value, str) and is_formula(value)):
        return value
    if value.lstrip().startswith(("[", "{")):
        return _replace_formulas(parsing.parse_inline_toml(value, '[1, "1/n"]'), evaluate)
    return _ITEM_PATTERN.sub(
        lambda match: repr(evaluate(match[0])) if is_formula(match[0]) else match[0], value
    )


def evaluate_formula(formula: str, n: int | None) -> float:
    """Return the value of one formula at dimension `n`, which is None if it must not use n.

    Raises:
        ValueError: if the formula is too long, is malformed or has no finite value. The caller
            prefixes the message with the option's name.
    """
    from simpleeval import InvalidExpression, SimpleEval

    message_prefix = f"has the formula {parsing.format_value(formula.strip())}, which"
    if len(formula) > limits.MAX_FORMULA_LENGTH:
        raise ValueError(
            f"{message_prefix} is longer than the limit of {limits.MAX_FORMULA_LENGTH} characters"
        )
    evaluator = SimpleEval(_ALLOWED_OPERATORS, _ALLOWED_FUNCTIONS, {"n": float(n)} if n else {})
    evaluator.nodes = {node_type: evaluator.nodes[node_type] for node_type in _ALLOWED_AST_NODES}
    expression = formula.strip().lower().replace("^", "**").replace("−", "-")
    try:
        if not re.fullmatch(r"[\w .+*/()-]+", expression):
            raise SyntaxError
        value = float(evaluator.eval(expression))
    except (SyntaxError, InvalidExpression, TypeError):
        raise ValueError(
            f"{message_prefix} is malformed; "
            "write it with numbers, n, + - * / **, sqrt, log and exp, as in 2*n"
        ) from None
    except (ArithmeticError, ValueError):
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{message_prefix} has no finite value")
    return value
