"""A sheet's column as class labels."""

import numpy as np

from covary.compute import Array
from covary.io import cells
from covary.io.sheets import Sheet

_NO_LABEL = ("", "na", "?")


def holds_words(sheet: Sheet, name: str) -> bool:
    return sheet.kind(name) == "category"


def labels(sheet: Sheet, name: str, known: Array | None = None) -> tuple[Array, Array]:
    """Return the labels of the rows that have one, words or else numbers, and which rows those are.

    Words that differ only in letter case are one label, spelled as in `known`, or as most rows do;
    unless a type or an option has declared them to be categories.
    """
    if not (holds_words(sheet, name) if known is None else known.dtype.kind in "OU"):
        values = sheet.floats(name)
        filled = ~np.isnan(values)
        values = values[filled]
        return values.astype(np.int64) if (values == np.round(values)).all() else values, filled
    words, index = cells.levels(sheet.typed(name, "category"))
    by_rank = [words[i] for i in np.argsort(np.bincount(index, minlength=len(words)))]
    chosen = {cells.fold(word): word for word in (*by_rank, *(() if known is None else known))}
    filled = np.array([cells.fold(word) not in _NO_LABEL for word in words])[index]
    as_they_are = set(words if known is None else known) if sheet.spelling(name).declared else ()
    spelled = [word if word in as_they_are else chosen[cells.fold(word)] for word in words]
    return np.array(spelled)[index[filled]], filled
