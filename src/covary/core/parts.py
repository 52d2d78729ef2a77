"""Groups of arrays that stay in a file, and are memory-mapped while they are in use."""

import errno
import math
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, Self

import numpy as np

from covary.compute import Array
from covary.compute.threads import map_parallel

ALIGNMENT = 64  # Of every array in a part, in bytes: a cache line.
_CHUNK_BYTES = 1 << 22
DISK_REMEDY = "free some space, or set TMPDIR to a directory on a larger disk"

type Layout = list[tuple[str, tuple[int, ...]]]  # The dtype and shape of each array.


def require_disk(n_bytes: float, job: str) -> None:
    """Raise OSError unless the temporary directory has `n_bytes` free."""
    if n_bytes > (free := shutil.disk_usage(directory := tempfile.gettempdir()).free):
        raise OSError(
            errno.ENOSPC,
            f"{job} needs {n_bytes / 1e9:,.1f} GB in {directory}, and {free / 1e9:,.1f} GB is "
            f"free; {DISK_REMEDY}",
        )


def _compute_offsets(layout: Layout) -> list[int]:
    """Return each array's offset in its part, and then the part's size."""
    offsets = [0]
    for dtype, shape in layout:
        end = offsets[-1] + np.dtype(dtype).itemsize * math.prod(shape)
        offsets.append(end + -end % ALIGNMENT)
    return offsets


class PartFile:
    """An open file, which is closed when no `Part` refers to it. Threads may share it.

    A file with a `name` is one that other programs could overwrite.
    """

    def __init__(self, file: BinaryIO, name: str | None = None) -> None:
        self._file, self._name, self._lock = file, name, threading.Lock()
        self._version = self._read_version()
        self.close = weakref.finalize(self, _close_file, file)

    def _read_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def require_unchanged(self) -> None:
        """Raise OSError if the file was overwritten, as reading its mappings could then crash."""
        if self._name and self._read_version() != self._version:
            raise OSError(
                f"{self._name} was modified after this model was loaded from it; load it again, "
                "and in future replace such a file by renaming a new one over it"
            )

    def append_buffers(self, buffers: Sequence[Any]) -> int:
        """Write `buffers` consecutively, and return the offset of the first."""
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.writelines(buffers)
            self._file.flush()
        return offset

    def read_into(self, buffer: Any, offset: int) -> None:
        """Forked processes share the file's position, so they must use `map_range` instead."""
        with self._lock:
            self._file.seek(offset)
            if self._file.readinto(buffer) != memoryview(buffer).nbytes:  # type: ignore[attr-defined]
                raise EOFError("the file is shorter than its parts")

    def map_range(self, offset: int, size: int) -> memoryview:
        """Map copy-on-write, because Numba would compile again for read-only arrays."""
        self.require_unchanged()
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        mapping = mmap.mmap(
            self._file.fileno(), skipped + size, access=mmap.ACCESS_COPY, offset=offset - skipped
        )
        return memoryview(mapping)[skipped:]


def _close_file(file: BinaryIO) -> None:
    with suppress(OSError):  # On a full disk, closing repeats the write that failed.
        file.close()


@dataclass(frozen=True, eq=False)
class Part:
    """Immutable arrays at `offset` in `file`. A pickle holds their values."""

    file: PartFile
    offset: int
    layout: Layout

    @property
    def size(self) -> int:
        return _compute_offsets(self.layout)[-1]

    def map_arrays(self) -> list[Array]:
        """Return views of a new mapping, which lasts as long as any of them."""
        buffer, offsets = self.file.map_range(self.offset, self.size), _compute_offsets(self.layout)
        return [
            np.require(np.ndarray(shape, dtype, buffer, offset), requirements="A")
            for (dtype, shape), offset in zip(self.layout, offsets, strict=False)
        ]

    def iter_chunks(self) -> Iterator[memoryview]:
        for start in range(0, size := self.size, _CHUNK_BYTES):
            yield self.file.map_range(self.offset + start, min(_CHUNK_BYTES, size - start))

    def __deepcopy__(self, memo: Any) -> Part:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_part, (self.map_arrays(),)


class TemporaryStore:
    """Files with no name, so that a crash leaves nothing. Each writing thread takes its own.

    As a context manager, it closes them on an exception.
    """

    def __init__(self) -> None:
        self._files: list[PartFile] = []
        self._idle: list[PartFile] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: Any, *_: object) -> None:
        if exception_type:
            self.close()

    def close(self) -> None:
        map_parallel(lambda file: file.close(), self._files)  # Freeing their pages takes time.

    def _take_file(self) -> PartFile:
        try:
            return self._idle.pop()
        except IndexError:
            self._files.append(file := PartFile(tempfile.TemporaryFile()))  # noqa: SIM115
            return file

    def write_arrays(self, arrays: Sequence[Array]) -> Part:
        buffers = [
            buffer
            for array in arrays
            for buffer in (np.ascontiguousarray(array).data, bytes(-array.nbytes % ALIGNMENT))
        ]
        try:
            offset = (file := self._take_file()).append_buffers(buffers)
        except OSError as error:
            message = f"cannot write rows in {tempfile.gettempdir()}: {error.strerror}"
            raise OSError(error.errno, f"{message}; {DISK_REMEDY}") from None
        self._idle.append(file)
        return Part(file, offset, [(array.dtype.str, array.shape) for array in arrays])


def _restore_part(arrays: list[Array]) -> Part:
    with TemporaryStore() as store:
        return store.write_arrays(arrays)
