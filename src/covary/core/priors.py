"""User-specified priors: SciPy distributions of a parameter's value."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from covary.compute import Array
from covary.core.transforms import Domain, Transform

DIFFERENCE_STEP = 1e-6  # Central-difference step in theta, because SciPy provides no derivatives.


@dataclass(frozen=True)
class Prior:
    """The distribution of `scale` · x, where x follows the SciPy `distribution`."""

    distribution: Any
    scale: float = 1.0

    @classmethod
    def from_distribution(cls, distribution: Any) -> Prior:
        return distribution if isinstance(distribution, cls) else cls(distribution)

    def scale_by(self, factor: float) -> Any:
        scale = self.scale * factor
        return self.distribution if scale == 1 else Prior(self.distribution, scale)

    def compute_quantiles(self, *probabilities: float) -> Array:
        inverse_cdf = getattr(self.distribution, "icdf", None) or self.distribution.ppf
        return np.asarray(self.scale * inverse_cdf(np.array(probabilities)))

    def log_density(self, theta: Array, transform: Transform) -> tuple[float, Array]:
        """Return the log density of theta, which includes the Jacobian, and its gradient."""
        points = theta + np.array([[0.0], [DIFFERENCE_STEP], [-DIFFERENCE_STEP]])
        log_densities = self.distribution.logpdf(transform.to_values(points) / self.scale)
        centre, above, below = log_densities + np.log(
            transform.compute_derivative(points) / self.scale
        )
        return float(centre.sum()), (above - below) / (2 * DIFFERENCE_STEP)


def check_prior(label: str, distribution: Any, domain: Domain) -> None:
    prior = Prior.from_distribution(distribution)
    try:
        median = prior.compute_quantiles(0.5)
        is_valid = median.shape == (1,) and np.isfinite(
            prior.distribution.logpdf(median / prior.scale)
        )
    except AttributeError, TypeError, ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"{label} must be one continuous SciPy distribution with its parameters given, "
            f"such as scipy.stats.lognorm(1, scale=30), not {distribution!r}"
        )
    lower, upper = prior.compute_quantiles(0.001, 0.999)
    if upper <= domain[0] or lower >= domain[1]:
        raise ValueError(
            f"{label} lies outside ({domain[0]:g}, {domain[1]:g}), the parameter's range"
        )
