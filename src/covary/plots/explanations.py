"""Pictures of what columns do to a prediction. `target` is as in `functions`."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from covary.core.formatting import format_number
from covary.core.settings import check_range
from covary.estimators import shapley
from covary.estimators.background import Background
from covary.inspection import effects
from covary.plots.canvas import ACCENT, GREY, INK, axes, band, label_x, legend, plain
from covary.plots.functions import position, rug, target_name


class Detail(NamedTuple):
    """How many values of a column a curve has, and how many rows stand for all at each."""

    points: int
    rows: int


_FINE, _MOST_STEPS = Detail(40, 200), 10


def effect(
    model: Any, column: str | int, X: Any = None, ax: Axes | None = None, *, target: int | str = -1
) -> Axes:
    """Draw the prediction as one column varies, averaged over rows, with that average's 95% band.

    This is partial dependence. The rows are X, or else the training rows. Categories show their
    twelve commonest levels.
    """
    return draw_effect(
        model, column, Background.from_table(model, X), _FINE, position(model, target), ax
    )


def draw_effect(
    model: Any,
    column: str | int,
    background: Background,
    detail: Detail,
    target: int,
    ax: Axes | None,
) -> Axes:
    grid = effects.grid(model, column, rows := background.X, detail.points)
    few = effects.few_rows(model, [grid], background, detail.rows)
    (mean, _, lower, upper), ax = effects.effect(model, [grid], few, target), axes(ax)
    if grid.column.kind == "category":
        order = np.argsort(mean, kind="stable")
        ax.hlines(range(len(order)), lower[order], upper[order], color=INK, alpha=0.3, linewidth=6)
        ax.plot(mean[order], range(len(order)), "o", color=INK)
        ax.set_yticks(range(len(order)), [plain(level, 20) for level in grid.shown[order]])
        ax.set(
            xlabel=target_name(model, target),
            ylabel=plain(grid.column.name),
            ylim=(-0.5, len(order) - 0.5),
        )
        ax.locator_params(axis="x", nbins=4)
        return ax
    band(ax, grid.shown, mean, lower, upper)
    seen = effects.as_shown(grid.column, rows[:: 1 + len(rows) // 200, grid.run.start])
    rug(ax, seen, marker="|", color="grey", alpha=0.5)
    label_x(ax, grid.column.name, grid.shown)
    ax.set_ylabel(target_name(model, target))
    return ax


def interaction(
    model: Any,
    X: Any = None,
    ax: Axes | None = None,
    *,
    columns: Any = None,
    target: int | str = -1,
) -> Axes:
    """Draw one column's effect at a few usual values of another: by default, the strongest pair."""
    rows, target = (background := Background.from_table(model, X)).X, position(model, target)
    if columns is not None and not len(columns) == len(set(columns)) == 2:
        raise ValueError(f"columns must be two different ones, not {columns!r}")
    if columns is None:
        if not (pairs := effects.interactions(model, rows, target)):
            raise ValueError("plots.interaction needs two columns, besides any coordinates")
        columns = pairs[0][1:]
    return draw_interaction(model, columns, background, Detail(25, 64), target, ax)


def draw_interaction(
    model: Any, columns: Any, background: Background, detail: Detail, target: int, ax: Axes | None
) -> Axes:
    rows = background.X
    grids = [effects.grid(model, name, rows, detail.points) for name in columns]
    first = int(
        max((0, 1), key=lambda i: (grids[i].column.kind != "category", len(grids[i].shown)))
    )
    across, by = grids[first], effects.grid(model, columns[1 - first], rows, 3, usual=True)
    ax, words = axes(ax), across.column.kind == "category"
    x = np.arange(len(across.shown)) if words else across.shown
    few = effects.few_rows(model, [by, across], background, detail.rows)
    curves = effects.average(model, [by, across], few, target)
    for value, curve, color in zip(by.shown, curves, (INK, ACCENT, GREY), strict=False):
        ax.plot(x, curve, "o" if words else "-", color=color, label=_short(value))
    label_x(ax, across.column.name, x)
    if words:
        ax.set_xticks(
            x, [plain(level, 10) for level in across.shown], rotation=90 if len(x) > 4 else 0
        )
    ax.set_ylabel(target_name(model, target))
    return legend(ax, plain(by.column.name))


def _short(value: Any) -> str:
    """Matplotlib leaves a label that starts with an underscore out of the key, hence the space."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[D]")
    return " " + plain(format_number(value) if isinstance(value, float) else value, 12)


def waterfall(
    model: Any, X: Any, ax: Axes | None = None, *, row: int = 0, target: int | str | None = None
) -> Axes:
    """Draw how the columns take one row of X from the baseline to its prediction.

    By default that is of the last target, or of the second class; among more, of the row's own.
    """
    check_range("row", row, 0, len(inputs := model.encode(X)) - 1, "[]")
    explained = shapley.compute_column_contributions(model, inputs[[row]], None)
    if target is None:
        many = len(getattr(model, "classes_", ())) > 2
        target = int(np.argmax(sum(explained.values()))) if many else -1
    target = position(model, target)
    baseline, *values = (own[0, target] for own in explained.values())
    order = np.argsort(-np.abs(values), kind="stable")
    shown, rest = np.split(order, [_MOST_STEPS if len(order) > _MOST_STEPS + 1 else len(order)])
    names, steps = [plain(model.column_names_[i], 24) for i in shown], [values[i] for i in shown]
    if len(rest):
        names, steps = [*names, f"{len(rest):,} others"], [*steps, sum(values[i] for i in rest)]
    ends, ax = baseline + np.cumsum([0, *steps]), axes(ax, 1.6 + 0.32 * len(steps))
    colors = [INK if step > 0 else ACCENT for step in steps]
    bars = ax.barh(range(len(steps)), steps, left=ends[:-1], color=colors)
    ax.bar_label(
        bars,
        [f"{'+' if s > 0 else ''}{format_number(s, 3)}" for s in map(float, steps)],
        padding=3,
        bbox={"color": "white", "pad": 0},
    )
    for at, name, style in ((ends[0], "Baseline", ":"), (ends[-1], "Prediction", "-")):
        ax.axvline(at, color=GREY, lw=0.8, ls=style, zorder=0, label=f"{name} {format_number(at)}")
    ax.set_yticks(range(len(steps)), names)
    ax.use_sticky_edges = False
    ax.margins(x=0.2)
    ax.invert_yaxis()
    ax.set_xlabel(target_name(model, target))
    return legend(ax)
