import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import PoissonRegressor

from covary.calibration.regression import build_spline_basis, expand_linear, fit_penalized


@given(st.integers(0, 1000))
def test_penalized_poisson_regression_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    design, weights = rng.normal(size=(80, 3)), rng.uniform(0.5, 2, 80)
    y = rng.poisson(np.exp(design @ [1.5, -1.0, 0.0]))

    def expand_rows(log_rate):
        rate = np.exp(log_rate)
        return y * log_rate - rate, y - rate, rate

    reference = PoissonRegressor(alpha=2 / weights.sum(), fit_intercept=False, tol=1e-10)
    mode = fit_penalized(expand_linear(design, weights, expand_rows), 2 * np.eye(3))
    assert_allclose(mode, reference.fit(design, y, weights).coef_, atol=1e-3)


@given(st.lists(st.integers(-3, 3), min_size=2, max_size=6))
def test_spline_basis_interpolates_like_numpy_with_repeated_knots(knots):
    knots, x = np.sort(knots), np.linspace(-4, 4, 33)
    values = np.sin(np.arange(len(knots)))
    assert_allclose(build_spline_basis(x, knots) @ values, np.interp(x, knots, values), atol=1e-12)
