"""Atomic file writes with restricted permissions, and `.npz` archives of arrays."""

import errno
import os
import secrets
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import reduce
from pathlib import Path
from typing import BinaryIO

import numpy as np

from covary.compute import Array
from covary.core.parts import ALIGNMENT, Layout, Part, PartFile

# A zip member's local header ends with the lengths of its name and extra fields (APPNOTE 4.3.7).
_LOCAL_HEADER = struct.Struct("<26xHH")
_ZIP64_FIELD_BYTES, _PADDING_FIELD_ID = 20, 0xD935
_PART_DTYPES = "<f8", "<f4", "<i4"
_SOURCE_PATHS: ContextVar[tuple[Path, ...]] = ContextVar("sources", default=())


@contextmanager
def restrict_permissions(paths: Iterable[Path]) -> Iterator[None]:
    """Make files written in this context unreadable to users who cannot read all of `paths`."""
    token = _SOURCE_PATHS.set((*_SOURCE_PATHS.get(), *paths))
    try:
        yield
    finally:
        _SOURCE_PATHS.reset(token)


def _compute_permission_mask(target: Path, group_id: int) -> int:
    """Return the mode bits that the source paths allow for `target`, whose group is `group_id`."""
    mask = 0o777
    for source in map(Path.resolve, _SOURCE_PATHS.get()):
        directories = [parent for parent in source.parents if parent not in target.parents]
        for path in (*directories, source, *source.rglob("[!._]*")):
            if not path.exists():
                return 0o700
            status = path.stat()
            # A directory's execute bits are shifted into the position of the read bits.
            mode = status.st_mode << 2 if stat.S_ISDIR(status.st_mode) else status.st_mode
            if not mode & stat.S_IROTH:
                mask &= 0o770 if mode & stat.S_IRGRP and status.st_gid == group_id else 0o700
    return mask


def _open_anonymous_file(directory: Path) -> int | None:
    """Return an O_TMPFILE descriptor, which leaves no file after a crash; None if unsupported."""
    with suppress(AttributeError, OSError):
        if Path("/proc/self/fd").is_dir():
            return os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


@contextmanager
def open_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically replaces `path` after it is written and synced."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is a directory or a device, not a file")
    temporary_path = target.with_name(f".{secrets.token_hex(8)}.partial")
    descriptor = _open_anonymous_file(target.parent)
    try:
        with (
            temporary_path.open("xb") if descriptor is None else os.fdopen(descriptor, "wb") as file
        ):
            status = os.fstat(file.fileno())
            mode = (target.stat() if target.exists() else status).st_mode
            mode &= _compute_permission_mask(target, status.st_gid)
            if mode != status.st_mode & 0o777:
                os.chmod(temporary_path if descriptor is None else descriptor, mode)  # noqa: PTH101
            yield file
            file.flush()
            os.fsync(file.fileno())
            if descriptor is not None:  # `os.link` follows the symlink only with `src_dir_fd`.
                os.link(f"/proc/self/fd/{descriptor}", temporary_path, src_dir_fd=descriptor)
        temporary_path.replace(target)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_arrays(
    path: str | os.PathLike[str], arrays: Mapping[str, Array], parts: Mapping[str, Part] = {}
) -> None:
    """Write an `.npz` archive. Each of `parts` is a raw member, aligned for mapping."""
    with open_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asanyarray(array), allow_pickle=False)
        for name, part in parts.items():
            info = zipfile.ZipInfo(f"{name}.bin")
            header_size = _LOCAL_HEADER.size + len(info.filename) + _ZIP64_FIELD_BYTES + 4
            padding = -(file.tell() + header_size) % ALIGNMENT
            info.extra = struct.pack("<HH", _PADDING_FIELD_ID, padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as member:
                for chunk in part.iter_chunks():
                    member.write(chunk)


def open_part(file: PartFile, info: zipfile.ZipInfo, layout: Layout) -> Part:
    """Return the raw member `info` of the archive in `file`, and verify its checksum."""
    header = file.map_range(info.header_offset, _LOCAL_HEADER.size)
    part = Part(file, info.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header)), layout)
    if not all(dtype in _PART_DTYPES for dtype, _ in layout) or part.size != info.file_size:
        raise zipfile.BadZipFile(f"{info.filename} does not match its layout")
    if reduce(lambda crc, chunk: zlib.crc32(chunk, crc), part.iter_chunks(), 0) != info.CRC:
        raise zipfile.BadZipFile(f"{info.filename} does not match its checksum")
    return part


def read_array(archive: zipfile.ZipFile, name: str) -> Array:
    """Read a member of an `.npz` archive, and verify its checksum."""
    with archive.open(f"{name}.npy") as member:
        array: Array = np.lib.format.read_array(member, allow_pickle=False)
        # zipfile verifies the checksum only at end of file, which a corrupt header can skip.
        if member.read(1):
            raise zipfile.BadZipFile(f"{name} is longer than its header says")
    return array
