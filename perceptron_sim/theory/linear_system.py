"""Integrate a linear stochastic system with constant coefficients by repeated squaring.

The cost grows only logarithmically with the number of Euler steps, so the system may be stiff.
"""

import math
from typing import NamedTuple

import numpy as np

from ..arrays import Array

# The largest relative change of any mode in one Euler step.
_MAX_CHANGE = 0.01
_MIN_STEP_COUNT = 16


class AffineMap(NamedTuple):
    """The random map z → matrix·z + shift + noise, whose noise has the covariance `covariance`."""

    matrix: Array
    shift: Array
    covariance: Array

    def map_covariance(self, covariance: Array) -> Array:
        """Return the covariance of the image of a z that has the covariance `covariance`."""
        return self.matrix @ covariance @ self.matrix.T + self.covariance

    def compose(self, inner: "AffineMap") -> "AffineMap":
        """Return the map that applies `inner` and then this map."""
        shift = self.matrix @ inner.shift + self.shift
        return AffineMap(self.matrix @ inner.matrix, shift, self.map_covariance(inner.covariance))


def integrate_linear_system(
    jacobian: Array, forcing: Array, noise: Array, duration: float, step_length: float
) -> AffineMap:
    """Return the map by which dz = (`jacobian`·z + `forcing`) dα + noise advances z in `duration`.

    Args:
        noise: the covariance that is added per unit of α.
        step_length: the step in α of a system that takes discrete Euler steps, or 0 for a
            continuous system.
    """
    if step_length:
        step_count = round(duration / step_length)
    else:
        exponent = duration * np.abs(np.linalg.eigvals(jacobian)).max()
        step_count = 2 ** math.ceil(math.log2(max(exponent / _MAX_CHANGE, _MIN_STEP_COUNT)))
    h, identity = step_length or duration / step_count, np.eye(len(forcing))
    power = AffineMap(identity + h * jacobian, h * forcing, h * noise)
    total = AffineMap(identity, 0 * forcing, 0 * noise)
    # Binary exponentiation: in each iteration, `power` is the map of 2^bit steps.
    for bit in range(step_count.bit_length()):
        if bit:
            power = power.compose(power)
        if (step_count >> bit) & 1:
            total = power.compose(total)
    return total
