"""Sampling weights: how much of the population each row stands for, relative to the others."""

import math
from dataclasses import dataclass, replace

import numpy as np

from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.target_transform import compute_tie_tolerance

_MIN_EXPONENT = 1e-15  # It keeps a row's noise variance finite.
_MAX_WEIGHT_RATIO = 3.0  # To the weight that √n of n rows reach.


@dataclass(frozen=True)
class WeightScale:
    """Converts sampling weights to exponents of the rows' likelihoods.

    Attributes
    ----------
    unit : the weight that counts as one observation. The exponents then sum to Kish's effective
        sample size, so the posterior is as wide as a weighted mean's sampling error.
    limit : weights are truncated to it, so that a few rows cannot stand for the whole population.
    """

    unit: float = 1.0
    limit: float = math.inf

    @classmethod
    def from_weights(cls, weights: Array, y: Array) -> WeightScale:
        """`y` is (rows, targets). Its ties at an extreme, such as a class, may all be heavy."""
        strata = [np.ones(len(y), dtype=bool)]
        for column in y.T:
            tolerance = compute_tie_tolerance(observed := column[~np.isnan(column)])
            strata += [
                np.abs(column - end) <= tolerance for end in (observed.min(), observed.max())
            ]
        limit = _MAX_WEIGHT_RATIO * max(
            float(np.quantile(weights[rows], 1 - count**-0.5, method="lower"))
            for rows in strata
            if (count := np.count_nonzero(rows)) > 1 or rows.all()
        )
        largest = min(float(weights.max()), limit)
        relative = np.minimum(weights, limit) / largest
        unit = largest * float(relative @ relative / relative.sum())
        return cls(unit, limit if weights.max() > limit else math.inf)

    def to_exponents(self, weights: Array) -> Array:
        return np.asarray(np.maximum(np.minimum(weights, self.limit) / self.unit, _MIN_EXPONENT))

    def convert_weights(self, rows: Dataset) -> Dataset:
        """Return `rows` with exponents for weights, each as one observation."""
        if rows.weight is None and self.unit == 1:
            return rows
        exponents = self.to_exponents(rows.row_weights)
        return replace(rows, weight=exponents, copies=np.ones(len(rows)))
