"""Ask for the next experiments, and tell their results."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
lazy import pyarrow as pa

from covary.compute import Array
from covary.compute.threads import use_threads
from covary.core.dataset import Dataset
from covary.core.settings import check_choice, check_count, check_range
from covary.distributions import Distribution, DistributionMixin, Independent, Predictive
from covary.io.frames import as_sheet, is_frame
from covary.suggest.chooser import Chooser
from covary.suggest.constraints import parsed
from covary.suggest.history import MOST_RUNS, History
from covary.suggest.models import Models, failure_model, probability_of_failure, safety
from covary.suggest.outcomes import non_dominated, outcomes_of
from covary.suggest.space import Pool, Space
from covary.suggest.surrogate import Settings, Surrogate
lazy from covary.estimators.classifier import GPClassifier
lazy from covary.estimators.importance import SAMPLE_ROWS, compute_importances

_STRATEGIES = {True: ("variance", "uncertainty"), False: ("improvement", "thompson")}
_LARGEST_GREEDY_BATCH = 16
_NOISE_WORTH_A_REPLICATE, _FEWEST_RESULTS_TO_SHOW_NOISE = 0.05, 12  # A share of the variance.


class Campaign(DistributionMixin):
    """Chooses experiments one batch at a time.

    Parameters
    ----------
    space : dictionary, or the path of a TOML file
        By name, `{"min": 20, "max": 90}` with an optional `"step"` or `"log"`, a `(min, max)`
        tuple, or a list of choices.
    goal : "explore", "min", "max", a value to aim at, or a dictionary of those by outcome
    constraints : list of text
        Linear ones on the variables, as "a + b == 100"; and limits on outcomes, as "cost <= 5".
    pool : data frame or array
        Candidate rows, in place of a space. If results are labels, it ranks rows to label.
    strategy : "auto", or a name
        To explore, "variance" most lowers the variance over the whole space, and "uncertainty"
        goes where the model is least sure. Otherwise "improvement" is log expected improvement,
        and "thompson", which "auto" takes for over 16 runs, is Thompson sampling.
    noise_std : float, optional
        None learns the noise, and a number fixes it.
    n_initial : int
        How many results are needed before runs follow the model, and not an even design.
    random_state : int or None
    n_threads : int, optional
    """

    _as_observed = False

    def __init__(
        self,
        space: Mapping[str, Any] | str | os.PathLike[str] | Any = None,
        goal: str | float | Mapping[str, str | float] = "min",
        *,
        constraints: str | Sequence[str] = (),
        pool: Any = None,
        strategy: str = "auto",
        noise_std: float | None = None,
        n_initial: int = 3,
        random_state: int | None = 0,
        n_threads: int | None = None,
    ) -> None:
        check_range("n_initial", n_initial, 3)
        if noise_std is not None:
            check_range("noise_std", noise_std, 0.0)
        if (space is None) == (pool is None):
            raise ValueError("give either a space or a pool")
        if pool is not None or is_frame(space):
            space = _pool(space if pool is None else pool)
        space = space if isinstance(space, Space) else Space.of(space)
        texts = [
            *space.constraints,
            *([constraints] if isinstance(constraints, str) else constraints),
        ]
        names = [*space.names, *(map(str, goal) if isinstance(goal, Mapping) else ())]
        read = [own for text in texts for own in parsed(text, names)]
        linear = [own for own in read if set(own.weights) <= set(space.names)]
        self.outcomes = outcomes_of(goal, [own for own in read if own not in linear], space.names)
        self._explores = self.outcomes[0].goal == "explore"
        check_choice(
            f"for goal {goal!r}, strategy", strategy, ("auto", *_STRATEGIES[self._explores])
        )
        self.space: Space = space.within(linear)
        self.goal, self.strategy, self.noise_std = goal, strategy, noise_std
        self.n_initial, self.n_threads = n_initial, n_threads
        self.history = History(self.outcomes, len(space.names))
        self._seed = int(np.random.default_rng(random_state).integers(2**32))
        self._model: Any = None
        self._learned_from: object = None

    @property
    def runs(self) -> list[dict[str, Any]]:
        """The variables of every run so far, in the order of `results`."""
        return Space.rows(self.space, self.history.codes)

    @property
    def results(self) -> list[Any]:
        """For each run: its result, "failed", or None while it is under way."""
        return self.history.results

    def tell(self, runs: Any, results: Any, y_std: Any = None) -> Self:
        """Record runs, whether or not they were asked for. None or NaN means not in yet.

        With named outcomes, each result is a dictionary. `y_std` is each result's known error.
        """
        return self.record(self.space.read(runs), results, y_std)

    def record(self, codes: Array, results: Any, y_std: Any = None) -> Self:
        """As `tell`, for runs that the space has already read."""
        self.space.features(codes)
        self.history.record(codes, results, y_std)
        return self

    @property
    def informed(self) -> bool:
        """Whether there are results enough to learn from; until then, runs just fill the space."""
        return self.history.has_variety(self.n_initial)

    def _fitted(self) -> Any:
        history = self.history
        if self._learned_from is history.version:
            return self._model
        X, (y, variances, failed) = self.space.features(history.codes), history.table
        if labels := history.labels:
            # Log odds show the boundary between two classes better than a regression does.
            likelihood = "bernoulli" if len(set(labels)) == 2 else "auto"
            self._model = GPClassifier(likelihood=likelihood, verbose=False).fit(
                X[history.done], labels
            )
        else:
            rng, surrogates = np.random.default_rng([self._seed, int(history.done.sum())]), []
            alone = sum(own.goal is not None for own in self.outcomes) == 1
            for i, outcome in enumerate(self.outcomes):
                rows = ~np.isnan(y[:, i])
                known = variances[rows, i] if variances[rows, i].any() else None
                # A logarithm would change the trade between several goals.
                may_bend = bool(outcome.sign) and (alone or outcome.goal is None)
                settings = Settings(self.noise_std, outcome.sign or 1, may_bend)
                earlier = self._model.surrogates[i] if self._model else None
                surrogates.append(
                    Surrogate.fit(Dataset(X[rows], y[rows, i, None], known), settings, earlier, rng)
                )
            failures = self._failures(X, failed)
            self._model = Models(self.outcomes, surrogates, failures, self._as_observed)
        self._learned_from = history.version
        return self._model

    def _failures(self, X: Array, failed: Array) -> Any:
        ended = self.history.done | failed
        rng = np.random.default_rng(self._seed)
        return failure_model(X[ended], failed[ended], rng) if failed.any() else None

    def ask(self, n: int = 1) -> list[dict[str, Any]]:
        """Return the next `n` runs. They count as under way until their results are told."""
        return self.space.rows(self.choose(n))

    def choose(self, n: int) -> Array:
        """As `ask`, with the runs as the space's codes."""
        check_count("n", n)
        check_range("the number of runs", len(self.results) + n, 1, MOST_RUNS, "[]")
        rng, history = np.random.default_rng([self._seed, len(self.results)]), self.history
        with use_threads(self.n_threads or (1 if len(self.results) < 200 and n < 4 else None)):
            taken = history.codes[~history.done] if self._replicates() else history.codes
            self._fill(chooser := Chooser(self.space, taken, n, rng))
        self.record(np.array(chooser.chosen), [None] * n)
        return np.array(chooser.chosen)

    def _replicates(self) -> bool:
        """Whether results are noisy, so that a run may be worth making again."""
        history = self.history
        if isinstance(self.space, Pool) or not self.informed or history.labels:
            return False
        if self.noise_std is not None or history.table.variances.any():
            return self.noise_std != 0
        if (differ := history.replicates_differ()) is not None:
            return differ
        noise = max(own.noise for own in self._fitted().goals)
        return bool(
            history.done.sum() >= _FEWEST_RESULTS_TO_SHOW_NOISE and noise > _NOISE_WORTH_A_REPLICATE
        )

    def _fill(self, chooser: Chooser) -> None:
        history = self.history
        X, failed = self.space.features(history.codes), history.table.failed
        if not self.informed:
            if not isinstance(self.space, Pool):
                return chooser.design(self._seed, X[failed])
            prior = Surrogate.fit(Dataset(X[:0], X[:0, :1]), Settings(), None, chooser.rng)
            return chooser.explore(prior.fantasize(X, prior.noise), [])
        if history.labels:
            return chooser.label(
                self._fitted(), safety(self._failures(X, failed)), X[history.waiting]
            )
        models, strategy, waiting = self._fitted(), self.strategy, X[~history.done]
        if strategy == "auto":
            large = chooser.count > _LARGEST_GREEDY_BATCH
            strategy = "variance" if self._explores else "thompson" if large else "improvement"
        if strategy == "variance":
            first = models.goals[0]
            return chooser.explore(first.fantasize(waiting, first.noise), models.conditions)
        inside = self.space.holds(history.codes) & ~failed
        leaders = history.codes[inside & history.done][models.ranked(X[inside & history.done])]
        if strategy == "thompson":
            return chooser.thompson(models.fantasize(waiting), leaders)
        return chooser.maximize(
            models.fantasize(waiting), X[inside], leaders, uncertainty=strategy == "uncertainty"
        )

    def predict(self, runs: Any) -> dict[str, Array]:
        """Return a new result's `mean`, `std`, and 95% `lower` and `upper`; NaN until informed.

        With several outcomes, those are `cost_mean` and so on. If results are labels, return the
        `label` and each one's probability.
        """
        return self.describe(self.space.read(runs))

    def describe(self, codes: Array, *, latent: bool = False) -> dict[str, Array]:
        """As `predict`, for the space's codes; with `latent`, of the function under the noise."""
        with self.computing():
            if self.informed and self.history.labels:
                return dict(self._fitted().predict_columns(self.space.features(codes)))
            return {
                f"{outcome.name}_{key}" if self.outcomes[1:] else key: values
                for outcome, own in zip(self.outcomes, self._distributions(codes), strict=True)
                for key, values in own.columns(latent=latent).items()
            }

    def predict_distribution(self, X: Any) -> Distribution:
        """Return the distribution of a new result at each of the runs X."""
        if self.history.labels:
            raise ValueError("these results are labels, which have no quantiles; call predict")
        with self.computing():
            found = self._distributions(self.space.read(X))
        return Independent(found) if found[1:] else found[0]

    def _distributions(self, codes: Array) -> list[Distribution]:
        unknown = Predictive.from_normal(np.full(len(codes), np.nan), np.nan)
        X = self.space.features(codes)
        if not self.informed:
            return [unknown] * len(self.outcomes)
        return [
            own.distribution(X) if len(own.posterior.data) else unknown
            for own in self._fitted().surrogates
        ]

    def probability_of_failure(self, runs: Any) -> Array:
        """Return it for each run, from where runs have failed or diverged so far."""
        model = self._failures(self.space.features(self.history.codes), self.history.table.failed)
        X = self.space.features(self.space.read(runs))
        return probability_of_failure(model, X) if model else np.zeros(len(X))

    def front(self) -> list[int]:
        """Return the places in `runs` of those that `pareto` gives."""
        if self._explores:
            raise ValueError("there is a best run only with a goal to reach, not with 'explore'")
        y, codes = self.history.table.y, self.history.codes
        places = np.flatnonzero(self.space.holds(codes) & self.history.within_limits)
        goals = [
            own.loss(y[places, i]) for i, own in enumerate(self.outcomes) if own.goal is not None
        ]
        losses = np.column_stack(goals)
        if self.informed and len(places):
            with self.computing():
                losses = self._fitted().predicted(self.space.features(codes[places]))[0]
        return list(places[non_dominated(losses)].tolist())

    def pareto(self) -> list[tuple[dict[str, Any], Any]]:
        """Return the finished runs that no other beats on every goal, each with its result.

        They lie in today's space and met every limit. They are compared by their predicted values,
        which with noise is safer than by their results.
        """
        runs = self.runs
        return [(runs[i], self.results[i]) for i in self.front()]

    def _require_one_goal(self) -> None:
        if self.outcomes[1:] and self.outcomes[1].goal is not None:
            raise ValueError("with several goals no one run is best; call pareto()")

    def best(self) -> tuple[dict[str, Any], Any]:
        """For one goal, return the one run of `pareto`, and its result."""
        self._require_one_goal()
        if not (found := self.pareto()):
            raise ValueError("no finished run lies in the space and meets every limit")
        return found[0]

    def _models(self) -> Models:
        if not self.informed or self.history.labels:
            raise ValueError(f"this needs {self.n_initial} results that are numbers, not all equal")
        models: Models = self._fitted()
        return models

    def optimum(self) -> tuple[dict[str, Any], dict[str, float]]:
        """For one goal, return the run that is predicted to be best, and that prediction."""
        self._require_one_goal()
        chooser = Chooser(self.space, self.history.codes[:0], 1, np.random.default_rng(self._seed))
        with self.computing():
            codes = chooser.optimum(self._models(), self.history.codes[self.front()])
        found = {key: float(values[0]) for key, values in self.describe(codes).items()}
        return self.space.rows(codes)[0], found

    def importances(self) -> dict[str, float]:
        """Return each variable's share of how the goals' predictions vary over the space."""
        chooser = Chooser(self.space, self.history.codes[:0], 1, np.random.default_rng(self._seed))
        X = self.space.features(chooser.scattered(SAMPLE_ROWS))
        with self.computing():
            shares = [
                compute_importances(own.posterior.mean, X, self.space.slices)
                for own in self._models().goals
            ]
        return dict(zip(self.space.names, np.mean(shares, axis=0).tolist(), strict=True))


def _pool(table: Any) -> Pool:
    if not is_frame(table):
        if np.ndim(table) != 2:
            raise ValueError("a pool must be a data frame, or an array of rows × columns")
        table = pa.table({f"x{i}": column for i, column in enumerate(np.transpose(table))})
    sheet = as_sheet(table)
    return Pool(sheet, sheet.names)
