"""Function samples and region averages, compared with the posterior covariance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary import GPRegressor, kernels, methods
from covary.kernels.random_features import sample_prior_functions
from tests import textbook
from tests.kernels.test_kernels import EVERY_KERNEL, Cauchy

X, y = textbook.make_problem(80, 2)
X_NEW = 1.3 * textbook.make_problem(25, 2, seed=1)[0]
MODELS = {
    "exact": GPRegressor(kernels.RBF(), mean="linear"),
    "rough": GPRegressor(kernels.Matern(nu=0.5)),
    "sparse": GPRegressor(method=methods.Sparse(15)),
    "svgp": GPRegressor(method=methods.SVGP(15, max_steps=50)),
    "vecchia": GPRegressor(method=methods.Vecchia(10)),
    "full scale": GPRegressor(method=methods.Vecchia(10, inducing_points=X[:12])),
    "state space": GPRegressor(kernels.Matern(nu=1.5), method="statespace"),
    "default": GPRegressor(),
    "student": GPRegressor(likelihood="student_t"),
    "a user's kernel": GPRegressor(Cauchy()),
}


def assert_covariance_close(draws, covariance, tolerance):
    std = np.sqrt(covariance.diagonal())
    assert np.mean(draws.var(axis=1) / std**2) == pytest.approx(1, abs=0.05)
    assert textbook.compute_rmse((np.cov(draws) - covariance) / np.outer(std, std), 0) < tolerance


@pytest.mark.parametrize("kernel", [*EVERY_KERNEL, Cauchy()], ids=repr)
@pytest.mark.slow
def test_prior_draws_have_the_kernels_covariance(kernel):
    rows, rng = textbook.make_problem(25, 3)[0].round(1), np.random.default_rng(0)
    draws = sample_prior_functions(kernel.bind_columns(3).fill_unit_defaults(), rows, 3000, rng)(
        rows
    )
    std = np.sqrt(kernel(rows).diagonal())
    assert (
        textbook.compute_rmse((draws @ draws.T / 3000 - kernel(rows)) / np.outer(std, std), 0)
        < 0.07
    )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_function_samples_match_posterior_moments_and_are_deterministic(name):
    columns = slice(1 if name == "state space" else 2)
    model, rows = MODELS[name].fit(X[:, columns], y), X_NEW[:, columns]
    functions = model.sample_functions(4000)
    draws, (mean, covariance) = functions(rows), model.predict(rows, return_cov=True, latent=True)
    assert_covariance_close(draws, covariance, 0.06)
    assert (np.abs(draws.mean(axis=1) - mean) < 0.08 * np.sqrt(covariance.diagonal())).all()
    model.fit(X[:20, columns], -y[:20])
    assert_allclose(functions(rows[::-3]), draws[::-3], atol=1e-5)


def test_noise_free_samples_interpolate_and_match_the_predictive_variance():
    rows = np.linspace(0, 5, 12)[:, None]
    model = GPRegressor(kernels.RBF(1.0, variance=1.0), noise_std=0, optimize=False).fit(
        rows, np.sin(rows[:, 0])
    )
    functions = model.sample_functions(4000)
    assert_allclose(functions(rows), np.sin(rows).repeat(4000, axis=1), atol=1e-5)
    assert_allclose(
        functions(rows + 0.2).std(axis=1), model.predict(rows + 0.2, True)[1], rtol=0.15
    )


def test_sample_scales_beyond_the_dense_covariance_limit():
    model, X_large = (
        GPRegressor(kernels.Matern()).fit(X, np.exp(y)),
        textbook.make_problem(100_000, 2)[0],
    )
    draws, (mean, std) = model.sample(X_large, 4, latent=False), model.predict(X_large, True)
    assert np.std((draws - mean[:, None]) / std[:, None]) == pytest.approx(1, abs=0.1)


def test_region_average_matches_the_dense_mean_and_variance():
    model = GPRegressor(kernels.Matern()).fit(X, y)
    regions, areas = np.where(X_NEW[:, 0] > 0, "east", "west"), np.arange(1.0, 26)
    result = model.predict_average(X_NEW, regions, weights=areas, n_samples=4000)
    mean, covariance = model.predict(X_NEW, return_cov=True, latent=True)
    for i, name in enumerate(result["region"]):
        weights = areas * (regions == name) / areas[regions == name].sum()
        std = np.sqrt(weights @ covariance @ weights)
        assert result["mean"][i] == pytest.approx(weights @ mean)
        assert result["std"][i] == pytest.approx(std, rel=0.08)
        assert result["upper"][i] - result["lower"][i] == pytest.approx(3.92 * std, rel=0.1)
    assert model.predict_average(X_NEW)["mean"] == pytest.approx(mean.mean())
    with pytest.raises(ValueError, match="a region for each of the 25 rows"):
        model.predict_average(X_NEW, regions[1:])
