"""Factorisation and inversion of row-major matrices, stored in their lower triangles.

A function whose name ends in an underscore overwrites its argument. Matrices with an order in
`_PARALLEL_ORDERS` are split in halves for covary's thread pool: LAPACK's threads gain little at
that size, and then busy-wait, which slows the element-wise operations that follow.
"""

import math
from bisect import bisect_right
from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from covary.compute import Array
from covary.compute.blas import call_routine
from covary.compute.dispatch import are_checks_deferred, dispatch_by_device, to_scalar
from covary.compute.linalg import (
    add_gram_,
    get_diagonal,
    multiply_lower_,
    partition_rows,
    replace_zero_with_one,
    zero_upper_,
)
from covary.compute.threads import allow_blas_threads, get_worker_count, map_parallel, run_parallel

JITTERS = (0.0, *(10.0**power for power in range(-12, -1)))
GROUP_JITTER = {"d": 1e-12, "f": 1e-6}  # For the small matrices of neighbours, by `dtype.char`.
NOT_POSITIVE_DEFINITE = (
    "the covariance matrix is not positive definite; check the kernel's formula and values"
)
# Thresholds on the squared pivot divided by the prior variance, by `dtype.char`.
_MIN_PIVOTS = {code: 50 * float(np.finfo(code).eps) for code in "df"}
_PARALLEL_ORDERS = range(320, 2048)


class NotPositiveDefiniteError(ValueError):
    """A covariance matrix could not be factorised."""


def _call_lapack(name: str, A: Array, *options: bytes) -> int:
    if len(A) < _PARALLEL_ORDERS.stop:
        return call_routine(name, b"U", *options, len(A), A, info=True)
    with allow_blas_threads(True):
        return call_routine(name, b"U", *options, len(A), A, info=True)


def _split_blocks(A: Array) -> tuple[Array, Array, Array]:
    half = len(A) // 2
    return A[:half, :half], A[half:, :half], A[half:, half:]


def _should_split(A: Array) -> bool:
    return len(A) in _PARALLEL_ORDERS and get_worker_count() > 1


def try_cholesky_(A: Array) -> bool:
    """Factorise A on the host with one LAPACK call, and return whether it succeeded."""
    return not _call_lapack("potrf", A) and math.isfinite(A[-1, -1])  # NaN reaches the last pivot.


@dispatch_by_device
def factorize_cholesky_(A: Array) -> Array:
    """Return L with L Lᵀ = A. The upper triangle is neither read nor written."""
    if _should_split(A):
        top, off_diagonal, bottom = _split_blocks(A)
        factorize_cholesky_(top)

        def solve_rows(part: Array) -> None:
            call_routine("trsm", b"L", b"U", b"T", b"N", len(top), len(part), 1.0, top, part)

        map_parallel(
            solve_rows, [off_diagonal[rows] for rows in partition_rows(len(off_diagonal), np.inf)]
        )
        factorize_cholesky_(add_gram_(bottom, off_diagonal.T, -1.0))
    elif not try_cholesky_(A):
        raise NotPositiveDefiniteError(NOT_POSITIVE_DEFINITE)
    return A


def factorize_with_jitter(
    build: Callable[[], Array], min_jitter: float = 0.0
) -> tuple[Array, float]:
    """Return the Cholesky factor of `build()` and the smallest relative jitter that succeeds.

    The jitter is a fraction of the diagonal, and at least `min_jitter`. A failed attempt overwrites
    the matrix, so `build` is called for each attempt.
    """
    jitters = (min_jitter, *JITTERS[bisect_right(JITTERS, min_jitter) :])
    for jitter in jitters:
        pivots = get_diagonal(A := build())  # A view, which the factorisation updates.
        prior = pivots + 1e-9 * replace_zero_with_one(pivots.sum() / len(A))
        pivots += jitter * prior
        try:
            L = factorize_cholesky_(A)
        except NotPositiveDefiniteError:
            if jitter == jitters[-1]:
                raise
        else:
            # Treat a pivot at the level of rounding error as a failure.
            is_valid = (pivots * pivots > _MIN_PIVOTS[A.dtype.char] * prior).all()
            if are_checks_deferred():
                get_diagonal(L)[:] = np.where(is_valid, get_diagonal(L), np.nan)
                break
            if is_valid or jitter == jitters[-1]:
                break
    return L, jitter


