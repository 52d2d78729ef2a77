"""Calibration on rows that the model has not seen, with split conformal coverage."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from covary.calibration.point_masses import expose_rates
from covary.calibration.regression import Expansion, fit_penalized
from covary.calibration.shape import SCORE_WEIGHTS, SCORES, ResidualShape
from covary.compute import Array
from covary.distributions import Predictive

_MIDDLE = len(SCORES) // 2
_MIN_SLOPE = 0.05  # Of the quantiles in the normal score, relative to the residuals' std.
_EXPONENT_STD, _LOG_WEIGHT_STD = 0.5, 1.0


@dataclass(frozen=True)
class Conformal:
    """The standardised residual is `offset` plus one of `shape`, whatever the row.

    `odds` multiplies the odds, or the event rate, of the point mass at each bound.
    """

    offset: float
    shape: ResidualShape
    odds: Array

    @classmethod
    def from_residuals(cls, residuals: Array, odds: Array) -> Conformal:
        curve = _build_outer_curve(np.sort(residuals))
        offset = float(curve @ SCORE_WEIGHTS)
        return cls(offset, ResidualShape(np.zeros(1), curve[None] - offset), odds)

    @classmethod
    def from_odds(cls, odds: Array) -> Conformal:
        """Return one with standard normal residuals."""
        return cls(0.0, ResidualShape(np.zeros(1), SCORES[None]), odds)

    def shift_mean(self, inner: Predictive) -> Predictive:
        return replace(inner, f_mean=inner.f_mean + self.offset * inner.std())


def _build_outer_curve(ordered: Array) -> Array:
    """Return quantiles at `SCORES` that, joined by lines, lie outside the conformal quantiles.

    Of n exchangeable residuals, the conformal quantile at p > 1/2 is the ⌈(n + 1) p⌉-th least.
    """
    scale, halves = float(ordered.std()) + 1e-9, []
    grid = SCORES[_MIDDLE:]
    # The least score at which each residual is the conformal quantile.
    scores = special.ndtri(np.maximum(np.arange(len(ordered)), 0.5) / (len(ordered) + 1))
    is_outer = scores >= grid[1]
    for values in (-ordered[::-1], ordered):
        half = np.interp(grid, scores, values) + max(scale, 1) * np.maximum(grid - scores[-1], 0)
        shortfalls = (values - np.interp(scores, grid, half))[is_outer]
        cells, raised = grid.searchsorted(scores[is_outer], "right"), np.zeros(len(grid))
        np.maximum.at(raised, np.append(cells - 1, cells), np.tile(shortfalls, 2))
        half += raised
        half[0] = np.median(values)
        floor = _MIN_SLOPE * scale * grid
        halves.append(np.maximum.accumulate(half - floor) + floor)
    return np.append(-halves[0][:0:-1], halves[1])


def scale_odds(masses: Array, odds: Array, has_exposure: bool) -> Array:
    """Apply `odds` to the (rows, 2) result of `PointMasses.compute_probabilities`."""
    scaled: Array = masses * odds
    return scaled if has_exposure else scaled / (1 + (scaled - masses).sum(axis=1, keepdims=True))


def fit_odds(masses: Array, is_at_bound: Array, exposure: Array | None) -> Array:
    """Return the `odds` at which each mass is as frequent as in the mask `is_at_bound`.

    With an `exposure`, `masses` holds event rates.
    """
    low, high = np.full(2, -10.0), np.full(2, 10.0)
    observed = (is_at_bound.sum(axis=0) + 0.5) / (len(masses) + 1)
    for _ in range(30):
        scaled = scale_odds(masses, np.exp(middle := (low + high) / 2), exposure is not None)
        expected = (scaled if exposure is None else expose_rates(scaled, exposure)[0]).mean(axis=0)
        is_low = (expected < observed) == (exposure is None)
        low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
    return np.asarray(np.exp(middle))


def rescale_probabilities(probabilities: Array, coefficients: Array) -> Array:
    """`coefficients` holds a log exponent, and then each class's log weight."""
    scores = np.exp(coefficients[0]) * np.log(probabilities + 1e-300) + coefficients[1:]
    return np.asarray(special.softmax(scores, axis=1))


def fit_rescaling(probabilities: Array, indicators: Array) -> Array:
    """Return the coefficients of `rescale_probabilities`, given one-hot `indicators`."""
    log_probabilities = np.log(probabilities + 1e-300)

    def expand_likelihood(coefficients: Array) -> Expansion:
        p = rescale_probabilities(probabilities, coefficients)
        slopes = np.exp(coefficients[0]) * log_probabilities
        slopes -= np.vecdot(p, slopes)[:, None]
        cross = (p * slopes).sum(axis=0)
        hessian = np.block(
            [[np.vdot(p, slopes**2), cross], [cross[:, None], np.diag(p.sum(axis=0)) - p.T @ p]]
        )
        gradient = np.append(np.vdot(indicators, slopes), (indicators - p).sum(axis=0))
        return np.vdot(indicators, np.log(p + 1e-300)), gradient, hessian

    stds = np.append(_EXPONENT_STD, np.full(probabilities.shape[1], _LOG_WEIGHT_STD))
    return fit_penalized(expand_likelihood, np.diag(stds**-2))
