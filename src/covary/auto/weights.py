"""What repeated rows mean for the noise.

Copies of a row are merged into one with their total weight. As separate measurements they would
imply zero noise. So where the noise is learned, they only raise the row's sampling weight, unless
the table is so discrete that separate observations are often equal.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from covary.auto.config import FitConfig
from covary.calibration.label_link import expand_classes
from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.distinct import DistinctInputs
from covary.core.target_transform import round_to_ties
from covary.core.weights import WeightScale
from covary.likelihoods import Additive, Gaussian
from covary.training.context import FitContext


class MergedRows(NamedTuple):
    """See `FittedGP` for `row_indices` and `unit_weight`."""

    data: Dataset
    row_indices: Array | None = None
    unit_weight: float | None = None


def merge_copies(config: FitConfig, data: Dataset, context: FitContext) -> MergedRows:
    likelihood = config.likelihood
    # At fixed parameters a Gaussian fit is the same either way, and merging takes time.
    is_fixed = not config.optimize and isinstance(likelihood, Gaussian) and not config.has_labels
    if config.is_literal or is_fixed or data.in_memory_sample is not data:
        return MergedRows(data)
    if len(np.unique(round_to_ties(data.y)[:, 0])) == len(data):
        return MergedRows(data)
    distinct = DistinctInputs.from_data(data, by_target=True)
    if len(distinct) == len(data):
        return MergedRows(data)
    indices = distinct.inverse_indices
    merged = replace(distinct.data, copies=np.bincount(indices, data.copy_counts))
    learns_noise = (
        config.optimize
        and isinstance(likelihood, Additive)
        and "noise_std" not in likelihood.get_fixed_names()
    )
    if not learns_noise or _are_copies_observations(config, merged):
        return MergedRows(merged, indices)
    context.add_note("Each set of repeated rows is one observation, with their total weight.")
    scale = WeightScale.from_weights(merged.row_weights, merged.y)
    return MergedRows(scale.convert_weights(merged), indices, scale.unit)


def _are_copies_observations(config: FitConfig, merged: Dataset) -> bool:
    """Whether equal rows arose separately: targets often tie, and inputs recur."""
    # New labelled rows are often copies too, unless a whole class was repeated.
    if config.has_labels and expand_classes(merged.y[merged.copy_counts == 1]).any(axis=0).all():
        return True
    row_count, thresholds = len(merged), config.thresholds
    keys = merged.y @ np.arange(1, merged.y.shape[1] + 1)
    ties = np.unique(round_to_ties(keys), return_counts=True)[1]
    if (ties * (ties - 1)).sum() <= thresholds.min_tie_fraction * row_count * (row_count - 1):
        return False
    input_count = len(DistinctInputs.from_data(merged))
    return input_count <= (1 - thresholds.min_replicate_fraction) * row_count
