"""Drawing parameters and scales from their posterior, by adaptive importance sampling."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import linalg, special
lazy from scipy.stats import qmc

from covary.compute import Array
from covary.core.dataset import ProgressCallback
from covary.forecast.design import Design
from covary.inference.state_space.ensemble import Rows

# No model of a real series is true, and the likelihood is surer than it should be. So it is raised
# to a power, which falls further in a long series to keep its weight at that of so many rows.
_POWER, _MOST_EFFECTIVE_ROWS = 0.4, 200
_TAIL_DEGREES = 4.0  # Forecast errors are scored as Student-t.
_FORGETTING, _FORGETTING_SIZE = 1.0, 2.0  # The log of the last row's weight over the first's.
_DEGREES_A_ROW = 0.5  # Of the variances' common factor.
_ROUNDS, _LEAST_EFFECTIVE_DRAWS, _WIDENING = 6, 16, 1.2
_SMALL_JOB = 200_000  # Rows times states squared.
_SMALL_SIZES, _LARGE_SIZES = (96, 64), (64, 16)  # The draws in a round, and the members kept.


class Draws(NamedTuple):
    """Members of equal weight: their parameters, the places of their scales, and the factors of
    their variances. The likeliest comes first."""

    z: Array
    scale: Array
    factor: Array


@cache
def _even_normals(size: int, dimensions: int) -> Array:
    """Return evenly spread standard normal points, the same at every call."""
    sobol = qmc.Sobol(dimensions, rng=0).random_base2(int(np.ceil(np.log2(size))))
    return np.asarray(special.ndtri(sobol[:size]))


def _effective_size(log_weights: Array) -> float:
    weights = np.exp(log_weights - log_weights.max())
    return float(weights.sum() ** 2 / (weights @ weights))


def _scorer(
    design: Design, rows: Rows, means: Array, log_slopes: Array, least: float
) -> Callable[[Array], tuple[Array, Array]]:
    """Return a function for the (members, scales) log likelihoods, and factors of the variances."""
    age = 1 - np.cumsum(rows.time_deltas)[1:] / max(rows.time_deltas.sum(), 1e-9)
    weights, size_weights = np.exp(-_FORGETTING * age), np.exp(-_FORGETTING_SIZE * age)
    weights, size_weights = weights / weights.mean(), size_weights / size_weights.sum()

    def score(z: Array) -> tuple[Array, Array]:
        ensemble = design.ensemble(z)
        forecasts, variances, _ = ensemble.filter_rows(rows, ensemble.build_initial_state(means))
        variances = np.maximum(variances[:, 1:], 0) + ensemble.noise[:, None]
        squares = (rows.y[1:] - forecasts[:, 1:]) ** 2 / variances[..., None]
        factor = weights @ squares / len(weights) + least
        tails = np.log1p(squares / ((_TAIL_DEGREES - 2) * factor[:, None]))
        value = -0.5 * ((np.log(variances) @ weights)[:, None] + len(weights) * np.log(factor))
        value += weights @ log_slopes[1:] - (_TAIL_DEGREES + 1) / 2 * (weights @ tails)
        return value, size_weights @ squares + least

    return score


def drawn(
    design: Design,
    rows: Rows,
    means: Array,
    log_slopes: Array,
    log_priors: Array,
    centre: Array,
    least: float,
    progress: ProgressCallback,
) -> Draws:
    """Sample from the prior, and while few draws carry the weight, from a normal fitted to them.

    Each column of `rows.y` is the series on one scale, whose transform has (rows, scales)
    `log_slopes`. `centre` is the parameters' prior mean, and `least` is a floor for the factors.
    """
    n, p = len(rows.time_deltas), design.n_parameters
    rounds = _ROUNDS * (2 if design.regressors else 1)
    size, count = _SMALL_SIZES if n * len(design.owners) ** 2 < _SMALL_JOB else _LARGE_SIZES
    score = _scorer(design, rows, means, log_slopes, least)
    power = min(_POWER, _MOST_EFFECTIVE_ROWS / n)
    proposals, points = [(centre, np.eye(p))], _even_normals(rounds * size, p)
    batches: list[tuple[Array, ...]] = []
    for step in range(rounds):
        progress("Weighing models", step, rounds)
        new = proposals[-1][0] + points[step * size : (step + 1) * size] @ proposals[-1][1].T
        batches.append((new, *score(new)))
        z, values, factors = map(np.concatenate, zip(*batches, strict=True))
        # Every draw counts as one from the mixture of all the proposals so far.
        densities = [_log_density(z, *proposal) for proposal in proposals]
        log_weights = (
            power * values + log_priors + (densities[0] - np.logaddexp.reduce(densities))[:, None]
        )
        of_z = np.logaddexp.reduce(log_weights, axis=1)
        if _effective_size(of_z) > _LEAST_EFFECTIVE_DRAWS:
            break
        while _effective_size(of_z) < _LEAST_EFFECTIVE_DRAWS * 0.75:
            of_z = 0.8 * of_z
        weights = special.softmax(of_z)
        deviations = z - weights @ z
        covariance = (deviations.T * weights) @ deviations
        covariance = 0.6 * covariance + 0.4 * np.diag(covariance.diagonal())
        proposals.append((weights @ z, np.linalg.cholesky(_WIDENING * covariance)))
    shares = (np.arange(count) + 0.5) / count
    picks = np.searchsorted(np.cumsum(special.softmax(log_weights.T.ravel())), shares)
    scale, index = np.divmod(picks, len(z))
    degrees = np.clip(_DEGREES_A_ROW * (n - 1), 2, _MOST_EFFECTIVE_ROWS)
    # An odd stride takes each quantile of the factor's posterior once, in a scattered order.
    spread = degrees / special.chdtri(degrees, shares[np.arange(count) * 27 % count])
    order = np.argsort(-values[index, scale], kind="stable")
    return Draws(z[index][order], scale[order], (factors[index, scale] * spread)[order])


def _log_density(z: Array, mean: Array, root: Array) -> Array:
    white = linalg.solve_triangular(root, (z - mean).T, lower=True, check_finite=False)
    return np.asarray(-0.5 * np.sum(white**2, axis=0) - np.log(root.diagonal()).sum())
