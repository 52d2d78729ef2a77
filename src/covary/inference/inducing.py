"""The collapsed bound and the posterior, which are common to Sparse and SVGP."""

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from covary.compute import Array, factor, linalg
from covary.compute.dispatch import to_device
from covary.compute.threads import map_parallel
from covary.core.dataset import Dataset, ProgressCallback
from covary.core.settings import check_count
from covary.gp import GP
from covary.inference.base import Method
from covary.inference.coefficients import Coefficients
from covary.inference.elbo import compute_elbo_terms
from covary.inference.optimum import optimize_q
from covary.inference.posterior import LowRankPosterior, Moments
from covary.inference.variational import InducingPoints, NaturalParameters
from covary.kernels.random_features import Functions
from covary.likelihoods import Gaussian

_TOLERANCE_PER_ROW = 1e-6  # The convergence tolerance of the bound.


class CollapsedBound:
    """The evidence lower bound on `data`, with q optimised to within `tolerance`.

    Each optimisation of q is warm-started from the previous result.
    """

    def __init__(self, Z: Array, data: Dataset, tolerance: float) -> None:
        self.Z, self.data, self.tolerance = Z, data, tolerance
        self._warm_start: tuple[InducingPoints, NaturalParameters] | None = None

    def clear_warm_start(self) -> None:
        self._warm_start = None

    def evaluate(self, gp: GP, Z: Array | None = None) -> tuple[float, Array, Array]:
        """Return the bound and its gradients in the parameters and, if it is given, in Z.

        The bound is stationary in q at the optimum, so these equal the gradients with q fixed.
        """
        points = InducingPoints(gp, self.Z if Z is None else Z, trainable=Z is not None)
        is_conjugate, start = isinstance(gp.likelihood, Gaussian), None
        if self._warm_start and not is_conjugate:
            last_points, last_q = self._warm_start
            start = last_q.replace_mean(last_points.project_mean(last_q.mean, points))
        q, bound = optimize_q(points, gp.likelihood, self.data, start, tolerance=self.tolerance)
        self._warm_start = points, q
        terms = compute_elbo_terms(
            points, gp.likelihood, q, self.data, target=q if is_conjugate else None
        )
        return bound, np.asarray(terms.grad_parameters), np.asarray(terms.grad_points)

    def __call__(self, gp: GP) -> tuple[float, Array]:
        return self.evaluate(gp)[:2]


class InducingMethod(Method):
    """A method that summarises the training rows at its `inducing_points`."""

    n_inducing: int | None = None
    inducing_points: Any = None
    learn_inducing: bool | None = None

    def __post_init__(self) -> None:
        check_count("n_inducing", self.n_inducing)

    @property
    def _Z(self) -> Array:
        if self.inducing_points is None:
            raise ValueError(
                f"{type(self).__name__} has inducing_points=None; pass an array, or call fit"
            )
        return np.asarray(self.inducing_points, dtype=float)

    def objective(self, gp: GP, data: Dataset) -> tuple[float, Array]:
        # The gradient's error is the square root of the bound's.
        return CollapsedBound(self._Z, data, _TOLERANCE_PER_ROW**2 * len(data))(gp)

    def condition(
        self, gp: GP, data: Dataset, progress: ProgressCallback | None = None
    ) -> InducingPosterior:
        points, tolerance = InducingPoints(gp, self._Z), _TOLERANCE_PER_ROW * len(data)
        q, bound = optimize_q(points, gp.likelihood, data, tolerance=tolerance, progress=progress)
        return InducingPosterior.from_inducing_points(gp, points, q, bound)


