"""Adding rows to the regions of a `RegionalPosterior`."""

import math
from dataclasses import dataclass, replace

import numpy as np

from covary.compute import Array
from covary.compute.dispatch import activate_namespace
from covary.compute.memory import release_freed_memory
from covary.compute.partition import OVERLAP_GROWTH, Partition
from covary.core.dataset import Dataset, ProgressCallback, Shuffle, ignore_progress
from covary.core.distinct import DistinctInputs, hash_rows
from covary.core.parts import Part, TemporaryStore, require_disk
from covary.gp import GP
from covary.inference.inducing import InducingPosterior
from covary.inference.posterior import Posterior
from covary.inference.propagation import PropagatedPosterior, set_unit_noise
from covary.inference.vecchia.posterior import VecchiaPosterior
from covary.inference.vecchia.regional import RegionalPosterior, build_table
from covary.inference.vecchia.regions import Region, Regions, SearchSpace, map_region, unpack_table
from covary.likelihoods import Gaussian
from covary.training.propagation import approximate_sites

# A region's table has about this many values, which bounds the memory of building one.
_REGION_VALUES = 3_500_000
# A region has at least this fraction of its rows as distinct inputs, or it would lack neighbours.
_MIN_DISTINCT_FRACTION = 1 / 32
_POINTS_PER_REGION = 2000  # Sampled inputs, which estimate a split's quantile within 1%.
_TREE_BYTES_PER_VALUE = 6  # Leaves of float32 are about two thirds full.
# Updates stay in memory up to this fraction of a region's rows, as rewriting regions is slower.
_RECENT_FRACTION = 0.25


def _merge_inputs(rows: Dataset, *, by_target: bool, counts_copies: bool) -> Dataset:
    """Merge replicates, and sum their `copies`; without `counts_copies`, equal rows count as 1."""
    distinct = DistinctInputs.from_data(rows, by_target=by_target)
    if len(distinct) == len(rows):
        return rows
    copies = np.bincount(distinct.inverse_indices, rows.copy_counts)
    if not counts_copies:
        is_one_row = copies == np.bincount(distinct.inverse_indices)
        copies[is_one_row & (distinct.sum_of_squares == 0)] = 1.0
    return replace(distinct.data, copies=copies)


@dataclass(frozen=True)
class _RegionBuilder:
    """The steps of a `Shuffle`. It holds no file, so Dask can send it to workers.

    Rows with Gaussian noise are shuffled as a `Region.table`, and others as `Dataset.to_matrix`.
    With `merges_blocks`, replicates are merged before the shuffle, as one input may have millions.
    """

    gp: GP
    space: SearchSpace
    partition: Partition
    counts_copies: bool
    merges_blocks: bool

    def _merge_table(self, table: Array) -> Array:
        rows = unpack_table(table, self.space.reference.shape[1])
        merged = _merge_inputs(rows, by_target=False, counts_copies=self.counts_copies)
        return table if merged is rows else build_table(set_unit_noise(self.gp), merged)

    def _merge_copies(self, rows: Dataset) -> Dataset:
        return _merge_inputs(rows, by_target=True, counts_copies=self.counts_copies)

    def assign_rows(self, rows: Dataset) -> tuple[Array, Array]:
        """Return a matrix of rows, and the position of each one's region among the regions."""
        if isinstance(self.gp.likelihood, Gaussian):
            matrix = build_table(self.gp, rows)
            matrix = self._merge_table(matrix) if self.merges_blocks else matrix
        else:
            matrix = (self._merge_copies(rows) if self.merges_blocks else rows).to_matrix()
        points = self.space.compute_points(matrix[:, : rows.X.shape[1]])
        indices, regions = self.partition.assign_points(points)
        return matrix.take(indices, axis=0), np.searchsorted(self.partition.regions, regions)

    def build_region(self, matrix: Array, old_table: Array | None = None) -> list[Array]:
        """Return `Region.to_arrays`, for new rows in any order and the region's earlier ones."""
        input_count = self.space.reference.shape[1]
        table = matrix.take(np.argsort(hash_rows(list(matrix.T))), axis=0)
        if len(table) and not isinstance(self.gp.likelihood, Gaussian):
            rows = self._merge_copies(Dataset.from_matrix(table, input_count))
            fixed = None if old_table is None else unpack_table(old_table, input_count)
            sites = replace(approximate_sites(self.gp, rows, fixed).rows, copies=rows.copy_counts)
            table = build_table(set_unit_noise(self.gp), sites)
        if old_table is not None:
            table = np.concatenate([old_table, table]) if len(table) else old_table
        table = self._merge_table(table)
        return Region.from_table(self.space.metrics, table, input_count).to_arrays()


