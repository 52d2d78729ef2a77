"""A monotone warp of a censored target, which plays the part of a survival model's baseline.

Risk often ends at a time, as where some patients are cured, and no shape of residuals can say so.
"""

import numpy as np

from covary.calibration.held_out import HeldOut
from covary.calibration.regression import Expansion, fit_penalized
from covary.compute import Array
from covary.core.dataset import Dataset
from covary.likelihoods import CensoredGaussian

_KNOT_QUANTILES = np.linspace(0, 1, 13)
_MIN_SLOPE = 0.01


def fit_warp(held_out: HeldOut, z: Array, mean: Array, std: Array) -> Array | None:
    """Return (2, knots) points of a piecewise-linear h, such that h(z) is about N(mean, c · std²).

    `z` is the held-out rows' transformed targets. The prior on h is centred on the identity.
    """
    knots = np.unique(np.quantile(z, _KNOT_QUANTILES))
    if len(knots) < 3:
        return None
    weights, is_observed, count = held_out.weights, held_out.rows.is_observed, len(knots) - 1
    centre = np.average(mean, weights=weights)
    origin = np.clip(centre, knots[0], knots[-1])
    ramps = np.clip(z[:, None], knots[:-1], knots[1:]) - np.clip(origin, knots[:-1], knots[1:])
    segments = np.clip(np.searchsorted(knots, z, "right") - 1, 0, count - 1)
    event_counts = np.bincount(segments, weights * is_observed, count)
    # The coefficients are each segment's log slope, an intercept, and the mean's log multiplier.
    columns = np.column_stack([ramps, std.mean() + 0 * z, centre - mean]) / std[:, None]
    offset = (origin - centre) / std

    def expand_likelihood(coefficients: Array) -> Expansion:
        factors = np.exp(np.clip(coefficients, -20, 20))
        values, factors[-2] = factors.copy(), 1.0
        values[-2] = coefficients[-2]
        rows = Dataset(
            columns, (columns @ values + offset)[:, None], censoring=held_out.rows.censoring
        )
        log_likelihood, slopes, curvatures = CensoredGaussian().compute_marginals(
            rows, 0 * z, 1 + 0 * z
        )
        gradient = -(weights * slopes) @ columns * factors
        gradient[:count] += event_counts
        hessian = (columns.T * (weights * curvatures)) @ columns * np.outer(factors, factors)
        hessian[range(count), range(count)] += event_counts
        return weights @ log_likelihood + event_counts @ coefficients[:count], gradient, hessian

    distances = np.abs(np.subtract.outer(np.arange(count), np.arange(count)))
    covariance = np.diag(np.append(np.zeros(count), [4.0, 0.05]))
    covariance[:count, :count] = 0.5 * np.exp(-distances / 4)
    coefficients = fit_penalized(expand_likelihood, np.linalg.inv(covariance))
    multiplier = np.exp(coefficients[-1])
    slopes = np.maximum(np.exp(coefficients[:count]) / multiplier, _MIN_SLOPE)
    values = np.cumulative_sum(slopes * np.diff(knots), include_initial=True)
    level = centre + (origin - centre + coefficients[-2] * std.mean()) / multiplier
    return np.stack([knots, values - np.interp(origin, knots, values) + level])
