"""A plan's Gram matrix on fixed rows, with buffers allocated once for all optimiser steps."""

from typing import Any

import numpy as np

from covary.compute import Array
from covary.compute.blocks import BUFFER_COUNT, TILES_PER_CHUNK
from covary.compute.memory import allocate_aligned
from covary.compute.plan.factors import UNBOUNDED, pack_tiles
from covary.compute.plan.kernel_plan import (
    NO_GRADIENTS,
    BoundPlan,
    KernelPlan,
    get_slots,
    select_origin,
)
lazy from covary.compute.plan import driver


class PlanGram:
    """Evaluates the lower triangle of k(X, X) in `dtype`. One thread at a time may use it."""

    def __init__(self, plan: KernelPlan, X: Array, dtype: Any) -> None:
        row_count, feature_count, scalar_count = len(X), len(plan.outputs), 2 * len(plan.factors)
        self._plan, self._band = plan, (-UNBOUNDED, 0, row_count)
        is_hashed = plan.is_label if dtype == np.float32 else plan.empty_feature_mask
        self._inputs = plan.outputs, is_hashed, np.array(X, np.float64, order="C"), select_origin(X)
        self._features, self._rows = (
            np.empty((row_count, feature_count)),
            np.zeros((1, row_count, feature_count), dtype),
        )
        self._tiles, self._values = (
            pack_tiles(self._rows),
            np.zeros((1, row_count, row_count), dtype),
        )
        self._pair_coefficients, width = (
            np.empty(scalar_count + feature_count, dtype),
            self._tiles.shape[3],
        )
        scalars = self._pair_coefficients[:scalar_count]
        weights = self._pair_coefficients[scalar_count:]
        self._pair_arguments = (
            plan.factors,
            scalars.reshape(2, -1),
            (self._rows, self._tiles, weights),
            self._band,
        )
        self._buffers = allocate_aligned(
            (BUFFER_COUNT + 3 * len(plan.factors), TILES_PER_CHUNK + 1, width), dtype
        )
        # The gradients share one array, so that one call clears them.
        lanes_start = self._tiles.size
        rows_start = lanes_start + len(self._pair_coefficients) * width
        self._gradients = allocate_aligned((rows_start + self._rows.size,), dtype)
        grad_tiles, grad_rows = self._gradients[:lanes_start], self._gradients[rows_start:]
        lanes = self._gradients[lanes_start:rows_start]
        self._lanes, self._ones = lanes.reshape(-1, width), np.ones(width)
        self._grad_scalars = self._lanes[:scalar_count].reshape(2, -1, width)
        self._grad_arrays = (
            grad_rows.reshape(self._rows.shape),
            grad_tiles.reshape(self._tiles.shape),
            self._lanes[scalar_count:],
        )
        self._grad_columns, self._grad_X = (
            self._grad_arrays[1][0].transpose(0, 2, 1),
            np.empty(X.shape),
        )

    def evaluate(self, parameters: Array) -> Array:
        """Return the matrix, which the next call overwrites. Its upper triangle is finite."""
        plan = self._plan
        self._bound = bound = BoundPlan(plan, parameters)
        self._run_maps(self._features, NO_GRADIENTS)
        self._rows[0], self._pair_coefficients[:] = (
            self._features,
            bound.coefficients[len(plan.operations) :],
        )
        driver.fill_tiles(self._rows, self._tiles)
        self._run_pairs(self._values, self._buffers[:BUFFER_COUNT])
        return self._values[0]  # type: ignore[no-any-return]

    def compute_parameter_gradient(self, G: Array) -> Array:
        """Return the gradient in the parameters, given G, that in the last `evaluate` result."""
        self._gradients.fill(0.0)
        self._run_pairs(G[None], self._buffers)
        grad_columns = self._grad_columns.reshape(len(self._tiles[0]) * len(self._ones), -1)
        np.add(self._grad_arrays[0][0], grad_columns[: len(G)], out=self._features)
        grad_coefficients, operation_count = (
            np.zeros(len(self._bound.coefficients)),
            len(self._plan.operations),
        )
        self._run_maps(self._features, (grad_coefficients, self._grad_X))
        grad_coefficients[operation_count:] = self._lanes @ self._ones
        return self._bound.backpropagate_coefficients(grad_coefficients)

    def _run_maps(self, features: Array, gradients: tuple[Array, Array]) -> None:
        plan = self._plan
        slots = get_slots(plan.slot_count, len(features), gradients is not NO_GRADIENTS)
        driver.run_maps(
            plan.operations,
            plan.constants,
            self._bound.coefficients,
            *self._inputs,
            features,
            gradients,
            slots,
        )

    def _run_pairs(self, values: Array, buffers: Array) -> None:
        driver.run_pairs(
            *self._pair_arguments, values, self._grad_arrays, self._grad_scalars, buffers
        )
