import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from covary import GPClassifier, GPRegressor, load
from covary.kernels import RBF, Categorical, Periodic
from covary.methods import Sparse
from tests import textbook

pytestmark = pytest.mark.usefixtures("brief_learning")

OFFSETS = {"north": 2.0, "south": -2.0, "east": 0.0}


def generate_mixed_table(n, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "x": rng.uniform(0, 6, n),
            "side": rng.choice(list(OFFSETS), n),
            "open": rng.random(n) < 0.5,
            "day": pd.Timestamp("2021-01-04") + pd.to_timedelta(rng.integers(0, 200, n), "D"),
            "wait": pd.to_timedelta(rng.integers(0, 3600, n), "s"),
        }
    )
    f = np.sin(X.x) + X.side.map(OFFSETS) + X.open + (X.day.dt.day_of_week == 6)
    return X, (f + 0.1 * rng.normal(size=n)).to_numpy(float)


X, y = generate_mixed_table(250)
X_NEW, y_new = generate_mixed_table(100, 1)


@pytest.fixture(scope="module")
def model():
    return GPRegressor().fit(X, y)


def test_every_column_kind_is_fitted_and_has_one_importance(model):
    assert textbook.compute_rmse(model.predict(X_NEW), y_new) < 0.2
    kinds = ["number", "category", "category", "time", "duration"]
    assert [column.kind for column in model.columns_] == kinds
    assert model.feature_importances_.argsort()[[0, -1]].tolist() == [4, 1]
    assert model.relevances_.shape == (5,)


@pytest.mark.parametrize("convert_frame", [pl.from_pandas, pa.table, lambda X: X.astype(str)])
def test_predictions_are_invariant_to_data_frame_library(model, convert_frame):
    assert_allclose(
        GPRegressor().fit(convert_frame(X), y).predict(X_NEW), model.predict(X_NEW), atol=1e-3
    )
    assert_allclose(model.predict(convert_frame(X_NEW)), model.predict(X_NEW))


def test_columns_and_categories_are_matched_by_name(model, tmp_path):
    other = (
        X_NEW.iloc[:, ::-1]
        .assign(extra=1, side=" " + X_NEW.side.str.upper())
        .rename(columns={"x": "X "})
    )
    model.save(tmp_path / "m")
    assert_allclose(load(tmp_path / "m").predict(other), model.predict(X_NEW))
    with pytest.raises(ValueError, match="no column 'side'; the nearest are 'sides'"):
        model.predict(X_NEW.rename(columns={"side": "sides"}))


@pytest.mark.parametrize("change", [{"side": "west"}, {"x": np.nan}, {"day": None}], ids=str)
def test_intervals_cover_unseen_categories_and_missing_values(model, change):
    rows = pd.concat([X_NEW.assign(**change), X_NEW[:5]])
    mean, std = model.predict(rows, return_std=True)
    assert np.mean(np.abs(mean[:100] - y_new) < 2 * std[:100]) > 0.8
    assert_allclose(mean[100:], model.predict(X_NEW[:5]))
    assert_allclose(mean, model.predict(rows))
    covariance = model.predict(rows, return_cov=True)[1]
    assert_allclose(covariance.diagonal(), std**2, rtol=1e-6)


def test_informative_missingness_is_learned():
    inputs, target = textbook.make_problem(150)
    inputs[::3, 1], target[::3] = np.nan, target[::3] + 3
    fitted = GPRegressor().fit(inputs[:120], target[:120])
    assert textbook.compute_rmse(fitted.predict(inputs[120:]), target[120:]) < 0.3


@pytest.mark.parametrize(("n", "n_categories"), [(700, 200), (6000, 150), (3000, 400)])
def test_high_cardinality_categories_are_accurate_and_calibrated(n, n_categories):
    rng = np.random.default_rng(0)
    category_codes, x, offsets = (
        rng.integers(n_categories, size=n + 500),
        rng.uniform(0, 6, n + 500),
        rng.normal(size=n_categories),
    )
    table, target = (
        pd.DataFrame({"x": x, "shop": [f"s{i}" for i in category_codes]}),
        np.sin(x) + offsets[category_codes],
    )
    target += 0.1 * rng.normal(size=n + 500)
    fitted = GPRegressor().fit(table[:n], target[:n])
    mean, std = fitted.predict(table[n:], return_std=True)
    errors = np.abs(mean - target[n:])
    assert np.median(errors) < 0.11 and 0.9 < np.mean(errors < 1.96 * std) < 0.99
    assert 0.6 < fitted.predict(table[:1].assign(shop="new"), return_std=True)[1][0] < 1.5


