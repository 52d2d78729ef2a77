import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary.inference.state_space import ensemble
from covary.inference.state_space.ensemble import Ensemble, Rows

RNG = np.random.default_rng(0)
T = np.append(0, np.sort(RNG.uniform(0, 20, 29)))
U = np.column_stack([np.ones((30, 3)), np.cos(T), np.sin(T), RNG.normal(size=30)])
Y, IS_OBSERVED = RNG.normal(size=(30, 2)), ~np.isin(np.arange(30), [4, 11, 26, 27, 28, 29])
JUMPS = 3.0 * (np.arange(30) == 9)
ROWS = Rows(np.diff(T, prepend=0), U, Y, np.where(IS_OBSERVED, 1, np.inf), JUMPS)
ENSEMBLE = Ensemble(
    RNG.uniform(0.2, 2, (11, 6)),
    RNG.uniform(0.05, 1, (11, 4)) * [0, 1, 1, 1],
    np.array([0, 1, 3, 2, 2, 0]),
    *RNG.uniform(0.1, 1, (2, 11)),
)


@pytest.fixture(autouse=True)
def reduce_prior_variance_and_tape_size(monkeypatch):
    monkeypatch.setattr(ensemble, "_DIFFUSE_VARIANCE", 50.0)
    monkeypatch.setattr(ensemble, "_MAX_TAPE_SIZE", 80 * 7)


def compute_dense_covariance(i):
    """Return member `i`'s latent covariance, with an integrated Ornstein-Uhlenbeck trend."""
    v, rate, distance = ENSEMBLE.variances[i], ENSEMBLE.rates[i], np.abs(T[:, None] - T)

    def compute_variogram(r):
        return sum(v[k] * (rate[g] * r + np.expm1(-rate[g] * r)) for k, g in ((1, 1), (2, 3)))

    trend = compute_variogram(T)[:, None] + compute_variogram(T) - compute_variogram(distance)
    level = (
        50
        + ENSEMBLE.walk_variance[i] * np.minimum.outer(T, T)
        + 3.0 * np.outer(T[9] <= T, T[9] <= T)
    )
    season = (U[:, 3:5] * v[3:5]) @ U[:, 3:5].T * np.exp(-rate[2] * distance)
    return trend + level + season + v[5] * np.outer(U[:, 5], U[:, 5])


def compute_dense_posterior(i, mask):
    K = compute_dense_covariance(i)
    weights = np.linalg.solve(K[mask][:, mask] + ENSEMBLE.noise[i] * np.eye(mask.sum()), K[mask])
    return weights.T @ Y[mask], K - K[:, mask] @ weights


@pytest.mark.parametrize("i", [0, 10])
def test_filtering_and_smoothing_match_the_dense_formulas(i):
    start = ENSEMBLE.build_initial_state(np.zeros((2, 6)))
    filtered, smoothed = ENSEMBLE.filter_rows(ROWS, start), ENSEMBLE.smooth_rows(ROWS, start)
    for row in range(1, 30):
        for actual, mask in ((filtered, np.arange(30) < row), (smoothed, np.arange(30) != row)):
            mean, covariance = compute_dense_posterior(i, IS_OBSERVED & mask)
            assert_allclose(actual[0][i, row], mean[row], atol=1e-9)
            assert_allclose(actual[1][i, row], covariance[row, row], atol=1e-9)
    step = (T[15] <= T)[IS_OBSERVED]
    solved = np.linalg.solve(
        compute_dense_covariance(i)[IS_OBSERVED][:, IS_OBSERVED] + ENSEMBLE.noise[i] * np.eye(24),
        step,
    )
    assert_allclose(smoothed.jump[i, 15], solved @ Y[IS_OBSERVED] / (solved @ step))
    assert_allclose(smoothed.jump_variance[i, 15], 1 / (solved @ step))


def test_samples_match_joint_predictive_covariance():
    last = ENSEMBLE.filter_rows(
        ROWS.select_rows(slice(26)), ENSEMBLE.build_initial_state(np.zeros((2, 6)))
    )[2]
    draws = list(
        ENSEMBLE.sample_deviations(ROWS.select_rows(slice(26, 30)), last, np.full(40_000, 9), RNG)
    )
    expected = compute_dense_posterior(9, IS_OBSERVED)[1][26:, 26:] + ENSEMBLE.noise[9] * np.eye(4)
    assert_allclose(np.cov(draws), expected, atol=0.02 * expected.max())
