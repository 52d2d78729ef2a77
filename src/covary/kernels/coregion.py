"""Kernels for multi-output models."""

import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from covary.compute import Array, formulas
from covary.compute.plan.builder import (
    Expression,
    PlanBuilder,
)
from covary.core.parameters import Scales, Typical
from covary.core.settings import check_count
from covary.kernels.base import Term
from covary.kernels.periodogram import PeriodFinder

MAX_CATEGORIES = 100


class Coregion(Term):
    """variance · (W Wᵀ + diag(own))[a, b], where one column holds each row's output.

    Multiplied by a kernel of the other columns, it gives each output a function. Correlations
    between those functions may be positive or negative.

    Parameters
    ----------
    n_factors : int
        The number of columns of W.
    levels : numbers, optional
        The column's categories, in increasing order; by default those in the training rows. Any
        other value maps to the nearest category.
    loadings : list, optional
        W, in row-major order.
    own : number or list, optional
        Each output's independent variance.
    """

    learnable = ("loadings", "own", "variance")
    domains: ClassVar = {"loadings": (-math.inf, math.inf)}
    is_categorical = True
    n_factors: int = 1
    _: KW_ONLY
    levels: Any = None
    loadings: Any = None
    own: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("n_factors", self.n_factors)
        if self.levels is not None and not (np.diff(self.levels) > 0).all():
            raise ValueError(f"Coregion: levels must be strictly increasing, not {self.levels}")

    @property
    def _categories(self) -> Array:
        return np.zeros(1) if self.levels is None else np.asarray(self.levels, dtype=float)

    def resolve_settings(self, n_columns: int, names: Any) -> dict[str, Any]:
        changes = Term.resolve_settings(self.replace(loadings=None, own=None), n_columns, names)
        if (column_count := len(changes.get("columns", range(n_columns)))) != 1:
            raise ValueError(
                f"Coregion requires one column, not {column_count}; select it with columns"
            )
        for name, size_per_level in (("loadings", self.n_factors), ("own", 1)):
            if (raw_value := getattr(self, name)) is not None:
                value = np.array(raw_value, dtype=float)
                if value.ndim and (
                    self.levels is None or value.size != size_per_level * len(self.levels)
                ):
                    raise ValueError(
                        f"Coregion: an array for {name} requires levels, and "
                        f"{size_per_level} values per level; {name} has size {value.size}"
                    )
                changes[name] = value if value.ndim else float(value)
        return changes

    def estimate_settings(self, X: Array, period_finder: PeriodFinder) -> dict[str, Any]:
        if self.levels is not None:
            return {}
        if len(levels := np.unique(X[:, self.selection])) > MAX_CATEGORIES:
            raise ValueError(
                f"Coregion supports at most {MAX_CATEGORIES} levels, not {len(levels):,}"
            )
        return {"levels": levels}

    @property
    def covariance_factor(self) -> Array:
        """R = [W, diag(√own)], so that the covariance between categories is variance · R Rᵀ."""
        count = len(self._categories)
        W = np.broadcast_to(self.loadings, count * self.n_factors).reshape(count, -1)
        return np.hstack([W, np.eye(count) * np.sqrt(self.own)])

    @property
    def covariance_matrix(self) -> Array:
        """The covariance matrix between the categories."""
        return np.asarray(self.variance * self.covariance_factor @ self.covariance_factor.T)

    def find_category_indices(self, values: Array) -> Array:
        return np.asarray(
            np.searchsorted((self._categories[1:] + self._categories[:-1]) / 2, values)
        )

    def lower_to_plan(self, builder: PlanBuilder, inputs: Array) -> Expression:
        """A row's features are its category's row of `covariance_factor`."""
        parameters, count = self.declare_parameters(builder), len(self._categories)
        edges = np.concatenate(
            [[-np.inf], (self._categories[1:] + self._categories[:-1]) / 2, [np.inf]]
        )
        features = builder.add_slots(self.n_factors + count)
        categories = np.arange(count)
        shared, independent = np.split(features, [self.n_factors])
        for indices, values, targets in (
            (categories.repeat(self.n_factors), parameters["loadings"], np.tile(shared, count)),
            (categories, parameters["own"].raise_to(0.5), independent),
        ):
            sources = inputs[self.selection][:1].repeat(len(indices))
            limits = (0.0, edges[indices], edges[indices + 1])
            builder.add_map(formulas.map_interval, sources, values, limits, targets=targets)
        return builder.add_factor(
            formulas.multiply_features, features, amplitude=parameters["variance"]
        )

    def rank(self, n_columns: int) -> float:
        return len(self._categories)

    def typical(self, scales: Scales) -> dict[str, Typical]:
        # Zero loadings are a saddle point, and identical factors get identical gradients.
        count, factors = len(self._categories), np.arange(self.n_factors)
        W = np.cos(np.pi * np.outer(np.arange(count) + 0.5, factors) / count) * 0.5 / (1 + factors)
        return {
            "loadings": Typical(W.ravel(), prior_std=1.0, unit=1.0),
            "own": Typical(np.full(count, 0.5), 1e-9, 1e3),
            "variance": Typical(scales.variance),
        }


class Nugget(Term):
    """variance · [a = b in every column]: variation below the spacing of the rows."""

    learnable = ("variance",)

    def lower_to_plan(self, builder: PlanBuilder, inputs: Array) -> Expression:
        sources, variance = inputs[self.selection], self.declare_parameters(builder)["variance"]
        return builder.add_factor(
            formulas.weight_mismatch, sources, formulas.apply_zero_indicator, amplitude=variance
        )

    def typical(self, scales: Scales) -> dict[str, Typical]:
        return {"variance": Typical(scales.variance / 4)}
