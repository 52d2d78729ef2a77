"""Period estimation for irregularly sampled data with noise and a trend."""

from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np
lazy from scipy import fft
lazy from scipy.optimize import minimize_scalar

from covary.compute import Array

_MIN_CYCLES, _MAX_BINS, _MAX_FITTED_ROWS, _MAX_HARMONICS = 2.0, 1 << 22, 5000, 8


def iter_periods(
    t: Array, y: Array, bounds: Sequence[float] | None = None, *, significant_only: bool = False
) -> Iterator[float]:
    """Yield periods of `y` over `t`, strongest first, each from the earlier ones' residual.

    `bounds` is the (low, high) search range, which may be below the median spacing of `t`. The
    iterator is infinite, unless `significant_only` ends it at a peak that coloured noise explains.
    """
    unique_times = np.unique(t)
    span = float(np.ptp(unique_times)) or 1.0
    if len(unique_times) < 8:
        yield from () if significant_only else repeat(span)
        return
    x = (t - unique_times[0]) / span
    min_period, max_period = (
        (0.0, np.inf) if bounds is None else (np.min(bounds[0]), np.max(bounds[1]))
    )
    max_frequency = min(span / (min_period or 2 * np.median(np.diff(unique_times))), _MAX_BINS / 32)
    min_frequency = max(span / max_period, _MIN_CYCLES)
    max_frequency = max(max_frequency, 2 * _MIN_CYCLES)
    subsample = np.random.default_rng(0).permutation(len(x))[:_MAX_FITTED_ROWS]
    y = y - np.polynomial.Polynomial.fit(x, y, 2)(x)
    while True:
        frequency, is_significant = _find_peak(x, y, min_frequency, max_frequency)
        if significant_only and not is_significant:
            return
        orders = np.arange(
            1, int(np.clip(min(max_frequency / frequency, len(x) / 16), 1, _MAX_HARMONICS)) + 1
        )
        frequency = _refine_frequency(x[subsample], y[subsample], frequency, orders[:3])
        yield span / frequency
        weights = np.linalg.lstsq(
            _build_design_matrix(x[subsample], frequency * orders), y[subsample]
        )[0]
        y = y - np.concatenate(
            [
                _build_design_matrix(chunk, frequency * orders) @ weights
                for chunk in np.array_split(x, len(x) // 50_000 + 1)
            ]
        )


def _find_peak(
    x: Array, y: Array, min_frequency: float, max_frequency: float
) -> tuple[float, bool]:
    """Return the peak frequency, in cycles per unit of `x`, and whether it is significant.

    The spectrum is the FFT of `y`, tapered and finely binned.
    """
    bin_count, padding = fft.next_fast_len(int(8 * max_frequency) + 8, real=True), 4
    taper = np.sin(np.pi / 2 * np.minimum(1, 5 * np.minimum(x, 1 - x))) ** 2
    binned = np.bincount(np.round(x * bin_count).astype(int), y * taper)
    power = (
        np.abs(fft.rfft(binned, padding * bin_count))[: int(padding * max_frequency) + 2] ** 2
        + 1e-300
    )
    # The background is the median over bands that widen with frequency, to follow red noise.
    edges = [padding]
    while edges[-1] < len(power) - 1:
        edges.append(min(int(1.3 * edges[-1]) + 6 * padding, len(power) - 1))
    bands = list(zip(edges, [*edges[2:], len(power)], strict=False))
    centres = [np.sqrt(low * high) for low, high in bands]
    log_background = [np.log(np.median(power[low:high]) / np.log(2)) for low, high in bands]
    frequency = np.arange(len(power)) / padding
    power_ratio = power / np.exp(
        np.interp(np.log(frequency * padding + 1e-9), np.log(centres), log_background)
    )
    is_in_range = frequency >= min(min_frequency, frequency[-1])
    is_peak = (power >= np.roll(power, 1)) & (power >= np.roll(power, -1))
    is_significant = is_in_range & is_peak & (power_ratio > 2 * (np.log(len(power)) + 3))
    peak_index = int(
        np.argmax(
            power * is_significant if is_significant.any() else power * power_ratio * is_in_range
        )
    )
    # The strongest peak may be a harmonic. Order 7 is excluded: weekly and daily cycles coexist.
    for order in (4, 3, 2):
        if (
            peak_index / order >= padding * min_frequency
            and power_ratio[round(peak_index / order)] > 8
        ):
            return float(frequency[peak_index] / order), True
    return float(frequency[peak_index]), bool(is_significant.any())


def _build_design_matrix(x: Array, frequencies: Array) -> Array:
    angles = 2 * np.pi * x[:, None] * frequencies
    return np.column_stack([np.cos(angles), np.sin(angles), np.ones(len(x)), x, x * x])


def _refine_frequency(x: Array, y: Array, frequency: float, orders: Array) -> float:
    def compute_squared_error(shift: float) -> float:
        design = _build_design_matrix(x, (frequency + shift) * orders)
        return float(np.sum((y - design @ np.linalg.lstsq(design, y)[0]) ** 2))

    return frequency + float(
        minimize_scalar(compute_squared_error, bounds=(-0.3, 0.3), options={"xatol": 1e-4}).x
    )


class PeriodFinder:
    """Returns each column's periods in sequence, so that periodic terms start at distinct ones."""

    def __init__(self, X: Array, y: Array) -> None:
        self.X, self.y = X, y
        self._period_iterators: dict[tuple[int, str], Iterator[float]] = {}

    def find_next_period(self, column: int, bounds: Sequence[float] | None = None) -> float:
        if (key := (column, repr(bounds))) not in self._period_iterators:
            design = np.column_stack(
                [np.delete(self.X - self.X[0], column, axis=1), np.ones(len(self.X))]
            )
            design /= np.abs(design).max(axis=0) + 1e-300
            residual = self.y[:, 0] - design @ np.linalg.lstsq(design, self.y[:, 0])[0]
            self._period_iterators[key] = iter_periods(self.X[:, column], residual, bounds)
        period = next(self._period_iterators[key])
        return (
            period
            if bounds is None
            else float(np.clip(period, np.max(bounds[0]), np.min(bounds[1])))
        )
