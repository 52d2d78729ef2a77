"""Constant and linear means, compared with generalised least squares and universal kriging."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn.linear_model import LogisticRegression, PoissonRegressor

from covary import GPClassifier, GPRegressor, load
from covary.kernels import RBF, Constant, Matern
from covary.methods import SVGP, Exact, Sparse, StateSpace, Vecchia
from tests import textbook

KERNEL = Matern(0.8, variance=2.0, nu=1.5)
X, y = textbook.make_problem(40, 2)
y, Y_STD = 7 + y, np.where(np.arange(40) % 4, 0.05, 3.0)
X_NEW = 3 * textbook.make_problem(6, 2, seed=1)[0]
parametrize_methods = pytest.mark.parametrize(
    "method", [Exact(), StateSpace(), Vecchia(40), Sparse(40), SVGP(40)], ids=repr
)


def compute_universal_kriging(X, y, noise, new_inputs, mean):
    H, H_new = (
        np.column_stack([np.ones(len(A)), A] if mean == "linear" else [np.ones(len(A))])
        for A in (X, new_inputs)
    )
    inverse, cross = np.linalg.inv(KERNEL(X) + np.diag(noise)), KERNEL(new_inputs, X)
    covariance = np.linalg.inv(H.T @ inverse @ H)
    beta, R = covariance @ H.T @ inverse @ y, H_new - cross @ inverse @ H
    expected_covariance = KERNEL(new_inputs) - cross @ inverse @ cross.T + R @ covariance @ R.T
    return cross @ inverse @ y + R @ beta, expected_covariance, beta, np.sqrt(covariance.diagonal())


@parametrize_methods
@pytest.mark.parametrize("mean", ["constant", "linear"])
def test_predictions_and_coefficients_match_universal_kriging(method, mean, tmp_path):
    inputs, new_inputs = (A[:, :1] if isinstance(method, StateSpace) else A for A in (X, X_NEW))
    model = GPRegressor(KERNEL, method=method, noise_std=0.3, mean=mean, optimize=False)
    model.fit(inputs, y, y_std=Y_STD).save(tmp_path / "m")
    model, (expected_mean, expected_covariance, beta, std) = (
        load(tmp_path / "m"),
        compute_universal_kriging(inputs, y, 0.09 + Y_STD**2, new_inputs, mean),
    )
    assert_allclose(model.predict(new_inputs), expected_mean, rtol=1e-5)
    assert_allclose(
        model.predict(new_inputs, True, latent=True)[1] ** 2,
        expected_covariance.diagonal(),
        rtol=1e-5,
    )
    assert_allclose(
        model.predict(new_inputs, return_cov=True, latent=True)[1], expected_covariance, atol=1e-4
    )
    assert_allclose(
        np.cov(model.sample(new_inputs, 40_000)),
        expected_covariance,
        atol=0.03 * expected_covariance.max(),
    )
    assert_allclose(
        [model.mean_coefficients_[key] for key in ("mean", "std")], [beta, std], rtol=1e-4
    )
    assert f"Mean: intercept {beta[0]:.4g} ± {std[0]:.2g}" in model.summary()


@pytest.mark.parametrize("method", [Exact(), StateSpace(), Vecchia(40)], ids=repr)
def test_leave_one_out_and_partial_fit_update_coefficients(method):
    inputs, noise = X[:, :1], np.full(40, 0.09)
    model = GPRegressor(KERNEL, method=method, noise_std=0.3, mean="linear", optimize=False)
    mean, std = model.fit(inputs, y).leave_one_out()
    for i in (0, inputs.argmax()):
        is_retained = np.arange(40) != i
        expected_mean, expected_covariance, *_ = compute_universal_kriging(
            inputs[is_retained], y[is_retained], noise[is_retained], inputs[[i]], "linear"
        )
        assert_allclose(
            [mean[i], std[i] ** 2], [expected_mean[0], expected_covariance[0, 0] + 0.09], rtol=1e-5
        )
    model.fit(inputs[:10], y[:10]).partial_fit(inputs[10:], y[10:])
    assert_allclose(
        model.predict(X_NEW[:, :1]),
        compute_universal_kriging(inputs, y, noise, X_NEW[:, :1], "linear")[0],
        rtol=1e-4,
    )


def test_y_std_downweights_noisy_rows_in_slope_estimate():
    x, y_std = np.linspace(0, 1, 60)[:, None], np.where(np.arange(60) % 3, 0.1, 30.0)
    z = []
    for seed in range(20):
        target = 1 - 4 * x[:, 0] + y_std * np.random.default_rng(seed).normal(size=60)
        model = GPRegressor(Matern(), mean="linear", noise_std=0).fit(x, target, y_std=y_std)
        mean, std = model.predict([[5.0]], return_std=True)
        z.append((mean[0] + 19) / std[0])
        assert std[0] < 2
    assert np.abs(z).max() < 3.5


@pytest.mark.parametrize("method", [Sparse(5), SVGP(5)], ids=repr)
def test_coefficients_match_generalised_linear_model_with_negligible_kernel(method):
    rng, inputs = np.random.default_rng(0), textbook.make_problem(3000, 2)[0]
    f = -2 + inputs @ [0.8, -0.3]
    options = {"method": method, "mean": "linear", "optimize": False}
    for model, reference, target in (
        (GPRegressor(likelihood="poisson"), PoissonRegressor(alpha=0), rng.poisson(np.exp(f))),
        (GPClassifier(), LogisticRegression(alpha=1e-9), rng.random(3000) < special.expit(f)),
    ):
        model.set_params(kernel=Constant(variance=1e-8), **options).fit(inputs, target)
        expected = np.append(reference.fit(inputs, target).intercept_, reference.coef_)
        coefficients = model.mean_coefficients_
        assert (np.abs(coefficients["mean"] - expected) < 0.2 * coefficients["std"]).all()
        assert coefficients["std"].max() < 0.1


def test_linear_mean_extrapolates_with_collinear_and_constant_columns():
    inputs = np.column_stack([X[:, 0], 2 * X[:, 0], np.ones(40)])
    model = GPRegressor(mean="linear").fit(inputs, 3 * X[:, 0] + 0.01 * X[:, 1])
    mean, std = model.predict([[10.0, 20, 1]], return_std=True)
    assert mean == pytest.approx(30, abs=0.1) and std < 0.1


@pytest.mark.parametrize("closing_pass", [True, False])
@pytest.mark.parametrize(("n", "noise"), [(6000, 0.002), (300_000, 0.02)])
@pytest.mark.slow
def test_float32_svgp_is_accurate_when_kernel_is_collinear_with_mean(n, noise, closing_pass):
    inputs, target = textbook.make_problem(n, 2, noise)
    method = SVGP(40, batch_size=256, max_steps=400, precision="float32", closing_pass=closing_pass)
    model, inputs = GPRegressor(RBF(), method=method).fit(inputs, target), inputs[:1000]
    assert textbook.compute_rmse(model.predict(inputs), textbook.evaluate_signal(inputs)) < 0.01


def test_state_space_sampling_memory_is_linear_in_sample_count():
    model = GPRegressor(KERNEL, method="statespace", optimize=False).fit(X[:, :1], y)
    model.sample(X_NEW[:, :1], 5)
    tracemalloc.start()
    model.sample(X_NEW[:, :1], 10_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
