"""The background rows that effects and contributions average over, and their weighted subsets."""

from typing import Any, NamedTuple

import numpy as np

from covary.compute import Array
lazy from covary.estimators.base import GPEstimator

MAX_ROWS = 4000
_CANDIDATE_COUNT, _MAX_KERNEL_COLUMNS, _MAX_KERNEL_OUTPUTS = 600, 12, 4
_PREDICTION_WEIGHT, _RIDGE = 20.0, 0.05


def predict_encoded(model: GPEstimator, X: Array, member: int | None = None) -> Array:
    """Return (n_rows, n_targets or n_classes) predictions at the encoded rows `X`.

    With `member`, use only that member of each mixture.
    """
    gps = [
        fitted if member is None else fitted.members[member % len(fitted.members)]
        for fitted in model.gps_
    ]
    with model.computing():
        return np.hstack([fitted.predict_response(X) for fitted in gps])


class Background(NamedTuple):
    """Encoded rows `X` that represent `n_rows` rows, with `weights` that sum to 1."""

    X: Array
    weights: Array
    n_rows: int

    @classmethod
    def from_model(
        cls, model: GPEstimator, X: Array | None = None, max_rows: int = MAX_ROWS
    ) -> Background:
        """Subsample up to `max_rows` of the encoded rows `X`.

        `X` defaults to the training rows if the model stores them, and else to `sample_inputs_`.
        """
        weights = None
        if X is None:
            X, data = model.sample_inputs_, model.parts_[0].posterior.data
            if model.keeps_rows_ and data:
                X, weights = model.encoding_.assign_new_groups(data.X), data.weight
        indices = np.sort(np.random.default_rng(0).permutation(len(X))[:max_rows])
        weights = np.ones(len(indices)) if weights is None else weights[indices]
        return cls(X[indices], weights / weights.sum(), len(X))

    @classmethod
    def from_table(cls, model: Any, X: Any) -> Background:
        """Encode the user's table `X`, unless it is None, and subsample it."""
        return cls.from_model(model, None if X is None else model.encode(X))

    def select_quadrature_rows(
        self, model: GPEstimator, count: int, probe: Array | None = None
    ) -> Background:
        """Return `count` rows, weighted so that their averages approximate those over all rows.

        This is greedy Bayesian quadrature (Huszár and Duvenaud 2012). The kernel matches the
        averages of the prediction, and of low-order functions of the most important columns. The
        prediction is evaluated at `probe`: the rows as the caller will modify them.
        """
        if len(self.X) <= count:
            return self
        values = predict_encoded(model, self.X if probe is None else probe)
        values = values[:, np.argsort(-values.std(axis=0), kind="stable")[:_MAX_KERNEL_OUTPUTS]]
        values = (values - self.weights @ values) / (
            values.std(axis=0) + 1e-9 * np.abs(values).max() + 1e-100
        )
        # The mean of a skewed prediction depends on its extremes, so those are all candidates.
        order, candidate_count = (
            np.argsort(-np.abs(values).max(axis=1)),
            max(_CANDIDATE_COUNT, 2 * count),
        )
        candidates = np.union1d(
            order[: candidate_count // 6], order[:: 1 + len(order) // candidate_count]
        )
        K = self._compute_kernel(model, values, candidates)
        selected = _select_pivots(K[:, candidates], K @ self.weights, count)
        K_selected = K[selected][:, candidates[selected]] + _RIDGE * np.eye(count)
        weights = np.linalg.solve(K_selected, K[selected] @ self.weights)
        return Background(self.X[candidates[selected]], weights / weights.sum(), self.n_rows)

    def _compute_kernel(self, model: GPEstimator, values: Array, candidates: Array) -> Array:
        """Return the quadrature kernel matrix, with shape (n_candidates, n_rows)."""

        def compute_similarity(column: Array, is_ordered: bool) -> Array:
            _, codes, counts = np.unique(column, axis=0, return_inverse=True, return_counts=True)
            if not is_ordered:
                return np.asarray(codes[candidates, None] == codes)
            ranks = ((np.cumsum(counts) - counts / 2) / len(codes))[codes].astype(np.float32)
            return np.asarray(1 - np.abs(ranks[candidates, None] - ranks))

        importances, K = (
            model.feature_importances_,
            np.ones((len(candidates), len(values)), np.float32),
        )
        for i in np.argsort(-importances, kind="stable")[:_MAX_KERNEL_COLUMNS]:
            if (column := model.columns_[i]).inputs:
                similarity = compute_similarity(
                    self.X[:, model.encoding_.slices[i]], column.kind != "category"
                )
                K *= 1 + np.float32(min(2 * np.sqrt(importances[i]), 1)) * (
                    similarity - np.float32(1)
                )
        K += sum(compute_similarity(output, True) for output in values.T) / values.shape[1]
        return np.asarray(K + _PREDICTION_WEIGHT * (1 + values[candidates] @ values.T))


def _select_pivots(K: Array, kernel_means: Array, count: int) -> list[int]:
    """Return `count` Cholesky pivots of `K`, chosen greedily to explain `kernel_means`."""
    L, residual_variances, kernel_means = (
        np.zeros((count, len(K))),
        K.diagonal() + _RIDGE,
        kernel_means.copy(),
    )
    pivots: list[int] = []
    for i in range(count):
        gains = kernel_means**2 / residual_variances
        gains[pivots] = -1.0
        pivots.append(pivot := int(gains.argmax()))
        L[i] = (K[pivot] - L[:i, pivot] @ L[:i]) / np.sqrt(residual_variances[pivot])
        kernel_means -= L[i] * (kernel_means[pivot] / np.sqrt(residual_variances[pivot]))
        residual_variances = np.maximum(residual_variances - L[i] ** 2, _RIDGE)
    return pivots
