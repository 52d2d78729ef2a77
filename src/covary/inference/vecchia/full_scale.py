"""Inducing points for a low-rank component of the function, and neighbours for the residual.

This is the full-scale approximation of Sang and Huang (2012). With whitened features A = K_nm L⁻ᵀ,
f = A v + r, where r has the kernel K − A Aᵀ. All the rows inform v, with r taken as independent
noise, and a row's neighbours then inform its r.
"""

from functools import cached_property

import numpy as np

from covary.compute import Array, linalg
from covary.compute.dispatch import cached_by_device, to_device
from covary.compute.memory import require_memory
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference.coefficients import Coefficients
from covary.inference.posterior import Moments
from covary.inference.precision import WHITENING_MARGIN, select_precision
from covary.inference.vecchia.low_rank import JITTER, LowRankPart, Projection
from covary.inference.vecchia.posterior import Solution, VecchiaPosterior
from covary.inference.vecchia.row_predictor import GlobalPart
from covary.kernels.random_features import Functions
lazy from covary.compute.group_products import subtract_feature_gram_, subtract_weighted_features_


class FullScalePosterior(VecchiaPosterior):
    """A Vecchia posterior with inducing points `Z`, of shape (points, columns)."""

    Z: Array

    def __init__(
        self,
        Z: Array,
        gp: GP,
        data: Dataset,
        k: int,
        indexed: int,
        likelihood_size: tuple[int, int],
        coefficients: Coefficients | None = None,
        log_evidence: float | None = None,
        tree_precision: str | None = None,
        precision: str = "float64",
        fills_slots: bool = False,
    ) -> None:
        options = tree_precision, precision, fills_slots
        super().__init__(
            gp, data, k, indexed, likelihood_size, coefficients, log_evidence, *options
        )
        self.Z = Z

    @classmethod
    def from_neighbours(cls, neighbours: VecchiaPosterior, Z: Array) -> FullScalePosterior:
        """Add inducing points `Z` to `neighbours`, reusing its search trees and log evidence."""
        gp, data, precision = neighbours.gp, neighbours.data, neighbours.precision
        if precision == "float32":
            precision = select_precision(gp, data, WHITENING_MARGIN)
        sizes = neighbours.k, neighbours.indexed, neighbours.likelihood_size
        options = neighbours.tree_precision, precision, neighbours.fills_slots
        posterior = cls(Z, gp, data, *sizes, None, None, *options)
        for name in {"_indexed_inputs", "_index", "_evidence"}.intersection(vars(neighbours)):
            setattr(posterior, name, getattr(neighbours, name))
        return posterior

    def _replace_data(self, gp: GP, data: Dataset, indexed: int) -> FullScalePosterior:
        sizes = self.k, indexed, self.likelihood_size
        return FullScalePosterior(self.Z, gp, data, *sizes, **self._options)

    @property
    def values_per_row(self) -> int:
        return super().values_per_row + len(self.Z)

    @cached_property
    def _projection(self) -> Projection:
        return Projection(self.gp, self.Z, self.precision)

    @cached_by_device
    def _global(self) -> LowRankPart:
        unique_inputs, projection = self._inputs_and_index[0], self._projection
        row_count, point_count = len(unique_inputs), len(self.Z)
        require_memory(
            np.dtype(self.precision).itemsize * row_count * point_count,
            f"{point_count:,} inducing points for {row_count:,} rows",
            "use fewer points",
            resident=True,
        )
        features, precision = (
            projection.allocate_features(row_count),
            to_device(np.empty(row_count)),
        )

        def store_block(rows: slice, block_features: Array, block_precision: Array) -> None:
            features[rows], precision[rows] = block_features, block_precision

        sums = projection.sum_rows(unique_inputs.data, self._noise, store_block)
        return LowRankPart(features, precision, *map(to_device, projection.solve_sums(*sums)))

    def _get_global_part(self) -> GlobalPart:
        low_rank = self._global
        return GlobalPart(
            self._projection.predictor,
            self._projection.whitener,
            low_rank.features,
            self._fitted,
            low_rank.mean,
            low_rank.inverse_factor,
        )

    def _prepare_rows(self) -> object:
        return self._fitted, super()._prepare_rows()

    def _solve_residual(
        self, groups: Array, neighbours: Array, y: Array, noise: Array
    ) -> tuple[Solution, Array]:
        """Return the solution for r, and each row's features minus its neighbours' prediction."""
        features, queries = self._global.features, self._projection.allocate_features(len(groups))
        residuals = self._projection.fill_features(groups[:, -1], queries)

        def subtract_low_rank(K: Array, rows: slice) -> None:
            subtract_feature_gram_(K, features, queries[rows], neighbours[rows])

        solution = self._solve_groups(
            groups, y - self._fitted.take(neighbours), noise, subtract_low_rank
        )
        subtract_weighted_features_(queries, features, neighbours, solution.weights)
        return solution, residuals

    @cached_by_device
    def _fitted(self) -> Array:
        fitted: Array = self._global.features[:, : len(self.Z)] @ self._global.mean[:, 0]
        return fitted

    def _compute_conditional_moments(
        self, X: Array, neighbours: Array, y: Array, noise: Array, held_out: Array | None = None
    ) -> Moments:
        groups, low_rank = self._gather_groups(X, neighbours), self._global
        solution, residual_features = self._solve_residual(groups, neighbours, y[:, :, 0], noise)
        mean, variance, roughness = self._assemble_moments(groups, y, noise, solution)
        mean += residual_features @ low_rank.mean
        residual_features = linalg.multiply_lower_(
            residual_features, low_rank.inverse_factor, transpose=True
        )
        variance += linalg.compute_row_dots(residual_features, residual_features)[:, None]
        if held_out is None:
            return Moments(mean, variance, roughness)
        # Downdate v for each row too. Its replicates remain, with the values in the neighbour slot.
        old_precision, target = low_rank.precision[held_out], self._inputs_and_index[0].y[held_out]
        new_precision, replicate_mean = np.zeros(len(X)), np.zeros_like(target)
        row, slot = np.nonzero(neighbours == held_out[:, None])
        new_precision[row] = 1 / (
            1 / old_precision[row] - self._noise[held_out[row]] + noise[row, slot]
        )
        replicate_mean[row] = y[row, slot]
        A = low_rank.features[held_out, : len(self.Z)]
        mean_correction = old_precision[:, None] * (
            self.gp.append_basis(X, target) - (fitted := A @ low_rank.mean)
        )
        mean_correction -= new_precision[:, None] * (
            self.gp.append_basis(X, replicate_mean) - fitted
        )
        A = linalg.multiply_lower_(A, low_rank.inverse_factor, transpose=True)
        cross_covariance = linalg.compute_row_dots(residual_features, A)
        removed_precision = old_precision - new_precision
        gain = cross_covariance / np.maximum(
            1 - removed_precision * linalg.compute_row_dots(A, A), 1e-12
        )
        return Moments(
            mean - gain[:, None] * mean_correction,
            variance + (gain * cross_covariance * removed_precision)[:, None],
            roughness,
        )

    def _compute_block_weights(self, X: Array, neighbours: Array) -> tuple[Array, Array]:
        noise = self._gather_noise(neighbours)
        solution, residual_features = self._solve_residual(
            self._gather_groups(X, neighbours), neighbours, 0 * noise, noise
        )
        return solution.weights, residual_features.astype(float)

    def _sample_global_errors(
        self, prior: Functions, count: int, rng: np.random.Generator
    ) -> Array:
        """Return the v of the `prior` samples, minus a zero-mean sample from v's posterior."""
        u = prior(self.Z)
        u += np.sqrt(JITTER[self.precision] * np.mean(u**2)) * rng.standard_normal(u.shape)
        return np.asarray(
            self._projection.whitener @ u
            - self._global.inverse_factor.T @ rng.standard_normal(u.shape)
        )

    def _compute_joint_covariance(self, X: Array, neighbours: Array) -> Array:
        """Return the error covariance of r (that of f minus the low-rank part) plus that of v."""
        weights, residual_features = self._compute_weights(X, neighbours)
        covariance = (
            self._compute_error_covariance(X, neighbours, weights)
            - residual_features @ residual_features.T
        )
        residual_features = residual_features @ np.asarray(self._global.inverse_factor).T
        return np.asarray(covariance + residual_features @ residual_features.T)
