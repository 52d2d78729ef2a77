"""Telling rows that sum up a table from its data."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress

import numpy as np
import pyarrow.compute as pc

from covary.compute import Array
from covary.io import cells
from covary.io.sheets import Sheet

_TOTAL = r"((grand|sub)[- ]?)?(totals?|sum):?"
_TOTAL_OF = rf"{_TOTAL}|(sub-?)?totals? .*|.* (sub-?)?total:?"
_STATISTIC = r"(average|avg|mean|median|count|min(imum)?|max(imum)?|std|sd|st\.? ?dev)[.:]?"
_MOST_ROWS, _FOOT = 50_000, 8


def says_total(words: Iterable[str]) -> list[str]:
    return [word for word in words if re.fullmatch(_TOTAL_OF, word, re.IGNORECASE)]


def totals(sheet: Sheet, *, at_foot: bool = True, levels: Collection[str] | None = None) -> Array:
    """Return which rows are totals, or are the statistics and footnotes that follow them.

    Given the `levels` that a model knows, only rows that are surely totals count: a last row whose
    category is Total may be a brand's.
    """
    found = np.zeros(len(sheet), dtype=bool)
    if len(sheet) < 3 or sheet.unit == "data row":
        return found
    small = len(sheet) <= _MOST_ROWS
    part = sheet if small else Sheet(sheet.table[-_FOOT:], reading=sheet.reading)
    labelled = np.zeros(len(part), dtype=bool)
    own, end = found[-len(part) :], _end_of_data(part)
    for name in part.names:
        if not cells.is_text(text := part.raw(name)):
            continue
        if not (says := cells.matches(text, rf"(?i)\s*({_TOTAL_OF})\s*")).any():
            continue
        said = np.array([cells.fold(word) for word in text.filter(says).to_pylist()])
        if name in part.listed_categories and np.sum(said == "total") > 1:
            continue
        if sheet.kind(name) == "category":
            says[says] = ~np.isin(said, list(levels or ()))
        else:
            own |= says
        labelled |= says
        if at_foot and levels is None and says[end] and re.fullmatch(_TOTAL, said[-1]):
            own[end] |= pc.sum(pc.equal(sheet.raw(name), text[end])).as_py() == 1
    if small and (labelled.any() or at_foot):
        values = _numbers(sheet)
        if labelled.any() and _add_up(values, labelled).mean() >= 0.5:
            own |= labelled
        elif at_foot:
            own[end] |= _is_a_sum(values[: end + 1], surely=levels is not None)
    own[end:] |= own[end]
    return found


def _end_of_data(sheet: Sheet) -> int:
    """Return the last row that is neither a footnote nor a statistic such as an average."""
    columns = [sheet.raw(name)[-_FOOT:].to_pylist() for name in sheet.names[:30]]
    rows = list(zip(*columns, strict=True))
    for back, row in enumerate(reversed(rows), 1):
        filled = [cells.fold(str(cell)) for cell in row if cell is not None and str(cell).strip()]
        footnote = len(filled) == 1 < len(row) and re.search(r"[^\W\d]{3}", filled[0])
        if not (footnote or any(re.fullmatch(_STATISTIC, cell) for cell in filled)):
            return len(sheet) - back
    return len(sheet) - 1


def _numbers(sheet: Sheet) -> Array:
    """Return up to 30 of the columns that hold nothing but numbers."""
    columns = [np.full(len(sheet), np.nan)]
    for name in sheet.names[-30:]:
        with suppress(ValueError):
            if sheet.kind(name) == "number":
                columns.append(sheet.floats(name))
    return np.column_stack(columns)


def _add_up(values: Array, labelled: Array) -> Array:
    """Return which labelled rows sum the group above or below them, all above, or all the rows."""
    terms = np.where(labelled[:, None], 0, np.nan_to_num(values))
    stated = values[labelled]

    def over_each_span(cells: Array) -> Array:
        running = np.cumsum(cells, axis=0)
        above, whole = running[labelled], running[-1:]
        groups = np.diff(above, axis=0, prepend=0, append=whole)
        return np.stack(np.broadcast_arrays(groups[:-1], groups[1:], above, whole))

    sums = np.isclose(over_each_span(terms), stated, rtol=1e-3) & (over_each_span(terms != 0) > 1)
    needed = np.clip(np.isfinite(stated).sum(axis=1) / 2, 1, 2)
    return np.asarray(sums.sum(axis=2).max(axis=0) >= needed)


def _is_a_sum(values: Array, *, surely: bool) -> bool:
    """Whether a last row with no label sums those above: in two columns, or its only number."""
    above, last = np.nan_to_num(values[:-1]), values[-1]
    largest = np.abs(above).max(axis=0, initial=0)
    stands_out = (np.count_nonzero(above, axis=0) >= 5) & (np.abs(last) > 2.5 * largest)
    sums = stands_out & np.isclose(above.sum(axis=0), last, rtol=1e-4)
    return bool(sums.sum() >= 2 or (not surely and sums.sum() == np.isfinite(last).sum() == 1))
