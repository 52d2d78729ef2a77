"""The default model's learning objective: the evidence, blended with leave-one-out error."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from covary.compute import Array, factor, linalg
from covary.compute.memory import get_workspace
from covary.core.dataset import Dataset
from covary.inference.exact import OBJECTIVE_JITTER
from covary.inference.precision import (
    MIN_SINGLE_PRECISION_ROWS,
    WHITENING_MARGIN,
    is_single_precision_safe,
)
from covary.inference.propagation import CavityFunction
from covary.inference.splits import Solution, Splits
from covary.likelihoods import Gaussian
from covary.likelihoods.additive import LOG_2PI
lazy from covary.compute.batched_cholesky import compute_inverse_factor

_MAX_SITE_RATIO = 1e3  # Past it, subtracting a site's variance would lose the cavity's in float32.
_MIN_ROWS_FOR_LAPACK = 100  # On fewer rows, call overhead exceeds the arithmetic saved.


class ParametricGram(Protocol):
    """The lower triangle of k(X, X) on fixed rows, as a function of flat kernel parameters."""

    def evaluate(self, parameters: Array) -> Array: ...

    def compute_parameter_gradient(self, G: Array) -> Array: ...


class BlendedResult(NamedTuple):
    """The log marginal likelihood; the blend's gradients in the kernel and the noise; and C⁻¹y."""

    log_evidence: float
    grad_kernel: Array
    grad_noise: Array
    alpha: Array


