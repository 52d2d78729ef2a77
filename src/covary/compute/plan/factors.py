"""A sum of products of factors, evaluated on features by the compiled driver."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from covary.compute import Array
from covary.compute.blocks import BUFFER_COUNT, TILE_BYTES, TILES_PER_CHUNK
from covary.compute.formulas import METRICS, PROFILES, Formula, apply_identity
from covary.compute.memory import allocate_aligned, get_scratch
lazy from covary.compute.plan import driver

UNBOUNDED = 1 << 40  # A limit of a band that excludes no pair.


def pack_tiles(columns: Array) -> Array:
    """Return (groups, columns, features) features in the layout that the driver reads."""
    (group_count, column_count, feature_count), width = (
        columns.shape,
        TILE_BYTES // columns.itemsize,
    )
    tile_count = -(-column_count // width)
    tiles = allocate_aligned((group_count, tile_count, feature_count, width), columns.dtype)
    driver.fill_tiles(columns, tiles)
    return tiles


class Block(NamedTuple):
    """The pairs of a row and a column of the same group with `low` ≤ column − row ≤ `high`.

    `rows` is (groups, rows, features), and `tiles` holds at least `column_count` packed columns.
    """

    rows: Array
    tiles: Array
    column_count: int
    low: int = -UNBOUNDED
    high: int = UNBOUNDED

    @classmethod
    def from_features(
        cls, rows: Array, columns: Array, low: int = -UNBOUNDED, high: int = UNBOUNDED
    ) -> Block:
        return cls(rows, pack_tiles(columns), columns.shape[1], low, high)


class FactorGradients(NamedTuple):
    """Gradients in a block's rows and columns, and in the scalars followed by the weights."""

    rows: Array
    columns: Array
    coefficients: Array


class Factors(NamedTuple):
    """The arrays that `driver` describes, in the precision of the values."""

    table: Array
    scalars: Array
    weights: Array

    @classmethod
    def from_metric(cls, metric: Formula, weights: Array, dtype: Any) -> Factors:
        """Return one factor that is `metric` itself, with a feature for each of `weights`."""
        table = [[METRICS.index(metric), PROFILES.index(apply_identity), 0, len(weights), 0, 1]]
        return cls(np.array(table), np.ones((2, 1), dtype), np.array(weights, dtype))

    def evaluate(self, block: Block, out: Array | None = None) -> Array:
        """Return (groups, rows, columns) values. Outside the band, `out` is arbitrary."""
        rows, _, column_count, low, high = block
        if out is None:
            allocate: Callable[..., Array] = np.empty if high - low == 2 * UNBOUNDED else np.zeros
            out = allocate((*rows.shape[:2], column_count), rows.dtype)
        buffers = get_scratch((BUFFER_COUNT, TILES_PER_CHUNK + 1, block.tiles.shape[3]), out.dtype)
        driver.run_pairs(*self.list_forward_arguments(block, out), buffers)
        return out

    def list_forward_arguments(self, block: Block, out: Array) -> tuple[Any, ...]:
        """Return the driver's arguments before `buffers`, with placeholders for gradients."""
        rows, tiles, column_count, low, high = block
        arrays, band = (rows, tiles, self.weights), (low, high, column_count)
        return self.table, self.scalars, arrays, band, out, (rows, tiles, self.scalars), rows

    def backpropagate_block(self, block: Block, grad_values: Array) -> FactorGradients:
        """`grad_values` is shaped like the values, and is read only inside the band."""
        rows, tiles, column_count, low, high = block
        dtype, width, scalar_count = rows.dtype, tiles.shape[3], self.scalars.size
        grad_rows, grad_tiles = np.zeros(rows.shape, dtype), np.zeros(tiles.shape, dtype)
        lanes = np.zeros((scalar_count + len(self.weights), width), dtype)
        driver.run_pairs(
            self.table,
            self.scalars,
            (rows, tiles, self.weights),
            (low, high, column_count),
            np.ascontiguousarray(grad_values, dtype),
            (grad_rows, grad_tiles, lanes[scalar_count:]),
            lanes[:scalar_count].reshape(2, -1, width),
            get_scratch((BUFFER_COUNT + 3 * len(self.table), TILES_PER_CHUNK + 1, width), dtype),
        )
        shape = len(tiles), tiles.shape[1] * width, tiles.shape[2]
        grad_columns = grad_tiles.transpose(0, 1, 3, 2).reshape(shape)[:, :column_count]
        return FactorGradients(grad_rows, grad_columns, lanes.sum(axis=1, dtype=np.float64))
