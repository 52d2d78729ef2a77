"""Errors on a batch's held-out groups or later rows, as terms of the learning objective.

Each term is −n/2 · log Σ r² / v, for held-out residuals r and constant divisors v. It is
returned as the matrix H for which the term's gradient in the covariance matrix is (H + Hᵀ) / 2.
"""

from typing import NamedTuple, Protocol

import numpy as np

from covary.compute import Array, factor, linalg

# Quantiles of a batch's times: where each validation period starts and ends.
_FORWARD_PERIODS = np.array([[0.5, 0.85], [0.65, 1.0], [0.8, 1.0]])


class Solution(NamedTuple):
    """For a covariance C = L Lᵀ: L⁻¹ and C⁻¹; and L⁻¹y and C⁻¹y, of shape (rows, targets)."""

    inverse_factor: Array
    precision: Array
    whitened: Array
    alpha: Array


class Splits(Protocol):
    def compute_gradient(self, solution: Solution) -> Array: ...


class GroupSplits:
    """Each group is predicted from all the others. `codes` holds each row's group."""

    def __init__(self, codes: Array, row_weights: Array) -> None:
        self._is_same_group = codes[:, None] == codes
        self._row_weights = row_weights[:, None]

    def compute_gradient(self, solution: Solution) -> Array:
        # A group's residuals are r = P_gg⁻¹ α_g, and dP = −P dC P.
        _, P, _, alpha = solution
        L = factor.factorize_with_jitter(lambda: (P * self._is_same_group).astype(float))[0]
        residuals = factor.solve_cholesky(L, alpha.astype(float))
        weighted = self._row_weights * residuals
        scale = alpha.size / (np.vdot(weighted, residuals) + 1e-12)
        u = scale * factor.solve_cholesky(L, weighted)
        blocks = (u @ residuals.T * self._is_same_group).astype(P.dtype)
        return np.asarray(P @ (u.astype(P.dtype) @ alpha.T - blocks @ P))


class ForwardSplits:
    """Later periods are predicted from the rows before them. `times` is in ascending order.

    `weight` multiplies the term.
    """

    def __init__(self, times: Array, weight: float) -> None:
        first, last = times[np.minimum(_FORWARD_PERIODS * len(times), len(times) - 1).astype(int)].T
        starts, stops = np.searchsorted(times, first), np.searchsorted(times, last, "right")
        self._periods = [slice(*ends) for ends in zip(starts, stops, strict=True) if ends[0]]
        self._weight = weight

    def compute_gradient(self, solution: Solution) -> Array:
        # Given the past p, a period f has the residuals L_ff (L⁻¹y)_f, of covariance L_ff L_ffᵀ.
        W, _, whitened, _ = solution
        if not self._periods:
            return 0 * W
        left, right, total, first = [], [], 1e-12, self._periods[0].start
        later_factor = linalg.zero_upper_(factor.invert_lower_(W[first:, first:].copy()))
        for period in self._periods:
            block = slice(period.start - first, period.stop - first)
            L = later_factor[block, block]
            residuals = L @ whitened[period]
            weighted = residuals / np.vecdot(L, L)[:, None]
            left.append(W[period].T @ (L.T @ weighted))
            right.append(W[: period.start].T @ whitened[: period.start])
            total += float(np.vdot(weighted, residuals))
        return np.asarray(
            self._weight * whitened.size / total * np.hstack(left) @ np.hstack(right).T
        )
