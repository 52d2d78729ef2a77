"""The shape of standardised residuals, as a monotone function of a standard normal score."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy import special

from covary.calibration.drift import compute_drift_curve
from covary.calibration.regression import (
    Expansion,
    build_spline_basis,
    fit_penalized,
)
from covary.compute import Array

SCORES = np.linspace(-6, 6, 49)
# The trapezium rule, which unlike Gauss-Hermite stays accurate across a kink at a bound.
SCORE_WEIGHTS = special.softmax(-0.5 * SCORES**2)
_SCORE_STEP = float(SCORES[1] - SCORES[0])
_OUTER_CELLS = 8  # At each end. Slopes are measured between them, and are constant in them.
_EDGES = SCORES[_OUTER_CELLS:-_OUTER_CELLS]
_CENTRES = (_EDGES[1:] + _EDGES[:-1]) / 2
# Two priors on the log slope's irregular part, the second for gaps and spikes; and their log odds.
_ROUGHNESSES, _SMOOTH_LOG_ODDS = (0.05, 2.0), 3.0
_ANCHOR_QUANTILES = (0.1, 0.5, 0.9)
_ANCHOR_VARIANCE = 0.1  # Of the prior on an anchor's own part, relative to the common part.


@dataclass(frozen=True)
class ResidualShape:
    """Quantile functions of the standardised residual, at a few `anchors` in the predicted mean.

    `curves` is (anchors, scores): the residual at each of `SCORES`. `fit` centres each on 0.
    """

    anchors: Array
    curves: Array

    @cached_property
    def _ramps(self) -> tuple[Array, Array, Array, Array]:
        """Each ramp's start in the mean, its least and its greatest height, and its curve's slope.

        The first three are constant: the normal's curve, drift's, and the first anchor's excess.
        """
        widths = np.diff(self.anchors)
        slopes = np.diff(self.curves, axis=0) / widths[:, None]
        return (
            np.append(np.zeros(3), self.anchors[:-1]),
            np.append(np.ones(3), 0 * widths),
            np.append(np.ones(3), widths),
            np.vstack([SCORES, compute_drift_curve(SCORES), self.curves[0] - SCORES, slopes]),
        )

    def select_curves(self, mean: Array, nearness: Array, drift: Array | float = 0.0) -> RowCurves:
        """Interpolate between the anchors, and tend to a normal as `nearness` falls to 0.

        `drift` adds heavier tails.
        """
        starts, min_heights, max_heights, table = self._ramps
        weights = np.minimum(np.maximum(mean[:, None] - starts, min_heights), max_heights)
        weights *= nearness[:, None]
        weights[:, 0], weights[:, 1] = 1.0, drift
        return RowCurves(weights, table)

    @classmethod
    def fit(cls, residuals: Array, mean: Array, weights: Array) -> ResidualShape:
        """Smooth the log slopes of the residuals' quantiles, by gamma regression on spacings."""
        anchors = np.unique(np.quantile(mean, _ANCHOR_QUANTILES))
        order = np.argsort(residuals)
        anchor_weights = build_spline_basis(mean[order], anchors).T * weights[order]
        slopes, counts = np.concatenate(
            [_measure_slopes(residuals[order], row) for row in anchor_weights], axis=1
        )

        def expand_likelihood(log_slopes: Array) -> Expansion:
            ratios = slopes * np.exp(np.minimum(-log_slopes, 100.0))
            curvatures = np.diag(counts * np.maximum(ratios, 0.5))
            return -counts @ (log_slopes + ratios), counts * (ratios - 1), curvatures

        modes, log_evidences = list[Array](), [_SMOOTH_LOG_ODDS, 0.0]
        for index, roughness in enumerate(_ROUGHNESSES):
            precision, log_determinant = _build_prior_precision(len(anchors), roughness)
            modes.append(
                mode := fit_penalized(
                    expand_likelihood, precision, start=modes[0] if modes else None
                )
            )
            occam = log_determinant - np.linalg.slogdet(precision + np.diag(counts))[1]
            log_evidences[index] += (
                expand_likelihood(mode)[0] + (occam - mode @ precision @ mode) / 2
            )
        log_slopes = (special.softmax(log_evidences) @ modes).reshape(len(anchors), -1)
        steps = (
            np.exp(np.pad(log_slopes, ((0, 0), (_OUTER_CELLS, _OUTER_CELLS)), "edge")) * _SCORE_STEP
        )
        curves = np.cumulative_sum(steps, axis=1, include_initial=True)
        return cls(anchors, curves - (curves @ SCORE_WEIGHTS)[:, None])


@cache
def _build_prior_precision(anchor_count: int, roughness: float) -> tuple[Array, float]:
    """The log slope has a level, a skew, a weight for both tails, and an irregular part.

    Also return the precision's log determinant.
    """
    tails = np.abs(_CENTRES) - 1
    covariance = 0.1 + 0.02 * np.outer(_CENTRES, _CENTRES) + 0.05 * np.outer(tails, tails)
    covariance += roughness * np.exp(-np.abs(np.subtract.outer(_CENTRES, _CENTRES)) / 1.5)
    covariance = np.kron(1 + _ANCHOR_VARIANCE * np.eye(anchor_count), covariance)
    return np.linalg.inv(covariance), -float(np.linalg.slogdet(covariance)[1])


def _measure_slopes(sorted_residuals: Array, weights: Array) -> Array:
    """Return each cell's slope of the quantiles in the normal score, and its weight of rows."""
    if not weights.any():
        return np.stack([np.ones(len(_CENTRES)), np.zeros(len(_CENTRES))])
    residuals, weights = sorted_residuals[weights > 0], weights[weights > 0]
    probabilities = (np.cumsum(weights) - weights / 2) / weights.sum()
    scores = special.ndtri(np.clip(probabilities, 1e-9, 1 - 1e-9))
    edges = np.clip(_EDGES, scores[0], scores[-1])
    slopes = np.diff(np.interp(edges, scores, residuals)) / np.maximum(np.diff(edges), 1e-9)
    return np.stack([slopes + 1e-3, weights.sum() * np.diff(special.ndtr(edges))])


@dataclass(frozen=True)
class RowCurves:
    """Row i's residual at each of `SCORES` is weights[i] @ table. Beyond those it is linear."""

    weights: Array
    table: Array

    def __getitem__(self, rows: slice | Array) -> RowCurves:
        return RowCurves(self.weights[rows], self.table)

    def _gather_values(self, indices: Array) -> Array:
        return np.asarray(np.vecdot(self.table.T.take(indices, axis=0), self.weights))

    def to_residuals(self, scores: Array) -> Array:
        """`scores` has shape (..., rows)."""
        position = (scores - SCORES[0]) / _SCORE_STEP
        cell = np.fmin(np.fmax(position, 0), len(SCORES) - 2).astype(np.intp)  # NaN becomes 0.
        low = self._gather_values(cell)
        return np.asarray(low + (position - cell) * (self._gather_values(cell + 1) - low))

    def to_scores(self, residuals: Array) -> tuple[Array, Array]:
        """Invert `to_residuals` by bisection. Also return the residuals' slopes in the scores."""
        cell = np.zeros(len(residuals), np.intp)
        for step in 2 ** np.arange(len(SCORES).bit_length())[::-1]:
            trial = np.minimum(cell + step, len(SCORES) - 2)
            cell = np.where(self._gather_values(trial) <= residuals, trial, cell)
        low = self._gather_values(cell)
        slopes = (self._gather_values(cell + 1) - low) / _SCORE_STEP
        return SCORES[cell] + (residuals - low) / slopes, slopes
