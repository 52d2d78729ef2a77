"""Training data, and conversion of user input to float arrays."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from covary.compute import Array
from covary.compute.dispatch import to_device
from covary.compute.threads import map_parallel, take_rows

ProgressCallback = Callable[[str, int, int | None], None]
FULL_PASS_STAGE = "Passing over all rows"
_ROWS_PER_BLOCK = 200_000
_MAX_COLUMNS = 10_000
_DEFAULTS = 0.0, 0.0, 1.0, 1.0, 1.0, 1.0, 0.0  # What each optional array of a `Dataset` stands for.


def ignore_progress(stage: str, completed: int, total: int | None) -> None:
    """A `ProgressCallback` that does nothing."""


def check_column_count(n_columns: int) -> None:
    if n_columns > _MAX_COLUMNS:
        raise ValueError(f"there are {n_columns:,} columns, and the maximum is {_MAX_COLUMNS:,}")


def add_elementwise(left: list[Any], right: list[Any]) -> list[Any]:
    """Add two lists elementwise; an empty list is treated as zeros."""
    return [a + b for a, b in zip(left, right, strict=True)] if left and right else left or right


@dataclass(frozen=True)
class Shuffle:
    """A job that groups rows by key. Its functions may run on several threads at once.

    Attributes
    ----------
    assign : from a block of rows to a matrix of `width` columns, and a key for each of its rows.
    reduce : from the matrix rows of one key, in any order, to a result.
    consume : takes a key and its result. Unlike the others, it always runs in this process.
    key_count : keys are integers below it.
    """

    assign: Callable[[Dataset], tuple[Array, Array]]
    reduce: Callable[[Array], Any]
    consume: Callable[[int, Any], None]
    key_count: int
    width: int


@dataclass(frozen=True)
class Dataset:
    """Inputs with their targets.

    Attributes
    ----------
    X : (rows, columns) array
    y : (rows, targets) array
    known_variance : (rows,) array, optional
        Each row's known error variance, which is added to the noise variance.
    offset : (rows, targets) array, optional
        The prior mean, for likelihoods where it cannot be subtracted from `y`.
    weight : (rows,) array, optional
        The exponent of each row's likelihood.
    exposure : (rows,) array, optional
        The number of units that each target is summed over. The likelihood converts it to `offset`
        or `precision`, and methods read only those.
    precision : (rows,) array, optional
        Each row's divisor of the additive noise variance.
    copies : (rows,) array, optional
        The number of observations that share each row's `weight`. By default, that weight.
    censoring : (rows,) array, optional
        1 where the value is above `y`, −1 where it is below, and 0 where it was observed.
    """

    X: Array
    y: Array
    known_variance: Array | None = None
    offset: Array | None = None
    weight: Array | None = None
    exposure: Array | None = None
    precision: Array | None = None
    copies: Array | None = None
    censoring: Array | None = None

    def __len__(self) -> int:
        return len(self.X)

    def get_arrays(self) -> list[Array | None]:
        return [
            self.X,
            self.y,
            self.known_variance,
            self.offset,
            self.weight,
            self.exposure,
            self.precision,
            self.copies,
            self.censoring,
        ]

    def __getitem__(self, index: slice | Array) -> Dataset:
        def select_rows(array: Any) -> Any:
            if array is None:
                return None
            return array[index] if isinstance(index, slice) else take_rows(array, index)

        return Dataset(*map(select_rows, self.get_arrays()))

    def replace_targets(self, y: Array, known_variance: Array | None) -> Dataset:
        return Dataset(self.X, y, known_variance, *self.get_arrays()[3:])

    def to_device(self) -> Dataset:
        """Return a copy whose arrays are on the active device."""
        arrays: Any = (array if array is None else to_device(array) for array in self.get_arrays())
        return Dataset(*arrays)

    def apply_weights(self, values: Array) -> Array:
        """Multiply `values`, of shape (rows, ...), by the row weights."""
        if self.weight is None:
            return values
        weighted: Array = self.weight.reshape(-1, *[1] * (values.ndim - 1)) * values
        return weighted

    @property
    def row_weights(self) -> Array:
        """A (rows,) copy of `weight`, or ones if there is none."""
        return self.apply_weights(np.ones(len(self)))

    @property
    def total_weight(self) -> float:
        return len(self) if self.weight is None else len(self) * float(self.weight.mean())

    @property
    def copy_counts(self) -> Array:
        """The number of observations in each row, of which leave-one-out removes one."""
        if self.copies is not None:
            return self.copies
        return np.ones(len(self.X)) if self.weight is None else np.maximum(self.weight, 1.0)

    @property
    def is_observed(self) -> Array:
        """The (rows,) mask of targets that are not censored."""
        return np.ones(len(self.X), bool) if self.censoring is None else self.censoring == 0

    def divide_weights(self, unit_weight: float | None) -> Dataset:
        if unit_weight is None:
            return self
        weight = self.apply_weights(np.full(len(self), 1 / unit_weight))
        return replace(self, weight=weight, copies=self.copy_counts)

    @cached_property
    def relative_noise_variance(self) -> Array:
        """Each row's multiplier of the noise variance: 1 / (weight · precision)."""
        factor = np.ones(len(self.X))
        for divisor in (self.weight, self.precision):
            if divisor is not None:
                factor /= divisor
        return factor

    @cached_property
    def _cumulative_weight(self) -> Array:
        return np.cumsum(self.row_weights)

    def sample_batch(self, size: int, rng: np.random.Generator) -> Dataset:
        """Return a minibatch. If duplicates would be rare, sample with replacement for speed."""
        if 20 * size > len(self):
            return self.sample(size, rng)
        if self.weight is None:
            return self[rng.integers(len(self), size=size)]
        # Sampling in proportion to `weight` reduces the gradient variance from large weights.
        total = self._cumulative_weight[-1]
        batch = self[self._cumulative_weight.searchsorted(total * rng.random(size))]
        return replace(batch, weight=np.full(size, total / len(self)))

    def sample(self, size: int, rng: np.random.Generator) -> Dataset:
        """Sample `size` rows without replacement, or return all rows if `size >= len(self)`."""
        return self if size >= len(self) else self[rng.choice(len(self), size, replace=False)]

    def sum_over_blocks(
        self, function: Callable[[Dataset], list[Any]], progress: ProgressCallback | None = None
    ) -> list[Any]:
        """Apply `function` to each block of rows, and sum its results elementwise."""
        total: list[Any] = []
        for start in range(0, len(self), _ROWS_PER_BLOCK):
            if progress:
                progress(FULL_PASS_STAGE, start, len(self))
            total = add_elementwise(total, function(self[start : start + _ROWS_PER_BLOCK]))
        return total

    def map_blocks[Result](
        self, function: Callable[[Dataset], Result], progress: ProgressCallback = ignore_progress
    ) -> list[Result]:
        """Return `function` of each block of rows, in order."""
        return [function(self)]

    def run_shuffle(self, shuffle: Shuffle, progress: ProgressCallback = ignore_progress) -> None:
        matrix, keys = shuffle.assign(self)
        map_parallel(
            lambda key: shuffle.consume(key, shuffle.reduce(matrix[keys == key])),
            np.unique(keys).tolist(),
        )

    @property
    def in_memory_sample(self) -> Dataset:
        """The rows that are in memory: all of them, or a uniform sample for a `Stream`."""
        return self

    def map_rows(self, function: Callable[[Dataset], Dataset]) -> Dataset:
        """Apply `function`, which must transform each row independently of the others."""
        return function(self)

    def concatenate_rows(self, other: Dataset) -> Dataset:
        """Return these rows followed by those of `other`."""
        return Dataset.from_blocks([self, other])

    @staticmethod
    def from_blocks(blocks: Sequence[Dataset]) -> Dataset:
        def concatenate_field(arrays: Sequence[Array | None], default: float) -> Array | None:
            if all(array is None for array in arrays):
                return None
            pairs = zip(arrays, blocks, strict=True)
            return np.concatenate([np.full(len(b), default) if a is None else a for a, b in pairs])

        fields = zip(*(block.get_arrays() for block in blocks), strict=True)
        arrays: Any = map(concatenate_field, fields, (0.0, 0.0, *_DEFAULTS), strict=True)
        rows = Dataset(*arrays)
        if rows.copies is None:
            return rows
        return replace(rows, copies=np.concatenate([block.copy_counts for block in blocks]))

    def to_matrix(self) -> Array:
        """Return the inputs, the one target and every optional array, as columns."""
        optional = zip(
            replace(self, copies=self.copy_counts).get_arrays()[2:], _DEFAULTS, strict=True
        )
        columns = [np.full(len(self), default) if a is None else a for a, default in optional]
        return np.column_stack([self.X, self.y, *columns])

    @staticmethod
    def from_matrix(matrix: Array, input_count: int) -> Dataset:
        """Invert `to_matrix`."""
        y, *columns = matrix[:, input_count:].T.copy()
        pairs = zip(columns, _DEFAULTS, strict=True)
        optional = [None if (column == default).all() else column for column, default in pairs]
        rows = Dataset(matrix[:, :input_count].copy(), y[:, None], *optional)
        offset = None if rows.offset is None else rows.offset[:, None]
        return replace(rows, offset=offset, copies=columns[-2])


