"""Dates and durations as people type them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covary.compute import Array
from covary.io.cells import (
    MICROSECONDS_A_DAY,
    TYPES,
    CellError,
    by_distinct,
    matches,
    tidy,
)
from covary.io.schema import SEVERAL_OFFSETS, Spelling

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?P<name>{'|'.join(_MONTHS)})[a-z]*\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
_CLOCK = r"(?P<hour>\d+):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
_ZONE = r" ?(?P<zone>z|utc|gmt|(?P<east>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
_OFFSET = r"(?i)(:\d\d(?:\.\d+)?(?: ?[ap]m)?) ?(?:z|utc|gmt|[-+]\d\d:?(?:\d\d)?)\s*$"
_EITHER_ORDER = rf"(?P<first>\d\d?)[-/.] ?(?P<next>\d\d?)[-/.] ?{_YEAR}"
# Jan 05 is a day or a year. Only months' own endings count here, as "Market 12" is neither.
_ENDING = "(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_DAY_OR_YEAR = rf"(?P<name>{'|'.join(_MONTHS)}){_ENDING}\.?[-/,' ]+(?P<short>\d\d)"
_FISCAL = r"(?P<year>[12]\d{3})[-/–](?P<until>\d\d|\d{4})"
_DATES = [
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?{date}(?:(?:t|,? +){_CLOCK}{_ZONE})?"
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        _EITHER_ORDER,
        rf"{_DAY}[-/ ]?{_MONTH}[-/, ]*{_YEAR}",
        rf"{_MONTH}[-/ ]{_DAY}[-/, ]+{_YEAR}",
        rf"{_MONTH}[-/, ]+(?P<year>\d{{4}})",
        _DAY_OR_YEAR,
        r"(?P<year>\d{4})[- ]?w(?P<week>\d\d?)(?:-?(?P<weekday>[1-7]))?",
        rf"(?P<year>\d{{4}})[-/ ]{_MONTH}(?:[-/ ]{_DAY})?",
        r"(?P<year>[12]\d{3})[-/m](?P<month>0?[1-9]|1[0-2])",
        r"(?P<month>0?[1-9]|1[0-2])[-/](?P<year>[12]\d{3})",
        r"(?P<year>\d{4})[- ]?q(?P<quarter>[1-4])",
        r"q(?P<quarter>[1-4])[-/ ](?P<year>\d{4})",
    )
]
_DURATIONS = [
    rf"(?P<minus>-)?(?:(?P<day>\d+) days?,? \+?)?{_CLOCK}",
    r"(?P<minus>-)?(?P<day>\d+) days?",
]


def kind_of(sample: Any) -> str | None:
    """Return "time" or "duration" if most of some tidied cells are such."""
    with suppress(pa.ArrowInvalid):  # The patterns below take some milliseconds to compile.
        sample[:1].cast(TYPES["time"])
        pc.utf8_upper(sample).cast(TYPES["time"])
        return "time"
    if matches(sample, rf".*\d.*[-/:.a-z ].*\d.*|{_MONTH}\D*\d+|-?\d+[-/ ][a-z].*").mean() < 0.5:
        return None
    if _are_fiscal(sample):
        return "time"
    for kind, patterns in (("time", _DATES), ("duration", _DURATIONS)):
        if matches(sample, re.sub(r"\?P<\w+>", "?:", "|".join(patterns))).mean() >= 0.5:
            return kind
    return None


def parse(
    text: pa.ChunkedArray, kind: str, order: str | None, missing: Sequence[str], like: Spelling
) -> pa.ChunkedArray:
    """Read times, in UTC if they state a zone, or durations. A time of day is a duration.

    What neither `order` nor the cells settle is read `like` an earlier column.
    """
    if kind == "duration":
        return by_distinct(text, lambda distinct: _durations(tidy(distinct, missing)))
    with suppress(pa.ArrowInvalid):
        if not missing:
            return text.cast(TYPES["time"])
    return by_distinct(text, lambda distinct: _times(tidy(distinct, missing), order, like))


class _Fields(dict[str, Array]):
    """The numbers that named groups captured in each cell; NaN where there was none."""

    def __init__(self, text: pa.Array, patterns: list[str]) -> None:
        self.filled = np.asarray(text.is_valid())
        self.unread = self.filled.copy()
        for pattern in patterns:
            rows = np.flatnonzero(self.unread)
            found = pc.extract_regex(text.take(rows), f"^{pattern}$")
            rows, found = rows[np.asarray(found.is_valid())], found.drop_null()
            self.unread[rows] = False
            for group in found.type if len(rows) else ():
                self[group.name][rows] = self._number(group.name, found.field(group.name))

    def __missing__(self, name: str) -> Array:
        return self.setdefault(name, np.full(len(self.unread), np.nan))

    @staticmethod
    def _number(name: str, text: pa.Array) -> Array:
        words = {"name": _MONTHS, "half": ("am", "pm"), "east": "-+", "minus": "-"}.get(name)
        if words:
            return np.asarray(pc.index_in(text, pa.array(list(words))).cast(pa.float64()))
        if name == "zone":
            return np.asarray(pc.binary_length(text))
        return np.asarray(pc.if_else(pc.equal(text, ""), None, text).cast(pa.float64()))

    def first_of(self, *choices: Array | float) -> Array:
        chosen = np.full(len(self.unread), np.nan)
        for choice in choices:
            chosen = np.where(np.isnan(chosen), choice, chosen)
        return chosen

    def offset(self) -> Array:
        """Minutes ahead of UTC."""
        minutes = 60 * self["zone_hour"] + self.first_of(self["zone_minute"], 0)
        return self.first_of(minutes * (2 * self["east"] - 1), 0).astype(np.int64)

    def clock(self) -> Array:
        """Microseconds after midnight."""
        hour = self.first_of(self["hour"] % 12 + 12 * self["half"], self["hour"], 0)
        minute, second = self.first_of(self["minute"], 0), self.first_of(self["second"], 0)
        return np.asarray(np.round((3600 * hour + 60 * minute + second) * 1e6), dtype=np.int64)


def _refuse(wrong: Array, what: str) -> None:
    if wrong.any():
        raise CellError(
            f"which is not {what} like the others; correct it, or use --missing TEXT if it means "
            "an empty cell, or --skip-rows N if its row is not data",
            wrong,
        )


def _durations(text: pa.Array) -> pa.Array:
    fields = _Fields(text, _DURATIONS)
    _refuse(fields.unread | (fields["day"] > 1e7) | (fields["hour"] > 1e8), "a duration")
    sign = np.where(fields["minus"] == 0, -1, 1)
    days = fields.first_of(fields["day"], 0).astype(np.int64) * MICROSECONDS_A_DAY
    # As Python and pandas write them, the sign is the days' alone: -1 day, 23:00 is minus an hour.
    signed = sign * days + np.where(np.isnan(fields["day"]), sign, 1) * fields.clock()
    return pa.array(signed, TYPES["duration"], mask=~fields.filled)


def _are_fiscal(text: pa.Array) -> bool:
    """Whether tidied cells are years such as 2000-01. Alone, that one is more likely a month."""
    if not matches(text, _FISCAL).any():
        return False
    fields = _Fields(pc.unique(text.drop_null()), [_FISCAL])
    spans = (fields["until"] - fields["year"]) % 100 == 1
    return bool(spans.all() and (len(spans) > 1 or not 1 <= fields["until"][0] <= 12))


def order_of(text: pa.Array) -> str | None:
    """Return the value of --dates that some distinct, tidied cells show, if any."""
    if _are_fiscal(text):
        return "fiscal-years"
    fields = _Fields(text, [f"(?:[a-z]+,? )?{_EITHER_ORDER}(?:[t, ].*)?", _DAY_OR_YEAR])
    return _order_shown(fields) or ("month-year" if _ends_in_years(fields, text) else None)


def _ends_in_years(fields: _Fields, text: pa.Array) -> bool:
    """Whether cells such as Jan 05 are months of years: the month changes oftener than the number.

    Where nothing changes, Jan-05 is taken as spreadsheets write it.
    """
    if not (own := ~np.isnan(fields["short"])).any():
        return False
    number, month = fields["short"][own], fields["name"][own]
    lead = np.count_nonzero(np.diff(month)) - np.count_nonzero(np.diff(number))
    no_day = ((number == 0) | (number > 31)).any()
    in_order = [abs(np.sign(np.diff(t)).sum()) for t in (12 * number + month, 31 * month + number)]
    if not no_day and in_order[1] > max(in_order[0], len(number) / 2):  # As days every four weeks.
        return False
    return bool(no_day or lead > 0 or (lead == 0 and matches(text, ".*[-'].*")[own].all()))


def _order_shown(fields: _Fields) -> str | None:
    lead = int(np.sum(fields["first"] > 12)) - int(np.sum(fields["next"] > 12))
    return None if lead == 0 else "day-first" if lead > 0 else "month-first"


def _day_comes_first(fields: _Fields, *orders: str | None) -> bool:
    order = next((own for own in orders if own in ("day-first", "month-first")), None)
    if not order and (either := np.abs(fields["first"] - fields["next"]) > 0).any():
        raise CellError(
            "which could be day first or month first, and the other cells do not settle it; say "
            "which with --dates day-first or --dates month-first (in a data frame, a date type)",
            either,
        )
    return order == "day-first"


def _times(text: pa.Array, order: str | None, like: Spelling) -> pa.Array:
    unsettled = like.kind != "time"
    fiscal = "fiscal-years" in (order, like.dates) or (unsettled and _are_fiscal(text))
    fields = _Fields(text, [_FISCAL, *_DATES] if fiscal else _DATES)
    _refuse(fields.unread, "a date")
    if (short := ~np.isnan(fields["short"])).any() and not (
        "month-year" in (order, like.dates) or _ends_in_years(fields, text)
    ):
        raise CellError(
            "which could be a day without its year; write the year in full, or if the number is "
            "the year say --dates month-year, or if these are only labels use --categories COL",
            short,
        )
    choose = fields.first_of
    day, month = fields["first"], fields["next"]
    if not _day_comes_first(fields, order, _order_shown(fields), like.dates):
        day, month = month, day
    day = choose(day, fields["day"], 1).astype(np.int64)
    month = choose(month, fields["month"], fields["name"] + 1, 3 * fields["quarter"] - 2, 1)
    year = choose(fields["year"], fields["short"], 1970)
    year += np.select([year < 69, year < 100], [2000, 1900], 0)  # As POSIX reads two digits.
    months = (12 * (year - 1970) + month - 1).astype(np.int64).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
    impossible = (month < 1) | (month > 12) | (days.astype("datetime64[M]") != months)
    if (weekly := ~np.isnan(fields["week"])).any():
        # An ISO week belongs to the year of its Thursday.
        weeks = choose(fields["week"], 1).astype(np.int64) - 1
        thursdays = np.busday_offset(days, weeks, "forward", weekmask="Thu")
        impossible |= thursdays.astype("datetime64[Y]") != days.astype("datetime64[Y]")
        after = (choose(fields["weekday"], 1).astype(np.int64) - 4).astype("timedelta64[D]")
        days = np.where(weekly, thursdays + after, days)
    _refuse(impossible | (fields["hour"] > 24), "a date")
    zoned = fields["zone"] > 0
    if zoned.any() and (bare := fields.filled & ~zoned).any():
        raise CellError("which has no time zone, where others have; give all a zone, or none", bare)
    times = days.astype(np.int64) * MICROSECONDS_A_DAY + fields.clock()
    times -= 60_000_000 * fields.offset()
    return pa.array(times, pa.timestamp("us", "UTC" if zoned.any() else None), mask=~fields.filled)


def zone_of(sample: Any) -> str:
    """Return the offset that some tidied times are written with, or "" if they have none."""
    fields = _Fields(pc.unique(sample), [f".*?{_CLOCK}{_ZONE}"])
    offsets = np.unique(fields.offset()[fields["zone"] > 0])
    if len(offsets) != 1:
        return SEVERAL_OFFSETS if len(offsets) else ""
    hours, minutes = divmod(abs(int(offsets[0])), 60)
    return f"{'-' if offsets[0] < 0 else '+'}{hours:02}:{minutes:02}"


def without_offsets(text: Any) -> Any:
    return pc.replace_substring_regex(text, _OFFSET, r"\1")


def in_zone(column: pa.ChunkedArray, name: str, zone: str | None) -> pa.ChunkedArray:
    """Return times on the axis of an earlier column, which was in `zone`."""
    if zone is None or bool(zone) == bool(column.type.tz):
        return column
    if not zone:
        raise ValueError(
            f"column {name!r} has a time zone, but was learned without one; give its times "
            "without a zone, on the clock of the training rows"
        )
    if zone == SEVERAL_OFFSETS:
        raise ValueError(
            f"column {name!r} has no time zone, but was learned with several offsets; add the "
            "offset to each time"
        )
    return pc.assume_timezone(column, zone, ambiguous="earliest", nonexistent="latest")


def joined(parts: Mapping[str, Any]) -> Any:
    """Return the text of dates that are split over columns.

    They run from the year down, or are a date and a time of day. The second's name may say that it
    holds quarters or weeks.
    """
    tidied = [pc.replace_substring_regex(tidy(own), r"^(\d+)\.0$", r"\1") for own in parts.values()]
    if not matches(tidied[0].drop_null(), r"\d{4}").all():
        if matches(tidied[0].drop_null(), r"\d\d?|[a-z]+").all():
            raise ValueError(
                f"a date's parts must start with a four-digit year: {', '.join(parts)}"
            )
        return pc.binary_join_element_wise(*tidied, " ")
    if unit := re.search(r"^q$|quarter|qtr|^w$|week|wk", list(parts)[1].lower()):
        tidied[1] = pc.replace_substring_regex(tidied[1], r"^(\d)", rf"{unit[0][0]}\1")
    padded = [pc.utf8_lpad(part, 2, "0") for part in tidied]
    date = pc.binary_join_element_wise(*padded[:3], "-")
    if not (clock := padded[3:]):
        return date
    if len(clock) == 1 and not matches(clock[0], ".*:.*").any():
        clock.append("00")
    return pc.binary_join_element_wise(date, pc.binary_join_element_wise(*clock, ":"), " ")
