"""Kernels of parametric models: linear and constant."""

import numpy as np

from covary.compute import Array, formulas
from covary.compute.plan.builder import (
    Expression,
    PlanBuilder,
)
from covary.core.parameters import Scales, Typical
from covary.kernels.base import Term
from covary.kernels.state_space_form import StateSpaceForm


class Linear(Term):
    """Σ variance · a · b: a linear model through the origin. Add `Constant()` for an intercept.

    `variance` is that of the coefficients: a scalar is shared, and a list or None is per column.
    """

    learnable = ("variance",)
    per_column = ("variance",)

    def lower_to_plan(self, builder: PlanBuilder, inputs: Array) -> Expression:
        std = self.declare_parameters(builder)["variance"].raise_to(0.5)
        features = builder.add_map(formulas.map_affine, inputs[self.selection], std)
        return builder.add_factor(formulas.multiply_features, features)

    def rank(self, n_columns: int) -> float:
        return n_columns

    def waves(self, tolerance: float) -> StateSpaceForm:
        variance = np.ravel(self.variance)[0]
        return StateSpaceForm.of([[[variance, 1]]], envelopes=[((np.asarray, np.asarray),)])

    def typical(self, scales: Scales) -> dict[str, Typical]:
        rms = scales.rms[self.selection]
        return {"variance": Typical(scales.variance / (len(rms) * rms**2), 1e-8, 1e8)}


class Constant(Term):
    """The same `variance` for every pair: an unknown intercept."""

    learnable = ("variance",)
    reads_inputs = False

    def lower_to_plan(self, builder: PlanBuilder, inputs: Array) -> Expression:
        variance = self.declare_parameters(builder)["variance"]
        return builder.add_factor(
            formulas.add_features, inputs[:0], formulas.apply_zero_indicator, amplitude=variance
        )

    def rank(self, n_columns: int) -> float:
        return 1

    def waves(self, tolerance: float) -> StateSpaceForm:
        return StateSpaceForm.of([[[self.variance, 1]]])

    def typical(self, scales: Scales) -> dict[str, Typical]:
        return {"variance": Typical(scales.variance)}
