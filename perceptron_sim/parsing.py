"""Parsers for the values of options.

A parser accepts a string from the command line, or a value from TOML or Python. It rejects a value
by raising ValueError with a message such as "must be a number", which `parse_value` prefixes with
the option's name.
"""

import math
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal, InvalidOperation
from itertools import islice, pairwise
from numbers import Integral, Rational, Real
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast, overload

from . import limits
from .errors import BadInput, format_suggestion

if TYPE_CHECKING:
    import numpy as np

T = TypeVar("T")
Parser = Callable[[object], T]
Schedule = tuple[tuple[float, float], ...]  # (α, value) pairs in increasing α, starting at α = 0
Matrix = tuple[tuple[float, ...], ...]
FunctionReference = str | Callable[..., float]  # a built-in name, FILE.py:FUNCTION or a function

_ROUNDING_TOLERANCE = 1e-13  # relative rounding error of values from np.arange or np.linspace
_RANGE_ZERO_TOLERANCE = 1e-14  # a value of start:stop:count below this fraction of the span is 0
_MAX_FORMATTED_LENGTH = 40  # characters of a value that an error message quotes
_MAX_DURATION_LENGTH = 100  # characters; bounds the backtracking of the regular expression
_MAX_DURATION_SECONDS = 1e9
_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}


@overload
def parse_value(parse: Parser[T], value: str | float | Iterable[object], label: str) -> T: ...
@overload
def parse_value(parse: Parser[T], value: object, label: str) -> T | None: ...
def parse_value(parse: Parser[T], value: object, label: str) -> T | None:
    """Return `parse(value)`, or None if `value` is None.

    Raises:
        BadInput: if `parse` rejects the value. The message starts with `label`, the option's name.
    """
    return None if value is None else parse_required_value(parse, value, label)


def parse_required_value(parse: Parser[T], value: object, label: str) -> T:
    """Return `parse(value)`, or raise BadInput with a message that starts with `label`."""
    try:
        return parse(value)
    except ValueError as error:
        raise BadInput(f"{label} {error}") from None


def format_value(value: object) -> str:
    """Return `value` for an error message: quoted if it is a string, and truncated if long."""
    text = repr(value) if isinstance(value, str) else str(value)
    return text if len(text) <= _MAX_FORMATTED_LENGTH else text[:_MAX_FORMATTED_LENGTH] + "…"


def _unwrap_scalar(value: object) -> object:
    """Return the element of a 0-dimensional NumPy or xarray array, and any other value as it is."""
    if getattr(value, "ndim", None) != 0:
        return value
    return cast("np.typing.NDArray[np.generic]", getattr(value, "values", value))[()]


def _parse_decimal(value: object) -> Decimal:
    """Parse a finite number as a Decimal, which preserves every digit of a long integer."""
    value = _unwrap_scalar(value)
    if isinstance(value, bool) or not isinstance(value, str | Real):
        raise ValueError(f"must be a number, not {format_value(value)}")
    is_fraction = isinstance(value, Rational) and not isinstance(value, Integral)
    text = str(float(value) if is_fraction else value)
    try:
        number = Decimal(text.replace("−", "-"))
    except InvalidOperation:
        has_commas = re.fullmatch(r"\s*[-+]?\d*,[\d,]+\s*", text)
        hint = "; write one number without commas, as in 0.1 or 1000" if has_commas else ""
        raise ValueError(f"must be a number, not {format_value(value)}{hint}") from None
    if not number.is_finite():
        raise ValueError(f"must be a finite number, not {format_value(value)}")
    return number


def remove_rounding_error(number: float, scale: float = 0.0) -> float:
    """Round `number` to 10 significant digits if that changes it only by floating-point error.

    For example, 0.30000000000000004 becomes 0.3. `scale` is the span of the range that `number`
    was computed from; a number that is negligible against it becomes 0.
    """
    rounded = float(f"{number:.10g}") if abs(number) > _ROUNDING_TOLERANCE * 0.1 * scale else 0.0
    tolerance = _ROUNDING_TOLERANCE * max(abs(number), 0.1 * scale)
    return rounded if abs(rounded - number) <= tolerance else number


