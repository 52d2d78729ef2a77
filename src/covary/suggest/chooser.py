"""Choosing a batch of runs that differ from each other, and from all that went before."""

import warnings
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
lazy from scipy.stats.qmc import Sobol

from covary.compute import Array
from covary.suggest import acquisition
from covary.suggest.acquisition import Score, Term
from covary.suggest.models import Models, safety
from covary.suggest.space import Pool, Space
from covary.suggest.surrogate import Surrogate
from covary.suggest.variance import VarianceRemoved

_SCATTERED, _NEARBY, _STARTS, _EVERYWHERE = 512, 256, 10, 512
_SHARPNESS = 30.0  # What a standard deviation of the goal is worth, beside a log probability.
_MOVED_VARIABLES = 20  # About how many a nearby run changes, at most.
_REFINEMENTS = 3  # Rounds of random search about the best runs, where constraints block gradients.


class ExhaustedError(ValueError):
    """There are no more runs to suggest."""


class Chooser:
    """Appends to `chosen`, one run at a time, and supposes each to have come out as predicted."""

    def __init__(self, space: Space, taken: Array, count: int, rng: np.random.Generator) -> None:
        self.space, self.count, self.rng = space, count, rng
        self.taken, self.chosen = set(map(bytes, taken)), list[Array]()
        self.left = space.allowed
        if self.left is not None:
            places = {
                key: i for i, key in enumerate(map(bytes, self.left)) if key not in self.taken
            }
            self.left = self.left[list(places.values())]
            if len(self.left) < count:
                raise self._exhausted(len(self.left))

    def _exhausted(self, left: int) -> ValueError:
        remedy = (
            f"only {left:,} can be suggested, not {self.count:,}"
            if left
            else "every run is done or under way"
        )
        if isinstance(self.space, Pool):
            remedy += f"; rows that agree in {', '.join(self.space.names)} count as one run"
        kind = "pool" if isinstance(self.space, Pool) else "space"
        return ExhaustedError(f"the {kind} is exhausted: {remedy}")

    def _take(self, codes: Array, scores: Array) -> int:
        """Take the best run that is new, and return its place."""
        for i in np.argsort(-scores, kind="stable"):
            if (key := bytes(codes[i])) not in self.taken:
                self.taken.add(key)
                self.chosen.append(codes[i])
                return int(i)
        raise self._exhausted(len(self.chosen))

    def scattered(self, size: int) -> Array:
        if self.left is not None:
            return self.left[self.rng.permutation(len(self.left))[: size + self.count]]
        return self.space.spread(self.rng.random((size, len(self.space.names))), self.rng)

    def _nearby(self, leaders: Array, lengthscale: Array, count: int) -> Array:
        """Runs that change the `leaders` a little, and now and then one variable by a lot."""
        space, rng = self.space, self.rng
        parents = leaders[rng.integers(len(leaders), size=count)]
        X = space.features(parents)
        reach = 10 ** rng.uniform(-2.5, -0.3, (count, 1)) * np.minimum(lengthscale, 1)
        if X.shape[1] > _MOVED_VARIABLES:
            reach *= rng.random(X.shape) < _MOVED_VARIABLES / X.shape[1]
        nearby = space.moved(parents, X + reach * rng.standard_normal(X.shape))
        changed = rng.random(nearby.shape) < 0.5 / nearby.shape[1]
        return space.repaired(
            np.where(changed, space.from_uniform(rng.random(nearby.shape)), nearby), rng
        )

    def _candidates(self, models: Models, leaders: Array, new_data: int = 1) -> list[Array]:
        """Runs from all over; and runs near the best so far, with those themselves."""
        if self.left is not None:
            return [self.left]
        found = [self.scattered(new_data * _SCATTERED)]
        if len(leaders):
            nearby = self._nearby(leaders, models.lengthscale, new_data * _NEARBY)
            again = self.space.repaired(
                self.space.moved(leaders, self.space.features(leaders)), self.rng
            )
            found.append(np.vstack([nearby, again]))
        return found

    def design(self, seed: Any, failed: Array) -> None:
        """Go on along one Sobol' sequence, so that later rounds fill the gaps of earlier ones."""
        with warnings.catch_warnings(action="ignore"):  # That the count is no power of two.
            size, start = 2 * (len(self.taken) + self.count) + 64, len(self.taken)
            uniform = Sobol(len(self.space.names), rng=seed).random(size)[start:]
        codes = self.space.spread(uniform, self.rng)
        if self.left is not None:
            codes = np.concatenate([codes, self.scattered(0)])
        X = self.space.features(codes)
        gaps = cdist(X, failed).min(axis=1, initial=np.inf) / np.sqrt(len(self.space.names))
        for _ in range(self.count):
            self._take(codes, np.minimum(gaps, 0.2))

    def explore(self, model: Surrogate, conditions: list[Term]) -> None:
        """Most lower the variance over the whole space."""
        listed = self.space.allowed
        sample = (
            self.scattered(_EVERYWHERE)
            if listed is None
            else listed[self.rng.permutation(len(listed))[:_EVERYWHERE]]
        )
        codes = self.scattered(3 * _SCATTERED + self.count)
        X = self.space.features(codes)
        safe = Score(*conditions)(X)
        removed = VarianceRemoved(model, X, self.space.features(sample), self.count)
        for _ in range(self.count):
            removed.add(self._take(codes, safe + removed.logs()))

    def searched(self, score: Score, models: Models, groups: list[Array]) -> tuple[Array, Array]:
        """Return runs and their scores: those of `groups`, and optima from the best of each."""
        space, codes = self.space, np.vstack(groups)
        scores = score(X := space.features(codes))
        if self.left is not None:
            return codes, scores
        ends = np.cumsum([0, *map(len, groups)])
        starts = np.concatenate(
            [a + np.argsort(-scores[a:b])[: _STARTS // 2] for a, b in pairwise(ends)]
        )
        units = np.minimum(models.lengthscale, 3) * space.movable
        new = space.repaired(
            space.moved(codes[starts], acquisition.ascend(score, X[starts], units)), self.rng
        )
        for left in reversed(range(1 + _REFINEMENTS * bool(space.region))):
            if len(new):
                codes = np.vstack([new, codes])
                scores = np.append(score(space.features(new)), scores)
            if left:
                new = self._nearby(codes[np.argsort(-scores)[:3]], models.lengthscale, _NEARBY // 2)
        return codes, scores

    def maximize(
        self, models: Models, incumbents: Array, leaders: Array, *, uncertainty: bool
    ) -> None:
        """Maximise the expected improvement on the features `incumbents`; or else the variance."""
        groups = self._candidates(models, leaders)
        while True:
            if uncertainty:
                score = Score(
                    ([models.goals[0].posterior], acquisition.log_variance), *models.conditions
                )
            else:
                score = models.improvement(
                    incumbents, self.space.features(groups[0][:_SCATTERED]), self.rng
                )
            codes, scores = self.searched(score, models, groups)
            taken = self.space.features(codes[[self._take(codes, scores)]])
            if len(self.chosen) == self.count:
                return
            models, incumbents = models.fantasize(taken), np.vstack([incumbents, taken])

    def optimum(self, models: Models, leaders: Array) -> Array:
        """Return the run with the best predicted value of the first goal, within the limits."""
        target, first = models.targets[0], models.goals[0]

        def gain(mean: Array, variance: Array) -> tuple[Array, Array, Array]:
            slope = np.ones_like(mean) if target is None else np.sign(mean - target)
            return (
                -_SHARPNESS * (slope * (mean - (target or 0.0)))[0],
                -_SHARPNESS * slope,
                0 * variance,
            )

        score = Score(([first.posterior], gain), *models.conditions)
        codes = self.searched(score, models, self._candidates(models, leaders))[0]
        X = self.space.features(codes)
        losses, excess = models.predicted(X)
        return np.asarray(
            codes[np.lexsort([losses[:, 0], excess, -Score(*safety(models.failures))(X)])[:1]]
        )

    def thompson(self, models: Models, leaders: Array) -> None:
        """Take the best point of each of some posterior functions. Goals get random weights."""
        codes = np.vstack(self._candidates(models, leaders, 4 + self.count // 100))
        X = self.space.features(codes)
        safe = Score(*safety(models.failures))(X)
        while remaining := self.count - len(self.chosen):
            count = min(remaining, max(1, 10**7 // (len(X) * len(models.surrogates))))
            losses, excess = models.judged(
                np.array([own.draws(X, count, self.rng).T for own in models.surrogates])
            )
            for own, over in zip(losses, excess, strict=True):
                weighed = (own - own.min(axis=0)) * self.rng.dirichlet(np.ones(own.shape[1]))
                self._take(
                    codes, safe - weighed.max(axis=1) - 0.05 * weighed.sum(axis=1) - 1e3 * over
                )

    def label(self, classifier: Any, conditions: list[Term], pending: Array) -> None:
        """Take rows whose two likeliest classes are close, and which are unlike each other."""
        codes = self.scattered(4 * _SCATTERED) if self.left is None else self.left
        X = self.space.features(codes)
        *_, second, first = np.sort(classifier.predict_proba(X), axis=1).T
        uncertainty = (1 - first + second) * np.exp(Score(*conditions)(X))
        taken = pending
        for _ in range(self.count):
            for row in taken:
                uncertainty *= 1 - np.exp(-25 * np.square(X - row).mean(axis=1))
            taken = X[[self._take(codes, uncertainty)]]