class BlendedObjective:
    """(1 − w) · log evidence − w · n/2 log Σ r² / v on one batch, with w = `leave_one_out_weight`.

    Here r is a row's leave-one-out residual, and its variance v is treated as constant. That scores
    only the means, so heteroscedastic noise and labels do not bias it. The rows have a common
    unknown intercept. It runs on the host, because a batch is too small to amortize transfers to a
    device. It is not thread-safe.

    `build_gram` takes a dtype. `data` gives the rows' weights; its targets are not read. `splits`
    adds a term for held-out groups or later rows, and `evidence_weight` replaces 1 − w.
    """

    def __init__(
        self,
        build_gram: Callable[[Any], ParametricGram],
        data: Dataset,
        leave_one_out_weight: float,
        intercept_variance: float,
        splits: Splits | None = None,
        evidence_weight: float | None = None,
    ) -> None:
        self._splits = splits
        self._evidence_weight = evidence_weight or 1 - leave_one_out_weight
        self._build_gram, self._row_count = build_gram, len(data)
        self._weight, self._intercept_variance = leave_one_out_weight, intercept_variance
        self._copies = None if data.weight is None else data.copy_counts
        self._grams: dict[Any, ParametricGram] = {}
        self._kernels: dict[Any, tuple[Array, Array]] = {}

    def _get_gram(self, dtype: Any) -> ParametricGram:
        if dtype not in self._grams:
            self._grams[dtype] = self._build_gram(dtype)
        return self._grams[dtype]

    def _evaluate_kernel(self, parameters: Array, dtype: Any) -> Array:
        """Return the kernel matrix's lower triangle, which is cached for these `parameters`."""
        if dtype not in self._kernels or self._kernels[dtype][0] is not parameters:
            self._kernels[dtype] = parameters, self._get_gram(dtype).evaluate(parameters)
        return self._kernels[dtype][1]

    def prepare_cavities(self, parameters: Array) -> tuple[Array, CavityFunction]:
        """Return the rows' prior variances, and a function from sites to their cavities."""
        dtype = np.float32 if self._row_count >= MIN_SINGLE_PRECISION_ROWS else np.float64
        prior_variance = self._evaluate_kernel(parameters, dtype).diagonal().astype(float)

        def compute_cavities(sites: Dataset) -> tuple[Array, Array]:
            noise = np.minimum(
                sites.relative_noise_variance, _MAX_SITE_RATIO * (prior_variance + 1)
            )
            inverse_factor = self._factorize_covariance(parameters, noise)[1]
            precision = np.einsum("ij,ij->j", inverse_factor, inverse_factor).astype(float)
            y = sites.y[:, 0]
            alpha = inverse_factor.T @ (inverse_factor @ y.astype(inverse_factor.dtype))
            return y - alpha / precision, 1 / precision - noise

        return prior_variance, compute_cavities

    def _factorize_covariance(self, parameters: Array, noise: Array) -> tuple[Array, Array]:
        """Return a workspace matrix, and the inverse Cholesky factor of K + intercept + noise."""
        attempts: list[tuple[Any, float]] = [
            (np.float64, jitter) for jitter in factor.JITTERS if jitter >= OBJECTIVE_JITTER
        ]
        if self._row_count >= MIN_SINGLE_PRECISION_ROWS:
            attempts.insert(0, (np.float32, 0.0))
        for dtype, jitter in attempts:
            K = get_workspace("covariance", (self._row_count, self._row_count), dtype)
            np.add(self._evaluate_kernel(parameters, dtype).T, self._intercept_variance, out=K)
            inverse_factor = compute_inverse_factor(K, noise, jitter)
            reciprocals = inverse_factor.diagonal()
            # A rough kernel has large pivots without noise. They overstate λ_min.
            if reciprocals.min() > 0 and (
                jitter
                or is_single_precision_safe(
                    K.diagonal(), np.maximum(noise, reciprocals**-2 / WHITENING_MARGIN)
                )
            ):
                return K, inverse_factor
        raise factor.NotPositiveDefiniteError(factor.NOT_POSITIVE_DEFINITE)

    def evaluate(
        self, parameters: Array, likelihood: Gaussian, data: Dataset, y: Array
    ) -> BlendedResult:
        """Evaluate at the kernel's `parameters`. `y` is standardized, (n_rows, n_targets)."""
        (row_count, target_count), evidence_weight = y.shape, self._evidence_weight
        noise = likelihood.compute_noise_variance(data)
        P, inverse_factor = self._factorize_covariance(parameters, noise)
        log_determinant = -2 * np.log(inverse_factor.diagonal()).sum(dtype=np.float64)
        P_diagonal, dtype = linalg.get_diagonal(P), P.dtype.type
        whitened = inverse_factor @ y.astype(dtype, copy=False)
        alpha = inverse_factor.T @ whitened
        if row_count < _MIN_ROWS_FOR_LAPACK:
            np.matmul(inverse_factor.T, inverse_factor, out=P)
        else:
            lower = factor.compute_lower_gram_(
                inverse_factor.copy("K") if self._splits else inverse_factor
            )
            np.add(lower, lower.T, out=P)
            P_diagonal *= 0.5
        solution = Solution(inverse_factor, P, whitened, alpha)
        H = self._splits.compute_gradient(solution) if self._splits else None
        value, grad_variance = likelihood.compute_replicate_log_density(data)
        value -= 0.5 * float(
            np.vdot(whitened, whitened) + target_count * (log_determinant + row_count * LOG_2PI)
        )
        grad_factor, grad_variance = 0.5 * evidence_weight * alpha, evidence_weight * grad_variance
        if self._weight:
            # Leaving out one of a row's c copies gives the error r = v α; if c = 1, v = 1 / P_ii.
            # G's leave-one-out part is sym(P r αᵀ) − P diag(r² / c) P, over the mean square.
            copies, precision = self._copies, P_diagonal
            if copies is not None:
                precision = (((copies - 1) / (noise + 1e-100) + precision) / copies).astype(dtype)
            errors = alpha / precision[:, None]
            scale = float(
                self._weight / (np.vdot(errors, alpha) / (target_count * data.total_weight) + 1e-12)
            )
            weights = np.vecdot(errors, errors) * (2 * scale)
            if copies is not None:
                weights /= copies
                grad_variance -= (
                    float(
                        weights
                        @ ((copies - 1) * data.relative_noise_variance / (noise + 1e-100) ** 2)
                    )
                    / 2
                )
            grad_factor += P.dot(scale * errors)
            linalg.add_gram_(
                P, P * np.sqrt(weights)[:, None], -1.0, -evidence_weight * target_count
            )
        else:
            P *= -evidence_weight * target_count
        if H is not None:
            P += H + H.T
        low_rank_factors = np.concatenate((grad_factor, alpha, grad_factor), axis=1)
        P += low_rank_factors[:, : 2 * target_count].dot(
            low_rank_factors[:, target_count:].T
        )  # P now holds G.
        P_diagonal *= 0.5
        grad_noise = likelihood.backward(data, P_diagonal, grad_variance)
        return BlendedResult(
            value, self._get_gram(dtype).compute_parameter_gradient(P), grad_noise, alpha
        )
