"""A fit's random generator, notes, progress callback, checkpoint and early stopping."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from covary.core.dataset import ProgressCallback, ignore_progress
from covary.training.checkpoint import Checkpoint


class EarlyStop:
    """Stops learning at a deadline or on Ctrl-C. The fit then finalizes the best model so far."""

    def __init__(self, time_limit: float | None = None) -> None:
        self._deadline = math.inf if time_limit is None else time.monotonic() + time_limit
        self.interrupted = self.timed_out = False
        self._catches_interrupts = self._is_aborted = False
        self._optional_depth = 0

    @property
    def requested(self) -> bool:
        self.timed_out = time.monotonic() > self._deadline
        return self.interrupted or self.timed_out

    @contextmanager
    def catch_interrupts(self) -> Iterator[None]:
        """Handle SIGINT: the first exits only `run_optional` blocks, and a second propagates."""
        can_install = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        self._catches_interrupts = True
        if can_install:
            signal.signal(signal.SIGINT, self._handle_interrupt)
        try:
            yield
        finally:
            self._catches_interrupts = False
            if can_install:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def _handle_interrupt(self, *_: object) -> None:
        self._is_aborted, self.interrupted = self.interrupted, True
        if self._is_aborted or self._optional_depth:
            raise KeyboardInterrupt

    @contextmanager
    def run_optional(self) -> Iterator[None]:
        """Run a block that an interrupt may cancel, because the model is usable without it."""
        depth = self._optional_depth
        try:
            self._optional_depth = depth + 1
            yield
        except KeyboardInterrupt:
            if self._is_aborted or not self._catches_interrupts:
                raise
            self.interrupted = True
        finally:
            self._optional_depth = depth


@dataclass(frozen=True)
class FitContext:
    """Per-fit state. `progress` takes a stage name, a completed count, and a total or None."""

    rng: np.random.Generator
    progress: ProgressCallback = ignore_progress
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    stop: EarlyStop = field(default_factory=EarlyStop)
    notes: list[str] = field(default_factory=list)

    def add_note(self, text: str) -> None:
        """Record an automatic choice or a numerical repair, for `summary()`."""
        if text not in self.notes:
            self.notes.append(text)

    def record_jitter(self, jitter: float, default_jitter: float = 0.0) -> None:
        if jitter > default_jitter:
            self.add_note(
                f"Repaired a failed factorisation by adding {jitter:.0e} of the variance to the "
                "diagonal."
            )
