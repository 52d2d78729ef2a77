"""Expectation propagation's update: the site that matches each row's tilted moments.

A site is a pseudo-observation of f with Gaussian noise. The tilted distribution is the row's
likelihood times its cavity, which is the distribution of f given all the other rows.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from covary.compute import Array
from covary.compute.threads import map_parallel, split_rows
from covary.core.dataset import Dataset
from covary.likelihoods import Likelihood
from covary.likelihoods.additive import LOG_2PI
from covary.likelihoods.censored import CensoredGaussian

_UNIFORM_NODES = np.linspace(-5, 5, 17)
# In standard deviations at the mode. They widen outward, as a skewed tail is longer than that.
_MODE_NODES = 2.5 * np.sinh(np.linspace(-2.1, 2.1, 19))
_MODE_WIDTHS = 2.5 * np.cosh(np.linspace(-2.1, 2.1, 19)) * 4.2 / 18
_MAX_ITERATIONS, _MAX_STEP, _TOLERANCE = 50, 1.5, 0.1
_DIFFERENCE_STEPS = np.array([0.0, 1e-4])
_ROWS_PER_BLOCK = 2048


class SiteApproximation(NamedTuple):
    """Pseudo-observations, as a dataset with per-row precisions, for a GP with unit noise.

    `excess` is the model's log evidence minus that of the pseudo-observations, and `gradient` is
    its gradient with respect to the likelihood's parameters.
    """

    rows: Dataset
    excess: float
    gradient: Array


class _Sites(NamedTuple):
    """A `SiteApproximation` of some rows. The first three fields are (rows,)."""

    y: Array
    precision: Array
    excess: Array
    gradient: Array


def _compute_normal_log_density(residuals: Array, variance: Array) -> Array:
    return np.asarray(-0.5 * (LOG_2PI + np.log(variance) + residuals**2 / variance))


def _find_mode(
    likelihood: Likelihood, y: Array, weight: Array, mean: Array, variance: Array, start: Array
) -> tuple[Array, Array]:
    """Return a log-concave tilted distribution's mode and standard deviation, by Newton steps."""
    mode = start
    for _ in range(_MAX_ITERATIONS):
        slopes = weight * likelihood.log_density(y, mode + _DIFFERENCE_STEPS[:, None])[1]
        curvature = np.maximum(slopes[0] - slopes[1], 0) / _DIFFERENCE_STEPS[1] + 1 / variance
        step = (slopes[0] + (mean - mode) / variance) / curvature
        mode = mode + np.minimum(np.maximum(step, -_MAX_STEP), _MAX_STEP)
        if (step * step * np.maximum(curvature, 1)).max() < _TOLERANCE**2:
            break
    return mode, curvature**-0.5


def _match_by_quadrature(
    likelihood: Likelihood, rows: Dataset, mean: Array, variance: Array
) -> _Sites:
    """The precision comes from regressing the log likelihood's derivative on f, which is more
    robust to quadrature error than a difference of variances."""
    scale = np.ones(len(rows)) if rows.precision is None else np.sqrt(rows.precision)
    offset, y = 0.0 if rows.offset is None else rows.offset[:, 0], scale * rows.y[:, 0]
    weight = rows.row_weights
    centre, std = scale * (mean + offset), scale * np.sqrt(variance)
    peak, width = likelihood.peak(y)
    fraction = std**2 / (std**2 + width**2 / weight)
    compromise = centre + fraction * (peak - centre)
    if likelihood.is_log_concave:
        mode, mode_std = _find_mode(likelihood, y, weight, centre, std**2, compromise)
        f, widths = mode + mode_std * _MODE_NODES[:, None], mode_std * _MODE_WIDTHS[:, None]
    else:  # There may be a mode at the cavity, at the observation, or between them.
        peak_std = width / np.sqrt(weight)
        grids = (centre, std), (peak, 2 * peak_std), (compromise, np.sqrt(fraction) * peak_std)
        f = np.sort(np.vstack([m + s * _UNIFORM_NODES[:, None] for m, s in grids]), axis=0)
        widths = np.gradient(f, axis=0)
    value, grad_f, grad_parameters = likelihood.log_density(y, f)
    log_mass = weight * value - 0.5 * ((f - centre) / std) ** 2
    mass = np.exp(log_mass - (max_log_mass := log_mass.max(axis=0))) * widths + 1e-300
    mass /= (total := mass.sum(axis=0))
    tilted_mean, slope = (mass * f).sum(axis=0), weight * (mass * grad_f).sum(axis=0)
    f -= tilted_mean
    moment = mass * f
    precision = -weight * (moment * grad_f).sum(axis=0) / ((moment * f).sum(axis=0) + 1e-300)
    # An outlier's precision is negative. The lower bound keeps its pseudo-observation near y.
    max_shift = np.abs(peak - tilted_mean) + 3 * width
    precision = np.maximum(precision, np.abs(slope) / max_shift + 1e-6 / (std**2 + width**2))
    pseudo_y, precision = (tilted_mean + slope / precision) / scale - offset, scale**2 * precision
    log_normalizer = max_log_mass + np.log(total / std) - LOG_2PI / 2 + weight * np.log(scale)
    return _Sites(
        pseudo_y,
        precision,
        log_normalizer - _compute_normal_log_density(pseudo_y - mean, variance + 1 / precision),
        np.array([[(mass * grad).sum(axis=0) @ weight for grad in grad_parameters]]),
    )


