"""The predictive distribution of a binomial count."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from covary.compute import Array
from covary.distributions import Distribution
from covary.inference.sites import compute_log_normalizers
from covary.likelihoods.base import compute_normal_expectation
from covary.likelihoods.binomial import Binomial, check_trials, compute_log_choose
from covary.likelihoods.counts import find_min_count


@dataclass(frozen=True)
class Successes(Distribution):
    """Successes in `trials`, whose log odds are N(`f_mean`, `f_std`²). Arrays are (rows,).

    The latent function is the expected number of successes.
    """

    f_mean: Array
    f_std: Array
    trials: Array

    def __post_init__(self) -> None:
        check_trials(self.trials)

    @cached_property
    def _probability(self) -> Array:
        return compute_normal_expectation(lambda _, f: special.expit(f), self.f_mean, self.f_std, 1)

    @property
    def mean(self) -> Array:
        return np.asarray(self.trials * self._probability)

    def std(self, latent: bool = False) -> Array:
        p, n = self._probability, self.trials
        variance = compute_normal_expectation(
            lambda rows, f: (special.expit(f) - p[rows, None]) ** 2, self.f_mean, self.f_std, 1
        )
        noise = 0.0 if latent else np.maximum(p * (1 - p) - variance, 0)
        return np.asarray(np.sqrt(n * (n * variance + noise)))

    def _compute_cdf(self, rows: Array, count: Array) -> Array:
        """`count` is from 0 to one less than the trials of the given `rows`."""
        failures = self.trials[rows] - count

        def compute_conditional_cdf(index: Array, f: Array) -> Array:
            parameters = failures[index, None], count[index, None] + 1
            return np.asarray(special.betainc(*parameters, special.expit(-f)))

        width = np.sqrt(1 / (count + 1) + 1 / failures)
        return compute_normal_expectation(
            compute_conditional_cdf, self.f_mean[rows], self.f_std[rows], width
        )

    def cdf(self, y: Array) -> Array:
        count = np.clip(np.floor(y), 0, self.trials - 1)
        probability = self._compute_cdf(np.arange(len(y)), count)
        return np.select([y < 0, y >= self.trials], [0.0, 1.0], probability)

    def quantile(self, probability: float, latent: bool = False) -> Array:
        f = self.f_mean + special.ndtri(probability) * self.f_std
        if latent:
            return np.asarray(self.trials * special.expit(f))
        guess = np.round(self.mean + special.ndtri(probability) * self.std())
        return find_min_count(
            lambda rows, count: self._compute_cdf(rows, count) >= probability,
            np.clip(guess, 0, self.trials - 1),
            self.trials.copy(),
        )

    def log_density(self, y: Array) -> Array:
        count = np.clip(np.round(y), 0, self.trials)
        value = compute_log_normalizers(
            Binomial(), count / self.trials, self.trials, self.f_mean, self.f_std**2
        )
        return np.where(y == count, value + compute_log_choose(self.trials, count), -np.inf)

    def compute_covariance(self, f_covariance: Array, latent: bool) -> Array:
        return self._rescale_covariance(f_covariance, self.f_std, latent)

    def transform_draws(
        self,
        deviations: Array,
        latent: bool,
        rng: np.random.Generator,
        white_noise: Array | None = None,
    ) -> Array:
        """Convert (count, rows) samples of f − f_mean to (rows, count) samples of the target."""
        p = special.expit(self.f_mean + deviations)
        samples = self.trials * p if latent else rng.binomial(self.trials.astype(np.int64), p)
        return np.asarray(samples, dtype=float).T
