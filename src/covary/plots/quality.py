"""Pictures of how well a model predicts rows that it has not seen."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from covary.inspection.scores import LEVELS, Assessment, assess
from covary.plots.canvas import ACCENT, INK, axes, legend, plain, points
from covary.plots.functions import position_among

_MOST_CLASSES = 12


def predicted_against_observed(
    model: Any, X: Any, y: Any, ax: Axes | None = None, *, target: int | str = 0
) -> Axes:
    """Draw predictions of held-out rows against the truth; for a classifier, as counts."""
    return draw_predictions(_assessed(model, X, y, target), ax)


def calibration(
    model: Any, X: Any, y: Any, ax: Axes | None = None, *, target: int | str = 0
) -> Axes:
    """Draw how often intervals or labels are right on held-out rows, against what was claimed."""
    return draw_calibration(_assessed(model, X, y, target), ax)


def _assessed(model: Any, X: Any, y: Any, target: int | str) -> Assessment:
    return assess(model, X, y)[position_among(list(model.target_names_), target)]


def draw_predictions(held: Assessment, ax: Axes | None) -> Axes:
    held, label = (
        held.drop_censored(),
        "Observed" if held.censoring is None else "Observed (uncensored rows)",
    )
    ours, ax = held.models["gp"], axes(ax, 4.8)
    if held.classes is not None:
        return _confusion(held.y, held.classes, ours["probabilities"].argmax(axis=1), ax)
    if len(held.y) <= 200:
        ends = ours["lower"][:, -1], ours["upper"][:, -1]
        ax.vlines(held.y, *ends, color=INK, alpha=0.25, label="95% interval")
    points(ax, held.y, ours["mean"], "Prediction")
    ax.axline(
        (held.y[0] if len(held.y) else 0.0,) * 2,
        slope=1,
        color=ACCENT,
        linewidth=1,
        label="Perfect",
    )
    ax.set(xlabel=label, ylabel="Predicted")
    ax.locator_params(nbins=5)
    return legend(ax)


def _confusion(y: Any, classes: Any, predicted: Any, ax: Axes) -> Axes:
    truth = y[:, None] == classes
    shown = np.sort(np.argsort(-truth.sum(axis=0), kind="stable")[:_MOST_CLASSES])
    counts = (predicted == shown[:, None]).astype(int) @ truth[:, shown]
    ax.imshow(counts, cmap="Blues")
    for (i, j), count in np.ndenumerate(counts):
        color = "white" if count > counts.max() / 2 else "black"
        size = "medium" if len(shown) < 6 else "xx-small"
        ax.text(j, i, f"{count:,}", ha="center", va="center", color=color, fontsize=size)
    names = [plain(label, 12) for label in classes[shown]]
    ax.set_xticks(range(len(shown)), names, rotation=90 if len("".join(names)) > 24 else 0)
    ax.set_yticks(range(len(shown)), names)
    ax.set(xlabel="Observed", ylabel="Predicted")
    return ax


def draw_calibration(held: Assessment, ax: Axes | None) -> Axes:
    ax = axes(ax, 4.8)
    if held.classes is None:
        claimed, found = LEVELS, held.coverage()
        ax.set(xlabel="The interval's stated level", ylabel="Share of rows inside it")
    else:
        # Two classes show the second's probability, and more show that of the predicted label.
        probabilities = held.models["gp"]["probabilities"]
        chosen = (
            probabilities.argmax(axis=1)
            if len(held.classes) > 2
            else np.ones(len(probabilities), int)
        )
        stated, true = probabilities[np.arange(len(chosen)), chosen], held.y == held.classes[chosen]
        groups = np.array_split(np.argsort(stated), int(np.clip(len(stated) // 15, 1, 10)))
        claimed, found = np.array([(stated[g].mean(), true[g].mean()) for g in groups]).T
        ax.set(xlabel="Stated probability", ylabel="Share that came true")
    ax.plot([0, 1], [0, 1], color=ACCENT, linewidth=1, label="Honest")
    ax.plot(claimed, found, "o-", color=INK, label="This model")
    return legend(ax)
