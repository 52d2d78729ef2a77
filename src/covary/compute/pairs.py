"""The pairs of points on which a kernel is evaluated: a block, a triangle, a diagonal or groups.

A built-in kernel's plan is evaluated on them directly. A user's kernel maps `points` to features,
requests their squared distances or inner products, and applies its formula. Each such operation
also returns its backward step, from an objective's gradient in the result to that in the features.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np

from covary.compute import Array, formulas, get_namespace, linalg
from covary.compute.blocks import TILE_BYTES
from covary.compute.dispatch import is_device_active, is_device_array, to_device
from covary.compute.formulas import Formula
from covary.compute.plan.factors import UNBOUNDED, Block, Factors, pack_tiles
from covary.compute.plan.kernel_plan import MAX_DRIVER_FEATURES, select_origin
from covary.compute.threads import get_worker_count, map_parallel

Backward = Callable[[Array], Array]
Columns = slice | list[int]
type PairBackward = Callable[[Array], tuple[Array, Array]]  # To the features and the coefficients.

_MIN_ROWS_PER_THREAD = 128


def split_tiles(X: Array) -> list[slice]:
    """Return row slices whose square blocks fit the cache, or amortise copying a wide X."""
    count = -(-len(X) // (4096 if is_device_active() else 256 if X.shape[1] <= 128 else 768))
    return [slice(i * len(X) // count, (i + 1) * len(X) // count) for i in range(count)]


class Pairs(ABC):
    """A set of pairs among the rows of (points, columns) `X`.

    Attributes
    ----------
    shape, dtype
        Those of a kernel's values on these pairs.
    input_gradient : array like `points`, or None
        Where it is not None, a kernel's backward step adds its gradient in the points to it.
    """

    def __init__(self, X: Array, shape: tuple[int, ...], dtype: Any, track_inputs: bool) -> None:
        self.X, self.shape, self.dtype = X, shape, np.dtype(dtype)
        self.is_on_device = is_device_array(X)
        self.input_gradient = np.zeros_like(X).T if track_inputs else None

    @cached_property
    def points(self) -> Array:
        """X as (columns, points), so that element-wise work runs along long rows."""
        return self.X.T.copy()

    @cached_property
    def origin(self) -> Array:
        return select_origin(self.X)

    def replace_points(self, points: Array) -> Self:
        """Return a copy with (columns, points) `points`, which tracks the gradient in them."""
        replaced = copy.copy(self)
        replaced.X, replaced.points, replaced.origin = points.T, points, select_origin(points.T)
        replaced.input_gradient = np.zeros_like(points)
        return replaced

    @abstractmethod
    def evaluate_factors(self, factors: Factors, features: Array) -> tuple[Array, PairBackward]:
        """Run the compiled driver on C-contiguous (points, features) `features`."""

    @abstractmethod
    def _broadcast_sides(self, feature: Array) -> tuple[Array, Array]:
        """Return a (points,) feature at each pair's first point and at its second."""

    @abstractmethod
    def _sum_sides(self, grad_first: Array, grad_second: Array) -> Array:
        """Turn gradients in the results of `_broadcast_sides` into one in the feature."""

    def sum_metric(
        self, metric: Formula, features: Array, weights: Array | None = None
    ) -> tuple[Array, PairBackward]:
        """Return `metric` summed over (features, points) `features`, as a fresh array.

        The backward step returns the gradients in the features and in the `weights`.
        """
        weights = np.ones(len(features)) if weights is None else weights
        # Labels are compared in float64, because float32 would merge some.
        dtype = np.dtype(float) if metric in formulas.CATEGORICAL_METRICS else self.dtype
        if not self.is_on_device:
            factors = Factors.from_metric(metric, weights, dtype)
            values, driver_backward = self.evaluate_factors(
                factors, np.array(features.T, dtype, order="C")
            )

            def transpose_gradients(G: Array) -> tuple[Array, Array]:
                grad_features, grad_coefficients = driver_backward(G)
                return grad_features.T, grad_coefficients[factors.scalars.size :]

            return values.astype(self.dtype, copy=False), transpose_gradients
        xp, features = get_namespace(features), features.astype(dtype, copy=False)
        weights, values = xp.asarray(weights), xp.zeros(self.shape, dtype=self.dtype)
        for feature, weight in zip(features, weights, strict=True):
            values += metric(*self._broadcast_sides(feature), weight)[0]

        def backward(G: Array) -> tuple[Array, Array]:
            grad_features, grad_weights = np.zeros_like(features), np.zeros_like(weights)
            for i, feature in enumerate(features):
                *sides, grad_weight = metric(*self._broadcast_sides(feature), weights[i])[1](G)
                if grad_weight is None:
                    grad_features[i] = self._sum_sides(*sides)
                else:
                    grad_weights[i] = grad_weight.sum()
            return grad_features, grad_weights

        return values, backward

    def _sum_unweighted(self, metric: Formula, features: Array) -> tuple[Array, Backward]:
        values, backward = self.sum_metric(metric, features)
        return values, lambda G: backward(G)[0]

    def squared_distance(self, features: Array) -> tuple[Array, Backward]:
        """Return |f(a) − f(b)|² for each pair, as a fresh array."""
        return self._sum_unweighted(formulas.compute_squared_difference, features)

    def inner_product(self, features: Array) -> tuple[Array, Backward]:
        """Return f(a) · f(b) for each pair, as a fresh array."""
        return self._sum_unweighted(formulas.multiply_features, features)

    def absolute_distance(self, features: Array) -> tuple[Array, Backward]:
        """Return Σ |f(a) − f(b)| for each pair, as a fresh array."""
        return self._sum_unweighted(formulas.compute_absolute_difference, features)


