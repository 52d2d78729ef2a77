"""A k-d tree whose leaves are SIMD tiles, so that one leaf is scanned in a few instructions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe import numbers
from numba.extending import register_jitable
from numpy.lib.stride_tricks import sliding_window_view

from covary.compute import Array
from covary.compute.blocks import TILE_BYTES
from covary.compute.compiling import build_compiler
from covary.compute.dispatch import PRIMITIVES, cached_by_device, is_device_active, to_device
from covary.compute.memory import allocate_aligned
from covary.compute.simd import (
    broadcast_element,
    fill_tile,
    find_lanes_below,
    get_element,
    load_tile,
    store_tile,
)
from covary.compute.threads import map_parallel, split_rows

_compile = build_compiler("contract", allocates=False)
_count_trailing_zeros: Any = numbers.trailing_zeros
_SAMPLE_SIZE = 16  # The number of a node's points used to choose its split.
_MAX_DEPTH = 100  # Deeper nodes are split in halves, which bounds the depth on skewed data.
# Depth-first search prunes against worse candidates than best-first, so the tolerance is scaled.
_TOLERANCE_FRACTION = 0.25
_STACK_SIZE = _MAX_DEPTH + 64
SUBTREE_POINTS = 16_384  # One task builds a subtree of this size, within the second-level cache.
MAX_COORDINATES = {"float32": 1e15, "float64": 1e100}  # Sums of squares then stay finite.


@_compile
def _build_nodes(
    points: Array, order: Array, nodes: Array, limits: Array, sums: Array, max_size: int
) -> int:
    """Split nodes of over `max_size` points breadth first, permuting `order`. Return their count.

    A row of `nodes` is (first child or −1, dimension, start, stop, depth). A row of `limits` is the
    maximum coordinate in the first child and the minimum in the second.
    """
    node, node_count, dimension_count = 0, 1, points.shape[1]
    leaf_size = TILE_BYTES // points.itemsize
    while node < node_count:
        start, stop, depth = nodes[node, 2], nodes[node, 3], nodes[node, 4]
        nodes[node, 0] = -1
        if stop - start > max_size:
            middle, dimension, low, high = start, 0, -np.inf, np.inf
            if depth < _MAX_DEPTH:
                first = np.uintp(order[start])
                for j in range(dimension_count):
                    sums[0, j] = sums[1, j] = 0.0
                for sample in range(1, _SAMPLE_SIZE):
                    index = np.uintp(order[start + sample * (stop - start) // _SAMPLE_SIZE])
                    for j in range(dimension_count):
                        offset = points[index, j] - points[first, j]
                        sums[0, j] += offset
                        sums[1, j] += offset * offset
                for j in range(dimension_count):
                    sums[1, j] -= sums[0, j] * sums[0, j] / _SAMPLE_SIZE
                    if sums[1, j] > sums[1, dimension]:
                        dimension = j
                mean = points[first, dimension] + sums[0, dimension] / _SAMPLE_SIZE
                for i in range(np.uintp(start), np.uintp(stop)):  # A branchless partition.
                    entry = order[i]
                    value = points[np.uintp(entry), np.uintp(dimension)]
                    order[i], order[np.uintp(middle)] = order[np.uintp(middle)], entry
                    middle += value < mean
                    low = max(low, value if value < mean else -np.inf)
                    high = min(high, np.inf if value < mean else value)
            if min(middle - start, stop - middle) == 0:  # The split prunes nothing.
                middle = start + leaf_size * ((stop - start + leaf_size) // (2 * leaf_size))
                low, high = np.inf, -np.inf
            nodes[node, 0], nodes[node, 1], limits[node, 0], limits[node, 1] = (
                node_count,
                dimension,
                low,
                high,
            )
            for child in range(2):
                nodes[node_count, 2], nodes[node_count, 3] = (
                    (middle, stop) if child else (start, middle)
                )
                nodes[node_count, 4] = depth + 1
                node_count += 1
        node += 1
    return node_count


@_compile
def _fill_leaves(points: Array, order: Array, ranges: Array, tiles: Array, members: Array) -> None:
    """`points` are already in `order`."""
    for leaf in range(len(ranges)):
        for lane in range(members.shape[1]):
            is_used = ranges[leaf, 0] + lane < ranges[leaf, 1]
            index = ranges[leaf, 0] + (lane if is_used else 0)
            members[leaf, lane] = order[index]
            for j in range(points.shape[1]):
                tiles[leaf, j, lane] = points[np.uintp(index), j] if is_used else np.inf


@register_jitable(_nrt=False, forceinline=True)
def _replace_heap_root(
    distances: Array, indices: Array, query: int, size: int, distance: float, index: int
) -> None:
    """Replace the root of a query's max-heap of `size` entries."""
    parent = 0
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        sibling = min(child + 1, size - 1)
        child = (
            sibling
            if get_element(distances, (query, sibling)) > get_element(distances, (query, child))
            else child
        )
        if get_element(distances, (query, child)) <= distance:
            break
        entry = np.uintp(query), np.uintp(parent)
        distances[entry], indices[entry] = (
            get_element(distances, (query, child)),
            get_element(indices, (query, child)),
        )
        parent = child
    distances[query, parent], indices[query, parent] = distance, index


