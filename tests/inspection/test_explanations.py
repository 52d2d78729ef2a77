import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

from covary import GPClassifier, GPRegressor, kernels, load, methods, plots
from covary.cli import main
from covary.inspection import effects
from tests import textbook

rng = np.random.default_rng(0)
X = rng.normal(size=(260, 4))
f = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2])
y = f + 0.2 * rng.normal(size=260)


@pytest.fixture(scope="module")
def model():
    return GPRegressor().fit(X, np.exp(y / 2))


def curve(model, column, rows=None):
    ax = plots.effect(model, column, rows, Figure().subplots())
    (x, mean), edge = ax.lines[0].get_data(), ax.collections[0].get_paths()[0].vertices
    return x, mean, np.array([np.ptp(edge[edge[:, 0] == own, 1]) / 3.92 for own in x])


def test_an_effect_is_the_average_over_the_rows_with_that_averages_band(model):
    x, mean, std = curve(model, 2)
    for i in (4, 20, 33):
        rows = np.where(np.arange(4) == 2, x[i], X)
        drawn = model.sample(rows, 1000).mean(axis=0)
        assert mean[i] == pytest.approx(model.predict(rows).mean(), abs=0.1 * drawn.std())
        assert std[i] == pytest.approx(drawn.std(), rel=0.15)


def test_a_rare_classes_effect_is_its_average_probability():
    fitted = GPClassifier().fit(X, y > 1.6)
    x, mean, _ = curve(fitted, 3, X)
    right = fitted.predict_proba(np.where(np.arange(4) == 3, x[20], X))[:, 1].mean()
    assert mean[20] == pytest.approx(right, rel=0.02)


def test_the_interacting_pair_comes_first_on_the_transforms_scale(model):
    (share, *pair), (next_share, *_) = effects.interactions(model, X, 0)[:2]
    assert sorted(pair) == [0, 1] and share > 0.3 and next_share < 0.05
    low, _, high = plots.interaction(model, ax=Figure().subplots()).lines
    assert np.diff(low.get_ydata()).sum() < 0 < np.diff(high.get_ydata()).sum()


def test_contributions_are_shapley_values_whatever_else_is_asked(model, tmp_path):
    found = model.explain(X[:4])
    assert_allclose(sum(found.values()), model.predict(X[:4]), atol=1e-9)
    exact = textbook.compute_shapley_values(model.predict, X[:4], X)
    assert (
        np.abs(np.column_stack(list(found.values())[1:]) - exact).max() < 0.02 * np.exp(y / 2).std()
    )
    model.save(tmp_path / "m")
    assert_allclose(load(tmp_path / "m").explain(X[2:3])["x1"], found["x1"][2], atol=1e-7)
    ax = plots.waterfall(model, X, Figure().subplots(), row=2)
    assert ax.lines[1].get_xdata()[0] == pytest.approx(model.predict(X[2:3])[0])


@pytest.mark.parametrize("columns", [1, 2, 5])
def test_pairwise_terms_are_shared_exactly(columns):
    rows = np.random.default_rng(columns).normal(size=(30, columns))
    kernel = kernels.Linear() * kernels.Linear() + kernels.Linear()
    fitted = GPRegressor(kernel, noise_std=0.1, optimize=False).fit(rows, y[:30])
    found = np.column_stack(list(fitted.explain(rows[:3], rows[10:]).values())[1:])
    assert_allclose(
        found, textbook.compute_shapley_values(fitted.predict, rows[:3], rows[10:]), atol=1e-8
    )


def test_contributions_follow_the_users_columns_targets_and_exposure():
    table = pd.DataFrame(
        {
            "id": np.arange(60),
            "baseline": np.where(np.arange(60) % 7, X[:60, 0], np.nan),
            "day": pd.date_range("2020-01-01", periods=60),
            "kind": np.resize([*"abc"], 60),
        }
    )
    several = GPRegressor(outputs="independent").fit(table, np.column_stack([y, -y])[:60])
    found = several.explain(table[:8])
    assert [*found] == ["baseline", "id", "baseline (column)", "day", "kind"]
    assert_allclose(sum(found.values()), several.predict(table[:8]), atol=1e-9)
    assert not found["id"].any()
    classes = GPClassifier().fit(table, np.digitize(y[:60], [-0.5, 0.5]))
    ax = plots.waterfall(classes, table, Figure().subplots())
    assert ax.get_xlabel() == f"Probability of {classes.predict(table[:1])[0]}"
    assert plots.effect(several, "kind", ax=ax, target="y0").get_xlabel() == "y0"
    with pytest.raises(ValueError, match="target must be one of"):
        plots.effect(several, "kind", target=2)
    assert_allclose(sum(classes.explain(table[:2]).values()), classes.predict_proba(table[:2]))
    counts = GPRegressor(likelihood="poisson", method="sparse").fit(X[:40], y[:40].clip(0).round())
    total = sum(counts.explain(X[:2], exposure=[2, 5]).values())
    assert_allclose(total, counts.predict(X[:2], exposure=[2, 5]))


