"""Products of selected rows of a large feature matrix, computed without gathering the rows."""

from itertools import product
from typing import Any

import numpy as np

from covary.compute import Array
from covary.compute.blocks import TILE_BYTES
from covary.compute.compiling import build_compiler
from covary.compute.dispatch import dispatch_by_device
from covary.compute.emitter import Emitter, define_loop
from covary.compute.memory import allocate_aligned
from covary.compute.simd import (
    accumulate_sum,
    broadcast_element,
    fill_tile,
    get_element,
    load_tile,
    store_tile,
)

_compile = build_compiler("contract", allocates=False)
_BLOCK_ROWS, _BLOCK_COLUMNS = 3, 4  # Their sums, and the operands, fill the 16 AVX2 registers.


@define_loop
def _subtract_block(
    emitter: Emitter, K: Any, features: Any, queries: Any, members: Any, corner: Any
) -> None:
    """Subtract one block of inner products. Slots beyond `members` refer to the query row."""
    builder, (group, first_row, first_column) = emitter.builder, corner
    last, zero = members.shape[1], group.type(0)

    def locate_slot(slot: Any) -> Any:
        index = builder.load(
            members.get_address(
                group, emitter.select_minimum(slot, emitter.add_constant(last, -1))
            ).pointer
        )
        index = builder.select(builder.icmp_signed("<", index, zero), zero, index)
        address = features.get_address(index, vector_bytes=emitter.register_bytes)
        is_member = builder.icmp_signed("<", slot, last)
        address.pointer = builder.select(
            is_member, address.pointer, queries.get_address(group).pointer
        )
        return address

    rows = [emitter.add_constant(first_row, i) for i in range(_BLOCK_ROWS)]
    columns = [emitter.add_constant(first_column, j) for j in range(_BLOCK_COLUMNS)]
    left, right = list(map(locate_slot, rows)), list(map(locate_slot, columns))
    totals = [emitter.allocate_vector(left[0].vector) for _ in product(rows, columns)]
    with emitter.emit_loop(zero, features.shape[1], left[0].vector.count) as index:
        operands = (
            [address.add_offset(index).load_vector() for address in side] for side in (right, left)
        )
        for total, (b, a) in zip(totals, product(*operands), strict=True):
            total.accumulate_vector(a * b)
    for total, (column, row) in zip(totals, product(columns, rows), strict=True):
        is_inside = builder.and_(*(builder.icmp_signed("<=", slot, last) for slot in (row, column)))
        with builder.if_then(is_inside):
            K.get_address(group, row, column).accumulate_sum(-total.load_vector())


@dispatch_by_device
@_compile
def subtract_feature_gram_(K: Array, features: Array, queries: Array, members: Array) -> None:
    """Subtract A Aᵀ from each upper triangle of (groups, k + 1, k + 1) K.

    A stacks the rows `members` of `features` and the group's row of `queries`. The row length of
    both arrays is a multiple of the tile width. Entries for a negative member index are undefined.
    """
    for group in range(K.shape[0]):
        for row in range(0, K.shape[1], _BLOCK_ROWS):
            for column in range(row, K.shape[1], _BLOCK_COLUMNS):
                _subtract_block(K, features, queries, members, (group, row, column))


@dispatch_by_device
@_compile
def subtract_weighted_features_(
    queries: Array, features: Array, members: Array, weights: Array
) -> None:
    """Subtract from each row of `queries` the sum of `features[members]` times `weights`."""
    width = TILE_BYTES // queries.itemsize
    for group in range(queries.shape[0]):
        for slot in range(members.shape[1]):
            index, weight = (
                max(get_element(members, (group, slot)), 0),
                broadcast_element(weights, (group, slot)),
            )
            for column in range(0, queries.shape[1], width):
                residual = load_tile(queries, (group, column)) - weight * load_tile(
                    features, (index, column)
                )
                store_tile(queries, (group, column), residual)


def pack_lower_rows(T: Array) -> Array:
    """Return lower-triangular T packed by rows, each ending with the tile of its diagonal."""
    width, order = TILE_BYTES // T.itemsize, len(T)
    padded = np.pad(T, ((0, 0), (0, -order % width)))
    is_kept = np.arange(padded.shape[1]) // width <= np.arange(order)[:, None] // width
    packed = allocate_aligned((int(is_kept.sum()),), T.dtype)
    packed[:] = padded[is_kept]
    return packed


@_compile
def multiply_packed_lower(packed: Array, vector: Array, out: Array) -> None:
    """Set `out` to T `vector`, for T from `pack_lower_rows`, at twice the bandwidth of BLAS."""
    width, start, row = TILE_BYTES // packed.itemsize, 0, 0
    while start < len(packed):
        total = fill_tile(packed, 0.0)
        for column in range(0, row + 1, width):
            total = total + load_tile(packed, (start,)) * load_tile(vector, (column,))
            start += width
        out[row] = 0.0
        accumulate_sum(out, (row,), total)
        row += 1
