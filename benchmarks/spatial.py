"""Kriging, correlated outputs and simulators, beside the tools that their users know."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import qmc

from benchmarks.harness import DATA, heading, in_fresh_process, ratio, rmse, row, timed
from benchmarks.peers import python314
from covary import GPRegressor

LOW = np.array([0.05, 100, 63070, 990, 63.1, 700, 1120, 9855])
HIGH = np.array([0.15, 50000, 115600, 1110, 116, 820, 1680, 12045])
MODELS = "spherical", "exponential", "gaussian"


def _split(name):
    table = pd.read_parquet(DATA / "spatial" / f"{name}.parquet")
    return (table[table.split == part] for part in ("train", "test"))


def _warm():
    X = np.random.default_rng(0).random((50, 2))
    GPRegressor(coordinates=(0, 1), outputs="correlated").fit(X, X).sample_functions(2)(X)


def _gstools_kriging(train, target, name):
    import gstools as gs

    place, y = [train.x.to_numpy(), train.y.to_numpy()], train[target].to_numpy()
    model = getattr(gs, name.title())(dim=2)
    model.fit_variogram(*gs.vario_estimate(place, y), init_guess="default", max_eval=100_000)
    return gs.krige.Ordinary(model, place, y)


def kriging():
    """Each peer fits three variograms, and is credited with the best on the test rows."""
    _warm()
    heading(
        "Kriging: RMSE (seconds to predict)",
        "Data",
        "covary",
        "Coverage",
        "PyKrige",
        "GSTools",
        "Lead",
    )
    for name, target in (("sic97", "rainfall"), ("walker_lake", "V")):
        train, test = _split(name)
        model = GPRegressor(coordinates=("x", "y")).fit(train[["x", "y"]], train[target])
        seconds, (mean, _) = timed(partial(model.predict, test[["x", "y"]], return_std=True))
        lower, upper = model.predict_interval(test[["x", "y"]])
        peers, place = [[], []], (test.x.to_numpy(), test.y.to_numpy())
        for kind in MODELS:
            with warnings.catch_warnings(action="ignore"):
                gstools_seconds, (gstools_mean, _) = timed(
                    partial(_gstools_kriging(train, target, kind), place)
                )
            pykrige = python314.run_peer(
                python314.predict_pykrige, train.x, train.y, train[target], kind, place
            )
            for results, (taken, predicted) in zip(
                peers, (pykrige, (gstools_seconds, gstools_mean)), strict=True
            ):
                results.append((rmse(test[target].to_numpy(), np.asarray(predicted)), taken))
        best = [(rmse(test[target], mean), seconds), *map(min, peers)]
        cells = ["{:.4g} ({:.2g})".format(*own) for own in best]
        covered = float(np.mean((lower <= test[target]) & (test[target] <= upper)))
        row(name, cells[0], covered, *cells[1:], ratio(min(own[1] for own in best[1:]), seconds))


def conditional_draws():
    """GSTools is timed on ten fields, after the first has cached its kriging."""
    import gstools as gs

    _warm()
    train, _ = _split("walker_lake")
    code = f"""
