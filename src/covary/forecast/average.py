"""The default model of a series, once fitted: an average over parameters and scales."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from covary.compute import Array
from covary.core.target_transform import TargetTransform
from covary.distributions import Distribution, Predictive
from covary.forecast.design import Design
from covary.forecast.mixtures import Intermittent, NormalMixture
from covary.forecast.points import Points
from covary.forecast.seasons import Season
from covary.inference.state_space.ensemble import Ensemble, Rows, State
from covary.kernels import Kernel

NEAR_ROWS = 35_000  # Rows further than this from a prediction are not conditioned on.
_JUMP = 1e6  # The variance of a level shift.
_COMPONENT_MEMBERS = 8
_SIGNAL_OF_A_SEASON = 2.0  # Its coefficients' squares, over their variances.
_LEAST_DEMAND = 0.01  # As a share of the mean.


@dataclass(frozen=True)
class Observed:
    """A series' rows in order, on each of its scales.

    Attributes
    ----------
    glitches, shifts : which rows are left out, and at which the level jumps.
    closed : the phases, of `closed_period` steps, at which it is always zero.
    often_zero : whether the other rows are zero too often for a normal distribution.
    """

    points: Points
    y: Array
    design: Design
    transforms: Sequence[TargetTransform]
    glitches: Array
    shifts: Array
    closed: Array
    closed_period: float
    often_zero: bool

    def is_closed(self, x: Array) -> Array:
        return np.isin(x.round() % self.closed_period, self.closed)

    @cached_property
    def used(self) -> Array:
        return np.flatnonzero(~(self.glitches | self.is_closed(self.points.x)))

    @cached_property
    def level(self) -> float:
        """What the filter's values are measured from."""
        return self.transforms[0].fixed_point

    @cached_property
    def sizes(self) -> Array:
        """What a season's coefficients are shares of, on each scale."""
        y = self.y[self.used]
        longest = max((season.period for season in self.design.seasons), default=1)
        size = np.array(y[-int(longest) :].mean() if y.min() >= 0 else y.std())
        return np.array(
            [size * transform.compute_derivative(size) for transform in self.transforms]
        )

    @cached_property
    def prior_means(self) -> Array:
        means = np.zeros((len(self.transforms), len(self.design.owners)))
        if self.design.borrowed is not None:
            means[:, self.design.seasonal] = np.outer(self.sizes, self.design.borrowed)
        return means

    def loadings(self, points: Points) -> Array:
        return self.design.loadings(points.x, points.times, points.X)

    def rows(self, index: Array, before: float | None = None) -> Rows:
        points, y = self.points[index], self.y[index]
        shifts = np.diff(np.cumsum(self.shifts)[index], prepend=self.shifts[: index[0]].sum())
        return Rows(
            np.diff(points.x, prepend=points.x[0] if before is None else before),
            self.loadings(points),
            np.column_stack([transform(y) for transform in self.transforms]) - self.level,
            np.ones(len(y)),
            _JUMP * shifts,
        )

    def unseen(self, x: Array, loadings: Array, before: float) -> Rows:
        """Return rows that are only predicted."""
        y = np.zeros((len(x), len(self.transforms)))
        return Rows(
            np.diff(x, prepend=before), loadings, y, np.full(len(x), np.inf), np.zeros(len(x))
        )


