"""Ordered classes, as one column of class indices."""

from typing import Any, Self

import numpy as np
from scipy import special

from covary.compute import Array, get_namespace
from covary.core.parameters import Scales, Typical
from covary.likelihoods.base import compute_normal_expectation
from covary.likelihoods.labels import ClassificationLikelihood

_MIN_WIDTH = 1e-3


class Ordinal(ClassificationLikelihood):
    """The cumulative logit: P(class > k) = expit(f − cutpoint k), for three or more classes.

    The first cutpoint is 0, and `widths` are the distances between successive ones.
    """

    is_log_concave = True
    learnable = ("widths",)
    widths: Any = None

    @classmethod
    def from_frequencies(cls, frequencies: Array) -> Self:
        """Start from the widths that a constant f needs, enlarged because inputs explain some."""
        cumulative = np.cumsum(frequencies)[:-1] / frequencies.sum()
        return cls(widths=1.5 * np.diff(special.logit(cumulative)) + _MIN_WIDTH)

    @property
    def cutpoints(self) -> Array:
        return np.cumulative_sum(self.widths, include_initial=True)

    def typical(self, scales: Scales) -> dict[str, Typical]:
        return {"widths": Typical(np.ones(np.size(self.widths)), _MIN_WIDTH, 1e2, 3.0)}

    def rough_latent(self, y: Array) -> tuple[Array, Array]:
        edges = np.concatenate([[-3.0], self.cutpoints, self.cutpoints[-1:] + 3])
        classes = y.astype(np.intp)
        return (edges[classes] + edges[classes + 1]) / 2, np.full(len(y), 3.0)

    def log_density(self, y: Array, f: Array) -> tuple[Array, Array, list[Array]]:
        # p = expit(upper − f) · expit(f − lower) · (1 − exp(−width)), less any absent edge's part.
        xp, widths = get_namespace(f), np.asarray(self.widths).tolist()
        has_lower, has_upper = xp.minimum(y, 1.0), xp.minimum(len(widths) + 1 - y, 1.0)
        is_above = [xp.minimum(xp.maximum(y - k, 0.0), 1.0) for k in range(len(widths) + 1)]
        upper = sum(width * mask for width, mask in zip(widths, is_above[:-1], strict=True))
        lower = sum(width * mask for width, mask in zip(widths, is_above[1:], strict=True))
        log_below, log_above = -xp.logaddexp(0.0, f - upper), -xp.logaddexp(0.0, lower - f)
        grad_upper, grad_lower = -has_upper * xp.expm1(log_below), has_lower * xp.expm1(log_above)
        value, grad_widths = has_upper * log_below + has_lower * log_above, []
        for width, reaches, passes in zip(widths, is_above[:-1], is_above[1:], strict=True):
            value = value + (reaches - passes) * float(np.log(-np.expm1(-width)))
            grad_interval = (reaches - passes) / float(np.expm1(width))
            grad_widths.append(reaches * grad_upper + passes * grad_lower + grad_interval)
        return value, -grad_upper - grad_lower, grad_widths

    def compute_probabilities(self, mean: Array, variance: Array) -> Array:
        def compute_tails(sign: float) -> Array:
            """Return P(class ≤ k) for a `sign` of 1, and P(class > k) for −1."""
            margins = sign * (self.cutpoints - mean)
            std = np.broadcast_to(np.sqrt(variance), margins.shape).ravel()
            tails = compute_normal_expectation(
                lambda _, f: special.expit(f), margins.ravel(), std, 1
            )
            return tails.reshape(margins.shape)

        # Each class takes the difference of the smaller tails, which keeps its precision.
        below = np.diff(cumulative := compute_tails(1.0), prepend=0.0, append=1.0)
        above = -np.diff(compute_tails(-1.0), prepend=1.0, append=0.0)
        is_high = np.column_stack([np.zeros(len(mean)), cumulative]) > 0.5
        return np.maximum(np.where(is_high, above, below), 0.0)
