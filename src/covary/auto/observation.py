"""Fitting a numeric target's predictive distribution to its held-out predictions."""

from dataclasses import replace

import numpy as np

from covary.calibration.additive import stack_predictors
from covary.calibration.distribution import TargetDistribution
from covary.calibration.held_out import HeldOut
from covary.calibration.imputation import Imputer
from covary.calibration.mean_shift import fit_mean_shift
from covary.calibration.point_masses import (
    PointMasses,
    expose_rates,
    fit_location,
    fit_log_odds,
    fit_log_rate,
)
from covary.calibration.shape import ResidualShape
from covary.calibration.variance import VarianceCalibrator
from covary.calibration.warp import fit_warp
from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.target_transform import IDENTITY
from covary.distributions import Distribution
from covary.model.fitted import FittedGP, Latent


def restore_targets(fitted: FittedGP, X: Array, values: Array) -> Array:
    """Return standardized (rows,) `values` at `X` in the target's units, without clipping."""
    z = fitted.gp.evaluate_mean(X)[:, 0] + fitted.target_scale * values
    return fitted.transform.apply_inverse(z) if fitted.transform else np.asarray(z)


def add_warp(fitted: FittedGP, held_out: HeldOut) -> tuple[FittedGP, HeldOut]:
    """Warp a censored target's transform. Also return `held_out` with its targets warped."""
    rows, scale = held_out.rows, fitted.target_scale
    prior_mean, y = fitted.gp.evaluate_mean(rows.X), restore_targets(fitted, rows.X, rows.y[:, 0])
    z, mean = ((prior_mean + scale * values)[:, 0] for values in (rows.y, held_out.moments.mean))
    warp = fit_warp(held_out, z, mean, scale * np.sqrt(held_out.variances))
    transform = replace(fitted.transform or IDENTITY, warp=warp)
    rows = replace(rows, y=(transform(y)[:, None] - prior_mean) / scale)
    return replace(fitted, updated_transform=transform), replace(held_out, rows=rows)


def find_point_masses(fitted: FittedGP, rows: Dataset) -> Array:
    """Return a (rows, 2) mask of the rows that tie at each bound, if several others do not."""
    transform = fitted.transform or IDENTITY
    is_at_bound = transform.find_rows_at_bounds(restore_targets(fitted, rows.X, rows.y[:, 0]))
    is_at_bound &= rows.is_observed[:, None]
    is_at_bound &= rows.copy_counts @ is_at_bound > 1
    return np.asarray(is_at_bound & (len(rows) - is_at_bound.sum() > 1))


def fit_distribution(
    fitted: FittedGP, held_out: HeldOut, columns: Array, rng: np.random.Generator
) -> FittedGP:
    """Fit the continuous part's location, variance and shape, and then any point masses."""
    rows, (mean, variance, _) = held_out.rows, held_out.moments
    # Among repeated rows, a leave-one-out mean reveals its own target. Jitter hides that.
    jitter = np.sqrt(variance) / 4 * rng.standard_normal(mean.shape)
    moments = held_out.moments._replace(mean=mean + jitter)
    noise = fitted.gp.normal_noise.noise_std**2 * fitted.compute_noise_factor(rows.X)
    all_predictors = stack_predictors(rows.X[:, columns], moments, noise)
    is_at_bound = find_point_masses(fitted, rows)
    inside = ~is_at_bound.any(axis=1)
    predictors, weights = all_predictors[inside], held_out.weights[inside]
    std, imputer = np.sqrt(held_out.variances[inside]), None
    residuals, log_rate = held_out.residuals[inside], None
    if rows.exposure is not None and not inside.all():
        log_rate = fit_log_rate(columns, all_predictors, ~inside, held_out.weights, rows.exposure)
        rates = np.exp(log_rate.evaluate_sum(all_predictors))[:, None]
        # Each positive total becomes an estimate of the mean per unit, of about equal precision.
        excess = rows.exposure / expose_rates(rates, rows.exposure)[1] - 1
        y = restore_targets(fitted, rows.X, rows.y[:, 0])
        residuals += (excess * y / fitted.target_scale)[inside]
        std = np.sqrt(variance[:, 0] + noise)[inside]
    z = thresholds = residuals / std
    if rows.censoring is not None:
        imputer = Imputer(rows.censoring[inside], rng.random(len(z)))
        z = imputer.impute_normal(thresholds)
    masses = None
    if not inside.all():
        location, scale, shifts = fit_location(columns, predictors, z * std, weights)
        masses = PointMasses([log_rate, None], location, scale, log_rate is not None)
        z, thresholds = z - shifts / std, thresholds - shifts / std
    nearness = fitted.compute_nearness(rows.X, held_out.moments)[inside]
    calibrator, factors = VarianceCalibrator.fit(columns, predictors, z**2, weights, nearness)
    calibration = replace(fitted.calibration, variance=calibrator, masses=masses)
    latent = replace(fitted, calibration=calibration).calibrate_moments(rows.X, moments)
    arguments = z / np.sqrt(factors), latent.mean[inside, 0], weights
    calibration = replace(
        calibration,
        shape=imputer.fit_shape(thresholds / np.sqrt(factors), *arguments)
        if imputer
        else ResidualShape.fit(*arguments),
        mean_range=np.array([latent.mean.min(), latent.mean.max()]),
    )
    fitted = replace(fitted, calibration=calibration)
    return _add_log_odds(fitted, latent, all_predictors, is_at_bound, held_out.weights)


def _add_log_odds(
    fitted: FittedGP, latent: Latent, predictors: Array, is_at_bound: Array, weights: Array
) -> FittedGP:
    """Complete any point masses, whose continuous part `fitted` already has."""
    if (masses := fitted.calibration.masses) is None or masses.has_exposure:
        return fitted
    distribution, log_odds = fitted.build_distribution(latent), list(masses.log_odds)
    assert isinstance(distribution, TargetDistribution)
    for side in np.flatnonzero(is_at_bound.any(axis=0)).tolist():
        rows = ~is_at_bound[:, 1 - side]
        log_odds[side] = fit_log_odds(
            masses.location.columns,
            predictors[rows],
            is_at_bound[rows, side],
            weights[rows],
            distribution.clipped_probabilities[side, rows],
        )
    return fitted.replace_calibration(masses=replace(masses, log_odds=log_odds))


def remove_mean_bias(fitted: FittedGP, held_out: HeldOut) -> FittedGP:
    """Add a mean shift to the calibration, against the bias of a transform, bounds or weights."""
    rows = held_out.rows
    if rows.censoring is not None or rows.exposure is not None:
        return fitted
    if fitted.transform is None:
        if rows.weight is None:
            return fitted
        # Between heavy rows the GP follows the light ones, in proportion to the weights' variance.
        weights, copies = rows.weight, rows.copy_counts
        inequality = 1 - weights.sum() ** 2 / (copies.sum() * (weights**2 / copies).sum())
        bias = fitted.target_scale * inequality * np.average(held_out.residuals, weights=weights)
        shift = np.array([[0.0], [bias]])
        return fitted.replace_calibration(mean_shift=shift)
    latent = fitted.calibrate_moments(held_out.rows.X, held_out.moments)

    def predict_shifted(shift: Array) -> Distribution:
        return fitted.build_distribution(latent._replace(mean=latent.mean + shift[:, None]))

    std = fitted.build_transformed_predictive(latent).std()
    shift = fit_mean_shift(
        held_out, restore_targets(fitted, rows.X, rows.y[:, 0]), std, predict_shifted
    )
    return fitted.replace_calibration(mean_shift=shift)
