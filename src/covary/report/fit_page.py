"""The report on a regressor or a classifier."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from covary import plots
from covary.estimators.background import Background
from covary.estimators.text import TextColumn
from covary.inspection import effects, maps, tables
from covary.inspection.validation import Validation
from covary.inspection.verdict import Verdict, summary_after
from covary.io.examples import Examples
from covary.plots.explanations import Detail, draw_effect, draw_interaction
from covary.plots.maps import draw_map
from covary.plots.quality import draw_calibration, draw_predictions
from covary.report.page import Picture, Section, Table, picture, write_page

_MOST_EFFECTS, _MOST_TARGETS, _PICTURED_ROWS, _CELLS = 4, 8, 2000, 60
_EFFECT, _INTERACTION = Detail(13, 24), Detail(13, 12)
_ROWS_FOR_AN_INTERACTION = 400
_LEAST_IMPORTANCE, _LEAST_INTERACTION, _MOST_INTERACTIONS = 0.02, 0.05, 2


def write_fit_report(
    path: Path,
    model: Any,
    training: Examples,
    validations: Sequence[Validation],
    verdicts: Sequence[Verdict],
) -> None:
    some = training.taken(np.random.default_rng(0).permutation(len(training.y))[:_PICTURED_ROWS])
    shown = range(min(len(verdicts), _MOST_TARGETS))
    sections = [
        _quality(model.target_names_[i], validations, i, verdicts[i].signal)
        for i in shown
        if validations and len(validations[0].held[i].y)
    ]
    if pictured := [i for i in shown if verdicts[i].signal]:
        if hasattr(model, "classes_"):
            pictured = [tables.rarest(validations[0].held[0])]
        if model.encoding_.coordinates:
            sections.append(_maps(model, pictured))
        if drivers := list(_drivers(model, some, pictured)):
            prose = "These show what the model does, which need not be cause and effect."
            sections.append(Section("What drives the prediction", prose, pictures=drivers))
    sections.append(Section("The model", details=summary_after(model, verdicts)))
    write_page(path, f"Predicting {', '.join(model.target_names_)}", verdicts, sections)


def _maps(model: Any, targets: Sequence[int]) -> Section:
    pictures, grid = [], maps.cells(model, _CELLS, None)
    for target in targets:
        near = effects.respond(model, grid.inputs[grid.near], target)
        for show, caption in (
            ("mean", "The prediction. Dots are rows; far from them it is blank."),
            ("std", "Where the model is least sure."),
        ):
            pictures.append(picture(partial(draw_map, model, grid, near, show, target), caption))
        if maps.has_variogram(model, target):
            caption = "How much rows differ, by their distance. The line should follow the dots."
            pictures.append(picture(partial(plots.variogram, model, target=target), caption))
    prose = "Other columns are held at their usual values." if model.columns_[2:] else ""
    return Section("On the map", prose, pictures=pictures)


def _quality(name: str, validations: Sequence[Validation], target: int, signal: bool) -> Section:
    first, held = validations[0], validations[0].held[target]
    meaning = {
        "rmse": "RMSE is the typical error, so lower is better; a higher log density is better.",
        "log_loss": "Lower log loss and calibration error are better.",
        "concordance": "Concordance is the share of comparable pairs that are ordered rightly. A "
        "censored row's log density is the log probability of lying beyond its value.",
    }[held.loss_name]
    shown, pictures = [Table(meaning, tables.score_table(held.scores))], []
    if validations[1:]:
        hows = " ".join(f"For {own.question}: {own.how}." for own in validations[1:])
        caption = f"Go by the line that is like your use. {hows}"
        shown.append(Table(caption, tables.question_table(validations, target)))
    if signal:
        shown.append(Table(*tables.detail(held)))
        caption = "The rows that it expected least. Check them for mistakes."
        shown.append(Table(caption, tables.worst_table(held, first.examples.rows)))
        pictures = [
            picture(partial(draw_predictions, held), "Unseen rows' predictions, and the truth."),
            picture(partial(draw_calibration, held), "An honest model follows the straight line."),
        ]
    prose = f"Measured on {len(held.y):,} rows that the model had not seen ({first.how})."
    return Section(f"How well {name} is predicted", prose, shown, pictures)


def _drivers(model: Any, some: Examples, targets: Sequence[int]) -> Iterator[Picture]:
    shares, rows = model.feature_importances_, model.encode(some.X)
    used = [i for i in np.argsort(-shares, kind="stable").tolist() if model.columns_[i].inputs]
    if len(used) == 1 and model.columns_[used[0]].kind != "category":
        for target in targets:
            draw = partial(plots.fit, model, some.X, some.y, target=target)
            yield picture(draw, "The fit, over the data.")
        return
    place = model.encoding_.coordinates.names if model.encoding_.coordinates else ()
    used = [i for i in used if model.column_names_[i] not in place]
    if not used:
        return
    caption = "How much of the prediction's movement each column accounts for."
    yield picture(partial(plots.relevance, model), caption, 1.0 + 0.28 * min(len(shares), 25))
    used = [i for i in used if not isinstance(model.columns_[i], TextColumn)]
    leading = [i for i in used[:_MOST_EFFECTS] if shares[i] >= _LEAST_IMPORTANCE]
    background = Background.from_model(model, rows)._replace(n_rows=model.n_rows_)
    for target in targets:
        yield from _effects(model, leading, background, target)


def _effects(
    model: Any, columns: Sequence[int], background: Background, target: int
) -> Iterator[Picture]:
    # A rare class's average rests on few of the rows, so it takes more to stand for all.
    names, is_binary = model.column_names_, len(getattr(model, "classes_", ())) == 2
    detail = _EFFECT._replace(rows=2 * _EFFECT.rows) if is_binary else _EFFECT
    for i in columns:
        draw = partial(draw_effect, model, i, background, detail, target)
        yield picture(draw, f"The average prediction as {names[i]} varies, with its 95% band.")
    # An interaction shows in its curves' shapes, for which fewer rows do.
    background = Background.from_model(model, background.X, _ROWS_FOR_AN_INTERACTION)
    for share, *pair in effects.interactions(model, background.X, target)[:_MOST_INTERACTIONS]:
        if share >= _LEAST_INTERACTION:
            yield picture(
                partial(draw_interaction, model, pair, background, _INTERACTION, target),
                f"{names[pair[0]]} and {names[pair[1]]} interact ({share:.0%} of the movement).",
            )
