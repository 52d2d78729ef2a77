"""Where a command's results and notes go."""

import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import pyarrow as pa

from covary.core.formatting import escape_control_characters
from covary.io.writing import records, write_blocks


def tell(*notes: object) -> None:
    for note in notes:
        click.echo(escape_control_characters(str(note)), err=True)


@contextmanager
def telling_warnings() -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        yield
    tell(*dict.fromkeys(str(warning.message) for warning in caught))


def deliver(blocks: Iterable[pa.Table], output: Path | None, as_json: bool, **more: Any) -> None:
    """Write the table; with `as_json`, standard output gets its rows and `more` as JSON."""
    if as_json:
        blocks = list(blocks)
    if output or not as_json:
        write_blocks(blocks, output)
    if as_json:
        rows = [row for block in blocks for row in records(block)]
        click.echo(json.dumps({**more, "rows": rows}, indent=2, default=repr))
