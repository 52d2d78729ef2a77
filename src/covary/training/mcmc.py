"""Hamiltonian Monte Carlo, with the step size and a dense mass matrix adapted during warm-up."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from covary.compute import Array
from covary.training.context import FitContext

LogDensity = Callable[[Array], tuple[float, Array]]

_WARMUP_WINDOWS = (25, 50, 125, 50)  # The mass matrix is updated after each but the last.
_TARGET_ACCEPTANCE = 0.85
_MAX_LEAPFROG_STEPS = 32


class _Point(NamedTuple):
    position: Array
    value: float
    gradient: Array


def sample(log_density: LogDensity, start: Array, count: int, context: FitContext) -> Array:
    """Return (count, dimensions) successive states of one chain."""
    point = _Point(start, *log_density(start))
    covariance_factor = _compute_laplace_factor(log_density, start)
    if not np.isfinite(point.value):
        raise ValueError("the posterior over parameters is not finite at the fitted values")
    log_step, completed, total = math.log(0.5), 0, sum(_WARMUP_WINDOWS) + count
    for window, length in enumerate((*_WARMUP_WINDOWS, count)):
        states = np.empty((length, len(start)))
        for i in range(length):
            context.progress("Sampling parameters", completed + i, total)
            point, acceptance = _sample_transition(
                log_density, point, covariance_factor, math.exp(log_step), context.rng
            )
            states[i] = point.position
            if window < len(_WARMUP_WINDOWS):
                log_step += (acceptance - _TARGET_ACCEPTANCE) / (1 + i / 5) ** 0.7
        if window < len(_WARMUP_WINDOWS) - 1:
            # Shrink towards the previous covariance, so that a short window keeps full rank.
            centred, weight = states - states.mean(axis=0), 5 * len(start)
            covariance_factor = np.linalg.cholesky(
                (centred.T @ centred + weight * covariance_factor @ covariance_factor.T)
                / (length + weight)
            )
        completed += length
    return states


def _compute_laplace_factor(log_density: LogDensity, position: Array, step: float = 1e-4) -> Array:
    """Return a square root of the Laplace covariance, with its eigenvalues capped at 1."""
    hessian = np.array(
        [
            (log_density(position - s)[1] - log_density(position + s)[1]) / (2 * step)
            for s in step * np.eye(len(position))
        ]
    )
    eigenvalues, eigenvectors = np.linalg.eigh((hessian + hessian.T) / 2)
    return np.asarray(eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), 1.0)))


def _sample_transition(
    log_density: LogDensity,
    start: _Point,
    covariance_factor: Array,
    step: float,
    rng: np.random.Generator,
) -> tuple[_Point, float]:
    """Return the next state, and the probability with which the proposal was accepted."""
    momentum, point = rng.standard_normal(len(covariance_factor)), start
    energy = momentum @ momentum / 2 - start.value
    # For a normal target, integration time π/2 gives an independent state. Jitter avoids cycles.
    step *= rng.uniform(0.7, 1.0)
    for _ in range(min(math.ceil(rng.uniform(1.0, 2.5) / step), _MAX_LEAPFROG_STEPS)):
        momentum = momentum + step / 2 * (point.gradient @ covariance_factor)
        position = point.position + step * (covariance_factor @ momentum)
        point = _Point(position, *log_density(position))
        if not point.value > start.value - 1000:  # The trajectory has diverged.
            return start, 0.0
        momentum = momentum + step / 2 * (point.gradient @ covariance_factor)
    acceptance = math.exp(min(0.0, float(energy - momentum @ momentum / 2 + point.value)))
    return point if rng.random() < acceptance else start, acceptance
