"""How a table is to be read: the user's options, and what a model remembers of each column."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from covary.compute import Array

SEVERAL_OFFSETS = "several offsets"
SHOWN_AS_PERCENT = "fractions shown as %"
_DATE_FORMS = {
    "fiscal-years": "fiscal years, each as 1 January of the year that it starts in",
    "month-year": "months and two-digit years",
    "yyyymmdd": "dates",
    "yyyymm": "years and months",
    "yyyyww": "years and ISO weeks, each as its Monday",
    "yyyyq": "years and quarters",
}


@dataclass(frozen=True)
class Reading:
    """The options that settle what a file leaves open. All but the last have their flags' names."""

    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    skip_rows: str | None = None
    decimal: str | None = None
    dates: str | None = None
    missing: Sequence[str] = ()
    categories: str | None = None
    no_header: bool = False
    keep_totals: bool = False

    def skips(self, rows: Array) -> Array:
        """Return which of a file's rows, counted from 1, `skip_rows` lists."""
        skipped = np.zeros(len(rows), dtype=bool)
        for part in self.skip_rows.split(",") if self.skip_rows else ():
            if not (span := re.fullmatch(r"\s*(\d{1,15})(?:-(\d{1,15}))?\s*", part)):
                raise ValueError(f"--skip-rows takes numbers such as 1-3,7, not {self.skip_rows!r}")
            skipped |= (int(span[1]) <= rows) & (rows <= int(span[2] or span[1]))
        return skipped


@dataclass(frozen=True)
class Spelling:
    """How a column's cells were written. None means that nothing showed it.

    Attributes
    ----------
    kind : "number", "time", "duration" or "category"; or "empty".
    separator : that of the text file, which hints at its decimal mark.
    unit : what stands beside the numbers, such as "kg" or "%"; or `SHOWN_AS_PERCENT`.
    fractions : whether the numbers lie within ±1.
    open_ends : whether some are bounds, such as <1.
    zone : a time zone, an offset, `SEVERAL_OFFSETS`, or "" for times without one.
    declared : whether a type or an option made these categories, so that letter case matters.
    mixed_case : whether some categories differ only in that.
    order : the categories of an ordered categorical type, from the least.
    """

    kind: str
    missing: tuple[str, ...] = ()
    decimal: str | None = None
    separator: str | None = None
    unit: str = ""
    fractions: bool = False
    open_ends: bool = False
    dates: str | None = None
    zone: str | None = None
    declared: bool = False
    mixed_case: bool = False
    order: tuple[str, ...] = ()

    def notes(self, name: str) -> list[str]:
        """Tell of a reading that the user may not expect."""
        if self.open_ends:
            return [f"Read the open ends in {name!r} as just past their bounds, as 0.5 for <1."]
        if self.mixed_case and not self.declared:
            return [f"In {name!r}, labels that differ in letter case are one; see --categories."]
        form = _DATE_FORMS.get(self.dates or "")
        return [f"Read {name!r} as {form}."] if form else []


Schema = Mapping[str, Spelling]


def numbers_among(missing: Sequence[str]) -> list[float]:
    """Return the codes for no value that are numbers."""
    codes = []
    for code in missing:
        with suppress(ValueError):
            codes.append(float(code))
    return codes
