"""One step of stochastic variational inference, and the training state."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from covary.compute import Array
from covary.compute.blocks import should_apply_factors_separately
from covary.compute.dispatch import run_with_deferred_checks, to_device
from covary.compute.threads import run_parallel
from covary.core.dataset import Dataset
from covary.core.parameters import ParameterSpace
from covary.gp import GP
from covary.inference.elbo import ElboTerms, compute_elbo_terms
from covary.inference.variational import InducingPoints, NaturalParameters
from covary.training.adam import Adam


@dataclass(frozen=True, eq=False)
class State:
    """The values that a step updates. It is immutable, so storing the best state needs no copy."""

    theta: Array
    points: InducingPoints
    gp: GP
    q: NaturalParameters
    theta_adam: Adam
    point_adam: Adam

    def to_arrays(self) -> dict[str, Any]:
        """Return the state as a dictionary of NumPy arrays, for checkpoints."""
        points, adams = self.points, {"theta": self.theta_adam, "point": self.point_adam}
        values = {
            "theta": self.theta,
            **{name: getattr(points, name) for name in ("Z", "dtype", "jitter", "trainable")},
            **{name: getattr(self.q, name) for name in ("precision", "shift")},
            **{
                f"{prefix}.{name}": value
                for prefix, adam in adams.items()
                for name, value in vars(adam).items()
            },
        }
        return {name: np.asarray(value) for name, value in values.items()}

    @classmethod
    def from_arrays(cls, saved: Mapping[str, Any], space: ParameterSpace, learning: bool) -> State:
        gp = space.build_model(saved["theta"] if learning else None)
        options: Any = {"trainable": bool(saved["trainable"]), "min_jitter": float(saved["jitter"])}
        points = InducingPoints(gp, saved["Z"], str(saved["dtype"]), **options)

        def restore_adam(prefix: str) -> Adam:
            momentum, memory, first, second, count = (
                saved[f"{prefix}.{f.name}"] for f in fields(Adam)
            )
            # NumPy's powers can round differently from Python's.
            return Adam(float(momentum), float(memory), first, second, int(count))

        return cls(
            saved["theta"],
            points,
            gp,
            NaturalParameters(saved["precision"], saved["shift"]),
            restore_adam("theta"),
            restore_adam("point"),
        )


@dataclass(frozen=True)
class Stepper:
    """Takes steps on minibatches of `n_rows` rows in total.

    `point_scales` scales the inducing points' steps in each column.
    """

    space: ParameterSpace
    n_rows: int
    learning: bool
    point_scales: Array

    def evaluate(self, state: State, batch: Dataset, *, gradient: bool) -> tuple[float, ElboTerms]:
        """Return the minibatch estimate of the ELBO on all rows, and the batch's terms."""
        batch_fraction, likelihood = len(batch) / self.n_rows, state.gp.likelihood
        terms = compute_elbo_terms(
            state.points,
            likelihood,
            state.q,
            batch,
            gradient=gradient,
            batch_fraction=batch_fraction,
        )
        return terms.value / batch_fraction - state.q.kl, terms

    def take_step(
        self, state: State, batch: Dataset, natural_step: float, learning_rate: float
    ) -> tuple[float, State]:
        """Return the bound before the step, and the state after it."""
        batch = batch.to_device()

        def try_step() -> tuple[float, State]:
            bound, new_state = self._compute_step(state, batch, natural_step, learning_rate)
            # On a device, a failed factorisation raises no error but makes this sum NaN.
            return bound + 0 * (
                new_state.points.whitener.trace() + new_state.q.mean.sum()
            ), new_state

        bound, new_state = run_with_deferred_checks(try_step)
        return float(bound), new_state

    def _compute_step(
        self, state: State, batch: Dataset, natural_step: float, learning_rate: float
    ) -> tuple[float, State]:
        old_points, space = state.points, self.space
        bound, terms = self.evaluate(state, batch, gradient=self.learning)

        def update_q() -> NaturalParameters:
            """A natural-gradient step is a running average of natural parameters."""
            weight = natural_step * self.n_rows / len(batch)
            q = state.q.compute_weighted_sum(1 - natural_step, terms.target, weight)
            # Factorise now, so that a covariance that is not positive definite is never stored.
            _ = (
                q.covariance_factors
                if should_apply_factors_separately(len(batch), len(old_points.Z))
                else q.covariance_change
            )
            return q

        if not self.learning:
            return bound, replace(state, q=update_q())

        theta = to_device(state.theta)
        gradient = space.apply_chain_rule(theta, terms.grad_parameters) / len(batch)
        theta_adam = state.theta_adam.accumulate_gradient(
            gradient + space.log_prior(theta)[1] / self.n_rows
        )
        theta = np.clip(theta + learning_rate * theta_adam.direction, space.low, space.high)
        gp, Z, point_adam = space.build_model(theta), old_points.Z, state.point_adam
        if old_points.trainable:
            point_adam = point_adam.accumulate_gradient(
                terms.grad_points * self.point_scales / len(batch)
            )
            Z = Z + learning_rate * self.point_scales * point_adam.direction

        points, q = run_parallel(
            lambda: InducingPoints(gp, Z, old_points.dtype, trainable=old_points.trainable),
            update_q,
        )
        q = q.replace_mean(old_points.project_mean(q.mean, points))
        return bound, State(theta, points, gp, q, theta_adam, point_adam)
