"""Successes out of trials."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from covary import GPRegressor, kernels
from covary.model.successes import Successes
from tests.likelihoods.test_likelihoods import WEIGHTS, Z

rng = np.random.default_rng(0)
X = rng.uniform(-2, 2, (1400, 2))
PROBABILITY = special.expit(np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] - 2)


def test_distribution_matches_a_mixture_of_scipy_binomials():
    mean, std, trials = (
        np.array([-3.0, 0.5, 2.0]),
        np.array([1.5, 0.1, 0.7]),
        np.array([1.0, 7, 60]),
    )
    distribution, counts = Successes(mean, std, trials), np.arange(61)[:, None]
    p = special.expit(mean + std * Z[:, None, None])
    pmf = np.tensordot(WEIGHTS, stats.binom.pmf(counts, trials, p), 1)
    expected_mean, values = (counts * pmf).sum(axis=0), np.array([1.0, 3, 41])
    assert_allclose(distribution.mean, expected_mean, rtol=1e-5)
    assert_allclose(
        distribution.std() ** 2, ((counts - expected_mean) ** 2 * pmf).sum(0), rtol=1e-4
    )
    indices = values.astype(int), range(3)
    assert_allclose(np.exp(distribution.log_density(values)), pmf[indices], rtol=1e-3)
    assert_allclose(distribution.cdf(values), pmf.cumsum(axis=0)[indices], rtol=1e-4)
    for probability in (0.001, 0.3, 0.99):
        expected = (pmf.cumsum(axis=0) < probability).sum(axis=0)
        assert distribution.quantile(probability).tolist() == expected.tolist()
    assert (distribution.log_density(np.array([2, 0.5, -1])) == -np.inf).all()


def test_totals_equal_their_single_trials():
    trials = rng.integers(1, 6, 30)
    successes = rng.binomial(trials, 3 * PROBABILITY[:30] % 1)
    outcomes = np.concatenate([np.arange(n) < k for n, k in zip(trials, successes, strict=True)])
    model = GPRegressor(
        kernels.RBF(1.0, variance=1.0), likelihood="binomial", mean="zero", optimize=False
    )
    expected = model.fit(X[:30].repeat(trials, 0), outcomes).predict(X[-9:])
    evidence = model.log_marginal_likelihood_ + np.log(special.comb(trials, successes)).sum()
    assert_allclose(
        model.fit(X[:30], successes, exposure=trials).predict(X[-9:]), expected, atol=1e-3
    )
    assert model.log_marginal_likelihood_ == pytest.approx(evidence, abs=0.01)


@pytest.mark.parametrize("max_trials", [20, 100_000])
@pytest.mark.slow
def test_default_model_recovers_the_probability(max_trials):
    trials = np.random.default_rng(1).integers(1, max_trials, 1400)
    successes = np.random.default_rng(2).binomial(trials, PROBABILITY)
    model = GPRegressor(likelihood="binomial").fit(X[:400], successes[:400], exposure=trials[:400])
    assert np.std(model.predict(X[400:]) - PROBABILITY[400:]) < 0.25 * max_trials**-0.5
    lower, upper = model.predict_interval(X[400:], exposure=trials[400:])
    assert np.mean((lower <= successes[400:]) & (successes[400:] <= upper)) > 0.92
    draws = model.sample(X[:5], 20, latent=False, exposure=3)
    assert set(draws.ravel()) <= {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("y", "exposure", "message"),
    [(2, None, "pass the trials as exposure"), (0.5, 3, "such as 0.5"), (1, 2.5, "not integers")],
)
def test_invalid_counts_raise_value_error(y, exposure, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(likelihood="binomial").fit(X[:9], np.full(9, y), exposure=exposure)


def test_no_successes_give_a_probability_near_zero():
    model = GPRegressor(likelihood="binomial").fit(X[:100], np.zeros(100), exposure=20)
    assert model.predict(X[-9:]).max() < 2e-3