def fill_masked(values: Any) -> Any:
    """Fill a masked array's masked entries with NaN, NaT or None; return other input unchanged."""
    if not isinstance(values, np.ndarray) or not hasattr(values, "mask"):
        return values
    data, mask = np.ma.getdata(values), np.ma.getmaskarray(values)
    if not mask.any():
        return data
    if data.dtype.kind in "mM":
        return np.where(mask, np.array("NaT", data.dtype), data)
    return np.where(mask, np.nan if data.dtype.kind in "biuf" else None, data)  # type: ignore[arg-type]


def convert_durations(values: Any) -> Any:
    """Apply `fill_masked` to `values`, and convert durations to float seconds."""
    values = fill_masked(values)
    if re.match(
        "timedelta|duration", str(getattr(values, "dtype", getattr(values, "type", ""))), re.I
    ):
        return np.asarray(values) / np.timedelta64(1, "s")
    return values


def to_float_array(values: Any) -> Array:
    return np.asarray(convert_durations(values), dtype=float)


def validate_row_values(name: str, row_values: Any, n_rows: int) -> Array:
    """Return `sample_weight` or `exposure` as (rows,) floats. Only a weight may be zero."""
    values = to_float_array(row_values)
    if values.shape not in ((), (n_rows,)):
        raise ValueError(f"{name} must be a scalar, or have shape ({n_rows},), not {values.shape}")
    values = np.broadcast_to(values, n_rows).copy()
    in_range = values > 0 if name == "exposure" else values >= 0
    if (is_invalid := ~(in_range & np.isfinite(values))).any():
        constraint = "positive" if name == "exposure" else "not negative"
        raise ValueError(
            f"{name} must be finite and {constraint}, but {is_invalid.sum():,} values are not, "
            f"such as {values[is_invalid][0]:g}"
        )
    return values


def combine_censoring(censored: Any, from_cells: Array | None, y: Array) -> Array:
    """Return the censoring of the (rows, targets) `y`, from an argument and from its own cells."""
    if isinstance(censored, str):
        raise ValueError("censored can be a column name only where y is one too")
    flags = to_float_array(0.0 if censored is None else censored)
    if flags.shape not in ((), y.shape[:1], y.shape):
        raise ValueError(f"censored must have shape {y.shape[:1]}, or that of y, not {flags.shape}")
    flags = np.where(np.isnan(y), 0.0, np.broadcast_to(flags.T, y.shape[::-1]).T)
    if (is_invalid := ~np.isin(flags, (-1, 0, 1))).any():
        raise ValueError(
            "censored must be 0 (observed), 1 (the value is above y) or -1 (it is below), but "
            f"{is_invalid.sum():,} values are not, such as {flags[is_invalid][0]:g}"
        )
    if from_cells is not None and (is_opposed := flags * from_cells < 0).any():
        raise ValueError(f"censored contradicts the < or > of {is_opposed.sum():,} targets")
    return flags if from_cells is None else np.where(flags == 0, from_cells, flags)
