"""The kernel of an infinitely wide neural network (Neal 1996; Lee et al. 2018)."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from covary.compute import Array
from covary.compute.dispatch import to_scalar
from covary.compute.linalg import compute_squared_column_norms, sum_products
from covary.compute.pairs import Backward, Pairs
from covary.core.parameters import Scales, Typical
from covary.core.settings import check_choice, check_count, check_range
from covary.kernels.base import Term, as_column
from covary.kernels.periodogram import PeriodFinder
lazy from covary.compute.elementwise import compute_arccos, compute_relu_product

MAX_DEPTH = 1000
_EPSILON = 1e-30
DeferredDerivatives = Callable[[], tuple[Array, Array]]


def _compute_relu_expectation(K: Array, S: Array) -> tuple[Array, DeferredDerivatives]:
    """Cho and Saul (2009), with S the product of the two standard deviations."""

    def compute_derivatives() -> tuple[Array, Array]:
        cos = np.maximum(np.minimum(K / S, 1.0), -1.0)
        return compute_arccos(-cos) / (2 * math.pi), np.sqrt(1 - cos * cos) / (2 * math.pi)

    return compute_relu_product(K, S), compute_derivatives


def _compute_erf_expectation(K: Array, S: Array) -> tuple[Array, DeferredDerivatives]:
    """Williams (1997), with S the product of the two √(variance + ½)."""
    sin = np.maximum(np.minimum(K / S, 1.0), -1.0)

    def compute_derivatives() -> tuple[Array, Array]:
        grad_K = (2 / math.pi) / (S * np.sqrt(np.maximum(1 - sin * sin, 1e-15)))
        return grad_K, -grad_K * sin

    return 1 - (2 / math.pi) * compute_arccos(sin), compute_derivatives


# By name: a function from K = Cov(u, v) to E[φ(u) φ(v)], and the offset added to variances in S.
_ACTIVATIONS = {
    "relu": (_compute_relu_expectation, _EPSILON),
    "erf": (_compute_erf_expectation, 0.5),
}


class _Layer(NamedTuple):
    """The mean product of a layer's outputs: `product` on the pairs, `square` on the diagonal."""

    product: Array
    square: Array
    backward: Callable[[Array, Array], tuple[Array, Array]]


