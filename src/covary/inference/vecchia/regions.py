"""Training rows on disk, in overlapping regions that each have their own search trees."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from covary.compute import Array
from covary.compute.neighbours import Index, Metric, subsample_rows
from covary.compute.partition import Partition
from covary.compute.threads import map_row_blocks
from covary.core.dataset import Dataset
from covary.core.parts import Part
from covary.inference.vecchia.metrics import build_metrics
from covary.kernels import Kernel
lazy from covary.compute.tiled_tree import TiledTree

TREE_PRECISION = "float32"
# A mapping's pages count as the process's memory once they are read, so few stay open.
_MAX_MAPPED_REGIONS = 3
_SCALE_ROWS, _SCALE_QUERIES, _SCALE_NEIGHBOURS = 20_000, 500, 30


class Region(NamedTuple):
    """Distinct inputs, with a tree for each metric.

    A row of `table` is an input, its mean targets, their precision, and its observation count.
    """

    table: Array
    trees: list[TiledTree]

    @classmethod
    def from_table(cls, metrics: list[Metric], table: Array, input_count: int) -> Region:
        """Rows are put in the first tree's order, so that neighbours lie in few pages."""
        index = Index.from_data(metrics, table[:, :input_count], TREE_PRECISION)
        trees = [tree for [tree] in index.trees if isinstance(tree, TiledTree)]
        order = trees[0].members[np.isfinite(trees[0].tiles[:, 0])]
        new_indices = np.empty(len(table), np.int32)
        new_indices[order] = np.arange(len(table))
        for tree in trees:
            tree.members[:] = new_indices[tree.members]
        return cls(table.take(order, axis=0), trees)

    @classmethod
    def from_arrays(cls, arrays: list[Array]) -> Region:
        table, *rest = arrays
        return cls(table, [TiledTree(len(table), *tree) for tree in batched(rest, 4, strict=True)])

    def to_arrays(self) -> list[Array]:
        return [self.table, *(array for tree in self.trees for array in tree.arrays)]


def unpack_table(table: Array, input_count: int) -> Dataset:
    """Return the rows of a `Region.table`, whose weights are precisions under unit noise."""
    X, y = table[:, :input_count], table[:, input_count:-2]
    return Dataset(X, y, weight=table[:, -2], copies=table[:, -1])


@dataclass(frozen=True)
class SearchSpace:
    """A kernel's metrics, fixed so that stored trees stay valid on any machine.

    Attributes
    ----------
    reference : the inputs that set each metric's origin.
    reductions : each metric's `kept_dimensions` and `axes`.
    """

    kernel: Kernel
    reference: Array
    reductions: list[tuple[Array | None, Array | None]]

    @classmethod
    def from_inputs(cls, kernel: Kernel, X: Array) -> SearchSpace:
        reference = subsample_rows(X).copy()
        reductions = [
            (None if isinstance(m.kept_dimensions, slice) else m.kept_dimensions, m.axes)
            for m in build_metrics(kernel, reference)
        ]
        return cls(kernel, reference, reductions)

    @cached_property
    def metrics(self) -> list[Metric]:
        metrics = build_metrics(self.kernel, self.reference)
        for metric, (kept_dimensions, axes) in zip(metrics, self.reductions, strict=True):
            metric.kept_dimensions = slice(None) if kept_dimensions is None else kept_dimensions
            metric.axes = axes
        return metrics

    def compute_points(self, X: Array) -> Array:
        """Return the coordinates of X in all the metrics."""
        return np.hstack([metric.compute_points(X, "float64") for metric in self.metrics])

    def estimate_scales(self, X: Array) -> Array:
        """Return each coordinate's typical difference between a row of X and its neighbours."""
        X = X[:: 1 + len(X) // _SCALE_ROWS]
        queries, points = np.arange(0, len(X), 1 + len(X) // _SCALE_QUERIES), self.compute_points(X)
        index = Index.from_data(self.metrics, X, TREE_PRECISION)
        neighbours = index.find_neighbours(X[queries], min(_SCALE_NEIGHBOURS, len(X)))
        differences = (points[neighbours] - points[queries, None])[neighbours >= 0]
        return np.asarray(np.abs(differences).mean(axis=0) + 1e-3 * points.std(axis=0) + 1e-100)


@dataclass(frozen=True)
class Regions:
    """Immutable regions, each a `Part` of `Region.to_arrays`.

    Attributes
    ----------
    parts : one for each node of `partition`, or None if the node has no rows.
    row_count : of the training rows, before they were merged or put in overlaps.
    max_rows : the rows that a region is meant to hold, without its overlap.
    """

    space: SearchSpace
    partition: Partition
    parts: list[Part | None]
    row_count: int
    max_rows: int

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_map_cached"}

    @cached_property
    def _map_cached(self) -> Callable[[Part], Region]:
        return lru_cache(_MAX_MAPPED_REGIONS)(map_region)

    def open_region(self, index: int) -> Region:
        """Return the mapped arrays of the region `index`."""
        part = self.parts[index]
        assert part is not None
        part.file.require_unchanged()
        return self._map_cached(part)

    def find_regions(self, X: Array) -> Array:
        return map_row_blocks(
            lambda rows: self.partition.find_regions(self.space.compute_points(X[rows])), len(X)
        )

    def is_valid(self, target_count: int) -> bool:
        """Whether every index is in range, as compiled code does not check."""
        children, reference = self.partition.nodes[:, 0], self.space.reference
        dimension_counts = [metric(reference[:1]).shape[1] for metric in self.space.metrics]

        def is_valid_region(part: Part | None) -> bool:
            table, trees = map_region(part)
            return (
                table.shape[1:] == (reference.shape[1] + target_count + 2,)
                and [tree.tiles.shape[1] for tree in trees] == dimension_counts
                and all(tree.precision == TREE_PRECISION and tree.is_valid() for tree in trees)
            )

        return bool(((children < 0) | (children > np.arange(len(children)))).all()) and all(
            is_valid_region(self.parts[region]) for region in self.partition.regions
        )


def map_region(part: Part | None) -> Region:
    assert part is not None
    return Region.from_arrays(part.map_arrays())
