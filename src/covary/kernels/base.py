"""The kernel base classes, and sums and products of kernels."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY
from functools import cached_property, reduce
from itertools import product
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from covary.compute import Array, get_namespace
from covary.compute.dispatch import is_device_active
from covary.compute.evaluation import evaluate_plan
from covary.compute.memory import require_memory
from covary.compute.pairs import Backward, Columns, Cross, Diagonal, Pairs, split_tiles
from covary.compute.plan.builder import Coefficient, Expression, PlanBuilder, multiply_expressions
from covary.compute.plan.kernel_plan import BoundPlan, KernelPlan
from covary.compute.threads import map_parallel, use_threads
from covary.core.parameters import Parametrised, Scales
from covary.kernels.periodogram import PeriodFinder
from covary.kernels.state_space_form import NoStateSpaceError, StateSpaceForm

# A plan expands a product of sums. Above this term count, each factor gets a separate plan.
_MAX_PLAN_TERMS = 64
_CACHE_ATTRIBUTES = "_plans", "_bound_plans", "has_plan"


class Kernel(Parametrised):
    """A covariance function. Built-in kernels define `lower_to_plan`; custom ones, `evaluate`."""

    def lower_to_plan(self, builder: PlanBuilder, inputs: Array) -> Expression:
        """Add the kernel to `builder`, and return its expression in the slots `inputs`."""
        raise NotImplementedError(f"{type(self).__name__} must define evaluate")

    @property
    def children(self) -> Sequence[Kernel]:
        """The direct child kernels."""
        return ()

    @cached_property
    def has_plan(self) -> bool:
        """Whether a single plan evaluates the whole kernel, which excludes user-defined code."""
        return type(self).evaluate is Kernel.evaluate and self._can_lower()

    def _can_lower(self) -> bool:
        return all(child.has_plan for child in self.children)

    def count_plan_terms(self) -> int:
        """Return how many products the plan sums, with each built-in formula counted as one."""
        return math.prod(child.count_plan_terms() for child in self.children)

    @cached_property
    def _plans(self) -> dict[tuple[str, int], KernelPlan]:
        return {}

    @cached_property
    def _bound_plans(self) -> dict[tuple[str, int], BoundPlan]:
        return {}

    def bind_plan(self, column_count: int) -> BoundPlan:
        """Return the kernel's plan for inputs with `column_count` columns, at its parameters."""
        return self._bind_cached_plan(self.lower_to_plan, self.get_terms, column_count)

    def uses_driver(self, column_count: int) -> bool:
        """Whether the compiled driver evaluates the kernel's matrices, with no array code."""
        return (
            self.has_plan
            and not is_device_active()
            and not self.bind_plan(column_count).plan.prefers_blas
        )

    def _bind_cached_plan(
        self,
        lower: Callable[[PlanBuilder, Array], Expression],
        get_terms: Callable[[], list[Term]],
        column_count: int,
    ) -> BoundPlan:
        """Return the cached plan that `lower` builds, bound to the parameters of `get_terms()`."""
        if (key := (lower.__name__, column_count)) not in self._bound_plans:
            parameters = flatten_parameters(get_terms())
            if key not in self._plans:
                builder = PlanBuilder(column_count, len(parameters))
                self._plans[key] = builder.build_plan(lower(builder, builder.inputs))
            self._bound_plans[key] = BoundPlan(self._plans[key], parameters)
        return self._bound_plans[key]

    def reuse_structure(self, other: Self) -> None:
        self._plans = other._plans
        for child, other_child in zip(self.children, other.children, strict=True):
            child.reuse_structure(other_child)

    def _clear_caches(self) -> None:
        for name in _CACHE_ATTRIBUTES:
            vars(self).pop(name, None)

    def replace(self, **changes: Any) -> Self:
        copy = super().replace(**changes)
        copy._clear_caches()
        return copy

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name not in _CACHE_ATTRIBUTES:
            self._clear_caches()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _CACHE_ATTRIBUTES}

    def evaluate(self, pairs: Pairs) -> tuple[Array, Backward]:
        """Return the values on `pairs`, which the caller may overwrite, and the backward step.

        The backward step takes G = ∂objective/∂values, leaves it unchanged, and returns the
        gradient in the parameters as one vector, in the order of `learnable`.
        """
        if self._can_lower():
            return evaluate_plan(self.bind_plan(pairs.X.shape[1]), pairs)
        return self._evaluate_parts(pairs)

    def _evaluate_parts(self, pairs: Pairs) -> tuple[Array, Backward]:
        """Evaluate a kernel that has no single plan, by combining arrays of values."""
        raise NotImplementedError

    def get_terms(self) -> list[Term]:
        """Return the `Term` instances in this kernel, in gradient order."""
        raise NotImplementedError

    def scale_variance(self, factor: float) -> Self:
        """Return the kernel multiplied by `factor`. An unset variance stays unset."""
        raise NotImplementedError

    def waves(self, tolerance: float) -> StateSpaceForm:
        """Return the 1-D state-space form, with an error below `tolerance` times the variance."""
        raise NoStateSpaceError(
            f"{type(self).__name__} has no state-space form; use Matern, or another method"
        )

    def compute_min_variance(self) -> float:
        """Return a lower bound on k(x, x)."""
        return 0.0

    def rank(self, n_columns: int) -> float:
        """Return an upper bound on the kernel matrix's rank, for `n_columns` input columns."""
        return math.inf

    def initialize_from_data(self, X: Array, y: Array) -> Self:
        """Return a copy with unset data-dependent settings, such as periods, estimated."""
        return self.initialize_settings(X, PeriodFinder(X, y))

    def initialize_settings(self, X: Array, period_finder: PeriodFinder) -> Self:
        """Recursive step of `initialize_from_data`; `X` is after any enclosing input map."""
        raise NotImplementedError

    def bind_columns(self, n_columns: int, names: Sequence[str] | None = None) -> Self:
        """Return a copy validated for `n_columns` columns, with `names` resolved to indices."""
        return self.replace_parameters(
            term.resolve_settings(n_columns, names) for term in self.get_terms()
        )

    def fill_unit_defaults(self, *names: str) -> Self:
        """Return a copy with unset parameters (all, or `names`) at defaults: 1 if positive."""
        return self.replace_parameters(
            {
                name: term.get_default_value(name)
                for name in names or term.learnable
                if name in term.learnable and getattr(term, name) is None
            }
            for term in self.get_terms()
        )

    def clear_parameters(self) -> Self:
        """Return a copy with every learnable parameter unset."""
        return self.replace_parameters(dict.fromkeys(term.learnable) for term in self.get_terms())

    def compute_relevance(self, std: Array) -> Array:
        """Return each column's `std` divided by its shortest lengthscale, or 0 if it has none."""
        raise NotImplementedError

    def compute_diagonal(self, X: Array) -> Array:
        """Return k(x, x) for each row of `X`."""
        return self.evaluate(Diagonal(X))[0]

    def __call__(self, A: ArrayLike, B: ArrayLike | None = None) -> Array:
        """Return the (len(A), len(B)) kernel matrix. Unset positive parameters default to 1."""
        left, right = (_to_matrix(inputs) for inputs in (A, A if B is None else B))
        if left.shape[1] != right.shape[1]:
            raise ValueError(f"A has {left.shape[1]} columns, but B has {right.shape[1]}")
        kernel = self.bind_columns(left.shape[1], getattr(A, "columns", None)).fill_unit_defaults()
        require_memory(8.0 * len(left) * len(right), "this kernel matrix", "pass fewer rows")
        K, tile_slices = np.empty((len(left), len(right))), (split_tiles(left), split_tiles(right))

        def fill_tile(tile: tuple[slice, slice]) -> None:
            K[tile] = kernel.evaluate(Cross(left[tile[0]], right[tile[1]]))[0]
            if B is None and tile[0] != tile[1]:
                K[tile[::-1]] = K[tile].T

        with use_threads():
            map_parallel(
                fill_tile,
                [(a, b) for a, b in product(*tile_slices) if B is not None or a.start >= b.start],
            )
        return K

    def __add__(self, other: Kernel) -> Sum:
        return Sum.from_kernels(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: Kernel) -> Product:
        return Product.from_kernels(self, other) if isinstance(other, Kernel) else NotImplemented


