import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary.compute import factor, linalg
from covary.compute.threads import use_threads


@pytest.fixture(params=[(1, 1), (7, 2), (201, 2), (333, 1), (701, 2), (450, 3)], ids=str)
def covariance(request):
    order, thread_count = request.param
    A = np.random.default_rng(order).normal(size=(order, order))
    with use_threads(thread_count):
        yield A @ A.T / order + np.eye(order)


def test_factorisations_read_and_write_only_the_lower_triangle(covariance):
    A = np.where(np.tri(len(covariance), dtype=bool), covariance, np.nan)
    L = np.linalg.cholesky(covariance)
    assert_allclose(np.tril(factor.factorize_cholesky_(A)), L, atol=1e-12)
    assert_allclose(factor.solve_cholesky(A, covariance[:, :2]), np.eye(len(A))[:, :2], atol=1e-12)
    assert_allclose(np.tril(factor.invert_lower_(A)), np.linalg.inv(L), atol=1e-12)
    assert_allclose(
        linalg.mirror_lower_(factor.compute_lower_gram_(A)), np.linalg.inv(covariance), atol=1e-12
    )


def test_triangular_products_match_dense_ones(covariance):
    S, T = covariance, np.linalg.cholesky(covariance)
    weights = np.linspace(-1, 2, len(S))
    for actual, expected in [
        (linalg.multiply_lower_(S.copy(), T), S @ T),
        (linalg.multiply_lower_(S[:1].copy(), T, transpose=True), S[:1] @ T.T),
        (linalg.multiply_lower_(np.tril(S), T, lower=True), np.tril(S) @ T),
        (linalg.multiply_transposed_lower_(np.tril(S), T), T.T @ np.tril(S)),
        (np.tril(linalg.compute_product_triangle(S, T)), np.tril(S @ T)),
        (np.tril(linalg.add_upper_to_lower_(S @ T)), np.tril(S @ T) + np.triu(S @ T, 1).T),
        (linalg.compute_weighted_gram(T, weights), np.tril(T.T * weights @ T)),
        (linalg.multiply_symmetric(T[:3], np.tril(S)), T[:3] @ S),
    ]:
        assert_allclose(actual, expected, atol=1e-11)


def test_a_singular_matrix_gets_a_small_jitter_and_an_indefinite_one_raises():
    L, jitter = factor.factorize_with_jitter(lambda: np.ones((5, 5)))
    assert 0 < jitter <= 1e-11
    assert_allclose(np.tril(L) @ np.tril(L).T, 1, atol=1e-10)
    with pytest.raises(factor.NotPositiveDefiniteError):
        factor.factorize_with_jitter(lambda: np.array([[1.0, 2], [2, 1]]))


def test_the_lower_factor_clips_negative_eigenvalues():
    V = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    R = factor.compute_lower_factor(V * [2, 1, -0.5] @ V.T)
    assert_allclose(np.tril(R).T @ np.tril(R), V * [2, 1, 0] @ V.T, atol=1e-12)
