"""One HTML page with no script, no link and no outside file. Every value is escaped."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine

from covary.core.archive import open_atomically


class Picture(NamedTuple):
    source: str
    caption: str
    wide: bool


class Table(NamedTuple):
    """The first of the rows is the header."""

    caption: str
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Section:
    """A heading with any of: prose, tables, pictures, plain text."""

    title: str
    prose: str = ""
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    details: str = ""


def picture(
    draw: Callable[..., Any], caption: str, height: float = 3.2, width: float = 4.4
) -> Picture:
    """Draw as SVG whose text the browser sets, so that names in any script show."""
    image = io.BytesIO()
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.filterwarnings(
            "ignore", "Glyph|Matplotlib currently does not support|Tight layout"
        )
        figure = Figure(figsize=(width, height))
        draw(ax=figure.subplots())
        TightLayoutEngine(pad=0.4).execute(figure)  # One pass; a figure's own engine takes three.
        figure.savefig(image, format="svg", dpi=150, metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
    return Picture(source, caption, width > 6)


def write_page(
    path: Path, title: str, verdicts: Sequence[Any], sections: Sequence[Section]
) -> None:
    template = files("covary.report").joinpath("page.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True)
    with open_atomically(path) as file:
        file.write(page.render(title=title, verdicts=verdicts, sections=sections).encode())
