"""The models of a campaign's outcomes and failures, and what they make of new runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from covary.compute import Array
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference.exact import Exact, ExactPosterior
from covary.kernels import Matern
from covary.likelihoods import Gaussian
from covary.suggest import acquisition
from covary.suggest.acquisition import Score, Term
from covary.suggest.outcomes import Outcome, non_dominated
from covary.suggest.surrogate import Settings, Surrogate

_EDGE_VARIANCE = 0.15  # The edge of a failing region is never quite known.
_FEWEST_FAILURES_TO_LEARN = 3
_TRADE = 0.03
_MARGIN = 0.1  # How far the reference point lies beyond the front, as a share of its extent.
_LEADERS = 5


def failure_model(X: Array, failed: Array, rng: np.random.Generator) -> ExactPosterior:
    """Return a GP that is 1 where runs failed, and 0 where they did not.

    With a few failures it learns which variables matter, and whether runs also fail by chance.
    """
    data, reach = Dataset(X, failed[:, None] + 0.0), 0.5 * np.sqrt(X.shape[1])
    lengthscale, noise = np.full(X.shape[1], reach), 0.005
    if _FEWEST_FAILURES_TO_LEARN <= failed.sum() < len(failed):
        learned = Surrogate.fit(data, Settings(), None, rng)
        relative = learned.smooth.lengthscale * np.sqrt(np.mean(learned.smooth.lengthscale**-2.0))
        lengthscale = reach * relative
        by_chance = learned.noise > 0.5  # Of the variance, which is 1.
        noise = 1.0 if by_chance else noise
    return Exact().condition(GP(Matern(lengthscale, variance=0.25, nu=1.5), Gaussian(noise)), data)


def probability_of_failure(model: ExactPosterior, X: Array) -> Array:
    mean, variance, _ = model.predict_moments(X)
    return np.asarray(special.ndtr((mean - 0.5) / np.sqrt(variance + _EDGE_VARIANCE))[:, 0])


def safety(failures: ExactPosterior | None) -> list[Term]:
    return [([failures], acquisition.steep_above(0.5, _EDGE_VARIANCE))] if failures else []


@dataclass(frozen=True)
class Models:
    """A surrogate for each outcome, the goals first. Losses are on the surrogates' scales.

    With `as_observed`, the aim is the best result as it comes out, noise and all.
    """

    outcomes: Sequence[Outcome]
    surrogates: Sequence[Surrogate]
    failures: ExactPosterior | None = None
    as_observed: bool = False

    @property
    def goals(self) -> Sequence[Surrogate]:
        return self.surrogates[: sum(own.goal is not None for own in self.outcomes)]

    @property
    def targets(self) -> list[float | None]:
        pairs = zip(self.outcomes, self.goals, strict=False)
        return [
            None if own.target is None else float(model.scaled(own.target)[0])
            for own, model in pairs
        ]

    @property
    def lengthscale(self) -> Array:
        return np.asarray(np.min([own.smooth.lengthscale for own in self.surrogates], axis=0))

    def _limits(self) -> list[tuple[int, float, int]]:
        """Return each limit's outcome, value, and 1 for an upper limit or −1 for a lower."""
        return [
            (i, float(model.scaled(end)[0]), side * model.sign)
            for i, (own, model) in enumerate(zip(self.outcomes, self.surrogates, strict=True))
            for end, side in ((own.high, 1), (own.low, -1))
            if np.isfinite(end) and len(model.posterior.data)
        ]

    @property
    def conditions(self) -> list[Term]:
        """The terms of a score that keep runs within the limits, and clear of failures."""
        limits = [
            ([self.surrogates[i].posterior], acquisition.log_probability(value, side))
            for i, value, side in self._limits()
        ]
        return [*limits, *safety(self.failures)]

    def judged(self, values: Array) -> tuple[Array, Array]:
        """For (outcomes, ...) values, return (..., goals) losses, and the excess over limits."""
        excess = sum(
            (np.maximum(side * (values[i] - end), 0) for i, end, side in self._limits()),
            0 * values[0],
        )
        pairs = zip(values, self.targets, strict=False)
        return np.stack([f if t is None else np.abs(f - t) for f, t in pairs], axis=-1), excess

    def predicted(self, X: Array) -> tuple[Array, Array]:
        return self.judged(np.array([own.mean(X) for own in self.surrogates]))

    def ranked(self, X: Array) -> Array:
        """Return the places of the best runs: the front; or for one goal, the first few."""
        losses, excess = self.predicted(X)
        if losses.shape[1] > 1 and len(allowed := np.flatnonzero(excess == 0)):
            return np.asarray(allowed[non_dominated(losses[allowed])])
        return np.lexsort([losses[:, 0], excess])[:_LEADERS]

    def _reference(self, X: Array) -> Array:
        """Return the losses from which hypervolume counts: a goal's limit, if it has one.

        Otherwise that is just beyond the ends of the front that is predicted among the runs X. A
        goal's end is where the others are least, so a run that gains next to nothing by a great
        loss does not set it.
        """
        losses, excess = self.predicted(X)
        front = (allowed := losses[excess == 0])[non_dominated(allowed)]
        best = front.min(axis=0)
        scaled = (front - best) / (np.ptp(front, axis=0) + 1e-12)
        ends = np.array(
            [
                front[np.argmin(np.delete(scaled, i, axis=1).max(axis=1) + _TRADE * own), i]
                for i, own in enumerate(scaled.T)
            ]
        )
        reference: Array = ends + _MARGIN * np.maximum(ends - best, losses.std(axis=0))
        for i, value, side in self._limits():
            if i < len(reference) and side > 0 and self.targets[i] is None:
                reference[i] = value
        return reference

    def improvement(self, X: Array, candidates: Array, rng: np.random.Generator) -> Score:
        """Return the score of beating the runs X. Until one meets the limits, of doing so."""
        losses, excess = self.predicted(X)
        goals = [own.posterior for own in self.goals]
        if not len(front := losses[excess == 0]):
            unsure = [] if self._limits() else [(goals[:1], acquisition.log_variance)]
            return Score(*unsure, *self.conditions)
        front = front[rng.permutation(non_dominated(front))]
        if len(goals) > 1:
            formula = acquisition.log_improvement(
                front, self._reference(np.vstack([X, candidates])), self.targets
            )
        elif self.as_observed and len(self.surrogates) == 1:
            best = goals[0].data.y.min(axis=0)
            formula = acquisition.log_improvement(best[None], best, self.targets)
            formula = acquisition.of_results(formula, self.goals[0].noise)
        else:
            formula = acquisition.log_improvement(front, front[0], self.targets)
            formula = acquisition.discounted(formula, self.goals[0].noise)
        return Score((goals, formula), *self.conditions)

    def fantasize(self, X: Array) -> Models:
        told = [
            own.fantasize(X, 0.0) if len(own.posterior.data) else own for own in self.surrogates
        ]
        return replace(self, surrogates=told)
