"""Signed and bounded parameters, priors, the marginal likelihood, and parameter posteriors."""

import pickle
from typing import ClassVar

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

from covary import GPClassifier, GPRegressor, kernels, load
from covary.core.transforms import select_transform
from covary.kernels import RBF, Matern, Periodic
from covary.kernels.check import compute_finite_differences
from covary.likelihoods import Gaussian
from covary.methods import SVGP, Sparse, Vecchia
from tests import textbook

X, y = textbook.make_problem(15, 1, noise=0.3)
y = 40 * y


class Shifted(kernels.Term):
    """variance · (a − centre)(b − centre) + overlap: a signed parameter and a bounded one."""

    learnable = ("centre", "overlap", "variance")
    domains: ClassVar = {"centre": (-np.inf, np.inf), "overlap": (0, 1)}
    centre: float | None = None
    overlap: float | None = None

    def evaluate(self, pairs):
        value, product_backward = pairs.inner_product(pairs.points - self.centre)

        def backward(G):
            grad_points = self.variance * product_backward(G)
            if pairs.input_gradient is not None:
                pairs.input_gradient += grad_points
            grad_variance = np.vdot(G, value + self.overlap)
            return np.array([-grad_points.sum(), self.variance * G.sum(), grad_variance])

        return self.variance * (value + self.overlap), backward


@given(
    domain=st.sampled_from([(0, np.inf), (2, np.inf), (-np.inf, 3), (-np.inf, np.inf), (-1, 1)]),
    theta=st.floats(-8, 8),
)
def test_transform_is_invertible_within_its_domain_and_has_correct_derivative(domain, theta):
    transform, theta_array = select_transform(domain, 3.0), np.array(theta)
    assert domain[0] < transform.to_values(theta_array) < domain[1]
    assert transform.to_theta(transform.to_values(theta_array)) == pytest.approx(theta, abs=1e-8)
    assert transform.compute_derivative(theta_array) == pytest.approx(
        compute_finite_differences(transform.to_values, theta_array), rel=1e-5
    )


@pytest.mark.parametrize("method", ["exact", "vecchia", "sparse"])
def test_signed_parameter_crosses_zero_and_bounded_parameter_stays_within_bounds(method):
    assert kernels.check_gradients(Shifted(centre=-0.4)) < 1e-7
    target = 3 * (X[:, 0] + 1.5) + 0.01 * np.random.default_rng(1).normal(size=15)
    kernel = Shifted(centre=1.0, variance=9.0, fixed="variance", bounds={"overlap": (1e-4, 0.01)})
    fitted_kernel = GPRegressor(kernel, method=method, mean="zero").fit(X, target).kernel_
    assert (
        fitted_kernel.centre == pytest.approx(-1.5, abs=0.05)
        and 1e-4 <= fitted_kernel.overlap <= 0.01 + 1e-12
    )
    with pytest.raises(ValueError, match=r"overlap must be in \(0, 1\)"):
        Shifted(overlap=1.0)


def compute_dense_log_likelihood(lengthscale, variance, noise_std):
    return textbook.log_density(
        y, textbook.compute_rbf(X, X, lengthscale, variance) + noise_std**2 * np.eye(15)
    )


def test_fit_maximises_posterior_of_log_parameters_in_original_units(tmp_path):
    priors = stats.lognorm(0.3, scale=3), stats.gamma(20, scale=30), stats.uniform(15, 5)
    kernel = RBF(priors={"lengthscale": priors[0], "variance": priors[1]})
    model = GPRegressor(kernel, likelihood=Gaussian(priors={"noise_std": priors[2]}), mean="zero")

    def compute_loss(theta):
        log_densities = (
            prior.logpdf(value) for prior, value in zip(priors, np.exp(theta), strict=True)
        )
        return -compute_dense_log_likelihood(*np.exp(theta)) - sum(log_densities) - theta.sum()

    bounds = [(-3, 3), (0, 9), np.log([15.001, 19.999])]
    best = optimize.minimize(compute_loss, np.log([1, 600, 17]), bounds=bounds)
    assert compute_loss(model.fit(X, y).theta_) < best.fun + 0.05 and model.converged_
    model.save(tmp_path / "m")
    assert "'variance': gamma(20, scale=30)" in repr(load(tmp_path / "m").kernel_)


