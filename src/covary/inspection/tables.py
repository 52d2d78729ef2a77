"""Scores as tables of text, whose first row is the header."""

from collections.abc import Sequence

import numpy as np
lazy from sklearn.metrics import roc_auc_score

from covary.compute import Array
from covary.core.formatting import format_number
from covary.inspection.scores import LEVELS, Assessment, Scores
from covary.inspection.validation import Validation

type Table = list[list[str]]

SHOWN_LEVELS = np.flatnonzero(np.isin(LEVELS, (0.5, 0.8, 0.95)))
_FEWEST_ROWS_BY_SIZE, _WORST_ROWS, _MOST_CLASSES = 60, 5, 20
_STRAY_LABELS = 2
_THRESHOLDS = 0.5, 0.3, 0.2, 0.1, 0.05, 0.02
_TITLES = {
    "gp": "Gaussian process",
    "mean": "Mean baseline",
    "linear": "Linear baseline",
    "shares": "Class shares alone",
    "naive": "Last value",
    "seasonal_naive": "Last season",
    "rmse": "RMSE",
    "concordance": "Concordance",
    "mae": "Mean error",
    "log_density": "Log density",
    "coverage_95": "95% coverage",
    "log_loss": "Log loss",
    "accuracy": "Accuracy",
    "calibration_error": "Calibration error",
}


def score_table(scores: Scores) -> Table:
    """A row for each model."""
    return [["", *(_TITLES[score] for score in scores["gp"])]] + [
        [
            _TITLES[model],
            *(format_number(row[score]) if score in row else "" for score in scores["gp"]),
        ]
        for model, row in scores.items()
    ]


def question_table(validations: Sequence[Validation], target: int) -> Table:
    """A row for each way of holding rows out."""
    first = validations[0].held[target]
    loss, other = first.loss_name, "coverage_95" if first.classes is None else "accuracy"
    table = [["To predict", "Rows", _TITLES[loss], _TITLES[first.plain], _TITLES[other]]]
    for own in validations:
        if len((held := own.held[target]).y):
            ours, plain = held.scores["gp"], held.scores[held.plain]
            cells = format_number(ours[loss]), format_number(plain[loss]), f"{ours[other]:.0%}"
            table.append([own.question.capitalize(), f"{len(held.y):,}", *cells])
    return table


def by_size(held: Assessment) -> dict[str, Array]:
    """Return the rows with the lowest, the middle and the highest third of the predictions."""
    if len(held.y) < _FEWEST_ROWS_BY_SIZE:
        return {}
    thirds = np.array_split(np.argsort(held.models["gp"]["mean"], kind="stable"), 3)
    return dict(zip(("lowest", "middle", "highest"), thirds, strict=True))


def coverage_table(held: Assessment) -> Table:
    parts = {f"{name.capitalize()} third": rows for name, rows in by_size(held).items()}
    return [["Predictions", *(f"{level:.0%} interval" for level in LEVELS[SHOWN_LEVELS])]] + [
        [name, *(f"{share:.0%}" for share in held.coverage(rows=rows)[SHOWN_LEVELS])]
        for name, rows in {"All": np.arange(len(held.y)), **parts}.items()
    ]


def rarest(held: Assessment) -> int:
    """Return the place of the rarest class among the rows; of equally rare ones, the last.

    A stray label or two is passed over, if two classes are left.
    """
    counts = (held.y[:, None] == held.classes).sum(axis=0)
    if np.sum(counts > _STRAY_LABELS) > 1:
        counts[counts <= _STRAY_LABELS] = 0
    return len(counts) - 1 - int(np.where(counts > 0, counts, len(held.y) + 1)[::-1].argmin())


def found(held: Assessment, place: int, threshold: float | None = None) -> tuple[int, int, int]:
    """Count a class's rows, the rows that get its label, and those that do both."""
    assert held.classes is not None
    probabilities, true = held.models["gp"]["probabilities"], held.y == held.classes[place]
    named = (
        probabilities.argmax(axis=1) == place
        if threshold is None
        else probabilities[:, place] >= threshold
    )
    return int(true.sum()), int(named.sum()), int((true & named).sum())


def auc(held: Assessment, place: int) -> float:
    assert held.classes is not None
    true, stated = held.y == held.classes[place], held.models["gp"]["probabilities"][:, place]
    return (
        float(roc_auc_score(true, stated, sample_weight=held.weights))
        if np.ptp(true + 0)
        else np.nan
    )


def _recall_cells(rows: int, named: int, both: int) -> list[str]:
    return [f"{both:,} of {rows:,}", f"{named - both:,}", f"{both / named:.0%}" if named else ""]


def class_table(held: Assessment) -> Table:
    """For two classes, what each threshold finds of the rarer. For more, what is found of each."""
    assert held.classes is not None
    header = ["Found (recall)", "False alarms", "Precision"]
    if len(held.classes) == 2:
        return [["Threshold", *header]] + [
            [f"{own:g}", *_recall_cells(*found(held, rarest(held), own))] for own in _THRESHOLDS
        ]
    counts = (held.y[:, None] == held.classes).sum(axis=0)
    shown = [int(i) for i in np.argsort(counts, kind="stable") if counts[i]][:_MOST_CLASSES]
    return [["Class", *header, "AUC"]] + [
        [str(held.classes[i]), *_recall_cells(*found(held, i)), f"{auc(held, i):.2f}"]
        for i in shown
    ]


def detail(held: Assessment) -> tuple[str, Table]:
    """Return a caption and a table: on the intervals, or on the classes."""
    if held.classes is None:
        return (
            "The share of values inside each interval, by the prediction's size.",
            coverage_table(held),
        )
    if len(held.classes) > 2:
        return "Each class, the rarest first.", class_table(held)
    name, area = str(held.classes[rarest(held)]), auc(held, rarest(held))
    return f"Calling a row {name!r} from each probability up (AUC {area:.2f}).", class_table(held)


def worst_table(held: Assessment, rows: Array | None) -> Table:
    """The rows whose targets were least expected. `rows` are their numbers in the file."""
    held = held.drop_censored()
    ours, numbers = held.models["gp"], held.index + 1 if rows is None else rows[held.index]
    if held.classes is not None:
        losses, table = held.losses("gp"), [["Row", "Observed", "Its probability", "Predicted"]]
        for i in np.argsort(-losses, kind="stable")[:_WORST_ROWS]:
            label = held.classes[ours["probabilities"][i].argmax()]
            table.append([str(numbers[i]), str(held.y[i]), f"{np.exp(-losses[i]):.2g}", str(label)])
        return table
    lower, mean, upper = ours["lower"][:, -1], ours["mean"], ours["upper"][:, -1]
    surprise = np.abs(held.y - mean) / (
        np.abs(np.where(held.y > mean, upper, lower) - mean) + 1e-300
    )
    return [["Row", "Observed", "Predicted", "95% interval"]] + [
        [
            str(numbers[i]),
            format_number(held.y[i]),
            format_number(mean[i]),
            f"{format_number(lower[i], 3)} to {format_number(upper[i], 3)}",
        ]
        for i in np.argsort(-surprise, kind="stable")[:_WORST_ROWS]
    ]
