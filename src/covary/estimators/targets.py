"""Validation of targets, which may be arrays, series or frames."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_array, column_or_1d

from covary.compute import Array
from covary.core.dataset import (
    Dataset,
    combine_censoring,
    convert_durations,
    fill_masked,
    to_float_array,
)
from covary.core.formatting import format_count
from covary.io.frames import as_column, as_sheet, has_names, is_dask, is_frame
from covary.io.schema import Schema, Spelling
lazy from covary.io.sheets import Sheet, find_name


class TrainingData(NamedTuple):
    """The encoded rows `X`, a dataset per target, and the (n_rows, n_targets) mask `present`.

    `derivatives` are any observed derivatives, with shape (n_rows, n_inputs, n_targets).
    """

    X: Array
    targets: list[Dataset]
    present: Array
    derivatives: Array | None

    @classmethod
    def from_dataset(
        cls,
        rows: Dataset,
        variances: list[Array | None],
        censoring: Array,
        derivatives: Array | None,
    ) -> TrainingData:
        """Split `rows` by target. `rows.y` has every target, with NaN for missing values."""
        present, targets = ~np.isnan(rows.y), []
        for y, variance, flags, is_observed in zip(
            rows.y.T, variances, censoring.T, present.T, strict=True
        ):
            dataset = replace(
                rows,
                y=np.ascontiguousarray(y)[:, None],
                known_variance=variance,
                censoring=flags.copy() if flags.any() else None,
            )
            targets.append(dataset if is_observed.all() else dataset[np.flatnonzero(is_observed)])
        return cls(rows.X, targets, present, derivatives)


def compute_known_variances(y_std: Any, keep_mask: Array, y: Array) -> list[Array | None]:
    """Return each target's `y_std`² at the rows in `keep_mask`, or None without `y_std`."""
    shape = len(keep_mask), y.shape[1]
    if y_std is None:
        return [None] * shape[1]
    std = to_float_array(y_std)
    if std.shape not in ((), shape[:1], shape):
        raise ValueError(
            f"y_std must be a scalar, or have shape {shape[:1]} or {shape}, not {std.shape}"
        )
    std = np.broadcast_to(std.T, shape[::-1])[:, keep_mask]
    if not (valid := (np.isfinite(std) & (std >= 0)) | np.isnan(y.T)).all():
        raise ValueError(
            f"y_std must be finite and not negative, but {np.sum(~valid):,} values are not"
        )
    return list(std**2)


def extract_target(index: int, block: Any) -> dict[str, Any]:
    """Return the `Dataset` fields that belong to the target `index` of a streamed `block`."""
    y = block.y.reshape(len(block.y), -1)
    variances = compute_known_variances(block.by_row.get("y_std"), np.ones(len(y), bool), y)
    flags = combine_censoring(block.by_row.get("censored"), None, y)[:, index]
    return {
        "y": y[:, index, None],
        "known_variance": variances[index],
        "censoring": flags if flags.any() else None,
    }


def expand_with_nan(values: tuple[Array, Array], present: Array) -> tuple[Array, Array]:
    """Expand `values`, given for the `present` rows or for all, to all rows with NaN elsewhere."""
    expanded = np.full((2, len(present)), np.nan)
    expanded[:, present] = np.array(values)[
        :, present if len(values[0]) == len(present) else slice(None)
    ]
    return expanded[0], expanded[1]


def _require_y(y: Any) -> None:
    if y is None:
        raise ValueError("this estimator requires y to be passed, but the target y is None")


def _check_row_count(y: Array, n_rows: int) -> None:
    if len(y) != n_rows:
        raise ValueError(
            f"X has {n_rows:,} rows and y has {len(y):,}: inconsistent numbers of samples"
        )


def get_target_names(y: Any, count: int) -> list[str]:
    if is_frame(y):
        return as_sheet(y).names
    name = getattr(y, "name", None)
    return [name] if name and isinstance(name, str) else [f"y{i}" for i in range(count)]


