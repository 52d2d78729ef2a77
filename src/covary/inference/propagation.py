"""Expectation propagation (Minka 2001), for non-Gaussian likelihoods in Exact and Vecchia.

Each row's likelihood is replaced by a site, and the sites are updated in parallel sweeps.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from covary.compute import Array, factor, linalg
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference.coefficients import Coefficients
from covary.inference.posterior import Moments, Posterior
from covary.inference.sites import SiteApproximation, match_moments
from covary.kernels.random_features import Functions
from covary.likelihoods import Gaussian, Likelihood
from covary.means import Basis

_DAMPED_STEP = 0.8  # Sites are updated in parallel, so a full step could overshoot.
_MAX_SWEEPS = 20
_TOLERANCE = 0.0005  # Of `_measure_change`.
# The sites that a sweep returns are far closer than the change that it measures.
ROUGH_TOLERANCE = 0.05
UNIT_NOISE = Gaussian(1.0)

CavityFunction = Callable[[Dataset], tuple[Array, Array]]


def set_unit_noise(gp: GP) -> GP:
    return gp.replace(likelihood=UNIT_NOISE)


def _measure_change(old: Dataset, new: Dataset, mean: Array, variance: Array) -> float:
    """Return the RMS change in the sites' derivatives at the tilted means, in site deviations."""
    old_precision, precision = 1 / old.relative_noise_variance, 1 / new.relative_noise_variance
    tilted_mean = (mean + variance * precision * new.y[:, 0]) / (1 + variance * precision)
    change = precision * (new.y[:, 0] - tilted_mean) - old_precision * (old.y[:, 0] - tilted_mean)
    return float(np.sqrt(np.mean(2 * change**2 / (old_precision + precision))))


def propagate_sites(
    likelihood: Likelihood,
    data: Dataset,
    cavity: tuple[Array, Array],
    compute_cavities: CavityFunction,
    max_sweeps: int = _MAX_SWEEPS,
    tolerance: float = _TOLERANCE,
) -> SiteApproximation:
    sites = match_moments(likelihood, data, *cavity)
    rows = sites.rows
    for _ in range(max_sweeps):
        cavity = compute_cavities(rows)
        sites = match_moments(likelihood, data, *cavity)
        if _measure_change(rows, sites.rows, *cavity) < tolerance:
            break
        old_precision = (1 - _DAMPED_STEP) / rows.relative_noise_variance
        new_precision = _DAMPED_STEP / sites.rows.relative_noise_variance
        precision = old_precision + new_precision
        y = (old_precision * rows.y[:, 0] + new_precision * sites.rows.y[:, 0]) / precision
        rows = replace(rows, y=y[:, None], precision=precision)
    return sites


def add_basis_covariance(K: Array, basis: Basis | None, X: Array) -> Array:
    """Return the lower triangle of K, with the coefficients of any `basis` integrated out."""
    return np.tril(K) + ((H := basis(X)) @ H.T if basis else 0.0)


def compute_leave_one_out(K: Array, noise: Array, y: Array) -> tuple[Array, Array]:
    """Return the leave-one-out residuals of `y`, and their variance including `noise`."""

    def build_covariance() -> Array:
        covariance = K.copy()
        linalg.get_diagonal(covariance)[:] += noise
        return covariance

    L = factor.factorize_with_jitter(build_covariance)[0]
    inverse_factor = linalg.zero_upper_(factor.invert_lower_(L))
    variance = 1 / np.asarray(linalg.compute_squared_column_norms(inverse_factor))
    return np.asarray(inverse_factor.T @ (inverse_factor @ y)) * variance[:, None], variance


def propagate_dense(
    K: Array,
    likelihood: Likelihood,
    basis: Basis | None,
    data: Dataset,
    max_sweeps: int = _MAX_SWEEPS,
) -> SiteApproximation:
    """Run EP with exact cavities. K is the lower triangle of the kernel matrix of `data`."""
    variance, K = np.array(linalg.get_diagonal(K)), add_basis_covariance(K, basis, data.X)

    def compute_cavities(rows: Dataset) -> tuple[Array, Array]:
        residuals, total_variance = compute_leave_one_out(K, rows.relative_noise_variance, rows.y)
        return (rows.y - residuals)[:, 0], total_variance - rows.relative_noise_variance

    return propagate_sites(likelihood, data, (0 * variance, variance), compute_cavities, max_sweeps)


def get_cavity(moments: Moments) -> tuple[Array, Array]:
    """Return the (n_rows,) mean and variance of the first latent function."""
    return moments.mean[:, 0], moments.variance[:, 0]


@dataclass(eq=False)
class PropagatedPosterior(Posterior):
    """`inner` is the posterior given the pseudo-observations of `data`; see `SiteApproximation`."""

    evidence_kind = "an approximation"
    gp: GP
    data: Dataset
    inner: Posterior
    excess: float

    @property
    def coefficients(self) -> Coefficients | None:  # type: ignore[override]
        return self.inner.coefficients

    @property
    def log_evidence(self) -> float:  # type: ignore[override]
        return self.inner.log_evidence + self.excess

    @property
    def values_per_row(self) -> int:
        return self.inner.values_per_row

    def mean(self, X: Array) -> Array:
        return self.inner.mean(X)

    def predict_moments(self, X: Array) -> Moments:
        return self.inner.predict_moments(X)

    def predict_gradients(self, X: Array, steps: Array) -> tuple[Array, Array]:
        return self.inner.predict_gradients(X, steps)

    def predict_covariance(self, X: Array) -> Array:
        return self.inner.predict_covariance(X)

    def sample_functions(self, count: int, rng: np.random.Generator) -> Functions:
        return self.inner.sample_functions(count, rng)

    def update(self, new_data: Dataset) -> PropagatedPosterior:
        """Condition on `new_data`, keeping the existing rows' pseudo-observations fixed."""

        def compute_cavities(rows: Dataset) -> tuple[Array, Array]:
            return get_cavity(self.inner.update(rows).leave_one_out(slice(len(self.data), None))[1])

        likelihood, cavity = self.gp.likelihood, get_cavity(self.predict_moments(new_data.X))
        sites = propagate_sites(likelihood, new_data, cavity, compute_cavities, max_sweeps=6)
        inner, excess = self.inner.update(sites.rows), self.excess + sites.excess
        return PropagatedPosterior(self.gp, self.data.concatenate_rows(new_data), inner, excess)

    def leave_one_out(self, index: Array | slice) -> tuple[Dataset, Moments]:
        """Hold out one copy of each row: of c copies, 1 − 1/c of its site precision remains."""
        rows, (sites, cavity) = self.data[index], self.inner.leave_one_out(index)
        remaining_precision = (1 - 1 / rows.copy_counts) / sites.relative_noise_variance
        gain = 1 - 1 / (1 + remaining_precision[:, None] * cavity.variance)
        mean = cavity.mean + gain * (sites.y - cavity.mean)
        return rows, Moments(mean, (1 - gain) * cavity.variance, cavity.roughness)
