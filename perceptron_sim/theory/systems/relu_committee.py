"""The averages of committee.py for relu units, whose derivatives are step functions.

Each is a moment of centred normal fields in an orthant (Tallis, J. R. Stat. Soc. B 23, 223 (1961)).
All are elementary except the probability that four fields are positive, which takes one integral
(Childs, Biometrika 54, 293 (1967)).
"""

import math
from itertools import permutations

import numpy as np

from ...arrays import Array, Indices
from ...quadrature.normal import average_relu_product
from .multi_unit import symmetric_sqrt
from .quadruples import FieldQuadruples

# Added to denominators that may be 0.
_MIN_VARIANCE = 1e-100
# Correlations are reduced by this fraction, so that their matrix is positive definite.
_CORRELATION_SHRINKAGE = 1e-13
# If the squared error is below this fraction of its terms, rounding dominates its correlations.
_MIN_RESOLVED_ERROR = 1e-9
# The spacing and half-width of tanh-sinh nodes that are accurate to 10⁻¹³, and to 10⁻⁶.
_ACCURATE_GRID = 1 / 6, 2.75
_APPROXIMATE_GRID = 1 / 2, 2.0
# [4, edge]: each ordered pair p, q of four fields, followed by the remaining two fields r and s.
_EDGE_PERMUTATIONS = np.array([order for order in permutations(range(4)) if order[2] < order[3]]).T


class ReluAverages:
    """The `ClosedFormAverages` of committee.py for g(y) = max(y, 0)."""

    rounding_error = 1e-11

    def __init__(self, is_approximate: bool = False) -> None:
        """Build the tanh-sinh rule for Childs's integral, with fewer nodes if `is_approximate`.

        A node is the fractional distance from the end at which the integrand may be singular.
        """
        spacing, half_width = _APPROXIMATE_GRID if is_approximate else _ACCURATE_GRID
        t = np.arange(-half_width, half_width + spacing / 2, spacing)
        self.nodes = 1 / (1 + np.exp(math.pi * np.sinh(t)))
        self.node_weights = spacing * math.pi * np.cosh(t) * self.nodes * (1 - self.nodes)

    def compute_activation_products(self, covariance: Array) -> Array:
        """Return ⟨g(x) g(y)⟩ for each pair of fields x and y, as [field, field]."""
        variances = covariance.diagonal()
        return average_relu_product((variances[:, None], variances), covariance)

    def compute_mean_slopes(self, covariance: Array, weights: Array, teacher_count: int) -> Array:
        """Return ⟨∂/∂field of error · g′(y_k)⟩, as [k, field]."""
        student_rows = covariance[teacher_count:]
        student_variances = covariance.diagonal()[teacher_count:, None] + _MIN_VARIANCE
        # The area that each two vectors span: the product of their norms and their angle's sine.
        areas = np.sqrt(np.maximum(student_variances * covariance.diagonal() - student_rows**2, 0))
        slopes = weights * np.arctan2(areas, -student_rows) / (2 * math.pi)
        # The derivative of g′(y_k) adds ⟨error · g″(y_k)⟩ for the field y_k itself.
        slopes[:, teacher_count:] += np.diag(areas / student_variances @ weights / (2 * math.pi))
        return np.asarray(slopes)

    def compute_delta_products(
        self, covariance: Array, weights: Array, quadruples: FieldQuadruples, sigma: float
    ) -> Array:
        """Return ⟨(error + noise)² g′(y_k) g′(y_l)⟩ for each pair k, l of `quadruples.pairs`."""
        squared_error = self.compute_activation_products(covariance) @ weights @ weights
        # The solver may pass a slightly indefinite covariance, whose terms would not cancel.
        factor = symmetric_sqrt(covariance)
        covariance = factor @ factor.T
        norms = np.sqrt(covariance.diagonal() + _MIN_VARIANCE)
        cosines = (covariance / norms / norms[:, None]).clip(-1, 1) * (1 - _CORRELATION_SHRINKAGE)
        np.fill_diagonal(cosines, 1)
        both_positive_probability = np.arccos(-cosines[*quadruples.pairs.T]) / (2 * math.pi)
        moments = _compute_orthant_moments(
            cosines, quadruples.field_indices, self.nodes, self.node_weights
        )
        products = quadruples.sum_terms(moments, weights * norms)
        # Where rounding dominates the error, blend smoothly into the approximation that the error
        # is independent of which fields are positive.
        resolution = _MIN_RESOLVED_ERROR * (norms @ np.abs(weights)) ** 2
        blend = 1 / (1 + (squared_error / resolution) ** 4)
        independent_part = (blend * squared_error + sigma**2) * both_positive_probability
        return np.asarray((1 - blend) * products + independent_part)


