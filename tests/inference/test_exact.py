from itertools import groupby

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

from covary import GPRegressor
from covary.kernels import RBF, Matern
from covary.methods import Exact
from tests import textbook


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
@pytest.mark.parametrize("n", [40, 700])
def test_agrees_with_scikit_learn(nu, n):
    (X, y), X_new = textbook.make_problem(n), textbook.make_problem(30, seed=1)[0]
    scales = [0.7, 3.0, 2.0]
    kernel = Matern(scales, variance=40.0, nu=nu)
    model = GPRegressor(kernel, noise_std=0.6, mean="zero", optimize=False).fit(X, 7 * y)
    reference = GaussianProcessRegressor(
        40.0 * sk.Matern(scales, nu=nu), alpha=0.36, optimizer=None
    )
    reference.fit(X, 7 * y)
    for options in ({"return_std": True}, {"return_cov": True}):
        for actual, expected in zip(
            model.predict(X_new, latent=True, **options),
            reference.predict(X_new, **options),
            strict=True,
        ):
            assert_allclose(actual, expected, rtol=0, atol=1e-8)
    assert model.log_marginal_likelihood_ == pytest.approx(
        reference.log_marginal_likelihood_value_, abs=1e-8
    )


def test_optimization_reaches_the_scikit_learn_optimum():
    X, y = textbook.make_problem(200, 1)
    model = GPRegressor(RBF(1.0, variance=1.0), mean="zero").fit(X, y)
    reference = GaussianProcessRegressor(1.0 * sk.RBF() + sk.WhiteKernel()).fit(X, y)
    assert model.log_marginal_likelihood_ > reference.log_marginal_likelihood_value_ - 0.05


def test_high_frequency_signal_is_not_fitted_as_noise():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (400, 1))
    model = GPRegressor().fit(X, np.sin(200 * X[:, 0]) + 0.1 * rng.normal(size=400))
    assert model.noise_std_ == pytest.approx(0.1, rel=0.25)


def test_leave_one_out_equals_refitting_without_each_row():
    X, y = textbook.make_problem(25)
    model = GPRegressor(RBF(1.0, variance=2.0), noise_std=0.3, mean="zero", optimize=False)
    actual = np.column_stack(model.fit(X, y).leave_one_out())
    for i in range(len(X)):
        model.fit(np.delete(X, i, axis=0), np.delete(y, i))
        assert_allclose(actual[i], np.ravel(model.predict(X[[i]], return_std=True)), atol=1e-10)


@pytest.mark.parametrize("n", [12, 300])
def test_noise_free_fits_interpolate(n):
    X = np.linspace(0, 5, n)[:, None]
    mean, std = GPRegressor(noise_std=0).fit(X, np.sin(X[:, 0])).predict(X, return_std=True)
    assert_allclose(mean, np.sin(X[:, 0]), atol=1e-5)
    assert std.max() < 1e-4


@pytest.mark.parametrize("fitted", [False, True])
def test_samples_on_a_dense_grid_have_the_expected_moments(fitted):
    grid = np.linspace(-2, 2, 400)[:, None]
    model = GPRegressor(RBF(1.0, variance=2.0), noise_std=0.5, mean="zero", optimize=False)
    mean, covariance = 0, textbook.compute_rbf(grid, grid, 1.0, 2.0)
    if fitted:
        mean, covariance = model.fit(*textbook.make_problem(5, 1)).predict(
            grid, return_cov=True, latent=True
        )
    draws = model.sample(grid, 20_000)
    assert_allclose(draws.mean(axis=1), mean, atol=0.03 * covariance.max() ** 0.5)
    assert_allclose(np.cov(draws), covariance, atol=0.05 * covariance.max())
    assert np.abs(np.diff(draws[:, :50], 2, axis=0)).max() < 0.01


def test_unsuccessful_restart_evaluates_all_rows_at_most_five_times(monkeypatch):
    rng, row_counts, objective = np.random.default_rng(0), [], Exact.objective
    X = rng.normal(size=(600, 4))
    y = np.tanh(X[:, 0]) + 0.3 * X[:, 1] + 0.6 * rng.normal(size=600)

    def count_rows(method, gp, data):
        row_counts.append(len(data))
        return objective(method, gp, data)

    monkeypatch.setattr(Exact, "objective", count_rows)
    GPRegressor(Matern(), method="exact").fit(X, y)
    runs = [(size, len(list(run))) for size, run in groupby(row_counts)]
    assert [size for size, _ in runs] == [200, 600, 200, 600]
    assert runs[-1][1] <= 5


def test_restart_recovers_a_frequency_that_a_random_subsample_cannot_resolve():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (600, 1))
    y = np.sin(500 * X[:, 0]) + 0.2 * rng.normal(size=600)
    assert GPRegressor(Matern(), method="exact").fit(X, y).noise_std_ < 0.3
