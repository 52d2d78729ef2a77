"""Finding the table on a page: its header, and which rows below that are data."""

import dataclasses
import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from covary.io import cells
from covary.io.schema import Reading
from covary.io.sheets import Sheet
from covary.io.totals import totals


def find_header(rows: Sequence[Sequence[str]], lines: Sequence[int], reading: Reading) -> int:
    """Return the index of the first row that has a name above each column in use.

    The first column may go without, as an index often does. Titles and notes fill fewer. In a
    file with no header, this is the first row of data.
    """
    skipped = reading.skips(np.array(lines))
    filled = {
        i: columns
        for i, row in enumerate(rows)
        if (columns := {j for j, cell in enumerate(row) if cell.strip()}) and not skipped[i]
    }
    if not filled:
        raise ValueError("it is empty")
    body = list(filled.values())[len(filled) // 2 :]
    used = sorted(j for j in set().union(*body) if 2 * sum(j in row for row in body) > len(body))
    needed = set(used[1:] if len(used) > 1 else used)
    following = dict(pairwise(filled))
    candidates = (
        i
        for i, columns in filled.items()
        if needed <= columns and len(rows[following.get(i, i)]) >= min(2, len(used))
    )
    header = next(candidates, next(iter(filled)))
    if reading.no_header:  # A first row of data may have gaps.
        numeric = (i for i in filled if any(re.fullmatch(r"[-+.,\d ]*\d", c) for c in rows[i]))
        return min(header, next(numeric, header))
    names = [name.strip() for name in rows[header] if name.strip()]
    decimals = sum(bool(re.fullmatch(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?", name)) for name in names)
    if 2 * decimals >= len(names):
        raise ValueError(
            f"no row names all its columns: the first full one, number {lines[header]}, starts "
            f"{names[:4]}; put a name above each column, or say --no-header, or pass over the "
            "rows that are not the header or data with --skip-rows"
        )
    return header


def numbered(width: int) -> list[str]:
    """The names of columns that have no header."""
    return [f"c{i + 1}" for i in range(width)]


def data_rows(sheet: Sheet, *, at_foot: bool = True) -> Sheet:
    """Drop empty rows, skipped rows, and rows of totals."""
    assert sheet.rows is not None
    empty = np.arange(len(sheet))
    for column in sheet.table.columns:
        if len(empty):
            empty = empty[cells.blank(column if len(empty) == len(sheet) else column.take(empty))]
    keep = ~sheet.reading.skips(sheet.rows)
    if sheet.reading.keep_totals and sheet.table.num_columns == 1:
        # With one column, an empty line between others is a row with an empty cell.
        empty = empty[empty > np.setdiff1d(np.arange(len(sheet)), empty).max(initial=-1)]
    keep[empty] = False
    sheet = sheet.kept(keep)
    if not sheet.reading.keep_totals and (summing := totals(sheet, at_foot=at_foot)).any():
        rows = "a row" if summing.sum() == 1 else "rows"
        note = f"Left out {rows} of totals ({sheet.where(summing)})."
        return dataclasses.replace(sheet.kept(~summing), notes=[*sheet.notes, note])
    return sheet


def named_columns(sheet: Sheet) -> Sheet:
    """Drop the columns that have neither a name nor a value."""
    table = sheet.table
    kept = [
        i for i, name in enumerate(table.column_names) if name or not cells.blank(table[i]).all()
    ]
    return dataclasses.replace(sheet, table=table.select(kept))
