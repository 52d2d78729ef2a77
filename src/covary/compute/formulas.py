"""Every built-in kernel's formulas, for NumPy arrays, device arrays and compiled tiles alike.

A kernel is a sum of products of factors. A factor is a profile of a metric, and that metric is a
sum over features, which maps make from a row's inputs. Each formula returns its value and a
backward step, which takes an objective's gradient in the value. None is a zero gradient.
"""

import math
from collections.abc import Callable
from itertools import batched
from typing import Any

import numpy as np

type Evaluation = tuple[Any, Callable[[Any], tuple[Any, ...]]]
type Formula = Callable[..., Evaluation]

# exp(−40) is below rounding error. Clipping there avoids slow subnormal numbers in products.
MAX_EXPONENT = 40.0


def compute_decay(exponent: Any) -> Any:
    """Return exp(−exponent), for an `exponent` that is not negative."""
    return np.exp(-np.minimum(exponent, MAX_EXPONENT))


def evaluate_polynomial(coefficients: list[float], x: Any) -> Any:
    """Apply Estrin's scheme, whose products are independent. `coefficients` start at power 0."""
    terms: list[Any] = coefficients
    while len(terms) > 1:
        pairs = batched(terms, 2, strict=False)
        terms, x = [pair[0] + pair[1] * x if pair[1:] else pair[0] for pair in pairs], x * x
    return terms[0]


def _multiply_by_sign(value: Any, x: Any, origin: Any = 0.0) -> Any:
    return np.where(x > origin, value, 0.0) - np.where(x < origin, value, 0.0)


def _divide_or_zero(numerator: Any, distance: Any) -> Any:
    """A derivative that is infinite at a `distance` of zero multiplies a difference of zero."""
    return numerator / np.where(distance > 0, distance, math.inf)


# Metrics: (feature of a, feature of b, weight) → one feature's term. Gradients are in all three.


def compute_squared_difference(a: Any, b: Any, weight: Any) -> Evaluation:
    difference = a - b
    return difference * difference, lambda grad: (grad_a := 2 * grad * difference, -grad_a, None)


def compute_absolute_difference(a: Any, b: Any, weight: Any) -> Evaluation:
    return abs(a - b), lambda grad: (g := _multiply_by_sign(grad, a, b), -g, None)


def multiply_features(a: Any, b: Any, weight: Any) -> Evaluation:
    return a * b, lambda grad: (grad * b, grad * a, None)


def add_features(a: Any, b: Any, weight: Any) -> Evaluation:
    return a + b, lambda grad: (grad, grad, None)


def weight_mismatch(a: Any, b: Any, weight: Any) -> Evaluation:
    return np.where(a == b, 0.0, weight), lambda grad: (None, None, np.where(a == b, 0.0, grad))


def weight_match(a: Any, b: Any, weight: Any) -> Evaluation:
    return np.where(a == b, weight, 0.0), lambda grad: (None, None, np.where(a == b, grad, 0.0))


# Profiles: (metric, shape parameter) → value. Gradients are in both.


def apply_identity(metric: Any, shape: Any) -> Evaluation:
    return metric, lambda grad: (grad, None)


def apply_zero_indicator(metric: Any, shape: Any) -> Evaluation:
    """The `shape` is the value at zero."""
    return np.where(metric == 0, shape, 0.0), lambda grad: (None, np.where(metric == 0, grad, 0.0))


def apply_exponential(metric: Any, rate: Any) -> Evaluation:
    """The `rate` is a constant."""
    value = compute_decay(rate * metric)
    return value, lambda grad: (-rate * grad * value, None)


def apply_matern12(r2: Any, shape: Any) -> Evaluation:
    r = np.sqrt(r2)
    value = compute_decay(r)
    return value, lambda grad: (_divide_or_zero(-0.5 * grad * value, r), None)


def apply_matern32(r2: Any, shape: Any) -> Evaluation:
    t = np.minimum(np.sqrt(3 * r2), MAX_EXPONENT)
    decay = np.exp(-t)
    return (1 + t) * decay, lambda grad: (-1.5 * grad * decay, None)


def apply_matern52(r2: Any, shape: Any) -> Evaluation:
    t = np.minimum(np.sqrt(5 * r2), MAX_EXPONENT)
    decay = np.exp(-t)
    return (1 + t * (1 + t * (1 / 3))) * decay, lambda grad: (-5 / 6 * grad * (1 + t) * decay, None)


def apply_rational_quadratic(r2: Any, alpha: Any) -> Evaluation:
    base = 1 + r2 * (0.5 / alpha)
    log_base = np.log(base)
    value = compute_decay(alpha * log_base)

    def backward(grad: Any) -> tuple[Any, Any]:
        scaled, reciprocal = grad * value, 1 / base
        return -0.5 * scaled * reciprocal, scaled * (1 - reciprocal - log_base)

    return value, backward


