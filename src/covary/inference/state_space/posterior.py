"""The exact posterior on one input."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from covary.compute import Array, linalg
from covary.compute.blocks import get_draws_per_batch
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference.coefficients import Coefficients
from covary.inference.posterior import Moments, Posterior
from covary.inference.state_space.states import States
from covary.kernels import Sum
from covary.kernels.random_features import Functions
from covary.likelihoods.additive import LOG_2PI
lazy from covary.inference.state_space.filtering import KalmanSmoother


def compute_time_order(rows: Dataset) -> Array | slice:
    times = rows.X[:, 0]
    return slice(None) if (times[1:] >= times[:-1]).all() else np.argsort(times, kind="stable")


@dataclass(eq=False)
class StateSpacePosterior(Posterior):
    """Stores `data` in its original row order; the smoother has a copy sorted by time."""

    gp: GP
    data: Dataset
    tolerance: float

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the smoother from pickles: it holds closures, and is cheap to rebuild."""
        return type(self), (self.gp, self.data, self.tolerance)

    def update(self, new_data: Dataset) -> StateSpacePosterior:
        return StateSpacePosterior(self.gp, self.data.concatenate_rows(new_data), self.tolerance)

    @cached_property
    def coefficients(self) -> Coefficients | None:  # type: ignore[override]
        if self.gp.basis is None:
            return None
        return Coefficients.from_products(self.smoother.statistics[1])

    def finish_conditioning(self) -> StateSpacePosterior:
        """Finish conditioning, which a loaded posterior defers to its first use."""
        self.log_evidence = self._compute_evidence()
        return self

    @cached_property
    def log_evidence(self) -> float:  # type: ignore[override]
        return self._compute_evidence()

    def _compute_evidence(self) -> float:
        (quadratic_form, _, log_determinant) = self.smoother.statistics
        (n, target_count) = self.data.y.shape
        value = -0.5 * (quadratic_form + target_count * (log_determinant + n * LOG_2PI))
        value += self.gp.gaussian.compute_replicate_log_density(self.data)[0]
        return float(value) + (self.coefficients.log_gain if self.coefficients else 0.0)

    @cached_property
    def noise(self) -> Array:
        return self.gp.gaussian.compute_noise_variance(self.data)

    @cached_property
    def order(self) -> Array | slice:
        return compute_time_order(self.data)

    @cached_property
    def smoother(self) -> KalmanSmoother:
        states, order = States(self.kernel.waves(self.tolerance)), self.order
        X, y = self.data.X[order], self.data.y[order]
        columns = self.gp.append_basis(X, y)
        n_basis = columns.shape[1] - y.shape[1]
        return KalmanSmoother(states, X[:, 0], columns, self.noise[order], n_basis)

    @property
    def values_per_row(self) -> int:
        return len(self.smoother.states) ** 2

    def _split_rows(self, n_rows: int) -> list[slice]:
        return [slice(None)]

    def _predict_block(self, X: Array, with_variance: bool) -> Moments:
        mean, variance = self.smoother.predict(X[:, 0])
        return Moments(mean, variance[:, None], mean[:, :0])

    def predict_parts(self, X: Array, parts: list[int]) -> tuple[Array, Array]:
        """Return the (rows,) mean and variance of the kernel sum's terms with indices `parts`."""
        kernels = self.kernel.parts if isinstance(self.kernel, Sum) else [self.kernel]
        counts = [len(kernel.waves(self.tolerance)) for kernel in kernels]
        part_indices = np.repeat(np.arange(len(kernels)), counts)[self.smoother.states.wave_index]
        mean, variance = self.smoother.predict(X[:, 0], np.isin(part_indices, parts))
        return mean[:, 0], np.maximum(variance, 0.0)

    def _predict_leave_one_out(self, index: Array | slice) -> Moments:
        sorted_indices = np.empty(len(self.data), dtype=int)
        sorted_indices[self.order] = np.arange(len(sorted_indices))
        alpha, inverse_diagonal = (
            values[sorted_indices[index]] for values in self.smoother.smoothed[0]
        )
        rows, total_variance = self.data[index], 1 / inverse_diagonal[:, None]
        mean = self.gp.append_basis(rows.X, rows.y) - alpha * total_variance
        return Moments.from_blocks(
            [Moments(mean, total_variance - self.noise[index, None], mean[:, :0])]
        )

    def _compute_lower_covariance(self, X: Array) -> Array:
        def compute_cross_covariance(chunk: slice) -> Array:
            return self.kernel(self.smoother.times[chunk, None], X)

        covariance = self.kernel(X)
        for explained in self.smoother.iter_whitened(compute_cross_covariance, len(X)):
            linalg.add_gram_(covariance, explained, -1.0)
        return covariance

    def _sample_errors(self, prior: Functions, rng: np.random.Generator) -> Functions:
        smoother = self.smoother
        y = prior(smoother.times[:, None])
        y += np.sqrt(smoother.noise)[:, None] * rng.standard_normal(y.shape)
        sample_smoother = KalmanSmoother(smoother.states, smoother.times, y, smoother.noise)
        return lambda X: prior(X) - sample_smoother.predict(X[:, 0])[0]

    def sample_deviations(self, X: Array, count: int, rng: np.random.Generator) -> Array:
        """Matheron's rule: a prior sample, minus the posterior mean given its noisy values."""
        smoother, n = self.smoother, len(self.data)
        times = np.append(smoother.times, X[:, 0])
        noise = np.append(smoother.noise, np.zeros(len(X)))
        order = np.argsort(times, kind="stable")
        batch_size = get_draws_per_batch(len(times))
        samples = []
        for start in range(0, count, batch_size):
            prior = rng.standard_normal((len(times), min(batch_size, count - start)))
            prior[order] = KalmanSmoother(
                smoother.states, times[order], prior, noise[order]
            ).sample_prior()
            sample_smoother = KalmanSmoother(
                smoother.states, smoother.times, prior[:n], smoother.noise
            )
            samples.append(prior[n:] - sample_smoother.predict(X[:, 0])[0])
        loadings = self._compute_coefficient_loadings(X)
        return (np.hstack(samples) + loadings @ rng.standard_normal((loadings.shape[1], count))).T
