"""Scores in plain words, with what would change a reader's mind first."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from covary.compute import Array
from covary.core.formatting import format_count, format_number
from covary.inspection import tables
from covary.inspection.scores import LEVELS, Assessment
from covary.inspection.validation import Validation

_FEWEST_ROWS, _FEWEST_ROWS_FOR_A_LEAK, _MOST_ROWS_FOR_A_LEAK = 8, 30, 2000
_FEWEST_UNITS = 5
_SHARE_THAT_A_LEAK_EXPLAINS, _RARE_SHARE, _SHARE_BELOW_ZERO = 0.98, 0.25, 0.05
_LOSS_AFTER_A_SHIFT, _LEVELS_OF_A_GROUPING, _LEAD_OF_A_LINE = 1.3, 20, 0.1


class Verdict(NamedTuple):
    """`signal` says whether the model beat guessing, and `good` whether that can be trusted."""

    good: bool
    headline: str
    reasons: str
    cautions: Sequence[str] = ()
    signal: bool = False

    def __str__(self) -> str:
        return " ".join([self.headline, *self.cautions, self.reasons])


def _slack(level: float, n_rows: int) -> float:
    return 0.02 + 2 * math.sqrt(level * (1 - level) / n_rows)


def on_coverage(coverage: float, n_rows: int) -> str:
    sequel = "as they should"
    if abs(coverage - 0.95) > _slack(0.95, n_rows):
        sequel = "so they are too narrow" if coverage < 0.95 else "so they err on the wide side"
    return f"The 95% intervals held {coverage:.0%} of the values, {sequel}."


def _interval_faults(held: Assessment, target: str, is_positive: bool) -> Iterator[str]:
    """Intervals of whole numbers hold more than they say, so only narrow ones are a fault there."""
    coverage, count = held.coverage(), held.n_units
    is_whole = bool((held.models["gp"]["upper"] % 1 == 0).all())
    for place in tables.SHOWN_LEVELS[::-1]:
        gap = coverage[place] - (level := LEVELS[place])
        if abs(gap) > _slack(level, count) + (0.95 - level) / 5 and not (is_whole and gap > 0):
            side, share = "narrow" if gap < 0 else "wide", coverage[place]
            yield f"The {level:.0%} intervals are too {side}: they held {share:.0%} of the values."
            break
    else:
        for name, rows in tables.by_size(held).items():
            if (share := held.coverage(rows=rows)[-1]) < 0.95 - _slack(0.95, max(count // 3, 1)):
                yield f"Among the {name} predictions, the 95% intervals held only {share:.0%}."
    below = float(np.mean(held.models["gp"]["lower"][:, -1] < 0))
    if is_positive and below > _SHARE_BELOW_ZERO:
        yield f"{below:.0%} of the 95% intervals go below zero, where {target} has never been."


def _rare_class(held: Assessment) -> Iterator[str]:
    assert held.classes is not None
    rows, _, both = tables.found(held, place := tables.rarest(held))
    if rows < 2 * _RARE_SHARE * len(held.y) / len(held.classes):
        yield (
            f"Of {format_count(rows, 'row')} of the rare class {str(held.classes[place])!r}, its "
            f"labels find "
            f"{both:,} and miss {rows - both:,} (recall {both / rows:.0%}). Its "
            f"ranking of them has an AUC of {tables.auc(held, place):.2f}, where 0.5 is chance."
        )


def _shifts(validations: Sequence[Validation], target: int) -> Iterator[str]:
    usual = validations[0].held[target]
    for own in validations[1:]:
        if len((held := own.held[target]).y) < _FEWEST_ROWS:
            continue
        name, loss = "typical error" if held.classes is None else "log loss", held.loss_name
        ours, before = held.scores["gp"], usual.scores["gp"][loss]
        if held.explained(held.plain) <= 0:
            yield f"For {own.question} it is no better than a guess that reads no column."
        elif held.censoring is None and ours[loss] > _LOSS_AFTER_A_SHIFT * before:
            change = f"{format_number(before)} to {format_number(ours[loss])}"
            yield f"For {own.question} the {name} rises from {change}."
        if (share := ours.get("coverage_95", 1)) < 0.92 - _slack(0.95, held.n_units):
            yield f"For {own.question} the 95% intervals held only {share:.0%}."


def _alone_explains(x: Array, y: Array, labels: bool) -> float:
    """How alike the targets of rows are that are next to each other in x (Chatterjee 2021)."""
    _, place, counts = np.unique(
        y[np.argsort(x, kind="stable")], return_inverse=True, return_counts=True
    )
    if labels:  # A column that settles the class must still change class once for each.
        changes = np.sum(place[1:] != place[:-1]) - (len(counts) - 1)
        return float(1 - changes / (len(y) - counts @ counts / len(y) + 1e-300))
    ranks = (np.cumsum(counts) - counts / 2)[place]
    return float(1 - np.mean(np.diff(ranks) ** 2) / (2 * ranks.var() + 1e-300))


def _leak(model: Any, first: Validation, held: Assessment) -> str | None:
    """Name a column among several that all but settles the target. A date or a place may."""
    place = model.encoding_.coordinates.names if model.encoding_.coordinates else ()
    used = [i for i, column in enumerate(model.columns_) if column.inputs]
    if len(used) < 2 or held.n_units < _FEWEST_ROWS_FOR_A_LEAK:
        return None
    some = np.random.default_rng(0).permutation(len(held.y))[:_MOST_ROWS_FOR_A_LEAK]
    if held.units is not None and first.question != "new groups":
        some = some[np.sort(np.unique(held.units[some], return_index=True)[1])]
    X = model.encode(first.examples.taken(held.index[some]).X, training=True)
    for i in sorted(used, key=lambda i: -model.feature_importances_[i])[:3]:
        column, inputs = model.columns_[i], X[:, model.encoding_.slices[i]]
        x = np.unique(inputs[:, ::-1], axis=0, return_inverse=True)[1]
        share = _alone_explains(x, held.y[some], held.classes is not None)
        if (
            share > _SHARE_THAT_A_LEAK_EXPLAINS
            and column.kind != "time"
            and column.name not in place
        ):
            return str(column.name)
    return None


def _drivers(model: Any) -> list[int]:
    order = np.argsort(-model.feature_importances_, kind="stable")[:3].tolist()
    return [i for i in order if model.feature_importances_[i] >= 0.05 or i == order[0]]


def _compare_numbers(scores: dict[str, float], baseline: dict[str, float], is_rate: bool) -> str:
    if "concordance" in scores:
        return f"It orders {scores['concordance']:.0%} of comparable pairs rightly; chance is 50%."
    return (
        f"The typical error is {format_number(scores['rmse'])}, against "
        f"{format_number(baseline['rmse'])} for always guessing the average"
        f"{' rate' if is_rate else ''}."
    )


def verdict(model: Any, target: int, validations: Sequence[Validation]) -> Verdict:
    """Judge a fit by rows that it has not seen. `target` is the position of one."""
    if not validations or len((held := validations[0].held[target]).y) < _FEWEST_ROWS:
        return Verdict(False, "Too few rows to judge.", "At least eight must be held out.")
    first, name = validations[0], model.target_names_[target]
    if held.n_units < _FEWEST_UNITS:
        return Verdict(
            False, "Too few groups to judge.", "Five groups or distinct rows are needed."
        )
    if (held.y == held.y[0]).all():
        return Verdict(False, "Nothing to judge.", f"{name} is the same in all the scored rows.")
    ours, theirs = held.scores["gp"], held.scores[held.plain]
    if held.classes is None:
        y = first.examples.y.reshape(len(first.examples.y), -1)[:, target]
        cautions = list(_interval_faults(held, name, bool(np.nanmin(y) >= 0)))
        comparison = _compare_numbers(ours, theirs, "exposure" in first.examples.by_row)
        shares = [f"{share:.0%}" for share in held.coverage()[tables.SHOWN_LEVELS]]
        trust = "The 50%, 80% and 95% intervals held {}, {} and {} of the values.".format(*shares)
    else:
        cautions = list(_rare_class(held))
        comparison = (
            f"It labels {ours['accuracy']:.0%} of rows rightly, against {theirs['accuracy']:.0%} "
            "for always guessing the commonest class."
        )
        if cautions:  # Accuracy says little then.
            comparison = (
                f"Its log loss is {format_number(ours['log_loss'], 3)}, against "
                f"{format_number(theirs['log_loss'], 3)} from the classes' shares alone."
            )
        gap = 100 * ours["calibration_error"]
        trust = f"Its stated probabilities are off by {gap:.1f} points on average."
    if not held.beats(held.plain):
        reason = f"For {first.question}, these columns do not clearly help to predict {name}."
        return Verdict(False, "No signal found.", f"{reason} {comparison}")
    cautions += _shifts(validations, target)
    cautions += [
        f"These scores are for rows whose {own.name} it has seen; for new ones, use --groups."
        for own in (model.columns_[i] for i in _drivers(model))
        if len(getattr(own, "categories", ())) > _LEVELS_OF_A_GROUPING
        and first.question == "similar rows"
    ]
    drivers = ", ".join(
        f"{model.column_names_[i]} ({model.feature_importances_[i]:.0%})" for i in _drivers(model)
    )
    subject = " A linear model" if held.classes is None else " In log loss, a linear model"
    linear = "" if held.beats("linear") else f"{subject} does about as well."
    if held.explained("linear") < -_LEAD_OF_A_LINE:
        linear = f"{subject} did better."
    reasons = f"{comparison}{linear} {trust} The prediction moves most with {drivers}."
    if leak := _leak(model, first, held):
        advice = (
            f"If {leak} comes from {name}, or is known only afterwards, leave it out and refit."
        )
        return Verdict(
            False, f"{leak} alone gives {name} away.", reasons, [advice, *cautions], True
        )
    share, good = held.explained(held.plain), 0.8 if held.loss_name == "rmse" else 0.5
    quality = "well" if share > good else "in part" if share > 0.2 else "only weakly"
    return Verdict(True, f"The model predicts {name} {quality}.", reasons, cautions, True)


def summary_after(model: Any, verdicts: Sequence[Verdict]) -> str:
    """Return the model's summary; if it was judged to have no signal, without its ranking."""
    text: str = model.summary()
    return (
        text if not verdicts or any(own.signal for own in verdicts) else text.rsplit("\n\n", 1)[0]
    )
