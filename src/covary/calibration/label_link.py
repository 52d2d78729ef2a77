"""Class probabilities from a regression on 0/1 labels.

Regression reuses one factorisation for all classes and supports Vecchia, but its predictions are
not probabilities. A softmax link, fitted on held-out training rows, converts them.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy import linalg, special

from covary.calibration.logistic import Logistic
from covary.calibration.regression import Expansion, build_spline_basis, fit_penalized
from covary.compute import Array
from covary.compute.threads import map_parallel, split_rows, sum_parallel

_KNOTS = np.array([-0.2, -0.03, 0.0, 0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0, 1.2])
_PRIOR_SLOPE = 4.0  # The derivative of the log odds at p = 0.5, used as the prior mean.
_MONOTONE_PRECISION = 100.0
_SCORES_PER_BLOCK = 8192


@dataclass(frozen=True)
class LabelLink:
    """A class's score is a piecewise-linear function of its prediction, interacting with the
    variance and with the class's frequency.

    Attributes
    ----------
    log_variance : the 1%, 50% and 99% quantiles of the log variance in the calibration rows.
    base_rates : each class's frequency, to which probabilities revert far from the data.
    logistic : optional; its log probabilities, times `logistic_weight`, are added to the scores.
    """

    weights: Array
    log_variance: Array
    base_rates: Array
    logistic: Logistic | None = None
    logistic_weight: float = 0.0

    def compute_offsets(self, X: Array) -> Array:
        """Return the score offsets from `logistic`, with shape (n_rows, n_classes or 1)."""
        if self.logistic is None:
            return np.zeros((len(X), 1))
        return self.logistic_weight * self.logistic.compute_log_probabilities(X)

    def compute_probabilities(
        self, mean: Array, variance: Array, nearness: Array, offsets: Array
    ) -> Array:
        """Return (n_rows, n_classes) probabilities from the predictive `mean` and `variance`."""

        def compute_scores(rows: slice) -> Array:
            features = _build_features(
                mean[rows], variance[rows], self.log_variance, self.base_rates
            )
            return np.asarray(features[:, :, : len(self.weights)] @ self.weights)

        blocks = split_rows(len(mean), _SCORES_PER_BLOCK // len(self.base_rates))
        scores = offsets + np.concatenate(map_parallel(compute_scores, blocks))
        probabilities = special.softmax(scores, axis=1)
        shrunk: Array = self.base_rates + nearness * (probabilities - self.base_rates)
        return shrunk

    @classmethod
    def fit(
        cls,
        mean: Array,
        variance: Array,
        labels: Array,
        counts: Array,
        base_rates: Array,
        logistic: tuple[Logistic, Array] | None = None,
    ) -> LabelLink:
        """Fit the weights under a prior that keeps the score smooth and approximately linear.

        A penalty keeps it from falling as the prediction rises, as leave-one-out noise can suggest.

        `logistic` is an optional pair: a model, and its held-out log probabilities for these rows.
        """
        log_variance = np.quantile(np.log(variance), [0.01, 0.5, 0.99])
        features = _build_features(mean, variance, log_variance, base_rates)
        targets = expand_classes(labels)
        regression, logistic_log_probabilities = logistic or (None, np.zeros(targets.shape))
        features = np.concatenate([features, logistic_log_probabilities[:, :, None]], axis=2)
        # Smooth the labels by half a row per class, as in Platt scaling. Otherwise a small
        # separable sample would give probabilities of 0 and 1.
        error_rate = 0.5 / (targets @ (counts @ targets) + 1)[:, None]
        targets = (1 - error_rate) * targets + error_rate * (1 - targets) / (targets.shape[1] - 1)
        prior_mean = np.eye(features.shape[2])[0] * _PRIOR_SLOPE / 2
        precision = np.linalg.inv(_build_prior_covariance())
        blocks = split_rows(len(features), _SCORES_PER_BLOCK // 4 // targets.shape[1])

        increments = _build_increments(log_variance, base_rates)

        def expand_likelihood(weights: Array) -> Expansion:
            def sum_block(rows: slice) -> list[Any]:
                design, count = features[rows], counts[rows, None]
                flat_design = design.reshape(-1, design.shape[2])
                scores = (flat_design @ weights).reshape(design.shape[:2])
                scores -= scores.max(axis=1, keepdims=True)
                predicted = np.exp(scores)
                predicted /= (total := predicted.sum(axis=1, keepdims=True))
                scaled = flat_design * np.sqrt(count * predicted).reshape(-1, 1)
                averages = np.vecmat(predicted, design) * np.sqrt(count)
                return [
                    np.vdot(count * targets[rows], scores - np.log(total)),
                    (count * (targets[rows] - predicted)).ravel() @ flat_design,
                    scaled.T @ scaled - averages.T @ averages,
                ]

            value, gradient, hessian = sum_parallel(sum_block, blocks)
            violated = increments[increments @ weights < 0]
            penalty = _MONOTONE_PRECISION * violated.T @ violated
            shrinkage = penalty @ weights
            return value - weights @ shrinkage / 2, gradient - shrinkage, hessian + penalty

        weights = fit_penalized(expand_likelihood, precision, prior_mean=prior_mean)
        return cls(weights[:-1], log_variance, base_rates, regression, float(weights[-1]))


@cache
def _build_prior_covariance() -> Array:
    """Return the weights' prior covariance, in the order of `_build_features`.

    The score and each interaction have a slope and a smooth spline. The last entry is for
    `logistic_weight`.
    """
    offsets = np.subtract.outer(*[np.arange(len(_KNOTS))] * 2)
    curve = np.exp(-0.5 * (offsets / 1.5) ** 2) + 0.01 * (offsets == 0)
    return np.asarray(
        linalg.block_diag(20.0, curve, 0.5, 0.06 * curve, 0.5, 0.15 * curve, 0.1, 0.1)
    )


def _build_increments(log_variance: Array, base_rates: Array) -> Array:
    """Return the features' changes between knots, at the extreme variances and base rates."""
    mean, variance = np.tile(_KNOTS[:, None], (2, len(base_rates))), np.exp(log_variance[::2])
    features = _build_features(
        mean, variance.repeat(len(_KNOTS))[:, None], log_variance, base_rates
    )
    extremes = features[:, [base_rates.argmin(), base_rates.argmax()]].reshape(
        2, len(_KNOTS), 2, -1
    )
    increments = np.diff(extremes, axis=1).reshape(-1, features.shape[2])
    return np.column_stack([increments, np.zeros(len(increments))])


def expand_classes(columns: Array) -> Array:
    """Return one column per class, expanding a single binary column p to (1 − p, p)."""
    return np.hstack([1 - columns, columns]) if columns.shape[1] == 1 else columns


def _build_features(mean: Array, variance: Array, log_variance: Array, base_rates: Array) -> Array:
    mean, (low, middle, high) = expand_classes(mean), log_variance
    uncertainty = (np.clip(np.log(variance), low, high) - middle) / max(high - low, 0.1) * 4
    basis = np.concatenate(
        [np.clip(mean, -0.5, 1.5)[:, :, None], build_spline_basis(mean, _KNOTS)], axis=2
    )
    log_frequency = np.log(base_rates) - np.log(base_rates).mean()
    interactions = basis * uncertainty[:, :, None], basis * log_frequency[:, None]
    return np.concatenate([basis, *interactions, (uncertainty * log_frequency)[:, :, None]], axis=2)
