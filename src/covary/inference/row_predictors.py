"""Single-row prediction from an exact posterior, where Python overhead dominates the batch path.

A row predictor allocates its buffers once, and then replays a list of compiled calls on them.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from covary.compute import Array, linalg
from covary.compute.plan.row import Step
from covary.gp import GP
from covary.inference.coefficients import Coefficients
from covary.inference.predictor import Predictor
lazy from covary.compute.whitening import Whitener

_NO_ROUGHNESS = np.empty((1, 0))


class RowPredictor(Protocol):
    def __call__(self, X: Array, with_variance: bool) -> tuple[Array, Array, Array]:
        """Return one row's `Moments` fields. Without `with_variance`, only the mean is valid."""


class RowPredictorPool:
    """Assigns each row predictor to one thread at a time. Copies and pickles are empty."""

    def __init__(self) -> None:
        self._idle: list[RowPredictor | None] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @property
    def is_ready(self) -> bool:
        return any(self._idle)

    def predict(
        self, X: Array, with_variance: bool, build: Callable[[], RowPredictor | None]
    ) -> tuple[Array, Array, Array] | None:
        """Predict with an idle predictor, or one from `build`. Return None if `build` does."""
        try:
            predictor = self._idle.pop()
        except IndexError:
            predictor = build()
        try:
            return None if predictor is None else predictor(X, with_variance)
        finally:
            self._idle.append(predictor)


class MeanBasis:
    """Adds the posterior of a mean's coefficients to one row's prediction."""

    def __init__(self, gp: GP, coefficients: Coefficients | None) -> None:
        self._basis = gp.basis if coefficients else None
        if coefficients and gp.basis:
            self._target_count = len(coefficients.shift)
            self._matrix = np.hstack(
                [np.asarray(coefficients.mean).T, np.asarray(coefficients.covariance_factor)[0]]
            )
            is_constant = gp.basis.directions is None
            self._constant = gp.basis(np.empty((1, 0)))[0] if is_constant else None

    def evaluate(self, X: Array) -> Array:
        assert self._basis is not None
        return self._basis(X)[0] if self._constant is None else self._constant  # type: ignore[no-any-return]

    def add_coefficients(self, X: Array, columns: Array) -> tuple[Array, float]:
        """Return the mean and added variance, from predicted columns of `GP.append_basis`."""
        if self._basis is None:
            return columns, 0.0
        target_count = self._target_count
        products = (self.evaluate(X) - columns[target_count:]).dot(self._matrix)
        return columns[:target_count] + products[:target_count], float(
            products[target_count:].dot(products[target_count:])
        )


class ExactMember(Protocol):
    gp: GP

    @property
    def coefficients(self) -> Coefficients | None: ...

    @property
    def predictor(self) -> Predictor: ...

    @property
    def weights(self) -> Array: ...

    @property
    def mean_weights(self) -> Array: ...

    @property
    def inverse_factors(self) -> list[Array]: ...

    @property
    def packed_factor(self) -> Whitener | None: ...


class ExactRowPredictor:
    """The mean of the `members`, with the first one's variance plus the variance of their means."""

    def __init__(self, members: Sequence[ExactMember]) -> None:
        first, predictor = members[0], members[0].predictor
        self._row = np.empty((1, predictor.points.shape[1]))
        values = np.empty((len(members), 1, 1, len(predictor.points)), predictor.dtype)
        self._prior, self._steps = np.empty((1, 1, 1), predictor.dtype), list[Step]()
        for index, member in enumerate(members):
            self._steps += member.predictor.prepare_row(
                self._row, values[index], None if index else self._prior
            )
        self._values, self._K = values[:, 0, 0], np.empty((len(members), len(predictor.points)))
        self._whitened, self._weights = self._K[0], np.asarray(first.weights)
        self._first = first
        self._mean_basis, self._basis = MeanBasis(first.gp, first.coefficients), first.gp.basis
        self._mean_weights = np.array([np.asarray(member.mean_weights) for member in members])
        self._coefficients = np.array(
            [np.asarray(m.coefficients.mean) for m in members if m.coefficients]
        )
        self._averaging = np.full(len(members), 1 / len(members))

    @cached_property
    def _whiten(self) -> Step:
        """Built lazily, so that a loaded model predicts means without factorising."""
        return linalg.prepare_lower_product(
            np.asarray(self._first.inverse_factors[0]), self._whitened
        )

    def __call__(self, X: Array, with_variance: bool) -> tuple[Array, Array, Array]:
        self._row[:] = X
        for step in self._steps:
            step()
        self._K[:] = self._values
        mean, variance = self._mean_basis.add_coefficients(X, self._whitened.dot(self._weights))
        if len(self._K) > 1:
            means = np.vecmat(self._K, self._mean_weights)
            if self._basis:
                means += self._coefficients.dot(self._mean_basis.evaluate(X))
            mean = self._averaging.dot(means)
            means -= mean
            between_variance = float(np.vdot(means, means)) / means.size
        else:
            between_variance = 0.0
        if with_variance and (whitener := self._first.packed_factor):
            variance += self._prior.item() - whitener.compute_squared_norms(self._values[:1]).item()
        elif with_variance:
            self._whiten()
            variance += self._prior.item() - self._whitened.dot(self._whitened)
        return mean[None], np.array([[max(variance, 0.0) + between_variance]]), _NO_ROUGHNESS
