"""Training examples: typed inputs beside their targets, from a sheet or from a batch."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from covary.compute import Array
from covary.core.dataset import (
    check_column_count,
    combine_censoring,
    fill_masked,
    to_float_array,
    validate_row_values,
)
from covary.core.formatting import format_count
from covary.core.settings import check_choice
from covary.io import cells
from covary.io.frames import as_sheet, is_frame
from covary.io.groups import read_groups
from covary.io.labels import labels
from covary.io.schema import Schema
from covary.io.sheets import Sheet

_CENSORING_WORDS = {"0": 0, "1": 1, "-1": -1, "false": 0, "true": 1, "no": 0, "yes": 1}


class Examples(NamedTuple):
    """The rows that have a target. `left_out` counts the others, and `where` places the first.

    `by_row` holds further arguments of `fit` by name: y_std, sample_weight, exposure, groups
    and censored.
    `rows` are their numbers in a file that was read whole.
    """

    X: Any
    y: Array
    by_row: Mapping[str, Array]
    left_out: int = 0
    where: str = ""
    rows: Array | None = None

    def taken(self, index: Array) -> Examples:
        X = self.X[index] if isinstance(self.X, np.ndarray) else self.X.take(index)
        by_row = {name: own[index] for name, own in self.by_row.items()}
        return Examples(
            X, self.y[index], by_row, rows=None if self.rows is None else self.rows[index]
        )

    def counted(self) -> Examples:
        """Check the weights and exposures, and leave out the rows of weight zero."""
        checked = {
            name: validate_row_values(name, own, len(self.y))
            if name in ("sample_weight", "exposure")
            else own
            for name, own in self.by_row.items()
        }
        if "sample_weight" not in checked or checked["sample_weight"].all():
            return self
        kept = self.taken(np.flatnonzero(checked["sample_weight"]))
        return kept._replace(left_out=self.left_out, where=self.where)

    @classmethod
    def joined(cls, parts: Sequence[Examples]) -> Examples:
        Xs, ys, by_row, *_ = zip(*parts, strict=True)
        X = (
            np.concatenate(Xs)
            if isinstance(Xs[0], np.ndarray)
            else pa.concat_tables(Xs, promote_options="permissive")
        )
        return cls(
            X,
            np.concatenate(ys),
            {
                # Only the parts in which some cell is censored have that entry.
                name: np.concatenate(
                    [part.by_row.get(name, np.zeros(part.y.shape)) for part in parts]
                )
                if any(name not in values for values in by_row)
                else np.concatenate([values[name] for values in by_row])
                for name in dict.fromkeys(name for values in by_row for name in values)
            },
        )

    def checksum(self, place: tuple[int, int]) -> int:
        """Return a CRC of the values, and of the block's place in its source."""
        inputs = [self.X] if isinstance(self.X, np.ndarray) else self.X.columns
        inputs = [column for column in inputs if getattr(column, "type", None) != pa.null()]
        crc = 0
        for values in (place, *inputs, self.y, *self.by_row.values()):
            if isinstance(values, pa.ChunkedArray) and not pa.types.is_primitive(values.type):
                words, values = cells.levels(values)
                crc = zlib.crc32(repr(words).encode(), crc)
            array = np.ascontiguousarray(values)
            array = array.astype(str) if array.dtype == object else array
            crc = zlib.crc32(array.view(np.uint8).data, crc)
        return crc

    @property
    def notes(self) -> list[str]:
        rows = format_count(self.left_out, "row")
        return [f"Left out {rows} without a target ({self.where})."] if self.left_out else []


