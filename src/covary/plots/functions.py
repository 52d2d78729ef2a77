"""Pictures of the fitted function. `target` is a target or a class, by position or by name."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from covary.core.settings import check_choice
from covary.estimators.background import Background
from covary.inspection import effects
from covary.plots.canvas import ACCENT, axes, band, label_x, legend, plain, points

_ROWS_FOR_A_SURFACE = 16


def target_name(model: Any, target: int) -> str:
    if hasattr(model, "classes_"):
        return f"Probability of {plain(model.classes_[target], 24)}"
    return plain(model.target_names_[target])


def position(model: Any, target: int | str) -> int:
    return position_among(list(map(str, getattr(model, "classes_", model.target_names_))), target)


def position_among(names: list[str], target: int | str) -> int:
    if isinstance(target, str) and target in names:
        return names.index(target)
    if isinstance(target, str) or not -len(names) <= target < len(names):
        raise ValueError(f"target must be one of {names[:10]}, or its position, not {target!r}")
    return int(target) % len(names)


def _leading(model: Any, count: int) -> list[int]:
    """The most important columns that are not categories, in the table's order."""
    order = np.argsort(-model.feature_importances_, kind="stable")
    usable = [int(i) for i in order if model.columns_[i].kind not in ("category", "unused")]
    if len(usable) < count:
        raise ValueError(f"this picture needs {count} numeric columns; the model has {len(usable)}")
    return sorted(usable[:count])


def fit(
    model: Any,
    X: Any = None,
    y: Any = None,
    ax: Axes | None = None,
    *,
    draws: int = 3,
    latent: bool = False,
    target: int | str = -1,
) -> Axes:
    """Draw a one-column model's mean, 95% band and draws, over the rows X and y if they are given.

    The band is that of a new observation; with `latent`, of the function under the noise. Any
    inducing points are marked along the foot.
    """
    rows, target = effects.usual_rows(model, X), position(model, target)
    if (used := sum(bool(column.inputs) for column in model.columns_)) > 1:
        raise ValueError(f"plots.fit draws a model of one column, not {used}; use plots.effect")
    grid, ax = effects.grid(model, _leading(model, 1)[0], rows, 300, 0.1), axes(ax)
    if hasattr(model, "classes_"):
        mean, _, *ends = effects.respond(model, grid.encoded, target)
        y = None if y is None else np.asarray(y) == model.classes_[target]
    else:
        with model.computing():
            own = model.gps_[target].predict_distribution(grid.encoded)
            mean, ends = own.mean, list(own.interval(0.95, latent))
            joint = model.gps_[target].sample_deviations(
                grid.encoded, draws, np.random.default_rng(0)
            )
            for i, draw in enumerate(own.transform_draws(joint, True, np.random.default_rng(0)).T):
                ax.plot(grid.shown, draw, color=ACCENT, lw=0.7, label=None if i else "Draws")
    band(ax, grid.shown, mean, ends[0], ends[1])
    if X is not None and y is not None:
        points(
            ax, effects.as_shown(grid.column, rows[:, 0]), np.reshape(y, (len(rows), -1))[:, target]
        )
    if (Z := effects.gp_of(model, target)[0].inducing_points) is not None:
        marks = effects.as_shown(grid.column, Z[:, 0])
        rug(ax, marks, marker="^", color=ACCENT, markersize=4, label="Inducing points")
    label_x(ax, grid.column.name, grid.shown)
    ax.set_ylabel(target_name(model, target))
    return legend(ax)


def rug(ax: Axes, x: Any, **style: Any) -> None:
    ax.plot(x, np.full(len(x), 0.02), linestyle="", transform=ax.get_xaxis_transform(), **style)


def surface(
    model: Any,
    X: Any = None,
    ax: Axes | None = None,
    *,
    columns: Any = None,
    show: str = "mean",
    target: int | str = -1,
) -> Axes:
    """Map the "mean", or the function's "std", over two columns: by default the most important.

    Other columns are averaged over. The rows of X set the range, and are marked.
    """
    check_choice("show", show, ("mean", "std"))
    rows = (background := Background.from_table(model, X)).X
    size = 60 if len(model.columns_) == 2 else 25
    across, up = (effects.grid(model, name, rows, size) for name in columns or _leading(model, 2))
    if "category" in (across.column.kind, up.column.kind):
        raise ValueError("plots.surface maps two numeric columns; for categories use plots.effect")
    few = effects.few_rows(model, [up, across], background, _ROWS_FOR_A_SURFACE)
    target = position(model, target)
    asked = model, [up, across], few, target
    values = effects.average(*asked) if show == "mean" else effects.effect(*asked).std
    ax = axes(ax, 4.8)
    filled = ax.contourf(
        across.shown, up.shown, values, 12, cmap="viridis" if show == "mean" else "Oranges"
    )
    title = target_name(model, target) if show == "mean" else "Standard deviation"
    ax.figure.colorbar(filled, ax=ax, label=title)
    marks = (effects.as_shown(own.column, rows[:300, own.run.start]) for own in (across, up))
    ax.plot(
        *marks, "o", color="white", markeredgecolor="black", markeredgewidth=0.4, markersize=2.5
    )
    label_x(ax, across.column.name, across.shown)
    ax.set_ylabel(plain(up.column.name))
    return ax