@pytest.mark.slow
def test_sobol_indices_of_ishigamis_function():
    runs, results, truth = textbook.sample_ishigami(300, 0)
    found = GPRegressor().fit(runs, results).sensitivity()
    assert found["column"] == ["x0", "x1", "x2"]
    assert_allclose([found["first"], found["total"]], truth, atol=0.03)
    few = GPRegressor(kernels.Matern()).fit(runs[:40], results[:40]).sensitivity()
    assert (few["total_std"] > 2 * found["total_std"]).all()


def test_groups_take_the_credit_from_a_column_that_only_tells_them_apart(tmp_path):
    rng = np.random.default_rng(1)

    def visits():
        patient = np.repeat(np.arange(40), 5)
        rows = np.column_stack([rng.normal(size=40)[patient], rng.normal(size=200)])
        return (
            rows,
            rng.normal(size=40)[patient] + rows[:, 1] / 2 + rng.normal(size=200) / 5,
            patient,
        )

    rows, results, patient = visits()
    fitted = GPRegressor().fit(rows, results, groups=patient)
    assert GPRegressor().fit(rows, results).feature_importances_[0] > 0.5
    assert fitted.feature_importances_[0] < 0.2
    rows, results, _ = visits()
    fitted.save(tmp_path / "m")
    lower, upper = load(tmp_path / "m").predict_interval(rows)
    assert 0.88 < np.mean((lower < results) & (results < upper)) < 1
    assert_allclose(lower[7], fitted.predict_interval(rows[7:8])[0])
    with pytest.raises(ValueError, match="groups is empty in 1 row;"):
        GPRegressor().fit(rows, results, groups=[None, *patient[1:]])


def test_predict_marks_rows_outside_the_range_and_explains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"=dose": X[:40, 0], "site": np.resize([*"abc"], 40)})
    fitted = GPRegressor().fit(table, y[:40])
    new = pd.DataFrame({"=dose": [0.0, 9.0, -9.0, np.nan], "site": [*"abzc"]})
    fitted.save("m")
    new.to_csv("new.csv", index=False)
    told = (
        CliRunner().invoke(main, ["predict", "m", "new.csv", "-o", "out.csv", "--explain"]).stderr
    )
    out = pd.read_csv("out.csv", keep_default_na=False)
    assert out.outside_range.tolist() == ["", "'=dose", "'=dose, site", ""]
    assert "2 rows outside the range of the training rows, in '=dose' (2), 'site' (1)" in told
    assert_allclose(out.baseline + out.filter(like="contribution").sum(axis=1), out["mean"])
    assert not fitted.outside_range(table).any()
    assert_array_equal(fitted.partial_fit(new[1:2], [0.0]).outside_range(new)[:, 0], [0, 0, 1, 0])


def test_inducing_points_are_marked_and_a_file_without_rows_hides_the_extremes(tmp_path):
    fitted = GPRegressor(method=methods.Sparse(6)).fit(X[:, :1], y)
    marks = plots.fit(fitted, ax=Figure().subplots()).lines[-1]
    assert_array_equal(marks.get_xdata(), fitted.inducing_points_[:, 0])
    fitted.save(tmp_path / "m")
    assert not np.isin(load(tmp_path / "m").encoding_.ranges, X).any()
    assert not load(tmp_path / "m").outside_range(X[:, :1]).any()


def test_too_many_columns_are_refused():
    wide = np.random.default_rng(0).normal(size=(5, 301))
    fitted = GPRegressor(kernels.Linear(), optimize=False).fit(wide, y[:5])
    with pytest.raises(ValueError, match="up to 300 columns"):
        fitted.explain(wide)
    with pytest.raises(ValueError, match="up to 200 columns"):
        fitted.sensitivity()
