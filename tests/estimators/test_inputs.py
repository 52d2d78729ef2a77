"""Masks, durations, letter case and lazy frames."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import covary
from covary import Forecaster, GPClassifier, GPRegressor

RNG = np.random.default_rng(0)
X = pd.DataFrame({"a": RNG.random(60), "b": RNG.random(60)})
Y = np.sin(4 * X.a) + X.b + RNG.normal(0, 0.02, 60)


def create_exact_regressor():
    return GPRegressor(method="exact")


def test_masked_values_are_treated_as_missing():
    mask = np.arange(60) % 7 == 0
    masked = np.ma.masked_array(np.where(mask[:, None], -9999, X), np.tile(mask[:, None], 2))
    nan_filled = masked.filled(np.nan)
    assert_allclose(
        create_exact_regressor().fit(masked, Y).predict(masked),
        create_exact_regressor().fit(nan_filled, Y).predict(nan_filled),
    )
    y = np.ma.masked_array(np.where(mask, -9999, Y), mask)
    with pytest.warns(UserWarning, match="9 rows without a target"):
        assert create_exact_regressor().fit(X, y).score(X, Y) > 0.99
    labels = np.ma.masked_array(np.where(mask, -1, Y > 1), mask)
    with pytest.warns(UserWarning, match="9 rows without a target"):
        assert GPClassifier().fit(X, labels).classes_.tolist() == [0, 1]
    assert len(Forecaster().fit(np.arange(60), y).y_) == 51


@pytest.mark.parametrize("container", [pd.Series, np.asarray, pd.DataFrame, pl.Series])
def test_duration_target_is_converted_to_seconds(container):
    durations = pd.to_timedelta(Y.where(X.a > 0.1) - 1, "min").to_numpy()
    with pytest.warns(UserWarning, match="without a target"):
        model = create_exact_regressor().fit(X, container(durations))
    assert_allclose(model.predict(X).ravel()[X.a > 0.1], 60 * (Y[X.a > 0.1] - 1), atol=5)


def test_duration_in_numeric_column_raises():
    durations = X.assign(a=pd.to_timedelta(X.a, "s"))
    with pytest.raises(ValueError, match=r"'a' .* a duration, where a number is needed"):
        create_exact_regressor().fit(X, Y).predict(durations)
    with pytest.raises(ValueError, match="a duration, where a number is needed"):
        create_exact_regressor().fit(X, Y).partial_fit(X, durations.a)
    with pytest.raises(ValueError, match="X holds timedelta"):
        create_exact_regressor().fit(X.to_numpy(), Y).predict(np.ones((1, 2), "m8[s]"))
    with pytest.raises(ValueError, match="'a' holds timedelta"):
        create_exact_regressor().fit(X.to_numpy(), Y).predict(durations)


def test_categories_are_case_sensitive_if_declared_or_target_means_differ():
    genes = X.assign(g=np.tile(["AA", "Aa", "aa"], 20))
    merged = GPRegressor().fit(genes, Y)
    assert len(merged.columns_[2].categories) == 1
    assert "count as one level" in merged.notes_[0]
    assert len(GPRegressor().fit(genes.astype({"g": "category"}), Y).columns_[2].categories) == 3
    y = Y + np.tile([0, 5, 10], 20)
    assert_allclose(GPRegressor().fit(genes, y).predict(genes), y, atol=0.2)


def test_zero_padded_codes_are_distinct_categories():
    codes = pd.DataFrame({"c": pd.Categorical(np.tile(["7", "007", "1.10", "08"], 15))})
    model = GPRegressor().fit(codes, np.tile([0, 10, 20, 30], 15) + Y / 10)
    assert_allclose(model.predict(codes[:4]), [0, 10, 20, 30], atol=0.5)
    assert_allclose(model.predict(pd.DataFrame({"c": [7, 1.1, 8]})), [0, 20, 30], atol=0.5)


def test_constant_and_low_precision_columns_are_reported():
    seconds = (1_700_000_000 + 60 * np.arange(60)).astype(np.float32)
    table = X.astype(np.float32).assign(level=2.5, t=seconds, k=np.arange(60, dtype=np.float32))
    notes = create_exact_regressor().fit(table, Y).notes_
    assert notes[0].endswith("effect: 'level'.")
    assert notes[1].endswith("float64: 't'.")


def test_targets_are_matched_by_name():
    targets = pd.DataFrame({"p": Y, "q": 100 + X.a})
    expected = create_exact_regressor().fit(X[:30], targets[:30]).partial_fit(X[30:], targets[30:])
    model = (
        create_exact_regressor()
        .fit(X[:30], targets[:30])
        .partial_fit(X[30:], targets[30:][["q", "p"]])
    )
    assert_allclose(model.predict(X), expected.predict(X))
    assert model.score(X, targets[["q", "p"]]) == model.score(X, targets)
    assert_allclose(model.log_density(X, targets[["q", "p"]]), model.log_density(X, targets))
    with pytest.raises(ValueError, match="no column 'q'"):
        model.partial_fit(X, targets.rename(columns={"q": "r"}))


def test_a_lazy_frame_is_collected():
    lazy = pl.from_pandas(X.assign(y=Y)).lazy()
    expected = create_exact_regressor().fit(X, Y).predict(X)
    assert_allclose(create_exact_regressor().fit(lazy, "y").predict(lazy), expected)
    assert_allclose(
        create_exact_regressor().fit(lazy.drop("y"), lazy.select("y")).predict(X)[:, 0], expected
    )


def test_saved_sparse_model_omits_high_cardinality_category_names(tmp_path):
    people = pd.DataFrame({"x": RNG.random(600), "who": [f"Person {i % 100}" for i in range(600)]})
    model = GPRegressor(method=covary.methods.Sparse(10)).fit(people, people.x + RNG.random(600))
    model.save(tmp_path / "m")
    assert not model.keeps_rows_
    assert b"Person" not in (tmp_path / "m").read_bytes()
    assert_allclose(covary.load(tmp_path / "m").predict(people, True), model.predict(people, True))


@pytest.mark.parametrize("operation", ["set_index", "shuffle", "sort_values", "merge"])
def test_dask_rows_stay_aligned_after_reordering(operation):
    table = pd.concat([X.assign(y=Y, k=np.arange(60) % 7)] * 5, ignore_index=True)
    frame = dd.from_pandas(table, npartitions=6)
    keys = dd.from_pandas(pd.DataFrame({"k": range(7), "z": range(7)}), npartitions=3)
    frame = (
        frame.merge(keys, broadcast=False)
        if operation == "merge"
        else getattr(frame, operation)("k")
    )
    assert create_exact_regressor().fit(frame[["a", "b"]], frame.y).score(X, Y) > 0.99
    with pytest.raises(ValueError, match="another order"):
        create_exact_regressor().fit(frame[["a", "b"]].values, frame.y.values)


def test_fit_accepts_dask_columns_from_parquet(tmp_path):
    dd.from_pandas(X.assign(y=Y), npartitions=6).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    assert (
        create_exact_regressor()
        .fit(frame.drop(columns="y"), frame.y)
        .score(frame[["a", "b"]], frame.y)
        > 0.99
    )


@pytest.mark.parametrize("as_array", [False, True])
def test_dask_predictions_are_lazy_and_unaffected_by_refit(as_array):
    computed_partitions = []
    frame = dd.from_pandas(X, npartitions=3).map_partitions(
        lambda part: computed_partitions.append(1) or part, meta=X[:0]
    )
    rows = X.to_numpy() if as_array else X
    model, lazy = create_exact_regressor().fit(rows, Y), frame.values if as_array else frame
    expected = model.predict(rows), *model.predict_interval(rows, 0.8)
    lazy_results = model.predict(lazy), *model.predict_interval(lazy, 0.8)
    assert not computed_partitions
    model.fit(rows, -Y)
    assert_allclose(da.compute(*lazy_results), expected)


@pytest.mark.parametrize(
    ("date_format", "step", "next_date"),
    [("%Y%m", "MS", "2023-01-01"), ("%G%V", "W-MON", "2021-02-22"), ("%Y%m%d", "D", "2020-03-01")],
)
def test_forecaster_parses_integer_dates(date_format, step, next_date):
    days = pd.date_range(end=next_date, periods=61, freq=step)
    numbers = days.strftime(date_format).astype(int)
    model = Forecaster().fit(numbers[:-1].to_numpy(), np.arange(60) + Y / 10)
    assert model.forecast(1)["time"] == model.predict(numbers[-1:])["time"] == days[-1]
    assert model.notes_[0].startswith("Read 'time' as")
