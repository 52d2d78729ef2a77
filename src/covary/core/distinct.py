"""Merging of rows with equal inputs, whose weighted mean target is a sufficient statistic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from covary.compute import Array
from covary.compute.dispatch import activate_namespace
from covary.compute.threads import get_worker_count, map_parallel, map_row_blocks, take_rows
from covary.core.dataset import Dataset
from covary.core.target_transform import round_to_ties

_MIN_ROWS_FOR_BUCKETS = 100_000


@dataclass(frozen=True)
class DistinctInputs:
    """The unique inputs of a dataset, in order of first appearance.

    Attributes
    ----------
    data : one row per unique input, with the weighted mean target and total weight of its rows.
    sum_of_squares : for each unique input, the targets' weighted sum of squares about that mean.
    inverse_indices : for each original row, the index of its unique input.
    """

    data: Dataset
    sum_of_squares: Array
    inverse_indices: Array

    def __len__(self) -> int:
        return len(self.data)

    @property
    def X(self) -> Array:
        return self.data.X

    @property
    def y(self) -> Array:
        return self.data.y

    @classmethod
    @activate_namespace(None)
    def from_data(cls, data: Dataset, *, by_target: bool = False) -> DistinctInputs:
        """Merge rows that differ only in `weight` and, unless `by_target` is true, in `y`."""
        keys = [data.X, data.known_variance, data.exposure, data.precision, data.censoring]
        matrices = [key.reshape(len(key), -1) for key in keys if key is not None]
        first_indices = _find_first_occurrences(
            [
                c
                for matrix in matrices + ([round_to_ties(data.y)] if by_target else [])
                for c in matrix.T
            ]
        )
        is_first = first_indices == np.arange(len(data))
        if is_first.all():
            return cls(data, np.zeros(len(data)), first_indices)
        inverse = take_rows(np.cumsum(is_first) - 1, first_indices)
        merged, sum_of_squares = (
            data[np.flatnonzero(is_first)],
            np.zeros(np.count_nonzero(is_first)),
        )
        # Only rows that have replicates take part, and they are often few.
        is_replicated = ~is_first
        is_replicated[first_indices[~is_first]] = True
        rows = replace(data, X=data.X[:, :0])[members := np.flatnonzero(is_replicated)]
        inputs = inverse[members[is_first[members]]]
        groups = (np.cumsum(np.bincount(inputs, minlength=len(merged))) - 1)[inverse[members]]
        weight, y = merged.row_weights, merged.y
        weight[inputs] = totals = np.bincount(groups, rows.weight)
        # Summing differences from the first row avoids rounding error when targets are equal.
        differences = rows.apply_weights(rows.y - data.y[first_indices[members]]).T
        y[inputs] += np.column_stack([np.bincount(groups, d) / totals for d in differences])
        squares = rows.apply_weights(((rows.y - y[inverse[members]]) ** 2).sum(axis=1))
        sum_of_squares[inputs] = np.bincount(groups, squares)
        return cls(replace(merged, y=y, weight=weight), sum_of_squares, inverse)

    def shuffle_inputs(self, rng: np.random.Generator) -> DistinctInputs:
        order = rng.permutation(len(self))
        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(len(self))
        return DistinctInputs(
            self.data[order],
            take_rows(self.sum_of_squares, order),
            take_rows(inverse_order, self.inverse_indices),
        )

    def replace_targets(self, y: Array) -> DistinctInputs:
        return replace(self, data=replace(self.data, y=y))

    def subtract_trend(self, trend: Callable[[Array], Array] | None) -> DistinctInputs:
        return self.replace_targets(self.y - trend(self.X)) if trend else self

    def concatenate_rows(self, other: DistinctInputs) -> DistinctInputs:
        sum_of_squares = np.append(self.sum_of_squares, other.sum_of_squares)
        inverse = other.inverse_indices + len(self)
        return DistinctInputs(
            self.data.concatenate_rows(other.data),
            sum_of_squares,
            np.append(self.inverse_indices, inverse),
        )

    @cached_property
    def known_variance(self) -> Array:
        """The known error variance of each input's mean target."""
        variance = self.data.known_variance
        return np.zeros(len(self)) if variance is None else variance / self.data.row_weights

    @cached_property
    def replicates(self) -> tuple[Dataset, Array]:
        """The inputs whose weight is not 1 or whose targets vary, and their `sum_of_squares`."""
        weight = self.data.row_weights
        indices = np.flatnonzero((weight != 1) | (self.sum_of_squares > 0))
        return self.data[indices], self.sum_of_squares[indices]


def hash_rows(columns: Sequence[Array]) -> Array:
    """Return a 64-bit hash of each row of the float64 `columns`."""

    def hash_block(rows: slice) -> Array:
        hashes = np.zeros(len(columns[0][rows]), dtype=np.uint64)
        for column in columns:
            hashes ^= (column[rows] + 0.0).view(np.uint64)
            hashes ^= hashes >> np.uint64(32)
            hashes *= np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> np.uint64(29)
        return hashes

    return map_row_blocks(hash_block, len(columns[0]))


def _find_first_occurrences(columns: list[Array]) -> Array:
    """Return the index of each row's first occurrence. Hashes sort much faster than rows."""
    hashes = hash_rows(columns)
    bucket_bits = 4 if len(hashes) > _MIN_ROWS_FOR_BUCKETS and get_worker_count() > 1 else 0
    buckets, first = hashes.astype(np.uint8) & (2**bucket_bits - 1), np.empty(len(hashes), np.intp)

    def match_bucket(bucket: int) -> None:
        members = np.flatnonzero(buckets == bucket)
        order = members[np.argsort(hashes[members])]
        starts = np.flatnonzero(np.diff(hashes[order], prepend=~hashes[order[:1]]))
        matches = np.repeat(np.minimum.reduceat(order, starts), np.diff(starts, append=len(order)))
        first[order] = matches
        duplicates = order[matches != order]
        for column in columns:  # Separate rows that differ but have equal hashes.
            collided = duplicates[column[duplicates] != column[first[duplicates]]]
            first[collided] = collided

    map_parallel(match_bucket, range(2**bucket_bits))
    return first
