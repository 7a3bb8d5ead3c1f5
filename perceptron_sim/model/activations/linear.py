"""The identity activation g(y) = y."""

from ..activation import GatedPower, build_activation


def linear(y: float) -> float:
    return y


def slope(y: float) -> float:
    """Return the derivative of `linear`."""
    return 1.0


ACTIVATION = build_activation(
    linear,
    slope=slope,
    stable_rate=0.5,
    closed_form=GatedPower(power=1),
    polynomial_coefficients=(0, 1),
)