@_compile
def _search_tree(
    tree: tuple[Array, Array, Array, Array],
    queries: Array,
    pruning_factor: float,
    distances: Array,
    indices: Array,
    stack: Array,
    scratch: Array,
) -> None:
    """Search depth first, with the incremental bounds of Arya and Mount (1993).

    A row of `stack` holds a far child: (node, bound, dimension, offset, undo log height). It also
    holds an entry of the undo log, which restores offsets: (dimension, previous offset).
    """
    (nodes, limits, tiles, members), count = tree, distances.shape[1]
    leaf_size = TILE_BYTES // tiles.itemsize
    for query in range(len(queries)):
        for j in range(queries.shape[1]):
            scratch[leaf_size + j] = 0.0
        for i in range(count):
            distances[query, i], indices[query, i] = np.inf, -1
        node, bound, height, log_height = 0, 0.0, 0, 0
        while node >= 0:
            while nodes[node, 0] >= 0:
                dimension = nodes[node, 1]
                below, above = (
                    queries[query, dimension] - limits[node, 0],
                    limits[node, 1] - queries[query, dimension],
                )
                is_second = below > above
                previous_offset = scratch[leaf_size + dimension]
                offset = max(max(below, above), previous_offset)
                stack[height, 0], stack[height, 1] = (
                    nodes[node, 0] + 1 - is_second,
                    bound + offset * offset - previous_offset * previous_offset,
                )
                stack[height, 2], stack[height, 3], stack[height, 4] = dimension, offset, log_height
                node, height = nodes[node, 0] + is_second, height + 1
            leaf, total = nodes[node, 1], fill_tile(tiles, 0.0)
            for j in range(queries.shape[1]):
                difference = load_tile(tiles, (leaf, j)) - broadcast_element(queries, (query, j))
                total = total + difference * difference
            lanes = find_lanes_below(total, fill_tile(tiles, distances[query, 0]))
            store_tile(scratch, (0,), total)
            while lanes:
                lane = _count_trailing_zeros(lanes)
                lanes &= lanes - 1
                if scratch[lane] < distances[query, 0]:
                    _replace_heap_root(
                        distances, indices, query, count, scratch[lane], members[leaf, lane]
                    )
            node = -1
            while node < 0 and height > 0:
                height -= 1
                if stack[height, 1] * pruning_factor < distances[query, 0]:
                    while log_height > stack[height, 4]:
                        log_height -= 1
                        scratch[leaf_size + int(stack[log_height, 5])] = stack[log_height, 6]
                    node, bound, dimension = (
                        int(stack[height, 0]),
                        stack[height, 1],
                        int(stack[height, 2]),
                    )
                    stack[log_height, 5], stack[log_height, 6] = (
                        dimension,
                        scratch[leaf_size + dimension],
                    )
                    scratch[leaf_size + dimension], log_height = stack[height, 3], log_height + 1
        for size in range(count - 1, 0, -1):  # Heapsort.
            distance, index = distances[query, size], indices[query, size]
            distances[query, size], indices[query, size] = distances[query, 0], indices[query, 0]
            _replace_heap_root(distances, indices, query, size, distance, index)


class _Nodes(NamedTuple):
    """The arrays of `_build_nodes`."""

    table: Array
    limits: Array


