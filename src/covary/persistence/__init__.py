"""Model files: a zip archive of NumPy arrays, and a JSON header that describes the estimator.

Loading builds only the classes in `schema`, or settings classes that the program has already
defined. It imports nothing that the file names, and unpickles nothing.
"""

import json
import os
import zipfile
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from covary.compute.memory import require_memory
from covary.core.archive import open_part, read_array, write_arrays
from covary.core.parts import Layout, Part, PartFile
from covary.persistence.codec import Decoder, Encoder, ModelFileError
from covary.persistence.migration import migrate_header

FORMAT_VERSION = 7
MOST_HEADER_BYTES = 256 << 20
_HEADER = "covary"


@cache
def _release() -> str:
    return version("covary")


def identity(settings: Mapping[str, Any]) -> list[Any]:
    """Return text and arrays that are the same only for the same settings."""
    encoder = Encoder()
    return [json.dumps(encoder.encode(settings)), *encoder.arrays.values()]


def save(estimator: Any, path: str | os.PathLike[str]) -> None:
    """Write an estimator's settings and its fitted state."""
    encoder = Encoder()
    header = {
        "format": FORMAT_VERSION,
        "written_by": _release(),
        "model": encoder.encode(estimator),
    }
    text = np.frombuffer(json.dumps(header).encode(), dtype=np.uint8)
    if len(text) > MOST_HEADER_BYTES - 1024:
        raise ValueError("the categories have too much text to save; leave that column out")
    write_arrays(path, {**encoder.arrays, _HEADER: text}, encoder.parts)


def _check_sizes(archive: zipfile.ZipFile, file_bytes: int) -> None:
    """Members are stored as they are, so a file takes no more memory than it does disk."""
    if sum(member.file_size for member in archive.infolist()) > file_bytes:
        raise ModelFileError("it is damaged, or is not a covary model file: it unpacks too large")
    if archive.getinfo(f"{_HEADER}.npy").file_size > MOST_HEADER_BYTES:
        raise ModelFileError(f"its header is over {MOST_HEADER_BYTES:,} bytes")
    array_bytes = sum(m.file_size for m in archive.infolist() if m.filename.endswith(".npy"))
    require_memory(array_bytes, "this model", "open it on a larger machine")


def load(path: str | os.PathLike[str], *, mean: Callable[..., Any] | None = None) -> Any:
    """Open a saved model. One that was fitted with a function as its `mean` needs it again."""
    with open(path, "rb") as file:  # noqa: PTH123
        try:
            with zipfile.ZipFile(file) as archive:
                _check_sizes(archive, os.fstat(file.fileno()).st_size)
                header = json.loads(read_array(archive, _HEADER).tobytes())
                if header["format"] > FORMAT_VERSION:
                    raise ModelFileError(
                        f"covary {header['written_by']} wrote it in format {header['format']}, "
                        f"and this release reads up to format {FORMAT_VERSION}; upgrade covary"
                    )
                names = {name[:-4] for name in archive.namelist() if name.endswith(".npy")}
                arrays = {name: read_array(archive, name) for name in names - {_HEADER}}
            header = migrate_header(header, arrays)
            # Parts keep the file open, so a later save to `path` does not disturb this model.
            parts_file = PartFile(os.fdopen(os.dup(file.fileno()), "rb"), str(path))

            def open_member(name: str, layout: Layout) -> Part:
                return open_part(parts_file, archive.getinfo(f"{name}.bin"), layout)

            estimator = Decoder(arrays, open_member, mean).estimator(header["model"])
            estimator._sources = [Path(path).absolute()]  # A copy is to be as private as the file.
            return estimator
        except (ModelFileError, MemoryError) as error:
            raise ModelFileError(f"cannot open {path}: {error}") from None
        except Exception as error:  # Damage surfaces as any of a dozen errors, from three parsers.
            cause = "" if isinstance(error, zipfile.BadZipFile) else f" ({error!r})"
            raise ModelFileError(
                f"cannot open {path}: it is damaged, or is not a covary model file{cause}"
            ) from error
