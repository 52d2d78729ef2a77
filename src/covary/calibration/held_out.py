"""Training rows with their leave-one-out predictions, from which a calibration is fitted."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from covary.compute import Array
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference.posterior import Moments, Posterior
from covary.training.batches import compute_balanced_probabilities


@dataclass(frozen=True)
class HeldOut:
    """The standardized `rows` at `indices`, and the latent `moments` at each given the others."""

    gp: GP
    indices: Array
    rows: Dataset
    moments: Moments
    variance_inflation: float = 1.0  # A factor that `gp` has on its variances, which z-scores undo.

    @classmethod
    def from_posterior(
        cls, posterior: Posterior, indices: Array, variance_inflation: float = 1.0
    ) -> HeldOut:
        return cls(posterior.gp, indices, *posterior.leave_one_out(indices), variance_inflation)

    @cached_property
    def weights(self) -> Array:
        return self.rows.row_weights

    @cached_property
    def residuals(self) -> Array:
        return np.asarray((self.rows.y - self.moments.mean)[:, 0])

    @cached_property
    def noise(self) -> Array:
        """The noise variance of one observation at each row."""
        return self.rows.apply_weights(self.gp.normal_noise.compute_noise_variance(self.rows))

    @cached_property
    def variances(self) -> Array:
        """The variances that the GP expects of `residuals`."""
        return np.asarray((self.moments.variance[:, 0] + self.noise) / self.variance_inflation)

    @property
    def squared_z_scores(self) -> Array:
        return np.asarray(self.residuals**2 / self.variances)


def sample_labelled_rows(
    data: Dataset, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return about `count` indices in random order, and their inverse sampling probabilities.

    Rows of rare classes and of high weight are all taken, as a calibration needs them most.
    """
    probabilities = data.apply_weights(count * compute_balanced_probabilities(data.y))
    for _ in range(5):  # Redistribute the probability that is over 1.
        probabilities = np.minimum(probabilities * count / np.minimum(probabilities, 1).sum(), 1.0)
    probabilities[:] = 1.0 if count == len(data) else probabilities
    indices = rng.permutation(np.flatnonzero(rng.random(len(data)) < probabilities))
    return indices, 1 / probabilities[indices]
