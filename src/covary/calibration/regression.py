"""Penalised regression by Newton's method, by which every part of a calibration is fitted."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from covary.compute import Array

# A log likelihood, its gradient, and its negative Hessian or an approximation to that.
type Expansion = Sequence[Any]

_MAX_EVALUATIONS = 60
_TOLERANCE = 0.01  # In nats: twice the gain that the quadratic model may still predict.


def fit_penalized(
    expand_likelihood: Callable[[Array], Expansion],
    precision: Array,
    *,
    prior_mean: Array | float = 0.0,
    start: Array | None = None,
) -> Array:
    """Return the posterior mode of coefficients whose normal prior has the matrix `precision`."""
    mode = np.zeros(len(precision)) + prior_mean if start is None else start
    step, best_value = np.zeros(len(mode)), -np.inf
    for _ in range(_MAX_EVALUATIONS):
        value, gradient, hessian = expand_likelihood(trial := mode + step)
        shrinkage = precision @ (trial - prior_mean)
        if not (value := value - (trial - prior_mean) @ shrinkage / 2) >= best_value:
            step /= 2
            continue
        mode, best_value, gradient = trial, value, gradient - shrinkage
        step = np.linalg.solve(hessian + precision, gradient)
        if step @ gradient < _TOLERANCE:
            return np.asarray(mode + step)
    return np.asarray(mode)


def expand_linear(
    design: Array, weights: Array, expand_rows: Callable[[Array], Expansion]
) -> Callable[[Array], Expansion]:
    """Return a generalised linear model's expansion in its coefficients.

    `expand_rows` takes the (rows,) linear predictor, and returns each row's expansion in it.
    """

    def expand_likelihood(coefficients: Array) -> Expansion:
        values, slopes, curvatures = expand_rows(design @ coefficients)
        scaled = design * np.sqrt(weights * curvatures)[:, None]
        return weights @ values, (weights * slopes) @ design, scaled.T @ scaled

    return expand_likelihood


def build_spline_basis(values: Array, knots: Array) -> Array:
    """Return the linear B-splines on sorted `knots`, along a new last axis."""
    indices = np.arange(len(knots))
    position = np.interp(values, knots, indices)
    return np.asarray(np.maximum(1 - np.abs(position[..., None] - indices), 0))
