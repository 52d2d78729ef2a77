"""Fitting a numeric target's conformal calibration, to rows that the GP has not seen."""

from dataclasses import replace

import numpy as np

from covary.calibration.conformal import Conformal, fit_odds
from covary.calibration.distribution import TargetDistribution
from covary.core.dataset import Dataset
from covary.core.target_transform import IDENTITY
from covary.likelihoods.additive import NormalNoise
from covary.model.fitted import FittedGP

_MIN_ROWS = 19  # The fewest that guarantee a 90% interval.


def fit_conformal(fitted: FittedGP, rows: Dataset) -> FittedGP:
    """`rows` are in the target's units."""
    if not isinstance(fitted.likelihood, NormalNoise):
        raise ValueError(
            f"calibrate needs the Gaussian likelihood, not {type(fitted.likelihood).__name__}"
        )
    calibration, transform, y = fitted.calibration, fitted.transform or IDENTITY, rows.y[:, 0]
    if (y != transform.clip_to_bounds(y)).any():  # The rows disprove an inferred bound.
        transform = transform.drop_violated_bounds(y)
        fitted = replace(fitted, updated_transform=transform).replace_calibration(masses=None)
    masses, odds = fitted.calibration.masses, np.ones(2)
    is_at_bound = np.zeros((len(y), 2), dtype=bool)
    if masses and len(y):
        is_at_bound = transform.find_rows_at_bounds(y) & [bool(part) for part in masses.log_odds]
    if (count := np.sum(is_inside := ~is_at_bound.any(axis=1))) < _MIN_ROWS:
        condition = "a target that is not at a bound" if masses else "a target"
        raise ValueError(f"calibrate needs {_MIN_ROWS} rows with {condition}, and has {count}")
    fitted = fitted.replace_calibration(
        period=calibration.period and calibration.period.extend_to(rows.X)
    )
    f = fitted.predict_latent(rows.X)
    if masses:
        exposure = np.ones(len(y)) if rows.exposure is None else rows.exposure
        odds = fit_odds(f.offsets, is_at_bound, exposure if masses.has_exposure else None)
    unshifted = fitted.replace_calibration(conformal=Conformal.from_odds(odds))
    distribution = unshifted.build_distribution(f, rows.exposure)
    assert isinstance(distribution, TargetDistribution)
    inner = distribution.inner
    residuals = (transform(y) - inner.mean) / (inner.std() + 1e-300)
    return fitted.replace_calibration(
        conformal=Conformal.from_residuals(residuals[is_inside], odds)
    )
