"""The default model of a series, and the prior over its parameters. Time is in steps.

Parameters are standard normal under the prior. Variances are relative: their common factor is
inferred apart, in closed form.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from covary.compute import Array
from covary.forecast.regressors import BEND, DETAIL, MAIN, Regressor
from covary.forecast.seasons import Season
from covary.inference.state_space.ensemble import Ensemble
from covary.kernels import DampedTrend, Harmonics, Kernel, Matern, RandomWalk

# The mean and the standard deviation of each parameter's logarithm.
PRIORS = {
    "noise": (0.0, 2.0),
    "walk": (-1.0, 1.7),
    "slope": (-3.0, 2.5),  # The slope's variance, times the steps that it lasts.
    "drift": (0.0, 2.0),  # The variance of a lasting slope, times the series' length.
    "drift lengths": (2.5, 1.5),  # How long that lasts, in lengths of the series.
    "short": (-2.0, 2.0),
    "short steps": (0.7, 1.0),
    "season": (2.5, 3.5),
    "season cycles": (4.5, 2.5),  # How long its shape lasts.
    "borrowed": (-2.0, 2.0),  # How far it differs from other series' season.
    "cycle": (2.0, 2.5),
    "cycle cycles": (0.5, 1.0),
    "echo": (0.0, 2.5),  # What one day or week passes on to the next.
    "echo cycles": (0.5, 1.0),
    MAIN: (-0.5, 2.5),
    BEND: (-4.0, 3.0),
    DETAIL: (0.0, 2.5),
}
_FALLOFF = 1.0, 1.0  # Of a season's harmonics.
_PRIOR_OF_NO_SEASON = 0.25
_LONGEST_DRIFT = 100
_SHORT_STEPS, _CALM = 70, 3
_HALF_DRIFT_STEPS = 150  # A series this long has an even chance of no lasting slope.
_ECHO_HARMONICS, _FEWEST_CYCLES_FOR_ECHO = 4, 15
TREND_PARAMETERS, _TREND_STATES = 8, 4


class Term(NamedTuple):
    """A season's (members,) parameters."""

    variance: Array
    falloff: Array
    steps: Array


class Parameters(NamedTuple):
    """Each array is (members,)."""

    noise: Array
    walk: Array
    slope: Array
    slope_steps: Array
    drift: Array
    drift_steps: Array
    short: Array
    short_steps: Array
    seasons: list[Term]
    coefficients: dict[int, Array]


