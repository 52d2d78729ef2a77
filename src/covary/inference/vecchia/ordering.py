"""Select the rows that the likelihood scores, and the earlier rows that each is conditioned on.

In a random order, early rows are far apart and inform the long scales, and late ones the short.
The order is split from the end into segments, each half of the remaining rows. A weighted sample
from the middle of a segment represents it, so neighbour distances match those of the full data set
while the cost depends on the sample size.
"""

import numpy as np
lazy from scipy.spatial.distance import cdist

from covary.compute import Array
from covary.compute.dispatch import activate_namespace
from covary.compute.neighbours import Index, Metric, is_built_in_parallel, merge_neighbours
from covary.compute.threads import map_parallel

_HEAD_ROWS = 64  # The first rows, which are all scored, and searched without a tree.
_MAX_SEGMENTS = 32  # An upper bound on log2 of the row count.


@activate_namespace(None)
def build_ordered_sets(
    X: Array, metrics: list[Metric], k: int, set_count: int, tree_precision: str | None = "float64"
) -> tuple[Array, Array]:
    """Return about `set_count` conditioning sets, as (sets, k + 1) indices, and their weights."""
    segments, end = [], len(X)
    # Early segments are oversampled, since only they can inform the long scales.
    while end > max(4 * k, _HEAD_ROWS):
        length = end - end // 2
        count = min(length, max(set_count // _MAX_SEGMENTS, round(set_count * length / len(X))))
        segments.append((end - length + (length - count) // 2, count, length))
        end -= length

    def search_segment(segment: tuple[int, int, int]) -> Array:
        start, count, _ = segment
        return Index.from_data(metrics, X[:start], tree_precision).find_neighbours(
            X[start : start + count], k
        )

    # A segment costs as much as all the later ones, so the large ones each use all the threads.
    large_count = max(1, sum(is_built_in_parallel(start) for start, _, _ in segments))
    neighbours = [
        *map(search_segment, segments[:large_count]),
        *map_parallel(search_segment, segments[large_count:]),
        _search_exhaustively(X[:end], metrics, k),
    ]
    segments.append((0, end, end))
    scored = np.concatenate([np.arange(start, start + count) for start, count, _ in segments])
    weights = np.concatenate([np.full(count, length / count) for _, count, length in segments])
    return np.column_stack([np.concatenate(neighbours), scored]), weights


def _search_exhaustively(X: Array, metrics: list[Metric], k: int) -> Array:
    """Return the `k` nearest earlier rows of each row of `X`, by exhaustive search."""
    neighbour_lists, is_earlier = [], np.tri(len(X), k=-1, dtype=bool)
    for metric in metrics:
        nearest = np.argsort(np.where(is_earlier, cdist(metric(X), metric(X)), np.inf), axis=1)[
            :, :k
        ]
        neighbour_lists.append(
            np.where(np.take_along_axis(is_earlier, nearest, axis=1), nearest, -1)
        )
    return merge_neighbours(neighbour_lists, k, len(X))
