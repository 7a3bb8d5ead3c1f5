"""The three types of student. Each module defines the type's label, output and prediction error."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ..part import Part, load_part
from . import argmax, real, sign

if TYPE_CHECKING:
    from ...arrays import Array


class StudentType(NamedTuple):
    """The type of a student's output: a sign, a real number or a class.

    Attributes:
        name: `sign`, `real` or `argmax`.
        part: The definitions of `label`, `output`, `delta` and the inputs of this type's rules.
        compute_prediction_error: Returns the error ε_p against noisy labels, from the error before
            label flips or additive noise and from the model's constants by name.
        q_range: The interval of Q outside which a student counts as collapsed or diverged.
    """

    name: str
    part: Part
    compute_prediction_error: Callable[["Array", Mapping[str, "Array | float"]], "Array"]
    q_range: tuple[float, float]


SIGN = StudentType("sign", load_part(sign), sign.compute_prediction_error, (1e-200, 1e200))
REAL = StudentType("real", load_part(real), real.compute_prediction_error, (0.0, 1e32))
ARGMAX = StudentType("argmax", load_part(argmax), argmax.compute_prediction_error, (0.0, 1e200))