def make_float_parser(
    minimum: float = -1e300,
    maximum: float = 1e300,
    *,
    exclude_min: bool = False,
    exclude_max: bool = False,
) -> Parser[float]:
    """Return a parser of finite numbers from `minimum` to `maximum`, inclusive by default."""

    def parse(value: object) -> float:
        number = float(_parse_decimal(value)) + 0.0  # adding 0 turns -0.0 into 0.0
        if not minimum <= number <= maximum and not isinstance(value, str):
            # A computed value may exceed a bound by rounding error alone.
            number = remove_rounding_error(number)
        satisfies_min = minimum < number if exclude_min else minimum <= number
        satisfies_max = number < maximum if exclude_max else number <= maximum
        if not (satisfies_min and satisfies_max):
            lower_bound = f"{'above' if exclude_min else 'at least'} {minimum:g}"
            upper_bound = f"{'below' if exclude_max else 'at most'} {maximum:g}"
            raise ValueError(f"must be {lower_bound} and {upper_bound}, not {format_value(value)}")
        return number

    return parse


def make_integer_parser(minimum: int, maximum: int) -> Parser[int]:
    """Return a parser of integers from `minimum` to `maximum`, which also accepts 1e6."""

    def parse(value: object) -> int:
        number = _parse_decimal(value)
        nearest_integer = number.to_integral_value()
        # A computed value, such as one from np.geomspace, may be off by rounding error.
        if not isinstance(value, str) and abs(number - nearest_integer) < abs(number) / 10**13:
            number = nearest_integer
        # In some locales, 1.000 means one thousand.
        if isinstance(value, str) and re.fullmatch(r"\s*\d{1,3}\.000\s*", value):
            raise ValueError(f"is ambiguous as {value}; write it without a point")
        if not minimum <= number <= maximum or number != nearest_integer:
            maximum_text = f"{maximum:,}" if maximum < 10**12 else f"{maximum:.3g}"
            raise ValueError(
                f"must be an integer from {minimum} to {maximum_text}, not {format_value(value)}"
            )
        return int(number)

    return parse


def normalize_name(text: str) -> str:
    """Return a name in its canonical spelling: in lower case, and with - instead of _."""
    return text.strip().lower().replace("_", "-")


def make_choice_parser(*choices: str) -> Parser[str]:
    """Return a parser that accepts any spelling of one of `choices`, and normalises it."""

    def parse(value: object) -> str:
        if not isinstance(value, str) or normalize_name(value) not in choices:
            raise ValueError(
                f"cannot be {format_value(value)}; {format_suggestion(str(value), choices)}"
            )
        return normalize_name(value)

    return parse


def parse_boolean(value: object) -> bool:
    if str(value).strip().lower() not in ("true", "false"):
        raise ValueError(f"must be true or false, not {format_value(value)}")
    return str(value).strip().lower() == "true"


def parse_path(value: object) -> Path:
    """Parse the path of a file, and expand a leading ~."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise ValueError(f"must be a file name, not {format_value(value)}")
    if str(value).endswith(os.sep):
        raise ValueError(f"must be a file name, not the directory {format_value(value)}")
    return Path(os.path.expanduser(value))


def is_user_function_name(name: object) -> bool:
    """Return whether the name of a rule, teacher or activation has the form FILE.py:FUNCTION."""
    return ":" in str(name)


def parse_function(value: object) -> FunctionReference:
    """Parse a built-in name, FILE.py:FUNCTION or a Python function, without loading any code."""
    value = _unwrap_scalar(value)
    if callable(value):
        return value
    if not isinstance(value, str) or "\0" in value:
        raise ValueError(f"must be a name or FILE.py:FUNCTION, not {format_value(value)}")
    return str(value).strip() if ":" in value or "." in value else normalize_name(value)


def parse_duration(value: object) -> float:
    """Return the seconds in `0.5s`, `20m`, `1h30m`, `2d`, `H:MM:SS` or `D-H:MM:SS`."""
    text = str(value).strip().lower()
    term_pattern = r"(\d+\.?\d*|\.\d+)\s*(s|sec|m|min|h|d)\s*"
    terms: Iterable[tuple[str, str]] = ()  # (count, unit) pairs
    if clock_match := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        terms = zip(clock_match.groups("0"), "dhms", strict=True)
    elif len(text) < _MAX_DURATION_LENGTH and re.fullmatch(f"(?:{term_pattern})+", text):
        terms = re.findall(term_pattern, text)
    seconds = sum(float(count) * _SECONDS_PER_UNIT[unit[0]] for count, unit in terms)
    if not 0 < seconds < _MAX_DURATION_SECONDS:
        raise ValueError(
            "must be a positive time with a unit (0.5s, 20m, 2h) or H:MM:SS, "
            f"not {format_value(value)}"
        )
    return seconds


def parse_shard(value: object) -> tuple[int, int]:
    """Parse I/K into the shard's index and the number of shards."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(value))
    if not match or not int(match[1]) < int(match[2]) <= limits.MAX_SHARDS:
        raise ValueError(
            f"must be I/K with 0 ≤ I < K ≤ {limits.MAX_SHARDS:,} (shards count from 0), "
            f"not {format_value(value)}"
        )
    return int(match[1]), int(match[2])


