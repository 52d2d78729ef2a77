"""Products of row-major matrices. Symmetric ones are stored in their lower triangle.

A function whose name ends in an underscore overwrites its first argument.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
lazy from scipy.spatial.distance import cdist

from covary.compute import Array
from covary.compute.blas import call_routine, prepare_call
from covary.compute.dispatch import dispatch_by_device, to_scalar
from covary.compute.threads import get_worker_count, map_parallel, split_rows

_PANEL_ROWS = 256
_MAX_MASKED_ORDER = 80  # A mask is faster than a LAPACK call up to this order.
_MIN_PARALLEL_OPERATIONS = 4e6  # Dispatching to a thread costs about 1e6 operations.


@dispatch_by_device
def get_diagonal(A: Array) -> Array:
    """Return a writable view of the diagonal of A."""
    view = A.diagonal()
    view.setflags(write=True)
    return view


def compute_row_dots(A: Array, B: Array) -> Array:
    """Return the diagonal of A Bᵀ."""
    dots: Array = np.vecdot(A, B)
    return dots


def compute_squared_column_norms(A: Array) -> Array:
    """Return the diagonal of AᵀA."""
    norms: Array = np.einsum("ij,ij->j", A, A)
    return norms


def sum_products(A: Array, B: Array) -> float:
    """Return the sum of the element-wise product."""
    return to_scalar(np.vdot(A, B))


def replace_zero_with_one(value: Any) -> float:
    """Return `value or 1.0`, without a branch, which would synchronise with a device."""
    return to_scalar(value + (value == 0))


@dispatch_by_device
def add_scaled(a: float, A: Array, b: float, B: Array) -> Array:
    """Return a A + b B, without a second temporary."""
    total = a * A
    B = np.ascontiguousarray(B, dtype=A.dtype)
    call_routine("axpy", total.size, float(b), B.reshape(-1), 1, total.reshape(-1), 1)
    return total


@cache
def _get_upper_mask(order: int) -> Array:
    return ~np.tri(order, dtype=bool)


@dispatch_by_device
def zero_upper_(A: Array) -> Array:
    """Clear everything above the diagonal."""
    if len(A) <= _MAX_MASKED_ORDER:
        np.copyto(A, 0.0, where=_get_upper_mask(len(A)))
    else:
        call_routine("laset", b"L", len(A) - 1, len(A) - 1, 0.0, 0.0, A[:-1, 1:])
    return A


@dispatch_by_device
def sum_by_index(values: Array, indices: Array, size: int) -> Array:
    """Return `size` sums, each of the `values` that have its index."""
    return np.bincount(indices, values, size)


@dispatch_by_device
def mirror_lower_(A: Array) -> Array:
    """Copy the lower triangle to the upper one."""
    for rows in split_rows(len(A), 128):
        A[: rows.start, rows] = A[rows, : rows.start].T
        block = zero_upper_(A[rows, rows])
        block += block.T
        get_diagonal(block)[:] /= 2
    return A


@dispatch_by_device
def add_upper_to_lower_(A: Array) -> Array:
    """Add the transpose of A's strict upper triangle to its lower one; the upper is undefined."""
    for rows in split_rows(len(A), 128):
        A[rows, : rows.stop] += A[: rows.stop, rows].T
    get_diagonal(A)[:] /= 2
    return A


@dispatch_by_device
def compute_squared_distances(A: Array, B: Array) -> Array:
    """Return |a − b|² for each row of A and each of B, by a matrix product."""
    norms = compute_row_dots(B, B)
    distances: Array = A @ (-2 * B).T
    distances += compute_row_dots(A, A)[:, None]
    distances += norms
    # Close pairs matter most and suffer cancellation, so recompute them by subtraction.
    close_indices = np.flatnonzero(distances < 1e-6 * norms.max())
    if len(close_indices) > distances.size // 16:
        return np.asarray(cdist(A, B, "sqeuclidean"))
    i, j = np.divmod(close_indices, len(B))
    distances[i, j] = np.square(A[i] - B[j]).sum(axis=1)
    return distances


@dispatch_by_device
def solve_lower(T: Array, B: Array) -> Array:
    """Return B T⁻ᵀ, for lower-triangular T and a B with few rows."""
    solution = B.copy()
    for vector in solution:
        call_routine("trsv", b"U", b"T", b"N", len(T), T, vector, 1)
    return solution


@dispatch_by_device
def multiply_symmetric(B: Array, S: Array) -> Array:
    """Return B S, for symmetric S and a B with few rows."""
    B, product = np.ascontiguousarray(B), np.zeros(B.shape, dtype=B.dtype)
    if len(B) == 1:
        call_routine("symv", b"U", len(S), 1.0, S, B[0], 1, 0.0, product[0], 1)
    else:
        call_routine("symm", b"L", b"U", len(S), len(B), 1.0, S, B, 0.0, product)
    return product