@dataclass(eq=False)
class InducingPosterior(LowRankPosterior):
    """Inducing points Z and q(v). `jitter` is the relative jitter on K_mm's diagonal.

    Predictions need no `data`, so it is dropped from model files, pickles and updates.
    """

    evidence_kind = "a lower bound"
    gp: GP
    Z: Array
    jitter: float
    q: NaturalParameters
    log_evidence: float
    data: Dataset | None = field(default=None, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "data": None}

    def copy_with_data(self, data: Dataset) -> InducingPosterior:
        """Return a shallow copy that retains `data`, unless `data` is streamed."""
        posterior = copy.copy(self)
        posterior.data = data if data.in_memory_sample is data else None
        return posterior

    @classmethod
    def from_inducing_points(
        cls, gp: GP, points: InducingPoints, q: NaturalParameters, bound: float
    ) -> InducingPosterior:
        return cls(gp, np.asarray(points.Z), points.jitter, q.to_host(), bound)

    def update(self, new_data: Dataset) -> InducingPosterior:
        points = InducingPoints(self.gp, self.Z, min_jitter=self.jitter)
        q, gain = optimize_q(points, self.gp.likelihood, new_data, previous_q=self.q)
        return replace(self, q=q.to_host(), log_evidence=self.log_evidence + gain)

    def leave_one_out(self, index: Array | slice) -> tuple[Dataset, Moments]:
        """Remove each row's likelihood term from q. This is exact for Gaussian noise."""
        if self.data is None:
            raise ValueError(
                "leave-one-out predictions need the training rows, which Sparse and SVGP have only "
                "after a fit in memory, and not once they are loaded or updated"
            )
        rows = self.data[index]
        mean, variance, roughness = self.predict_moments(rows.X)

        def compute_residual_variance(part: slice) -> Array:
            A = linalg.multiply_lower_(
                self._compute_cross(rows.X[part]), self.whitener, transpose=True
            )
            return np.asarray(
                self.kernel.compute_diagonal(rows.X[part]) - linalg.compute_row_dots(A, A)
            )

        self.whitener  # noqa: B018  (cached before the blocks run in parallel)
        residual_variance = np.concatenate(
            map_parallel(compute_residual_variance, self._split_rows(len(rows)))
        )[:, None]
        unit_weight_rows = replace(
            rows, weight=None if rows.weight is None else rows.weight / rows.copy_counts
        )
        expectation, inducing_variance = (
            self.gp.likelihood.compute_expectation(unit_weight_rows, mean, variance),
            variance - residual_variance,
        )
        inducing_variance = np.maximum(inducing_variance, 0) / np.maximum(
            1 - expectation.curvature * inducing_variance, 1e-12
        )
        return rows, Moments(
            mean - inducing_variance * expectation.grad_mean,
            np.maximum(residual_variance, 0) + inducing_variance,
            roughness,
        )

    def _sample_errors(self, prior: Functions, rng: np.random.Generator) -> Functions:
        """Replace each `prior` sample's whitened inducing values v with a sample from q."""
        whitener, u = np.asarray(self.whitener), prior(self.Z)
        u += np.sqrt(self.jitter * np.mean(u**2)) * rng.standard_normal(u.shape)
        q_samples = np.asarray(
            self._conditional_parameters[0].covariance_factors[0]
        ).T @ rng.standard_normal(u.shape)
        return self._subtract_kernel_expansion(prior, whitener.T @ (whitener @ u - q_samples))

    @cached_property
    def whitener(self) -> Array:
        return InducingPoints(self.gp.replace(basis=None), self.Z, min_jitter=self.jitter).whitener

    @cached_property
    def _conditional_parameters(self) -> tuple[NaturalParameters, Array, Coefficients | None]:
        """q(v | β = 0), the means of v for each target and basis function, and q(β)."""
        m, (precision, shift) = len(self.Z), (self.q.precision, self.q.shift)
        q = NaturalParameters(precision[:, :m, :m], shift[:, :m])
        if self.gp.basis is None:
            return q, q.mean, None
        mean, coupling = np.asarray(q.mean), precision[:, m:, :m].astype(float)
        pairs = zip(coupling, map(np.asarray, q.covariance_factors), strict=True)
        basis_means = np.stack([block @ R.T @ R for block, R in pairs])
        # Schur complements. Only the lower triangles are valid, and only those are read.
        beta = Coefficients(
            np.tril(precision[:, m:, m:] - basis_means @ coupling.transpose(0, 2, 1)),
            shift[:, m:] - np.vecdot(coupling, mean[:, None]),
        )
        return q, np.concatenate([mean, *basis_means]), beta

    @property
    def coefficients(self) -> Coefficients | None:  # type: ignore[override]
        return self._conditional_parameters[2]

    @property
    def points(self) -> Array:
        return self.Z

    @cached_property
    def weights(self) -> Array:
        return (self._conditional_parameters[1] @ self.whitener).T

    @cached_property
    def inverse_factors(self) -> list[Array]:
        # T = R L⁻¹ with RᵀR = I − S, so a variance takes one triangular product instead of two.
        return [
            linalg.multiply_lower_(
                to_device(factor.compute_lower_factor(-change)), self.whitener, lower=True
            )
            for change in self._conditional_parameters[0].covariance_change
        ]
