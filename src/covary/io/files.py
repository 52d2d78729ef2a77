"""A file or a folder, read a block at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
lazy from pyarrow.parquet import read_metadata

from covary.io import cells, layout
from covary.io.reading import (
    PARQUET,
    WORKBOOKS,
    aligned,
    delimited,
    files_in,
    naming,
    parquet_file,
    read_file,
    with_keys,
)
from covary.io.schema import Reading
from covary.io.sheets import Sheet

BLOCK_VALUES, _BLOCKS_A_PART = 1 << 20, 4
_BYTES_A_CELL = {".csv": 6, ".tsv": 6, ".txt": 6}  # Any other is taken to be compressed, at 2.


@dataclass(frozen=True)
class Files:
    path: Path
    reading: Reading

    @cached_property
    def _row_groups(self) -> dict[Path, list[int]]:
        """The sizes of each Parquet file's row groups. A damaged footer shows here, early."""
        groups = {}
        for file in files_in(self.path):
            if file.suffix.lower() in PARQUET:
                with naming(file):
                    metadata = read_metadata(file)
                groups[file] = [
                    metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)
                ]
        return groups

    @cached_property
    def head(self) -> Sheet:
        """The first rows."""
        parts = self._parts(self.reading, None)
        first = next((sheet for part in parts for sheet in part() if len(sheet)), None)
        if first is None:
            raise ValueError(f"{self.path} has no rows of data")
        return first

    @property
    def n_cells(self) -> float:
        """An estimate; 0 for a pipe, which can be read only once."""
        texts = [f for f in files_in(self.path) if f not in self._row_groups and f.is_file()]
        in_text = sum(f.stat().st_size / _BYTES_A_CELL.get(f.suffix.lower(), 2) for f in texts)
        rows = self.parquet_row_count
        return in_text + (rows and rows * len(self.head.names))

    @property
    def parquet_row_count(self) -> int:
        return sum(map(sum, self._row_groups.values()))

    @property
    def has_only_numbers(self) -> bool:
        """Whether every file is Parquet, and its columns are numbers, times or booleans."""
        return len(self._row_groups) == len(files_in(self.path)) and all(
            pa.types.is_primitive(kind) and not pa.types.is_null(kind)
            for kind in self.head.table.schema.types
        )

    @property
    def parts(self) -> list[Callable[[], Iterator[Sheet]]]:
        """Pieces that can be read apart, on any machine that sees the files under the same path."""
        head = self.head
        like = replace(head, table=head.table.schema.empty_table(), rows=None)
        return self._parts(head.settled(self.reading), like)

    def _parts(self, reading: Reading, like: Sheet | None) -> list[Callable[[], Iterator[Sheet]]]:
        parts: list[Callable[[], Iterator[Sheet]]] = []
        for file in files_in(self.path):
            pieces: list[tuple[range, int] | None] = [None]
            if file in self._row_groups:
                starts = np.cumsum([0, *self._row_groups[file]])
                size = _BLOCKS_A_PART * BLOCK_VALUES // (len(like.names) if like is not None else 1)
                cuts = [
                    *np.unique(starts[:-1] // size, return_index=True)[1].tolist(),
                    len(starts) - 1,
                ]
                pieces = [(range(a, b), int(starts[a])) for a, b in pairwise(cuts)]
            places = file.absolute(), file.relative_to(self.path)
            parts += [partial(_sheets, *places, reading, piece, like) for piece in pieces]
        return parts

    def __iter__(self) -> Iterator[Sheet]:
        return chain.from_iterable(part() for part in self.parts)


def _sheets(
    file: Path, inside: Path, reading: Reading, piece: tuple[range, int] | None, like: Sheet | None
) -> Iterator[Sheet]:
    if file.suffix.lower() in WORKBOOKS:
        sheets = iter([read_file(file, reading, keep_text=True)])
    else:
        sheets = _parquet_sheets(file, reading, *piece) if piece else _text_sheets(file, reading)
    for sheet in (with_keys(own, inside) for own in sheets if len(own)):
        if like is not None and sheet.names != like.names:
            sheet = replace(
                sheet, table=aligned(sheet, like).rename_columns(like.table.column_names)
            )
        yield sheet


def _parquet_sheets(file: Path, reading: Reading, groups: range, first: int) -> Iterator[Sheet]:
    with naming(file), parquet_file(file, buffer_size=1 << 20, pre_buffer=False) as opened:
        size = max(1000, BLOCK_VALUES // max(1, len(opened.schema_arrow)))
        expected = first + sum(opened.metadata.row_group(i).num_rows for i in groups)
        for batch in opened.iter_batches(size, groups, use_threads=False):
            rows = np.arange(first + 1, (first := first + len(batch)) + 1)
            yield Sheet(
                cells.without_views(pa.table(batch)), rows, files=[(file.name, 0)], reading=reading
            )
        if first != expected:
            raise ValueError(f"it lists {expected:,} rows up to here, but holds {first:,}")


def _text_sheets(file: Path, reading: Reading) -> Iterator[Sheet]:
    with naming(file):
        for sheet, following in pairwise(chain(delimited(file, reading).blocks(), [None])):
            assert sheet is not None
            yield layout.data_rows(sheet, at_foot=following is None)
