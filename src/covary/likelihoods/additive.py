"""Additive noise: Gaussian or heavy-tailed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from covary.compute import Array, get_namespace
from covary.compute.dispatch import to_scalar
from covary.core.dataset import Dataset
from covary.core.parameters import Scales, Typical
from covary.core.settings import check_range
from covary.likelihoods.base import (
    Likelihood,
    Pointwise,
    RegressionLikelihood,
    compute_normal_expectation,
)

LOG_2PI = math.log(2 * math.pi)
_ONE = np.ones(1)  # Broadcasts a scalar to shape (1,) on the scalar's device.


class Additive(RegressionLikelihood):
    """y = f + noise, where `noise_std` is the noise's scale in the target's units."""

    learnable: ClassVar[tuple[str, ...]] = ("noise_std",)
    noise_std: Any = None

    def typical(self, scales: Scales) -> dict[str, Typical]:
        start = scales.noise_fraction * math.sqrt(scales.variance)
        return {"noise_std": Typical(start, 1e-4, 1e2, 3.0)}

    def scale_target(self, factor: float) -> Self:
        return self.scale_parameter("noise_std", factor)

    def per_unit(self, data: Dataset) -> Dataset:
        """Divide `y` by `exposure`: a sum of e units has e times the mean and noise variance."""
        assert data.exposure is not None
        known_variance = (
            None if data.known_variance is None else data.known_variance / data.exposure**2
        )
        precision = data.exposure if data.precision is None else data.exposure * data.precision
        return replace(
            data,
            y=data.y / data.exposure[:, None],
            known_variance=known_variance,
            precision=precision,
        )

    def exposed(self, mean: Array, exposure: Array) -> tuple[Array, Array]:
        return exposure * mean, np.sqrt(exposure)

    def rough_latent(self, y: Array) -> tuple[Array, Array]:
        low, high = np.quantile(y, [0.1, 0.9], axis=0)
        clipped = np.clip(y, low - (high - low) / 2, high + (high - low) / 2) if high > low else y
        return clipped, np.full(len(y), (self.noise_std or 1.0) ** 2)

    def cdf(self, z: Array) -> Array:
        """Return the probability that the noise is below `z` · `noise_std`."""
        raise NotImplementedError

    def peak(self, y: Array) -> tuple[Array, Array]:
        return y, np.full(len(y), self.noise_std)

    def _average_cdf(self, y: Array, mean: Array, std: Array, scale: Array) -> Array:
        return compute_normal_expectation(
            lambda rows, f: self.cdf((y[rows, None] - f) / scale[rows, None]), mean, std, scale
        )

    def predictive_cdf(self, y: Array, mean: Array, variance: Array) -> Array:
        return self._average_cdf(y, mean, np.sqrt(variance), np.full(len(y), self.noise_std))

    def quantile(self, probability: float, mean: Array, variance: Array) -> Array:
        # In units of hypot(std, noise_std), a quantile depends only on arctan(std / noise_std).
        # So it is computed by bisection on a grid of angles, and interpolated.
        angles = np.linspace(0, 0.4999 * math.pi, 100)

        def is_above_quantile(value: Array) -> Array:
            return (
                self._average_cdf(value, 0 * angles, np.sin(angles), np.cos(angles)) >= probability
            )

        radii = 2.0 ** np.arange(3, 200)
        is_bracketed = (self.cdf(-radii) <= probability) & (probability <= self.cdf(radii))
        quantiles, search_radius = 0 * angles, 2 * radii[is_bracketed.argmax()]
        for iteration in range(1, 41):
            quantiles += (
                np.where(is_above_quantile(quantiles), -search_radius, search_radius) / 2**iteration
            )
        std = np.sqrt(variance)
        standardized = np.interp(np.arctan2(std, self.noise_std), angles, quantiles)
        value: Array = mean + standardized * np.hypot(std, self.noise_std)
        return value


class NormalNoise(Additive):
    """What normal noise predicts, whether or not every training target was observed."""

    def rough_latent(self, y: Array) -> tuple[Array, Array]:
        return y, np.ones(len(y))

    def compute_noise_variance(self, data: Dataset) -> Array:
        """Return each row's noise variance plus its `known_variance`, divided by its weight."""
        noise: Array = self.noise_std**2 * data.relative_noise_variance
        if data.known_variance is None:
            return noise
        return noise + data.known_variance / (1.0 if data.weight is None else data.weight)

    def scatter(self, response_mean: Array, response_variance: Array) -> float:
        return float(self.noise_std**2)

    def quantile(self, probability: float, mean: Array, variance: Array) -> Array:
        value: Array = mean + special.ndtri(probability) * np.sqrt(variance + self.noise_std**2)
        return value

    def predictive_cdf(self, y: Array, mean: Array, variance: Array) -> Array:
        return np.asarray(special.ndtr((y - mean) / np.sqrt(variance + self.noise_std**2 + 1e-300)))

    def log_predictive(self, y: Array, mean: Array, variance: Array) -> Array:
        total = variance + self.noise_std**2 + 1e-300
        density: Array = -0.5 * (LOG_2PI + np.log(total) + (y - mean) ** 2 / total)
        return density

    def draw(self, f: Array, rng: np.random.Generator) -> Array:
        return rng.normal(f, self.noise_std)


