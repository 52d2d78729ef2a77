"""From the file that goes in to the file that comes out."""

import datetime as dt
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from click.testing import CliRunner
from numpy.testing import assert_allclose

import covary
from covary.auto import outputs
from covary.cli import main
from covary.io.reading import read_sheet

pytestmark = pytest.mark.usefixtures("brief_learning")

FORMATS = ("csv", "xlsx", "parquet")


def run(command, status=0):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def means(text, options=""):
    Path("new.csv").write_text(text)
    return pd.read_csv(io.StringIO(run(f"predict m new.csv {options}").stdout))["mean"].to_numpy()


def fit(header, cells, y, options="", separator=","):
    rows = [
        f"{header}{separator}y",
        *(f"{c}{separator}{v:.0f}" for c, v in zip(cells, y, strict=True)),
    ]
    Path("t.csv").write_text("\n".join(rows))
    return run(f"fit t.csv --target y --method exact -o m {options}")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_all(rng, n=40):
    """Write one table in each format, spelled as that format usually is. Return what is carried."""
    start, east = dt.datetime(2021, 1, 13), dt.timezone(dt.timedelta(hours=2))
    days = [start + dt.timedelta(days=int(k)) for k in rng.permutation(n)]
    table = {
        "size": rng.normal(1500, 400, n).round(3).tolist(),
        "rate": (rng.integers(1, 900, n) / 10_000).tolist(),
        "day": [day.date() for day in days],
        "when": [
            (day + dt.timedelta(hours=int(rng.integers(24)))).replace(tzinfo=east) for day in days
        ],
        "wait": [dt.timedelta(minutes=int(k)) for k in rng.integers(0, 3000, n)],
        "zip": rng.choice([501, 2134, 4006381333931], n).tolist(),
        "town": rng.choice(["Ayr", "Zürich", 'The "Bath", Avon', "Total"], n).tolist(),
        "open": (rng.random(n) < 0.5).tolist(),
        "gappy": [None if rng.random() < 0.2 else x for x in rng.random(n).tolist()],
        "id": [str(k) for k in rng.integers(2**60, 2**62, n)],
        "version": rng.choice(["1.1", "1.10", "007"], n).tolist(),
    }
    y = np.array(table["size"]) / 400 + 40 * np.array(table["rate"]) + np.array(table["zip"]) % 3
    table["y"] = (y + np.array(table["open"]) + np.arange(n) / 99).round(2).tolist()
    pq.write_table(pa.table(table), "t.parquet")

    comma, order = rng.random() < 0.5, rng.choice(["%d/%m/%Y", "%m/%d/%y", "%Y-%m-%d"])
    text = pd.DataFrame(table).assign(
        rate=[f"{100 * r:.2f}%".replace(".", "," if comma else ".") for r in table["rate"]],
        day=[day.strftime(order) for day in table["day"]],
        zip=[f"{code:05}" for code in table["zip"]],
    )
    text.to_csv("t.csv", index=False, sep=";" if comma else ",", decimal="," if comma else ".")

    with xlsxwriter.Workbook("t.xlsx") as book:
        page, styles = book.add_worksheet(), {"rate": "0.00%", "day": "d/m/yy", "wait": "[h]:mm"}
        for j, (name, cells) in enumerate(table.items()):
            style = book.add_format({"num_format": styles.get(name, "General")})
            page.write_column(0, j, [name, *(map(str, cells) if name == "when" else cells)], style)


