"""A kernel's structure as tables, and those tables bound to a flat vector of parameters."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from covary.compute import Array, linalg
from covary.compute.blocks import MAX_REGISTER_BYTES
from covary.compute.formulas import METRICS, compute_squared_difference, multiply_features
from covary.compute.memory import get_scratch
from covary.compute.plan.factors import Factors
lazy from covary.compute.plan import driver

# With more features than this, a matrix product by BLAS is faster than the driver's loop.
MAX_DRIVER_FEATURES = 200
_ONE = np.ones(1)
NO_GRADIENTS = np.empty(0), np.empty((0, 0))
_MAX_POINTS_PER_CHUNK, _MAX_SCRATCH_VALUES = 64, 16_384  # So that the slots stay in the cache.


def select_origin(X: Array) -> Array:
    """Return a point near the rows of X: the median of the last three, as one may be an outlier."""
    origin: Array = X[-1]
    if len(X) >= 3:
        origin = np.maximum(np.minimum(X[-3], X[-2]), np.minimum(np.maximum(X[-3], X[-2]), origin))
    return origin.astype(np.float64)


def get_slots(slot_count: int, point_count: int, differentiate: bool) -> Array:
    """Return the `slots` scratch array for `driver.run_maps`."""
    row_count = 2 * slot_count if differentiate else slot_count
    chunk_size = min(point_count, _MAX_POINTS_PER_CHUNK, 1 + _MAX_SCRATCH_VALUES // row_count)
    return get_scratch(
        (row_count, chunk_size + -chunk_size % (MAX_REGISTER_BYTES // 8)), np.float64
    )


class Derivation(NamedTuple):
    """`function` maps the values at `indices` to derived values from `start`, and a Jacobian."""

    function: Callable[[Array], tuple[Array, Array]]
    indices: Array
    start: int


@dataclass(frozen=True, eq=False)
class KernelPlan:
    """A kernel's structure, without parameter values. `driver` describes the tables.

    The coefficients are one for each operation, the factors' amplitudes, their shapes, and a weight
    for each feature. They are scales · values[value_indices] ** powers, where the values are 1,
    the parameters, and the results of the `derivations`.

    Attributes
    ----------
    stage_ends : 0, and the end of each run of operations that share a map and are independent.
    is_label : which features are only compared for equality.
    """

    operations: Array
    constants: Array
    stage_ends: list[int]
    slot_count: int
    outputs: Array
    is_label: Array
    factors: Array
    parameter_count: int
    derivations: list[Derivation]
    value_indices: Array
    powers: Array
    scales: Array

    def select_outputs(self, slots: Array) -> KernelPlan:
        """Return a plan with no factors, and only the maps that its features, `slots`, need."""
        is_needed, is_kept = (
            np.zeros(self.slot_count, dtype=bool),
            np.zeros(len(self.operations), dtype=bool),
        )
        is_needed[slots] = True
        for stop, start in pairwise(reversed(self.stage_ends)):
            _, sources, targets, _ = self.operations[start:stop].T
            is_kept[start:stop] = is_needed[targets]
            is_needed[sources[is_kept[start:stop]]] = True
        kept = np.flatnonzero(is_kept)
        return replace(
            self,
            **{
                name: getattr(self, name)[kept]
                for name in ("operations", "constants", "value_indices", "powers", "scales")
            },
            stage_ends=np.searchsorted(kept, self.stage_ends).tolist(),
            outputs=slots,
            is_label=np.zeros(len(slots), dtype=bool),
            factors=self.factors[:0],
        )

    @cached_property
    def prefers_blas(self) -> bool:
        """Whether most of the work is inner products or squared distances of many features."""
        blas_metrics = METRICS.index(compute_squared_difference), METRICS.index(multiply_features)
        balance = sum(
            (stop - start) * (1 if metric in blas_metrics else -4)
            for metric, _, start, stop, _, _ in self.factors.tolist()
        )
        return bool(balance > MAX_DRIVER_FEATURES)

    @cached_property
    def derivative_terms(self) -> tuple[Array, Array]:
        """The scales and powers of the coefficients' derivatives."""
        return self.scales * self.powers, self.powers - 1

    @cached_property
    def empty_feature_mask(self) -> Array:
        return np.zeros_like(self.is_label)


class BoundPlan:
    """A plan at one vector of `parameters`, which may be on a device."""

    def __init__(self, plan: KernelPlan, parameters: Array) -> None:
        self.plan, self.parameters, self._jacobians = plan, parameters, []
        values = np.concatenate((_ONE, parameters))
        for derivation in plan.derivations:
            derived, jacobian = derivation.function(values[derivation.indices])
            values = np.concatenate([values, derived])
            self._jacobians.append(jacobian)
        self._bases, self._value_count = values[plan.value_indices], len(values)
        self.coefficients = plan.scales * self._bases**plan.powers
        self._factors: dict[Any, Factors] = {}

    def backpropagate_coefficients(self, grad_coefficients: Array) -> Array:
        """Return the gradient in the parameters."""
        plan, (scales, powers) = self.plan, self.plan.derivative_terms
        derivatives = scales * self._bases**powers
        grad = linalg.sum_by_index(
            grad_coefficients * derivatives, plan.value_indices, self._value_count
        )
        for (_, indices, start), jacobian in zip(plan.derivations, self._jacobians, strict=True):
            grad[indices] += grad[start : start + len(jacobian)] @ jacobian
        return grad[1 : 1 + plan.parameter_count]

    def get_factors(self, dtype: Any) -> Factors:
        """Return the pair stage on the host, in `dtype`."""
        if dtype not in self._factors:
            table = self.plan.factors
            values = np.asarray(self.coefficients)[len(self.plan.operations) :].astype(dtype)
            count = 2 * len(table)
            self._factors[dtype] = Factors(table, values[:count].reshape(2, -1), values[count:])
        return self._factors[dtype]

    def _run_maps(
        self, X: Array, origin: Array, is_hashed: Array, out: Array, gradients: tuple[Array, ...]
    ) -> None:
        plan, X = self.plan, np.asarray(X, np.float64, order="C")
        driver.run_maps(
            plan.operations,
            plan.constants,
            np.asarray(self.coefficients),
            plan.outputs,
            is_hashed,
            X if X.flags.writeable else X.copy(),  # Numba would compile again for read-only arrays.
            origin,
            out,
            gradients,
            get_slots(plan.slot_count, len(X), gradients is not NO_GRADIENTS),
        )

    def compute_features(self, X: Array, origin: Array, dtype: Any = np.float64) -> Array:
        """Return the (points, features) features of (points, columns) X, on the host."""
        plan = self.plan
        features = np.empty((len(X), len(plan.outputs)))
        if features.dtype == dtype:
            self._run_maps(X, origin, plan.empty_feature_mask, features, NO_GRADIENTS)
            return features
        self._run_maps(X, origin, plan.is_label, features, NO_GRADIENTS)
        return features.astype(dtype)

    def backpropagate_features(
        self, X: Array, origin: Array, grad_features: Array
    ) -> tuple[Array, Array]:
        """Return the gradients in the operations' coefficients and in X."""
        plan, grad_features = self.plan, np.ascontiguousarray(grad_features, np.float64)
        gradients = np.zeros(len(plan.operations)), np.zeros(X.shape)
        self._run_maps(X, origin, plan.empty_feature_mask, grad_features, gradients)
        return gradients
