"""Kernels that apply a monotone map to each input column."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import numpy as np

from covary.compute import Array, formulas
from covary.compute.evaluation import map_points
from covary.compute.pairs import Backward, Pairs
from covary.compute.plan.builder import (
    Expression,
    PlanBuilder,
)
from covary.core.parameters import Parametrised, Scales, Typical
from covary.core.settings import check_count
from covary.kernels.base import Kernel, Term
from covary.kernels.periodogram import PeriodFinder

_SUBSAMPLE_ROWS = 10_000
# In standard deviations: how far a warp continues past the rows, so that new values are uncertain.
_OUTER_HEIGHT = 5.0


class InputMap(Term):
    """Evaluates `kernel` with `columns` mapped to about unit variance, and the others unchanged.

    Parameters
    ----------
    inputs : list of names, optional
        The features that the default kernel derived from a table, such as a date's sinusoids.
        Fitting with that kernel derives the same features.
    """

    kernel: Kernel
    _: KW_ONLY
    inputs: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.kernel, Kernel) or self.variance is not None:
            raise ValueError(
                f"{type(self).__name__} requires a kernel from covary.kernels and variance=None; "
                "set the variance on the inner kernel"
            )

    @property
    def children(self) -> Sequence[Kernel]:
        return (self.kernel,)

    def add_inputs(self, builder: PlanBuilder, inputs: Array) -> Array:
        """Declare the map's parameters, and return the slots that `kernel` takes as its inputs."""
        mapped = inputs.copy()
        mapped[self.selection] = self.add_columns(builder, inputs[self.selection])
        return mapped

    def add_columns(self, builder: PlanBuilder, sources: Array) -> Array:
        """Declare the map's parameters, and return the mapped slots of the columns `sources`."""
        raise NotImplementedError

    def lower_to_plan(self, builder: PlanBuilder, inputs: Array) -> Expression:
        return self.kernel.lower_to_plan(builder, self.add_inputs(builder, inputs))

    def _lower_map(self, builder: PlanBuilder, inputs: Array) -> Expression:
        builder.add_features(self.add_inputs(builder, inputs))
        return []

    def transform_inputs(self, X: Array) -> Array:
        """Return `X` after the map, which is the input of `kernel`."""
        bound = self._bind_cached_plan(self._lower_map, lambda: [self], X.shape[1])
        return bound.compute_features(X, np.zeros(X.shape[1]))

    def _evaluate_parts(self, pairs: Pairs) -> tuple[Array, Backward]:
        bound = self._bind_cached_plan(self._lower_map, lambda: [self], pairs.X.shape[1])
        points, map_backward = map_points(bound, pairs)
        values, kernel_backward = self.kernel.evaluate(inner := pairs.replace_points(points))

        def backward(G: Array) -> Array:
            assert inner.input_gradient is not None
            inner.input_gradient[:] = 0.0
            grad_kernel = kernel_backward(G)
            return np.concatenate([map_backward(inner.input_gradient, None), grad_kernel])

        return values, backward

    def get_terms(self) -> list[Term]:
        return [self, *self.kernel.get_terms()]

    def _reset_selected_scales(self, scales: Array) -> Array:
        scales = scales.copy()
        scales[self.selection] = 1.0
        return scales

    def iter_leaves(self, scales: Scales) -> Iterator[tuple[Parametrised, Scales]]:
        yield self, scales
        yield from self.kernel.iter_leaves(
            dataclasses.replace(
                scales,
                std=self._reset_selected_scales(scales.std),
                rms=self._reset_selected_scales(scales.rms),
            )
        )

    def replace_parameters(self, changes: Iterator[dict[str, Any]]) -> Self:
        return self.replace(**next(changes), kernel=self.kernel.replace_parameters(changes))

    def initialize_settings(self, X: Array, period_finder: PeriodFinder) -> Self:
        X = X[:: max(1, len(X) // _SUBSAMPLE_ROWS)]
        initialized = self.replace(**self.estimate_settings(X, period_finder))
        with_defaults = initialized.replace(
            **{
                n: initialized.get_default_value(n)
                for n in initialized.learnable
                if getattr(initialized, n) is None
            }
        )
        return initialized.replace(
            kernel=self.kernel.initialize_settings(with_defaults.transform_inputs(X), period_finder)
        )

    def compute_min_variance(self) -> float:
        return self.kernel.compute_min_variance()

    def compute_relevance(self, std: Array) -> Array:
        return self.kernel.compute_relevance(self._reset_selected_scales(std))

    def scale_variance(self, factor: float) -> Self:
        return self.replace(kernel=self.kernel.scale_variance(factor))


def _compute_robust_std(x: Array) -> float:
    """Return the standard deviation of `x` winsorized at 2% and 98%, to resist outliers."""
    ranks = [round(quantile * (len(x) - 1)) for quantile in (0.02, 0.98)]
    low, high = np.partition(x, ranks)[ranks]
    return float(np.std(np.clip(x, low, high) - low) or np.std(x - low) or 1.0)


class Asinh(InputMap):
    """reach · asinh((x − centre) / (scale · reach)): linear near the centre, then logarithmic.

    Parameters
    ----------
    reach : number or list, optional
        The half-width of the approximately linear range, in units of `scale`.
    centre, scale : number or list, optional
        By default, fitting sets them to the medians and outlier-robust standard deviations.
    """

    learnable = ("reach",)
    per_column = ("reach",)
    _: KW_ONLY
    reach: Any = None
    centre: Any = None
    scale: Any = None

    def estimate_settings(self, X: Array, period_finder: PeriodFinder) -> dict[str, Any]:
        x = X[:, self.selection]
        estimates = {
            "centre": np.median(x, axis=0),
            "scale": np.array(list(map(_compute_robust_std, x.T))),
        }
        return {name: value for name, value in estimates.items() if getattr(self, name) is None}

    def add_columns(self, builder: PlanBuilder, sources: Array) -> Array:
        centre = 0.0 if self.centre is None else self.centre
        inverse_scale = 1.0 if self.scale is None else np.divide(1.0, self.scale)
        reach = self.declare_parameters(builder)["reach"]
        return builder.add_map(formulas.map_asinh, sources, reach, [centre, inverse_scale])

    def typical(self, scales: Scales) -> dict[str, Typical]:
        return {"reach": Typical(np.full(len(scales.std[self.selection]), 3.0), 1e-2, 1e4, 1.0)}


class Warped(InputMap):
    """A learned, increasing warp of each column: linear between knots, and constant beyond them.

    Parameters
    ----------
    segments : int
        The maximum number of segments per column.
    knots, heights : (columns, segments + 1) arrays, optional
        The warp at `stretch=1`. Fitting spaces them evenly on the mean of a column's standardized
        ranks and values, and extends the outer two past the rows.
        If they are unset, the warp is the identity.
    stretch : number or list, optional
        A multiplier of each segment's slope, ordered by column and then by segment.
    """

    learnable: ClassVar[tuple[str, ...]] = ("stretch",)
    per_column = ("stretch",)
    _: KW_ONLY
    segments: int = 12
    knots: Any = None
    heights: Any = None
    stretch: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("segments", self.segments)
        tables = self.knots, self.heights
        if any(table is not None for table in tables) and not all(
            isinstance(table, np.ndarray)
            and table.ndim == 2
            and table.shape == np.shape(self.knots)
            and (np.diff(table) >= 0).all()
            for table in tables
        ):
            raise ValueError(
                "Warped: knots and heights must be NumPy arrays of the same shape, with one "
                "non-decreasing row per column"
            )

    @property
    def _is_segment(self) -> Array:
        return np.asarray(self.knots[:, 1:] > self.knots[:, :-1])

    def get_parameter_size(self, n_columns: int) -> int:
        if self.knots is None:
            return 1
        if len(self.knots) != n_columns:
            raise ValueError(f"Warped: knots has {len(self.knots)} rows for {n_columns} columns")
        return max(1, int(self._is_segment.sum()))

    def estimate_settings(self, X: Array, period_finder: PeriodFinder) -> dict[str, Any]:
        if self.knots is not None:
            return {}
        knots, heights = np.stack(
            [_compute_knots(x, self.segments) for x in X.T[self.selection]], axis=1
        )
        return {"knots": knots, "heights": heights}

    def add_columns(self, builder: PlanBuilder, sources: Array) -> Array:
        stretch = self.declare_parameters(builder)["stretch"]
        if self.knots is None or not (is_segment := self._is_segment).any():
            return sources
        column, warped = np.nonzero(is_segment)[0], builder.add_slots(len(sources))
        low, high = self.knots[:, :-1][is_segment], self.knots[:, 1:][is_segment]
        start, increment = self.heights[:, :-1][is_segment], np.diff(self.heights)[is_segment]
        # Anchor the warp at the zero of `heights`, so that `stretch` does not shift the centre.
        origin = low + (high - low) * np.clip(
            -start / np.where(increment > 0, increment, 1.0), 0, 1
        )
        slopes = stretch.multiply_scale(increment / (high - low))
        builder.add_map(
            formulas.map_ramp, sources[column], slopes, [origin, low, high], targets=warped[column]
        )
        return warped

    def typical(self, scales: Scales) -> dict[str, Typical]:
        count = self.get_parameter_size(len(scales.std[self.selection]))
        return {"stretch": Typical(np.ones(count), 1e-4, 1e4, 0.4)}


def _compute_knots(x: Array, segments: int) -> Sequence[Array]:
    """Return a column's knots and their heights, which have mean 0 and std near 1."""
    x = np.sort(x)  # The stable sort in `unique` is many times slower on unsorted values.
    scaled = (x - (x[len(x) // 2] + x[(len(x) - 1) // 2]) / 2) / _compute_robust_std(x)
    # Merge values that differ only by rounding error, which ranking would otherwise separate.
    scaled, first_indices, counts = np.unique(
        scaled.round(7), return_index=True, return_counts=True
    )
    values = x[first_indices]
    fractions, height = counts / len(x), np.zeros(len(values))
    for component in (
        np.cumsum(fractions) - fractions / 2,
        np.arcsinh(scaled / 2),
    ):
        centred = component - fractions @ component
        height += centred / (2 * np.sqrt(fractions @ centred**2) or 1.0)
    indices = np.arange(len(values))
    if len(values) > segments + 1:
        grid = np.linspace(height[0], height[-1], segments + 1)
        indices = np.unique(np.abs(height[:, None] - grid).argmin(axis=0))
    knots, heights = values[indices], height[indices]
    if len(indices) > 1:
        for end, inner in ((0, 1), (-1, -2)):
            extension = _OUTER_HEIGHT / abs(height[indices[end]] - height[indices[inner]])
            knots[end] += extension * (values[indices[end]] - values[indices[inner]])
            heights[end] += extension * (height[indices[end]] - height[indices[inner]])
    return [np.pad(row, (0, segments + 1 - len(indices)), mode="edge") for row in (knots, heights)]
