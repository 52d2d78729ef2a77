"""The nearest-neighbour posterior of rows that stay on disk."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from covary.compute import Array
from covary.compute.blocks import get_max_joint_neighbours, split_row_blocks
from covary.compute.dispatch import activate_namespace
from covary.compute.neighbours import Index
from covary.compute.threads import map_parallel
from covary.core.dataset import Dataset, add_elementwise
from covary.core.distinct import DistinctInputs
from covary.gp import GP
from covary.inference.coefficients import Coefficients
from covary.inference.posterior import Moments
from covary.inference.precision import WHITENING_MARGIN, select_precision
from covary.inference.propagation import set_unit_noise
from covary.inference.vecchia.full_scale import FullScalePosterior
from covary.inference.vecchia.low_rank import JITTER, LowRankPart, Projection
from covary.inference.vecchia.posterior import VecchiaPosterior
from covary.inference.vecchia.regions import (
    TREE_PRECISION,
    Region,
    Regions,
    map_region,
    unpack_table,
)
from covary.kernels.random_features import Functions, draw_seeds, generate_white_noise
from covary.likelihoods.additive import LOG_2PI

_MIN_NOISE_VARIANCE = 1e-100  # It keeps the precision of an exact observation finite.


class Neighbourhood(NamedTuple):
    """Some queries' neighbours in memory: a `Region.table`, and (queries, k) indices in it."""

    table: Array
    neighbours: Array
    is_recent: Array


def build_table(gp: GP, rows: Dataset) -> Array:
    """Return `rows`, which have Gaussian noise under `gp`, in the layout of `Region.table`."""
    precision = 1 / np.maximum(gp.gaussian.compute_noise_variance(rows), _MIN_NOISE_VARIANCE)
    return np.column_stack([rows.X, rows.y, precision, rows.copy_counts])