def partition_rows(n_rows: int, operation_count: float) -> list[slice]:
    """Return one slice of rows per worker, or a single slice if `operation_count` is small."""
    return split_rows(
        n_rows,
        -(-n_rows // get_worker_count()) if operation_count >= _MIN_PARALLEL_OPERATIONS else n_rows,
    )


def _split_panels(order: int) -> list[slice]:
    """Return row slices of a triangle, in zigzag order so that workers get equal areas."""
    if order**3 < _MIN_PARALLEL_OPERATIONS:
        return [slice(0, order)]
    panels, worker_count = split_rows(order, min(_PANEL_ROWS, order // 4 + 1)), get_worker_count()
    rounds = (panels[i : i + worker_count] for i in range(0, len(panels), worker_count))
    return [
        panel
        for i, round_panels in enumerate(rounds)
        for panel in round_panels[:: -1 if i % 2 else 1]
    ]


@dispatch_by_device
def multiply_lower_(B: Array, T: Array, *, transpose: bool = False, lower: bool = False) -> Array:
    """Return B T, or B Tᵀ, for lower-triangular T. With `lower`, B is lower-triangular too."""
    if T.shape != (B.shape[1],) * 2:
        raise ValueError(f"T must be square and match the columns of B {B.shape}, not {T.shape}")
    transpose_flag = b"T" if transpose else b"N"

    def multiply_panel(rows: slice) -> None:
        order = rows.stop if lower else len(T)
        call_routine(
            "trmm", b"L", b"U", transpose_flag, b"N", order, rows.stop - rows.start, 1.0, T, B[rows]
        )

    if len(B) == 1:
        call_routine("trmv", b"U", transpose_flag, b"N", len(T), T, B[0], 1)
    else:
        map_parallel(
            multiply_panel,
            _split_panels(len(T)) if lower else partition_rows(len(B), len(B) * T.size),
        )
    return B


def prepare_lower_product(T: Array, vector: Array) -> Callable[[], None]:
    """Return a function that overwrites `vector` with T times it, for lower-triangular T."""
    return prepare_call("trmv", b"U", b"T", b"N", len(T), T, vector, 1)


@dispatch_by_device
def multiply_transposed_lower_(B: Array, T: Array) -> Array:
    """Return Tᵀ B for lower-triangular T and B."""

    def multiply_panel(columns: slice) -> None:
        # Above its diagonal B is zero, and those rows of the result need a general product.
        top, part = columns.start, B[columns.start :, columns]
        np.matmul(T[top:, :top].T, part, out=B[:top, columns])
        call_routine(
            "trmm", b"R", b"U", b"T", b"N", part.shape[1], len(part), 1.0, T[top:, top:], part
        )

    map_parallel(multiply_panel, _split_panels(len(T)))
    return B


@dispatch_by_device
def compute_product_triangle(A: Array, B: Array) -> Array:
    """Return the lower triangle of the square matrix A B."""
    product = np.zeros((len(A), len(A)), dtype=A.dtype)
    map_parallel(
        lambda rows: np.matmul(A[rows], B[:, : rows.stop], out=product[rows, : rows.stop]),
        _split_panels(len(A)),
    )
    return product


@dispatch_by_device
def add_product_(C: Array, A: Array, B: Array, row_weights: Array | None = None) -> Array:
    """Return diag(row_weights) C + A B, for a thin A and B, without a temporary of C's size."""
    A, B = (np.ascontiguousarray(thin, dtype=C.dtype) for thin in (A, B))
    beta = 1.0
    if row_weights is not None and _is_uniform(row_weights):
        beta = float(row_weights[0])
    elif row_weights is not None:
        C *= row_weights.astype(C.dtype)[:, None]
    call_routine("gemm", b"N", b"N", C.shape[1], len(C), len(B), 1.0, B, A, beta, C)
    return C


def _is_uniform(weights: Array) -> bool:
    return bool((weights == weights[0]).all())


@dispatch_by_device
def add_gram_(C: Array, A: Array, weight: float = 1.0, previous_weight: float = 1.0) -> Array:
    """Return previous_weight · C + weight · AᵀA, in the lower triangle."""
    A, weight, previous_weight = np.ascontiguousarray(A), float(weight), float(previous_weight)

    def add_panel(rows: slice) -> None:
        size, part = rows.stop - rows.start, A[:, rows]
        call_routine("syrk", b"U", b"N", size, len(A), weight, part, previous_weight, C[rows, rows])
        if rows.start:
            call_routine(
                "gemm",
                b"N",
                b"T",
                rows.start,
                size,
                len(A),
                weight,
                A,
                part,
                previous_weight,
                C[rows],
            )

    if len(A) * C.size >= 4 * _MIN_PARALLEL_OPERATIONS and get_worker_count() > 1:
        map_parallel(add_panel, _split_panels(len(C)))
    else:
        call_routine("syrk", b"U", b"N", len(C), len(A), weight, A, previous_weight, C)
    return C


@dispatch_by_device
def compute_weighted_gram(A: Array, weights: Array) -> Array:
    """Return the lower triangle of Aᵀ diag(weights) A. Weights may be negative."""
    gram = np.zeros((A.shape[1], A.shape[1]), dtype=A.dtype)
    if _is_uniform(weights):
        return add_gram_(gram, A, weights[0])
    scaled = A * np.sqrt(np.abs(weights)).astype(A.dtype)[:, None]
    add_gram_(gram, scaled)
    return add_gram_(gram, scaled[weights < 0], -2.0) if weights.min() < 0 else gram
