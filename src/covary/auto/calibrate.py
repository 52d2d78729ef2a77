"""Predicting training rows as if they were held out, and fitting a `Calibration` to them."""

import math
from dataclasses import replace

import numpy as np

from covary.auto.conditioning import is_no_worse
from covary.auto.config import FitConfig
from covary.auto.observation import add_warp, find_point_masses, fit_distribution, remove_mean_bias
from covary.auto.thresholds import Thresholds
from covary.calibration import Calibration
from covary.calibration.drift import TrainingPeriod
from covary.calibration.held_out import HeldOut, sample_labelled_rows
from covary.calibration.label_link import LabelLink, expand_classes
from covary.calibration.logistic import Logistic
from covary.calibration.variance import (
    NoiseVarianceModel,
    compute_variance_ratio,
    select_columns,
)
from covary.compute import Array
from covary.core.dataset import Dataset
from covary.inference import Vecchia
from covary.inference.exact import ExactPosterior
from covary.inference.mixture import Mixture
from covary.inference.posterior import Moments, Posterior
from covary.inference.precision import WHITENING_MARGIN, select_precision
from covary.inference.propagation import PropagatedPosterior
from covary.model.fitted import FittedGP
from covary.training.context import FitContext


def calibrate_regression(config: FitConfig, fitted: FittedGP, context: FitContext) -> FittedGP:
    data, thresholds = fitted.posterior.data, config.thresholds
    if data is None or (data.censoring is not None and data.exposure is not None):
        return fitted
    has_enough_rows = len(data) >= thresholds.min_calibration_rows
    if not (has_enough_rows or fitted.transform):
        return fitted
    count = _count_held_out_rows(fitted.posterior, len(data), thresholds)
    indices = context.rng.choice(len(data), count, replace=False)
    held_out = _predict_held_out(config, fitted, indices)
    # A normal distribution is far off at a point mass, however few rows there are.
    has_enough_rows = has_enough_rows or find_point_masses(fitted, held_out.rows).sum() > math.sqrt(
        count
    )
    if has_enough_rows and data.censoring is not None:
        fitted, held_out = add_warp(fitted, held_out)
    if has_enough_rows:
        columns = select_columns(held_out, fitted.scales.std)
        if not config.group_count:  # A new group's errors do not show the noise within it.
            fitted, held_out = _add_noise_model(fitted, held_out, columns, thresholds)
        if fitted.noise_model:
            context.add_note("The noise is heteroscedastic, so rows with less have more weight.")
        fitted = fit_distribution(_set_near_ratio(fitted, held_out), held_out, columns, context.rng)
        context.add_note("The predictive distribution is calibrated on held-out training rows.")
        if config.time_input is not None:
            period = TrainingPeriod.from_rows(data.X, config.time_input)
            fitted = fitted.replace_calibration(period=period)
    return remove_mean_bias(fitted, held_out)


def _predict_held_out(config: FitConfig, fitted: FittedGP, indices: Array) -> HeldOut:
    """Predict the rows at `indices` from all the others; with groups, from other groups' rows."""
    posterior, inflation = fitted.posterior, fitted.result.variance_inflation
    data = posterior.data
    assert data is not None
    if (group_input := config.select_group_input(data.X)) is None:
        return HeldOut.from_posterior(posterior, indices, inflation)
    gaussian = posterior.inner if isinstance(posterior, PropagatedPosterior) else posterior
    rows, thresholds, method = gaussian.data, config.thresholds, fitted.result.method
    assert rows is not None
    folds = np.unique(data.X[:, group_input], return_inverse=True)[1] % thresholds.group_folds
    options = {"is_default": True} if isinstance(method, Vecchia) else {}
    blocks = []
    for fold in np.unique(folds[indices]):
        others = rows[np.flatnonzero(folds != fold)]
        X = data.X[indices[folds[indices] == fold]]
        blocks.append(method.condition(gaussian.gp, others, **options).predict_moments(X))
    order = np.argsort(np.argsort(folds[indices], kind="stable"))
    moments = Moments(*(field[order] for field in Moments.from_blocks(blocks)))
    return HeldOut(posterior.gp, indices, data[indices], moments, inflation)


