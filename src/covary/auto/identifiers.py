"""Numeric columns whose values name things, such as firms or routes."""

import math

import numpy as np

from covary.auto.thresholds import Thresholds
from covary.compute import Array
from covary.kernels import Warped


def compute_between_variance(labels: Array, y: Array) -> float:
    """Return the variance of the targets less that within categories, as in a one-way analysis."""
    _, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    means = np.column_stack([np.bincount(codes, target) / counts for target in y.T])
    within = ((y - means[codes]) ** 2).mean(axis=1).sum() / max(len(y) - len(counts), 1)
    return float(y.var(axis=0).mean() - within) if len(counts) < len(y) / 2 else 0.0


def is_unordered(x: Array, y: Array, thresholds: Thresholds) -> bool:
    """Whether whole numbers act as names: their mean targets differ, but not less if adjacent."""
    if (x != np.round(x)).any():
        return False
    _, codes, counts = np.unique(x, return_inverse=True, return_counts=True)
    if not thresholds.min_identifier_values <= len(counts) < len(x) / 2:
        return False
    # Ranks resist outliers.
    y = np.column_stack([np.sort(t).searchsorted(t) / len(t) for t in y.T])
    means = np.column_stack([np.bincount(codes, target) / counts for target in y.T])
    between, total = compute_between_variance(x, y), y.var(axis=0).mean()
    sampling_variance = (total - between) * np.mean(1 / counts)
    nugget = np.mean(np.diff(means, axis=0) ** 2) / 2 - sampling_variance
    standard_error = sampling_variance * math.sqrt(3 / len(counts))
    return bool(
        nugget > thresholds.min_identifier_roughness * between + 3 * standard_error
        and between > thresholds.min_identifier_variance * total
    )


def may_be_identifier(X: Array, column: int, categories: list[int]) -> bool:
    """Whether a column's numbers recur, and group the rows in a way that no category does.

    On few values, `Warped` has a segment between each pair, which unlike equality interpolates.
    """
    values, value_codes = np.unique(X[:, column], return_inverse=True)

    def is_renaming(category: Array) -> bool:
        categories, codes = np.unique(category, return_inverse=True)
        return (
            len(categories) == len(values) == len(np.unique(value_codes * len(categories) + codes))
        )

    return Warped.segments + 1 < len(values) < len(X) / 2 and not any(
        map(is_renaming, X.T[categories])
    )
