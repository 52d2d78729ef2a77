"""Numbers as people type them: 1,269.49 and 1.269,49; $5, 5 %, (5) 5 kg and <5."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covary.compute import Array
from covary.io.cells import CellError, by_distinct, checked_numbers, extreme, matches, tidy
from covary.io.schema import SHOWN_AS_PERCENT, Spelling

_LETTER = r"a-z\x{a1}-\x{10ffff}"  # Or a sign. RE2 takes ten milliseconds to compile \pL instead.
_CURRENCY = r"[a-z]{0,3}\p{Sc}|eur |usd |gbp |chf "
_MULTIPLIER = r"\W?(%|k|m|mn|b|bn)"
_PARTS = (
    r"^(?P<bound>(?:[<>]=?|[≤≥])?) ?"
    rf"(?P<open>[-+(]?) ?(?P<before>(?:{_CURRENCY})?) ?(?P<sign>[-+]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,'’ ]*[\d.,])?(?:e[-+]?\d+)?) ?"
    rf"(?P<after>(?:[{_LETTER}%$][{_LETTER}\d/%]{{0,7}})?)(?P<close>\)?)\+?$"
)
_BARE = r"[-+(<>=≤≥~≈\p{Sc} ]*[.,]?\d[\d.,'’ ]*(e[-+]?\d+)?[%)+\p{Sc} ]*"
_OPEN_END = r"[<>≤≥].*|.*\+"
_RANGE = r"\p{Sc}?\d[\d.,]*[k%]? ?(-|–|to) ?<?\p{Sc}?\d.*"
_WITH_UNIT = (
    rf"[-+]?[.,]?\d[\d.,'’ ]*[{_LETTER}][{_LETTER}\d/%]{{0,7}}"
    r"|(eur|usd|gbp|chf|[a-z]{1,3}\p{Sc}) ?\d.*"
)
_MOST_STEPS, _ROWS_A_STEP = 12, 5
_EITHER_WAY = r"[1-9]\d{0,2}[.,]\d{3}"
_MARKS = {"point": (".", ","), "comma": (",", ".")}
_REMEDY = (
    "correct it, or use --missing TEXT if it means an empty cell, --skip-rows N if its row is not "
    "data, or --categories COL (in a data frame, a categorical type) if the column holds labels"
)
_OTHER_UNIT = f"which is not in the unit of the others; {_REMEDY}"


def are_numbers(sample: Any) -> bool:
    """Whether most of some tidied cells are numbers, well spelled or not."""
    distinct = pc.unique(sample)
    if len(distinct) > 1 and matches(distinct, _OPEN_END).all():
        return False
    if (ranges := matches(distinct, _RANGE)).any():
        bands = np.sum(ranges | matches(distinct, _OPEN_END))
        if bands >= max(2, len(distinct) / 3):
            return False
    if (bare := matches(sample, _BARE)).mean() >= 0.5:
        # A short scale with a word for one of its steps, such as 1, 2, 3 and never, is labels.
        words = np.asarray(sample.filter(~bare).value_counts().field("counts"))
        short = len(distinct) <= min(_MOST_STEPS, len(sample) / _ROWS_A_STEP)
        return not (short and len(words) and words.min() >= _ROWS_A_STEP)
    # A few values such as "1st" and "2nd" are labels. Many such as "12 kg" are measurements.
    measured = len(distinct) > min(20, len(sample) / 2)
    return bool(np.mean(bare | (matches(sample, _WITH_UNIT) & measured)) >= 0.5)


def _valid(digits: Any, mark: str) -> Any:
    point, group = _MARKS[mark]
    # Indian grouping has twos before the last three.
    whole = rf"\d*|[1-9]\d{{0,2}}([{group}'’ ]\d{{2,3}})*[{group}'’ ]\d{{3}}"
    return matches(digits, rf"({whole})([{point}]\d*)?(e[-+]?\d+)?")


def _mark_of(digits: Any) -> str | None:
    point, comma = _valid(digits, "point"), _valid(digits, "comma")
    lead = int(point.sum()) - int(comma.sum())
    return None if lead == 0 else "point" if lead > 0 else "comma"


def decimal_mark(text: Any) -> str | None:
    """Return "point" or "comma" if some tidied cells are numbers that show which they use."""
    text = text.drop_null()
    if not matches(text, ".*[.,].*").any() or not are_numbers(text):
        return None
    return _mark_of(pc.replace_substring_regex(text, r"^[^\d.,]+|\D+$", ""))


def parse(
    text: pa.ChunkedArray,
    given: str | None,
    usual: str | None,
    missing: Sequence[str],
    known: str,
    *,
    keeps_bounds: bool = False,
) -> pa.ChunkedArray:
    """Read numbers by the `given` decimal mark, or the one that they show, or the `usual` one.

    A unit that is `known` from an earlier table need not be on every cell. An open end such as <1
    is read as just past its bound, or with `keeps_bounds` as the bound.
    """
    with suppress(pa.ArrowInvalid):
        plain = given == "point" or (not given and usual in ("point", None))
        if plain or (not given and decimal_mark(tidy(text[:500])) == "point"):
            return checked_numbers(text.cast(pa.float64()), missing)
    read = partial(
        _parse_distinct,
        given=given,
        usual=usual,
        missing=missing,
        known=known,
        keeps_bounds=keeps_bounds,
    )
    return checked_numbers(by_distinct(text, read), missing)


def usual_mark(shown: str | None, separator: str | None, like: Spelling) -> str | None:
    """The decimal mark of a column that shows none, given what other columns have `shown`."""
    if shown:
        return shown if like.decimal in (None, shown) else "unsure"
    hint = {",": "point", ";": "comma"}.get(separator or "")
    if not like.decimal:
        return "unsure" if hint == "comma" else hint
    return like.decimal if separator == like.separator or hint in (None, like.decimal) else "unsure"


def unit_of(sample: Any) -> str:
    """Return what stands beside the digits of some tidied cells, such as "kg" or "%"."""
    found = pc.extract_regex(sample, _PARTS).drop_null()
    unit = pc.binary_join_element_wise(
        *(pc.struct_field(found, p) for p in ("before", "after")), ""
    )
    return str(pc.max(unit).as_py() or "").strip()


def has_open_ends(sample: Any) -> bool:
    return bool(matches(sample, _OPEN_END).any())


def find_open_ends(text: pa.ChunkedArray) -> Array:
    """Return 1 for each cell such as >5 or 5+, −1 for one such as <5, and 0 for any other."""
    text = tidy(text)
    return np.subtract(matches(text, r"[>≥].*|.*\+"), matches(text, "[<≤].*"), dtype=float)


def in_unit(
    column: pa.ChunkedArray, name: str, own: Spelling, like: Spelling, *, in_file: bool
) -> pa.ChunkedArray:
    """Return numbers in the unit of an earlier column. Plain numbers are taken to be in it."""
    units = own.unit, like.unit
    too_small = own.fractions and not like.fractions and bool(pc.max(column).as_py())
    if units == (SHOWN_AS_PERCENT, "%"):
        return pc.multiply(column, 100.0)
    if units == ("%", SHOWN_AS_PERCENT) or (
        units == ("%", "") and like.fractions and not own.fractions
    ):
        return pc.divide(column, 100.0)
    if units == ("", "%") and too_small:
        doubt = (
            f"{name!r} was learned in %, and its plain numbers here are all within ±1, so they may "
            "be fractions; write them with a % sign, as 5% for 0.05"
        )
        if in_file:
            raise ValueError(f"column {doubt}")
        warnings.warn(f"Column {doubt}.", stacklevel=2)
    unchanged = not too_small if own.unit == SHOWN_AS_PERCENT else _is_currency(own.unit)
    if in_file and not own.unit and re.fullmatch(r"\W?(k|mn|bn)", like.unit):
        raise ValueError(f"column {name!r} was learned in {like.unit}; write that on its numbers")
    if own.unit in ("", like.unit) or (unchanged and not like.unit):
        return column
    raise ValueError(
        f"column {name!r} is in {own.unit}, but the model learned it in "
        f"{like.unit or 'plain numbers'}; convert it"
    )


def beside_stored(
    stored: pa.ChunkedArray, text: pa.ChunkedArray, written: pa.ChunkedArray, *, percent: bool
) -> pa.ChunkedArray:
    """Join a workbook's stored numbers with those `written` as `text` in the same column."""
    unit = unit_of(tidy(pc.unique(text)).drop_null())
    if unit == "%" and percent:
        written = pc.divide(written, 100.0)
    elif unit and not _is_currency(unit) and written.null_count < len(written):
        raise CellError(_OTHER_UNIT, np.asarray(written.is_valid()))
    return pc.coalesce(stored, written)