@dataclass(frozen=True)
class Design:
    """The states are the level, a passing and a lasting slope, the short term, and then the rest.

    Attributes
    ----------
    length : of the series.
    origin : where its step 0 lies, on an axis that seasons share with other series.
    borrowed : the seasons' coefficients in other series, as shares of their size.
    """

    length: float
    origin: float
    seasons: Sequence[Season]
    regressors: Sequence[Regressor]
    borrowed: Array | None = None

    @cached_property
    def _waves(self) -> list[Season]:
        """The seasons, and an echo of the shortest if it comes round often."""
        first = next((season for season in self.seasons if not season.wanders), None)
        if (
            first is None
            or first.period < 5
            or self.length < _FEWEST_CYCLES_FOR_ECHO * first.period
        ):
            return list(self.seasons)
        echo = Season("short term", first.period, min(first.count, _ECHO_HARMONICS), wanders=True)
        return [*self.seasons, echo]

    @cached_property
    def _sorts(self) -> list[int]:
        return [sort for regressor in self.regressors for sort in regressor.sorts]

    @property
    def n_parameters(self) -> int:
        return TREND_PARAMETERS + 3 * len(self._waves) + len(set(self._sorts))

    @cached_property
    def owners(self) -> Array:
        """The name of each state's component."""
        names = ["trend", "trend", "trend", "short term"]
        names += [season.name for season in self._waves for _ in range(2 * season.count)]
        return np.array(names + [own.name for own in self.regressors for _ in own.sorts])

    @property
    def seasonal(self) -> slice:
        return slice(_TREND_STATES, _TREND_STATES + sum(2 * own.count for own in self.seasons))

    def states_of(self, season: Season) -> Array:
        """Return which states are the coefficients of a season's harmonics."""
        return np.asarray(
            (self.owners == season.name) & (np.arange(len(self.owners)) < self.seasonal.stop)
        )

    def loadings(self, x: Array, times: Array, X: Array) -> Array:
        waves = [season.waves(x + self.origin) for season in self._waves]
        bases = [regressor.basis(times, X) for regressor in self.regressors]
        return np.column_stack([np.ones((len(x), _TREND_STATES)), *waves, *bases])

    def parameters(self, z: Array) -> Parameters:
        columns = iter(z.T)

        def drawn(name: str | int, own: Array | None = None) -> Array:
            mean, std = PRIORS[name]
            return np.asarray(
                np.exp(mean + std * np.clip(next(columns) if own is None else own, -5, 5))
            )

        def sometimes(name: str, probability_of_zero: float) -> Array:
            own = next(columns)
            return np.asarray(drawn(name, own) * (special.ndtr(own) > probability_of_zero))

        def calmed(name: str) -> Array:
            """A long series can show far smaller changes of trend, so the prior reaches lower."""
            own, ratio = next(columns), max(1.0, self.length / _SHORT_STEPS)
            return np.asarray(drawn(name, own) / ratio ** (_CALM * special.ndtr(-own)))

        def term(season: Season) -> Term:
            kind = "season" if not season.wanders else "cycle" if season in self.seasons else "echo"
            variance = sometimes(kind if self.borrowed is None else "borrowed", _PRIOR_OF_NO_SEASON)
            falloff = np.maximum(_FALLOFF[0] + season.wanders + _FALLOFF[1] * next(columns), 0.01)
            return Term(variance, falloff, season.period * drawn(f"{kind} cycles"))

        # Most slopes fade within a few steps, and some last as long as the series.
        slope_steps = self.length ** (special.ndtr(next(columns)) ** 2)
        return Parameters(
            drawn("noise"),
            calmed("walk"),
            calmed("slope") / slope_steps,
            slope_steps,
            (sometimes("drift", self.length / (self.length + _HALF_DRIFT_STEPS)) + 1e-9)
            / self.length,
            np.minimum(drawn("drift lengths"), _LONGEST_DRIFT) * self.length,
            drawn("short"),
            drawn("short steps"),
            [term(season) for season in self._waves],
            {sort: drawn(sort) for sort in sorted(set(self._sorts))},
        )

    def ensemble(self, z: Array) -> Ensemble:
        p, zero = self.parameters(z), np.zeros(len(z))
        variances = [zero, p.slope * p.slope_steps**2, p.drift * p.drift_steps**2, p.short]
        rates = [zero, 1 / p.slope_steps, 1 / p.drift_steps, 1 / p.short_steps]
        groups = [0, 1, 2, 3]
        for season, term in zip(self._waves, p.seasons, strict=True):
            weights = np.arange(1.0, season.count + 1) ** -term.falloff[:, None]
            variances.append(
                np.repeat(weights * (term.variance / weights.sum(axis=1))[:, None], 2, axis=1)
            )
            groups += [len(rates)] * (2 * season.count)
            rates.append(1 / term.steps)
        variances += [p.coefficients[sort] for sort in self._sorts]
        groups += [0] * len(self._sorts)
        return Ensemble(
            np.column_stack(variances), np.column_stack(rates), np.array(groups), p.walk, p.noise
        )

    def kernels(self, z: Array, factor: float) -> tuple[dict[str, Kernel], float]:
        """Return one setting's kernels of time, by component, and the noise's deviation."""
        p, start = self.parameters(z[None]), -self.length

        def fading(steps: Array, variance: float) -> Kernel:
            return Matern(steps.item(), variance=variance, nu=0.5)

        parts = {
            "trend": RandomWalk(variance=factor * p.walk.item(), origin=start)
            + DampedTrend(p.slope_steps.item(), variance=factor * p.slope.item(), origin=start)
            + DampedTrend(p.drift_steps.item(), variance=factor * p.drift.item(), origin=start),
            "short term": fading(p.short_steps, factor * p.short.item()),
        }
        for season, (variance, falloff, steps) in zip(self._waves, p.seasons, strict=True):
            if variance:
                shape = Harmonics(
                    period=season.period,
                    count=season.count,
                    falloff=falloff.item(),
                    variance=factor * variance.item(),
                )
                own = shape * fading(steps, 1.0)
                parts[season.name] = parts[season.name] + own if season.name in parts else own
        return parts, math.sqrt(factor * p.noise.item())
