"""The `covary` program."""

import atexit
import gc
import io
import signal
import sys

from covary.cli import main


def run() -> None:
    # Imports make many objects and little garbage. Searching them is a fifth of a short command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack a letter of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # To remove drafts.
    main()


if __name__ == "__main__":
    run()
