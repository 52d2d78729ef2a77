"""Selects float32 for the default model where noise dominates its rounding error."""

import numpy as np

from covary.compute import Array
from covary.core.dataset import Dataset
from covary.gp import GP

# Rounding error is about 1e-7 of the prior variance in each entry of an n × n kernel matrix, and
# sqrt(n) times that in its eigenvalues. This keeps it to a few percent of the noise variance.
_MIN_NOISE_RATIO = 1e-4
_SAMPLE_ROWS = 2000
MIN_SINGLE_PRECISION_ROWS = 160  # On fewer rows, call overhead dominates the arithmetic.
WHITENING_MARGIN = 10.0  # An inverse Cholesky factor amplifies rounding by about this factor.


def is_single_precision_safe(prior_variance: Array, noise_variance: Array) -> bool:
    """Return whether each row's `noise_variance` dominates rounding in its `prior_variance`."""
    return bool((noise_variance > _MIN_NOISE_RATIO * np.asarray(prior_variance)).all())


def select_precision(gp: GP, data: Dataset, margin: float = 1.0) -> str:
    """Return "float32" if it is safe on a sample of `data`, with rounding scaled by `margin`."""
    if len(data) < MIN_SINGLE_PRECISION_ROWS:
        return "float64"
    sample = data[:: 1 + len(data) // _SAMPLE_ROWS]
    prior_variance, noise_variance = (
        gp.kernel.compute_diagonal(sample.X),
        gp.gaussian.compute_noise_variance(sample),
    )
    return (
        "float32"
        if is_single_precision_safe(margin * prior_variance, noise_variance)
        else "float64"
    )
