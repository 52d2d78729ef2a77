"""Pictures of a `Campaign`."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from covary.compute import Array
from covary.plots.canvas import ACCENT, GREY, INK, axes, band, legend, plain
from covary.suggest.variables import Range


def _predicted(study: Any, codes: Array, place: int, *, latent: bool = False) -> Array:
    """Return an outcome's mean and the ends of its interval; NaN if there are none."""
    prefix = f"{study.outcomes[place].name}_" if len(study.outcomes) > 1 else ""
    found = study.describe(codes, latent=latent) if len(codes) else {}
    unknown = np.full(len(codes), np.nan)
    return np.array([found.get(prefix + key, unknown) for key in ("mean", "lower", "upper")])


def campaign(study: Any, ax: Axes | None = None) -> Axes:
    """Draw the first goal's results, with the best so far; for one numeric variable, the fit.

    Runs that are under way stand at their predicted values, with 95% intervals.
    """
    ax, [first, *others], outcome = axes(ax), study.space.variables, study.outcomes[0]
    codes, (results, _, failed) = study.history.codes, study.history.table
    x, y = np.arange(1.0, len(codes) + 1), results[:, 0]
    if not others and isinstance(first, Range):
        x, grid = codes[:, 0], first.codes(np.linspace(0, 1, 300)[:, None])
        if np.isfinite(curve := _predicted(study, grid[:, None], 0, latent=True)).all():
            band(ax, grid, *curve)
        ax.set(xlabel=plain(first.name), xscale="log" if first.log and first.low else "linear")
    else:
        if outcome.sign:
            counts = study.space.holds(codes) & study.history.within_limits
            best = outcome.sign * np.fmin.accumulate(np.where(counts, outcome.loss(y), np.nan))
            ax.step(x, best, where="post", color=INK, label="Best so far")
        ax.set_xlabel("Run")
        ax.locator_params(axis="x", integer=True)
    if outcome.target is not None:
        ax.axhline(outcome.target, color=INK, linestyle=":", label="Target")
    ax.plot(x, y, "o", color=GREY, markersize=4, label="Results")
    waiting = study.history.waiting
    mean, lower, upper = _predicted(study, codes[waiting], 0)
    on_the_axis = [(failed, "x", "Failed")]
    if len(mean) and np.isfinite(mean).all():
        ax.vlines(x[waiting], lower, upper, color=ACCENT, alpha=0.5)
        ax.plot(x[waiting], mean, "^", color=ACCENT, label="Next")
    else:
        on_the_axis.append((waiting, "^", "Next"))
    for which, marker, label in on_the_axis:
        if len(at := x[which]):
            ax.plot(
                at,
                0 * at + 0.03,
                marker,
                color=ACCENT,
                label=label,
                transform=ax.get_xaxis_transform(),
            )
    ax.set_ylabel(plain(outcome.name or "Result"))
    return legend(ax)


def pareto(study: Any, ax: Axes | None = None, *, goals: tuple[int, int] = (0, 1)) -> Axes:
    """Draw the results on two goals, marking those of `Campaign.pareto` and the runs under way."""
    if max(goals) >= sum(own.goal is not None for own in study.outcomes):
        raise ValueError("plots.pareto draws two goals; for one, use plots.campaign")
    ax, y = axes(ax), study.history.table.y[:, list(goals)]
    ax.plot(*y.T, "o", color=GREY, markersize=4, alpha=0.5, label="Results")
    ax.plot(*y[study.front()].T, "o", color=INK, markersize=6, label="Not beaten")
    across, up = (_predicted(study, study.history.codes[study.history.waiting], i) for i in goals)
    if across.size:
        ax.hlines(up[0], across[1], across[2], color=ACCENT, alpha=0.4)
        ax.vlines(across[0], up[1], up[2], color=ACCENT, alpha=0.4)
        ax.plot(across[0], up[0], "^", color=ACCENT, label="Next")
    first, second = (f"{plain(study.outcomes[i].name)} ({study.outcomes[i].goal})" for i in goals)
    ax.set(xlabel=first, ylabel=second)
    return legend(ax)
