"""Squared norms of whitened rows in float32, where a row's rounding must not depend on the others.

BLAS uses different routines for one row and for many, which would change a float32 variance.
"""

import numpy as np

from covary.compute import Array
from covary.compute.blocks import TILE_BYTES
from covary.compute.compiling import build_compiler
from covary.compute.memory import allocate_aligned
from covary.compute.simd import accumulate_tile, broadcast_element, fill_tile, load_tile

_WIDTH = TILE_BYTES // 4
_ROWS_PER_BLOCK = 4


@build_compiler("contract", allocates=False, is_simd=True)
def _add_squares(K: Array, panels: Array, sums: Array) -> None:
    start, last = 0, len(K) - 1
    for first_column in range(0, K.shape[1], _WIDTH):
        length = min(first_column + _WIDTH, K.shape[1])
        for a in range(0, len(K), _ROWS_PER_BLOCK):
            b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
            sum_a = sum_b = sum_c = sum_d = fill_tile(K, 0.0)
            for i in range(length):
                tile = load_tile(panels, (start + i,))
                sum_a = sum_a + broadcast_element(K, (a, i)) * tile
                sum_b = sum_b + broadcast_element(K, (b, i)) * tile
                sum_c = sum_c + broadcast_element(K, (c, i)) * tile
                sum_d = sum_d + broadcast_element(K, (d, i)) * tile
            accumulate_tile(sums, (a,), sum_a * sum_a)
            accumulate_tile(sums, (a + 1,), sum_b * sum_b)
            accumulate_tile(sums, (a + 2,), sum_c * sum_c)
            accumulate_tile(sums, (a + 3,), sum_d * sum_d)
        start += length


class Whitener:
    """Stores lower-triangular T as panels of Tᵀ, each one tile wide and ending at the diagonal."""

    def __init__(self, T: Array) -> None:
        blocks = [T[start : start + _WIDTH, : start + _WIDTH] for start in range(0, len(T), _WIDTH)]
        self._panels = allocate_aligned((sum(b.shape[1] for b in blocks), _WIDTH), np.float32)
        self._panels[:], start = 0.0, 0
        for block in blocks:
            self._panels[start : start + block.shape[1], : len(block)] = block.T
            start += block.shape[1]

    def compute_squared_norms(self, K: Array) -> Array:
        """Return |T k|² in float64, for each row k of the C-contiguous float32 matrix K."""
        sums = np.zeros((len(K) + _ROWS_PER_BLOCK - 1, _WIDTH), np.float32)
        _add_squares(K, self._panels, sums)
        return np.add.reduce(sums[: len(K)], axis=1, dtype=np.float64)  # type: ignore[no-any-return]
