"""Gradients of predictions with respect to the user's columns.

The posterior gives the derivatives of the latent mean and variance. The later steps (a user's mean,
a link, heteroscedastic noise) are cheap but varied, so they use central differences along the
posterior's tangent.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from covary.compute import Array
from covary.core.dataset import to_float_array
from covary.estimators.columns import NumericColumn
from covary.estimators.encoding import Encoding
from covary.inference.posterior import Moments
from covary.io.frames import as_sheet, is_frame
from covary.model.fitted import FittedGP

_STEP = 1e-5  # In lengthscales. The truncation error is _STEP², and the rounding error 1e-11.


def compute_gradients(
    fitted: FittedGP, encoding: Encoding, inputs: Array, latent: bool
) -> tuple[Array, Array]:
    """Return the (rows, columns) gradients of the mean and of the standard deviation."""
    X, posterior, std = fitted.fill_missing(inputs), fitted.posterior, fitted.scales.std
    steps = _STEP * std / np.maximum(fitted.kernel.compute_relevance(std), 1.0)
    steps = np.maximum(steps, 8 * np.spacing(np.abs(X).max(axis=0)))
    moments, (grad_mean, grad_variance) = (
        posterior.predict_moments(X),
        posterior.predict_gradients(X, steps),
    )
    result = np.full((2, len(X), len(encoding.columns)), np.nan)
    for i, (column, input_slice) in enumerate(zip(encoding.columns, encoding.slices, strict=True)):
        if not isinstance(column, NumericColumn):
            continue
        endpoints, step = [], min(steps[input_slice.start], _STEP if column.cycles else np.inf)
        above, below = X[:, input_slice.start] + step, X[:, input_slice.start] - step
        for values in (above, below):
            perturbed, value_slice = (
                X.copy(),
                slice(input_slice.start, input_slice.stop - column.has_missing_indicator),
            )
            perturbed[:, value_slice] = np.column_stack(
                column.encode_values(values, training=False)[: value_slice.stop - input_slice.start]
            )
            delta = (perturbed - X)[:, input_slice]
            mean = moments.mean + (delta * grad_mean[:, input_slice]).sum(axis=1, keepdims=True)
            variance = moments.variance + (delta * grad_variance[:, input_slice]).sum(
                axis=1, keepdims=True
            )
            distribution = fitted.build_distribution(
                fitted.calibrate_moments(
                    perturbed, Moments(mean, np.maximum(variance, 0), moments.roughness)
                )
            )
            response = (
                fitted.predict_response(perturbed)[:, 0] if fitted.monotone else distribution.mean
            )
            endpoints.append(np.stack([response, distribution.std(latent)]))
        result[:, :, i] = (endpoints[0] - endpoints[1]) / (above - below)
    result[:, np.isnan(inputs).any(axis=1)] = np.nan
    return result[0], result[1]


def validate_y_gradient(
    y_gradient: Any, shape: tuple[int, int, int], names: Sequence[str]
) -> Array:
    """Return `y_gradient` as (n_rows, n_columns, n_targets). Align a frame to `names` by name."""
    derivatives = to_float_array(y_gradient)
    frame_names = as_sheet(y_gradient).names if is_frame(y_gradient) else []
    if set(frame_names) & set(names):
        if unknown := set(frame_names) - set(names):
            raise ValueError(f"y_gradient has the column {unknown.pop()!r}, and X does not")
        padded = np.column_stack([derivatives, np.full(len(derivatives), np.nan)])
        derivatives = padded[
            :, [frame_names.index(name) if name in frame_names else -1 for name in names]
        ]
    if derivatives.shape + (1,) * (3 - derivatives.ndim) != shape or np.isinf(derivatives).any():
        expected_shape = shape if shape[2] > 1 else shape[:2]
        raise ValueError(
            f"y_gradient must have shape {expected_shape}, with no infinity; "
            f"its shape is {derivatives.shape}"
        )
    return derivatives.reshape(shape)


def to_input_derivatives(derivatives: Array, encoding: Encoding) -> Array:
    """Convert per-column `derivatives` to shape (n_rows, n_inputs, n_targets)."""
    result = np.full((len(derivatives), len(encoding.inputs), derivatives.shape[2]), np.nan)
    for i, (column, input_slice) in enumerate(zip(encoding.columns, encoding.slices, strict=True)):
        if isinstance(column, NumericColumn) and len(column.inputs) == 1:
            result[:, input_slice.start] = derivatives[:, i]
        elif not np.isnan(derivatives[:, i]).all():
            raise ValueError(
                f"y_gradient has slopes in {column.name!r}, which is not a numeric column "
                "without missing values; set them to NaN"
            )
    return result
