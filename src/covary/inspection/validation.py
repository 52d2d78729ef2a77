"""Fresh fits without some rows, chosen to be like the rows that a model will meet.

Leave-one-out would be cheaper, but its parameters have seen each row, which in a small table can
pass noise off as signal.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import clone

from covary.compute import Array
from covary.inspection.scores import Assessment, assess
from covary.io.examples import Examples
from covary.io.groups import select_coarsest

# Up to each number of rows: the folds, and how many are scored. More rows make each fit slower, and
# fewer folds enough.
_FOLDS = (100, 5, 5), (300, 3, 3), (1000, 4, 2), (np.inf, 5, 1)
_MOST_HELD_ROWS, _MOST_FURTHER_ROWS, _FEWEST_ROWS_FOR_A_SHIFT = 10_000, 2000, 50
_FEW_UNITS = 50
_LATER_SHARE, _BLOCKS_A_SIDE, _BLOCKS_HELD = 0.15, 5, (2, 9, 15, 23)
_CHANCE_MATCHES, _MOST_SHARE_OF_A_COPY = 0.1, 0.1


class Validation(NamedTuple):
    """Each target's assessment on some rows, which are like those that `question` names."""

    question: str
    how: str
    examples: Examples
    held: list[Assessment]


def _numbered(values: Array) -> tuple[Array, Array]:
    """Number the distinct rows. Also return how many rows each row equals."""
    _, number, counts = np.unique(values, axis=0, return_inverse=True, return_counts=True)
    return number, counts[number]


def copies(X: Array, y: Array) -> Array:
    """Return a number for each row, which it shares with its copies.

    Among a few discrete columns, rows are equal by chance. So equal rows count as copies only
    where the other rows' values would seldom make such a row. All with their inputs then join them,
    since leaving in just those with another target would teach the opposite.
    """
    n, inputs = len(X), _numbered(X)[0]
    if inputs.max() + 1 == n:
        return inputs
    targets = [_numbered(own)[0] for own in y.reshape(n, -1).T.astype(str)]
    count = _numbered(np.column_stack([inputs, *targets]))[1]
    expected = np.full(n, float(n))
    for column in (*X.T, *targets):
        expected *= (_numbered(column)[1] - count) / np.maximum(n - count, 1)
    copied = (
        (count > 1) & (expected < _CHANCE_MATCHES) & (count <= max(_MOST_SHARE_OF_A_COPY * n, 2))
    )
    return np.where(np.isin(inputs, inputs[copied]), inputs, n + np.arange(n))


def _units(X: Array, examples: Examples) -> Array:
    """Number the sets of rows that are held out together: copies, and any groups."""
    units = _numbered(copies(X, examples.y))[0]
    if (groups := examples.by_row.get("groups")) is None:
        return units
    groups = select_coarsest(groups.reshape(len(X), -1))
    size = 2 * len(X)
    links = sparse.coo_array(
        (np.ones(len(X)), (units, len(X) + _numbered(groups)[0])), (size, size)
    )
    return _numbered(sparse.csgraph.connected_components(links, directed=False)[1][units])[0]


