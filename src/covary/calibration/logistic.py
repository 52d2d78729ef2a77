"""One-versus-rest logistic regression, with approximate leave-one-out predictions.

A regression on 0/1 labels is most accurate where the classes overlap. If the log odds are nearly
linear, logistic regression is much more accurate at extreme probabilities, and for a rare class.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from covary.calibration.regression import Expansion, expand_linear, fit_penalized
from covary.compute import Array
from covary.compute.threads import map_parallel
from covary.core.dataset import Dataset
from covary.kernels import Asinh, Linear

# Prior variances in log odds: of the intercept, and of the sum of all the columns' terms.
_INTERCEPT_VARIANCE, _TOTAL_VARIANCE = 100.0, 16.0


@dataclass(frozen=True)
class Logistic:
    """`coefficients`, (1 + n_columns, n_labels), apply to `columns` transformed by `scaling`."""

    columns: Array
    scaling: Asinh
    coefficients: Array

    def compute_log_probabilities(self, X: Array) -> Array:
        """Return (n_rows, n_classes) log probabilities, unnormalised for over two classes."""
        design = _build_design(self.scaling, X[:, self.columns])
        return _to_log_probabilities(design @ self.coefficients)

    @classmethod
    def fit(cls, rows: Dataset, columns: Array, removed_weight: Array) -> tuple[Logistic, Array]:
        """Return the model, and each row's log probabilities with `removed_weight` held out."""
        X, weights = rows.X[:, columns], rows.row_weights
        scaling = Asinh(Linear(), reach=3.0).initialize_from_data(X, rows.y)
        design = _build_design(scaling, X)
        fits = map_parallel(
            lambda y: _fit_class(design, y, weights, removed_weight), list(rows.y.T)
        )
        coefficients, log_odds = map(np.column_stack, zip(*fits, strict=True))
        return cls(columns, scaling, coefficients), _to_log_probabilities(log_odds)


def _build_design(scaling: Asinh, X: Array) -> Array:
    return np.column_stack([np.ones(len(X)), scaling.transform_inputs(X)])


def _to_log_probabilities(log_odds: Array) -> Array:
    class_log_odds = np.hstack([-log_odds, log_odds]) if log_odds.shape[1] == 1 else log_odds
    return np.asarray(special.log_expit(class_log_odds))


def _fit_class(
    design: Array, y: Array, weights: Array, removed_weight: Array
) -> tuple[Array, Array]:
    """Return the mode, and each row's leave-one-out log odds, as in Rad and Maleki (2020)."""
    column_count = design.shape[1] - 1
    precision = np.diag([1 / _INTERCEPT_VARIANCE, *[column_count / _TOTAL_VARIANCE] * column_count])

    def expand_rows(log_odds: Array) -> Expansion:
        p = special.expit(log_odds)
        return y * log_odds + special.log_expit(-log_odds), y - p, p * (1 - p)

    start = np.zeros(len(precision))
    start[0] = special.logit((weights @ y + 0.5) / (weights.sum() + 1))
    expand_likelihood = expand_linear(design, weights, expand_rows)
    mode = fit_penalized(expand_likelihood, precision, start=start)
    covariance = np.linalg.inv(expand_likelihood(mode)[2] + precision)
    _, gradients, curvatures = expand_rows(log_odds := design @ mode)
    leverage = removed_weight * np.vecdot(design @ covariance, design)
    return mode, log_odds - leverage * gradients / np.maximum(1 - curvatures * leverage, 1e-6)