def flatten_parameters(terms: Sequence[Term]) -> Array:
    """Return the terms' parameters as one vector, in the order of gradients."""
    values = [term.get_value(name) for term in terms for name in term.learnable]
    return np.concatenate(
        [np.empty(0), *([v] if isinstance(v, Real) else np.ravel(v) for v in values)]
    )


def _to_matrix(values: ArrayLike) -> Array:
    rows = np.asarray(values, dtype=float)
    if rows.ndim not in (1, 2) or rows.size == 0:
        raise ValueError(
            f"kernel inputs must be non-empty 1-D or 2-D arrays, not shape {rows.shape}"
        )
    return rows.reshape(len(rows), -1)


class Term(Kernel):
    """A kernel defined by a single formula, multiplied by `variance`.

    Parameters
    ----------
    columns : indices or names, optional
        The input columns that the kernel uses; all of them by default.
    """

    per_column: ClassVar[tuple[str, ...]] = ()
    reads_inputs: ClassVar[bool] = True
    is_categorical: ClassVar[bool] = False
    _: KW_ONLY
    variance: Any = None
    columns: Any = None

    @property
    def selection(self) -> Columns:
        return slice(None) if self.columns is None else self.columns

    def get_terms(self) -> list[Term]:
        return [self]

    def get_value(self, name: str) -> Any:
        """Return a parameter's value, or its default if it is unset."""
        value = getattr(self, name)
        return self.get_default_value(name) if value is None else value

    def declare_parameters(self, builder: PlanBuilder) -> dict[str, Coefficient]:
        """Return the term's entries of the plan's parameter vector, by name."""
        return {
            name: builder.add_parameter(np.size(self.get_value(name))) for name in self.learnable
        }

    def estimate_settings(self, X: Array, period_finder: PeriodFinder) -> dict[str, Any]:
        """Return the settings that `initialize_from_data` changes in this term, by name."""
        return {}

    def initialize_settings(self, X: Array, period_finder: PeriodFinder) -> Self:
        return self.replace(**self.estimate_settings(X, period_finder))

    def compute_relevance(self, std: Array) -> Array:
        relevance = np.zeros(len(std))
        relevance[self.selection] = self.relevance_to(std[self.selection])
        return relevance

    def get_parameter_size(self, n_columns: int) -> int:
        """Return the size of a per-column parameter, given `n_columns` selected columns."""
        return n_columns

    def relevance_to(self, std: Array) -> Array:
        """Return the selected columns' `std`, divided by their lengthscales."""
        return np.zeros(len(std))

    def scale_variance(self, factor: float) -> Self:
        return self.scale_parameter("variance", factor)

    def resolve_settings(self, n_columns: int, names: Sequence[str] | None) -> dict[str, Any]:
        """Validate the settings, and return `columns` as indices and parameters as floats."""
        class_name, column_names = type(self).__name__, [] if names is None else list(names)
        changes: dict[str, Any] = {}
        if self.columns is not None:
            requested = [self.columns] if np.ndim(self.columns) == 0 else list(self.columns)
            indices = [
                column_names.index(c) if isinstance(c, str) and c in column_names else c
                for c in requested
            ]
            for c in indices:
                if not isinstance(c, Integral) or not -n_columns <= int(c) < n_columns:
                    available = ", ".join(column_names) or f"0 to {n_columns - 1}"
                    raise ValueError(
                        f"{class_name}: there is no column {c!r}; the columns are {available}"
                    )
            changes["columns"] = [int(c) % n_columns for c in indices]
            n_columns = len(set(changes["columns"]))
            if n_columns != len(requested) or not requested:
                raise ValueError(
                    f"{class_name}: columns must be distinct and not empty, not {requested}"
                )
        n_columns = self.get_parameter_size(n_columns)
        for name in self.learnable:
            if (raw_value := getattr(self, name)) is not None:
                value = np.array(raw_value, dtype=float)
                if value.ndim and name not in self.per_column:
                    raise ValueError(f"{class_name}: {name} must be one number, not {raw_value!r}")
                if value.ndim and value.size != n_columns:
                    raise ValueError(
                        f"{class_name}: {name} has {value.size} values for {n_columns} columns; "
                        "pass one value per column, or a scalar"
                    )
                changes[name] = value if value.ndim else float(value)
        return changes


