"""Kernels that depend only on the distance between points, measured in lengthscales."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from covary.compute import Array, formulas, get_namespace
from covary.compute.evaluation import evaluate_plan
from covary.compute.formulas import Formula
from covary.compute.linalg import sum_products
from covary.compute.pairs import Backward, Diagonal, Pairs
from covary.compute.plan.builder import (
    ONE,
    Coefficient,
    Expression,
    PlanBuilder,
)
from covary.core.parameters import Scales, Typical
from covary.core.settings import check_choice
from covary.kernels.base import Term
from covary.kernels.state_space_form import StateSpaceForm

ProfileDerivative = Callable[[], Array] | float


class Stationary(Term):
    """k(a, b) = variance · profile(r²), with r² = Σ ((a − b) / lengthscale)².

    A new kernel overrides `profile`.

    Parameters
    ----------
    lengthscale : number or list, optional
        A scalar is shared by the columns. If unset, each starts from its column's std.
    variance : number, optional
        The variance of the function, in the target's units squared.
    axes : (directions, columns) array, optional
        Measure distance along these linear combinations of columns, each with a variance near 1.
        A list of lengthscales is then per direction.
    """

    learnable: ClassVar[tuple[str, ...]] = ("lengthscale", "variance")
    per_column: ClassVar[tuple[str, ...]] = ("lengthscale",)
    lengthscale: Any = None
    _: KW_ONLY
    axes: Any = None
    metric: ClassVar[Formula] = staticmethod(formulas.compute_squared_difference)

    def get_parameter_size(self, n_columns: int) -> int:
        if self.axes is None:
            return n_columns
        if not isinstance(self.axes, np.ndarray) or self.axes.shape[1:] != (n_columns,):
            raise ValueError(f"axes must be a NumPy array of shape (directions, {n_columns})")
        return len(self.axes)

    def profile(self, r2: Array) -> tuple[Array, ProfileDerivative]:
        """Return the value at `r2`, 1 at zero, and a function that returns its derivative in r².

        The derivative is deferred because predictions do not need it; it must be a new array.
        A scalar c instead of the function means that the derivative is c · value.
        `r2` may be overwritten, unless `shape_slopes` reads it.
        """
        formula, shape = self.get_formula()
        value, backward = formula(r2, self.get_value(shape) if isinstance(shape, str) else shape)
        return value, lambda: backward(1.0)[0]

    def get_formula(self) -> tuple[Formula, str | float]:
        """Return a built-in kernel's profile, and its shape: a parameter's name, or a constant."""
        raise NotImplementedError(f"{type(self).__name__} must define profile")

    def shape_slopes(self, r2: Array, value: Array) -> list[Array]:
        """Return the profile's derivative in each additional parameter that `learnable` lists."""
        return []

    def compute_min_variance(self) -> float:
        return float(self.variance)

    def relevance_to(self, std: Array) -> Any:
        if self.axes is None:
            return std / self.lengthscale
        return std * np.linalg.norm(self.axes / np.reshape(self.lengthscale, (-1, 1)), axis=0)

    def add_coordinates(
        self, builder: PlanBuilder, sources: Array, parameters: dict[str, Coefficient]
    ) -> Array:
        """Return the slots in which distance is measured, from those of the selected columns."""
        inverse = parameters["lengthscale"].raise_to(-1)
        if self.axes is None:
            return builder.add_map(formulas.map_affine, sources, inverse, centre=True)
        directions, (axis, column) = builder.add_slots(len(self.axes)), np.nonzero(self.axes)
        weights = inverse.select_entries(axis).multiply_scale(self.axes[axis, column])
        builder.add_map(
            formulas.map_affine, sources[column], weights, targets=directions[axis], centre=True
        )
        return directions

    def add_distance(
        self,
        builder: PlanBuilder,
        inputs: Array,
        parameters: dict[str, Coefficient],
        **options: Any,
    ) -> Expression:
        """Return a factor of the distance that `profile` takes, with `add_factor`'s options."""
        coordinates = self.add_coordinates(builder, inputs[self.selection], parameters)
        return builder.add_factor(self.metric, coordinates, **options)

    def lower_to_plan(self, builder: PlanBuilder, inputs: Array) -> Expression:
        parameters, (profile, shape) = self.declare_parameters(builder), self.get_formula()
        return self.add_distance(
            builder,
            inputs,
            parameters,
            profile=profile,
            amplitude=parameters["variance"],
            shape=parameters[shape] if isinstance(shape, str) else ONE.multiply_scale(shape),
        )

    def _lower_distance(self, builder: PlanBuilder, inputs: Array) -> Expression:
        return self.add_distance(builder, inputs, self.declare_parameters(builder))

    def compute_coordinates(self, X: Array, origin: Array) -> Array:
        """Return the (coordinates, rows) in which distance is measured, relative to `origin`."""
        return (
            self._bind_cached_plan(self._lower_distance, self.get_terms, X.shape[1])
            .compute_features(X, origin)
            .T
        )

    def _can_lower(self) -> bool:
        return type(self).profile is Stationary.profile

    def _evaluate_parts(self, pairs: Pairs) -> tuple[Array, Backward]:
        """Compute the distances with a plan, and pass them to the user-defined `profile`."""
        if isinstance(pairs, Diagonal):
            return self._evaluate_diagonal(pairs)
        bound = self._bind_cached_plan(self._lower_distance, self.get_terms, pairs.X.shape[1])
        r2, distance_backward = evaluate_plan(bound, pairs)
        value, derivative = self.profile(r2)

        def backward(G: Array) -> Array:
            grad_r2 = derivative() if callable(derivative) else derivative * value
            grad_r2 *= G
            grad_r2 *= self.variance
            grad_shape = [self.variance * sum_products(G, s) for s in self.shape_slopes(r2, value)]
            grad_lengthscale = distance_backward(grad_r2)[: -1 - len(grad_shape)]
            return np.concatenate([grad_lengthscale, [sum_products(G, value), *grad_shape]])

        return self.variance * value, backward

    def _evaluate_diagonal(self, pairs: Pairs) -> tuple[Array, Backward]:
        def backward(G: Array) -> Array:
            sizes = [getattr(getattr(self, name), "size", 1) for name in self.learnable]
            gradient: Array = get_namespace(G).zeros(sum(sizes))
            gradient[sum(sizes[: self.learnable.index("variance")])] = G.sum()
            return gradient

        return get_namespace(pairs.points).full(pairs.shape, self.variance), backward

    def typical(self, scales: Scales) -> dict[str, Typical]:
        # Distances grow as √dimension, so the initial lengthscale and its prior do too.
        std = scales.std[self.selection] if self.axes is None else np.ones(len(self.axes))
        start = std[0] if scales.isotropic else std * math.sqrt(len(std))
        return {
            "lengthscale": Typical(start * scales.lengthscale_multiplier, 1e-6, 1e4, 2.5),
            "variance": Typical(scales.variance),
        }


