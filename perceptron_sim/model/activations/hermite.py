"""The activations `he2` to `he8`: the Hermite polynomials He_k(y)/√k!, which have unit variance.

The correlation of a student with such a teacher is proportional to r^k, so k is the teacher's
information exponent (Ben Arous, Gheissari and Jagannath, JMLR 22, 106, 2021).
"""

import math

from ...jit.primitives import polynomial
from ..activation import Activation, build_activation

# The default r0 and learning rate for each degree k. At that rate, rule `gradient` is stable even
# for the largest field that is sampled, 6.7. From that r0, it halves the error by α = 10^(k − 1).
_R0_AND_RATE_BY_DEGREE = {
    2: (0.5, 0.05),
    3: (0.7, 3e-3),
    4: (0.8, 3e-4),
    5: (0.85, 3e-5),
    6: (0.9, 4e-6),
    7: (0.9, 7e-7),
    8: (0.9, 1.5e-7),
}
# The minimum N for those rates, since one example changes Q by an amount proportional to rate²/N.
_MIN_N_FOR_RATE = 1000


def _compute_coefficients(degree: int) -> tuple[float, ...]:
    """Return the coefficients of y⁰, y¹, … in He_k(y)/√k! for k = `degree`."""
    coefficients = [0.0] * (degree + 1)
    for m in range(degree // 2 + 1):
        divisor = math.factorial(m) * math.factorial(degree - 2 * m) * (-2) ** m
        coefficients[degree - 2 * m] = math.sqrt(math.factorial(degree)) / divisor
    return tuple(coefficients)


def _build_hermite_activation(degree: int) -> Activation:
    """Return the activation He_k(y)/√k! for k = `degree`, with its slope and defaults."""
    coefficients = _compute_coefficients(degree)
    slope_coefficients = tuple(power * value for power, value in enumerate(coefficients))[1:]
    r0, rate = _R0_AND_RATE_BY_DEGREE[degree]

    def g(y: float) -> float:
        return polynomial(y * 1.0, coefficients)

    def slope(y: float) -> float:
        return polynomial(y * 1.0, slope_coefficients)

    # Compiled built-in functions are cached by name, so each degree needs distinct names.
    g.__name__ = f"he{degree}"
    slope.__name__ = f"slope_of_he{degree}"
    return build_activation(
        g,
        slope=slope,
        stable_rate=rate,
        min_n_for_rate=_MIN_N_FOR_RATE,
        learns_from_zero=False,
        polynomial_coefficients=coefficients,
        defaults={"r0": r0},
    )


ACTIVATIONS = [_build_hermite_activation(degree) for degree in _R0_AND_RATE_BY_DEGREE]