def _split_regions(regions: Regions, inputs: DistinctInputs, row_count: int) -> Partition:
    """Split each region that would grow too large. `inputs` are of a sample of `row_count` rows."""
    # An input that the sample has once stands for many others, and one that recurs for itself.
    is_single = np.bincount(inputs.inverse_indices) == 1
    distinct_fraction = (
        is_single.sum() / len(inputs.inverse_indices) + (~is_single).sum() / row_count
    ).item()
    effective_row_count = row_count * min(1.0, distinct_fraction / _MIN_DISTINCT_FRACTION)
    step = max(
        1, len(inputs) // (_POINTS_PER_REGION * math.ceil(effective_row_count / regions.max_rows))
    )
    points = regions.space.compute_points(inputs.X[::step])
    partition, region_indices = regions.partition, regions.partition.find_regions(points)
    for region in np.unique(region_indices):
        members, rows_per_point = (
            points[region_indices == region],
            effective_row_count / len(points),
        )
        if regions.parts[region] is not None:
            old_table = map_region(regions.parts[region]).table
            if len(old_table) + len(members) * rows_per_point < 2 * regions.max_rows:
                continue
            old_points = regions.space.compute_points(
                old_table[:: max(1, round(rows_per_point)), : inputs.X.shape[1]]
            )
            members = np.vstack([members, old_points[partition.find_regions(old_points) == region]])
        count = math.ceil(len(members) * max(1.0, rows_per_point) / regions.max_rows)
        partition = partition.split_region(region, members, count)
    return partition


def _select_old_rows(old: Regions, partition: Partition, region: int) -> Array | None:
    """Return the rows of `old` that belong to `region` of `partition`, which refines it."""
    ancestor, children = region, partition.nodes[:, 0]
    while ancestor >= len(old.parts):
        ancestor = int(np.flatnonzero((children == ancestor) | (children == ancestor - 1))[0])
    if old.parts[ancestor] is None:
        return None
    table = map_region(old.parts[ancestor]).table
    if ancestor == region:
        return table
    points = old.space.compute_points(table[:, : old.space.reference.shape[1]])
    indices, regions = partition.assign_points(points, ancestor)
    return table[indices[regions == region]] if (regions == region).any() else None


@activate_namespace(None)
def add_to_regions(
    regions: Regions,
    gp: GP,
    rows: Dataset,
    *,
    counts_copies: bool = True,
    progress: ProgressCallback = ignore_progress,
) -> Regions:
    """Return `regions` with the standardised `rows`. Regions that get none keep their parts."""
    space, is_first = regions.space, regions.row_count == 0
    inputs = DistinctInputs.from_data(Dataset(rows.X, rows.y[:, :1]))
    partition = _split_regions(regions, inputs, len(rows))
    replicate_count = (1 - len(inputs) / len(rows.X)) * len(rows)
    builder = _RegionBuilder(
        gp, space, partition, counts_copies, replicate_count > regions.max_rows
    )
    del inputs
    width = builder.assign_rows(rows.in_memory_sample[:1])[0].shape[1]
    bytes_per_row = 16 * width + _TREE_BYTES_PER_VALUE * (len(partition.scales) + 2)
    if len(indices := partition.regions) > 1:  # One region may be of few distinct inputs.
        require_disk(OVERLAP_GROWTH * len(rows) * bytes_per_row, f"keeping {len(rows):,} rows")
    parts: list[Part | None] = [None] * len(partition.nodes)

    def store_region(key: int, result: list[Array] | Array) -> None:
        region = int(indices[key])
        if not isinstance(result, list):
            result = builder.build_region(result, _select_old_rows(regions, partition, region))
        parts[region] = store.write_arrays(result)

    release_freed_memory()
    with TemporaryStore() as store:
        # Earlier rows are on this machine, so a region that has some is built here.
        reduce = builder.build_region if is_first else np.asarray
        shuffle = Shuffle(builder.assign_rows, reduce, store_region, len(indices), width)
        rows.run_shuffle(shuffle, progress)
        for key, region in enumerate(indices):
            if parts[region] is None and region < len(regions.parts):
                parts[region] = regions.parts[region]
            elif parts[region] is None:
                store_region(key, np.empty((0, width)))
    release_freed_memory()
    return Regions(space, partition, parts, regions.row_count + len(rows), regions.max_rows)


