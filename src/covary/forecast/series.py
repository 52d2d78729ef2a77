"""One series: its rows and its calendar, with a model of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from covary.compute import Array
from covary.core.dataset import ProgressCallback
from covary.core.formatting import format_count
from covary.core.settings import check_range
from covary.distributions import Distribution, LogNormal
from covary.estimators.encoding import Encoding
from covary.forecast import regressors
from covary.forecast.average import NEAR_ROWS, Average
from covary.forecast.backtest import naive_forecasts
from covary.forecast.calendar import Calendar
from covary.forecast.design import Design
from covary.forecast.fitting import Choices, fit_average
from covary.forecast.points import Points
from covary.forecast.seasons import Season, find_seasons, with_harmonics
from covary.forecast.single_gp import SingleGP
from covary.kernels import Kernel

Columns = dict[str, Array]
FEWEST_ROWS_TO_BACKTEST = 8
_NAMED_EVENTS = 3


class Plan(NamedTuple):
    """A `Forecaster`'s settings, and the encoding of any covariates."""

    kernel: Kernel | None
    periods: Sequence[float] | None
    log: bool | str
    floored: bool
    holidays: str | None
    encoding: Encoding | None


class Pooled(NamedTuple):
    """What a short series takes from longer ones: see `Design` and `Choices`."""

    seasons: Sequence[Season]
    shares: Array
    centre: Array


@dataclass(frozen=True)
class Series:
    """`times` and `y` are in order. `known` holds the covariates, at rows without a value too."""

    calendar: Calendar
    times: Array
    y: Array
    model: Average | SingleGP
    known: Points | None = None
    own_axis: bool = False
    notes: Sequence[str] = ()

    @classmethod
    def fit(
        cls,
        plan: Plan,
        times: Array,
        zone: str | None,
        y: Array,
        X: Array,
        progress: ProgressCallback,
        pooled: Pooled | None = None,
    ) -> Series:
        """Rows may be in any order, and have NaN for a value."""
        order = np.argsort(times, kind="stable")
        times, y, X, filled = times[order], y[order], X[order], ~np.isnan(y[order])
        if not filled.any():
            raise ValueError("the series has no values: all of its cells are empty")
        if plan.log is True and y[filled].min() <= 0:
            raise ValueError(
                f"log=True needs positive values, but the least is {y[filled].min():g}"
            )
        calendar = Calendar.of(times[filled], zone, y[filled])
        own_axis = bool(plan.kernel) and calendar.kind == "number"
        points = Points(times, times if own_axis else calendar.phases(times), X)
        model = _model(plan, calendar, points[filled], y[filled], progress, pooled)
        notes = _events(model, calendar)
        if empty := np.count_nonzero(~filled[: np.flatnonzero(filled)[-1] if X.shape[1] else None]):
            notes.append(f"Left out {format_count(int(empty), 'row')} without a value.")
        if repeats := filled.sum() - len(np.unique(times[filled])):
            notes.append(
                f"{repeats:,} of the rows repeat a time; they count as further measurements of it."
            )
        if pooled and pooled.seasons:
            notes.append("It is short, so its season starts from that of the longer series.")
        known = points if X.shape[1] else None
        return cls(calendar, times[filled], y[filled], model, known, own_axis, notes)

    def at(self, times: Array, X: Array | None = None) -> Points:
        """Covariates that are not given are those from the fit, at the nearest of its times."""
        steps = self.calendar.phases(times)
        x = times if self.own_axis else steps
        if X is not None or self.known is None:
            return Points(times, x, np.empty((len(x), 0)) if X is None else X)
        known = self.known
        if len(x) and not known.x.min() - 0.5 <= x.min() <= x.max() <= known.x.max() + 0.5:
            raise ValueError(
                f"the covariates are known from {self.calendar.shown(known.times[0])} to "
                f"{self.calendar.shown(known.times[-1])} only; give them for the other times, as X "
                "or as further rows with an empty target"
            )
        nearest = np.interp(x, known.x, np.arange(len(known))).round().astype(int)
        return Points(times, x, known.X[nearest])

    @cached_property
    def seasons(self) -> dict[str, float]:
        """The period of each seasonal component, in steps."""
        return {
            name: p / (self.calendar.step if self.own_axis else 1)
            for name, p in self.model.seasons.items()
        }

    def predicted(self, points: Points, level: float) -> Columns:
        return {"time": points.times, **described(self.model.distribution(points), level)}

    def components(self, points: Points, level: float) -> dict[str, Columns]:
        model = self.model
        owners = (
            model.observed.design.owners.tolist() if isinstance(model, Average) else model.owners
        )
        parts = dict(model.components(points, list(dict.fromkeys(owners))))
        if isinstance(model, Average):  # The trend takes up what the scales leave unexplained.
            whole = model.distribution(points)
            centre = whole.quantile(0.5) if model.log else whole.mean
            usable = (centre > 0) | (not model.log)
            closed = model.observed.is_closed(points.x)
            total = np.log(np.where(usable, centre, 1)) if model.log else centre
            rest = total - sum(part.mean for part in parts.values())
            trend = parts["trend"]
            parts["trend"] = replace(
                trend, f_mean=trend.f_mean + np.where(usable & ~closed, rest, 0)
            )
        shown = {name: LogNormal(part) if model.log else part for name, part in parts.items()}
        return {
            name: {"time": points.times, **own.columns(level), "mean": own.quantile(0.5)}
            for name, own in shown.items()
        }

    def backtest(
        self, plan: Plan, horizon: int, n_origins: int, progress: ProgressCallback
    ) -> Columns:
        steps, y = self.calendar.steps(self.times), self.y
        earliest = steps[min(len(y) - 1, max(6, int(0.6 * len(y))))]
        latest = min(max(earliest, -horizon), -1)
        first = max(earliest, latest - (n_origins - 1) * (horizon + 1))
        cuts = np.unique(np.searchsorted(steps, np.linspace(first, latest, n_origins) + 1e-6))
        cuts = cuts[cuts < len(y)].tolist()
        if len(y) < FEWEST_ROWS_TO_BACKTEST or not cuts:
            raise ValueError(f"a backtest needs at least 8 rows at different times, not {len(y)}")
        stretches = [
            slice(cut, max(cut + 1, np.searchsorted(steps, steps[cut - 1] + horizon + 0.5)))
            for cut in cuts
        ]
        points = (
            self.model.observed.points if isinstance(self.model, Average) else self.at(self.times)
        )
        early = _model(plan, self.calendar, points[: cuts[0]], y[: cuts[0]], progress, None)
        # The shortest season that spans the horizon; or else the longest.
        periods = sorted(self.seasons.values())
        period = next((p for p in periods if p >= horizon), max(periods, default=None))
        parts = [
            {"origin": np.full(len(y[held]), i), "time": self.times[held], "observed": y[held]}
            | naive_forecasts(steps[: held.start], y[: held.start], steps[held], period)
            for i, held in enumerate(stretches)
        ]
        return joined(parts) | described(early.rolling(points, y, stretches), 0.95)


