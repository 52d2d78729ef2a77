"""`linalg` and `factor`, on tensors. Upper triangles are undefined, so they are masked out."""

from typing import Any

import torch
from torch import Tensor

from covary.compute.dispatch import are_checks_deferred
from covary.compute.factor import NOT_POSITIVE_DEFINITE, NotPositiveDefiniteError
from covary.compute.torch.arrays import cast_to_common_dtype

_MAX_SUBTRACTED_COLUMNS = 16


def to_scalar(value: Tensor) -> Tensor:
    return value.reshape(()).double()


def get_diagonal(A: Tensor) -> Tensor:
    return A.diagonal()


def add_scaled(a: float, A: Tensor, b: float, B: Tensor) -> Tensor:
    return (a * A).add_(B, alpha=b)


def zero_upper_(A: Tensor) -> Tensor:
    return A.tril_()


def sum_by_index(values: Tensor, indices: Tensor, size: int) -> Tensor:
    """Use a matrix product, because `index_add` is nondeterministic on CUDA."""
    return (indices == torch.arange(size, device=values.device)[:, None]).to(values.dtype) @ values


def mirror_lower_(A: Tensor) -> Tensor:
    return A.copy_(A.tril() + A.tril(-1).T)


def add_upper_to_lower_(A: Tensor) -> Tensor:
    return A.add_(A.triu(1).T)


def compute_squared_distances(A: Tensor, B: Tensor) -> Tensor:
    """With many columns, use a matrix product, and zero the results below its rounding error."""
    if A.shape[1] > _MAX_SUBTRACTED_COLUMNS:
        norm_sums = A.square().sum(1)[:, None] + B.square().sum(1)
        r2 = torch.addmm(norm_sums, A, B.T, alpha=-2)
        return r2.masked_fill_(r2 < norm_sums.mul_(16 * torch.finfo(A.dtype).eps), 0.0)
    r2, difference = A.new_zeros(len(A), len(B)), A.new_empty(len(A), len(B))
    for a, b in zip(A.T, B.T, strict=True):
        r2.addcmul_(torch.sub(a[:, None], b, out=difference), difference)
    return r2


def solve_lower(T: Tensor, B: Tensor) -> Any:
    return torch.linalg.solve_triangular(
        *cast_to_common_dtype(T.tril().T, B), upper=True, left=False
    )


def multiply_symmetric(B: Tensor, S: Tensor) -> Tensor:
    return B @ mirror_lower_(S.to(B.dtype, copy=True))


def multiply_lower_(
    B: Tensor, T: Tensor, *, transpose: bool = False, lower: bool = False
) -> Tensor:
    T = T.tril().to(B.dtype)
    return B.copy_((B.tril() if lower else B) @ (T.T if transpose else T))


def multiply_transposed_lower_(B: Tensor, T: Tensor) -> Tensor:
    return B.copy_(T.tril().to(B.dtype).T @ B.tril())


def compute_product_triangle(A: Tensor, B: Tensor) -> Tensor:
    return (A @ B.to(A.dtype)).tril_()


def add_product_(C: Tensor, A: Tensor, B: Tensor, row_weights: Tensor | None = None) -> Tensor:
    if row_weights is not None:
        C.mul_(row_weights[:, None])
    return C.addmm_(A.to(C.dtype), B.to(C.dtype))


def add_gram_(C: Tensor, A: Tensor, weight: float = 1.0, previous_weight: float = 1.0) -> Tensor:
    return C.addmm_(A.T.to(C.dtype), A.to(C.dtype), beta=previous_weight, alpha=weight)


def compute_weighted_gram(A: Tensor, weights: Tensor) -> Tensor:
    return (A.T @ (A * weights.to(A.dtype)[:, None])).tril_()


def factorize_cholesky_(A: Tensor) -> Tensor:
    L, failure = torch.linalg.cholesky_ex(mirror_lower_(A))
    L.diagonal().masked_fill_(failure > 0, torch.nan)
    if not (are_checks_deferred() or L.trace().isfinite()):
        raise NotPositiveDefiniteError(NOT_POSITIVE_DEFINITE)
    return A.copy_(L)


def compute_inverse_factors(precision: Tensor) -> tuple[Tensor, Tensor]:
    identity = torch.eye(precision.shape[-1], dtype=precision.dtype, device=precision.device)
    L = torch.stack([factorize_cholesky_(matrix) for matrix in precision + identity])
    inverse_factors = torch.linalg.solve_triangular(L.mT, identity, upper=True)
    return inverse_factors, 2 * L.diagonal(dim1=1, dim2=2).log().sum()


def solve_cholesky(L: Tensor, Y: Tensor) -> Tensor:
    return torch.cholesky_solve(Y.to(L.dtype), L.tril())


def invert_lower_(L: Tensor) -> Tensor:
    identity = torch.eye(len(L), dtype=L.dtype, device=L.device)
    return L.copy_(torch.linalg.solve_triangular(L, identity, upper=False))


def compute_lower_gram_(T: Tensor) -> Tensor:
    return T.copy_(T.tril_().T @ T)
