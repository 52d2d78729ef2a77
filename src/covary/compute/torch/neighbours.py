"""An exact nearest-neighbour search of a `TiledTree`'s leaves, in large batches of tensors."""

import math

import torch
from torch import Tensor

_VALUES_PER_STEP = {"cpu": 1 << 22, "cuda": 1 << 27}
_GROUPS_PER_TILE = 512  # A group of g tiles is one of about 512 g, which balances the two stages.
_INDEX_MASK = 0xFFFFFFFF


def group_tiles(tiles: Tensor, members: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Join adjacent tiles. Return (groups, dimensions, slots) points, their indices and their box.

    Unused slots have infinite coordinates, and the index −1.
    """
    size = math.ceil(math.sqrt(len(tiles) / _GROUPS_PER_TILE))
    padding = -len(tiles) % size
    tiles = torch.cat([tiles, tiles.new_full((padding, *tiles.shape[1:]), torch.inf)])
    members = torch.cat([members, members.new_zeros(padding, members.shape[1])])
    points = tiles.unflatten(0, (-1, size)).transpose(1, 2).flatten(2)
    is_unused = points.isinf()
    indices = members.reshape(len(points), -1).long().masked_fill(is_unused[:, 0], -1)
    return points, indices, points.amin(2).T, points.masked_fill(is_unused, -torch.inf).amax(2).T


def _pack_keys(distances: Tensor, indices: Tensor) -> Tensor:
    """Return integers in the order of (distance, index), as `topk` breaks ties in no fixed way."""
    return distances.float().view(torch.int32).long() << 32 | indices & _INDEX_MASK


def _unpack_distances(keys: Tensor) -> Tensor:
    return (keys >> 32).int().view(torch.float32)


def _search_block(groups: tuple[Tensor, ...], queries: Tensor, count: int, budget: int) -> Tensor:
    """Scan each query's groups, nearest box first, until no box can hold a nearer point."""
    points, indices, low, high = groups
    bounds = queries.new_zeros(len(queries), len(points))
    for column, low_column, high_column in zip(queries.T[:, :, None], low, high, strict=True):
        gap = torch.clamp(column, low_column, high_column).sub_(column)
        bounds.addcmul_(gap, gap)
    # The margin covers rounding, as a distance sums its terms in another order.
    bounds, order = (bounds.float() * (1 - 1e-5)).sort(dim=1, stable=True)
    shape, active = (len(queries), count), torch.arange(len(queries), device=queries.device)
    best = _pack_keys(bounds.new_full(shape, torch.inf), indices.new_full(shape, -1))
    start = 0
    while len(active):
        stop = start + max(1, min(budget // (len(active) * points[0].numel()), max(start, 4)))
        visited = order[active, start:stop]
        distances = points[visited].sub_(queries[active, None, :, None]).square_().sum(2)
        keys = torch.cat([best[active], _pack_keys(distances, indices[visited]).flatten(1)], 1)
        best[active] = nearest = keys.topk(count, largest=False).values
        if (start := stop) >= len(points):
            break
        active = active[bounds[active, start] <= _unpack_distances(nearest[:, -1])]
    return best


def search_groups(queries: Tensor, groups: tuple[Tensor, ...], count: int) -> Tensor:
    """Return (queries, count, 2) int32: each neighbour's index, and its squared distance's bits."""
    budget = _VALUES_PER_STEP[queries.device.type]
    block_size = max(1, budget // max(len(groups[0]), 4 * groups[0][0].numel(), 4 * count))
    keys = torch.cat(
        [_search_block(groups, block, count, budget) for block in queries.split(block_size)]
    )
    return torch.stack([keys.int(), (keys >> 32).int()], dim=2)
