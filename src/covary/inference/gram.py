"""The lower triangle of a kernel matrix on one set of points."""

from collections.abc import Callable
from typing import Any

import numpy as np

from covary.compute import Array, get_namespace, linalg
from covary.compute.dispatch import get_active_namespace
from covary.compute.pairs import Backward, Cross, Pairs, Triangle, split_tiles
from covary.compute.threads import map_parallel
from covary.kernels import Kernel


class Gram:
    """Builds k(X, X), and with `differentiable` keeps what the backward step needs.

    The driver fills a triangle directly. Array code runs on square tiles, which fit the cache.
    """

    def __init__(
        self,
        kernel: Kernel,
        X: Array,
        *,
        differentiable: bool = False,
        track_inputs: bool = False,
        dtype: Any = np.float64,
    ) -> None:
        self.kernel, self.X, self.dtype = kernel, X, dtype
        self.differentiable, self.track_inputs = differentiable, track_inputs
        self._tiles: list[tuple[slice, slice]] = []
        if not kernel.uses_driver(X.shape[1]):
            slices = split_tiles(X)
            self._tiles = [
                (rows, columns) for i, rows in enumerate(slices) for columns in slices[: i + 1]
            ]
        self._tape: list[tuple[Pairs, Backward]] = []

    def build_lower(self) -> Array:
        """Return k(X, X) as a new matrix, of which only the lower triangle is valid."""
        if not self._tiles:
            triangle = Triangle(self.X, self.dtype, track_inputs=self.track_inputs)
            values: Array
            values, backward = self.kernel.evaluate(triangle)
            self._tape = [(triangle, backward)]
            return values
        K: Array = get_active_namespace().empty((len(self.X),) * 2, dtype=self.dtype)

        def fill_tile(tile: tuple[slice, slice]) -> tuple[Pairs, Backward] | None:
            pairs = Cross(
                self.X[tile[0]], self.X[tile[1]], self.dtype, track_inputs=self.track_inputs
            )
            K[tile], backward = self.kernel.evaluate(pairs)
            return (pairs, backward) if self.differentiable else None

        self._tape = [step for step in map_parallel(fill_tile, self._tiles) if step]
        return K

    def backward(self, G: Array) -> tuple[Array, Array]:
        """Map G, the gradient in the lower triangle, to the gradients in the parameters and X."""
        if not self._tiles:
            [(triangle, backward)] = self._tape
            gradient, grad_points = backward(G), triangle.input_gradient
            return gradient, np.zeros(self.X.shape) if grad_points is None else grad_points.T
        xp, grad_X = get_namespace(G), np.zeros_like(self.X)

        def backpropagate_tile(index: int) -> Array:
            rows, columns = self._tiles[index]
            G_tile = xp.asarray(G[rows, columns]).astype(self.dtype, order="C")
            return self._tape[index][1](linalg.zero_upper_(G_tile) if rows == columns else G_tile)

        gradients = map_parallel(backpropagate_tile, range(len(self._tiles)))
        for (rows, columns), (pairs, _) in zip(self._tiles, self._tape, strict=True):
            if pairs.input_gradient is not None:
                grad_X[rows] += pairs.input_gradient[:, : pairs.shape[0]].T
                grad_X[columns] += pairs.input_gradient[:, pairs.shape[0] :].T
        return sum(gradients[1:], gradients[0]), grad_X


class TreeGram:
    """A `ParametricGram` that rebuilds the kernel at each call, for user-defined kernels."""

    def __init__(self, build_kernel: Callable[[Array], Kernel], X: Array, dtype: Any) -> None:
        self._build_kernel, self._X, self._dtype = build_kernel, X, dtype

    def evaluate(self, parameters: Array) -> Array:
        self._gram = Gram(
            self._build_kernel(parameters), self._X, differentiable=True, dtype=self._dtype
        )
        return linalg.zero_upper_(self._gram.build_lower())

    def compute_parameter_gradient(self, G: Array) -> Array:
        return self._gram.backward(G)[0]
