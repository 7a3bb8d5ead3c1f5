"""The dot products of stored examples with weight vectors, compared with NumPy."""

import numpy as np
import pytest

from perceptron_sim.engines.weights import inputs, products


@pytest.mark.parametrize(("n", "example_count"), [(4, 1), (70, 17), (1024, 64), (2100, 131)])
def test_products_with_packed_and_unpacked_examples_match_numpy(n, example_count):
    """Each of three students has two vectors, whose scale can exceed the range of float32."""
    rng = np.random.default_rng(n)
    is_negative = rng.random((3 * example_count, n)) < 0.5
    packed_examples = inputs.pack_signs(is_negative)
    float_examples = inputs.unpack_examples(packed_examples, n).reshape(3, example_count, -1)
    scales = np.array([1, 1e-80, 1e80])[:, None, None]
    vectors = np.zeros((3, 2, inputs.get_padded_length(n)))
    vectors[..., -n:] = scales * rng.standard_normal((3, 2, n))
    signs = (1.0 - 2 * is_negative).reshape(3, example_count, n)
    expected = vectors[..., -n:] @ signs.mT / scales
    for examples in (packed_examples.reshape(3, example_count, -1), float_examples):
        for compute_products, tolerance in (
            (products.compute_float64_products, 1e-13),
            (products.compute_float32_products, 1e-5),
        ):
            actual = compute_products(examples, vectors) / scales
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * n**0.5)

    # Examples without a student dimension are shared by all students.
    actual = products.compute_float32_products(float_examples[0], vectors)[0]
    np.testing.assert_allclose(actual, expected[0], rtol=0, atol=1e-5 * n**0.5)