@pytest.mark.parametrize("seed", range(3))
def test_a_table_is_the_same_in_every_format_and_is_carried_unchanged(seed):
    write_all(np.random.default_rng(seed))
    features = "size,rate,day,when,wait,zip,town,open,gappy"
    run(f"fit t.{FORMATS[seed % 3]} --target y --features {features} --categories zip -o m")
    found = []
    for given in FORMATS:
        if seed % 3 == 0 and given == "parquet":  # Learned from "5%", a plain 0.05 is ambiguous.
            assert "may be fractions" in run("predict m t.parquet", status=1).stderr
            table = pq.read_table("t.parquet")
            rate = pa.array(100 * table["rate"].to_numpy())
            pq.write_table(table.set_column(1, "rate", rate), "t.parquet")
        before = read_sheet(Path(f"t.{given}"))
        for written in FORMATS:
            assert "new to the model" not in run(f"predict m t.{given} -o out.{written}").stderr
            after = read_sheet(Path(f"out.{written}"))
            found.append(after.floats("mean"))
            for name in before.names:
                if given == written or name in ("id", "version", "town"):
                    assert after.raw(name).to_pylist() == before.raw(name).to_pylist()
                elif name != "rate":
                    kind = before.kind(name)
                    same = [own.typed(name, kind).to_pylist() for own in (after, before)]
                    assert str(same[0]).lower() == str(same[1]).lower() or same[0] == same[1]
    assert np.std(found[0]) > 0.5
    assert_allclose(found, [found[0]] * 9, rtol=1e-7)


def test_a_code_for_no_value_is_remembered_for_any_kind_of_table():
    age = np.arange(20, 60)
    fit("age", [*age, 99, 99, 99], [*age, 30, 31, 29], "--missing 99")
    model = covary.load("m")
    empty = model.predict(pd.DataFrame({"age": [np.nan]}))
    assert_allclose(means("age\n99\n"), empty)
    assert_allclose(model.predict(pd.DataFrame({"age": [99.0]})), empty)
    assert_allclose(model.predict(pa.table({"age": [99]})), empty)


def test_the_decimal_mark_is_remembered_unless_the_file_shows_its_own():
    area = np.arange(600, 3000, 70) + 0.5
    fit("area", [f"{a:_}".replace(".", ",").replace("_", ".") for a in area], area, separator=";")
    assert_allclose(means("area;k\n1.250;a\n"), 1250, rtol=0.01)
    assert_allclose(means("area,k\n1250.5,a\n"), 1250, rtol=0.01)
    assert_allclose(means("area\n1.250\n"), 1250, rtol=0.01)
    assert "--decimal" in run_on("area,k\n1.250,a\n")
    assert "--decimal" in run_on("area;version\n1.250;2.1\n")


def test_a_code_for_no_value_is_remembered_in_the_target():
    fit("x", range(20), [99, *range(1, 20)], "--missing 99")
    with pytest.warns(UserWarning, match="1 row without a target"):
        model = covary.load("m").partial_fit(pd.DataFrame({"x": [3, 4]}), np.array([99, 4]))
    assert model.n_rows_ == 20


def test_a_pool_and_its_runs_are_in_one_unit():
    Path("runs.csv").write_text("dose,y\n10%,1\n20%,5\n30%,9\n40%,4\n")
    with xlsxwriter.Workbook("pool.xlsx") as book:
        style = book.add_format({"num_format": "0%"})
        book.add_worksheet().write_column(0, 0, ["dose", 0.05, 0.28, 0.5], style)
    assert "\n0.28," in run("suggest runs.csv --target y --pool pool.xlsx --goal max").stdout


def run_on(text):
    Path("new.csv").write_text(text)
    return run("predict m new.csv", status=1).stderr


def test_the_order_of_dates_is_remembered():
    days = pd.date_range("2021-01-01", periods=40, freq="9D")
    fit("day", days.strftime("%d/%m/%Y"), days.day_of_year)
    assert_allclose(means("day\n01/06/2021\n"), 152, atol=2)


def test_times_with_and_without_a_zone_are_not_mixed():
    hours = pd.date_range("2021-01-01", periods=30, freq="h")
    fit("t", hours.strftime("%F %R-05:00"), 10 * np.arange(30))
    assert_allclose(means("t\n2021-01-01 09:00\n"), 90, atol=1)
    assert_allclose(means("t\n2021-01-01 14:00Z\n"), 90, atol=1)
    fit("t", hours.strftime("%F %R"), 10 * np.arange(30))
    assert "learned without one" in run_on("t\n2021-01-01 09:00Z\n")


