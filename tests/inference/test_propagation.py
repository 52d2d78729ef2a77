import numpy as np
import pytest
from scipy import special, stats

from covary import GPRegressor, kernels, load
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference import Exact, propagation
from covary.inference.sites import match_moments
from covary.likelihoods import NegativeBinomial, Poisson, StudentT
from covary.training.propagation import compute_objective

DENSITIES = [
    (Poisson(), lambda y, f: stats.poisson.logpmf(y, np.exp(f))),
    (NegativeBinomial(dispersion=0.5), lambda y, f: stats.nbinom.logpmf(y, 2, 2 / (2 + np.exp(f)))),
    (StudentT(noise_std=0.8, df=5.0), lambda y, f: stats.t.logpdf(y, 5, f, 0.8)),
]
X, Y = np.linspace(0, 3, 6)[:, None], np.array([0.0, 1, 1, 3, 2, 2])
KERNEL = kernels.RBF(lengthscale=1.0, variance=1.5)


@pytest.mark.parametrize(("likelihood", "log_density"), DENSITIES)
def test_moments_and_evidence_match_importance_sampling(likelihood, log_density):
    prior = stats.multivariate_normal(cov=1.5 * np.exp(-0.5 * (X - X.T) ** 2))
    f = prior.rvs(400_000, random_state=0)
    weights = np.exp(log_density(Y, f).sum(axis=1))
    mean = np.average(f, 0, weights)
    std = np.sqrt(np.average((f - mean) ** 2, 0, weights))

    gp = GP(KERNEL, likelihood)
    sites = propagation.propagate_dense(KERNEL(X), likelihood, None, Dataset(X, Y[:, None]))
    posterior = Exact().condition(propagation.set_unit_noise(gp), sites.rows)
    moments = posterior.predict_moments(X)
    assert np.abs(moments.mean[:, 0] - mean).max() < 0.1 * std.min()
    np.testing.assert_allclose(np.sqrt(moments.variance[:, 0]), std, rtol=0.15)
    assert posterior.log_evidence + sites.excess == pytest.approx(np.log(weights.mean()), abs=0.1)


@pytest.mark.parametrize(("likelihood", "log_density"), DENSITIES[:2])
@pytest.mark.parametrize("weight", [1e-3, 1.0, 40.0, 1e6])
@pytest.mark.parametrize("cavity_variance", [1e-3, 4.0])
def test_tilted_moments_match_a_dense_grid(likelihood, log_density, weight, cavity_variance):
    y, mean = np.array([0.0, 1.0, 30.0]), np.array([0.5, -1.0, 2.0])
    data = Dataset(y[:, None], y[:, None], weight=np.full(3, weight))
    sites = match_moments(likelihood, data, mean, np.full(3, cavity_variance)).rows
    precision = 1 / cavity_variance + sites.precision
    tilted_mean = (mean / cavity_variance + sites.precision * sites.y[:, 0]) / precision
    f = np.linspace(-25, 15, 400_001)[:, None]
    log_mass = weight * log_density(y, f) - 0.5 * (f - mean) ** 2 / cavity_variance
    mass = special.softmax(log_mass, axis=0)
    expected_mean = (mass * f).sum(axis=0)
    expected_std = np.sqrt((mass * (f - expected_mean) ** 2).sum(axis=0))
    assert (np.abs(tilted_mean - expected_mean) < 0.05 * expected_std).all()
    np.testing.assert_allclose(precision**-0.5, expected_std, rtol=0.1)


@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial"])
def test_rates_of_many_equal_rows_are_the_group_means(likelihood):
    rng = np.random.default_rng(3)
    group = rng.choice(3, 60_000, p=[0.9, 0.05, 0.05])
    counts = rng.poisson(np.array([0.02, 0.5, 6.0])[group])
    model = GPRegressor(likelihood=likelihood).fit(group[:, None], counts)
    expected = np.bincount(group, counts) / np.bincount(group)
    np.testing.assert_allclose(model.predict(np.arange(3)[:, None]), expected, rtol=0.02)


def test_evidence_gradient_matches_finite_differences():
    def compute_evidence(variance, lengthscale, dispersion):
        kernel = kernels.RBF(lengthscale=lengthscale, variance=variance)
        gp = GP(kernel, NegativeBinomial(dispersion=dispersion))
        return compute_objective(Exact(), gp, Dataset(X, Y[:, None]))

    parameters = np.array([1.5, 1.0, 0.5])
    steps = 0.01 * np.eye(3)
    differences = [
        (compute_evidence(*parameters + h)[0] - compute_evidence(*parameters - h)[0]) / 0.02
        for h in steps
    ]
    gradient = compute_evidence(*parameters)[1]
    np.testing.assert_allclose(gradient, np.array(differences)[[1, 0, 2]], atol=0.03)


@pytest.mark.slow
def test_default_poisson_model_fits_short_lengthscales_on_large_data():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (5000, 2))
    log_rate = 3 + np.sin(40 * X[:, 0]) * np.sin(40 * X[:, 1])
    model = GPRegressor(likelihood="poisson").fit(X[:4500], rng.poisson(np.exp(log_rate[:4500])))
    assert np.std(np.log(model.predict(X[4500:])) - log_rate[4500:]) < 0.4 * log_rate.std()


def test_poisson_mean_is_bounded_on_zero_inflated_counts():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 3))
    y = rng.poisson(40 * (rng.random(400) < 0.6))
    predicted = GPRegressor(likelihood="poisson").fit(X[:300], y[:300]).predict(X[300:])
    assert predicted.mean() < 2 * y.mean()


@pytest.mark.parametrize("likelihood", ["negative_binomial", "student_t"])
def test_default_model_supports_leave_one_out_save_and_partial_fit(likelihood, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 6, (150, 1))
    y = rng.poisson(np.exp(2 + np.sin(X[:, 0])))
    model = GPRegressor(likelihood=likelihood).fit(X[:100], y[:100])
    mean, std = model.leave_one_out()
    assert 0.7 < np.std((y[:100] - mean) / std) < 1.3
    model.save(tmp_path / "m.gp")
    loaded = load(tmp_path / "m.gp")
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    std_before_update = loaded.predict(X, return_std=True, latent=True)[1].mean()
    loaded.partial_fit(X[100:], y[100:])
    assert loaded.predict(X, return_std=True, latent=True)[1].mean() < std_before_update
