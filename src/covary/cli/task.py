"""What a table is to be fitted for: which columns, and by which estimator."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from covary.cli.outputs import tell
from covary.compute import Array
from covary.core.settings import check_choice
from covary.estimators import classifier, observations, regressor
from covary.io.examples import Selection
from covary.io.labels import holds_words
from covary.io.sheets import Sheet


def _named(likelihood: str) -> str:
    name = likelihood.lower().replace("-", "_")
    check_choice("--likelihood", name, (*observations.LIKELIHOODS, *classifier.LIKELIHOODS[1:]))
    return name


def has_two_values(y: Array) -> bool:
    filled = y[~np.isnan(y)]
    return y.ndim == 1 and len(np.unique(filled[:1000])) <= 2 and len(np.unique(filled)) == 2


def _is_binary(sheet: Sheet, targets: list[str]) -> bool:
    values, censoring = sheet.read_targets(targets)
    return censoring is None and has_two_values(values[:, 0])


def parse_bounds_option(text: str) -> Any:
    """Return the estimator's `bounds` for LOW,HIGH, of which either may be empty or none."""
    if (text := text.strip().lower()) in ("auto", "none"):
        return None if text == "none" else text
    with suppress(ValueError):
        lower, upper = (
            None if end.strip() in ("", "none") else float(end) for end in text.split(",")
        )
        return lower, upper
    raise ValueError(f"--bounds takes LOW,HIGH, such as 0,100 or 0,none; not {text!r}")


def parse_monotonic_option(text: str) -> dict[str, int]:
    """Return the estimator's `monotonic_cst` for A:+,B:-. A name may hold commas and colons."""
    pattern = r"\s*(.+?)\s*:\s*([-+])1?\s*(?:,|$)"
    if re.sub(pattern, "", text):
        raise ValueError(
            f"--monotonic takes columns with + or -, such as age:+,income:-; not {text!r}"
        )
    return {name: int(f"{sign}1") for name, sign in re.findall(pattern, text)}


def declare_order(sheet: Sheet, target: str, order: str) -> Sheet:
    """Return `sheet` with the comma-separated `order` as that of the `target`'s classes."""
    name = sheet.find(target)
    spelling = replace(sheet.spelling(name), order=tuple(map(str.strip, order.split(","))))
    return sheet.like({**sheet.schema, name: spelling})


def selection_of(
    sheet: Sheet,
    target: str,
    features: str | None,
    date: str | None,
    by_row: Mapping[str, str | None],
    likelihood: str | None,
    *,
    by_values: bool,
) -> Selection:
    """With no likelihood named, words mean classification; `by_values`, so do two values."""
    targets = sheet.find_all(target)
    columns = {
        key: sheet.find_all(names) if key in ("y_std", "censored", "groups") else [names]
        for key, names in by_row.items()
        if names
    }
    if likelihood:
        classifies = _named(likelihood) in classifier.LIKELIHOODS
    else:
        classifies = len(targets) == 1 and (
            holds_words(sheet, targets[0])
            or (
                by_values
                and not {"exposure", "censored"} & set(columns)
                and _is_binary(sheet, targets)
            )
        )
    if classifies and len(targets) > 1:
        raise ValueError("a classifier takes one target column; fit one model for each")
    for key, option in (
        ("y_std", "--y-std"),
        ("exposure", "--exposure"),
        ("censored", "--censored"),
    ):
        if classifies and key in columns:
            raise ValueError(f"{option} goes with a numeric target, not with classification")
    selection = Selection.of(
        sheet, targets, columns, sheet.find_all(features) if features else None, classifies
    )
    if not date:
        return selection
    parts = sheet.find_all(date)
    inputs = [*(name for name in selection.inputs if name not in parts), "+".join(parts)]
    return replace(selection, inputs=inputs)


def estimator_for(selection: Selection, likelihood: str | None, **options: Any) -> Any:
    if not selection.classifies:
        return regressor.GPRegressor(likelihood=_named(likelihood or "gaussian"), **options)
    if not likelihood:
        tell(
            f"Classification: {selection.targets[0]!r} holds words or two values; see --likelihood."
        )
    return classifier.GPClassifier(
        likelihood=_named(likelihood) if likelihood else "auto", **options
    )