class RBF(Stationary):
    """exp(−r²/2): infinitely smooth functions."""

    def get_formula(self) -> tuple[Formula, str | float]:
        return formulas.apply_exponential, 0.5


class Matern(Stationary):
    """Functions that are continuous (`nu=0.5`), or once (1.5) or twice (2.5) differentiable."""

    _: KW_ONLY
    nu: float = 2.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("nu", self.nu, (0.5, 1.5, 2.5))

    def get_formula(self) -> tuple[Formula, str | float]:
        profiles = formulas.apply_matern12, formulas.apply_matern32, formulas.apply_matern52
        return profiles[int(self.nu)], 1.0

    def waves(self, tolerance: float) -> StateSpaceForm:
        lengthscale = np.ravel(self.lengthscale)[0]
        rate = math.sqrt(2 * self.nu) * self.relevance_to(np.ones(1))[0]
        powers = np.arange(int(self.nu) + 1)
        coefficients = np.array([1, 1, 1 / 3])[powers] * rate**powers
        scaled = self.variance * coefficients
        polynomial = np.column_stack([scaled, -powers * scaled / lengthscale, coefficients])
        return StateSpaceForm.of([polynomial], [rate, -rate / lengthscale, 0])

    def __repr__(self) -> str:
        text = super().__repr__()
        return text if "nu=" in text else f"{text[:-1]}, nu=2.5)".replace("(, ", "(")


class Laplace(Stationary):
    """exp(−Σ |a − b| / lengthscale): non-differentiable functions with axis-aligned variation."""

    metric = staticmethod(formulas.compute_absolute_difference)

    def get_formula(self) -> tuple[Formula, str | float]:
        return formulas.apply_exponential, 1.0

    def typical(self, scales: Scales) -> dict[str, Typical]:
        # The L1 distance grows linearly with the dimension, not as √dimension.
        typical = super().typical(scales)
        start = typical["lengthscale"].value
        lengthscale = typical["lengthscale"]._replace(value=start * math.sqrt(np.size(start)))
        return typical | {"lengthscale": lengthscale}


class RationalQuadratic(Stationary):
    """(1 + r²/2α)^−α: a scale mixture of RBF kernels, broader for smaller `alpha`."""

    learnable = ("lengthscale", "variance", "alpha")
    _: KW_ONLY
    alpha: float | None = None

    def get_formula(self) -> tuple[Formula, str | float]:
        return formulas.apply_rational_quadratic, "alpha"

    def shape_slopes(self, r2: Array, value: Array) -> list[Array]:
        return [formulas.apply_rational_quadratic(r2, self.get_value("alpha"))[1](1.0)[1]]

    def typical(self, scales: Scales) -> dict[str, Typical]:
        return super().typical(scales) | {"alpha": Typical(1.0, 1e-3, 1e3)}