@activate_namespace(None)
def create_regions(gp: GP, rows: Dataset) -> Regions:
    """Return one empty region, in the metrics of `gp` on `rows`, which may be a stream."""
    space, width = SearchSpace.from_inputs(gp.kernel, rows.X), rows.X.shape[1] + rows.y.shape[1] + 2
    partition = Partition.from_scales(space.estimate_scales(rows.X))
    return Regions(space, partition, [None], 0, min(len(rows.X) // 2, _REGION_VALUES // width))


def _get_gaussian_posterior(posterior: Posterior) -> Posterior:
    return posterior.inner if isinstance(posterior, PropagatedPosterior) else posterior


def find_regions(posterior: Posterior) -> Regions | None:
    inner = _get_gaussian_posterior(posterior)
    return inner.regions if isinstance(inner, RegionalPosterior) else None


def update_posterior(posterior: Posterior, rows: Dataset) -> Posterior:
    """Condition on the standardised `rows`. With neighbours, a stream's rows go to regions."""
    inner, regions = _get_gaussian_posterior(posterior), find_regions(posterior)
    if not isinstance(inner, VecchiaPosterior):
        if rows.in_memory_sample is not rows and not isinstance(inner, InducingPosterior):
            raise ValueError(
                f"a model with correlated outputs or gradients needs the {len(rows):,} new rows in "
                "memory, and these are streamed; pass them as one table"
            )
        return posterior.update(rows)
    sampled_count = inner.indexed if regions else 0
    recent = inner.data[sampled_count:]
    if rows.in_memory_sample is rows and (
        not regions or len(recent) + len(rows) <= _RECENT_FRACTION * regions.max_rows
    ):
        return posterior.update(rows)
    regions = old = regions or create_regions(inner.gp, rows)
    if len(recent):
        regions = add_to_regions(regions, inner.gp, recent)
    regions = add_to_regions(regions, posterior.gp, rows)
    # The sample stays uniform, as each source of rows is thinned to the lowest sampling rate.
    assert posterior.data is not None
    sample = posterior.data.concatenate_rows(rows.in_memory_sample)
    rates = np.repeat(
        [sampled_count / max(1, old.row_count), 1.0, len(rows.X) / len(rows)],
        [sampled_count, len(recent), len(rows.X)],
    )
    rate = min(rates.min(), 2 * regions.max_rows / regions.row_count)
    sample = sample[np.flatnonzero(np.random.default_rng(0).random(len(rates)) * rates < rate)]
    sites = None if inner is posterior else approximate_sites(posterior.gp, sample)
    data = sites.rows if sites else sample
    sizes = inner.k, len(data), inner.likelihood_size
    updated = RegionalPosterior(
        inner.gp, data, *sizes, regions, precision=inner.precision, Z=inner.Z
    )
    updated = updated.finish_conditioning().sum_all_rows()
    return PropagatedPosterior(posterior.gp, sample, updated, sites.excess) if sites else updated