class NNGP(Term):
    """The covariance of a fully connected network's output, in the infinite-width limit.

    Each layer's weights have variance `weight_variance` / inputs, and its biases `bias_variance`.
    `variance` multiplies the output.

    Parameters
    ----------
    depth : int
        The number of hidden layers.
    activation : "relu" or "erf"
    centre, scale : number or one for each column, optional
        The network's input is (x − centre) / scale. Fitting estimates both: one scale for columns
        that share a unit, such as pixels, or else each column's standard deviation.
    """

    learnable = ("weight_variance", "bias_variance", "variance")
    depth: int = 1
    _: KW_ONLY
    activation: str = "relu"
    weight_variance: Any = None
    bias_variance: Any = None
    centre: Any = None
    scale: Any = None

    def __post_init__(self) -> None:
        has_zero_bias = np.ndim(self.bias_variance) == 0 and self.bias_variance == 0
        Term.__post_init__(self.replace(bias_variance=None) if has_zero_bias else self)
        check_count("depth", self.depth)
        check_range("depth", self.depth, 1, MAX_DEPTH, "[]")
        check_choice("activation", self.activation, _ACTIVATIONS)
        if self.scale is not None and not (np.asarray(self.scale) > 0).all():
            raise ValueError(f"NNGP: scale must be positive, not {self.scale!r}")

    def get_fixed_names(self) -> Sequence[str]:
        fixed = super().get_fixed_names()
        return (*fixed, "bias_variance") if np.all(self.bias_variance == 0) else fixed

    def estimate_settings(self, X: Array, period_finder: PeriodFinder) -> dict[str, Any]:
        x = X[:: max(1, len(X) // 10_000), self.selection]
        low, high, std = x.min(axis=0), x.max(axis=0), (x - x[0]).std(axis=0)
        # Assume a common unit for many columns with similar minima and no outlying range.
        max_range = (high - low).max()
        has_common_unit = (
            len(std) >= 16 and max_range <= 3 * np.median(high - low) and np.ptp(low) <= max_range
        )
        scale = (
            (math.sqrt(np.mean(std**2)) or 1.0) if has_common_unit else np.where(std > 0, std, 1.0)
        )
        estimates = {"centre": x.mean(axis=0), "scale": scale}
        return {name: value for name, value in estimates.items() if getattr(self, name) is None}

    def _iter_layers(self, pairs: Pairs, x: Array) -> Iterator[_Layer]:
        """Yield the input layer for features `x`, and then each hidden layer."""
        compute_expectation, variance_offset = _ACTIVATIONS[self.activation]
        product, product_backward = pairs.inner_product(x)
        layer = _Layer(
            product,
            compute_squared_column_norms(x),
            lambda G, g: (product_backward(G) + 2 * g * x, g),
        )
        for _ in range(self.depth):
            yield layer
            K, diagonal = (self.weight_variance * part + self.bias_variance for part in layer[:2])
            std = np.sqrt(diagonal + variance_offset)
            S, S_backward = pairs.inner_product(std[None])
            product, derivatives = compute_expectation(K, S)
            square, diagonal_derivatives = compute_expectation(diagonal, diagonal + variance_offset)
            layer = _Layer(
                product,
                square,
                partial(
                    _backpropagate_activation, derivatives, diagonal_derivatives, S_backward, std
                ),
            )
        yield layer

    def evaluate(self, pairs: Pairs) -> tuple[Array, Backward]:
        x = pairs.points[self.selection]
        input_scale = as_column(1.0 if self.scale is None else self.scale, x) * math.sqrt(len(x))
        x = x - as_column(0.0 if self.centre is None else self.centre, x)
        x *= 1 / input_scale
        [last_layer] = deque(self._iter_layers(pairs, x), maxlen=1)
        value = self.weight_variance * last_layer.product + self.bias_variance

        def backward(G: Array) -> Array:
            # Recompute the layers, so that the forward pass need not store them.
            grad_weight, grad_bias, grad_variance = 0.0, 0.0, sum_products(G, value)
            G, g = self.variance * G, np.zeros_like(x[0])
            for layer in reversed(list(self._iter_layers(pairs, x))):
                grad_weight += sum_products(G, layer.product) + sum_products(g, layer.square)
                grad_bias += to_scalar(G.sum()) + to_scalar(g.sum())
                G, g = layer.backward(self.weight_variance * G, self.weight_variance * g)
            if pairs.input_gradient is not None:
                pairs.input_gradient[self.selection] += G / input_scale
            return np.hstack([grad_weight, grad_bias, grad_variance])

        return self.variance * value, backward

    def typical(self, scales: Scales) -> dict[str, Typical]:
        # The critical variance preserves activation norms. Deep networks overflow far from it.
        bound_factor = 10 ** min(2.0, 10 / self.depth)
        critical_variance = 2.0 if self.activation == "relu" else 1.5
        return {
            "weight_variance": Typical(critical_variance, 1 / bound_factor, bound_factor, 1.0),
            "bias_variance": Typical(0.1, 1e-5, 1e3, 2.0),
            "variance": Typical(scales.variance),
        }


def _backpropagate_activation(
    derivatives: DeferredDerivatives,
    diagonal_derivatives: DeferredDerivatives,
    S_backward: Backward,
    std: Array,
    G: Array,
    g: Array,
) -> tuple[Array, Array]:
    """Map gradients `G` and `g` in a layer's product and square to its pre-activation ones."""
    (grad_K, grad_S), (diagonal_grad_K, diagonal_grad_S) = derivatives(), diagonal_derivatives()
    return G * grad_K, g * (diagonal_grad_K + diagonal_grad_S) + S_backward(G * grad_S)[0] / (
        2 * std
    )
