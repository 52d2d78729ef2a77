"""Sums of piecewise-linear functions."""

import numpy as np

from covary.compute import Array
from covary.compute.threads import map_parallel, split_rows

_MIN_WIDTH = 1e-200  # Keeps the slope finite across a repeated knot at zero.
_ROWS_PER_BLOCK = 1024  # Limits memory: each row stores one ramp value per knot.


class SplineSum:
    """Σ np.interp(x, knots, values) over rows of (functions, knots) arrays, as a sum of ramps."""

    def __init__(self, knots: Array, values: Array) -> None:
        self._high, self._intercept = knots[:, 1:], float(values[:, 0].sum())
        # A repeated knot is a discontinuity, where the function is right-continuous.
        just_below = self._high - np.maximum(np.spacing(np.abs(self._high)), _MIN_WIDTH)
        self._low = np.minimum(knots[:, :-1], just_below)
        self._slopes = (np.diff(values) / (self._high - self._low)).ravel()

    def __call__(self, X: Array) -> Array:
        """Return the sums, of shape (rows,), for `X` of shape (rows, functions)."""
        if len(X) > _ROWS_PER_BLOCK:
            blocks = split_rows(len(X), _ROWS_PER_BLOCK)
            return np.concatenate(map_parallel(lambda rows: self(X[rows]), blocks))
        ramps = np.maximum(X[:, :, None], self._low)
        np.minimum(ramps, self._high, out=ramps)
        ramps -= self._low
        return np.vecdot(ramps.reshape(len(X), len(self._slopes)), self._slopes) + self._intercept  # type: ignore[no-any-return]
