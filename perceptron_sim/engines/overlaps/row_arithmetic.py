"""Elementwise arithmetic on rows of a record. Each function is a body for `for_each_lane`."""

from ...arrays import Array
from ...jit.primitives import multiply_add


def set_zero(i: int, row: Array) -> None:
    row[i] = 0.0


def set_multiple(i: int, row: Array, source: Array, factor: float) -> None:
    row[i] = factor * source[i]


def set_product(i: int, row: Array, x: Array, y: Array) -> None:
    row[i] = x[i] * y[i]


def add_product(i: int, row: Array, x: Array, y: Array) -> None:
    row[i] = multiply_add(x[i], y[i], row[i])


def multiply_row(i: int, row: Array, factor: Array) -> None:
    row[i] *= factor[i]
