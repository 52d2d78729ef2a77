"""The Kalman filter and smoother for many parameter vectors of one model, in eight SIMD lanes.

An observation is the inner product of its loadings and the states, plus noise. Each state decays
independently: it is an Ornstein-Uhlenbeck process, or at rate 0 a constant. State 0 is instead a
random walk, and also receives the negated process noise of states 1 and 2. The sum of the three
then has two damped slopes.

Every array of parameters or results has shape (blocks, ..., 8). A covariance is stored as its lower
triangle, packed by rows. A row whose noise factor is infinite is predicted without an update.
"""

import numpy as np
from numba import njit

from covary.compute import Array
from covary.compute.compiling import build_compiler
from covary.compute.simd import WIDTH, fill_vector, load_vector, store_vector

_SLOPE_COUNT = 2
_compile = build_compiler("contract", "reassoc")
_inline = njit(inline="always")


@_inline
def _set_decays(
    rates: Array, group: Array, time_delta: float, decay_complement: Array, decay: Array
) -> None:
    """Fill `decay` by state, and `decay_complement` by group with 1 − decay, by `expm1`."""
    for g in range(len(rates)):
        for lane in range(WIDTH):
            decay_complement[g, lane] = -np.expm1(-rates[g, lane] * time_delta)
    for k in range(len(group)):
        store_vector(decay, k, fill_vector(1.0) - load_vector(decay_complement, group[k]))


@_compile
def run_batched_filter(
    rows: tuple[Array, ...],
    parameters: tuple[Array, ...],
    group: Array,
    P_all: Array,
    A_all: Array,
    record_tape: bool,
) -> tuple[Array, Array, Array]:
    """Return each row's one-step predictive means and latent variance, and the tape.

    If `record_tape`, the tape holds each row's covariance with the states. The state covariances
    `P_all` and means `A_all` are advanced in place past the last row.

    `rows` is (time deltas, loadings U, targets Y, noise factors, variances added to the walk).

    `parameters` is (state variances, decay rates by group, walk variance, noise variance).
    """
    time_deltas, U, Y, noise_factors, jump_variances = rows
    (n, d), target_count, block_count = U.shape, Y.shape[1], len(P_all)
    means, variances = (
        np.empty((block_count, n, target_count, WIDTH)),
        np.empty((block_count, n, WIDTH)),
    )
    tape = np.empty((block_count, n if record_tape else 0, d, WIDTH))
    decay, gain, c = np.empty((d, WIDTH)), np.empty((d, WIDTH)), np.empty((d, WIDTH))
    process_noise, previous_c = np.empty((d, WIDTH)), np.empty((d, WIDTH))
    decay_complement, zero, one = (
        np.empty(parameters[1].shape[1:]),
        fill_vector(0.0),
        fill_vector(1.0),
    )
    for b in range(block_count):
        P, A, state_variances, rates = P_all[b], A_all[b], parameters[0][b], parameters[1][b]
        walk_variance, time_delta, weight = load_vector(parameters[2], b), -1.0, zero
        for k in range(1, _SLOPE_COUNT + 1):
            walk_variance = walk_variance + fill_vector(2.0) * load_vector(
                state_variances, k
            ) * load_vector(rates, group[k])
        c[:] = 0.0
        for i in range(n):
            if time_deltas[i] != time_delta:
                time_delta = time_deltas[i]
                _set_decays(rates, group, time_delta, decay_complement, decay)
                for k in range(d):
                    store_vector(
                        process_noise,
                        k,
                        load_vector(state_variances, k)
                        * load_vector(decay_complement, group[k])
                        * (one + load_vector(decay, k)),
                    )
            store_vector(
                process_noise,
                0,
                walk_variance * fill_vector(time_delta) + fill_vector(jump_variances[i]),
            )
            for k in range(d):
                store_vector(previous_c, k, load_vector(c, k) * load_vector(decay, k))
                store_vector(gain, k, load_vector(previous_c, k) * weight)
            # One pass applies the previous row's update, predicts, and multiplies by U.
            offset = 0
            for k in range(d):
                decay_k, gain_k, u_k, total = (
                    load_vector(decay, k),
                    load_vector(gain, k),
                    fill_vector(U[i, k]),
                    zero,
                )
                for m in range(k):
                    p = load_vector(P, offset + m) * (
                        decay_k * load_vector(decay, m)
                    ) - gain_k * load_vector(previous_c, m)
                    if k <= _SLOPE_COUNT and m == 0:
                        p = p - fill_vector(2.0) * load_vector(state_variances, k) * load_vector(
                            decay_complement, group[k]
                        )
                    store_vector(P, offset + m, p)
                    total = total + p * fill_vector(U[i, m])
                    store_vector(c, m, load_vector(c, m) + p * u_k)
                p = load_vector(P, offset + k) * (decay_k * decay_k) - gain_k * load_vector(
                    previous_c, k
                )
                store_vector(P, offset + k, p + load_vector(process_noise, k))
                store_vector(c, k, total + (p + load_vector(process_noise, k)) * u_k)
                offset += k + 1
            variance = zero
            for k in range(d):
                variance = variance + load_vector(c, k) * fill_vector(U[i, k])
                if record_tape:
                    store_vector(tape, (b * n + i) * d + k, load_vector(c, k))
            store_vector(variances, b * n + i, variance)
            weight = one / (
                variance + load_vector(parameters[3], b) * fill_vector(noise_factors[i])
            )
            for t in range(target_count):
                mean = zero
                for k in range(d):
                    mean = mean + load_vector(A, t * d + k) * load_vector(decay, k) * fill_vector(
                        U[i, k]
                    )
                store_vector(means, (b * n + i) * target_count + t, mean)
                step = (fill_vector(Y[i, t]) - mean) * weight
                for k in range(d):
                    store_vector(
                        A,
                        t * d + k,
                        load_vector(A, t * d + k) * load_vector(decay, k)
                        + load_vector(c, k) * step,
                    )
        offset = 0
        for k in range(d):
            for m in range(k + 1):
                store_vector(
                    P,
                    offset + m,
                    load_vector(P, offset + m) - load_vector(c, k) * weight * load_vector(c, m),
                )
            offset += k + 1
    return means, variances, tape