def _match_censored(
    likelihood: CensoredGaussian, rows: Dataset, mean: Array, variance: Array
) -> _Sites:
    """The moments have a closed form. A row of weight w is w copies, with equal sites."""
    weight, unit_rows = rows.row_weights, replace(rows, weight=None)
    noise, other_copies = likelihood.compute_noise_variance(unit_rows), np.maximum(weight - 1, 0)
    copy_mean, copy_variance = mean, variance
    for _ in range(_MAX_ITERATIONS):
        total = copy_variance + noise
        value, slope, curvature = likelihood.compute_marginals(unit_rows, copy_mean, total)
        curvature = np.maximum(curvature, 1e-8 / total)
        site_y = copy_mean + slope / curvature
        site_variance = np.maximum(1 / curvature - copy_variance, noise)
        gain = other_copies * variance / (other_copies * variance + site_variance)
        change = mean + gain * (site_y - mean) - copy_mean
        if (change**2 <= _TOLERANCE**4 * total).all() and np.allclose(
            (1 - gain) * variance + noise, total, _TOLERANCE**2, 0
        ):
            break
        copy_mean, copy_variance = copy_mean + change, (1 - gain) * variance
    excess = weight * (value - _compute_normal_log_density(site_y - copy_mean, 1 / curvature))
    excess -= 0.5 * ((weight - 1) * (LOG_2PI + np.log(site_variance)) + np.log(weight))
    grad_variance = 0.5 * weight * (slope**2 - curvature) @ unit_rows.relative_noise_variance
    gradient = np.array([[2 * likelihood.noise_std * grad_variance]])
    return _Sites(site_y, weight / site_variance, excess, gradient)


def match_moments(
    likelihood: Likelihood, data: Dataset, mean: Array, variance: Array
) -> SiteApproximation:
    """`mean` and `variance` are the (rows,) cavities'."""
    variance = np.maximum(variance, 1e-12)

    def match_block(rows: slice) -> _Sites:
        if isinstance(likelihood, CensoredGaussian):
            return _match_censored(likelihood, data[rows], mean[rows], variance[rows])
        return _match_by_quadrature(likelihood, data[rows], mean[rows], variance[rows])

    blocks = map_parallel(match_block, split_rows(len(data), _ROWS_PER_BLOCK))
    y, precision, excess, gradient = map(np.concatenate, zip(*blocks, strict=True))
    rows = Dataset(data.X, y[:, None], precision=precision)
    return SiteApproximation(rows, float(excess.sum()), gradient.sum(axis=0))


def compute_log_normalizers(
    likelihood: Likelihood, y: Array, weight: Array, mean: Array, variance: Array
) -> Array:
    """Return log ∫ p(y | f)^weight N(f | mean, variance) df, for (rows,) arrays."""
    variance = np.maximum(variance, 1e-12)

    def integrate_block(block: slice) -> Array:
        rows = Dataset(y[block, None], y[block, None], weight=weight[block])
        sites = _match_by_quadrature(likelihood, rows, mean[block], variance[block])
        total = variance[block] + 1 / sites.precision
        return np.asarray(sites.excess + _compute_normal_log_density(sites.y - mean[block], total))

    return np.concatenate(map_parallel(integrate_block, split_rows(len(y), _ROWS_PER_BLOCK)))
