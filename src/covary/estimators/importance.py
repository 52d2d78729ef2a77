"""Permutation importance of each column."""

from collections.abc import Callable

import numpy as np

from covary.compute import Array

SAMPLE_ROWS, _MAX_PREDICTIONS, _MAX_PERMUTATIONS = 256, 8192, 512


def compute_importances(predict: Callable[[Array], Array], X: Array, slices: list[slice]) -> Array:
    """Return each column's fraction of the squared prediction change when it is permuted.

    These are proportional to Sobol's total indices. `X` is a sample in random order, and `slices`
    are each column's inputs.
    """
    X = X[: _MAX_PREDICTIONS // min(len(slices), _MAX_PERMUTATIONS)]
    baseline, rolled, squared_changes = predict(X), np.roll(X, 1, axis=0), np.zeros(len(slices))

    def measure_changes(groups: list[Array]) -> None:
        for start in range(0, len(groups), 64):
            batch = groups[start : start + 64]
            swapped = np.tile(X, (len(batch), 1, 1))
            for swapped_rows, group in zip(swapped, batch, strict=True):
                for column in group:
                    swapped_rows[:, slices[column]] = rolled[:, slices[column]]
            predictions = predict(swapped.reshape(-1, X.shape[1])).reshape(
                len(batch), *baseline.shape
            )
            for group, total in zip(
                batch, np.mean((predictions - baseline) ** 2, axis=(1, 2)), strict=True
            ):
                squared_changes[group] = total / len(group)

    varying_columns = np.flatnonzero(
        [(rolled[:, input_slice] != X[:, input_slice]).any() for input_slice in slices]
    )
    if len(varying_columns) > _MAX_PERMUTATIONS:
        # Each permutation costs a prediction over all columns. So permute columns in groups, divide
        # each group's change equally, and permute individually only in the highest-scoring groups.
        measure_changes(np.array_split(varying_columns, _MAX_PERMUTATIONS // 2))
        varying_columns = np.argsort(-squared_changes, kind="stable")[: _MAX_PERMUTATIONS // 2]
    measure_changes(list(varying_columns[:, None]))
    return (
        squared_changes / squared_changes.sum()
        if squared_changes.any()
        else np.full(len(squared_changes), 1 / len(squared_changes))
    )