def _split_node(points: Array, order: Array, root: Array, max_size: int, capacity: int) -> _Nodes:
    nodes, limits = np.empty((capacity, 5), np.int32), np.zeros((capacity, 2), points.dtype)
    nodes[0] = root
    count = _build_nodes(points, order, nodes, limits, np.empty((2, points.shape[1])), max_size)
    return _Nodes(nodes[:count].copy(), limits[:count].copy())


def _build_subtree(points: Array, order: Array, root: Array) -> _Nodes:
    """Split `root` down to leaves, on a contiguous copy of its points."""
    start, stop, depth = root[2:]
    members, local_order = order[start:stop], np.arange(stop - start, dtype=np.int32)
    local_root, leaf_size = np.array([-1, 0, 0, len(members), depth]), TILE_BYTES // points.itemsize
    subtree = _split_node(
        points.take(members, axis=0), local_order, local_root, leaf_size, 2 * len(members) + 1
    )
    members[:] = members[local_order]
    subtree.table[:, 2:4] += start
    return subtree


def _replace_leaves(tree: _Nodes, leaves: Array, subtrees: list[_Nodes]) -> _Nodes:
    """Return `tree` with each of its `leaves` replaced by a subtree. The arguments are modified."""
    offset = len(tree.table) - 1
    for leaf, (table, limits) in zip(leaves, subtrees, strict=True):
        table[:, 0] += offset * (table[:, 0] >= 0)
        tree.table[leaf], tree.limits[leaf], offset = table[0], limits[0], offset + len(table) - 1
    return _Nodes(
        *(
            np.concatenate([top, *(subtree[field][1:] for subtree in subtrees)])
            for field, top in enumerate(tree)
        )
    )


def _build_tree(points: Array, order: Array) -> _Nodes:
    """Split the top levels one at a time, and then build the subtrees; all in parallel."""

    def split_once(root: Array) -> _Nodes:
        return _split_node(points, order, root, int(root[3] - root[2] - 1), 3)

    root = np.array([[-1, 0, 0, len(points), 0]], np.int32)
    tree = _Nodes(root, np.zeros((1, 2), points.dtype))
    while True:
        leaves = np.flatnonzero(tree.table[:, 0] < 0)
        large = leaves[tree.table[leaves, 3] - tree.table[leaves, 2] > SUBTREE_POINTS]
        if not len(large):
            subtrees = map_parallel(
                partial(_build_subtree, points, order), list(tree.table[leaves])
            )
            return _replace_leaves(tree, leaves, subtrees)
        tree = _replace_leaves(tree, large, map_parallel(split_once, list(tree.table[large])))


def convert_points(points: Array, precision: str) -> Array:
    limit = np.float64(MAX_COORDINATES[precision])
    return np.clip(points, -limit, limit).astype(precision, order="C", copy=False)