def joined(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def described(distribution: Distribution, level: float) -> Columns:
    check_range("level", level, 0, 1, "()")
    lower, upper, median = distribution.quantiles([(1 - level) / 2, (1 + level) / 2, 0.5])
    return {
        "mean": distribution.mean,
        "std": distribution.std(),
        "lower": lower,
        "upper": upper,
        "median": median,
    }


def _model(
    plan: Plan,
    calendar: Calendar,
    points: Points,
    y: Array,
    progress: ProgressCallback,
    pooled: Pooled | None,
) -> Average | SingleGP:
    if plan.kernel:
        return SingleGP.of(plan.kernel, plan.log is True, points, y, progress)
    # As clocks go back, local times may be out of order. The filter then sees them as equal.
    points = replace(points, x=np.maximum.accumulate(points.x))
    given = _regressors(plan, calendar, points)

    def designed(sound: Array) -> Design:
        own, values, found = points[sound[-NEAR_ROWS:]], y[sound[-NEAR_ROWS:]], list(given)
        for kind in (
            (regressors.DaysOfMonth, regressors.DaysOfYear)
            if calendar.days == 1 and plan.periods is None
            else ()
        ):
            if (days := kind.of(own.times, values)).sorts:
                found.append(days)
                usual = days.basis(own.times, own.X).sum(axis=1) == 0
                own, values = (own[usual], values[usual]) if usual.mean() > 0.5 else (own, values)
        length = max(float(np.ptp(own.x)) + 1, 2.0)
        if pooled and pooled.seasons:
            return Design(length, calendar.origin, pooled.seasons, found, pooled.shares)
        return Design(length, calendar.origin, _seasons(plan, calendar, own.x, values), found)

    cycles = calendar.seasons
    closing = next((p for p in (cycles.get("weekly"), cycles.get("yearly")) if p and p >= 2), 1.0)
    choices = Choices(plan.log, plan.floored, closing, pooled.centre if pooled else 0.0)
    return fit_average(points, y, designed, choices, progress)


def _seasons(plan: Plan, calendar: Calendar, x: Array, y: Array) -> list[Season]:
    if plan.periods is None:
        return find_seasons(x, y, calendar.seasons)
    for period in plan.periods:
        check_range("a period", period, 2 * calendar.unit)
    return with_harmonics({f"period {p:g}": p / calendar.unit for p in plan.periods})


def _regressors(plan: Plan, calendar: Calendar, points: Points) -> list[regressors.Regressor]:
    found: list[regressors.Regressor] = []
    if plan.encoding:
        found += regressors.covariates(plan.encoding, points.X)
    if plan.holidays:
        if calendar.kind == "number":
            raise ValueError("holidays need a series with dates, and these times are numbers")
        days = max(1, round(calendar.days))
        found.append(regressors.Holidays.of(plan.holidays, points.times, days, calendar.zone))
    if (count := sum(len(own.sorts) for own in found)) > regressors.MOST_COEFFICIENTS:
        raise ValueError(
            f"the covariates need {count:,} coefficients, and the most is "
            f"{regressors.MOST_COEFFICIENTS}; use fewer columns, or fewer categories"
        )
    return found


def _events(model: Average | SingleGP, calendar: Calendar) -> list[str]:
    if not isinstance(model, Average):
        return []
    observed, notes = model.observed, []

    def times(mask: Array) -> str:
        listed = ", ".join(map(calendar.shown, observed.points.times[mask][:_NAMED_EVENTS]))
        return (
            f"{listed} and {mask.sum() - _NAMED_EVENTS} more"
            if mask.sum() > _NAMED_EVENTS
            else listed
        )

    last = np.arange(len(observed.y)) == len(observed.y) - 1
    if (glitches := observed.glitches & ~last).any():
        notes.append(
            f"Left out {format_count(int(glitches.sum()), 'outlying value')}, at {times(glitches)}."
        )
    if observed.glitches[-1]:
        notes.append(
            f"Left out the last value, {observed.y[-1]:.6g} at {times(last)}, as an outlier or an "
            "unfinished period. If it starts a new level, the next value will show that."
        )
    if observed.shifts.any():
        notes.append(f"The level shifts at {times(observed.shifts)}, and the forecast keeps it.")
    if len(observed.closed):
        notes.append(
            f"It is always zero at {len(observed.closed)} steps in {observed.closed_period:g}."
        )
    return notes
