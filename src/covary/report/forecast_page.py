"""The report on a forecast."""

from functools import partial
from pathlib import Path

import numpy as np

from covary import plots
from covary.forecast.backtest import Backtest
from covary.forecast.forecaster import Forecaster
from covary.inspection.tables import score_table
from covary.report.page import Section, Table, picture, write_page

_POINTS, _MOST_SERIES = 600, 6
_wide = partial(picture, width=6.2)


def write_forecast_report(
    path: Path, model: Forecaster, target: str, horizon: int, backtest: Backtest | None
) -> None:
    several = list(model.series_.items())[:_MOST_SERIES]
    ahead = [
        (picture if several else _wide)(
            partial(plots.forecast, own, horizon), f"{name}: the next {horizon:,} steps."
        )
        for name, own in several or [(target, model)]
    ]
    details, count = model.summary() if several else "", len(model.series_)
    prose = (
        f"These are the first {len(several)} of {count:,} series." if count > len(several) else ""
    )
    sections = [Section("The forecast", prose, pictures=ahead, details=details)]
    if backtest:
        prose = "Forecasts from earlier starting points, by a model that had seen only their past."
        past = (
            []
            if several
            else [_wide(partial(plots.backtest, backtest), "Each stretch is one forecast.")]
        )
        sections.append(
            Section(
                "How well it would have done",
                prose,
                [Table("", score_table(backtest.scores))],
                past,
            )
        )
    if not several:
        sections.append(_components(model, horizon))
    write_page(path, f"Forecasting {target}", [backtest.verdict] if backtest else [], sections)


def _components(model: Forecaster, horizon: int) -> Section:
    first, parts = int(model.calendar_.steps(model.times_[:1])[0]), []
    for name in model.components(model.times_[-1:]):
        # A season shows its last few cycles, and the trend the whole series.
        shown = -first if name == "trend" else int(3 * model.seasons_.get(name, max(40, horizon)))
        steps = np.unique(
            np.linspace(
                max(first, -shown), 0 if name in model.seasons_ else horizon, _POINTS
            ).astype(int)
        )
        draw = partial(plots.component, model, name, times=model.calendar_.times(steps))
        parts.append(_wide(draw, f"The {name} component, with its 95% band.", 2.2))
    return Section("What the series is made of", pictures=parts, details=model.summary())