def _is_currency(unit: str) -> bool:
    return bool(matches(pa.array([unit, f"{unit} "]), _CURRENCY).any())


def refuse_codes(column: pa.ChunkedArray) -> None:
    """Refuse a value such as −999 that lies far below all the others."""
    if re.fullmatch(r"-99+\.(0|9+)", str(lowest := extreme(np.fmin, column))):
        values = np.asarray(column)
        others = values[values > lowest]
        if len(others) >= 5 and others.min() - lowest > np.ptp(others):
            raise CellError(
                f"which looks like a code for no value; if it is, say --missing {lowest:g}, and "
                "if it is a value, say --missing none",
                values == lowest,
            )


def _parse_distinct(
    text: pa.Array,
    given: str | None,
    usual: str | None,
    missing: Sequence[str],
    known: str,
    keeps_bounds: bool,
) -> pa.Array:
    text = tidy(text, missing)
    found = pc.extract_regex(text, _PARTS)
    part = {field.name: pc.struct_field(found, field.name) for field in found.type}
    digits, filled = part["digits"], np.asarray(text.is_valid())
    mark = given or _mark_of(digits) or usual
    if mark not in _MARKS:
        unsettled = matches(digits, _EITHER_WAY) & (matches(digits, ".*,.*") | (mark == "unsure"))
        if unsettled.any():
            raise CellError(
                "which could have a decimal mark or a thousands separator; say which the decimal "
                "mark is, with --decimal point or --decimal comma",
                unsettled,
            )
        mark = "point"
    bracketed = matches(part["open"], r"\(")
    sound = _valid(digits, mark) & (bracketed == matches(part["close"], r"\)"))
    sound &= ~(matches(part["open"], ".") & matches(part["sign"], "."))
    if (wrong := filled & ~sound).any():
        other = "comma" if mark == "point" else "point"
        if (_valid(digits, other) & ~_valid(digits, mark))[wrong].all():
            raise CellError(f"which has a decimal {other}, where the rest have a {mark}", wrong)
        others = " like the others" if sound.any() else ""
        raise CellError(f"which is not a number{others}; {_REMEDY}", wrong)
    point, group = _MARKS[mark]
    plain = pc.replace_substring(
        pc.replace_substring_regex(digits, f"[{group}'’ ]", ""), point, "."
    )
    negative = matches(part["open"], r"[-(]") | matches(part["sign"], "-")
    values = np.asarray(plain.cast(pa.float64())) * np.where(negative, -1.0, 1.0)
    _check_unit(pc.binary_join_element_wise(part["before"], part["after"], ""), values, known)
    for i in np.flatnonzero(
        matches(part["bound"], "[<>]") & np.isfinite(values) & (not keeps_bounds)
    ):
        half_a_digit = 0.5 * 10.0 ** min(int(Decimal(plain[i].as_py()).as_tuple().exponent), 300)
        values[i] += half_a_digit if part["bound"][i].as_py() == ">" else -half_a_digit
    return pa.array(values, mask=~filled)


def _check_unit(unit: pa.Array, values: Array, known: str) -> None:
    """A unit must be the whole column's. A zero needs none, and a currency may be on some cells."""
    if not (marked := matches(unit, ".+")).any():
        return
    counts = unit.filter(marked).value_counts()
    commonest = counts[int(np.argmax(counts.field("counts")))]["values"]
    same = np.asarray(pc.equal(unit, commonest).fill_null(False))
    word = commonest.as_py()
    optional = _is_currency(word) or (word == known and not re.fullmatch(_MULTIPLIER, word))
    bare = ~marked & (np.abs(values) > 0) & (not optional)
    odd = marked & ~same if not bare.any() else marked if same.sum() < bare.sum() else bare
    if odd.any():
        raise CellError(_OTHER_UNIT, odd)
