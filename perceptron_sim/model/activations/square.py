"""The activation g(y) = y² of phase retrieval.

Learning diverges at the rates of other activations, and leaves r = 0 only through fluctuations.
"""

from ..activation import GatedPower, build_activation


def square(y: float) -> float:
    return y * y


def slope(y: float) -> float:
    """Return the derivative of `square`."""
    return 2 * y


ACTIVATION = build_activation(
    square,
    slope=slope,
    stable_rate=0.04,
    closed_form=GatedPower(power=2),
    learns_from_zero=False,
    polynomial_coefficients=(0, 0, 1),
    defaults={"r0": 0.3},
)
