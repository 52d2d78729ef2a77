"""Pictures of what a model learned."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from covary.kernels import Kernel
from covary.plots.canvas import INK, axes, plain

_MOST_BARS = 25


def relevance(model: Any, ax: Axes | None = None, *, ard: bool = False) -> Axes:
    """Draw the top 25 columns in order of importance; with `ard`, of ARD relevance."""
    values = model.relevances_ if ard else model.feature_importances_
    order = np.argsort(values, kind="stable")[-_MOST_BARS:]
    ax = axes(ax, 1.2 + 0.3 * len(order))
    ax.bar_label(ax.barh(range(len(order)), values[order], color=INK), fmt="%.2f", padding=3)
    ax.set_yticks(range(len(order)), [plain(model.column_names_[i], 24) for i in order])
    ax.set_xlabel("ARD relevance (std / lengthscale)" if ard else "Share of the movement")
    ax.margins(x=0.15)
    return ax


def progress(model: Any, ax: Axes | None = None, *, target: int = 0) -> Axes:
    """Draw the objective at each step of the last stage of learning."""
    history, ax = model.gps_[target].history, axes(ax)
    ax.plot(history, color=INK, marker="." if len(history) < 60 else "")
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.set(xlabel="Step", ylabel="Log marginal likelihood")
    return ax


def kernel_matrix(source: Any, X: Any, ax: Axes | None = None, *, target: int = 0) -> Axes:
    """Draw a kernel's matrix on the rows of X, or that of a fitted model's kernel."""
    if isinstance(source, Kernel):
        K = source(X)
    else:
        fitted = source.gps_[target]
        K = fitted.kernel(fitted.fill_missing(source.encode(X)))
    ax = axes(ax, 5.0)
    ax.figure.colorbar(ax.imshow(K, cmap="viridis"), ax=ax, label="Prior covariance")
    ax.set(xlabel="Row", ylabel="Row")
    return ax
