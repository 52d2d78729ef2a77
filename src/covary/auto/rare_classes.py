"""Completing a stream's uniform sample with the rows of classes that it hardly has."""

import numpy as np

from covary.auto.thresholds import Thresholds
from covary.calibration.label_link import expand_classes
from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.distinct import hash_rows
from covary.training.context import FitContext


def sample_rare_classes(
    stream: Dataset, thresholds: Thresholds, context: FitContext
) -> tuple[Dataset, Array | None]:
    """Return a sample, and each class's sampling weight in it; None if it is the uniform one.

    `stream.y` holds labels as columns of 0 and 1. If a class is rare, the stream is read once.
    """
    sample, min_rows = stream.in_memory_sample, thresholds.min_calibration_rows
    counts, uniform_rate = expand_classes(sample.y).sum(axis=0), len(sample) / len(stream)
    if not (is_rare := counts < min_rows).any():
        return sample, None
    rates = np.where(is_rare, np.minimum(1.0, uniform_rate * min_rows / (counts + 1)), 0.0)

    def select_rows(block: Dataset) -> Dataset:
        draws = np.random.default_rng(hash_rows(list(block.X[:1].T))).random(len(block))
        return block[np.flatnonzero(draws < expand_classes(block.y) @ rates)]

    blocks = stream.map_blocks(select_rows, context.progress)
    common = sample[np.flatnonzero(expand_classes(sample.y) @ is_rare == 0)]
    multipliers = 1 / np.where(is_rare, rates, uniform_rate)
    return Dataset.from_blocks([common, *blocks]), multipliers
