"""The examples, and the Python in the README and the docs, run."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

from examples import active_learning, co2, flight_study, guide, share_price, wide_networks

pytestmark = pytest.mark.usefixtures("brief_learning")

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    exec("\n".join(snippets), {"__name__": "snippet"})
    pyplot.close("all")
    assert "nan" not in capsys.readouterr().out.split()


@pytest.mark.slow
def test_the_examples_draw_every_picture_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    months, t = pd.date_range("1990-01", periods=300, freq="MS"), np.arange(300)
    ppm = 350 + 0.1 * t + np.sin(np.pi * t / 6) + np.random.default_rng(0).normal(0, 0.2, 300)
    pd.DataFrame({"month": months, "ppm": ppm}).to_csv("co2.csv", index=False)
    guide.main("."), co2.main("co2.csv"), share_price.main(), active_learning.main()
    wide_networks.main(count=200)
    shown = {path.name for path in ROOT.glob("docs/pictures/*") if "flight" not in path.name}
    assert {path.name for path in tmp_path.glob("*.png")} == shown


def test_the_flight_study_reads_the_2015_layout(tmp_path, capsys, monkeypatch):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(1, 12, (81, 8)), columns=list(flight_study.NAMES_IN_2015))
    table = table.assign(DEPARTURE_TIME="0130", AIRLINE="AA").astype(object)
    table.loc[0, "ARRIVAL_DELAY"] = None
    table.to_csv(tmp_path / "flights.csv", index=False)
    assert set(flight_study.read_flights(tmp_path / "flights.csv")[1]["dep_time"].to_pylist()) == {
        90
    }
    monkeypatch.setitem(flight_study.SETTINGS["classic settings"], "max_steps", 20)
    flight_study.main([str(tmp_path / "flights.csv"), "-o", str(tmp_path), "--inducing", "5"])
    assert "US flights of 2015: 70 to train, 10 to test" in capsys.readouterr().out
    assert len(list(tmp_path.glob("*.png"))) == 2
