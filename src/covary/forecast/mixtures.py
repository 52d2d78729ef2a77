"""The distributions of forecasts: an average of models, and amounts that are often zero."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special
lazy from scipy import stats

from covary.compute import Array
from covary.compute.threads import split_rows
from covary.core.target_transform import TargetTransform
from covary.distributions import Distribution

_NODES = np.linspace(-4.8, 4.8, 17)
_WEIGHTS = special.softmax(-0.5 * _NODES**2)
_MOST_STEPS, _BLOCK_ROWS = 60, 2048


@dataclass(frozen=True)
class NormalMixture(Distribution):
    """Members of equal weight, each normal on the `scale` of one of the `transforms`.

    `centre` and `spread` are (members, rows), and `noise` is the (members,) part of `spread` that
    is not latent. Rows that are `closed` are zero for certain.
    """

    transforms: Sequence[TargetTransform]
    scale: Array
    centre: Array
    spread: Array
    noise: Array
    closed: Array

    def inverse(self, z: Array, scale: Array | None = None) -> Array:
        """For (members, ...) values on the members' scales."""
        y, scale = np.empty_like(z), self.scale if scale is None else scale
        for place, transform in enumerate(self.transforms):
            if (own := scale == place).any():
                y[own] = transform.clip_to_bounds(transform.apply_inverse(z[own]))
        return y

    def _spread(self, latent: bool) -> Array:
        left = np.maximum(self.spread**2 - self.noise[:, None] ** 2, 1e-12 * self.spread**2)
        return np.sqrt(left) if latent else self.spread

    def _moments(self, latent: bool) -> Array:
        spread, parts = self._spread(latent), [np.empty((2, 0))]
        for rows in split_rows(len(self.closed), _BLOCK_ROWS):
            y = self.inverse(self.centre[:, rows, None] + spread[:, rows, None] * _NODES)
            mean = (y @ _WEIGHTS).mean(axis=0)
            parts.append(np.stack([mean, ((y - mean[:, None]) ** 2 @ _WEIGHTS).mean(axis=0)]))
        return np.asarray(np.hstack(parts) * ~self.closed)

    @cached_property
    def _observed(self) -> Array:
        return self._moments(False)

    @property
    def mean(self) -> Array:
        return np.asarray(self._observed[0])

    def std(self, latent: bool = False) -> Array:
        return np.asarray(np.sqrt((self._moments(True) if latent else self._observed)[1]))

    def _scores(self, y: Array, spread: Array) -> tuple[Array, Array]:
        """Return each member's standard score of (..., rows) values, and its slope in them."""
        z, slope = (
            np.stack(own)[self.scale]
            for own in zip(*((t(y), t.compute_derivative(y)) for t in self.transforms), strict=True)
        )
        axes = tuple(range(1, y.ndim))
        spread = np.expand_dims(spread, axes)
        return (z - np.expand_dims(self.centre, axes)) / spread, slope / spread

    def quantiles(self, probabilities: Sequence[float], latent: bool = False) -> Array:
        """Newton's method on the probit of the cdf, kept between the members' own quantiles."""
        goal, spread = special.ndtri(probabilities)[:, None], self._spread(latent)
        own = self.inverse(self.centre[:, None] + goal * spread[:, None])
        low, high, y = own.min(axis=0), own.max(axis=0), own.mean(axis=0)
        sign = np.where(goal > 0, -1, 1)  # So that tails keep their digits.
        floor = self.transforms[0].lower_bound
        if np.any(low == floor):
            reached = special.ndtr(self._scores(np.full(y.shape, floor), spread)[0]).mean(axis=0)
            high = np.where(reached >= special.ndtr(goal), floor, high)
            y = np.minimum(y, high)
        for _ in range(_MOST_STEPS):
            scores, slopes = self._scores(y, spread)
            probit = sign * special.ndtri(special.ndtr(sign * scores).mean(axis=0))
            low, high = np.where(probit < goal, y, low), np.where(probit < goal, high, y)
            if np.all((np.abs(probit - goal) < 1e-9) | (high - low <= 1e-14 * np.abs(y))):
                break
            with np.errstate(all="ignore"):
                slope = (slopes * np.exp(0.5 * (probit**2 - scores**2))).mean(axis=0)
                step = y - (probit - goal) / slope
            y = np.where((low <= step) & (step <= high), step, (low + high) / 2)
        return np.asarray(y * ~self.closed)

    def quantile(self, probability: float, latent: bool = False) -> Array:
        return np.asarray(self.quantiles([probability], latent)[0])

    def cdf(self, y: Array) -> Array:
        found = special.ndtr(self._scores(y, self.spread)[0]).mean(axis=0)
        return np.select([y < self.transforms[0].lower_bound, self.closed], [0.0, 1.0], found)

    def log_density(self, y: Array) -> Array:
        """At a floor of zero, this is the log probability of lying there."""
        (scores, slopes), floor = self._scores(y, self.spread), self.transforms[0].lower_bound
        logs = np.log(slopes) - 0.5 * (scores**2 + np.log(2 * np.pi))
        logs = np.where(y == floor, special.log_ndtr(scores), logs)
        found = special.logsumexp(logs, axis=0) - np.log(len(logs))
        return np.select([self.closed & (y == 0), self.closed | (y < floor)], [0, -np.inf], found)


@dataclass(frozen=True)
class Intermittent(Distribution):
    """Of a given mean and variance: a negative binomial for `whole` numbers; or else a gamma, with
    the probability of zero that a Poisson number of exponential amounts would have."""

    expected: Array
    variance: Array
    latent_variance: Array
    whole: bool

    @property
    def mean(self) -> Array:
        return self.expected

    def std(self, latent: bool = False) -> Array:
        return np.asarray(np.sqrt(self.latent_variance if latent else self.variance))

    def _family(self, latent: bool = False) -> tuple[Array, Any]:
        """Return the probability of being drawn from a distribution and not zero, and that one."""
        mean = np.maximum(self.expected, 1e-150)
        dispersion = np.maximum(self.std(latent) ** 2 / mean, 1e-12 * mean)
        always = np.ones_like(mean)
        if self.whole and not latent:
            dispersion = np.maximum(dispersion, 1 + 1e-6)
            return always, stats.nbinom(mean / (dispersion - 1), 1 / dispersion)
        nonzero = always if latent else -np.expm1(-2 * mean / dispersion)
        scale = dispersion + mean - mean / nonzero
        return nonzero, stats.gamma(mean / nonzero / scale, scale=scale)

    def quantile(self, probability: float | Array, latent: bool = False) -> Array:
        nonzero, family = self._family(latent)
        within = np.clip(1 - (1 - probability) / nonzero, 0, 1)
        return np.where((self.expected > 0) & (within > 0), family.ppf(within), 0.0)

    def cdf(self, y: Array) -> Array:
        nonzero, family = self._family()
        return np.asarray((1 - nonzero) * (y >= 0) + nonzero * family.cdf(y))

    def log_density(self, y: Array) -> Array:
        """At zero, this is the log probability of lying there."""
        nonzero, family = self._family()
        if self.whole:
            return np.asarray(family.logpmf(y))
        with np.errstate(divide="ignore"):
            return np.where(y == 0, np.log1p(-nonzero), np.log(nonzero) + family.logpdf(y))
