"""Additive spline regressions on what is known of a row before its target is."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from covary.calibration.regression import (
    Expansion,
    build_spline_basis,
    expand_linear,
    fit_penalized,
)
from covary.compute import Array
from covary.core.splines import SplineSum
from covary.inference.posterior import Moments

_KNOT_QUANTILES = np.array([0.02, 0.2, 0.4, 0.6, 0.8, 0.98])
_INTERCEPT_STD, _INITIAL_STD = 10.0, 0.5
# Added to each spline's degrees of freedom, so that a weak effect gets no variance.
_SPARSITY = 1.0
_ROUND_COUNT, _UPDATES_PER_ROUND = 2, 4


def _build_prior_factor() -> Array:
    """Return F such that a spline's values at its knots have the prior covariance F Fᵀ."""
    position = np.linspace(-1, 1, len(_KNOT_QUANTILES))
    covariance = np.outer(position, position) + 0.02 * np.eye(len(position))
    covariance += 0.5 * np.exp(-0.5 * (np.subtract.outer(position, position) / 0.5) ** 2)
    return np.linalg.cholesky(covariance)


_PRIOR_FACTOR = _build_prior_factor()


@dataclass(frozen=True)
class AdditiveSplines:
    """A sum of linear splines, each constant beyond its outer knots.

    Attributes
    ----------
    columns : the indices of the inputs among its predictors.
    knots, values : (predictors, knots) arrays
    limits : the range of the sum on the rows that it was fitted to, to which it is clipped.
    """

    columns: Array
    knots: Array
    values: Array
    limits: Array

    @cached_property
    def _splines(self) -> SplineSum:
        return SplineSum(self.knots, self.values)

    def evaluate_sum(self, predictors: Array) -> Array:
        clipped: Array = np.maximum(self._splines(predictors), self.limits[0])
        np.minimum(clipped, self.limits[1], out=clipped)
        return clipped

    def add_constant(self, constant: float) -> Self:
        values = np.vstack([self.values[0] + constant, self.values[1:]])
        return replace(self, values=values, limits=self.limits + constant)

    @classmethod
    def fit_regression(
        cls,
        columns: Array,
        predictors: Array,
        weights: Array,
        expand_rows: Callable[[Array], Expansion],
        multipliers: Array | float = 1.0,
    ) -> tuple[Self, Array]:
        """Fit by penalised quasi-likelihood. Also return each row's leave-one-out value.

        `expand_rows` takes the (rows,) sum times `multipliers`. Each predictor's prior variance
        maximises the evidence (MacKay 1992), so a predictor that explains nothing drops out.
        """
        knots = np.quantile(predictors, _KNOT_QUANTILES, axis=0).T
        bases = map(build_spline_basis, predictors.T, knots, strict=True)
        whitened = np.column_stack([np.ones(len(weights)), *(b @ _PRIOR_FACTOR for b in bases)])
        design = whitened * np.reshape(multipliers, (-1, 1))
        variances, mode = np.full(len(knots), _INITIAL_STD**2), np.zeros(design.shape[1])

        def build_precision() -> Array:
            return np.diag(1 / np.append(_INTERCEPT_STD**2, variances.repeat(knots.shape[1])))

        scaled_weights = weights
        for _ in range(_ROUND_COUNT):
            expand_likelihood = expand_linear(design, scaled_weights, expand_rows)
            mode = fit_penalized(expand_likelihood, build_precision(), start=mode)
            _, slopes, curvatures = expand_rows(linear := design @ mode)
            dispersion = weights @ slopes**2 / (weights @ curvatures + 1e-300)
            scaled_weights = weights / max(dispersion, 0.25)
            _, gradient, hessian = expand_linear(design, scaled_weights, expand_rows)(mode)
            shift = gradient + hessian @ mode
            for _ in range(_UPDATES_PER_ROUND):
                covariance = np.linalg.inv(hessian + build_precision())
                mode = covariance @ shift
                squares, uncertain = (
                    part[1:].reshape(knots.shape).sum(axis=1)
                    for part in (mode**2, covariance.diagonal())
                )
                determined = knots.shape[1] - uncertain / variances
                variances = np.clip(squares / (determined + _SPARSITY), 1e-6, 100.0)
        slopes = slopes - curvatures * ((fitted := design @ mode) - linear)
        leverage = scaled_weights * np.vecdot(design @ covariance, design)
        held_out = fitted - leverage * slopes / np.maximum(1 - curvatures * leverage, 0.2)
        values = mode[1:].reshape(knots.shape) @ _PRIOR_FACTOR.T
        values[0] += mode[0]
        return cls(columns, knots, values, np.quantile(whitened @ mode, [0.005, 0.995])), held_out


def stack_predictors(X: Array, moments: Moments, noise: Array) -> Array:
    """Return the mean, the log variance, any roughness and X, as (rows, predictors)."""
    log_variance = np.log(moments.variance[:, :1] + noise[:, None])
    return np.concatenate((moments.mean[:, :1], log_variance, moments.roughness, X), axis=1)
