"""The rows that a fit takes: dropping unusable ones, and streaming the others."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from covary.compute import Array
from covary.core.dataset import Dataset, to_float_array, validate_row_values
from covary.core.formatting import format_count
from covary.core.weights import WeightScale
from covary.estimators.encoding import Encoding
from covary.estimators.targets import validate_groups
from covary.io.frames import as_sheet
from covary.io.stream import Stream
from covary.training.checkpoint import Checkpoint
lazy from covary.io.examples import Examples
lazy from covary.io.sheets import Sheet
lazy from covary.io.sources import Source


class InputData(NamedTuple):
    X: Any
    y: Any
    by_row: Mapping[str, Any]
    source: Source | None

    @property
    def streamed_source(self) -> Source | None:
        return None if self.source is None or self.source.survey.is_whole else self.source

    @property
    def target_names(self) -> list[str]:
        return list(self.source.target_names) if self.source else []


def _drop_missing_targets(
    table: Sheet | Array, has_target: Array, notes: list[str]
) -> Sheet | Array:
    """Drop a data frame's rows where `has_target` is False. For an array, raise instead."""
    if has_target.all():
        return table
    if isinstance(table, np.ndarray):
        raise ValueError(
            f"y contains NaN or missing values in {np.sum(~has_target):,} rows; drop those rows"
        )
    if not has_target.any():
        raise ValueError("y is missing in every row")
    row_count_text = format_count(int(np.sum(~has_target)), "row")
    note = f"Left out {row_count_text} without a target ({table.where(~has_target)})."
    notes.append(note)
    warnings.warn(note, stacklevel=4)
    return table.kept(has_target)


def filter_rows(
    table: Sheet | Array, has_target: Array, by_row: Mapping[str, Any], notes: list[str]
) -> tuple[Sheet | Array, Array, dict[str, Array]]:
    """Keep the rows that have a target and a positive weight.

    Return the filtered table, the mask of kept rows, and the validated `by_row` values.
    What was dropped is appended to `notes`.
    """
    table, keep_mask, values = (
        _drop_missing_targets(table, has_target, notes),
        has_target.copy(),
        {},
    )
    for name in {"sample_weight", "exposure"}.intersection(by_row):
        if isinstance(argument := by_row[name], str):
            raise ValueError(f"{name} can be a column name only where y is one too")
        if np.shape(argument := to_float_array(argument)) == has_target.shape:
            argument = np.where(has_target, argument, 1.0)  # Unused without a target.
        values[name] = validate_row_values(name, argument, len(has_target))
    if "groups" in by_row:
        values["groups"] = validate_groups(by_row["groups"], has_target)
    if "sample_weight" in values:
        keep_mask &= values["sample_weight"] > 0
        if not keep_mask.any():
            raise ValueError("sample_weight is zero in every row that has a target")
        table = (
            table[keep_mask[has_target]]
            if isinstance(table, np.ndarray)
            else table.kept(keep_mask[has_target])
        )
    return table, keep_mask, {name: column[keep_mask] for name, column in values.items()}


def fit_weight_scale(weights: Array | None, y: Array, notes: list[str]) -> WeightScale:
    """Return the scale of a fit's `weights`. Any truncation is appended to `notes`."""
    if weights is None:
        return WeightScale()
    scale = WeightScale.from_weights(weights, y)
    if count := np.count_nonzero(weights > scale.limit):
        notes.append(
            f"Truncated the weights of {format_count(int(count), 'row')} to {scale.limit:.4g}, as "
            "so few rows cannot stand for so much of the population."
        )
    return scale


def build_stream(
    encoding: Encoding,
    rows: Dataset,
    source: Source | None,
    checkpoint: Checkpoint,
    extract_targets: Callable[[Examples], dict[str, Any]],
    weight_scale: WeightScale,
    n_missing: int = 0,
) -> Dataset:
    """Return a stream over `source`, of which `rows` is a sample; without one, `rows`.

    `extract_targets` returns a block's `Dataset` fields for its target.
    """
    if source is None:
        return rows

    def convert_block(block: Any) -> Dataset:
        X = block.X if isinstance(block.X, np.ndarray) else as_sheet(block.X)
        weight, exposure = map(block.by_row.get, ("sample_weight", "exposure"))
        X = encoding.encode_table(X, training=True)
        if encoding.group_count and "groups" in block.by_row:
            X = encoding.replace_groups(X, block.by_row["groups"])
        data = Dataset(X, weight=weight, exposure=exposure, **extract_targets(block))
        data = weight_scale.convert_weights(data)
        return data[np.flatnonzero(~np.isnan(data.y[:, 0]))] if n_missing else data

    return Stream.of(rows, source, convert_block, checkpoint, n_missing)
