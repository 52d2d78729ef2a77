"""A finite-difference check of a kernel's analytic gradients."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from covary.compute import Array
from covary.compute.pairs import Cross
from covary.core.parameters import ParameterSpace, Scales
from covary.kernels.base import Kernel


def compute_finite_differences(
    function: Callable[[Array], float], point: Array, step: float = 1e-6
) -> Array:
    """Return the gradient of `function` at `point`, by central differences of size `step`."""
    steps = step * np.eye(point.size).reshape(point.size, *point.shape)
    derivatives = [(function(point + s) - function(point - s)) / (2 * step) for s in steps]
    return np.reshape(derivatives, point.shape)


def check_gradients(kernel: Kernel, X: ArrayLike | None = None, tolerance: float = 1e-5) -> float:
    """Compare a kernel's gradients, in its free parameters and its inputs, with finite differences.

    Parameters
    ----------
    X : (rows, columns) array, optional
        Representative inputs; by default 12 random rows, with as many columns as the kernel needs.

    Returns
    -------
    The largest error, relative to the largest gradient. Above `tolerance`, an AssertionError
    names the incorrect gradient.
    """
    rng = np.random.default_rng(0)
    points = (
        rng.normal(size=(12, _infer_column_count(kernel))) if X is None else np.asarray(X, float)
    )
    A, B = points[::2], points[1::2]
    G = rng.normal(size=(len(A), len(B)))
    scales = Scales.from_data(points, 1.0)
    space = ParameterSpace(kernel.bind_columns(points.shape[1]), scales)

    def compute_objective(theta: Array, shift: Array | float = 0.0) -> float:
        return float(
            (G * space.build_model(theta).evaluate(Cross(A + shift * scales.std, B))[0]).sum()
        )

    pairs = Cross(A, B, track_inputs=True)
    grad_theta = space.apply_chain_rule(space.start, space.build_model().evaluate(pairs)[1](G))
    assert pairs.input_gradient is not None
    comparisons = {
        "parameters": (grad_theta, compute_finite_differences(compute_objective, space.start)),
        "inputs": (
            pairs.split_sides(pairs.input_gradient)[0].T * scales.std,
            compute_finite_differences(
                lambda shift: compute_objective(space.start, shift), np.zeros_like(A)
            ),
        ),
    }
    max_error = 0.0
    for name, (analytic, numerical) in comparisons.items():
        error = np.abs(analytic - numerical).max(initial=0) / np.abs(numerical).max(initial=1e-9)
        if not error <= tolerance:
            raise AssertionError(
                f"{type(kernel).__name__}: the gradient in the {name} has relative error "
                f"{error:.2g}, above tolerance={tolerance:g}; the kernel gives "
                f"{analytic.ravel()[:6]}, and finite differences give {numerical.ravel()[:6]}"
            )
        max_error = max(max_error, float(error))
    return max_error


def _infer_column_count(kernel: Kernel) -> int:
    terms = kernel.get_terms()
    per_column_values = [
        getattr(t, name) for t in terms if t.columns is None for name in t.per_column
    ]
    max_index = max((int(np.max(t.columns)) for t in terms if t.columns is not None), default=0)
    return next(
        (len(value) for value in per_column_values if np.ndim(value)), max(3, max_index + 1)
    )
