"""The posterior of a mean's coefficients.

A method treats each basis function as an additional target. With the residual R = H − predicted H,
the coefficients add R β to a prediction's mean, and R Cov(β) Rᵀ to its covariance.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from covary.compute import Array, factor, get_namespace, linalg
from covary.core.dataset import Dataset


@dataclass(frozen=True)
class Coefficients:
    """β in natural parameters, against a prior of N(0, I). With C = K + noise:

    Attributes
    ----------
    precision : HᵀC⁻¹H, with shape (1 or n_latent, size, size).
    shift : yᵀC⁻¹H, with shape (n_latent, size).
    """

    precision: Array
    shift: Array

    @classmethod
    def from_products(cls, products: Array) -> Coefficients:
        """`products` is [y, H]ᵀ C⁻¹ H."""
        target_count = len(products) - products.shape[1]
        return cls(products[None, target_count:], products[:target_count])

    def __add__(self, other: Coefficients) -> Coefficients:
        return Coefficients(self.precision + other.precision, self.shift + other.shift)

    @cached_property
    def _solution(self) -> tuple[Array, Array, float]:
        inverse_factors, log_determinant = factor.compute_inverse_factors(self.precision)
        whitened = self.shift[:, None] @ inverse_factors
        log_determinant *= len(self.shift) / len(inverse_factors)
        gain = (linalg.sum_products(whitened, whitened) - log_determinant) / 2
        return np.vecdot(whitened, inverse_factors), inverse_factors, gain

    @property
    def mean(self) -> Array:
        """The posterior mean of β, with shape (n_latent, size)."""
        return self._solution[0]

    @property
    def covariance_factor(self) -> Array:
        """F such that Cov(β) = F Fᵀ, with the shape of `precision`."""
        return self._solution[1]

    @property
    def log_gain(self) -> float:
        """The basis's contribution to the log marginal likelihood."""
        return self._solution[2]

    def compute_pseudo_targets(self, columns: Array) -> Array:
        """Mix `columns` = [y, H] into targets whose data-fit gradient has β marginalized out."""
        target_count = len(self.shift)
        mixing: Array = get_namespace(columns).asarray(np.eye(columns.shape[1]))
        mixing[target_count:, :target_count] = -self.mean.T
        mixing[target_count:, target_count:] = target_count**0.5 * self.covariance_factor[0]
        return columns @ mixing

    def compute_gain_gradient(
        self, objective: Callable[[Dataset], tuple[float, Array]], data: Dataset, H: Array
    ) -> Array:
        """Return the gradient of `log_gain`, from an `objective` that ignores the basis H."""
        mixed, baseline = (
            self.compute_pseudo_targets(np.hstack([data.y, H])),
            np.hstack([data.y, 0 * H]),
        )
        return np.asarray(
            objective(replace(data, y=mixed))[1] - objective(replace(data, y=baseline))[1]
        )