def compute_log_determinant(L: Array) -> float:
    """Return log |L Lᵀ|."""
    return 2 * to_scalar(np.log(get_diagonal(L)).sum(dtype=np.float64))


@dispatch_by_device
def solve_cholesky(L: Array, Y: Array) -> Array:
    """Return (L Lᵀ)⁻¹ Y."""
    solution = np.array(Y.T, order="C")
    for transpose_flag in (b"T", b"N"):
        if len(solution) > 2:
            call_routine(
                "trsm", b"L", b"U", transpose_flag, b"N", len(L), len(solution), 1.0, L, solution
            )
        else:  # Unlike trsm, trsv does not copy L first.
            for vector in solution:
                call_routine("trsv", b"U", transpose_flag, b"N", len(L), L, vector, 1)
    return solution.T


@dispatch_by_device
def invert_lower_(L: Array) -> Array:
    """Return L⁻¹, which applies faster as a product than L does as a solve."""
    if len(L) <= 100 or len(L) >= _PARALLEL_ORDERS.stop:
        _call_lapack("trtri", L, b"N")
        return L
    # Recursion is faster on one thread too, as trtri spends its time in unblocked code.
    top, off_diagonal, bottom = _split_blocks(L)

    def multiply_from_left(part: Array) -> None:
        call_routine("trmm", b"R", b"U", b"N", b"N", part.shape[1], len(part), -1.0, bottom, part)

    if _should_split(L):
        map_parallel(invert_lower_, [top, bottom])
    else:
        invert_lower_(top), invert_lower_(bottom)
    multiply_lower_(off_diagonal, top)
    map_parallel(
        multiply_from_left,
        [off_diagonal[:, c] for c in partition_rows(len(top), len(top) * bottom.size)],
    )
    return L


@dispatch_by_device
def compute_lower_gram_(T: Array) -> Array:
    """Return the lower triangle of TᵀT; for T = L⁻¹ that is the inverse of L Lᵀ."""
    if not _should_split(T):
        _call_lapack("lauum", T)
        return T
    top, off_diagonal, bottom = _split_blocks(T)
    original = off_diagonal.copy()

    def finish_bottom() -> None:
        call_routine(
            "trmm", b"R", b"U", b"T", b"N", len(top), len(bottom), 1.0, bottom, off_diagonal
        )
        compute_lower_gram_(bottom)

    run_parallel(lambda: add_gram_(compute_lower_gram_(top), original), finish_bottom)
    return T


@dispatch_by_device
def compute_inverse_factors(precision: Array) -> tuple[Array, float]:
    """For a stack of small matrices P, return R with R Rᵀ = (I + P)⁻¹, and Σ log |I + P|."""
    is_scalar = precision.shape[-1] == 1
    values, vectors = (
        (precision[:, 0], np.ones_like(precision)) if is_scalar else np.linalg.eigh(precision)
    )
    values = 1 + np.maximum(values, 0.0)  # Rounding can make an eigenvalue negative.
    return vectors / np.sqrt(values)[:, None], np.log(values).sum()


@dispatch_by_device
def compute_lower_factor(S: Array) -> Array:
    """Return lower-triangular R with RᵀR = S, taking negative eigenvalues of S as zero."""
    flipped = S[::-1, ::-1]
    try:
        L = zero_upper_(factorize_cholesky_(flipped + 1e-13 * np.eye(len(S))))
    except NotPositiveDefiniteError:
        values, vectors = np.linalg.eigh(flipped)
        L = np.linalg.qr((vectors * np.sqrt(np.maximum(values, 0))).T).R.T
    return np.ascontiguousarray(L.T[::-1, ::-1])


@dispatch_by_device
def transform_white_noise(covariance: Array, white_noise: Array) -> Array:
    """Transform the standard normal samples `generate_white_noise` to have the given `covariance`.

    The pivoted Cholesky factorisation stops at the numerical rank, so `covariance` may be singular.
    """
    with allow_blas_threads(len(covariance) >= _PARALLEL_ORDERS.start):
        factor, pivots, rank, _ = lapack.dpstrf(covariance.T, lower=True)
    draws = np.empty_like(white_noise)
    draws[pivots - 1] = np.tril(factor[:, :rank]) @ white_noise[:rank]
    return draws
