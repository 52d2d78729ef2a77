"""A checkpoint of a fit's expensive steps, from which a terminated fit can resume.

The sequence of steps is deterministic. Each expensive step opens the next entry, restores any state
that an earlier run saved there, and writes its progress to it.
"""

import hashlib
import json
import os
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from covary.compute import Array
from covary.core.archive import read_array, write_arrays

SECONDS_BETWEEN_WRITES = 2.0
_VERSION = b"2"  # It changes with the sequence or the contents of the entries that a fit writes.


class Checkpoint:
    """Saves nothing if `path` is None. The hash of the `identity` values identifies the fit."""

    def __init__(self, path: str | os.PathLike[str] | None = None, *identity: Any) -> None:
        self.path = Path(path) if path else None
        self._entry_count, self._next_write_time = 0, 0.0
        self._arrays: dict[str, Array] = {}
        self.resumed = False
        if self.path:
            digest = hashlib.sha256(_VERSION)
            for part in identity:
                digest.update(
                    np.ascontiguousarray(part).data
                    if isinstance(part, np.ndarray)
                    else repr(part).encode()
                )
            self._open_file(self.path, digest.hexdigest())

    def _open_file(self, path: Path, fit_hash: str) -> None:
        if path.exists():
            try:
                with zipfile.ZipFile(path) as archive:
                    is_same_fit = read_array(archive, "fit") == fit_hash
                    names = read_array(archive, "names") if is_same_fit else ()
                    self._arrays = {str(name): read_array(archive, name) for name in names}
            except Exception:  # A corrupt file can raise many exception types.
                raise ValueError(
                    f"{path} is damaged, or is not a checkpoint; use another checkpoint path"
                ) from None
            if not self._arrays:
                raise ValueError(
                    f"{path} is the checkpoint of a fit with other data or settings, or by another "
                    "release; delete it, or name another"
                )
        self.resumed, self._arrays["fit"] = bool(self._arrays), np.array(fit_hash)
        self.write()

    def open_entry(self) -> Entry:
        self._entry_count += 1
        prefix = f"{self._entry_count}/"
        saved = {n.removeprefix(prefix): a for n, a in self._arrays.items() if n.startswith(prefix)}
        return Entry(self, prefix, saved)

    def write(self, *, throttle: bool = False) -> None:
        if self.path and not (throttle and time.monotonic() < self._next_write_time):
            start_time = time.monotonic()
            # A corrupt zip directory can omit members silently, so store their names too.
            write_arrays(self.path, {**self._arrays, "names": np.array(list(self._arrays))})
            duration = time.monotonic() - start_time
            self._next_write_time = start_time + max(SECONDS_BETWEEN_WRITES, 20 * duration)

    def remove_file(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)


class Entry:
    """One step's checkpoint state. `saved` holds the arrays that an earlier run wrote."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, saved: dict[str, Array]) -> None:
        self._checkpoint, self._prefix, self.saved = checkpoint, prefix, saved

    def write(self, **values: Any) -> None:
        if self._checkpoint.path:
            arrays = {self._prefix + n: np.array(v) for n, v in values.items() if v is not None}
            self._checkpoint._arrays.update(arrays)
            self._checkpoint.write(throttle=True)


def serialize_rng(rng: np.random.Generator) -> str:
    return json.dumps(rng.bit_generator.state)


def restore_rng(rng: np.random.Generator, state: Array) -> None:
    rng.bit_generator.state = json.loads(str(state))
