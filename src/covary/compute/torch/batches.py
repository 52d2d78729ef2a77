"""`batched_cholesky` and `group_products`, on tensors, by PyTorch's own batched routines."""

import torch
from torch import Tensor

from covary.compute.factor import NOT_POSITIVE_DEFINITE, NotPositiveDefiniteError


def factorize_groups(K: Tensor, noise: Tensor, jitter: float) -> tuple[Tensor, Tensor]:
    """A nearly singular group gets more jitter. Unlike the host, no dependent slot is dropped."""
    prior, noise = K.diagonal(dim1=1, dim2=2), noise.to(K.dtype)
    absolute_jitter, is_used = jitter * prior, (noise >= 0) & (prior + noise > 0)
    A = K.triu().mul_(is_used[:, None]).mul_(is_used[:, :, None])
    A = A + A.mT
    while True:
        A.diagonal(dim1=1, dim2=2).copy_(torch.where(is_used, prior + noise + absolute_jitter, 1.0))
        L, failures = torch.linalg.cholesky_ex(A[:, :-1, :-1])
        if not failures.any():
            break
        if (jitter := 100 * jitter) > 0.1:
            raise NotPositiveDefiniteError(NOT_POSITIVE_DEFINITE)
        absolute_jitter = torch.where(failures[:, None] > 0, jitter * prior.abs(), absolute_jitter)
    last_column = torch.linalg.solve_triangular(L, A[:, :-1, -1:], upper=False)
    pivot = (prior + noise + absolute_jitter)[:, -1] - last_column.square().sum((1, 2))
    A[:, :-1, :-1], A[:, :-1, -1:] = L.mT, last_column
    diagonal = A.diagonal(dim1=1, dim2=2)
    diagonal.copy_(is_used / diagonal)
    return A, torch.maximum(pivot, absolute_jitter[:, -1]).double()


def solve_groups(U: Tensor, Y: Tensor, transpose: bool) -> Tensor:
    U = U[:, : Y.shape[1], : Y.shape[1]].triu()
    diagonal = U.diagonal(dim1=1, dim2=2)
    is_used = diagonal > 0
    diagonal.copy_(torch.where(is_used, 1 / diagonal, 1.0))
    right_hand_sides = (Y * is_used).to(U.dtype)[..., None]
    return torch.linalg.solve_triangular(
        U.mT if transpose else U, right_hand_sides, upper=not transpose
    )[..., 0]


def build_symmetric_outer(u: Tensor, w: Tensor) -> Tensor:
    outer = u[:, :, None] * w.to(u.dtype)[:, None]
    return outer.triu() + outer.mT.triu(1)


def subtract_feature_gram_(K: Tensor, features: Tensor, queries: Tensor, members: Tensor) -> None:
    A = torch.cat([features[members], queries[:, None]], dim=1)
    K.baddbmm_(A, A.mT, alpha=-1)


def subtract_weighted_features_(
    queries: Tensor, features: Tensor, members: Tensor, weights: Tensor
) -> None:
    queries.sub_((weights[:, None] @ features[members])[:, 0])
