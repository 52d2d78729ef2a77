import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, stats

from benchmarks.campaigns import branin, forrester
from covary import Campaign, GPRegressor
from covary.cli import main
from covary.core.dataset import Dataset
from covary.kernels.check import compute_finite_differences
from covary.suggest import acquisition
from covary.suggest.models import failure_model, safety
from covary.suggest.surrogate import Settings, Surrogate
from covary.suggest.variance import VarianceRemoved
from tests import textbook

SQUARE = {"a": (0, 1), "b": {"min": 0, "max": 1}}
MIXED = {
    "heat": {"min": 20, "max": 90, "step": 5},
    "dose": {"min": 0.001, "max": 10, "log": True},
    "solvent": ["water", "ethanol", "oil"],
}


def yield_of(heat, dose, solvent):
    return 5 * (solvent == "oil") - ((heat - 65) / 20) ** 2 - (np.log10(dose) + 1) ** 2


def played(campaign, function, rounds, batch=1):
    for _ in range(rounds):
        runs = campaign.ask(batch)
        campaign.tell(runs, [function(**run) for run in runs])
    return campaign


def points(runs):
    return np.array([list(run.values()) for run in runs])


@pytest.fixture(scope="module")
def surrogate():
    X = np.random.default_rng(0).random((15, 2))
    return Surrogate.fit(
        Dataset(X, branin(X.T)[:, None]), Settings(5.0), None, np.random.default_rng(0)
    )


@pytest.mark.parametrize("mean", [-30.0, -1.0, 0.3, 8.0])
def test_log_improvement_is_the_integral(mean):
    expected = integrate.quad(
        lambda f: -f * stats.norm.pdf(f, mean), mean - 40, 0, epsabs=0, points=[min(mean, -1)]
    )[0]
    assert_allclose(
        acquisition.log_improvement(np.zeros((1, 1)), np.zeros(1), [None])(
            np.array([[mean]]), np.ones((1, 1))
        )[0],
        np.log(expected),
        rtol=1e-6,
    )


def test_scores_have_the_gradients_that_they_state(surrogate):
    X = np.random.default_rng(1).random((6, 2))
    known, rng = surrogate.posterior, np.random.default_rng(0)
    failures = failure_model(np.vstack([known.points, X[:2] + 0.05]), np.arange(17) >= 15, rng)
    other = Surrogate.fit(
        Dataset(known.points, np.sin(9 * known.points[:, :1])), Settings(0.2), None, rng
    ).posterior
    one = acquisition.log_improvement(-np.ones((1, 1)), -np.ones(1), [None])
    two = acquisition.log_improvement(np.array([[-1, 0.5], [0, 0.1]]), np.ones(2), [None, 0.3])
    for term in (
        ([known], acquisition.discounted(one, surrogate.noise)),
        ([known, other], two),
        ([known], acquisition.log_variance),
        ([other], acquisition.log_probability(0.2, -1)),
    ):
        score = acquisition.Score(term, *safety(failures))
        measured = compute_finite_differences(lambda X, score=score: score(X).sum(), X)
        assert_allclose(score.with_gradient(X)[1], measured, rtol=1e-4, atol=1e-3)


def test_the_variance_removed_is_what_adding_the_run_removes(surrogate):
    X, everywhere = np.split(np.random.default_rng(1).random((40, 2)), [3])
    after = (surrogate.fantasize(x[None], surrogate.noise) for x in X)
    before, *others = (
        s.posterior.predict_moments(everywhere).variance.sum() for s in (surrogate, *after)
    )
    removed = VarianceRemoved(surrogate, X, everywhere, 1)
    assert_allclose(np.exp(removed.logs()), before - np.array(others))
    removed.add(0)
    again = VarianceRemoved(surrogate.fantasize(X[:1], surrogate.noise), X, everywhere, 1)
    assert_allclose(removed.logs(), again.logs())


def test_function_draws_have_the_posteriors_moments(surrogate):
    X, rng = np.random.default_rng(1).random((4, 2)), np.random.default_rng(2)
    draws = surrogate.draws(X, 10_000, rng)
    mean, variance, _ = surrogate.posterior.predict_moments(X)
    assert np.abs((draws.mean(axis=1) - mean[:, 0]) / draws.std(axis=1)).max() < 0.05
    assert_allclose(draws.var(axis=1), variance[:, 0], rtol=0.15)


