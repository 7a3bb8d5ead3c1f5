"""The exact averages of committee.py for polynomial activations, such as Hermite polynomials."""

import math

import numpy as np
from numpy.polynomial import hermite_e, polynomial

from ...arrays import Array
from ...model.model import Model
from ...quadrature.mehler_series import compute_mean_derivatives, compute_pair_averages
from .multi_unit import symmetric_sqrt
from .quadruples import FieldQuadruples

# Two fields whose relative difference is below this count as identical.
_SINGULAR_VALUE_CUTOFF = 1e-7


class PolynomialAverages:
    """The `ClosedFormAverages` of committee.py by Mehler's series, which is finite here."""

    rounding_error = 1e-13

    def __init__(self, model: Model) -> None:
        self.teacher_activation = model.teacher
        self.student_activation = model.activation
        self.teacher_count = model.parameters.teacher_units
        degree = max(model.teacher.degree, model.activation.degree)
        self.term_count = degree + 1
        self.derivative_coefficients = polynomial.polyder(model.activation.polynomial_coefficients)
        # A Gauss-Hermite rule for two normals that is exact for error² · g′(y_k) · g′(y_l).
        nodes, node_weights = hermite_e.hermegauss(degree + model.activation.degree)
        self.nodes = np.reshape(np.meshgrid(nodes, nodes), (2, -1)).T
        self.node_weights = np.outer(node_weights, node_weights).ravel() / (2 * math.pi)

    def _compute_mean_derivatives(self, mean: Array, covariance: Array, order_count: int) -> Array:
        """Return ⟨g⁽ʲ⁾(field)⟩ of all normal fields for j below `order_count`, as [j, …, field]."""
        mean, variance = np.broadcast_arrays(mean, np.diagonal(covariance, axis1=-2, axis2=-1))
        groups = (
            (self.teacher_activation, slice(self.teacher_count)),
            (self.student_activation, slice(self.teacher_count, None)),
        )
        derivatives = [
            compute_mean_derivatives(g, mean[..., fields], variance[..., fields], order_count)
            for g, fields in groups
        ]
        return np.concatenate(derivatives, axis=-1)

    def compute_activation_products(self, covariance: Array) -> Array:
        """Return ⟨g(x) g(y)⟩ for each pair of fields x and y, as [field, field]."""
        derivatives = self._compute_mean_derivatives(np.zeros(()), covariance, self.term_count)
        return compute_pair_averages(derivatives, derivatives, covariance)

    def compute_mean_slopes(self, covariance: Array, weights: Array, teacher_count: int) -> Array:
        """Return ⟨∂/∂field of error · g′(y_k)⟩, as [k, field]."""
        derivatives = self._compute_mean_derivatives(np.zeros(()), covariance, self.term_count + 1)
        student_derivatives, student_rows = (
            derivatives[:, teacher_count:],
            covariance[teacher_count:],
        )
        # Dropping the first j orders gives the mean derivatives of g⁽ʲ⁾. So these are
        # ⟨g′(y_k) g′(field)⟩ and ⟨g″(y_k) g(field)⟩.
        slope_products = compute_pair_averages(
            student_derivatives[1:], derivatives[1:], student_rows
        )
        curvatures = compute_pair_averages(student_derivatives[2:], derivatives, student_rows)
        slopes = weights * slope_products
        slopes[:, teacher_count:] += np.diag(curvatures @ weights)
        return np.asarray(slopes)

    def compute_delta_products(
        self, covariance: Array, weights: Array, quadruples: FieldQuadruples, sigma: float
    ) -> Array:
        """Return ⟨(error + noise)² g′(y_k) g′(y_l)⟩ for each pair k, l of `quadruples.pairs`.

        y_k and y_l are integrated on the Gauss-Hermite nodes. Conditional on them, the mean squared
        error is a Mehler series.
        """
        pair_rows = covariance[quadruples.pairs]
        pair_factor = symmetric_sqrt(np.take_along_axis(pair_rows, quadruples.pairs[:, None], 2))
        # The regression of all fields on each pair's two normals, as [pair, normal, field].
        regression = np.linalg.pinv(pair_factor, _SINGULAR_VALUE_CUTOFF, hermitian=True) @ pair_rows
        conditional_covariance = covariance - regression.mT @ regression
        weighted_derivatives = weights * self._compute_mean_derivatives(
            self.nodes @ regression, conditional_covariance[:, None], self.term_count
        )
        squared_error = sum(
            (derivative @ conditional_covariance**j * derivative).sum(axis=-1) / math.factorial(j)
            for j, derivative in enumerate(weighted_derivatives)
        )
        slopes = polynomial.polyval(self.nodes @ pair_factor, self.derivative_coefficients)
        return np.asarray((squared_error + sigma**2) * slopes.prod(axis=-1) @ self.node_weights)