def apply_walk_variogram(r2: Any, shape: Any, *constants: Any) -> Evaluation:
    r = np.sqrt(r2)
    return r, lambda grad: (_divide_or_zero(0.5 * grad, r), None)


def apply_damped_variogram(r2: Any, lengthscale: Any, *constants: Any) -> Evaluation:
    """The variogram of an integrated Ornstein-Uhlenbeck process."""
    u = np.sqrt(r2) / lengthscale
    decay_complement = -np.expm1(-np.minimum(u, MAX_EXPONENT))

    def backward(grad: Any) -> tuple[Any, Any]:
        grad_r2 = np.where(u > 0, _divide_or_zero(grad * decay_complement, u), grad)
        return grad_r2, 2 * grad * lengthscale * (2 * (u - decay_complement) - u * decay_complement)

    return 2 * lengthscale * lengthscale * (u - decay_complement), backward


# Maps: (input, coefficient, three constants) → a term of a feature. Gradients are in the first two.


def map_affine(x: Any, weight: Any, origin: Any, *constants: Any) -> Evaluation:
    offset = x - origin
    return weight * offset, lambda grad: (grad * weight, grad * offset)


def map_absolute(x: Any, *constants: Any) -> Evaluation:
    return abs(x), lambda grad: (_multiply_by_sign(grad, x), None)


def map_square(x: Any, weight: Any, origin: Any, *constants: Any) -> Evaluation:
    offset = x - origin
    return offset * offset, lambda grad: (2 * grad * offset, None)


def map_asinh(
    x: Any, linear_range: Any, origin: Any, inverse_scale: Any, *constants: Any
) -> Evaluation:
    t = (x - origin) * (inverse_scale / linear_range)
    magnitude = np.minimum(abs(t), 1e15)  # Beyond it the map is constant, so no feature overflows.
    hypotenuse = np.sqrt(1 + magnitude * magnitude)
    angle = _multiply_by_sign(np.log(magnitude + hypotenuse), t)
    return linear_range * angle, lambda grad: (
        grad * inverse_scale / hypotenuse,
        grad * (angle - t / hypotenuse),
    )


def map_ramp(x: Any, slope: Any, origin: Any, low: Any, high: Any) -> Evaluation:
    """Linear from `low` to `high`, constant outside them, and zero at `origin`."""
    offset = np.minimum(np.maximum(x, low), high) - origin

    def backward(grad: Any) -> tuple[Any, Any]:
        return np.where((low <= x) & (x < high), grad * slope, 0.0), grad * offset

    return slope * offset, backward


def map_interval(x: Any, value: Any, origin: Any, low: Any, high: Any) -> Evaluation:
    is_inside = (low < x) & (x <= high)
    return np.where(is_inside, value, 0.0), lambda grad: (None, np.where(is_inside, grad, 0.0))


def map_cosine(angle: Any, amplitude: Any, *constants: Any) -> Evaluation:
    cos = np.cos(angle)
    return amplitude * cos, lambda grad: (-grad * amplitude * np.sin(angle), grad * cos)


def map_sine(angle: Any, amplitude: Any, *constants: Any) -> Evaluation:
    sin = np.sin(angle)
    return amplitude * sin, lambda grad: (grad * amplitude * np.cos(angle), grad * sin)


def map_label_embedding(label: Any, radius: Any, rate: Any, *constants: Any) -> Evaluation:
    """radius · cos(rate · (label + 1)), to single precision. It serves only neighbour search."""
    angle = label * rate + rate
    angle = angle - 2 * math.pi * np.rint(angle * (0.5 / math.pi))
    series = [(-1) ** power / math.factorial(2 * power) for power in range(10)]
    return radius * evaluate_polynomial(series, np.minimum(angle * angle, 10.0)), lambda grad: (
        None,
        None,
    )


# A plan names a formula by its index in one of these.
CATEGORICAL_METRICS: tuple[Formula, ...] = (weight_mismatch, weight_match)
METRICS: tuple[Formula, ...] = (
    compute_squared_difference,
    compute_absolute_difference,
    multiply_features,
    add_features,
    *CATEGORICAL_METRICS,
)
PROFILES: tuple[Formula, ...] = (
    apply_identity,
    apply_zero_indicator,
    apply_exponential,
    apply_matern12,
    apply_matern32,
    apply_matern52,
    apply_rational_quadratic,
    apply_walk_variogram,
    apply_damped_variogram,
)
MAPS: tuple[Formula, ...] = (
    map_affine,
    map_absolute,
    map_square,
    map_asinh,
    map_ramp,
    map_interval,
    map_cosine,
    map_sine,
    map_label_embedding,
    apply_walk_variogram,
    apply_damped_variogram,
)
