"""An average over posteriors at several values of the parameters."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from covary.compute import Array
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference.coefficients import Coefficients
from covary.inference.exact import ExactPosterior
from covary.inference.posterior import Moments, Posterior
from covary.inference.row_predictors import ExactRowPredictor, RowPredictor
from covary.kernels.random_features import Functions


@dataclass(eq=False)
class Mixture(Posterior):
    """A moment-matched normal for equally weighted `members`, conditioned on the same rows.

    The first member has the central parameters, and gives the evidence and the mean's coefficients.
    With `has_common_variance`, its covariance is used for every member.
    """

    members: Sequence[ExactPosterior]
    has_common_variance: bool = False

    @property
    def _variance_members(self) -> Sequence[ExactPosterior]:
        return self.members[:1] if self.has_common_variance else self.members

    @property
    def gp(self) -> GP:  # type: ignore[override]
        return self.members[0].gp

    @property
    def data(self) -> Dataset | None:  # type: ignore[override]
        return self.members[0].data

    @property
    def coefficients(self) -> Coefficients | None:  # type: ignore[override]
        return self.members[0].coefficients

    @property
    def log_evidence(self) -> float:  # type: ignore[override]
        return self.members[0].log_evidence

    @property
    def values_per_row(self) -> int:
        return sum(member.values_per_row for member in self.members)

    def compute_prior_variance(self, X: Array) -> Array:
        first, *others = (member.compute_prior_variance(X) for member in self._variance_members)
        return sum(others, first) / (1 + len(others))

    def update(self, new_data: Dataset) -> Mixture:
        return Mixture(
            [member.update(new_data) for member in self.members], self.has_common_variance
        )

    def _compute_mean(self, X: Array) -> Array:
        return np.asarray(np.mean([member.mean(X) for member in self.members], axis=0))

    def _compute_moments(self, X: Array) -> Moments:
        moments = [member.predict_moments(X) for member in self._variance_members]
        means = [
            *(part.mean for part in moments),
            *(member.mean(X) for member in self.members[len(moments) :]),
        ]
        return _average_moments(means, moments)

    def _build_row_predictor(self) -> RowPredictor | None:
        is_supported = self.has_common_variance and self.members[0].predictor.is_compiled
        return ExactRowPredictor(self.members) if is_supported else None

    def leave_one_out(self, index: Array | slice) -> tuple[Dataset, Moments]:
        """Also correct each mean for the row's influence on the kernel's parameters.

        Removing a row from a normal posterior over the parameters shifts its prediction by its
        residual times its leverage: the between-member variance over the observation's variance.
        """
        rows, moments = zip(*(member.leave_one_out(index) for member in self.members), strict=True)
        mean, variance, roughness = _average_moments(
            [part.mean for part in moments], moments[: len(self._variance_members)]
        )
        noise = rows[0].apply_weights(
            self.gp.gaussian.compute_noise_variance(rows[0])
        )  # At unit weight.
        total = variance + noise[:, None] + 1e-300
        leverage = (
            np.var([part.mean for part in moments], axis=0).mean(axis=1, keepdims=True) / total
        )
        return rows[0], Moments(mean - leverage * (rows[0].y - mean), variance, roughness)

    def predict_gradients(self, X: Array, steps: Array) -> tuple[Array, Array]:
        grad_mean, grad_variance = np.stack(
            [m.predict_gradients(X, steps) for m in self.members], axis=1
        )
        grad_between = 2 * self._compute_mean_deviations(X)[:, :, None] * grad_mean
        return grad_mean.mean(axis=0), grad_variance[: len(self._variance_members)].mean(
            axis=0
        ) + grad_between.mean(axis=0)

    def _compute_mean_deviations(self, X: Array) -> Array:
        """Return each member's first mean minus the average, with shape (n_members, n_rows)."""
        means = np.stack([member.mean(X)[:, 0] for member in self.members])
        return np.asarray(means - means.mean(axis=0))

    def predict_covariance(self, X: Array) -> Array:
        deviations = self._compute_mean_deviations(X)
        total = self.members[0].predict_covariance(X)
        for member in self._variance_members[1:]:
            total += member.predict_covariance(X)
        total /= len(self._variance_members)
        total += deviations.T @ (deviations / len(self.members))
        return total

    def sample_functions(self, count: int, rng: np.random.Generator) -> Functions:
        """Assign the `count` samples to the members round-robin, in random order."""
        mean_indices = rng.permutation(len(self.members))[np.arange(count) % len(self.members)]
        variance_indices = mean_indices % len(self._variance_members)
        parts = {
            i: self.members[i].sample_functions(int(np.sum(variance_indices == i)), rng)
            for i in np.unique(variance_indices)
        }

        def evaluate_samples(X: Array) -> Array:
            values = self._compute_mean_deviations(X).T[:, mean_indices]
            for i, part in parts.items():
                values[:, variance_indices == i] += part(X)
            return values

        return evaluate_samples


def _average_moments(means: Sequence[Array], moments: Sequence[Moments]) -> Moments:
    """Combine all members' `means` with the variances in `moments`, into one variance per row."""
    variance = np.mean([part.variance for part in moments], axis=0)
    variance += np.var(means, axis=0).mean(axis=1, keepdims=True)
    return Moments(np.mean(means, axis=0), variance, moments[0].roughness)