def parse_list(value: object, max_length: int) -> list[object]:
    """Return the 1 to `max_length` unparsed items of an iterable or of a comma-separated string.

    Any other value, including a mapping, becomes a list of one item.
    """
    value = _unwrap_scalar(value)
    items: list[object]
    if isinstance(value, str):
        items = [*value.strip().removesuffix(",").split(",")] if value.strip() else []
    elif isinstance(value, Iterable) and not isinstance(value, Mapping):
        items = [_unwrap_scalar(item) for item in islice(value, max_length + 1)]
    else:
        items = [value]
    if not 0 < len(items) <= max_length:
        raise ValueError(f"must have from 1 to {max_length:,} values")
    return items


def parse_inline_toml(value: object, example: str) -> object:
    """Parse a string that starts with [ or { as TOML, and return any other value unchanged.

    `example` is a valid value, which the error message shows.
    """
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return tomllib.loads(f"value = {value.replace('−', '-')}")["value"]
    except (ValueError, RecursionError):
        raise ValueError(f"must be written like {example}, not {format_value(value)}") from None


def is_sequence(value: object) -> bool:
    """Return whether `value` is a list, a tuple, a range or an array of at least one dimension."""
    return bool(getattr(value, "ndim", isinstance(value, list | tuple | range)))


def to_tuple(value: T | tuple[T, ...]) -> tuple[T, ...]:
    """Return a tuple unchanged, and wrap a scalar in a tuple of one element."""
    return value if isinstance(value, tuple) else (value,)


def make_numbers_parser(
    parse_element: Parser[float], max_length: int
) -> Parser[float | tuple[float, ...]]:
    """Return a parser that yields a float for a single number, and a tuple for a list."""

    def parse(value: object) -> float | tuple[float, ...]:
        value = parse_inline_toml(value, "[1, 0.5]")
        numbers = tuple(map(parse_element, parse_list(value, max_length)))
        return numbers if len(numbers) > 1 or is_sequence(value) else numbers[0]

    return parse


def parse_matrix(value: object, parse_element: Parser[float], max_size: int) -> Matrix:
    """Parse a list of rows, with at most `max_size` rows and columns. A scalar is a 1×1 matrix."""
    rows = parse_list(value, max_size)
    if len(rows) > 1 and not all(map(is_sequence, rows)):
        raise ValueError(
            f"must be a list of rows, as in [[1, 0], [0, 1]], not {format_value(value)}"
        )
    matrix = tuple(tuple(map(parse_element, parse_list(row, max_size))) for row in rows)
    if len({len(row) for row in matrix}) > 1:
        raise ValueError("has rows of different lengths")
    return matrix


def require_distinct(values: list[T]) -> list[T]:
    """Return `values`, or raise ValueError if it contains a duplicate."""
    seen = set()
    for value in values:
        if value in seen:
            raise ValueError(f"has the value {value} twice")
        seen.add(value)
    return values


def _parse_rounded_list(value: object, max_length: int) -> list[object]:
    """Return a list's items with rounding error removed from floats, so that 0.1 * 3 equals 0.3.

    The items are returned unchanged if rounding would make two of them equal.
    """
    items = parse_list(value, max_length)
    floats = [item for item in items if isinstance(item, float) and math.isfinite(item)]
    # A range that crosses 0 may hold a tiny value where 0 was meant.
    scale = max(floats) - min(floats) if floats and min(floats) < 0 < max(floats) else 0.0
    rounded_items = [
        remove_rounding_error(float(item), scale) if isinstance(item, float) else item
        for item in items
    ]
    return rounded_items if len({*map(repr, rounded_items)}) == len(items) else items


def parse_alphas(value: object) -> list[float]:
    """Parse a list of distinct α values, and sort it."""
    parse_alpha = make_float_parser(0, limits.MAX_ALPHA)
    items = _parse_rounded_list(value, limits.MAX_RECORDED_POINTS)
    return sorted(require_distinct([parse_alpha(item) for item in items]))


