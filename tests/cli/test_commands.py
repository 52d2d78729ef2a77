import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import covary
from covary.cli import demonstration, main
from tests import textbook

pytestmark = pytest.mark.usefixtures("brief_learning")


def run(command, stdin=None):
    return CliRunner().invoke(main, command.split(), stdin, catch_exceptions=False)


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = textbook.make_problem(260)
    table = pd.DataFrame(X, columns=["wave", "idle", "slope"]).assign(y=y)
    table[:200].to_csv("train.csv", index=False)
    table[200:].to_parquet("test.parquet", index=False)
    return table[:200], table[200:]


def test_fit_reports_scores_baselines_and_columns(tables):
    result = run(
        "fit train.csv --target Y --method svgp --inducing 20 --test test.parquet -o m --json"
    )
    record, (train, test) = json.loads(result.stdout), tables
    scores = record["test"]
    assert scores["gp"]["rmse"] < 0.15 < scores["linear"]["rmse"] < scores["mean"]["rmse"]
    assert scores["mean"]["rmse"] == pytest.approx(textbook.compute_rmse(test.y, train.y.mean()))
    assert [column["name"] for column in record["columns"]] == ["wave", "slope", "idle"]
    assert "Training 20 points" in result.stderr
    assert "training rows" not in result.stderr


