"""A student with one unit, whose output is the sign of its field y, and whose labels are S = ±1.

Its rule returns the weight f of an example, and the error signal is δ = f·S.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar

from ..part import Part
from ..rule import MIN_GAP

if TYPE_CHECKING:
    from ...arrays import Array

_Probability = TypeVar("_Probability", float, "Array")

# With binary inputs, a teacher's field of smaller magnitude is 0 up to rounding errors.
TEACHER_TIE_TOLERANCE = 1e-13

part = Part()


def apply_flip_noise(probability: _Probability, lam: _Probability | float) -> _Probability:
    """Return a label's `probability` after each label is inverted with probability `lam`.

    This is the distribution of `label` that the theory and the error estimators use.
    """
    return lam + (1 - 2 * lam) * probability


def compute_prediction_error(error: "Array", constants: Mapping[str, "Array | float"]) -> "Array":
    """Return the error rate against noisy labels, from the rate `error` before label flips."""
    return apply_flip_noise(error, constants["lam"])


@part.define_quantity
def label(noisy_target: float, label_tie_bit: bool, flip_uniform: float, lam: float) -> float:
    """Return the sign of `noisy_target`, inverted if the uniform `flip_uniform` is below `lam`.

    The random `label_tie_bit` determines the sign of 0.
    """
    is_positive = (noisy_target > 0) | ((noisy_target == 0) & (label_tie_bit != 0))
    return 1.0 if is_positive != (flip_uniform < lam) else -1.0


@part.define_quantity
def output(field: float, output_tie_bit: bool) -> float:
    """Return the sign of `field`. The random `output_tie_bit` determines the sign of 0."""
    return 1.0 if (field > 0) | ((field == 0) & (output_tie_bit != 0)) else -1.0


@part.define_quantity
def h(label: float, field: float) -> float:
    """Return the aligned field, which is positive if the student predicts `label`."""
    return label * field


@part.define_quantity
def inverse_norm(q: float) -> float:
    """Return 1/√Q, or 0 while J = 0."""
    return 1 / math.sqrt(q) if q > 0 else 0.0


@part.define_quantity
def x(h: float, inverse_norm: float) -> float:
    """Return the stability h/√Q of the example."""
    return h * inverse_norm


@part.define_quantity
def r(overlap: float, inverse_norm: float) -> float:
    """Return the cosine of the angle between student and teacher, from `overlap` = J·B/N."""
    return overlap * inverse_norm


@part.define_quantity
def one_minus_r2(orthogonal_norm2: float, inverse_norm: float) -> float:
    """Return 1 − r², floored at `MIN_GAP`, without the cancellation of that difference.

    `orthogonal_norm2` is the part of Q that is orthogonal to the teacher.
    """
    fraction = orthogonal_norm2 * inverse_norm * inverse_norm if inverse_norm > 0 else 1.0
    return MIN_GAP if fraction < MIN_GAP else fraction


@part.define_quantity
def delta(f: float, label: float) -> float:
    """Return the error signal δ, from the weight `f` that the rule gives the example."""
    return f * label