import time, numpy as np, pandas as pd, covary
rows = pd.read_parquet({str(DATA / "spatial/walker_lake.parquet")!r}).query("split == 'train'")
model = covary.GPRegressor(coordinates=(0, 1)).fit(rows[["x", "y"]].to_numpy(), rows.V)
cells = np.stack(np.meshgrid(np.linspace(1, 260, 300), np.linspace(1, 300, 300)), 2).reshape(-1, 2)
start = time.perf_counter()
draws = model.sample(cells, 100)
print(time.perf_counter() - start)
print(draws.var(axis=1, ddof=1).mean() / np.mean(model.predict(cells, True, latent=True)[1] ** 2))
"""
    seconds, variance, peak = in_fresh_process(code)
    field, axes = (
        gs.CondSRF(_gstools_kriging(train, "V", "exponential")),
        [np.linspace(1, n, 300) for n in (260, 300)],
    )
    field.set_pos(axes, "structured")
    first = timed(partial(field, seed=0))[0]
    theirs = first + 9.9 * timed(lambda: [field(seed=i + 1) for i in range(10)])[0]
    heading(
        "100 draws on 300 × 300 cells",
        "covary (s)",
        "GB",
        "Variance over the posterior's",
        "GSTools (s)",
        "Lead",
    )
    row(seconds, peak, variance, theirs, ratio(theirs, seconds))


def _multitask(X, y, X_new):
    """GPyTorch's Hadamard multitask GP, on logarithms, with the 50 steps of its tutorial."""
    import gpytorch
    import torch

    rows, task = np.nonzero(~np.isnan(logs := np.log(y)))
    centre, scale = np.nanmean(logs, axis=0), np.nanstd(logs, axis=0)
    inputs = torch.tensor(X[rows]), torch.tensor(task[:, None])
    target = torch.tensor(((logs - centre) / scale)[rows, task])

    class Model(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(inputs, target, gpytorch.likelihoods.GaussianLikelihood())
            self.level, self.place = (
                gpytorch.means.ConstantMean(),
                gpytorch.kernels.MaternKernel(0.5),
            )
            self.tasks = gpytorch.kernels.IndexKernel(y.shape[1], rank=y.shape[1] - 1)

        def forward(self, x, i):
            return gpytorch.distributions.MultivariateNormal(
                self.level(x), self.place(x).mul(self.tasks(i))
            )

    torch.manual_seed(0)
    model = Model().double()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    with gpytorch.settings.max_cholesky_size(10_000):
        for _ in range(50):
            optimiser.zero_grad()
            (-evidence(model(*inputs), target)).backward()
            optimiser.step()
        with torch.no_grad():
            mean = model.eval()(
                torch.tensor(X_new), torch.zeros((len(X_new), 1), dtype=torch.long)
            ).mean
    return np.exp(centre[0] + scale[0] * mean.numpy())


def _median(X, y, X_new, outputs):
    model = GPRegressor(coordinates=(0, 1), outputs=outputs).fit(X, y)
    return model.predict_quantiles(X_new, [0.5])[:, 0, 0]


def cokriging():
    """Jura's first metal is known at 259 sites, and the others at all 359."""
    _warm()
    train, test = _split("jura")
    table = pd.concat([train, test])
    X, X_new = (own[["Xloc", "Yloc"]].to_numpy() for own in (table, test))
    heading(
        "Jura: mean absolute error of the median (seconds)",
        "Metals",
        "Default",
        "Correlated",
        "Independent",
        "GPyTorch",
        "Lead",
    )
    for metals in (["Cd", "Ni", "Zn"], ["Cu", "Pb", "Ni", "Zn"]):
        y = table[metals].to_numpy(copy=True)
        y[len(train) :, 0] = np.nan
        jobs = [
            *(partial(_median, outputs=own) for own in ("auto", "correlated", "independent")),
            _multitask,
        ]
        _multitask(X[:20], y[:20], X_new)
        found = [timed(partial(job, X, y, X_new)) for job in jobs]
        cells = (
            f"{np.abs(got - test[metals[0]]).mean():.3g} ({seconds:.2g})" for seconds, got in found
        )
        row(", ".join(metals), *cells, ratio(found[3][0], found[1][0]))

    table = pd.read_parquet(DATA / "spatial" / "argo2016.parquet").sample(frac=1, random_state=0)
    X, y, known = (
        table[["lon", "lat", "day"]],
        table.filter(like="temp"),
        np.arange(len(table)) >= 3000,
    )
    heading("Argo: RMSE at 100 m", "Fit", "Seconds", "RMSE")
    for name, count, outputs in (
        ("One depth", 1, "auto"),
        ("Three, correlated", 3, "correlated"),
        ("Three, default", 3, "auto"),
    ):
        seconds, model = timed(
            partial(GPRegressor(outputs=outputs).fit, X[known], y[known].iloc[:, :count])
        )
        row(name, seconds, rmse(y.temp100[~known], model.predict(X[~known])[:, 0]))


def borehole(X, rate=2 * np.pi, base=1.0):
    """With a rate of 5 and a base of 1.5, it is the cheap version of Xiong et al. (2013)."""
    rw, r, Tu, Hu, Tl, Hl, L, Kw = X.T
    log = np.log(r / rw)
    return rate * Tu * (Hu - Hl) / (log * (base + 2 * L * Tu / (log * rw**2 * Kw) + Tu / Tl))


def _runs(count, seed):
    return qmc.scale(qmc.LatinHypercube(8, rng=seed).random(count), LOW, HIGH)


def simulators():
    """Medians over ten designs. The fidelities have 60 cheap runs, and 10 of those at cost."""
    X_new, found = _runs(2000, 99), []
    for noise_std in (None, 0):
        gp = partial(GPRegressor, noise_std=noise_std)
        for seed in range(10):
            X, cheap = _runs(20, seed), _runs(60, seed)
            slopes = np.column_stack([borehole(X + 1e-20j * e).imag * 1e20 for e in np.eye(8)])
            y = np.column_stack([borehole(cheap), borehole(cheap, 5, 1.5)])
            y[10:, 0] = np.nan
            first, rest = gp().fit(cheap, y[:, 1]), gp().fit(cheap[:10], (y[:, 0] - y[:, 1])[:10])
            predictions = (
                gp().fit(X, borehole(X)).predict(X_new),
                gp().fit(X, borehole(X), y_gradient=slopes).predict(X_new),
                first.predict(X_new) + rest.predict(X_new),
                gp().fit(cheap, y).predict(X_new)[:, 0],
            )
            found.append([rmse(borehole(X_new), own) for own in predictions])
    heading(
        "Borehole: RMSE",
        "noise_std",
        "20 runs",
        "With gradients",
        "Two fidelities, by hand",
        "Two targets",
    )
    for noise_std, errors in zip((None, 0), np.split(np.array(found), 2), strict=True):
        row(noise_std, *np.median(errors, axis=0).tolist())


def claims():
    """Five folds. LightGBM stops early on a fifth of its rows."""
    import lightgbm
    from sklearn.linear_model import PoissonRegressor
    from sklearn.metrics import mean_poisson_deviance

    table = pd.read_parquet(DATA / "spatial" / "australian_motor_claims.parquet").sample(
        frac=1, random_state=0
    )
    y, years, X = table.pop("ClaimNb"), table.pop("Exposure"), table
    dummies = pd.get_dummies(X, drop_first=True).astype(float)
    levels = X.astype(dict.fromkeys(X.columns[1:], "category"))

    def gp(seen):
        return (
            GPRegressor(likelihood="poisson")
            .fit(X[seen], y[seen], exposure=years[seen])
            .predict(X[~seen])
        )

    def glm(seen, alpha=0.0):
        model = PoissonRegressor(alpha=alpha, solver="newton-cholesky")
        return model.fit(dummies[seen], (y / years)[seen], years[seen]).predict(dummies[~seen])

    def trees(seen):
        held = np.arange(len(y)) // 5 % 5 == 0
        fitted, judged = (
            lightgbm.Dataset(levels[own], (y / years)[own], weight=years[own])
            for own in (seen & ~held, seen & held)
        )
        settings = {
            "objective": "poisson",
            "learning_rate": 0.05,
            "verbose": -1,
            "early_stopping_round": 30,
        }
        return lightgbm.train(settings, fitted, 2000, [judged]).predict(levels[~seen])

    heading("Motor claims", "Model", "Poisson deviance", "Seconds a fold")
    for name, job in (
        ("covary", gp),
        ("Poisson GLM", glm),
        ("The same, with a ridge", partial(glm, alpha=1e-4)),
        ("LightGBM", trees),
    ):
        rates, seconds = np.empty(len(y)), 0.0
        for fold in range(5):
            seen = np.arange(len(y)) % 5 != fold
            taken, rates[~seen] = timed(partial(job, seen))
            seconds += taken / 5
        row(name, f"{mean_poisson_deviance(y, rates * years):.6f}", seconds)