def test_predict_keeps_the_input_and_matches_the_library(tables):
    assert (
        "holds training rows" in run("fit train.csv --target y --features slope,wave -o m").stderr
    )
    new = tables[1].assign(mean="mine", code="007")
    new.to_csv("new.csv", index=False)
    assert run("predict m new.csv -o out.parquet").exit_code == 0
    out = pd.read_parquet("out.parquet")
    assert list(out) == [
        *new,
        *(f"predicted_{n}" for n in ("mean", "std", "lower", "upper", "outside_range")),
    ]
    assert set(out["mean"] + out["code"]) == {"mine007"}
    model, inputs = covary.load("m"), new[["slope", "wave"]]
    expected = [*model.predict(inputs, return_std=True), *model.predict_interval(inputs)]
    assert_allclose(out.iloc[:, -5:-1], np.column_stack(expected), atol=1e-9)
    assert len(run("predict m test.parquet").stdout.splitlines()) == 61


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit train.csv --target wav -o m", "the nearest are 'wave'"),
        ("fit train.csv --target y -o train.csv", "is an input"),
        ("fit train.csv --target y -o nowhere/m", "no folder"),
        ("fit train.csv --target y --features y,wave -o m", "other than the target"),
        ("fit train.csv --target y --method exact --inducing 5 -o m", "--inducing goes with"),
        ("fit train.csv --target y --method magic -o m", "method must be one of"),
        ("fit train.csv --target y -o m --report train.csv", "is an input"),
        ("fit train.csv --target y -o m --report m", "two outputs"),
        ("fit train.csv --target y -o m --skip-rows x", "--skip-rows takes"),
        ("fit train.csv --target y -o m --encoding none", "unknown encoding"),
        ("predict train.csv test.parquet", "not a covary model file"),
        ("predict train.csv test.parquet -o test.parquet", "is an input"),
        ("predict train.csv test.parquet -o out.doc", "must end in"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(command, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = run(command)
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert message in result.stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_demo_leaves_a_model_and_a_picture(monkeypatch):
    flights = demonstration.new_york_flights()
    assert len(flights) == 327_346
    first = flights.to_pandas().query("month == 1 and day == 1")
    assert set(first.day_of_week) == {2}
    monkeypatch.setattr(demonstration, "new_york_flights", lambda: flights[:400])
    assert "Linear baseline" in run("demo").stdout
    assert covary.load("covary-demo/flights.covary").n_features_in_ == 7
    assert Path("covary-demo/relevance.png").read_bytes().startswith(b"\x89PNG")


def test_help_loads_no_numerical_library():
    code = "import sys, covary.cli; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("spellings", [("low", "High"), (0, 1), (0.5, 2.5), (False, True)], ids=str)
def test_words_or_two_values_mean_classification(tables, spellings):
    for table, name in zip(tables, ("train.csv", "test.csv"), strict=True):
        table.assign(y=np.array(spellings)[1 * (table.y > 0)]).to_csv(name, index=False)
    Path("test.csv").write_text(Path("test.csv").read_text().upper())
    result = run("fit train.csv --target y --test test.csv -o m --json")
    assert "Classification" in result.stderr
    scores = json.loads(result.stdout)["test"]
    assert scores["gp"]["log_loss"] < 0.5 * scores["shares"]["log_loss"]
    assert run("predict m test.csv -o out.csv").exit_code == 0
    out = pd.read_csv("out.csv")
    assert set(out.columns[-4:-1]) == {"label", *(f"probability_{label}" for label in spellings)}
    assert np.mean(out.label == np.array(spellings)[1 * (tables[1].y > 0)]) > 0.85


def test_a_likelihood_overrides_that_and_numbers_are_never_classes(tables):
    tables[0].assign(y=1 * (tables[0].y > 0)).to_csv("train.csv", index=False)
    record = json.loads(run("fit train.csv --target y --likelihood poisson -o m --json").stdout)
    assert (record["task"], record["likelihood"]) == ("regression", "Poisson()")
    assert run("predict m train.csv -o out.csv").exit_code == 0
    assert pd.read_csv("out.csv").lower.min() == 0
    Path("prices.csv").write_text('x,y\n1,"1,5"\n2,$2.50\n3,high\n')
    assert "not a number like the others" in run("fit prices.csv --target y -o m").stderr


def test_several_targets_with_known_errors(tables):
    tables[0].assign(z=1000 * tables[0].idle, error=0.05).to_csv("train.csv", index=False)
    result = run("fit train.csv --target y,z --y-std error --test train.csv -o m")
    assert "Scores for z" in result.stdout and "error" not in covary.load("m").column_names_
    assert run("predict m test.parquet -o out.csv").exit_code == 0
    out = pd.read_csv("out.csv")
    assert (
        textbook.compute_rmse(out.y_mean, out.y) < 0.15
        and textbook.compute_rmse(out.z_mean, 1000 * out.idle) < 1
    )


def test_a_usage_mistake_gets_one_line():
    result = run("fit train.csv -o m")
    assert (result.exit_code, result.stderr) == (2, "Error: Missing option '--target'.\n")


def test_a_messy_table_goes_from_standard_input_to_predictions():
    rows = [f"{i};{i + 13}/01/2021;{'ab'[i % 2]};{i},5 €;{i * i}" for i in range(15)]
    text = "\n".join(["Prices", "", "ID;day;kind;price;price", *rows, "", "99;;c;;"])
    assert "'price#1' or 'price#2'" in run("fit - --target price -o m", text).stderr
    notes = run("fit - --target price#1 -o m", text).stderr
    assert "1 row without a target (line 20" in notes and "1 column: 'ID'" in notes
    result = run("predict m -", text)
    header, first, *others = result.stdout.replace('"', "").splitlines()
    assert (
        header == "ID,day,kind,price,price,mean,std,lower,upper,outside_range" and len(others) == 15
    )
    assert (
        first.startswith("0,13/01/2021,a,0,5 €,0,0.") and "new to the model in 1" in result.stderr
    )
    assert json.loads(run("predict m - --json", text).stdout)["rows"][3]["mean"] == pytest.approx(
        3.5, 0.05
    )


def test_fit_takes_constraints_several_groups_and_text(tables):
    table = tables[0].assign(site=np.arange(200) % 10, batch=np.arange(200) % 40)
    table["remark"] = [
        f"sample {i} was {'high' if y > 0 else 'low'}" for i, y in enumerate(table.y)
    ]
    table.to_csv("all.csv", index=False)
    command = "fit all.csv --target y --monotonic Slope:+,idle:- --groups site,batch -o m"
    assert run(f"{command} --report m.html").exit_code == 0
    model = covary.load("m")
    assert {"Predictions are monotone in 'idle', 'slope'.", "Read 'remark' as free text."} <= set(
        model.notes_
    )
    assert model.encoding_.group_count == 2
    assert run("predict m all.csv --explain").exit_code == 0
    assert "--monotonic takes columns with + or -" in run(command.replace(":-", ":down")).stderr