def as_column(parameter: Any, reference: Array) -> Array:
    """Reshape a shared or per-column `parameter` to broadcast over (columns, points) features."""
    column: Array = (
        get_namespace(parameter).asarray(parameter, dtype=reference.dtype).reshape(-1, 1)
    )
    return column


def as_parameter(gradient: Array, parameter: Any) -> Array:
    """Sum a gradient over the columns if they share the parameter."""
    return gradient if getattr(parameter, "ndim", 0) else gradient.sum(keepdims=True)


class _Combination(Kernel):
    parts: Sequence[Kernel] = ()

    @classmethod
    def from_kernels(cls, *kernels: Kernel) -> Self:
        return cls([p for k in kernels for p in (k.parts if isinstance(k, cls) else [k])])

    @property
    def children(self) -> Sequence[Kernel]:
        return self.parts

    def get_terms(self) -> list[Term]:
        return [term for part in self.parts for term in part.get_terms()]

    def replace_parameters(self, changes: Iterator[dict[str, Any]]) -> Self:
        return self.replace(parts=[part.replace_parameters(changes) for part in self.parts])

    def initialize_settings(self, X: Array, period_finder: PeriodFinder) -> Self:
        return self.replace(
            parts=[part.initialize_settings(X, period_finder) for part in self.parts]
        )

    def compute_relevance(self, std: Array) -> Array:
        return np.asarray(np.max([part.compute_relevance(std) for part in self.parts], axis=0))