class Gaussian(NormalNoise):
    """Normal noise with standard deviation `noise_std`."""

    def __post_init__(self) -> None:
        if self.noise_std is not None:
            check_range("noise_std", self.noise_std, 0.0)
        # noise_std=0 is valid for noise-free data, and is then fixed.
        Likelihood.__post_init__(self.replace(noise_std=None))

    def get_fixed_names(self) -> Sequence[str]:
        return self.learnable if self.noise_std == 0 else super().get_fixed_names()

    def compute_replicate_log_density(
        self, data: Dataset, sum_of_squares: Array | float = 0.0
    ) -> tuple[float, float]:
        """Return the replicates' log density given their mean, and its noise-variance derivative.

        This is the term that weights add to a log density under `compute_noise_variance`.
        `sum_of_squares` is that of the replicates about their mean.
        """
        if data.weight is None:
            return 0.0, 0.0
        variance = np.maximum(self.compute_noise_variance(data) * data.weight, 1e-12)
        target_count = data.y.shape[1]
        degrees_of_freedom = target_count * (data.weight - 1)
        value = (
            sum_of_squares / variance
            + degrees_of_freedom * (np.log(variance) + LOG_2PI)
            + target_count * np.log(data.weight)
        )
        grad_variance = (
            (sum_of_squares / variance - degrees_of_freedom)
            / variance
            * data.relative_noise_variance
            * data.weight
        )
        return -0.5 * float(value.sum()), 0.5 * float(grad_variance.sum())

    def apply_chain_rule(self, grad_variance: float) -> Array:
        """Convert a derivative in the noise variance to a gradient in the parameters."""
        gradient: Array = 2 * self.noise_std * grad_variance * _ONE
        return gradient

    def backward(self, data: Dataset, grad_row_variances: Array, grad_variance: float) -> Array:
        """Return the parameters' gradient, from those in each row's and the common variance."""
        return self.apply_chain_rule(
            to_scalar(grad_row_variances @ data.relative_noise_variance) + grad_variance
        )

    def pointwise(self, data: Dataset, mean: Array, variance: Array) -> Pointwise:
        known_variance = 0.0 if data.known_variance is None else data.known_variance[:, None]
        residual, precision = data.y - mean, 1 / (self.noise_std**2 + known_variance)
        squared_error = (residual * residual + variance) * precision
        value = 0.5 * (np.log(precision) - LOG_2PI - squared_error)
        grad_noise = (squared_error - 1) * (self.noise_std * precision)
        return Pointwise(
            value, residual * precision, np.ones_like(squared_error) * precision, [grad_noise]
        )


class GroupedGaussian(Gaussian):
    """Gaussian noise with one standard deviation per group, for training on unweighted rows.

    The last input column is the group index. `noise_std` is for group 0, `others` for the rest.
    """

    learnable = ("noise_std", "others")
    others: Any = None
    n_groups: int = 2

    def typical(self, scales: Scales) -> dict[str, Typical]:
        first = super().typical(scales)["noise_std"]
        others = first._replace(value=np.full(self.n_groups - 1, first.value))
        return {"noise_std": first, "others": others}

    def scale_target(self, factor: float) -> Self:
        return super().scale_target(factor).scale_parameter("others", factor)

    @property
    def stds(self) -> Array:
        return np.append(self.noise_std, self.others)

    def compute_noise_variance(self, data: Dataset) -> Array:
        noise = self.stds[data.X[:, -1].astype(int)] ** 2 * data.relative_noise_variance
        return np.asarray(noise + (0.0 if data.known_variance is None else data.known_variance))

    def backward(self, data: Dataset, grad_row_variances: Array, grad_variance: float) -> Array:
        groups, weights = (
            data.X[:, -1].astype(int),
            np.asarray(grad_row_variances) * data.relative_noise_variance,
        )
        return np.asarray(2 * self.stds * np.bincount(groups, weights, self.n_groups))


class StudentT(Additive):
    """Noise of scale `noise_std` with `df` degrees of freedom, which is robust to outliers."""

    learnable = ("noise_std", "df")
    df: Any = None

    def typical(self, scales: Scales) -> dict[str, Typical]:
        # The lower bound keeps df above 2, so that the noise variance is finite.
        return super().typical(scales) | {"df": Typical(4.0, 2.1 / 4, 25.0, 2.0)}

    def log_density(self, y: Array, f: Array) -> tuple[Array, Array, list[Array]]:
        scale, df = self.noise_std, self.df
        z = (y - f) / scale
        weight, log_tail = (df + 1) / (df + z**2), get_namespace(f).log1p(z**2 / df)
        constant = -special.betaln(df / 2, 0.5) - np.log(scale * np.sqrt(df))
        excess = weight * z**2 - 1
        grad_df = special.digamma((df + 1) / 2) - special.digamma(df / 2) - log_tail + excess / df
        return constant - (df + 1) / 2 * log_tail, weight * z / scale, [excess / scale, grad_df / 2]

    def scatter(self, response_mean: Array, response_variance: Array) -> float:
        return float(self.noise_std**2 * self.df / (self.df - 2)) if self.df > 2 else math.inf

    def cdf(self, z: Array) -> Array:
        return np.asarray(special.stdtr(self.df, z))

    def draw(self, f: Array, rng: np.random.Generator) -> Array:
        samples: Array = f + self.noise_std * rng.standard_t(self.df, f.shape)
        return samples
