"""Bijections between a parameter's values and the unconstrained theta that optimisers use."""

import math
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from scipy import special

from covary.compute import Array

Domain = tuple[float, float]
POSITIVE: Domain = 0.0, math.inf


@dataclass(frozen=True)
class Log:
    """For values above `bound` if `sign` is 1, or below it if `sign` is −1."""

    bound: float = 0.0
    sign: float = 1.0

    def to_theta(self, values: Any) -> Array:
        return cast(Array, self.sign * np.log(self.sign * (values - self.bound)))

    def to_values(self, theta: Any) -> Array:
        return cast(Array, self.bound + self.sign * np.exp(self.sign * theta))

    def compute_derivative(self, theta: Array) -> Array:
        return np.exp(self.sign * theta)


@dataclass(frozen=True)
class Identity:
    """For unbounded values: value = theta · `scale`, so that steps match their magnitude."""

    scale: Any = 1.0

    def to_theta(self, values: Any) -> Array:
        return cast(Array, values / self.scale)

    def to_values(self, theta: Any) -> Array:
        return cast(Array, theta * self.scale)

    def compute_derivative(self, theta: Array) -> Array:
        return cast(Array, np.ones_like(theta) * self.scale)


@dataclass(frozen=True)
class Logit:
    """For values in an open interval."""

    low: Any
    high: Any

    def to_theta(self, values: Any) -> Array:
        return cast(Array, special.logit((values - self.low) / (self.high - self.low)))

    def to_values(self, theta: Any) -> Array:
        return cast(Array, self.low + (self.high - self.low) * special.expit(theta))

    def compute_derivative(self, theta: Array) -> Array:
        return cast(Array, (self.high - self.low) * special.expit(theta) * special.expit(-theta))


Transform = Log | Identity | Logit


def select_transform(domain: Domain, scale: Any = 1.0) -> Transform:
    low, high = domain
    if math.isinf(low):
        return Identity(scale) if math.isinf(high) else Log(high, -1.0)
    return Log(low) if math.isinf(high) else Logit(low, high)
