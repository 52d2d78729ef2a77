"""Prior means: known functions, and constant or linear bases with inferred coefficients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covary.compute import Array, get_namespace
from covary.core.settings import check_choice

Mean = Callable[[Array], Array]
_MEAN_NAMES = ("constant", "zero", "linear")


@dataclass(frozen=True)
class LinearMean:
    """intercept + (x − centre) · slopes, with shape (rows, targets); constant without `slopes`.

    If `input_bounds` is set, to rows (low, high), the inputs are first clipped to them.
    """

    intercept: Array
    centre: Array | None = None
    slopes: Array | None = None
    input_bounds: Array | None = None

    def __call__(self, X: Array) -> Array:
        if self.slopes is None:
            return self.intercept[None].repeat(len(X), 0)
        clipped = X if self.input_bounds is None else np.clip(X, *self.input_bounds)
        values: Array = self.intercept + (clipped - self.centre) @ self.slopes
        return values

    @classmethod
    def fit_constant(cls, y: Array, weights: Array | None = None) -> LinearMean:
        return cls(_compute_mean(y, weights))

    @classmethod
    def fit_least_squares(
        cls, X: Array, y: Array, weights: Array | None = None, *, clip_inputs: bool = False
    ) -> LinearMean:
        (centre, directions), intercept = _compute_whitening(X, weights), _compute_mean(y, weights)
        fractions = np.full(len(X), 1 / len(X)) if weights is None else weights / weights.sum()
        slopes = directions @ (
            directions.T @ ((X - centre).T @ ((y - intercept) * fractions[:, None]))
        )
        bounds = np.stack([X.min(axis=0), X.max(axis=0)]) if clip_inputs else None
        return cls(intercept, centre, slopes, bounds)


def zero_categorical_columns(X: Array, categorical: Sequence[int]) -> Array:
    """Set the `categorical` columns of `X` to zero, so that a linear fit gives them no slope."""
    return X * ~np.isin(np.arange(X.shape[1]), categorical) if len(categorical) else X


def _compute_mean(values: Array, weights: Array | None) -> Array:
    """Average `values` about their first row, so that a constant column's mean is exact."""
    return np.asarray(values[0] + np.average(values - values[0], axis=0, weights=weights))


def _compute_whitening(X: Array, weights: Array | None) -> tuple[Array, Array]:
    """Return the centre, and (columns, rank) directions that are uncorrelated, of variance 1."""
    centre = _compute_mean(X, weights)
    centred = X - centre
    centred *= len(X) ** -0.5 if weights is None else np.sqrt(weights / weights.sum())[:, None]
    covariance = centred.T @ centred
    std = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1.0))[:, None]
    # Decompose the correlation matrix, so that the rank does not depend on the columns' units.
    variances, vectors = np.linalg.eigh(covariance / std / std.T)
    is_nonzero = variances > 1e-10 * variances[-1]
    return centre, vectors[:, is_nonzero] / np.sqrt(variances[is_nonzero]) / std


@dataclass(frozen=True)
class Basis:
    """h(x) = prior_std · [1, (x − centre) · directions]. Without directions, a constant.

    h(x) · β is added to f, with β ~ N(0, I) (Rasmussen and Williams, section 2.7).
    """

    prior_std: float
    centre: Array | None = None
    directions: Array | None = None

    @classmethod
    def from_inputs(cls, prior_std: float, X: Array, weights: Array | None) -> Basis:
        return cls(prior_std, *_compute_whitening(X, weights))

    @property
    def size(self) -> int:
        return 1 if self.directions is None else 1 + self.directions.shape[1]

    def __call__(self, X: Array) -> Array:
        """Return (..., size) values, for (..., columns) inputs."""
        H: Array = get_namespace(X).full((*X.shape[:-1], self.size), self.prior_std)
        if self.directions is not None:
            H[..., 1:] *= (X - self.centre) @ self.directions
        return H

    @property
    def coefficient_matrix(self) -> Array:
        """The matrix that maps β to the intercept, followed by any slopes."""
        if self.directions is None or self.centre is None:
            return np.array([[self.prior_std]])
        slopes = np.pad(self.directions, ((0, 0), (1, 0)))
        intercept = np.eye(1, self.size) - self.centre @ slopes
        return np.asarray(self.prior_std * np.vstack([intercept, slopes]))


@dataclass(frozen=True)
class UserMean:
    """A user's function of the inputs, with its result checked."""

    function: Callable[[Array], Any]

    def __call__(self, X: Array) -> Array:
        values = np.asarray(self.function(X.copy()), dtype=float)
        if values.shape not in ((len(X),), (len(X), 1)) or not np.isfinite(values).all():
            raise ValueError(
                f"the mean function must return {len(X)} finite numbers, one for each row; "
                f"it returned shape {values.shape}, of which {np.isfinite(values).sum()} are finite"
            )
        return values.reshape(-1, 1)


def fit_mean(
    choice: str | Callable[[Array], Any], X: Array, y: Array, weights: Array | None = None
) -> Mean:
    """Return the mean that `choice` names, fitted to (rows, targets) `y` by least squares."""
    if callable(choice):
        return UserMean(choice)
    check_choice("mean", choice, _MEAN_NAMES)
    if choice == "linear":
        return LinearMean.fit_least_squares(X, y, weights)
    return (
        LinearMean.fit_constant(y, weights)
        if choice == "constant"
        else LinearMean(np.zeros(y.shape[1]))
    )
