"""Tracing of a NumPy formula on SIMD values at compile time, which emits its LLVM instructions.

One Python function therefore serves arrays, tensors and compiled loops. Its literals take the
precision of the other operand.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.lib.mixins import NDArrayOperatorsMixin

from covary.compute.formulas import evaluate_polynomial

_LN2_HIGH = 0.693145751953125  # Truncated, so that its product with an exponent is exact.
_LN2_LOW = 1.4286068203094173e-06
_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
}
_INTRINSICS = {"sqrt": "sqrt", "absolute": "fabs", "cos": "cos", "sin": "sin", "rint": "rint"}


def emit_broadcast(builder: Any, scalar: Any, width: int) -> Any:
    """Return an LLVM vector of `width` copies of `scalar`."""
    index = ir.IntType(32)
    empty = ir.VectorType(scalar.type, width)(ir.Undefined)
    first = builder.insert_element(empty, scalar, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, width)(None))


class Traced(NDArrayOperatorsMixin):
    """An LLVM vector of floats or booleans, which NumPy's operators and some ufuncs accept."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("float32" if self.value.type.element == ir.FloatType() else "float64")

    def convert_operand(self, operand: Any) -> Any:
        """Return a number or a traced value as an LLVM vector of this one's type."""
        if isinstance(operand, Traced):
            return operand.value
        return self.value.type([float(operand)] * self.value.type.count)

    def fill_constant(self, number: float) -> Traced:
        return self.wrap_value(self.convert_operand(number))

    def wrap_value(self, value: Any) -> Traced:
        return Traced(self.builder, value)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, out: Any = None) -> Traced:
        name, builder = ufunc.__name__, self.builder
        if name in _COMPOSITES:
            return _COMPOSITES[name](*operands)
        values = [self.convert_operand(operand) for operand in operands]
        if name in _INSTRUCTIONS:
            return self.wrap_value(getattr(builder, _INSTRUCTIONS[name])(*values))
        if name in _COMPARISONS:
            return self.wrap_value(builder.fcmp_ordered(_COMPARISONS[name], *values))
        if name == "negative":
            return self.wrap_value(builder.fneg(*values))
        if name == "bitwise_and":
            return self.wrap_value(builder.and_(*values))
        vector = self.value.type
        symbol = f"llvm.{_INTRINSICS[name]}.v{vector.count}f{8 * self.dtype.itemsize}"
        function = cgutils.get_or_insert_function(  # type: ignore[no-untyped-call]
            builder.module, ir.FunctionType(vector, [vector]), symbol
        )
        return self.wrap_value(builder.call(function, values))

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        """Support `np.where`, with at least one traced branch."""
        if function is not np.where:
            return NotImplemented
        condition, *branches = arguments
        template = next(branch for branch in branches if isinstance(branch, Traced))
        return self.wrap_value(
            self.builder.select(condition.value, *map(template.convert_operand, branches))
        )

    def sum_lanes(self) -> Any:
        """Return the LLVM scalar that is the sum of the lanes."""
        builder, value, index = self.builder, self.value, ir.IntType(32)
        while (half := value.type.count // 2) > 0:
            masks = (ir.VectorType(index, half)([*range(i, i + half)]) for i in (0, half))
            value = builder.fadd(*(builder.shuffle_vector(value, value, mask) for mask in masks))
        return builder.extract_element(value, index(0))

    def build_integers(self, constant: int) -> Any:
        """Return an LLVM vector of copies of `constant`, in integers as wide as the floats."""
        count = self.value.type.count
        return ir.VectorType(ir.IntType(8 * self.dtype.itemsize), count)([constant] * count)

    def cast_to_bits(self) -> Any:
        return self.builder.bitcast(self.value, self.build_integers(0).type)

    def cast_to_floats(self, bits: Any) -> Traced:
        return self.wrap_value(self.builder.bitcast(bits, self.value.type))


def _split_exponential(x: Any) -> tuple[Any, Any]:
    """Return 2^k and exp(r) − 1, where x = k ln 2 + r. exp(x) must be a normal float.

    Adding 1.5 · 2^(mantissa bits) rounds to an integer, and leaves that in the low bits.
    """
    info, builder = np.finfo(x.dtype), x.builder
    shift = 1.5 * 2.0**info.nmant + info.maxexp - 1  # With the exponent's bias.
    shifted = x * (1 / math.log(2)) + shift
    k = shifted - shift
    r = x - k * _LN2_HIGH - k * _LN2_LOW
    degree = 6 if x.dtype == np.float32 else 13
    series = evaluate_polynomial([1 / math.factorial(p) for p in range(1, degree + 1)], r)
    bits = builder.shl(shifted.cast_to_bits(), x.build_integers(info.nmant))
    return x.cast_to_floats(bits), r * series


def _emit_exp(x: Any) -> Any:
    scale, remainder = _split_exponential(x)
    return scale * remainder + scale


def _emit_expm1(x: Any) -> Any:
    scale, remainder = _split_exponential(x)
    return scale * remainder + (scale - 1)


def _emit_log(x: Any) -> Any:
    """For x ≥ 1: log(2^k m) = k ln 2 + 2 atanh((m − 1) / (m + 1)), with √½ ≤ m < √2."""
    builder, mantissa_bits = x.builder, int(np.finfo(x.dtype).nmant)
    bits, width = x.cast_to_bits(), x.build_integers(mantissa_bits)
    sqrt_half = x.fill_constant(math.sqrt(0.5)).cast_to_bits()
    k = builder.lshr(builder.sub(bits, sqrt_half), width)
    m = x.cast_to_floats(builder.sub(bits, builder.shl(k, width)))
    # AVX2 cannot convert 64-bit integers, so k goes into the mantissa of a power of two.
    power = x.fill_constant(2.0**mantissa_bits)
    exponent = x.cast_to_floats(builder.or_(k, power.cast_to_bits())) - power
    s, term_count = (m - 1) / (m + 1), 4 if x.dtype == np.float32 else 10
    series = evaluate_polynomial([2 / (2 * p + 1) for p in range(term_count)], s * s)
    return exponent * math.log(2) + s * series


def _emit_maximum(a: Any, b: Any) -> Any:
    return np.where(a < b, b, a)


def _emit_minimum(a: Any, b: Any) -> Any:
    return np.where(a > b, b, a)


_COMPOSITES: dict[str, Callable[..., Traced]] = {
    "exp": _emit_exp,
    "expm1": _emit_expm1,
    "log": _emit_log,
    "maximum": _emit_maximum,
    "minimum": _emit_minimum,
}
