"""Campaigns with several goals, limits or many variables, and tuning through Optuna."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import rankdata
from scipy.stats.qmc import Sobol

from benchmarks.campaigns import SEEDS, branin, hartmann, levy
from benchmarks.harness import DATA, heading, ratio, row, timed
from covary import Campaign

TABLES = "sonar", "pima_diabetes", "hitters_salary", "la_ozone", "strikes"


def branin_currin(u):
    a, b = u
    rise = (2300 * a**3 + 1900 * a**2 + 2092 * a + 60) / (100 * a**3 + 500 * a**2 + 4 * a + 20)
    return [branin(u) + 10 / (8 * np.pi), (1 - np.exp(-0.5 / max(b, 1e-9))) * rise]


def dtlz2(u):
    (a, b), radius = u[:2] * np.pi / 2, 1 + ((u[2:] - 0.5) ** 2).sum()
    return radius * np.array([np.cos(a) * np.cos(b), np.cos(a) * np.sin(b), np.sin(a)])


def gramacy(u):
    a, b = u
    wavy = 1.5 - a - 2 * b - 0.5 * np.sin(2 * np.pi * (a**2 - 2 * b))
    return [a + b - 0.599788, wavy, a**2 + b**2 - 1.5]


class Problem(NamedTuple):
    """Outcomes after the goals must not be above zero. `reference` bounds the hypervolume."""

    function: Callable
    d: int
    starts: int
    runs: int
    reference: tuple = ()
    n_limits: int = 0


PROBLEMS = {
    "BraninCurrin": Problem(branin_currin, 2, 6, 30, (18, 6)),
    "DTLZ2, three goals": Problem(dtlz2, 5, 12, 32, (1.1, 1.1, 1.1)),
    "Gramacy's, two limits": Problem(gramacy, 2, 6, 26, n_limits=2),
    "Hartmann-6 among 50": Problem(lambda u: [hartmann(u[::9])], 50, 20, 70),
    "Levy-50": Problem(lambda u: [levy(u)], 50, 20, 60),
}


def ours(problem, seed, told=True):
    """If `told`, it gets the reference point as BoTorch does, in limits on the goals."""
    goals = dict.fromkeys([f"goal{i}" for i in range(len(problem.reference) or 1)], "min")
    limits = [f"limit{i}" for i in range(problem.n_limits)]
    space = {f"x{i}": (0, 1) for i in range(problem.d)}
    rules = [f"{name} <= 0" for name in limits]
    rules += [f"goal{i} <= {most}" for i, most in enumerate(problem.reference) if told]
    campaign = Campaign(space, goals, constraints=rules, random_state=seed)

    def ask(X, Y):
        done = sum(result is not None for result in campaign.results)
        campaign.tell(X[done:], [dict(zip([*goals, *limits], y, strict=True)) for y in Y[done:]])
        return np.array(list(campaign.ask()[0].values()))

    return ask


def botorch(problem, seed):
    """As its tutorials advise: qLogNEHVI, which is told the reference point; or qLogEI."""
    import torch
    from botorch.acquisition import LogExpectedImprovement, qLogExpectedImprovement
    from botorch.acquisition.multi_objective import qLogNoisyExpectedHypervolumeImprovement
    from botorch.acquisition.objective import GenericMCObjective
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    torch.manual_seed(seed)
    bounds = torch.tensor([[0.0] * problem.d, [1.0] * problem.d]).double()

    def ask(X, Y):
        X, Y = torch.tensor(X), -torch.tensor(Y)
        model = SingleTaskGP(X, Y)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        if problem.reference:
            reference = [-own for own in problem.reference]
            score = qLogNoisyExpectedHypervolumeImprovement(
                model, reference, X, prune_baseline=True
            )
        elif problem.n_limits:
            best = torch.where((Y[:, 1:] >= 0).all(dim=1), Y[:, 0], Y[:, 0].min() - 1).max()
            limits = [lambda Z, i=i: -Z[..., i + 1] for i in range(problem.n_limits)]
            goal = GenericMCObjective(lambda Z, X=None: Z[..., 0])
            score = qLogExpectedImprovement(model, best, objective=goal, constraints=limits)
        else:
            score = LogExpectedImprovement(model, Y.max())
        return optimize_acqf(score, bounds, 1, 10, 512)[0][0].numpy()

    return ask


def hypervolume(Y, reference):
    """By slices along the last goal."""
    Y = Y[(reference > Y).all(axis=1)]
    if not len(Y) or Y.shape[1] == 1:
        return float(reference[0] - Y.min(initial=reference[0]))
    Y = Y[np.argsort(Y[:, -1])]
    heights = np.diff(Y[:, -1], append=reference[-1])
    return sum(h * hypervolume(Y[: i + 1, :-1], reference[:-1]) for i, h in enumerate(heights))


def run(kind, problem, seed):
    """Return the hypervolume or the regret, and the seconds for a suggestion."""
    with warnings.catch_warnings(action="ignore"):
        X, ask, seconds = Sobol(problem.d, rng=seed).random(problem.starts), kind(problem, seed), []
        while True:
            Y = np.array([problem.function(x) for x in X])
            if len(X) == problem.runs:
                break
            spent, x = timed(partial(ask, X, Y))
            X, seconds = np.vstack([X, x]), [*seconds, spent]
    if problem.reference:
        return hypervolume(Y, np.array(problem.reference)), np.mean(seconds)
    return Y[(Y[:, 1:] <= 0).all(axis=1), 0].min(initial=np.inf), np.mean(seconds)


def goals_and_limits():
    heading(
        "Median hypervolume or regret (ms a suggestion)",
        "Problem",
        "covary",
        "BoTorch",
        "covary, with no reference point",
        "Speed",
    )
    for name, problem in PROBLEMS.items():
        found = [
            [run(kind, problem, seed) for kind in (ours, botorch, partial(ours, told=False))]
            for seed in range(SEEDS)
        ]
        scores, seconds = np.median(found, axis=0).T
        cells = (f"{score:.4g} ({1e3 * s:,.0f})" for score, s in zip(scores, seconds, strict=True))
        row(name, *cells, ratio(seconds[1], seconds[0]))


def tuned(sampler, name, seed):
    """Return the least loss, on a third of the rows, in 50 trials of histogram boosting."""
    import optuna
    from sklearn import ensemble, metrics, model_selection

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    table = pd.read_parquet(DATA / "tables" / f"{name}.parquet")
    y, X = table.iloc[:, -1].to_numpy(), pd.get_dummies(table.iloc[:, :-1]).to_numpy(float)
    X, X_test, y, y_test = model_selection.train_test_split(X, y, test_size=0.33, random_state=0)
    binary = len(set(y)) == 2

    def loss(trial):
        kind = (
            ensemble.HistGradientBoostingClassifier
            if binary
            else ensemble.HistGradientBoostingRegressor
        )
        model = kind(
            learning_rate=trial.suggest_float("rate", 0.01, 1, log=True),
            max_iter=trial.suggest_int("trees", 5, 60, log=True),
            max_leaf_nodes=trial.suggest_int("leaves", 2, 32, log=True),
            min_samples_leaf=trial.suggest_int("rows", 2, 100, log=True),
            l2_regularization=trial.suggest_float("ridge", 1e-3, 100, log=True),
            max_features=trial.suggest_float("columns", 0.1, 1),
            max_bins=32,
            random_state=0,
        ).fit(X, y)
        if binary:
            return metrics.log_loss(y_test, model.predict_proba(X_test))
        return metrics.root_mean_squared_error(y_test, model.predict(X_test))

    with warnings.catch_warnings(action="ignore"):
        study = optuna.create_study(sampler=sampler(seed=seed))
        study.optimize(loss, 50)
    return study.best_value


def tuning():
    from optuna.samplers import GPSampler, TPESampler

    from covary.optuna import Sampler

    heading("Mean rank in tuning histogram boosting", "Table", "covary", "TPE", "Optuna's GP")
    samplers, ranks = (Sampler, TPESampler, GPSampler), []
    for name in TABLES:
        losses = [[tuned(sampler, name, seed) for sampler in samplers] for seed in range(SEEDS)]
        ranks.append(rankdata(losses, axis=1).mean(axis=0))
        row(name, *ranks[-1].tolist())
    row("All", *np.mean(ranks, axis=0).tolist())
