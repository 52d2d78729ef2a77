"""Grouping a stream's rows by key: through a temporary file, or by Dask's shuffle on a cluster."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
lazy import dask.dataframe as dd
lazy import pandas as pd
lazy from dask.delayed import delayed
lazy from distributed import as_completed, get_client

from covary.compute import Array
from covary.compute.memory import require_memory
from covary.core.dataset import ProgressCallback, Shuffle
from covary.core.parts import Part, TemporaryStore

_BUFFERED_VALUES = 1 << 20  # Smaller blocks are combined, so that a key's reads stay long.
_COPIES_PER_GROUP = 5  # The memory of reducing a group, as a multiple of its matrix.
_KEY = "key"
REGIONS_STAGE = "Indexing regions"


class Spill:
    """Rows on disk, in chunks that are each sorted by key. Threads may share it."""

    def __init__(self, store: TemporaryStore, key_count: int, width: int) -> None:
        self._store, self._key_count, self._width = store, key_count, width
        self._lock, self._buffered_values = threading.Lock(), 0
        self._blocks: list[tuple[Array, Array]] = []
        self._chunks: list[tuple[Part, Array]] = []  # With the byte at which each key starts.

    def add_rows(self, matrix: Array, keys: Array) -> None:
        with self._lock:
            self._blocks.append((matrix, keys))
            self._buffered_values += matrix.size
        self.flush_blocks(_BUFFERED_VALUES)

    def flush_blocks(self, min_values: int = 1) -> None:
        with self._lock:
            if self._buffered_values < min_values:
                return
            blocks, self._blocks, self._buffered_values = self._blocks, [], 0
        matrix, keys = map(np.concatenate, zip(*blocks, strict=True)) if blocks[1:] else blocks[0]
        if (keys[1:] < keys[:-1]).any():
            matrix = matrix.take(np.argsort(keys, kind="stable"), axis=0)
        ends = np.cumsum(np.bincount(keys, minlength=self._key_count)) * matrix[0].nbytes
        self._chunks.append((self._store.write_arrays([matrix]), np.append(0, ends)))

    def read_group(self, key: int) -> Array:
        ranges = [(part, int(starts[key]), int(starts[key + 1])) for part, starts in self._chunks]
        size = sum(stop - start for _, start, stop in ranges)
        require_memory(
            _COPIES_PER_GROUP * size,
            f"a region of {size // (8 * self._width):,} rows with few distinct inputs",
            "aggregate the rows that have equal inputs, or use method='svgp'",
        )
        buffer, position = np.empty(size, np.uint8), 0
        for part, start, stop in ranges:
            part.file.read_into(buffer[position : position + stop - start], part.offset + start)
            position += stop - start
        return buffer.view(np.float64).reshape(-1, self._width)


def find_client() -> Any:
    """Return the current `distributed.Client`, or None."""
    try:
        return get_client()
    except ImportError, ValueError:
        return None


def _to_keyed_frame(total: list[Any], width: int) -> Any:
    blocks = total[1] if total else [(np.empty((0, width)), np.empty(0, np.int64))]
    matrix, keys = map(np.concatenate, zip(*blocks, strict=True))
    return pd.DataFrame(matrix, columns=list(map(str, range(width)))).assign(**{_KEY: keys})


def _get_row_count(total: list[Any]) -> int:
    return int(total[0]) if total else 0


def _reduce_frame(call: Callable[..., Any], reduce: Callable[[Array], Any], frame: Any) -> Any:
    return call(reduce, np.ascontiguousarray(frame.to_numpy())) if len(frame) else None


def shuffle_on_cluster(
    totals: Sequence[Any], shuffle: Shuffle, call: Callable[..., Any], progress: ProgressCallback
) -> int:
    """Consume each key's result as a worker finishes it, and return the number of rows read.

    Each of `totals` is a delayed row count and list of `shuffle.assign` results.
    `call(function, argument)` runs a task on a worker.
    """
    frames = [delayed(_to_keyed_frame)(total, shuffle.width) for total in totals]
    # With these divisions, partition i gets exactly the key i.
    table = dd.from_delayed(frames, meta=_to_keyed_frame([], shuffle.width)).set_index(
        _KEY, divisions=list(range(shuffle.key_count + 1))
    )
    reduce = delayed(partial(_reduce_frame, call, shuffle.reduce), traverse=False)
    tasks = [reduce(group) for group in table.to_delayed()]
    row_count = delayed(sum)([delayed(_get_row_count)(total) for total in totals])
    *groups, count = futures = find_client().compute([*tasks, row_count])
    keys = {future.key: key for key, future in enumerate(groups)}
    try:
        for index, future in enumerate(as_completed(groups)):  # type: ignore[no-untyped-call]
            progress(REGIONS_STAGE, index, shuffle.key_count)
            if (result := future.result()) is not None:
                shuffle.consume(keys[future.key], result)
            future.release()
        return int(count.result())
    finally:
        for future in futures:
            future.release()
