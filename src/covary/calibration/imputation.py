"""Censored residuals, completed by draws from beyond their thresholds (stochastic EM)."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from covary.calibration.shape import ResidualShape
from covary.compute import Array

_ITERATION_COUNT = 3  # More would let a tail that no row observes drift.


@dataclass(frozen=True)
class Imputer:
    """Each row's `censoring` and uniform draw. Thresholds are standardised residuals."""

    censoring: Array
    uniforms: Array

    def _sample_scores(self, thresholds: Array) -> Array:
        """Return standard normal draws, on the censored side of `thresholds`."""
        log_tails = special.log_ndtr(-self.censoring * thresholds) + np.log1p(-self.uniforms)
        return np.asarray(-self.censoring * special.ndtri_exp(np.minimum(log_tails, -1e-12)))

    def impute_normal(self, thresholds: Array) -> Array:
        return np.where(self.censoring, self._sample_scores(thresholds), thresholds)

    def fit_shape(
        self, thresholds: Array, completed: Array, mean: Array, weights: Array
    ) -> ResidualShape:
        """Start from the `completed` residuals. The curves keep the residuals' mean."""
        for _ in range(_ITERATION_COUNT):
            shape = ResidualShape.fit(completed, mean, weights)
            shape = replace(shape, curves=shape.curves + np.average(completed, weights=weights))
            curves = shape.select_curves(mean, np.ones(len(mean)))
            scores = self._sample_scores(curves.to_scores(thresholds)[0])
            completed = np.where(self.censoring, curves.to_residuals(scores), thresholds)
        return shape
