"""Which seasons and cycles a series may have. Time is in steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from covary.compute import Array
from covary.kernels.periodogram import iter_periods

_FEWEST_CYCLES = 1.1
_MOST_SEASONS, _MOST_HARMONICS, _FAR_HARMONICS = 3, 30, 4
_FEWEST_ROWS_TO_SEARCH, _FEWEST_MONTHS_TO_SEARCH = 24, 200
_CYCLE_SWING = 0.25  # How far the autocorrelation must fall below zero, and then rise above it.


@dataclass(frozen=True)
class Season:
    """A shape of `count` harmonics. One that `wanders` keeps its phase for only a few cycles."""

    name: str
    period: float
    count: int
    wanders: bool = False

    def waves(self, x: Array) -> Array:
        """Return the cosine and sine of each harmonic, as (rows, 2 count)."""
        angles = (x % self.period)[:, None] * (
            2 * np.pi / self.period * np.arange(1, self.count + 1)
        )
        return np.stack([np.cos(angles), np.sin(angles)], axis=2).reshape(len(x), 2 * self.count)


def with_harmonics(periods: Mapping[str, float], counted: int = _MOST_HARMONICS) -> list[Season]:
    """Return seasons, shortest first. One far longer than the last gets only its broad shape."""
    seasons: list[Season] = []
    for name, period in sorted(periods.items(), key=lambda season: season[1]):
        most = counted if not seasons else 20 if period < 10 * seasons[-1].period else counted
        far = len(seasons) > 1 and period > 10 * seasons[-1].period
        count = round(min(period / 2, _FAR_HARMONICS if far else most) - 0.01)
        seasons.append(Season(name, period, max(1, count)))
    return seasons


def find_seasons(x: Array, y: Array, calendar: Mapping[str, float]) -> list[Season]:
    """Return the calendar's seasons that the rows span, a periodogram's peaks, and a cycle."""
    span = float(np.ptp(x))
    periods = {name: p for name, p in calendar.items() if 2 <= p <= (span + 1) / _FEWEST_CYCLES}
    if len(x) < _FEWEST_ROWS_TO_SEARCH:
        return with_harmonics(periods)
    # In a short series of months, a peak other than the year's is seldom more than chance.
    searches = 0 if list(calendar) == ["yearly"] and len(x) < _FEWEST_MONTHS_TO_SEARCH else 3
    for period in islice(iter_periods(x, y, significant_only=True), searches):
        # Over the whole span, a known season's harmonic would be less than a cycle out of step.
        known = any(
            abs(span / period - round(p / period) * span / p) < 1.5 for p in periods.values()
        )
        if not known and len(periods) < _MOST_SEASONS:
            whole = abs(span / period - span / round(period)) < 0.1 and np.allclose(
                x, x.round(), atol=0.1
            )
            periods[f"period {period:.4g}"] = float(round(period)) if whole else period
    seasons = with_harmonics(periods)
    cycle = _wandering_cycle(x, y, list(periods.values()))
    if cycle is None:
        return seasons
    # A peak near it is one stretch of the same cycle.
    apart = [s for s in seasons if s.name in calendar or abs(np.log(s.period / cycle)) > 0.3]
    return [*apart, Season("cycle", cycle, 2, wanders=True)]


def _wandering_cycle(x: Array, y: Array, periods: Sequence[float]) -> float | None:
    """Return the lag of the autocorrelation's first peak, if it is no season's and it fades."""
    size = int(min(np.ptp(x), 4 * len(x))) + 1
    grid = np.linspace(x[0], x[-1], size)
    values, line = np.interp(grid, x, y), np.linspace(-1, 1, size)
    values -= values.mean() + line * (line @ values) / (line @ line)
    covariance = np.fft.irfft(np.abs(np.fft.rfft(values, 2 * size)) ** 2)[:size]
    if covariance[0] <= 1e-20 * size * np.abs(y).max() ** 2:
        return None
    correlation = covariance / covariance[0]
    fall = int(np.argmax(correlation < 0))
    trough = fall + int(np.argmin(correlation[fall : 3 * fall + 1]))
    if 3 * trough >= size / 4:
        return None
    peak = trough + int(np.argmax(correlation[trough : 3 * trough + 1]))
    cycle, swing = peak * (grid[1] - grid[0]), min(-correlation[trough], correlation[peak])
    steady = (
        3 * peak < size and correlation[3 * peak] / (1 - 3 * peak / size) > 0.6 * correlation[peak]
    )
    is_known = any(abs(np.log(p / cycle)) < 0.3 and (steady or p == round(p)) for p in periods)
    return float(cycle) if swing > _CYCLE_SWING and cycle > 3 and not is_known else None


def closed_phases(x: Array, y: Array, period: float) -> Array:
    """Return the steps of a week or a day at which a series is always zero, and not by chance."""
    if period != round(period) or y.min() != 0 or not np.allclose(x, x.round()):
        return np.empty(0)
    phase = (x.round() % period).astype(int)
    seen, busy = np.bincount(phase), np.bincount(phase, y > 0)
    share = busy.sum() / max(int(seen[busy > 0].sum()), 1)
    return np.flatnonzero((busy == 0) & (seen >= 3) & ((1 - share) ** seen < 0.01 / period))