def find_target_order(column_names: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the index of each target in `column_names`. Single or unnamed targets keep order."""
    if len(column_names) != len(names) or len(names) == 1 or names[0] in ("x0", "y0"):
        return list(range(len(column_names)))
    return [column_names.index(find_name(column_names, name)) for name in names]


def _to_target_table(y: Any) -> Sheet | None:
    """Return a frame, or a column of text or durations, as a table; None for a numeric `y`."""
    if is_dask(y):
        return None
    if is_frame(y):
        return as_sheet(y)
    dtype_name = str(getattr(y, "dtype", type(y[0]) if isinstance(y, list) and y else "")).lower()
    if dtype_name.startswith("datetime"):
        raise ValueError("y holds dates; subtract a date from them, to get durations")
    is_text = dtype_name.startswith(("object", "str", "categ")) and hasattr(y, "to_frame")
    is_duration = ("timedelta" in dtype_name or "duration" in dtype_name) and np.ndim(y) == 1
    if (
        isinstance(y, list | np.ndarray)
        and (cells := np.asarray(y)).ndim == 1
        and (
            cells.dtype.kind == "U"
            or (cells.dtype == object and any(isinstance(cell, str) for cell in cells))
        )
    ):
        return as_column([None if cell is None else str(cell) for cell in cells], "y0")
    return as_column(y, get_target_names(y, 1)[0]) if is_text or is_duration else None


def infer_target_schema(y: Any, names: Sequence[str]) -> Schema:
    if (sheet := _to_target_table(y)) is None:
        return {
            name: Spelling("number", fractions=bool(np.nanmax(np.abs(to_float_array(y))) <= 1))
            for name in names[:1]
        }
    return {
        name: sheet.spelling(column_name)
        for name, column_name in zip(names, sheet.names, strict=True)
    }


def read_targets(
    y: Any, names: Sequence[str] = (), schema: Schema | None = None
) -> tuple[Any, Array | None]:
    """Convert frames, text and durations to floats, in the order of `names` and their `schema`.

    Also return the (rows, targets) censoring that cells such as <1 state, if any does.
    """
    sheet, column_format = (
        _to_target_table(y),
        (schema or {}).get(names[0]) if len(names) == 1 else None,
    )
    if (
        sheet is None
        and column_format
        and (column_format.missing or column_format.unit)
        and np.ndim(y) == 1
        and not is_dask(y)
    ):
        sheet = as_column(y, names[0])
    if sheet is None:
        return convert_durations(y), None
    order = find_target_order(sheet.names, names if is_frame(y) and has_names(y) else ())
    ordered, schema = [sheet.names[i] for i in order], schema or {}
    sheet = sheet.like(
        {
            column_name: schema[target_name]
            for column_name, target_name in zip(ordered, names, strict=False)
            if target_name in schema
        }
    )
    values, censoring = sheet.read_targets(ordered)
    return values if is_frame(y) else values[:, 0], censoring


def validate_numeric_targets(y: Any, n_rows: int) -> Array:
    """Return `y` as (n_rows,) or (n_rows, n_targets) floats, with NaN for missing values."""
    _require_y(y)
    options = {"ensure_2d": False, "ensure_all_finite": "allow-nan", "input_name": "y"}
    values: Array = check_array(y, dtype=np.float64, **options)
    _check_row_count(values, n_rows)
    return values


def validate_class_labels(y: Any, n_rows: int) -> tuple[Array, Array]:
    """Return the (n_rows,) labels, and a mask of those that are not missing."""
    _require_y(y)
    labels = np.asarray(fill_masked(y)) if hasattr(y, "__array__") else y
    if np.ndim(labels) != 1 or np.iscomplexobj(labels):
        labels = column_or_1d(labels, warn=True)
    labels = np.asarray(labels)
    _check_row_count(labels, n_rows)
    if labels.dtype.kind == "f" and np.isinf(labels).any():
        raise ValueError("y contains infinity")
    if labels.dtype != object:
        return labels, labels == labels
    has_label = np.array([label is not None and str(label == label) == "True" for label in labels])
    first_label = labels[has_label.argmax()]
    if isinstance(first_label, str):
        return labels, has_label & np.array([str(label).strip() != "" for label in labels])
    if not isinstance(first_label, Number | np.bool_):  # Such as intervals or dates.
        return np.array(list(map(str, labels)), dtype=object), has_label
    return labels, has_label


def validate_groups(codes: Array, has_target: Array) -> Array:
    """Return the (rows, columns) group `codes`, which are required only where `has_target`."""
    if len(codes) != len(has_target):
        raise ValueError(f"groups must have {len(has_target):,} rows, not {len(codes):,}")
    if missing_count := np.sum(has_target & np.isnan(codes).any(axis=1)):
        raise ValueError(
            f"groups is empty in {format_count(int(missing_count), 'row')}; "
            "assign each of those rows a unique group"
        )
    return codes
