"""A regressor's score: R², or for censored targets Harrell's concordance."""

from typing import Any

import numpy as np
lazy from sklearn.metrics import r2_score

from covary.compute import Array
from covary.compute.threads import map_parallel, split_rows
from covary.core.dataset import validate_row_values

_MAX_REFERENCE_ROWS = 2000  # Each row is compared with a random sample of this size.


def compute_discordances(
    y: Array, censoring: Array, predicted: Array, weights: Array | None = None
) -> Array:
    """Return a (rows,) loss whose weighted mean is 1 less the concordance. A tie counts as half.

    The losses are that mean plus each row's influence on it, so their variance gives its error.
    """
    weights = np.ones(len(y)) if weights is None else weights / weights.mean()
    references = np.random.default_rng(0).permutation(len(y))[:_MAX_REFERENCE_ROWS]
    # A censored value lies beyond its bound, so it is ordered against an equal observed one.
    ranks = 3 * np.unique(y, return_inverse=True)[1] + censoring
    low, high = np.where(censoring < 0, -np.inf, ranks), np.where(censoring > 0, np.inf, ranks)

    def count_pairs(rows: slice) -> Array:
        is_above, is_below = low[rows, None] > high[references], high[rows, None] < low[references]
        order = np.subtract(is_above, is_below, dtype=float)
        agreement = order * np.sign(predicted[rows, None] - predicted[references])
        return np.asarray(
            np.dot([np.abs(order), (np.abs(order) - agreement) / 2], weights[references])
        )

    comparable, discordant = np.hstack(map_parallel(count_pairs, split_rows(len(y), 256)))
    if not (total := np.mean(weights * comparable)):
        return np.full(len(y), 0.5)
    rate = np.mean(weights * discordant) / total
    return np.asarray(rate + 2 * (discordant - rate * comparable) / total)


def compute_concordance(y: Array, censoring: Array | None, predicted: Array, weights: Any) -> float:
    """Arrays are (rows,) or (rows, targets). Targets are averaged, and missing values omitted."""
    if len(y) != len(predicted):
        raise ValueError(f"X has {len(predicted):,} rows and y has {len(y):,}")
    weights = validate_row_values("sample_weight", 1.0 if weights is None else weights, len(y))
    arrays = y, np.zeros(y.shape) if censoring is None else censoring, predicted
    concordances = []
    for values, flags, means in np.stack([array.reshape(len(y), -1).T for array in arrays], axis=1):
        rows = ~np.isnan(values)
        losses = compute_discordances(values[rows], flags[rows], means[rows], weights[rows])
        concordances.append(1 - np.average(losses, weights=weights[rows]))
    return float(np.mean(concordances))


def compute_r2(observed: Array, predicted: Array, sample_weight: Any) -> float:
    """Targets are averaged, and missing values omitted."""
    if observed.ndim == 1 or not np.isnan(observed).any():
        return float(r2_score(observed, predicted, sample_weight=sample_weight))
    weights = np.broadcast_to(1.0 if sample_weight is None else sample_weight, len(observed))
    per_target = zip(observed.T, predicted.T, ~np.isnan(observed.T), strict=True)
    return float(
        np.mean(
            [
                r2_score(
                    y_true[is_observed], y_pred[is_observed], sample_weight=weights[is_observed]
                )
                for y_true, y_pred, is_observed in per_target
                if is_observed.sum() > 1
            ]
        )
    )