def _backpropagate_groups(factors: Factors, block: Block, G: Array) -> tuple[Array, Array]:
    """For a block whose rows and columns are the same points."""
    grad_rows, grad_columns, grad_coefficients = factors.backpropagate_block(block, G)
    grad_rows += grad_columns
    return grad_rows.reshape(grad_rows.shape[0] * grad_rows.shape[1], -1), grad_coefficients


def _evaluate_groups(factors: Factors, block: Block) -> tuple[Array, PairBackward]:
    return factors.evaluate(block), partial(_backpropagate_groups, factors, block)


class Diagonal(Pairs):
    """The pairs of each row of X with itself."""

    def __init__(self, X: Array, *, track_inputs: bool = False) -> None:
        super().__init__(X, (len(X),), np.float64, track_inputs)

    def evaluate_factors(self, factors: Factors, features: Array) -> tuple[Array, PairBackward]:
        return evaluate_diagonal(factors, features)

    def _broadcast_sides(self, feature: Array) -> tuple[Array, Array]:
        return feature, feature

    def _sum_sides(self, grad_first: Array, grad_second: Array) -> Array:
        return np.add(grad_first, grad_second)

    def inner_product(self, features: Array) -> tuple[Array, Backward]:
        return (features * features).sum(axis=0), lambda G: 2 * G * features


