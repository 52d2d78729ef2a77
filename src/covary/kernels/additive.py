"""A sum of functions of one column each."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from covary.compute import Array, formulas
from covary.compute.plan.builder import (
    ONE,
    Expression,
    PlanBuilder,
)
from covary.core.parameters import Scales, Typical
from covary.kernels.base import Term
from covary.kernels.periodogram import PeriodFinder


class Additive(Term):
    """A sum of independent random walks, one per column, each zero at its `centre`.

    That is Σ variance · (|a − centre| + |b − centre| − |a − b|) / 2.

    Parameters
    ----------
    variance : number or list, optional
        Each walk's variance per unit of its column. A scalar is shared by the columns.
    centre : number or list, optional
        Fitting sets it to the column medians by default.
    levels : bool
        Treat the columns as categorical, with an offset per category: Σ variance · [a = b].
    """

    learnable = ("variance",)
    per_column = ("variance",)
    _: KW_ONLY
    centre: Any = None
    levels: bool = False

    @property
    def is_categorical(self) -> bool:  # type: ignore[override]
        return self.levels

    def estimate_settings(self, X: Array, period_finder: PeriodFinder) -> dict[str, Any]:
        if self.levels or self.centre is not None:
            return {}
        return {"centre": np.median(X[:: max(1, len(X) // 10_000), self.selection], axis=0)}

    def lower_to_plan(self, builder: PlanBuilder, inputs: Array) -> Expression:
        sources, variance = inputs[self.selection], self.declare_parameters(builder)["variance"]
        if self.levels:
            return builder.add_factor(formulas.weight_match, sources, weights=variance)
        centre = 0.0 if self.centre is None else self.centre
        offsets = builder.add_map(
            formulas.map_affine, sources, variance.multiply_scale(0.5), [centre]
        )
        absolute_sum = builder.add_slots(1)
        builder.add_map(formulas.map_absolute, offsets, targets=absolute_sum)
        return [
            *builder.add_factor(formulas.add_features, absolute_sum),
            *builder.add_factor(
                formulas.compute_absolute_difference, offsets, amplitude=ONE.multiply_scale(-1)
            ),
        ]

    def typical(self, scales: Scales) -> dict[str, Typical]:
        std = scales.std[self.selection]
        column_scales = np.ones(len(std)) if self.levels else std
        return {"variance": Typical(scales.variance / (len(std) * column_scales), 1e-8, 1e8)}
