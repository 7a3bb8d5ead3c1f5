"""The quadruples of fields over which a committee's ⟨δ δᵀ⟩ is summed, reduced by symmetry."""

from typing import NamedTuple

import numpy as np

from ...arrays import Array, Indices

# Two sums of random numbers agree to this many decimals only if they have the same terms.
_COMPARISON_DIGITS = 11


class FieldQuadruples(NamedTuple):
    """The terms of ⟨error² g′(y_k) g′(y_l)⟩: one for each two fields a and b of the error.

    Terms that a symmetry keeps equal form an orbit, and only one of them is evaluated.
    """

    pairs: Indices  # [pair, 2]: the fields k and l
    field_indices: Indices  # [4, orbit]: a, b, k and l of one term from each orbit
    orbit_indices: Indices  # [pair, a, b]: the orbit of each term

    @staticmethod
    def from_pairs(pairs: Indices, generic_covariance: Array) -> "FieldQuadruples":
        """Group the terms of `pairs` into orbits.

        Elements of `generic_covariance` [field, field] must be equal only if symmetry forces it.
        """
        field_count = len(generic_covariance)
        covariance_labels = _label_equal_values(generic_covariance)
        # [pair, field]: equal for fields with the same variance and the same covariances with k and
        # with l. The irrational coefficients keep those three numbers distinguishable in the sum.
        field_labels = _label_equal_values(
            generic_covariance.diagonal() + np.pi * generic_covariance[pairs].mT @ [1, np.e]
        )
        # A term is identified by its pair, the unordered labels of a and b, and their covariance.
        low = np.minimum(field_labels[:, :, None], field_labels[:, None])
        high = np.maximum(field_labels[:, :, None], field_labels[:, None])
        pair_index, label_count = np.arange(len(pairs))[:, None, None], field_labels.max() + 1
        keys = (pair_index * label_count + low) * label_count + high
        keys = keys * (covariance_labels.max() + 1) + covariance_labels
        _, representatives, orbits = np.unique(keys, return_index=True, return_inverse=True)
        pair, a, b = np.unravel_index(representatives, (len(pairs), field_count, field_count))
        return FieldQuadruples(pairs, np.array([a, b, *pairs[pair].T]), orbits.reshape(keys.shape))

    def sum_terms(self, orbit_values: Array, weights: Array) -> Array:
        """Return Σ_ab weights_a · weights_b · term_ab for each pair, given each orbit's term."""
        return np.asarray(orbit_values[self.orbit_indices] @ weights @ weights)


def _label_equal_values(values: Array) -> Indices:
    """Return an integer label for each of `values`, which is shared by equal values."""
    return np.unique(values.round(_COMPARISON_DIGITS), return_inverse=True)[1].reshape(values.shape)