def parse_schedule(value: object, parse_element: Parser[float]) -> Schedule:
    """Parse `α:value,α:value,…` or a list of such pairs. `parse_element` parses each value."""
    example = "as in 0:0.2,20:0.05"
    parse_alpha = make_float_parser(0, limits.MAX_ALPHA)
    stages = []
    for item in parse_list(value, limits.MAX_SCHEDULE_STAGES):
        pair = item.split(":") if isinstance(item, str) else parse_list(item, 3)
        if len(pair) != 2:
            raise ValueError(f"must be pairs of α and a value, {example}, not {format_value(item)}")
        stages.append((parse_alpha(pair[0]), parse_element(pair[1])))
    alphas = [alpha for alpha, _ in stages]
    if alphas[0] != 0 or any(earlier >= later for earlier, later in pairwise(alphas)):
        raise ValueError(f"must start at α = 0 and continue in increasing α, {example}")
    return tuple(stages)


def parse_assignments(value: object) -> list[tuple[str, object]]:
    """Return the (name, unparsed value) pairs of a mapping, or of NAME=VALUE strings."""
    if isinstance(value, Mapping):
        return [(str(name).strip(), entry) for name, entry in value.items()]
    assignments: list[tuple[str, object]] = []
    for text in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(text, str) or "=" not in text:
            raise ValueError(f"must be NAME=VALUE, or a table, not {format_value(text)}")
        name, _, entry = text.partition("=")
        assignments.append((name.strip(), entry))
    return assignments


def parse_sweep_values(
    value: object, parse_element: Parser[T], *, round_to_integer: bool = False
) -> list[T]:
    """Parse the distinct values of a sweep axis: a list, `a,b,c` or `start:stop:count[:log]`.

    `round_to_integer` rounds the interior values of a range, for an integer option.
    """
    # The colon of FILE.py:FUNCTION does not denote a range.
    if isinstance(value, str) and ":" in value and parse_element is not parse_function:
        return require_distinct(_parse_range(value, parse_element, round_to_integer))
    items = _parse_rounded_list(value, limits.MAX_SWEEP_POINTS)
    return require_distinct([parse_element(item) for item in items])


def _parse_range(text: str, parse_element: Parser[T], round_to_integer: bool) -> list[T]:
    """Expand `start:stop:count[:log]` to `count` evenly spaced values, including both ends."""
    fields = [normalize_name(field) for field in text.split(":")]
    if len(fields) < 3 or fields[3:] not in ([], ["log"]):
        raise ValueError(f"must be a,b,c or start:stop:count[:log], not {format_value(text)}")
    is_logarithmic = bool(fields[3:])
    start, stop = parse_element(fields[0]), parse_element(fields[1])
    if not (isinstance(start, int | float) and isinstance(stop, int | float)):
        raise ValueError(f"must be a,b,c or a range between two numbers, not {format_value(text)}")
    try:
        count = make_integer_parser(1, limits.MAX_SWEEP_POINTS)(fields[2])
    except ValueError as error:
        raise ValueError(f"is start:stop:count, and the count {error}") from None
    if count == 1 and start != stop:
        raise ValueError("needs a count of at least 2 to go from start to stop")
    if is_logarithmic and min(start, stop) <= 0:
        raise ValueError("must start and stop above 0 on a log scale")
    # Rounding to twelve digits makes 0:0.3:4 contain exactly the float 0.1.
    interior = [
        round(number) if round_to_integer else float(f"{number:.12g}")
        for number in _interpolate_interior(start, stop, count, is_logarithmic)
    ]
    return [parse_element(number) for number in (start, *interior, stop)[:count]]


def _interpolate_interior(
    start: float, stop: float, count: int, is_logarithmic: bool
) -> list[float]:
    """Return `count` evenly spaced values from `start` to `stop`, without those two."""
    indices = range(1, count - 1)
    if is_logarithmic:
        log_ratio = math.log(stop) - math.log(start)
        return [start * math.exp(k / (count - 1) * log_ratio) for k in indices]
    numbers = [(start * (count - 1 - k) + stop * k) / (count - 1) for k in indices]
    zero_tolerance = _RANGE_ZERO_TOLERANCE * abs(stop - start)
    return [number if abs(number) > zero_tolerance else 0.0 for number in numbers]
