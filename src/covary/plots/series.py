"""Pictures of a `Forecaster`."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from covary.forecast.backtest import Backtest
from covary.plots.canvas import ACCENT, GREY, axes, band, label_x, legend, plain

_FEWEST_ROWS = 120


def forecast(
    model: Any, horizon: int, ax: Axes | None = None, *, history: int | None = None
) -> Axes:
    """Draw the forecast with its 95% band, after the last `history` rows."""
    future, ax = model.forecast(horizon), axes(ax)
    recent = slice(-(history or max(4 * horizon, _FEWEST_ROWS)), None)
    ax.plot(model.times_[recent], model.y_[recent], color=GREY, linewidth=1, label="Data")
    band(ax, future["time"], future["mean"], future["lower"], future["upper"], "Forecast")
    if horizon == 1:
        ax.vlines(future["time"], future["lower"], future["upper"])
        ax.plot(future["time"], future["mean"], "o")
    label_x(ax, " ", future["time"])
    return legend(ax)


def component(model: Any, name: str, ax: Axes | None = None, *, times: Any = None) -> Axes:
    """Draw one of `model.components(times)`, with its 95% band."""
    components, ax = model.components(times), axes(ax, 2.6)
    if name not in components:
        raise ValueError(f"there is no component {name!r}; there are {', '.join(components)}")
    own = components[name]
    band(ax, own["time"], own["mean"], own["lower"], own["upper"])
    label_x(ax, " ", own["time"])
    label = plain(name.capitalize())
    ax.set_ylabel(f"{label} (factor)" if model.log_ and name != "trend" else label)
    return ax


def backtest(result: Backtest, ax: Axes | None = None) -> Axes:
    """Draw the forecast from each origin of `model.backtest(horizon)`, over what happened."""
    own, ax = result.columns, axes(ax)
    if "series" in own:
        raise ValueError("this backtest is of several series; draw that of model.series_[name]")
    times, first = np.unique(own["time"], return_index=True)
    ax.plot(times, own["observed"][first], color=GREY, linewidth=1, label="Data")
    for origin in np.unique(own["origin"]):
        time, mean, lower, upper = (
            own[c][own["origin"] == origin] for c in ("time", "mean", "lower", "upper")
        )
        ax.fill_between(time, lower, upper, color=ACCENT, alpha=0.15, linewidth=0)
        marker = "." if len(time) < 3 else ""
        label = None if origin else "Forecasts, with 95% bands"
        ax.plot(time, mean, color=ACCENT, linewidth=1, marker=marker, label=label)
    label_x(ax, " ", times)
    return legend(ax)
