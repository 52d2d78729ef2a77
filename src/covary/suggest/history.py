"""The runs of a campaign so far, with their results."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from covary.compute import Array
from covary.core.settings import check_range
from covary.io.frames import as_sheet, is_frame
from covary.suggest.outcomes import FAILED, Outcome, by_name, result_of

MOST_RUNS = 5000


class Table(NamedTuple):
    """(runs, outcomes) results, with NaN for none, and known error variances; and who `failed`.

    A run that diverged counts as failed, and has no results.
    """

    y: Array
    variances: Array
    failed: Array


def _listed(given: Any, names: Sequence[str]) -> list[Any]:
    """Return one entry for each run."""
    if is_frame(given):
        sheet = as_sheet(given)
        return list(sheet.table.rename_columns(sheet.names).to_pylist())
    if isinstance(row := by_name(given), dict) and set(row) & set(names):
        return [row]
    if isinstance(given, Mapping | str) or not np.iterable(given):
        return [given]
    return list(given)


class History:
    """`done` says which runs have some result. `version` changes whenever the results do."""

    def __init__(self, outcomes: Sequence[Outcome], n_variables: int) -> None:
        self.outcomes, self._names = outcomes, [own.name for own in outcomes]
        self.codes = np.empty((0, n_variables))
        self.results: list[Any] = []
        self._variances = np.empty((0, len(outcomes)))
        self.version = object()
        self._tabulate()

    def _numbers(self, results: Sequence[Any]) -> Array:
        empty = [None] * len(self._names)
        rows = [
            list(r.values()) if type(r) is dict else [r] if type(r) is float else empty
            for r in results
        ]
        return np.array(rows, dtype=float).reshape(-1, len(empty))

    def _tabulate(self) -> None:
        y = self._numbers(self.results)
        failed = np.array([r == FAILED for r in self.results], dtype=bool)
        for outcome, column in zip(self.outcomes, y.T, strict=True):
            failed |= outcome.diverged(column)
        y[failed] = np.nan
        self.table = Table(y, self._variances, failed)
        self.done = ~failed & np.array([r is not None for r in self.results], dtype=bool)
        self.labels = [r for r in self.results if isinstance(r, str | bool) and r != FAILED]

    @property
    def waiting(self) -> Array:
        """Which runs are under way."""
        return np.asarray(~self.done & ~self.table.failed)

    @property
    def within_limits(self) -> Array:
        """Which runs have every result, and met every limit."""
        low, high = np.transpose([(own.low, own.high) for own in self.outcomes])
        return np.asarray(((low <= self.table.y) & (self.table.y <= high)).all(axis=1))

    def _known_variances(self, y_std: Any, count: int) -> Array:
        if y_std is None:
            return np.zeros((count, len(self._names)))
        try:
            listed = (
                [[y_std] * len(self._names)]
                if isinstance(y_std, Real) and self._names[1:]
                else _listed(y_std, self._names)
            )
            std = np.nan_to_num(
                self._numbers([result_of(own, self._names) for own in listed]), posinf=-1
            )
        except ValueError as error:
            raise ValueError(f"y_std is laid out as the results are, and {error}") from None
        if len(std) not in (1, count) or (std < 0).any():
            raise ValueError("y_std must be finite and not negative, for each run or for all")
        return np.broadcast_to(std**2, (count, len(self._names)))

    def record(self, codes: Array, given: Any, y_std: Any) -> None:
        """A result completes an earlier run at the same settings that is waiting for it."""
        results = [result_of(own, self._names) for own in _listed(given, self._names)]
        if len(results) != len(codes):
            raise ValueError(f"there are {len(codes):,} runs, but {len(results):,} results")
        variances = self._known_variances(y_std, len(codes))
        told = (r for r in (*self.results, *results) if r is not None and r != FAILED)
        kinds = {isinstance(r, str | bool): r for r in told}
        if True in kinds and (False in kinds or self.outcomes[0].goal != "explore"):
            raise ValueError(
                f"the result {kinds[True]!r} is not a number or 'failed'; "
                "labels go with goal 'explore', and not with numbers"
            )
        merged, waiting = list(self.results), dict[bytes, list[int]]()
        for i, old in enumerate(merged):
            if old is None or (type(old) is dict and None in old.values()):
                waiting.setdefault(bytes(self.codes[i]), []).append(i)
        places = []
        for run, result in zip(codes, results, strict=True):
            same = waiting.get(bytes(run), [])
            if (place := next((i for i in same if _completes(result, merged[i])), None)) is None:
                place = len(merged)
                merged.append(result)
            else:
                same.remove(place)
                merged[place] = _completed(merged[place], result)
            places.append(place)
        check_range("the number of runs", len(merged), 0, MOST_RUNS, "[]")
        self.codes = np.vstack(
            [self.codes, codes[np.array(places, dtype=int) >= len(self.results)]]
        )
        self._variances = np.pad(self._variances, ((0, len(merged) - len(self.results)), (0, 0)))
        self._variances[places] = np.maximum(self._variances[places], variances)
        self.results = merged
        if any(own is not None for own in results):
            self.version = object()
        self._tabulate()

    def has_variety(self, fewest: int) -> bool:
        """Whether every goal has that many results, and some outcome's are not all equal."""
        if self.labels:
            return len(self.labels) >= fewest and len(set(self.labels)) > 1
        columns = [own[~np.isnan(own)] for own in self.table.y.T]
        goals = (
            len(own)
            for own, outcome in zip(columns, self.outcomes, strict=True)
            if outcome.goal is not None
        )
        return min(goals) >= fewest and any(len(own) and np.ptp(own) > 0 for own in columns)

    def replicates_differ(self) -> bool | None:
        """Whether runs at the same settings have had different results; None if there are none."""
        keys = [bytes(run) for run in self.codes[self.done]]
        if len(set(keys)) == len(keys):
            return None
        return len(set(zip(keys, map(bytes, self.table.y[self.done]), strict=True))) > len(
            set(keys)
        )


def _completes(new: Any, old: Any) -> bool:
    if type(old) is not dict or type(new) is not dict:
        return old is None or new is not None
    return all(value is None or new[name] in (None, value) for name, value in old.items())


def _completed(old: Any, new: Any) -> Any:
    if type(old) is not dict or type(new) is not dict:
        return new
    return {name: new[name] if value is None else value for name, value in old.items()}
