import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from covary.compute.whitening import Whitener


@given(order=st.integers(1, 150), row_count=st.integers(1, 11))
def test_norms_equal_the_dense_product_and_ignore_other_rows(order, row_count):
    rng = np.random.default_rng(order)
    T = np.tril(rng.normal(size=(order, order)))
    K = rng.normal(size=(row_count, order)).astype(np.float32)
    whitener = Whitener(T)
    norms = whitener.compute_squared_norms(K)
    assert_allclose(norms, np.sum((K @ T.T) ** 2, axis=1), rtol=1e-5)
    assert_array_equal(norms, [whitener.compute_squared_norms(row[None])[0] for row in K])
