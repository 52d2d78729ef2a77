"""Writing a workbook. What a cell cannot hold exactly is written as text."""

import datetime as dt
import io
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, BinaryIO

import pyarrow as pa
lazy import xlsxwriter

from covary.io import cells

_MOST_ROWS, _MOST_COLUMNS, _LONGEST_TEXT, _MOST_DIGITS = 1_048_575, 16_384, 32_767, 15
_FIRST_DAY = dt.date(1900, 3, 1)  # Spreadsheets disagree about earlier dates.
_FORMATS = {
    dt.datetime: "yyyy-mm-dd hh:mm:ss",
    dt.date: "yyyy-mm-dd",
    dt.time: "hh:mm:ss",
    dt.timedelta: "[h]:mm:ss",
}


class _Exact(float):
    """XlsxWriter formats numbers with 16 digits, and some need 17."""

    def __format__(self, _: str) -> str:
        return repr(float(self))


def as_numbers(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a text file's column as numbers, if every cell would be spelled the same again."""
    text = column.drop_null()
    if not cells.matches(text, r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[-+]\d+)?").all():
        return column
    same: bool = all(repr(float(cell)) in (cell, f"{cell}.0") for cell in text.unique().to_pylist())
    return column.cast(pa.float64()) if same else column


def _fits(value: Any) -> bool:
    match value:
        case int():
            return bool(abs(value) < 10**_MOST_DIGITS)
        case Decimal():
            return len(value.normalize().as_tuple().digits) <= _MOST_DIGITS
        case float():
            return abs(value) < float("inf")
        case dt.datetime():
            return value.date() >= _FIRST_DAY and _fits(value.timetz())
        case dt.date():
            return value >= _FIRST_DAY
        case dt.time():
            return value.tzinfo is None and value.microsecond % 1000 == 0
        case dt.timedelta():
            return value.days >= 0 and value.microseconds % 1000 == 0
    return False


def _values(column: pa.ChunkedArray) -> list[Any]:
    if column.type != cells.MIXED:
        values = [None if value != value else value for value in column.to_pylist()]
        # A column of codes, times or durations stays of one type.
        whole = pa.types.is_floating(column.type) or all(v is None or _fits(v) for v in values)
        return values if whole else [None if v is None else cells.spelled(v) for v in values]
    stored = (reversed(cell.values()) for cell in column.to_pylist())
    return [next((value for value in own if value is not None), None) for own in stored]


def write(blocks: Iterable[pa.Table], file: BinaryIO) -> None:
    """Write one sheet, in which text is never a formula or a link."""
    # In memory it leaves no temporary files, and a full disk is a plain OSError.
    with xlsxwriter.Workbook(content := io.BytesIO(), {"in_memory": True}) as book:
        page, done = book.add_worksheet(), 0
        styles = {kind: book.add_format({"num_format": own}) for kind, own in _FORMATS.items()}
        percent = book.add_format({"num_format": "0.00%"})

        def put(i: int, j: int, value: Any, field: pa.Field, style: Any = None) -> None:
            if isinstance(value, bool):
                page.write_boolean(i, j, value)
            elif not _fits(value):
                if len(text := cells.spelled(value)) > _LONGEST_TEXT:
                    raise ValueError(
                        f"column {field.name[:60]!r} has {len(text):,} characters in data row {i}, "
                        f"and a workbook's cell holds {_LONGEST_TEXT:,}; use .csv or .parquet"
                    )
                page.write_string(i, j, text)
            elif isinstance(value, int | float | Decimal):
                page.write_number(i, j, _Exact(value), style)
            else:
                page.write_datetime(
                    i, j, value, next(styles[k] for k in styles if isinstance(value, k))
                )

        for block in blocks:
            if done + len(block) > _MOST_ROWS or block.num_columns > _MOST_COLUMNS:
                raise ValueError(
                    f"a sheet holds {_MOST_ROWS:,} rows and {_MOST_COLUMNS:,} columns; use .csv"
                )
            for j, (field, column) in enumerate(zip(block.schema, block.columns, strict=True)):
                put(0, j, field.name, field)
                style = percent if cells.PERCENT in (field.metadata or {}) else None
                for i, value in enumerate(_values(column), done + 1):
                    if value is not None:
                        put(i, j, value, field, style)
            done += len(block)
    file.write(content.getbuffer())