@dataclass(frozen=True)
class TiledTree:
    """An index of `size` points.

    Attributes
    ----------
    nodes : (nodes, 2): the first child and the split dimension; for a leaf, −1 and its tile.
    limits : (nodes, 2): the maximum coordinate in the first child, and the minimum in the second.
    tiles : (leaves, dimensions, lanes) coordinates, which are infinite in unused lanes.
    members : (leaves, lanes) indices of the points.
    """

    size: int
    nodes: Array
    limits: Array
    tiles: Array
    members: Array

    @classmethod
    def from_points(cls, points: Array) -> TiledTree:
        """`points` come from `convert_points`."""
        order, leaf_size = np.arange(len(points), dtype=np.int32), TILE_BYTES // points.itemsize
        nodes, limits = _build_tree(points, order)
        leaves = np.flatnonzero(nodes[:, 0] < 0)
        starts = nodes[:, 2].take(leaves)
        leaves = leaves.take(np.argsort(starts))  # Sort for memory locality.
        ranges = sliding_window_view(np.append(np.sort(starts), np.int32(len(points))), 2)
        nodes[:, 1][leaves] = np.arange(len(leaves))
        tiles = allocate_aligned((len(leaves), points.shape[1], leaf_size), points.dtype)
        members = np.empty((len(leaves), leaf_size), np.int32)

        def fill_block(part: slice) -> None:
            start, stop = ranges[part.start, 0], ranges[part.stop - 1, 1]
            block = points.take(order[start:stop], axis=0)
            _fill_leaves(block, order[start:stop], ranges[part] - start, tiles[part], members[part])

        map_parallel(fill_block, split_rows(len(leaves), SUBTREE_POINTS // leaf_size))
        return cls(len(points), nodes[:, :2].copy(), limits, tiles, members)

    @property
    def arrays(self) -> tuple[Array, Array, Array, Array]:
        return self.nodes, self.limits, self.tiles, self.members

    def is_valid(self) -> bool:
        """Whether a search of these arrays, which may be from a file, stays within them."""
        (nodes, limits, tiles, members), level = self.arrays, np.zeros(1, np.int32)
        if not (
            nodes.dtype == members.dtype == np.int32
            and limits.dtype == tiles.dtype
            and nodes.shape == limits.shape == (len(nodes), 2)
            and members.shape == tiles.shape[::2] == (len(tiles), TILE_BYTES // tiles.itemsize)
            and members.view(np.uint32).max() < self.size
            and (nodes[:, 1].view(np.uint32) < np.where(nodes[:, 0] < 0, *tiles.shape[:2])).all()
        ):
            return False
        for _ in range(_STACK_SIZE):
            children = nodes[level, 0]
            if not len(level := np.append(first := children[children >= 0], first + 1)):
                return True
            if len(level) > len(nodes) or level.view(np.uint32).max() >= len(nodes):
                break
        return False

    @property
    def precision(self) -> str:
        return self.tiles.dtype.name

    @cached_by_device
    def _groups(self) -> Any:
        return PRIMITIVES["group_tiles"](to_device(self.tiles), self.members)

    def find_leaves(self, points: Array) -> Array:
        """Return the tile that a search for each of `points` starts in. Near tiles are adjacent."""
        points, nodes = convert_points(points, self.precision), np.zeros(len(points), np.int32)
        while len(active := np.flatnonzero(self.nodes[nodes, 0] >= 0)):
            children, dimensions = self.nodes[parents := nodes[active]].T
            nodes[active] = children + (points[active, dimensions] > self.limits[parents, 0])
        return np.asarray(self.nodes[nodes, 1])

    def prepare_query(
        self, points: Array, tolerance: float, distances: Array, indices: Array
    ) -> Callable[[], None]:
        """Return a step that fills `distances` and `indices` for the buffer `points`."""
        stack = np.empty((_STACK_SIZE, 7))
        scratch = np.empty(TILE_BYTES // points.itemsize + points.shape[1], points.dtype)
        factor = (1 + _TOLERANCE_FRACTION * tolerance) ** 2
        return partial(
            _search_tree, self.arrays, points, factor, distances, indices, stack, scratch
        )

    def query_neighbours(self, points: Array, count: int, tolerance: float) -> tuple[Array, Array]:
        """Return (points, count) squared distances and indices, nearest first, padded with −1."""
        points = convert_points(points, self.precision)
        if is_device_active():  # There the search is exact.
            result = np.asarray(PRIMITIVES["search_groups"](to_device(points), self._groups, count))
            return result[..., 1].view(np.float32), result[..., 0].astype(np.int64)
        distances = np.empty((len(points), count), points.dtype)
        indices = np.empty((len(points), count), np.int64)
        self.prepare_query(points, tolerance, distances, indices)()
        return distances, indices


@build_compiler(allocates=False, is_simd=True)
def fill_distinct(
    candidates: Array, column_order: Array, excluded: Array, is_taken: Array, neighbours: Array
) -> None:
    """Fill each row of `neighbours` with its first distinct `candidates`, other than `excluded`.

    Candidates are read in `column_order`, and unused slots get −1. `is_taken` is scratch, which is
    False for every point on entry and on exit.
    """
    for row in range(len(neighbours)):
        count = 0
        for position in range(len(column_order)):
            index = candidates[row, column_order[position]]
            if (
                count < neighbours.shape[1]
                and index >= 0
                and index != excluded[row]
                and not is_taken[index]
            ):
                neighbours[row, count], is_taken[index], count = index, True, count + 1
        for slot in range(neighbours.shape[1]):
            if slot < count:
                is_taken[neighbours[row, slot]] = False
            else:
                neighbours[row, slot] = -1
