"""Minibatches that are informative about both long and short lengthscales."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np

from covary.compute import Array
from covary.compute.neighbours import Index
from covary.compute.threads import map_parallel
from covary.core.dataset import Dataset
from covary.core.parameters import Scales
from covary.inference.vecchia.metrics import build_metrics
from covary.kernels import Kernel
from covary.training.stochastic import STEPS_PER_ROUND

# The uniformly sampled fraction of a batch is _RANDOM_ROWS / n_rows, clipped to these bounds.
_RANDOM_ROWS, _RANDOM_FRACTION_BOUNDS = 3000, (0.1, 0.5)
_MAX_SCIPY_ROWS = 50_000
_CLUSTER_COUNTS = 16, 6, 1  # Each batch has one of these numbers of clusters.


def compute_balanced_probabilities(labels: Array) -> Array:
    """Return a probability for each row of 0/1 `labels`, with the same total for each class."""
    classes = labels.argmax(axis=1) if labels.shape[1] > 1 else labels[:, 0].astype(int)
    probabilities = 1 / np.bincount(classes)[classes]
    return np.asarray(probabilities / probabilities.sum())


def sample_cluster(data: Dataset, size: int, rng: np.random.Generator) -> Dataset:
    """Return the `size` rows nearest to a random row, which preserves the local input density."""
    centre = data.X[rng.integers(len(data))]
    distances = np.abs(data.X - centre) @ (1 / Scales.from_data(data.X, 1.0).std)
    return data[np.sort(np.argsort(distances, kind="stable")[:size])]


class Batches:
    """Draws batches that are partly random rows, and partly clusters of neighbours.

    With `has_labels`, cluster centres are class-balanced, so that rare classes are represented.
    With `by_location`, all stacked outputs at an input are drawn together, which identifies their
    correlations. Each step of learning draws two batches for each of `pair_count`.
    """

    def __init__(
        self,
        data: Dataset,
        batch_rows: int,
        pool_rows: int,
        rng: np.random.Generator,
        *,
        has_labels: bool = False,
        by_location: bool = False,
        pair_count: int = 1,
    ) -> None:
        self.pool, self.rng, self.pair_count = data.sample(pool_rows, rng), rng, pair_count
        self._by_location = by_location
        self.size = min(len(data), batch_rows)
        fraction = np.clip(_RANDOM_ROWS / len(data), *_RANDOM_FRACTION_BOUNDS)
        self._input_indices, self._inputs = np.arange(len(self.pool)), self.pool.X
        if by_location:
            _, first, self._input_indices = np.unique(
                self.pool.X[:, :-1], axis=0, return_index=True, return_inverse=True
            )
            self._inputs = self.pool.X[first]
        self._inputs_per_batch = math.ceil(self.size * len(self._inputs) / len(self.pool))
        self._random_count = int(fraction * self._inputs_per_batch)
        self._clusters: list[Array] = []
        self._probabilities = None
        if has_labels:
            self._probabilities = compute_balanced_probabilities(self.pool.y)
        if (weight := self.pool.weight) is not None:
            # Subsample each row's duplicates at the batch's sampling fraction.
            copies = self.pool.copy_counts
            kept = 1 + (copies - 1) * self.size / len(data)
            self.pool = replace(self.pool, weight=weight * kept / copies, copies=kept)

    def draw_batch(self, build_kernel: Callable[[], Kernel]) -> Dataset:
        if self.size == len(self.pool):
            return self.pool
        if not self._clusters:
            self._clusters = self._draw_clusters(build_kernel())
        cluster_indices = self._clusters.pop()
        random_indices = self.rng.choice(len(self._inputs), self._random_count, replace=False)
        rows = np.sort(np.append(cluster_indices, random_indices))
        rows = rows[np.diff(rows, prepend=-1) > 0]
        if self._by_location:
            rows = np.flatnonzero(np.isin(self._input_indices, rows, kind="table"))
        # Cap the batch at 2 · size rows, because one input may account for most of the pool.
        return self.pool[rows[:: 1 + len(rows) // (2 * self.size)]]

    def _draw_clusters(self, kernel: Kernel) -> list[Array]:
        """Return the cluster indices for several batches, using the metric of `kernel`."""
        X, clustered_count = self._inputs, self._inputs_per_batch - self._random_count
        # SciPy's tree needs no compiling, and a tiled one is built in parallel.
        precision = "float32" if len(X) > _MAX_SCIPY_ROWS else None
        index = Index.from_data(build_metrics(kernel, X), X, precision)
        batch_count = 2 * self.pair_count * STEPS_PER_ROUND // len(_CLUSTER_COUNTS)
        centres = [
            self.rng.choice(len(X), (batch_count, cluster_count), p=self._probabilities)
            for cluster_count in _CLUSTER_COUNTS
        ]

        def find_members(indices: Array) -> Array:
            size = max(clustered_count // indices.shape[1], 1)
            return index.find_neighbours(X[indices.ravel()], size).reshape(len(indices), -1)

        blocks = [block for indices in centres for block in np.split(indices, self.pair_count)]
        clusters = list(chain.from_iterable(map_parallel(find_members, blocks)))
        return [clusters[i] for i in self.rng.permutation(len(clusters))]
