"""Reading a file, a folder of files, or standard input."""

import csv
import dataclasses
import lzma
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
lazy from pyarrow.parquet import ParquetFile

from covary.io import cells, layout, workbooks
from covary.io.schema import Reading
from covary.io.sheets import Sheet
lazy from covary.io.delimited import Delimited

STANDARD_INPUT = Path("-")
PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
# In these, a log says which files count. The others hold deleted rows and earlier versions.
_LAKE_TABLES = {
    "Delta Lake": "_delta_log",
    "Iceberg": "metadata/*.metadata.json",
    "Hudi": ".hoodie",
}
_FAULTS = (ValueError, OSError, EOFError, LookupError, pa.ArrowException, csv.Error)


def files_in(path: Path) -> list[Path]:
    """Return the file itself, or a folder's files, less empty ones, and those like _SUCCESS."""
    if not path.is_dir():
        return [path]
    if not (files := list(_walk(path))):
        raise ValueError(f"the folder {path} has no files")
    return files


def _walk(folder: Path) -> Iterator[Path]:
    for kind, log in _LAKE_TABLES.items():
        if any(folder.glob(log)):
            raise ValueError(
                f"{folder} is a table of {kind}, whose files also hold deleted rows; read it with "
                "a library for that format, and give covary the data frame or a Parquet copy"
            )
    for entry in sorted(p for p in folder.iterdir() if not p.name.startswith((".", "_", "~$"))):
        if entry.is_dir():
            yield from _walk(entry)
        elif not _is_empty(entry):
            yield entry


def _is_empty(file: Path) -> bool:
    if not file.is_file() or file.stat().st_size > 200:  # Compressing nothing gives a few bytes.
        return False
    with naming(file), _opened(file) as stream:
        return not stream.read(1000).strip()


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's name on whatever goes wrong in reading it."""
    try:
        yield
    except (*_FAULTS, lzma.LZMAError, zipfile.BadZipFile) as error:
        name = "standard input" if path == STANDARD_INPUT else path
        raise ValueError(f"cannot read {name}: {error}") from error


def _opened(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = [n for n in archive.namelist() if not n.startswith("__") and n[-1] != "/"]
            if len(names) != 1:
                raise ValueError(f"it holds {len(names)} files; unpack it, and name one")
            return archive.open(names[0])
    return lzma.open(path) if suffix == ".xz" else pa.input_stream(path, _CODECS.get(suffix))


def delimited(path: Path, reading: Reading) -> Any:
    if path.is_file() and path != STANDARD_INPUT:
        return Delimited(partial(_opened, path), path.name, reading)
    content = sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
    return Delimited(partial(pa.BufferReader, content), "standard input", reading)


def parquet_file(path: Path, **options: Any) -> Any:
    """Open with checksums. Old INT96 times would overflow as nanoseconds, as 9999-12-31 does."""
    return ParquetFile(
        path, page_checksum_verification=True, coerce_int96_timestamp_unit="us", **options
    )


def read_file(path: Path, reading: Reading, keep_text: bool) -> Sheet:
    with naming(path):
        if path.suffix.lower() in PARQUET:
            table = cells.without_views(parquet_file(path).read())
            return Sheet(table, files=[(path.name, 0)], reading=reading)
        if path.suffix.lower() in WORKBOOKS:
            parts = [workbooks.read(path, reading)]
        else:
            parts = delimited(path, reading).whole(keep_text)
        return layout.named_columns(layout.data_rows(joined(parts)))


def read_sheet(
    path: Path,
    reading: Reading | None = None,
    *,
    keep_text: bool = True,
    may_be_empty: bool = False,
) -> Sheet:
    """Read a file, or a folder of like files.

    A text file's cells stay text, as typed. Without `keep_text`, plain numbers and dates may not.
    """
    files = files_in(path)
    keep_text = keep_text or len(files) > 1  # Files must agree on each column's type.
    sheets = [
        with_keys(read_file(file, reading or Reading(), keep_text), file.relative_to(path))
        for file in files
    ]
    sheet = joined(list(filter(len, sheets)) or sheets[:1])
    if not (len(sheet) or may_be_empty):
        raise ValueError(f"{path} has no rows of data")
    return sheet


def with_keys(sheet: Sheet, inside: Path) -> Sheet:
    """Add the columns that folders named `key=value` stand for, as Spark and pandas write them."""
    table = sheet.table
    for key, equals, value in (folder.partition("=") for folder in inside.parent.parts):
        if equals and unquote(key) not in table.column_names:
            cell = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            table = table.append_column(unquote(key), pa.repeat(pa.scalar(cell, "str"), len(table)))
    return dataclasses.replace(sheet, table=table)


def aligned(sheet: Sheet, like: Sheet) -> pa.Table:
    """Return a file's columns in the order of the first file's."""
    if sorted(map(cells.fold, sheet.names)) != sorted(map(cells.fold, like.names)):
        odd = sorted(set(sheet.names) ^ set(like.names))
        raise ValueError(
            f"{sheet.files[0][0]} does not have the columns of {like.files[0][0]}: "
            f"only one of them has {', '.join(map(repr, odd[:5]))}"
        )
    places = [sheet.names.index(sheet.find(name)) for name in like.names]
    return sheet.table.select(places).rename_columns(like.names)


def _typed_if_empty(column: pa.ChunkedArray, kind: pa.DataType) -> Any:
    return pa.nulls(len(column), kind) if column.null_count == len(column) else column


def joined(sheets: list[Sheet]) -> Sheet:
    first = sheets[0]
    if len(sheets) == 1:
        return first
    tables = [aligned(sheet, first) for sheet in sheets]
    for i in range(len(first.names)):
        fields = [table.field(i) for table in tables if table[i].null_count < len(table)]
        types = {field.type for field in fields}
        if len(types) > 1 and types & {pa.string(), pa.large_string(), cells.MIXED}:
            common = cells.as_mixed
        elif fields:  # An empty column takes the others' type.
            common = partial(_typed_if_empty, kind=fields[0].type)
        else:
            continue
        changed = [common(table[i]) for table in tables]
        tables = [
            table.set_column(i, fields[0].with_type(column.type), column)
            for table, column in zip(tables, changed, strict=True)
        ]
    schema = tables[0].schema
    for sheet, table in zip(sheets, tables, strict=True):
        with naming(Path(sheet.files[0][0])):
            schema = pa.unify_schemas([schema, table.schema], promote_options="permissive")
    table = pa.concat_tables(tables, promote_options="permissive")
    starts = np.cumsum([0, *map(len, sheets)])
    return dataclasses.replace(
        first,
        table=table.rename_columns(first.table.column_names),
        rows=np.concatenate(
            [np.arange(1, len(s) + 1) if s.rows is None else s.rows for s in sheets]
        ),
        files=[
            (sheet.files[0][0], int(start)) for sheet, start in zip(sheets, starts, strict=False)
        ],
        notes=[note for sheet in sheets for note in sheet.notes],
    )
