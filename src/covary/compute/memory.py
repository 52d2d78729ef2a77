"""Memory management: free-memory checks, aligned allocation and malloc tuning."""

import ctypes
import math
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
lazy import psutil

from covary.compute import Array
from covary.compute.dispatch import get_active_namespace, get_device_name

_MAX_UNCHECKED_BYTES = 1 << 26
_MIN_ALIGNED_BYTES = 8192  # On a smaller array, aligning takes longer than it saves.
# Keyed by controller in /proc/self/cgroup: (mount, limit file, usage file, reclaimable counter).
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def get_available_bytes() -> int:
    """Return the minimum of the free bytes on the machine and under each cgroup limit."""
    return min([int(psutil.virtual_memory().available), *iter_cgroup_free_bytes()])


def iter_cgroup_free_bytes(root: Path = Path("/")) -> Iterator[int]:
    """Yield the free bytes under each limit on this process's cgroup and its ancestors.

    psutil reports only the whole machine. Slurm sets its limit on an ancestor, the job's cgroup.
    """
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit, usage, cache = _CGROUP_FILES[controller]
        group_path = Path(group.lstrip("/"))
        for directory in (
            root / "sys/fs/cgroup" / mount / path for path in (group_path, *group_path.parents)
        ):
            with suppress(OSError, ValueError):  # Not mounted here, or the limit is "max".
                free_bytes = int((directory / limit).read_text()) - int(
                    (directory / usage).read_text()
                )
                counters = dict(
                    map(str.split, (directory / "memory.stat").read_text().splitlines())
                )
                yield max(0, free_bytes + int(counters.get(cache, 0)))


def require_memory(n_bytes: float, job: str, remedy: str, *, resident: bool = False) -> None:
    """Raise MemoryError, naming `job`, its size and the `remedy`, unless `n_bytes` are free.

    With `resident`, the job's arrays are on the active GPU, if any, so its memory is checked.
    """
    if n_bytes <= _MAX_UNCHECKED_BYTES:
        return
    on_gpu = resident and get_device_name().startswith("cuda")
    if n_bytes > (
        free := get_active_namespace().get_free_bytes() if on_gpu else get_available_bytes()
    ):
        location = f" on {get_device_name()}" if on_gpu else ""
        raise MemoryError(
            f"{job} needs {n_bytes / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free"
            f"{location}; {remedy}"
        )


def allocate_aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return an empty array that starts on a cache line, so that no SIMD access spans two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _MIN_ALIGNED_BYTES:
        return np.empty(shape, dtype)
    raw = np.empty(size + 64, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw))
    return np.ndarray(shape, dtype, raw, -address % 64)


@lru_cache(maxsize=128)
def _allocate_scratch(thread: int, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
    return allocate_aligned(shape, dtype)


def get_scratch(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return a small per-thread scratch array, whose contents last for one compiled call."""
    return _allocate_scratch(threading.get_ident(), "", shape, dtype)


def get_workspace(name: str, shape: tuple[int, ...], dtype: Any) -> Array:
    """Return this thread's array called `name`, whose memory serves calls of varying `shape`.

    A learning step would otherwise spend much of its time on page faults in fresh arrays.
    """
    size = math.prod(shape)
    capacity = 1 << size.bit_length()
    return _allocate_scratch(threading.get_ident(), name, (capacity,), dtype)[:size].reshape(shape)


@cache
def raise_mmap_threshold() -> None:
    """Free one large block, which raises glibc's dynamic mmap threshold.

    Otherwise each block of rows page-faults its temporaries in again, which doubles a pass's time.
    This changes no setting: freeing any large array has the same effect. See mallopt(3),
    M_MMAP_THRESHOLD.
    """
    np.empty(30 << 20, dtype=np.uint8)


@cache
def configure_worker_malloc() -> None:
    """Set glibc's thresholds on a Dask worker, whose MALLOC_TRIM_THRESHOLD_ makes them static."""
    if "MALLOC_TRIM_THRESHOLD_" in os.environ and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # From malloc.h.
        ctypes.CDLL(None).mallopt(trim_threshold, 64 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def release_freed_memory() -> None:
    """Return glibc's free heap pages to the system, because large arrays cannot reuse them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
