"""Dense formulas and small problems that share no code with the library."""

import itertools
import math

import numpy as np
from scipy.stats import multivariate_normal


def make_problem(n=60, d=3, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n, d))
    return X, evaluate_signal(X) + noise * rng.normal(size=n)


def evaluate_signal(X):
    return np.sin(2 * X[:, 0]) + 0.5 * X[:, -1]


def compute_rbf(A, B, lengthscale, variance):
    return variance * np.exp(-0.5 * (((A[:, None] - B) / lengthscale) ** 2).sum(axis=2))


def compute_posterior(K, K_new, K_new_new, y, noise):
    inverse = np.linalg.inv(K + np.diag(np.broadcast_to(noise, len(y))))
    return K_new @ inverse @ y, K_new_new - K_new @ inverse @ K_new.T


def log_density(y, covariance):
    return multivariate_normal(np.zeros(len(y)), covariance).logpdf(y)


def compute_collapsed_bound(K_diagonal, K_nm, K_mm, y, noise):
    """Return Titsias's bound, and the mean and covariance of the optimal q(u)."""
    Q = K_nm @ np.linalg.solve(K_mm, K_nm.T)
    bound = log_density(y, Q + noise * np.eye(len(y))) - (K_diagonal - np.diag(Q)).sum() / 2 / noise
    sigma = np.linalg.inv(K_mm + K_nm.T @ K_nm / noise)
    return bound, K_mm @ sigma @ K_nm.T @ y / noise, K_mm @ sigma @ K_mm


def compute_rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


def compute_shapley_values(predict, X, background):
    """Enumerate all coalitions, averaging the excluded columns over the `background` rows."""
    d, values = X.shape[1], np.zeros(X.shape)
    for coalition in map(np.array, itertools.product([False, True], repeat=d)):
        mixed = np.where(coalition, X[:, None], background).reshape(-1, d)
        coalition_value, size = predict(mixed).reshape(len(X), -1).mean(axis=1), coalition.sum()
        for j in range(d):
            weight = 1 / math.comb(d - 1, size - 1) if coalition[j] else -1 / math.comb(d - 1, size)
            values[:, j] += weight * coalition_value / d
    return values


def sample_ishigami(n_rows, seed):
    """Return random inputs, their outputs, and the first-order and total Sobol indices."""
    X = np.random.default_rng(seed).uniform(-np.pi, np.pi, (n_rows, 3))
    y = np.sin(X[:, 0]) * (1 + 0.1 * X[:, 2] ** 4) + 7 * np.sin(X[:, 1]) ** 2
    first, second, interaction = (1 + 0.1 * np.pi**4 / 5) ** 2 / 2, 49 / 8, 0.08 * np.pi**8 / 225
    return (
        X,
        y,
        np.array([[first, second, 0], [first + interaction, second, interaction]])
        / (first + second + interaction),
    )
