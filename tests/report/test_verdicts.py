import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.metrics import recall_score, roc_auc_score

from covary import GPClassifier, GPRegressor
from covary.inspection.scores import Assessment
from covary.inspection.validation import copies, validate
from covary.inspection.verdict import verdict
from covary.io.examples import Examples
from tests.report.test_fit_page import report

rng = np.random.default_rng(0)
a, b, noise = rng.normal(size=(3, 320))


def judged(columns, y, kind=GPRegressor, by_row=None, **settings):
    rows = Examples(pa.table(columns), y, by_row or {})
    model = kind(**settings).fit(rows.X, y, **rows.by_row)
    validations = validate(model, rows, None, refit=True)
    return verdict(model, 0, validations), validations


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 4), st.booleans())
def test_copies_stay_together_and_chance_matches_do_not(seed, d, labels):
    rng = np.random.default_rng(seed)
    X, y, again = rng.normal(size=(60, d)), rng.normal(size=60), rng.integers(60, size=100)
    found = copies(X[again], (y > 0 if labels else y)[again])
    assert ((found[:, None] == found) == (again[:, None] == again)).all()
    assert len(set(copies(rng.integers(2, size=(200, d)) + 0.0, rng.random(200) < 0.5))) == 200


@pytest.mark.slow
def test_noise_with_copies_or_in_groups_has_no_signal_and_no_drivers(tmp_path):
    table = pd.DataFrame({"a": a, "b": b, "y": noise})[:40]
    record, page = report(pd.concat([table] * 3), tmp_path)
    assert record["verdict"].startswith("No signal") and not page.pictures
    assert "drives" not in page.text and "Importance" not in page.text
    visits = table.loc[np.repeat(range(24), 4)].assign(patient=np.repeat(range(24), 4))
    visits["y"] -= np.polyval(np.polyfit(visits.a, visits.y, 1), visits.a)  # A chance correlation.
    visits[["b", "y"]] += 0.05 * noise[-192:].reshape(96, 2)
    assert report(visits, tmp_path, "--groups", "patient")[0]["verdict"].startswith("No signal")


def test_rows_of_one_unit_count_as_one_piece_of_evidence():
    units = np.repeat(np.arange(6), 50)
    models = {
        "gp": {"mean": np.array([0, 0, 0, 0, 1.4, 1.4])[units]},
        "mean": {"mean": np.ones(300)},
    }
    assert Assessment(np.zeros(300), np.arange(300), models).beats("mean")
    assert not Assessment(np.zeros(300), np.arange(300), models, units=units).beats("mean")


def test_a_column_that_gives_the_target_away_leads_the_verdict():
    y = a[:60] + noise[:60]
    found = judged({"a": a[:60], "tax": np.exp(y)}, y, method="exact")[0]
    assert found.headline == "tax alone gives y0 away." and not found.good
    assert judged({"a": a[:60], "b": b[:60]}, a[:60] + b[:60], method="exact")[0].good


def test_a_rare_class_is_judged_by_recall_and_auc():
    found, [own] = judged({"a": a, "b": b}, a + noise / 2 > 1.2, GPClassifier, method="exact")
    stated, true = own.held[0].models["gp"]["probabilities"][:, 1], own.held[0].y
    assert f"(recall {recall_score(true, stated > 0.5):.0%})" in found.cautions[0]
    assert f"AUC of {roc_auc_score(true, stated):.2f}" in found.cautions[0]
    assert "rightly" not in str(found)


def test_intervals_that_go_below_zero_or_miss_large_values_are_not_praised():
    found = judged({"a": a, "b": b}, np.exp(a + noise / 2), method="exact")[0]
    assert "go below zero" in str(found.cautions) and "intervals" in found.cautions[0]


@pytest.mark.parametrize("question", ["later times", "new areas"])
def test_dates_and_places_are_also_held_out_in_blocks(question):
    east, north = np.random.default_rng(1).uniform(0, 10, (2, 320))
    days = np.datetime64("2020-01-01T00:00:00") + (east * 3e6).astype(int)
    columns = {"day": days} if question == "later times" else {"lon": east, "lat": north}
    y = np.cumsum(noise)[np.argsort(np.argsort(east))]
    found, (usual, shifted) = judged(columns, y, method="exact")
    assert (usual.question, shifted.question) == ("similar rows", question)
    if question == "later times":
        assert f"For {question}" in str(found.cautions)
        assert set(shifted.held[0].index) == set(np.argsort(east)[-48:])
    places = np.column_stack([east, north][: len(columns)])
    gaps = [
        cdist(places[index], np.delete(places, index, axis=0)).min(axis=1).mean()
        for index in (usual.held[0].index, shifted.held[0].index)
    ]
    assert gaps[1] > 1.5 * gaps[0]


def test_the_worst_row_is_named_by_its_line_in_the_file(tmp_path):
    table = pd.DataFrame({"a": a, "y": 3 * a + noise / 5})[:50]
    table.loc[3, "y"], table.loc[20, "y"] = np.nan, table.y[20] + 4
    text = report(table, tmp_path, "--method", "exact")[1].text
    assert text.split("Predicted95% interval")[1].strip().startswith(f"22{table.y[20]:.4g}")


def test_a_few_groups_or_a_constant_target_are_not_judged():
    found = judged({"a": a[:30]}, a[:30], by_row={"groups": np.arange(30) % 2}, method="exact")[0]
    assert found.headline == "Too few groups to judge."
    assert "is the same" in judged({"a": a[:30]}, np.ones(30), method="exact")[0].reasons


def test_every_one_of_a_few_large_groups_is_scored():
    by_row = {"groups": np.arange(320) % 8}
    found, [own] = judged({"a": a}, a + noise / 5, by_row=by_row, method="exact")
    assert found.signal and own.held[0].n_units == 8
