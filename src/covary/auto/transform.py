"""The target's bounds, and the start and gradient of its transform's power."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from covary.auto.config import FitConfig
from covary.auto.thresholds import Thresholds
from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.target_transform import IDENTITY, TargetTransform, compute_tie_tolerance
from covary.gp import GP
from covary.likelihoods import CensoredGaussian, Gaussian


def select_transform(config: FitConfig, data: Dataset) -> TargetTransform | None:
    """What the user gives in the target's units would not hold under a transform."""
    likelihood = config.likelihood
    is_allowed = (
        type(likelihood) in (Gaussian, CensoredGaussian)
        and getattr(likelihood, "noise_std", None) is None
        and not (likelihood.bounds or likelihood.priors)
        and data.known_variance is None
        and config.mean == "constant"
    )
    transform = None
    if config.transform == "log":
        if not is_allowed or data.exposure is not None:
            raise ValueError(
                "transform='log' goes with learned Gaussian noise and a constant mean, and with "
                "neither y_std nor exposure; take the target's logarithm yourself"
            )
        TargetTransform(0.0)(data.y)  # Reject targets that are not positive.
        transform = TargetTransform(0.0, _compute_geometric_mean(data.y[:, 0], data.weight))
    elif config.transform != "none" and is_allowed and config.is_default and not config.kernel:
        transform = _infer_transform(data, config.thresholds)
        if transform and config.transform == "bounds":
            transform = replace(transform, power=1.0)
    if config.bounds == "auto":
        return transform
    lower, upper = config.bounds or (-math.inf, math.inf)
    if transform and transform.power == 0 and lower <= 0:  # The logarithm has that bound already.
        lower = -math.inf
    if (transform is None or transform.power == 1) and (lower, upper) == (-math.inf, math.inf):
        return None
    return replace(transform or IDENTITY, lower_bound=lower, upper_bound=upper, is_inferred=False)


def _infer_transform(data: Dataset, thresholds: Thresholds) -> TargetTransform | None:
    """A target that nears zero without crossing it gets a lower bound there, and a power to learn.

    A point mass, of at least the square root of the rows, at either extreme is a bound too.
    """
    y = data.y[:, 0]
    low, high, mean = float(y.min()), float(y.max()), float(np.average(y, weights=data.weight))
    extremes = TargetTransform(lower_bound=low, upper_bound=high)
    is_extreme = extremes.find_rows_at_bounds(y)
    if len(y) < thresholds.min_transform_rows or is_extreme.any(axis=1).all():
        return None
    tolerance = compute_tie_tolerance(y)
    # Ties among censored rows are where measurement ends, and not where the target does.
    is_mass = is_extreme.sum(axis=0) >= math.sqrt(len(y))
    is_mass &= ~is_extreme[~data.is_observed].any(axis=0)
    lower_bound, upper_bound = np.where(is_mass, (low, high), (-math.inf, math.inf)).tolist()
    std = math.sqrt(np.average((y - mean) ** 2, weights=data.weight))
    if data.exposure is not None:  # Only zero is the same bound at every exposure.
        has_zeros = is_mass[0] and abs(low) <= tolerance
        return TargetTransform(lower_bound=0.0, is_inferred=True) if has_zeros else None
    min_target = thresholds.min_shifted_target * mean
    is_below_low = data.censoring is not None and (data.censoring[is_extreme[:, 0]] < 0).any()
    if is_below_low and low > tolerance:  # The values under a detection limit may reach zero.
        low, min_target, is_below_low = 0.0, thresholds.min_shifted_target * low, False
    if not -tolerance <= low < thresholds.max_stds_from_zero * std:
        bounded = TargetTransform(
            lower_bound=lower_bound, upper_bound=upper_bound, is_inferred=True
        )
        return bounded if is_mass.any() else None
    shift = max(min_target - low, 0.0)
    if is_below_low:
        lower_bound = -math.inf
    elif lower_bound <= tolerance:
        lower_bound = 0.0
    # Censored rows show little of the power, and times and concentrations are nearer the logarithm.
    power = thresholds.initial.power if data.censoring is None else 1 - thresholds.initial.power
    transform = TargetTransform(power, 1.0, shift, low, high, lower_bound, upper_bound, True)
    weights = _compute_jacobian_weights(data, transform, thresholds) + 1e-12  # All may be censored.
    return replace(transform, fixed_point=_compute_geometric_mean(y + shift, weights) - shift)


def _compute_jacobian_weights(
    rows: Dataset, transform: TargetTransform, thresholds: Thresholds
) -> Array:
    """A censored row has a probability and not a density, so it has no Jacobian."""
    is_at_bound = transform.find_rows_at_bounds(rows.y[:, 0])[:, 0]
    weights = np.where(is_at_bound, thresholds.point_mass_weight, 1.0)
    return rows.apply_weights(weights * rows.is_observed)


def shift_power(transform: TargetTransform | None, effect: float) -> TargetTransform | None:
    """Move a learned power by its effect in the prior, which is on its log odds."""
    return (
        transform.replace_power(_compute_power(transform, effect))
        if _has_free_power(transform)
        else transform
    )


def _has_free_power(transform: TargetTransform | None) -> TypeGuard[TargetTransform]:
    return transform is not None and 0 < transform.power < 1


def _compute_power(transform: TargetTransform, effect: float) -> float:
    odds = transform.power / (1 - transform.power) * math.exp(-effect)
    return odds / (1 + odds)


class PoweredTargets:
    """Some rows' standardized targets, as a function of the effect on the power of `gp.transform`.

    `data` is the rows standardized at the starting power.
    """

    def __init__(self, gp: GP, rows: Dataset, thresholds: Thresholds) -> None:
        self.data, self._unit = gp.standardize_data(rows), gp.target_scale
        self._transform = transform = gp.transform if _has_free_power(gp.transform) else None
        if transform:
            self._log_ratios = transform.compute_log_ratios(rows.y)
            self._offset = (transform.fixed_point - gp.evaluate_mean(rows.X)) / gp.target_scale
            self._grad_jacobian = np.vdot(
                _compute_jacobian_weights(rows, transform, thresholds),
                self._log_ratios,
            )

    def evaluate(self, effect: float) -> tuple[Array, Callable[[Array], float]]:
        """Return the targets y, and a function from C⁻¹y to d(log evidence) / d(`effect`)."""
        if self._transform is None:
            return self.data.y, lambda alpha: 0.0
        power = _compute_power(self._transform, effect)
        values, slopes = self._transform.apply_power(self._log_ratios, power)

        def backward(alpha: Array) -> float:
            return (
                float(self._grad_jacobian - np.vdot(alpha, slopes) / self._unit)
                * power
                * (power - 1)
            )

        return values / self._unit + self._offset, backward


def _compute_geometric_mean(y: Array, weights: Array | None) -> float:
    return math.exp(np.average(np.log(y), weights=weights))


def describe_transform(transform: TargetTransform) -> str:
    parts = []
    if transform.power != 1:
        scale = f"the power {transform.power:.2f} (1 is no change, and 0 the logarithm)"
        parts.append(f"Modelled the target on {scale if transform.power else 'the log scale'}.")
    for name, bound in (("below", transform.lower_bound), ("above", transform.upper_bound)):
        if math.isfinite(bound):
            parts.append(
                f"Predictions go {name} {bound:g} only where they extrapolate."
                if transform.is_inferred
                else f"Predictions never go {name} {bound:g}."
            )
    return " ".join(parts)