def _set_near_ratio(fitted: FittedGP, held_out: HeldOut) -> FittedGP:
    """Under a weak signal the data explain little even at the rows, which must not count as far."""
    prior_variance = fitted.compute_reference_variance(held_out.rows.X)
    ratio = float(np.quantile(compute_variance_ratio(held_out.moments, prior_variance), 0.99))
    return replace(fitted, calibration=Calibration(near_ratio=max(ratio, Calibration.near_ratio)))


def calibrate_labels(
    config: FitConfig,
    fitted: FittedGP,
    data: Dataset,
    context: FitContext,
    class_multipliers: Array | None = None,
) -> FittedGP:
    """`fitted` is a regression on the 0/1 labels of `data`.

    If the classes of `data` were sampled at different rates, `class_multipliers` undo that.
    """
    context.progress("Calibrating probabilities", 0, None)
    count = _count_held_out_rows(fitted.posterior, len(data), config.thresholds)
    indices, sampling_weights = sample_labelled_rows(data, count, context.rng)
    held_out = _predict_held_out(config, fitted, indices)
    fitted = _set_near_ratio(fitted, held_out)
    latent = fitted.calibrate_moments(held_out.rows.X, held_out.moments)
    variance = latent.variance + (fitted.target_scale * fitted.gp.gaussian.noise_std) ** 2
    if class_multipliers is not None:
        weight = data.apply_weights(expand_classes(data.y) @ class_multipliers)
        data = replace(data, weight=weight, copies=data.copy_counts)
    counts = data[indices].apply_weights(sampling_weights)
    base_rates = np.average(expand_classes(data.y), 0, data.weight)
    base_rates[base_rates == 0] = 0.5 / len(data)  # A stream's sample may miss a class.
    fitted.notes.append("Regressed on 0/1 labels, and calibrated that on held-out training rows.")
    rows = replace(data[indices], weight=counts, copies=data.copy_counts[indices])
    logistic = None if config.kernel else _fit_logistic(config, fitted, rows)
    link = LabelLink.fit(latent.mean, variance, rows.y, counts, base_rates, logistic)
    return fitted.replace_calibration(link=link)


def _count_held_out_rows(posterior: Posterior, row_count: int, thresholds: Thresholds) -> int:
    """An exact posterior gives every row's leave-one-out prediction at no further cost."""
    if isinstance(posterior, ExactPosterior | Mixture):
        return row_count
    affordable = 1 + int(thresholds.max_calibration_values / posterior.values_per_row)
    count = np.clip(row_count * thresholds.calibration_fraction, *thresholds.calibration_rows)
    return min(row_count, affordable, int(count))


def _add_noise_model(
    fitted: FittedGP, held_out: HeldOut, columns: Array, thresholds: Thresholds
) -> tuple[FittedGP, HeldOut]:
    """Condition an exact model again with each row's noise, unless that raises its error."""
    old = fitted.posterior
    if not isinstance(old, ExactPosterior | Mixture):
        return fitted, held_out
    if not (noise_model := NoiseVarianceModel.fit(held_out, columns, thresholds.min_noise_ratio)):
        return fitted, held_out
    assert old.data is not None
    rows = noise_model.set_precisions(old.data)
    precision = select_precision(old.gp, rows, WHITENING_MARGIN)
    members = [
        ExactPosterior.from_data(member.gp, rows, precision)
        for member in (old.members if isinstance(old, Mixture) else [old])
    ]
    new = replace(old, members=members) if isinstance(old, Mixture) else members[0]
    candidate = HeldOut.from_posterior(new, held_out.indices, held_out.variance_inflation)
    if not is_no_worse(*(part.weights * part.residuals**2 for part in (candidate, held_out))):
        return fitted, held_out
    result = replace(fitted.result, posterior=new)
    return replace(fitted, result=result, noise_model=noise_model), candidate


def _fit_logistic(
    config: FitConfig, fitted: FittedGP, rows: Dataset
) -> tuple[Logistic, Array] | None:
    """Regress on the most relevant numeric inputs. As in the GP, one copy of a row is held out."""
    ranked = np.argsort(-fitted.kernel.compute_relevance(fitted.scales.std), kind="stable")
    max_columns = int(config.thresholds.max_logistic_columns / math.sqrt(rows.y.shape[1]))
    if not len(columns := np.sort(ranked[~np.isin(ranked, config.categorical)][:max_columns])):
        return None
    return Logistic.fit(rows, columns, rows.apply_weights(1 / rows.copy_counts))
