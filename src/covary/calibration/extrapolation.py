"""The probability that an inferred bound does not hold, where the model extrapolates past it."""

import numpy as np

from covary.compute import Array
from covary.core.target_transform import TargetTransform
from covary.distributions import Predictive

# In predictive standard deviations: the overshoots between which a bound gives way.
_OVERSHOOTS = 0.5, 2.0
# A low power shows that the target flattens toward zero. Between these, the lower bound weakens.
_POWERS = 0.5, 0.75


def compute_unbounded_probability(
    inner: Predictive, transform: TargetTransform, mean_range: Array | None
) -> Array | None:
    """Return each row's probability that the bounds do not hold, or None if all are zero.

    A bound gives way where the mean passes both it and the held-out `mean_range`.
    """
    if not transform.is_inferred:
        return None
    (low, high), mean = transform.transformed_bounds, inner.f_mean
    if not (np.count_nonzero(mean < low) or (high < np.inf and np.count_nonzero(mean > high))):
        return None
    if mean_range is not None:
        low, high = min(low, mean_range[0]), max(high, mean_range[1])
    overshoot = np.maximum(low - mean, mean - high) / (inner.std() + 1e-300)
    weakness = np.where(mean < low, np.interp(transform.power, _POWERS, (0, 1)), 1.0)
    return np.asarray(weakness * np.interp(overshoot, _OVERSHOOTS, (0, 1)))
