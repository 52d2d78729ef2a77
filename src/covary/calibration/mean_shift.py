"""Removing the bias that a target's transform and bounds put in the predictive mean."""

from collections.abc import Callable

import numpy as np

from covary.calibration.held_out import HeldOut
from covary.calibration.regression import (
    Expansion,
    build_spline_basis,
    expand_linear,
    fit_penalized,
)
from covary.compute import Array
from covary.distributions import Distribution

_KNOT_QUANTILES = (0.02, 0.15, 0.5, 0.85, 0.98)
_PRIOR_STD = 0.3  # Of a shift, in standard deviations of the transformed predictions.


def fit_mean_shift(
    held_out: HeldOut, y: Array, std: Array, predict_shifted: Callable[[Array], Distribution]
) -> Array:
    """Return knots in the posterior mean, and the shift at each that makes the mean of `y` right.

    The GP is fitted to targets that are already clipped at any bound, so clipping its predictions
    raises their mean. An imperfect power biases it too.

    `y` is the held-out targets in their own units, and `std` is that of their transformed
    predictions. `predict_shifted` takes a (rows,) shift in the transformed mean.
    """
    posterior_mean = held_out.moments.mean[:, 0]
    knots = np.unique(np.quantile(posterior_mean, _KNOT_QUANTILES))
    design = build_spline_basis(posterior_mean, knots)
    # Under heteroscedastic noise, the bias is greatest where the standard deviation is.
    log_std, step = np.log(std), 1e-3 * float(np.median(std))
    knot_stds = np.exp((log_std @ design + np.median(log_std)) / (design.sum(axis=0) + 1))
    # Inverse-variance weights would leave the highest predictions most of their bias. So only the
    # widest 5%, such as those at outlying inputs, are downweighted.
    widths = predict_shifted(np.zeros(len(y))).std() + 1e-150
    capped = np.minimum(widths, np.quantile(widths, 0.95))
    weights = held_out.rows.apply_weights((capped / widths / capped.mean()) ** 2)

    def expand_rows(shift: Array) -> Expansion:
        mean = predict_shifted(shift).mean
        slopes = (predict_shifted(shift + step).mean - mean) / step
        return -0.5 * (y - mean) ** 2, slopes * (y - mean), slopes**2

    precision = np.diag((_PRIOR_STD * knot_stds) ** -2)
    return np.stack([knots, fit_penalized(expand_linear(design, weights, expand_rows), precision)])
