"""A mean that is monotone in some inputs everywhere, by construction."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy import special

from covary.calibration.regression import build_spline_basis
from covary.compute import Array
from covary.compute.threads import map_parallel, split_rows
from covary.core.target_transform import TargetTransform
from covary.kernels.random_features import generate_white_noise

_ROWS_PER_BLOCK = 1024
_LINEAR_RANGE = 3.0  # In ranges of the rows, beyond which a trend is logarithmic.
_MIN_PROBABILITY = 1e-9
_SECANT_STEPS = 12


class MeanModel(Protocol):
    def predict(self, X: Array) -> Array: ...


class Factors(NamedTuple):
    """(rows, ·) values: `curves` and `ramps` are increasing, and `gates` are not negative."""

    curves: Array
    ramps: Array
    gates: Array


@dataclass(frozen=True)
class MonotoneBasis:
    """Functions that never fall as signs · X[:, columns] rises.

    They are ramps and outer trends in each such input; coarse ramps times functions of another
    input; and products of two coarse ramps, which reinforce or substitute for each other.

    Attributes
    ----------
    knots, coarse_knots : for each of `columns`, and for the first few, of the signed input.
    gate_columns, gate_knots : other inputs; and each one's spline knots, or its category codes.
    is_categorical : for each of `gate_columns`.
    """

    columns: Array
    signs: Array
    knots: list[Array]
    coarse_knots: list[Array]
    gate_columns: Array
    gate_knots: list[Array]
    is_categorical: Array

    def _compute_factors(self, X: Array) -> Factors:
        signed = (X[:, self.columns] * self.signs).T
        curves = list(map(_compute_curves, signed, self.knots, strict=True))
        gates = [np.empty((len(X), 0))]
        for x, knots, is_code in zip(
            X.T[self.gate_columns], self.gate_knots, self.is_categorical, strict=True
        ):
            is_equal = x[:, None] == knots
            gates += [is_equal, ~is_equal] if is_code else [build_spline_basis(x, knots)]
        ramps = list(map(_compute_ramps, signed, self.coarse_knots, strict=False))
        return Factors(np.hstack(curves), np.hstack(ramps), np.hstack(gates))

    def build_design(self, X: Array) -> Array:
        """Return the (rows, functions) values."""
        curves, ramps, gates = self._compute_factors(X)
        first, second = np.triu_indices(ramps.shape[1], 1)
        gated = (ramps[:, :, None] * gates[:, None]).reshape(len(X), -1)
        reinforcing = ramps[:, first] * ramps[:, second]
        substituting = -(1 - ramps[:, first]) * (1 - ramps[:, second])
        return np.hstack([curves, gated, reinforcing, substituting])

    def evaluate_sum(self, X: Array, weights: Array) -> Array:
        blocks = split_rows(len(X), _ROWS_PER_BLOCK)
        return np.concatenate(
            map_parallel(lambda rows: np.vecdot(self.build_design(X[rows]), weights), blocks)
        )


def _compute_curves(x: Array, knots: Array) -> Array:
    """Return the ramps between `knots`, and a trend beyond each end."""
    beyond = np.column_stack([np.minimum(x - knots[0], 0), np.maximum(x - knots[-1], 0)])
    trends = _LINEAR_RANGE * np.arcsinh(beyond / (_LINEAR_RANGE * (np.ptp(knots) or np.inf)))
    return np.hstack([_compute_ramps(x, knots), trends])


def _compute_ramps(x: Array, knots: Array) -> Array:
    """Return a column for each interval between `knots`, which rises from 0 to 1 across it."""
    return np.asarray(np.clip((x[:, None] - knots[:-1]) / np.diff(knots), 0, 1))


@dataclass(frozen=True)
class Link:
    """An increasing map of a mean: a target's `transform`, or else the log odds."""

    transform: TargetTransform | None

    def __call__(self, mean: Array) -> Array:
        if self.transform:
            return self.transform(mean)
        return np.asarray(special.logit(np.clip(mean, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)))

    def apply_inverse(self, values: Array) -> Array:
        if self.transform:
            return self.transform.clip_to_bounds(self.transform.apply_inverse(values))
        return np.asarray(special.expit(values))


@dataclass(frozen=True)
class MonotoneMean:
    """link⁻¹(basis(x) · weights + remainder(x)), where no weight is negative.

    `remainder` is a GP of the other inputs, or a constant. It reads the mask `is_hidden` as 0.
    """

    link: Link
    basis: MonotoneBasis
    weights: Array
    is_hidden: Array
    remainder: MeanModel | float

    def __call__(self, X: Array) -> Array:
        """Return the (rows,) mean; for two classes, the second one's probability."""
        values = self.basis.evaluate_sum(X, self.weights)
        if isinstance(self.remainder, float):
            return self.link.apply_inverse(values + self.remainder)
        # Equal rows share one prediction, as float32 could round theirs differently.
        visible = np.where(self.is_hidden, 0.0, X)
        keys = generate_white_noise(visible, np.zeros(1, dtype=np.uint64))[:, 0]
        _, first, indices = np.unique(keys, return_index=True, return_inverse=True)
        return self.link.apply_inverse(values + self.remainder.predict(visible[first])[indices, 0])

    def find_shift(
        self, target: Array, compute_mean: Callable[[Array], Array], scale: float
    ) -> Array:
        """Solve compute_mean(shift) = target by the secant method. `scale` is a typical shift."""
        goal, shift = self.link(target), np.zeros(len(target))
        error, step = self.link(compute_mean(shift)) - goal, np.full(len(target), 0.01 * scale)
        for _ in range(_SECANT_STEPS):
            new_error = self.link(compute_mean(shift + step)) - goal
            slope = (new_error - error) / np.where(step == 0, 1.0, step)
            is_better = np.abs(new_error) < np.abs(error)
            shift, error = shift + is_better * step, np.where(is_better, new_error, error)
            step = np.divide(-error, slope, out=-np.sign(error) * scale, where=slope > 0)
            step = np.where(np.abs(step) > 1e-9 * scale, np.clip(step, -4 * scale, 4 * scale), 0.0)
            if not step.any():
                break
        return shift
