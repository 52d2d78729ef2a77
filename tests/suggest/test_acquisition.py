import numpy as np
from numpy.testing import assert_allclose

from covary.suggest.acquisition import log_improvement, of_results


def test_the_improvement_of_a_noisy_result_agrees_with_draws_and_differences():
    best, mean, variance = np.array([0.2]), np.array([[0.0, 0.5]]), np.array([[0.01, 0.3]])
    formula = of_results(log_improvement(best[None], best, [None]), 0.09)
    value, by_mean, by_variance = formula(mean, variance)
    z = np.random.default_rng(0).normal(size=(2, 200_000, 1))
    results = mean + np.sqrt(variance) * z[0] + 0.3 * z[1]
    assert_allclose(np.exp(value), np.maximum(best - results, 0).mean(axis=0), rtol=0.02)
    assert_allclose(by_mean[0], (formula(mean + 1e-7, variance)[0] - value) / 1e-7, rtol=1e-4)
    assert_allclose(by_variance[0], (formula(mean, variance + 1e-7)[0] - value) / 1e-7, rtol=1e-4)
