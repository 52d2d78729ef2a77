"""A series' calendar: its step, the times that it skips, and its usual seasons."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from covary.compute import Array
from covary.core.formatting import format_plural
from covary.forecast.times import in_utc, on_clock

_DAY = 86_400_000_000  # Dates are whole microseconds since 1970.
_WEEK, _YEAR = 7 * _DAY, 365.2425 * _DAY


@dataclass(frozen=True)
class Calendar:
    """Counts time in the series' own steps, from 0 at its last row.

    Attributes
    ----------
    kind : "number", "even", "monthly" or "weekly slots"
    step : in the time's own units, in microseconds, or in months.
    slots : for a series such as weekdays only, the microseconds into each week that have rows; for
        one with two rows a month, their days.
    day : for a monthly series, its day of the month; 31 stands for the last.
    zone : the time zone, if times are in UTC.
    local : whether slots and seasons follow that zone's clock.
    weekdays : whether a month's first or last day means its first or last weekday.
    """

    kind: str
    step: float
    last: float
    slots: Array | None = None
    day: int = 1
    zone: str | None = None
    local: bool = False
    weekdays: bool = False

    @classmethod
    def of(cls, times: Array, zone: str | None = None, y: Array | None = None) -> Calendar:
        """`y` is the value at each of the `times`, which are then in order."""
        dated = times.dtype.kind == "M"
        distinct = np.unique(times.view(np.int64) if dated else times)
        if len(distinct) < 3:
            raise ValueError(f"a forecast needs 3 different times or more, not {len(distinct)}")
        gaps, last = np.diff(distinct), distinct[-1].item()
        step = np.quantile(gaps, 0.5, method="lower").item()
        if not dated:
            even = np.allclose(gaps, step, rtol=0.1)  # Rounded times, such as decimal years.
            return cls("number", np.mean(gaps).item() if even else step, last)
        if monthly := _by_month(distinct, step):
            return cls(last=last, zone=zone, **monthly)
        slots = _weekly_slots(distinct, step)
        own = _weekly_slots(on_clock(distinct, zone), step) if zone else None
        if own is not None and (slots is None or len(own) <= len(slots)):
            return cls("weekly slots", step, last, own, zone=zone, local=True)
        if slots is not None:
            return cls("weekly slots", step, last, slots, zone=zone)
        local = bool(zone and y is not None and _follows_clock(times.view(np.int64), y, zone))
        return cls("even", step, last, zone=zone, local=local)

    def _clock(self, times: Array) -> Array:
        return on_clock(times, self.zone) if self.local and self.zone else times

    def _counted(self, times: Array) -> Array:
        if self.kind == "monthly":
            months, days = _months_and_days(times)
            if self.slots is not None:
                first, second = self.slots[0], np.minimum(self.slots[1], _month_lengths(months))
                after = np.where(days > second, 31 + first - second, second - first)
                return np.asarray(2 * months + 1 + (days - second) / after)
            usual = np.minimum(self.day, _month_lengths(months))
            return np.asarray(
                (months + np.where(abs(days - usual) > 3, days - usual, 0) / 31) / self.step
            )
        if self.slots is not None:
            weeks, into = np.divmod(self._clock(times), _WEEK)
            ring = np.concatenate([self.slots[-1:] - _WEEK, self.slots, self.slots[:1] + _WEEK])
            return np.asarray(
                weeks * len(self.slots) + np.interp(into, ring, np.arange(-1, len(ring) - 1))
            )
        return np.asarray((times - self.last) / self.step)

    def steps(self, times: Array) -> Array:
        if (times.dtype.kind == "M") == (self.kind == "number"):
            raise ValueError(
                f"this series' times are {'numbers' if self.kind == 'number' else 'dates'}"
            )
        values = times if self.kind == "number" else times.view(np.int64)
        return np.asarray(self._counted(values) - self._counted(np.array([self.last])))

    def phases(self, times: Array) -> Array:
        """Return the steps, but as the local clock counts them where seasons follow it."""
        if not (self.local and self.kind == "even"):
            return self.steps(times)
        elapsed = self._clock(times.view(np.int64)) - self._clock(np.array([self.last]))
        return np.asarray(elapsed / self.step)

    def times(self, steps: Array) -> Array:
        """Return the times of whole steps."""
        last = np.array([self.last])
        if self.kind == "monthly" and self.slots is not None:
            months, half = np.divmod(np.round(self._counted(last)).astype(int) + steps, 2)
            values = _dates(months, self.slots[half]) * _DAY + last % _DAY
        elif self.kind == "monthly":
            days = _dates(_months_and_days(last)[0] + steps * int(self.step), self.day)
            values = (_on_weekday(days, self.day) if self.weekdays else days) * _DAY + last % _DAY
        elif self.slots is not None:
            weeks, slot = np.divmod(
                np.round(self._counted(last)).astype(int) + steps, len(self.slots)
            )
            values = weeks * _WEEK + self.slots[slot]
            values = in_utc(values, self.zone) if self.local and self.zone else values
        else:
            values = last + steps * self.step
        return np.asarray(values if self.kind == "number" else values.astype("datetime64[us]"))

    @property
    def seasons(self) -> dict[str, float]:
        """The calendar's cycles, in steps."""
        if self.kind == "number":
            return {}
        if self.kind == "monthly":
            return {"yearly": 12 / self.step}
        week = _WEEK / self.step if self.slots is None else len(self.slots)
        day = week / (7 if self.slots is None else len(np.unique(self.slots // _DAY)))
        return {"daily": day, "weekly": week, "yearly": week * _YEAR / _WEEK}

    @property
    def unit(self) -> float:
        """A step, in the units that the user's kernel and periods count."""
        return self.step if self.kind == "number" else 1.0

    @property
    def days(self) -> float:
        """A step in days; 0 for numbers."""
        return {"number": 0, "monthly": self.step * _YEAR / 12}.get(self.kind, self.step) / _DAY

    @property
    def origin(self) -> float:
        """The last row's place on an axis that all series with this kind of step share."""
        last = np.array([self.last])
        uneven = self.kind in ("monthly", "weekly slots")
        return float((self._counted(last) if uneven else self._clock(last) / self.step)[0])

    def shown(self, time: Any) -> str:
        return f"{time:.15g}" if self.kind == "number" else str(np.datetime_as_string(time, "auto"))

    def __str__(self) -> str:
        if self.kind == "number":
            return f"{self.step:.6g}"
        if self.kind == "monthly":
            return f"{self.step:.6g} {format_plural('month', self.step)}"
        units = {
            "week": _WEEK,
            "day": _DAY,
            "hour": 3_600_000_000,
            "minute": 60_000_000,
            "second": 10**6,
        }
        name = next((name for name, size in units.items() if self.step % size == 0), "second")
        count = self.step / units[name]
        shown = f"{count:.6g} {format_plural(name, count)}"
        return shown if self.slots is None else f"{shown}, {len(self.slots)} times a week"


def _months_and_days(times: Array) -> tuple[Array, Array]:
    months = times.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)
    return months, times // _DAY - _first_days(months) + 1


def _first_days(months: Array) -> Array:
    return months.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)


def _month_lengths(months: Array) -> Array:
    return np.asarray(_first_days(months + 1) - _first_days(months))


def _by_month(distinct: Array, step: int) -> dict[str, Any] | None:
    """Return the fields of a calendar with a row each month or few, or with two a month."""
    if step < 12 * _DAY:
        return None
    months, days = _months_and_days(distinct)
    left, apart = _month_lengths(months) - days, np.diff(months)
    days = np.where((left == 0) & (len(np.unique(days[days > 27])) > 1), 31, days)
    if len(usual := np.unique(days)) == 2 and len(days) > 5 and np.mean(apart == 0) > 0.3:
        return {"kind": "monthly", "step": 0.5, "slots": usual}
    evenly = np.mean(np.diff(distinct) == step) > 0.8 and len(usual) > 1  # Such as every 6 weeks.
    if step < 28 * _DAY or apart.min() == 0 or evenly:
        return None
    count, day = int(np.quantile(apart, 0.5, method="lower")), int(np.median(days))
    for edge in (1, 31) if len(usual) > 1 else ():
        if (_on_weekday(_dates(months, edge), edge) == distinct // _DAY).all():
            return {"kind": "monthly", "step": count, "day": edge, "weekdays": True}
    return {"kind": "monthly", "step": count, "day": 31 if (left == 0).all() else day}


def _dates(months: Array, day: Any) -> Array:
    return np.asarray(_first_days(months) + np.minimum(day, _month_lengths(months)) - 1)


def _on_weekday(dates: Array, day: int) -> Array:
    roll: Any = "backward" if day == 31 else "forward"
    return np.busday_offset(dates.astype("datetime64[D]"), 0, roll).astype(np.int64)


def _weekly_slots(distinct: Array, step: int) -> Array | None:
    """Return the times of the week that have rows, if others have none but for a few strays."""
    slots, counts = np.unique(distinct % _WEEK, return_counts=True)
    weeks, usual = np.ptp(distinct) / _WEEK, counts > 0.25 * counts.max()
    regular = _WEEK % step == 0 and weeks > 1.5 and np.median(counts[usual]) > 0.7 * weeks
    skips = 1 < usual.sum() < _WEEK // step and counts[usual].sum() > 0.97 * len(distinct)
    return slots[usual] if regular and skips else None


def _follows_clock(utc: Array, y: Array, zone: str) -> bool:
    """Whether the local hour explains a series' changes, and no worse than the hour in UTC."""
    change = np.diff(y) - np.diff(y).mean()

    def explained(times: Array) -> float:
        hours = times[1:] % _DAY // (_DAY // 24)
        return float(np.sum(np.bincount(hours, change) ** 2 / np.maximum(np.bincount(hours), 1)))

    return explained(on_clock(utc, zone)) >= max(explained(utc), 50 * change.var())
