"""Many series from one table: fitted side by side, with the short ones drawing on the long."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
lazy from joblib import Parallel, delayed

from covary.compute import Array
from covary.compute.threads import get_worker_count, map_parallel, use_threads
from covary.core.dataset import ProgressCallback, ignore_progress
from covary.forecast.average import Average
from covary.forecast.design import TREND_PARAMETERS
from covary.forecast.series import Plan, Pooled, Series

_CYCLES_TO_LEND, _CYCLES_TO_STAND_ALONE, _MOST_LENDERS = 2, 3, 200
_SERIES_A_BATCH = 16
_SERIES_WORTH_PROCESSES = 400  # Much of a short series' work holds the GIL.


def _attempts[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], n_threads: int
) -> list[Result | ValueError]:
    def attempt(item: Item) -> Result | ValueError:
        try:
            return work(item)
        except ValueError as error:
            return error

    with use_threads(n_threads):
        return map_parallel(attempt, items)


def each[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], progress: ProgressCallback, stage: str
) -> list[Result | ValueError]:
    """Return the result for each series, or the error that it gave."""
    batches = [items[i : i + _SERIES_A_BATCH] for i in range(0, len(items), _SERIES_A_BATCH)]
    done = (_attempts(work, batch, get_worker_count()) for batch in batches)
    if len(items) >= _SERIES_WORTH_PROCESSES and get_worker_count() > 1:
        tasks = (delayed(_attempts)(work, batch, 1) for batch in batches)
        done = Parallel(get_worker_count(), return_as="generator")(tasks)
    results: list[Result | ValueError] = []
    for own in done:
        results += own
        progress(stage, len(results), len(items))
    return results


def _fitted(
    rows: tuple[Array, Array, Array], plan: Plan, zone: str | None, pooled: Pooled | None
) -> Series:
    return Series.fit(plan, rows[0], zone, rows[1], rows[2], ignore_progress, pooled)


def fit_all(
    plan: Plan,
    times: Array,
    zone: str | None,
    y: Array,
    X: Array,
    rows: Mapping[str, Array],
    progress: ProgressCallback,
) -> dict[str, Series | ValueError]:
    """`rows` holds each series' places in the table."""

    def fit(names: Sequence[str], pooled: Pooled | None) -> dict[str, Series | ValueError]:
        work = partial(_fitted, plan=plan, zone=zone, pooled=pooled)
        items = [(times[rows[name]], y[rows[name]], X[rows[name]]) for name in names]
        return dict(zip(names, each(work, items, progress, "Fitting series"), strict=True))

    fitted, alike = fit(list(rows), None), dict[str, dict[str, Average]]()
    for name, series in fitted.items():
        if isinstance(series, Series) and isinstance(series.model, Average):
            alike.setdefault(f"{series.calendar.kind} {series.calendar}", {})[name] = series.model
    for group in alike.values():
        fitted |= fit(*_short_and_pooled(group))
    return fitted


def _short_and_pooled(models: Mapping[str, Average]) -> tuple[list[str], Pooled | None]:
    """Of some series with one step, return the short ones, and what is usual in the others."""
    designs = {name: model.observed.design for name, model in models.items()}
    lenders = [
        name
        for name, design in designs.items()
        if design.seasons
        and design.length >= _CYCLES_TO_LEND * max(s.period for s in design.seasons)
    ]
    lenders = lenders[:: len(lenders) // _MOST_LENDERS + 1]
    found = Counter(own for name in lenders for own in designs[name].seasons if not own.wanders)
    seasons = sorted(
        (own for own in found if 2 * found[own] > len(lenders)), key=lambda s: s.period
    )
    if not seasons:
        return [], None
    usual = float(np.quantile([designs[name].length for name in lenders], 0.75))
    enough = min(_CYCLES_TO_STAND_ALONE * seasons[-1].period, 0.75 * usual)
    if not (short := [name for name, design in designs.items() if design.length < enough]):
        return [], None
    shares = [
        np.median(
            [models[name].shares_of(own) for name in lenders if own in designs[name].seasons],
            axis=0,
        )
        for own in seasons
    ]
    centre = np.mean(
        [models[name].z[:, :TREND_PARAMETERS].mean(axis=0) for name in lenders], axis=0
    )
    return short, Pooled(seasons, np.concatenate(shares), centre)
