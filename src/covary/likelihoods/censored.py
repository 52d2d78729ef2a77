"""Gaussian noise on targets of which some are known only to lie above or below a value."""

from typing import Any

import numpy as np
from scipy import special
lazy from scipy import optimize

from covary.compute import Array, get_namespace
from covary.core.dataset import Dataset
from covary.likelihoods.additive import LOG_2PI, NormalNoise
from covary.likelihoods.base import Pointwise, build_hermite_rule


class CensoredGaussian(NormalNoise):
    """The Tobit likelihood, which `fit(censored=...)` selects. It reads `Dataset.censoring`."""

    def compute_marginals(
        self, data: Dataset, mean: Array, variance: Array | float
    ) -> tuple[Array, Array, Array]:
        """Return each row's log likelihood, if its value is N(`mean`, `variance`) of (..., rows).

        Also return the first and the negative second derivative in `mean`.
        """
        std = np.sqrt(variance)
        z, side = (mean - data.y[:, 0]) / std, 0.0 if data.censoring is None else data.censoring
        margin, is_observed = side * z, side == 0
        hazard = np.sqrt(2 / np.pi) / special.erfcx(np.maximum(-margin / np.sqrt(2), -26.0))
        log_density = -0.5 * (LOG_2PI + z * z) - np.log(std)
        return (
            np.where(is_observed, log_density, special.log_ndtr(margin)),
            np.where(is_observed, -z, side * hazard) / std,
            np.where(is_observed, 1.0, np.clip(hazard * (hazard + margin), 0, 1)) / variance,
        )

    def fit_linear(self, data: Dataset, design: Array) -> tuple[Array, float]:
        """Return the Tobit coefficients of a well-scaled `design`, and the noise's variance.

        The first column of `design` is ones.
        """
        centre, scale = data.y.mean(), data.y.std() or 1.0
        rows = Dataset(data.X, (data.y - centre) / scale, censoring=data.censoring)
        weights = data.row_weights / data.total_weight

        def evaluate(parameters: Array) -> tuple[float, Array]:
            variance = np.exp(parameters[-1])
            value, slope, curvature = self.compute_marginals(
                rows, design @ parameters[:-1], variance
            )
            grad_variance = variance * weights @ (slope**2 - curvature) / 2
            return -float(weights @ value), -np.append((weights * slope) @ design, grad_variance)

        size = design.shape[1] + 1
        fit = optimize.minimize(evaluate, np.zeros(size), jac=True, bounds=[(-10, 10)] * size)
        coefficients = scale * fit.x[:-1]
        coefficients[0] += centre
        return coefficients, float(scale**2 * np.exp(fit.x[-1]))

    def impute_targets(self, data: Dataset) -> tuple[Array, float]:
        """Return the (rows, 1) expected targets under one normal distribution for all the rows.

        Also return the ratio of that distribution's standard deviation to theirs.
        """
        mean, variance = self.fit_linear(data, np.ones((len(data), 1)))
        expected = mean + variance * self.compute_marginals(data, mean, variance)[1]
        return expected[:, None], np.sqrt(variance) / (expected.std() or np.sqrt(variance))

    def pointwise(self, data: Dataset, mean: Array, variance: Array) -> Pointwise:
        """This runs on the host, as a device has no scaled error function."""
        xp, (nodes, weights) = get_namespace(mean), build_hermite_rule(20)
        arrays: Any = (array if array is None else np.asarray(array) for array in data.get_arrays())
        rows, std = Dataset(*arrays), np.sqrt(np.asarray(variance)[:, 0] + 1e-12)
        noise_std = float(self.noise_std)
        noise = noise_std**2 + (0.0 if rows.known_variance is None else rows.known_variance)
        f = np.asarray(mean)[:, 0] + std * nodes[:, None]
        value, slope, curvature = self.compute_marginals(rows, f, noise)
        value, grad_mean, grad_std, grad_noise = (
            xp.asarray((weights @ part)[:, None])
            for part in (
                value,
                slope,
                -slope * nodes[:, None] / std,
                noise_std * (slope**2 - curvature),
            )
        )
        return Pointwise(value, grad_mean, grad_std, [grad_noise])
