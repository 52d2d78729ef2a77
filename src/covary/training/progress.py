"""Report a fit's progress on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

lazy from rich import progress
lazy from rich.console import Console

from covary.core.dataset import ProgressCallback

_BAR_DELAY_SECONDS = 1.0


@contextmanager
def report_progress(verbose: bool | str) -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar on a terminal, or else prints a line per stage.

    With `verbose='auto'` it prints no lines, and with `verbose=False` it does nothing.
    """
    if verbose not in (True, False, "auto"):
        raise ValueError(f"verbose must be True, False or 'auto', not {verbose!r}")
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    start_time = time.monotonic()
    display: dict[str, Any] = {}

    def print_stage(stage: str, completed: int, total: int | None) -> None:
        if display.get("stage") != stage:
            display["stage"] = stage
            print(f"[{time.monotonic() - start_time:5.1f} s] {stage}", file=sys.stderr)

    def update_bar(stage: str, completed: int, total: int | None) -> None:
        if time.monotonic() - start_time < _BAR_DELAY_SECONDS:
            return
        if "bar" not in display:
            display["bar"] = stack.enter_context(_create_bar())
        if display.get("stage") != stage:
            for task in display["bar"].task_ids:
                display["bar"].remove_task(task)
            display.update(stage=stage, task=display["bar"].add_task(stage, total=total))
        display["bar"].update(display["task"], completed=completed)

    with ExitStack() as stack:
        if verbose and is_terminal:
            yield update_bar
        else:
            yield (
                print_stage
                if verbose and verbose != "auto"
                else lambda stage, completed, total: None
            )


def _create_bar() -> Any:
    columns = "{task.description}", progress.BarColumn(), progress.TimeElapsedColumn()
    return progress.Progress(*columns, console=Console(stderr=True), transient=True)
