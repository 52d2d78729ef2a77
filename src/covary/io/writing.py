"""Writing tables."""

import io
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
lazy from pyarrow.parquet import ParquetWriter

from covary.core.archive import open_atomically
from covary.core.formatting import escape_control_characters
from covary.io import cells, xlsx
from covary.io.reading import PARQUET, STANDARD_INPUT, files_in
from covary.io.sheets import Sheet

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuse, before any work, an output that cannot be written or would replace an input."""
    named = [output for output in outputs if output]
    if len({output.resolve() for output in named}) < len(named):
        raise ValueError(f"{named[0]} is named for two outputs; give each its own name")
    sources = [Path("/dev/stdin") if path == STANDARD_INPUT else path for path in inputs if path]
    for output in named:
        if not output.resolve().parent.is_dir():
            raise ValueError(f"cannot write {output}: there is no folder {output.parent}")
        files = (file for source in sources for file in files_in(source) if file.exists())
        if (target := output.resolve()).exists() and any(map(target.samefile, files)):
            raise ValueError(f"{output} is an input, and would be lost; give it another name")


def carried(sheet: Sheet, path: Path | None) -> pa.Table:
    """Return a sheet's cells as they came, in the types that suit an output."""
    table, to_workbook = sheet.table, path is not None and path.suffix.lower() == ".xlsx"
    for i, column in enumerate(table.columns):
        if column.type == cells.MIXED and not to_workbook:
            table = table.set_column(i, table.column_names[i], cells.as_text(column))
        elif to_workbook and sheet.unit == "line" and cells.is_text(column):
            table = table.set_column(i, table.column_names[i], xlsx.as_numbers(column))
    return table


def with_columns(
    table: pa.Table, added: dict[str, Any], tell: Callable[[str], None] | None
) -> pa.Table:
    """Append columns, under a prefix if any of their names is taken."""
    taken, prefix = {name.casefold() for name in table.column_names}, ""
    while any((prefix + name).casefold() in taken for name in added):
        prefix += "predicted_"
    if prefix and tell:
        tell(f"To keep the input's columns, the new ones start with {prefix!r}.")
    for name, values in added.items():
        table = table.append_column(prefix + name, pa.array(values, from_pandas=True))
    return table


def check_writable(path: Path) -> None:
    if path.suffix.lower() not in (*PARQUET, *_DELIMITERS, ".xlsx"):
        raise ValueError(f"cannot write {path}: its name must end in .csv, .tsv, .xlsx or .parquet")


def write_blocks(blocks: Iterable[pa.Table], path: Path | None) -> None:
    """Write in the format that the name's ending gives; with no path, CSV to standard output."""
    if path is None:
        if not sys.stdout.isatty():
            return _write_text(blocks, sys.stdout.buffer, ",")
        _write_text(blocks, text := io.BytesIO(), ",")
        sys.stdout.write(escape_control_characters(text.getvalue().decode()))
        return None
    check_writable(path)
    with open_atomically(path) as file:
        if (suffix := path.suffix.lower()) in PARQUET:
            _write_parquet(blocks, file)
        elif suffix in _DELIMITERS:
            _write_text(blocks, file, _DELIMITERS[suffix])
        else:
            xlsx.write(blocks, file)


def records(table: pa.Table) -> list[dict[str, Any]]:
    """Return the rows as JSON values, with dates as text and null for NaN."""
    sheet = Sheet(table)
    rows = carried(sheet, None).rename_columns(sheet.names).to_pylist()
    return list(json.loads(json.dumps(rows, default=cells.spelled), parse_constant=lambda _: None))


def _write_parquet(blocks: Iterable[pa.Table], file: BinaryIO) -> None:
    named = (block.rename_columns(Sheet(block).names) for block in blocks)
    first = next(named)
    with ParquetWriter(file, first.schema) as writer:
        for block in chain([first], named):
            writer.write_table(block.cast(first.schema))


def _write_text(blocks: Iterable[pa.Table], file: BinaryIO, delimiter: str) -> None:
    for i, block in enumerate(blocks):
        names = _as_text(pa.array(block.column_names)).to_pylist()
        options = pyarrow.csv.WriteOptions(include_header=i == 0, delimiter=delimiter)
        pyarrow.csv.write_csv(pa.table(list(map(_as_text, block.columns)), names), file, options)


def _as_text(column: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if str(column.type) not in ("null", "bool") and not (
        cells.is_text(column) or cells.native_kind(column.type) in ("number", "time")
    ):
        values = column.to_pylist()
        column = pa.array([None if v is None else cells.spelled(v) for v in values], "str")
    if not cells.is_text(column):
        return column
    column = column.cast(pa.string())
    number = cells.matches(column, r"\s*[-+]?\p{Sc}?[\d.,\p{Zs}]*([eE][-+]?\d+)?[%\p{Sc}]?\s*")
    number |= cells.matches(column, r"-\d+ days?,? \+?[\d:.]+")
    return pc.if_else(number, column, pc.replace_substring_regex(column, r"^(\s*[-=+@])", r"'\1"))
