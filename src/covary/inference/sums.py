"""Sums over rows for inducing points: whitening, and Gaussian sufficient statistics."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from covary.compute import Array, get_namespace, linalg
from covary.compute.blocks import should_defer_whitening
from covary.compute.dispatch import are_checks_deferred
from covary.core.dataset import Dataset, ProgressCallback
from covary.inference.posterior import sum_in_blocks
from covary.inference.variational import InducingPoints, NaturalParameters
from covary.likelihoods import Likelihood

_MAX_DEFERRED_CONDITION = 1e4  # Squared, it leaves eight significant digits in float64.
_ROUNDING = 16 * np.finfo(float).eps


class Whitening:
    """Whitens either each block of a pass, or only the pass's sums.

    Summing K_mn K_nm first saves m² per row, but squares the condition number. So it is done only
    in float64, and where that square still leaves eight digits.

    The features A nearly span a mean's basis H, so rounding in sums of H would lose the information
    about β. Blocks therefore sum H − A C, where C interpolates H, and `finalize_sums` restores A C.
    """

    def __init__(self, points: InducingPoints, n_rows: int) -> None:
        self.whitener, self.n_points = points.block_whitener, len(points.Z)
        self.is_deferred = (
            points.dtype == "float64"
            and should_defer_whitening(n_rows, len(points.Z))
            and not are_checks_deferred()
        )
        if self.is_deferred:
            max_prior_variance = points.kernel.compute_diagonal(points.Z).max()
            self.is_deferred = (
                max_prior_variance * linalg.compute_row_dots(self.whitener, self.whitener).max()
                < _MAX_DEFERRED_CONDITION
            )
        self.interpolant = C = points.basis_interpolant
        self._basis_weights = (
            None if C is None else self.convert_coefficients(C.astype(points.dtype))
        )

    def compute_features(self, K: Array, *, overwrite: bool) -> Array:
        """Return a block's features: K itself if whitening is deferred, and otherwise A."""
        if self.is_deferred:
            return K
        return linalg.multiply_lower_(K if overwrite else K.copy(), self.whitener, transpose=True)

    def convert_coefficients(self, C: Array) -> Array:
        """Return the matrix W such that features @ W equals A C."""
        return linalg.multiply_lower_(C.T.copy(), self.whitener).T if self.is_deferred else C

    def whiten_vectors(self, sums: Array) -> Array:
        """Convert each row of `sums` from a sum over features to a sum over A."""
        return sums @ self.whitener.T if self.is_deferred else sums

    def sum_natural_parameters(self, A: Array, curvature: Array, row_shifts: Array) -> list[Array]:
        """Return the precision and the shift that a block of rows adds."""
        shift, H = row_shifts.T.astype(A.dtype) @ A, A[:, self.n_points :].copy()
        if self._basis_weights is not None:
            A[:, self.n_points :] = residual = H - A @ self._basis_weights
            shift[:, self.n_points :] = row_shifts.T.astype(A.dtype) @ residual
        grams = [linalg.compute_weighted_gram(A, weights) for weights in curvature.T]
        A[:, self.n_points :] = H
        return [grams[0][None] if len(grams) == 1 else get_namespace(A).stack(grams), shift]

    def finalize_sums(self, precision: Array, shift: Array) -> NaturalParameters:
        """Apply deferred whitening to the totals of `sum_natural_parameters`, and restore A C."""
        for P in precision if self.is_deferred else ():
            half = linalg.multiply_lower_(linalg.mirror_lower_(P), self.whitener, transpose=True)
            P[:] = linalg.multiply_lower_(half.T.copy(), self.whitener, transpose=True)
        shift = self.whiten_vectors(shift)
        if (C := self.interpolant) is not None:
            precision, shift = (array.astype("float64", copy=False) for array in (precision, shift))
            shift[:, self.n_points :] += shift @ C
            # With T = C + the identity on β, the basis's rows become TᵀP, and their corner TᵀP T.
            T = C.copy()
            linalg.get_diagonal(T[self.n_points :])[:] = 1.0
            for P in precision:
                rows = linalg.multiply_symmetric(T.T.copy(), P)
                corner = rows @ T
                linalg.get_diagonal(corner)[:] *= 1 + _ROUNDING
                P[self.n_points :] = rows
                P[self.n_points :, self.n_points :] = corner
        return NaturalParameters(precision, shift)


class SufficientStatistics(NamedTuple):
    """Sufficient statistics under Gaussian noise: q(v), and the bound's terms that exclude q."""

    q: NaturalParameters
    constant: float

    @property
    def bound(self) -> float:
        """log N(y | 0, Q + noise) − Σ (K − Q)_ii / 2 noise_i, the collapsed bound."""
        q = self.q
        fit = linalg.sum_products(q.shift, q.mean) + q.log_determinant
        return float(self.constant + fit / 2)


def compute_sufficient_statistics(
    points: InducingPoints,
    likelihood: Likelihood,
    rows: Dataset,
    progress: ProgressCallback | None = None,
) -> SufficientStatistics:
    """Find the optimal q(v) under Gaussian noise in one pass, at a cost of 2m² per row."""
    xp, whitening = get_namespace(rows.X), Whitening(points, len(rows))

    def sum_block(part: Dataset) -> list[Any]:
        K = points.evaluate_cross(part.X)[0]
        prior = points.kernel.compute_diagonal(part.X)[:, None]
        expected = likelihood.compute_expectation(part, xp.zeros_like(part.y), prior)
        A = whitening.compute_features(K, overwrite=True)
        sums = whitening.sum_natural_parameters(A, expected.curvature, expected.grad_mean)
        return [*(total.astype("float64", copy=False) for total in sums), expected.value]

    precision, shift, prior_expectation = rows.sum_over_blocks(
        partial(sum_in_blocks, sum_block, len(points.Z)), progress
    )
    q = whitening.finalize_sums(precision, shift)
    return SufficientStatistics(
        q, prior_expectation + points.compute_explained_trace(q.precision) / 2
    )
