import base64
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

from covary.cli import main
from tests.estimators.test_frames import generate_mixed_table

pytestmark = pytest.mark.usefixtures("brief_learning")

NAMES = {"x": "<script>alert(1)</script>", "side": 'a"; DROP', "open": r"=1+1 $\bad$ 価格"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.pictures = set(), "", []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if source := dict(attributes).get("src"):
            self.pictures.append(ElementTree.fromstring(base64.b64decode(source.split(",")[1])))

    def handle_data(self, data):
        self.text += data


def report(table, folder, *options):
    table.to_csv(folder / "t.csv", index=False)
    arguments = [
        "fit",
        folder / "t.csv",
        "--target",
        "y",
        "-o",
        folder / "m",
        "--json",
        "--report",
        folder / "r.html",
        *options,
    ]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return json.loads(result.stdout), Page(folder / "r.html")


@pytest.mark.parametrize("classes", [False, True])
def test_the_page_judges_the_fit_and_keeps_names_as_text(classes, tmp_path):
    X, y = generate_mixed_table(90)
    record, page = report(
        X.rename(columns=NAMES).assign(y=np.where(y > 0.5, "<i>", "low") if classes else y),
        tmp_path,
    )
    assert record["verdict"].startswith("The model predicts y") and "cross-valid" in page.text
    assert not page.tags & {"script", "i", "link", "a"} and len(page.pictures) >= 4
    drawn = "".join(text for picture in page.pictures for text in picture.itertext())
    assert all(name in page.text and name in drawn for name in NAMES.values())


@pytest.mark.parametrize(("rows", "verdict"), [(60, "No signal found."), (4, "Too few rows")])
def test_noise_and_tiny_tables_get_no_praise(rows, verdict, tmp_path):
    table = generate_mixed_table(rows)[0][["x"]].assign(
        y=np.random.default_rng(5).normal(size=rows)
    )
    assert verdict in report(table, tmp_path)[1].text
