"""Data frames of any library, as sheets."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse
lazy import narwhals
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from covary.compute.memory import require_memory
from covary.core.dataset import check_column_count, fill_masked
lazy from covary.io.cells import without_views
lazy from covary.io.sheets import Sheet


def is_frame(X: Any) -> bool:
    """Whether X is a data frame. Asking this of an array imports nothing."""
    return hasattr(type(X), "columns") or hasattr(type(X), "typed_table")


def collected(X: Any) -> Any:
    """Return a Polars LazyFrame's rows, and anything else as it is."""
    return X.collect() if hasattr(type(X), "collect_schema") and hasattr(X, "collect") else X


def is_dask(X: Any) -> bool:
    return hasattr(type(X), "__dask_graph__")


def has_names(X: Any) -> bool:
    """As in scikit-learn, columns have names only if those are all strings."""
    if hasattr(type(X), "collect_schema"):
        return True
    names = X.column_names if "pyarrow" in type(X).__module__ else X.columns
    return all(isinstance(name, str) for name in names)


def as_sheet(X: Any) -> Sheet:
    """Return a frame's columns in Arrow's types. Columns without names are x0, x1, …"""
    if isinstance(X, Sheet):
        return X
    if isinstance(X, pa.Table | pa.RecordBatch):
        sheet = Sheet(without_views(pa.table(X)))
        index = set(sheet.names).difference(sheet.data_names)
        return Sheet(sheet.table.drop_columns(list(index))) if index else sheet
    frame = narwhals.from_native(collected(X), eager_only=True)
    names = frame.columns if has_names(X) else [f"x{i}" for i in range(len(frame.columns))]
    columns = [_arrow(column) for column in frame.iter_columns()]
    return Sheet(without_views(pa.table(columns, names=names)))


def as_table(X: Any) -> Any:
    """Return a LazyFrame's rows, a dense array with no mask, or an array of times as a table."""
    if sparse.issparse(X):
        check_column_count(X.shape[-1])
        require_memory(
            16.0 * math.prod(X.shape),
            "this sparse matrix, as a dense one",
            "use fewer rows or columns",
        )
        return X.toarray()
    X = fill_masked(collected(X))
    if not isinstance(X, np.ndarray) or X.dtype.kind not in "mM" or X.ndim != 2:
        return X
    columns = X.astype(f"{X.dtype.kind}8[us]").T
    return pa.table({f"x{i}": column for i, column in enumerate(columns)})


def _arrow(column: Any) -> Any:
    native = column.to_native()
    if str(native.dtype).startswith("period["):
        return pa.array(native.dt.to_timestamp())
    with suppress(pa.ArrowException, TypeError):
        values = column.to_arrow()
        if not isinstance(getattr(values.type, "value_type", None), pa.BaseExtensionType):
            return values
    # Objects of mixed types are read as a file's cells are. Intervals are categories.
    cells = zip(column.to_list(), column.is_null().to_list(), strict=True)
    text = pa.array([None if blank else str(cell) for cell, blank in cells], pa.string())
    if str(native.dtype) != "category":
        return text
    names = pa.array(map(str, native.cat.categories), pa.string())
    return pa.DictionaryArray.from_arrays(
        pc.index_in(text, names), names, ordered=native.cat.ordered
    )


def as_column(values: Any, name: str) -> Sheet:
    """Return a series, an index, a list or a frame of one column, as a sheet."""
    if isinstance(values, Sheet):
        return values
    if is_frame(values := fill_masked(values)):
        if (table := as_sheet(values).table).num_columns != 1:
            raise ValueError(f"{name} must be one column, not {table.num_columns}")
        values = table.column(0)
    elif str(getattr(values, "dtype", "")).startswith("period["):
        values = getattr(values, "dt", values).to_timestamp()
    elif isinstance(values, list | tuple) and isinstance(next(iter(values), 0), np.datetime64):
        values = np.array(values, "datetime64[us]")
    elif hasattr(values, "iloc"):
        values = as_sheet(values.to_frame(name)).table.column(0)
    return as_sheet(pa.table({name: values}))
