"""A sampler for Optuna: `optuna.create_study(sampler=covary.optuna.Sampler())`."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from covary.compute import Array
from covary.suggest.campaign import Campaign
from covary.suggest.chooser import ExhaustedError
from covary.suggest.history import History
from covary.suggest.outcomes import FAILED
from covary.suggest.space import MOST_FEATURES, Space
from covary.suggest.variables import Choice, Range, Variable

try:
    from optuna import Study
    from optuna.distributions import BaseDistribution, CategoricalDistribution
    from optuna.samplers import BaseSampler, RandomSampler
    from optuna.study import StudyDirection
    from optuna.trial import FrozenTrial, TrialState
except ImportError:
    raise ImportError("covary.optuna needs Optuna; install the extra, covary[optuna]") from None

_MOST_TRIALS = 2000
_PRUNED_QUANTILE = 0.8  # Of the finished trials' losses.


def _variable(name: str, given: Any) -> Variable:
    if isinstance(given, CategoricalDistribution):
        return Choice(name, tuple(range(len(given.choices))))
    return Range(name, given.low, given.high, given.step, given.log)


class _ConditionalSpace(Space):
    """`inactive` has, for a variable, another's place and those of its codes that turn it off."""

    inactive: Mapping[int, tuple[int, Array]] = {}

    def features(self, codes: Array) -> Array:
        features = super().features(codes)
        for child, (parent, off) in self.inactive.items():
            features[np.isin(codes[:, parent], off), self.slices[child]] = 0.5
        return features

    def completed(self, codes: Array) -> Array:
        """Learn, from where trials lack a parameter, what turns it off; and fill in those gaps."""
        absent, self.inactive = np.isnan(codes), {}
        middle = self.from_uniform(np.full((1, codes.shape[1]), 0.5))
        discrete = sorted(
            (v.count, i) for i, v in enumerate(self.variables) if np.isfinite(v.count)
        )
        for child in np.flatnonzero(absent.any(axis=0)).tolist():
            for _, parent in discrete:
                off, on = (
                    codes[rows & ~absent[:, parent], parent]
                    for rows in (absent[:, child], ~absent[:, child])
                )
                if len(off) and len(on) and not np.isin(off, on).any():
                    self.inactive[child] = parent, np.unique(off)
                    break
        return np.where(absent, middle, codes)


class _Trials(Campaign):
    """A study's best trial is the one that scored best, whether or not by luck."""

    _as_observed = True


class Sampler(BaseSampler):
    """Chooses trials as a `Campaign` chooses runs.

    Parameters
    ----------
    seed : int, optional
    n_startup_trials : int
        How many trials fill the space evenly, before the model takes over.
    """

    def __init__(self, *, seed: int | None = None, n_startup_trials: int = 8) -> None:
        self._seed = int(np.random.default_rng(seed).integers(2**32))
        self._random, self._n_initial = RandomSampler(seed), max(n_startup_trials, 3)
        self._campaigns: dict[str, Campaign] = {}

    def reseed_rng(self) -> None:
        self._random.reseed_rng()

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        """Every parameter that any trial has had, as it was last defined; as many as fit."""
        trials = study.get_trials(deepcopy=False)
        found = {name: own for earlier in trials for name, own in earlier.distributions.items()}
        widths = {
            name: _variable(name, own).width for name, own in found.items() if not own.single()
        }
        names = sorted(widths, key=lambda name: (widths[name], name))
        totals = zip(names, accumulate(map(widths.__getitem__, names)), strict=True)
        return {name: found[name] for name, total in totals if total <= MOST_FEATURES}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        return self._random.sample_independent(study, trial, param_name, param_distribution)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        trials = [
            own
            for own in study.get_trials(deepcopy=False)
            if own.number != trial.number and own.state != TrialState.WAITING and own.params
        ][-_MOST_TRIALS:]
        limits = sorted({name for own in trials for name in own.constraints})
        # A campaign is kept so that its next fit starts from its last. Each thread takes its own.
        key = repr((search_space, study.directions, limits))
        campaign = self._campaigns.pop(key, None) or self._campaign(
            study, search_space, len(limits)
        )
        space = campaign.space
        assert isinstance(space, _ConditionalSpace)
        codes = [
            [_code(own, name, given) for name, given in search_space.items()] for own in trials
        ]
        campaign.history = History(campaign.outcomes, len(search_space))
        campaign.record(
            space.completed(np.reshape(codes, (-1, len(search_space)))),
            _results(study, trials, limits),
        )
        try:
            [run] = campaign.choose(1)
        except ExhaustedError:
            return {}
        self._campaigns = {key: campaign}
        return {
            name: own.to_external_repr(float(code))
            for (name, own), code in zip(search_space.items(), run, strict=True)
        }

    def _campaign(
        self, study: Study, search_space: Mapping[str, BaseDistribution], n_limits: int
    ) -> Campaign:
        space = _ConditionalSpace(
            [_variable(f"x{i}", own) for i, own in enumerate(search_space.values())]
        )
        goals = {f"goal{i}": "min" for i in range(len(study.directions))}
        limits = [f"limit{i} <= 0" for i in range(n_limits)]
        return _Trials(
            space, goals, constraints=limits, n_initial=self._n_initial, random_state=self._seed
        )


def _code(trial: FrozenTrial, name: str, given: BaseDistribution) -> float:
    return float(given.to_internal_repr(trial.params[name])) if name in trial.params else np.nan


def _results(study: Study, trials: Sequence[FrozenTrial], limits: Sequence[str]) -> list[Any]:
    """Return each trial's losses and limits. A pruned trial is taken to have been a poor one."""
    signs = np.where(np.array(study.directions) == StudyDirection.MINIMIZE, 1, -1)
    losses = {own.number: signs * own.values for own in trials if own.state == TrialState.COMPLETE}
    finite = [own for own in losses.values() if np.isfinite(own).all()]
    poor = np.quantile(finite, _PRUNED_QUANTILE, axis=0) if finite else [None] * len(signs)
    return [
        {TrialState.RUNNING: None, TrialState.FAIL: FAILED}.get(
            own.state, [*losses.get(own.number, poor), *map(own.constraints.get, limits)]
        )
        for own in trials
    ]
