"""Quasi-Newton estimates of an objective's negative Hessian (Nocedal and Wright, chapters 6, 7)."""

from dataclasses import dataclass

import numpy as np

from covary.compute import Array

_MAX_DENSE_PARAMETERS = 280  # A dense estimate's solves are cubic.
_MAX_PAIRS = 20


@dataclass(frozen=True)
class BFGS:
    """A dense estimate. `values` is the (parameters, parameters) matrix."""

    values: Array

    def scale_hessian(self, factor: float) -> BFGS:
        return BFGS(self.values * factor)

    def compute_step(self, gradient: Array, free: Array) -> Array:
        """Return the Newton step in the parameters that are `free`."""
        step = np.zeros_like(gradient)
        step[free] = np.linalg.solve(self.values[np.ix_(free, free)], gradient[free])
        return step

    def add_pair(self, step: Array, gradient_change: Array, *, is_first: bool = False) -> BFGS:
        """Return the updated estimate. `gradient_change` is the gradient's decrease over `step`."""
        B, product = self.values, step @ gradient_change
        # BFGS is slow to lower a curvature that is too high, so the whole estimate is rescaled.
        ratio = gradient_change @ np.linalg.solve(B, gradient_change) / product
        if is_first or ratio < 1:
            B = B * ratio
        predicted_change = B @ step
        B = (
            B
            - np.outer(predicted_change, predicted_change) / (step @ predicted_change)
            + np.outer(gradient_change, gradient_change) / product
        )
        return BFGS(B + 1e-10 * B.trace() * np.eye(len(step)))


@dataclass(frozen=True)
class LBFGS:
    """`values` is (pairs, 2, parameters): the latest steps, each with its change in gradient."""

    values: Array

    def scale_hessian(self, factor: float) -> LBFGS:
        return LBFGS(self.values * [[1.0], [factor]])

    def compute_step(self, gradient: Array, free: Array) -> Array:
        """Return the step by the two-loop recursion, restricted to the `free` parameters."""
        pairs = [(s, y) for s, y in self.values * free if is_concave(s, y)]
        step, weights = gradient * free, []
        for s, y in reversed(pairs):
            weights.append(s @ step / (s @ y))
            step = step - weights[-1] * y
        s, y = pairs[-1] if pairs else self.values[-1]
        step = step * (s @ y) / (y @ y)
        for (s, y), weight in zip(pairs, reversed(weights), strict=True):
            step = step + (weight - y @ step / (s @ y)) * s
        return np.asarray(step)

    def add_pair(self, step: Array, gradient_change: Array) -> LBFGS:
        return LBFGS(np.concatenate([self.values[1 - _MAX_PAIRS :], [[step, gradient_change]]]))


Curvature = BFGS | LBFGS


def is_concave(step: Array, gradient_change: Array) -> bool:
    return bool(
        step @ gradient_change > 1e-8 * np.linalg.norm(step) * np.linalg.norm(gradient_change)
    )


def restore_curvature(values: Array) -> Curvature:
    return BFGS(values) if values.ndim == 2 else LBFGS(values)


def update_curvature(
    curvature: Curvature | None, step: Array, gradient_change: Array, widths: Array
) -> Curvature | None:
    """Update `curvature`, or if it is None initialise it for steps proportional to `widths`."""
    if not is_concave(step, gradient_change):
        return curvature and curvature.scale_hessian(0.5)
    if curvature:
        return curvature.add_pair(step, gradient_change)
    if len(step) > _MAX_DENSE_PARAMETERS:
        return LBFGS(np.array([[step, gradient_change]]))
    return BFGS(np.diag(widths**-2)).add_pair(step, gradient_change, is_first=True)
