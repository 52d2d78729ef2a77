"""Encoding of the user's table as the kernel's input matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from covary.auto.geography import Geography
from covary.compute import Array
from covary.compute.memory import require_memory
from covary.compute.threads import map_columns, map_parallel, split_rows
from covary.core.dataset import check_column_count
from covary.core.formatting import format_count, format_names
from covary.estimators.columns import (
    Column,
    NumericColumn,
    UnusedColumn,
    has_precision_loss,
    is_numeric_identifier,
    is_string_identifier,
    rank_as_time,
)
from covary.estimators.coordinates import Coordinates, wrap_longitudes
from covary.estimators.levels import CategoricalColumn, merge_categories
from covary.estimators.records import read_records
from covary.estimators.text import TextColumn, is_free_text
from covary.io.schema import Schema, Spelling, numbers_among
from covary.kernels import Categorical, Kernel
from covary.kernels.random_features import generate_white_noise
lazy from covary.io import cells
lazy from covary.io.sheets import Sheet

_IMPUTED_ROWS = 16
_RANGE_BLOCK_ROWS = 50_000


class _FittedColumn(NamedTuple):
    column: Column
    values: Any = None
    spelling: Spelling | None = None
    notes: Sequence[str] = ()
    held_out_inputs: list[Array] | None = None  # If they differ from those of `values`.


def _extract_values(column: Any, kind: str) -> Any:
    return cells.levels(column) if kind == "category" else cells.as_floats(column)


def _fit_column(
    sheet: Sheet,
    name: str,
    y: Array,
    weights: Array | None,
    expand: bool,
    embed: bool = True,
    groups: Array | None = None,
) -> _FittedColumn:
    kind = sheet.kind(name)
    if kind == "empty" and expand:
        return _FittedColumn(UnusedColumn(name, "it is empty"))
    kind = "number" if kind == "empty" else kind
    typed, can_drop = sheet.typed(name, kind), expand and len(sheet.names) > 1
    values, spelling = _extract_values(typed, kind), sheet.spelling(name, typed)
    identifier = _FittedColumn(UnusedColumn(name, "it only identifies rows"))
    if kind == "category":
        categories, codes, merged = merge_categories(
            values[0], values[1], y, declared=spelling.declared
        )
        is_text = expand and np.ptp(y) > 0 and is_free_text(categories, codes)
        if is_text and (
            text := TextColumn.fit_transform(name, categories, codes, y, weights, groups)
        ):
            return _FittedColumn(
                text[0], values, spelling, [f"Read {name!r} as free text."], text[1]
            )
        if can_drop and is_string_identifier(categories, codes):
            return identifier
        notes = [
            f"In {name!r}, {' and '.join(map(repr, variants[:3]))} count as one level, as do any "
            "others like them; to keep them apart, use a categorical type or --categories."
            for variants in merged[:1]
        ]
        column = CategoricalColumn.from_codes(
            name, categories, codes, y, weights, expand=expand, embed=embed
        )
        return _FittedColumn(column, values, spelling, notes)
    if expand and np.isnan(values).all():
        return _FittedColumn(UnusedColumn(name, "it is empty"))
    if can_drop and is_numeric_identifier(name, values):
        return identifier
    numeric_column = NumericColumn.from_values(name, kind, values, weights, expand=expand)
    return _FittedColumn(numeric_column, values, spelling, spelling.notes(name))


def _apply_longitude_wrap(learned: _FittedColumn, coordinates: Coordinates | None) -> Column:
    column = learned.column
    if not (
        coordinates
        and coordinates.min_longitude is not None
        and column.name == coordinates.names[0]
    ):
        return column
    assert isinstance(column, NumericColumn)
    fill = float(np.nanmean(wrap_longitudes(learned.values, coordinates.min_longitude)))
    return replace(column, fill_value=fill, min_longitude=coordinates.min_longitude)


def _compute_ranges(X: Array) -> Array:
    return np.array([X.min(axis=0), X.max(axis=0)])


def _check_columns(columns: Sequence[Column], slices: Sequence[slice], X: Array) -> list[str]:
    """Return notes on constant columns, and on columns that lost precision in float32."""
    if len(X) < 2:
        return []
    head = X[:1000]
    is_constant = (head == X[0]).all(axis=0)
    is_constant[is_constant] = (X[:, is_constant] == X[0, is_constant]).all(axis=0)
    is_float32 = (np.abs(head) < 1e38) & (head == np.clip(head, -1e38, 1e38).astype(np.float32))
    # Integers below 2²⁴ are exact in float32, however close together.
    may_lack_precision = is_float32.all(axis=0) & (
        (head != np.round(head)) | (np.abs(head) > 2**24)
    ).any(axis=0)
    used = [
        (column.name, input_slice)
        for column, input_slice in zip(columns, slices, strict=True)
        if column.inputs
    ]
    names_by_message = {
        "These columns never vary, so nothing is known of their effect": [
            name for name, input_slice in used if is_constant[input_slice].all()
        ],
        "These columns were float32, whose precision is too coarse for them; make them from their "
        "source as float64": [
            name
            for name, input_slice in used
            if may_lack_precision[input_slice.start] and has_precision_loss(X[:, input_slice.start])
        ],
    }
    return [
        f"{message}: {format_names(names)}." for message, names in names_by_message.items() if names
    ]


@dataclass(frozen=True)
class Encoding:
    """Maps each of the user's `columns` to a slice of matrix columns, which are called inputs.

    Attributes
    ----------
    schema : the format of each training column, including the targets.
    column_notes : notes for the user on how the columns were parsed.
    coordinates : the two spatial coordinate columns, if any.
    ranges : the (2, n_inputs) minimum and maximum of each input in the training rows.
    group_count : the number of additional last inputs, which hold each row's group codes.
    """

    columns: list[Column]
    schema: Schema = field(default_factory=dict)
    column_notes: Sequence[str] = ()
    coordinates: Coordinates | None = None
    ranges: Array | None = None
    group_count: int = 0

    @classmethod
    def fit_transform(
        cls,
        X: Sheet | Array,
        y: Array,
        weights: Array | None = None,
        *,
        expand: bool,
        embed: bool = True,
        coordinates: Any = (),
        groups: Array | None = None,
    ) -> tuple[Encoding, Array]:
        """Return the encoding of `X` and its matrix. Without `expand`, each column is one input."""
        check_column_count(X.shape[1] if isinstance(X, np.ndarray) else len(X.names))
        if not isinstance(X, np.ndarray):
            learned = [_fit_column(X, name, y, weights, expand, embed, groups) for name in X.names]
        elif np.isnan(X.sum()) or (coordinates is not None and np.size(coordinates)):
            learned = [
                _FittedColumn(
                    NumericColumn.from_values(f"x{i}", "number", x, weights, expand=expand), x
                )
                for i, x in enumerate(X.T)
            ]
        else:
            fill_values = X.mean(axis=0) if weights is None else weights @ X / weights.sum()
            return cls.from_fill_values(fill_values)._add_notes_and_ranges([], X), X
        schema = {result.column.name: result.spelling for result in learned if result.spelling}
        numeric_columns = {
            result.column.name: result.values
            for result in learned
            if result.column.kind == "number"
        }
        coordinate_pair = Coordinates.from_setting(
            coordinates, numeric_columns, [result.column.name for result in learned]
        )
        encoding = cls(
            [_apply_longitude_wrap(result, coordinate_pair) for result in learned],
            schema,
            coordinates=coordinate_pair,
        )
        if not encoding.inputs:
            raise ValueError(f"no column can be an input. {' '.join(encoding.notes)}")
        values = [None if result.held_out_inputs else result.values for result in learned]
        matrix = encoding._build_matrix(values, len(X), True)
        for result, input_slice in zip(learned, encoding.slices, strict=True):
            if result.held_out_inputs:
                matrix[:, input_slice] = np.column_stack(result.held_out_inputs)
        return encoding._add_notes_and_ranges(
            [note for result in learned for note in result.notes], matrix
        ), matrix

    def _add_notes_and_ranges(self, notes: list[str], X: Array) -> Encoding:
        remarks = [*notes, *_check_columns(self.columns, self.slices, X)]
        blocks = [X[rows] for rows in split_rows(len(X), _RANGE_BLOCK_ROWS)]
        extremes = np.vstack(map_parallel(_compute_ranges, blocks))
        return replace(self, column_notes=remarks, ranges=_compute_ranges(extremes))

    def extend_ranges(self, X: Array) -> Encoding:
        """Return a copy whose `ranges` also cover the encoded rows `X`."""
        if self.ranges is None:
            return self
        X = np.vstack([self.ranges, X[:, : self.ranges.shape[1]]])
        return replace(self, ranges=_compute_ranges(X))

    def mask_outside_range(self, X: Array) -> Array:
        """Return an (n_rows, n_columns) mask of out-of-range or unseen values in encoded `X`."""
        is_outside = np.zeros((len(X), len(self.columns)), dtype=bool)
        for column_mask, column, input_slice in zip(
            is_outside.T, self.columns, self.slices, strict=True
        ):
            if isinstance(column, CategoricalColumn):
                column_mask[:] = ~np.isin(X[:, input_slice.start], column.codes[:, 0])
            elif isinstance(column, NumericColumn) and self.ranges is not None:
                low, high = self.ranges[:, input_slice.start]
                column_mask[:] = (X[:, input_slice.start] < low) | (X[:, input_slice.start] > high)
        return is_outside

    def add_groups(self, X: Array, groups: Array) -> tuple[Encoding, Array]:
        """`groups` holds (rows, columns) codes."""
        counts = " and ".join(f"{len(np.unique(codes)):,}" for codes in groups.T)
        notes = [*self.column_notes, f"Rows come in {counts} groups; predictions are for new ones."]
        return replace(self, group_count=groups.shape[1], column_notes=notes), np.hstack(
            [X, groups]
        )

    def replace_groups(self, X: Array, groups: Array) -> Array:
        if groups.shape[1] != self.group_count:
            raise ValueError(
                f"groups has {format_count(groups.shape[1], 'column')}, but the model was fitted "
                f"with {self.group_count:d}"
            )
        return np.hstack([X[:, : -self.group_count], groups])

    def assign_new_groups(self, X: Array) -> Array:
        """Assign each distinct row of `X` new group codes. They are hashes of the row."""
        if not self.group_count:
            return X
        seeds = np.arange(self.group_count, dtype=np.uint64)
        return self.replace_groups(X, generate_white_noise(X[:, : -self.group_count], seeds))

    def to_anonymized(self) -> Encoding:
        """Return a copy with `ranges` rounded outward, and high-cardinality categories hashed."""
        columns = [
            c.to_anonymized() if isinstance(c, CategoricalColumn) else c for c in self.columns
        ]
        anonymized_names = [
            new.name for new, old in zip(columns, self.columns, strict=True) if new is not old
        ]
        note_prefixes = tuple(f"In {name!r}," for name in anonymized_names)
        remarks = [remark for remark in self.column_notes if not remark.startswith(note_prefixes)]
        ranges = self.ranges
        if ranges is not None:
            span = np.ptp(ranges, axis=0)
            step = 10 ** np.floor(np.log10(np.where(span > 0, span, 1.0)) - 1)
            rounded = np.array([np.floor(ranges[0] / step), np.ceil(ranges[1] / step)]) * step
            ranges = np.array(
                [np.minimum(rounded[0], ranges[0]), np.maximum(rounded[1], ranges[1])]
            )
        return replace(self, columns=columns, column_notes=remarks, ranges=ranges)

    @staticmethod
    def infer_columns(sheet: Sheet, names: Sequence[str]) -> list[Column]:
        """Return the encodings, fitted without a target, of those `names` that can be inputs."""
        no_target = np.zeros((len(sheet), 1))
        columns = (_fit_column(sheet, name, no_target, None, expand=True).column for name in names)
        return [column for column in columns if column.inputs]

    @classmethod
    def from_fill_values(cls, fill_values: Array) -> Encoding:
        return cls([NumericColumn(f"x{i}", "number", fill) for i, fill in enumerate(fill_values)])

    @cached_property
    def inputs(self) -> list[str]:
        names = [name for column in self.columns for name in column.inputs]
        return names + [f"(group {i + 1})" if i else "(group)" for i in range(self.group_count)]

    @cached_property
    def slices(self) -> list[slice]:
        """The slice of the input matrix for each column."""
        ends = np.cumsum([0, *(len(column.inputs) for column in self.columns)]).tolist()
        return list(map(slice, ends[:-1], ends[1:], strict=True))

    @cached_property
    def is_numeric(self) -> bool:
        return all(column.kind == "number" for column in self.columns)

    @cached_property
    def is_identity(self) -> bool:
        """Whether the input matrix equals the table."""
        wraps_longitude = self.coordinates and self.coordinates.sphere
        return self.is_numeric and len(self.inputs) == len(self.columns) and not wraps_longitude

    @cached_property
    def geography(self) -> Geography | None:
        if not (coordinates := self.coordinates):
            return None
        starts = {
            column.name: input_slice.start
            for column, input_slice in zip(self.columns, self.slices, strict=True)
        }
        return Geography(
            [starts[name] for name in coordinates.names], coordinates.sphere, coordinates.is_global
        )

    @property
    def time_input(self) -> int | None:
        """The index of the input that most likely measures time, by its type or else its name."""
        ranks = [rank_as_time(column) for column in self.columns]
        return self.slices[int(np.argmax(ranks))].start if any(ranks) else None

    @property
    def categorical(self) -> list[int]:
        """The indices of the inputs that only a `Categorical` kernel accepts."""
        pairs = zip(self.columns, self.slices, strict=True)
        indices = [
            input_slice.start
            for c, input_slice in pairs
            if isinstance(c, CategoricalColumn) and c.embedding is None
        ]
        return [*indices, *range(len(self.inputs) - self.group_count, len(self.inputs))]

    @property
    def notes(self) -> list[str]:
        unused = [f"{c.name!r} ({c.reason})" for c in self.columns if isinstance(c, UnusedColumn)]
        count = format_count(len(unused), "column")
        return [
            *([f"Left out {count}: {', '.join(unused)}."] if unused else []),
            *self.column_notes,
        ]

    def encode_table(self, X: Sheet | Array, *, training: bool = False) -> Array:
        """Return the input matrix. Unless `training`, values that cannot be encoded are NaN."""
        if not isinstance(X, np.ndarray):
            X = X.like(self.schema)
            values = [
                _extract_values(X.typed(c.name, c.kind), c.kind) if c.inputs else None
                for c in self.columns
            ]
            return self._build_matrix(values, len(X), training)
        if not self.is_numeric:
            raise ValueError("X must be a data frame, because the model has non-numeric columns")
        if self._missing_sentinels:
            X = np.where(np.isin(X, self._missing_sentinels), np.nan, X)
        return (
            X
            if self.is_identity and not training
            else self._build_matrix(list(X.T), len(X), training)
        )

    def encode_records(self, frame: Any, *, training: bool) -> Array | None:
        """Encode a short pandas `frame` of the training columns; None if it needs parsing."""
        if (
            self._missing_sentinels
            or self.has_units
            or (values := read_records(frame, self.columns)) is None
        ):
            return None
        return self._build_matrix(values, len(frame), training)

    @cached_property
    def _missing_sentinels(self) -> list[float]:
        """The numeric sentinels for missing values in the training table."""
        return numbers_among(
            list({code for column_format in self.schema.values() for code in column_format.missing})
        )

    @cached_property
    def has_units(self) -> bool:
        return any(column_format.unit for column_format in self.schema.values())

    def check_categories(self, sheet: Sheet) -> None:
        """Raise ValueError if an embedded column of `sheet` has a category unseen in training."""
        for column in self.columns:
            if isinstance(column, CategoricalColumn) and column.embedding is not None:
                strings, codes = _extract_values(
                    sheet.like(self.schema).typed(column.name, "category"), "category"
                )
                if len(unseen := codes[column.find_indices(strings)[codes] < 0]):
                    raise ValueError(
                        f"column {column.name!r} has the new category {strings[unseen[0]]!r}, "
                        "which partial_fit cannot add; call fit on all the rows"
                    )

    @cached_property
    def _used_columns(self) -> list[tuple[int, Any, int]]:
        """The index of each column that has inputs, the column, and its first input's index."""
        return [(i, c, self.slices[i].start) for i, c in enumerate(self.columns) if c.inputs]

    def _build_matrix(self, values: list[Any], n_rows: int, training: bool) -> Array:
        shape = n_rows, len(self.inputs)
        require_memory(8.0 * n_rows * shape[1], f"a table of {n_rows:,} rows", "use fewer rows")
        X = np.empty(shape)

        def fill_column(entry: tuple[int, Any, int]) -> None:
            position, column, start = entry
            if values[position] is not None:
                inputs = column.encode_values(values[position], training=training)
                for index, encoded in enumerate(inputs, start):
                    X[:, index] = encoded

        map_columns(fill_column, self._used_columns, n_rows)
        geography = self.geography
        if (
            geography
            and geography.sphere
            and (is_invalid := np.abs(X[:, geography.columns[1]]) > 90).any()
        ):
            raise ValueError(
                f"{self.inputs[geography.columns[1]]!r} is a latitude, but {is_invalid.sum():,} "
                "values lie beyond 90 degrees, "
                f"such as {X[is_invalid, geography.columns[1]][0]:g}"
            )
        return self.assign_new_groups(X)

    def build_imputed_rows(self, sample: Array, rng: np.random.Generator) -> Array:
        """Return `_IMPUTED_ROWS` rows of `sample`'s quantiles, permuted independently per column.

        A single-input numeric column gets midpoints of sample values, so that no row is disclosed.
        """
        ordered = np.sort(sample, axis=0)
        quantile_indices = (np.arange(_IMPUTED_ROWS) + 0.5) / _IMPUTED_ROWS * (len(sample) - 1)
        low, high = (
            (np.maximum(quantile_indices - 1, 0)).astype(int),
            np.ceil(quantile_indices).astype(int),
        )
        rows: Array = (ordered[low] + ordered[high]) / 2
        for column, input_slice in zip(self.columns, self.slices, strict=True):
            if column.inputs and (column.kind == "category" or column.inputs[1:]):
                rows[:, input_slice] = sample[
                    np.lexsort(sample[:, input_slice].T[::-1])[high], input_slice
                ]
            rows[:, input_slice] = rows[rng.permutation(_IMPUTED_ROWS), input_slice]
        return rows

    def bind_kernel(self, kernel: Kernel) -> Kernel:
        """Bind a user's `kernel` to the inputs.

        A term without `columns` gets all the inputs of its type, numeric or categorical. Any
        remaining categorical inputs then multiply the kernel, so that no column is ignored.
        """
        categorical_inputs, names = self.categorical, self.inputs
        if geography := self.geography:
            kernel = geography.apply_to_kernel(kernel, len(names), categorical_inputs)
        has_default_columns = any(
            term.columns is None and term.reads_inputs for term in kernel.get_terms()
        )
        if categorical_inputs:
            numeric_inputs = [i for i in range(len(names)) if i not in categorical_inputs]
            kernel = kernel.replace_parameters(
                {"columns": categorical_inputs if term.is_categorical else numeric_inputs}
                if term.columns is None and term.reads_inputs
                else {}
                for term in kernel.get_terms()
            )
        kernel, unused_inputs = kernel.bind_columns(len(names), names), set(categorical_inputs)
        for term in kernel.get_terms() if categorical_inputs else ():
            term_inputs = set(categorical_inputs).intersection(term.columns or ())
            if term_inputs and not term.is_categorical:
                raise ValueError(
                    f"column {names[term_inputs.pop()]!r} holds categories, which "
                    f"{type(term).__name__} cannot read; use kernels.Categorical for it"
                )
            unused_inputs -= term_inputs
        if unused_inputs and has_default_columns:
            return kernel * Categorical(
                variance=1.0, columns=sorted(unused_inputs), fixed="variance"
            )
        return kernel
