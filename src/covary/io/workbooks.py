"""Reading spreadsheets. Calamine reads the cells; openpyxl, an xlsx file's formats and formulas."""

import datetime as dt
import re
import warnings
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
lazy import python_calamine as calamine
lazy from openpyxl import load_workbook

from covary.compute import Array
from covary.io import cells
from covary.io.layout import find_header, numbered
from covary.io.schema import Reading
from covary.io.sheets import Sheet

_HEAD_ROWS, _STYLED_ROWS = 1000, 100
_NUMBERS, _DATES = {int, float}, {dt.date, dt.datetime}
Grid = list[list[Any]]


def _text(cell: Any) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return "" if cell is None else str(getattr(cell, "value", cell))  # An error has a value.


def _times(values: Sequence[Any]) -> pa.Array:
    midnight = dt.time()
    times = [dt.datetime.combine(v, midnight) if type(v) is dt.date else v for v in values]
    return pa.array(times, cells.TYPES["time"])


def _column(values: Sequence[Any]) -> Any:
    """Cells of one type keep it. Text is read later, as a CSV file's would be."""
    types = set(map(type, values)) - {type(None)}
    if types <= _NUMBERS:
        column = pa.array(values, pa.float64())
        with suppress(pa.ArrowInvalid):
            return (
                column.cast(pa.int64()) if np.nanmax(np.abs(column), initial=0) < 2**53 else column
            )
        return column
    if types <= _DATES and dt.datetime in types:
        with suppress(pa.ArrowInvalid):
            return _times(values).cast(pa.timestamp("s"))
        return _times(values)
    if len(types) == 1 and types <= {bool, dt.date, dt.time, dt.timedelta}:
        return pa.array(values)
    text = pa.array([_text(value) or None for value in values], pa.string())
    if not types & (_NUMBERS | _DATES):
        return text
    numbers = pa.array([v if type(v) in _NUMBERS else None for v in values], pa.float64())
    times = _times([value if type(value) in _DATES else None for value in values])
    return pa.StructArray.from_arrays([text, numbers, times], fields=list(cells.MIXED))


def _pages(path: Path, wanted: str | None, merged: bool) -> list[Any]:
    """Return the sheet of that name, or else those that are not hidden."""
    try:
        with path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
            names = [
                own.name
                for own in book.sheets_metadata
                if (
                    cells.fold(wanted) == cells.fold(own.name)
                    if wanted
                    else own.visible == calamine.SheetVisibleEnum.Visible
                )
            ]
            if not names:
                raise ValueError(f"it has no sheet {wanted!r}; its sheets are {book.sheet_names}")
            return [book.get_sheet_by_name(name, load_merged_cells=merged) for name in names]
    except calamine.CalamineError as error:
        raise ValueError(f"it is damaged, or is not a workbook ({error})") from error


def _grid(page: Any, merged: bool) -> Grid:
    """A merged cell fills its rows. Only a number fills its columns too, as text may be a title."""
    grid: Grid = page.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
    for (top, left), (bottom, right) in page.merged_cell_ranges or () if merged else ():
        if top < len(grid) and left < len(grid[top]):
            value = grid[top][left]
            end = min(right + 1, len(grid[top])) if type(value) in _NUMBERS else left + 1
            for row in grid[top : bottom + 1]:
                row[left:end] = [value] * (end - left)
    return grid


def _looked_into(path: Path, page: str, grid: Grid, lines: Array) -> dict[int, dict[bytes, bytes]]:
    """Return the columns' metadata. A formula with no stored value goes into the grid as text."""
    with zipfile.ZipFile(path) as archive:

        def holds(part: str, pattern: bytes) -> bool:
            members = (name for name in archive.namelist() if re.search(part, name))
            return any(re.search(pattern, archive.read(name)) for name in members)

        # openpyxl is ten times slower than Calamine, so it is used only where it may be needed.
        formulas = holds(r"worksheets/.*xml$", rb"f>")
        uncalculated = formulas and holds(r"workbook\.xml$", rb'fullCalcOnLoad="(1|true)"')
        if not (formulas or holds(r"styles\.xml$", rb'%|numFmtId="(9|10)"')):
            return {}
    wanted = set((lines if uncalculated else lines[:_STYLED_ROWS]).tolist())
    percent, results = np.zeros(len(grid[0])), {}
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        rows = load_workbook(file, read_only=True, keep_links=False)[page].iter_rows(
            max_row=max(wanted), max_col=len(grid[0])
        )
        for line, row in enumerate(rows, 1):
            for j, cell in enumerate(row if line in wanted else ()):
                if cell.data_type == "f":
                    results[line - 1, j] = grid[line - 1][j], cell.value
                if type(grid[line - 1][j]) in _NUMBERS:
                    shown = re.sub(r'"[^"]*"|[\\_*].', "", cell.number_format or "")
                    percent[j] += 1 if "%" in shown else -1
    metadata = {j: {cells.PERCENT: b""} for j in np.flatnonzero(percent > 0).tolist()}
    all_zero = uncalculated and not any(value for value, _ in results.values())  # As some write.
    for (i, j), (value, formula) in results.items():
        if value is None or all_zero:
            grid[i][j] = formula if isinstance(formula, str) else "=(an array formula)"
            metadata.setdefault(j, {})[cells.UNCALCULATED] = b""
    return metadata


def read(path: Path, reading: Reading) -> Sheet:
    """Read the named sheet; by default, the first that is not much smaller than the largest."""
    merged = path.suffix.lower() != ".ods"  # Calamine does not read the merged cells of ODS.
    pages = _pages(path, reading.sheet, merged)
    sizes = [page.height * page.width for page in pages]
    page = next(page for page, size in zip(pages, sizes, strict=True) if 4 * size >= max(sizes))
    grid = _grid(page, merged)
    head = [list(map(_text, row)) for row in grid[:_HEAD_ROWS]]
    header = find_header(head, range(1, len(head) + 1), reading)
    names = numbered(len(head[0])) if reading.no_header else [name.strip() for name in head[header]]
    while not reading.no_header and grid[header + 1 : header + 2] == [grid[header]]:
        header += 1  # It was merged down some rows.
    lines = np.arange(header + (1 if reading.no_header else 2), len(grid) + 1)
    lines = lines[~reading.skips(lines)]
    is_xlsx = path.suffix.lower() in (".xlsx", ".xlsm") and zipfile.is_zipfile(path)
    metadata = _looked_into(path, page.name, grid, lines) if is_xlsx and len(lines) else {}
    rows = [grid[line - 1] for line in lines.tolist()]
    columns = [_column([row[j] for row in rows]) for j in range(len(names))]
    fields = [
        pa.field(name, column.type, metadata=metadata.get(j))
        for j, (name, column) in enumerate(zip(names, columns, strict=True))
    ]
    several = sum(map(bool, sizes)) > 1
    notes = [f"Read the sheet {page.name!r}; --sheet picks another."] if several else []
    table = pa.table(columns, schema=pa.schema(fields))
    return Sheet(table, lines, "row", [(path.name, 0)], reading, notes)
