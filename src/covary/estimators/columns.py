"""The encodings of numeric and unused columns, and the detection of identifier columns."""

import math
import re
from dataclasses import dataclass

import numpy as np

from covary.compute import Array
from covary.estimators.coordinates import contains_word, wrap_longitudes
from covary.estimators.levels import CategoricalColumn
from covary.estimators.text import TextColumn

_CYCLE_DAYS = {"day": 1.0, "week": 7.0, "year": 365.2425}
# In ascending order of rank: beside a year, a month is only a season.
_TIME_WORDS = (
    "times?",
    "days?",
    "weeks?(of)?",
    "months?",
    "quarter",
    "visit|wave|period",
    "year|yr",
    "date",
)
_ID_NAME_PATTERN = re.compile(
    r"(?i:(.*[ _.-])?(id|uuid)|unnamed: 0|column 1"
    r"|(row|index|key|no|nr|serial|record|s/n|#)\.?([ _]?(no|num|number)\.?)?)|.*[a-z]I[dD]"
)


@dataclass(frozen=True)
class NumericColumn:
    """A column of numbers, times in days since 1970, or durations in seconds.

    Attributes
    ----------
    fill_value : the value imputed for missing values in training.
    has_missing_indicator : whether an additional input marks the missing values.
    cycles : the calendar cycles, each of which adds a cosine and a sine input.
    min_longitude : for longitudes, the lower bound of the interval that they are wrapped to.
    """

    name: str
    kind: str
    fill_value: float
    has_missing_indicator: bool = False
    cycles: tuple[str, ...] = ()
    min_longitude: float | None = None

    @classmethod
    def from_values(
        cls, name: str, kind: str, values: Array, weights: Array | None, *, expand: bool
    ) -> NumericColumn:
        """Fit the encoding to `values`. With `expand`, it may produce more than one input."""
        observed = values[~np.isnan(values)] if np.isnan(values.sum()) else values
        subsample = slice(None, None, max(1, len(observed) // 10_000))
        weights = None if weights is None else weights[~np.isnan(values)][subsample]
        cycles = tuple(
            cycle
            for cycle, days in (_CYCLE_DAYS.items() if expand and kind == "time" else ())
            if np.ptp(observed) >= 1.2 * days > 3.6 * np.median(np.diff(np.unique(observed)))
        )
        fill = float(np.average(observed[subsample], weights=weights)) if len(observed) else 0.0
        return cls(name, kind, fill, expand and len(observed) < len(values), cycles)

    @property
    def inputs(self) -> list[str]:
        cycle_names = [
            f"{self.name} ({function} {c})" for c in self.cycles for function in ("cos", "sin")
        ]
        return [
            self.name,
            *cycle_names,
            *([f"{self.name} (empty)"] if self.has_missing_indicator else []),
        ]

    def encode_values(self, values: Array, *, training: bool) -> list[Array]:
        """Return one array per input.

        Missing values stay NaN only outside `training`, in a column without a missing indicator.
        """
        if self.min_longitude is not None:
            values = wrap_longitudes(values, self.min_longitude)
        if not (training or self.has_missing_indicator or self.cycles):
            return [values]
        is_missing = np.isnan(values) if training or self.has_missing_indicator else None
        if is_missing is not None and is_missing.any():
            values = np.where(is_missing, self.fill_value, values)
        angles = [values * (2 * math.pi / _CYCLE_DAYS[cycle]) for cycle in self.cycles]
        cycle_features = [function(angle) for angle in angles for function in (np.cos, np.sin)]
        return [
            values,
            *cycle_features,
            *([is_missing] if is_missing is not None and self.has_missing_indicator else []),
        ]


@dataclass(frozen=True)
class UnusedColumn:
    """A column that the model drops, and the `reason`."""

    name: str
    reason: str
    kind: str = "unused"

    @property
    def inputs(self) -> list[str]:
        return []


Column = NumericColumn | CategoricalColumn | TextColumn | UnusedColumn


def rank_as_time(column: Column) -> int:
    """Return a higher rank for a likelier measure of time, and 0 for a column that is none."""
    if column.kind != "number":
        return len(_TIME_WORDS) + 1 if column.kind == "time" else 0
    ranks = (rank for rank, word in enumerate(_TIME_WORDS, 1) if contains_word(word, column.name))
    return max(ranks, default=0)


def is_numeric_identifier(name: str, values: Array) -> bool:
    """Whether `values` are row IDs. Unique integers may be years, so `name` must match too."""
    if not _ID_NAME_PATTERN.fullmatch(name) or len(values) < 5:
        return False
    return bool((values == np.round(values)).all()) and len(np.unique(values)) == len(values)


def has_precision_loss(values: Array) -> bool:
    """Whether most `values` are within 2 ULPs of the next in float32, as Unix times are."""
    distinct = np.unique(values[:10_000][np.isfinite(values[:10_000])]).astype(np.float32)
    return bool(
        len(distinct) > 2 and np.mean(np.diff(distinct) <= 2 * np.spacing(abs(distinct[1:]))) > 0.5
    )


def is_string_identifier(categories: list[str], codes: Array) -> bool:
    return len(codes) >= 5 and len(categories) > 0.95 * len(codes)
