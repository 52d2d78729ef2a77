"""One thread pool, which processes blocks of rows in parallel.

BLAS is limited to one thread during a job. Each worker processes a whole block, so element-wise
operations are parallel too, and NumPy's and SciPy's BLAS pools never compete.
"""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

import numpy as np

from covary.compute import Array
from covary.compute.blas_threads import blas_limiter, limit_this_thread
from covary.compute.dispatch import is_device_active
from covary.compute.memory import raise_mmap_threshold

_LIGHT_BLOCK_ROWS = 32_768
_worker_count: ContextVar[int | None] = ContextVar("workers", default=None)


@cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """The cache is keyed by `process_id`, because a forked process does not inherit threads."""
    return ThreadPoolExecutor(os.cpu_count(), "covary", initializer=limit_this_thread)


@contextmanager
def use_threads(n_threads: int | None = None) -> Iterator[None]:
    """Run a job on `n_threads`; None uses the current BLAS limit, which joblib also sets."""
    raise_mmap_threshold()
    outer_count = _worker_count.get()
    with (
        nullcontext(outer_count)
        if outer_count
        else blas_limiter.limit_to_one_thread() as blas_thread_count
    ):
        # Use one worker if BLAS stays multithreaded, as workers would contend for its pool.
        token = _worker_count.set(
            (n_threads or blas_thread_count) if outer_count or blas_limiter.is_effective() else 1
        )
        try:
            yield
        finally:
            _worker_count.reset(token)


def get_worker_count() -> int:
    """Return the number of threads that the caller may use: 1 if a device is active."""
    return 1 if is_device_active() else _worker_count.get() or 1


def allow_blas_threads(is_enabled: bool) -> AbstractContextManager[None]:
    """If `is_enabled`, give BLAS the job's threads, for a factorisation that is one call."""
    return (
        blas_limiter.raise_blas_limit(get_worker_count())
        if is_enabled and get_worker_count() > 1
        else nullcontext()
    )


def split_rows(n_rows: int, max_rows: int) -> list[slice]:
    """Return near-equal slices of at most `max_rows` rows.

    If there are several, their count is rounded up to a multiple of the worker count.
    """
    block_count = -(-n_rows // max(max_rows, 1))
    if block_count > 1:
        block_count = min(n_rows, -(-block_count // get_worker_count()) * get_worker_count())
    return [
        slice(i * n_rows // block_count, (i + 1) * n_rows // block_count)
        for i in range(block_count)
    ]


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return `function(item)` for each of `items`, in order.

    Each thread takes the next item when it is free. If there are fewer items than workers, each
    item may use its fraction of the workers.
    """
    worker_count = get_worker_count()
    if (thread_count := min(worker_count, len(items))) <= 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    indices, stop = itertools.count(), len(items)

    def run_items() -> None:
        nonlocal stop
        token = _worker_count.set(worker_count // thread_count)
        try:
            while (index := next(indices)) < stop:
                results[index] = function(items[index])
        except BaseException:
            stop = 0
            raise
        finally:
            _worker_count.reset(token)

    pool = _get_pool(os.getpid())
    futures = [pool.submit(copy_context().run, run_items) for _ in range(1, thread_count)]
    try:
        run_items()
    finally:
        # A nested call must not wait for a queued task, as every pool thread may be waiting too.
        wait(started := [future for future in futures if not future.cancel()])
    for future in started:
        future.result()
    return results


def map_row_blocks(function: Callable[[slice], Array], row_count: int) -> Array:
    """Concatenate `function` of blocks of rows, for light element-wise work on a long array."""
    if row_count <= _LIGHT_BLOCK_ROWS:
        return function(slice(None))
    template = function(slice(1))
    result = np.empty((row_count, *template.shape[1:]), template.dtype)
    blocks = split_rows(row_count, _LIGHT_BLOCK_ROWS)
    map_parallel(lambda rows: np.copyto(result[rows], function(rows)), blocks)
    return result


def take_rows(array: Array, indices: Array) -> Array:
    if len(indices) <= _LIGHT_BLOCK_ROWS or not isinstance(array, np.ndarray):
        return array.take(indices, axis=0)
    return map_row_blocks(lambda rows: array[indices[rows]], len(indices))


def map_columns[Item, Result](
    function: Callable[[Item], Result], columns: Sequence[Item], row_count: int
) -> list[Result]:
    """Return `function` of each of `columns`, in parallel if they are long."""
    return list((map_parallel if row_count > _LIGHT_BLOCK_ROWS else map)(function, columns))


def run_parallel(*tasks: Callable[[], Any]) -> list[Any]:
    """Run independent `tasks` in parallel, and return their results in order."""
    return map_parallel(lambda task: task(), tasks)


def sum_parallel[Item](function: Callable[[Item], list[Any]], items: Sequence[Item]) -> list[Any]:
    """Return the element-wise sum of the lists that `function` returns, reusing their arrays."""

    def add_terms(terms: Iterator[list[Any]]) -> list[Any]:
        total = next(terms, [])
        for term in terms:
            for i, value in enumerate(term):
                total[i] += value
        return total

    # The assignment is round-robin, so that sums round identically on every run.
    count, cancelled = min(get_worker_count(), len(items)), list[bool]()

    def sum_partition(start: int) -> list[Any]:
        try:
            return add_terms(function(item) for item in items[start::count] if not cancelled)
        except BaseException:
            cancelled.append(True)
            raise

    return add_terms(iter(map_parallel(sum_partition, range(count))))
