"""Point masses at a target's bounds, and the location of the continuous part between them."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from covary.calibration.additive import AdditiveSplines
from covary.calibration.regression import Expansion
from covary.compute import Array

_MAX_LOG_ODDS = 30.0


@dataclass(frozen=True)
class PointMasses:
    """A hurdle model. The GP is fitted to all the rows, so its mean blends the parts.

    Attributes
    ----------
    log_odds : for the lower and the upper bound, those of its mass against the continuous part.
    location : the continuous part's mean less the GP's, in multiples of `location_scale`.
    has_exposure : whether targets are totals of events, so that P(0) = exp(−rate · exposure).
        The first of `log_odds` is then the log rate.
    """

    log_odds: list[AdditiveSplines | None]
    location: AdditiveSplines
    location_scale: float
    has_exposure: bool = False

    def compute_probabilities(self, predictors: Array) -> Array:
        """Return the (rows, 2) probabilities of the masses; with `has_exposure`, the rates."""
        odds = np.zeros((len(predictors), 2))
        for side, splines in enumerate(self.log_odds):
            if splines:
                odds[:, side] = np.exp(np.minimum(splines.evaluate_sum(predictors), _MAX_LOG_ODDS))
        if self.has_exposure:
            return odds
        return np.asarray(odds / (1 + odds.sum(axis=1, keepdims=True)))

    def compute_location(self, predictors: Array) -> Array:
        return self.location_scale * self.location.evaluate_sum(predictors)


def expose_rates(rates: Array, exposure: Array) -> tuple[Array, Array]:
    """Return the (rows, 2) masses, and the multiplier from a mean per unit to a positive total."""
    expected_counts = rates[:, 0] * exposure
    masses = np.column_stack([np.exp(-expected_counts), np.zeros(len(rates))])
    return masses, exposure / -np.expm1(-expected_counts - 1e-300)


def fit_log_rate(
    columns: Array, predictors: Array, is_zero: Array, weights: Array, exposure: Array
) -> AdditiveSplines:
    """Regress the rate of events on whether each row had none (a complementary log-log link)."""
    log_unit = float(np.log(exposure).mean())

    def expand_rows(log_rate: Array) -> Expansion:
        counts = exposure * np.exp(np.clip(log_rate, -30, 30) - log_unit)
        positive = -np.expm1(-counts)
        slopes = counts * np.exp(-counts) / positive
        values = np.where(is_zero, -counts, np.log(positive))
        return values, np.where(is_zero, -counts, slopes), counts * slopes

    return AdditiveSplines.fit_regression(columns, predictors, weights, expand_rows)[
        0
    ].add_constant(-log_unit)


def fit_location(
    columns: Array, predictors: Array, residuals: Array, weights: Array
) -> tuple[AdditiveSplines, float, Array]:
    """Return the splines, their unit, and each row's leave-one-out location."""
    scale = float(np.sqrt(np.cov(residuals, aweights=weights, ddof=0))) + 1e-12
    centre = np.average(residuals, weights=weights)
    targets = (residuals - centre) / scale

    def expand_rows(location: Array) -> Expansion:
        return -0.5 * (targets - location) ** 2, targets - location, np.ones(len(targets))

    splines, held_out = AdditiveSplines.fit_regression(columns, predictors, weights, expand_rows)
    return splines.add_constant(centre / scale), scale, centre + scale * held_out


def fit_log_odds(
    columns: Array, predictors: Array, is_at_bound: Array, weights: Array, clipped: Array
) -> AdditiveSplines:
    """`clipped` is the continuous part's probability beyond the bound, which adds to the mass."""

    def expand_inflated(log_odds: Array) -> Expansion:
        p = special.expit(log_odds)
        total = p + (1 - p) * clipped + 1e-300
        values = np.where(is_at_bound, np.log(total), special.log_expit(-log_odds))
        slopes = np.where(is_at_bound, p * (1 - p) * (1 - clipped) / total, -p)
        return values, slopes, p * p * (1 - p) * (1 - clipped) / total

    return AdditiveSplines.fit_regression(columns, predictors, weights, expand_inflated)[0]
