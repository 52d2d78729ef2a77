"""Columns that name each row's groups, as numeric codes."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from covary.compute import Array
from covary.io import cells
from covary.io.frames import as_column, as_sheet, is_frame
from covary.io.sheets import Sheet


def read_groups(sheet: Sheet, names: Sequence[str]) -> Array:
    """Return (rows, names) codes in [0, 1) that depend only on each cell; NaN if it is empty."""

    def hash_column(name: str) -> Array:
        strings, indices = cells.levels(sheet.typed(name, "category"))
        keys = (re.sub(r"^(-?\d+)\.0+$", r"\1", cells.fold(string)).encode() for string in strings)
        return np.array([zlib.crc32(key) / 2**32 if key else np.nan for key in keys])[indices]

    return np.column_stack(list(map(hash_column, names)))


def encode_groups(groups: Any) -> Array:
    """Return `read_groups` of a frame, or of a sequence with one or two dimensions."""
    if isinstance(groups, str):
        raise ValueError("groups can be a column name only where y is one too; pass its values")
    if is_frame(groups):
        return read_groups(sheet := as_sheet(groups), sheet.names)
    if (values := np.asarray(groups, dtype=object)).ndim not in (1, 2) or not values.size:
        raise ValueError(f"groups must have shape (rows,) or (rows, columns), not {values.shape}")
    strings = (
        [str(cell) if cell is not None and str(cell == cell) == "True" else "" for cell in column]
        for column in values.reshape(len(values), -1).T
    )
    return np.hstack([read_groups(as_column(column, "groups"), ["groups"]) for column in strings])


def select_coarsest(codes: Array) -> Array:
    """Return the column of (rows, columns) `codes` with the fewest groups."""
    return np.asarray(min(codes.T, key=lambda column: len(np.unique(column))))