@dataclass(frozen=True)
class Selection:
    """The names of the inputs, of the targets, and of the columns for `Examples.by_row`.

    `schema` and `classes` are those of rows read earlier, which later rows must be read as.
    """

    inputs: Sequence[str]
    targets: Sequence[str]
    by_row: Mapping[str, Sequence[str]] = field(default_factory=dict)
    classifies: bool = False
    schema: Schema = field(default_factory=dict)
    classes: Array | None = None

    @classmethod
    def of(
        cls,
        sheet: Sheet,
        targets: Sequence[str],
        by_row: Mapping[str, Sequence[str]] | None = None,
        inputs: Sequence[str] | None = None,
        classifies: bool = False,
    ) -> Selection:
        """By default, the inputs are all the other columns."""
        targets = list(map(sheet.find, targets))
        by_row = {key: list(map(sheet.find, names)) for key, names in (by_row or {}).items()}
        taken = [*targets, *(name for names in by_row.values() for name in names)]
        inputs = inputs or [name for name in sheet.data_names if name not in taken]
        if not inputs or set(inputs) & set(targets):
            raise ValueError(
                f"the inputs must be one or more columns other than the target {targets[0]!r}"
            )
        check_column_count(len(inputs))
        return cls(inputs, targets, by_row, classifies, sheet.spellings(taken) | dict(sheet.schema))

    def like(self, earlier: Examples) -> Selection:
        schema = {**self.schema, **Sheet(earlier.X).spellings(self.inputs)}
        known = self.classifies and len(earlier.y) > 0
        return replace(self, schema=schema, classes=np.unique(earlier.y) if known else None)

    def read(self, sheet: Sheet) -> Examples:
        sheet = sheet.like(self.schema)
        censoring = None
        if self.classifies:
            y, known = labels(sheet, self.targets[0], self.classes)
        else:
            y, censoring = sheet.read_targets(self.targets)
            y = y if self.targets[1:] else y[:, 0]
            y = y if (known := _filled(y)).all() else y[known]
        count = len(known) - int(np.count_nonzero(known))
        where, sheet = sheet.where(~known) if count else "", sheet.kept(known)
        by_row = {
            key: {"groups": _read_required_groups, "censored": _read_flags}.get(key, _numbers)(
                sheet, names
            )
            for key, names in self.by_row.items()
        }
        if censoring is not None or "censored" in by_row:
            from_cells = None if censoring is None else censoring[known]
            flags = combine_censoring(
                by_row.get("censored"), from_cells, y.reshape(len(y), len(self.targets))
            )
            by_row["censored"] = flags.reshape(y.shape)
        rows = None if sheet.files[1:] else sheet.rows
        return Examples(sheet.typed_table(self.inputs), y, by_row, count, where, rows).counted()


def _read_flags(sheet: Sheet, names: Sequence[str]) -> Array:
    """Return columns of censoring as numbers. They may be words such as true and false."""

    def read_column(name: str) -> Array:
        if sheet.kind(name) != "category":
            return sheet.floats(name)
        words, index = cells.levels(sheet.typed(name, "category"))
        flags = np.array([_CENSORING_WORDS.get(cells.fold(word), np.nan) for word in words])[index]
        if (is_unknown := np.isnan(flags)).any():
            raise ValueError(
                f"column {name!r} has {words[index[is_unknown.argmax()]]!r} "
                f"({sheet.where(is_unknown)}); censoring is one of {', '.join(_CENSORING_WORDS)}"
            )
        return flags

    return np.column_stack(list(map(read_column, names))) if names[1:] else read_column(names[0])


def _read_required_groups(sheet: Sheet, names: Sequence[str]) -> Array:
    codes = read_groups(sheet, names)
    for name, is_missing in zip(names, np.isnan(codes).T, strict=True):
        if is_missing.any():
            raise ValueError(f"column {name!r} names no group in {sheet.where(is_missing)}")
    return codes


def _numbers(sheet: Sheet, names: Sequence[str]) -> Array:
    columns = [sheet.floats(name) for name in names]
    return np.column_stack(columns) if columns[1:] else columns[0]


def _filled(y: Array) -> Array:
    filled = (
        np.asarray(y == y)
        if y.dtype != object
        else np.asarray(pa.array(y, from_pandas=True).is_valid())
    )
    return filled if y.ndim == 1 else np.asarray(filled.any(axis=1))


def read_batch(
    batch: Any, like: Examples | None = None, *, classifies: bool, schema: Schema
) -> Examples:
    """Read (X, y), (X, y, y_std) or (X, y, by_row), with the columns of an earlier batch."""
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise ValueError("each batch must be (X, y), or a data frame with y as a column's name")
    X, y = batch[0], np.asarray(fill_masked(batch[1])) if classifies else to_float_array(batch[1])
    given = (
        {}
        if len(batch) == 2
        else batch[2]
        if isinstance(batch[2], Mapping)
        else {"y_std": batch[2]}
    )
    for name in given:
        check_choice(
            "a key of a batch's dictionary",
            name,
            ("y_std", "sample_weight", "exposure", "censored"),
        )
    by_row = {name: to_float_array(values) for name, values in given.items()}
    if is_frame(X):
        sheet = as_sheet(X)
        names = sheet.names if like is None else like.X.column_names
        X = sheet.like(schema if like is None else Sheet(like.X).spellings(names)).typed_table(
            names
        )
    elif (X := to_float_array(X)).ndim != 2 or (like and X.shape[1] != like.X.shape[1]):
        raise ValueError(f"each batch's X must be rows × the same columns; one has shape {X.shape}")
    elif np.isinf(X).any():
        raise ValueError("a batch's X contains infinity")
    for name, values in {"y": y, **by_row}.items():
        if values.shape[:1] != (len(X),):
            raise ValueError(
                f"a batch has {len(X):,} rows of X, but its {name} has shape {values.shape}"
            )
    if y.dtype.kind == "f" and np.isinf(y).any():
        raise ValueError("a batch's y contains infinity")
    examples, known = Examples(X, y, by_row), _filled(y)
    if known.all():
        return examples.counted()
    return (
        examples.taken(np.flatnonzero(known))
        .counted()
        ._replace(left_out=int(np.sum(~known)), where="in the batches")
    )