@pytest.mark.slow
def test_200_noise_free_steps_converge_and_never_repeat():
    campaign = played(Campaign(SQUARE), lambda a, b: branin([a, b]), 200)
    assert len(np.unique(points(campaign.runs).round(6), axis=0)) == 200
    assert campaign.best()[1] < 1e-4


@pytest.mark.parametrize(("rounds", "batch"), [(8, 4), (3, 30)])
def test_batches_in_a_mixed_space(rounds, batch):
    campaign = played(Campaign(MIXED, "max"), yield_of, rounds, batch)
    runs, (best, result) = pd.DataFrame(campaign.runs), campaign.best()
    assert not runs.duplicated().any() and set(runs.heat) <= set(range(20, 95, 5))
    assert runs.dose.between(0.001, 10).all() and best["solvent"] == "oil" and result > 4.9


def test_an_early_failure_leaves_the_design_spread_out():
    runs = Campaign({"a": (0, 1), "b": (0, 1)}).tell([(0.4, 0.4)], ["failed"]).ask(8)
    X = pd.DataFrame(runs).to_numpy()
    assert X.std(axis=0).min() > 0.2 and np.linalg.norm(X - 0.4, axis=1).min() > 0.25


def test_runs_are_known_again_after_pandas_or_a_spreadsheet_has_held_them():
    campaign = Campaign({"a": (0, 1), "group": ["-OH", "+ve"]})
    runs = pd.DataFrame(campaign.ask(3)).astype({"a": "float32"})
    campaign.tell(runs.assign(group="'" + runs.group), pd.Series([1, None, 3], dtype="Float64"))
    assert campaign.results == [1, None, 3]


@pytest.mark.parametrize("strategy", ["variance", "uncertainty"])
@pytest.mark.slow
def test_exploring_beats_random_choice(strategy):
    grid, errors = np.linspace(0, 1, 100)[:, None], []
    for seed in range(4):
        campaign = Campaign({"x": (0, 1)}, "explore", strategy=strategy, random_state=seed)
        designs = (
            points(played(campaign, lambda x: forrester([x]), 12).runs),
            np.random.default_rng(seed).random((12, 1)),
        )
        errors.append(
            [
                textbook.compute_rmse(
                    GPRegressor().fit(X, forrester(X.T)).predict(grid), forrester(grid.T)
                )
                for X in designs
            ]
        )
    assert np.mean(errors, axis=0) @ [2, -1] < 0


def test_first_runs_fill_the_space_even_over_several_asks():
    campaign = Campaign(SQUARE)
    X = points(campaign.ask(5) + campaign.ask(11))
    assert len(np.unique(np.floor(4 * X), axis=0)) == 16


@pytest.mark.slow
def test_pending_runs_are_respected_and_failures_avoided():
    campaign = played(Campaign(SQUARE), lambda a, b: branin([a, b]), 1, 10)
    first, second = points(campaign.ask() + campaign.ask())
    assert np.linalg.norm(first - second) > 0.02
    failures = []
    for seed in range(3):
        risky = Campaign(SQUARE, random_state=seed)
        played(risky, lambda a, b: "failed" if a < 0.3 else a + (b - 0.5) ** 2, 40)
        failures.append(np.sum(points(risky.runs)[:, 0] < 0.28))
        assert risky.best()[1] < 0.31
    assert np.mean(failures) < 7


@given(
    low=st.integers(-50, 50), step=st.sampled_from([0.1, 0.25, 3, 1e-7]), count=st.integers(2, 5)
)
def test_a_finite_space_is_used_up_exactly_once(low, step, count):
    space = {
        "x": {
            "min": round(low * step, 9),
            "max": round((low + count - 0.5) * step, 9),
            "step": step,
        },
        "c": [True, False],
    }
    campaign = played(Campaign(space), lambda x, c: (x / step - low - 1) ** 2 + c, count, 2)
    assert len({tuple(run.values()) for run in campaign.runs}) == 2 * count
    with pytest.raises(ValueError, match="the space is exhausted"):
        campaign.ask()


