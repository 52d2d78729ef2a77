"""Fast encoding of a short pandas frame, which avoids the general reader's 1 ms overhead."""

import math
from typing import Any

import numpy as np

from covary.estimators.columns import Column, UnusedColumn
from covary.estimators.levels import CategoricalColumn

MAX_RECORDS = 100  # The general reader is quicker on more rows.
_NUMBER_TYPES = {float, int}


def read_records(frame: Any, columns: list[Column]) -> list[Any] | None:
    """Return the values of `frame`, which has exactly `columns`, as `Column.encode` takes them.

    Return None unless every cell is a finite number, or a category spelled exactly as in training.
    """
    table = frame.to_numpy(object).T.tolist()
    for index, (column, cells) in enumerate(zip(columns, table, strict=True)):
        if column.kind == "number":
            if not (_NUMBER_TYPES.issuperset(map(type, cells)) and abs(sum(cells)) < math.inf):
                return None
            table[index] = np.array(cells, float)
        elif isinstance(column, CategoricalColumn):
            if not all(type(cell) is str and cell in column.exact_strings for cell in cells):
                return None
            table[index] = cells, slice(None)
        elif not isinstance(column, UnusedColumn):
            return None
    return list(table)
