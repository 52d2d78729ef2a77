"""A binary partition of a feature space into regions that overlap at their borders."""

import math
from dataclasses import dataclass

import numpy as np

from covary.compute import Array

# Overlaps multiply the stored rows by this. Each split takes an equal factor of it, so a region's
# overlap stays several neighbour distances wide at any number of rows.
OVERLAP_GROWTH = 1.3
_MAX_SCORED_POINTS = 2000  # These choose a split's dimension.


@dataclass(frozen=True)
class Partition:
    """A region is a leaf of this tree, and is identified by its node index.

    Attributes
    ----------
    nodes : (nodes, 2): the first of two consecutive children, or −1; and the split dimension.
    limits : (nodes, 3) ascending coordinates. The middle one is the border between the children.
        A point strictly between the other two belongs to both children's training rows.
    scales : (dimensions,) typical differences between neighbouring points.
    """

    nodes: Array
    limits: Array
    scales: Array

    @classmethod
    def from_scales(cls, scales: Array) -> Partition:
        """Return the partition with one region."""
        return cls(np.array([[-1, 0]]), np.zeros((1, 3)), scales)

    @property
    def regions(self) -> Array:
        return np.flatnonzero(self.nodes[:, 0] < 0)

    def find_regions(self, points: Array) -> Array:
        """Return the region that contains each of the (points, dimensions) `points`."""
        regions = np.zeros(len(points), np.intp)
        while len(active := np.flatnonzero(self.nodes[regions, 0] >= 0)):
            children, dimensions = self.nodes[node := regions[active]].T
            regions[active] = children + (points[active, dimensions] >= self.limits[node, 1])
        return regions

    def assign_points(self, points: Array, root: int = 0) -> tuple[Array, Array]:
        """Return the pairs (point index, region) for all regions under `root`, with overlaps."""
        pending, indices, regions = [(root, np.arange(len(points)))], [], []
        columns = np.ascontiguousarray(points.T)
        while pending:
            node, members = pending.pop()
            child, dimension = self.nodes[node]
            if child < 0 or not len(members):
                indices.append(members)
                regions.append(np.full(len(members), node))
                continue
            values, (low, _, high) = columns[dimension].take(members), self.limits[node]
            pending += [
                (child + 1, members.compress(values > low)),
                (child, members.compress(values < high)),
            ]
        return np.concatenate(indices), np.concatenate(regions)

    def split_region(self, region: int, points: Array, count: int) -> Partition:
        """Split `region` into about `count` regions, with equal numbers of its sample `points`."""
        if count < 2:
            return self
        nodes, limits = self.nodes.tolist(), self.limits.tolist()
        overlap = OVERLAP_GROWTH ** (1 / max(math.log2(count), 2)) - 1
        points_per_region, pending = len(points) / count, [(region, points)]
        while pending:
            node, members = pending.pop()
            if (parts := round(len(members) / points_per_region)) < 2:
                continue
            if (dimension := self._select_dimension(members)) is None:
                continue
            values = members[:, dimension]
            nodes[node] = [len(nodes), dimension]
            limits[node] = _compute_limits(np.sort(values), parts // 2 / parts, overlap)
            is_first = values < limits[node][1]
            pending += [(len(nodes), members[is_first]), (len(nodes) + 1, members[~is_first])]
            nodes, limits = [*nodes, [-1, 0], [-1, 0]], [*limits, [0.0] * 3, [0.0] * 3]
        return Partition(np.array(nodes), np.array(limits), self.scales)

    def _select_dimension(self, points: Array) -> int | None:
        """Return the dimension that spans the most neighbour distances; None if none varies."""
        sample = points[:: 1 + len(points) // _MAX_SCORED_POINTS]
        low, first_quartile, third_quartile, high = np.quantile(sample, [0, 0.25, 0.75, 1], axis=0)
        # A rare value would split off few points, so the full range only breaks ties.
        widths = third_quartile - first_quartile
        widths = widths if widths.any() else high - low
        return int(np.argmax(widths / self.scales)) if widths.any() else None


def _compute_limits(values: Array, fraction: float, overlap: float) -> list[float]:
    """Return a row of `Partition.limits`, with about `fraction` of the sorted `values` below."""
    boundaries = 1 + np.flatnonzero(values[1:] > values[:-1])
    index = boundaries[np.abs(boundaries - fraction * len(values)).argmin()]
    border = max((values[index - 1] + values[index]) / 2, np.nextafter(values[index - 1], np.inf))
    low = values[max(index - 1 - math.ceil(overlap * (len(values) - index)), 0)]
    high = values[min(index + math.ceil(overlap * index), len(values) - 1)]
    return [float(low), float(border), float(high)]