def _compute_orthant_moments(
    cosines: Array, field_indices: Indices, nodes: Array, node_weights: Array
) -> Array:
    """Return the mean of a·b times the indicator that the fields a, b, k and l are all positive.

    The fields are represented as unit vectors, since a covariance would lose small angles.

    Args:
        cosines: the correlations of all fields, which have variance 1.
        field_indices: a, b, k and l of each term, as [4, term].
        nodes: the quadrature nodes in (0, 1) for Childs's integral, with weights `node_weights`.
    """
    # A repeated field imposes only one constraint. The repetition is replaced by an independent
    # field, which halves the result. The last line corrects for that.
    is_distinct = np.array([(field_indices[:i] != field_indices[i]).all(axis=0) for i in range(4)])
    correlations = (
        cosines[field_indices[:, None], field_indices] * is_distinct * is_distinct[:, None]
    )
    correlations[range(4), range(4)] = 1
    vectors = np.linalg.cholesky(correlations.T).T.copy()  # [component, field, term]
    squared_volume = np.square(vectors[range(4), range(4)].prod(axis=0))
    a = vectors[:, :1]
    b = np.where(is_distinct[1], vectors[:, 1], vectors[:, 0])[:, None]

    # On an edge of the orthant the fields p and q are 0, and r and s remain. Orthonormalise q
    # against p, and project both out of r and s.
    p, q, r, s = (vectors.take(order, axis=1) for order in _EDGE_PERMUTATIONS)
    cosine = _compute_dot_product(p, q)
    q, r, s = (vector - _compute_dot_product(vector, p) * p for vector in (q, r, s))
    sine = np.sqrt(_compute_dot_product(q, q))
    q = q / sine
    r_q, s_q = _compute_dot_product(r, q), _compute_dot_product(s, q)
    r, s = r - r_q * q, s - s_q * q
    r_s = _compute_dot_product(r, s)
    squared_area = squared_volume / sine**2  # that r and s span
    rs_positive_probability = 1 / 4 + np.arctan2(r_s, np.sqrt(squared_area)) / (2 * math.pi)
    edge_terms = _compute_dot_product(a, p) * _compute_dot_product(b, q) * rs_positive_probability
    edge_sum = edge_terms.sum(axis=0) / (2 * math.pi)

    # Childs's integral raises the correlations of field 0 from 0 to their values. Along that path,
    # conditioning on field 0 leaves a fraction of the variance of r and s in the direction q.
    angles = np.arctan2(cosine, sine)
    path_edges = _EDGE_PERMUTATIONS[1] == 0, None  # those with q = field 0, and an axis for nodes
    cotangent = (sine / (cosine + _MIN_VARIANCE))[path_edges]
    tangent_ratio = np.tan(angles[path_edges] * (1 - nodes[:, None])) * cotangent
    variance_fraction = np.maximum(1 - tangent_ratio * tangent_ratio, 0)
    area_growth = np.square(r_q * s - s_q * r).sum(axis=0)
    path_r_s = r_s[path_edges] + variance_fraction * (r_q * s_q)[path_edges]
    path_squared_area = squared_area[path_edges] + variance_fraction * area_growth[path_edges]
    integrand = (angles[path_edges] * np.arctan2(path_r_s, np.sqrt(path_squared_area))).sum(axis=0)
    mean_sign_product = (2 / math.pi) ** 2 * (node_weights @ integrand)
    orthant_probability = (1 + angles.sum(axis=0) / math.pi + mean_sign_product) / 16

    moments = _compute_dot_product(a, b)[0] * orthant_probability + edge_sum
    return np.asarray(moments * 2.0 ** (4 - is_distinct.sum(axis=0)))


def _compute_dot_product(x: Array, y: Array) -> Array:
    """Return the dot products of `x` and `y` over their first axis."""
    return np.asarray(np.einsum("i...,i...->...", x, y))