def test_another_unit_is_refused():
    fit("rate", [f"{k}%" for k in range(20)], range(20))
    pd.DataFrame({"rate": [0.05]}).to_excel("new.xlsx", index=False)
    assert "may be fractions" in run("predict m new.xlsx", status=1).stderr
    assert "is in k" in run_on("rate\n9k\n")


def test_test_rows_are_read_like_the_training_rows():
    days = pd.date_range("2021-01-01", periods=40, freq="9D")
    Path("test.csv").write_text("day,y\n01/06/2021,152\n02/07/2021,183\n")
    assert (
        "Scores"
        in fit("day", days.strftime("%d/%m/%Y"), days.day_of_year, "--test test.csv").stdout
    )


def test_predict_returns_every_row():
    fit("x,brand", [f"{k},{['BP', 'Total'][k % 2]}" for k in range(20)], range(20))
    assert np.isfinite(means("x,brand\n5,BP\n5,BP\n10,Total\n")).tolist() == [True] * 3
    found = means("x,brand\n5,BP\n6,BP\n7,BP\nTotal,\n")
    assert np.isfinite(found).tolist() == [True, True, True, False]


def test_a_date_split_over_columns_is_joined_again_in_prediction():
    days = pd.date_range("2020-01-01", periods=40, freq="9D")
    fit("yr,mo,dy", days.strftime("%Y,%m,%d"), days.day_of_year, "--date yr,mo,dy")
    assert_allclose(means("dy,mo,yr\n1,6,2020\n"), 153, atol=2)
    printed = run("forecast t.csv --time yr,mo,dy --target y --horizon 1 --no-backtest").stdout
    assert "2020-12-26" in printed


def test_python_gives_the_notes_of_the_command_line():
    said = fit("x", ["<1", *range(1, 12), "Total"], [*range(12), 66]).stderr
    with pytest.warns(UserWarning, match="totals"):
        notes = covary.GPRegressor().fit("t.csv", "y").notes_[:2]
    assert "open ends" in notes[1]
    assert all(note in said for note in notes)


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_outputs_are_no_more_readable_than_the_data(mode):
    fit("x", range(20), range(20))
    Path("t.csv").chmod(mode)
    run("fit t.csv --target y -o m --report r.html")
    run("predict m t.csv -o out.csv")
    covary.GPRegressor().fit("t.csv", "y").save("m2")
    covary.load("m2").save("m3")
    for name in ("m", "r.html", "out.csv", "m2", "m3"):
        assert Path(name).stat().st_mode & 0o777 & ~mode == 0


def test_ctrl_c_keeps_the_finished_model_and_the_interrupted_one(monkeypatch):
    fit("x", range(20), range(20))
    before, fit_gp = Path("m").read_bytes(), outputs.fit_gp

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return fit_gp(*arguments)

    monkeypatch.setattr(outputs, "fit_gp", interrupted)
    assert "m.interrupted" in run("fit t.csv --target y -o m", status=130).stderr
    assert Path("m").read_bytes() == before
    assert covary.load("m.interrupted").n_rows_ == 20


def test_names_cannot_command_the_terminal_or_fail_on_it():
    said = fit("Δt\x1b[2J,same\x07", [f"{k},1" for k in range(20)], range(20))
    assert not {"\x1b", "\x07"} & set(said.stdout + said.stderr)
    command = [sys.executable, "-m", "covary", "fit", "t.csv", "--target", "y", "-o", "m"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert b"\\u0394t" in subprocess.run(command, env=environment, capture_output=True).stdout


def test_an_empty_column_to_forecast_is_named():
    Path("s.csv").write_text("t,units\n1,\n2,\n")
    assert "'units' is empty" in run("forecast s.csv --time t --target units --horizon 1", 1).stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_an_ordinary_error():
    from covary.io import xlsx

    with pytest.raises(OSError, match="space"), Path("/dev/full").open("wb", buffering=0) as file:
        xlsx.write([pa.table({"x": [1]})], file)
