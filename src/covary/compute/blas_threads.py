"""Limiting BLAS to one thread while jobs run, through threadpoolctl.

MKL, and OpenBLAS built with OpenMP, have a thread-local limit. Other builds have one process-wide
limit, which the first job to start lowers and the last job to end restores.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import joblib
import scipy.linalg  # noqa: F401  (loads SciPy's BLAS before the libraries are listed)
from threadpoolctl import ThreadpoolController


class _Libraries(NamedTuple):
    per_thread: list[Any]
    shared: list[Any]
    empty_controller: Any  # A controller of no library.


@cache
def _get_libraries() -> _Libraries:
    controller = ThreadpoolController()
    libraries = _Libraries([], [], controller.select(user_api=[]))
    for library in controller.select(user_api="blas").lib_controllers:
        kind = library.internal_api, getattr(library, "threading_layer", None)
        per_thread = kind[0] == "mkl" or kind == ("openblas", "openmp")
        (libraries.per_thread if per_thread else libraries.shared).append(library)
    return libraries


@cache
def _count_cpus(process_id: int) -> int:
    """Return the CPUs that affinity and a container's quota allow. BLAS ignores the quota."""
    return int(joblib.cpu_count())


def _read_environment_limits() -> list[int]:
    """Return the limits that joblib, Dask or the user set for a BLAS that has no API for them."""
    values = (os.environ.get(name, "") for name in ("VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"))
    return [int(value) for value in values if value.isdecimal() and int(value)]


def _swap_limits(libraries: Sequence[Any], count: int) -> list[int]:
    """Set each library's thread limit to `count`, and return the previous limits."""
    previous_limits = [library.get_num_threads() for library in libraries]
    _set_limits(libraries, [count] * len(libraries))
    return previous_limits


def _set_limits(libraries: Sequence[Any], counts: Sequence[int]) -> None:
    if not libraries:
        return
    # The thread that sets OpenBLAS's limit owns it, and other threads' calls are ignored, until it
    # exits its outermost `with limit()`. An empty context therefore releases ownership, unless the
    # user has one open.
    with _get_libraries().empty_controller.limit():
        for library, count in zip(libraries, counts, strict=True):
            library.set_num_threads(count)


def limit_this_thread() -> list[int]:
    """Set the thread-local limits to 1, and return the previous limits."""
    return _swap_limits(_get_libraries().per_thread, 1)


class _BlasLimiter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._job_count = 0
        self._original_limits: list[int] = []

    @contextmanager
    def limit_to_one_thread(self) -> Iterator[int]:
        """Limit BLAS to one thread, and yield its previous thread count, up to the CPU quota."""
        per_thread, shared, _ = _get_libraries()
        thread_limits = limit_this_thread()
        with self._lock:
            if self._job_count == 0:
                self._original_limits = _swap_limits(shared, 1)
            self._job_count += 1
        try:
            limits = [*thread_limits, *self._original_limits] or _read_environment_limits()
            yield min([*limits, _count_cpus(os.getpid())])
        finally:
            with self._lock:
                self._job_count -= 1
                if self._job_count == 0:
                    _set_limits(shared, self._original_limits)
            _set_limits(per_thread, thread_limits)

    def is_effective(self) -> bool:
        """False while another of the user's threads owns OpenBLAS's limit."""
        return all(library.get_num_threads() == 1 for library in _get_libraries().shared)

    @contextmanager
    def raise_blas_limit(self, n_threads: int) -> Iterator[None]:
        """Raise the limits to `n_threads`; the process-wide ones only if no other job runs."""
        per_thread, shared, _ = _get_libraries()
        with self._lock:
            libraries = per_thread + shared if self._job_count == 1 else per_thread
            _swap_limits(libraries, n_threads)
        try:
            yield
        finally:
            with self._lock:
                _swap_limits(libraries, 1)


blas_limiter = _BlasLimiter()
