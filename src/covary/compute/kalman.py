"""The Kalman filter and smoother, as the LDLᵀ factorisation of a semiseparable matrix.

For i ≥ j, K_ij = u_i · A_i ⋯ A_(j+1) v_j, where a transition A is a decay times a polynomial shift.
In the filter, S is the state covariance explained by earlier rows, and F is the state mean. In the
smoother, B and b are the adjoint matrix and vector from later rows. A row with infinite noise is
predicted without an update.

For a small problem, `unrolled` holds two tuples whose lengths are the state and target counts;
otherwise both are empty. Their lengths are compile-time constants, so the state stays in registers.
"""

from typing import Any

import numpy as np
from numba import carray, njit, types  # type: ignore[attr-defined]
from numba.core import cgutils
from numba.extending import intrinsic

from covary.compute import Array
from covary.compute.compiling import build_compiler

_compile = build_compiler("contract", "reassoc")
_inline = njit(inline="always")
_MIN_NOISE_FRACTION = 1e-11  # As a fraction of the prior variance.


@intrinsic
def _allocate_on_stack(typing_context: Any) -> Any:
    """Allocate 9 float64 values on the stack. A heap array might alias any other array."""

    def generate_code(context: Any, builder: Any, *_: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(types.float64), size=9)  # type: ignore[no-untyped-call]

    return types.CPointer(types.float64)(), generate_code  # type: ignore[no-untyped-call]


@_inline
def _allocate_state(unrolled_states: tuple[int, ...], row_count: int, d: int) -> Any:
    if len(unrolled_states):
        return carray(_allocate_on_stack(), (row_count, d))  # type: ignore[call-arg]
    return np.empty((row_count, d))


@_inline
def _copy_state(source: Array, destination: Array, row_count: int, d: int) -> None:
    for k in range(row_count):
        for m in range(d):
            destination[k, m] = source[k, m]


@_inline
def _shift_state(
    S: Array, F: Array, destination: int, source: int, time_delta: float, d: int, target_count: int
) -> None:
    """Add a multiple of state `source` to state `destination`: one term of a Taylor series."""
    multiplier = time_delta
    for k in range(2, abs(source - destination) + 1):
        multiplier *= time_delta / k
    for k in range(d):
        S[destination, k] += multiplier * S[source, k]
    for k in range(d):
        S[k, destination] += multiplier * S[k, source]
    for t in range(target_count):
        F[t, destination] += multiplier * F[t, source]


@_compile
def run_filter(
    unrolled: tuple[tuple[int, ...], tuple[int, ...]],
    steps: tuple[Array, ...],
    V: Array,
    noise: Array,
    Y: Array,
    is_sampling: bool,
    S_boundary: Array,
    F_boundary: Array,
    tape: tuple[Array, Array],
) -> tuple[Array, Array, Array, Array]:
    """Return each row's gain c, latent variance, precision and one-step predictive mean.

    `S_boundary` and `F_boundary` are advanced in place past the last row. With `is_sampling`, Y is
    white noise, and a sample replaces the means. A non-empty `tape` records S and F before each
    row's update.
    """
    time_deltas, decays, decay_indices, block_ends, max_deltas, U = steps
    n = len(time_deltas)
    unrolled_states, unrolled_targets = unrolled
    d, target_count = (
        (len(unrolled_states), len(unrolled_targets))
        if len(unrolled_states)
        else (len(S_boundary), len(F_boundary))
    )
    S, F = _allocate_state(unrolled_states, d, d), _allocate_state(unrolled_states, target_count, d)
    _copy_state(S_boundary, S, d, d)
    _copy_state(F_boundary, F, target_count, d)
    C, latent, precision, forecast = np.empty((n, d)), np.empty(n), np.empty(n), np.empty(Y.shape)
    e, c = _allocate_state(unrolled_states, 1, d)[0], _allocate_state(unrolled_states, 1, d)[0]
    for i in range(n):
        row = i if len(U) > 1 else 0
        for destination in range(d):
            for source in range(destination + 1, d):
                if source >= block_ends[destination]:
                    break
                _shift_state(
                    S,
                    F,
                    destination,
                    source,
                    min(time_deltas[i], max_deltas[destination]),
                    d,
                    target_count,
                )
        for k in range(d):
            e[k] = decays[decay_indices[k], i]
        prior = variance = 0.0
        for k in range(d):
            explained, decay_k = 0.0, e[k]
            for m in range(d):
                S[k, m] *= decay_k * e[m]
                explained += S[k, m] * U[row, m]
            c[k] = C[i, k] = V[row, k] - explained
            prior += U[row, k] * V[row, k]
            variance += U[row, k] * c[k]
        latent[i] = variance
        weight = precision[i] = 1 / (
            max(variance, 0.0) + max(noise[i], _MIN_NOISE_FRACTION * prior, 1e-300)
        )
        for t in range(target_count):
            expected = 0.0
            for k in range(d):
                F[t, k] *= e[k]
                expected += U[row, k] * F[t, k]
            if len(tape[1]):
                for k in range(d):
                    tape[1][i, t, k] = F[t, k]
            innovation = Y[i, t] / np.sqrt(weight) if is_sampling else Y[i, t] - expected
            forecast[i, t] = expected + innovation if is_sampling else expected
            for k in range(d):
                F[t, k] += c[k] * innovation * weight
        if len(tape[0]):
            for k in range(d):
                for m in range(d):
                    tape[0][i, k, m] = S[k, m]
        for k in range(d):
            gain_k = c[k] * weight
            for m in range(d):
                S[k, m] += gain_k * c[m]
    _copy_state(S, S_boundary, d, d)
    _copy_state(F, F_boundary, target_count, d)
    return C, latent, precision, forecast


