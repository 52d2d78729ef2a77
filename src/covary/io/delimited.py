"""Reading CSV and its kin. chardet names the encoding, `csv` the separator; PyArrow parses."""

import csv
import dataclasses
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.csv

from covary.core.formatting import format_count
from covary.io import dates, quoting
from covary.io.cells import TYPES, tidy
from covary.io.layout import find_header, numbered
from covary.io.schema import Reading
from covary.io.sheets import Sheet

_HEAD_BYTES, _HEAD_ROWS = 1 << 20, 1000
_MOST_BLOCKS_FOR_ENCODING = 32
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_PLAIN = (TYPES["number"], TYPES["time"])
_GROUPED = re.compile(r"-?\d{1,3}( \d{3})+(\.\d+)?")  # One number, such as 12 345.
_SEPARATORS = "\t;|,"  # In order of preference: where both fit, commas are decimal commas.


class Delimited:
    """A text table whose header has been found. `opened` gives a fresh stream of its bytes."""

    def __init__(self, opened: Callable[[], Any], name: str, reading: Reading) -> None:
        self.opened, self.name = opened, name
        with opened() as stream:
            head = stream.read(_HEAD_BYTES)
            self.encoding = reading.encoding or _encoding(head, stream)
        lines = list(islice(io.StringIO(head.decode(self.encoding, "ignore"), ""), _HEAD_ROWS))
        self._large = len(head) == _HEAD_BYTES
        if self._large and len(lines) < _HEAD_ROWS:
            lines.pop()  # It was cut short.
        unquoted = quoting.masked("".join(lines))
        self.separator = reading.separator or _separator(unquoted)
        self.reading = dataclasses.replace(reading, separator=self.separator)
        reader = quoting.reader(lines, self.separator)
        rows, ends = zip(*((row, reader.line_num) for row in reader), ([], 0), strict=True)
        self._original = opened, self.encoding, self.separator
        if self.separator == " " or re.search(f'{re.escape(self.separator)} +"', unquoted):
            self.opened, self.encoding = partial(quoting.Unpadded, *self._original), "utf-8"
        header = find_header(rows, ends, reading)
        widths = Counter(len(row) for row in rows[header + 1 :] if "".join(row).strip())
        names = [name.strip() for name in rows[header]]
        named = max(i for i, name in enumerate(names) if name) + 1
        width = max([named, *(width for width, _ in widths.most_common(1))])
        self.names, self.header_line = (names + [""] * width)[:width], ends[header]
        if width == 1:  # It has no separator to hint at a decimal mark.
            self.reading = dataclasses.replace(reading, separator=None)
        if reading.no_header:
            self.names, self.header_line = numbered(width), ends[header] - 1
        self._passed_over: list[int] = []
        self._quotes_checked = False

    def _check_quotes(self) -> None:
        if not self._quotes_checked:
            self._quotes_checked = True
            quoting.check(*self._original, self.header_line)

    def _plain_types(self) -> dict[str, Any]:
        """The columns that PyArrow can convert as it parses, judging by the first rows."""
        head, types = next(self.blocks(max(1 << 13, 256 * len(self.names)))), {}
        for i, name in enumerate(head.names if len(head.names) < 200 else ()):
            with suppress(ValueError):
                typed = head.typed(name)
                if typed.type in _PLAIN and head.raw(name).cast(typed.type).equals(typed):
                    types[str(i)] = typed.type
        return types

    def _options(
        self, careful: bool, refusals: list[str], types: Any = None, size: int = 1 << 22
    ) -> dict[str, Any]:
        """Only a careful pass, on one thread, knows the numbers of odd lines."""

        def odd(row: Any) -> str:
            empty = not row.text.replace(self.separator, "").strip()
            if empty or self.reading.skips(np.array([row.number]))[0]:
                self._passed_over.append(row.number)
                return "skip"
            refusals.append(
                f"line {row.number} has {format_count(row.actual_columns, 'cell')} "
                f"where the header on line {self.header_line} has {row.expected_columns}: "
                f"{row.text[:60]!r}; add or remove separators, or if it is not data say "
                f"--skip-rows {row.number}"
            )
            return "error"

        places = [str(i) for i in range(len(self.names))]
        return {
            "read_options": pyarrow.csv.ReadOptions(
                use_threads=not careful,
                block_size=size,
                skip_rows=self.header_line,
                column_names=places,
                encoding=self.encoding,
            ),
            "parse_options": pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                ignore_empty_lines=False,
                newlines_in_values=careful,
                invalid_row_handler=odd if careful else None,
            ),
            "convert_options": pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(places, pa.string()) | (types or {}),
                null_values=[""],
                strings_can_be_null=True,
            ),
        }

    def _sheet(self, table: pa.Table, rows_before: int) -> Sheet:
        first = self.header_line + 1
        lines = np.arange(first + rows_before, first + rows_before + len(table))
        if self._passed_over:
            shifted = np.array(self._passed_over) - np.arange(len(self._passed_over))
            lines += np.searchsorted(shifted, lines, side="right")
        return Sheet(
            table.rename_columns(self.names), lines, "line", [(self.name, 0)], self.reading
        )

    def whole(self, keep_text: bool) -> list[Sheet]:
        """Try the quickest way first; each fails on any line that it could misread."""
        for converting in (True, False)[keep_text or not self._large :]:
            with suppress(ValueError, StopIteration), self.opened() as stream:
                options = self._options(False, [], converting and self._plain_types())
                table = pyarrow.csv.read_csv(stream, **options)
                # This route cuts the file at any line break, so it cannot be trusted with these.
                if not any(map(quoting.has_line_breaks, table.columns)):
                    self._passed_over = []
                    return [self._sheet(table, 0)]
        nothing = pa.table([pa.nulls(0, pa.string())] * len(self.names), self.names)
        return list(self.blocks()) or [self._sheet(nothing, 0)]

    def blocks(self, size: int = 1 << 22) -> Iterator[Sheet]:
        refusals: list[str] = []
        self._passed_over, done = [], 0
        try:
            with self.opened() as stream:
                for batch in pyarrow.csv.open_csv(
                    stream, **self._options(True, refusals, size=size)
                ):
                    if quoting.may_hide_rows(table := pa.table(batch), self.separator):
                        self._check_quotes()
                    yield self._sheet(table, done)
                    done += len(batch)
        except (pa.ArrowInvalid, UnicodeError) as error:
            if "Empty CSV" in str(error) or "Could not skip" in str(error):
                return
            if not refusals and re.search("UTF8|codec", str(error)):
                refusals.append(f"it is not {self.encoding} text; name its own with --encoding")
            else:
                self._check_quotes()
            raise ValueError(refusals[0] if refusals else str(error)) from error