def _random_parts(units: Array, labels: Array | None) -> tuple[list[Array], int]:
    """Deal the units into folds, class by class. Return masks of those to score, and a count."""
    order = np.random.default_rng(0).permutation(units.max() + 1)
    if labels is not None:
        of_unit = labels[np.unique(units, return_index=True)[1]]
        order = order[np.argsort(of_unit[order], kind="stable")]
    folds, count = next(own for most, *own in _FOLDS if len(units) <= most)
    if count < folds and len(order) < _FEW_UNITS:  # Then each is needed as evidence.
        folds = count = 2
    part = np.argsort(order)[units] % (folds := max(folds, len(units) // _MOST_HELD_ROWS))
    return [part == i for i in range(min(count, len(order)))], min(folds, len(order))


def _shifts(model: Any, X: Array) -> Iterator[tuple[str, str, Array]]:
    """Yield the questions that a date or a place raises, with the rows that would answer each."""
    if len(X) < _FEWEST_ROWS_FOR_A_SHIFT:
        return
    times = [i for i, column in enumerate(model.columns_) if column.kind == "time"]
    if times:
        leading = max(times, key=model.feature_importances_.__getitem__)
        time = X[:, model.encoding_.slices[leading].start]
        later = time > np.quantile(time, 1 - _LATER_SHARE, method="lower")
        yield "later times", f"the last rows by {model.column_names_[leading]}", later
    if geography := model.encoding_.geography:
        block = np.zeros(len(X), dtype=int)
        for values in X.T[geography.columns]:  # Strips of equal rows, each then cut likewise.
            cuts = np.arange(1, _BLOCKS_A_SIDE) / _BLOCKS_A_SIDE
            for number, own in [(number, block == number) for number in np.unique(block)]:
                within = np.searchsorted(np.quantile(values[own], cuts), values[own])
                block[own] = number * _BLOCKS_A_SIDE + within
        yield "new areas", "whole blocks of the map", np.isin(block, _BLOCKS_HELD)


def _scored(model: Any, examples: Examples, held: dict[str, Array]) -> dict[str, list[Assessment]]:
    """Fit once without the rows of all the masks, and assess on each. Too few rows give nothing."""
    seen = examples.taken(np.flatnonzero(~np.any(list(held.values()), axis=0)))
    classes, found = getattr(model, "classes_", None), {}
    if len(seen.y) < 4 or not (
        (seen.y == seen.y).any(axis=0).all() if classes is None else len(np.unique(seen.y)) > 1
    ):
        return {}
    fresh = clone(model).set_params(checkpoint=None).fit(seen.X, seen.y, **seen.by_row)
    for question, mask in held.items():
        most = _MOST_HELD_ROWS if question == next(iter(held)) else _MOST_FURTHER_ROWS
        if len(index := np.sort(np.random.default_rng(0).permutation(np.flatnonzero(mask))[:most])):
            unseen = examples.taken(index)
            parts = assess(fresh, *unseen[:3], seen[:3], classes)
            found[question] = [replace(own, index=index[own.index]) for own in parts]
    return found


def validate(
    model: Any, training: Examples, testing: Examples | None, *, refit: bool
) -> list[Validation]:
    """Score a fitted model on test rows; with `refit`, also on what else its columns call for.

    Without test rows, the first score is then on rows, or groups, that were held out at random.
    """
    found = []
    if testing:
        held = assess(model, *testing[:3], training[:3])
        found.append(Validation("the test rows", "the test rows", testing, held))
    if not refit:
        return found
    X = model.encode(training.X, training=True)
    shifts = [own for own in _shifts(model, X) if own[2].any()]
    if testing and not shifts:
        return found
    units = _units(X, training)
    hows = {question: f"{how}, held out" for question, how, _ in shifts}
    shifted = {question: mask for question, _, mask in shifts}
    fits = [shifted] if shifted else []
    if not testing:
        parts, folds = _random_parts(units, training.y if hasattr(model, "classes_") else None)
        grouped = "groups" in training.by_row
        question = "new groups" if grouped else "similar rows"
        if len(parts) == 1:  # One fit answers all the questions.
            elsewhere = np.any([np.zeros(len(X), dtype=bool), *shifted.values()], axis=0)
            fits = [{question: np.isin(units, units[parts[0] & ~elsewhere])} | shifted]
        else:  # Where not all the folds are scored, the shifts take the fit of one.
            parts = parts[len(fits) :] if len(parts) < folds else parts
            fits += [{question: part} for part in parts if part.any()]
        how = (
            f"{folds}-fold cross-validation" if len(parts) == folds else "held out from fresh fits"
        )
        hows = {question: f"{how}, by group" if grouped else how} | hows
    scored = [_scored(model, training, held) for held in fits]
    for question, how in hows.items():
        by_target = zip(*(own[question] for own in scored if question in own), strict=True)
        joined = [Assessment.joined(list(own)) for own in by_target]
        if joined and (found or question not in shifted):
            held = [replace(own, units=units[own.index]) for own in joined]
            found.append(Validation(question, how, training, held))
    return found
