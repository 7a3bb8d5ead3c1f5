"""Replacements that make compiled user-defined code return the same number as Python, or raise.

In numba, integers wrap around, 2 ** -1 is 0, and `math` returns NaN where Python's raises. The
expression `x * 1.0` converts to float throughout this module.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from ..special import LIBRARY_REPLACEMENTS
from .numba_adapter import CHECKED_OPTIONS, CONSTANT_POWER, OPERATOR_REPLACEMENTS

_INT64_LIMIT = 2.0**63
Function = Callable[..., Any]  # numba compiles these for each combination of argument types.


def _dispatch_by_type(integer_implementation: Function, float_implementation: Function) -> Function:
    """Return a binary function for compiled code that dispatches on its operand types.

    It calls `integer_implementation` if both operands are integers or booleans.
    """

    def stub(a: float, b: float) -> float:
        raise NotImplementedError("this stub is only callable from compiled code")

    def select_implementation(a: float, b: float) -> Function:
        are_integers = all(
            isinstance(operand_type, types.Integer | types.Boolean) for operand_type in (a, b)
        )
        return integer_implementation if are_integers else float_implementation

    overload(stub, jit_options=CHECKED_OPTIONS, strict=False)(select_implementation)
    return stub


def _add_overflow_check(operation: Function) -> Function:
    """Return the binary `operation`, raising OverflowError if an integer result exceeds int64."""

    def call_checked(a: float, b: float) -> float:
        if not abs(operation(a * 1.0, b * 1.0)) < _INT64_LIMIT:
            raise OverflowError
        return operation(a, b)

    return _dispatch_by_type(call_checked, lambda a, b: operation(a, b))


def _shift_left(a: int, b: int) -> int:
    """Return a << b. Raise OverflowError if `b` is negative or the result exceeds int64."""
    if b < 0 or not abs(a * 2.0**b) < _INT64_LIMIT:
        raise OverflowError
    return a << b


def _shift_right(a: int, b: int) -> int:
    """Return a >> b, also for `b` above 63, where the machine instruction is undefined."""
    if b < 0:
        raise ValueError
    return a >> min(b, 63)


def _checked_power(a: float, b: float) -> float:
    """Return a ** b as a float. Raise OverflowError if it is NaN or overflows."""
    value = (a * 1.0) ** (b * 1.0)
    if value != value or (math.isinf(value) and math.isfinite(a * 1.0) and math.isfinite(b * 1.0)):
        raise OverflowError
    return value


def _checked_constant_power(a: float, b: int) -> float:
    """Return a ** b for an integer b ≥ 0 by repeated multiplication, which keeps a's type."""
    value = a * 1 if b else a * 0 + 1
    for _ in range(b - 1):
        value = _checked_multiply(value, a)
    if math.isinf(value * 1.0) and math.isfinite(a * 1.0):
        raise OverflowError
    return value


_checked_multiply = _add_overflow_check(operator.mul)
OPERATOR_REPLACEMENTS.update(
    {
        operator.add: _add_overflow_check(operator.add),
        operator.sub: _add_overflow_check(operator.sub),
        operator.mul: _checked_multiply,
        operator.lshift: _dispatch_by_type(_shift_left, _shift_left),
        operator.rshift: _dispatch_by_type(_shift_right, _shift_right),
        operator.pow: _dispatch_by_type(_checked_power, _checked_power),
        CONSTANT_POWER: _dispatch_by_type(_checked_constant_power, _checked_constant_power),
    }
)


def _add_domain_check(function: Function) -> Function:
    """Return the unary `function`, raising ValueError if its result is NaN or overflows."""

    def call_checked(x: float) -> float:
        value = function(x * 1.0)
        if value != value or (math.isinf(value) and math.isfinite(x * 1.0)):
            raise ValueError
        return value

    return call_checked


def _checked_log(x: float, base: float = math.e) -> float:
    """Return `math.log(x, base)`, raising ValueError outside its domain as Python does."""
    if not (x > 0 and base > 0 and base != 1):
        raise ValueError
    return math.log(x) / math.log(base)


def _add_int64_range_check(function: Function) -> Function:
    """Return the rounding `function`, raising OverflowError for an argument outside int64."""

    def call_checked(x: float) -> int:
        if not abs(x * 1.0) < _INT64_LIMIT:
            raise OverflowError
        return function(x * 1.0)

    return call_checked


def _to_float(x: float) -> float:
    return x * 1.0


def _where(condition: bool, if_true: float, if_false: float) -> float:
    return if_true if condition else if_false


def _clip(x: float, low: float | None, high: float | None) -> float:
    floored = x if low is None else max(x, low)
    return floored if high is None else min(floored, high)


def _heaviside(x: float, at_zero: float) -> float:
    return 1.0 if x > 0 else at_zero if x == 0 else 0.0 * x


# The functions of `math` that raise an error for some arguments.
_PARTIAL_FUNCTION_NAMES = (
    "sqrt expm1 log2 log10 log1p sin cos tan asin acos acosh atanh sinh cosh gamma lgamma"
)
# The function that replaces each library function in user-defined code.
FUNCTION_REPLACEMENTS: dict[object, Function] = {
    **{
        getattr(math, name): _add_domain_check(getattr(math, name))
        for name in _PARTIAL_FUNCTION_NAMES.split()
    },
    **{
        function: _add_int64_range_check(function)
        for function in (int, math.floor, math.ceil, math.trunc)
    },
    math.log: _checked_log,
    math.pow: _checked_power,
    pow: _checked_power,
    float: _to_float,
    # A call of libm would prevent vectorisation.
    math.exp: _add_domain_check(LIBRARY_REPLACEMENTS["exp"]),
    math.erf: LIBRARY_REPLACEMENTS["erf"],
    math.tanh: LIBRARY_REPLACEMENTS["tanh"],
    np.exp: LIBRARY_REPLACEMENTS["exp"],
    np.tanh: LIBRARY_REPLACEMENTS["tanh"],
    # numba's implementations of these allocate arrays.
    np.where: _where,
    np.clip: _clip,
    np.heaviside: _heaviside,
}