def test_narrow_prior_constrains_only_its_parameter():
    inputs, target = textbook.make_problem(80, 1)
    narrow = GPRegressor(Periodic(period=3.1, priors={"period": stats.norm(3.0, 1e-4)}) + RBF(9.0))
    fixed = GPRegressor(Periodic(period=3.0, fixed="period") + RBF(9.0))
    assert narrow.fit(inputs, target).kernel_.parts[0].period == pytest.approx(3, abs=1e-3)
    assert (
        narrow.log_marginal_likelihood_ > fixed.fit(inputs, target).log_marginal_likelihood_ - 0.5
    )


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        (stats.norm(), "priors must be a dict"),
        ({"scale": stats.norm()}, "no parameter 'scale'"),
        ({"lengthscale": stats.lognorm}, "with its parameters given"),
        ({"lengthscale": stats.poisson(3)}, "continuous"),
        ({"lengthscale": stats.norm(-9, 1)}, r"lies outside \(0, inf\)"),
    ],
)
def test_invalid_prior_raises_value_error(priors, message):
    with pytest.raises(ValueError, match=message):
        RBF(priors=priors)


def test_marginal_likelihood_and_gradient_match_scikit_learn():
    model = GPRegressor(RBF(1.0), mean="zero").fit(X, y)
    reference = GaussianProcessRegressor(sk.RBF() * 1.0 + sk.WhiteKernel(), alpha=0, optimizer=None)
    theta, exponents = np.log([0.7, 900.0, 9.0]), np.array([1, 1, 2])
    value, gradient = reference.fit(X, y).log_marginal_likelihood(theta * exponents, True)
    assert model.theta_names_ == ["lengthscale", "variance", "noise_std"]
    assert_allclose(
        np.append(*model.log_marginal_likelihood(theta, True)),
        np.append(value, gradient * exponents),
        rtol=1e-6,
    )


@pytest.mark.parametrize("mean", ["zero", "constant", "linear"])
@pytest.mark.parametrize(
    ("method", "likelihood"),
    [
        *(
            (m, "gaussian")
            for m in ("exact", "statespace", Vecchia(5), Sparse(6), SVGP(6, max_steps=20))
        ),
        (Sparse(6), "poisson"),
        (Sparse(6), "bernoulli"),
    ],
    ids=str,
)
def test_marginal_likelihood_matches_fit_and_finite_differences(method, likelihood, mean):
    inputs, target = textbook.make_problem(40, 1, noise=0.5)
    target = {"gaussian": 9 * target, "poisson": np.round(np.exp(target)), "bernoulli": target > 0}
    estimator_class = GPClassifier if likelihood == "bernoulli" else GPRegressor
    model = estimator_class(Matern(nu=1.5), method=method, likelihood=likelihood, mean=mean)
    theta = model.fit(inputs, target[likelihood]).theta_
    assert model.log_marginal_likelihood(theta) == pytest.approx(
        model.log_marginal_likelihood_, abs=0.01
    )
    numeric_gradient = compute_finite_differences(model.log_marginal_likelihood, theta - 0.5, 1e-4)
    assert_allclose(
        model.log_marginal_likelihood(theta - 0.5, True)[1], numeric_gradient, atol=1e-3
    )


def test_pickle_omits_training_rows_and_sample_parameters_then_raises():
    inputs, target = textbook.make_problem(2000, 1)
    model = GPRegressor(method=Sparse(5)).fit(inputs, target)
    pickled = pickle.dumps(model)
    assert len(pickled) < inputs.nbytes
    with pytest.raises(ValueError, match="needs the training rows"):
        pickle.loads(pickled).sample_parameters()
    with pytest.raises(ValueError, match="theta must be 3 finite numbers"):
        model.log_marginal_likelihood([1.0])


@pytest.mark.parametrize(
    "priors",
    [(stats.lognorm(1), stats.lognorm(1, scale=5)), (stats.uniform(0.9, 3), stats.halfnorm(0, 30))],
    ids=["log-normal", "bounded"],
)
@pytest.mark.slow
def test_parameter_samples_match_grid_posterior(priors):
    kernel = RBF(1.0, variance=900.0, fixed="variance", priors={"lengthscale": priors[0]})
    model = GPRegressor(kernel, likelihood=Gaussian(priors={"noise_std": priors[1]}), mean="zero")
    draws = model.fit(X, y).sample_parameters(2000)
    edges = np.linspace(0, 4.5, 91), np.linspace(0, 45, 91)
    lengthscales, noises = ((bin_edges[1:] + bin_edges[:-1]) / 2 for bin_edges in edges)
    log_densities = np.array(
        [
            [compute_dense_log_likelihood(lengthscale, 900, noise) for noise in noises]
            for lengthscale in lengthscales
        ]
    )
    grid = special.softmax(
        log_densities + priors[0].logpdf(lengthscales)[:, None] + priors[1].logpdf(noises)
    )
    for name, bin_edges, marginal in zip(
        draws, edges, (grid.sum(axis=1), grid.sum(axis=0)), strict=True
    ):
        assert (
            np.abs((draws[name][:, None] < bin_edges[1:]).mean(axis=0) - marginal.cumsum()).max()
            < 0.05
        )
