"""A table as it was read: where its rows came from, and how its cells are spelled."""

import dataclasses
import difflib
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covary.compute import Array
from covary.compute.threads import map_parallel, use_threads
from covary.core.formatting import format_plural
from covary.io import cells, dates, numbers
from covary.io.cells import CellError
from covary.io.schema import SHOWN_AS_PERCENT, Reading, Schema, Spelling

# A typed column carries its `Spelling` under this key of its field's metadata.
_SPELLING = b"covary spelling"
_UNSEEN = Spelling("empty")
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def find_name(names: Sequence[str], name: str) -> str:
    """Return the table's spelling of a name; letter case and stray spaces do not matter."""
    if name in names:
        return name
    folded = {known: cells.fold(known) for known in names}
    found = [known for known in names if folded[known] == cells.fold(name)]
    found = found or [n for n in names if re.sub(r"#\d+$", "", folded[n]) == cells.fold(name)]
    if len(found) > 1:
        raise ValueError(
            f"{len(found)} columns are named {name!r}; call the one that you mean "
            f"{' or '.join(map(repr, found[:5]))}"
        )
    if not found:
        close = difflib.get_close_matches(cells.fold(name), folded.values())
        nearest = [known for spelling in close for known in names if folded[known] == spelling]
        hint = "the nearest are" if nearest else "the columns are"
        listed = ", ".join(repr(n[:60]) for n in (nearest or names)[:20])
        raise ValueError(f"there is no column {name!r}; {hint} {listed}")
    return found[0]