def test_a_pool_of_labels_is_asked_near_the_boundary():
    X = np.random.default_rng(0).uniform(-1, 1, (500, 2))
    campaign = Campaign(pool=X, goal="explore").tell(X[:30], np.where(X[:30, 0] > 0, "yes", "no"))
    asked = points(campaign.ask(5))
    assert np.abs(asked[:, 0]).max() < 0.3 and np.ptp(asked[:, 1]) > 0.8


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x = { min = 2, max = 1 }", "not below its max"),
        ("x = { min = 0, maks = 1 }", "unknown key 'maks'"),
        ("x = { min = 0, max = 1, log = true }", "positive min"),
        ("x = { min = 0, max = 1, step = -1 }", "step -1"),
        ("x = { min = 0, max = inf }", "are numbers"),
        ("x = []", "variable 'x' is"),
        ("x = ['a', 'A']", "twice"),
        ("x = 1 2", "line 1"),
        ("x = " + "[" * 5000, "cannot read the space file"),
        ("", "1 to 500 variables"),
    ],
    ids=lambda text: text[:30],
)
def test_a_malformed_space_file_is_named(line, message, tmp_path):
    (tmp_path / "s.toml").write_text(line)
    with pytest.raises(ValueError, match=message):
        Campaign(tmp_path / "s.toml")


@pytest.mark.parametrize(
    ("runs", "results", "message"),
    [
        ([{"heat": 20}], [1], "no value of 'dose'"),
        ([[20, 1, None]], [1], "None is not a choice"),
        ([[20, 0, "oil"]], [1], "log scale"),
        ([[20, 1, "oil"]], [1, 2], "1 runs, but 2 results"),
        ([[20, 1, "oil"]], ["high"], "'high' is not a number"),
    ],
)
def test_a_bad_tell_is_named_and_changes_nothing(runs, results, message):
    campaign = Campaign(MIXED)
    with pytest.raises(ValueError, match=message):
        campaign.tell(runs, results)
    assert campaign.runs == []


def suggest(*words):
    return CliRunner().invoke(
        main, ["suggest", "runs.csv", "--target", "yield", *words], catch_exceptions=False
    )


def test_the_command_needs_no_memory_between_rounds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.toml").write_text(
        "heat = { min = 20, max = 90, step = 5 }\ndose = { min = 0.001, max = 10, log = true }\n"
        'solvent = ["water", "ethanol", "oil"]'
    )
    Path("runs.csv").write_text("Heat;dose;solvent;yield\n")
    rounds = []
    for _ in range(6):
        new = pd.read_csv(
            io.StringIO(suggest("--space", "s.toml", "--goal", "max", "-n", "5").stdout)
        )
        assert list(new) == [*MIXED, "yield", "mean", "std", "lower", "upper"]
        assert new["yield"].isna().all()
        results = [yield_of(*run) for run in new[list(MIXED)].to_numpy()]
        rounds.append(new.assign(**{"yield": [*results[:4], ["Failed", None][len(rounds) % 2]]}))
        pd.concat(rounds).to_csv("runs.csv", index=False, sep=";")
    assert not pd.concat(rounds)[list(MIXED)].duplicated().any() and max(results) > 4.5
    assert rounds[0]["mean"].isna().all() and (new.lower < new["mean"]).all()
    record = json.loads(
        suggest("--space", "s.toml", "--goal", "min", "--json", "--plot", "p.png").stdout
    )
    assert (record["finished"], record["pending"], record["failed"]) == (24, 3, 3)
    assert Path("p.png").stat().st_size


def test_the_command_returns_a_pools_own_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pool = pd.DataFrame(
        {"id": [f"00{i}" for i in range(20)], "x": np.linspace(0, 1, 20), "note": "=1+1"}
    )
    pool.to_csv("pool.csv", index=False)
    pool[["id", "x"]][::3].assign(**{"yield": (pool.x - 0.55) ** 2}).to_csv("runs.csv", index=False)
    assert (
        suggest("--pool", "pool.csv", "--goal", "min")
        .stdout.splitlines()[1]
        .startswith(('"0010","0.5', '"0011","0.5'))
    )
    assert (
        "only 13 can be suggested"
        in suggest("--pool", "pool.csv", "--goal", "min", "-n", "14").stderr
    )
