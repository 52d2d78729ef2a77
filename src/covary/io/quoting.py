"""What PyArrow's parser leaves to the `csv` module: unclosed quotes, and padding with spaces."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from covary.io import cells

_LONGEST_CELL = 1 << 22
_QUOTED = re.compile(r'(?<![^\t;|, \r\n\ufeff])"[^"]*(?:""[^"]*)*"')


def masked(text: str) -> str:
    """Return text with one quote mark for each quoted cell, which may hold any character."""
    return _QUOTED.sub('"', text)


def reader(lines: Iterable[str], separator: str, *, strict: bool = False) -> Any:
    """Parse lines. With a space as the separator, any run of them is one, and # starts no cell."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    if separator == " ":  # numpy.savetxt writes "# " before the header.
        lines = (line.expandtabs().strip().removeprefix("# ").lstrip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _lines(opened: Callable[[], Any], encoding: str) -> Iterator[str]:
    with opened() as stream:
        yield from io.TextIOWrapper(stream, encoding, newline="")


class Unpadded(io.RawIOBase):
    """A file's rows in UTF-8, without the spaces before cells."""

    def __init__(self, opened: Callable[[], Any], encoding: str, separator: str) -> None:
        self._rows, self._separator = reader(_lines(opened, encoding), separator), separator
        self._ready = bytearray()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while len(self._ready) < len(buffer) and (rows := list(islice(self._rows, 1000))):
            csv.writer(text := io.StringIO(), delimiter=self._separator).writerows(rows)
            self._ready += text.getvalue().encode()
        size = min(len(buffer), len(self._ready))
        buffer[:size] = self._ready[:size]
        del self._ready[:size]
        return size


def has_line_breaks(column: pa.ChunkedArray) -> bool:
    """Searching the bytes is many times quicker than searching cell by cell."""
    chunks = column.chunks if cells.is_text(column) else ()
    held = (bytes(chunk.buffers()[2] or b"") for chunk in chunks)
    return any(b"\n" in text or b"\r" in text for text in held)


def may_hide_rows(table: pa.Table, separator: str) -> bool:
    """Whether some cell has a line break, and separators enough to have swallowed a row."""
    for column in filter(has_line_breaks, table.columns):
        broken = column.filter(pc.match_substring_regex(column, "[\r\n]"))
        if pc.max(pc.count_substring(broken, separator)).as_py() >= table.num_columns - 1:
            return True
    return False


def check(opened: Callable[[], Any], encoding: str, separator: str, header_line: int) -> None:
    """Refuse a quote that takes in later lines and is not properly closed, or is a ditto mark."""
    rows, edge = reader(_lines(opened, encoding), separator, strict=True), f"{separator}\r\n"
    while True:
        start = rows.line_num + 1
        try:
            row = next(rows)
            sound = rows.line_num == start or not any(
                cell.count(separator) >= len(row) - 1 > 0
                and separator in cell[0] + cell[-1]
                and set(cell[0] + cell[-1]) <= set(edge)
                for cell in row
                if cell
            )
        except StopIteration:
            return
        except csv.Error:
            sound = rows.line_num == start
        if not sound and start > header_line:
            raise ValueError(
                f'line {start} opens a quote (") that is not closed in its cell, and so takes in '
                "the lines after it; close the quote, or remove it"
            )
