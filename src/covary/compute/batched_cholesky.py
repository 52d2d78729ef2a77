"""Factorising and solving many small matrices, each while it is in the cache.

A matrix is stored in its upper triangle, so that a column of its Cholesky factor is contiguous.
"""

import numpy as np

from covary.compute import Array
from covary.compute.blocks import TILE_BYTES
from covary.compute.compiling import build_compiler
from covary.compute.dispatch import dispatch_by_device
from covary.compute.memory import allocate_aligned, get_workspace
from covary.compute.simd import (
    broadcast_element,
    fill_tile,
    load_prefix,
    load_tile,
    mask_lanes,
    store_prefix,
    store_tile,
)

_compile = build_compiler("contract", allocates=False, is_simd=True)
_ROWS_PER_BLOCK = 4
_MAX_SIZE_BY_COLUMNS = 100  # Above this order, reading U by columns causes cache misses.


@_compile
def fill_factors(K: Array, noise: Array, jitter: float, U: Array, variance: Array) -> None:
    """If U has columns for a second matrix, they receive U⁻ᵀ, by eliminating an identity."""
    size, width = K.shape[1], TILE_BYTES // K.itemsize
    padded_size = size + -size % width
    for group in range(K.shape[0]):
        for start in range(0, size, _ROWS_PER_BLOCK):
            # A block's rows share each load of the earlier rows. Padding rows repeat the last one.
            last, first_column = size - 1, start - start % width
            a, b, c = start, min(start + 1, last), min(start + 2, last)
            d = min(start + 3, last)
            end_column = min(padded_size + d + 1, U.shape[2])
            for column in range(first_column, end_column, width):
                sum_a = sum_b = sum_c = sum_d = fill_tile(K, 0.0)
                for i in range(max(column - padded_size, 0), start):
                    tile = load_tile(U, (group, i, column))
                    sum_a = sum_a + broadcast_element(U, (group, i, a)) * tile
                    sum_b = sum_b + broadcast_element(U, (group, i, b)) * tile
                    sum_c = sum_c + broadcast_element(U, (group, i, c)) * tile
                    sum_d = sum_d + broadcast_element(U, (group, i, d)) * tile
                store_tile(U, (group, a, column), sum_a)
                store_tile(U, (group, b, column), sum_b)
                store_tile(U, (group, c, column), sum_c)
                store_tile(U, (group, d, column), sum_d)
            for row in range(start, d + 1):
                scale = 0.0
                for column in range(first_column, end_column, width):
                    if column < size:
                        residual = load_prefix(K, (group, row, column), size - column)
                    else:
                        lane = padded_size + row - column
                        residual = mask_lanes(fill_tile(K, 1.0), lane, lane + 1)
                    residual = residual - load_tile(U, (group, row, column))
                    for i in range(start, row):
                        weight = broadcast_element(U, (group, i, row))
                        residual = residual - weight * load_tile(U, (group, i, column))
                    if column <= row:
                        store_tile(U, (group, row, column), residual)
                        absolute_jitter = jitter * K[group, row, row]
                        pivot = U[group, row, row] + noise[group, row] + absolute_jitter
                        if noise[group, row] >= 0 and pivot > absolute_jitter / 2:
                            scale = 1 / np.sqrt(pivot)
                        variance[group] = max(pivot, absolute_jitter)
                        residual = mask_lanes(residual, row - column, width)
                    store_tile(U, (group, row, column), residual * fill_tile(K, scale))
                U[group, row, row] = scale


@dispatch_by_device
def factorize_groups(K: Array, noise: Array, jitter: float) -> tuple[Array, Array]:
    """Return U with UᵀU = K + diag(noise), and the last slot's variance given the others.

    K is (groups, slots, slots), and U may have padding columns. U's diagonal is stored as
    reciprocals. It is 0, which drops the slot, where the noise is negative (an unused slot) or the
    slot is linearly dependent on earlier ones.
    """
    (group_count, size, _), width = K.shape, TILE_BYTES // K.itemsize
    U, variance = (
        allocate_aligned((group_count, size, size + -size % width), K.dtype),
        np.empty(group_count),
    )
    fill_factors(
        np.ascontiguousarray(K), np.ascontiguousarray(noise, np.float64), jitter, U, variance
    )
    return U, variance


def compute_inverse_factor(K: Array, noise: Array, jitter: float) -> Array:
    """Return L⁻¹, with L Lᵀ = K + diag(noise), in memory that this thread's next call reuses.

    A pivot that is not positive gives a zero row. Up to an order of a few hundred, this is about
    three times as fast as LAPACK's potrf and trtri.
    """
    order, width = len(K), TILE_BYTES // K.itemsize
    padded_order = order + -order % width
    # An odd tile count per row avoids cache set conflicts when reading a column.
    U = get_workspace("inverse_factor", (1, order, 2 * padded_order + width), K.dtype)
    inverse = U[0, :, padded_order : padded_order + order]
    inverse.fill(0.0)
    fill_factors(K[None], noise[None], jitter, U, np.empty(1))
    return inverse


@build_compiler("contract", "reassoc", allocates=False)
def substitute_groups(U: Array, Y: Array, transpose: bool) -> None:
    size = Y.shape[1]
    for group in range(Y.shape[0]):
        for step in range(size):
            i = step if transpose else size - 1 - step
            later_indices, residual = range(np.uintp(i + 1), np.uintp(size)), Y[group, i]
            if not transpose and size > _MAX_SIZE_BY_COLUMNS:
                for j in later_indices:
                    residual -= U[group, i, j] * Y[group, j]
            solved = Y[group, i] = residual * U[group, i, i]
            if transpose:
                for j in later_indices:
                    Y[group, j] -= solved * U[group, i, j]
            elif size <= _MAX_SIZE_BY_COLUMNS:
                for j in range(np.uintp(i)):
                    Y[group, j] -= solved * U[group, j, i]


@dispatch_by_device
def solve_groups(U: Array, Y: Array, transpose: bool) -> Array:
    """Return U⁻¹Y, or with `transpose` U⁻ᵀY, for (groups, k) Y and the first k slots of U."""
    solution = np.array(Y, U.dtype, order="C")
    substitute_groups(U, solution, transpose)
    return solution


@_compile
def _fill_symmetric_outer(u: Array, w: Array, out: Array) -> None:
    size, width = u.shape[1], TILE_BYTES // u.itemsize
    for group in range(u.shape[0]):
        for column in range(0, size, width):
            u_tile = load_prefix(u, (group, column), size - column)
            w_tile = load_prefix(w, (group, column), size - column)
            for row in range(size):
                tile = broadcast_element(u, (group, row)) * w_tile
                tile = tile + broadcast_element(w, (group, row)) * u_tile
                store_prefix(
                    out, (group, row, column), mask_lanes(tile, row - column, width), size - column
                )
        for row in range(size):
            out[group, row, row] = u[group, row] * w[group, row]


@dispatch_by_device
def build_symmetric_outer(u: Array, w: Array) -> Array:
    """For (groups, slots) u and w, return upper triangles of u wᵀ + w uᵀ, with half diagonals."""
    out = np.empty((*u.shape, u.shape[1]), u.dtype)
    _fill_symmetric_outer(np.ascontiguousarray(u), np.ascontiguousarray(w, u.dtype), out)
    return out
