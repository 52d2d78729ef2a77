"""Constraints, several goals, and results that misbehave."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import covary
from benchmarks.goals import hypervolume
from covary import Campaign, plots
from covary.cli import main
from covary.suggest import acquisition
from covary.suggest.constraints import parsed
from tests.suggest.test_campaign import SQUARE, played, points

MIXTURE = {
    "a": (0, 80),
    "b": {"min": 5, "max": 60, "step": 5},
    "c": {"min": 0, "max": 50, "step": 0.5},
}
optuna.logging.set_verbosity(optuna.logging.ERROR)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a + 2*b <= 10", [({"a": 1, "b": 2}, 10, False)]),
        ("(A - b) / 2 ≥ 1e-1 - a", [({"a": -1.5, "b": 0.5}, -0.1, False)]),
        ("water (ml) + `dry mass` = 5", [({"water (ml)": 1, "dry mass": 1}, 5, True)]),
        ("1 <= -a * 2 <= 3", [({"a": 2}, -1, False), ({"a": -2}, 3, False)]),
    ],
)
def test_a_constraint_is_read_as_linear(text, expected):
    assert [own[1:4] for own in parsed(text, ["a", "b", "water (ml)"])] == expected


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        (["a * b <= 3"], "must be linear"),
        (["open('f', 'w') <= 3"], "must be linear"),
        (["a + b"], "needs <="),
        (["a <= " + "(" * 3000], "write it like"),
        (["a + bb <= 3"], "'bb' is not among the variables"),
        (["a + b + c == 300"], "no run within the variables' ranges"),
        (["b + c == 20.2"], "no run within the variables' steps"),
        (["cost <= 1", "cost >= 2"], "between its limits"),
    ],
)
def test_a_bad_constraint_is_named(constraints, message):
    with pytest.raises(ValueError, match=message):
        Campaign(MIXTURE, {"y": "max"}, constraints=constraints)


@settings(max_examples=8)
@given(
    seed=st.integers(0, 99),
    step=st.sampled_from([None, 0.1, 5]),
    strategy=st.sampled_from(["improvement", "thompson", "variance"]),
)
@pytest.mark.slow
def test_every_suggestion_meets_the_constraints_on_its_steps(seed, step, strategy):
    space = {**MIXTURE, "a": {"min": 0, "max": 80, "step": step}, "heat": (20, 90)}
    rules = ["a + b + c == 100", "0.3 * a + 0.7 * c <= 0.5 * heat", "b < 40"]
    goal = "explore" if strategy == "variance" else "min"
    campaign = Campaign(space, goal, constraints=rules, strategy=strategy, random_state=seed)
    runs = pd.DataFrame(played(campaign, lambda a, b, c, heat: (a - 70) ** 2 + heat, 3, 4).runs)
    assert_allclose(runs.a + runs.b + runs.c, 100, atol=1e-8)
    assert (0.3 * runs.a + 0.7 * runs.c <= 0.5 * runs.heat + 1e-8).all() and runs.b.max() < 40
    assert not (runs.b % 5).any() and not (runs.c % 0.5).any() and runs.a.between(0, 80).all()
    assert not runs.duplicated().any()


def test_a_mixtures_optimum_is_found():
    def loss(a, b, c, d):
        return (a - 0.5) ** 2 + (b - 0.3) ** 2 + (c - 0.4) ** 2 + d

    campaign = played(
        Campaign(dict.fromkeys("abcd", (0, 1)), constraints="a + b + c + d = 1"), loss, 25
    )
    assert_allclose(
        points([campaign.best()[0], campaign.optimum()[0]]),
        [[0.433, 0.233, 0.333, 0]] * 2,
        atol=0.03,
    )


@pytest.mark.parametrize("targets", [[None, None], [None, 0.2, None]])
def test_the_gain_in_hypervolume_is_that_of_draws(targets):
    rng, count = np.random.default_rng(0), len(targets)
    front, reference, mean = rng.random((5, count)), np.full(count, 1.1), np.full(count, 0.3)
    draws = mean + 0.3 * rng.standard_normal((1500, count))
    draws[:, 1] = draws[:, 1] if targets[1] is None else np.abs(draws[:, 1] - targets[1])
    gains = [hypervolume(np.vstack([front, own]), reference) for own in draws] - hypervolume(
        front, reference
    )
    found = acquisition.log_improvement(front, reference, targets)(
        mean[:, None], np.full((count, 1), 0.09)
    )[0]
    assert np.exp(found) == pytest.approx(gains.mean(), abs=3 * gains.std() / np.sqrt(1500))


def test_several_goals_with_a_limit_give_a_front():
    def measured(a, b):
        return {"strength": a - (b - 0.5) ** 2, "cost": a**2, "viscosity": 10 * a}

    campaign = Campaign(SQUARE, {"strength": "max", "cost": "min"}, constraints=["viscosity <= 7"])
    front = points([run for run, _ in played(campaign, measured, 12, 2).pareto()])
    assert (
        len(front) > 10
        and 0.65 < front[:, 0].max() <= 0.7
        and np.median(np.abs(front[:, 1] - 0.5)) < 0.03
    )
    assert campaign.predict([[0.3, 0.5]])["cost_mean"] == pytest.approx(0.09, abs=0.01)
    new = campaign.ask(20)
    assert np.mean(points(new)[:, 0] < 0.72) > 0.9
    drawn = {line.get_label(): line for line in plots.pareto(campaign, Figure().subplots()).lines}
    assert_allclose(drawn["Next"].get_xdata(), campaign.predict(new)["strength_mean"])
    with pytest.raises(ValueError, match="pareto"):
        campaign.best()


def test_a_goal_may_be_a_value_and_results_may_come_in_parts():
    campaign = played(Campaign(SQUARE, 1.3), lambda a, b: np.exp(a) + b, 12)
    assert campaign.best()[1] == pytest.approx(1.3, abs=0.01)
    campaign = Campaign(SQUARE, {"x": "min", "y": 2.0})
    runs = campaign.ask(2)
    campaign.tell(runs, pd.DataFrame({"x": [1, 2], "y": [None, 4]})).tell(runs[0], {"y": 3})
    assert campaign.results == [{"x": 1, "y": 3}, {"x": 2, "y": 4}]
    with pytest.raises(ValueError, match="a result has 'Y'"):
        campaign.tell(runs[0], {"x": 1, "Y": 3})


@pytest.mark.parametrize("wild", [1e6, np.inf, 30.0])
def test_diverged_runs_are_harmless(wild):
    campaign = played(
        Campaign(SQUARE), lambda a, b: wild if a > 0.75 else (a - 0.6) ** 2 + (b - 0.3) ** 2, 30
    )
    assert campaign.best()[1] < 3e-3


def test_failures_are_modelled():
    X = np.random.default_rng(0).random((40, 2))
    campaign = Campaign(SQUARE).tell(X, [b if a < 0.6 else "failed" for a, b in X])
    low, high = campaign.probability_of_failure([[0.2, 0.5], [0.9, 0.5]])
    assert low < 0.2 < 0.8 < high


def test_old_runs_inform_but_are_not_named_as_best():
    campaign = Campaign({"x": (0.5, 1), "solvent": ["water", "oil", None]})
    old = [{"x": x, "solvent": "acetone" if x > 0.8 else "oil"} for x in np.linspace(0, 1, 9)]
    campaign.tell(old, [run["x"] - 1 * (run["solvent"] == "acetone") for run in old])
    assert campaign.best()[0] == {"x": 0.5, "solvent": "oil"} and campaign.runs == old
    new = pd.DataFrame(campaign.ask(6))
    assert new.x.between(0.5, 1).all() and "acetone" not in set(new.solvent)
    assert len(campaign.tell(new, new.x).runs) == 15


def test_a_log_spaced_list_is_read_on_a_log_scale():
    space = {"rate": [0, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1], "x": (0, 1)}
    campaign = played(
        Campaign(space), lambda rate, x: (np.log10(rate + 1e-6) + 4) ** 2 + (x - 0.3) ** 2, 20
    )
    assert campaign.best()[0]["rate"] == 1e-4


def test_known_errors_weigh_runs_and_noise_earns_replicates():
    X, y = np.linspace(0, 1, 9)[:, None], (np.linspace(0, 1, 9) - 0.25) ** 2
    y[7] = -1
    assert Campaign({"x": (0, 1)}).tell(X, y, np.where(y < 0, 3, 0.01)).best()[0] == {"x": 0.25}
    rng = np.random.default_rng(0)
    noisy = played(
        Campaign({"x": [1, 2, 3, 4, 5]}, noise_std=1), lambda x: abs(x - 2) + rng.normal(), 25
    )
    assert np.bincount(points(noisy.runs)[:, 0]).argmax() == noisy.best()[0]["x"] == 2


def test_the_command_takes_goals_and_constraints_and_says_what_it_found(tmp_path, monkeypatch):
    def suggest(words):
        return CliRunner().invoke(
            main, f"suggest runs.csv --space s.toml {words}".split(), catch_exceptions=False
        )

    monkeypatch.chdir(tmp_path)
    Path("s.toml").write_text(
        "a = { min = 0, max = 100 }\nb = { min = 0, max = 100 }\nidle = { min = 0, max = 1 }\n"
        '[constraints]\ntotal = "a + b == 100"'
    )
    a = np.arange(5, 100, 7.5)
    table = pd.DataFrame(
        {
            "a": a,
            "b": 100 - a,
            "idle": a * 0.37 % 1,
            "y": -((a - 41) ** 2) / 100,
            "cost": a,
            "Viscosity": a / 10,
        }
    )
    table.assign(y=table.y.mask(a > 90, -np.inf)).to_csv("runs.csv", index=False)
    result = suggest("--target y --goal max -n 3 --plot p.png")
    new = pd.read_csv(io.StringIO(result.stdout))
    assert_allclose(new.a + new.b, 100)
    assert (new.a.round(1) == new.a).all() and "Best so far: a 42.5, b 57.5" in result.stderr
    assert "count as failures (line 14" in result.stderr and "idle 0%" in result.stderr
    record = json.loads(suggest("--target y --goal max --constraint viscosity<=3 --json").stdout)
    assert record["optimum"]["a"] == pytest.approx(30, abs=1) and record["best"][0]["a"] == 27.5
    result = suggest("--target y,cost --goal max,min --plot p.png")
    assert "6 of the runs so far" in result.stderr and "cost_upper" in result.stdout
    assert "for each --target" in suggest("--target y,cost --goal max").stderr


def test_optuna_with_branches_pruning_and_failures():
    def objective(trial):
        if trial.number % 9 == 4:
            raise optuna.TrialPruned
        if trial.suggest_categorical("kind", ["tree", None]):
            return -2 - trial.suggest_int("depth", 1, 20) / 20
        if (rate := trial.suggest_float("rate", 1e-5, 1, log=True)) > 0.1:
            raise ArithmeticError
        return -((np.log10(rate) + 3) ** 2) - trial.suggest_float("drop", 0, 1, step=0.1)

    study = optuna.create_study(sampler=covary.optuna.Sampler(seed=0), direction="maximize")
    study.optimize(objective, 30, catch=[ArithmeticError])
    assert study.best_value > -0.01
    pickle.loads(pickle.dumps(study)).optimize(objective, 4, n_jobs=2, catch=[ArithmeticError])


def test_optuna_with_several_objectives_a_constraint_and_a_used_up_space():
    def objective(trial):
        a, b = (trial.suggest_float(name, 0, 1) for name in "ab")
        trial.set_constraint("most", a - 0.6)
        return a - (b - 0.5) ** 2, a**2

    study = optuna.create_study(
        sampler=covary.optuna.Sampler(seed=0), directions=["maximize", "minimize"]
    )
    study.optimize(objective, 22)
    late = pd.DataFrame([trial.params for trial in study.trials[12:]])
    assert (late.b - 0.5).abs().median() < 0.05 and late.a.max() < 0.62
    study = optuna.create_study(sampler=covary.optuna.Sampler(seed=0))
    study.optimize(lambda trial: trial.suggest_int("n", 1, 3), 6)
    assert {trial.value for trial in study.trials[:3]} == {1, 2, 3}


def test_a_plateau_does_not_make_other_results_diverged():
    campaign = Campaign({"a": (0, 10)}, {"y": "max"}, constraints="purity >= 90")
    purity = [99.99, 99.99, 99.991, 99.99, 98.5, 97, 95, 93]
    campaign.tell(
        [[a] for a in range(8)], [pd.Series({"purity": p, "y": a}) for a, p in enumerate(purity)]
    )
    assert campaign.best() == ({"a": 7}, {"y": 7, "purity": 93})


@pytest.mark.parametrize("count", [2, 20])
def test_a_limit_may_have_no_result_yet(count):
    campaign = played(
        Campaign(SQUARE, {"y": "max"}, constraints="v <= 5"), lambda a, b: {"y": a}, 1, 6
    )
    assert points(campaign.ask(count))[:, 0].max() > 0.9 and campaign.pareto() == []


def test_linked_equalities_and_log_scales_under_constraints():
    rules = ["a + b + c == 100", "a == 2 * b", "b == 2 * c"]
    runs = points(Campaign(dict.fromkeys("abcd", (0, 100)), constraints=rules).ask(4))
    assert_allclose(runs[:, :3], [np.array([400, 200, 100]) / 7] * 4)
    wide = {"min": 1e-9, "max": 1e3, "log": True}
    runs = points(Campaign({"a": wide, "b": wide}, constraints="a <= b").ask(16))
    assert np.median(runs[:, 0]) < 0.01 and (runs[:, 0] <= runs[:, 1]).all()
