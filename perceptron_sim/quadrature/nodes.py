"""Quasi-Monte Carlo nodes and weights for averages over several standard normal variables.

A rank-1 lattice integrates a smooth periodic function with an error that falls faster than any
power of the number of nodes. An integrand becomes nearly such a function if the nodes follow a
wider normal distribution, because its weight then vanishes smoothly at the faces of the unit cube.
Sobol points are the alternative for discontinuous integrands.
"""

import math
from functools import cache
from itertools import count

import numpy as np

from ..arrays import Array, Indices

# The weight of a Fourier mode of the integrand, for each dimension in which the mode varies.
_MODE_WEIGHT = 0.3
# With more fields than this, that weight is reduced, or the modes in many dimensions would outweigh
# those in two. Both values, and the formula for the nodes' standard deviation, were tuned on
# committees and multiclass models.
_MAX_FULL_WEIGHT_FIELDS = 5.5
# Half the spacing of SciPy's 30-bit Sobol points. Adding it keeps them away from 0.
_SOBOL_HALF_SPACING = 2.0**-31
# Lattice errors within this relative difference are tied, so that rounding does not choose one.
_TIE_TOLERANCE = 1e-11


@cache
def build_lattice_nodes(
    field_count: int, noise_count: int, log2_count: int, seed: int, max_std: float
) -> tuple[Array, Array]:
    """Return the nodes [dimension, node] and the weights of a randomly shifted lattice rule.

    Args:
        field_count: The number of leading dimensions, on which the integrand mainly depends.
        noise_count: The number of remaining dimensions.
        log2_count: There are slightly fewer than 2^log2_count nodes.
        seed: Determines the shift.
        max_std: The largest standard deviation of the nodes in the leading dimensions.
    """
    from scipy.special import ndtri

    dimension_count = field_count + noise_count
    size = next(n for n in count(2 ** (log2_count - 1) - 1, -1) if _is_prime(n))
    shift = np.random.default_rng(seed).random((dimension_count, 1))
    mode_weight = _MODE_WEIGHT * min(1, _MAX_FULL_WEIGHT_FIELDS / field_count) ** 3
    generating_vector = _find_generating_vector(size, dimension_count, mode_weight)
    nodes = ndtri((np.outer(generating_vector, range(size)) / size + shift) % 1)
    # With few nodes per dimension, uneven weights would add more error than widening removes.
    std = np.clip(math.sqrt(size ** (1 / field_count) / 2), 1, max_std)
    weights = np.exp((1 - std**2) / 2 * np.square(nodes[:field_count]).sum(axis=0))
    weights /= weights.sum()
    nodes[:field_count] *= std
    return _whiten_and_mirror(nodes, weights)


@cache
def build_sobol_nodes(dimension_count: int, log2_count: int, seed: int) -> tuple[Array, Array]:
    """Return 2^log2_count scrambled Sobol nodes [dimension, node] and their weights.

    They suit an integrand that is discontinuous along one dimension.
    """
    from scipy.special import ndtri
    from scipy.stats import qmc

    points = qmc.Sobol(dimension_count, rng=seed).random_base2(log2_count - 1)
    nodes = ndtri(points + _SOBOL_HALF_SPACING).T
    return _whiten_and_mirror(nodes, np.full(nodes.shape[1], 1 / nodes.shape[1]))


def _whiten_and_mirror(nodes: Array, weights: Array) -> tuple[Array, Array]:
    """Transform `nodes` to unit covariance and append their negatives; return nodes and weights.

    The resulting rule integrates every cubic polynomial exactly.
    """
    nodes = np.linalg.solve(np.linalg.cholesky(nodes * weights @ nodes.T), nodes)
    return np.hstack([nodes, -nodes]), np.tile(weights / 2, 2)


@cache
def _find_generating_vector(size: int, dimension_count: int, mode_weight: float) -> Indices:
    """Return the generating vector z of the lattice k·z/size mod 1, for a prime `size`.

    Each component in turn minimises the worst-case error. If the candidates are ordered as the
    powers of a primitive root, all their errors are one circular correlation. This is the fast
    component-by-component construction of Nuyens and Cools.
    """
    powers = _list_primitive_root_powers(size)
    x = powers / size
    # 1 + mode_weight · Σ_{h≠0} e^(2πihx)/h²
    kernel = 1 + mode_weight * 2 * math.pi**2 * (x * x - x + 1 / 6)
    exponents, product = [0], kernel
    while len(exponents) < dimension_count:
        errors = np.fft.irfft(np.fft.rfft(kernel) * np.fft.rfft(product).conj(), size - 1)
        errors = errors[: size // 2]  # z and −z give the same lattice.
        errors[exponents] = math.inf
        exponents.append(int(np.argmax(errors <= errors.min() * (1 + _TIE_TOLERANCE))))
        product = product * np.roll(kernel, -exponents[-1])
    return powers[exponents]


def _list_primitive_root_powers(prime: int) -> Indices:
    """Return 1, g, g², … modulo `prime`, where g is its smallest primitive root."""
    divisors = [k for k in range(2, prime) if (prime - 1) % k == 0]
    root = next(g for g in count(2) if all(pow(g, (prime - 1) // k, prime) != 1 for k in divisors))
    return np.array([pow(root, k, prime) for k in range(prime - 1)])


def _is_prime(n: int) -> bool:
    return all(n % k for k in range(2, math.isqrt(n) + 1))