def _encoding(head: bytes, rest: Any) -> str:
    """Judge by the first block that is not plain ASCII, which would fit any encoding."""
    is_quick = isinstance(rest, pa.NativeFile) and rest.seekable()  # Not if it is compressed.
    later = islice(
        iter(partial(rest.read, _HEAD_BYTES), b""), _MOST_BLOCKS_FOR_ENCODING if is_quick else 0
    )
    blocks = chain([head], later)
    telling = next((block for block in blocks if not block.isascii() or b"\0" in block), None)
    if telling is None:
        return "utf-8"
    found = chardet.detect(telling, max_bytes=_HEAD_BYTES, include_encodings=_ENCODINGS)["encoding"]
    if found is None:
        raise ValueError("it is not text, and its name does not end in .parquet or .xlsx")
    return found


def _separator(unquoted: str) -> str:
    """Judge by lines from the middle, clear of titles and footnotes."""
    filled = [line[:2000] for line in re.split(r"[\r\n]+", unquoted) if line.strip()]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    rows = filled[len(filled) // 2 :][:10]
    middle = re.sub("[\"']", "x", "\n".join(rows))
    with suppress(csv.Error):
        return sniffer.sniff(middle, _SEPARATORS).delimiter
    if not re.search(f"[{_SEPARATORS}]", middle) and _are_spaced(rows, filled):
        return " "
    return max(_SEPARATORS[::-1], key=middle.count)


def _are_spaced(rows: list[str], lines: list[str]) -> bool:
    """Whether spaces part columns. They may also be within dates, or before units."""
    words = [row.split() for row in rows]
    if len(set(map(len, words))) != 1 or len(words[0]) < 2:
        return False
    if all(map(_GROUPED.fullmatch, rows)) or dates.kind_of(tidy(pa.array(rows))):
        return False
    numbers = [
        all(re.fullmatch(r"[-+.\de]*\d", w, re.I) for w in own) for own in zip(*words, strict=True)
    ]
    varied = all(len(set(own)) > 1 for own in zip(*words, strict=True))
    named = len(lines[0].split()) == len(numbers)
    return sum(numbers) >= 2 or (named and any(numbers) and varied)
