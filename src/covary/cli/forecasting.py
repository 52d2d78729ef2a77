"""`covary forecast`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from covary.cli.outputs import deliver, tell
from covary.cli.printing import table_lines
from covary.compute import Array
from covary.core.settings import check_range
from covary.forecast.backtest import Backtest
from covary.forecast.forecaster import MOST_STEPS, Forecaster
from covary.forecast.series import FEWEST_ROWS_TO_BACKTEST, Columns, joined
from covary.inspection.tables import score_table
from covary.io import cells
from covary.io.reading import read_sheet
from covary.io.schema import Reading
from covary.io.sheets import Sheet
from covary.io.writing import check_outputs, check_writable, with_columns
lazy from covary.report.forecast_page import write_forecast_report


def _shown(times: Array, zone: str | None) -> pa.Array:
    """Times in the plainest type that holds them."""
    if times.dtype.kind == "f":
        whole = (times == np.round(times)).all() and np.abs(times).max() < 2**53
        return pa.array(times.astype(np.int64) if whole else times)
    for unit in ("s",) if zone else ("D", "s"):
        if (times == (coarse := times.astype(f"datetime64[{unit}]"))).all():
            times = coarse
            break
    return (
        pa.array(times).cast(pa.timestamp(np.datetime_data(times.dtype)[0], zone))
        if zone
        else pa.array(times)
    )


def run_forecast(
    data: Path,
    time: str,
    target: str,
    horizon: int,
    by: str | None,
    covariates: str | None,
    output: Path | None,
    periods: tuple[float, ...],
    log: bool | None,
    holidays: str | None,
    likelihood: str,
    fill_gaps: bool,
    components: bool,
    backtest: bool,
    report: Path | None,
    as_json: bool,
    reading: Reading,
) -> None:
    check_range("--horizon", horizon, 1, MOST_STEPS, "[]")
    check_outputs([output, report], [data])
    if output:
        check_writable(output)
    log_scale = "auto" if log is None else log
    model = Forecaster(
        periods=periods or None, log=log_scale, holidays=holidays, likelihood=likelihood
    )
    sheet = read_sheet(data, reading, keep_text=bool(by))
    time, target, by = "+".join(sheet.find_all(time)), sheet.find(target), by and sheet.find(by)
    times, y = sheet.column(time), sheet.floats(target)
    tell(*sheet.notes, *sheet.spelling(target).notes(target))
    if np.isnan(y).all():
        raise ValueError(f"column {target!r} is empty, so there is nothing to forecast")
    if (undated := cells.blank(times.raw(time)) & ~np.isnan(y)).any():
        raise ValueError(
            f"column {time!r} is empty beside a value ({sheet.where(undated)}); fill it in"
        )
    inputs = sheet.find_all(covariates) if covariates else []
    if target in inputs:
        raise ValueError(f"{target!r} is the target, so it cannot be a covariate")
    if not by:
        _check_one_series(sheet.kept(~np.isnan(y)), time, target, inputs)
    model.fit(
        times, y, sheet.typed_table(inputs) if inputs else None, sheet.column(by) if by else None
    )
    table = _table(model, time, by, horizon, fill_gaps, components)
    tell(
        *(
            model.summary().splitlines()
            if by
            else [*model.notes_, *model.summary().splitlines()[:3]]
        )
    )
    tested = _tested(model, horizon, by) if backtest else None
    if tested:
        tell(*table_lines(score_table(tested.scores)), tested.verdict)
    if report:
        write_forecast_report(report, model, target, horizon, tested)
        tell(f"Saved {report}.")
    facts: dict[str, Any] = {"failed": model.failed_}
    if not by:
        facts = {"seasons": model.periods_, "log": model.log_, "kernel": model.kernel_}
    judged = {"backtest": tested and tested.scores, "verdict": tested and str(tested.verdict)}
    deliver([table], output, as_json, **facts, **judged, notes=model.notes_)


def _tested(model: Forecaster, horizon: int, by: str | None) -> Backtest | None:
    longest = max(len(own.y_) for own in (model.series_.values() if by else [model]))
    return model.backtest(horizon) if longest >= FEWEST_ROWS_TO_BACKTEST else None


def _check_one_series(sheet: Sheet, time: str, target: str, inputs: list[str]) -> None:
    """Refuse to pool rows that share a time, if a column names each and they differ much by it."""

    def codes(name: str) -> Array:
        return cells.levels(sheet.column(name).typed(name, "category"))[1].astype(np.int64)

    when, y = codes(time), sheet.floats(target)
    if len(np.unique(when)) > 0.75 * len(y):
        return
    apart = y - (np.bincount(when, y) / np.maximum(np.bincount(when), 1))[when]
    for name in (name for name in sheet.names if name not in (*time.split("+"), target, *inputs)):
        with suppress(pa.ArrowException):
            counts = np.bincount(own := codes(name))
            distinct = len(np.unique(when * len(counts) + own))
            if np.count_nonzero(counts) > len(y) / 3 or distinct < 0.95 * len(y):
                continue
            advice = f"for a forecast of each, say --by {name!r}"
            if np.sum(np.bincount(own, apart) ** 2 / np.maximum(counts, 1)) > 0.5 * apart @ apart:
                raise ValueError(
                    f"column {name!r} names several series; {advice}, or add them up first"
                )
            tell(f"Rows that share a time are pooled. They differ in {name!r}; {advice}.")
            return


def _table(
    model: Forecaster, time: str, by: str | None, horizon: int, fill_gaps: bool, components: bool
) -> Any:
    each = model.series_ if by else {"": model}
    if fill_gaps or components:
        parts = {name: _columns(own, horizon, fill_gaps, components) for name, own in each.items()}
        every = dict.fromkeys(column for own in parts.values() for column in own)
        columns = joined(
            [
                {"series": np.full(len(own["time"]), name, dtype=object)}
                | {column: own.get(column, np.full(len(own["time"]), np.nan)) for column in every}
                for name, own in parts.items()
            ]
        )
    else:
        columns = model.forecast(horizon)
    names, zone = columns.pop("series", None), next(iter(each.values())).calendar_.zone
    keys = ({by: names} if by else {}) | {time: _shown(columns.pop("time"), zone)}
    return with_columns(pa.table(keys), columns, tell)


def _columns(model: Forecaster, horizon: int, fill_gaps: bool, components: bool) -> Columns:
    times = np.concatenate(
        [*([model.fill_gaps()["time"]] if fill_gaps else []), model.future(horizon)]
    )
    columns = model.predict(times)
    for name, own in model.components(times).items() if components else ():
        columns |= {name: own["mean"], f"{name} lower": own["lower"], f"{name} upper": own["upper"]}
    return columns
