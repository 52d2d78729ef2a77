"""The posterior that predicts each new row from its nearest training rows."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from covary.compute import Array, get_namespace
from covary.compute.blocks import (
    COVARIANCE_BLOCK_SIZE,
    get_groups_per_batch,
    get_max_joint_neighbours,
    should_rebuild_index,
    split_neighbour_blocks,
    split_row_blocks,
)
from covary.compute.dispatch import cached_by_device, is_device_active, to_device
from covary.compute.neighbours import Index
from covary.compute.pairs import Cross, Neighbourhoods
from covary.compute.plan.kernel_plan import select_origin
from covary.compute.threads import map_parallel, split_rows, sum_parallel, take_rows
from covary.core.dataset import Dataset
from covary.core.distinct import DistinctInputs
from covary.gp import GP
from covary.inference.coefficients import Coefficients
from covary.inference.posterior import Moments, Posterior, compute_central_differences
from covary.inference.row_predictors import RowPredictor, RowPredictorPool
from covary.inference.vecchia.conditionals import Conditionals, ConditioningSets, compute_roughness
from covary.inference.vecchia.metrics import build_metrics
from covary.inference.vecchia.row_predictor import GlobalPart, NeighbourRowPredictor
from covary.kernels.random_features import Functions, draw_seeds, generate_white_noise
from covary.likelihoods.additive import LOG_2PI

_MIN_ORDERED_ROWS = 8192


class Solution(NamedTuple):
    """For each row: its neighbours' weights, its latent variance, and their L⁻¹y."""

    weights: Array
    variance: Array
    innovation: Array


