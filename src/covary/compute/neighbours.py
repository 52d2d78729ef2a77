"""Approximate nearest neighbours, in one or several feature spaces."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Protocol

import numpy as np
lazy from scipy.spatial import KDTree

from covary.compute import Array
from covary.compute.dispatch import activate_namespace, is_device_active
from covary.compute.memory import release_freed_memory
from covary.compute.plan.kernel_plan import BoundPlan
from covary.compute.plan.row import Step, prepare_features
from covary.compute.threads import map_parallel, split_rows
lazy from covary.compute.tiled_tree import (
    MAX_COORDINATES,
    SUBTREE_POINTS,
    TiledTree,
    convert_points,
    fill_distinct,
)

type Features = Callable[[Array], Array]  # From (rows, columns) inputs to (rows, features).

_ROWS_PER_CHUNK, _MIN_SIZE_TO_TRIM_HEAP = 8192, 2_000_000
_VALUES_PER_CHUNK = 1 << 17
_MAX_DIMENSIONS, _PROJECTED_DIMENSIONS = 128, 40


def subsample_rows(X: Array) -> Array:
    """Return a strided sample of X, large enough to estimate the scale of each feature."""
    return X[:: max(1, len(X) // 2000)]


def is_built_in_parallel(row_count: int) -> bool:
    """Whether one tiled tree of `row_count` rows has work for several threads."""
    return bool(row_count > 2 * SUBTREE_POINTS)


@dataclass(frozen=True)
class PlanFeatures:
    """A plan's features, as a function of rows."""

    bound: BoundPlan
    origin: Array

    def __call__(self, X: Array) -> Array:
        return self.bound.compute_features(X, self.origin)


