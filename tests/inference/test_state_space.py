import tracemalloc
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from covary import GPClassifier, GPRegressor, load
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.kernels import RBF, Constant, Harmonics, Linear, Matern, Periodic, RandomWalk
from covary.likelihoods import Gaussian
from covary.methods import Exact, StateSpace
from tests import textbook

MATERNS = [Matern(1.3, variance=2.0, nu=nu) for nu in (0.5, 1.5, 2.5)]
SEASON = Periodic(1.2, period=2.7, variance=0.8)
KERNELS = [
    *MATERNS,
    MATERNS[1] + MATERNS[0] + Constant(variance=0.5),
    MATERNS[1] * MATERNS[2],
    SEASON,
    SEASON * Matern(9.0, variance=1.0, nu=1.5) + Linear(variance=0.01),
    Harmonics(period=3.1, count=3, falloff=1.5, variance=1.0)
    * Harmonics(period=7.0, count=2, falloff=1.0, variance=1.0),
    RandomWalk(variance=0.3, origin=4.0),
    (RandomWalk(variance=0.3, origin=-9.0) + Linear(variance=0.01)) * MATERNS[1],
]
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=repr)


def generate_series(n, seed=0):
    """Return `n` unsorted, irregular times with duplicates and a long empty interval, and y."""
    rng = np.random.default_rng(seed)
    t = rng.uniform(0, 20, n).round(2)
    t[t > 15] += 40
    return t[:, None], np.sin(t) + 0.3 * rng.normal(size=n)


def fit_fixed_model(kernel, method, *data, **fit_options):
    return GPRegressor(kernel, method=method, noise_std=0.3, optimize=False).fit(
        *data, **fit_options
    )


@every_kernel
def test_likelihood_and_predictions_match_exact_method(kernel):
    X, y = generate_series(700)
    y_std, X_new = np.linspace(0, 0.5, len(y)), np.append(np.linspace(70, -5, 50), X[:5])[:, None]
    actual, expected = (
        fit_fixed_model(kernel, method, X, y, y_std=y_std) for method in ("statespace", "exact")
    )
    assert_close = partial(assert_allclose, atol=1e-7, rtol=1e-7)
    assert_close(actual.log_marginal_likelihood_, expected.log_marginal_likelihood_)
    assert_close(actual.predict(X_new, return_std=True), expected.predict(X_new, return_std=True))
    assert_close(
        actual.predict(X_new, return_cov=True)[1], expected.predict(X_new, return_cov=True)[1]
    )
    assert_close(actual.leave_one_out(), expected.leave_one_out())


@every_kernel
def test_objective_and_gradient_match_exact_method(kernel):
    X, y = generate_series(400)
    model, rows = GP(kernel, Gaussian(0.4)), Dataset(X, np.column_stack([y, y**2]))
    actual = StateSpace().objective(model, rows)
    expected = Exact().objective(model, rows)
    assert_allclose(np.append(*actual), np.append(*expected), rtol=1e-5, atol=1e-5)


@given(
    n=st.integers(1, 30),
    power=st.integers(-9, 9),
    seed=st.integers(0, 99),
    kernel=st.sampled_from(MATERNS),
)
def test_prediction_matches_exact_method_for_any_row_count_and_time_scale(n, power, seed, kernel):
    (X, y), time_scale = generate_series(n, seed), 10.0**power
    X_new = np.array([[-1e12], [3.0], [1e12]])
    actual = fit_fixed_model(
        kernel.replace(lengthscale=1.3 * time_scale), "statespace", X * time_scale, y
    )
    expected = fit_fixed_model(kernel, "exact", X, y).predict(X_new, return_std=True)
    assert_allclose(actual.predict(X_new * time_scale, return_std=True), expected, atol=1e-7)


def test_samples_match_posterior_mean_and_covariance():
    model = fit_fixed_model(KERNELS[3], "statespace", *generate_series(40))
    X_new = np.array([[30.0], [3], [30.5], [3], [70]])
    draws = model.sample(X_new, 20_000)
    (mean, covariance) = model.predict(X_new, return_cov=True, latent=True)
    assert_allclose(draws.mean(axis=1), mean, atol=0.06)
    std = np.sqrt(covariance.diagonal())
    assert np.abs((np.cov(draws) - covariance) / np.outer(std, std)).max() < 4 * np.sqrt(2 / 20_000)


def test_memory_is_linear_in_row_count_for_variances_and_samples():
    X, y = generate_series(100_000)
    model = fit_fixed_model(MATERNS[1], "auto", X, y)
    model.sample(X[:2])
    tracemalloc.start()
    mean, _ = model.predict(X, return_std=True)
    assert textbook.compute_rmse(model.sample(X)[:, 0], mean) < 0.05
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * len(X) and textbook.compute_rmse(mean, np.sin(X[:, 0])) < 0.03


def test_auto_selects_state_space_for_supported_kernels_and_model_updates_and_reloads(tmp_path):
    X, y = generate_series(900)
    model = GPRegressor(Matern()).fit(X[:800], y[:800]).partial_fit(X[800:], y[800:])
    assert isinstance(model.method_, StateSpace) and 0.27 < model.noise_std_ < 0.33
    model.save(tmp_path / "m")
    assert textbook.compute_rmse(load(tmp_path / "m").predict(X), np.sin(X[:, 0])) < 0.06
    assert not isinstance(fit_fixed_model(RBF(1.0), "auto", X, y).method_, StateSpace)
    assert GPClassifier(method="statespace").fit(X, y > 0).score(X, y > 0) > 0.85


@pytest.mark.parametrize(
    ("options", "columns", "message"),
    [
        ({"kernel": RBF()}, 1, "RBF has no state-space form"),
        ({}, 2, "takes one input, not 2"),
        ({"likelihood": "student_t"}, 1, "StateSpace needs Gaussian noise"),
        ({"kernel": Periodic(0.001, period=3)}, 1, "longer lengthscale"),
    ],
)
def test_unsupported_configuration_raises_value_error(options, columns, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(method="statespace", **options).fit(*textbook.make_problem(20, columns))


@pytest.mark.parametrize("time_scale", [1e-6, 1.0, 86400.0])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", [np.sin, lambda a: 0.5 * np.sin(a) + np.cos(2 * a)])
def test_periodic_kernel_recovers_true_period(time_scale, seed, shape):
    rng = np.random.default_rng(seed)
    t = rng.uniform(0, 100 * (1 + seed), 250)
    y = shape(2 * np.pi * t / 7.3) + 0.4 * rng.normal(size=250)
    model = GPRegressor(Periodic()).fit((t[:, None] + 19_000) * time_scale, y)
    assert model.kernel_.period == pytest.approx(7.3 * time_scale, rel=0.01)