class Sum(_Combination):
    """`a + b`: the covariance of a sum of independent functions."""

    def lower_to_plan(self, builder: PlanBuilder, inputs: Array) -> Expression:
        return [term for part in self.parts for term in part.lower_to_plan(builder, inputs)]

    def count_plan_terms(self) -> int:
        return sum(part.count_plan_terms() for part in self.parts)

    def _evaluate_parts(self, pairs: Pairs) -> tuple[Array, Backward]:
        values, backwards = zip(*(part.evaluate(pairs) for part in self.parts), strict=True)
        total = values[0]
        for value in values[1:]:
            total += value
        return total, lambda G: np.concatenate([backward(G) for backward in backwards])

    def waves(self, tolerance: float) -> StateSpaceForm:
        return reduce(operator.add, (part.waves(tolerance) for part in self.parts))

    def compute_min_variance(self) -> float:
        return sum(part.compute_min_variance() for part in self.parts)

    def rank(self, n_columns: int) -> float:
        return sum(part.rank(n_columns) for part in self.parts)

    def iter_leaves(self, scales: Scales) -> Iterator[tuple[Parametrised, Scales]]:
        # Break the symmetry between parts of one type: each gets a shorter initial lengthscale.
        for i, part in enumerate(self.parts):
            duplicate_count = sum(type(other) is type(part) for other in self.parts[:i])
            variance = scales.variance / len(self.parts)
            multiplier = scales.lengthscale_multiplier / 4**duplicate_count
            yield from part.iter_leaves(
                dataclasses.replace(scales, variance=variance, lengthscale_multiplier=multiplier)
            )

    def scale_variance(self, factor: float) -> Self:
        return self.replace(parts=[part.scale_variance(factor) for part in self.parts])

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


class Product(_Combination):
    """`a * b`: the elementwise product of kernels.

    `carrier` is the index of the factor whose variance is in the target's units. Fitting sets it.
    """

    carrier: int | None = None

    def lower_to_plan(self, builder: PlanBuilder, inputs: Array) -> Expression:
        return multiply_expressions([part.lower_to_plan(builder, inputs) for part in self.parts])

    def _can_lower(self) -> bool:
        return super()._can_lower() and self.count_plan_terms() <= _MAX_PLAN_TERMS

    def _evaluate_parts(self, pairs: Pairs) -> tuple[Array, Backward]:
        values, backwards = zip(*(part.evaluate(pairs) for part in self.parts), strict=True)

        def multiply_factors(total: Array, skipped_index: int) -> Array:
            for i, value in enumerate(values):
                if i != skipped_index:
                    total = total * value
            return total

        return multiply_factors(values[0], 0), lambda G: np.concatenate(
            [backward(multiply_factors(G, i)) for i, backward in enumerate(backwards)]
        )

    def waves(self, tolerance: float) -> StateSpaceForm:
        return reduce(operator.mul, (part.waves(tolerance) for part in self.parts))

    def compute_min_variance(self) -> float:
        return math.prod(part.compute_min_variance() for part in self.parts)

    def rank(self, n_columns: int) -> float:
        return math.prod(part.rank(n_columns) for part in self.parts)

    def _get_carrier_index(self) -> int:
        """Return `carrier` if it is set, or else the index of the first factor with no variance."""
        if self.carrier is not None:
            return self.carrier
        is_unset = (all(term.variance is None for term in part.get_terms()) for part in self.parts)
        return next((i for i, unset in enumerate(is_unset) if unset), 0)

    def iter_leaves(self, scales: Scales) -> Iterator[tuple[Parametrised, Scales]]:
        carrier = self._get_carrier_index()
        for i, part in enumerate(self.parts):
            yield from part.iter_leaves(
                scales if i == carrier else dataclasses.replace(scales, variance=1)
            )

    def scale_variance(self, factor: float) -> Self:
        carrier = self._get_carrier_index()
        parts = [
            part.scale_variance(factor) if i == carrier else part
            for i, part in enumerate(self.parts)
        ]
        return self.replace(parts=parts, carrier=carrier)

    def __repr__(self) -> str:
        return " * ".join(f"({p!r})" if isinstance(p, Sum) else repr(p) for p in self.parts)
