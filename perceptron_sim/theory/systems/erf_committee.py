"""Saad and Solla's closed forms for erf units: Phys. Rev. E 52, 4225 (1995), eqs. 7 to 10.

They extend to any weighted sum of terms erf(y/(√2·softness)), such as an approximation of tanh,
with softness² in place of the paper's 1.
"""

import math

import numpy as np

from ...arrays import Array
from ...model.activation import ErfSum
from ...quadrature.normal import average_erf_product
from .quadruples import FieldQuadruples


class ErfAverages:
    """The `ClosedFormAverages` of committee.py for an activation g that is a sum of erf terms."""

    rounding_error = 1e-13

    def __init__(self, accurate_sum: ErfSum, approximate_sum: ErfSum) -> None:
        """Store two expansions of g.

        The shorter `approximate_sum` is used for ⟨δ δᵀ⟩, whose cost grows as the fourth power of
        the number of terms.
        """
        self.accurate_sum = accurate_sum
        self.approximate_sum = approximate_sum

    def compute_activation_products(self, covariance: Array) -> Array:
        """Return ⟨g(x) g(y)⟩ for each pair of fields, which is the paper's I₂."""
        variances = covariance.diagonal()
        return average_erf_product(self.accurate_sum, (variances[:, None], variances), covariance)

    def compute_mean_slopes(self, covariance: Array, weights: Array, teacher_count: int) -> Array:
        """Return ⟨∂/∂field of error · g′(y_k)⟩ as [k, field], which gives all of the paper's I₃."""
        softness, coefficients = np.array(self.accurate_sum)
        variances = softness[:, None] ** 2 + covariance.diagonal()  # [term, field]
        student_variances = variances[:, teacher_count:, None]
        student_rows = covariance[teacher_count:]
        determinants = student_variances[:, :, None] * variances - student_rows[:, None] ** 2
        # The weighted ⟨g′(field) g′(y_k)⟩, as [term of g′(y_k), k, field].
        slope_products = coefficients @ determinants**-0.5
        slope_products *= coefficients[:, None, None] * weights * (2 / math.pi)
        slopes = slope_products.sum(axis=0)
        # The derivative of g′(y_k) adds ⟨error · g″(y_k)⟩ for the field y_k itself.
        curvature_terms = (slope_products * student_rows / student_variances).sum(axis=(0, 2))
        slopes[:, teacher_count:] -= np.diag(curvature_terms)
        return np.asarray(slopes)

    def compute_delta_products(
        self, covariance: Array, weights: Array, quadruples: FieldQuadruples, sigma: float
    ) -> Array:
        """Return ⟨(error + noise)² g′(y_k) g′(y_l)⟩ for each pair, as a sum over the paper's I₄.

        g′(y_k) g′(y_l) is a Gaussian weight, under which the fields have a smaller covariance.
        """
        softness, coefficients = np.array(self.approximate_sum)[:, :, None]
        # The covariance among the fields a, b, k and l of each quadruple, as [4, 4, orbit].
        block = covariance[quadruples.field_indices[:, None], quadruples.field_indices]
        variance_k = (softness**2 + block[2, 2])[:, None]
        variance_l = softness**2 + block[3, 3]
        covariance_kl = block[2, 3]
        determinant = variance_k * variance_l - covariance_kl**2

        def compute_reduced_covariance(a: int, b: int) -> Array:
            """Return the covariance of rows `a` and `b` of `block` under the Gaussian weight."""
            (a_k, a_l), (b_k, b_l) = block[a, 2:], block[b, 2:]
            cross_term = (a_k * b_l + a_l * b_k) * covariance_kl
            reduction = a_k * b_k * variance_l + a_l * b_l * variance_k - cross_term
            return np.asarray(block[a, b] - reduction / determinant)

        # ⟨g′(y_k) g′(y_l)⟩, as [term of g′(y_k), term of g′(y_l), orbit].
        slope_products = coefficients[:, None] * coefficients * (2 / math.pi) / np.sqrt(determinant)
        activation_products = average_erf_product(
            self.approximate_sum,
            (compute_reduced_covariance(0, 0), compute_reduced_covariance(1, 1)),
            compute_reduced_covariance(0, 1),
        )
        orbit_values = (slope_products * activation_products).sum(axis=(0, 1))
        pair_slope_products = slope_products.sum(axis=(0, 1))[quadruples.orbit_indices[:, 0, 0]]
        return quadruples.sum_terms(orbit_values, weights) + sigma**2 * pair_slope_products