class VecchiaPosterior(Posterior):
    """The first `indexed` rows of `data` are in the main search trees; `update` added the others.

    `likelihood_size` is the neighbour count and the row count for estimating the log evidence.
    `tree_precision` and `fills_slots` go to the `Index`. `precision` is the linear systems' dtype.
    """

    evidence_kind = "an approximation"
    data: Dataset
    Z: Array | None = None  # Inducing points, in subclasses.

    def __init__(
        self,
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
        self.gp, self.data, self.k, self.indexed = gp, data, k, indexed
        self.likelihood_size = likelihood_size
        self.tree_precision, self.fills_slots = tree_precision, fills_slots
        self.precision = precision
        if log_evidence is not None:
            self._evidence = log_evidence, coefficients

    @cached_property
    def _evidence(self) -> tuple[float, Coefficients | None]:
        return self._estimate_evidence()

    def finish_conditioning(self) -> Self:
        """Estimate the evidence now, so that its trees are freed before those of predictions."""
        self._evidence = self._estimate_evidence()
        return self

    def _estimate_evidence(self) -> tuple[float, Coefficients | None]:
        groups = ConditioningSets.from_weighted_sample(
            self._indexed_inputs, self.kernel, *self.likelihood_size, self.tree_precision
        )
        beta = groups.estimate_coefficients(self.gp)
        return groups.compute_log_likelihood_value(self.gp) + (beta.log_gain if beta else 0.0), beta

    @property
    def log_evidence(self) -> float:  # type: ignore[override]
        return self._evidence[0]

    @property
    def coefficients(self) -> Coefficients | None:  # type: ignore[override]
        return self._evidence[1] if self.gp.basis else None

    def _evaluate_trend(self, X: Array) -> Array | float:
        return self.gp.trend(X) if self.gp.trend else 0.0

    @cached_property
    def _indexed_inputs(self) -> DistinctInputs:
        return DistinctInputs.from_data(self.data[: self.indexed]).subtract_trend(self.gp.trend)

    @cached_property
    def _index(self) -> Index:
        X = self._indexed_inputs.X
        index = Index.from_data(build_metrics(self.kernel, X), X, self.tree_precision)
        return replace(index, fills_slots=self.fills_slots)

    @cached_property
    def _inputs_and_index(self) -> tuple[DistinctInputs, Index]:
        if self.indexed == len(self.data):
            return self._indexed_inputs, self._index
        added_inputs = DistinctInputs.from_data(self.data[self.indexed :]).subtract_trend(
            self.gp.trend
        )
        return self._indexed_inputs.concatenate_rows(added_inputs), self._index.append_rows(
            added_inputs.X
        )

    def replace_neighbour_count(self, k: int) -> VecchiaPosterior:
        self._prepare_caches(True)
        posterior = copy.copy(self)
        posterior.k, posterior._row_predictors = k, RowPredictorPool()
        return posterior

    def _replace_data(self, gp: GP, data: Dataset, indexed: int) -> VecchiaPosterior:
        return VecchiaPosterior(gp, data, self.k, indexed, self.likelihood_size, **self._options)

    @property
    def _options(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("tree_precision", "precision", "fills_slots")
        }

    def update(self, new_data: Dataset) -> VecchiaPosterior:
        """Index the new rows in separate trees, until there are enough to rebuild the main ones."""
        data, n = self.data.concatenate_rows(new_data), len(self.data)
        indexed = len(data) if should_rebuild_index(len(data), self.indexed) else self.indexed
        updated = self._replace_data(self.gp, data, indexed)
        if indexed == self.indexed:
            updated._indexed_inputs, updated._index = self._indexed_inputs, self._index
        # Add each new row's log density given the earlier rows, subsampling a large update.
        index = slice(n, None, max(1, 10 * len(new_data) // self.likelihood_size[1]))
        sample, (mean, variance, _) = (
            data[index],
            updated._predict_leave_one_out(index, earlier_only=True),
        )
        total_variance = (
            variance + self.gp.gaussian.compute_noise_variance(sample)[:, None] + 1e-300
        )
        target_count = data.y.shape[1]
        residual = self.gp.append_basis(sample.X, sample.y) - mean
        log_densities = -0.5 * (
            residual[:, :target_count] ** 2 / total_variance + np.log(total_variance) + LOG_2PI
        )
        evidence = self.log_evidence + float(log_densities.sum()) * len(new_data) / len(sample)
        beta = None
        evidence += self.gp.gaussian.compute_replicate_log_density(new_data)[0]
        if self.coefficients:
            beta = self.coefficients + Coefficients.from_products(
                (residual / total_variance).T @ residual[:, target_count:]
            )
            evidence += beta.log_gain - self.coefficients.log_gain
        updated._evidence = evidence, beta
        return updated

    @property
    def values_per_row(self) -> int:
        return self.k**2 // 2

    def _prepare_caches(self, with_variance: bool) -> object:
        return self._prepare_rows(), self.coefficients

    def _prepare_rows(self) -> object:
        return self._tables, self._origin

    def _split_rows(self, n_rows: int) -> list[slice]:
        return split_neighbour_blocks(n_rows, self.k)

    def _locate_rows(self, X: Array) -> Array:
        return self._inputs_and_index[1].locate_rows(X)

    def _order_rows(self, X: Array) -> Array:
        """Return an order in which consecutive rows reuse their neighbours' memory."""
        self._prepare_rows()
        return np.argsort(self._locate_rows(X))

    def _should_order_rows(self, row_count: int) -> bool:
        return min(row_count, len(self.data) // 8) > _MIN_ORDERED_ROWS and not is_device_active()

    def _predict_blocks(
        self, X: Array, with_variance: bool, *, kernel_only: bool = False
    ) -> Moments:
        if not self._should_order_rows(len(X)):
            return super()._predict_blocks(X, with_variance, kernel_only=kernel_only)
        X = take_rows(X, order := self._order_rows(X))
        return (
            super()._predict_blocks(X, with_variance, kernel_only=kernel_only).restore_order(order)
        )

    def _predict_block(self, X: Array, with_variance: bool) -> Moments:
        local, neighbours = self._select_neighbours(X, self.k)
        return local._predict_from_neighbours(neighbours, X)

    def _select_neighbours(self, X: Array, k: int) -> tuple[VecchiaPosterior, Array]:
        """Return a posterior that has the neighbours of X in memory, and their indices in it."""
        return self, self._find_neighbours(X, k)

    def _get_global_part(self) -> GlobalPart | None:
        return None

    def _build_row_predictor(self) -> RowPredictor | None:
        if not self.kernel.uses_driver(self.data.X.shape[1]):
            return None
        (unique_inputs, index), coefficients = self._inputs_and_index, self.coefficients
        tables = (np.ascontiguousarray(unique_inputs.X), unique_inputs.y, self._padded_noise)
        k = min(self.k, len(unique_inputs))
        return NeighbourRowPredictor(
            self.gp,
            coefficients,
            tables,
            index,
            k,
            self._origin,
            self.precision,
            self._get_global_part(),
        )

    def _predict_from_neighbours(self, neighbours: Array, X: Array) -> Moments:
        (_, y, noise), neighbours = self._tables, to_device(neighbours)
        return self._compute_conditional_moments(
            X, neighbours, y.take(neighbours, axis=0), noise.take(neighbours)
        )

    @cached_by_device
    def _tables(self) -> tuple[Array, Array, Array]:
        """The unique inputs, their targets and `_padded_noise`, on the active device."""
        inputs = self._inputs_and_index[0]
        return to_device(inputs.X), to_device(inputs.y), to_device(self._padded_noise)

    @cached_property
    def _in_double_precision(self) -> VecchiaPosterior:
        """This posterior in float64, as finite differences would amplify float32's rounding."""
        double = self._replace_data(self.gp, self.data, self.indexed)
        double.precision = "float64"
        double._inputs_and_index = self._inputs_and_index
        double._evidence = self._evidence
        double._prepare_caches(True)
        return double

    def predict_gradients(self, X: Array, steps: Array) -> tuple[Array, Array]:
        """Take finite differences with fixed neighbours, to avoid discontinuities in the set."""

        def differentiate_block(rows: slice) -> Array:
            local, neighbours = double._select_neighbours(X[rows], self.k)

            def predict_with_fixed_neighbours(X_shifted: Array) -> Moments:
                return self._add_coefficients(
                    X_shifted, local._predict_from_neighbours(neighbours, X_shifted)
                )

            return np.stack(
                compute_central_differences(predict_with_fixed_neighbours, X[rows], steps)
            )

        self._prepare_caches(True)
        double = self if self.precision == "float64" else self._in_double_precision
        grad_mean, grad_variance = np.concatenate(
            map_parallel(differentiate_block, self._split_rows(len(X))), axis=1
        )
        return grad_mean, grad_variance

    def _find_neighbours(self, X: Array, k: int, excluded: Array | None = None) -> Array:
        return self._inputs_and_index[1].find_neighbours(
            X, min(k, len(self._inputs_and_index[0])), excluded
        )

    @cached_property
    def _noise(self) -> Array:
        return self.gp.gaussian.compute_noise_variance(self._inputs_and_index[0].data)

    @cached_property
    def _padded_noise(self) -> Array:
        """The noise variances with −1 appended, so that index −1 marks an empty slot."""
        return np.append(self._noise, -1.0)

    def _gather_noise(self, neighbours: Array) -> Array:
        return self._padded_noise.take(neighbours)

    def _compute_conditional_moments(
        self, X: Array, neighbours: Array, y: Array, noise: Array, held_out: Array | None = None
    ) -> Moments:
        """For leave-one-out predictions, `held_out` is each row's index in the unique inputs."""
        groups = self._gather_groups(X, neighbours)
        return self._assemble_moments(
            groups, y, noise, self._solve_groups(groups, y[:, :, 0], noise)
        )

    def _assemble_moments(
        self, groups: Array, y: Array, noise: Array, solution: Solution
    ) -> Moments:
        weights, variance, innovation = solution
        mean = np.vecmat(weights, self.gp.append_basis(groups[:, :-1], y))
        if self.gp.trend:
            mean[:, : y.shape[2]] += self.gp.trend(np.asarray(groups[:, -1]))
        return Moments(mean, variance[:, None], compute_roughness(innovation, noise))

    def _gather_groups(self, X: Array, neighbours: Array) -> Array:
        """Return (rows, k + 1, columns) inputs: each row's neighbours, and then the row."""
        return np.concatenate((self._tables[0].take(neighbours, axis=0), X[:, None]), axis=1)

    def _solve_groups(
        self,
        groups: Array,
        y: Array,
        noise: Array,
        adjust_covariance: Callable[[Array, slice], None] | None = None,
    ) -> Solution:
        """Negative `noise` marks an empty slot. `adjust_covariance` modifies each batch of K."""
        padded_noise = get_namespace(groups).zeros(groups.shape[:2])
        batch_size = get_groups_per_batch(noise.shape[1])
        parts = []
        padded_noise[:, :-1] = noise
        for start in range(0, len(groups), batch_size):
            rows = slice(start, start + batch_size)
            K = self.kernel.evaluate(Neighbourhoods(groups[rows], self.precision, self._origin))[0]
            if adjust_covariance:
                adjust_covariance(K, rows)
            conditionals = Conditionals(K, padded_noise[rows])
            innovation = conditionals.whiten_targets(y[rows])
            parts.append((conditionals.weights, conditionals.variance, innovation))
        return Solution(
            *(parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True)))
        )

    @cached_property
    def _origin(self) -> Array:
        return select_origin(self.data.X[:3])

    def _predict_leave_one_out(
        self, index: Array | slice, *, earlier_only: bool = False
    ) -> Moments:
        rows, unique_inputs = self.data[index], self._inputs_and_index[0]
        input_indices, weight = (
            unique_inputs.inverse_indices[index],
            rows.row_weights,
        )
        replicate_weight = unique_inputs.data[input_indices].row_weights - weight
        # Each row's weight divided by the total weight of its replicates; 0 if it has none.
        weight_ratios = np.divide(
            weight,
            replicate_weight,
            out=np.zeros(len(rows)),
            where=replicate_weight > 1e-9 * weight,
        )

        def predict_block(part: slice) -> Moments:
            X, input_index = rows.X[part], input_indices[part]
            neighbours = self._find_neighbours(
                X, self.k, np.where(weight_ratios[part] > 0, -1, input_index)
            )
            if earlier_only:
                neighbours[neighbours > input_index[:, None]] = -1
            y, noise = unique_inputs.y[neighbours], self._gather_noise(neighbours)
            # A replicated row keeps its unique input as a neighbour, with its contribution removed.
            row, slot = np.nonzero(neighbours == input_index[:, None])
            ratio, target = weight_ratios[part][row], (rows.y[part] - self._evaluate_trend(X))[row]
            y[row, slot] += ratio[:, None] * (y[row, slot] - target)
            noise[row, slot] *= 1 + ratio
            return self._compute_conditional_moments(X, neighbours, y, noise, input_index)

        self._prepare_rows()
        return Moments.from_blocks(map_parallel(predict_block, self._split_rows(len(rows))))

    def _compute_block_weights(self, X: Array, neighbours: Array) -> tuple[Array, Array]:
        """Return the neighbours' weights, and the residual inducing features (none here)."""
        noise = self._gather_noise(neighbours)
        return self._solve_groups(self._gather_groups(X, neighbours), 0 * noise, noise)[0], X[:, :0]

    def _compute_weights(self, X: Array, neighbours: Array) -> tuple[Array, Array]:
        self._prepare_caches(True)
        parts = map_parallel(
            lambda i: self._compute_block_weights(X[i], neighbours[i]), self._split_rows(len(X))
        )
        weights, residual_features = (
            np.concatenate(list(map(np.asarray, arrays))) for arrays in zip(*parts, strict=True)
        )
        return weights, residual_features

    def _sample_global_errors(
        self, prior: Functions, count: int, rng: np.random.Generator
    ) -> Array:
        return np.empty((0, count))

    def _sample_errors(self, prior: Functions, rng: np.random.Generator) -> Functions:
        """Sample the prior at each unique input lazily, when it is first used as a neighbour."""
        unique_inputs, count = self._inputs_and_index[0], prior(self.data.X[:1]).shape[1]
        y = np.empty((len(unique_inputs), count))
        is_sampled = np.zeros(len(unique_inputs), dtype=bool)
        seeds, v = draw_seeds(count, rng), self._sample_global_errors(prior, count, rng)

        def compute_errors(X: Array) -> Array:
            neighbours = self._find_neighbours(X, self.k)
            used = np.unique(np.maximum(neighbours, 0))
            if len(new := used[~is_sampled[used]]):
                noise = np.sqrt(self._noise[new, None]) * generate_white_noise(
                    new[:, None] + 0.0, seeds
                )
                y[new], is_sampled[new] = prior(unique_inputs.X[new]) + noise, True
            return self._subtract_prediction(prior, X, neighbours, y, v)

        return compute_errors

    def _subtract_prediction(
        self, prior: Functions, X: Array, neighbours: Array, y: Array, v: Array
    ) -> Array:
        """Return `prior` at X, minus its prediction from simulated targets `y` and values `v`."""
        weights, residual_features = self._compute_weights(X, neighbours)
        B = self._build_weight_matrix(weights, neighbours, len(y))
        return np.asarray(prior(X) - B @ y - residual_features @ v)

    def _compute_lower_covariance(self, X: Array) -> Array:
        """Use up to `k` neighbours; a covariance's cost is quadratic in their total count."""
        k = min(self.k, get_max_joint_neighbours(len(X), len(self._inputs_and_index[0])))
        return self._compute_joint_covariance(X, self._find_neighbours(X, k))

    def _compute_joint_covariance(self, X: Array, neighbours: Array) -> Array:
        weights = self._compute_weights(X, neighbours)[0]
        return self._compute_error_covariance(X, neighbours, weights)

    @staticmethod
    def _build_weight_matrix(weights: Array, columns: Array, width: int) -> sparse.csr_array:
        row = np.repeat(np.arange(len(weights)), weights.shape[1])
        entries = weights.ravel(), (row, np.maximum(columns, 0).ravel())
        return sparse.csr_array(entries, shape=(len(weights), width))

    def _compute_error_covariance(self, X: Array, neighbours: Array, weights: Array) -> Array:
        """Return the covariance of the errors f(X) − B y, where B holds each row's weights."""
        unique_inputs = self._inputs_and_index[0]
        used, column = np.unique(np.maximum(neighbours, 0), return_inverse=True)
        B = self._build_weight_matrix(weights, column, len(used))
        errors = sparse.hstack([-B, sparse.eye_array(len(X))], format="csr")
        points, errors_csc = np.concatenate([unique_inputs.X[used], X]), errors.tocsc()

        def compute_contribution(part: slice) -> list[Array]:
            tiles = (
                Cross(points[rows], points[part])
                for rows in split_row_blocks(len(points), COVARIANCE_BLOCK_SIZE)
            )
            K = np.concatenate([np.asarray(self.kernel.evaluate(tile)[0]) for tile in tiles])
            return [errors_csc[:, part] @ (errors @ K).T]

        covariance: Array = sum_parallel(
            compute_contribution, split_rows(len(points), COVARIANCE_BLOCK_SIZE)
        )[0]
        covariance += (B * self._gather_noise(used) @ B.T).toarray()
        return covariance

    def _is_covariance_approximate(self, row_count: int) -> bool:
        input_count = len(self._inputs_and_index[0])
        has_fewer_neighbours = get_max_joint_neighbours(row_count, input_count) < min(
            self.k, input_count
        )
        return has_fewer_neighbours or super()._is_covariance_approximate(row_count)
