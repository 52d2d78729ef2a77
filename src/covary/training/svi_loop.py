"""The SVGP training loop: step size schedule, stopping rule and checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from covary.compute import Array
from covary.compute.dispatch import is_device_active
from covary.compute.factor import NotPositiveDefiniteError
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference import SVGP
from covary.inference.optimum import optimize_q
from covary.inference.variational import InducingPoints
from covary.training.adam import Adam
from covary.training.checkpoint import Entry, restore_rng, serialize_rng
from covary.training.context import FitContext
from covary.training.svi import State, Stepper

_MONITOR_ROWS = 16_384  # With high noise, fewer rows cannot detect a slow improvement.
_MIN_CHECKS, _STEPS_PER_CHECK, _ROWS_PER_CHECK = 6, 50, 100_000
# Noise in q lowers the ELBO in proportion to the number of inducing points, which would bias the
# kernel towards long lengthscales.
_AVERAGED_ROWS_PER_POINT = 100


def _compute_improvement(checks: list[float]) -> float:
    """Return the mean of the last third of `checks`, minus the mean of the preceding third.

    The window grows with the number of checks, so slower improvements become detectable.
    """
    if len(checks) < _MIN_CHECKS:
        return np.inf
    third = len(checks) // 3
    return float(np.mean(checks[-third:]) - np.mean(checks[-2 * third : -third]))


@dataclass
class SVILoop:
    """Convergence is measured on the fixed sample `monitor`, which reduces the variance."""

    settings: SVGP
    stepper: Stepper
    data: Dataset
    context: FitContext
    tolerance: float
    history: list[float] = field(default_factory=list)
    converged: bool | None = None
    best: tuple[float, State] = field(init=False)

    def __post_init__(self) -> None:
        self.monitor = self.data.sample(_MONITOR_ROWS, self.context.rng)

    def evaluate_and_track_best(self, state: State) -> float:
        bound = float(self.stepper.evaluate(state, self.monitor, gradient=False)[0])
        if not hasattr(self, "best") or bound > self.best[0]:
            self.best = bound, state
        return bound

    def initialize_state(self, theta: Array, gp: GP, points: InducingPoints) -> State:
        """Return a state whose q is the optimum for a sample, weighted up to all the rows."""
        sample = self.data.sample(10 * len(points.Z), self.context.rng)
        q = optimize_q(points, gp.likelihood, sample, tolerance=3.0)[0]
        q = q.compute_weighted_sum(len(self.data) / len(sample), q, 0.0)
        adam = Adam(self.settings.momentum)
        state = State(theta, points, gp, q, adam, adam)
        self.evaluate_and_track_best(state)
        return state

    def run_steps(self, state: State, steps: int) -> State:
        """Train at the full rate until the ELBO plateaus or for half of `steps`; then anneal."""
        settings, n = self.settings, len(self.data)
        batch_size, stage = (
            settings.get_batch_size(m := len(state.points.Z)),
            f"Training {m:,} points",
        )
        natural_step = settings.natural_step or min(1.0, max(0.15, batch_size / n))
        steady_step = min(natural_step, batch_size / min(n, _AVERAGED_ROWS_PER_POINT * m))
        min_interval = max(
            _STEPS_PER_CHECK, min(_ROWS_PER_CHECK, 3 * n) // batch_size, round(1 / steady_step)
        )
        interval = max(20, min(steps // 16, min_interval))
        checks: list[float] = []
        step, max_steps, anneal_from, damping = 0, steps, steps // 2, 1.0
        if saved := (entry := self.context.checkpoint.open_entry()).saved:
            state = self._restore_checkpoint(saved)
            checks = saved["checks"].tolist()
            damping = float(saved["damping"])
            step, steps, anneal_from = saved["place"].tolist()
        while True:
            is_finished = step >= steps or self.context.stop.requested
            if step % (4 * interval) == 0 or step == steps:
                state = self._write_checkpoint(
                    entry, state, checks=checks, damping=damping, place=(step, steps, anneal_from)
                )
                state = self._ensure_precision(state)
            if is_finished:
                self.converged = steps <= step < max_steps
                return self.to_host(self._restore_best_if_diverged(state))
            rate = damping * min(1.0, (steps - step) / (steps - anneal_from))
            # q's step decays to `steady_step`, and the learning rate warms up in the meantime.
            q_step = min(natural_step, max(3 / (step + 1), steady_step))
            rate *= min(steady_step / q_step, (step + 1) / 10)
            # q's final step is small enough to average over many batches.
            q_annealing = max(
                (steps - step) / (steps - anneal_from), batch_size / n, 20 / natural_step / steps
            )
            try:
                bound, state = self.stepper.take_step(
                    state,
                    self.data.sample_batch(batch_size, self.context.rng),
                    q_step * min(damping, q_annealing),
                    settings.learning_rate * rate,
                )
                self.history.append(bound)
            except NotPositiveDefiniteError:
                damping /= 2
                self.context.add_note(
                    "Repaired an indefinite covariance of q(u) by halving the step size."
                )
            step += 1
            self.context.progress(stage, step, steps)
            if step % interval == 0:
                checks.append(self.evaluate_and_track_best(state) / n)
                if (
                    self.tolerance
                    and _compute_improvement(checks) < self.tolerance
                    and step < anneal_from
                ):
                    anneal_from, steps = step, step + step // 2

    def to_host(self, state: State) -> State:
        """Return the state with its parameters in host memory, as a fitted model requires."""
        return self._deserialize_state(state.to_arrays()) if is_device_active() else state

    def _deserialize_state(self, arrays: Mapping[str, Any]) -> State:
        return State.from_arrays(arrays, self.stepper.space, self.stepper.learning)

    def _write_checkpoint(self, entry: Entry, state: State, **loop_state: Any) -> State:
        """Write a checkpoint and return the state read from it, so a resumed fit is identical."""
        arrays = state.to_arrays()
        best = {f"best {name}": array for name, array in self.best[1].to_arrays().items()}
        entry.write(
            **arrays,
            **best,
            **loop_state,
            bound=self.best[0],
            history=self.history,
            rng=serialize_rng(self.context.rng),
        )
        return self._deserialize_state(arrays)

    def _restore_checkpoint(self, saved: Mapping[str, Array]) -> State:
        best = {
            name.removeprefix("best "): a for name, a in saved.items() if name.startswith("best ")
        }
        self.best = (float(saved["bound"]), self._deserialize_state(best))
        self.history = saved["history"].tolist()
        restore_rng(self.context.rng, saved["rng"])
        return self._deserialize_state(saved)

    def _restore_best_if_diverged(self, state: State) -> State:
        bound, (best_bound, best) = self.evaluate_and_track_best(state), self.best
        if len(best.points.Z) < len(state.points.Z) or bound > best_bound - 0.1 * len(self.data):
            return state
        self.context.add_note(
            "Repaired diverged training by restoring the state with the best ELBO."
        )
        return self._deserialize_state(best.to_arrays())

    def _ensure_precision(self, state: State) -> State:
        """Switch permanently to float64 if float32's ELBO or gradient on a batch is inaccurate."""
        old_points = state.points
        if self.settings.precision != "auto" or old_points.dtype == "float64":
            return state
        points = InducingPoints(
            state.gp, old_points.Z, trainable=old_points.trainable, min_jitter=old_points.jitter
        )
        double, batch = replace(state, points=points), self.monitor[:512]
        approximate, exact = (
            self.stepper.evaluate(s, batch, gradient=True)[1] for s in (state, double)
        )
        error, gradient_norm = (
            np.linalg.norm(self.stepper.space.apply_chain_rule(state.theta, np.asarray(gradient)))
            for gradient in (
                approximate.grad_parameters - exact.grad_parameters,
                exact.grad_parameters,
            )
        )
        # Bounding `jitter_variance` keeps float32's larger jitter from being fitted as noise.
        jitter_variance = (
            old_points.jitter
            * old_points.kernel.compute_diagonal(old_points.Z).max()
            * old_points.compute_explained_trace(exact.target.precision[:1])
        )
        is_accurate = (
            abs(approximate.value - exact.value) < 2e-4 * len(batch)
            and error <= 0.05 * gradient_norm
        )
        prior_variance = old_points.kernel.compute_diagonal(batch.X).sum()
        return state if is_accurate and jitter_variance < 2e-3 * prior_variance else double
