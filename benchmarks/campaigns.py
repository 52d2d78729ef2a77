"""Campaigns: exploring beside random choice, and optimising beside BoTorch and Optuna."""

import warnings
from functools import partial

import numpy as np
from scipy.stats.qmc import Sobol

from benchmarks.harness import heading, ratio, rmse, row, timed
from covary import Campaign, GPRegressor

EVALUATIONS, SEEDS = 60, 10
_HARTMANN_RATES = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
_HARTMANN_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


# Each takes a point of the unit cube. Those to be minimised are shifted to a least value of zero.
def branin(u):
    a, b = 15 * u[0] - 5, 15 * u[1]
    bowl = (b - 5.1 / (4 * np.pi**2) * a**2 + 5 / np.pi * a - 6) ** 2
    return bowl + 10 * (1 - 1 / (8 * np.pi)) * (np.cos(a) + 1)


def hartmann(u):
    wells = np.exp(-(_HARTMANN_RATES * (u - _HARTMANN_CENTRES) ** 2).sum(axis=1))
    return 3.3223680114155147 - wells @ [1, 1.2, 3, 3.2]


def levy(u):
    w = 1 + (20 * u - 11) / 4
    middle = ((w[:-1] - 1) ** 2 * (1 + 10 * np.sin(np.pi * w[:-1] + 1) ** 2)).sum()
    return (
        np.sin(np.pi * w[0]) ** 2 + middle + (w[-1] - 1) ** 2 * (1 + np.sin(2 * np.pi * w[-1]) ** 2)
    )


def forrester(u):
    return (6 * u[0] - 2) ** 2 * np.sin(12 * u[0] - 4)


def borehole(u):
    low = np.array([0.05, 100, 63070, 990, 63.1, 700, 1120, 9855])
    high = np.array([0.15, 50000, 115600, 1110, 116, 820, 1680, 12045])
    rw, r, Tu, Hu, Tl, Hl, L, Kw = low + u * (high - low)
    reach = np.log(r / rw)
    return 2 * np.pi * Tu * (Hu - Hl) / (reach * (1 + 2 * L * Tu / (reach * rw**2 * Kw) + Tu / Tl))


PROBLEMS = {
    "Branin": (branin, 2, 0.0),
    "Hartmann-6": (hartmann, 6, 0.0),
    "Levy-10, noise 2": (levy, 10, 2.0),
}


class Ours:
    def __init__(self, d, seed, goal="min"):
        self.campaign = Campaign({f"x{i}": (0, 1) for i in range(d)}, goal, random_state=seed)

    def tell(self, x, y):
        self.campaign.tell([x], [y])

    def ask(self):
        return np.array(list(self.campaign.ask()[0].values()))


class BoTorch:
    """SingleTaskGP and analytic log expected improvement, with the tutorials' search settings."""

    def __init__(self, d, seed):
        import torch

        torch.manual_seed(seed)
        self.X, self.y, self.bounds = [], [], torch.tensor([[0.0] * d, [1.0] * d]).double()

    def tell(self, x, y):
        self.X.append(x)
        self.y.append([-y])

    def ask(self):
        import torch
        from botorch.acquisition import LogExpectedImprovement
        from botorch.fit import fit_gpytorch_mll
        from botorch.models import SingleTaskGP
        from botorch.optim import optimize_acqf
        from gpytorch.mlls import ExactMarginalLogLikelihood

        X, y = torch.tensor(np.array(self.X)), torch.tensor(np.array(self.y))
        model = SingleTaskGP(X, y)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        score = LogExpectedImprovement(model, y.max())
        return optimize_acqf(score, self.bounds, 1, 10, 512)[0][0].numpy()


class Optuna:
    def __init__(self, d, seed):
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.study = optuna.create_study(
            sampler=optuna.samplers.GPSampler(seed=seed, n_startup_trials=2)
        )
        self.space = {f"x{i}": optuna.distributions.FloatDistribution(0, 1) for i in range(d)}
        self.trial, self.finished = None, optuna.trial.create_trial

    def tell(self, x, y):
        if self.trial:
            self.study.tell(self.trial, y)
        else:
            params = dict(zip(self.space, x, strict=True))
            self.study.add_trial(self.finished(params=params, distributions=self.space, value=y))

    def ask(self):
        self.trial = self.study.ask(self.space)
        return np.array([self.trial.params[name] for name in self.space])


def run(kind, function, d, noise, seed, evaluations=EVALUATIONS):
    """Start from d + 3 Sobol' points. Return the points, their true values, and seconds an ask."""
    rng, chooser, X, seconds = np.random.default_rng(seed), kind(d, seed), [], []
    with warnings.catch_warnings(action="ignore"):
        starts = list(Sobol(d, rng=seed).random(d + 3))
        for i in range(evaluations):
            spent, x = (0, starts[i]) if i < len(starts) else timed(chooser.ask)
            chooser.tell(x, function(x) + noise * rng.normal())
            X.append(x)
            seconds.append(spent)
    return np.array(X), np.array(list(map(function, X))), np.mean(seconds[len(starts) :])


def optimisation():
    kinds = Ours, BoTorch, Optuna
    columns = "covary", "BoTorch", "Optuna", "Speed against the faster"
    heading("Median log10 regret after 60 runs (ms a suggestion)", "Function", *columns)
    for name, problem in PROBLEMS.items():
        found = [[run(kind, *problem, seed)[1:] for kind in kinds] for seed in range(SEEDS)]
        regret = np.median([[np.log10(y.min() + 1e-12) for y, _ in own] for own in found], axis=0)
        seconds = np.median([[spent for _, spent in own] for own in found], axis=0)
        cells = (f"{r:.2f} ({1e3 * s:.1f})" for r, s in zip(regret, seconds, strict=True))
        row(name, *cells, ratio(min(seconds[1:]), seconds[0]))


def exploration():
    heading("Held-out RMSE over 20 seeds", "Function", "Runs", "explore", "Random", "Seeds won")
    for function, d, budget in ((forrester, 1, 12), (branin, 2, 25), (borehole, 8, 40)):
        X_test, errors = np.random.default_rng(99).random((2000, d)), []
        y_test = np.array(list(map(function, X_test)))
        for seed in range(20):
            chosen = run(partial(Ours, goal="explore"), function, d, 0.0, seed, budget)[0]
            designs = chosen, np.random.default_rng(seed).random((budget, d))
            fits = (GPRegressor().fit(X, list(map(function, X))) for X in designs)
            errors.append([rmse(y_test, fit.predict(X_test)) for fit in fits])
        won = sum(ours < theirs for ours, theirs in errors)
        row(function.__name__, budget, *map(float, np.mean(errors, axis=0)), won)


def coverage():
    """Each suggestion's 95% interval, as it was printed, against the result that came."""
    heading("Coverage of suggested runs", "Function", "Noise", "Runs", "Coverage")
    for function, d, noise in (
        (branin, 2, 0.0),
        (branin, 2, 5.0),
        (hartmann, 6, 0.0),
        (hartmann, 6, 0.1),
        (levy, 10, 2.0),
        (borehole, 8, 1.0),
    ):
        hits = []
        for seed in range(SEEDS):
            campaign, rng = Ours(d, seed).campaign, np.random.default_rng(seed)
            for _ in range(10):
                X = [list(run.values()) for run in campaign.ask(4)]
                y = np.array([function(np.array(x)) + noise * rng.normal() for x in X])
                if campaign.informed:
                    found = campaign.predict(X)
                    hits.extend((found["lower"] <= y) & (y <= found["upper"]))
                campaign.tell(X, y)
        row(function.__name__, noise, len(hits), float(np.mean(hits)))
