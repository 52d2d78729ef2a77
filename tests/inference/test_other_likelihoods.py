"""Variational posteriors, against importance sampling of the true ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from covary import GPClassifier, GPRegressor
from covary.core.dataset import Dataset
from covary.core.parameters import ParameterSpace, Scales
from covary.gp import GP
from covary.inference.inducing import CollapsedBound
from covary.inference.optimum import optimize_q
from covary.inference.variational import InducingPoints, NaturalParameters
from covary.kernels import RBF
from covary.likelihoods import StudentT
from covary.methods import SVGP, Sparse
from tests import textbook
from tests.inference.test_gradients import assert_gradient
from tests.likelihoods.test_likelihoods import (
    REGRESSION_CASES,
    SINGLE_LATENT_CASES,
    compute_log_density,
    parametrize_likelihoods,
)

X, X_NEW = np.linspace(-2, 2, 7)[:, None], np.array([[-1.7], [0.2], [2.6]])
FIXED_SETTINGS = {"kernel": RBF(1.2, variance=1.5), "mean": "zero", "optimize": False}


def sample_prior(*shape):
    points = np.vstack([X, X_NEW])
    cholesky_factor = np.linalg.cholesky(
        textbook.compute_rbf(points, points, 1.2, 1.5) + 1e-10 * np.eye(10)
    )
    f = np.random.default_rng(0).normal(size=(400_000, *shape, 10)) @ cholesky_factor.T
    return f[..., :7], f[..., 7:]


def normalize_log_weights(log_weights):
    return special.softmax(log_weights), special.logsumexp(log_weights) - np.log(len(log_weights))


@parametrize_likelihoods(REGRESSION_CASES[1:])
def test_regression_agrees_with_the_true_posterior(likelihood, given_f):
    y, (f, f_new) = np.array([0.0, 1, 3, 2, 2, 0, 1]), sample_prior()
    weights, evidence = normalize_log_weights(compute_log_density(given_f(f), y).sum(axis=1))
    response = given_f(f_new).mean()
    true_mean = weights @ response
    true_std = np.sqrt(weights @ (response - true_mean) ** 2)
    model = GPRegressor(likelihood=likelihood, **FIXED_SETTINGS).fit(X, y)
    mean, std = model.predict(X_NEW, return_std=True, latent=True)
    assert np.abs((mean - true_mean) / true_std).max() < 0.05
    assert_allclose(std, true_std, rtol=0.15)
    assert evidence - 0.15 < model.log_marginal_likelihood_ < evidence + 0.01


def test_two_classes_agree_with_the_true_posterior():
    y, (f, f_new) = np.array([0, 0, 1, 0, 1, 1, 1]), sample_prior()
    weights, evidence = normalize_log_weights(special.log_expit((2 * y - 1) * f).sum(axis=1))
    model = GPClassifier(**FIXED_SETTINGS).fit(X, y)
    assert_allclose(model.predict_proba(X_NEW)[:, 1], weights @ special.expit(f_new), atol=0.005)
    mean, variance = model.predict_latent(X_NEW)
    assert_allclose(mean, weights @ f_new, atol=0.02)
    assert_allclose(variance, weights @ (f_new - mean) ** 2, rtol=0.05)
    assert evidence - 0.05 < model.log_marginal_likelihood_ < evidence + 0.01


def test_three_classes_agree_with_the_true_posterior():
    y, (f, f_new) = np.array([0, 0, 1, 1, 2, 1, 2]), sample_prior(3)
    weights, _ = normalize_log_weights(
        special.log_softmax(f, axis=1)[:, y, np.arange(7)].sum(axis=1)
    )
    expected = np.einsum("s,scr->rc", weights, special.softmax(f_new, axis=1))
    model = GPClassifier(likelihood="multiclass", **FIXED_SETTINGS).fit(X, y)
    assert_allclose(model.predict_proba(X_NEW), expected, atol=0.02)


@parametrize_likelihoods(SINGLE_LATENT_CASES[1:])
def test_collapsed_bound_gradient_matches_finite_differences(likelihood, given_f):
    inputs, _ = textbook.make_problem(50, 2)
    y = given_f(textbook.evaluate_signal(inputs)[:, None]).rvs(random_state=0).astype(float)
    space = ParameterSpace(GP(RBF(), likelihood), Scales.from_data(inputs, 1.0))
    assert_gradient(
        space, lambda model: CollapsedBound(inputs[:8], Dataset(inputs, y), 1e-13)(model)
    )


def test_natural_step_is_reduced_to_keep_the_covariance_positive_definite():
    rows, likelihood, points = (
        Dataset(X, np.full((7, 1), 0.3)),
        StudentT(0.05, 3.0),
        InducingPoints(GP(RBF(1.0, variance=1.0), StudentT()), X),
    )
    concentrated_q = NaturalParameters(1e4 * np.eye(7)[None], np.zeros((1, 7)))
    q, _ = optimize_q(points, likelihood, rows, concentrated_q)
    assert_allclose(points.kernel(X) @ (q.mean @ points.whitener)[0], 0.3, atol=0.02)
    assert np.linalg.eigvalsh(q.covariance_change[0]).min() > -1


@pytest.mark.parametrize("method", ["auto", SVGP(30, batch_size=100, max_steps=400)], ids=str)
@pytest.mark.slow
def test_student_t_is_robust_to_gross_outliers(method):
    (inputs, y), X_test = textbook.make_problem(400, 2), textbook.make_problem(500, 2, seed=1)[0]
    contaminated = y + (np.arange(400) % 20 == 0) * np.random.default_rng(1).choice(
        [-30, 10, 1000], 400
    )
    clean, robust = (
        textbook.compute_rmse(
            GPRegressor(method=method, likelihood=name).fit(inputs, target).predict(X_test),
            textbook.evaluate_signal(X_test),
        )
        for name, target in (("gaussian", y), ("student_t", contaminated))
    )
    assert robust < 1.2 * clean


@pytest.mark.parametrize("method", ["auto", SVGP(20, batch_size=100, max_steps=300)], ids=str)
@pytest.mark.parametrize(
    ("name", "intercept"), [("poisson", 0.0), ("poisson", 9.0), ("negative_binomial", 2.0)]
)
@pytest.mark.slow
def test_count_models_recover_the_rate_with_calibrated_integer_intervals(name, intercept, method):
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-2, 2, (2600, 1))
    rate = np.exp(intercept + 1.5 * np.sin(2 * inputs[:, 0]))
    y = rng.poisson(rate if name == "poisson" else rng.gamma(3, rate / 3))
    model = GPRegressor(likelihood=name, method=method).fit(inputs[:600], y[:600])
    predicted_rate, std = model.predict(inputs, return_std=True, latent=True)
    assert (
        textbook.compute_rmse((predicted_rate - rate) / std, 0) < 2 and np.median(std / rate) < 0.15
    )
    lower, upper = model.predict_interval(inputs[600:])
    assert lower.min() >= 0 and (upper == np.round(upper)).all()
    assert 0.93 < np.mean((lower <= y[600:]) & (y[600:] <= upper)) < 0.995
    draws, (mean, covariance) = (
        model.sample(inputs[:3], 20_000, latent=False),
        model.predict(inputs[:3], return_cov=True),
    )
    assert_allclose(draws.mean(axis=1), mean, rtol=0.05)
    assert_allclose(draws.var(axis=1), np.diag(covariance), rtol=0.1)


def test_poisson_partial_fit_approximates_a_refit():
    inputs, _ = textbook.make_problem(400, 1)
    y = np.random.default_rng(0).poisson(np.exp(1 + textbook.evaluate_signal(inputs)))
    model = GPRegressor(likelihood="poisson", method=Sparse(inducing_points=X), **FIXED_SETTINGS)
    expected, evidence = model.fit(inputs, y).predict(X), model.log_marginal_likelihood_
    model.fit(inputs[:300], y[:300]).partial_fit(inputs[300:], y[300:])
    assert_allclose(model.predict(X), expected, rtol=0.02)
    assert model.log_marginal_likelihood_ == pytest.approx(evidence, abs=0.5)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({"likelihood": "poisson"}, X[:, 0], "Poisson needs counts.*such as -2"),
        ({"likelihood": "poisson", "noise_std": 1.0}, np.arange(7), "Poisson has no noise_std"),
        ({"likelihood": "student_t", "method": "vecchia"}, X[:, 0], "Vecchia needs Gaussian noise"),
    ],
)
def test_unsupported_likelihood_configuration_raises_a_specific_error(options, y, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(**options).fit(X, y)
