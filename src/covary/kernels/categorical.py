"""A kernel on categorical columns."""

from typing import Any

import numpy as np

from covary.compute import Array, formulas
from covary.compute.formulas import Formula
from covary.compute.plan.builder import (
    Coefficient,
    Expression,
    PlanBuilder,
)
from covary.core.parameters import Scales, Typical
from covary.kernels.stationary import Stationary


def compute_float32_cosine(angles: Array) -> Array:
    """Return cos(`angles`) in float32, which is many times faster. Overwrites `angles`."""
    angles -= 2 * np.pi * np.rint(angles / (2 * np.pi))
    return np.cos(angles.astype(np.float32))


class Categorical(Stationary):
    """exp(−Σ [a ≠ b] / lengthscale²): compares values only for equality.

    In a sum, it gives each category an offset. In a product, it gives each category a separate
    function, and the correlation between those functions increases with `lengthscale`.
    """

    is_categorical = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.axes is not None:
            raise ValueError(
                "Categorical: axes must be None, because columns are compared separately"
            )

    def relevance_to(self, std: Array) -> Array:
        relevance: Array = np.ones(len(std)) / self.lengthscale
        return relevance

    def get_formula(self) -> tuple[Formula, str | float]:
        return formulas.apply_exponential, 1.0

    def add_distance(
        self,
        builder: PlanBuilder,
        inputs: Array,
        parameters: dict[str, Coefficient],
        **options: Any,
    ) -> Expression:
        category_codes, weights = inputs[self.selection], parameters["lengthscale"].raise_to(-2)
        return builder.add_factor(
            formulas.weight_mismatch, category_codes, weights=weights, **options
        )

    def typical(self, scales: Scales) -> dict[str, Typical]:
        column_count = len(scales.std[self.selection])
        return {
            "lengthscale": Typical(np.full(column_count, column_count**0.5), 0.1, 1e3, 2.5),
            "variance": Typical(scales.variance),
        }
