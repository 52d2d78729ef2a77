"""A regressor's settings for how its target is observed: the likelihood, bounds and censoring."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from covary.auto.config import Bounds
from covary.compute import Array
from covary.core.settings import check_choice, check_range
from covary.estimators.targets import TrainingData
from covary.likelihoods import (
    Additive,
    Binomial,
    CensoredGaussian,
    Gaussian,
    NegativeBinomial,
    Poisson,
    RegressionLikelihood,
    StudentT,
)

LIKELIHOODS: dict[str, type[RegressionLikelihood]] = {
    "gaussian": Gaussian,
    "student_t": StudentT,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "binomial": Binomial,
}


def parse_bounds(bounds: Any) -> Bounds:
    """Return "auto", None, or a lower and an upper bound, of which one may be infinite."""
    if bounds is None or (isinstance(bounds, str) and bounds == "auto"):
        return None if bounds is None else "auto"
    if np.shape(bounds) == (2,) and all(isinstance(bound, Real | None) for bound in bounds):
        lower = -math.inf if bounds[0] is None else float(bounds[0])
        upper = math.inf if bounds[1] is None else float(bounds[1])
        if lower < upper:
            return None if math.isinf(lower) and math.isinf(upper) else (lower, upper)
    raise ValueError(
        "bounds must be 'auto', None, or a lower and a greater upper bound such as (0, 100) or "
        f"(0, None), not {bounds!r}"
    )


def clip_to_bounds(y: Array, bounds: Bounds) -> Array:
    """Return `y` within `bounds`, which it may pass only by the rounding of float32."""
    if not isinstance(bounds, tuple):
        return y
    clipped: Array = np.clip(y, *bounds)
    if (is_outside := np.abs(y - clipped) > 1e-7 * np.abs(clipped)).any():
        raise ValueError(
            f"{is_outside.sum():,} targets, such as {y[is_outside][0]:g}, are outside "
            f"bounds=({bounds[0]:g}, {bounds[1]:g}); correct them, or widen the bounds"
        )
    return clipped


def build_likelihood(
    likelihood: str | RegressionLikelihood, noise_std: float | None
) -> RegressionLikelihood:
    """Return the likelihood that the settings name, with any `noise_std` fixed."""
    if not isinstance(likelihood, RegressionLikelihood):
        name = likelihood.replace("-", "_") if isinstance(likelihood, str) else likelihood
        check_choice("likelihood", name, LIKELIHOODS)
        likelihood = LIKELIHOODS[name]()
    if noise_std is None:
        return likelihood
    if not isinstance(likelihood, Additive):
        raise ValueError(f"{type(likelihood).__name__} has no noise_std; set noise_std=None")
    check_range("noise_std", noise_std, 0.0, ends="[)" if type(likelihood) is Gaussian else "()")
    return likelihood.replace(
        noise_std=noise_std, fixed=("noise_std", *likelihood.get_fixed_names())
    )


def adapt_likelihood(
    likelihood: RegressionLikelihood, bounds: Bounds, training: TrainingData
) -> RegressionLikelihood:
    """Return the likelihood for any censoring, and reject what does not go with it or `bounds`."""
    name = type(likelihood).__name__
    if isinstance(bounds, tuple) and type(likelihood) is not Gaussian:
        raise ValueError(f"bounds go with the Gaussian likelihood, not {name}")
    if isinstance(bounds, tuple) and training.derivatives is not None:
        raise ValueError("bounds do not go with y_gradient")
    if (
        isinstance(bounds, tuple)
        and training.targets[0].exposure is not None
        and bounds != (0, np.inf)
    ):
        raise ValueError(f"with an exposure, bounds can only be (0, None), not {bounds}")
    if any(rows.censoring is not None for rows in training.targets):
        if type(likelihood) not in (Gaussian, CensoredGaussian):
            raise ValueError(f"censored targets need the Gaussian likelihood, not {name}")
        if getattr(likelihood, "noise_std", None) == 0:
            raise ValueError("censored targets need noise; set noise_std above 0, or to None")
        likelihood = CensoredGaussian(**likelihood.get_params(deep=False))
    return likelihood


def require_observations(censoring: Array, present: Array, names: Sequence[str]) -> None:
    """`censoring` and the mask `present` are (rows, targets)."""
    if (
        is_unknown := ((censoring > 0) | ~present).all(axis=0)
        | ((censoring < 0) | ~present).all(axis=0)
    ).any():
        raise ValueError(
            f"every value of {names[int(is_unknown.argmax())]!r} is censored on "
            "the same side, so its distribution is unknown; censored is 0 where observed"
        )