class RegionalPosterior(VecchiaPosterior):
    """Each query takes its neighbours from the one of `regions` that contains it.

    The first `indexed` rows of `data` are a uniform sample of the regions' rows, from which the
    evidence and the mean's coefficients are estimated. The others are recent: `update` added them,
    and they stay in memory. With inducing points `Z`, `sums` are those of `Projection.sum_rows`.
    """

    evidence_kind = "an approximation, for a sample of the rows"

    def __init__(
        self,
        gp: GP,
        data: Dataset,
        k: int,
        indexed: int,
        likelihood_size: tuple[int, int],
        regions: Regions,
        coefficients: Coefficients | None = None,
        log_evidence: float | None = None,
        precision: str = "float64",
        Z: Array | None = None,
        sums: Sequence[Array] = (),
    ) -> None:
        options = TREE_PRECISION, precision, True
        super().__init__(
            gp, data, k, indexed, likelihood_size, coefficients, log_evidence, *options
        )
        self.regions, self.Z, self.sums = regions, Z, list(sums)

    @classmethod
    def from_sample(cls, sample: VecchiaPosterior, regions: Regions) -> RegionalPosterior:
        """Return the posterior of the rows in `regions`, from that of a sample of them."""
        sizes = sample.k, sample.indexed, sample.likelihood_size
        evidence = sample.coefficients, sample.log_evidence
        return cls(sample.gp, sample.data, *sizes, regions, *evidence, sample.precision, sample.Z)

    def replace_fields(self, **changes: Any) -> RegionalPosterior:
        names = "gp data k indexed likelihood_size regions coefficients log_evidence precision Z"
        fields = {name: getattr(self, name) for name in (*names.split(), "sums")}
        return RegionalPosterior(**fields | changes)

    def is_valid(self) -> bool:
        """Whether the arrays, which may be from a file, agree in their shapes and indices."""
        (_, input_count), (_, target_count) = self.data.X.shape, self.data.y.shape
        return (
            self.regions.space.reference.shape[1] == input_count
            and self.regions.is_valid(target_count)
            and (
                self.Z is None
                or self.sums[0].shape == (len(self.Z), len(self.sums[1])) == self.sums[0].T.shape
            )
        )

    def add_inducing_points(self, Z: Array) -> RegionalPosterior:
        """Return a candidate, whose points are conditioned on `data` alone; see `sum_all_rows`."""
        precision = select_precision(self.gp, self.data, WHITENING_MARGIN)
        posterior = self.replace_fields(Z=Z, precision=precision)
        posterior.sums = posterior._sum_rows(self.data, self.gp)
        return posterior

    def sum_all_rows(self) -> RegionalPosterior:
        """Return a copy whose inducing points, if it has any, are conditioned on every row once."""
        if self.Z is None:
            return self
        sums = self._sum_rows(self.data[self.indexed :], self.gp)
        for region in self.regions.partition.regions:
            rows = unpack_table(map_region(self.regions.parts[region]).table, self.Z.shape[1])
            rows = rows[np.flatnonzero(self.regions.find_regions(rows.X) == region)]
            sums = add_elementwise(sums, self._sum_rows(rows, self._unit_noise_gp))
        return self.replace_fields(sums=sums)

    def _sum_rows(self, rows: Dataset, gp: GP) -> list[Array]:
        rows = replace(rows, y=rows.y - self._evaluate_trend(rows.X))
        return self._projection.sum_rows(rows, gp.gaussian.compute_noise_variance(rows))

    def update(self, new_data: Dataset) -> RegionalPosterior:
        sample = new_data[:: max(1, len(new_data) // self.likelihood_size[1])]
        mean, variance, _ = self.predict_moments(sample.X)
        total = variance + self.gp.gaussian.compute_noise_variance(sample)[:, None]
        deviance = ((sample.y - mean) ** 2 / total + np.log(total) + LOG_2PI).sum(axis=1).mean()
        return self.replace_fields(
            data=self.data.concatenate_rows(new_data),
            log_evidence=self.log_evidence - 0.5 * len(new_data) * float(deviance),
            sums=self.sums and add_elementwise(self.sums, self._sum_rows(new_data, self.gp)),
        )

    @property
    def values_per_row(self) -> int:
        return super().values_per_row + (0 if self.Z is None else self.k * len(self.Z))

    @cached_property
    def _projection(self) -> Projection:
        assert self.Z is not None
        return Projection(self.gp, self.Z, self.precision)

    @cached_property
    def _low_rank_solution(self) -> tuple[Array, Array]:
        return self._projection.solve_sums(*self.sums)

    @cached_property
    def _unit_noise_gp(self) -> GP:
        return set_unit_noise(self.gp)

    @cached_property
    def _recent(self) -> Region | None:
        if self.indexed == len(self.data):
            return None
        table = build_table(self.gp, self.data[self.indexed :])
        return Region.from_table(self.regions.space.metrics, table, self.data.X.shape[1])

    def _prepare_rows(self) -> object:
        low_rank = self.Z is None or (self._low_rank_solution, self._projection.prepare_caches())
        return self.regions.space.metrics, self._recent, self._unit_noise_gp, low_rank

    def _build_row_predictor(self) -> None:
        return None

    @activate_namespace(None)
    def _gather_neighbours(self, X: Array, k: int) -> Neighbourhood:
        """Search on the host, which reads only the pages that it needs."""
        regions, recent = self.regions.find_regions(X), self._recent
        neighbours, tables, masks, offset = np.empty((len(X), k), np.int64), [], [], 0
        for region_index in np.unique(regions).tolist():
            region = self.regions.open_region(region_index)
            sources = [region, recent] if recent else [region]
            trees: Any = list(zip(*(source.trees for source in sources), strict=True))
            index = Index(self.regions.space.metrics, trees, TREE_PRECISION, fills_slots=True)
            indices = index.find_neighbours(X[queries := regions == region_index], k)
            used, inverse = np.unique(np.maximum(indices, 0), return_inverse=True)
            neighbours[queries] = np.where(indices < 0, -1, offset + inverse)
            masks.append(is_recent := used >= len(region.table))
            tables.append(region.table.take(used[~is_recent], axis=0))
            if recent:
                tables.append(recent.table.take(used[is_recent] - len(region.table), axis=0))
            offset += len(used)
        return Neighbourhood(np.concatenate(tables), neighbours, np.concatenate(masks))

    def _build_local_posterior(self, table: Array) -> VecchiaPosterior:
        """Return a posterior of the rows of `table`, with no index: it must be given neighbours."""
        rows = unpack_table(table, self.data.X.shape[1])
        rows = replace(rows, X=np.ascontiguousarray(rows.X), y=np.ascontiguousarray(rows.y))
        arguments = self._unit_noise_gp, rows, self.k, len(rows), self.likelihood_size
        local = VecchiaPosterior(*arguments, None, 0.0, precision=self.precision)
        if self.Z is not None:
            local = FullScalePosterior(self.Z, *arguments, None, 0.0, precision=self.precision)
            local._projection = projection = self._projection
            A = projection.fill_features(
                rows.X, features := projection.allocate_features(len(rows))
            )
            precision = projection.compute_precision(rows.X, A, rows.relative_noise_variance)
            local._global = LowRankPart(features, precision, *self._low_rank_solution)
        inputs = DistinctInputs(rows, np.zeros(len(rows)), np.arange(len(rows)))
        local._inputs_and_index = inputs.subtract_trend(self.gp.trend), Index([], [], None)
        local._origin = self._origin
        return local

    def _select_neighbours(self, X: Array, k: int) -> tuple[VecchiaPosterior, Array]:
        table, neighbours, _ = self._gather_neighbours(X, k)
        return self._build_local_posterior(table), neighbours

    def _split_rows(self, n_rows: int) -> list[slice]:
        """With inducing points, a block holds the features of all its neighbours."""
        if self.Z is None:
            return super()._split_rows(n_rows)
        return split_row_blocks(n_rows, self.k * len(self.Z) // 8)

    def _locate_rows(self, X: Array) -> Array:
        return self.regions.find_regions(X)

    def _should_order_rows(self, row_count: int) -> bool:
        """In order, each region is mapped once."""
        return row_count > 1

    @cached_property
    def _in_double_precision(self) -> RegionalPosterior:
        double = self.replace_fields(precision="float64")
        if self.Z is not None:  # `sums` are whitened with this jitter.
            double._projection = Projection(self.gp, self.Z, "float64", JITTER[self.precision])
        double._prepare_caches(True)
        return double

    def _predict_leave_one_out(
        self, index: Array | slice, *, earlier_only: bool = False
    ) -> Moments:
        indices = np.arange(len(self.data))[index]
        indices = indices[order := self._order_rows(self.data.X[indices])]
        blocks = map_parallel(
            lambda part: self._predict_without_rows(indices[part]), self._split_rows(len(indices))
        )
        return Moments.from_blocks(blocks).restore_order(order)

    def _predict_without_rows(self, indices: Array) -> Moments:
        """Predict the rows `indices` of `data`. Each is found among its own neighbours."""
        rows, input_count = self.data[indices], self.data.X.shape[1]
        table, neighbours, is_recent = self._gather_neighbours(rows.X, self.k + 1)
        stored, held_out = unpack_table(table, input_count), build_table(self.gp, rows)
        is_match = (stored.X[neighbours] == rows.X[:, None]).all(axis=2) & (neighbours >= 0)
        is_match &= is_recent[neighbours] == (indices >= self.indexed)[:, None]
        # Recent rows are not merged, so a row may have several matches.
        is_equal = is_match & (stored.y[neighbours] == rows.y[:, None]).all(axis=2)
        slots, queries = (1 * is_match + is_equal).argmax(axis=1), np.arange(len(rows))
        matches, has_match = neighbours[queries, slots], is_match.any(axis=1)
        has_replicates = has_match & (table[matches, -1] > held_out[:, -1] + 0.5)
        is_kept = np.ones(neighbours.shape, bool)
        is_kept[queries, np.where(has_match & ~has_replicates, slots, self.k)] = False
        neighbours = neighbours[is_kept].reshape(len(rows), self.k)
        local = self._build_local_posterior(table)
        y, noise = stored.y[neighbours], local._gather_noise(neighbours)
        # A replicated row keeps its input as a neighbour, with its contribution removed.
        row, slot = np.nonzero((neighbours == matches[:, None]) & has_replicates[:, None])
        precision = held_out[row, -2]
        ratio = precision / np.maximum(1 / noise[row, slot] - precision, 1e-3 * precision)
        y[row, slot] += ratio[:, None] * (y[row, slot] - rows.y[row])
        noise[row, slot] *= 1 + ratio
        return local._compute_conditional_moments(rows.X, neighbours, y, noise, matches)

    def _sample_errors(self, prior: Functions, rng: np.random.Generator) -> Functions:
        """Simulated noise is a hash of the input, so it agrees between overlapping regions."""
        count = prior(self.data.X[:1]).shape[1]
        first = self._select_neighbours(self.data.X[:1], 1)[0]
        seeds, v = draw_seeds(count, rng), first._sample_global_errors(prior, count, rng)

        def compute_block_errors(X: Array) -> Array:
            local, neighbours = self._select_neighbours(X, self.k)
            noise = np.sqrt(local._noise)[:, None] * generate_white_noise(local.data.X, seeds)
            return local._subtract_prediction(prior, X, neighbours, prior(local.data.X) + noise, v)

        def compute_errors(X: Array) -> Array:
            errors, order = np.empty((len(X), count)), self._order_rows(X)
            for part in self._split_rows(len(X)):
                errors[order[part]] = compute_block_errors(X[order[part]])
            return errors

        return compute_errors

    def _compute_lower_covariance(self, X: Array) -> Array:
        self._prepare_caches(True)
        k = min(self.k, get_max_joint_neighbours(len(X), self.regions.row_count))
        local, neighbours = self._select_neighbours(X, k)
        return local._compute_joint_covariance(X, neighbours)

    def _is_covariance_approximate(self, row_count: int) -> bool:
        return True
