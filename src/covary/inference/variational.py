"""The variational bound with inducing points, which Sparse and SVGP share.

With K_mm = L Lᵀ, the values at the inducing points are u = L v, and q(v) = N(m, S) against a
prior of N(0, I). A block of rows enters only through its whitened features A = K_nm L⁻ᵀ.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from covary.compute import Array, factor, get_namespace, linalg
from covary.compute.dispatch import to_device
from covary.compute.pairs import Backward, Cross
from covary.compute.threads import map_parallel
from covary.gp import GP
from covary.inference.gram import Gram

JITTER = {"float64": 1e-10, "float32": 1e-6}


class InducingPoints:
    """Inducing points with L⁻¹. `trainable` enables gradients in the points.

    Factorisations are always in float64; blocks of rows are in `dtype`. The coefficients of the
    GP's basis are appended to v after the inducing values, and need no whitening.
    """

    def __init__(
        self,
        gp: GP,
        Z: Array,
        dtype: str = "float64",
        *,
        trainable: bool = False,
        min_jitter: float | None = None,
    ) -> None:
        self.kernel, self.basis, self.dtype, self.trainable = gp.kernel, gp.basis, dtype, trainable
        self.Z = Z = to_device(Z)
        self.gram = Gram(gp.kernel, Z, differentiable=True, track_inputs=trainable)
        L, self.jitter = factor.factorize_with_jitter(
            self.gram.build_lower, min_jitter or JITTER[dtype]
        )
        self.whitener = linalg.zero_upper_(factor.invert_lower_(L))
        self._padded = Z
        if gp.basis:
            self._padded = np.concatenate([Z, np.repeat(Z[-1:], gp.basis.size, axis=0)])
            inverse_factor, self.whitener = (
                self.whitener,
                get_namespace(L).zeros((len(self._padded),) * 2),
            )
            self.whitener[: len(Z), : len(Z)] = inverse_factor
            linalg.get_diagonal(self.whitener)[len(Z) :] = 1.0
        self.block_whitener = self.whitener.astype(dtype, copy=False)

    def evaluate_cross(
        self, X: Array, *, track_inputs: bool = False
    ) -> tuple[Array, Backward, Cross]:
        """Return [K_nm, H], its backward step, which zeroes H's columns of G, and the pairs.

        The kernel is also evaluated on padding points, so that H is written without a copy.
        """
        pairs, m = Cross(X, self._padded, self.dtype, track_inputs=track_inputs), len(self.Z)
        K, kernel_backward = self.kernel.evaluate(pairs)
        if self.basis:
            K[:, m:] = self.basis(X)

        def backward(G: Array) -> Array:
            G[:, m:] = 0.0
            return kernel_backward(G)

        return K, backward, pairs

    @cached_property
    def basis_interpolant(self) -> Array | None:
        """C, such that A C equals the basis at the points. Its rows for β are zero."""
        if self.basis is None:
            return None
        values = np.concatenate([self.basis(self.Z), np.zeros((self.basis.size,) * 2)])
        C: Array = self.whitener @ values
        return C.astype(self.dtype).astype("float64")  # Rounded to the blocks' dtype.

    def compute_explained_trace(self, precision: Array) -> float:
        """Return Σ Q_ii / noise_i, the trace of the inducing points' block of `precision`."""
        return sum(float(linalg.get_diagonal(P)[: len(self.Z)].sum()) for P in precision)

    def project_mean(self, mean: Array, other: InducingPoints) -> Array:
        """Return the whitened mean for `other` that keeps the function's values at `other.Z`."""
        if other.Z is self.Z:
            values = linalg.solve_lower(self.whitener, mean)
        else:
            m = len(self.Z)
            values = mean @ self.whitener
            weights = values[:, :m].copy()
            values[:, :m] = weights @ self.kernel.evaluate(Cross(self.Z, other.Z))[0]
            values[:, :m] += self.jitter * self.kernel.compute_diagonal(self.Z) * weights
        projected: Array = values @ other.whitener.T
        return projected


@dataclass(eq=False)
class NaturalParameters:
    """q(v) in natural parameters: S⁻¹ = I + precision, and S⁻¹m = shift.

    Both are sums over rows. `precision` has shape (n_latent, n_points, n_points), and only its
    lower triangles are valid. `shift` has shape (n_latent, n_points).
    """

    precision: Array
    shift: Array

    @classmethod
    def from_prior(cls, n_points: int, n_latent: int) -> NaturalParameters:
        return cls(np.zeros((n_latent, n_points, n_points)), np.zeros((n_latent, n_points)))

    def to_host(self) -> NaturalParameters:
        return NaturalParameters(np.asarray(self.precision), np.asarray(self.shift))

    def compute_weighted_sum(
        self, self_weight: float, other: NaturalParameters, other_weight: float
    ) -> NaturalParameters:
        precision = linalg.add_scaled(self_weight, self.precision, other_weight, other.precision)
        return NaturalParameters(precision, self_weight * self.shift + other_weight * other.shift)

    def append_coefficients(self, size: int, prior_precision: float) -> NaturalParameters:
        """Return q with `size` basis coefficients appended, with mean 0 and `prior_precision`."""
        q = self.to_host()
        precision = np.pad(q.precision, ((0, 0), (0, size), (0, size)))
        precision[:, -size:, -size:] = prior_precision * np.eye(size)
        return NaturalParameters(precision, np.pad(q.shift, ((0, 0), (0, size))))

    def replace_mean(self, mean: Array) -> NaturalParameters:
        """Return q with the same covariance and the given `mean`."""
        products = list(map(linalg.multiply_symmetric, mean[:, None], self.precision, strict=True))
        q = NaturalParameters(self.precision, mean + get_namespace(mean).concat(products))
        q._solution = mean, self.covariance_factors
        if "covariance_change" in vars(self):
            q.covariance_change = self.covariance_change
        return q

    @cached_property
    def _solution(self) -> tuple[Array, list[Array]]:
        def solve_latent(latent: int) -> tuple[Array, Array]:
            inverse_S = to_device(self.precision[latent]).copy()
            linalg.get_diagonal(inverse_S)[:] += 1
            R = linalg.zero_upper_(factor.invert_lower_(factor.factorize_cholesky_(inverse_S)))
            return R @ self.shift[latent] @ R, R

        means, factors = zip(*map_parallel(solve_latent, range(len(self.shift))), strict=True)
        return np.stack(means), list(factors)

    @property
    def mean(self) -> Array:
        """m, with shape (n_latent, n_points)."""
        return self._solution[0]

    @property
    def covariance_factors(self) -> list[Array]:
        """Lower-triangular R with S = RᵀR, for each latent function."""
        return self._solution[1]

    @cached_property
    def covariance_change(self) -> list[Array]:
        """S − I for each latent function."""
        changes = map_parallel(
            lambda R: linalg.mirror_lower_(factor.compute_lower_gram_(R.copy())),
            self.covariance_factors,
        )
        for change in changes:
            linalg.get_diagonal(change)[:] -= 1
        return changes

    @property
    def log_determinant(self) -> float:
        return sum(map(factor.compute_log_determinant, self.covariance_factors))

    @cached_property
    def kl(self) -> float:
        """KL(q ‖ prior)."""
        squares = sum(
            linalg.sum_products(array, array) for array in (*self.covariance_factors, self.mean)
        )
        return 0.5 * (squares - self.mean.size - self.log_determinant)
