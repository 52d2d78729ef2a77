"""What all kinds of cell share: blanks, tidying, and the types that they are read into."""

import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covary.compute import Array
from covary.io.schema import numbers_among

TYPES = {
    "number": pa.float64(),
    "time": pa.timestamp("us"),
    "duration": pa.duration("us"),
    "category": pa.dictionary(pa.int32(), pa.string()),
}
# A workbook's column that has text among other cells: each cell as text, and as it was stored.
MIXED = pa.struct({"as text": pa.string(), "number": pa.float64(), "time": TYPES["time"]})
# A field's metadata has this key if a workbook shows its numbers as percentages.
PERCENT = b"covary percent"
# And this, if some cells are formulas with no stored value, which are kept as their text.
UNCALCULATED = b"covary uncalculated"
MICROSECONDS_A_DAY = 86_400_000_000
# "NA" or "-" can be a category's name, so only the first of these is blank in a column of words.
_NO_WORD = r"|n/a|nan|null|<na>|#(n/a|div/0!|value!|ref!|name\?|num!|null!)"
_NO_VALUE = rf"{_NO_WORD}|n\.?a\.?|nat|none|missing|[-–—?*.]+"


class CellError(Exception):
    """Some cells cannot be read. The message continues a sentence that names the first of them."""

    def __init__(self, message: str, mask: Array) -> None:
        super().__init__(message)
        self.mask = mask


def fold(text: str) -> str:
    """Return text without the differences that readers do not see or mean: case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def matches(text: Any, pattern: str) -> Array:
    found = pc.match_substring_regex(text, f"^(?:{pattern})$").fill_null(False)
    return np.asarray(found)


def is_text(column: Any) -> bool:
    return column.type in (pa.string(), pa.large_string())


def without_views(table: pa.Table) -> pa.Table:
    """Cast string and binary views, which few of Arrow's functions take."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    for i, field in enumerate(table.schema):
        column = table.column(i)
        if field.type in plain:
            table = table.set_column(i, field.name, column.cast(plain[field.type]))
        elif pa.types.is_dictionary(field.type) and field.type.value_type in plain:
            kind = pa.dictionary(field.type.index_type, plain[field.type.value_type])
            table = table.set_column(i, field.name, column.cast(kind))
    return table


def as_text(column: Any) -> Any:
    """Return cells as text. Whole numbers keep all their digits, as they may be codes."""
    if column.type == MIXED:
        return pc.struct_field(column, "as text")
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if not pa.types.is_floating(column.type):
        return column.cast(pa.string())
    values = np.asarray(column)
    whole = (values == np.round(values)) & (np.abs(values) < 2.0**63)
    digits = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
    return pc.if_else(whole, digits, column.cast(pa.string()))


def spelled(value: Any) -> str:
    """Return one cell as text. Bytes that are not text become hexadecimal."""
    if not isinstance(value, bytes):
        return str(value)
    text = value.decode(errors="surrogateescape")
    return text if text.isprintable() else value.hex()


def as_mixed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if column.type == MIXED:
        return column
    kind = native_kind(column.type)
    stored = [
        column.cast(TYPES[own], safe=False)
        if kind == own and not getattr(column.type, "tz", None)
        else pa.nulls(len(column), TYPES[own])
        for own in ("number", "time")
    ]
    return pc.make_struct(as_text(column), *stored, field_names=[field.name for field in MIXED])


def tidy(text: Any, missing: Sequence[str] = ()) -> Any:
    """Return values' text in lower case and plain characters, with nulls for blanks."""
    text = text.cast(pa.string())
    if not pc.all(pc.string_is_ascii(text)).as_py():
        text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "−", "-")
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    listed = pc.is_in(text, pa.array(list(map(fold, missing)), pa.string()))
    return pc.if_else(matches(text, _NO_VALUE) | np.asarray(listed), None, text)


