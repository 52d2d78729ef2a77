"""Pictures of a model with coordinates."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from covary.compute import Array
from covary.core.settings import check_choice
from covary.inspection import effects, maps
from covary.plots.canvas import ACCENT, INK, axes, legend, plain
from covary.plots.functions import position, target_name

_MOST_DOTS = 3000


def draw_cells(
    model: Any, grid: maps.Cells, values: Array, label: str, ax: Axes, **colours: Any
) -> Axes:
    shown = np.where(grid.near, values, np.nan).reshape(len(grid.north), -1)
    mesh = ax.pcolormesh(grid.east, grid.north, shown, rasterized=True, **colours)
    dots = np.random.default_rng(0).permutation(grid.sites)[:_MOST_DOTS]
    size = 5 if len(dots) <= 500 else 0.6
    ax.scatter(
        dots[:, 0],
        dots[:, 1],
        size,
        "white",
        edgecolors="black",
        linewidths=0.08 * size,
        rasterized=len(dots) > 500,
    )
    east, north = (plain(name) for name in model.encoding_.coordinates.names)
    ax.set(xlabel=east, ylabel=north, aspect=grid.aspect)
    ax.locator_params(nbins=4)
    ax.figure.colorbar(mesh, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label=label)
    return ax


def map(
    model: Any,
    X: Any = None,
    ax: Axes | None = None,
    *,
    show: str = "mean",
    cells: int = 120,
    target: int | str = -1,
) -> Axes:
    """Map the "mean", or the function's "std", with the rows as dots. Far from them it is blank.

    X is the training rows by default. Other columns are held at their usual values.
    """
    check_choice("show", show, ("mean", "std"))
    grid, target = maps.cells(model, cells, X), position(model, target)
    return draw_map(
        model, grid, effects.respond(model, grid.inputs[grid.near], target), show, target, ax
    )


def draw_map(
    model: Any, grid: maps.Cells, near: effects.Response, show: str, target: int, ax: Axes | None
) -> Axes:
    values = np.zeros(len(grid.near))
    values[grid.near] = getattr(near, show)
    label = target_name(model, target) if show == "mean" else "Standard deviation"
    return draw_cells(
        model, grid, values, label, axes(ax, 4.8), cmap="viridis" if show == "mean" else "Oranges"
    )


def variogram(model: Any, ax: Axes | None = None, *, target: int | str = -1) -> Axes:
    """Draw half the mean squared difference between rows, by their distance, and the model's.

    It is on the scale of any transform. A larger dot stands for more pairs.
    """
    target = position(model, target)
    distance, empirical, fitted, counts = maps.variogram(model, target)
    ax = axes(ax)
    ax.scatter(
        distance, empirical, 8 + 40 * np.sqrt(counts / counts.max(initial=1)), INK, label="The rows"
    )
    ax.plot(distance, fitted, color=ACCENT, label="The model")
    unit = " (km)" if model.encoding_.coordinates.sphere else ""
    ax.set(xlabel=f"Distance{unit}", ylabel=f"Semivariance of {target_name(model, target)}")
    ax.set(xlim=0, ylim=0)
    ax.locator_params(axis="x", nbins=5)
    return legend(ax)
