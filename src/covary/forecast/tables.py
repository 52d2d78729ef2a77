"""Reading the columns beside a series: its covariates, and the names of several series."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
lazy import pyarrow as pa

from covary.compute import Array
from covary.core.dataset import to_float_array
from covary.core.formatting import format_names
from covary.estimators.encoding import Encoding
from covary.io.frames import as_column, as_sheet, is_frame
lazy from covary.estimators.levels import merge_categories
lazy from covary.io import cells
lazy from covary.io.sheets import Sheet

_COMPONENTS = ("trend", "short term", "daily", "weekly", "monthly", "yearly", "cycle", "holidays")


def _table(X: Any) -> Sheet | Array:
    if isinstance(X, Mapping):
        X = pa.table(dict(X))
    if is_frame(X):
        return as_sheet(X)
    if isinstance(name := getattr(X, "name", None), str):
        return as_column(X, name)
    values = to_float_array(X)
    if np.isinf(values).any() or values.ndim not in (1, 2):
        raise ValueError("X must be a data frame, or rows of finite numbers")
    return values.reshape(len(values), -1)


def learn_covariates(X: Any, y: Array) -> tuple[Encoding | None, Array, list[str]]:
    """Return their encoding, their values, and notes. A gap beside a value gets their mean."""
    if X is None:
        return None, np.empty((len(y), 0)), []
    if len(table := _table(X)) != len(y):
        raise ValueError(f"X must have a row for each of {len(y):,} times, not {len(table):,}")
    known = ~np.isnan(y)
    past = table[known] if isinstance(table, np.ndarray) else table.kept(known)
    encoding, filled = Encoding.fit_transform(past, np.empty((len(past), 0)), expand=False)
    names = [column.name for column in encoding.columns]
    if taken := [name for name in names if name in _COMPONENTS]:
        raise ValueError(f"the covariate {taken[0]!r} has the name of a component; rename it")
    inputs = np.array(encoding.encode_table(table))
    gappy = [name for name, own in zip(names, inputs[known].T, strict=True) if np.isnan(own).any()]
    inputs[known] = filled
    notes = [f"Empty cells in {format_names(gappy)} were given the column's mean."] if gappy else []
    return encoding, inputs, [*encoding.notes, *notes]


def future_covariates(
    encoding: Encoding | None, X: Any, by: str | None, names: Sequence[str], count: int
) -> dict[str, Array]:
    """Return `count` rows for each of the named series, if any are given."""
    if X is None:
        return {}
    if encoding is None:
        raise ValueError("this model was fitted without covariates, so it takes no X")
    table = _table(X)
    if isinstance(table, np.ndarray) and table.shape[1] != len(encoding.columns):
        raise ValueError(f"X must have {len(encoding.columns)} columns, not {table.shape[1]}")
    inputs = encoding.encode_table(table)
    if (empty := np.isnan(inputs).any(axis=0)).any():
        raise ValueError(
            f"the covariate {encoding.columns[empty.argmax()].name!r} has an empty cell"
        )
    if by and not isinstance(table, np.ndarray) and by in table.names:
        every = np.ones(len(table), dtype=bool)
        rows = groups(table.column(by), len(table), every, every)[1]
        found = {name: inputs[rows.get(name, [])] for name in names}
    else:
        found = dict(zip(names, np.array_split(inputs, len(names)), strict=True))
    for name, own in found.items():
        if len(own) != count:
            whose = f" for {name!r}" if name else ""
            raise ValueError(f"X must have {count:,} rows{whose}, not {len(own):,}")
    return found


def groups(by: Any, n_rows: int, kept: Array, needed: Array) -> tuple[str, dict[str, Array]]:
    """Return the column's name, and the `kept` rows of each series, in order of appearance."""
    sheet = (
        as_sheet(by) if is_frame(by) else as_column(by, str(getattr(by, "name", None) or "series"))
    )
    if len(sheet) != n_rows or len(sheet.names) != 1:
        raise ValueError(f"by must be one column, with a name for each of {n_rows:,} rows")
    [name] = sheet.names
    words, index = cells.levels(sheet.typed(name, "category"))
    if (unnamed := (np.array(words) == "")[index] & needed).any():
        raise ValueError(f"column {name!r} is empty beside a value ({sheet.where(unnamed)})")
    # Names that differ in letter case are different series, as AA and Aa may be.
    levels, index, _ = merge_categories(words, index, np.empty((n_rows, 0)), declared=True)
    order = np.flatnonzero(kept)[np.argsort(index[kept], kind="stable")]
    rows = np.split(order, np.flatnonzero(np.diff(index[order])) + 1)
    found = {
        levels[index[own[0]]]: own for own in sorted(filter(len, rows), key=lambda own: own[0])
    }
    return name, {key: own for key, own in found.items() if key}
