"""The activation g(y) = tanh(y), with approximations by sums of error functions."""

from ...jit import special
from ..activation import ErfSum, build_activation

# The maximum errors of these fits are 3e-8, 1e-5 and 1e-3. scripts/fit_approximations.py computes
# them.
# fmt: off
_HIGH_PRECISION_FIT = ErfSum(
    (0.5047889788557793, 0.6583615524514698, 0.3840093278306071, 0.8614356968082578,
     1.1310071464021978, 1.4863658487277622, 1.971458936531392),
    (0.09057535203912549, 0.27656325561340167, 0.006892603892878432, 0.3477853386779989,
     0.21579437738793364, 0.05848971773154332, 0.0038993546571185395),
)
_MEDIUM_PRECISION_FIT = ErfSum(
    (0.48257335214158564, 0.7055438876513529, 1.0384202175951327, 1.5412810862798583),
    (0.09660529748703572, 0.44901647877848977, 0.38784691078888434, 0.06653131294559018),
)
_LOW_PRECISION_FIT = ErfSum(
    (0.6392822338992276, 1.129719577131972),
    (0.5360153687895876, 0.4639846312104125),
)
# fmt: on


def tanh(y: float) -> float:
    return special.tanh(y)


def slope(y: float) -> float:
    """Return the derivative of `tanh`."""
    return 1 - special.tanh(y) ** 2


ACTIVATION = build_activation(
    tanh,
    slope=slope,
    stable_rate=2.4,
    erf_sums=(_HIGH_PRECISION_FIT, _MEDIUM_PRECISION_FIT, _LOW_PRECISION_FIT),
)
