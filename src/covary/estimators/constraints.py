"""The setting `monotonic_cst`, as a direction for each of the kernel's inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from covary.auto.monotone import Constraints
from covary.estimators.columns import Column, NumericColumn
from covary.estimators.encoding import Encoding
from covary.estimators.levels import CategoricalColumn, normalize_string
lazy from covary.io.sheets import find_name


def parse_constraints(monotonic_cst: Any, encoding: Encoding) -> Constraints | None:
    """Return None if no column is constrained."""
    if monotonic_cst is None:
        return None
    names = [column.name for column in encoding.columns]
    if isinstance(monotonic_cst, Mapping):
        by_name = {find_name(names, str(name)): sign for name, sign in monotonic_cst.items()}
        monotonic_cst = [by_name.get(name, 0) for name in names]
    if np.shape(monotonic_cst) != (len(names),):
        raise ValueError(
            "monotonic_cst must map column names to 1, -1 or 0, or list one of those for each of "
            f"the {len(names):,} columns; it is {monotonic_cst!r}"
        )
    signs, is_hidden = np.zeros(len(encoding.inputs)), np.zeros(len(encoding.inputs), dtype=bool)
    for column, inputs, sign in zip(encoding.columns, encoding.slices, monotonic_cst, strict=True):
        if sign not in (-1, 0, 1):
            raise ValueError(f"monotonic_cst for {column.name!r} must be 1, -1 or 0, not {sign!r}")
        if sign and column.inputs:
            signs[inputs.start] = sign * _get_direction(column)
            cycle_count = len(column.cycles) if isinstance(column, NumericColumn) else 0
            is_hidden[inputs.start : inputs.start + 1 + 2 * cycle_count] = True
    is_hidden[len(signs) - encoding.group_count :] = True  # A new group's code hashes its row.
    return Constraints(signs, is_hidden) if signs.any() else None


def _get_direction(column: Column) -> int:
    """Return 1 if the column's first input rises with its values, and −1 if it falls."""
    if isinstance(column, NumericColumn) and column.min_longitude is None:
        return 1
    if isinstance(column, CategoricalColumn) and column.embedding is not None:
        keys = list(map(normalize_string, column.categories))
        if set(keys) <= {"0", "1"}:
            return 1 if keys[0] == "0" else -1
    cause = "is a longitude, which wraps around" if column.kind == "number" else "holds categories"
    raise ValueError(
        f"monotonic_cst needs numbers, dates or booleans, and {column.name!r} {cause}; "
        "remove its constraint, or give it as numbers under a name of its own"
    )
