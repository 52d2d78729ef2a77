"""A classifier's classes: their order, their encoding as targets, and their weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from covary.compute import Array
from covary.estimators.levels import normalize_string
from covary.io.frames import as_sheet, is_dask, is_frame
from covary.io.schema import Spelling


def deduplicate_labels(labels: frozenset[Any], declared: bool) -> Array:
    """Deduplicate `labels`, ignoring case unless they are `declared` categories.

    Each block of a file normalizes case independently, so blocks may disagree.
    """
    label_by_key = {label if declared else str(label).casefold(): label for label in sorted(labels)}
    return np.unique(list(label_by_key.values()))


def order_classes(classes: Array, y: Any, spelling: Spelling | None, *, is_ordinal: bool) -> Array:
    """Return the sorted `classes` in the order of an ordered categorical `y`, or of its column."""
    order, dtype = spelling.order if spelling else (), getattr(y, "dtype", None)
    if is_frame(y) and not is_dask(y):
        order = as_sheet(y).spelling(as_sheet(y).names[0]).order
    if getattr(dtype, "ordered", False) or type(dtype).__name__ == "Enum":  # pandas, or Polars.
        order = tuple(map(str, getattr(dtype, "categories", ())))
    if not order:
        if is_ordinal and len(classes) > 2 and classes.dtype.kind in "OU":
            raise ValueError(
                f"likelihood='ordinal' needs the order of the labels {classes[:5].tolist()}; give "
                "y as numbers or an ordered categorical, or use --order on the command line"
            )
        return classes
    ranks = {normalize_string(label): i for i, label in enumerate(order)}
    ranks |= {label: i for i, label in enumerate(order)}
    keys = [str(c) if str(c) in ranks else normalize_string(str(c)) for c in classes]
    if unknown := [key for key in keys if key not in ranks]:
        raise ValueError(f"the label {unknown[0]!r} is not in the order {list(order[:20])}")
    return classes[np.argsort([ranks[key] for key in keys])]


def encode_indices(classes: Array, labels: Array) -> Array:
    """Return the (n_rows, 1) indices of `labels` in `classes`, as floats."""
    distinct, index = np.unique(labels, return_inverse=True)
    index_by_label = {str(c).casefold(): i for i, c in enumerate(classes)} | {
        c: i for i, c in enumerate(classes)
    }
    class_indices = [
        index_by_label[label if label in index_by_label else str(label).casefold()]
        for label in distinct
    ]
    return np.array(class_indices, dtype=float)[index, None]


def encode_one_hot(classes: Array, is_binary: bool, labels: Array) -> Array:
    """Return one-hot (n_rows, n_classes) `labels`; if `is_binary`, only the second column."""
    indices = encode_indices(classes, labels)
    return indices if is_binary else np.asarray(indices == np.arange(len(classes)), dtype=float)


def compute_class_weights(class_weight: Any, classes: Array, frequencies: Array) -> Array | None:
    """Return a weight for each of `classes`. One that a mapping omits has the weight 1."""
    if class_weight is None:
        return None
    if isinstance(class_weight, str) and class_weight == "balanced":
        return np.asarray(1 / np.where(frequencies > 0, frequencies, frequencies.max()))
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            "class_weight must be None, 'balanced' or a mapping from labels to weights, not "
            f"{class_weight!r}"
        )
    labels = classes.tolist()
    # A fold of cross-validation may lack a class, so a label is wrong only if another is omitted.
    if (unknown := set(class_weight) - set(labels)) and set(labels) - set(class_weight):
        raise ValueError(f"class_weight has {unknown.pop()!r}, and the labels are {labels[:20]}")
    weights = np.array([class_weight.get(label, 1.0) for label in labels], dtype=float)
    if not (np.isfinite(weights) & (weights > 0)).all():
        raise ValueError(f"class_weight must be finite and positive, not {class_weight!r}")
    return weights
