"""The stochastic learner: variational inference for a normal posterior over many parameters.

Each step evaluates the gradient at antithetic pairs of draws, in parallel. Parameters that the
rows do not determine keep a wide posterior, and so cannot fit the noise.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from covary.compute import Array
from covary.compute.factor import NotPositiveDefiniteError
from covary.compute.threads import map_parallel
from covary.training.adam import Adam
from covary.training.checkpoint import restore_rng, serialize_rng
from covary.training.context import FitContext
from covary.training.optimize import Objective

# A source of objectives keeps no state but the generator's past a round, so checkpoints fall there.
STEPS_PER_ROUND = 12
_MEAN_RATE, _LOG_STD_RATE = 0.18, 0.15
_MOMENTUM, _MEMORY = 0.7, 0.95
_INITIAL_STD = 0.3  # As a fraction of the prior's standard deviation, or of 1 if that is less.
_AVERAGED_FRACTION = 0.3  # Of the steps; the mean of those last iterates is the result.
_WINDOW = 8  # Steps whose median objective measures progress.
_MIN_STEPS_TO_EXTEND = 25  # Before it, nearly every fit is still gaining fast.


@dataclass(frozen=True)
class NormalPosterior:
    """Independent normals. `history` is the objective at each step."""

    mean: Array
    std: Array
    history: tuple[float, ...] = ()
    is_finished: bool = True


@dataclass
class _State:
    """Everything that a step changes."""

    mean: Array
    log_std: Array
    step_count: int
    step: int = 0
    history: list[float] = field(default_factory=list)
    iterate_sum: Array | float = 0.0
    iterate_count: int = 0
    mean_adam: Adam = field(default_factory=lambda: Adam(_MOMENTUM, _MEMORY))
    std_adam: Adam = field(default_factory=lambda: Adam(_MOMENTUM, _MEMORY))

    def to_arrays(self) -> dict[str, Any]:
        arrays = vars(self).copy()
        for name in ("mean_adam", "std_adam"):
            adam = arrays.pop(name)
            arrays[name] = np.broadcast_arrays(adam.first, adam.second)
        return arrays

    @classmethod
    def from_arrays(cls, saved: Mapping[str, Array]) -> _State:
        history = saved["history"].tolist()
        mean_adam, std_adam = (
            Adam(_MOMENTUM, _MEMORY, saved[name][0], saved[name][1], len(history))
            for name in ("mean_adam", "std_adam")
        )
        return cls(
            saved["mean"],
            saved["log_std"],
            int(saved["step_count"]),
            int(saved["step"]),
            history,
            saved["iterate_sum"],
            int(saved["iterate_count"]),
            mean_adam,
            std_adam,
        )


def _evaluate_draw(draw: tuple[Objective, Array]) -> tuple[float, Array]:
    objective, effects = draw
    try:
        return objective(effects)
    except NotPositiveDefiniteError:
        return np.nan, effects


def _compute_recent_gain(history: list[float]) -> float:
    """Return the objective's rise per step, between the last two windows."""
    if len(history) < 2 * _WINDOW:
        return 0.0
    earlier, later = np.median(np.reshape(history[-2 * _WINDOW :], (2, -1)), axis=1)
    return float(later - earlier) / _WINDOW


def fit_normal(
    draw_objective: Callable[[Array, int], Objective],
    prior_std: Array,
    step_count: int,
    context: FitContext,
    *,
    at_mode: bool = False,
    max_step_count: int = 0,
    tolerance: float = np.inf,
    pair_count: int = 1,
) -> NormalPosterior:
    """The prior's mean is zero. `draw_objective` takes the posterior's mean and a draw's index.

    With `at_mode`, gradients are taken at the mean itself, which converges to the mode.
    If a step still gains more than `tolerance` halfway, learning continues to `max_step_count`.
    Each step averages `pair_count` pairs of draws.
    """
    log_std = np.log(_INITIAL_STD * np.minimum(prior_std, 1))
    state = _State(np.zeros(len(prior_std)), log_std, step_count)
    step_sizes, prior_precision = _MEAN_RATE * np.minimum(2 * prior_std, 1.5), prior_std**-2.0
    extension_step = max(step_count // 2, _MIN_STEPS_TO_EXTEND)
    if saved := (entry := context.checkpoint.open_entry()).saved:
        state = _State.from_arrays(saved)
        restore_rng(context.rng, saved["rng"])

    def take_step() -> None:
        mean, std = state.mean, np.exp(state.log_std)
        deviations = std * context.rng.standard_normal((pair_count, len(mean)))
        deviations = np.concatenate([deviations, -deviations])
        draws = [
            (draw_objective(mean, index), mean if at_mode else mean + deviation)
            for index, deviation in enumerate(deviations, state.step * len(deviations))
        ]
        values, gradients = zip(*map_parallel(_evaluate_draw, draws), strict=True)
        value, gradient = sum(values) / len(draws), np.mean(gradients, axis=0)
        if not math.isfinite(value + gradient.sum()):
            context.add_note("Repaired a bad step of the optimiser by skipping it.")
            return
        state.history.append(value)
        grad_log_std = (np.array(gradients) * deviations).mean(axis=0)
        grad_log_std += 1 - std * std * prior_precision
        state.std_adam = state.std_adam.accumulate_gradient(grad_log_std)
        state.mean_adam = state.mean_adam.accumulate_gradient(gradient - mean * prior_precision)
        state.log_std = state.log_std + _LOG_STD_RATE * state.std_adam.direction
        decay = min(1.0, 2.1 - 2 * state.step / state.step_count)
        state.mean = mean + decay * step_sizes * state.mean_adam.direction
        if state.step >= (1 - _AVERAGED_FRACTION) * state.step_count:
            state.iterate_sum, state.iterate_count = (
                state.iterate_sum + state.mean,
                state.iterate_count + 1,
            )

    with context.stop.run_optional():
        while state.step < state.step_count and not context.stop.requested:
            context.progress("Learning parameters", state.step, state.step_count)
            take_step()
            state.step += 1
            if state.step == extension_step and _compute_recent_gain(state.history) > tolerance:
                state.step_count = max(step_count, max_step_count)
            if state.step % STEPS_PER_ROUND == 0 or state.step == state.step_count:
                entry.write(**state.to_arrays(), rng=serialize_rng(context.rng))
    mean = state.iterate_sum / state.iterate_count if state.iterate_count else state.mean
    std = np.zeros(len(prior_std)) if at_mode else np.exp(state.log_std)
    return NormalPosterior(np.asarray(mean), std, tuple(state.history), not context.stop.requested)
