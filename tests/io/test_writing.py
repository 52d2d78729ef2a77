import datetime as dt
import subprocess
import sys
import zipfile

import pyarrow as pa
import pytest

from covary.io.reading import read_sheet
from covary.io.writing import check_outputs, write_blocks

TABLE = pa.table({"=name": ["=1+1", "-2.5", "@x", "-1+cmd", "a=b", "{=1}"], "code": ["007"] * 6})


def test_text_that_looks_like_a_formula_stays_text(tmp_path):
    write_blocks([TABLE.select([0])], tmp_path / "out.csv")
    cells = (tmp_path / "out.csv").read_text().replace('"', "").split()
    assert cells == ["'=name", "'=1+1", "-2.5", "'@x", "'-1+cmd", "a=b", "{=1}"]


def test_a_workbook_holds_no_formula_and_keeps_codes(tmp_path):
    write_blocks([TABLE], tmp_path / "out.xlsx")
    with zipfile.ZipFile(tmp_path / "out.xlsx") as archive:
        assert b"<f" not in archive.read("xl/worksheets/sheet1.xml")
    assert read_sheet(tmp_path / "out.xlsx").table == TABLE


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.xlsx"])
def test_a_failure_leaves_no_file(name, tmp_path):
    def blocks():
        yield TABLE
        raise ValueError("a bad block")

    with pytest.raises(ValueError, match="a bad block"):
        write_blocks(blocks(), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_what_a_workbook_cannot_hold_exactly_is_text(tmp_path):
    zoned = dt.datetime(2021, 3, 4, 5, tzinfo=dt.timezone(dt.timedelta(hours=2)))
    table = {
        "id": [2**62 + 1, 7],
        "version": ["1.10", "12"],
        "taken": [dt.timedelta(hours=30), None],
        "when": [zoned, None],
        "born": [dt.date(1850, 1, 2), None],
        "blob": [b"\xff\x00", b"abc"],
        "x": [0.1 + 0.2, float("nan")],
    }
    write_blocks([pa.table(table)], tmp_path / "out.xlsx")
    assert read_sheet(tmp_path / "out.xlsx").table.to_pydict() == table | {
        "id": [str(2**62 + 1), "7"],
        "when": ["2021-03-04 05:00:00+02:00", None],
        "born": ["1850-01-02", None],
        "blob": ["ff00", "abc"],
        "x": [0.1 + 0.2, None],
    }
    with pytest.raises(ValueError, match="'note' has 40,000 characters in data row 2"):
        write_blocks([pa.table({"note": ["a", "b" * 40_000]})], tmp_path / "out.xlsx")


def test_an_input_is_found_by_any_path(tmp_path):
    (tmp_path / "t.csv").touch()
    with pytest.raises(ValueError, match="is an input"):
        check_outputs([tmp_path / "nowhere/../t.csv"], [tmp_path / "t.csv"])


@pytest.mark.skipif(sys.platform != "linux", reason="needs files without a name")
def test_a_killed_run_leaves_no_file(tmp_path):
    code = (
        "import os, sys\nfrom covary.core.archive import open_atomically\n"
        "with open_atomically(sys.argv[1]) as file:\n"
        "    file.write(b'rows'); file.flush(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "out.csv"]).returncode == -9
    assert not list(tmp_path.iterdir())
