"""A monotone transform that makes the target closer to Gaussian."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from covary.compute import Array


def compute_tie_tolerance(y: Array) -> float:
    """Return the difference up to which two of the targets `y` count as equal."""
    low, high = float(y.min()), float(y.max())
    return 1e-9 * (high - low) + 1e-15 * max(-low, high)


def round_to_ties(y: Array) -> Array:
    """Return keys for `y` that rounding errors in it almost never change."""
    return np.asarray(np.round((y - y.min()) / (100 * compute_tie_tolerance(y) + 1e-300)))


@dataclass(frozen=True)
class TargetTransform:
    """A Box-Cox transform of y + shift, scaled to equal y with derivative 1 at `fixed_point`.

    Attributes
    ----------
    power : the Box-Cox exponent; 1 is the identity, and 0 is the logarithm.
    low, high : outside this range the transform is linear, so that predicted means stay finite.
    lower_bound, upper_bound : bounds of the target.
    is_inferred : whether the bounds were inferred from the rows, and so may give way.
    warp : (2, knots) points of a piecewise-linear function that follows the power. Beyond them, its
        slope is 1.
    """

    power: float = 1.0
    fixed_point: float = 1.0
    shift: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    lower_bound: float = -math.inf
    upper_bound: float = math.inf
    is_inferred: bool = False
    warp: Array | None = None

    def _compute_ratio(self, y: Array | float) -> Array:
        return np.asarray((self._clip_to_power_range(y) + self.shift) / self._scale)

    def _clip_to_power_range(self, y: Array | float) -> Array:
        return np.asarray(np.minimum(np.maximum(y, self.low), self.high))

    @property
    def _scale(self) -> float:
        return self.fixed_point + self.shift

    def compute_derivative(self, y: Array) -> Array:
        slopes = np.ones_like(y) if self.power == 1 else self._compute_ratio(y) ** (self.power - 1)
        if self.warp is None:
            return slopes
        (knots, values), z = self.warp, self._apply_box_cox(y)
        segment_slopes = np.concatenate([[1.0], np.diff(values) / np.diff(knots), [1.0]])
        return np.asarray(slopes * segment_slopes[np.searchsorted(knots, z, "right")])

    def __call__(self, y: Array) -> Array:
        z = self._apply_box_cox(y)
        return (
            z if self.warp is None else z + np.interp(z, self.warp[0], self.warp[1] - self.warp[0])
        )

    def _apply_box_cox(self, y: Array) -> Array:
        if self.power == 1:
            return y
        if self.low == -math.inf and (y <= 0).any():
            raise ValueError(
                f"transform='log' needs a positive target, but {np.sum(y <= 0):,} values are not; "
                "use transform='auto' or 'none'"
            )
        ratio = self._compute_ratio(y)
        transformed = self.fixed_point + self._scale * special.boxcox(ratio, self.power)
        return np.asarray(
            transformed + (y - self._clip_to_power_range(y)) * ratio ** (self.power - 1)
        )

    def compute_log_ratios(self, y: Array) -> Array:
        """Return ∂ log(dz/dy) / ∂power at each target, where z is the transformed target."""
        return np.asarray(np.log(self._compute_ratio(y)))

    @cached_property
    def _tangents(self) -> tuple[float, ...]:
        """The transformed `low` and `high`, and the inverse's derivatives at both."""
        endpoints = np.array([self.low, self.high])
        slopes = self._compute_ratio(endpoints) ** (1 - self.power)
        return (*self._apply_box_cox(endpoints).tolist(), *slopes.tolist())

    def apply_inverse(self, z: Array) -> Array:
        """Map `z` back to targets, which may lie beyond the bounds."""
        if self.warp is not None:
            z = z + np.interp(z, self.warp[1], self.warp[0] - self.warp[1])
        if self.power != 1 and math.isfinite(self.low):
            low, high, slope_below, slope_above = self._tangents
            clipped = np.minimum(np.maximum(z, low), high)
            excess = z - clipped
            excess *= np.where(excess < 0, slope_below, slope_above)
            z = self._invert_power(clipped) + excess
        elif self.power != 1:
            with np.errstate(over="ignore"):
                z = self._invert_power(z)
        return z

    def _invert_power(self, z: Array) -> Array:
        """Invert the Box-Cox power. SciPy's scalar `inv_boxcox` is several times slower."""
        log_ratio = (z - self.fixed_point) * ((self.power or 1.0) / self._scale)
        if self.power:
            log_ratio = np.log1p(log_ratio) * (1 / self.power)
        y: Array = self._scale * np.exp(log_ratio)
        return y - self.shift if self.shift else y

    def clip_to_bounds(self, y: Array) -> Array:
        y = np.maximum(y, self.lower_bound)
        return y if self.upper_bound == math.inf else np.minimum(y, self.upper_bound)

    @property
    def is_scale_free(self) -> bool:
        """Whether this holds for any multiple of the target: no power, and no bound but 0 below."""
        has_free_bounds = self.lower_bound in (0, -math.inf) and self.upper_bound == math.inf
        return self.power == 1 and self.warp is None and has_free_bounds

    @cached_property
    def transformed_bounds(self) -> list[float]:
        bounds = self.lower_bound, self.upper_bound
        return [b if math.isinf(b) else float(self(np.array([b]))[0]) for b in bounds]

    def find_rows_at_bounds(self, y: Array) -> Array:
        """Return a (rows, 2) mask of the targets at the lower and the upper bound."""
        bounds = np.array([self.lower_bound, self.upper_bound])
        return np.asarray(np.abs(y - bounds[:, None]) <= compute_tie_tolerance(y)).T

    def replace_power(self, power: float) -> TargetTransform:
        return TargetTransform(
            power,
            self.fixed_point,
            self.shift,
            self.low,
            self.high,
            self.lower_bound,
            self.upper_bound,
            self.is_inferred,
        )

    def drop_violated_bounds(self, y: Array) -> TargetTransform:
        """Return a copy without any bound that a value of `y` violates."""
        return replace(
            self,
            lower_bound=self.lower_bound if y.min() >= self.lower_bound else -math.inf,
            upper_bound=self.upper_bound if y.max() <= self.upper_bound else math.inf,
        )

    def apply_power(self, log_ratios: Array, power: float) -> tuple[Array, Array]:
        """Return the targets transformed with `power`, minus `fixed_point`, and ∂/∂power of that.

        `power` must be positive, and `log_ratios` must be of targets between `low` and `high`.
        """
        values = np.expm1(power * log_ratios) * (self._scale / power)
        return values, log_ratios * (values + self._scale / power) - values / power


IDENTITY = TargetTransform()