def test_identifier_columns_and_missing_targets_are_dropped_and_reported():
    table = X[:60].assign(
        row_id=range(60), who=[f"p{i}x" for i in range(60)], year=range(1900, 1960)
    )
    with pytest.warns(UserWarning, match=r"Left out 2 rows without a target \(data rows 1, 2\)"):
        fitted = GPRegressor().fit(table, np.r_[np.nan, np.nan, y[2:60]])
    assert "Left out 2 columns: 'row_id'" in fitted.summary() and fitted.n_rows_ == 58
    assert [column.kind for column in fitted.columns_[-3:]] == ["unused", "unused", "number"]
    assert np.isfinite(fitted.predict(X_NEW.assign(year=1950))).all()


def test_interval_and_boolean_columns_fit_with_target_column_name():
    x = np.linspace(0, 9, 60)
    table = pd.DataFrame({"band": pd.cut(x, 3), "on": x % 1 < 0.5}).assign(
        y=lambda t: x // 3 + t.on
    )
    model = GPRegressor().fit(table, "y")
    assert np.abs(model.predict(table.astype({"on": int})) - table.y)[:-1].max() < 0.2
    assert GPClassifier().fit(x[:, None], table.band).predict([[1.0]])[0] == "(-0.009, 3.0]"
    other = table.assign(band="other")
    assert np.abs(model.partial_fit(other, table.y + 9).predict(other) - table.y - 9).mean() < 1
    with pytest.raises(ValueError, match="new category 'other'"):
        GPRegressor(method="exact").fit(table, "y").partial_fit(other, table.y)


def test_unit_mismatch_raises_at_prediction():
    model = GPRegressor().fit(pd.DataFrame({"w": [f"{i} kg" for i in range(30)]}), np.arange(30))
    assert model.predict(pd.DataFrame({"w": ["5 kg", "7"]})) == pytest.approx([5, 7], abs=0.1)
    with pytest.raises(ValueError, match="'w' is in g, but the model learned it in kg"):
        model.predict(pd.DataFrame({"w": ["5 g"]}))


def test_numeric_column_with_stray_string_raises():
    with pytest.raises(ValueError, match=r"'x' has 'high' \(data row 1\)"):
        GPRegressor().fit(X.assign(x=["high", *X.x[1:]]), y)


@pytest.mark.parametrize("method", ["exact", Sparse(40), "vecchia"], ids=str)
@pytest.mark.parametrize("kernel", [RBF(), RBF(columns="x") + Categorical()], ids=repr)
def test_user_kernel_supports_categories_in_each_method(kernel, method):
    target = np.sin(X.x) + X.side.map(OFFSETS) + np.random.default_rng(0).normal(0, 0.05, len(X))
    fitted = GPRegressor(kernel, method=method).fit(X[["x", "side"]], target)
    assert (
        textbook.compute_rmse(fitted.predict(X_NEW), np.sin(X_NEW.x) + X_NEW.side.map(OFFSETS))
        < 0.06
    )


def test_numeric_kernel_rejects_categories_and_measures_dates_in_days():
    with pytest.raises(ValueError, match="'side' holds categories, which RBF cannot read"):
        GPRegressor(RBF(columns=["side"])).fit(X, y)
    weekly = GPRegressor(Periodic(period=7, fixed="period")).fit(
        X[["day"]], 1.0 * (X.day.dt.day_of_week == 6)
    )
    assert_allclose(weekly.predict(X_NEW), X_NEW.day.dt.day_of_week == 6, atol=0.01)


def test_classifier_accepts_frames_and_missing_labels():
    labels = pd.Series(np.where(y > 0.5, "<b>high", "low")).mask(X.index < 3)
    with pytest.warns(UserWarning, match="3 rows"):
        fitted = GPClassifier().fit(X.rename(columns={"wait": "<script>"}), labels)
    new = X_NEW.rename(columns={"wait": "<script>"})
    assert np.mean((fitted.predict(new) == "low") == (y_new <= 0.5)) > 0.9
    assert "&lt;script&gt;" in fitted._repr_html_() and "<script" not in fitted._repr_html_()
