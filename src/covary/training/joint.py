"""Jointly optimise the collapsed bound over a model's parameters and its inducing points."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from covary.compute import Array
from covary.core.parameters import ParameterSpace, Parametrised, Scales, Typical
from covary.gp import GP
from covary.inference.inducing import CollapsedBound
from covary.training.context import FitContext
from covary.training.optimize import Candidate, optimize_parameters

_TOLERANCE = 1e-3  # With moving points, the optimiser underestimates the remaining gain.


class _GPWithDisplacements(Parametrised):
    """A GP, with the displacement of each coordinate of each inducing point as a parameter."""

    learnable = ("displacements",)
    domains: ClassVar = {"displacements": (-math.inf, math.inf)}
    gp: GP
    displacements: Array

    def typical(self, scales: Scales) -> dict[str, Typical]:
        # One point affects the bound less than a global parameter does, so its scale is larger.
        count = len(self.displacements) // len(scales.std)
        return {
            "displacements": Typical(0.0, unit=np.tile(scales.std * math.sqrt(count) / 2, count))
        }

    def iter_leaves(self, scales: Scales) -> Iterator[tuple[Parametrised, Scales]]:
        yield from self.gp.iter_leaves(scales)
        yield self, scales

    def replace_parameters(self, changes: Iterator[dict[str, Any]]) -> Self:
        return self.replace(gp=self.gp.replace_parameters(changes), **next(changes))


def optimize_with_points(
    start: Candidate, bound: CollapsedBound, scales: Scales, context: FitContext
) -> tuple[Candidate, Array]:
    """Return the best parameters, and the optimised inducing points."""

    def compute_points(joint: _GPWithDisplacements) -> Array:
        return np.asarray(bound.Z + joint.displacements.reshape(bound.Z.shape))

    def objective(joint: _GPWithDisplacements) -> tuple[float, Array]:
        value, grad_parameters, grad_points = bound.evaluate(joint.gp, compute_points(joint))
        return value, np.append(grad_parameters, grad_points)

    zero_displacements = np.zeros(bound.Z.size)
    space = ParameterSpace(_GPWithDisplacements(start.template, zero_displacements), scales)
    initial = Candidate(space, np.append(start.theta, zero_displacements))
    best = optimize_parameters(
        initial, objective, context, _TOLERANCE, stage="Learning inducing points"
    )
    theta = best.theta[: start.theta.size]
    Z = compute_points(space.build_model(best.theta))
    best = replace(best, space=start.space, optimized_theta=theta, curvature=None)
    return replace(best, row_count=len(bound.data)), Z
