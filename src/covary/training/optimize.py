"""Maximising an objective plus the log prior, over a model's parameters.

The quasi-Newton loop is implemented here so that it can warm-start from a cheaper objective's
curvature, and stop on the gain that its quadratic model predicts. Together these take under half
the evaluations of SciPy's L-BFGS-B, which supports neither.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covary.compute import Array
from covary.compute.factor import NotPositiveDefiniteError
from covary.core.parameters import ParameterSpace, Scales
from covary.gp import GP
from covary.training.context import FitContext
from covary.training.curvature import Curvature, restore_curvature, update_curvature

# Maps a model to a value, and its gradient with respect to all the model's parameters.
Objective = Callable[[Any], tuple[float, Array]]

_MAX_STEP = 1.5  # Per entry of theta. Longer steps move lengthscales to zero-gradient regions.


@dataclass(frozen=True)
class Candidate:
    """A model's structure, with the best parameters found for it so far.

    Attributes
    ----------
    optimized_theta : None while the parameters are at their initial values.
    value : the objective plus the log prior at `optimized_theta`.
    converged : whether the last optimisation met its tolerance; None before the first.
    row_count : the row count of the objective that `curvature` and `history` are from, if known.
    """

    space: ParameterSpace
    optimized_theta: Array | None = None
    value: float = -np.inf
    curvature: Curvature | None = None
    history: tuple[float, ...] = ()
    converged: bool | None = None
    row_count: int | None = None

    @classmethod
    def from_template(cls, template: GP, scales: Scales, initial_gp: GP | None = None) -> Candidate:
        """Initialize from `scales`, or from the parameter values of `initial_gp` if it is given."""
        space = ParameterSpace(template, scales)
        if initial_gp is None:
            return cls(space)
        return cls(space, np.clip(space.extract_theta(initial_gp), space.low, space.high))

    @property
    def theta(self) -> Array:
        return self.space.start if self.optimized_theta is None else self.optimized_theta

    @property
    def gp(self) -> GP:
        gp: GP = self.space.build_model(self.optimized_theta)
        return gp

    @property
    def template(self) -> GP:
        """The model before learning, with parameters unset."""
        assert isinstance(self.space.owner, GP)
        return self.space.owner

    def rescale_curvature(self, row_count: int) -> Candidate:
        """Return the candidate as a start for an objective over `row_count` rows."""
        ratio = row_count / (self.row_count or row_count)
        curvature = self.curvature and self.curvature.scale_hessian(ratio)
        return replace(self, curvature=curvature, row_count=row_count)


def compute_log_posterior(
    space: ParameterSpace, objective: Objective, theta: Array
) -> tuple[float, Array]:
    """Return the objective plus the log prior, and its gradient with respect to `theta`."""
    value, gradient = objective(space.build_model(theta))
    log_prior, grad_prior = space.log_prior(theta)
    return value + log_prior, space.apply_chain_rule(theta, gradient) + grad_prior


def optimize_parameters(
    start: Candidate,
    objective: Objective,
    context: FitContext,
    tolerance: float,
    max_steps: int = 150,
    stage: str = "Learning parameters",
    should_abandon: Callable[[Candidate], bool] = lambda _: False,
) -> Candidate:
    """Iterate until the predicted gain is below `tolerance`, or a stop condition holds.

    The conditions are `max_steps`, `context.stop.requested` and `should_abandon`.
    """
    if saved := (entry := context.checkpoint.open_entry()).saved:
        curvature = restore_curvature(saved["curvature"]) if "curvature" in saved else None
        history, converged = tuple(saved["history"].tolist()), bool(saved["converged"])
        value = float(saved["value"])
        return Candidate(
            start.space, saved.get("theta"), value, curvature, history, converged, start.row_count
        )
    best = replace(start, converged=False)
    if context.stop.requested:
        return best
    with context.stop.run_optional():
        theta = best.space.move_from_prior_tails(best.theta)
        if not np.array_equal(theta, best.theta):
            best = replace(best, optimized_theta=theta)
        value, gradient = compute_log_posterior(best.space, objective, best.theta)
        if not np.isfinite(value + gradient.sum()):
            raise ValueError("the likelihood is not finite at the starting parameters")
        best = replace(best, value=value, history=(value,))
        for step in range(max_steps):
            if should_abandon(best):
                break
            context.progress(stage, step, None)
            direction = _compute_direction(best, gradient)
            predicted_gain = gradient @ direction
            # The first estimates of curvature predict too small a gain.
            if predicted_gain < (tolerance if step >= 3 else tolerance / 100):
                best = replace(best, converged=True)
                break
            accepted = None
            if not context.stop.requested:
                accepted = _search_line(best, objective, direction, gradient, context)
            if accepted is None:
                best = replace(best, converged=bool(predicted_gain < tolerance))
                break
            theta, value, new_gradient = accepted
            differences = theta - best.theta, gradient - new_gradient
            curvature = update_curvature(best.curvature, *differences, best.space.step_scales)
            best = Candidate(
                best.space, theta, value, curvature, (*best.history, value), False, best.row_count
            )
            gradient = new_gradient
    # An objective's warm start must not persist after this call, which a resumed fit may skip.
    getattr(objective, "clear_warm_start", lambda: None)()
    if not context.stop.requested:
        entry.write(
            theta=best.optimized_theta,
            value=best.value,
            curvature=best.curvature and best.curvature.values,
            history=best.history,
            converged=best.converged,
        )
    return best


def _compute_direction(current: Candidate, gradient: Array) -> Array:
    """Return the quasi-Newton step in the parameters that are not at an active bound."""
    free = np.where(
        gradient < 0, current.theta > current.space.low, current.theta < current.space.high
    )
    if current.curvature:
        return current.curvature.compute_step(gradient, free)
    steepest = free * gradient * current.space.step_scales
    return np.asarray(current.space.step_scales * steepest / np.abs(steepest).max(initial=1.0))


def _search_line(
    current: Candidate, objective: Objective, direction: Array, gradient: Array, context: FitContext
) -> tuple[Array, float, Array] | None:
    step_length = min(1.0, _MAX_STEP / np.abs(direction).max())
    for _ in range(6):
        theta = current.theta + step_length * direction
        theta = np.clip(theta, current.space.low, current.space.high)
        try:
            value, new_gradient = compute_log_posterior(current.space, objective, theta)
        except NotPositiveDefiniteError:
            value, new_gradient = np.nan, gradient
        if not np.isfinite(value + new_gradient.sum()):
            context.add_note("Repaired a bad step of the optimiser by shortening it.")
            step_length /= 4
        elif value > current.value:
            return theta, value, new_gradient
        else:  # Backtrack by quadratic interpolation of both values and the initial derivative.
            predicted_gain = step_length * gradient @ direction
            step_length *= max(0.1, predicted_gain / (2 * (predicted_gain + current.value - value)))
    return None