@dataclass(frozen=True)
class Sheet:
    """A table whose text is still as typed.

    Attributes
    ----------
    rows : each row's number in its file, for messages; `unit` says what those count.
    files : each file's name, with the index of its first row.
    schema : how an earlier table's columns were read, which these must be read like.
    keeps_bounds : whether a cell such as <1 is read as its bound.
    """

    table: pa.Table
    rows: Array | None = None
    unit: str = "data row"
    files: Sequence[tuple[str, int]] = ()
    reading: Reading = field(default_factory=Reading)
    notes: Sequence[str] = ()
    schema: Schema = field(default_factory=dict)
    keeps_bounds: bool = False

    def __len__(self) -> int:
        return int(self.table.num_rows)

    @cached_property
    def names(self) -> list[str]:
        """The columns' names, with `#1`, `#2`, … after one that stands more than once."""
        typed = [name or f"column {i + 1}" for i, name in enumerate(self.table.column_names)]
        total, seen, names = Counter(typed), Counter[str](), []
        for name in typed:
            seen[name] += 1
            names.append(f"{name}#{seen[name]}" if total[name] > 1 else name)
        return names

    @cached_property
    def data_names(self) -> list[str]:
        """The names, less those under which pandas and Dask store an unnamed index."""
        return [name for name in self.names if not _UNNAMED_INDEX.fullmatch(name)]

    def find(self, name: str) -> str:
        """Return the table's spelling of a name. A+B+C stands for a date split over columns."""
        if name in self._places:
            return name
        if "+" in name and cells.fold(name) not in map(cells.fold, self.names):
            with suppress(ValueError):
                return "+".join(find_name(self.names, part) for part in name.split("+"))
        return find_name(self.names, name)

    def like(self, schema: Schema) -> Sheet:
        """Return the sheet, to be read as an earlier table was."""
        found = {}
        for name, spelling in schema.items():
            with suppress(ValueError):
                found[self.find(name)] = spelling
        return dataclasses.replace(self, schema=found)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.names)}

    def find_all(self, listed: str) -> list[str]:
        """Find the columns of a list such as A,B, unless that is itself one name."""
        whole = cells.fold(listed) in map(cells.fold, self.names)
        return list(dict.fromkeys(map(self.find, [listed] if whole else listed.split(","))))

    def raw(self, name: str) -> pa.ChunkedArray:
        """Return a column as it was read. Text among a workbook's numbers makes it all text."""
        if (name := self.find(name)) not in self._places:
            return dates.joined({part: cells.as_text(self.raw(part)) for part in name.split("+")})
        column = self.table.column(self._places[name])
        return cells.as_text(column) if column.type == cells.MIXED else column

    def _metadata(self, name: str) -> dict[bytes, bytes]:
        return (name in self._places and self.table.field(self._places[name]).metadata) or {}

    def where(self, mask: Array) -> str:
        """Name the first few rows of a mask, as the user would look for them."""
        index = np.flatnonzero(mask)
        file = next((f" of {name}" for name, first in self.files[::-1] if first <= index[0]), "")
        rows = index[:3] + 1 if self.rows is None else self.rows[index[:3]]
        more = f" and {len(index) - 3:,} more" if len(index) > 3 else ""
        return f"{format_plural(self.unit, len(rows))} {', '.join(map(str, rows))}{file}{more}"

    def column(self, name: str) -> Sheet:
        """Return a sheet of one column."""
        name = self.find(name)
        table = (
            self.table.select([self._places[name]])
            if name in self._places
            else pa.table([self.raw(name)], [name])
        )
        reading = dataclasses.replace(self.reading, categories=None)
        return dataclasses.replace(self, table=table.rename_columns([name]), reading=reading)

    def kept(self, mask: Array) -> Sheet:
        if mask.all():
            return self
        rows = np.arange(1, len(self) + 1) if self.rows is None else self.rows
        files = [(name, int(mask[:first].sum())) for name, first in self.files]
        return dataclasses.replace(
            self, table=self.table.filter(mask), rows=rows[mask], files=files
        )

    def _shown(self, spelling: Callable[[Any], str | None], n_rows: int) -> str | None:
        """The one spelling that the first rows show, if they agree."""
        head = [c for c in self.table.slice(0, n_rows).columns if cells.is_text(c)][:100]
        shown = {spelling(cells.tidy(pc.unique(column))) for column in head} - {None}
        return shown.pop() if len(shown) == 1 else None

    @cached_property
    def _decimal(self) -> str | None:
        """The decimal mark for columns that do not show their own."""
        return self._shown(numbers.decimal_mark, 500)

    def settled(self, reading: Reading) -> Reading:
        """Return the options, with a decimal mark or an order of dates that this sheet shows."""
        order = self._shown(dates.order_of, 50_000)
        return dataclasses.replace(
            reading,
            decimal=reading.decimal or self._decimal,
            dates=reading.dates or (order if order in ("day-first", "month-first") else None),
        )

    @cached_property
    def listed_categories(self) -> list[str]:
        return self.find_all(self.reading.categories) if self.reading.categories else []

    def _missing(self, name: str) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys([*self.schema.get(name, _UNSEEN).missing, *self.reading.missing])
        )

    def kind(self, name: str) -> str:
        """Return "number", "time", "duration" or "category"; or "empty"."""
        if (name := self.find(name)) in self.schema:
            return self.schema[name].kind
        if name not in self._kinds:
            self._kinds[name] = self._own_kind(name)
        return self._kinds[name]

    @cached_property
    def _kinds(self) -> dict[str, str]:
        return {}

    def _own_kind(self, name: str) -> str:
        if name in self.listed_categories:
            return "category"
        if name not in self._places:
            return "time"
        column = self.raw(name)
        if column.null_count == len(column):
            return "empty"
        if kind := cells.native_kind(column.type):
            return kind
        if not cells.is_text(column):
            raise ValueError(f"column {name!r} holds {column.type} values, which cannot be inputs")
        if len(column) <= 20_000 and not self.reading.missing and _plain_numbers(column):
            return "number"
        sample = cells.filled_sample(column, self.reading.missing)
        if not len(sample):
            return "empty"
        return dates.kind_of(sample) or ("number" if numbers.are_numbers(sample) else "category")

    def typed(self, name: str, kind: str | None = None) -> pa.ChunkedArray:
        """Return a column as floats, timestamps, durations or categories, with nulls for blanks."""
        name = self.find(name)
        column, kind = self.raw(name), kind or self.kind(name)
        if kind == "empty" or column.null_count == len(column):
            return pa.chunked_array([pa.nulls(len(column), cells.TYPES.get(kind, pa.null()))])
        try:
            typed = self._parsed(name, column, kind)
        except CellError as error:
            cell = str(column[int(error.mask.argmax())])[:60]
            raise ValueError(
                f"column {name!r} has {cell!r} ({self.where(error.mask)}), {error}"
            ) from None
        if (like := self.schema.get(name)) is None or typed.null_count == len(typed):
            return typed
        if kind == "number" and (like.unit or cells.is_text(column) or self._metadata(name)):
            own = self._own_spelling(name, typed)
            return numbers.in_unit(typed, name, own, like, in_file=bool(self.files))
        return dates.in_zone(typed, name, like.zone) if kind == "time" else typed

    def _parsed(self, name: str, column: pa.ChunkedArray, kind: str) -> pa.ChunkedArray:
        missing, like = self._missing(name), self.schema.get(name, _UNSEEN)
        if (
            cells.UNCALCULATED in self._metadata(name)
            and (unknown := cells.matches(column, "(?s)=.*")).any()
        ):
            raise CellError(
                "a formula with no stored value; open the workbook in a spreadsheet, and save it",
                unknown,
            )
        if kind == "category":
            return cells.categories(column, missing)
        stored = cells.native_kind(column.type)
        if stored in ("time", "duration") and stored != kind:
            filled = np.asarray(column.is_valid())
            raise CellError(f"which is a {stored}, where a {kind} is needed; convert it", filled)
        if kind == "number":
            return self._numbers(name, column, missing, like)
        if stored == kind:
            return cells.native(column, kind, missing)
        return dates.parse(cells.as_text(column), kind, self.reading.dates, missing, like)

    def _numbers(
        self, name: str, column: pa.ChunkedArray, missing: Sequence[str], like: Spelling
    ) -> pa.ChunkedArray:
        def written(text: pa.ChunkedArray) -> pa.ChunkedArray:
            usual = numbers.usual_mark(self._decimal, self.reading.separator, like)
            return numbers.parse(
                text,
                self.reading.decimal,
                usual,
                missing,
                like.unit,
                keeps_bounds=self.keeps_bounds,
            )

        if cells.is_native(column.type, "number"):
            typed = cells.native(column, "number", missing)
        elif name in self._places and (whole := self.table[self._places[name]]).type == cells.MIXED:
            stored = pc.struct_field(whole, "number")
            text = pc.if_else(stored.is_null(), column, None)
            percent = cells.PERCENT in self._metadata(name)
            stored = cells.checked_numbers(stored, missing)
            typed = numbers.beside_stored(stored, text, written(text), percent=percent)
        else:
            typed = written(cells.as_text(column))
        if self.unit != "data row" and not missing:
            numbers.refuse_codes(typed)
        return typed

    def spelling(self, name: str, typed: pa.ChunkedArray | None = None) -> Spelling:
        """Return how a column is read, for later tables to be read like it."""
        if (name := self.find(name)) in self.schema:
            return self.schema[name]
        return self._own_spelling(name, typed)

    def spellings(self, names: Sequence[str]) -> dict[str, Spelling]:
        """Return the schema of those of some columns that are not empty."""
        return {name: own for name in names if (own := self.spelling(name)).kind != "empty"}

    def _own_spelling(self, name: str, typed: pa.ChunkedArray | None) -> Spelling:
        if carried := self._metadata(name).get(_SPELLING):
            fields = json.loads(carried)
            return Spelling(
                **fields | {key: tuple(fields.get(key, ())) for key in ("missing", "order")}
            )
        typed = self.typed(name) if typed is None else typed
        column, reading, missing = self.raw(name), self.reading, self._missing(name)
        kind, is_text = cells.native_kind(typed.type) or "empty", cells.is_text(column)
        found: dict[str, Any] = {}
        if kind == "category":
            typed_so = pa.types.is_dictionary(column.type)
            found["declared"] = typed_so or name in self.listed_categories
            if typed_so and column.type.ordered:
                found["order"] = tuple(map(str, column.chunk(0).dictionary.to_pylist()))
            words = pc.unique(typed.combine_chunks().dictionary)
            found["mixed_case"] = len(pc.unique(pc.utf8_lower(words))) < len(words)
        elif kind == "number":
            found["fractions"] = not (np.abs(np.asarray(cells.spread_sample(typed))) > 1).any()
            found |= {"decimal": reading.decimal or self._decimal, "separator": reading.separator}
            if is_text and not _plain_numbers(cells.spread_sample(column)):
                sample = cells.filled_sample(column, missing)
                found["decimal"] = reading.decimal or numbers.decimal_mark(sample) or self._decimal
                found["unit"] = numbers.unit_of(sample)
                found["open_ends"] = numbers.has_open_ends(sample)
            if cells.PERCENT in self._metadata(name):
                found["unit"] = SHOWN_AS_PERCENT
        elif kind == "time":
            found = {"dates": reading.dates, "zone": typed.type.tz or ""}
            if is_text:
                found["dates"] = reading.dates or dates.order_of(
                    cells.tidy(pc.unique(column), missing)
                )
                found["zone"] = (
                    typed.type.tz and dates.zone_of(cells.filled_sample(column, missing))
                ) or ""
        return Spelling(kind, missing, **found)

    def typed_table(self, names: Sequence[str]) -> pa.Table:
        """Return some columns, typed, under the names that they were asked for by."""

        def described(name: str) -> tuple[pa.Field, pa.ChunkedArray]:
            column = self.typed(name)
            spelling = self.spelling(name, column)
            carried = {} if spelling.kind == "empty" else {_SPELLING: json.dumps(vars(spelling))}
            return pa.field(name, column.type, metadata=carried), column

        with use_threads(None if len(self) > 10_000 else 1):
            fields, columns = zip(*map_parallel(described, list(names)), strict=True)
        return pa.table(list(columns), schema=pa.schema(fields))

    def floats(self, name: str) -> Array:
        """Return a column of numbers, or of durations in seconds, with NaN for blanks."""
        is_number = cells.native_kind(self.raw(name).type) == "number"
        kind = "duration" if not is_number and self.kind(name) == "duration" else "number"
        return cells.as_floats(self.typed(name, kind))

    def read_targets(self, names: Sequence[str]) -> tuple[Array, Array | None]:
        """Return (rows, targets) numbers, and their censoring if any cell is such as <1 or >1."""
        sheet = dataclasses.replace(self, keeps_bounds=True)
        values = np.column_stack([sheet.floats(name) for name in names])
        censoring = np.zeros(values.shape)
        for i, column in enumerate(map(self.raw, names)):
            column = cells.as_text(column) if pa.types.is_dictionary(column.type) else column
            if cells.is_text(column) and not _plain_numbers(column):
                censoring[:, i] = numbers.find_open_ends(column)
        return values, censoring if censoring.any() else None


def _plain_numbers(text: pa.ChunkedArray) -> bool:
    """A quick test, where the patterns for other numbers take a millisecond a column."""
    with suppress(pa.ArrowInvalid):
        if np.isfinite(text[:1].cast(pa.float64())).all():
            text.cast(pa.float64())
            return True
    return False
