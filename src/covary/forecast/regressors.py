"""Functions of covariates and of the date, whose coefficients are inferred with the series."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
lazy import holidays

from covary.compute import Array
from covary.estimators.encoding import Encoding
from covary.forecast.times import on_clock

MAIN, BEND, DETAIL = range(3)  # Coefficients of one sort share a prior variance.
MOST_COEFFICIENTS = 300
_KNOTS, _ROWS_A_KNOT = 5, 25
_DAY_SCORE, _MOST_SPANS = 4.5, 60


@dataclass(frozen=True)
class Covariate:
    """An offset for each of `levels`; or a line that may bend at `knots`, in standard units."""

    name: str
    column: int
    levels: Array
    centre: float
    scale: float
    knots: Array

    @property
    def sorts(self) -> list[int]:
        return [MAIN] * (len(self.levels) or 1) + [BEND] * len(self.knots)

    def basis(self, times: Array, X: Array) -> Array:
        values = X[:, self.column, None]
        if len(self.levels):
            return np.asarray(values == self.levels, dtype=float)
        z = (values - self.centre) / self.scale
        return np.hstack([z, np.maximum(np.where(self.knots < 0, -1, 1) * (z - self.knots), 0)])


def covariates(encoding: Encoding, X: Array) -> list[Covariate]:
    """Constant columns are left out. The commonest level, or a flag's zero, has no effect."""
    found, nothing = [], np.empty(0)
    for i, (column, values) in enumerate(zip(encoding.columns, X.T, strict=True)):
        distinct, counts = np.unique(values, return_counts=True)
        if len(distinct) < 2:
            continue
        if column.kind == "category":
            found.append(
                Covariate(column.name, i, np.delete(distinct, counts.argmax()), 0, 1, nothing)
            )
        elif len(distinct) == 2:
            found.append(Covariate(column.name, i, nothing, distinct[0], np.ptp(distinct), nothing))
        else:
            count = min(_KNOTS, len(values) // _ROWS_A_KNOT, len(distinct) - 2)
            z = (values - values.mean()) / values.std()
            knots = np.unique(np.quantile(z, (np.arange(count) + 0.5) / max(count, 1)))
            found.append(Covariate(column.name, i, nothing, values.mean(), values.std(), knots))
    return found


@cache
def holiday_calendar(place: str) -> Any:
    """Return the public holidays of a country such as "US", or of a part of one: "DE-BY"."""
    country, _, part = place.upper().partition("-")
    try:
        # Names would otherwise follow the machine's language, and a model stores them.
        return holidays.country_holidays(country, part or None, language="en_US")
    except NotImplementedError as error:
        raise ValueError(
            f"holidays must be an ISO code, such as 'US' or 'DE-BY', not {place!r}: {error}"
        ) from None


@cache
def _holidays_of(place: str, year: int) -> list[tuple[np.datetime64, str]]:
    usual = holiday_calendar(place)
    own = type(usual)(years=year, subdiv=usual.subdiv, language="en_US")
    return [(np.datetime64(day), name) for day in own for name in own.get_list(day)]


@dataclass(frozen=True)
class Holidays:
    """How many holidays lie in the `days` from each time: of any kind, and of each of `names`.

    Days also get an effect of being just before or after one.
    """

    place: str
    days: int
    names: Sequence[str]
    zone: str | None
    name: str = "holidays"

    @classmethod
    def of(cls, place: str, times: Array, days: int, zone: str | None) -> Holidays:
        return cls(place, days, sorted({name for _, name in cls._near(place, times)}), zone)

    @staticmethod
    def _near(place: str, times: Array) -> list[tuple[np.datetime64, str]]:
        years = np.unique(times.astype("datetime64[Y]").astype(int)) + 1970
        near = np.unique(np.clip(years[:, None] + [-1, 0, 1], 1, 9999)).tolist()
        return [own for year in near for own in _holidays_of(place, year)]

    @property
    def sorts(self) -> list[int]:
        return [MAIN, *[DETAIL] * (len(self.names) + (2 if self.days == 1 else 0))]

    def basis(self, times: Array, X: Array) -> Array:
        if self.zone:
            times = on_clock(times.view(np.int64), self.zone).view(times.dtype)
        listed, first = self._near(self.place, times), times.astype("datetime64[D]")

        def count(name: str | None, shift: int = 0) -> Any:
            dates = np.unique(
                np.array([d for d, own in listed if name in (own, None)], first.dtype)
            )
            ends = [first + np.timedelta64(shift + days, "D") for days in (0, self.days)]
            return np.diff(np.searchsorted(dates, ends), axis=0)[0]

        beside = [count(None, shift) for shift in (1, -1) if self.days == 1]
        return np.column_stack([count(None), *map(count, self.names), *beside]).astype(float)


def _against_nearby_weeks(times: Array, y: Array, reach: int) -> tuple[Array, float]:
    """Return each value less the median of its weekday in the weeks around; and their spread."""
    days = times.astype("datetime64[D]").astype(float)
    around = [np.interp(days + 7 * k, days, y) for k in range(-reach, reach + 1) if k]
    change = y - np.median(around, axis=0)
    return change, 1.5 * float(np.mean(np.abs(change - np.median(change))))


@dataclass(frozen=True)
class DaysOfYear:
    """An offset for each of some (runs, 2) spans of dates, which are 32 × month + day."""

    spans: Array
    name: str = "yearly"

    @staticmethod
    def _dates(times: Array) -> Array:
        months = times.astype("datetime64[M]")
        return np.asarray(
            32 * (months.astype(int) % 12) + (times.astype("datetime64[D]") - months).astype(int)
        )

    @classmethod
    def of(cls, times: Array, y: Array) -> DaysOfYear:
        """Keep the dates that stand out in nearly every year. A run of like ones is one span."""
        (change, spread), dates = _against_nearby_weeks(times, y, 6), cls._dates(times)
        spans, last = list[list[int]](), 0.0
        for date in np.unique(dates).tolist():
            own = change[dates == date]
            least = np.quantile(own * np.sign(size := np.median(own)), 0.2)
            if len(own) > 1 and least > spread and least * len(own) ** 0.5 > _DAY_SCORE * spread:
                if spans and spans[-1][1] == date - 1 and abs(size - last) < 2 * spread:
                    spans[-1][1] = date
                else:
                    spans.append([date, date])
                    last = size
        return cls(np.array(spans[:_MOST_SPANS]).reshape(-1, 2))

    @property
    def sorts(self) -> list[int]:
        return [MAIN] * len(self.spans)

    def basis(self, times: Array, X: Array) -> Array:
        dates = self._dates(times)[:, None]
        return np.asarray((self.spans[:, 0] <= dates) & (dates <= self.spans[:, 1]), dtype=float)


@dataclass(frozen=True)
class DaysOfMonth:
    """An offset for each of some days of the month. Day 0 is the last."""

    days: Array
    name: str = "monthly"

    @classmethod
    def of(cls, times: Array, y: Array) -> DaysOfMonth:
        """Keep the days that stand out from the same weekday in the weeks around them."""
        every, (change, spread) = cls(np.arange(32)), _against_nearby_weeks(times, y, 2)
        which = every.basis(times, y) > 0
        scores = [
            abs(np.median(change[own])) * own.sum() ** 0.5 if own.sum() > 3 else 0
            for own in which.T
        ]
        return cls(every.days[np.greater(scores, _DAY_SCORE * spread)])

    @property
    def sorts(self) -> list[int]:
        return [MAIN] * len(self.days)

    def basis(self, times: Array, X: Array) -> Array:
        dates = times.astype("datetime64[D]")[:, None] + (self.days == 0)
        day = (dates - dates.astype("datetime64[M]")).astype(int) + 1
        return np.asarray(day == np.maximum(self.days, 1), dtype=float)


Regressor = Covariate | Holidays | DaysOfMonth | DaysOfYear
