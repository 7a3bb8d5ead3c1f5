"""Special functions without libm calls, which would prevent vectorisation.

They also run as plain Python. Each has a relative error below 1e-12 down to values of 1e-130. In
the engines φ, Φ and their ratio use shorter polynomials, whose error of 5e-8 is below that of the
float32 inputs. scripts/fit_approximations.py generates the coefficients.
"""

import math

from .primitives import PolynomialCoefficients, polynomial, power_of_two, split_float

# fmt: off
_SCALED_EXP2 = PolynomialCoefficients((  # 2^x/√(2π) for |x| ≤ ½
    0.3989422804014327, 0.27652571686641, 0.09583651049912884, 0.022142935682248524,
    0.0038370783595623355, 0.0005319320125509863, 6.14511936030534e-05, 6.084930242088959e-06,
    5.272290639283675e-07, 4.072611887950356e-08, 2.806828975290497e-09,
)).with_low_precision(
    0.39894228063761467, 0.27652572685614824, 0.09583649419358084, 0.022142609072478506,
    0.0038372341171189392, 0.0005345770850345996, 6.118807877880997e-05,
)
# The quotient of these two polynomials is Mills' ratio Φ(−t)/φ(t) for t ≥ 0.
_MILLS_NUMERATOR = PolynomialCoefficients((
    1.2533141373155168, 1.863272108467938, 1.3608684594413558, 0.6242795998660301,
    0.19504387717182514, 0.04241848744305541, 0.00629343977214353, 0.0005881269809378994,
    2.7077006307034768e-05,
)).with_low_precision(
    1.2533141844144975, 1.1879690119711976, 0.5283530523696313, 0.1259209668054643,
    0.014096252487061546,
)
_MILLS_DENOMINATOR = PolynomialCoefficients((
    1.0, 2.2845606087261485, 2.408631570938613, 1.5435942139163132, 0.6655219140497434,
    0.20128316078257263, 0.04300661445853176, 0.006320516778163393, 0.0005881269809388174,
    2.70770063070343e-05,
)).with_low_precision(
    1.0, 1.7457490889332223, 1.314446888381617, 0.5424287980880335, 0.1259212506511846,
    0.014096251880869503,
)
# fmt: on
# Taylor coefficients. _SIN_PI is sin(πy)/y as a polynomial in y².
_SIN_PI = tuple((-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(10))
_EXP = tuple(1 / math.factorial(k) for k in range(13))
_EXPM1_OVER_X = _EXP[1:]
_ERF_OVER_X = tuple(  # for |x| ≤ ¼
    2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(8)
)
_LOG_OVER_Z = tuple(2 / (2 * k + 1) for k in range(10))  # ln((1 + z)/(1 − z))/z
# Plain tuples are not shortened in low-precision kernels, so `erf` keeps its full precision.
_FULL_SCALED_EXP2 = tuple(_SCALED_EXP2)
_FULL_MILLS_NUMERATOR = tuple(_MILLS_NUMERATOR)
_FULL_MILLS_DENOMINATOR = tuple(_MILLS_DENOMINATOR)
# ln 2 is split in two terms, so that the product of _LN2_HIGH and an exponent is exact.
_LN2_HIGH = 0.6931471803691238
_LN2_LOW = 1.9082149292705877e-10
_HALF_LOG2_E = 0.5 / math.log(2)
_ROUNDING_OFFSET = 1.5 * 2.0**52  # Adding and subtracting it rounds to the nearest integer.
_MIN_EXPONENT = -440.0  # Prevents squared densities from becoming subnormal, which is slow.
_MAX_ARGUMENT = 1e30  # Prevents the polynomials from overflowing.
_EXP_UNDERFLOW = -746.0  # At and below it, eˣ rounds to 0.
_EXP_OVERFLOW = 710.0  # At and above it, eˣ rounds to infinity.
_ERF_SATURATION = 6.0  # At and above it, erf rounds to 1.
_ERF_SERIES_LIMIT = 0.25  # Below it, 1 − erfc would lose precision by cancellation.
_TANH_SATURATION = 20.0  # At and above it, tanh rounds to 1.
_EXPM1_SERIES_LIMIT = -0.34  # Between it and 0, eʸ − 1 would lose precision by cancellation.


def _evaluate_density(t: float, coefficients: tuple[float, ...]) -> float:
    """Return φ(t) as a power of two, with `coefficients` approximating 2ˣ/√(2π) for |x| ≤ ½."""
    exponent = -_HALF_LOG2_E * t * t
    exponent = _MIN_EXPONENT if exponent < _MIN_EXPONENT else exponent
    integer_part = (exponent + _ROUNDING_OFFSET) - _ROUNDING_OFFSET
    return polynomial(exponent - integer_part, coefficients) * power_of_two(integer_part)


def normal_pdf(t: float) -> float:
    """Return the normal density φ(t). It levels off at 1e-133, for |t| > 24.7."""
    return _evaluate_density(t, _SCALED_EXP2)


def _evaluate_cdf_fraction(t: float) -> tuple[float, float]:
    """Return Φ(t) as (numerator, denominator), so that callers need only one division."""
    abs_argument = _MAX_ARGUMENT if abs(t) > _MAX_ARGUMENT else abs(t)
    tail = normal_pdf(t) * polynomial(abs_argument, _MILLS_NUMERATOR)
    denominator = polynomial(abs_argument, _MILLS_DENOMINATOR)
    return (tail if t < 0 else denominator - tail), denominator


def normal_cdf(t: float) -> float:
    """Return the normal distribution function Φ(t)."""
    numerator, denominator = _evaluate_cdf_fraction(t)
    return numerator / denominator


def normal_ratio(t: float, lam: float = 0.0) -> float:
    """Return φ(t) / (λ + (1 − 2λ)Φ(t)), where λ is `lam`.

    With λ = 0 it is accurate down to t = −1e30, where it equals −t.
    """
    numerator, denominator = _evaluate_cdf_fraction(t)
    return normal_pdf(t) * denominator / (lam * denominator + (1 - 2 * lam) * numerator)


def cos_pi(x: float) -> float:
    """Return cos(πx), to an absolute error of 1e-15."""
    half_turns = x - 2 * ((0.5 * x + _ROUNDING_OFFSET) - _ROUNDING_OFFSET)
    y = 0.5 - abs(half_turns)
    return y * polynomial(y * y, _SIN_PI)


def exp(x: float) -> float:
    """Return eˣ, accurate to the last digit or two over the full range of float64."""
    x = _EXP_UNDERFLOW if x < _EXP_UNDERFLOW else _EXP_OVERFLOW if x > _EXP_OVERFLOW else x * 1.0
    exponent = (x * (2 * _HALF_LOG2_E) + _ROUNDING_OFFSET) - _ROUNDING_OFFSET
    # 2^exponent itself may be out of range, so it is applied in two factors.
    half_exponent = (0.5 * exponent + _ROUNDING_OFFSET) - _ROUNDING_OFFSET
    mantissa = polynomial(x - exponent * _LN2_HIGH - exponent * _LN2_LOW, _EXP)
    return mantissa * power_of_two(half_exponent) * power_of_two(exponent - half_exponent)


def erf(x: float) -> float:
    """Return the error function, from its Taylor series near 0 and otherwise as 1 − 2Φ(−√2|x|)."""
    abs_argument = _ERF_SATURATION if abs(x) > _ERF_SATURATION else abs(x * 1.0)
    t = math.sqrt(2) * abs_argument
    tail = (
        _evaluate_density(t, _FULL_SCALED_EXP2)
        * polynomial(t, _FULL_MILLS_NUMERATOR)
        / polynomial(t, _FULL_MILLS_DENOMINATOR)
    )
    return math.copysign(
        abs_argument * polynomial(abs_argument * abs_argument, _ERF_OVER_X)
        if abs_argument < _ERF_SERIES_LIMIT
        else 1 - 2 * tail,
        x,
    )


def tanh(x: float) -> float:
    """Return tanh x, from |tanh x| = (1 − eʸ)/(1 + eʸ) with y = −2|x|."""
    y = -2.0 * (_TANH_SATURATION if abs(x) > _TANH_SATURATION else abs(x))
    expm1_y = y * polynomial(y, _EXPM1_OVER_X) if y > _EXPM1_SERIES_LIMIT else exp(y) - 1
    return math.copysign(expm1_y / (2 + expm1_y), x)


def log(x: float) -> float:
    """Return ln x, for a positive x that is not subnormal."""
    mantissa, exponent = split_float(x)
    z = (mantissa - 1) / (mantissa + 1)
    return z * polynomial(z * z, _LOG_OVER_Z) + exponent * (_LN2_HIGH + _LN2_LOW)


# In user-defined code, these replace the functions of `math` and NumPy that have the same names.
LIBRARY_REPLACEMENTS = {"exp": exp, "erf": erf, "tanh": tanh}
