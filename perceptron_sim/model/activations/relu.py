"""The rectified linear activation g(y) = max(y, 0)."""

from ..activation import GatedPower, build_activation


def relu(y: float) -> float:
    return 0.0 if y <= 0 else y


def slope(y: float) -> float:
    """Return the derivative of `relu`, which is taken as 0 at y = 0."""
    return 1.0 if y > 0 else 0.0


ACTIVATION = build_activation(
    relu,
    slope=slope,
    stable_rate=1.0,
    closed_form=GatedPower(power=1, softness=0),
    learns_from_zero=False,
)
