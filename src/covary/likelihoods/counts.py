"""Counts, whose rate is exp(f)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from covary.compute import Array, get_namespace
from covary.compute.dispatch import to_scalar
from covary.core.dataset import Dataset
from covary.core.parameters import Scales, Typical
from covary.likelihoods.base import Pointwise, RegressionLikelihood, compute_normal_expectation

_MAX_LOG_RATE = 100.0


def _compute_rate(f: Array) -> Array:
    rate: Array = np.exp(np.minimum(f.astype(np.float64, copy=False), _MAX_LOG_RATE))
    return rate


def find_min_count(predicate: Callable[[Array, Array], Array], guess: Array, high: Array) -> Array:
    """Return the smallest count up to `high` for which `predicate(rows, counts)` is true.

    This is an exponential search from `guess`, followed by bisection.
    """
    low, rows, trial, step = np.full(len(guess), -1.0), np.arange(len(guess)), guess, 1.0
    while len(rows):
        is_satisfied = predicate(rows, trial)
        high[rows[is_satisfied]], low[rows[~is_satisfied]] = (
            trial[is_satisfied],
            trial[~is_satisfied],
        )
        rows = rows[high[rows] - low[rows] > np.maximum(1, 1e-12 * high[rows])]
        midpoint, stride = np.ceil((low[rows] + high[rows]) / 2), step * (1 + guess[rows] // 1e6)
        down, up = (
            np.maximum(midpoint, high[rows] - stride),
            np.minimum(midpoint, low[rows] + stride),
        )
        trial, step = np.where(high[rows] <= guess[rows], down, up), 2 * step
    return high


class CountLikelihood(RegressionLikelihood):
    """Var(y | f) = rate + overdispersion · rate²."""

    is_log_concave = True

    @property
    def overdispersion(self) -> float:
        return 0.0

    def cdf(self, y: Array, rate: Array) -> Array:
        raise NotImplementedError

    def check(self, y: Array) -> None:
        invalid = np.flatnonzero((y < 0) | (y != np.round(y)))
        if len(invalid):
            raise ValueError(
                f"{type(self).__name__} needs counts, but {len(invalid):,} targets are negative "
                f"or not integers, such as {y.flat[invalid[0]]:g}; use likelihood='gaussian'"
            )

    def per_unit(self, data: Dataset) -> Dataset:
        assert data.exposure is not None
        return replace(data, offset=np.log(data.exposure)[:, None])

    def exposed(self, mean: Array, exposure: Array) -> tuple[Array, float]:
        return mean + np.log(exposure), 1.0

    def rough_latent(self, y: Array) -> tuple[Array, Array]:
        return np.log(y + 0.5), 1 / (y[:, 0] + 0.5) + self.overdispersion

    def response(self, f: Array) -> Array:
        return _compute_rate(f)

    def response_mean(self, mean: Array, variance: Array) -> Array:
        return _compute_rate(mean + variance / 2)

    def response_covariance(self, mean: Array, other_mean: Array, covariance: Array) -> Array:
        result: Array = mean * other_mean * np.expm1(np.minimum(covariance, _MAX_LOG_RATE))
        return result

    def scatter(self, response_mean: Array, response_variance: Array) -> Array:
        variance: Array = self.overdispersion * (response_mean**2 + response_variance)
        variance += response_mean
        return variance

    def predictive_cdf(self, y: Array, mean: Array, variance: Array) -> Array:
        count = np.floor(np.maximum(y, 0))

        def compute_conditional_cdf(rows: Array, f: Array) -> Array:
            return self.cdf(count[rows, None], _compute_rate(f))

        probability = compute_normal_expectation(
            compute_conditional_cdf, mean, np.sqrt(variance), self.peak(count)[1], 1 / 4
        )
        return np.where(y < 0, 0.0, probability)

    def log_predictive(self, y: Array, mean: Array, variance: Array) -> Array:
        count = np.floor(np.maximum(y, 0))
        return np.where(y == count, super().log_predictive(count, mean, variance), -np.inf)

    def quantile(self, probability: float, mean: Array, variance: Array) -> Array:
        std = np.sqrt(variance)

        def is_above_quantile(rows: Array, count: Array) -> Array:
            return self.predictive_cdf(count, mean[rows], variance[rows]) >= probability

        # Upper bound: f's quantile and Cantelli's inequality each take half the tail probability.
        rate = _compute_rate(mean + special.ndtri((1 + probability) / 2) * std)
        upper_bound = rate + np.sqrt(2 * self.scatter(rate, 0 * rate) / (1 - probability))
        # The guess is the Wilson-Hilferty quantile of a gamma with the same mean and variance.
        mean_rate = self.response_mean(mean, variance) + 1e-100
        rate_variance = self.response_covariance(mean_rate, mean_rate, variance)
        c = np.minimum(
            (rate_variance + self.scatter(mean_rate, rate_variance)) / (9 * mean_rate**2), 0.5
        )
        guess = mean_rate * (1 - c + special.ndtri(probability) * np.sqrt(c)) ** 3
        return find_min_count(
            is_above_quantile, np.round(np.clip(guess, 0, upper_bound)), np.ceil(upper_bound)
        )


class Poisson(CountLikelihood):
    """Counts of independent events."""

    def log_density(self, y: Array, f: Array) -> tuple[Array, Array, list[Array]]:
        rate = _compute_rate(f)
        return y * f - rate - special.gammaln(y + 1), y - rate, []

    def pointwise(self, data: Dataset, mean: Array, variance: Array) -> Pointwise:
        rate = self.response_mean(mean, variance)
        return Pointwise(
            data.y * mean - rate - special.gammaln(data.y + 1), data.y - rate, rate, []
        )

    def cdf(self, y: Array, rate: Array) -> Array:
        probability: Array = special.gammaincc(y + 1, rate)
        return probability

    def draw(self, f: Array, rng: np.random.Generator) -> Array:
        return rng.poisson(_compute_rate(f)).astype(float)


class NegativeBinomial(CountLikelihood):
    """Overdispersed counts, whose variance is rate + dispersion · rate²."""

    learnable = ("dispersion",)
    dispersion: Any = None

    @property
    def overdispersion(self) -> float:
        return float(self.dispersion or 0.0)

    def typical(self, scales: Scales) -> dict[str, Typical]:
        return {"dispersion": Typical(0.2, 1e-5, 1e3, 3.0)}

    def log_density(self, y: Array, f: Array) -> tuple[Array, Array, list[Array]]:
        xp, size = get_namespace(f), 1 / self.dispersion
        log_odds = f - to_scalar(np.log(size))
        log_total = xp.logaddexp(0.0, log_odds)
        grad_f = y - (y + size) * xp.exp(log_odds - log_total)
        log_binomial = -special.betaln(y + 1, size) - xp.log(y + size)
        grad_size = special.digamma(y + size) - special.digamma(size) - log_total - grad_f / size
        value = log_binomial + y * log_odds - (y + size) * log_total
        return value, grad_f, [-(size**2) * grad_size]

    def cdf(self, y: Array, rate: Array) -> Array:
        probability: Array = special.betainc(
            1 / self.dispersion, y + 1, 1 / (1 + self.dispersion * rate)
        )
        return probability

    def draw(self, f: Array, rng: np.random.Generator) -> Array:
        rate = rng.gamma(1 / self.dispersion, self.dispersion * _compute_rate(f))
        return np.asarray(rng.poisson(rate), dtype=float)