@dataclass(frozen=True)
class Average:
    """Each of the `z`, `scale` and `factor` has an entry for each member; see `Draws`."""

    observed: Observed
    z: Array
    scale: Array
    factor: Array

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle leaves out the filter's states, which are large and are soon made again."""
        return type(self), (self.observed, self.z, self.scale, self.factor)

    @cached_property
    def _ensemble(self) -> Ensemble:
        return self.observed.design.ensemble(self.z)

    @cached_property
    def _last(self) -> tuple[State, float]:
        """The state after the last row, and that row's time."""
        observed, index = self.observed, self.observed.used[-NEAR_ROWS:]
        start = self._ensemble.build_initial_state(observed.prior_means)
        return self._ensemble.filter_rows(observed.rows(index), start)[2], observed.points.x[
            index[-1]
        ]

    @property
    def scales(self) -> dict[float, float]:
        """The weight of each Box-Cox power."""
        return {
            t.power: float(np.mean(self.scale == i)) for i, t in enumerate(self.observed.transforms)
        }

    @property
    def log(self) -> bool:
        return sum(power * weight for power, weight in self.scales.items()) < 0.5

    @cached_property
    def _coefficients(self) -> tuple[Array, Array]:
        """The (members, states) means and variances after the last row."""
        means, covariances = self._ensemble.unpack_state(self._last[0])
        variances = np.einsum("mkk->mk", covariances) * self.factor[:, None]
        return means[np.arange(len(self.z)), self.scale], variances

    def shares_of(self, season: Season) -> Array:
        """Return a season's coefficients, as shares of the series' size."""
        sizes = np.maximum(self.observed.sizes[self.scale, None], 1e-300)
        return np.asarray(
            (self._coefficients[0][:, self.observed.design.states_of(season)] / sizes).mean(axis=0)
        )

    @cached_property
    def seasons(self) -> dict[str, float]:
        """The periods of the seasons that the rows bear out."""
        (means, variances), design = self._coefficients, self.observed.design

        def signal(own: Array) -> float:
            return float(
                np.median(
                    (means[:, own] ** 2).sum(axis=1) / (variances[:, own].sum(axis=1) + 1e-300)
                )
            )

        return {
            season.name: season.period
            for season in design.seasons
            if signal(design.owners == season.name) > _SIGNAL_OF_A_SEASON / (1 + 3 * season.wanders)
        }

    def kernels(self) -> tuple[dict[str, Kernel], float]:
        """Return the likeliest member's kernels, and its noise's standard deviation."""
        return self.observed.design.kernels(self.z[0], float(self.factor[0]))

    def _own(self, means: Array, variances: Array) -> tuple[Array, Array]:
        """Give each member its own scale and factor."""
        own = means[np.arange(len(self.z)), :, self.scale]
        return own, np.maximum(variances, 0) * self.factor[:, None]

    def _after(self, state: State, last: float, x: Array, loadings: Array) -> tuple[Array, Array]:
        return self._own(
            *self._ensemble.filter_rows(self.observed.unseen(x, loadings, last), state)[:2]
        )

    def _latent(self, x: Array, loadings: Array) -> tuple[Array, Array]:
        """Return the (members, rows) means and variances of the states times some loadings."""
        observed, order = self.observed, np.argsort(x, kind="stable")
        x, loadings, known = x[order], loadings[order], observed.points.x[observed.used]
        past = int(np.searchsorted(x, known[-1]))
        parts = [np.empty((2, len(self.z), 0))]
        if past:
            first, last = np.searchsorted(known, x[[0, past - 1]])
            index = observed.used[max(0, first - NEAR_ROWS) : last + NEAR_ROWS]
            times = observed.points.x[index]
            at = np.searchsorted(times, x[:past], "right")
            new = observed.unseen(x[:past], loadings[:past], 0.0)
            rows = Rows(
                *(
                    np.insert(a, at, b, axis=0)
                    for a, b in zip(observed.rows(index), new, strict=True)
                )
            )
            times = np.insert(times, at, x[:past])
            rows = rows._replace(time_deltas=np.diff(times, prepend=times[0]))
            found = self._ensemble.smooth_rows(
                rows, self._ensemble.build_initial_state(observed.prior_means)
            )
            at += np.arange(past)
            parts.append(np.stack(self._own(found.mean[:, at], found.variance[:, at])))
        if past < len(x):
            parts.append(np.stack(self._after(*self._last, x[past:], loadings[past:])))
        means, variances = np.concatenate(parts, axis=2)[:, :, np.argsort(order)]
        return means, variances

    def _mixture(self, x: Array, means: Array, variances: Array) -> NormalMixture:
        observed, noise = self.observed, self._ensemble.noise * self.factor
        spread = np.sqrt(variances + noise[:, None])
        return NormalMixture(
            observed.transforms,
            self.scale,
            means + observed.level,
            spread,
            np.sqrt(noise),
            observed.is_closed(x),
        )

    def _distribution(self, x: Array, means: Array, variances: Array) -> Distribution:
        mixture, y = self._mixture(x, means, variances), self.observed.y[self.observed.used]
        if not self.observed.often_zero:
            return mixture
        mean = np.maximum(mixture.centre, _LEAST_DEMAND * y.mean()).mean(axis=0) * ~mixture.closed
        # As for counts, the variance is in proportion to the mean.
        latent = (variances.mean(axis=0) + means.var(axis=0)) * np.minimum(mean / y.mean(), 1)
        variance = latent + np.mean(mixture.noise**2) * mean / y.mean()
        return Intermittent(mean, variance, latent, bool((y == y.round()).all()))

    def distribution(self, points: Points) -> Distribution:
        return self._distribution(points.x, *self._latent(points.x, self.observed.loadings(points)))

    def rolling(self, points: Points, y: Array, stretches: Sequence[slice]) -> Distribution:
        """Forecast each stretch of a longer series from the rows before it, learning nothing."""
        extra = np.zeros(len(y) - len(self.observed.y), dtype=bool)
        glitches, shifts = (
            np.append(own, extra) for own in (self.observed.glitches, self.observed.shifts)
        )
        whole = replace(self.observed, points=points, y=y, glitches=glitches, shifts=shifts)
        (state, last), done, parts = self._last, len(self.observed.y), []
        for held in stretches:
            if len(index := whole.used[(done <= whole.used) & (whole.used < held.start)]):
                state = self._ensemble.filter_rows(whole.rows(index, last), state)[2]
                last = points.x[index[-1]]
            parts.append(self._after(state, last, points.x[held], whole.loadings(points[held])))
            done = held.start
        x = np.concatenate([points.x[held] for held in stretches])
        return self._distribution(x, *np.concatenate(parts, axis=2))

    def draws(self, points: Points, count: int, rng: np.random.Generator) -> Array:
        """Return (rows, count) joint draws of observations after the last row, in order of time."""
        observed = self.observed
        state, last = self._last
        loadings = self.observed.loadings(points)
        moments = self._after(state, last, points.x, loadings)
        mixture, members = self._mixture(points.x, *moments), rng.integers(len(self.z), size=count)
        steps = self._ensemble.sample_deviations(
            observed.unseen(points.x, loadings, last), state, members, rng
        )
        deviations = np.column_stack(list(steps)) * np.sqrt(self.factor[members, None])
        if isinstance(own := self._distribution(points.x, *moments), Intermittent):
            return own.quantile(special.ndtr(deviations / mixture.spread[members])).T
        drawn = mixture.inverse(mixture.centre[members] + deviations, self.scale[members])
        return np.asarray((drawn * ~mixture.closed).T)

    def components(self, points: Points, names: Sequence[str]) -> Iterator[tuple[str, Predictive]]:
        """Yield each component's effect on the trend, or if `log` the logarithm of its factor."""
        some = slice(
            None, None, len(self.z) // _COMPONENT_MEMBERS if len(self.observed.y) > 2000 else 1
        )
        few = Average(self.observed, self.z[some], self.scale[some], self.factor[some])
        owners, loadings = self.observed.design.owners, self.observed.loadings(points)
        masked = np.concatenate([loadings * (owners == name) for name in names])
        found = few._latent(np.tile(points.x, len(names)), masked)
        means, variances = (own.reshape(len(few.z), len(names), len(points)) for own in found)
        trend, mixture = means[:, 0], few._mixture(points.x, means[:, 0], variances[:, 0])

        def shown(z: Array) -> Array:
            y = mixture.inverse(z + self.observed.level)
            return np.log(np.maximum(y, 1e-3 * self.observed.transforms[0].low)) if self.log else y

        for i, name in enumerate(names):
            centre, std = trend + (means[:, i] if i else 0), np.sqrt(variances[:, i])
            effect = shown(centre) - (shown(trend) if i else 0)
            within = (shown(centre + std) - shown(centre - std)) ** 2 / 4
            yield (
                name,
                Predictive.from_normal(
                    effect.mean(axis=0), effect.var(axis=0) + within.mean(axis=0)
                ),
            )