def evaluate_diagonal(factors: Factors, features: Array) -> tuple[Array, PairBackward]:
    """Evaluate each of (points, features) `features` with itself, in groups of one tile."""
    count = len(features)
    size = max(1, min(count, TILE_BYTES // features.itemsize))
    group_count = -(-count // size)
    if count % size:
        features = features.take(np.arange(group_count * size), axis=0, mode="clip")
    groups = features.reshape(group_count, size, features.shape[1])
    values, groups_backward = _evaluate_groups(factors, Block.from_features(groups, groups, 0, 0))

    def backward(G: Array) -> tuple[Array, Array]:
        # The driver reads only the diagonals, so each row can repeat its gradient.
        repeated = np.zeros((group_count * size, size), features.dtype)
        repeated[:count] = G[:, None]
        grad_features, grad_coefficients = groups_backward(repeated.reshape(-1, size, size))
        return grad_features[:count], grad_coefficients

    return values.diagonal(0, 1, 2).flatten()[:count], backward


class Cross(Pairs):
    """All pairs of a row of A and a row of B. Rounding does not depend on A's other rows."""

    def __init__(
        self, A: Array, B: Array, dtype: Any = np.float64, *, track_inputs: bool = False
    ) -> None:
        sides = (
            (to_device(A), to_device(B)) if is_device_active() else (np.asarray(A), np.asarray(B))
        )
        super().__init__(np.concatenate(sides), (len(A), len(B)), dtype, track_inputs)

    @cached_property
    def origin(self) -> Array:
        return select_origin(self.X[self.shape[0] :])

    def split_sides(self, array: Array) -> tuple[Array, Array]:
        """Split the last axis of `array`, which indexes the points, into A's part and B's."""
        return array[..., : self.shape[0]], array[..., self.shape[0] :]

    def evaluate_factors(self, factors: Factors, features: Array) -> tuple[Array, PairBackward]:
        row_count = self.shape[0]
        block = Block.from_features(features[None, :row_count], features[None, row_count:])

        def backward(G: Array) -> tuple[Array, Array]:
            grad_rows, grad_columns, grad_coefficients = factors.backpropagate_block(block, G[None])
            return np.concatenate([grad_rows[0], grad_columns[0]]), grad_coefficients

        return factors.evaluate(block)[0], backward

    def _broadcast_sides(self, feature: Array) -> tuple[Array, Array]:
        first, second = self.split_sides(feature)
        return first[:, None], second

    def _sum_sides(self, grad_first: Array, grad_second: Array) -> Array:
        return np.concatenate([grad_first.sum(axis=1), grad_second.sum(axis=0)])

    def sum_metric(
        self, metric: Formula, features: Array, weights: Array | None = None
    ) -> tuple[Array, PairBackward]:
        """Use matrix products for two of the metrics, on a device or with many features."""
        uses_product = len(features) > (0 if self.is_on_device else MAX_DRIVER_FEATURES)
        zero_grad_weights = np.zeros(len(features))
        if uses_product and metric is formulas.multiply_features:
            a, b = self.split_sides(features.astype(self.dtype, copy=False))
            return a.T @ b, lambda G: (self._sum_opposite_features(G, features), zero_grad_weights)
        if not (uses_product and metric is formulas.compute_squared_difference):
            return super().sum_metric(metric, features, weights)

        def backward(G: Array) -> tuple[Array, Array]:
            sums = self._sum_opposite_features(
                G, np.concatenate([features, np.ones_like(features[:1])])
            )
            return 2 * (features * sums[-1] - sums[:-1]), zero_grad_weights

        r2 = linalg.compute_squared_distances(*(side.T for side in self.split_sides(features)))
        return r2.astype(self.dtype, copy=False), backward

    def _sum_opposite_features(self, G: Array, features: Array) -> Array:
        """For each point, sum the features of the points on the other side, weighted by G."""
        a, b = self.split_sides(features.astype(G.dtype, copy=False))
        return np.concatenate([b @ G.T, a @ G], axis=1)


class Triangle(Pairs):
    """Each pair of rows of X once, for a plan on the host. Only the lower triangle is used."""

    def __init__(self, X: Array, dtype: Any = np.float64, *, track_inputs: bool = False) -> None:
        super().__init__(np.asarray(X), (len(X), len(X)), dtype, track_inputs)

    def evaluate_factors(self, factors: Factors, features: Array) -> tuple[Array, PairBackward]:
        count, points = len(features), features[None]
        if (panel_count := min(get_worker_count(), count // _MIN_ROWS_PER_THREAD)) < 2:
            block, square = (
                Block.from_features(points, points, high=0),
                np.empty((1, count, count), features.dtype),
            )
            return factors.evaluate(block, square)[0], lambda G: _backpropagate_groups(
                factors, block, G[None]
            )
        columns = pack_tiles(points)
        # Each thread takes a panel of rows. These edges give the panels equal areas.
        edges = [round(count * (i / panel_count) ** 0.5) for i in range(panel_count + 1)]
        panels = [slice(*ends) for ends in pairwise(edges)]
        values = np.empty(self.shape, features.dtype)

        def get_block(rows: slice) -> Block:
            return Block(features[None, rows], columns, rows.stop, high=rows.start)

        def backward(G: Array) -> tuple[Array, Array]:
            parts = map_parallel(
                lambda rows: factors.backpropagate_block(get_block(rows), G[None, rows]), panels
            )
            grad_features = np.concatenate([part.rows[0] for part in parts])
            for rows, part in zip(panels, parts, strict=True):
                grad_features[: rows.stop] += part.columns[0]
            return grad_features, sum(
                (part.coefficients for part in parts[1:]), parts[0].coefficients
            )

        map_parallel(lambda rows: factors.evaluate(get_block(rows), values[None, rows]), panels)
        return values, backward

    def _broadcast_sides(self, feature: Array) -> tuple[Array, Array]:
        return feature[:, None], feature

    def _sum_sides(self, grad_first: Array, grad_second: Array) -> Array:
        return np.add(grad_first.sum(axis=1), grad_second.sum(axis=0))  # type: ignore[no-any-return]


class Neighbourhoods(Pairs):
    """All pairs within each group of `groups`, which has shape (groups, slots, columns).

    Values are (groups, slots, slots), and only the upper triangles are defined. A gradient in them
    is zero below the diagonals. With an `origin`, no group's rounding depends on the other groups.
    """

    _low = 0  # The lower limit of the driver's band.

    def __init__(self, groups: Array, dtype: Any = np.float64, origin: Array | None = None) -> None:
        group_count, size, column_count = groups.shape
        X = to_device(groups.reshape(-1, column_count))
        super().__init__(X, (group_count, size, size), dtype, False)
        if origin is not None:
            self.origin = to_device(origin)

    def evaluate_factors(self, factors: Factors, features: Array) -> tuple[Array, PairBackward]:
        groups = features.reshape(*self.shape[:2], features.shape[1])
        return _evaluate_groups(factors, Block.from_features(groups, groups, self._low))

    def sum_metric(
        self, metric: Formula, features: Array, weights: Array | None = None
    ) -> tuple[Array, PairBackward]:
        """Fill both triangles, because array code then reads every entry."""
        if metric is formulas.multiply_features and len(features) > MAX_DRIVER_FEATURES:
            groups = features.T.astype(self.dtype, order="C").reshape(*self.shape[:2], -1)

            def backward(G: Array) -> tuple[Array, Array]:
                grad_groups = (G + G.transpose(0, 2, 1)) @ groups
                return grad_groups.reshape(-1, len(features)).T, np.zeros(len(features))

            return groups @ groups.transpose(0, 2, 1), backward
        square = copy.copy(self)
        square._low = -UNBOUNDED
        return Pairs.sum_metric(square, metric, features, weights)

    def _broadcast_sides(self, feature: Array) -> tuple[Array, Array]:
        grouped = feature.reshape(*self.shape[:2])
        return grouped[:, :, None], grouped[:, None]

    def _sum_sides(self, grad_first: Array, grad_second: Array) -> Array:
        return (grad_first.sum(axis=2) + grad_second.sum(axis=1)).reshape(-1)  # type: ignore[no-any-return]
