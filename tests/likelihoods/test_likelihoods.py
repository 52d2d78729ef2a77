import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

from covary import likelihoods
from covary.core.dataset import Dataset
from covary.kernels.check import compute_finite_differences
from covary.likelihoods import (
    Bernoulli,
    Binomial,
    Gaussian,
    Multiclass,
    NegativeBinomial,
    Poisson,
    StudentT,
)

# Each likelihood, with SciPy's distribution of y given f.
REGRESSION_CASES = [
    (Gaussian(0.7), lambda f: stats.norm(f, 0.7)),
    (StudentT(0.7, 3.5), lambda f: stats.t(3.5, f, 0.7)),
    (Poisson(), lambda f: stats.poisson(np.exp(f))),
    (NegativeBinomial(0.4), lambda f: stats.nbinom(2.5, 1 / (1 + 0.4 * np.exp(f)))),
]
SINGLE_LATENT_CASES = [
    *REGRESSION_CASES,
    (Bernoulli(), lambda f: stats.bernoulli(special.expit(f))),
    (Binomial(), lambda f: stats.bernoulli(special.expit(f))),
]
Z = np.linspace(-8, 8, 4001)
WEIGHTS = stats.norm.pdf(Z) / stats.norm.pdf(Z).sum()


def parametrize_likelihoods(cases):
    return pytest.mark.parametrize(
        ("likelihood", "given_f"), cases, ids=[repr(case[0]) for case in cases]
    )


def compute_log_density(distribution, y):
    return (distribution.logpmf if hasattr(distribution.dist, "logpmf") else distribution.logpdf)(y)


def test_cases_cover_every_public_likelihood():
    covered = {type(row[0]).__name__ for row in SINGLE_LATENT_CASES}
    assert set(likelihoods.__all__) - covered == {
        "Additive",
        "Likelihood",
        "RegressionLikelihood",
        "Multiclass",
        "CensoredGaussian",  # These two have their own modules of tests.
        "Ordinal",
    }


@parametrize_likelihoods(SINGLE_LATENT_CASES)
def test_expected_log_density_matches_numerical_integration(likelihood, given_f):
    mean, variance = np.linspace(-1, 2, 7)[:, None], np.linspace(0.01, 0.5, 7)[:, None]
    y = given_f(mean).rvs(random_state=0)
    expected = (compute_log_density(given_f(mean + np.sqrt(variance) * Z), y) @ WEIGHTS).sum()
    assert likelihood.compute_expectation(Dataset(y, y), mean, variance).value == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize(
    "likelihood", [*(row[0] for row in SINGLE_LATENT_CASES), Multiclass()], ids=repr
)
def test_derivatives_match_finite_differences(likelihood):
    rng = np.random.default_rng(0)
    y = np.eye(3)[rng.integers(3, size=6)][:, : 3 if isinstance(likelihood, Multiclass) else 1]
    rows, mean, variance = Dataset(y, y), rng.normal(size=y.shape), rng.uniform(0.1, 2, y.shape)
    analytic = likelihood.compute_expectation(rows, mean, variance)

    def compute_value(mean=mean, variance=variance, parameters=()):
        changed = likelihood.replace(**dict(zip(likelihood.learnable, parameters, strict=False)))
        return changed.compute_expectation(rows, mean, variance).value

    start = np.array([getattr(likelihood, name) for name in likelihood.learnable])
    assert_allclose(analytic.grad_mean, compute_finite_differences(compute_value, mean), atol=1e-6)
    assert_allclose(
        analytic.curvature,
        -2 * compute_finite_differences(lambda v: compute_value(variance=v), variance),
        atol=1e-6,
    )
    assert_allclose(
        analytic.gradient,
        compute_finite_differences(lambda p: compute_value(parameters=p), start),
        atol=1e-6,
    )


@parametrize_likelihoods(SINGLE_LATENT_CASES[2:])
def test_probability_is_at_most_one_for_extreme_latent_values(likelihood, given_f):
    assert (
        likelihood.log_density(np.array([[0.0], [1.0]]), np.array([-1e6, -300, 0, 300, 1e6]))[
            0
        ].max()
        <= 1e-12
    )


@parametrize_likelihoods(REGRESSION_CASES)
@given(
    mean=st.floats(-3, 6),
    std=st.floats(0.001, 1.5),
    probability=st.sampled_from([0.025, 0.5, 0.975]),
)
def test_predictions_match_numerically_integrated_mixture(
    likelihood, given_f, mean, std, probability
):
    mixture, arguments = given_f(mean + std * Z), (np.array([mean]), np.array([std**2]))
    quantile = likelihood.quantile(probability, *arguments).item()
    step = 1 if hasattr(mixture.dist, "logpmf") else 0
    assert (
        mixture.cdf(quantile - step) @ WEIGHTS - 1e-3
        < probability
        < mixture.cdf(quantile) @ WEIGHTS + 1e-3
    )
    density = np.exp(compute_log_density(mixture, quantile)) @ WEIGHTS
    assert np.exp(likelihood.log_predictive(np.array([quantile]), *arguments)) == pytest.approx(
        density, rel=0.02
    )
    centre = likelihood.response_mean(*arguments)
    response_variance = likelihood.response_covariance(centre, centre, arguments[1])
    assert centre == pytest.approx(mixture.mean() @ WEIGHTS, rel=1e-5, abs=1e-9)
    total = (mixture.var() + (mixture.mean() - centre) ** 2) @ WEIGHTS
    assert response_variance + likelihood.scatter(centre, response_variance) == pytest.approx(
        total, rel=1e-4
    )


@given(mean=st.floats(-20, 20), std=st.floats(0.01, 30))
def test_class_probabilities_match_integration(mean, std):
    expected = special.expit(mean + std * Z) @ WEIGHTS
    binary = Bernoulli().compute_probabilities(np.array([[mean]]), np.array([[std**2]]))
    assert_allclose(binary, [[1 - expected, expected]], atol=1e-5)
    multiclass = Multiclass().compute_probabilities(
        np.array([[0, mean]]), np.full((1, 2), std**2 / 2)
    )
    assert_allclose(multiclass, binary, atol=0.02)