class Metric:
    """Maps inputs to (rows, features) `features`, dropping those of negligible std on `sample`.

    When combined with other metrics, it contributes at most `max_neighbours` neighbours.
    """

    def __init__(self, features: Features, sample: Array, max_neighbours: float = math.inf) -> None:
        self.features, self.max_neighbours = features, max_neighbours
        self.kept_dimensions: slice | Array = slice(None)
        self.axes: Array | None = None
        # Project on the principal axes.
        if (points := self(sample)).shape[1] > _MAX_DIMENSIONS:
            centred = points - points.mean(axis=0)
            self.axes = np.linalg.eigh(centred.T @ centred)[1][:, -_PROJECTED_DIMENSIONS:].copy()
            points = points @ self.axes
        std = points.std(axis=0)
        # A feature with a tiny lengthscale has a huge std, so use the fifth largest.
        reference_std = np.sort(std)[-5] if len(std) >= 5 else 0.0
        if not (is_kept := std >= 0.01 * reference_std).all():
            self.kept_dimensions = np.flatnonzero(is_kept)
        # An exact k-d tree search approaches a full scan as dimensions grow. Allowing distances of
        # 1 + tolerance times the optimum keeps it fast, and the actual error is far smaller.
        dimension_count = np.sum(std > 0.3 * reference_std)
        self.tolerance = max(0.02, float(dimension_count - 4) / 7)

    def __call__(self, X: Array) -> Array:
        features = self.features(X)
        return (features if self.axes is None else features @ self.axes)[:, self.kept_dimensions]

    def compute_points(self, X: Array, precision: str) -> Array:
        """Return the coordinates of X in `precision`, computed in parallel blocks."""
        chunk_rows = max(_ROWS_PER_CHUNK, _VALUES_PER_CHUNK // X.shape[1])
        if len(X) <= chunk_rows:
            return convert_points(self(X), precision)
        points = np.empty((len(X), self(X[:1]).shape[1]), precision)
        map_parallel(
            lambda rows: np.copyto(points[rows], convert_points(self(X[rows]), precision)),
            split_rows(len(X), chunk_rows),
        )
        return points

    def prepare_row(self, X: Array, out: Array) -> list[Step]:
        """Return the steps that fill `out` with the coordinates of the row in buffer X."""
        points, limit = np.empty(out.shape), MAX_COORDINATES[out.dtype.name]
        steps: list[Step] = [lambda: points.__setitem__(Ellipsis, self(X))]
        if isinstance(self.features, PlanFeatures) and self.axes is None:
            bound, origin = self.features.bound, self.features.origin
            kept_plan = BoundPlan(
                bound.plan.select_outputs(bound.plan.outputs[self.kept_dimensions]),
                bound.parameters,
            )
            steps = prepare_features(kept_plan, X, origin, points)
        return [
            *steps,
            partial(np.minimum, points, limit, out=points),
            partial(np.maximum, points, -limit, out=out),
        ]


class Tree(Protocol):
    @property
    def size(self) -> int: ...

    def query_neighbours(self, points: Array, count: int, tolerance: float) -> tuple[Array, Array]:
        """Return (points, count) distances and indices, nearest first, padded with index −1."""


class SciPyTree:
    """SciPy's k-d tree, which needs no compilation. Model files before format 4 predict with it."""

    def __init__(self, points: Array) -> None:
        # A tiny extra coordinate separates duplicate points, which would form one huge leaf.
        size = len(points)
        points = np.column_stack([points, 1e-9 * np.random.default_rng(0).random(size)])
        self.size, self._tree = (
            size,
            KDTree(points, leafsize=24, compact_nodes=False, balanced_tree=False),
        )

    def query_neighbours(self, points: Array, count: int, tolerance: float) -> tuple[Array, Array]:
        # Clip, because squared distances would overflow; that far away, all are equal anyway.
        points = np.column_stack([np.clip(points, -1e100, 1e100), np.zeros(len(points))])
        distances, indices = self._tree.query(points, np.arange(1, count + 1), eps=tolerance)
        return distances, np.where(indices < self.size, indices, -1)


@dataclass(frozen=True)
class Index:
    """For each metric, trees over consecutive ranges of rows. `precision=None` uses SciPy.

    With `fills_slots`, the first metric supplies k neighbours even where all the metrics agree.
    """

    metrics: list[Metric]
    trees: list[list[Tree]]
    precision: str | None
    fills_slots: bool = False

    @classmethod
    def from_data(cls, metrics: list[Metric], X: Array, precision: str | None = "float64") -> Index:
        return cls(metrics, [[] for _ in metrics], precision).append_rows(X)

    @activate_namespace(None)
    def append_rows(self, X: Array) -> Index:
        def build_tree(metric: Metric) -> Tree:
            if self.precision is None:
                return SciPyTree(metric.compute_points(X, "float64"))
            return TiledTree.from_points(metric.compute_points(X, self.precision))

        if X.size > _MIN_SIZE_TO_TRIM_HEAP:
            release_freed_memory()
        is_large = self.precision is not None and is_built_in_parallel(len(X))
        new_trees = (map if is_large else map_parallel)(build_tree, self.metrics)
        trees = [[*old, new] for old, new in zip(self.trees, new_trees, strict=True)]
        return replace(self, trees=trees)

    def locate_rows(self, X: Array) -> Array:
        """Return integer keys, such that rows with near keys have many neighbours in common."""
        if not isinstance(tree := self.trees[0][0], TiledTree):
            return np.zeros(len(X), np.int32)
        blocks = [X[rows] for rows in split_rows(len(X), _ROWS_PER_CHUNK)]
        return np.concatenate(map_parallel(lambda B: tree.find_leaves(self.metrics[0](B)), blocks))

    def _count_candidates(self, k: int) -> list[int]:
        """Return the number of neighbours to request from each metric."""
        needs_all_points = k >= sum(tree.size for tree in self.trees[0]) - 1
        counts = _divide_neighbours(k, needs_all_points, *(m.max_neighbours for m in self.metrics))
        return [k, *counts[1:]] if self.fills_slots else counts

    def find_neighbours(self, X: Array, k: int, excluded: Array | None = None) -> Array:
        """Return (rows, k) neighbour indices, nearest first, padded with −1."""
        size, counts = sum(tree.size for tree in self.trees[0]), self._count_candidates(k)

        def search_block(rows: slice) -> Array:
            lists = [
                _query_trees(metric, trees, X[rows], count + (excluded is not None))
                for metric, trees, count in zip(self.metrics, self.trees, counts, strict=True)
            ]
            return merge_neighbours(lists, k, size, None if excluded is None else excluded[rows])

        if len(X) <= 512 or is_device_active():
            return search_block(slice(None))
        return np.concatenate(map_parallel(search_block, split_rows(len(X), 512)))

    def prepare_row(self, X: Array, out: Array) -> list[Step]:
        """Return the steps that fill (1, k) `out` with the neighbours of the row in buffer X."""
        k, size = out.shape[1], sum(tree.size for tree in self.trees[0])
        if self.precision is None or len(self.trees[0]) > 1:
            return [lambda: out.__setitem__(Ellipsis, self.find_neighbours(X, k))]
        counts = self._count_candidates(k)
        candidates, steps = np.empty(sum(counts), np.int64), list[Step]()
        for metric, [tree], indices in zip(
            self.metrics, self.trees, np.split(candidates, np.cumsum(counts)[:-1]), strict=True
        ):
            assert isinstance(tree, TiledTree)
            point = np.empty((1, tree.tiles.shape[1]), self.precision)
            search = tree.prepare_query(
                point, metric.tolerance, np.empty((1, len(indices)), self.precision), indices[None]
            )
            steps += [*metric.prepare_row(X, point), search]
        scratch = np.full(1, -1), np.zeros(size, dtype=bool)
        return [
            *steps,
            partial(
                fill_distinct, candidates[None], _get_round_robin_order(*counts), *scratch, out
            ),
        ]


@cache
def _divide_neighbours(k: int, needs_all_points: bool, *limits: float) -> list[int]:
    """Return the number of neighbours to request from each metric, given their `limits`."""
    # The metrics' results overlap, so each requests more than k / len(limits).
    fraction = 1.0 if needs_all_points else min(1.0, 1.4 / len(limits))
    counts = [int(min(math.ceil(k * fraction), limit)) for limit in limits]
    if needs_all_points:
        return [k, *counts[1:]]
    # Compensate for the metrics that are at their limits.
    if min(counts) < max(counts) or len(counts) == 1:
        return [k if count == max(counts) else count for count in counts]
    return counts


def _query_trees(metric: Metric, trees: list[Tree], X: Array, count: int) -> Array:
    points = metric(X)
    if len(trees) == 1:
        return trees[0].query_neighbours(points, count, metric.tolerance)[1]
    distances, indices, offset = [], [], 0
    for tree in trees:
        distance, index = tree.query_neighbours(points, count, metric.tolerance)
        distances.append(distance)
        indices.append(np.where(index < 0, -1, index + offset))
        offset += tree.size
    order = np.argsort(np.hstack(distances), axis=1, kind="stable")[:, :count]
    return np.take_along_axis(np.hstack(indices), order, axis=1)


@cache
def _get_round_robin_order(*lengths: int) -> Array:
    return np.argsort(np.concatenate([np.arange(length) for length in lengths]), kind="stable")


def merge_neighbours(lists: list[Array], k: int, size: int, excluded: Array | None = None) -> Array:
    """Merge `lists` round-robin into k indices below `size`, without duplicates or `excluded`."""
    column_order = _get_round_robin_order(*(indices.shape[1] for indices in lists))
    neighbours = np.empty((len(lists[0]), k), np.int64)
    excluded = np.full(len(neighbours), -1) if excluded is None else np.array(excluded, np.int64)
    fill_distinct(
        np.concatenate(lists, axis=1),
        column_order,
        excluded,
        np.zeros(size, dtype=bool),
        neighbours,
    )
    return neighbours
