import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

from covary import GPClassifier, GPRegressor
from covary.compute.pairs import Cross
from covary.kernels import NNGP
from covary.methods import Sparse
from examples.wide_networks import ACTIVATIONS
from tests import textbook

DEGENERATE_INPUTS = np.array([[0, 0, 0], [1, -2, 0.5], [1, -2, 0.5], [-1, 2, -0.5], [0.3, 0.1, 2]])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("depth", [1, 3, 10])
def test_nngp_matches_empirical_covariance_of_wide_random_networks(depth, activation):
    rng, width, estimates = np.random.default_rng(0), 400, []
    for _ in range(40):
        layer = DEGENERATE_INPUTS
        for _ in range(depth):
            weights = rng.standard_normal((layer.shape[1], width), "f") * np.sqrt(
                1.6 / layer.shape[1]
            )
            layer = ACTIVATIONS[activation](layer @ weights + rng.normal(0, 0.2**0.5, width))
        estimates.append(1.6 * layer @ layer.T / width + 0.2)
    K = NNGP(depth, activation=activation, weight_variance=1.6, bias_variance=0.2)(
        DEGENERATE_INPUTS
    )
    error = np.std(estimates, axis=0) / np.sqrt(len(estimates))
    assert (np.abs(np.mean(estimates, axis=0) - K) < 4 * error).all() and (
        error < 0.03 * K.max()
    ).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("bias", [0.0, 1e-12, 0.3])
def test_values_and_gradients_are_finite_for_zero_duplicate_and_opposite_inputs(activation, bias):
    kernel = NNGP(5, activation=activation, bias_variance=bias).fill_unit_defaults()
    pairs = Cross(DEGENERATE_INPUTS, DEGENERATE_INPUTS, track_inputs=True)
    K, backward = kernel.evaluate(pairs)
    assert all(
        np.isfinite(array).all() for array in (K, backward(np.ones_like(K)), pairs.input_gradient)
    )
    assert_allclose(K[1], K[2])


def test_pixels_share_a_scale_and_mixed_units_do_not():
    images, digits = load_digits(return_X_y=True)
    model = GPClassifier(NNGP(depth=3)).fit(images[:500], digits[:500])
    assert np.ndim(model.kernel_.scale) == 0 and model.score(images[500:], digits[500:]) > 0.92
    X, y = textbook.make_problem(100)
    baseline, rescaled = (
        GPRegressor(NNGP(2)).fit(inputs, y).predict(inputs)
        for inputs in (X, X * [1e6, 1, 1e-3] + 50)
    )
    assert_allclose(baseline, rescaled, atol=1e-4)


@pytest.mark.parametrize("method", ["exact", Sparse(30), "vecchia"], ids=str)
def test_variances_are_learned_in_each_method(method):
    X, y = textbook.make_problem(120, 2)
    initial, optimized = (
        GPRegressor(NNGP(2, activation="erf"), method=method, optimize=optimize).fit(X, y)
        for optimize in (False, True)
    )
    assert optimized.log_marginal_likelihood_ > initial.log_marginal_likelihood_ + 10
    assert textbook.compute_rmse(optimized.predict(X), textbook.evaluate_signal(X)) < 0.1


def test_binary_classifier_fits_with_nngp():
    X, y = textbook.make_problem(100, 2)
    assert GPClassifier(NNGP(2), method=Sparse(20)).fit(X, y > 0).score(X, y > 0) > 0.85
