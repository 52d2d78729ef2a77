"""Predict one row from its neighbours, by replaying compiled calls on preallocated buffers."""

from functools import partial
from typing import NamedTuple

import numpy as np

from covary.compute import Array
from covary.compute.blocks import TILE_BYTES
from covary.compute.factor import GROUP_JITTER
from covary.compute.memory import allocate_aligned
from covary.compute.neighbours import Index
from covary.compute.plan.factors import Block
from covary.compute.plan.row import Step, prepare_features, prepare_tiles, prepare_values
from covary.gp import GP
from covary.inference.coefficients import Coefficients
from covary.inference.predictor import Predictor
from covary.inference.row_predictors import MeanBasis
from covary.inference.vecchia.conditionals import compute_roughness
lazy from covary.compute import batched_cholesky, group_products


class GlobalPart(NamedTuple):
    """The low-rank component of the full-scale approximation: see `FullScalePosterior`."""

    predictor: Predictor
    whitener: Array
    features: Array
    fitted: Array
    mean: Array
    inverse_factor: Array


class NeighbourRowPredictor:
    """Computes `VecchiaPosterior.moments` for one row.

    `unique_inputs` is (X, y, noise variance), and the noise variance has a last entry of −1.
    """

    def __init__(
        self,
        gp: GP,
        coefficients: Coefficients | None,
        unique_inputs: tuple[Array, Array, Array],
        index: Index,
        k: int,
        origin: Array,
        precision: str,
        global_part: GlobalPart | None,
    ) -> None:
        (X, y, noise), dtype, self._global = unique_inputs, np.dtype(precision), global_part
        self._gp, self._mean_basis = gp, MeanBasis(gp, coefficients)
        group, neighbours = np.zeros((k + 1, X.shape[1])), np.empty((1, k), np.int64)
        self._row, self._neighbour_X, self._neighbours = group[k:], group[:k], neighbours[0]
        self._columns = gp.append_basis(X, y)
        self._first_target = (y[:, 0] - (global_part.fitted if global_part else 0.0)).astype(dtype)
        self._noise, self._innovation = np.zeros((1, k + 1)), np.empty((1, k), dtype)
        bound_plan, width = gp.kernel.bind_plan(X.shape[1]), TILE_BYTES // dtype.itemsize
        features = np.zeros((1, k + 1, len(bound_plan.plan.outputs)), dtype)
        block = Block.from_features(features, features, low=0)
        K = np.zeros((1, k + 1, k + 1), dtype)
        U = allocate_aligned((1, k + 1, k + 1 + -(k + 1) % width), dtype)
        self._weights, self._variance = np.empty((1, k), dtype), np.empty(1)
        self._steps: list[Step] = [
            *index.prepare_row(self._row, neighbours),
            partial(X.take, neighbours[0], 0, self._neighbour_X, "wrap"),
            partial(noise.take, neighbours[0], 0, self._noise[0, :k], "wrap"),
            partial(self._first_target.take, neighbours[0], 0, self._innovation[0], "wrap"),
            *prepare_features(bound_plan, group, origin, features[0]),
            prepare_tiles(features, block.tiles),
            prepare_values(bound_plan.get_factors(dtype), block, K),
        ]
        if global_part:
            cross, query, self._scaled = (
                np.zeros((1, global_part.features.shape[1]), dtype) for _ in range(3)
            )
            self._residual = query[0, : len(global_part.inverse_factor)]
            self._steps += [
                *global_part.predictor.prepare_row(self._row, cross[None]),
                partial(
                    group_products.multiply_packed_lower,
                    group_products.pack_lower_rows(global_part.whitener),
                    cross[0],
                    query[0],
                ),
                partial(
                    group_products.subtract_feature_gram_,
                    K,
                    global_part.features,
                    query,
                    neighbours,
                ),
            ]
        self._steps += [
            partial(
                batched_cholesky.fill_factors,
                K,
                self._noise,
                GROUP_JITTER[dtype.char],
                U,
                self._variance,
            ),
            partial(self._weights.__setitem__, Ellipsis, U[:, :k, k]),
            partial(batched_cholesky.substitute_groups, U, self._weights, False),
            partial(batched_cholesky.substitute_groups, U, self._innovation, True),
        ]
        if global_part:
            self._steps += [
                partial(
                    group_products.subtract_weighted_features_,
                    query,
                    global_part.features,
                    neighbours,
                    self._weights,
                ),
                partial(
                    group_products.multiply_packed_lower,
                    group_products.pack_lower_rows(global_part.inverse_factor),
                    query[0],
                    self._scaled[0],
                ),
            ]

    def __call__(self, X: Array, with_variance: bool) -> tuple[Array, Array, Array]:
        self._row[:] = X
        for step in self._steps:
            step()
        columns = self._weights[0].dot(self._columns.take(self._neighbours, 0))
        variance = self._variance.item()
        if self._global:
            columns += self._residual.dot(self._global.mean)
            variance += float(np.vdot(self._scaled, self._scaled))
        mean, added_variance = self._mean_basis.add_coefficients(X, columns)
        mean = mean + self._gp.trend(X) if self._gp.trend else mean[None]
        roughness = compute_roughness(self._innovation, self._noise[:, :-1])
        return mean, np.array([[max(variance + added_variance, 0.0)]]), roughness
