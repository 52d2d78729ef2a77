"""How much of the variance over a whole space each candidate run would remove."""

import numpy as np

from covary.compute import Array
from covary.compute.pairs import Cross
from covary.suggest.surrogate import Surrogate


class VarianceRemoved:
    """For runs X, over the points `everywhere`. Up to `count` of them can be added."""

    def __init__(self, model: Surrogate, X: Array, everywhere: Array, count: int) -> None:
        known, self._X = model.posterior, X
        self._kernel, self._noise = known.kernel, max(model.noise, 1e-11 * model.smooth.variance)
        self._covariance = self._kernel.evaluate(Cross(X, everywhere))[0]
        self._size = len(known.data)
        self._explained = np.zeros((self._size + count, len(X)))
        if self._size:
            here, there = (
                known.inverse_factors[0] @ self._kernel.evaluate(Cross(known.points, P))[0]
                for P in (X, everywhere)
            )
            self._covariance -= here.T @ there
            self._explained[: self._size] = here
        self._variance = self._kernel.compute_diagonal(X) - (
            self._explained[: self._size] ** 2
        ).sum(axis=0)

    def logs(self) -> Array:
        total = np.maximum(self._variance, 0) + self._noise
        return np.asarray(np.log(np.vecdot(self._covariance, self._covariance) / total + 1e-300))

    def add(self, i: int) -> None:
        """Condition on run i, by a step of Cholesky's factorisation."""
        earlier = self._explained[: self._size]
        std = np.sqrt(max(self._variance[i], 0) + self._noise)
        prior = self._kernel.evaluate(Cross(self._X[[i]], self._X))[0][0]
        self._explained[self._size] = new = (prior - earlier[:, i] @ earlier) / std
        self._covariance -= np.outer(new, self._covariance[i] / std)
        self._variance -= new**2
        self._size += 1
