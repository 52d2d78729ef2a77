"""A kernel against fixed points, whose features are computed and packed once."""

from typing import Any

import numpy as np

from covary.compute import Array
from covary.compute.dispatch import is_device_active, to_device
from covary.compute.pairs import Cross, evaluate_diagonal, split_tiles
from covary.compute.plan.factors import Block, pack_tiles
from covary.compute.plan.kernel_plan import select_origin
from covary.compute.plan.row import Step, prepare_features, prepare_tiles, prepare_values
from covary.kernels import Kernel

_MAX_UNTILED_VALUES = 1_000_000  # Array code on more values than this exceeds the CPU cache.


class Predictor:
    """Computes k(X, `points`) and k(x, x) in `dtype`, for a posterior's query rows X."""

    def __init__(self, kernel: Kernel, points: Array, dtype: Any = np.float64) -> None:
        self.kernel, self.points, self.dtype = kernel, points, np.dtype(dtype)
        self._device_points: Array | None = None
        self.is_compiled = kernel.uses_driver(points.shape[1])
        if self.is_compiled:
            self._plan, self._origin = kernel.bind_plan(points.shape[1]), select_origin(points)
            self._factors = self._plan.get_factors(self.dtype)
            self._tiles = pack_tiles(self._compute_features(points)[None])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kernel, self.points, self.dtype)

    def _compute_features(self, X: Array) -> Array:
        return self._plan.compute_features(X, self._origin, self.dtype)

    def _evaluate_features(self, features: Array) -> Array:
        K: Array = self._factors.evaluate(Block(features[None], self._tiles, len(self.points)))[0]
        return K

    def compute_cross(self, X: Array) -> Array:
        """Return k(X, `points`) as a new array, with shape (n_rows, n_points)."""
        if is_device_active():
            if self._device_points is None:
                self._device_points = to_device(self.points)
            return self.kernel.evaluate(Cross(X, self._device_points, self.dtype))[0]
        if self.is_compiled:
            return self._evaluate_features(self._compute_features(X))
        if len(X) * len(self.points) < _MAX_UNTILED_VALUES:
            return self.kernel.evaluate(Cross(X, self.points, self.dtype))[0]
        K = np.empty((len(X), len(self.points)), self.dtype)
        for columns in split_tiles(self.points):
            K[:, columns] = self.kernel.evaluate(Cross(X, self.points[columns], self.dtype))[0]
        return K

    def compute_cross_and_prior(self, X: Array) -> tuple[Array, Array]:
        """Return k(X, `points`), and each row's prior variance."""
        if is_device_active() or not self.is_compiled:
            return self.compute_cross(X), self.kernel.compute_diagonal(X)
        features = self._compute_features(X)
        return self._evaluate_features(features), evaluate_diagonal(self._factors, features)[0]

    def prepare_row(self, X: Array, cross: Array, prior: Array | None = None) -> list[Step]:
        """Return steps that fill `cross`, (1, 1, n_points), and `prior` if given, from row X."""
        features = np.zeros((1, 1, self._tiles.shape[2]), self.dtype)
        steps = prepare_features(self._plan, X, self._origin, features[0])
        steps.append(
            prepare_values(self._factors, Block(features, self._tiles, len(self.points)), cross)
        )
        if prior is not None:
            block = Block.from_features(features, features)
            steps += [
                prepare_tiles(features, block.tiles),
                prepare_values(self._factors, block, prior),
            ]
        return steps