@_compile
def run_batched_smoother(
    rows: tuple[Array, ...],
    rates: Array,
    group: Array,
    filtered: tuple[Array, ...],
    N_all: Array,
    R_all: Array,
) -> tuple[Array, Array, Array, Array]:
    """Return each row's mean correction and variance reduction, and a score and an information.

    The last two are for a jump in the walk at that row. The adjoint matrices `N_all` and vectors
    `R_all` are moved in place to before the first row. `filtered` is (innovations, their
    precisions, tape).
    """
    time_deltas, U = rows[0], rows[1]
    innovations, precisions, tape = filtered
    (n, d), block_count, target_count = U.shape, len(N_all), innovations.shape[2]
    mean_correction, variance_reduction = np.empty_like(innovations), np.empty_like(precisions)
    score, information = np.empty_like(innovations), np.empty_like(precisions)
    decay, Nc, decay_complement = (
        np.empty((d, WIDTH)),
        np.empty((d, WIDTH)),
        np.empty(rates.shape[1:]),
    )
    for b in range(block_count):
        N, R, time_delta = N_all[b], R_all[b], -1.0
        for i in range(n - 1, -1, -1):
            if time_deltas[i] != time_delta:
                time_delta = time_deltas[i]
                _set_decays(rates[b], group, time_delta, decay_complement, decay)
            row, offset = b * n + i, 0
            for k in range(d):
                c_k = load_vector(tape, row * d + k)
                total = load_vector(N, offset + k) * c_k
                for m in range(k):
                    total = total + load_vector(N, offset + m) * load_vector(tape, row * d + m)
                    store_vector(Nc, m, load_vector(Nc, m) + load_vector(N, offset + m) * c_k)
                store_vector(Nc, k, total)
                offset += k + 1
            weight, total = load_vector(precisions, row), fill_vector(0.0)
            for k in range(d):
                total = total + load_vector(Nc, k) * load_vector(tape, row * d + k)
                store_vector(Nc, k, load_vector(Nc, k) * weight)
            store_vector(variance_reduction, row, total)
            inverse = weight + total * weight * weight  # The diagonal of (K + noise)⁻¹.
            for t in range(target_count):
                total = fill_vector(0.0)
                for k in range(d):
                    total = total + load_vector(R, t * d + k) * load_vector(tape, row * d + k)
                store_vector(mean_correction, row * target_count + t, total)
                alpha = (load_vector(innovations, row * target_count + t) - total) * weight
                for k in range(d):
                    updated = load_vector(R, t * d + k) + alpha * fill_vector(U[i, k])
                    store_vector(R, t * d + k, updated * load_vector(decay, k))
                store_vector(score, row * target_count + t, load_vector(R, t * d))
            offset = 0
            for k in range(d):
                u_k = fill_vector(U[i, k])
                coefficient, decay_k = inverse * u_k - load_vector(Nc, k), load_vector(decay, k)
                for m in range(k + 1):
                    updated = (
                        load_vector(N, offset + m)
                        + coefficient * fill_vector(U[i, m])
                        - u_k * load_vector(Nc, m)
                    )
                    store_vector(N, offset + m, updated * (decay_k * load_vector(decay, m)))
                offset += k + 1
            store_vector(information, row, load_vector(N, 0))
    return mean_correction, variance_reduction, score, information
