"""Posteriors, and prediction from them in blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from covary.compute import Array, factor, linalg
from covary.compute.blocks import split_row_blocks
from covary.compute.dispatch import is_device_active
from covary.compute.memory import require_memory
from covary.compute.neighbours import subsample_rows
from covary.compute.pairs import Cross, Diagonal
from covary.compute.threads import map_parallel, split_rows, sum_parallel
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference.coefficients import Coefficients
from covary.inference.gram import Gram
from covary.inference.predictor import Predictor
from covary.inference.row_predictors import RowPredictor, RowPredictorPool
from covary.kernels import Kernel
from covary.kernels.random_features import Functions, sample_prior_functions
lazy from covary.compute.whitening import Whitener

_DIAGONAL_BLOCK_ROWS = 2048


def sum_in_blocks(
    sum_block: Callable[[Dataset], list[Any]], n_points: int, rows: Dataset
) -> list[Any]:
    return sum_parallel(lambda index: sum_block(rows[index]), split_row_blocks(len(rows), n_points))


def require_covariance_memory(n_rows: int) -> None:
    require_memory(
        40 * n_rows**2,
        f"the joint covariance of {n_rows:,} rows",
        "ask for fewer rows, or for standard deviations",
    )


class Moments(NamedTuple):
    """The latent function's marginal moments at a set of rows.

    `mean` has shape (n_rows, n_latent), and `variance` broadcasts to it. `roughness` has shape
    (n_rows, n_features): the method's estimates of local noise, if it has any.
    """

    mean: Array
    variance: Array
    roughness: Array

    @classmethod
    def from_blocks(cls, blocks: list[Moments]) -> Moments:
        """Concatenate `blocks` on the host, and clip negative variances to zero."""
        mean, variance, roughness = (
            np.concatenate([np.asarray(part) for part in parts])
            for parts in zip(*blocks, strict=True)
        )
        return cls(mean, np.maximum(variance, 0.0), roughness)

    def restore_order(self, order: Array) -> Moments:
        """Return the moments of X, given that these are of X[order]."""
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(order))
        return Moments(*(field.take(inverse, axis=0) for field in self))


def compute_central_differences(
    moments: Callable[[Array], Moments], X: Array, steps: Array
) -> tuple[Array, Array]:
    grad_mean, grad_variance = np.empty((2, *X.shape))
    for i, step in enumerate(np.diag(steps)):
        upper, lower, width = moments(X + step), moments(X - step), ((X + step) - (X - step))[:, i]
        grad_mean[:, i] = (upper.mean - lower.mean)[:, 0] / width
        grad_variance[:, i] = (upper.variance - lower.variance)[:, 0] / width
    return grad_mean, grad_variance


class Posterior(ABC):
    """The immutable posterior distribution of the latent function.

    A subclass predicts the columns of `GP.append_basis` as if the coefficients were zero.

    Attributes
    ----------
    data : the training rows, or None if they are not retained.
    coefficients : the posterior of the basis coefficients, or None if the GP has no basis.
    log_evidence : the log marginal likelihood, or the approximation that `evidence_kind` names.
    precision : the dtype of kernel values in predictions.
    """

    evidence_kind: ClassVar[str] = "exact"
    precision = "float64"
    gp: GP
    data: Dataset | None
    coefficients: Coefficients | None
    log_evidence: float

    @property
    def kernel(self) -> Kernel:
        return self.gp.kernel

    def compute_prior_variance(self, X: Array) -> Array:
        if len(X) <= _DIAGONAL_BLOCK_ROWS or is_device_active():
            return self.kernel.compute_diagonal(X)
        blocks = split_rows(len(X), _DIAGONAL_BLOCK_ROWS)
        return np.concatenate(
            map_parallel(lambda rows: self.kernel.compute_diagonal(X[rows]), blocks)
        )

    @abstractmethod
    def update(self, new_data: Dataset) -> Posterior:
        """Return the posterior that also conditions on `new_data`, with the same parameters."""

    @property
    @abstractmethod
    def values_per_row(self) -> int:
        """The number of kernel values needed to predict one row."""

    def _predict_block(self, X: Array, with_variance: bool) -> Moments:
        """Predict one block. If `with_variance` is False, only the mean is valid."""
        raise NotImplementedError

    def _compute_lower_covariance(self, X: Array) -> Array:
        raise NotImplementedError

    def _prepare_caches(self, with_variance: bool) -> object:
        """Compute the cached properties that blocks read, before they run in parallel."""
        return self.coefficients

    def _split_rows(self, n_rows: int) -> list[slice]:
        return split_row_blocks(n_rows, self.values_per_row)

    def _predict_leave_one_out(self, index: Array | slice) -> Moments:
        """Predict each training row in `index` from all the other rows."""
        raise NotImplementedError

    def _compute_residual_basis(self, X: Array, columns: Array) -> Array:
        """Return R = H − predicted H, with shape (n_rows, 1 or n_latent, basis size)."""
        assert self.gp.basis and self.coefficients
        predicted = columns[:, len(self.coefficients.shift) :]
        return np.asarray(
            self.gp.basis(X)[:, None] - predicted.reshape(len(X), -1, self.gp.basis.size)
        )

    def _add_coefficients(
        self, X: Array, kernel_moments: Moments, with_variance: bool = True
    ) -> Moments:
        if self.coefficients is None:
            return kernel_moments
        columns, beta = np.asarray(kernel_moments.mean), self.coefficients
        R = self._compute_residual_basis(X, columns)
        mean, variance = (
            columns[:, : len(beta.shift)] + np.vecdot(R, beta.mean),
            kernel_moments.variance,
        )
        if with_variance:
            scaled = R.transpose(1, 0, 2) @ beta.covariance_factor
            variance = np.asarray(variance) + np.vecdot(scaled, scaled).T
        return Moments(mean, variance, kernel_moments.roughness)

    def _predict_blocks(
        self, X: Array, with_variance: bool, *, kernel_only: bool = False
    ) -> Moments:
        def predict_block(rows: slice) -> Moments:
            moments = self._predict_block(X[rows], with_variance)
            return (
                moments if kernel_only else self._add_coefficients(X[rows], moments, with_variance)
            )

        self._prepare_caches(with_variance)
        return Moments.from_blocks(map_parallel(predict_block, self._split_rows(len(X))))

    def mean(self, X: Array) -> Array:
        """Return the posterior mean, with shape (n_rows, n_latent)."""
        row = self._predict_row(X, False)
        return row[0] if row else self._compute_mean(X)

    def predict_moments(self, X: Array) -> Moments:
        row = self._predict_row(X, True)
        return Moments(*row) if row else self._compute_moments(X)

    def _predict_row(self, X: Array, with_variance: bool) -> tuple[Array, Array, Array] | None:
        if len(X) != 1 or is_device_active():
            return None
        return self._row_predictors.predict(X, with_variance, self._build_row_predictor)

    def _compute_mean(self, X: Array) -> Array:
        return self._predict_blocks(X, False).mean

    def _compute_moments(self, X: Array) -> Moments:
        return self._predict_blocks(X, True)

    @cached_property
    def _row_predictors(self) -> RowPredictorPool:
        return RowPredictorPool()

    def _build_row_predictor(self) -> RowPredictor | None:
        """Return a low-latency predictor for single rows, or None if there is none."""
        return None

    @property
    def has_row_predictor(self) -> bool:
        """Whether a low-latency predictor for single rows is already built."""
        return self._row_predictors.is_ready

    def leave_one_out(self, index: Array | slice) -> tuple[Dataset, Moments]:
        """Return the training rows in `index`, and their leave-one-out latent moments.

        Only one of a row's copies is removed.
        """
        kernel_moments = self._predict_leave_one_out(index)
        assert self.data is not None
        rows = self.data[index]
        noise = self.gp.gaussian.compute_noise_variance(rows)[:, None] + 1e-300
        if rows.weight is not None:
            retained = (1 - 1 / rows.copy_counts)[:, None]
            gain = retained * kernel_moments.variance / (retained * kernel_moments.variance + noise)
            mean = kernel_moments.mean + gain * (
                self.gp.append_basis(rows.X, rows.y) - kernel_moments.mean
            )
            kernel_moments = Moments(
                mean, (1 - gain) * kernel_moments.variance, kernel_moments.roughness
            )
            noise = noise / (1 - retained)
        moments = self._add_coefficients(rows.X, kernel_moments)
        if self.coefficients is None:
            return rows, moments
        # The coefficients are conditioned on every row, so correct for each row's leverage.
        total = kernel_moments.variance + noise
        leverage = (moments.variance - kernel_moments.variance) / total
        excess = np.divide(leverage, 1 - leverage, out=leverage.copy(), where=leverage < 1)
        mean = moments.mean - excess * (rows.y - moments.mean)
        return rows, Moments(
            mean, kernel_moments.variance + excess * total, kernel_moments.roughness
        )

    def _compute_coefficient_loadings(self, X: Array) -> Array:
        """Return F: the coefficients add F Fᵀ to the first latent function's covariance."""
        if self.coefficients is None:
            return np.empty((len(X), 0))
        R = self._compute_residual_basis(X, self._predict_blocks(X, False, kernel_only=True).mean)
        return np.asarray(R[:, 0] @ self.coefficients.covariance_factor[0])

    def predict_gradients(self, X: Array, steps: Array) -> tuple[Array, Array]:
        """Return the gradients in X of the first latent function's mean and variance.

        Both have shape (n_rows, n_inputs). The default uses central differences, with the step
        size for each input in `steps`.
        """
        return compute_central_differences(self.predict_moments, X, steps)

    def _is_covariance_approximate(self, row_count: int) -> bool:
        """Whether the diagonal of `_covariance` differs from the variances."""
        return self.precision == "float32"

    def predict_covariance(self, X: Array) -> Array:
        """Return the joint covariance of the first latent function."""
        require_covariance_memory(len(X))
        lower, loadings = (
            np.ascontiguousarray(self._compute_lower_covariance(X)),
            self._compute_coefficient_loadings(X),
        )
        if self._is_covariance_approximate(len(X)):  # Rescale it, to agree with `moments`.
            variance = self._predict_blocks(X, True, kernel_only=True).variance[:, 0]
            diagonal = lower.diagonal()
            scale = np.sqrt(np.divide(variance, diagonal, out=np.ones(len(X)), where=diagonal > 0))
            lower = np.tril(lower) * scale * scale[:, None]
        covariance = linalg.mirror_lower_(
            linalg.add_gram_(lower, loadings.T) if loadings.size else lower
        )
        variance = linalg.get_diagonal(covariance)
        variance[variance < 0] = 0.0
        return covariance

    def sample_deviations(self, X: Array, count: int, rng: np.random.Generator) -> Array:
        """Return (count, n_rows) joint samples of the first latent function minus its mean."""
        return factor.transform_white_noise(
            self.predict_covariance(X), rng.standard_normal((len(X), count))
        ).T

    def _sample_errors(self, prior: Functions, rng: np.random.Generator) -> Functions:
        """Return the `prior` samples minus their predictions from simulated training targets."""
        raise NotImplementedError

    @property
    def _representative_rows(self) -> Array:
        assert self.data is not None
        return subsample_rows(self.data.X)

    def sample_functions(self, count: int, rng: np.random.Generator) -> Functions:
        """Return `count` samples of the first latent function minus its mean (Matheron's rule)."""
        self._prepare_caches(True)
        sample = (X := self._representative_rows)[:: 1 + len(X) // 50]
        variance_ratios = self._predict_blocks(sample, True, kernel_only=True).variance[:, 0] / (
            np.asarray(self.compute_prior_variance(sample)) + 1e-300
        )
        prior = sample_prior_functions(
            self.kernel, X, count, rng, float(np.median(variance_ratios))
        )
        errors = self._sample_errors(prior, rng)
        beta = rng.standard_normal(
            (self.gp.basis.size if self.coefficients and self.gp.basis else 0, count)
        )
        return lambda X: errors(X) + self._compute_coefficient_loadings(X) @ beta


class LowRankPosterior(Posterior):
    """A posterior with mean k(x, P) w and covariance k(x, x') − k(x, P) TᵀT k(P, x').

    Attributes
    ----------
    points : P, training rows or inducing points
    weights : w, with shape (n_points, n_columns)
    inverse_factors : lower-triangular T, either one for all latent functions or one for each
    """

    @property
    @abstractmethod
    def points(self) -> Array: ...

    @property
    @abstractmethod
    def weights(self) -> Array: ...

    @property
    @abstractmethod
    def inverse_factors(self) -> list[Array]: ...

    @property
    def values_per_row(self) -> int:
        return len(self.points)

    def _prepare_caches(self, with_variance: bool) -> object:
        factors = with_variance and (self.inverse_factors, is_device_active() or self.packed_factor)
        return self.predictor, self.weights, self.coefficients, factors

    @property
    def _representative_rows(self) -> Array:
        return subsample_rows(np.asarray(self.points))

    def _subtract_kernel_expansion(self, prior: Functions, weights: Array) -> Functions:
        """Return the function X ↦ prior(X) − k(X, P) `weights`."""

        def evaluate_errors(X: Array) -> Array:
            def evaluate_block(rows: slice) -> Array:
                return np.asarray(self._compute_cross(X[rows]) @ weights)

            return np.asarray(
                prior(X) - np.concatenate(map_parallel(evaluate_block, self._split_rows(len(X))))
            )

        return evaluate_errors

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.kernel, np.asarray(self.points), self.precision)

    @cached_property
    def packed_factor(self) -> Whitener | None:
        """T packed for float32 kernel values; None in float64, or if there are several T."""
        can_pack = self.precision == "float32" and len(self.inverse_factors) == 1
        return Whitener(np.asarray(self.inverse_factors[0])) if can_pack else None

    def _compute_cross(self, X: Array) -> Array:
        return self.predictor.compute_cross(X).astype(np.float64, copy=False)

    def _predict_block(self, X: Array, with_variance: bool) -> Moments:
        if not with_variance:
            mean = self._compute_cross(X) @ self.weights
            return Moments(mean, mean[:, :0], mean[:, :0])
        K, prior = self.predictor.compute_cross_and_prior(X)
        K_original, K, prior = (
            K,
            K.astype(np.float64, copy=False),
            prior.astype(np.float64, copy=False),
        )
        mean, variance = (
            K @ self.weights,
            np.repeat(prior[:, None], len(self.inverse_factors), axis=1),
        )
        if not is_device_active() and self.packed_factor:
            variance[:, 0] -= self.packed_factor.compute_squared_norms(K_original)
            return Moments(mean, variance, mean[:, :0])
        for i, inverse_factor in enumerate(self.inverse_factors):
            is_last = i == len(self.inverse_factors) - 1
            whitened = linalg.multiply_lower_(
                K if is_last else K.copy(), inverse_factor, transpose=True
            )
            variance[:, i] -= linalg.compute_row_dots(whitened, whitened)
        return Moments(mean, variance, mean[:, :0])

    @cached_property
    def mean_weights(self) -> Array:
        """w minus its basis columns times β, so that the mean needs one matrix product."""
        weights, beta = self.weights, self.coefficients
        if beta is None:
            return weights
        target_count, size = beta.mean.shape
        columns = np.eye(weights.shape[1])
        basis_columns = columns[:, target_count:].reshape(len(columns), -1, size)
        folded: Array = weights @ (columns[:, :target_count] - np.vecdot(basis_columns, beta.mean))
        return folded

    def _compute_mean(self, X: Array) -> Array:
        weights, beta, basis = self.mean_weights, self.coefficients, self.gp.basis
        self._prepare_caches(False)

        def predict_block(rows: slice) -> Array:
            mean = np.asarray(self._compute_cross(X[rows]) @ weights)
            return mean + basis(X[rows]) @ beta.mean.T if beta and basis else mean

        return np.concatenate(map_parallel(predict_block, self._split_rows(len(X))))

    def predict_with_backward(
        self, X: Array
    ) -> tuple[Array, Array, Callable[[Array, Array], Array]]:
        """Return the first latent function's (n_rows,) mean and variance, and a backward step.

        The step maps `grad_mean` and `grad_variance` to the (n_rows, n_inputs) gradient in X.
        """
        pairs, diagonal = Cross(X, self.points, track_inputs=True), Diagonal(X, track_inputs=True)
        (K, cross_backward), (prior, prior_backward) = map(self.kernel.evaluate, (pairs, diagonal))
        columns, whitened = K @ self.weights, K @ self.inverse_factors[0].T
        variance, beta = prior - linalg.compute_row_dots(whitened, whitened), self.coefficients
        kernel_moments = Moments(columns, variance[:, None], columns[:, :0])
        mean, variance, _ = self._add_coefficients(X, kernel_moments)

        def backward(grad_mean: Array, grad_variance: Array) -> Array:
            assert pairs.input_gradient is not None and diagonal.input_gradient is not None
            pairs.input_gradient[:], diagonal.input_gradient[:] = 0.0, 0.0
            G = (whitened * (-2 * grad_variance[:, None])) @ self.inverse_factors[0]
            G += grad_mean[:, None] * self.weights[:, 0]
            if beta and (basis := self.gp.basis):
                R = self._compute_residual_basis(X, np.asarray(columns))[:, 0]
                grad_R = grad_mean[:, None] * beta.mean[0]
                grad_R += (
                    2
                    * grad_variance[:, None]
                    * (R @ beta.covariance_factor[0] @ beta.covariance_factor[0].T)
                )
                G -= grad_R @ np.asarray(self.weights)[:, len(beta.shift) :][:, : basis.size].T
                if basis.directions is not None:
                    diagonal.input_gradient += basis.coefficient_matrix[1:] @ grad_R.T
            cross_backward(G)
            prior_backward(grad_variance)
            return np.asarray(
                pairs.split_sides(pairs.input_gradient)[0] + diagonal.input_gradient
            ).T

        return mean[:, 0], variance[:, 0], backward

    def predict_gradients(self, X: Array, steps: Array) -> tuple[Array, Array]:
        def differentiate_block(rows: slice) -> Array:
            backward, ones = self.predict_with_backward(X[rows])[2], np.ones(len(X[rows]))
            return np.stack([backward(ones, 0 * ones), backward(0 * ones, ones)])

        self._prepare_caches(True)
        grad_mean, grad_variance = np.concatenate(
            map_parallel(differentiate_block, self._split_rows(len(X))), axis=1
        )
        return grad_mean, grad_variance

    def _compute_lower_covariance(self, X: Array) -> Array:
        def whiten_block(rows: slice) -> Array:
            return linalg.multiply_lower_(
                self._compute_cross(X[rows]), self.inverse_factors[0], transpose=True
            ).T

        self._prepare_caches(True)
        parts = np.concatenate(map_parallel(whiten_block, self._split_rows(len(X))), axis=1)
        return linalg.add_gram_(Gram(self.kernel, X).build_lower(), parts, -1.0)
