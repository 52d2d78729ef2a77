"""Compiled element-wise functions. Without AVX-512, NumPy's float64 ones are not vectorised."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from covary.compute import Array, formulas
from covary.compute.blocks import TILE_BYTES
from covary.compute.compiling import build_compiler
from covary.compute.formulas import evaluate_polynomial
from covary.compute.simd import define_tile_function, load_prefix, store_prefix

_compile = build_compiler("contract", allocates=False, is_simd=True)

# On [0, 1], arccos x is √(1 − x) times a smooth function, here a polynomial in 2x − 1.
_chebyshev: Any = np.polynomial.chebyshev
_CHEBYSHEV_COEFFICIENTS = _chebyshev.chebinterpolate(
    lambda u: np.arccos((u + 1) / 2) / np.sqrt((1 - u) / 2), 17
)
_ARCCOS_COEFFICIENTS = _chebyshev.cheb2poly(_CHEBYSHEV_COEFFICIENTS).tolist()


def _approximate_arccos(x: Any) -> Any:
    angle = evaluate_polynomial(_ARCCOS_COEFFICIENTS, 2 * abs(x) - 1) * np.sqrt(1 - abs(x))
    return np.where(x >= 0, angle, math.pi - angle)


def _compute_relu_product(K: Any, S: Any) -> Any:
    cos = np.maximum(np.minimum(K / S, 1.0), -1.0)
    return (K * _approximate_arccos(-cos) + S * np.sqrt(1 - cos * cos)) * (0.5 / math.pi)


_decay_tile = define_tile_function(formulas.compute_decay)
_arccos_tile = define_tile_function(_approximate_arccos)
_relu_product_tile = define_tile_function(_compute_relu_product)


@_compile
def _fill_decay(x: Array, out: Array) -> None:
    for i in range(0, len(x), TILE_BYTES // x.itemsize):
        store_prefix(out, (i,), _decay_tile((load_prefix(x, (i,), len(x) - i),)), len(x) - i)


@_compile
def _fill_arccos(x: Array, out: Array) -> None:
    for i in range(0, len(x), TILE_BYTES // x.itemsize):
        store_prefix(out, (i,), _arccos_tile((load_prefix(x, (i,), len(x) - i),)), len(x) - i)


@_compile
def _fill_relu_product(K: Array, S: Array, out: Array) -> None:
    for i in range(0, len(K), TILE_BYTES // K.itemsize):
        tiles = load_prefix(K, (i,), len(K) - i), load_prefix(S, (i,), len(K) - i)
        store_prefix(out, (i,), _relu_product_tile(tiles), len(K) - i)


def _apply_formula(formula: Callable[..., Any], fill: Callable[..., None], *arrays: Array) -> Array:
    """The `arrays` have one shape and one precision."""
    if type(arrays[0]) is not np.ndarray:
        return formula(*arrays)  # type: ignore[no-any-return]
    out = np.empty(arrays[0].shape, arrays[0].dtype)
    fill(*(np.ravel(array).astype(out.dtype, copy=False) for array in arrays), out.reshape(-1))
    return out


def compute_decay(exponent: Array) -> Array:
    """Return `formulas.compute_decay`."""
    return _apply_formula(formulas.compute_decay, _fill_decay, exponent)


def compute_arccos(x: Array) -> Array:
    return _apply_formula(np.arccos, _fill_arccos, x)


def compute_relu_product(K: Array, S: Array) -> Array:
    """Return (K (π − θ) + S sin θ) / 2π, where cos θ = K / S."""
    return _apply_formula(_compute_relu_product, _fill_relu_product, K, S)
