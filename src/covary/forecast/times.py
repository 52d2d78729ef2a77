"""Reading a series' times, and moving between UTC and a local clock."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from covary.compute import Array
from covary.core.dataset import fill_masked
from covary.io.schema import Spelling
lazy from covary.io import cells, dates
lazy from covary.io.frames import as_column
lazy from covary.io.sheets import Sheet

_YEAR, _MONTH = r"((?:18|19|20)\d\d)", "(0[1-9]|1[0-2])"
# Whole numbers that are dates: the pattern, its usual spelling, and a test of the values.
_IN_DIGITS: dict[str, tuple[str, str, Callable[[Array], Any]]] = {
    "yyyymmdd": (rf"{_YEAR}{_MONTH}([0-3]\d)", r"\1-\2-\3", len),
    "yyyymm": (_YEAR + _MONTH, r"\1-\2", len),
    "yyyyww": (
        rf"{_YEAR}([0-4]\d|5[0-3])",
        r"\1-W\2",
        lambda v: (np.diff(v) < 5).any() and v[0] % 1000 > 0,
    ),
    "yyyyq": (rf"{_YEAR}([1-4])", r"\1-Q\2", lambda v: len(v) > 4),
}


class Times(NamedTuple):
    """Numbers, or dates to the microsecond, with NaN or NaT for empty cells.

    Attributes
    ----------
    zone : theirs, if they are in UTC.
    """

    values: Array
    zone: str | None
    spelling: Spelling


def read_times(times: Any, local: bool | None = None, like: Spelling | None = None) -> Times:
    """Read an array, a list, a series, or a sheet's one column; `like` a model's own times.

    A series with a zone and a row a day or fewer drops it for the local clock, as `local` does.
    """
    times = fill_masked(times)
    if isinstance(times, np.ndarray) and times.dtype.kind == "M":
        return Times(times.reshape(len(times)).astype("datetime64[us]"), None, Spelling("time"))
    if isinstance(times, np.ndarray) and times.dtype.kind in "iuf":
        read = Times(times.reshape(len(times)).astype(float), None, Spelling("number"))
    else:
        read = _of_sheet(as_column(times, "time"), local, like)
    if read.spelling.kind != "number" or (like and like.dates not in _IN_DIGITS):
        return read
    return _as_dates(read.values, like.dates if like else None) or read


def _of_sheet(sheet: Sheet, local: bool | None, like: Spelling | None) -> Times:
    [name] = sheet.names
    kind, raw = sheet.kind(name), sheet.raw(name)
    kind = {"category": "time", "empty": "number"}.get(kind, kind)
    if like and like.kind == kind:  # Zones are settled here, as results give UTC without one.
        sheet = sheet.like({name: dataclasses.replace(like, zone=None)})
    column = sheet.typed(name, kind)
    spelling = sheet.spelling(name, column)
    if kind != "time":
        return Times(cells.as_floats(column), None, spelling)
    if column.type.tz and local is None:
        gaps = np.diff(np.unique(np.asarray(column.drop_null())))
        local = len(gaps) > 0 and bool(np.median(gaps) >= np.timedelta64(23, "h"))
    if column.type.tz and local and cells.is_text(raw):  # It has offsets, and no zone to ask.
        bare = pa.table({name: dates.without_offsets(raw)})
        column = dataclasses.replace(sheet, table=bare).typed(name, "time")
    elif column.type.tz and local:
        column = pc.local_timestamp(column)
    return Times(np.asarray(column), column.type.tz, spelling)


def _as_dates(values: Array, form: str | None) -> Times | None:
    """Read whole numbers such as 202212 as dates, if all are of one form."""
    distinct = np.unique(values[known := np.isfinite(values)])
    if not len(distinct) or not 1e4 < distinct[0] <= distinct[-1] < 1e8 or (distinct % 1).any():
        return None
    for name, (pattern, spelled, is_plausible) in _IN_DIGITS.items():
        fits = all(re.fullmatch(pattern, f"{value:.0f}") for value in distinct)
        if fits and (form == name if form else is_plausible(distinct)):
            cells = [
                re.sub(pattern, spelled, f"{value:.0f}") if filled else None
                for value, filled in zip(values, known, strict=True)
            ]
            try:
                return read_times(cells)._replace(spelling=Spelling("time", dates=name))
            except ValueError as error:
                raise ValueError(
                    f"times such as {distinct[0]:.0f} look like {name}, but not all are ISO "
                    "dates; write them as dates, or if they only count, subtract the first"
                ) from error
    return None


def on_clock(utc: Array, zone: str) -> Array:
    """Both are whole microseconds since 1970."""
    return np.asarray(pc.local_timestamp(pa.array(utc, pa.timestamp("us", zone))).cast(pa.int64()))


def in_utc(clock: Array, zone: str) -> Array:
    options = {"ambiguous": "earliest", "nonexistent": "latest"}
    zoned = pc.assume_timezone(pa.array(clock, pa.timestamp("us")), zone, **options)
    return np.asarray(zoned.cast(pa.int64()))