def spread_sample(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return up to 2,000 cells, from all along the column."""
    if len(column) <= 2000:
        return column
    starts = np.linspace(0, len(column), 20, endpoint=False).astype(int)
    return pa.chunked_array([c for start in starts for c in column.slice(start, 100).chunks])


def filled_sample(text: pa.ChunkedArray, missing: Sequence[str]) -> Any:
    """Return tidied cells that are not blank, from all along the column."""
    sample = tidy(spread_sample(text), missing).drop_null()
    return sample if len(sample) else tidy(pc.unique(text), missing).drop_null()[:2000]


def by_distinct(text: pa.ChunkedArray, read: Callable[[pa.Array], Any]) -> pa.ChunkedArray:
    """Read each distinct cell once."""
    coded = pc.dictionary_encode(text.combine_chunks(), null_encoding="encode")
    try:
        return pa.chunked_array([read(coded.dictionary).take(coded.indices)])
    except CellError as error:
        error.mask = error.mask[coded.indices.to_numpy()]
        raise


def native_kind(kind: pa.DataType) -> str | None:
    """The kind of a column that is not text."""
    if pa.types.is_dictionary(kind) or pa.types.is_boolean(kind):
        return "category"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return "time"
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        return "duration"
    numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    return "number" if numeric else None


def is_native(kind: pa.DataType, wanted: str) -> bool:
    return native_kind(kind) == wanted or (pa.types.is_boolean(kind) and wanted == "number")


def native(column: pa.ChunkedArray, kind: str, missing: Sequence[str]) -> pa.ChunkedArray:
    """Bring a column that is not text to its kind's one type. Times with a zone keep it."""
    if pa.types.is_time(column.type):
        column = column.cast(pa.time64("us"), safe=False).cast(pa.int64())
    zone = getattr(column.type, "tz", None)
    column = column.cast(pa.timestamp("us", zone) if zone else TYPES[kind], safe=False)
    return checked_numbers(column, missing) if kind == "number" else column


def extreme(which: np.ufunc, column: pa.ChunkedArray) -> float:
    """Return `np.fmin` or `np.fmax` of some floats; several times quicker than Arrow's own."""
    ends = [which.reduce(np.asarray(chunk), initial=np.nan) for chunk in column.chunks]
    return float(which.reduce(ends, initial=np.nan))


def checked_numbers(column: pa.ChunkedArray, missing: Sequence[str]) -> pa.ChunkedArray:
    """Blank the numbers that stand for no value, and refuse infinities."""
    for code in numbers_among(missing):  # Single precision stores −99.9 only roughly.
        found = pc.is_in(column, pa.array([code, pa.scalar(code, pa.float32()).as_py()]))
        column = pc.if_else(found, None, column)
    if np.isinf([extreme(np.fmin, column), extreme(np.fmax, column)]).any():
        raise CellError("which is infinite; empty such cells", np.isinf(np.asarray(column)))
    return column


def categories(column: pa.ChunkedArray, missing: Sequence[str]) -> pa.ChunkedArray:
    """Return trimmed text, dictionary-encoded, with nulls for blanks."""
    coded = pc.dictionary_encode(as_text(column)).combine_chunks()
    words = pc.utf8_trim_whitespace(coded.dictionary)
    lower = pc.utf8_lower(words)
    blank = matches(lower, _NO_WORD) | np.isin(np.asarray(lower), list(map(fold, missing)))
    index = pa.array(np.arange(len(words), dtype=np.int32), mask=blank)
    index = index.take(coded.indices) if blank.any() else coded.indices
    return pa.chunked_array([pa.DictionaryArray.from_arrays(index, words)])


def levels(column: pa.ChunkedArray) -> tuple[list[str], Array]:
    """Return a column of categories' spellings, the last being "" for blanks, and each row's."""
    coded = column.combine_chunks()
    words = [*coded.dictionary.to_pylist(), ""]
    return words, coded.indices.fill_null(len(words) - 1).to_numpy()


def as_floats(column: pa.ChunkedArray) -> Array:
    """Return numbers as they are, times as days since 1970, and durations as seconds."""
    unit = {"time": MICROSECONDS_A_DAY, "duration": 1e6}.get(native_kind(column.type) or "")
    if unit is None:
        return np.asarray(column)
    values: Array = np.asarray(column.cast(pa.int64())) / unit
    return values


def blank(column: pa.ChunkedArray) -> Array:
    """Return which cells are null, or hold only spaces."""
    column = as_text(column) if column.type == MIXED else column
    return np.asarray(
        pc.utf8_is_space(column).fill_null(True) if is_text(column) else column.is_null()
    )
