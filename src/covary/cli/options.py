"""Arguments that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

lazy from covary.core.archive import restrict_permissions
lazy from covary.io.schema import Reading

INPUT = click.Path(exists=True, allow_dash=True, path_type=Path)
OUTPUT = click.Path(dir_okay=False, path_type=Path)


def numbers(text: str) -> list[float]:
    return [float(word) for word in text.split(",")]


table_output = click.option(
    "-o", "--output", type=OUTPUT, help="A .csv, .tsv, .xlsx or .parquet; by default, stdout."
)
report = click.option("--report", type=OUTPUT, metavar="FILE.html", help="Write a report page.")
device = click.option("--device", default="cpu", metavar="NAME", help="cpu, cuda or cuda:N.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")

_READING: dict[str, dict[str, Any]] = {
    "dates": {
        "type": click.Choice(["day-first", "month-first", "month-year", "fiscal-years"]),
        "help": "Settles 03/04/2021, Jan 05 or 2011-12.",
    },
    "decimal": {"type": click.Choice(["point", "comma"]), "help": "Settles 1,234."},
    "missing": {"multiple": True, "help": "A cell that means no value, such as -999. Repeatable."},
    "categories": {"metavar": "A,B", "help": "Columns whose numbers are only labels."},
    "skip_rows": {"metavar": "1-3,7", "help": "Lines that are neither the header nor data."},
    "no_header": {"is_flag": True, "help": "The first row is data; columns are c1, c2, ..."},
    "sheet": {"metavar": "NAME", "help": "The workbook's sheet."},
    "separator": {"metavar": "CHAR", "help": "The character between cells, or tab, or space."},
    "encoding": {"metavar": "NAME", "help": "For text not in UTF-8, UTF-16 or Windows-1252."},
}


def reads_tables(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options on reading files, and hand them to the command as one `reading`.

    What the command writes is no more widely readable than those files.
    """

    @functools.wraps(command)
    def with_reading(**options: Any) -> None:
        given = {name: options.pop(name) for name in _READING}
        words = {"tab": "\t", r"\t": "\t", "space": " "}
        given["separator"] = words.get(given["separator"], given["separator"])
        if len(given["separator"] or ",") != 1:
            raise ValueError(f"--separator takes one character, not {given['separator']!r}")
        paths = [options[name] for name in ("data", "test", "pool") if options.get(name)]
        with restrict_permissions(path for path in paths if path.exists()):
            command(reading=Reading(**given), **options)

    for name, settings in reversed(_READING.items()):
        click.option(f"--{name.replace('_', '-')}", **settings)(with_reading)
    return with_reading
