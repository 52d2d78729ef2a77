"""The covariance between a function's values and its derivatives."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from covary.compute import Array
from covary.compute.dispatch import activate_namespace, to_device
from covary.compute.pairs import Backward, Cross, Diagonal, Pairs
from covary.core.parameters import Parametrised, Scales
from covary.kernels.base import Kernel, Term

_RELATIVE_STEP = 1e-3  # In lengthscales. Truncation error is step², and rounding 1e-16 / step².
_MIN_RELEVANCE = 0.03


class WithDerivatives(Kernel):
    """The last column is the observation type: 0 for f, and j for ∂f/∂x in column j − 1.

    A derivative is a central difference with a step of 1e-3 lengthscales, per unit of `spans`.
    That is linear in f, so the matrix is positive semi-definite for any smooth `kernel`.
    """

    kernel: Kernel
    spans: Array

    def build_stencil(self, X: Array) -> tuple[Array, sparse.csr_array]:
        """Return evaluation points, and the matrix that maps f at them to `X`'s observations."""
        relevance = self.kernel.compute_relevance(self.spans)
        steps = (
            _RELATIVE_STEP
            * self.spans
            / np.where(relevance > 0, np.maximum(relevance, _MIN_RELEVANCE), 1)
        )
        rows = np.flatnonzero(X[:, -1])
        column = X[rows, -1].astype(int) - 1
        above, below, weights = X[:, :-1].copy(), X[rows, :-1], np.ones(len(X))
        above[rows, column] += steps[column]
        below[np.arange(len(rows)), column] -= steps[column]
        width = above[rows, column] - below[np.arange(len(rows)), column]
        weights[rows] = self.spans[column] / width
        entry_indices = np.append(np.arange(len(X)), rows), np.arange(len(X) + len(rows))
        return np.vstack([above, below]), sparse.csr_array(
            (np.append(weights, -weights[rows]), entry_indices)
        )

    def evaluate(self, pairs: Pairs) -> tuple[Array, Backward]:
        if isinstance(pairs, Diagonal) and not pairs.points[-1].any():
            return self.kernel.evaluate(Diagonal(pairs.points[:-1].T))
        assert isinstance(pairs, Cross), "only Exact supports derivative observations"
        (A, left), (B, right) = (
            self.build_stencil(x.T) for x in pairs.split_sides(np.asarray(pairs.points))
        )
        with activate_namespace(None):
            K, kernel_backward = self.kernel.evaluate(Cross(A, B))
        values = np.ascontiguousarray(left @ K @ right.T)

        def backward(G: Array) -> Array:
            with activate_namespace(None):
                return kernel_backward(np.ascontiguousarray(left.T @ np.asarray(G) @ right))

        return to_device(values), backward

    @property
    def children(self) -> Sequence[Kernel]:
        return (self.kernel,)

    def get_terms(self) -> list[Term]:
        return self.kernel.get_terms()

    def scale_variance(self, factor: float) -> Self:
        return self.replace(kernel=self.kernel.scale_variance(factor))

    def compute_relevance(self, std: Array) -> Array:
        return np.append(self.kernel.compute_relevance(std[:-1]), 0.0)

    def iter_leaves(self, scales: Scales) -> Iterator[tuple[Parametrised, Scales]]:
        return self.kernel.iter_leaves(replace(scales, std=scales.std[:-1], rms=scales.rms[:-1]))

    def replace_parameters(self, changes: Iterator[dict[str, Any]]) -> Self:
        return self.replace(kernel=self.kernel.replace_parameters(changes))
