"""One pass over rows: the expected log likelihood under q, and its gradients.

Gradients hold the function's values at the inducing points fixed, not q(v). The two agree at the
optimal q. In minibatch training q is never optimal, and fixing q(v) would add to each gradient a
term that the next update of q cancels. That term would be most of the gradient's variance.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from covary.compute import Array, get_namespace, linalg
from covary.compute.blocks import should_apply_factors_separately
from covary.compute.pairs import Cross, Diagonal
from covary.core.dataset import Dataset
from covary.inference.posterior import sum_in_blocks
from covary.inference.sums import Whitening
from covary.inference.variational import InducingPoints, NaturalParameters
from covary.likelihoods import Likelihood


class ElboTerms(NamedTuple):
    """Σ E[log p(y | f)], the rows' natural parameters, and the bound's gradients."""

    value: float
    target: NaturalParameters
    grad_parameters: Array
    grad_points: Array


def compute_elbo_terms(
    points: InducingPoints,
    likelihood: Likelihood,
    q: NaturalParameters,
    rows: Dataset,
    *,
    gradient: bool = True,
    batch_fraction: float = 1.0,
    target: NaturalParameters | None = None,
) -> ElboTerms:
    """Sum over `rows`, which are `batch_fraction` of all rows. A given `target` is reused.
    With U = A (S − I) and V = U L⁻¹, a row's variance is k(x, x) + V·K, with gradient 2V in K.
    """
    xp, dtype, whitener = get_namespace(points.whitener), points.dtype, points.block_whitener
    is_small_batch = (
        should_apply_factors_separately(len(rows), len(points.Z)) and rows.in_memory_sample is rows
    )
    m, weights = q.mean.astype(dtype), q.mean @ points.whitener
    n_points = len(points.Z)
    factors = (
        q.covariance_factors
        if is_small_batch
        else [_restore_basis_identity(change, n_points) for change in q.covariance_change]
    )
    factors = [factor.astype(dtype, copy=False) for factor in factors]
    whitening = Whitening(points, len(rows))
    mean_weights = whitening.convert_coefficients(m.T)
    V_weights = [
        whitening.convert_coefficients(linalg.multiply_lower_(change.copy(), whitener))
        for change in ([] if is_small_batch else factors)
    ]

    def sum_block(part: Dataset) -> list[Any]:
        K, backward, pairs = points.evaluate_cross(part.X, track_inputs=points.trainable)
        prior, prior_backward = points.kernel.evaluate(Diagonal(part.X))
        A = whitening.compute_features(K, overwrite=False)
        if is_small_batch:
            halves = (linalg.multiply_lower_(A.copy(), R, transpose=True) for R in factors)
            Us = [linalg.multiply_lower_(half, R) for half, R in zip(halves, factors, strict=True)]
            for U in Us:
                U[:, :n_points] -= A[:, :n_points]
            Vs = [linalg.multiply_lower_(U.copy(), whitener) for U in Us]
        else:
            Us, Vs = [], [A @ matrix for matrix in V_weights]
        mean = A @ mean_weights
        variance = prior[:, None] + xp.stack([linalg.compute_row_dots(V, K) for V in Vs], axis=1)
        value, slope, curvature, grad_likelihood = likelihood.compute_expectation(
            part, mean, xp.maximum(variance, 0.0)
        )
        sums = [
            value,
            *(
                (0, 0)
                if target
                else whitening.sum_natural_parameters(A, curvature, slope + curvature * mean)
            ),
        ]
        if not gradient:
            return sums
        G = _sum_arrays(
            [
                linalg.add_product_(V, slope[:, i : i + 1], weights[i : i + 1], -curvature[:, i])
                for i, V in enumerate(Vs)
            ]
        )
        grad_kernel = backward(G) + prior_backward(-0.5 * curvature.sum(axis=1))
        weighted = (U * curvature[:, i : i + 1].astype(dtype) for i, U in enumerate(Us))
        return [
            *sums,
            np.concatenate([grad_kernel, grad_likelihood]),
            0
            if pairs.input_gradient is None
            else pairs.split_sides(pairs.input_gradient)[1].T[:n_points],
            slope.T.astype(dtype) @ A,
            _sum_arrays([linalg.compute_product_triangle(U.T, A) for U in weighted]),
        ]

    sum_blocks = partial(sum_in_blocks, sum_block, len(points.Z))
    value, precision, shift, *backward_sums = (
        sum_block(rows) if is_small_batch else rows.sum_over_blocks(sum_blocks)
    )
    target = target or whitening.finalize_sums(precision, shift)
    if not gradient:
        return ElboTerms(value, target, np.empty(0), np.empty(0))
    grad_parameters, grad_points, weighted_slopes, N = backward_sums
    # N = (S − I) Σ curvature AᵀA; with many rows, that sum is the target's precision.
    if not is_small_batch:
        precisions = (linalg.mirror_lower_(P.astype(dtype, copy=False)) for P in target.precision)
        N = _sum_arrays(
            list(map(linalg.compute_product_triangle, factors, precisions, strict=True))
        )
    linalg.add_product_(N, -batch_fraction * m.T, m)
    grad_values = (
        whitening.whiten_vectors(weighted_slopes) - batch_fraction * q.mean
    ) @ points.whitener
    grad_kernel, grad_points_from_gram = _backpropagate_gram(points, N, grad_values, weights)
    grad_parameters[: len(grad_kernel)] += grad_kernel
    return ElboTerms(value, target, grad_parameters, grad_points + grad_points_from_gram)


def _restore_basis_identity(change: Array, n_points: int) -> Array:
    """Add the identity back to the basis block of S − I, because k(x, x) omits the basis."""
    if len(change) > n_points:
        change = change.copy()
        linalg.get_diagonal(change)[n_points:] += 1
    return change


def _sum_arrays(arrays: list[Array]) -> Any:
    return sum(arrays[1:], arrays[0]) if arrays else 0


def _backpropagate_gram(
    points: InducingPoints, N: Array, grad_values: Array, weights: Array
) -> tuple[Array, Array]:
    """Return the gradients in the kernel's parameters and the points that pass through K_mm.

    The gradient in K_mm is L⁻ᵀ Φ(N) L⁻¹ − grad_valuesᵀ weights, where Φ keeps the lower triangle
    and halves the diagonal. `grad_values` is the bound's gradient in the function's values at the
    points, and is zero at the optimal q.
    """
    linalg.get_diagonal(linalg.zero_upper_(N))[:] /= 2
    whitener = points.block_whitener
    G = linalg.multiply_transposed_lower_(linalg.multiply_lower_(N, whitener, lower=True), whitener)
    linalg.get_diagonal(
        linalg.add_upper_to_lower_(linalg.add_product_(G, -grad_values.T, weights))
    )[:] *= 1 + points.jitter
    grad_kernel, grad_points = points.gram.backward(G)
    if points.trainable:
        # A moved inducing point takes the current function's value at its new location.
        pairs = Cross(points.Z, points.Z, points.dtype, track_inputs=True)
        m = len(points.Z)
        points.kernel.evaluate(pairs)[1](
            (grad_values[:, :m].T @ weights[:, :m]).astype(points.dtype)
        )
        assert pairs.input_gradient is not None
        grad_points += pairs.split_sides(pairs.input_gradient)[0].T
    return grad_kernel, grad_points
