"""The low-rank component of the full-scale approximation, whose posterior is a sum over rows."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from covary.compute import Array, factor, linalg
from covary.compute.blocks import TILE_BYTES, split_row_blocks
from covary.compute.dispatch import (
    activate_namespace,
    cached_by_device,
    get_active_namespace,
    is_device_active,
    to_device,
)
from covary.compute.memory import allocate_aligned
from covary.compute.threads import sum_parallel
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference.gram import Gram
from covary.inference.predictor import Predictor

# The jitter keeps K − A Aᵀ positive definite despite rounding.
JITTER = {"float64": 1e-8, "float32": 1e-5}


class LowRankPart(NamedTuple):
    """Some rows' features and precisions, and the posterior of v.

    `mean` is (points, columns), and the covariance is TᵀT for T = `inverse_factor`. Rows of
    `features` are padded with zeros to a whole number of tiles.
    """

    features: Array
    precision: Array
    mean: Array
    inverse_factor: Array


class Projection:
    """Maps rows to their whitened features A = K_nm L⁻ᵀ at the points `Z`, in `dtype`."""

    def __init__(self, gp: GP, Z: Array, dtype: str, jitter: float | None = None) -> None:
        self.gp, self.Z, self.dtype, self.jitter = gp, Z, dtype, jitter or JITTER[dtype]

    def prepare_caches(self) -> object:
        """Compute what blocks read, before they run in parallel."""
        return self.predictor, self._device_whitener

    @cached_property
    def whitener(self) -> Array:
        with activate_namespace(None):
            build_gram = Gram(self.gp.kernel, self.Z).build_lower
            L = factor.factorize_with_jitter(build_gram, self.jitter)[0]
            return linalg.zero_upper_(factor.invert_lower_(L)).astype(self.dtype, copy=False)

    @cached_property
    def predictor(self) -> Predictor:
        with activate_namespace(None):
            return Predictor(self.gp.kernel, self.Z, self.dtype)

    @cached_by_device
    def _device_whitener(self) -> Array:
        return to_device(self.whitener)

    def allocate_features(self, row_count: int) -> Array:
        count = len(self.Z)
        if is_device_active():
            return cast(Array, get_active_namespace().zeros((row_count, count), dtype=self.dtype))
        features = allocate_aligned((row_count, count + -count % (TILE_BYTES // 4)), self.dtype)
        features[:, count:] = 0.0
        return features

    def fill_features(self, X: Array, out: Array) -> Array:
        """Return the (rows, points) view of `out` that holds the whitened features of X."""
        A = out[:, : len(self.Z)]
        A[:] = self.predictor.compute_cross(X)
        return linalg.multiply_lower_(A, self._device_whitener, transpose=True)

    def compute_precision(self, X: Array, A: Array, noise: Array) -> Array:
        """Return the reciprocal of each row's `noise` plus the variance that A leaves."""
        prior = self.gp.kernel.compute_diagonal(X)
        unexplained = prior - linalg.compute_row_dots(A, A)
        precision: Array = 1 / (noise + np.maximum(unexplained, self.jitter * prior))
        return precision

    def sum_rows(
        self,
        rows: Dataset,
        noise: Array,
        store: Callable[[slice, Array, Array], None] | None = None,
    ) -> list[Array]:
        """Return the precision and the shift that `rows` add to v.

        `store` gets each block's slice, padded features and precisions.
        """

        def sum_block(block: slice) -> list[Array]:
            X = rows.X[block]
            A = self.fill_features(X, features := self.allocate_features(len(X)))
            weights = self.compute_precision(X, A, noise[block])
            if store:
                store(block, features, weights)
            columns = self.gp.append_basis(X, rows.y[block]) * weights[:, None]
            return [
                linalg.compute_weighted_gram(A, weights).astype(float),
                (A.T @ columns.astype(A.dtype)).astype(float),
            ]

        self.prepare_caches()
        sums = sum_parallel(sum_block, split_row_blocks(len(rows), len(self.Z)))
        return list(map(np.asarray, sums))

    def solve_sums(self, gram: Array, shift: Array) -> tuple[Array, Array]:
        """Return the `mean` and `inverse_factor` of v, from the totals of `sum_rows`."""
        with activate_namespace(None):
            L = factor.factorize_with_jitter(lambda: gram + np.eye(len(gram)))[0]
            inverse_factor = linalg.zero_upper_(factor.invert_lower_(L))
        mean = inverse_factor.T @ (inverse_factor @ shift)
        return mean.astype(self.dtype), inverse_factor.astype(self.dtype, copy=False)
