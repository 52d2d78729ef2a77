"""Shapley values of a prediction, with absent columns sampled from background rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from covary.compute import Array
from covary.compute.memory import require_memory
from covary.compute.threads import split_rows
from covary.estimators.background import Background, predict_encoded
from covary.estimators.base import GPEstimator

BACKGROUND_ROWS, MAX_COLUMNS = 256, 300
_MAX_ROUNDS, _PILOT_STRIDE, _VALUES_PER_BLOCK = 6, 7, 4_000_000
_TOLERANCE = 0.005  # A standard error, as a fraction of the predictions' standard deviation.


def _generate_permutations(n_columns: int, count: int, round_index: int) -> Array:
    """Return `count` column permutations, as ranks with shape (count, n_columns).

    Each `round_index` shifts the ranks cyclically, so that every column's ranks are stratified.
    """
    ranks = np.random.default_rng(0).permuted(np.tile(np.arange(n_columns), (count, 1)), axis=1)
    return (ranks + round_index * max(n_columns // _MAX_ROUNDS, 1)) % n_columns


def _compute_marginal_contributions(
    predict: Callable[[Array], Array], X: Array, Z: Array, slices: Sequence[slice], ranks: Array
) -> Array:
    """Replace each row of `Z` with each row of `X`, column by column in `ranks` order and reversed.

    Return each column's marginal contribution, with shape (len(X), len(Z), n_columns, n_outputs).
    The average of the two orders is exact for all pairwise interactions.
    """
    d, input_ranks = len(slices), np.zeros((2 * len(Z), X.shape[1]), dtype=int)
    ranks = np.vstack([ranks, d - 1 - ranks])
    for input_slice, rank in zip(slices, ranks.T, strict=True):
        input_ranks[:, input_slice] = rank[:, None]
    is_from_X = input_ranks[:, None] < np.arange(1, d)[:, None]
    mixed = np.where(is_from_X, X[:, None, None], np.tile(Z, (2, 1))[:, None])
    values = predict(np.vstack([Z, X, mixed.reshape(-1, X.shape[1])]))
    start, end, intermediate = np.split(values, [len(Z), len(Z) + len(X)])
    path = np.empty((len(X), len(ranks), d + 1, values.shape[1]))
    path[:, :, 0], path[:, :, d] = np.tile(start, (2, 1)), end[:, None]
    path[:, :, 1:d] = intermediate.reshape(path[:, :, 1:d].shape)
    changes = np.take_along_axis(np.diff(path, axis=2), ranks[None, :, :, None], axis=2)
    return np.asarray((changes[:, : len(Z)] + changes[:, len(Z) :]) / 2)


def compute_contributions(
    predict: Callable[..., Array],
    n_members: int,
    X: Array,
    background: Background,
    slices: Sequence[slice],
) -> tuple[Array, Array]:
    """Return the (n_outputs,) baseline, and the (n_rows, n_columns, n_outputs) contributions.

    A mixture costs the same as one model, because the background rows are partitioned among its
    `n_members`. Only interactions of three or more columns depend on the permutation, so a pilot
    sample finds the rows that need further rounds.
    """
    n_repeats, d = -(-BACKGROUND_ROWS // 2 // len(background.X)), len(slices)
    Z, weights = (
        np.tile(background.X, (n_repeats, 1)),
        np.tile(background.weights, n_repeats) / n_repeats,
    )
    start, end = predict(Z), predict(X)
    baseline, result = weights @ start, np.empty((len(X), d, end.shape[1]))
    max_variance = _TOLERANCE**2 * (np.abs(weights) @ (start - baseline) ** 2).max() + 1e-300
    all_indices, pilot = np.arange(len(Z)), np.arange(0, len(Z), _PILOT_STRIDE)

    def compute_round(rows: Array, indices: Array, round_index: int) -> Array:
        """Return the weighted contributions to `X[rows]` from the background rows `Z[indices]`."""
        ranks, parts = (
            _generate_permutations(d, len(Z), round_index),
            np.empty((len(rows), len(indices), *result.shape[1:])),
        )
        for member in range(n_members):
            member_indices = indices[is_assigned := indices % n_members == member]
            predict_member = partial(predict, member=member if n_members > 1 else None)
            parts[:, is_assigned] = _compute_marginal_contributions(
                predict_member, X[rows], Z[member_indices], slices, ranks[member_indices]
            )
        return np.asarray(parts * weights[indices, None, None])

    values_per_row = 2 * len(Z) * d * (X.shape[1] + end.shape[1])
    for block in split_rows(len(X), 1 + _VALUES_PER_BLOCK // values_per_row):
        first_round = compute_round(rows := np.arange(len(X))[block], all_indices, 0)
        squared_differences = (compute_round(rows, pilot, 1) - first_round[:, pilot]) ** 2
        variance = squared_differences.sum(axis=1).max(axis=(1, 2)) * len(Z) / len(pilot) / 2
        rounds = np.clip(np.ceil(variance / max_variance), 1, min(_MAX_ROUNDS, d))
        total = first_round.sum(axis=1)
        for round_index in range(1, int(rounds.max())):
            total[rounds > round_index] += compute_round(
                rows[rounds > round_index], all_indices, round_index
            ).sum(axis=1)
        result[rows] = total / rounds[:, None, None]
    # The members' average differs slightly from the model; distribute the residual by magnitude.
    magnitudes = np.abs(result) + 1e-300
    residual = end - baseline - result.sum(axis=1)
    return baseline, result + residual[:, None] * (
        magnitudes / magnitudes.sum(axis=1, keepdims=True)
    )


def compute_column_contributions(
    model: GPEstimator, inputs: Array, background: Any
) -> dict[str, Array]:
    """Return the baseline and each column's contributions, as (rows, targets or classes)."""
    used = [i for i, column in enumerate(model.columns_) if column.inputs]
    if len(used) > MAX_COLUMNS:
        raise ValueError(
            f"explain takes up to {MAX_COLUMNS} columns, and this model has {len(used):,}; see "
            "feature_importances_"
        )
    size = len(inputs) * len(model.columns_) * len(getattr(model, "classes_", model.gps_))
    require_memory(24.0 * size, "these contributions", "explain fewer rows")
    baseline, used_contributions = compute_contributions(
        partial(predict_encoded, model),
        # Class probabilities are too nonlinear for the members' average to match the model.
        1 if is_classifier(model) else max(len(fitted.members) for fitted in model.gps_),
        inputs,
        Background.from_table(model, background).select_quadrature_rows(model, BACKGROUND_ROWS),
        [model.encoding_.slices[i] for i in used],
    )
    names = [f"{name} (column)" if name == "baseline" else name for name in model.column_names_]
    values = np.zeros((len(names), len(inputs), len(baseline)))
    values[used] = used_contributions.swapaxes(0, 1)
    return {
        "baseline": np.tile(baseline, (len(inputs), 1)),
        **dict(zip(names, values, strict=True)),
    }