@_compile
def run_smoother(
    unrolled: tuple[tuple[int, ...], tuple[int, ...]],
    steps: tuple[Array, ...],
    partner: Array,
    C: Array,
    precision: Array,
    innovation: Array,
    B_boundary: Array,
    b_boundary: Array,
    tape: tuple[Array, Array],
) -> tuple[Array, Array, Array, Array]:
    """Return each row's mean correction and variance reduction, and two gradient arrays.

    `B_boundary` and `b_boundary` are moved in place to before the first row. With a non-empty
    `tape`, `grad_V` is the log likelihood's gradient in each row's v. For each state, `decay_sums`
    is Σ time delta × (G summed over the pairs of rows that span it), with itself and with its
    `partner`.
    """
    time_deltas, decays, decay_indices, block_ends, max_deltas, U = steps
    n = len(time_deltas)
    unrolled_states, unrolled_targets = unrolled
    d, target_count = (
        (len(unrolled_states), len(unrolled_targets))
        if len(unrolled_states)
        else (len(B_boundary), len(b_boundary))
    )
    B, b = _allocate_state(unrolled_states, d, d), _allocate_state(unrolled_states, target_count, d)
    _copy_state(B_boundary, B, d, d)
    _copy_state(b_boundary, b, target_count, d)
    mean_correction, variance_reduction = np.empty(innovation.shape), np.empty(n)
    grad_V, decay_sums = np.zeros((len(tape[0]), d)), np.zeros((2, d))
    e, Bc, adjusted_mean = (
        _allocate_state(unrolled_states, 1, d)[0],
        _allocate_state(unrolled_states, 1, d)[0],
        _allocate_state(unrolled_states, 1, d)[0],
    )
    for i in range(n - 1, -1, -1):
        row, weight, total = i if len(U) > 1 else 0, precision[i], 0.0
        for k in range(d):
            product = 0.0
            for m in range(d):
                product += B[k, m] * C[i, m]
            Bc[k] = product * weight
            total += product * C[i, k]
        variance_reduction[i] = total
        inverse = weight + total * weight * weight  # The diagonal of (K + noise)⁻¹.
        for t in range(target_count):
            total = 0.0
            for k in range(d):
                total += C[i, k] * b[t, k]
            mean_correction[i, t] = total
            alpha = (innovation[i, t] - total) * weight
            for k in range(d):
                if len(grad_V):
                    grad_V[i, k] += (
                        0.5 * (alpha * alpha - inverse) * U[row, k] + alpha * b[t, k] + Bc[k]
                    )
                b[t, k] += U[row, k] * alpha
        for k in range(d):
            u_k, coefficient = U[row, k], inverse * U[row, k] - Bc[k]
            for m in range(d):
                B[k, m] += coefficient * U[row, m] - u_k * Bc[m]
        if len(grad_V):
            S, F = tape
            for t in range(target_count):
                for k in range(d):
                    total = F[i, t, k]
                    for m in range(d):
                        total -= S[i, k, m] * b[t, m]
                    adjusted_mean[k] = total
                for k in range(d):
                    partner_index = partner[k]
                    self_term, partner_term = (
                        b[t, k] * adjusted_mean[k],
                        b[t, k] * adjusted_mean[partner_index],
                    )
                    for m in range(d):
                        self_term += B[k, m] * S[i, k, m]
                        partner_term += B[k, m] * S[i, partner_index, m]
                    decay_sums[0, k] += min(time_deltas[i], max_deltas[k]) * self_term
                    decay_sums[1, k] += min(time_deltas[i], max_deltas[k]) * partner_term
        for k in range(d):
            e[k] = decays[decay_indices[k], i]
        for k in range(d):
            decay_k = e[k]
            for m in range(d):
                B[k, m] *= decay_k * e[m]
            for t in range(target_count):
                b[t, k] *= decay_k
        for source in range(d - 1, -1, -1):
            for destination in range(source + 1, d):
                if destination >= block_ends[source]:
                    break
                _shift_state(
                    B,
                    b,
                    destination,
                    source,
                    min(time_deltas[i], max_deltas[destination]),
                    d,
                    target_count,
                )
    _copy_state(B, B_boundary, d, d)
    _copy_state(b, b_boundary, target_count, d)
    return mean_correction, variance_reduction, grad_V, decay_sums
