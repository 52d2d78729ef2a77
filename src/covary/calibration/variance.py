"""Heteroscedastic variances, by robust regression of squared held-out errors on splines."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from covary.calibration.additive import AdditiveSplines
from covary.calibration.held_out import HeldOut
from covary.calibration.regression import Expansion
from covary.compute import Array
from covary.core.dataset import Dataset
from covary.inference.posterior import Moments

NEAR_FRACTION = 0.2
_MAX_COLUMNS, _ROWS_PER_COLUMN = 8, 100
_DEGREES_OF_FREEDOM = 8.0  # Of the Student-t likelihood, which bounds an outlier's influence.
_MAX_SQUARED_Z = 40.0  # The same bound for the level, which is a mean of squares.


@dataclass(frozen=True)
class NoiseVarianceModel(AdditiveSplines):
    """A factor on the noise variance, with which the posterior is conditioned."""

    def __call__(self, X: Array) -> Array:
        return np.asarray(np.exp(self.evaluate_sum(X.take(self.columns, 1))))

    def set_precisions(self, data: Dataset) -> Dataset:
        """Return the rows with the factor dividing their precisions."""
        precision = 1.0 if data.precision is None else data.precision
        return replace(data, precision=precision / self(data.X))

    @classmethod
    def fit(cls, held_out: HeldOut, columns: Array, min_ratio: float) -> Self | None:
        """Return None unless the 90th percentile of the factor is `min_ratio` times the 10th."""
        if not len(columns):
            return None
        expand_rows = _expand_student_t(held_out.squared_z_scores)
        X = held_out.rows.X[:, columns]
        model = cls.fit_regression(columns, X, held_out.weights, expand_rows)[0]
        low, high = np.quantile(model.evaluate_sum(X), [0.1, 0.9])
        return model if high - low >= np.log(min_ratio) else None


@dataclass(frozen=True)
class VarianceCalibrator(AdditiveSplines):
    """A factor on the predictive variance, from the inputs and the uncalibrated prediction."""

    def compute_factor(self, predictors: Array, nearness: Array) -> Array:
        """Return the (rows,) factor, which tends to 1 as `nearness` falls to 0."""
        # Held-out rows give no evidence on variances above theirs, so the factor fades there too.
        fade = np.exp(np.minimum(self.knots[1, -1] - predictors[:, 1], 0))
        factor: Array = np.exp(self.evaluate_sum(predictors) * fade * nearness)
        return factor

    @classmethod
    def fit(
        cls, columns: Array, predictors: Array, z2: Array, weights: Array, nearness: Array
    ) -> tuple[Self, Array]:
        """Regress the squared z-scores `z2`. Also return each row's leave-one-out factor."""
        model, log_factors = cls.fit_regression(
            columns, predictors, weights, _expand_student_t(z2), nearness
        )
        # A Student-t's scale is not a standard deviation, so the mean square sets the level.
        capped = np.minimum(z2 * np.exp(-log_factors), _MAX_SQUARED_Z)
        level = np.log(np.average(capped, weights=weights) + 1e-3)
        return model.add_constant(level), np.exp(log_factors + level * nearness)


def select_columns(held_out: HeldOut, input_std: Array) -> Array:
    """Return the indices of the most relevant numeric inputs, as many as the rows support."""
    kernel = held_out.gp.kernel
    categorical = {c for t in kernel.get_terms() if t.is_categorical for c in t.columns or ()}
    numeric = {c for t in kernel.get_terms() if not t.is_categorical for c in t.columns or ()}
    ranked = np.argsort(-kernel.compute_relevance(input_std), kind="stable")
    ranked = ranked[~np.isin(ranked, list(categorical - numeric))]
    return ranked[: min(_MAX_COLUMNS, len(held_out.rows) // _ROWS_PER_COLUMN)]


def compute_variance_ratio(moments: Moments, prior_variance: Array) -> Array:
    """Return the fraction of `prior_variance` that the data leave unexplained."""
    return np.asarray(moments.variance[:, 0] / np.maximum(prior_variance, 1e-300))


def _expand_student_t(z2: Array) -> Callable[[Array], Expansion]:
    """Return the log likelihood of a log factor on the variances, given the squared z-scores."""
    df, log_z2 = _DEGREES_OF_FREEDOM, np.log(z2 / _DEGREES_OF_FREEDOM + 1e-12)

    def expand_rows(log_factor: Array) -> Expansion:
        ratio = np.exp(np.minimum(log_z2 - log_factor, 100.0))
        fraction = ratio / (1 + ratio)
        values = -0.5 * (log_factor + (df + 1) * np.log1p(ratio))
        return values, 0.5 * ((df + 1) * fraction - 1), np.full(len(z2), 0.5 * df / (df + 3))

    return expand_rows
