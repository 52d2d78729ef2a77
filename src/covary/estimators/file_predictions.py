"""Predictions for a file, appended to its rows as new columns."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from covary.compute import Array
from covary.core.formatting import format_count
from covary.estimators.levels import CategoricalColumn
from covary.io import cells
from covary.io.files import BLOCK_VALUES, Files
from covary.io.reading import read_sheet
from covary.io.schema import Reading
from covary.io.sheets import Sheet
from covary.io.totals import says_total, totals
from covary.io.writing import carried, with_columns

_MAX_LISTED_COLUMNS = 8


def iter_prediction_blocks(
    model: Any,
    path: Path,
    read_options: Reading,
    output: Path | None,
    report_notice: Callable[[str], None],
    exposure: str | None = None,
    *,
    explain: bool = False,
    count_outside: bool = False,
    **predict_options: Any,
) -> Iterator[pa.Table]:
    """Yield the rows of `path` in blocks, with prediction columns that are null in totals rows.

    `predict_options` are passed to `predict_columns`.
    """
    files = Files(path, dataclasses.replace(read_options, keep_totals=True))
    # A small file is read in one block, so that column formats are inferred from all its cells.
    sheets = files if files.n_cells > 4 * BLOCK_VALUES else [read_sheet(path, files.reading)]
    columns, unknown_counts = [c for c in model.columns_ if c.inputs], Counter[tuple[str, str]]()
    outside_counts, n_outside_rows = np.zeros(len(model.columns_), dtype=int), 0
    total_categories = {
        cells.fold(label)
        for c in columns
        if isinstance(c, CategoricalColumn)
        for label in says_total(c.categories)
    }
    for i, sheet in enumerate(filter(len, sheets)):
        for note in sheet.notes:
            report_notice(note)
        if (is_total := totals(sheet, levels=total_categories)).any():
            report_notice(f"Totals get no prediction ({sheet.where(is_total)}).")
        data = sheet.kept(~is_total).like(model.encoding_.schema)
        X = _select_inputs(model, data)
        unknown_counts.update(_count_unknown_values(columns, X))
        exposure_options, outside = _resolve_exposure(model, data, exposure), model.outside_range(X)
        new_columns = model.predict_columns(X, **predict_options, **exposure_options)
        if explain:
            new_columns |= _build_contribution_columns(
                model, model.explain(X, **exposure_options), new_columns
            )
        new_columns["outside_range"] = _format_outside_columns(model.column_names_, outside)
        outside_counts, n_outside_rows = (
            outside_counts + outside.sum(axis=0),
            n_outside_rows + int(outside.any(axis=1).sum()),
        )
        if is_total.any():
            indices = pa.array(np.cumsum(~is_total) - 1, mask=is_total)
            new_columns = {
                name: pa.array(values).take(indices) for name, values in new_columns.items()
            }
        yield with_columns(carried(sheet, output), new_columns, report_notice if i == 0 else None)
    for (name, description), count in (+unknown_counts).items():
        report_notice(
            f"Column {name!r} has {description} in {count:,} of the rows; "
            "error bars allow for that."
        )
    if n_outside_rows and count_outside:
        order = np.argsort(-outside_counts, kind="stable")[
            : min(np.count_nonzero(outside_counts), _MAX_LISTED_COLUMNS)
        ]
        column_list = ", ".join(
            f"{model.column_names_[i]!r} ({outside_counts[i]:,})" for i in order
        )
        report_notice(
            f"{format_count(n_outside_rows, 'row')} outside the range of the training rows, "
            f"in {column_list}"
            f"{' and more' if outside_counts.sum() > outside_counts[order].sum() else ''}; "
            "see outside_range."
        )


def _format_outside_columns(names: list[str], outside: Array) -> pa.Array:
    """Return each row's comma-separated `names` where `outside` is True, or null if none is."""
    is_row_outside = outside.any(axis=1)
    patterns, pattern_indices = np.unique(outside[is_row_outside], axis=0, return_inverse=True)
    texts = pa.array([", ".join(compress(names, pattern)) for pattern in patterns], pa.string())
    index = np.zeros(len(is_row_outside), dtype=int)
    index[is_row_outside] = pattern_indices
    return texts.take(pa.array(index, mask=~is_row_outside))


def _build_contribution_columns(
    model: Any, explanation: dict[str, Array], predictions: dict[str, Any]
) -> dict[str, Array]:
    """Return `explanation` as named columns; with over two classes, for each predicted label."""
    names = ["baseline", *(f"contribution_{name}" for name in model.column_names_)]
    columns = dict(zip(names, explanation.values(), strict=True))
    if explanation["baseline"].ndim == 1:
        return columns
    if hasattr(model, "classes_"):
        return {
            name: values[predictions["label"][:, None] == model.classes_]
            for name, values in columns.items()
        }
    prefixes = [f"{name}_" for name in model.target_names_] if model.target_names_[1:] else [""]
    return {
        prefix + name: values[:, i]
        for i, prefix in enumerate(prefixes)
        for name, values in columns.items()
    }


def _select_inputs(model: Any, sheet: Sheet) -> Any:
    """Return the model's input columns from `sheet`, with their training types."""
    if hasattr(model, "feature_names_in_"):
        return sheet.typed_table([column.name for column in model.columns_ if column.inputs])
    names = sheet.data_names
    if all(name.lstrip("-").isdigit() for name in names) and names != list(
        map(str, range(len(names)))
    ):
        raise ValueError(f"the header, {names[:4]}, looks like data; if it is, pass --no-header")
    return np.column_stack([sheet.floats(name) for name in names])


def _resolve_exposure(model: Any, sheet: Sheet, exposure: str | None) -> dict[str, Any]:
    """Return keyword arguments for `exposure`: a number, or a column (default `exposure_name_`)."""
    name = exposure or getattr(model, "exposure_name_", None)
    if name is None:
        return {}
    with suppress(ValueError):
        return {"exposure": float(exposure or "")}
    return {"exposure": sheet.floats(name)}


def _count_unknown_values(columns: list[Any], X: Any) -> Counter[tuple[str, str]]:
    counts = Counter[tuple[str, str]]()
    for column in () if isinstance(X, np.ndarray) else columns:
        if isinstance(column, CategoricalColumn):
            strings, codes = cells.levels(X[column.name])
            unseen_count = int(np.sum(column.find_indices(strings)[codes] < 0))
            counts[column.name, "a category new to the model"] = unseen_count
        elif column.kind != "category":
            counts[column.name, "an empty cell"] = X[column.name].null_count
    return counts
