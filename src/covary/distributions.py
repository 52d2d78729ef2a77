"""Predictive distributions, common to regressors, forecasters and campaigns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from covary.compute import Array, linalg
from covary.compute.threads import use_threads
from covary.core.dataset import to_float_array
from covary.core.settings import check_range
from covary.likelihoods import Gaussian, RegressionLikelihood
from covary.likelihoods.additive import NormalNoise

_MIN_TAIL = 1e-16  # A smaller probability is lost in rounding the cdf.


class Distribution(ABC):
    """The distribution of a new observation at each row. `latent=True` excludes the noise."""

    @property
    @abstractmethod
    def mean(self) -> Array: ...

    @abstractmethod
    def std(self, latent: bool = False) -> Array: ...

    @abstractmethod
    def quantile(self, probability: float, latent: bool = False) -> Array: ...

    @abstractmethod
    def cdf(self, y: Array) -> Array:
        """Return P(observation ≤ y) for each row. `y` has the shape of `mean`."""

    @abstractmethod
    def log_density(self, y: Array) -> Array: ...

    def log_likelihood(self, y: Array, censoring: Array | None) -> Array:
        """Return `log_density`; or where `censoring` is 1 or −1, log P(above or below y)."""
        if censoring is None:
            return self.log_density(y)
        below = self.cdf(y)
        log_tail = np.log(np.maximum(np.where(censoring > 0, 1 - below, below), _MIN_TAIL))
        return np.where(censoring, log_tail, self.log_density(y))

    def quantiles(self, probabilities: Sequence[float], latent: bool = False) -> Array:
        """Return several quantiles, along the first axis."""
        return np.stack([self.quantile(probability, latent) for probability in probabilities])

    def interval(self, level: float, latent: bool = False) -> tuple[Array, Array]:
        check_range("level", level, 0, 1, "()")
        lower, upper = self.quantiles([(1 - level) / 2, (1 + level) / 2], latent)
        return lower, upper

    def columns(self, level: float = 0.95, latent: bool = False) -> dict[str, Array]:
        lower, upper = self.interval(level, latent)
        return {"mean": self.mean, "std": self.std(latent), "lower": lower, "upper": upper}

    def _rescale_covariance(self, f_covariance: Array, f_std: Array, latent: bool) -> Array:
        """Give `f_covariance` this distribution's variances in place, with f's correlations."""
        ratio = self.std(True) / np.maximum(f_std, 1e-300)
        f_covariance *= np.outer(ratio, ratio)
        linalg.get_diagonal(f_covariance)[:] = self.std(latent) ** 2
        return f_covariance


@dataclass(frozen=True)
class Predictive(Distribution):
    """A likelihood, marginalised over f ~ N(f_mean, f_variance). Arrays are (rows,).

    `deviation_scale` multiplies deviations from the mean, for heteroscedastic additive noise.
    `f_scale` is the factor already applied to the standard deviation of f, as by an exposure.
    """

    likelihood: RegressionLikelihood
    f_mean: Array
    f_variance: Array
    deviation_scale: Array | float = 1.0
    f_scale: Array | float = 1.0

    @classmethod
    def from_normal(cls, mean: Array, variance: Array | float) -> Predictive:
        return cls(Gaussian(0.0), mean, np.broadcast_to(variance, mean.shape))

    def apply_exposure(self, exposure: Array) -> Predictive:
        """Return the distribution of a sum over `exposure` units."""
        mean, factor = self.likelihood.exposed(self.f_mean, exposure)
        return Predictive(
            self.likelihood,
            mean,
            factor**2 * self.f_variance,
            factor * self.deviation_scale,
            factor * self.f_scale,
        )

    def scale_values(self, factor: Array) -> Predictive:
        """Return the distribution of `factor` times a value with additive noise."""
        return replace(
            self, f_mean=factor * self.f_mean, deviation_scale=factor * self.deviation_scale
        )

    def linearize_above(self, threshold: float) -> Predictive:
        """For a log rate f, make the rate grow linearly, not exponentially, above `threshold`.

        f stays normal, and is matched to the transformed endpoints of its 95% interval.
        """
        half_width = 2 * np.sqrt(self.f_variance) + 1e-12
        low, high = (
            np.minimum(endpoint, threshold) + np.log1p(np.maximum(endpoint - threshold, 0))
            for endpoint in (self.f_mean - half_width, self.f_mean + half_width)
        )
        factor = (high - low) / (2 * half_width)
        variance = factor**2 * self.f_variance
        return Predictive(self.likelihood, (low + high) / 2, variance, self.deviation_scale, factor)

    @property
    def mean(self) -> Array:
        return self.likelihood.response_mean(self.f_mean, self.f_variance)

    def _compute_variance(self, latent: bool) -> Array:
        mean = self.mean
        variance = self.likelihood.response_covariance(mean, mean, self.f_variance)
        return variance if latent else variance + self.likelihood.scatter(mean, variance)

    def std(self, latent: bool = False) -> Array:
        std: Array = self.deviation_scale * np.sqrt(self._compute_variance(latent))
        return std

    def _scale_deviations(self, values: Array, factor: Array | float) -> Array:
        """Scale (..., rows) `values` about `f_mean`. A `factor` of 1 keeps counts exact."""
        scaled: Array = values + (factor - 1) * (values - self.f_mean)
        return scaled

    def quantile(self, probability: float, latent: bool = False) -> Array:
        if latent:
            f = self.f_mean + special.ndtri(probability) * np.sqrt(self.f_variance)
            return self._scale_deviations(self.likelihood.response(f), self.deviation_scale)
        values = self.likelihood.quantile(probability, self.f_mean, self.f_variance)
        return self._scale_deviations(values, self.deviation_scale)

    def cdf(self, y: Array) -> Array:
        y = self._scale_deviations(y, 1 / self.deviation_scale)
        return self.likelihood.predictive_cdf(y, self.f_mean, self.f_variance)

    def log_density(self, y: Array) -> Array:
        y = self._scale_deviations(y, 1 / self.deviation_scale)
        log_densities = self.likelihood.log_predictive(y, self.f_mean, self.f_variance)
        return np.asarray(log_densities - np.log(self.deviation_scale))

    def compute_covariance(self, f_covariance: Array, latent: bool) -> Array:
        """Return the (rows, rows) covariance of the target. May overwrite `f_covariance`."""
        mean = self.mean
        if np.ndim(self.f_scale):
            f_covariance *= np.outer(self.f_scale, self.f_scale)
        covariance = self.likelihood.response_covariance(mean[:, None], mean, f_covariance)
        linalg.get_diagonal(covariance)[:] += self._compute_variance(
            latent
        ) - self._compute_variance(True)
        if np.any(self.deviation_scale != 1):
            covariance *= np.outer(self.deviation_scale, self.deviation_scale)
        return covariance

    def transform_draws(
        self,
        deviations: Array,
        latent: bool,
        rng: np.random.Generator,
        white_noise: Array | None = None,
    ) -> Array:
        """Convert (count, rows) samples of f − f_mean to (rows, count) samples of the target.

        `white_noise` holds standard normal samples to use for Gaussian noise, in place of `rng`.
        """
        f = self.f_mean + self.f_scale * deviations
        if latent:
            samples = self.likelihood.response(f)
        elif white_noise is not None and isinstance(self.likelihood, NormalNoise):
            samples = f + self.likelihood.noise_std * white_noise
        else:
            samples = self.likelihood.draw(f, rng)
        return self._scale_deviations(samples, self.deviation_scale).T


@dataclass(frozen=True)
class LogNormal(Distribution):
    """A positive value whose logarithm has the normal distribution `log`."""

    log: Distribution

    @property
    def mean(self) -> Array:
        return _compute_exp(self.log.mean + self.log.std() ** 2 / 2)

    def std(self, latent: bool = False) -> Array:
        variance = self.log.std(latent) ** 2
        with np.errstate(over="ignore"):
            return np.asarray(np.exp(self.log.mean + variance / 2) * np.sqrt(np.expm1(variance)))

    def quantile(self, probability: float, latent: bool = False) -> Array:
        return _compute_exp(self.log.quantile(probability, latent))

    def cdf(self, y: Array) -> Array:
        return np.where(y <= 0, 0.0, self.log.cdf(np.log(np.where(y <= 0, 1.0, y))))

    def log_density(self, y: Array) -> Array:
        log_y = np.log(np.where(y <= 0, 1.0, y))
        return np.where(y <= 0, -np.inf, self.log.log_density(log_y) - log_y)


def _compute_exp(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(np.exp(values))


@dataclass(frozen=True)
class Negated(Distribution):
    """The distribution of −y, where y has the continuous distribution `inner`."""

    inner: Distribution

    @property
    def mean(self) -> Array:
        return -self.inner.mean

    def std(self, latent: bool = False) -> Array:
        return self.inner.std(latent)

    def quantile(self, probability: float, latent: bool = False) -> Array:
        return -self.inner.quantile(1 - probability, latent)

    def cdf(self, y: Array) -> Array:
        return 1 - self.inner.cdf(-y)

    def log_density(self, y: Array) -> Array:
        return self.inner.log_density(-y)


@dataclass(frozen=True)
class Independent(Distribution):
    """Independent targets, whose results have shape (rows, targets)."""

    targets: Sequence[Distribution]

    @property
    def mean(self) -> Array:
        return np.column_stack([target.mean for target in self.targets])

    def std(self, latent: bool = False) -> Array:
        return np.column_stack([target.std(latent) for target in self.targets])

    def quantile(self, probability: float, latent: bool = False) -> Array:
        return np.column_stack([target.quantile(probability, latent) for target in self.targets])

    def cdf(self, y: Array) -> Array:
        return np.column_stack([t.cdf(y[:, i]) for i, t in enumerate(self.targets)])

    def log_density(self, y: Array) -> Array:
        return np.column_stack([t.log_density(y[:, i]) for i, t in enumerate(self.targets)])


class DistributionMixin:
    """Distribution methods for numeric targets. `options` go to `predict_distribution`."""

    n_threads: int | None

    def predict_distribution(self, X: Any) -> Distribution:
        raise NotImplementedError

    def computing(self) -> AbstractContextManager[None]:
        return use_threads(self.n_threads)

    def _convert_targets(self, y: Any) -> Any:
        """Convert user-supplied `y` to the model's representation of targets."""
        return y

    def predict_quantiles(
        self, X: Any, probabilities: ArrayLike, *, latent: bool = False, **options: Any
    ) -> Array:
        """Return quantiles of a new observation, with a last axis for the `probabilities`."""
        probability_list = np.ravel(probabilities).tolist()
        for probability in probability_list or [None]:
            check_range("a quantile's probability", probability, 0, 1, "()")
        with self.computing():
            distribution = self.predict_distribution(X, **options)
            return np.moveaxis(distribution.quantiles(probability_list, latent), 0, -1)

    def predict_cdf(self, X: Any, y: ArrayLike, **options: Any) -> Array:
        """Return P(new observation ≤ y) for each row of `X`. `y` is a scalar, or one per row."""
        with self.computing():
            distribution = self.predict_distribution(X, **options)
            values = broadcast_targets(self._convert_targets(y), distribution)
            probabilities = distribution.cdf(np.where(np.isfinite(values), values, 0.0))
        return np.where(np.isfinite(values), probabilities, np.clip(values, 0, 1))

    def log_density(self, X: Any, y: ArrayLike, **options: Any) -> Array:
        """Return the log predictive density of `y` at each row; for counts, its log probability."""
        with self.computing():
            distribution = self.predict_distribution(X, **options)
            values = broadcast_targets(self._convert_targets(y), distribution)
            log_densities = distribution.log_density(np.where(np.isfinite(values), values, 0.0))
        return np.where(np.isfinite(values), log_densities, -np.abs(values))


def broadcast_targets(y: ArrayLike, distribution: Distribution) -> Array:
    values, shape = to_float_array(y), distribution.mean.shape
    if values.shape in ((*shape, 1), shape[:1] if shape[1:] == (1,) else shape):
        values = values.reshape(shape)
    if values.shape not in ((), shape, shape[1:]):
        raise ValueError(f"y must be a scalar, or have shape {shape}, not {values.shape}")
    return np.broadcast_to(values, shape)
