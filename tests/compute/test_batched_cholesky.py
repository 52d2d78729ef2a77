import numpy as np
import pytest

from covary.compute.batched_cholesky import compute_inverse_factor


@pytest.mark.parametrize("order", [1, 3, 16, 32, 33, 97, 320])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
def test_inverse_factor_matches_numpy_when_buffers_are_reused(order, dtype, tolerance):
    rng = np.random.default_rng(order)
    for _ in range(2):
        features, noise = rng.normal(size=(order, 5)), rng.uniform(1, 2, order)
        K = features @ features.T
        expected = np.linalg.inv(np.linalg.cholesky(K + np.diag(noise)))
        inverse = compute_inverse_factor(np.triu(K).astype(dtype), noise, 0.0)
        np.testing.assert_allclose(inverse, expected, atol=tolerance)
        inverse[np.tril_indices(order)] = 7.0


def test_inverse_factor_has_a_zero_row_at_a_negative_pivot():
    K = np.array([[1.0, 2.0], [2.0, 1.0]])
    inverse = compute_inverse_factor(K, np.zeros(2), 0.0)
    np.testing.assert_array_equal(inverse, [[1.0, 0.0], [0.0, 0.0]])
