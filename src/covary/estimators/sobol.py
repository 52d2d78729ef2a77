"""Sobol indices of a model's posterior draws."""

from collections.abc import Callable, Sequence

import numpy as np
lazy from scipy.stats import kstest
lazy from scipy.stats.qmc import Sobol

from covary.compute import Array
from covary.estimators.background import Background
from covary.estimators.columns import Column

DRAW_COUNT, MAX_COLUMNS = 64, 200
_PREDICTION_BUDGET, _MIN_POINTS = 12_000, 256
_UNIFORMITY_SIGNIFICANCE = 0.001


def _sample_marginal(column: Column, values: Array, weights: Array, uniform: Array) -> Array:
    """Map `uniform` samples to a column's marginal distribution, with shape (n_samples, n_inputs).

    Distinct values that pass a uniformity test are treated as uniform. Simulator designs usually
    are, and the random spacing of a few hundred points would change an index by as much as 0.05.
    """
    is_observed = ~np.isnan(values).any(axis=1)
    values, weights = (
        (values[is_observed], weights[is_observed]) if is_observed.any() else (values, weights)
    )
    order, n = np.lexsort(values.T[::-1]), len(values)
    if column.kind == "number" and values.shape[1] == 1 and len(np.unique(values)) == n > 1:
        margin = np.ptp(values) / (n - 1) / 2
        low, width = values.min() - margin, np.ptp(values) + 2 * margin
        if kstest(values[:, 0], "uniform", (low, width)).pvalue > _UNIFORMITY_SIGNIFICANCE:
            return np.asarray(low + width * uniform[:, None])
    edges = np.cumsum(weights[order])
    return np.asarray(values[order[np.searchsorted(edges[:-1] / edges[-1], uniform)]])


def compute_indices(
    functions: Callable[[Array], Array],
    background: Background,
    columns: Sequence[Column],
    slices: Sequence[slice],
    rng: np.random.Generator,
) -> Array:
    """Return first-order and total indices, as (2, columns, ...), of (rows, ...) `functions`.

    The estimators are Saltelli's (2010) and Jansen's (1999), on Sobol' points.
    """
    used = [i for i, column in enumerate(columns) if column.inputs]
    if len(used) > MAX_COLUMNS:
        raise ValueError(
            f"sensitivity takes up to {MAX_COLUMNS} columns, and this model has {len(used):,}; "
            "see feature_importances_"
        )
    power = int(np.log2(max(_PREDICTION_BUDGET / (len(used) + 2), _MIN_POINTS)))
    uniform = Sobol(2 * len(used), rng=rng).random_base2(power).T.reshape(2, len(used), -1)
    A, B = np.resize(background.X, (2, 2**power, background.X.shape[1]))
    for i, column_uniform in zip(used, np.swapaxes(uniform, 0, 1), strict=True):
        draws = _sample_marginal(
            columns[i], background.X[:, slices[i]], background.weights, column_uniform.ravel()
        )
        A[:, slices[i]], B[:, slices[i]] = np.split(draws, 2)
    f_A, f_B = functions(A), functions(B)
    f_pooled, partial_variances = (
        np.concatenate([f_A, f_B]),
        np.zeros((2, len(columns), *f_A.shape[1:])),
    )
    for i in used:
        mixed = A.copy()
        mixed[:, slices[i]] = B[:, slices[i]]
        change = functions(mixed) - f_A
        partial_variances[:, i] = (
            np.mean((f_B - f_pooled.mean(axis=0)) * change, 0),
            np.mean(change**2, 0) / 2,
        )
    return np.asarray(np.clip(partial_variances / (f_pooled.var(axis=0) + 1e-300), 0, 1))
